"""Runs a call's pass afresh, eagerly or on its backend, and sets the one against the other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark.backends import Lowered
from benchmark.base.vocabulary import Agreement, Flag
from benchmark.calls.worker import backward, operators, outputs
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import define
from benchmark.correctness.worker.distance import distance, output_name, worst
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration, altered_copy, altered_tensors
from benchmark.process.messages import Difference

_MOST_TURNS = 8  # of a rotation that are checked
# These round nothing, and return indices last. Another index is right only if it picks an equal value.
_SELECTING = {"argmax", "argmin", "argsort", "cummax", "cummin", "kthvalue", "max", "median", "min", "sort", "topk"}
COPIES = 8  # times the inputs and outputs, to hold them in float64 beside the others


@dataclass
class FreshPass:
    """One pass of one call of a rotation, on copies of whatever it overwrites."""

    prepared: PreparedCall
    direction: str
    mode: Callable[[], Any]  # of the forward call, also in backward
    turn: int = 0
    gradients: tuple[Tensor, ...] | None = None  # that backward is given; else those of its first run

    def answers(self, alter: Alteration | None = None, lowered: Lowered | None = None) -> list[Tensor]:
        """Return forward's results and the inputs that it mutates, or the gradients."""
        prepared, mutated = self.prepared, self.prepared.facts.mutated or ()
        tensors = altered_tensors(prepared.inputs[self.turn], alter)
        function, weights = lowered.function if lowered else prepared.function, prepared.weights(self.turn)
        if alter:
            prepared.require_memory(COPIES, "the check")
        if alter and prepared.modules:
            expression, parameters, names = prepared.program.source
            weights, names = altered_copy(prepared.modules, (weights, names), alter)
            function = define(expression, parameters, names)[0]
        if self.direction == "forward":
            tensors = prepared.tracked(prepared.expendable(tensors))
            frame = self._bound(tensors, alter)
            with self.mode():
                result = function(*(lowered.prepare(frame) if lowered else frame))
            return [one.clone() for one in outputs.plain([result, *(tensors[number] for number in mutated)])]
        with self.mode():
            graph = backward.Graph(tensors, prepared.facts.grads or (), mutated, weights)
            result = function(*self._bound(graph.inputs, alter))
            results, gradients, targets = graph.frame(result, prepared.seed) or ((), (), ())
        self.gradients = self.gradients or gradients
        gradients = tuple(
            given.to(one.device).to(one.dtype) for given, one in zip(self.gradients, results, strict=True)
        )
        return outputs.plain(backward.engine_call()[0](results, gradients, targets))

    def _bound(self, tensors: list[Tensor], alter: Alteration | None) -> Any:
        torch.manual_seed(self.prepared.seed)
        state = torch.get_rng_state()
        frame = self.prepared.bind(self.turn, tensors)
        if alter and not torch.equal(state, torch.get_rng_state()):
            raise ValueError("its set-up draws weights, which would be others in another dtype")
        return frame


def error(
    prepared: PreparedCall,
    direction: str,
    mode: Callable[[], Any],
    lowered: Lowered | None,
    note: Callable[[Flag], None],
) -> Difference:
    """Return how far the pass lies from float64. Without `lowered` it is eager."""
    last = len(prepared.calls) - 1
    turns = sorted({last * step // (_MOST_TURNS - 1) for step in range(_MOST_TURNS)})
    return worst([_error_of(FreshPass(prepared, direction, mode, turn), lowered, note) for turn in turns])


def _error_of(fresh: FreshPass, lowered: Lowered | None, note: Callable[[Flag], None]) -> Difference:
    prepared, is_backward = fresh.prepared, fresh.direction == "backward"
    facts, names, inputs = prepared.facts, prepared.names, prepared.inputs[fresh.turn]
    # A backend may reach the weights that a function holds for itself in another order.
    count = len(facts.grads or ()) + len(prepared.weights(fresh.turn)) if is_backward else None
    eager = fresh.answers()[:count]
    actual = fresh.answers(lowered=lowered)[:count] if lowered else eager
    selects = len(names) == 1 and bool(inputs) and not is_backward and not _SELECTING.isdisjoint(names[0].split("."))
    expected = Expected(
        eager, fresh.answers, facts.agreement, [facts.rounding], are_gradients=is_backward, orders_ties=selects
    )
    if (form := expected.unlike(actual)) or facts.agreement == Agreement.SHAPE:
        return Difference(None, form)
    if not actual:
        note(Flag.UNCHECKED)
    if all(rule and rule.exact for rule in map(operators.rule_of, names)):
        return _bitwise(actual, eager)
    if selects and _picks_equals(inputs[0], actual[-1], eager[-1]):
        actual = [*actual[:-1], eager[-1]]
    found, has_float64 = expected.error(actual)
    if not has_float64:
        note(Flag.NO_FLOAT64)
    return found


def _picks_equals(tensor: Tensor, indices: Tensor, expected: Tensor) -> bool:
    """Whether the indices differ only among ties, along some dimension of the tensor or in its flat form."""
    if indices.dtype != torch.int64:
        return False
    (data,) = outputs.plain(tensor)
    for source, dim in [(data.flatten(), 0), *((data, dim) for dim in range(data.dim()))]:
        with contextlib.suppress(RuntimeError, IndexError):
            got, wanted = (
                source.gather(dim, index if index.dim() == source.dim() else index.unsqueeze(dim))
                for index in (indices, expected)
            )
            if not distance(got.double(), wanted.double()).any():
                return True
    return False


def _bitwise(actual: list[Tensor], expected: list[Tensor]) -> Difference:
    def bits(tensor: Tensor) -> Tensor:
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
        return flat.view(torch.uint8).reshape(-1, tensor.itemsize)

    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got is not wanted and not torch.equal(bits(got), bits(wanted)):
            differing = (bits(got) != bits(wanted)).any(1) & ~(got.isnan() & wanted.isnan()).reshape(-1)
            if wrong := int(differing.sum()):
                name, count = output_name(number, len(actual)), f"{wrong:,} of {got.numel():,} elements"
                problem = f"{name} is not bit-identical to eager's, in {count}"
                return Difference(Expected(expected).difference(actual).max_error, problem)
    return Difference(0.0, None)
