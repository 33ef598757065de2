"""How far one tensor may lie from the reference's in float64: in proportion to what rounding does to the reference.

An element's *noise* is the largest of a rounding step at its size and its tensor's usual size, of the reference's own
error, and of how far the reference moves when its inputs move by a rounding step. The last finds cancellation, steps,
kinks and ties.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.correctness.worker.distance import how_far

# By the bytes of a dtype: how many times its noise an element may be off, and all of them on average. Adding float32
# numbers one after the other stays below these up to some 10,000 terms; half precision inside is 30 times beyond them.
# Each step of a 16-bit computation rounds as coarsely as its result, so there is less to allow for.
_MARGINS = {8: (4096, 1024), 4: (128, 32), 2: (8, 1.5), 1: (4, 1)}
_BEYOND_COMPARE = 1e5  # times the noise, an error has nothing to do with rounding
_LEAST_AVERAGED = 32  # elements
_MOST_RANKED = 2**13


def perturbation_steps(dtype: torch.dtype) -> int:
    """Rounding steps by which an input moves. Several, so that whatever rounding can tip over does tip."""
    return 8 if dtype.to_real().itemsize > 2 else 1


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.to(torch.complex128)) if tensor.is_complex() else tensor.double()).flatten()


def _sample(tensor: Tensor) -> Tensor:
    """By an odd step, which meets every column."""
    return tensor.reshape(-1)[:: tensor.numel() // _MOST_RANKED | 1]


def _usual(errors: Tensor) -> float:
    """The ninth decile."""
    finite = errors[errors.isfinite()]
    return float(finite.quantile(0.9)) if len(finite) else 0.0


def usual_size(tensor: Tensor) -> float:
    """The root mean square, without the largest value, which may be a mask's."""
    sizes = _real(_sample(tensor)).abs()
    sizes = sizes[sizes.isfinite()]
    if not len(sizes) or not (largest := float(sizes.max())):
        return 0.0
    lesser = sizes[sizes < 0.999 * largest]
    return largest * float(((lesser if len(lesser) else sizes) / largest).square().mean().sqrt())


class Measured(NamedTuple):
    largest: float  # error
    wrong: int  # elements
    words: str = ""  # for the way in which they are wrong


class Tolerance:
    """For a floating tensor, or a piece of one. `own` is the reference's in its own dtype, and `exact` in float64."""

    def __init__(
        self, own: Tensor, exact: Tensor, dtype: torch.dtype, size: float, nan_counts: bool, may_overflow: bool
    ) -> None:
        """`dtype` is the coarsest that it is computed in, and `size` the usual one of the whole tensor."""
        limits, ours = torch.finfo(dtype), _real(own)
        self._exact, self._steps = ours if exact is own else _real(exact), perturbation_steps(dtype)
        self._most, self._most_on_average = _MARGINS[dtype.to_real().itemsize]
        self._places = self._special = None
        if not (ours + self._exact).sum().isfinite():
            # Where only the reference's own dtype overflows, or it makes a NaN of its own, there is no right answer.
            self._special = (ours.isinf() & self._exact.isinf()) | (ours.isnan() & self._exact.isnan() & nan_counts)
            self._special_values, self._may_overflow = ours[self._special], may_overflow
            self._places = ours.isfinite() & self._exact.isfinite()
            ours, self._exact = ours[self._places], self._exact[self._places]
        self._noise = (
            self._exact.abs().mul_(limits.eps).add_(limits.eps * size + torch.finfo(own.dtype).smallest_normal)
        )
        if exact is not own:
            self._allow(ours, 1)

    def _judged(self, flat: Tensor) -> Tensor:
        return flat if self._places is None else flat[self._places]

    def _allow(self, rerun_result: Tensor, steps: int) -> None:
        strays = (rerun_result - self._exact).abs_().nan_to_num_(math.inf, math.inf).div_(steps)
        self._noise.clamp_(min=strays.clamp_(min=_usual(_sample(strays))))

    def allow_for(self, rerun_result: Tensor) -> None:
        """The reference's answer on nudged inputs."""
        self._allow(self._judged(_real(rerun_result)), self._steps)

    def measure(self, actual: Tensor) -> Measured:
        got = _real(actual)
        errors = (self._judged(got) - self._exact).abs_().nan_to_num_(math.inf, math.inf)
        shares = (errors / self._noise).nan_to_num_(0, math.inf)
        largest, times = (float(errors.max()), float(shares.max())) if len(errors) else (0.0, 0.0)
        is_off = len(shares) >= _LEAST_AVERAGED and float(shares.dot(shares)) / len(shares) > self._most_on_average**2
        if is_off or times > self._most:
            wrong = shares > (self._most if times > self._most else self._most_on_average)
            size = float(errors[wrong].max())
            beyond = f", {times:,.0f} times the reference's rounding" if times < _BEYOND_COMPARE else ""
            beyond += "" if times > self._most else " and too much on average"
            words = f"differs {how_far(size)}{beyond}" if math.isfinite(size) else "is NaN or infinite"
            return Measured(largest, int(wrong.sum()), words)
        return Measured(largest, 0) if self._special is None else self._of_special(got[self._special], largest)

    def _of_special(self, got: Tensor, largest: float) -> Measured:
        if hidden := int(got.isfinite().sum()):
            return Measured(math.inf, hidden, "is finite where the reference's is not")
        unlike = self._special_values.isinf() & (got != self._special_values) & ~(got.isnan() & self._may_overflow)
        count = int(unlike.sum())
        return Measured(math.inf if count else largest, count, "lacks the reference's infinity")


class ExactMatch:
    """For integers and truth values. Any will do where a right answer has another."""

    def __init__(self, own: Tensor, exact: Tensor, is_strict: bool) -> None:
        self._own, self._is_strict = own, is_strict
        self._is_open = own != exact

    def allow_for(self, rerun_result: Tensor) -> None:
        self._is_open |= False if self._is_strict else self._own != rerun_result

    def measure(self, actual: Tensor) -> Measured:
        wrong = (actual != self._own) & ~self._is_open
        largest = float((actual.double() - self._own.double())[wrong].abs().max()) if wrong.any() else 0.0
        return Measured(largest, int(wrong.sum()), f"differs {how_far(max(largest, 1))}")
