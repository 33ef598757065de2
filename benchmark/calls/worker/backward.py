"""A backward pass that can be repeated: the graph is kept, the gradients are prebuilt, and nothing accumulates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from benchmark.base.worker import torch_private
from benchmark.calls.worker.inputs import duplicate, gradient_for
from benchmark.calls.worker.outputs import tensors_in
from benchmark.calls.worker.program import Frame, define

_GRADIENT_STREAM = 211  # of random numbers, apart from those of the inputs


def engine_call() -> tuple[Any, Any]:
    """Return a function and a timed loop that run autograd's engine on a frame from `Graph.frame`.

    That is what `torch.autograd.grad(outputs, inputs, gradients, retain_graph=True)` does once it has checked its
    arguments.
    """
    expression = "run(outputs, gradients, True, False, inputs, True, False)"
    return define(expression, ["outputs", "gradients", "inputs"], {"run": torch_private.autograd_engine.run_backward})


def roots_of(result: Any, seed: int, stream: int = 0) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return the outputs from which backward starts, and a gradient for each."""
    roots = tuple(output for output in tensors_in(result) if output.grad_fn is not None)
    return roots, tuple(gradient_for(root, seed, stream + number) for number, root in enumerate(roots))


def nodes_behind(outputs: Sequence[Tensor], ends: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield each node of the outputs' autograd graph once, and stop short of the nodes `ends`."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set(ends)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def order_like(weights: Sequence[Tensor], others: Sequence[Tensor]) -> list[int]:
    """Return the places of `weights` in the order of their counterparts among `others`, and then those that have none.

    Two sides may list the same weights in another order, as a module and a function that calls it do. A counterpart is
    the weight itself, or else the first that has its values.
    """
    places = {id(weight): place for place, weight in enumerate(weights)}
    order = [places.pop(id(other), None) for other in others]
    left = [*places.values()]
    for number, other in enumerate(others):
        if order[number] is None:
            order[number] = next((place for place in left if _has_values_of(weights[place], other)), None)
            left = [place for place in left if place != order[number]]
    return [place for place in order if place is not None] + left


def _has_values_of(weight: Tensor, other: Tensor) -> bool:
    forms = [(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in (weight, other)]
    return forms[0] == forms[1] and weight.layout == torch.strided and torch.equal(weight, other)


def tracked(tensor: Tensor, is_mutated: bool) -> Tensor:
    """Return an alias that requires a gradient. A leaf may not be mutated, so a mutated input becomes a copy of one."""
    leaf = tensor.detach().requires_grad_()
    return leaf.clone() if is_mutated else leaf


class Graph:
    """One recorded forward call. Run the call on `inputs`, and give its result to `frame`."""

    def __init__(
        self, inputs: Sequence[Tensor], grads: Sequence[int], mutated: Sequence[int], weights: Sequence[Tensor] = ()
    ) -> None:
        """`grads` and `mutated` hold the numbers of the inputs that get a gradient, and that the call writes to."""
        self.inputs = list(inputs)
        for number, tensor in enumerate(inputs):
            if number in grads:
                self.inputs[number] = tracked(tensor, number in mutated)
            elif number in mutated:
                self.inputs[number] = duplicate(tensor)
        # Edges taken before the call leave the copy of a mutated input out of the backward pass.
        self._targets: list[Any] = [
            get_gradient_edge(self.inputs[number]) if number in mutated else self.inputs[number] for number in grads
        ]
        self._targets += weights
        self._mutated = [self.inputs[number] for number in mutated]

    def frame(self, result: Any, seed: int) -> Frame | None:
        """Return the engine's arguments for the backward pass of `result`, or None if the call recorded nothing."""
        outputs, gradients = roots_of(self._mutated if result is None else result, seed, _GRADIENT_STREAM)
        return (outputs, gradients, (*self._targets, *self._other_leaves(outputs))) if outputs else None

    def _other_leaves(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the graph's leaves that are not yet targets: the weights of a module that a function holds."""
        ends = [target.node for target in self._targets if not isinstance(target, Tensor)]
        leaves = [node.variable for node in nodes_behind(outputs, ends) if hasattr(node, "variable")]
        return [leaf for leaf in leaves if not any(leaf is target for target in self._targets)]
