"""Attention: the fused product, and the whole multi-head layer with its projections."""

from __future__ import annotations

import math
from typing import Any

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import WEIGHTS, argument, domain_of, without_grad, written_out
from benchmark.nd_operations._runner import category_runner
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
        ],
        [
            _product(64, 12, 512, 512, 64),
            _product(64, 12, 512, 512, 64, attn_mask=T([64, 1, 1, 512], "b8", density=0.9)),
            _product(4, 32, 4096, 4096, 128, is_causal=True),
            _product(32, 32, 1, 8192, 128, shared=4),
        ],
    ),
    flops=_product_flops,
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
