"""The shapes that ordinary operators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.rules.rule import Cases, args

Shape = tuple[int, ...]

TINY = (4, 4)  # bound by overhead
SMALL = (64, 64)  # the quick preset
MEDIUM = (256, 256)  # within a core's own cache
OPPERF = (1024, 1024)  # MXNet OpPerf's; within the last-level cache
BEYOND_CACHE = (4096, 4096)  # 67 MB of float32, bound by memory
GPU = (16384, 16384)  # 1 GB of float32
INT64 = (2**16, 2**15 + 8)  # more than 2^31 elements


class Sizes(NamedTuple):
    quick: Shape
    default: tuple[Shape, ...]
    large: tuple[Shape, ...]
    int64: tuple[Shape, ...] = ()


# For operators that keep up with memory, or nearly.
STREAMING = Sizes(SMALL, (TINY, OPPERF, BEYOND_CACHE), (BEYOND_CACHE, GPU), (INT64,))
# For those that take several nanoseconds an element. Arithmetic binds them at any size, so a larger input costs
# time and tells nothing new.
COSTLY = Sizes(SMALL, (TINY, MEDIUM, OPPERF), (BEYOND_CACHE, GPU), (INT64,))
# For those that take tens of nanoseconds an element or more.
VERY_COSTLY = Sizes(SMALL, (TINY, SMALL, MEDIUM), (OPPERF, BEYOND_CACHE), (INT64,))


def sized(case: Callable[[Shape], Call], sizes: Sizes = STREAMING) -> Cases:
    """`case(shape)` for each shape of each preset."""
    return Cases(
        [case(sizes.quick)],
        *([case(shape) for shape in shapes] for shapes in (sizes.default, sizes.large, sizes.int64)),
    )


def tensors(count: int = 1, *rest: object, sizes: Sizes = STREAMING, **keywords: object) -> Cases:
    """`count` tensors of one shape, then the other arguments: `tensors(1, dim=0)`."""
    return sized(lambda shape: args(*[T(shape)] * count, *rest, **keywords), sizes)
