"""Convolutions of one to three dimensions, plain and transposed, and `unfold` and `fold`, which make one a matrix
product.
"""

from __future__ import annotations

from typing import Any

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import written_out
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Shape
from benchmark.rules.rule import Category, args

_convolution = Category("convolution")
_COLOURS = 3  # an input with this many channels is an image


def _conv(
    shape: Shape, channels: int, kernel: int, *, bias: bool = False, layout: str | None = None, **keywords: Any
) -> Call:
    """Return a case of a convolution from an input of `shape` to `channels` channels."""
    weight = (channels, shape[1] // keywords.get("groups", 1), *[kernel] * (len(shape) - 2))
    data = T(shape, layout=layout, grad=False if shape[1] == _COLOURS else None)  # an image needs no gradient
    arguments = [data, T(weight, layout=layout)]
    if bias:
        arguments.append(T([channels]))
    return args(*arguments, **keywords)


def _transposed(shape: Shape, channels: int, kernel: int, *, layout: str | None = None, **keywords: Any) -> Call:
    """Return a case of a transposed convolution from an input of `shape` to `channels` channels."""
    weight = (shape[1], channels // keywords.get("groups", 1), *[kernel] * (len(shape) - 2))
    return args(T(shape, layout=layout), T(weight, layout=layout), **keywords)


def _vision(batch: int) -> list[Call]:
    """Return the 2D convolutions of well-known image models."""
    return [
        _conv((batch, 3, 224, 224), 64, 7, stride=2, padding=3),  # ResNet's stem
        _conv((batch, 64, 56, 56), 64, 3, padding=1),  # its first stage
        _conv((batch, 64, 56, 56), 64, 3, padding=1, layout="channels_last"),
        _conv((batch, 1024, 14, 14), 256, 1),  # a bottleneck
        _conv((batch, 128, 28, 28), 256, 3, stride=2, padding=1),  # from one stage to the next
        _conv((batch, 256, 28, 28), 256, 3, padding=1, groups=32),  # ResNeXt
        _conv((batch, 192, 28, 28), 192, 3, padding=1, groups=192),  # MobileNetV2, depthwise
        _conv((batch, 192, 28, 28), 192, 3, padding=1, groups=192, layout="channels_last"),
        _conv((batch, 64, 28, 28), 64, 3, padding=2, dilation=2),  # DeepLab
        _conv((batch, 64, 28, 28), 64, 3, padding=2, dilation=2, layout="channels_last"),
        _conv((batch, 3, 224, 224), 192, 16, stride=16, bias=True),  # ViT-Tiny's patches
    ]


def _audio(batch: int) -> list[Call]:
    """Return the 1D convolutions of well-known speech models."""
    return [
        _conv((batch, 80, 500), 384, 3, padding=1, bias=True),  # Whisper's first layer
        _conv((batch, 256, 256), 256, 31, padding=15, groups=256),  # Conformer, depthwise
        _conv((batch, 64, 2048), 64, 3, padding=8, dilation=8),  # WaveNet
    ]


def _video(batch: int, size: int) -> list[Call]:
    """Return the 3D convolutions of video models, on eight frames of `size` by `size`."""
    return [
        _conv((batch, 32, 8, size, size), 32, 3, padding=1),
        _conv((batch, 32, 8, size, size), 32, 3, padding=1, layout="channels_last"),
        _conv((batch, 48, 8, size, size), 48, 3, padding=1, groups=48),  # X3D, depthwise
    ]


def _vocoder(batch: int) -> list[Call]:
    """Return the transposed 1D convolutions of a vocoder."""
    return [  # HiFi-GAN
        _transposed((batch, 256, 64), 128, 16, stride=8, padding=4),
        _transposed((batch, 64, 2048), 32, 4, stride=2, padding=1),
    ]


def _decoder(batch: int) -> list[Call]:
    """Return the transposed 2D convolutions of image decoders."""
    return [
        _transposed((batch, 128, 16, 16), 64, 4, stride=2, padding=1),  # DCGAN
        _transposed((batch, 128, 16, 16), 64, 4, stride=2, padding=1, layout="channels_last"),
        _transposed((batch, 128, 28, 28), 64, 2, stride=2),  # U-Net
        _transposed((batch, 64, 28, 28), 64, 4, stride=2, padding=1, groups=64),  # learnt upsampling
    ]


def _volume(batch: int, size: int) -> list[Call]:
    """Return the transposed 3D convolution of a segmentation model, in both layouts."""
    shape = (batch, 64, size, size, size)  # 3D U-Net
    return [_transposed(shape, 32, 2, stride=2, layout=layout) for layout in (None, "channels_last")]


_convolution.op("conv1d", written_out(_conv((2, 4, 32), 8, 3, bias=True), _audio(1), _audio(512)))
_convolution.op(
    "conv2d",
    written_out(_conv((2, 4, 8, 8), 8, 3, bias=True), _vision(1), _vision(256), _conv((2049, 4, 512, 512), 1, 1)),
)
_convolution.op("conv3d", written_out(_conv((2, 4, 6, 6, 6), 8, 3, bias=True), _video(1, 14), _video(64, 56)))
_convolution.op("conv_transpose1d", written_out(_transposed((2, 4, 32), 8, 3, stride=2), _vocoder(1), _vocoder(512)))
_convolution.op("conv_transpose2d", written_out(_transposed((2, 4, 8, 8), 8, 3, stride=2), _decoder(1), _decoder(1024)))
_convolution.op(
    "conv_transpose3d", written_out(_transposed((2, 4, 4, 4, 4), 8, 3, stride=2), _volume(1, 8), _volume(8, 48))
)

_convolution.op(
    "unfold",
    written_out(
        args(T([2, 4, 8, 8]), 3),
        [args(T([1, 64, 28, 28]), 3, padding=1), args(T([1, 3, 224, 224]), 16, stride=16)],
        [args(T([128, 64, 56, 56]), 3, padding=1)],
    ),
)
_convolution.op(
    "fold",
    written_out(
        args(T([2, 36, 36]), 8, 3),
        [args(T([1, 576, 784]), 28, 3, padding=1), args(T([1, 768, 196]), 224, 16, stride=16)],
        [args(T([128, 576, 3136]), 56, 3, padding=1)],
    ),
)

# Over [time, batch, channels], with a weight of [kernel, channels in, channels out].
_convolution.op(
    "conv_tbc",
    written_out(
        args(T([16, 2, 8]), T([3, 8, 8]), T([8]), 1),
        [args(T([64, 4, 256]), T([3, 256, 256]), T([256]), 1)],
        [args(T([512, 64, 1024]), T([3, 1024, 1024]), T([1024]), 1)],
    ),
)

run_convolution_operators_benchmarks = category_runner("convolution")
