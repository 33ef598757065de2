"""How a worker answers the requests of `verify`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmark.calls.worker import outputs
from benchmark.correctness import requests
from benchmark.correctness.messages import BuiltSide, Probed, ReferenceInfo, Strength
from benchmark.correctness.worker.sides import candidate, draws, fitting, kernel_gaps, layers, side_effects
from benchmark.correctness.worker.sides.reference import ReferenceRun
from benchmark.correctness.worker.sides.runner import SideRunner
from benchmark.models.cases import ModelCase
from benchmark.process.worker import heap


def _try_offsets(ask: requests.TryOffsets) -> str | None:
    from benchmark.correctness.worker.sides.blanks import step_on_blanks
    from benchmark.correctness.worker.triton.offsets import overflow_in  # it imports Triton

    return overflow_in(step_on_blanks(ask.case, ask.settings, ask.backward), ask.index)


class Verifier:
    side: SideRunner
    expected: ReferenceRun

    def __init__(self) -> None:
        self._gauged: ReferenceRun | None = None
        self._built: tuple[Any, ...] | None = None

    def answers(self) -> dict[type, Callable[[Any], Any]]:
        return {
            **requests.FitProblem.handled_by(lambda ask: fitting.fit(ask.case, ask.elements, ask.pinned)),
            **requests.BuildSide.handled_by(self._build),
            **requests.RunReference.handled_by(self._expect),
            **requests.RunCandidate.handled_by(
                lambda ask: candidate.attempt(self.side, ask.scenario, ask.reference_info)
            ),
            **requests.JudgeAnswer.handled_by(lambda ask: self.expected.judge(ask.answer)),
            **requests.TryOffsets.handled_by(_try_offsets),
            **requests.FindKernelGaps.handled_by(lambda ask: kernel_gaps.find(self.side, ask.gradients)),
            **requests.RecordLayers.handled_by(self._record_layers),
            **requests.ProbeLayers.handled_by(self._probe_layers),
            **requests.JudgeLayers.handled_by(lambda ask: self._layers.judge(ask.probe, ask.probed)),
            **requests.GaugeStrength.handled_by(self._gauge),
            **requests.Observe.handled_by(lambda ask: side_effects.observe(self.side, ask.side_effect)),
            **requests.Draw.handled_by(lambda ask: outputs.pack([draws.draw(self.side, self.side.seed + 1)])),
            **requests.JudgeDraws.handled_by(lambda ask: draws.difference(self.side, outputs.unpack(ask.draws)[0])),
        }

    def _build(self, ask: requests.BuildSide) -> BuiltSide:
        side_effects.prepare()
        is_model = type(ask.case) is ModelCase
        if is_model and heap.is_glibc():
            heap.keep_pages()  # or page faults would take most of the time; no worker of these is timed
        if not (is_model and (ask.case, ask.settings) == self._built and self.side.is_as_built):
            self._built = None
            self.side, self._built = SideRunner(ask.case, ask.settings, ask.seed), (ask.case, ask.settings)
        made = self.side.instance
        return BuiltSide(
            made.specs,
            made.spans(),
            [*made.inputs],
            made.consumed,
            has_modules=bool(made.modules),
            has_weights=bool(made.weights),
            has_layers=any([*module.children()] for module in made.modules),
            integers=len(made.integers),
            has_structure=bool(made.structured),
        )

    def _probe_layers(self, ask: requests.ProbeLayers) -> Probed:
        self._recorded: Any = outputs.unpack(ask.recorded) if ask.recorded else self._recorded
        return layers.answer(self.side, ask, self._recorded)

    def _record_layers(self, ask: requests.RecordLayers) -> bytes:
        self._layers = layers.Recording(self.expected)
        return outputs.pack(self._layers.tensors)

    def _expect(self, ask: requests.RunReference) -> ReferenceInfo:
        self.expected = ReferenceRun(self.side, ask.scenario, ask.theirs)
        return self.expected.reference_info

    def _gauge(self, ask: requests.GaugeStrength) -> Strength:
        earlier, self._gauged = self._gauged, self.expected
        return self.expected.strength(earlier)
