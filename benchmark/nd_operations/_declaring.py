"""Shorthands for inputs, cases, domains and operation counts that several categories share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmark.base.dtypes import dtype_of
from benchmark.base.worker import torch_private
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, tensors_of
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
    """Return cases as `sized` does, with each dimension as a parameter: `by_size(lambda rows, columns: ...)`."""
    return sized(lambda shape: case(*shape), sizes)


def written_out(quick: Call, default: list[Call], large: list[Call], *int64: Call) -> Cases:
    """Return cases that are given one by one. The quick one is also the first of the default preset."""
    return Cases([quick], [quick, *default], large, int64)


def in_place(*rest: object, sizes: Sizes = COSTLY, **keywords: object) -> Cases:
    """Return cases for an in-place operator: one tensor, and then the other arguments.

    The tensor has `grad=True`, since one that is mutated gets a gradient only on request.
    """
    return sized(lambda shape: args(T(shape, grad=True), *rest, **keywords), sizes)


def argument(call: Call, position: int, keyword: str, *default: Any) -> Any:
    """Return an argument given by position or by keyword. Without a default, a missing one is a KeyError."""
    if position < len(call.args):
        return call.args[position]
    return call.kwargs.get(keyword, *default) if default else call.kwargs[keyword]


def shape_of(call: Call, position: int = 0, keyword: str = "input") -> tuple[int, ...]:
    """Return the shape of a tensor argument, by default the first."""
    return argument(call, position, keyword).shape


def elements(call: Call, position: int = 0, keyword: str = "input") -> int:
    """Return the number of elements of a tensor argument, by default the first."""
    return math.prod(shape_of(call, position, keyword))


def element_bytes(call: Call) -> int:
    """Return the size of an element of a resolved call's first tensor."""
    return dtype_of(tensors_of(call)[0].dtype).size


def needs_kernel(name: str) -> Callable[[str], str | None]:
    """Return the `unavailable` of an operator that runs the aten operator `name`, which only some devices have."""

    def reason(device_type: str) -> str | None:
        if torch_private.has_kernel_on(f"aten::{name}", device_type):
            return None
        return f"torch {torch.__version__} has no {device_type} kernel for aten::{name}"

    return reason


def domain_of(position: int, keyword: str, values: Values) -> dict[Any, Values]:
    """Return the domain that gives one argument `values`, whether it is passed by position or by keyword."""
    return {position: values, keyword: values}


def without_grad(shape: Sequence[int]) -> T:
    """Return an input that a model does not differentiate: a target, a mask, a running statistic."""
    return T(shape, grad=False)


def nhwc(shape: Sequence[int]) -> T:
    """Return an input in the channels_last layout."""
    return T(shape, layout="channels_last")
