"""The values that inputs take: ranges, and the named generators of `T(..., values="name")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

# Domains keep clear of poles, so that outputs and gradients are finite even in float16.
ANY = (-1, 1)  # the default for floating tensors
WHOLE = (1, 8)  # the default for integers: no zero divisor, no shift past the width
WIDE = (-4, 4)  # reaches the bends of activations and the limits of clamps
POSITIVE = (0.5, 4)  # for roots, logarithms and divisors
UNIT = (-0.9, 0.9)  # for asin, atanh and their like
PROBABILITY = (0.05, 0.95)
ABOVE_ONE = (1.5, 5)  # for acosh and zeta
SCALES = (0.005, 0.01)  # of quantised weights, which they bring to a trained model's size
BYTES = (-128, 128)  # all of int8


def group_ends(left: Sequence[int], right: Sequence[int]) -> str:
    """Return the values of `offs` that divide a grouped product of these shapes into equal groups.

    Offsets divide the rows of a matrix times a stack of matrices, the columns of a stack times a matrix, and the inner
    dimension of two matrices.
    """
    if len(right) == 3:
        return f"ends:{left[0]}"
    return f"ends:{right[1] if len(left) == 3 else right[0]}"


# A generator turns noise (a float64 tensor of the wanted shape on the CPU, uniform in [0, 1), the same on every
# machine) into values of that shape. They are then cast to the input's dtype and given its strides and device.
Generator = Callable[[Any], Any]

GENERATORS: dict[str, Generator] = {}
IGNORED_LABEL = -100  # by a loss that is given no `ignore_index`


def generator(function: Generator) -> Generator:
    """Register a generator under its function's name. Use it as a decorator."""
    GENERATORS[function.__name__] = function
    return function
