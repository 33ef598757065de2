"""Patterns worth fusing, written as the plain operators that a compiler would fuse."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.kernels import plain
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import INT64
from benchmark.rules.domains import WIDE
from benchmark.rules.rule import Cases, Category, args

_fused = Category("fused")

# Batch, tokens, heads and the size of a head. Each preset goes from decoding one token to a whole prompt.
_QUICK = ((2, 8, 2, 16),)
_BERT_BASE = ((1, 1, 12, 64), (1, 128, 12, 64), (2, 256, 12, 64))
_LLAMA_7B = ((1, 512, 32, 128), (4, 2048, 32, 128))
_EXPANSION = 4  # of the feed-forward layer


def _transformer(case: Callable[[int, int, int, int], Call]) -> Cases:
    """Return the cases `case(batch, tokens, heads, head size)` for each preset."""
    return Cases(*([case(*sizes) for sizes in preset] for preset in (_QUICK, _BERT_BASE, _LLAMA_7B)))


def _rows(activations: int, vectors: int, expansion: int = 1) -> Cases:
    """Return cases with `activations` tensors of [batch, tokens, width], and then `vectors` tensors of [width]."""

    def case(batch: int, tokens: int, heads: int, size: int) -> Call:
        width = heads * size * expansion
        return args(*[T([batch, tokens, width])] * activations, *[T([width])] * vectors)

    return _transformer(case)


def _scores(batch: int, tokens: int, heads: int, size: int) -> Call:
    """Return a case of attention scores, a mask for their keys, and the usual scale."""
    keys = 128 if tokens == 1 else tokens
    return args(T([batch, heads, tokens, keys]), T([batch, 1, 1, keys], "b8", density=0.125), size**-0.5)


def _heads(batch: int, tokens: int, heads: int, size: int) -> Call:
    """Return a case of queries split into heads, and the two tables of a rotary embedding."""
    table = T([tokens, size], grad=False)
    return args(T([batch, heads, tokens, size]), table, table)


_fused.op(
    "signed_log1p",
    Cases(
        [args(T([4096]))],
        [args(T([count])) for count in (16, 64, 512, 4096, 32768, 65536, 2**20)],
        [args(T([count])) for count in (2**24, 2**26)],
        [args(T(INT64))],
    ),
    function=plain.signed_log1p,
    domain=WIDE,
    backends=("native",),
)


@_fused.composite(_rows(1, 1, _EXPANSION))
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """Add a bias and apply GELU, as a feed-forward layer does after its first product."""
    return functional.gelu(x + bias)


@_fused.composite(_rows(2, 0, _EXPANSION), domain=WIDE)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Multiply `up` by the SiLU of `gate`, as Llama's feed-forward layer does."""
    return functional.silu(gate) * up


@_fused.composite(_rows(2, 2))
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Add the residual and normalise the sum, as a block of BERT ends."""
    return functional.layer_norm(x + residual, weight.shape, weight, bias, eps)


@_fused.composite(_rows(2, 1))
def rms_norm_residual(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return the normalised sum, and the sum itself for the next block. Half precision is normalised in float32."""
    total = x + residual
    wide = total.to(torch.promote_types(total.dtype, torch.float32))
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return normalised.to(total.dtype) * weight, total


@_fused.composite(_transformer(_scores), domain={0: WIDE})
def scaled_masked_softmax(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Turn attention scores into weights. Keys where `mask` is true get none."""
    return torch.softmax((scores * scale).masked_fill(mask, -torch.inf), dim=-1)


@_fused.composite(_transformer(_heads))
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head by its position: element i turns together with element i + size / 2."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


run_fused_operators_benchmarks = category_runner("fused")
