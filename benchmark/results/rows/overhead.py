"""The rows and the header of `overhead`.

A *rung* is one way of making a call, such as through a tensor subclass, which is timed against the plain call.
"""

from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from benchmark.base.vocabulary import Status
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Amount, Count, Interval, Ratio, Record, Signed, Sparse
from benchmark.results.rows.run import SavedSlice


class Size(Record):
    """The time of the plain call on tensors of one size."""

    elements: Count
    wall_us: Amount
    call: str | None = None


class Fit(Record, kw_only=True):
    """A straight line through the times of several sizes: time = fixed_us + element_us × elements."""

    fixed_us: Signed | None = None
    element_us: Signed | None = None
    element_interval_us: tuple[Signed, Signed] | None = None
    crossover_elements: Amount | None = None  # the size at which both terms are equal
    worst_error: Ratio  # the largest relative distance of a size's time from the line
    sizes: Annotated[list[Size], Meta(min_length=1)]


class Event(Record):
    """One line of the profiler's table for a rung."""

    name: str
    calls: Signed
    self_cpu_us: Signed
    cpu_us: Signed


class RungRow(Row, kw_only=True):
    """One rung of one operator, against its plain call."""

    case: str
    op: str | None = None
    rung: str = ""
    call: str = ""
    status: str = Status.OK
    reason: str | None = None
    flags: list[str] = []
    wall_us: Amount | None = None
    plain_us: Amount | None = None
    added_us: Signed | None = None  # to the plain call
    added_interval_us: tuple[Signed, Signed] | None = None
    ratio: Ratio | None = None
    interval: Interval | None = None
    interval_covers: str | None = None
    max_error: float | None = None
    command: str | None = None
    fit: Fit | UnsetType | None = UNSET  # None: it was tried, and there is none
    table: list[Event] | UnsetType | None = UNSET
    slices: Sparse[list[SavedSlice]] = None


class OverheadResult(Result[RungRow], kw_only=True):
    """The result of `overhead`."""

    kind: str = "overhead"
    notes: list[str] = []
