"""Names the first module of a model that is wrong by itself, for `verify`, `ab` and `minimize`."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import NamedTuple

from benchmark.correctness import requests
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.matches import GIVEN, ModelMatch
from benchmark.correctness.messages import LayerError, LayerProbe, Located, module_of
from benchmark.measure.jobs import Job
from benchmark.measure.plan import Plan
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed

ONLY_AS_A_WHOLE = "the outermost module, only when it is lowered whole (minimize --on mismatch finds the nodes)"


class FaultLocation(NamedTuple):
    where: str
    layers: list[LayerError]


def locate_mismatch(pool: Pool, job: Job, plan: Plan, direction: str) -> str | None:
    """Return the place at which the second model of a job departs from the first."""
    a, b = job.sides
    pool.retire_workers()
    match = ModelMatch(a.subject, b.subject, b.settings.backend)
    harness = Harness(pool, match, a.launch, a.settings, plan, (b.launch, b.settings))
    try:
        tried = harness.run_trial(GIVEN, backward=direction == "backward")
        found = locate(harness, tried, is_held=True)
        return found.where if found else None
    except ReferenceFailed:
        return None
    finally:
        harness.close()


def locate(harness: Harness, tried: TrialResult, is_held: bool = False) -> FaultLocation | None:
    """Take apart a trial with wrong values. This sends the candidate answers, so no check may follow it.

    `is_held`: the workers still hold the trial.
    """
    if not (tried.built.has_layers and tried.judgement.values):
        return None
    try:
        return _Search(harness, tried, is_held).location()
    except (ReferenceFailed, RequestFailed):
        return None


class _Search:
    def __init__(self, harness: Harness, tried: TrialResult, is_held: bool) -> None:
        self._backend = harness.candidate_settings.backend
        self._harness = harness = copy.copy(harness)
        harness.candidate_settings = replace(
            harness.candidate_settings, backend="eager"
        )  # its modules are lowered one by one
        is_ready = is_held and self._backend == "eager"
        self._tried = tried if is_ready else harness.run_trial(tried.trial, **vars(tried.scenario))
        self._recorded: bytes | None = harness.ask_reference(requests.RecordLayers())

    def _ask(self, probe: LayerProbe) -> Located:
        reference_info = self._tried.reference_info._replace(weights=None)
        probed = self._harness.ask_candidate(
            requests.ProbeLayers(self._tried.scenario, reference_info, self._recorded, probe)
        )
        self._recorded = None
        return self._harness.ask_reference(requests.JudgeLayers(probe, probed))

    def _in_scope(self, scope: str) -> Located:
        found = self._ask(LayerProbe(self._backend, scope))
        is_done = found.call or not self._tried.scenario.backward
        return found if is_done else self._ask(LayerProbe(self._backend, scope, with_weights=True))

    def location(self) -> FaultLocation | None:
        """A backend is followed down for as long as one module inside is wrong when it is lowered by itself."""
        found = self._in_scope("")
        layers = found.layers
        while self._backend != "eager" and found.call and (inner := self._in_scope(module_of(found.call))).call:
            layers = [*layers, *(one for one in inner.layers if one.module != module_of(found.call))]
            found = inner
        if found.call is None and self._backend != "eager":
            return FaultLocation(ONLY_AS_A_WHOLE, layers)
        if found.call is None:
            return None
        module = module_of(found.call)
        layer = next(one for one in found.layers if one.is_wrong and one.module == (module or one.kind))
        where = f"{module} ({layer.kind})" if module else f"{layer.kind} (the outermost)"
        where += ", in backward" if found.is_backward else ""
        if operator := self._ask(LayerProbe(watched=found.call)).operator:
            where += f", at {operator.name}" + (f" in {operator.line}" if operator.line else "")
        return FaultLocation(where, layers)
