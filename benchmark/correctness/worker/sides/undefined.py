"""Finds arguments that one of torch's operators accepts, although it has no right answer for them.

A trial guesses which sizes go together, and relies on the reference to refuse a wrong guess. The operators here do not
refuse: they read or write outside a tensor, or return something that no other implementation should be held to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.base.worker import torch_private


def _resize_problem(tensor: Tensor, shape: Sequence[int] | Tensor, *_: Any) -> str | None:
    """Return a problem if the tensor grows. An expanded one has fewer elements in memory than its shape says."""
    stored = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    wanted = shape.numel() if isinstance(shape, Tensor) else math.prod(shape)
    return "leaves the elements that it adds uninitialised" if wanted > min(stored, tensor.numel()) else None


def _batch_norm_problem(data: Tensor, *others: Any) -> str | None:
    """Return a problem unless each weight and statistic has one element for each channel."""
    if data.dim() < 2 or any(isinstance(other, Tensor) and other.numel() != data.shape[1] for other in others):
        return "needs one weight, bias and statistic for each channel, and does not check that"
    return None


def _unshuffle_problem(data: Tensor, *_: Any) -> str | None:
    """Return a problem for an empty input, which the CPU's kernel returns in its old shape, unlike torch's others."""
    return "gives an empty input the wrong shape on the CPU" if data.is_cpu and not data.numel() else None


# By the name of an aten operator: a function that says what is wrong with its positional arguments, if anything.
_PROBLEMS: dict[str, Callable[..., str | None]] = {
    "resize_": _resize_problem,
    "resize_as_": _resize_problem,
    "native_batch_norm": _batch_norm_problem,
    "_native_batch_norm_legit": _batch_norm_problem,
    "_native_batch_norm_legit_functional": _batch_norm_problem,
    "_native_batch_norm_legit_no_training": _batch_norm_problem,
    "pixel_unshuffle": _unshuffle_problem,
}


def unchecked_operators(names: Collection[str]) -> set[str]:
    """Return the operators that need an `ArgumentGuard`, given a call's names, such as `aten.resize_.default`."""
    return {word for name in names for word in name.split(".") if word in _PROBLEMS}


class ArgumentGuard(torch_private.EagerDispatchMode):
    """Raises Unsupported before one of `operators` runs on arguments for which it has no right answer."""

    def __init__(self, operators: Collection[str]) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in self._operators and (problem := _PROBLEMS[name](*args)):
            raise Unsupported(f"{name} {problem}")
        return func(*args, **(kwargs or {}))
