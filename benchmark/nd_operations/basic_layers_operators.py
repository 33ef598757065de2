"""The other layers of a network: linear, embedding, dropout, recurrent, padding and resampling."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import (
    FIRST_STAGE,
    WEIGHTS,
    argument,
    domain_of,
    elements,
    nhwc,
    shape_of,
    written_out,
)
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, GPU, INT64, OPPERF, SMALL, TINY, Shape, Sizes, sized, tensors
from benchmark.rules.rule import Cases, Category, args

_layers = Category("basic_layers")

_SMALL_IMAGES = (2, 4, 8, 8)
_IMAGES = Sizes(_SMALL_IMAGES, (_SMALL_IMAGES, FIRST_STAGE), ((256, 256, 56, 56),))
_CLIPS = Sizes((2, 4, 4, 4, 4), ((2, 4, 4, 4, 4), (1, 32, 8, 28, 28)), ((64, 64, 16, 56, 56),))


# Linear


def _linear(rows: Shape, inputs: int, outputs: int, bias: bool = True) -> Call:
    """Return a case of `linear` from `inputs` to `outputs` features, with `rows` as the leading dimensions."""
    arguments = [T([*rows, inputs]), T([outputs, inputs])]
    if bias:
        arguments.append(T([outputs]))
    return args(*arguments)


_layers.op(
    "linear",
    Cases(
        [_linear((16,), 64, 32)],
        [
            _linear((4,), 4, 4),
            _linear((32,), 512, 1000),  # ResNet-18's classifier
            _linear((1, 128), 768, 768),  # a projection of BERT-base
            _linear((1, 32), 768, 3072),  # its feed-forward layer
            _linear((1, 1), 2048, 2048, bias=False),  # a 1B language model decodes a token
            _linear((2048,), 13, 512),  # DLRM's first layer
        ],
        [_linear((64, 512), 768, 3072), _linear((4, 4096), 4096, 14336, False), _linear((32, 1), 4096, 14336, False)],
        [_linear((2**25 + 8,), 64, 4)],
    ),
    flops=lambda call: 2 * elements(call) * shape_of(call, 1, "weight")[0],
)
_layers.op(
    "bilinear",
    sized(
        lambda shape: args(T(shape[:2]), T(shape[:2]), T([shape[2], shape[1], shape[1]]), T([shape[2]])),
        Sizes((8, 8, 4), ((8, 8, 4), (64, 64, 16)), ((4096, 512, 128),)),
    ),
)


# Embedding


def _lookup(indices: Shape, table: Shape, **keywords: Any) -> Call:
    """Return a case of an embedding, from the shapes of its indices and its table."""
    return args(T(indices, "i64"), T(table), **keywords)


def _rows_of_table(call: Call) -> dict[Any, Values]:
    """Return the domain that keeps an embedding's indices within its table."""
    return domain_of(0, "input", (0, argument(call, 1, "weight").shape[0]))


_layers.op(
    "embedding_renorm_",
    sized(
        lambda shape: args(T(shape), T([shape[0] // 4], "i64"), 1.0, 2.0),
        Sizes(SMALL, (SMALL, OPPERF), (BEYOND_CACHE,)),
    ),
    domain=lambda call: {1: (0, shape_of(call)[0])},
    backward=False,
)
_layers.op(
    "embedding",
    Cases(
        [_lookup((32,), SMALL)],
        [
            _lookup((4,), TINY),
            _lookup((1, 512), (512, 768)),  # BERT-base's positions
            _lookup((8, 128), (30000, 128)),  # ALBERT's words
            _lookup((8, 128), (30000, 128), sparse=True),
        ],
        [_lookup((64, 512), (30522, 768)), _lookup((4, 4096), (128256, 4096))],
        [_lookup((4096,), (2**25 + 8, 64))],
    ),
    domain=_rows_of_table,
)
_layers.op(
    "embedding_bag",
    Cases(
        [_lookup((8, 4), SMALL, mode="sum")],
        [
            *(_lookup((256, 16), (20000, 64), mode=mode) for mode in ("sum", "mean", "max")),
            _lookup((4096,), (20000, 64), offsets=T([256], "i64", scale=16), mode="sum", sparse=True),  # DLRM
        ],
        [_lookup((65536, 32), (2**21, 128), mode="sum", sparse=sparse) for sparse in (False, True)],
    ),
    domain=lambda call: _rows_of_table(call) | domain_of(2, "offsets", "arange"),
)
_layers.op(
    "one_hot",
    sized(lambda shape: args(T(shape[:1], "i64"), shape[1]), Sizes(SMALL, (TINY, (256, 1000)), (GPU,), (INT64,))),
    domain=lambda call: {0: (0, argument(call, 1, "num_classes"))} if argument(call, 1, "num_classes") > 0 else {},
    backward=False,
)


# Dropout

_HIDDEN = Sizes(SMALL, (TINY, (128, 768)), (BEYOND_CACHE, GPU), (INT64,))
_layers.op("dropout", tensors(1, p=0.1, sizes=_HIDDEN).plus(args(T([1, 12, 128, 128]), p=0.1)))
_layers.op("alpha_dropout", tensors(1, p=0.1, training=True, sizes=_HIDDEN))
_layers.op("dropout1d", tensors(sizes=Sizes((2, 4, 32), ((2, 4, 32), (1, 128, 1024)), ((256, 256, 4096),))))
_layers.op("dropout2d", tensors(sizes=_IMAGES).plus(args(nhwc(FIRST_STAGE))))
_layers.op("dropout3d", tensors(sizes=_CLIPS))
_layers.op("feature_alpha_dropout", tensors(1, training=True, sizes=_IMAGES))
_layers.op(
    "native_dropout_backward",
    sized(lambda shape: args(T(shape), T(shape, "b8"), 2), _HIDDEN._replace(default=(TINY, (128, 768), (512, 768)))),
    function="aten.native_dropout_backward",
)


# Recurrent


def _recurrent(kind: Callable[..., torch.nn.Module]) -> Callable[..., Callable[[], Any]]:
    """Return the set-up function of a recurrent layer, given its class."""

    def setup(input: Tensor, hidden_size: int, **options: Any) -> Callable[[], Any]:
        """Build the layer, and return its call. `input` is [steps, batch, features], and `options` are the module's."""
        module = kind(input.shape[-1], hidden_size, device=input.device, dtype=input.dtype, **options)
        source = random.Random(0)  # not torch's, so that both sides of a comparison get the same weights
        for weight in module.parameters():
            words = torch.frombuffer(bytearray(source.randbytes(2 * weight.numel())), dtype=torch.int16)
            weight.detach().copy_(words.view(weight.shape) / (2**15 * hidden_size**0.5))
        return lambda: module(input)

    return setup


def _recurrent_flops(gates: int) -> Callable[[Call], float]:
    """Return the operation count of a recurrent layer that has this many gates."""

    def flops(call: Call) -> float:
        """Count the operations of the matrix products."""
        *leading, features = argument(call, 0, "input").shape
        hidden = argument(call, 1, "hidden_size")
        directions = 2 if call.kwargs.get("bidirectional") else 1
        projected = call.kwargs.get("proj_size", 0)
        state = projected or hidden
        widths = [features, *[directions * state] * (call.kwargs.get("num_layers", 1) - 1)]
        weights = directions * sum(gates * hidden * (width + state) + hidden * projected for width in widths)
        return 2.0 * torch.Size(leading).numel() * weights

    return flops


_sequences = written_out(
    args(T([4, 2, 8]), 8),
    [args(T([35, 4, 200]), 200), args(T([8, 4, 64]), 64, bidirectional=True, num_layers=2)],
    [args(T([128, 256, 1024]), 1024, num_layers=2), args(T([512, 64, 512]), 512, bidirectional=True)],
)
for _kind, _gates in ((torch.nn.RNN, 1), (torch.nn.GRU, 3), (torch.nn.LSTM, 4)):
    _layers.op(
        _kind.__name__.lower(), _sequences, function=_recurrent(_kind), setup=True, flops=_recurrent_flops(_gates)
    )


def _cell(gates: int, states: int) -> Cases:
    """Return cases for one step of a recurrent cell. `states` is 2 for an LSTM's hidden and cell state, and else 1."""

    def case(shape: Shape) -> Call:
        weight, bias = T([gates * shape[1], shape[1]]), T([gates * shape[1]])
        return args(T(shape), T(shape) if states == 1 else [T(shape)] * states, weight, weight, bias, bias)

    return sized(case, Sizes((4, 16), (TINY, (32, 256)), (BEYOND_CACHE,)))


_cell_weights = domain_of(2, "w_ih", WEIGHTS) | domain_of(3, "w_hh", WEIGHTS)
_layers.op("rnn_tanh_cell rnn_relu_cell", _cell(1, 1), domain=_cell_weights)
_layers.op("gru_cell", _cell(3, 1), domain=_cell_weights)
_layers.op("lstm_cell", _cell(4, 2), domain=_cell_weights)


# Padding and resampling

_layers.op(
    "pad",
    tensors(1, [1, 1, 1, 1], sizes=_IMAGES).plus(
        *(args(T(FIRST_STAGE), [1, 1, 1, 1], mode=mode) for mode in ("reflect", "replicate", "circular"))
    ),
)
_layers.op("constant_pad_nd", tensors(1, [1, 1, 1, 1], sizes=_IMAGES).plus(args(T(OPPERF), [0, 0, 0, 8])))

_COARSE = (1, 64, 28, 28)  # a level of a feature pyramid
_ENLARGED = Sizes(_SMALL_IMAGES, (_SMALL_IMAGES, _COARSE), ((64, 256, 56, 56),))
_layers.op(
    "interpolate",
    tensors(1, scale_factor=2, sizes=_ENLARGED).plus(
        *(args(spec(_COARSE), scale_factor=2, mode="bilinear") for spec in (T, nhwc)),
        args(T([1, 192, 14, 14]), size=16, mode="bicubic"),  # ViT's positions, for another resolution
        args(T([1, 3, 375, 500]), size=224, mode="bilinear", antialias=True),  # an image on its way in
        args(T([1, 64, 1024]), scale_factor=2, mode="linear"),
        args(T([1, 16, 8, 14, 14]), scale_factor=2, mode="trilinear"),
    ),
)
_layers.op(
    "upsample_nearest upsample_bilinear", tensors(1, scale_factor=2, sizes=_ENLARGED).plus(args(nhwc(_COARSE), 56))
)
_layers.op(
    "pixel_shuffle pixel_unshuffle channel_shuffle", tensors(1, 2, sizes=_IMAGES).plus(args(nhwc(FIRST_STAGE), 2))
)


def _warp(shape: Shape, *rest: Any, **keywords: Any) -> Call:
    """Return a case of grid sampling: an input of `shape`, and a grid for an output of the same size."""
    return args(T(shape), T([shape[0], *shape[2:], len(shape) - 2]), *rest, **keywords)


_WARPED = (1, 16, 56, 56)
_WARPS = Sizes(_SMALL_IMAGES, (_SMALL_IMAGES, _WARPED), ((64, 64, 256, 256),))
_layers.op(
    "grid_sample",
    sized(lambda shape: _warp(shape, align_corners=False), _WARPS).plus(
        *(_warp(_WARPED, align_corners=False, mode=mode) for mode in ("nearest", "bicubic"))
    ),
)
_layers.op("grid_sampler_2d", sized(lambda shape: _warp(shape, 0, 0, False), _WARPS))
_layers.op(
    "grid_sampler_3d",
    sized(lambda shape: _warp(shape, 0, 0, False), _CLIPS._replace(default=(_CLIPS.quick, (1, 4, 16, 24, 24)))),
)
_layers.op(
    "affine_grid",
    sized(lambda shape: args(T([shape[0], 2, 3]), list(shape), align_corners=False), _WARPS),
)

run_basic_layers_operators_benchmarks = category_runner("basic_layers")
