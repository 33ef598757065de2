"""Results of `bisect`."""

from benchmark.base.vocabulary import RevisionVerdict
from benchmark.results.rows.common import Row, TypedResult
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.records import Count, Interval, Ratio, Sparse


class RevisionRow(Row, kw_only=True):
    """One revision against the good end."""

    commit: str
    subject: str | None = None
    verdict: str  # as in `ab`, or skipped
    counts_as: RevisionVerdict
    ratio: Ratio | None = None
    interval: Interval | None = None
    rounds: Count = 0
    reason: str | None = None
    round_ratios: Sparse[list[float]] = None


class BisectResult(TypedResult[RevisionRow], kw_only=True):
    good: str
    bad: str
    threshold: Ratio
    commit: str | None = None  # the first bad one
    subject: str | None = None
    parent: str | None = None
    reason: str | None = None  # why there is none
    candidates: list[str] = []  # that are left, if there is none
    changed_files: list[str] = []
    differences: list[str] = []  # between its environment and its parent's
    ends: ComparisonRow | None = None
    confirmation: ComparisonRow | None = None  # the first bad one against its parent
