"""The rows and the header of `run`."""

from collections.abc import Iterable
from typing import Any, Self

from msgspec import field

from benchmark.analysis.slices import Slice
from benchmark.analysis.stats import tidy
from benchmark.base.settings import PASSES
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.result import Result
from benchmark.results.rows.common import Row
from benchmark.results.rows.records import Amount, Count, IfSet, Interval, Positive, Ratio, Record, Sparse

OWN_TIMER = "opperf"  # the `timer` of a result that no other tool has measured


class SavedSlice(Record, gc=False, omit_defaults=True):  # a large run has a million
    """A slice: consecutive calls that were timed as a whole."""

    process: int
    round: int
    calls: Positive
    time_us: Amount  # of all its calls
    reference_us: Amount  # of the reference workload beside it, which tells the machine's speed then
    page_faults: Sparse[Count] = None

    @classmethod
    def all_of(cls, slices: Iterable[Slice]) -> list[Self]:
        """Return measured slices as saved ones, with their times rounded."""
        return [
            cls(
                piece.process,
                piece.round,
                piece.calls,
                tidy(piece.time_us),
                tidy(piece.reference_us),
                piece.page_faults or None,
            )
            for piece in slices
        ]

    @property
    def call_us(self) -> float:
        """The mean time of one of its calls."""
        return self.time_us / self.calls


class PassColumns(Record, kw_only=True):
    """The fields of a pass that are also columns, in this order: of the CSV, of its reader, and of the page."""

    wall_us: Amount | None = None  # the typical time of a call, from each round's median
    p50_us: Amount | None = None
    p90_us: Amount | None = None
    p99_us: Amount | None = None
    op_us: Amount | None = None  # inside the operator, by the profiler
    first_us: Amount | None = None  # of the first call in a process
    at_least_us: Sparse[Amount] = None  # after a time-out in the first call
    peak_bytes: Amount | None = None
    page_faults: Amount | None = None
    bytes_moved: Amount | None = None
    flops: Amount | None = None
    gb_per_s: Amount | None = None
    gflop_per_s: Amount | None = None
    bound: str | None = None  # the limit of the machine that the call comes nearest to
    limit_share: Amount | None = None  # the time at that limit over the measured time
    speedup: Sparse[Ratio] = None
    max_error: Sparse[float] = None
    compile_us: Sparse[Amount] = None
    compile_cached: Sparse[bool] = None
    best_us: Amount | None = None  # the mean time of a call while nothing disturbs it
    cpu_us: Sparse[Amount] = None
    instructions: Sparse[Amount] = None
    counter: Sparse[str] = None  # of the instructions
    mean_us: Sparse[Amount] = None  # of all timed calls, at whichever speed the machine had
    page_fault_us: Sparse[Amount] = None  # the part of `best_us` that page faults take
    returned_us: Sparse[Amount] = None  # a call while glibc returns its memory, if the heap's history decides that


class Pass(PassColumns, kw_only=True):
    """Everything that was measured of a case's forward pass, or of its backward pass."""

    best_interval_us: Interval | None = None
    reused_interval_us: Sparse[Interval] = None  # with `returned_us`: the interval of `best_us` in its own state
    stretch_calls: Sparse[Count] = None  # that a slice needs, to hold a cost that only some calls pay
    value_sets: Sparse[Count] = None  # that the calls rotated through, since their time depends on their values
    returned_speedup: Sparse[Ratio] = None
    kernels_speedup: Sparse[Ratio] = None  # on an accelerator, where `speedup` is of the elapsed time
    cpu_interval_us: Sparse[Interval] = None
    best_reference_us: Sparse[Amount] = None  # the reference workload's least time beside a visit
    best_cycles_us: Sparse[Amount] = None  # of a fixed number of the core's cycles, at the best time's clock
    visits: Sparse[Count] = None
    wall_interval_us: Interval | None = None
    interval_covers: str | None = None
    op_interval_us: Interval | None = None
    speedup_interval: Sparse[Interval] = None
    single_calls: Count | None = None
    allocations: Sparse[Count] = None
    largest_allocation_bytes: Sparse[Amount] = None
    ops_us: dict[str, float] | None = None
    dispatched: dict[str, float | int] | None = None
    kernels_us: dict[str, float] | None = None
    instructions_by_function: Sparse[dict[str, Amount]] = None
    why_uncounted: Sparse[str] = None
    samples_us: Sparse[list[Amount]] = None  # another tool's repetitions
    slices: list[SavedSlice] = []
    visit_slices: Sparse[list[SavedSlice]] = None  # timed at moments of full speed: the quickest of each process
    returned_slices: Sparse[list[SavedSlice]] = None

    @property
    def time_us(self) -> float | None:
        """The best time, or the typical time of a result that has no best."""
        return self.wall_us if self.best_us is None else self.best_us

    @property
    def average_us(self) -> float | None:
        """The mean of all timed calls, or the typical time of a result that has none."""
        return self.wall_us if self.mean_us is None else self.mean_us

    @property
    def time_interval_us(self) -> Interval | None:
        """The confidence interval of `time_us`."""
        return self.wall_interval_us if self.best_us is None else self.best_interval_us


class RunRow(Row, kw_only=True):
    """One case under one set of settings, with both of its passes."""

    case: str
    op: str | None = None
    category: str | None = None
    count: Sparse[Amount] = None  # how often a model or a trace makes the call
    label: Sparse[str] = None  # of a merged row's run
    seed: int | None = None
    profiler: str | None = None
    status: str = Status.OK  # like a flag, it may be one that only a later release knows
    reason: str | None = None
    named_failed_pass: Sparse[str] = field(name="failed_pass", default=None)  # read it as `failed_pass`
    no_gradient: Sparse[bool] = None  # backward was requested, and the call has none
    flags: list[str] = []
    resolved: str | None = None  # the case with its dtypes, values and gradients filled in
    command: str | None = None
    baseline: Sparse[str] = None  # the backend that `speedup` is against
    speedup: Sparse[Ratio] = None
    max_error: Sparse[float] = None
    compile_us: Sparse[Amount] = None
    compile_cached: Sparse[bool] = None
    backend_options: Sparse[Any] = None
    gpu_state: Sparse[dict[str, Any]] = None
    forward: Pass | None = None
    backward: Pass | None = None

    @property
    def failed_pass(self) -> str | None:
        """The name "backward", if the status and the reason do not concern the forward pass.

        Release 0.1 said so only in the reason.
        """
        if self.named_failed_pass is None and (self.reason or "").startswith("backward: "):
            return "backward"
        return self.named_failed_pass

    @property
    def is_withheld(self) -> bool:
        """True if a pass has no time because other processes disturbed its samples."""
        return Flag.BUSY in self.flags and any(saved.time_us is None and saved.visits == 0 for saved in self.passes)

    def in_pass(self, direction: str) -> Pass:
        """Return the pass "forward" or "backward", which is empty if the row has none."""
        return getattr(self, direction) or Pass()

    @property
    def passes(self) -> list[Pass]:
        """The passes that the row has, forward first."""
        return [saved for name in PASSES if (saved := getattr(self, name))]

    @property
    def time_us(self) -> float:
        """The time of the forward pass plus that of the backward pass."""
        return sum(saved.time_us or 0 for saved in self.passes)


class SavedPeak(Row, kw_only=True):
    """The best that the machine reaches under one limit, which a pass's `limit_share` is set against."""

    limit: str
    # What it was measured for. The limit of a product names a `dtype` in their place.
    direction: Sparse[str] = field(name="pass", default=None)
    working_set_bytes: IfSet[Amount] = 0
    # Its value, which is one of these.
    wall_us: IfSet[Amount] = 0
    gb_per_s: IfSet[Amount] = 0
    gflop_per_s: IfSet[Amount] = 0


class RunResult(Result[RunRow], kw_only=True):
    """The result of `run`, or of another benchmark tool."""

    kind: str = "run"
    label: Sparse[str] = None  # names the run in a history
    peaks: IfSet[list[SavedPeak]] = []
    source: Sparse[str] = None  # the format that it was read from, if that was not our JSON
    timer: IfSet[str] = OWN_TIMER  # the tool that took the times
