"""Runs backward in the ways that training does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from benchmark.base.errors import Unsupported
from benchmark.calls.worker.backward import nodes_behind
from benchmark.correctness.messages import Training

_SECOND_STREAM = 50


@torch.enable_grad()
def of(
    roots: Sequence[tuple[Tensor, Tensor]],
    leaves: Sequence[Tensor],
    training: Training,
    gradient_for: Callable[[Tensor, int], Tensor],
) -> Sequence[Tensor | None]:
    """Return the gradient of each leaf. `roots` are outputs with their gradients."""
    results, given = zip(*roots, strict=True)
    if training is Training.TWICE:
        torch.autograd.grad(results, leaves, given, retain_graph=True, allow_unused=True)
    if training is not Training.SECOND_DERIVATIVE:
        return torch.autograd.grad(results, leaves, given, allow_unused=True)
    for node in nodes_behind(results):
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            node.register_hook(_require_graph)
    # As a gradient penalty does. The weights' gradients are left out, since a candidate may hold other weights.
    inputs = [leaf for leaf in leaves if not isinstance(leaf, torch.nn.Parameter)]
    first = torch.autograd.grad(results, inputs, given, create_graph=True, allow_unused=True) if inputs else ()
    again = [(one, gradient_for(one, _SECOND_STREAM + n)) for n, one in enumerate(first) if one is not None]
    if not (again := [pair for pair in again if pair[0].requires_grad]):
        raise Unsupported("it has no second derivative")
    results, given = zip(*again, strict=True)
    return torch.autograd.grad(results, leaves, given, materialize_grads=True)


def _require_graph(gradients: Sequence[Tensor | None], given: Any) -> None:
    """A backward that is a kernel records nothing, and so makes no claim to a second derivative."""
    first = next((one for one in gradients if one is not None), None)
    if first is not None and not first.requires_grad:
        raise Unsupported("it has no second derivative")
