"""The conversions that models pay for between operators: of memory layout, of dtype and of device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.kernels import plain
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, GPU, OPPERF, SMALL, TINY, Shape, Sizes, sized, tensors
from benchmark.rules.rule import Cases, Category, args

_layout = Category("layout", exact=True)

# ResNet-50's input, first stage and last stage.
_IMAGES = Sizes((2, 8, 8, 8), ((1, 3, 224, 224), (1, 256, 56, 56), (8, 2048, 7, 7)), ((64, 256, 56, 56),))
# RoBERTa-base at batch 6: hidden states, the feed-forward layer, the values of each head, and a ragged length.
_ROBERTA = Sizes(
    (2, 40, 70), ((6, 384, 768), (6, 384, 3072), (72, 384, 64), (6, 197, 768)), ((72, 384, 384), (64, 512, 3072))
)
_HIDDEN = Sizes((2, 8, 96), ((1, 16, 768), (6, 384, 768)), ((64, 512, 768),))
_HEADS = 12  # BERT-base's
_TRANSFERS = Sizes(SMALL, (TINY, OPPERF, BEYOND_CACHE), (BEYOND_CACHE, GPU))


def _without_onednn(device_type: str) -> str | None:
    """Return why oneDNN's format cannot be used on this type of device, or None if it can."""
    if device_type != "cpu":
        return "oneDNN's format exists only on the CPU; use --ctx cpu"
    return None if torch.backends.mkldnn.is_available() else "this torch was built without oneDNN; use another build"


def _without_accelerator(device_type: str) -> str | None:
    """Return why nothing can be copied to this type of device, or None if it can."""
    return "a copy between host and device needs an accelerator; use --ctx gpu" if device_type == "cpu" else None


@_layout.composite(tensors(sizes=_IMAGES))
def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@_layout.composite(sized(lambda shape: args(T(shape, layout="channels_last")), _IMAGES))
def from_channels_last(x: Tensor) -> Tensor:
    return x.contiguous()


@_layout.composite(tensors(sizes=COSTLY).plus(args(T([1000, 1000])), args(T([72, 384, 64]))))
def transpose_contiguous(x: Tensor) -> Tensor:
    """Swap the last two dimensions in memory."""
    return x.transpose(-2, -1).contiguous()


@_layout.composite(sized(lambda shape: args(T(shape), _HEADS), _HIDDEN))
def split_heads(x: Tensor, heads: int) -> Tensor:
    """Copy [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2).contiguous()


@_layout.composite(tensors(sizes=Sizes((2, 12, 8, 8), ((1, 12, 16, 64), (6, 12, 384, 64)), ((64, 12, 512, 64),))))
def merge_heads(x: Tensor) -> Tensor:
    """Copy [batch, heads, tokens, size] to [batch, tokens, heads * size]."""
    return x.transpose(1, 2).contiguous().flatten(2)


_layout.op("to_mkldnn", tensors(sizes=_IMAGES), unavailable=_without_onednn)


@_layout.composite(sized(lambda shape: args(T(shape, layout="mkldnn")), _IMAGES), unavailable=_without_onednn)
def from_mkldnn(x: Tensor) -> Tensor:
    return x.to_dense()


def _casts(*pairs: tuple[torch.dtype, torch.dtype]) -> Cases:
    """Return cases of `cast` for each pair of a source and a target dtype."""

    def calls(*shapes: Shape) -> list[Call]:
        return [args(T(shape, source), target) for source, target in pairs for shape in shapes]

    return Cases(calls(_HIDDEN.quick)[:1], calls(*_HIDDEN.default), calls(*_HIDDEN.large))


@_layout.composite(
    _casts(
        *((torch.float32, half) for half in (torch.bfloat16, torch.float16)),
        *((narrow, torch.float32) for narrow in (torch.bfloat16, torch.float16, torch.uint8)),
        (torch.bfloat16, torch.float8_e4m3fn),
        (torch.bfloat16, torch.float8_e5m2),
        (torch.float8_e4m3fn, torch.bfloat16),
    )
)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


_on_host = sized(lambda shape: args(T(shape, device="cpu")), _TRANSFERS)


@_layout.composite(_on_host, fills=("device",), backward=False, unavailable=_without_accelerator)
def host_to_device(x: Tensor, device: str) -> Tensor:
    return x.to(device)


@_layout.composite(_on_host, fills=("device",), setup=True, backward=False, unavailable=_without_accelerator)
def pinned_to_device(x: Tensor, device: str) -> Callable[[], Tensor]:
    """Pin the tensor outside the timing, and return its asynchronous copy to the device."""
    pinned = x.pin_memory()
    return lambda: pinned.to(device, non_blocking=True)


@_layout.composite(tensors(sizes=_TRANSFERS), backward=False, unavailable=_without_accelerator)
def device_to_host(x: Tensor) -> Tensor:
    return x.cpu()


def _tiled(shape: Shape) -> Call:
    """Return the case of `unstick` that gives a tensor of `shape`."""
    batch, rows, cols = shape
    tiles_across = math.ceil(cols / plain.TILE_COLS)
    tiles_down = math.ceil(rows / plain.TILE_ROWS)
    tiles = [batch, tiles_across, tiles_down, plain.TILE_ROWS, plain.TILE_COLS]
    return args(T(tiles, "f16"), rows, cols)


_untiled = sized(lambda shape: args(T(shape, "f32")), _ROBERTA)
_layout.op("stick", _untiled, function=plain.stick, backward=False, backends=("native",))
_layout.op("unstick", sized(_tiled, _ROBERTA), function=plain.unstick, backward=False, backends=("native",))

run_layout_operators_benchmarks = category_runner("layout")
