"""The values that inputs take: ranges, and the named generators of `T(..., values="name")`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Domains keep clear of poles, so that outputs and gradients are finite even in float16.
ANY = (-1, 1)  # the default for floating tensors
WHOLE = (1, 8)  # the default for integers: no zero divisor, no shift past the width
WIDE = (-4, 4)  # reaches the bends of activations and the limits of clamps
POSITIVE = (0.5, 4)  # for roots, logarithms and divisors
UNIT = (-0.9, 0.9)  # for asin, atanh and their like
PROBABILITY = (0.05, 0.95)
ABOVE_ONE = (1.5, 5)  # for acosh and zeta

# A generator turns noise (a float64 tensor of the wanted shape on the CPU, uniform in [0, 1), the same on every
# machine) into values of that shape. They are then cast to the input's dtype and given its strides and device.
Generator = Callable[[Any], Any]

GENERATORS: dict[str, Generator] = {}


def generator(function: Generator) -> Generator:
    """Register a generator under its function's name. Use it as a decorator."""
    GENERATORS[function.__name__] = function
    return function
