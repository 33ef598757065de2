"""The rows and the header of `advise`."""

from typing import Any

from msgspec import field

from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Amount, Count, Interval, Ratio, Record, Sparse


class AdviceRow(Row, kw_only=True):
    """One suggestion that was measured to be faster. The row's settings are those of the original call."""

    kind: str  # one or several values of `SuggestionKind`
    suggestion: str  # in the call language
    changes: dict[str, Any] = field(name="settings", default_factory=dict)  # the settings that it changes
    original: str  # as Python, in the names that `python` uses
    python: str  # the code to paste
    setup: Sparse[str] = None  # the first lines of `python`, which run once
    variables: Sparse[dict[str, str]] = None  # that Python must start with; `python` is then a line for the shell
    ratio: Ratio  # the suggestion's time divided by the original's
    interval: Interval
    a_us: Amount | None = None  # `a` is the original, and `b` the suggestion
    b_us: Amount | None = None
    count: Amount | None = None  # how often a step makes the call
    saved_us: Amount | None = None  # in all `count` calls
    backward_ratio: Ratio | None = None
    backward_interval: Interval | None = None
    both_ratio: Ratio | None = None  # of forward and backward together
    a_bytes: Amount | None = None  # at forward's peak
    b_bytes: Amount | None = None
    max_error: float | None = None  # the largest absolute difference in the outputs
    # For weights in a narrower dtype: the root mean square of the error, over the outputs' standard deviation.
    relative_error: Sparse[float] = None
    caveat: str | None = None
    lowers_precision: bool = False
    where: str | None = None  # the modules and source lines to change
    command: str | None = None  # that measures it again
    flags: list[str] = []


class Searched(Record):
    """One case that was searched, whether or not anything was found."""

    case: str
    tried: dict[str, Count] = {}  # how many rewrites of each kind
    reason: str | None = None  # why the search was cut short, or did not begin
    is_measured: bool = False


class AdviceResult(Result[AdviceRow], kw_only=True):
    """The result of `advise`."""

    kind: str = "advise"
    complete: bool = True
    notes: list[str] = []
    searched: list[Searched] = []
    unreached: Count = 0  # the cases that were left when the budget ended
