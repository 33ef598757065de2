"""Attention: the fused product, its flexible and variable-length forms, and the whole multi-head layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.errors import UsageError
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import (
    WEIGHTS,
    argument,
    by_size,
    domain_of,
    needs_kernel,
    shape_of,
    without_grad,
    written_out,
)
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Sizes
from benchmark.rules.rule import Category, args

_attention = Category("attention")


def _product(batch: int, heads: int, queries: int, keys: int, width: int, shared: int = 1, **keywords: Any) -> Call:
    """Return a case of `scaled_dot_product_attention`. `shared` heads of queries use one head of keys and values."""
    key_or_value = T([batch, heads // shared, keys, width])
    if shared > 1:
        keywords["enable_gqa"] = True
    return args(T([batch, heads, queries, width]), key_or_value, key_or_value, **keywords)


def _product_flops(call: Call) -> float:
    """Count the operations of attention's two matrix products. Like torch's counter, it ignores any mask."""
    query, key, value = (argument(call, n, name).shape for n, name in enumerate(("query", "key", "value")))
    return 2.0 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_attention.op(
    "scaled_dot_product_attention",
    written_out(
        _product(2, 2, 16, 16, 16),
        [
            _product(1, 12, 128, 128, 64),  # BERT-base
            _product(1, 12, 128, 128, 64, attn_mask=T([1, 1, 1, 128], "b8", density=0.9)),
            _product(1, 12, 128, 128, 64, attn_mask=without_grad([1, 12, 128, 128])),  # T5's position bias
            _product(1, 12, 128, 128, 64, dropout_p=0.1),
            _product(1, 12, 256, 256, 64, is_causal=True),  # GPT-2
            _product(1, 8, 256, 77, 40),  # a diffusion model attends to its prompt
            _product(1, 32, 1, 512, 128, shared=4),  # Llama 3 decodes a token
            _product(1, 16, 128, 128, 128, shared=2, is_causal=True),  # Qwen3 reads a prompt
        ],
        [
            _product(64, 12, 512, 512, 64),
            _product(64, 12, 512, 512, 64, attn_mask=T([64, 1, 1, 512], "b8", density=0.9)),
            _product(4, 32, 4096, 4096, 128, is_causal=True),
            _product(4, 32, 4096, 4096, 128, shared=4, is_causal=True),
            _product(32, 32, 1, 8192, 128, shared=4),
        ],
    ),
    flops=_product_flops,
)


# Flex attention takes functions, which a call cannot hold, so these rules make the usual ones from keywords.


def _mask_function(is_causal: bool, window: int | None) -> Callable[..., Tensor]:
    """Return the `mask_mod` that hides later keys if `is_causal`, and those `window` or more places away."""
    if window is not None and window < 1:
        raise UsageError(f"window is the number of keys that a query sees, so it must be 1 or more, not {window}")

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = query >= key if is_causal else key >= 0
        return visible if window is None else visible & ((query - key).abs() < window)

    return is_visible


def _flex_flops(call: Call) -> int:
    """Count the operations of both products for the scores that the mask leaves visible."""
    query, key, value = (shape_of(call, n, name) for n, name in enumerate(("query", "key", "value")))
    window = call.kwargs.get("window") or max(query[-2], key[-2])
    ahead = 1 if call.kwargs.get("is_causal") else window
    scores = sum(len(range(max(row - window + 1, 0), min(row + ahead, key[-2]))) for row in range(query[-2]))
    return 2 * math.prod(query[:-2]) * scores * (query[-1] + value[-1])


@_attention.composite(
    written_out(
        _product(1, 2, 128, 128, 16, is_causal=True),
        [_product(1, 8, 256, 256, 64, shared=4, is_causal=True, window=64, softcap=50)],  # as in Gemma 2
        [
            _product(4, 32, 4096, 4096, 128, shared=4, is_causal=True),
            _product(1, 16, 8192, 8192, 128, shared=2, is_causal=True, window=1024, softcap=50),
        ],
    ),
    setup=True,
    can_be_watched=False,
    flops=_flex_flops,
)
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Callable[[], Any]:
    """Build the block mask, and return the call of torch's `flex_attention`, which gets the `options`.

    `softcap` limits the scores by a tanh. The kernel is fused only under a compiler, such as `--backend inductor`.
    """
    from torch.nn.attention import flex_attention as flex

    if is_causal or window is not None:
        lengths = query.shape[-2], key.shape[-2]
        options["block_mask"] = flex.create_block_mask(
            _mask_function(is_causal, window), None, None, *lengths, device=query.device
        )
    if softcap is not None:
        options["score_mod"] = lambda score, *_: softcap * torch.tanh(score / softcap)
    return lambda: flex.flex_attention(query, key, value, **options)


def _mask_maker(name: str) -> Callable[..., Any]:
    """Return the set-up function for `create_mask` or `create_block_mask`."""

    def setup(
        queries: int, keys: int, *, device: str, is_causal: bool = True, window: int | None = None
    ) -> Callable[[], Any]:
        from torch.nn.attention import flex_attention as flex

        create, is_visible = getattr(flex, name), _mask_function(is_causal, window)
        return lambda: create(is_visible, None, None, queries, keys, device=device)

    return setup


_masks = by_size(args, Sizes((128, 128), ((128, 128), (1024, 1024)), ((8192, 8192),)))
for _name in ("create_mask", "create_block_mask"):
    _attention.op(_name, _masks, function=_mask_maker(_name), setup=True, fills=("device",), backward=False)


# Sequences of different lengths, packed without padding: (sequences, tokens in all, heads, heads of keys, head size).
_PACKED = Sizes((3, 96, 2, 2, 64), ((3, 96, 2, 2, 64), (7, 3584, 12, 12, 64)), ((15, 30720, 32, 8, 128),))


def _packed(sequences: int, tokens: int, heads: int, key_heads: int, width: int) -> Call:
    """Return a causal case of `varlen_attn`. Its kernels take only 16-bit dtypes."""
    key_or_value = T([tokens, key_heads, width], "bf16")
    bounds = T([sequences + 1], "i32", values=f"ragged_bounds:{tokens}")
    longest = math.ceil(2 * tokens / (sequences + 1))
    keywords: dict[str, Any] = {"window_size": (-1, 0)}
    if key_heads != heads:
        keywords["enable_gqa"] = True
    query = T([tokens, heads, width], "bf16")
    return args(query, key_or_value, key_or_value, bounds, bounds, longest, longest, **keywords)


def _packed_with_output(*sizes: int) -> Call:
    """Return a case of `varlen_attn_out`, whose first argument takes the result."""
    case = _packed(*sizes)
    return args(case.args[0], *case.args, **case.kwargs)


def _sequence_bounds(first: int) -> Callable[[Call], dict[Any, Values]]:
    """Return the domain that gives equal sequences, for an operator whose query is argument number `first`."""
    return lambda call: (
        domain_of(first + 3, "cu_seq_q", f"bounds:{shape_of(call, first, 'query')[0]}")
        | domain_of(first + 4, "cu_seq_k", f"bounds:{shape_of(call, first + 1, 'key')[0]}")
    )


# torch's flop counter has formulas for these, which read the lengths.
_attention.op(
    "varlen_attn",
    by_size(_packed, _PACKED),
    domain=_sequence_bounds(0),
    unavailable=needs_kernel("_flash_attention_forward"),
)
_attention.op(
    "varlen_attn_out",
    by_size(_packed_with_output, _PACKED),
    domain=_sequence_bounds(1),
    backward=False,
    unavailable=needs_kernel("_flash_attention_forward_no_dropout_inplace"),
)


def _layer(tokens: int, batch: int, width: int, heads: int, **keywords: Any) -> Call:
    """Return a case of `multi_head_attention_forward` for self-attention."""
    data = T([tokens, batch, width])
    in_projection = T([3 * width, width]), T([3 * width])
    out_projection = T([width, width]), T([width])
    return args(data, data, data, width, heads, *in_projection, None, None, False, 0, *out_projection, **keywords)


# Only without `need_weights` does it use the fused product.
_attention.op(
    "multi_head_attention_forward",
    written_out(
        _layer(8, 2, 32, 2),
        [_layer(128, 1, 256, 4), _layer(128, 1, 256, 4, need_weights=False)],
        [_layer(512, 64, 1024, 16), _layer(512, 64, 1024, 16, need_weights=False)],
    ),
    domain=domain_of(5, "in_proj_weight", WEIGHTS) | domain_of(11, "out_proj_weight", WEIGHTS),
)

run_attention_operators_benchmarks = category_runner("attention")
