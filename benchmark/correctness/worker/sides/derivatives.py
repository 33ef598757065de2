"""Runs backward in the ways that training does: once, twice on a retained graph, or for a second derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from benchmark.base.errors import Unsupported
from benchmark.calls.worker.backward import nodes_behind
from benchmark.correctness.messages import Training

_SECOND_STREAM = 50  # sets the gradients of the second backward apart from those of the first

GradientFor = Callable[[Tensor, int], Tensor]  # makes a gradient for a tensor; another number gives other values


class Root(NamedTuple):
    """An output from which backward starts, and the gradient that it starts with."""

    output: Tensor
    gradient: Tensor


@torch.enable_grad()
def run_backward(
    roots: Sequence[Root], leaves: Sequence[Tensor], training: Training, gradient_for: GradientFor
) -> Sequence[Tensor | None]:
    """Return the gradient of each leaf, or None for one that the outputs do not depend on."""
    if training is Training.SECOND_DERIVATIVE:
        return _second_derivative(roots, leaves, gradient_for)
    results, gradients = zip(*roots, strict=True)
    if training is Training.TWICE:
        torch.autograd.grad(results, leaves, gradients, retain_graph=True, allow_unused=True)
    return torch.autograd.grad(results, leaves, gradients, allow_unused=True)


def _second_derivative(roots: Sequence[Root], leaves: Sequence[Tensor], gradient_for: GradientFor) -> Sequence[Tensor]:
    """Differentiate the inputs' gradients again, as a gradient penalty does. Raises Unsupported if it cannot be done.

    The weights' gradients are not differentiated, since a candidate may hold other weights.
    """
    results, gradients = zip(*roots, strict=True)
    for node in nodes_behind(results):
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            node.register_hook(_require_graph)
    second_roots = []
    if inputs := [leaf for leaf in leaves if not isinstance(leaf, torch.nn.Parameter)]:
        first_derivatives = torch.autograd.grad(results, inputs, gradients, create_graph=True, allow_unused=True)
        for number, derivative in enumerate(first_derivatives):
            if derivative is not None and derivative.requires_grad:
                second_roots.append(Root(derivative, gradient_for(derivative, _SECOND_STREAM + number)))
    if not second_roots:
        raise Unsupported("it has no second derivative")
    results, gradients = zip(*second_roots, strict=True)
    return torch.autograd.grad(results, leaves, gradients, materialize_grads=True)


def _require_graph(input_gradients: Sequence[Tensor | None], output_gradients: Any) -> None:
    """Raise Unsupported if a custom backward has recorded no graph.

    A backward that is a kernel records nothing, and so makes no claim to a second derivative.
    """
    first = next((gradient for gradient in input_gradients if gradient is not None), None)
    if first is not None and not first.requires_grad:
        raise Unsupported("it has no second derivative")
