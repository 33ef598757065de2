"""A range in a worker: lowered once, then timed by itself or in its place inside the running model.

A *range* is a run of consecutive nodes of a model's graph, which the commands `range` and `minimize` time.
"""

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

# The inputs of the range that was prepared last, with its model and span.
_last: list[tuple[tuple[Origin, Span], Values]] = []


def _shared_examples(case: RangeCase, cut: Cut) -> Values:
    """Return the range's inputs. Both sides get the same tensors, so that their place in memory cannot favour one."""
    if not _last or _last[0][0] != (case.origin, case.span):
        _last[:] = [((case.origin, case.span), cut.examples())]
    return _last[0][1]


class RangeSubject(Subject[RangeCase]):
    """A range of a model's graph. In place of forward and backward, its passes are `alone` and `inside`."""

    def __init__(self, case: RangeCase, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed)
        self.cut = cut = Cut(numbered_graph(case.origin), case.span)
        self.examples = _shared_examples(case, cut)
        self.facts.agreement = Agreement.SHAPE if cut.is_random else Agreement.VALUES
        # An empty range has nothing to run. A trivial operator on this input stands for it, and shows the fixed cost.
        self._trivial_input = (torch.ones(1, device=settings.device),) if case.span == EMPTY else None

    @cached_property
    def lowering(self) -> Lowering:  # type: ignore[override]
        """The range on the settings' backend. It is compiled on first use, and serves both passes."""
        module = _trivial_module() if self._trivial_input else self.cut.module()
        request = backends.LoweringRequest(
            module, [self._arguments()], self.device.name, mutates=bool(self.cut.mutated)
        )
        with torch.no_grad():
            return Lowering(self.settings.backend, request)

    def _arguments(self) -> Frame:
        """Return the inputs for one call of the range by itself."""
        return self._trivial_input or self.cut.arguments(self.examples)

    def open(self, direction: str) -> Opened:
        frames = [self._for_backend(self._arguments())]

        def restore() -> None:
            frames[0] = self._for_backend(self._arguments())

        function = self.lowering.lowered.function
        is_alone = direction == ALONE
        loop = calling(function, len(frames[0])) if is_alone else self._time_inside_model
        renew = restore if is_alone and self.cut.mutated else None
        self.workload = Workload(function, loop, frames, self.device, torch.no_grad, renew)
        start = time.perf_counter()
        opened = self._describe_opened(self._time_first_call())
        if is_alone:
            return opened._replace(most_calls=None, untimed_us=0)
        return opened._replace(most_calls=1, untimed_us=(time.perf_counter() - start) * 1e6)

    def _time_inside_model(self, frames: Iterable[Frame], clock: Clock, wait: Callable[[], None] | None) -> float:
        """Run the whole model eagerly for each frame, with the clock around the range, and return the total time."""
        wait = wait or (lambda: None)
        total = 0.0
        for _ in frames:
            values = self.cut.reach()
            arguments = self._for_backend(self._trivial_input or tuple(values[node] for node in self.cut.inputs))
            wait()
            start = clock()
            result = self.lowering.lowered.function(*arguments)
            wait()
            total += clock() - start
            self.cut.finish(values, [] if self._trivial_input else [*map(torch.as_tensor, outputs.leaves(result))])
        return total

    @torch.no_grad()
    def outputs(self) -> list[Tensor]:
        """Run the range by itself, and return its results and the inputs that it changes."""
        arguments = self._arguments()
        return self._with_mutated_inputs(self.lowering.lowered.function(*self._for_backend(arguments)), arguments)

    @torch.no_grad()
    def eager_outputs(self, alter: Alteration | None) -> list[Tensor]:
        module = self.cut.module()
        arguments = altered_tensors(self._arguments(), alter)
        if alter:
            module = altered_copy([module], module, alter)
        return self._with_mutated_inputs(module(*arguments), arguments)

    def _with_mutated_inputs(self, result: object, arguments: Frame) -> list[Tensor]:
        """Return the tensors of a result, followed by those of the arguments that the range overwrites."""
        return outputs.plain([result, [arguments[self.cut.inputs.index(node)] for node in self.cut.mutated]])


def _trivial_module() -> fx.GraphModule:
    """Return a graph of one cheap operator, which stands for an empty range."""
    body = fx.Graph()
    body.output((body.call_function(torch.ops.aten.neg.default, (body.placeholder("input_0"),)),))
    return fx.GraphModule(nn.Module(), body)


def save_range(origin: Origin, span: Span, path: str) -> None:
    """Save a range of a model's graph to a file, so that it can be run without the model."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Cut(numbered_graph(origin), span).save(path)
