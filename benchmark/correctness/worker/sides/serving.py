"""How a worker answers the harness's requests, as a reference or as a candidate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.worker import outputs
from benchmark.correctness import messages, requests
from benchmark.correctness.worker.sides import candidate, draws, fitting, kernel_gaps, layers, side_effects
from benchmark.correctness.worker.sides.instances import instance_class
from benchmark.correctness.worker.sides.reference import ReferenceRun
from benchmark.correctness.worker.sides.runner import SideRunner
from benchmark.process.worker import heap


def _fit_problem(request: requests.FitProblem) -> messages.ProblemSizes:
    return fitting.fit(request.case, request.elements, request.pinned)


def _try_offsets(request: requests.TryOffsets) -> str | None:
    from benchmark.correctness.worker.sides.blanks import step_on_blanks
    from benchmark.correctness.worker.triton.offsets import find_overflow  # it imports Triton

    return find_overflow(step_on_blanks(request.case, request.settings, request.backward), request.index)


class Verifier:
    """Holds a worker's side from one request to the next. The requests' classes say what each handler does."""

    _side: SideRunner
    _reference_run: ReferenceRun  # of the last trial, in the reference's worker
    _recording: layers.Recording  # in the reference's worker
    _recorded: dict[str, Tensor]  # the tensors of that, in the candidate's worker

    def __init__(self) -> None:
        self._built_from: tuple[Case, Settings] | None = None
        self._last_gauged: ReferenceRun | None = None

    def answers(self) -> dict[type, Callable[[Any], Any]]:
        """Return the handler for each class of request."""
        return {
            **requests.FitProblem.handled_by(_fit_problem),
            **requests.BuildSide.handled_by(self._build_side),
            **requests.RunReference.handled_by(self._run_reference),
            **requests.RunCandidate.handled_by(self._run_candidate),
            **requests.JudgeAnswer.handled_by(lambda request: self._reference_run.judge(request.answer)),
            **requests.TryOffsets.handled_by(_try_offsets),
            **requests.FindKernelGaps.handled_by(lambda request: kernel_gaps.find(self._side, request.gradients)),
            **requests.RecordLayers.handled_by(self._record_layers),
            **requests.ProbeLayers.handled_by(self._probe_layers),
            **requests.JudgeLayers.handled_by(lambda request: self._recording.judge(request.probe, request.answer)),
            **requests.GaugeStrength.handled_by(self._gauge_strength),
            **requests.Observe.handled_by(lambda request: side_effects.observe(self._side, request.side_effect)),
            **requests.Draw.handled_by(lambda request: outputs.pack([draws.draw_as_candidate(self._side)])),
            **requests.JudgeDraws.handled_by(self._judge_draws),
        }

    def _build_side(self, request: requests.BuildSide) -> messages.BuiltSide:
        """Build the side. A large one is kept from the last trial, unless that has changed its weights."""
        side_effects.watch_new_threads()
        is_large = instance_class(request.case).is_large
        if is_large and heap.is_glibc():
            heap.keep_pages()  # or page faults would take most of the time; no worker of these is timed
        source = (request.case, request.settings)
        if not (is_large and source == self._built_from and self._side.has_initial_weights):
            self._built_from = None  # in case building fails
            side = SideRunner(request.case, request.settings, request.seed)
            if hasattr(self, "_side"):
                side.instance.state.follow(self._side.instance.state)
            self._side = side
            self._built_from = source
        instance = self._side.instance
        return messages.BuiltSide(
            specs=instance.specs,
            value_ranges=instance.value_ranges(),
            inputs=[*instance.inputs],
            consumed=instance.consumed,
            has_modules=bool(instance.modules),
            has_weights=bool(instance.weights),
            has_layers=any([*module.children()] for module in instance.modules),
            integer_inputs=len(instance.integer_inputs),
            has_structure=bool(instance.structured),
            takes_lists=instance.takes_lists,
        )

    def _run_reference(self, request: requests.RunReference) -> messages.ReferenceInfo:
        self._reference_run = ReferenceRun(self._side, request.scenario, request.candidate_settings)
        return self._reference_run.info

    def _run_candidate(self, request: requests.RunCandidate) -> messages.Answer:
        return candidate.run_candidate(self._side, request.scenario, request.reference_info)

    def _gauge_strength(self, request: requests.GaugeStrength) -> messages.Strength:
        earlier = self._last_gauged
        self._last_gauged = self._reference_run
        return self._reference_run.strength(earlier)

    def _record_layers(self, request: requests.RecordLayers) -> bytes:
        self._recording = layers.Recording(self._reference_run)
        return outputs.pack(self._recording.tensors)

    def _probe_layers(self, request: requests.ProbeLayers) -> messages.ProbeAnswer:
        if request.recorded:
            self._recorded = outputs.unpack(request.recorded)
        return layers.answer_probe(self._side, request, self._recorded)

    def _judge_draws(self, request: requests.JudgeDraws) -> str | None:
        return draws.judge_draws(self._side, outputs.unpack(request.draws)[0])
