"""Pooling of one to three dimensions: by a window, adaptive and fractional, and its inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import FIRST_STAGE, argument, domain_of, nhwc, without_grad
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Shape, Sizes, sized
from benchmark.rules.domains import generator
from benchmark.rules.rule import Cases, Category, args

_pooling = Category("pooling")

_HEAD = (1, 2048, 7, 7)  # ResNet's last stage
_CLIP = (1, 32, 8, 28, 28)
_SIZES = {
    1: Sizes((2, 4, 32), ((2, 4, 32), (1, 128, 1024)), ((256, 256, 4096),), ((2**11 + 1, 2**8, 2**12),)),
    2: Sizes((2, 4, 8, 8), ((2, 4, 8, 8), FIRST_STAGE), ((256, 64, 112, 112),), ((2**11 + 1, 2**6, 2**7, 2**7),)),
    3: Sizes((2, 4, 8, 8, 8), ((2, 4, 8, 8, 8), _CLIP), ((64, 64, 16, 56, 56),)),
}


def _pool(rank: int, *rest: Any, **keywords: Any) -> Cases:
    """Return cases of pooling over `rank` dimensions.

    Where the rank allows it, one is in channels_last, which has kernels of its own.
    """
    cases = sized(lambda shape: args(T(shape), *rest, **keywords), _SIZES[rank])
    return cases if rank == 1 else cases.plus(args(nhwc(_SIZES[rank].default[-1]), *rest, **keywords))


_stem = [args(spec([1, 64, 112, 112]), 3, stride=2, padding=1) for spec in (T, nhwc)]
_pooling.op("max_pool1d", _pool(1, 2).plus(args(T([1, 128, 1024]), 3, stride=2, return_indices=True)))
_pooling.op("max_pool2d", _pool(2, 2).plus(*_stem))
_pooling.op("max_pool3d", _pool(3, 2))
_pooling.op("avg_pool1d", _pool(1, 2).plus(args(T([1, 128, 1024]), 5, stride=1, padding=2)))
_pooling.op("avg_pool2d", _pool(2, 2).plus(args(T([1, 64, 35, 35]), 3, stride=1, padding=1)))  # Inception
_pooling.op("avg_pool3d", _pool(3, 2))
_pooling.op("lp_pool1d", _pool(1, 2, 2))
_pooling.op("lp_pool2d", _pool(2, 2, 2))
_pooling.op("lp_pool3d", _pool(3, 2, 2))

# An output of size 1 is computed as a mean.
_pooling.op("adaptive_avg_pool1d adaptive_max_pool1d", _pool(1, 7).plus(args(T([1, 768, 196]), 1)))
_pooling.op("adaptive_avg_pool2d adaptive_max_pool2d", _pool(2, 7).plus(args(T(_HEAD), 1)))
_pooling.op("adaptive_avg_pool3d adaptive_max_pool3d", _pool(3, 4).plus(args(T(_CLIP), 1)))
_pooling.op("fractional_max_pool2d", _pool(2, 2, output_ratio=[0.7, 0.7]))
_pooling.op("fractional_max_pool3d", _pool(3, 2, output_ratio=[0.5, 0.5, 0.5]))


@generator
def window_indices(noise: Tensor) -> Tensor:
    """Return indices as max pooling by windows of 2 gives them, for a result of [batch, channels, ...]."""
    sizes = noise.shape[2:]
    corners = (noise * 2 ** len(sizes)).long()  # one bit a dimension
    indices = torch.zeros_like(corners)
    for dim, size in enumerate(sizes):
        starts = torch.arange(0, 2 * size, 2).view(-1, *[1] * (len(sizes) - dim - 1))
        indices = indices * (2 * size) + starts + (corners >> dim & 1)
    return indices


def _halved(shape: Shape) -> Shape:
    """Return the shape that pooling by windows of 2 makes of `shape`."""
    return (*shape[:2], *(size // 2 for size in shape[2:]))


def _indices(shape: Shape) -> T:
    """Return the indices that max pooling by windows of 2 gives for an input of `shape`."""
    return T(_halved(shape), "i64", values="window_indices")


def _within_plane(rank: int) -> Callable[[Call], dict[Any, Any]]:
    """Return the domain that keeps unpooling's indices within the last `rank` dimensions of its input."""
    return lambda call: domain_of(1, "indices", (0, math.prod(argument(call, 0, "input").shape[-rank:])))


for _rank, _sizes in _SIZES.items():
    _pooling.op(
        f"max_unpool{_rank}d",
        sized(lambda shape: args(T(_halved(shape)), _indices(shape), 2), _sizes._replace(int64=())),
        domain=_within_plane(_rank),
    )

_pooling.op(
    "max_pool2d_with_indices_backward",
    sized(
        lambda shape: args(
            T(_halved(shape)), without_grad(shape), [2, 2], [2, 2], [0, 0], [1, 1], False, _indices(shape)
        ),
        _SIZES[2]._replace(int64=()),
    ),
    function="aten.max_pool2d_with_indices_backward",
    domain=lambda call: domain_of(7, "indices", (0, math.prod(argument(call, 1, "self").shape[-2:]))),
)

run_pooling_operators_benchmarks = category_runner("pooling")
