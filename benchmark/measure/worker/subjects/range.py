"""A range in a worker: lowered once, then timed by itself or in its place inside the running model."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor, fx, nn

from benchmark import backends
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Agreement
from benchmark.calls.worker import outputs
from benchmark.calls.worker.program import Clock, Frame, calling
from benchmark.correctness.worker.perturbations import Alteration, altered_copy, altered_tensors
from benchmark.measure.worker.subjects.base import Lowering, Subject
from benchmark.measure.worker.timer import Workload
from benchmark.models.graph_summary import Span
from benchmark.models.range_cases import ALONE, EMPTY, Origin, RangeCase
from benchmark.models.worker.capture import numbered_graph
from benchmark.models.worker.cut import Cut
from benchmark.models.worker.numbered import Values
from benchmark.process.messages import CaseFacts, Opened

_last: list[tuple[tuple[Origin, Span], Values]] = []


def _examples(case: RangeCase, cut: Cut) -> Values:
    """Both sides get the same tensors, so that where those lie in memory cannot favour one."""
    if not _last or _last[0][0] != (case.origin, case.span):
        _last[:] = [((case.origin, case.span), cut.examples())]
    return _last[0][1]


class RangeSubject(Subject[RangeCase]):
    """Its passes are `alone` and `inside`."""

    def __init__(self, case: RangeCase, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed)
        self.cut = cut = Cut(numbered_graph(case.origin), case.span)
        self.examples = _examples(case, cut)
        self.facts.agreement = Agreement.SHAPE if cut.is_random else Agreement.VALUES
        self._token = (torch.ones(1, device=settings.device),) if case.span == EMPTY else None

    @cached_property
    def lowering(self) -> Lowering:  # type: ignore[override]
        module = _next_to_nothing() if self._token else self.cut.module()
        request = backends.LoweringRequest(
            module, [self._arguments()], self.device.name, mutates=bool(self.cut.mutated)
        )
        with torch.no_grad():
            return Lowering(self.settings.backend, request)

    def _arguments(self) -> Frame:
        return self._token or self.cut.arguments(self.examples)

    def open(self, direction: str) -> Opened:
        frames = [self._converted(self._arguments())]

        def restore() -> None:
            frames[0] = self._converted(self._arguments())

        function, is_alone = self.lowering.lowered.function, direction == ALONE
        loop = calling(function, len(frames[0])) if is_alone else self._inside
        renew = restore if is_alone and self.cut.mutated else None
        self.workload = Workload(function, loop, frames, self.device, torch.no_grad, renew)
        start = time.perf_counter()
        opened = self._opened(self._run_once())
        untimed_us = 0 if is_alone else (time.perf_counter() - start) * 1e6
        return opened._replace(most_calls=None if is_alone else 1, untimed_us=untimed_us)

    def _inside(self, frames: Iterable[Frame], clock: Clock, wait: Callable[[], None] | None) -> float:
        """The whole model runs for each call, eagerly, with the clock around the range."""
        wait, total = wait or (lambda: None), 0.0
        for _ in frames:
            values = self.cut.reach()
            arguments = self._converted(self._token or tuple(values[node] for node in self.cut.inputs))
            wait()
            start = clock()
            result = self.lowering.lowered.function(*arguments)
            wait()
            total += clock() - start
            self.cut.finish(values, [] if self._token else [*map(torch.as_tensor, outputs.leaves(result))])
        return total

    @torch.no_grad()
    def outputs(self) -> list[Tensor]:
        """Its results, and the inputs that it changes."""
        arguments = self._arguments()
        return self._with_changed(self.lowering.lowered.function(*self._converted(arguments)), arguments)

    @torch.no_grad()
    def eager_outputs(self, alter: Alteration | None) -> list[Tensor]:
        module, arguments = self.cut.module(), altered_tensors(self._arguments(), alter)
        module = altered_copy([module], module, alter) if alter else module
        return self._with_changed(module(*arguments), arguments)

    def _with_changed(self, result: object, arguments: Frame) -> list[Tensor]:
        return outputs.plain([result, [arguments[self.cut.inputs.index(node)] for node in self.cut.mutated]])


def _next_to_nothing() -> fx.GraphModule:
    body = fx.Graph()
    body.output((body.call_function(torch.ops.aten.neg.default, (body.placeholder("input_0"),)),))
    return fx.GraphModule(nn.Module(), body)


def save_range(origin: Origin, span: Span, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Cut(numbered_graph(origin), span).save(path)
