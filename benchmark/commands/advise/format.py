"""The rows and the header of `advise`."""

from typing import Any

from msgspec import field

from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Amount, Count, Interval, Ratio, Record, Sparse


class AdviceRow(Row, kw_only=True):
    """One suggestion that was measured to be faster. The row's settings are those of the original call."""

    kind: str
    suggestion: str
    changes: dict[str, Any] = field(name="settings", default_factory=dict)  # the settings that it changes
    original: str  # as Python, in the names that `python` uses
    python: str
    setup: Sparse[str] = None  # the first lines of `python`, which run once
    variables: Sparse[dict[str, str]] = None  # that Python must start with; `python` is then a line for the shell
    ratio: Ratio
    interval: Interval
    a_us: Amount | None = None
    b_us: Amount | None = None
    count: Amount | None = None
    saved_us: Amount | None = None  # in all `count` calls
    backward_ratio: Ratio | None = None
    backward_interval: Interval | None = None
    both_ratio: Ratio | None = None  # of forward and backward together
    a_bytes: Amount | None = None  # at forward's peak
    b_bytes: Amount | None = None
    max_error: float | None = None
    caveat: str | None = None
    lowers_precision: bool = False
    where: str | None = None
    command: str | None = None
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
