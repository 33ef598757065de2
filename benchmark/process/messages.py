"""The records that travel between the parent and its workers, inside requests and as replies.

They are pickled, and hold no tensors, so that the parent can read them without torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmark.analysis.limits import Work
from benchmark.analysis.slices import Slice
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement, Flag, Status
from benchmark.models.step_times import StepTime
from benchmark.process.module_state import Assignment

MARKER = "opperf call"  # the profiler annotation around each measured call

# A step that stores its key in the wrong slot gives the right output, and only its next calls do not. So sides with
# state are compared again in the last of this many calls in a row.
CALLS_IN_A_ROW = 3
AFTER_EARLIER_CALLS = "in the third call in a row, on the state that the first two have left"


class Failure(NamedTuple):
    """The reply to any request that fails."""

    status: Status
    reason: str
    fatal: bool = False  # the worker cannot be used again
    is_usage: bool = False  # the reason says what the user has to change, and needs no preface
    lacks_memory: bool = False


@dataclass(frozen=True)
class Selection:
    """A part of the catalogue of operators. Empty `categories` or `ops` select all."""

    categories: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()  # globs
    preset: str = "default"  # which sizes: the name of a preset, or "int64"


@dataclass(frozen=True)
class UserObjects:
    """The functions, tensors and module state that a Python program hands to its workers, pickled by cloudpickle."""

    path: tuple[str, ...] = ()  # the program's sys.path, for functions that were pickled by reference
    rules: Mapping[str, bytes] = field(default_factory=dict)
    tensors: Mapping[str, bytes] = field(default_factory=dict)  # by the name that `T(values=...)` gives
    state: tuple[Assignment, ...] = ()  # of the modules that the functions use


class Sources(NamedTuple):
    """The files of the modules that a worker has imported, apart from those of Python, torch and opperf."""

    files: frozenset[str] = frozenset()
    unbuilt: frozenset[str] = frozenset()  # compiled modules that the source tree lacks, and that exist elsewhere

    def joined(self, other: Sources) -> Sources:
        """Return the union of the two."""
        return Sources(self.files | other.files, self.unbuilt | other.unbuilt)


class ResolvedSettings(NamedTuple):
    """The reply to `ResolveSettings`: the complete settings, and what the worker knows of its machine."""

    settings: Settings  # with the machine's defaults filled in
    environment: dict[str, Any]  # the versions and hardware that are saved with a result
    gpu: str | None = None  # tells one accelerator of a machine from another
    accelerators: tuple[str, ...] = ()  # all that torch can use here
    controls_heap: bool = False  # a worker can put the allocator into a known state, whatever ran before


# Timing


@dataclass
class CaseFacts:
    """What one worker finds out about a case by running it. It is passed to later workers, which then need not."""

    resolved: str = ""  # the call's text with every default filled in
    mutated: tuple[int, ...] | None = None  # the numbers of the inputs that the call writes to; None: not yet known
    reshaped: bool = False  # the call changes more than its inputs' values: a shape, strides, or a list of them
    has_state: bool = False  # it changes objects that outlive it, so each worker has to watch its own first call
    rewound: tuple[str, ...] = ()  # the names of the variables among those that are put back before each call
    state_steers_results: bool = False  # see `CallState.steers_results`
    grads: tuple[int, ...] | None = None  # the numbers of the inputs that get a gradient; None: not yet known
    made_grads: tuple[str, ...] = ()  # the text of those among `grads` that a --let made
    inputs: tuple[str, ...] = ()  # a name for each, which is the same for the same input of another side
    fixed: tuple[int, ...] = ()  # inputs that cannot be drawn again: they were given, or something was made from them
    agreement: Agreement = Agreement.VALUES  # how closely two right results can be expected to agree
    is_random: bool = False  # it draws from torch's generator, which is why only shapes can agree
    is_step: bool = False  # it does a whole training step
    runs_users_code: bool = False  # which, unlike torch's operators, may have costs that only some calls pay
    flags: list[Flag] = field(default_factory=list)

    @property
    def changes_arguments(self) -> bool:
        """Whether a call leaves its arguments unfit for the next."""
        return bool(self.mutated) or self.reshaped

    @property
    def rounding(self) -> str | None:
        """The dtype whose precision products have where the device uses TF32 by default, as in `Settings.rounding`."""
        return "float16" if Flag.TF32 in self.flags else None


class Compiled(NamedTuple):
    """What it took to compile a pass, and the compiler's options that were in force."""

    compile_us: float
    cached: bool | None  # the compiler's work was found on disk; None: not known
    options: dict[str, Any]


class Opened(NamedTuple):
    """The reply to `OpenPass`: the pass has run once, and this is how its slices have to be sized."""

    first_us: float  # the time of the first call
    facts: CaseFacts
    most_calls: int | None  # the limit for one slice, if each call needs untimed work such as restoring its inputs
    step: int  # the calls in one whole rotation; a slice has a multiple of this many
    compiled: Compiled | None = None  # None if the backend is eager
    untimed_us: float = 0.0  # the time of a call's untimed work, where that dwarfs the call
    wait_us: float = 0.0  # what it costs to wait for an accelerator at the end of a slice


class SliceOrder(NamedTuple):
    """An instruction to time one slice: so many consecutive calls of a slot's open pass, as a whole."""

    slot: int
    calls: int
    untimed: int = 0  # warm-up calls, made first
    returns_memory: bool = False  # glibc returns what each call frees to the kernel


class Timing(NamedTuple):
    """The time of one slice, with the signs of how fast and how busy the machine was around it."""

    time_us: float  # of all its calls together
    reference_us: float  # the time of the reference workload beside it, which tells the machine's speed
    page_faults: int  # of all its calls together
    waiting: float = 0.0  # the time that threads spent waiting for a core, as a share of the request's
    cycles_us: float = 0.0  # the time of a fixed number of the core's cycles; 0 if the calls ran on an accelerator
    growth_faults: int = 0  # those of the page faults whose pages the process has kept, because its heap grew

    def as_slice(self, process: int, round_number: int, calls: int) -> Slice:
        """Return the `Slice` that is saved for this timing, which adds where it was taken and how many calls it had."""
        return Slice(process, round_number, calls, self.time_us, self.reference_us, self.cycles_us, self.page_faults)


class SingleTimes(NamedTuple):
    """The reply to `TimeSingly`: the time of each call."""

    times_us: list[float]
    waiting: float = 0.0  # as in `Timing`


class HeapUse(NamedTuple):
    """How one call uses glibc's allocator. `process/worker/heap.py` explains why that changes its time."""

    heap_bytes: int = 0  # that it touches in the heap
    has_two_states: bool = False  # whether it takes page faults there depends on the heap's history
    maps_blocks: bool = False  # it allocates blocks so large that glibc maps each of them anew


class Behaviour(NamedTuple):
    """The reply to `ExaminePass`: what a pass's time depends on, beyond its shapes."""

    heap: HeapUse = HeapUse()
    value_sets: int = 1  # sets of inputs to rotate through; more than one if it is quicker on values that it has seen
    call_us: float = 0.0  # the rough time of a call; the mean, if `stretch` is above 1
    stretch: int = 1  # the rotations that a slice needs, to hold a cost that only some calls pay


class Replayed(NamedTuple):
    """The times of one case's calls in a replay of a model's step."""

    times_us: list[float]  # of each call
    timing: Timing  # of all of them


class DeviceTime(NamedTuple):
    """The time of one call on an accelerator, by the device's own clock."""

    us: float
    flag: Flag  # how it was taken


class Profiled(NamedTuple):
    """The reply to `Profile`: the profiler's events for some calls."""

    records: list[tuple[Any, ...]]  # as `dumps.records.raw_events` gives them
    calls_us: list[float]  # the wall time of each call, with all that the profiler adds to it
    is_synchronous: bool  # the device queues nothing
    stand_in: DeviceTime | None = None  # the device's time, taken otherwise if the profiler sees no kernels


class MemoryAndWorkCounts(NamedTuple):
    """The memory that one call allocates, and the work that it does. A field is None if it cannot be observed."""

    peak_bytes: int | None = None
    allocations: int | None = None
    largest_allocation_bytes: int | None = None
    work: Work | None = None


class InstructionCounts(NamedTuple):
    """The instructions that a pass executed. Each count is a hardware counter's number, or a dump from callgrind."""

    calls: int  # in each sample
    samples: list[int | bytes]
    empty: int | bytes  # the count for the same loops without calls, which is to be subtracted


class Difference(NamedTuple):
    """The outcome of comparing outputs with those that count as right."""

    max_error: float | None  # the largest absolute difference; None if values were not compared
    problem: str | None  # what is wrong, in words; None if the outputs agree


class Reaction(NamedTuple):
    """How a call behaved after new values were written into its inputs' memory. See `ChangeValues`."""

    changed: tuple[str, ...]  # the names of the inputs that got new values
    seen_us: float  # the time of one call on the old values, on caches at least as cold
    new_us: float  # the time of the first call on the new values, without any wait for a core
    is_identical: bool  # its outputs are what they were, bit for bit
    is_different: bool  # they moved by more than rounding
    overwritten: tuple[str, ...]  # inputs that it wrote to, though its very first call did not


# Profiling a model


@dataclass(frozen=True)
class ProfileOptions:
    """How `ProfileModel` runs a model."""

    train: bool = False  # profile a training step, and not inference
    warmup: int | None = None  # steps before the profiled ones; None: as many as the kind of step needs
    runs: int | None = None  # profiled steps; None: as many as fit
    seed: int = 0
    save_cases: bool = False  # also record each operator's call as a case


class Place(NamedTuple):
    """Where an operator was called: the model's submodule, and the line of the user's code."""

    module: str | None = None
    line: str | None = None  # FILE:NUMBER


class OperatorCall(NamedTuple):
    """The inputs and the place of one operator's call in a profiled step."""

    shapes: list[Any]
    dtype: str | None  # of its first floating input, else its first
    place: Place


class StepTrace(NamedTuple):
    """One run of the profiler over some steps of a model."""

    records: list[Any]  # as `dumps.records.raw_events` gives them
    calls: list[OperatorCall]  # for each record that is an operator; none if shapes were not recorded
    wall_us: float | None = None  # the length of its steps under the profiler, without loading data
    works: tuple[Work | None, ...] = ()  # what its labels of work stand for


@dataclass
class TrainingFacts:
    """What is known of a training loop beyond its traces."""

    times: list[StepTime] = field(default_factory=list)  # of consecutive steps, without the profiler
    device: str = "cpu"
    threads: int = 1
    ranks: int = 1  # that train together; this is the first of them
    is_as_under_torchrun: bool = False  # it was given the variables of a single rank
    begins_with_update: bool = False  # it has no optimizer, so its steps end with backward
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of its models' parameters and buffers
    is_too_long: bool = False  # a step has too many events to record its shapes and work
    spared_files: list[str] = field(default_factory=list)  # that the script was kept from changing
    script_steps: int | None = None  # after which the script ends, if it has been seen to
    stages_done: int = 0
    later_failure: str | None = None  # why the script failed when it was run again, so that stages are missing
    is_complete: bool = False  # if not, the script has to run again


class GenerationTime(NamedTuple):
    """The time of one call of transformers' `generate`, without the profiler."""

    first_token_us: float
    decode_us: float  # from the first new token to the end
    later_tokens: int  # that each sequence has gained in that time


class ListedCalls(NamedTuple):
    """The reply to `ListCalls`. `calls` and `left_out` are as in a `ModelProfile`."""

    calls: list[tuple[str, str]]
    left_out: Counter[tuple[str, str, str]]
    weight_bytes: int  # that the weights would take
    assumptions: list[str]  # about the values that depend on the weights


@dataclass
class ModelProfile:
    """The reply to `ProfileModel`: the traces of a model's steps, and the calls in them as cases."""

    steps: int  # in each trace
    traces: list[StepTrace] = field(default_factory=list)
    wall_us: list[float] = field(default_factory=list)  # of an unprofiled step, before each trace
    launching_us: float | None = None  # on an accelerator: until a step has returned, without a wait for its kernels
    varies: bool = False  # the operators differ from step to step
    has_unaligned_weights: bool = False
    rewound: tuple[str, ...] = ()  # the variables that a step changes, which were put back before each
    page_fault_us: float = 0.0  # about what an unprofiled step on the CPU spends in page faults
    work: StepTrace | None = None  # of one step, with the work of each operator
    generations: list[list[GenerationTime]] = field(default_factory=list)  # of the steps behind each of `wall_us`
    training: TrainingFacts | None = None  # for a script, or a function that does a whole step
    calls: list[tuple[str, str]] = field(default_factory=list)  # in their order: each one's text, and what was assumed
    page_faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # that each of `calls` takes in a step
    left_out: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # calls that make no case, and why
