"""The requests that the parent can send to a worker, for any command.

A request is a dataclass that names the type of its reply: `Request[float]` is answered with a float, or with a
`Failure`. `benchmark/worker/serve.py` maps each request to its handler.

A worker keeps what it measures in numbered *slots*. Each holds one *subject*: a case whose inputs have been built. One
round of a case typically sends:

    Prepare(slot, case, ...)       build the inputs
    OpenPass(slot, "forward")      compile if need be, and make the first call
    TimeSlices([...])              time slices of calls, as often as needed
    OpenPass(slot, "backward")     and the same for the other pass
    Release()                      empty the slots

Some requests wait until the core runs at full speed. That is when the reference workload, a fixed piece of Python
(`measure/worker/reference.py`), takes at most `limit_us`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, dataclass_transform

from benchmark.analysis.limits import Peak
from benchmark.base.settings import Settings, SourceTree
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import Values
from benchmark.models.cases import ModelCase, RewriteCase, ScriptCase
from benchmark.models.graph_summary import NodeSummary, Span
from benchmark.models.range_cases import Origin
from benchmark.process import messages

Reply = TypeVar("Reply")


@dataclass_transform()
class Request(Generic[Reply]):
    """The base of all requests. Each subclass becomes a dataclass, and `Reply` is the type of its reply."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls)

    @classmethod
    def handled_by(cls, handler: Callable[[Self], Reply]) -> dict[type, Callable[[Any], Any]]:
        """Return an entry for a worker's table of handlers. Making it here lets mypy check the handler's types."""
        return {cls: handler}


# Starting


class Load(Request[None]):
    """Load the user's code and objects. This is the first request to every worker."""

    sources: Sequence[str]  # the files, libraries and modules of --load
    objects: messages.UserObjects
    preloaded: Sequence[str]  # libraries that must be in the process
    folder: str  # to work in; the parent's may have changed since the fork server started
    tree: SourceTree | None = None  # the version of the user's project to import, in place of the installed one


class ListSources(Request[messages.Sources]):
    """List the files that the user's code has imported since this request was last sent."""


class StartTests(Request[None]):
    """Start a pytest session on the given paths. It lasts until `EndTests`."""

    paths: Sequence[str]
    checkout: str | None = None  # the root of the git checkout that the worker works in, if any


class EndTests(Request[None]):
    """End the pytest session, which lets its fixtures clean up."""


class ResolveSettings(Request[messages.ResolvedSettings]):
    """Check settings against the worker's machine, and fill in their defaults: the device and the number of threads."""

    settings: Settings


class ApplySettings(Request[None]):
    """Put the process into the state that resolved settings describe. It is sent once, before the first case."""

    settings: Settings
    leaves_heap_alone: bool = False  # do not steer glibc's heap; see `process/worker/heap.py`


class WarmUpDevice(Request[None]):
    """Keep an accelerator busy for some seconds, so that it leaves the low clock at which it idles."""

    device: str
    seconds: float


# Finding cases


class SelectCases(Request[list[Case]]):
    """List the catalogue's cases for a selection and a dtype."""

    selection: messages.Selection
    dtype: str


class IdentifyCases(Request[list[Case]]):
    """Check the user's cases, and fill in their operators and categories. Only those in the selection are returned."""

    cases: Sequence[Case]
    selection: messages.Selection = messages.Selection()


class FindUnknown(Request[list[str | None]]):
    """Find the cases that this side's code lacks. The reply has the reason for each case, or None if it is known."""

    cases: Sequence[Case]


class ListTests(Request[list[Case]]):
    """List the benchmarks that the running pytest session has collected."""


class FindDomains(Request[list[list[list[Values | None]]]]):
    """Find the values that operators need in their inputs, such as positive ones for `log`.

    The reply is indexed by case, call of the rotation, and input. None means that the operators do not restrict it.
    """

    cases: Sequence[Case]


class ListRules(Request[list[dict[str, Any]]]):
    """Describe the selected operators of the catalogue, as rows for `opperf list`."""

    selection: messages.Selection


class ListUncovered(Request[tuple[list[dict[str, str]], dict[str, Any]]]):
    """Compare the catalogue with the installed torch. The reply is a row for each gap, and the overall counts."""


# Measuring


class Prepare(Request[None]):
    """Build a case's inputs, and keep the resulting subject in a slot."""

    slot: int
    case: Case
    settings: Settings
    seed: int
    facts: messages.CaseFacts | None  # from an earlier worker, if one has had this case
    is_private: bool = False  # its inputs' values will change, so it shares none with an earlier job


class OpenPass(Request[messages.Opened | None]):
    """Make a pass ready for timing, and run it once. The reply is None if the subject has no such pass.

    Later requests for the slot apply to this *open* pass.
    """

    slot: int
    direction: str  # "forward" or "backward"


class ExaminePass(Request[messages.Behaviour]):
    """Find how the open pass uses the heap, and whether its time depends on the values of its inputs."""

    slot: int
    tries_values: bool  # false: skip the test of values


class AdaptPass(Request[None]):
    """Set the open pass up for what `ExaminePass` has found, in this worker or an earlier one."""

    slot: int
    maps_blocks: bool  # as in `HeapUse`
    value_sets: int  # how many sets of input values to rotate through
    weight_sets: int = 1  # how many copies of its weights to rotate through


class ReplayStep(Request[list[messages.Replayed]]):
    """Time several open passes one after the other, in the order in which a model's step calls them.

    Each call then finds the caches much as it would in the model. The reply has one entry for each slot.
    """

    slots: Sequence[int]
    order: Sequence[int]  # the calls of one step, each as an index into `slots`
    seconds: float  # how much time to collect, in whole steps that ran at full speed
    limit_us: float
    patience: float  # how many seconds to wait for such steps


class TimePageFault(Request[float]):
    """Measure the cost of one page fault in microseconds, while the core runs at full speed."""

    limit_us: float


class TimeSlices(Request[list[messages.Timing]]):
    """Time the given slices one after the other. The reply has one `Timing` for each."""

    slices: Sequence[messages.SliceOrder]


class TimeSingly(Request[messages.SingleTimes]):
    """Time each of some calls of the open pass by itself, which shows their spread."""

    slot: int
    calls: int
    untimed: int = 0  # warm-up calls, made first


class TimeCpu(Request[tuple[float, float]]):
    """Measure the CPU time of some calls, over all threads. The reply is that and the wall time, in microseconds.

    The wall time is 0 if other work kept the threads waiting for a core.
    """

    slot: int
    calls: int


class HoldPass(Request[int | None]):
    """Keep the open pass alive after its slot is released, so that it can be visited for as long as the worker lives.

    The reply is the number by which `Visit` names it, or None if there is no memory to spare.
    """

    slot: int
    made_bytes: int  # what it holds beyond its arguments, roughly


class Visit(Request[messages.Timing | None]):
    """Wait until the core runs at full speed, time a few short slices, and return the quickest.

    The reply is None if the core did not reach full speed in time.
    """

    number: int  # of a slot, or of a held pass
    is_held: bool  # `number` came from `HoldPass`
    calls: int  # in each slice
    limit_us: float
    patience: float  # how many seconds to wait for full speed
    insist: bool  # after that wait, time the slices at whatever speed


class Profile(Request[messages.Profiled]):
    """Run some calls of the open pass under torch's profiler, and return its events."""

    slot: int
    calls: int


class CountDetails(Request[messages.MemoryAndWorkCounts]):
    """Count the memory that one call of the open pass allocates, and the bytes and FLOPs of its work."""

    slot: int


class CountInstructions(Request[messages.InstructionCounts]):
    """Count the CPU instructions that the open pass executes, with hardware counters or callgrind."""

    slot: int


class ChangeValues(Request[list[messages.Reaction | None]]):
    """Write new values into the inputs of the open passes, and report how each pass reacts.

    This exposes code that only seems fast because it returns a remembered result. The values are the same in any
    worker. An entry of the reply is None if there was nothing to observe for that slot.
    """

    slots: Sequence[int]
    variant: int  # chooses the new values
    fixed: tuple[int, ...]  # inputs that some side cannot draw again


class PackOutputs(Request[bytes]):
    """Serialize the outputs of the open pass, for `CompareOutputs` in another worker."""

    slot: int
    is_later: bool = False  # as in `CompareOutputs`


class CompareOutputs(Request[messages.Difference]):
    """Judge another side's outputs against those of `slot`. It goes to the worker of the side that counts as right."""

    slot: int
    actual: int | bytes  # another slot, or the packed outputs of another process
    agreement: messages.Agreement
    any_dtype: bool  # the two sides' outputs may differ in dtype
    rounding: tuple[str, ...] = ()  # dtypes that a side computes in, whichever its results have
    is_later: bool = False  # the outputs are those of the last of several calls in a row, on the state that they leave


class IsRepeatable(Request[bool]):
    """Find whether two calls of the open pass give the same outputs."""

    slot: int


class CheckAccuracy(Request[messages.Difference]):
    """Compare the outputs of the open pass with those of the same call in float64."""

    slot: int


class ListFlags(Request[list[Flag]]):
    """List the flags that the subject has gathered so far, such as a graph break."""

    slot: int


class Release(Request[list[str]]):
    """End a round, and free its subjects unless `keep_slots` is set.

    The reply lists the modules that were imported on demand since the last `Release`. The fork server then imports
    them, so that later workers need not.
    """

    keep_slots: bool = False


class MeasurePeak(Request[float]):
    """Measure one of the device's limits, such as its memory bandwidth or its rate of matrix products."""

    settings: Settings
    peak: Peak
    may_profile: bool = True


# Models


class ProfileModel(Request[messages.ModelProfile]):
    """Run a model's steps under the profiler, and record which operators they call."""

    case: ModelCase
    settings: Settings
    sampling: messages.ProfileOptions


class ListCalls(Request[messages.ListedCalls]):
    """Record the calls of an hf: model from its configuration, without its weights."""

    case: ModelCase
    settings: Settings
    train: bool
    seed: int


class ProfileScript(Request[messages.ModelProfile]):
    """Run a training script, profile some of its steps, and stop it. The worker ends with it."""

    case: ScriptCase
    settings: Settings  # as the user gave them: only the threads and the device apply, and the script may change those
    sampling: messages.ProfileOptions
    begun: messages.ModelProfile | None = None  # what earlier runs have measured, of a script that ends too soon


class CountRewrites(Request[dict[str, dict[str, int]]]):
    """Apply rewrite passes to a model's graph. The reply counts, for each pass, the changes of each kind."""

    case: RewriteCase
    settings: Settings
    seed: int


class ListNodes(Request[list[NodeSummary]]):
    """Export a model, and describe each node of its graph."""

    origin: Origin


class SaveRange(Request[None]):
    """Save a range of a model's graph to a .pt2 file, as an exported program of its own."""

    origin: Origin
    span: Span
    path: str
