"""What the harness asks of a worker that holds one side: the reference, or a candidate."""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.correctness import messages
from benchmark.process.requests import Request


class FitProblem(Request[messages.ProblemSizes]):
    case: messages.ProblemCase
    elements: int  # roughly, of all that one call holds and makes
    pinned: Sequence[str]


class BuildSide(Request[messages.BuiltSide]):
    case: Case
    settings: Settings
    seed: int


class RunReference(Request[messages.ReferenceInfo]):
    """Runs the reference."""

    scenario: messages.Scenario
    theirs: Settings  # the candidate's


class RunCandidate(Request[messages.Answer]):
    """Runs the candidate."""

    scenario: messages.Scenario
    reference_info: messages.ReferenceInfo


class JudgeAnswer(Request[messages.Judgement]):
    answer: messages.Answer


class GaugeStrength(Request[messages.Strength]):
    pass


class Observe(Request[str | None]):
    side_effect: messages.SideEffect


class TryOffsets(Request[str | None]):
    """Runs the candidate's Triton kernels on tensors that have no memory. The reply says what overflows."""

    case: Case
    settings: Settings
    backward: bool
    index: int  # the value of every integer that a kernel loads


class FindKernelGaps(Request[messages.KernelGaps]):
    """Runs the side that was posed last, and through backward if there are `gradients` to give."""

    gradients: tuple[str, ...]


class RecordLayers(Request[bytes]):
    """What goes into and out of each module of the reference, in the last trial."""


class ProbeLayers(Request[messages.Probed]):
    scenario: messages.Scenario
    reference_info: messages.ReferenceInfo
    recorded: bytes | None  # None: as in the last probe
    probe: messages.LayerProbe


class JudgeLayers(Request[messages.Located]):
    probe: messages.LayerProbe
    probed: messages.Probed


class Draw(Request[bytes]):
    """Outputs of a random candidate, under many seeds."""


class JudgeDraws(Request[str | None]):
    draws: bytes
