"""Names the first module of a model that is wrong by itself, for `verify`, `ab` and `minimize`.

An error in one module spoils every later one. So the reference records what goes into each of its modules, and each
module of the candidate runs on that, in the place of what the modules before it gave. Only a module that makes an
error of its own is then wrong. `worker/sides/layers.py` is the workers' part.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import NamedTuple

from benchmark.correctness import requests
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.matches import GIVEN, ModelMatch
from benchmark.correctness.messages import LayerError, LayerProbe, ProbeJudgement, module_of
from benchmark.measure.jobs import Job
from benchmark.measure.plan import Plan
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed

ONLY_AS_A_WHOLE = "the outermost module, only when it is lowered whole (minimize --on mismatch finds the nodes)"


class FaultLocation(NamedTuple):
    """Where a model goes wrong, in words, and the errors of all its modules."""

    where: str
    layers: list[LayerError]


def locate_mismatch(pool: Pool, job: Job, plan: Plan, direction: str) -> str | None:
    """Return the place at which the second model of a job departs from the first, if one is found."""
    a, b = job.sides
    pool.retire_workers()
    match = ModelMatch(a.subject, b.subject, b.settings.backend)
    harness = Harness(pool, match, a.launch, a.settings, plan, (b.launch, b.settings))
    try:
        result = harness.run_trial(GIVEN, backward=direction == "backward")
        location = locate(harness, result, is_last_trial=True)
        return location.where if location else None
    except ReferenceFailed:
        return None
    finally:
        harness.close()


def locate(harness: Harness, result: TrialResult, is_last_trial: bool = False) -> FaultLocation | None:
    """Return the module that has made a trial's values wrong, if one is found.

    This sends the candidate answers, so no check may follow it. With `is_last_trial` the workers still hold the
    trial, which then need not run again.
    """
    if not (result.built.has_layers and result.judgement.values):
        return None
    try:
        return _Search(harness, result, is_last_trial).run()
    except (ReferenceFailed, RequestFailed):
        return None


class _Search:
    """The search for the wrong module in one failed trial."""

    def __init__(self, harness: Harness, result: TrialResult, is_last_trial: bool) -> None:
        self._backend = harness.candidate_settings.backend
        # The candidate is built eagerly, since its modules are to be lowered one by one.
        self._harness = copy.copy(harness)
        self._harness.candidate_settings = replace(harness.candidate_settings, backend="eager")
        if not is_last_trial or self._backend != "eager":
            result = self._harness.run_trial(result.trial, **vars(result.scenario))
        self._result = result
        self._unsent_recording: bytes | None = self._harness.send_to_reference(requests.RecordLayers())

    def run(self) -> FaultLocation | None:
        """Return the first wrong module. A backend is followed inwards, while a module is wrong when lowered alone."""
        judgement = self._probe_children("")
        layers = judgement.layers
        while self._backend != "eager" and judgement.call:
            module = module_of(judgement.call)
            inner = self._probe_children(module)
            if not inner.call:
                break
            layers = [*layers, *(layer for layer in inner.layers if layer.module != module)]
            judgement = inner
        if judgement.call is not None:
            return FaultLocation(self._describe(judgement.call, judgement), layers)
        return FaultLocation(ONLY_AS_A_WHOLE, layers) if self._backend != "eager" else None

    def _probe(self, probe: LayerProbe) -> ProbeJudgement:
        """Have the candidate answer a probe, and the reference judge that answer."""
        reference_info = self._result.reference_info._replace(weights=None)
        request = requests.ProbeLayers(self._result.scenario, reference_info, self._unsent_recording, probe)
        answer = self._harness.send_to_candidate(request)
        self._unsent_recording = None  # the candidate's worker keeps it
        return self._harness.send_to_reference(requests.JudgeLayers(probe, answer))

    def _probe_children(self, scope: str) -> ProbeJudgement:
        """Judge the modules inside `scope`. Their weights' gradients are compared only if nothing else is wrong."""
        judgement = self._probe(LayerProbe(self._backend, scope))
        if judgement.call or not self._result.scenario.backward:
            return judgement
        return self._probe(LayerProbe(self._backend, scope, with_weights=True))

    def _describe(self, call: str, judgement: ProbeJudgement) -> str:
        """Return the words for a module's wrong call, such as "1.2 (Linear), at mul in mine.py:12".

        The operator takes one more probe.
        """
        module = module_of(call)
        layer = next(layer for layer in judgement.layers if layer.is_wrong and layer.module == (module or layer.kind))
        where = f"{module} ({layer.kind})" if module else f"{layer.kind} (the outermost)"
        if judgement.is_backward:
            where += ", in backward"
        if operator := self._probe(LayerProbe(watched=call)).operator:
            where += f", at {operator.name}"
            if operator.line:
                where += f" in {operator.line}"
        return where
