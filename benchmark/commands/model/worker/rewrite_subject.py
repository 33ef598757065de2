"""A model's graph before or after rewriting, or the operators that a pass touches, as a subject in a worker."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from benchmark.base.settings import Settings
from benchmark.calls.worker import outputs
from benchmark.correctness.worker.perturbations import Alteration, altered_tensors
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.models.cases import RewriteCase
from benchmark.models.worker.models import LoadedModel, shared_model
from benchmark.models.worker.rewrite.passes import GraphPart, Rewriting, capture, rewrite


class _Graphs:
    """One model's graph before and after each rewrite. All of them share its weights and inputs."""

    def __init__(self, case: RewriteCase, settings: Settings, seed: int) -> None:
        self.model = shared_model(case, settings, seed)
        self.captured = capture(self.model.module, self.model.fresh_frame())
        self.passes: dict[str, Rewriting] = rewrite(self.captured, case.rewrites)
        self._parts: dict[str, list[LoadedModel]] = {}

    @cached_property
    def whole(self) -> list[LoadedModel]:
        """The whole graph, before and after all rewrites."""
        frame = self.model.bind(0, self.model.inputs[0])
        return [LoadedModel(module, [frame]) for module in (self.captured, [*self.passes.values()][-1].after)]

    def part(self, name: str) -> list[LoadedModel]:
        """Return the operators that one rewrite touches, before and after it, on their real inputs."""
        if name not in self._parts:
            *sides, values = self.passes[name].parts(self.model.fresh_frame())
            self.model.rewind()
            self._parts[name] = [LoadedModel(side, [tuple(values)]) for side in sides]
        return self._parts[name]


_latest: dict[str, _Graphs] = {}  # exporting takes seconds, so a worker keeps one model from job to job


def _graphs(case: RewriteCase, settings: Settings, seed: int) -> _Graphs:
    """Return the case's graphs, and export the model unless it is the latest one."""
    key = repr((case.name, case.fixed, case.rewrites, settings.device, settings.dtype, seed))
    if key not in _latest:
        _latest.clear()
        _latest[key] = _Graphs(case, settings, seed)
    return _latest[key]


def count_rewrites(case: RewriteCase, settings: Settings, seed: int) -> dict[str, dict[str, int]]:
    """Return, for each rewrite, how many changes of each kind it makes to the model."""
    return {name: dict(+done.editor.counts) for name, done in _graphs(case, settings, seed).passes.items()}


class RewriteSubject(ModelSubject):
    """One side of a rewrite's comparison. A part of a graph is judged by all the values that leave it."""

    case: RewriteCase

    def _load(self) -> LoadedModel:
        graphs = _graphs(self.case, self.settings, self.seed)
        return (graphs.part(self.case.part) if self.case.part else graphs.whole)[self.case.is_rewritten]

    def outputs(self) -> list[Tensor]:
        return self.eager_outputs(None) if isinstance(self.model.module, GraphPart) else super().outputs()

    def eager_outputs(self, alter: Alteration | None, turn: int = 0) -> list[Tensor]:
        if not isinstance(self.model.module, GraphPart):
            return super().eager_outputs(alter, turn)
        with torch.no_grad():
            frame = altered_tensors(self.model.bind(0, self.model.inputs[0]), alter)
            return outputs.plain(self.model.module.results(*frame))
