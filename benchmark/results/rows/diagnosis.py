"""The parts of a result that say where a trace's time went, and what changed between two traces."""

from typing import Annotated

from msgspec import Meta

from benchmark.results.rows.records import Amount, Count, Ratio, Record, Signed, Sparse

# A trace's FLOPs, added up, can exceed any count of calls or microseconds.
_Total = Annotated[int, Meta(ge=0)] | Ratio


class Rates(Record, kw_only=True):
    """The work of some calls, and how near they come to the hardware's limit. All are absent where it is unknown."""

    flops: Sparse[_Total] = None
    bytes_moved: Sparse[_Total] = None
    gflop_per_s: Sparse[Ratio] = None
    gb_per_s: Sparse[Ratio] = None
    bound: Sparse[str] = None
    limit_share: Sparse[Ratio] = None


class RankedCall(Rates, kw_only=True):
    """All calls of one aten operator with the same arguments, under one row and pass."""

    op: str  # the row, such as `linear`
    direction: str
    call: str  # such as `addmm`
    shape: str
    calls: Count
    device_us: Amount
    savable_us: Amount | None = None  # if it ran at the limit


class PublishedPeaks(Record, kw_only=True):
    """The most that the trace's GPU can do."""

    gb_per_s: Ratio
    tflop_per_s: dict[str, Ratio]  # by dtype
    source: str


class Limits(Record, kw_only=True):
    """How far a trace's calls are from the hardware's limit."""

    peaks: PublishedPeaks | None = None
    counted_share: Ratio  # of the kernels' time that lies in calls whose work is known
    savable_us: Amount | None = None
    calls: list[RankedCall]  # those that could save most come first


class Breakdown(Record, kw_only=True):
    """How a device spent a stretch of time."""

    span_us: Amount
    busy_us: Amount
    idle_us: Amount
    idle_us_by_cause: dict[str, Amount]
    exposed_communication_us: Amount  # a part of `busy_us`


class IdleTime(Record, kw_only=True):
    """Idle time, with the operator and the line of source behind it where the trace has them."""

    cause: str
    op: str | None = None
    line: str | None = None
    idle_us: Amount
    start_us: Sparse[Signed] = None  # of a single gap, from the device's first kernel


class DeviceTimeline(Breakdown, kw_only=True):
    """How a device spent the time from its first kernel to its last."""

    device: int | str
    name: str | None = None
    kernels: Count = 0
    steps: list[Breakdown] = []
    culprits: list[IdleTime] = []
    gaps: list[IdleTime] = []  # the longest
    busy_shares: list[Ratio] = []  # of equal parts of the span


class StepTimes(Record, kw_only=True):
    """The elapsed time of each step. A trace that marks no steps counts as one."""

    marked_by: str | None = None
    elapsed_us: list[Amount]


class KernelTotal(Record, kw_only=True):
    """All runs of one kernel."""

    kernel: str
    kind: str
    calls: Count
    device_us: Amount


class StepPart(Record, kw_only=True):
    """The time that one thing takes in a step of each of two traces."""

    name: str
    a_us: Signed
    b_us: Signed

    @property
    def change_us(self) -> float:
        return self.b_us - self.a_us


class StepAccount(Record, kw_only=True):
    """Why a step takes another time. `operators` and `idle` add up to the step, and so do `kernels` and `idle`."""

    step: StepPart
    operators: list[StepPart]  # the largest change first, here and in the next two
    kernels: list[StepPart] = []
    idle: list[StepPart] = []  # by cause
    kernels_by_kind: bool = False  # the traces share few kernels, as those of different vendors do
