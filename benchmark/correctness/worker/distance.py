"""How far apart two tensors are, and the words for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmark.process.messages import Difference


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_equal(got: Tensor, wanted: Tensor) -> bool:
    """A quick test, which may say no for equal ones: with NaN, or in complex32, which torch cannot compare."""
    return got.dtype == wanted.dtype != torch.complex32 and torch.equal(got, wanted)


def distance(got: Tensor, wanted: Tensor) -> Tensor:
    """Return each element's distance, in double precision. NaN is infinitely far from all but NaN."""
    wide = torch.complex128 if got.is_complex() or wanted.is_complex() else torch.float64
    got, wanted = got.to(wide), wanted.to(wide)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def output_name(number: int, count: int) -> str:
    return "the output" if count == 1 else f"output {number}"


def how_far(error: float) -> str:
    return f"by up to {error:.3g}" if math.isfinite(error) else "in being NaN or infinite"


def worst(found: Sequence[Difference]) -> Difference:
    """The largest error, unless it is infinite, and the first problem."""
    largest = max((one.max_error for one in found if one.max_error is not None), default=math.inf)
    problem = next((one.problem for one in found if one.problem), None)
    return Difference(largest if math.isfinite(largest) else None, problem)
