"""How far one tensor may lie from the reference's.

A fixed `atol` and `rtol` are too loose for a product and too tight for a sum that cancels. So an error is measured in
units of the element's *noise*: how much rounding alone can change the reference's answer there.

    noise = max(eps * (|exact| + size),       one rounding step
                |native - exact|,             the reference's own error
                |perturbed - exact| / steps)  its response to one rounding step in the inputs

`native` is the reference's answer in its own dtype, and `exact` its answer in float64. `perturbed` is its answer once
each input has moved by up to `steps` rounding steps, which reveals cancellation, discontinuities, kinks and ties.
`size` is the typical magnitude in the whole tensor, so an element that happens to be near zero is held to no more than
its neighbours. The last two terms are never taken below their ninth decile over the tensor, since the reference may
have been lucky in one element.

A candidate fails if `|candidate - exact| / noise` exceeds a margin in any element, or a lower margin in the root mean
square. In float32 the margins are 128 and 32.

Example: in float32 (eps = 1.2e-7), take an element whose exact value is 2, in a tensor of size 1. A rounding step is
3.6e-7. If the other two terms are smaller, that is the noise, and the element may be off by 128 * 3.6e-7 = 4.6e-5.
A kernel that sums in another order is off by 1e-6, or 3 times the noise, and passes. One that computes in float16
inside is off by 1e-3, or 2,800 times the noise, and fails.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.correctness.worker.distance import describe_error


class _Margins(NamedTuple):
    """How many times its noise an error may be."""

    element: float  # in any one element
    average: float  # in the root mean square over all of them


# By the bytes of a dtype. Adding float32 numbers one after the other stays below these up to some 10,000 terms; half
# precision inside is 30 times beyond them. Each step of a 16-bit computation rounds as coarsely as its result, so
# there is less to allow for.
_MARGINS = {8: _Margins(4096, 1024), 4: _Margins(128, 32), 2: _Margins(8, 1.5), 1: _Margins(4, 1)}
_MOST_REPORTED_RATIO = 1e5  # an error of more times the noise has nothing to do with rounding, so the ratio is not said
_LEAST_AVERAGED = 32  # with fewer elements, the average is not judged
_SAMPLE_ELEMENTS = 2**13  # about so many are enough for a tensor's typical size or error


def perturbation_steps(dtype: torch.dtype) -> int:
    """Return by how many rounding steps an input is moved. Several, so that whatever rounding can tip over does tip."""
    return 8 if dtype.to_real().itemsize > 2 else 1


def _flat_float64(tensor: Tensor) -> Tensor:
    """Return the values as a flat float64 tensor, in which a complex number takes two places."""
    return (torch.view_as_real(tensor.to(torch.complex128)) if tensor.is_complex() else tensor.double()).flatten()


def _sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced elements. The step is odd, so that it meets every column."""
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLE_ELEMENTS | 1]


def _ninth_decile(errors: Tensor) -> float:
    """Return the error that a tenth of the finite ones exceed."""
    finite = errors[errors.isfinite()]
    return float(finite.quantile(0.9)) if len(finite) else 0.0


def typical_size(tensor: Tensor) -> float:
    """Return the root mean square of the finite values. The largest is left out, since it may be a mask's -1e9."""
    sizes = _flat_float64(_sample(tensor)).abs()
    sizes = sizes[sizes.isfinite()]
    if not len(sizes) or not (largest := float(sizes.max())):
        return 0.0
    lesser = sizes[sizes < 0.999 * largest]
    if len(lesser):
        sizes = lesser
    return largest * float((sizes / largest).square().mean().sqrt())  # scaled, so that no square overflows


class Deviation(NamedTuple):
    """How a candidate's tensor, or a chunk of one, departs from the reference's."""

    max_error: float
    wrong_elements: int
    description: str = ""  # of the wrong elements; it follows the tensor's name in a sentence


class Tolerance:
    """The noise of each element of a floating tensor, or of a chunk of one, and the test against it."""

    def __init__(
        self, native: Tensor, exact: Tensor, dtype: torch.dtype, size: float, nan_counts: bool, may_overflow: bool
    ) -> None:
        """Start from the first two terms of the noise. If `exact` is `native` itself, there is only the first.

        `dtype` is the coarsest that the tensor is computed in, and `size` the typical size of the whole tensor.
        `JudgeOptions` explains `nan_counts` and `may_overflow`.
        """
        native_values = _flat_float64(native)
        self._exact = native_values if exact is native else _flat_float64(exact)
        self._steps = perturbation_steps(dtype)
        self._margins = _MARGINS[dtype.to_real().itemsize]
        # These two masks stay None if all values are finite. An element in neither has no right answer: only the
        # reference's own dtype overflows there, or the reference makes a NaN of its own.
        self._is_finite: Tensor | None = None
        self._must_be_nonfinite: Tensor | None = None
        if not (native_values + self._exact).sum().isfinite():
            are_infinite = native_values.isinf() & self._exact.isinf()
            are_nan = native_values.isnan() & self._exact.isnan()
            self._must_be_nonfinite = are_infinite | (are_nan & nan_counts)
            self._nonfinite_values = native_values[self._must_be_nonfinite]
            self._may_overflow = may_overflow
            self._is_finite = native_values.isfinite() & self._exact.isfinite()
            native_values, self._exact = native_values[self._is_finite], self._exact[self._is_finite]
        eps = torch.finfo(dtype).eps
        self._noise = self._exact.abs().mul_(eps).add_(eps * size + torch.finfo(native.dtype).smallest_normal)
        if exact is not native:
            self._raise_noise(native_values, steps=1)

    def _where_finite(self, flat: Tensor) -> Tensor:
        """Return the elements at which the reference is finite."""
        return flat if self._is_finite is None else flat[self._is_finite]

    def _raise_noise(self, right_answer: Tensor, steps: int) -> None:
        """Raise the noise to how far another right answer lies from the exact one, per rounding step."""
        errors = (right_answer - self._exact).abs_().nan_to_num_(math.inf, math.inf).div_(steps)
        self._noise.clamp_(min=errors.clamp_(min=_ninth_decile(_sample(errors))))

    def allow_for(self, perturbed: Tensor) -> None:
        """Widen the tolerance by the reference's answer on perturbed inputs."""
        self._raise_noise(self._where_finite(_flat_float64(perturbed)), self._steps)

    def measure(self, actual: Tensor) -> Deviation:
        """Return the largest error of a candidate's tensor, and the elements that are beyond the tolerance."""
        values = _flat_float64(actual)
        errors = (self._where_finite(values) - self._exact).abs_().nan_to_num_(math.inf, math.inf)
        ratios = (errors / self._noise).nan_to_num_(0, math.inf)
        max_error = float(errors.max()) if len(errors) else 0.0
        max_ratio = float(ratios.max()) if len(ratios) else 0.0
        has_outlier = max_ratio > self._margins.element
        if has_outlier or self._is_off_on_average(ratios):
            is_wrong = ratios > (self._margins.element if has_outlier else self._margins.average)
            description = _describe(float(errors[is_wrong].max()), max_ratio, has_outlier)
            return Deviation(max_error, int(is_wrong.sum()), description)
        if self._must_be_nonfinite is None:
            return Deviation(max_error, 0)
        return self._measure_nonfinite(values[self._must_be_nonfinite], max_error)

    def _is_off_on_average(self, ratios: Tensor) -> bool:
        """Return whether the root mean square of the errors, in units of noise, exceeds its margin."""
        return len(ratios) >= _LEAST_AVERAGED and float(ratios.dot(ratios)) / len(ratios) > self._margins.average**2

    def _measure_nonfinite(self, values: Tensor, max_error: float) -> Deviation:
        """Judge the elements at which the reference has NaN or an infinity. `max_error` is that of the others."""
        if finite_count := int(values.isfinite().sum()):
            return Deviation(math.inf, finite_count, "is finite where the reference's is not")
        is_excused = values.isnan() & self._may_overflow
        is_wrong = self._nonfinite_values.isinf() & (values != self._nonfinite_values) & ~is_excused
        count = int(is_wrong.sum())
        return Deviation(math.inf if count else max_error, count, "lacks the reference's infinity")


def _describe(error: float, ratio: float, has_outlier: bool) -> str:
    """Return the words for wrong elements, given their largest error and the largest ratio of an error to its noise."""
    if not math.isfinite(error):
        return "is NaN or infinite"
    description = f"differs {describe_error(error)}"
    if ratio < _MOST_REPORTED_RATIO:
        description += f", {ratio:,.0f} times the reference's rounding"
    if not has_outlier:
        description += " and too much on average"
    return description


class IntegerTolerance:
    """The test for integers and truth values: each must equal the reference's, unless rounding can change that.

    An element in which two right answers differ, such as the index of a near tie, may have any value. With `is_strict`
    only the answer in float64 counts as another right one, and those on perturbed inputs do not.
    """

    def __init__(self, native: Tensor, exact: Tensor, is_strict: bool) -> None:
        self._native = native
        self._is_strict = is_strict
        self._is_ambiguous = native != exact

    def allow_for(self, perturbed: Tensor) -> None:
        """Excuse the elements in which the reference's answer on perturbed inputs differs."""
        if not self._is_strict:
            self._is_ambiguous |= self._native != perturbed

    def measure(self, actual: Tensor) -> Deviation:
        """Return the elements of a candidate's tensor that differ without an excuse."""
        is_wrong = (actual != self._native) & ~self._is_ambiguous
        max_error = float((actual.double() - self._native.double())[is_wrong].abs().max()) if is_wrong.any() else 0.0
        # Large integers that differ can be equal in float64.
        return Deviation(max_error, int(is_wrong.sum()), f"differs {describe_error(max(max_error, 1))}")
