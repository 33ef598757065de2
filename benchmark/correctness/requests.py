"""What the harness can request of a worker that holds one side: the reference, or a candidate.

A trial is `BuildSide` and `RunReference` for the reference, `BuildSide` and `RunCandidate` for the candidate, and then
`JudgeAnswer` for the reference. Most other requests work on what the last trial has left in the worker.
"""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.correctness import messages
from benchmark.process.requests import Request


class FitProblem(Request[messages.ProblemSizes]):
    """Shrink a problem's constants until one call of it is small enough."""

    case: messages.ProblemCase
    elements: int  # roughly, of all that one call holds and makes
    pinned: Sequence[str]  # constants that must stay as they are


class BuildSide(Request[messages.BuiltSide]):
    """Build a case's inputs and modules, in the place of the side that the worker holds."""

    case: Case
    settings: Settings
    seed: int


class RunReference(Request[messages.ReferenceInfo]):
    """Run the side as the reference, and keep its answer."""

    scenario: messages.Scenario
    candidate_settings: Settings


class RunCandidate(Request[messages.Answer]):
    """Run the side as a candidate, and return its answer."""

    scenario: messages.Scenario
    reference_info: messages.ReferenceInfo


class JudgeAnswer(Request[messages.Judgement]):
    """Compare a candidate's answer with the one that the reference has kept."""

    answer: messages.Answer


class GaugeStrength(Request[messages.Strength]):
    """Find out whether wrong answers would have failed the last trial."""


class Observe(Request[str | None]):
    """Look for a side effect. The reply describes it, or is None."""

    side_effect: messages.SideEffect


class TryOffsets(Request[str | None]):
    """Run the candidate's Triton kernels on tensors that have no memory. The reply says what overflows."""

    case: Case
    settings: Settings
    backward: bool
    index: int  # the value of every integer that a kernel loads


class FindKernelGaps(Request[messages.KernelGaps]):
    """List the side's operators that its device lacks. Backward runs too if there are `gradients` to give."""

    gradients: tuple[str, ...]


class RecordLayers(Request[bytes]):
    """Return what goes into and out of each module of the reference in the last trial, packed."""


class ProbeLayers(Request[messages.ProbeAnswer]):
    """Run each module of the candidate on the inputs that were recorded from the reference."""

    scenario: messages.Scenario
    reference_info: messages.ReferenceInfo
    recorded: bytes | None  # None: as in the last probe
    probe: messages.LayerProbe


class JudgeLayers(Request[messages.ProbeJudgement]):
    """Compare the candidate's modules with the reference's, one by one."""

    probe: messages.LayerProbe
    answer: messages.ProbeAnswer


class Draw(Request[bytes]):
    """Return the outputs of a random candidate under many seeds, packed."""


class JudgeDraws(Request[str | None]):
    """Compare the distribution of a candidate's draws with the reference's. The reply says how it differs."""

    draws: bytes
