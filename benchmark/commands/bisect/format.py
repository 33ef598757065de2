"""The rows and the header of `bisect`."""

from benchmark.base.vocabulary import RevisionVerdict
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.records import Count, IfSet, Interval, Ratio, Sparse


class RevisionRow(Row, kw_only=True):
    """One revision, compared with the good end of the search."""

    commit: str
    subject: str | None = None
    verdict: str  # as in `ab`, or skipped
    counts_as: RevisionVerdict
    ratio: Ratio | None = None
    interval: Interval | None = None
    rounds: Count = 0
    reason: str | None = None
    round_ratios: Sparse[list[float]] = None


class BisectResult(Result[RevisionRow], kw_only=True):
    """The result of `bisect`."""

    kind: str = "bisect"
    complete: bool = True
    good: str
    bad: str
    threshold: Ratio
    commit: str | None = None  # the first bad one
    subject: Sparse[str] = None
    parent: Sparse[str] = None
    reason: Sparse[str] = None  # why no commit was found
    candidates: IfSet[list[str]] = []  # the revisions that are left, if none was found
    changed_files: IfSet[list[str]] = []
    differences: IfSet[list[str]] = []  # between the commit's environment and its parent's
    ends: Sparse[ComparisonRow] = None  # the bad end against the good one
    confirmation: Sparse[ComparisonRow] = None  # the first bad commit against its parent
