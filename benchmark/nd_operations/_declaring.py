"""Shorthands for inputs, cases, domains and operation counts that several categories share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, INT64, OPPERF, SMALL, TINY, VERY_COSTLY, Sizes, sized
from benchmark.rules.rule import Cases, args

# A view costs the same at any size. The second size is for its backward, which may fill a whole gradient.
VIEW = Sizes(SMALL, (TINY, OPPERF), (BEYOND_CACHE,), (INT64,))
# Too slow an element for 2^31 of them to finish within the time limit.
SLOW = VERY_COSTLY._replace(int64=())

FIRST_STAGE = (1, 64, 56, 56)  # a feature map of ResNet's
# Weights the size of a trained model's, where larger ones would saturate a softmax or a gate.
WEIGHTS = (-0.05, 0.05)


def by_size(case: Callable[..., Call], sizes: Sizes = COSTLY) -> Cases:
    """`sized`, with each dimension as a parameter: `by_size(lambda rows, columns: ...)`."""
    return sized(lambda shape: case(*shape), sizes)


def listed(quick: Call, default: list[Call], large: list[Call], *int64: Call) -> Cases:
    """Cases that are written out. The quick one is also the first of the default preset."""
    return Cases([quick], [quick, *default], large, int64)


def in_place(*rest: object, sizes: Sizes = COSTLY, **keywords: object) -> Cases:
    """One tensor that is mutated, and so has a gradient only on request, then the other arguments."""
    return sized(lambda shape: args(T(shape, grad=True), *rest, **keywords), sizes)


def argument(call: Call, position: int, keyword: str, *default: Any) -> Any:
    """An argument given either way. Without a default, one that is missing is a KeyError."""
    if position < len(call.args):
        return call.args[position]
    return call.kwargs.get(keyword, *default) if default else call.kwargs[keyword]


def shape_of(call: Call, position: int = 0, keyword: str = "input") -> tuple[int, ...]:
    return argument(call, position, keyword).shape


def elements(call: Call, position: int = 0, keyword: str = "input") -> int:
    return math.prod(shape_of(call, position, keyword))


def at(position: int, keyword: str, values: Values) -> dict[Any, Values]:
    """The domain of one argument, whichever way it is passed."""
    return {position: values, keyword: values}


def fixed(shape: Sequence[int]) -> T:
    """An input that a model does not differentiate: a target, a mask, a running statistic."""
    return T(shape, grad=False)


def nhwc(shape: Sequence[int]) -> T:
    return T(shape, layout="channels_last")
