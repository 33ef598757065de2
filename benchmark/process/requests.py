"""What the parent can ask of a worker, for any command. Each request names the type of its reply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, dataclass_transform

from benchmark.analysis.limits import Peak
from benchmark.base.settings import Settings, SourceTree
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import Values
from benchmark.models.cases import ModelCase, RewriteCase
from benchmark.models.graph_summary import NodeSummary, Span
from benchmark.models.range_cases import Origin
from benchmark.process import messages

Reply = TypeVar("Reply")


@dataclass_transform()
class Request(Generic[Reply]):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls)

    @classmethod
    def handled_by(cls, answer: Callable[[Self], Reply]) -> dict[type, Callable[[Any], Any]]:
        """An entry for a worker's table of answers, made here so that its types are checked."""
        return {cls: answer}


# Starting


class Load(Request[None]):
    sources: Sequence[str]
    objects: messages.UserObjects
    preloaded: Sequence[str]  # libraries that must be in the process
    folder: str  # to work in; the parent's may have changed since the fork server started
    tree: SourceTree | None = None


class ListSources(Request[messages.Sources]):
    """The files that the user's code has imported since this worker was last asked."""


class StartTests(Request[None]):
    """Starts a session of pytest, which lasts until `EndTests`."""

    paths: Sequence[str]
    checkout: str | None = None  # the root of the one that the worker is in


class EndTests(Request[None]):
    """Lets the session's fixtures clean up."""


class ResolveSettings(Request[messages.ResolvedSettings]):
    settings: Settings


class ApplySettings(Request[None]):
    settings: Settings
    leaves_heap_alone: bool = False


class WarmUpDevice(Request[None]):
    """Keeps an accelerator busy, so that it leaves the low clock at which it idles."""

    device: str
    seconds: float


# Finding cases


class SelectCases(Request[list[Case]]):
    selection: messages.Selection
    dtype: str


class IdentifyCases(Request[list[Case]]):
    cases: Sequence[Case]
    selection: messages.Selection = messages.Selection()


class FindUnknown(Request[list[str | None]]):
    """Asks which cases this side's code lacks. The reply has the reason for each, or None if it has the case."""

    cases: Sequence[Case]


class ListTests(Request[list[Case]]):
    pass


class FindDomains(Request[list[list[list[Values | None]]]]):
    cases: Sequence[Case]


class ListRules(Request[list[dict[str, Any]]]):
    selection: messages.Selection


class ListUncovered(Request[tuple[list[dict[str, str]], dict[str, Any]]]):
    """Rows and counts."""


# Measuring. A slot holds one side's subject.


class Prepare(Request[None]):
    slot: int
    case: Case
    settings: Settings
    seed: int
    facts: messages.CaseFacts | None
    is_private: bool = False  # its inputs' values will change, so it shares none with an earlier job


class OpenPass(Request[messages.Opened | None]):
    """Makes a pass ready and runs it once. None: the subject has no such pass."""

    slot: int
    direction: str


class ExaminePass(Request[messages.Behaviour]):
    """Finds how the open pass uses the heap, and whether its time depends on its values."""

    slot: int
    tries_values: bool


class AdaptPass(Request[None]):
    """Sets the open pass up for what `ExaminePass` has found, in this worker or an earlier one."""

    slot: int
    maps_blocks: bool
    value_sets: int
    weight_sets: int = 1  # copies of its weights, which it takes in turn


class ReplayStep(Request[list[messages.Replayed]]):
    """Takes open passes in turn, as the operators of one model's step."""

    slots: Sequence[int]
    order: Sequence[int]  # the calls of a step, each by its place among `slots`
    seconds: float  # of whole steps beside which the reference workload takes at most `limit_us`
    limit_us: float
    patience: float  # seconds, for such steps


class TimePageFault(Request[float]):
    """The cost of one page fault in microseconds, at moments when the reference workload takes at most `limit_us`."""

    limit_us: float


class TimeSlices(Request[list[messages.Timing]]):
    slices: Sequence[messages.SliceOrder]


class TimeSingly(Request[messages.SingleTimes]):
    slot: int
    calls: int
    untimed: int = 0


class TimeCpu(Request[tuple[float, float]]):
    """The time that the process's threads spend on cores during these calls, and the clock's, in microseconds."""

    slot: int
    calls: int


class HoldPass(Request[int | None]):
    """Keeps the open pass for as long as the worker lives, under the number of the reply. None: there is no room."""

    slot: int
    made_bytes: int  # what it holds beyond its arguments, roughly


class Visit(Request[messages.Timing | None]):
    """The quickest of a few slices, once the reference workload takes at most `limit_us`. None: it did not in time."""

    number: int  # of a slot, or of a held pass
    is_held: bool
    calls: int  # in a slice
    limit_us: float
    patience: float  # seconds
    insist: bool  # after that, visit in any case


class Profile(Request[messages.Profiled]):
    slot: int
    calls: int


class CountDetails(Request[messages.MemoryAndWorkCounts]):
    slot: int


class CountInstructions(Request[messages.InstructionCounts]):
    slot: int


class ChangeValues(Request[list[messages.Reaction | None]]):
    """Writes new values into the open passes' inputs, the same in any worker. None: a side has nothing to show."""

    slots: Sequence[int]
    variant: int
    fixed: tuple[int, ...]  # inputs that some side cannot draw again


class PackOutputs(Request[bytes]):
    slot: int


class CompareOutputs(Request[messages.Difference]):
    """Judges another side's outputs. It goes to the worker of the side that counts as right."""

    slot: int
    actual: int | bytes  # another slot, or the packed outputs of another process
    agreement: messages.Agreement
    any_dtype: bool
    rounding: tuple[str, ...] = ()  # dtypes that a side computes in, whichever its results have


class IsRepeatable(Request[bool]):
    """Whether two calls give the same outputs."""

    slot: int


class CheckAccuracy(Request[messages.Difference]):
    """Against float64."""

    slot: int


class ListFlags(Request[list[Flag]]):
    slot: int


class Release(Request[list[str]]):
    """Ends a round. The reply is the modules that were imported on demand since the last one."""

    keep_slots: bool = False


class MeasurePeak(Request[float]):
    settings: Settings
    peak: Peak
    may_profile: bool = True


# Models


class ProfileModel(Request[messages.ModelProfile]):
    case: ModelCase
    settings: Settings
    sampling: messages.ProfileOptions


class CountRewrites(Request[dict[str, dict[str, int]]]):
    case: RewriteCase
    settings: Settings
    seed: int


class ListNodes(Request[list[NodeSummary]]):
    origin: Origin


class SaveRange(Request[None]):
    origin: Origin
    span: Span
    path: str
