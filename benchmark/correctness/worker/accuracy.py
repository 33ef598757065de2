"""The accuracy of a call's pass: it runs afresh, eagerly or on its backend, and is compared with eager in float64."""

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
from benchmark.calls.worker.state import rewind_all
from benchmark.correctness.worker.distance import distance, output_name, worst
from benchmark.correctness.worker.expected import Expected
from benchmark.correctness.worker.perturbations import Alteration, altered_copy, altered_tensors
from benchmark.process.messages import Difference

_MOST_TURNS = 8  # of a rotation are checked, evenly spaced
# These round nothing, and return indices last. Another index is right only if it picks an equal value.
_SELECTING = {"argmax", "argmin", "argsort", "cummax", "cummin", "kthvalue", "max", "median", "min", "sort", "topk"}
COPIES = 8  # the check needs so many times the memory of the inputs and outputs, to hold them in float64 too


@dataclass
class FreshPass:
    """Runs one pass of one call of a rotation, on copies of whatever it overwrites."""

    prepared: PreparedCall
    direction: str
    mode: Callable[[], Any]  # returns the context of the forward call, which backward needs too
    turn: int = 0
    gradients: tuple[Tensor, ...] | None = None  # that backward is given; if None, those of its first run are kept
    calls: int = 1  # forward, in a row on the same arguments and state; the last gives the answers

    def answers(self, alter: Alteration | None = None, lowered: Lowered | None = None) -> list[Tensor]:
        """Run the pass, and return forward's results and the inputs that it mutates, or backward's gradients.

        `alter` changes the inputs and weights for this run. Without `lowered` the call is eager.
        """
        prepared = self.prepared
        tensors = altered_tensors(prepared.inputs[self.turn], alter)
        function = lowered.function if lowered else prepared.function
        weights = prepared.weights(self.turn)
        if alter:
            prepared.require_memory(COPIES, "the check")
        if alter and prepared.modules:
            rewind_all()
            expression, parameters, names = prepared.program.source
            weights, names = altered_copy(prepared.modules, (weights, names), alter)
            function = define(expression, parameters, names)[0]
        if self.direction == "forward":
            return self._forward(function, tensors, alter, lowered)
        return self._backward(function, tensors, weights, alter)

    def _forward(
        self, function: Callable[..., Any], tensors: list[Tensor], alter: Alteration | None, lowered: Lowered | None
    ) -> list[Tensor]:
        """Return copies of the call's results, and then of the inputs that it mutates."""
        prepared = self.prepared
        tensors = prepared.tracked(prepared.expendable(tensors))
        frame = self._bind(tensors, alter)
        frame = lowered.prepare(frame) if lowered else frame
        with self.mode():
            for _ in range(self.calls):
                result = function(*frame)
        mutated = [tensors[number] for number in prepared.facts.mutated or ()]
        return [tensor.clone() for tensor in outputs.plain([result, *mutated])]

    def _backward(
        self, function: Callable[..., Any], tensors: list[Tensor], weights: Any, alter: Alteration | None
    ) -> list[Tensor]:
        """Return the gradients of the inputs and weights. Every run starts from the same gradients of the results."""
        facts = self.prepared.facts
        with self.mode():
            graph = backward.Graph(tensors, facts.grads or (), facts.mutated or (), weights)
            result = function(*self._bind(graph.inputs, alter))
            results, gradients, targets = graph.frame(result, self.prepared.seed) or ((), (), ())
        self.gradients = self.gradients or gradients
        gradients = tuple(
            gradient.to(output.device).to(output.dtype)
            for gradient, output in zip(self.gradients, results, strict=True)
        )
        return outputs.plain(backward.engine_call()[0](results, gradients, targets))

    def _bind(self, tensors: list[Tensor], alter: Alteration | None) -> Any:
        """Return the call's arguments for these tensors. Raises ValueError if altered ones make another call of it."""
        rewind_all()
        torch.manual_seed(self.prepared.seed)
        state = torch.get_rng_state()
        frame = self.prepared.bind(self.turn, tensors)
        if alter and not torch.equal(state, torch.get_rng_state()):
            raise ValueError("its set-up draws random weights, which would differ in another dtype")
        return frame


def error(
    prepared: PreparedCall,
    direction: str,
    mode: Callable[[], Any],
    lowered: Lowered | None,
    note: Callable[[Flag], None],
) -> Difference:
    """Return how far the pass lies from float64, in the worst of several turns of its rotation.

    Without `lowered` the pass is eager. `note` is told of each flag that weakens the check.
    """
    last = len(prepared.calls) - 1
    turns = sorted({last * step // (_MOST_TURNS - 1) for step in range(_MOST_TURNS)})
    return worst([_error_in_turn(FreshPass(prepared, direction, mode, turn), lowered, note) for turn in turns])


def _error_in_turn(fresh: FreshPass, lowered: Lowered | None, note: Callable[[Flag], None]) -> Difference:
    """Return how far one call of the rotation lies from float64, or from eager if it must equal that bit for bit."""
    prepared = fresh.prepared
    facts = prepared.facts
    inputs = prepared.inputs[fresh.turn]
    is_backward = fresh.direction == "backward"
    # A backend may reach the weights that a function holds for itself in another order, so those are left out.
    count = len(facts.grads or ()) + len(prepared.weights(fresh.turn)) if is_backward else None
    eager = fresh.answers()[:count]
    actual = fresh.answers(lowered=lowered)[:count] if lowered else eager
    is_selecting = len(prepared.names) == 1 and not _SELECTING.isdisjoint(prepared.names[0].split("."))
    gives_indices = is_selecting and bool(inputs) and not is_backward
    expected = Expected(
        eager, fresh.answers, facts.agreement, [facts.rounding], are_gradients=is_backward, orders_ties=gives_indices
    )
    if (problem := expected.form_problem(actual)) or facts.agreement == Agreement.SHAPE:
        return Difference(None, problem)
    if not actual:
        note(Flag.UNCHECKED)
    if all(rule and rule.exact for rule in map(operators.rule_of, prepared.names)):
        return _compare_bitwise(actual, eager)
    if gives_indices and _picks_equal_values(inputs[0], actual[-1], eager[-1]):
        actual = [*actual[:-1], eager[-1]]
    difference, has_float64 = expected.error(actual)
    if not has_float64:
        note(Flag.NO_FLOAT64)
    return difference


def _picks_equal_values(tensor: Tensor, indices: Tensor, expected: Tensor) -> bool:
    """Return whether the indices differ only among ties, along some dimension of the tensor or in its flat form."""
    if indices.dtype != torch.int64:
        return False
    (data,) = outputs.plain(tensor)
    for source, dim in [(data.flatten(), 0), *((data, dim) for dim in range(data.dim()))]:
        with contextlib.suppress(RuntimeError, IndexError):  # the indices do not fit this dimension
            picked, expected_picks = (
                source.gather(dim, index if index.dim() == source.dim() else index.unsqueeze(dim))
                for index in (indices, expected)
            )
            if not distance(picked.double(), expected_picks.double()).any():
                return True
    return False


def _bytes_by_element(tensor: Tensor) -> Tensor:
    """Return a matrix with a row of bytes for each element."""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).reshape(-1, tensor.itemsize)


def _compare_bitwise(actual: list[Tensor], eager: list[Tensor]) -> Difference:
    """Return the first output that is not eager's bit for bit. Any two NaNs count as equal."""
    for number, (tensor, expected) in enumerate(zip(actual, eager, strict=True)):
        if tensor is expected or torch.equal(_bytes_by_element(tensor), _bytes_by_element(expected)):
            continue
        differs = (_bytes_by_element(tensor) != _bytes_by_element(expected)).any(1)
        are_nan = (tensor.isnan() & expected.isnan()).reshape(-1)
        if wrong := int((differs & ~are_nan).sum()):
            name = output_name(number, len(actual))
            problem = f"{name} is not bit-identical to eager's, in {wrong:,} of {tensor.numel():,} elements"
            return Difference(Expected(eager).difference(actual).max_error, problem)
    return Difference(0.0, None)
