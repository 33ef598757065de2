"""How far apart two tensors are, and the words for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmark.process.messages import Difference


def is_inexact(tensor: Tensor) -> bool:
    """Return whether the tensor's dtype rounds, that is, whether it is floating or complex."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_equal(actual: Tensor, expected: Tensor) -> bool:
    """Return quickly whether two tensors surely have the same dtype and values.

    It may say no for equal ones: with NaN, or in complex32, which torch cannot compare.
    """
    return actual.dtype == expected.dtype != torch.complex32 and torch.equal(actual, expected)


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each element's distance, in double precision. NaN is infinitely far from all but NaN."""
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)


def output_name(number: int, count: int) -> str:
    """Return what messages call one of `count` outputs."""
    return "the output" if count == 1 else f"output {number}"


def describe_error(error: float) -> str:
    """Return the words that follow "differs" for an error of this size."""
    return f"by up to {error:.3g}" if math.isfinite(error) else "in being NaN or infinite"


def worst(differences: Sequence[Difference]) -> Difference:
    """Merge several differences into the largest error, unless that is infinite, and the first problem."""
    errors = [difference.max_error for difference in differences if difference.max_error is not None]
    max_error = max(errors, default=math.inf)
    problem = next((difference.problem for difference in differences if difference.problem), None)
    return Difference(max_error if math.isfinite(max_error) else None, problem)
