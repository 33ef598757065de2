"""The default shapes that ordinary operators share, and the two usual ways to make cases of them."""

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
    """The shapes of each preset."""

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
    """Return the cases `case(shape)` for each shape of each preset."""
    return Cases(
        quick=[case(sizes.quick)],
        default=[case(shape) for shape in sizes.default],
        large=[case(shape) for shape in sizes.large],
        int64=[case(shape) for shape in sizes.int64],
    )


def tensors(count: int = 1, *rest: object, sizes: Sizes = STREAMING, **keywords: object) -> Cases:
    """Return cases whose arguments are `count` tensors of one shape and then the rest, as in `tensors(1, dim=0)`."""
    return sized(lambda shape: args(*[T(shape)] * count, *rest, **keywords), sizes)
