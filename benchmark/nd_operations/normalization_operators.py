"""Normalisation over a batch, a group, a layer or a vector."""

from __future__ import annotations

import math

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import domain_of, nhwc, without_grad
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import INT64, Shape, Sizes, sized, tensors
from benchmark.rules.domains import POSITIVE
from benchmark.rules.rule import Category, args

_normalization = Category("normalization")

_STAGE = (4, 64, 56, 56)  # ResNet's first stage
_UNET = (1, 320, 32, 32)  # a diffusion model's
_SMALL_IMAGES = (2, 32, 4, 4)
_IMAGES = Sizes(_SMALL_IMAGES, (_SMALL_IMAGES, _STAGE), ((256, 256, 56, 56),), ((2**11 + 1, 2**6, 2**7, 2**7),))
_GROUPED = _IMAGES._replace(default=(_SMALL_IMAGES, _UNET), large=((128, 320, 64, 64),))
# Tokens by width: one decoded token of a 7B model, BERT-base, and a prompt of the former.
_TOKENS = Sizes((16, 64), ((1, 4096), (128, 768), (128, 4096)), ((65536, 768), (65536, 4096)), (INT64,))


def _affine(data: T) -> list[T]:
    """Return the weight and the bias for the channels of `data`."""
    return [T([data.shape[1]])] * 2


def _statistics(data: T) -> list[T]:
    """Return the running mean and variance for the channels of `data`."""
    return [without_grad([data.shape[1]])] * 2


def _batch_norm(data: T, training: bool = True) -> Call:
    """Return a case of `batch_norm`, which takes the statistics before the weight and the bias."""
    return args(data, *_statistics(data), *_affine(data), training=training)


def _native_batch_norm(data: T, training: bool = True) -> Call:
    """Return a case of `native_batch_norm`, which takes the statistics after the weight and the bias."""
    return args(data, *_affine(data), *_statistics(data), training, 0.1, 1e-5)


def _group_norm(data: T) -> Call:
    """Return a case of `group_norm` with 32 groups."""
    return args(data, 32, *_affine(data))


def _native_group_norm(shape: Shape) -> Call:
    """Return a case of `native_group_norm` with 32 groups, which is also told its input's sizes."""
    return args(T(shape), *_affine(T(shape)), shape[0], shape[1], math.prod(shape[2:]), 32, 1e-5)


def _layer_norm(shape: Shape, *rest: float) -> Call:
    """Return a case that normalises each row of a matrix, with a weight and a bias."""
    return args(T(shape), [shape[1]], *_affine(T(shape)), *rest)


_normalization.op(
    "batch_norm",
    sized(lambda shape: _batch_norm(T(shape)), _IMAGES).plus(
        _batch_norm(nhwc(_STAGE)), _batch_norm(T(_STAGE), training=False), _batch_norm(T([256, 1024]))
    ),
    domain=domain_of(2, "running_var", POSITIVE),
)
_normalization.op(
    "native_batch_norm",
    sized(lambda shape: _native_batch_norm(T(shape)), _IMAGES).plus(_native_batch_norm(T(_STAGE), training=False)),
    domain=domain_of(4, "running_var", POSITIVE),
)
_normalization.op(
    "instance_norm",
    sized(lambda shape: args(T(shape), weight=T([shape[1]]), bias=T([shape[1]])), _GROUPED).plus(args(nhwc(_UNET))),
    domain=domain_of(2, "running_var", POSITIVE),
)
_normalization.op("group_norm", sized(lambda shape: _group_norm(T(shape)), _GROUPED).plus(_group_norm(nhwc(_UNET))))
_normalization.op("native_group_norm", sized(_native_group_norm, _GROUPED))
_normalization.op("layer_norm", sized(_layer_norm, _TOKENS).plus(args(T([128, 768]), [768])))
_normalization.op("native_layer_norm", sized(lambda shape: _layer_norm(shape, 1e-5), _TOKENS))
_normalization.op("rms_norm", sized(lambda shape: args(T(shape), [shape[1]], T([shape[1]])), _TOKENS))
_normalization.op("normalize", tensors(sizes=_TOKENS._replace(default=((1, 4096), (128, 768)))).plus(args(T(_UNET))))
_normalization.op(  # AlexNet
    "local_response_norm", tensors(1, 5, sizes=Sizes(_SMALL_IMAGES, (_SMALL_IMAGES, (1, 96, 27, 27)), _IMAGES.large))
)

run_normalization_operators_benchmarks = category_runner("normalization")
