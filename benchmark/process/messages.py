"""The records that travel in requests and replies between the parent and its workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmark.analysis.limits import Work
from benchmark.analysis.slices import Slice
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement, Flag, Status
from benchmark.process.module_state import Assignment

MARKER = "opperf call"  # the profiler annotation around each measured call


class Failure(NamedTuple):
    """The reply to any request that fails."""

    status: Status
    reason: str
    fatal: bool = False  # the worker cannot be used again
    is_usage: bool = False  # the reason says what the user has to change, and needs no preface
    lacks_memory: bool = False


@dataclass(frozen=True)
class Selection:
    """A part of the catalogue."""

    categories: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()  # globs
    preset: str = "default"  # or "int64"


@dataclass(frozen=True)
class UserObjects:
    """What a Python program hands to its workers, pickled by cloudpickle."""

    path: tuple[str, ...] = ()  # the program's sys.path, for functions that were pickled by reference
    rules: Mapping[str, bytes] = field(default_factory=dict)
    tensors: Mapping[str, bytes] = field(default_factory=dict)  # by the name that `T(values=...)` gives
    state: tuple[Assignment, ...] = ()  # of the modules that the functions use


class Sources(NamedTuple):
    """The files of imported modules, apart from those of Python, torch and opperf."""

    files: frozenset[str] = frozenset()
    unbuilt: frozenset[str] = frozenset()  # compiled modules that the source tree lacks, and that exist elsewhere

    def joined(self, other: Sources) -> Sources:
        return Sources(self.files | other.files, self.unbuilt | other.unbuilt)


class ResolvedSettings(NamedTuple):
    settings: Settings  # with the machine's defaults filled in
    environment: dict[str, Any]
    gpu: str | None = None  # tells one accelerator of a machine from another
    accelerators: tuple[str, ...] = ()  # all that torch can use here
    controls_heap: bool = False  # a worker can put the allocator into a known state, whatever ran before


# Timing


@dataclass
class CaseFacts:
    """What one worker finds out about a case by trying it, so that later ones need not."""

    resolved: str = ""
    mutated: tuple[int, ...] | None = None  # inputs, by their number
    reshaped: bool = False  # the call changes an input's shape or strides, not just its values
    grads: tuple[int, ...] | None = None
    made_grads: tuple[str, ...] = ()  # those of `grads` that a let made, as text
    inputs: tuple[str, ...] = ()  # a name for each, which is the same for the same input of another side
    fixed: tuple[int, ...] = ()  # inputs that cannot be drawn again: they were given, or something was made from them
    agreement: Agreement = Agreement.VALUES
    is_random: bool = False  # it draws from torch's generator, which is why only shapes can agree
    runs_users_code: bool = False  # which, unlike torch's operators, may have costs that only some calls pay
    flags: list[Flag] = field(default_factory=list)

    @property
    def rounding(self) -> str | None:
        """As `Settings.rounding`, where the device does that unasked."""
        return "float16" if Flag.TF32 in self.flags else None


class Compiled(NamedTuple):
    compile_us: float
    cached: bool | None  # the compiler's work was found on disk; None: not known
    options: dict[str, Any]


class Opened(NamedTuple):
    """A pass is ready to be timed, and has run once."""

    first_us: float
    facts: CaseFacts
    most_calls: int | None  # in one slice, where each call brings untimed work with it
    step: int  # a slice is a multiple of this many calls: one turn of a rotation
    compiled: Compiled | None = None  # unless the backend is eager
    untimed_us: float = 0.0  # of that work, where it dwarfs the call
    wait_us: float = 0.0  # that it costs to wait for an accelerator at the end of a slice


class SliceOrder(NamedTuple):
    slot: int
    calls: int
    untimed: int = 0  # calls made first
    returns_memory: bool = False  # glibc returns what each call frees to the kernel


class Timing(NamedTuple):
    time_us: float
    reference_us: float
    page_faults: int
    waiting: float = 0.0  # the time that threads spent waiting for a core, as a share of the request's
    cycles_us: float = 0.0  # of a fixed number of the core's cycles; 0 if the calls ran on an accelerator
    growth_faults: int = 0  # those of the page faults whose pages the process has kept, because its heap grew

    def as_slice(self, process: int, round_number: int, calls: int) -> Slice:
        return Slice(process, round_number, calls, self.time_us, self.reference_us, self.cycles_us, self.page_faults)


class SingleTimes(NamedTuple):
    times_us: list[float]
    waiting: float = 0.0


class HeapUse(NamedTuple):
    """What one call asks of glibc's allocator."""

    heap_bytes: int = 0  # that it touches in the heap
    has_two_states: bool = False  # whether it takes page faults there depends on the heap's history
    maps_blocks: bool = False  # it allocates blocks so large that glibc maps each of them anew


class Behaviour(NamedTuple):
    """What a pass's time depends on, beyond its shapes."""

    heap: HeapUse = HeapUse()
    value_sets: int = 1  # that it should rotate through; more than one if it is quicker on values that it has seen
    call_us: float = 0.0  # a rough time; the mean, if it has a stretch
    stretch: int = 1  # the rotations that a slice needs, to hold a cost that only some calls pay


class Replayed(NamedTuple):
    """The calls of one case in a replay of a model's step."""

    times_us: list[float]  # of each call
    timing: Timing  # of all of them


class DeviceTime(NamedTuple):
    """Of one call on an accelerator, by its own clock."""

    us: float
    flag: Flag  # how it was taken


class Profiled(NamedTuple):
    records: list[tuple[Any, ...]]  # as `dumps.records.raw_events` gives them
    calls_us: list[float]  # each call by the clock, with all that the profiler adds to it
    is_synchronous: bool  # the device queues nothing
    stand_in: DeviceTime | None = None  # where the profiler sees no kernels


class MemoryAndWorkCounts(NamedTuple):
    """Of one call. None for what cannot be seen."""

    peak_bytes: int | None = None
    allocations: int | None = None
    largest_allocation_bytes: int | None = None
    work: Work | None = None


class InstructionCounts(NamedTuple):
    """Of instructions. Each is the hardware's number, or a dump of callgrind's."""

    calls: int  # in each sample
    samples: list[int | bytes]
    empty: int | bytes  # of the same loops without calls


class Difference(NamedTuple):
    max_error: float | None
    problem: str | None  # None: the outputs agree


class Reaction(NamedTuple):
    """Of a call to new values in its inputs' memory."""

    changed: tuple[str, ...]  # the inputs that got them
    seen_us: float  # of one call before that, on caches at least as cold
    new_us: float  # of the first call after, without any wait for a core
    is_identical: bool  # its outputs are what they were, bit for bit
    is_different: bool  # they moved by more than rounding
    overwritten: tuple[str, ...]  # inputs that it wrote to, though its very first call did not


# Profiling a model


@dataclass(frozen=True)
class ProfileOptions:
    train: bool = False
    warmup: int = 2
    runs: int | None = None  # profiled steps; None: as many as fit
    seed: int = 0
    save_cases: bool = False


class Place(NamedTuple):
    """Where an operator was called."""

    module: str | None = None
    line: str | None = None  # FILE:NUMBER


class OperatorCall(NamedTuple):
    shapes: list[Any]
    dtype: str | None  # of its first floating input, else its first
    place: Place


class StepTrace(NamedTuple):
    records: list[Any]  # as `dumps.records.raw_events` gives them
    calls: list[OperatorCall]  # for each record that is an operator


@dataclass
class ModelProfile:
    steps: int  # in each trace
    traces: list[StepTrace] = field(default_factory=list)
    wall_us: list[float] = field(default_factory=list)  # of an unprofiled step, before each trace
    launching_us: float | None = None  # on an accelerator: until a step has returned, without a wait for its kernels
    varies: bool = False  # the operators differ from step to step
    calls: list[tuple[str, str]] = field(default_factory=list)  # in their order: each one's text, and what was assumed
    page_faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # that those take in a step
    left_out: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by operator, shapes and reason
