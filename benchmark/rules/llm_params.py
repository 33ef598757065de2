"""The preset `llm`: the calls of a decoder's layer and head, derived from each model's sizes for three phases.

    decode     one token, against a cache of 2,048
    prefill    a prompt of 512 tokens
    training   a sequence of 2,048 tokens, with backward and the optimizer

A case's category names its model and phase, as in `llama-3.1-8b/decode`. A call that several models share is one case,
in a category that joins their names with `+`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import unknown
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, rebuild
from benchmark.rules import products
from benchmark.rules.llm_models import MODELS, Model, miniature_of
from benchmark.rules.rule import args

TOKENS = {"decode": 1, "prefill": 512, "training": 2048}  # that a call takes in each phase, all of one sequence
CACHED_TOKENS = 2048
_TOP_K = 50
_TOP_P = 0.9


def _call(op: str, *positional: Any, **keywords: Any) -> Call:
    return replace(args(*positional, **keywords), op=op)


def _linear(tokens: int, inputs: int, outputs: int) -> Call:
    return _call("linear", T([tokens, inputs]), T([outputs, inputs]))


def _attention(model: Model, phase: str) -> Iterator[Call]:
    """Yield the calls of the attention block. Queries, keys and values come from one projection, as servers do it."""
    tokens = TOKENS[phase]
    query = T([1, model.heads, tokens, model.head_size])
    new = T([1, model.key_heads, tokens, model.head_size])
    cache = T([1, model.key_heads, CACHED_TOKENS, model.head_size])
    angles = T([tokens, model.head_size], grad=False)
    yield _call("rms_norm", T([tokens, model.width]), [model.width], T([model.width]))
    yield _linear(tokens, model.width, (model.heads + 2 * model.key_heads) * model.head_size)
    yield _call("rotary_embedding", query, angles, angles)
    if phase != "training":
        yield _call("kv_cache_update", cache, cache, new, new, T([tokens], "i64"))
    if phase == "decode":
        yield _call("scaled_dot_product_attention", query, cache, cache, enable_gqa=True)
    else:
        yield _call("scaled_dot_product_attention", query, new, new, is_causal=True, enable_gqa=True)
    yield _linear(tokens, model.heads * model.head_size, model.width)


def _feed_forward(model: Model, phase: str) -> Iterator[Call]:
    """Yield the calls of a dense feed-forward block, and its first product with quantised weights."""
    tokens = TOKENS[phase]
    sizes = tokens, model.width, model.hidden
    yield _linear(*sizes)  # the gate's, and again the up projection
    yield _call("swiglu", T([tokens, model.hidden]), T([tokens, model.hidden]))
    yield _linear(tokens, model.hidden, model.width)
    if phase == "decode":  # bound by reading the weights, so only they are quantised
        yield replace(products.int8_weights(*sizes), op="_weight_int8pack_mm")
        yield replace(products.int4_for_cpu(*sizes), op="_weight_int4pack_mm_for_cpu")
        yield replace(products.int4_in_tiles(*sizes), op="_weight_int4pack_mm")
    elif phase == "prefill":
        yield replace(products.scaled_by_row(*sizes), op="scaled_mm")


def _experts(model: Model, phase: str) -> Iterator[Call]:
    """Yield the calls of a mixture of experts: the router, the whole layer, and for a prompt its first product."""
    tokens = TOKENS[phase]
    x, router = T([tokens, model.width]), T([model.experts, model.width])
    gate_up = T([model.experts, 2 * model.hidden, model.width])
    down = T([model.experts, model.width, model.hidden])
    yield _call("route_experts", x, router, model.active_experts)
    yield _call("moe_layer", x, router, gate_up, down, model.active_experts)
    if phase == "prefill":
        sizes = model.experts, tokens * model.active_experts, model.width, 2 * model.hidden
        yield replace(products.grouped(*sizes), op="grouped_mm")
        yield replace(products.scaled_grouped(*sizes), op="scaled_grouped_mm")


def _sampling(model: Model) -> Iterator[Call]:
    """Yield the calls that choose the next token. Prefill makes the same ones, for its last token."""
    yield _linear(1, model.width, model.vocabulary)
    yield _call("sample_top_k", T([1, model.vocabulary]), _TOP_K)
    yield _call("sample_top_p", T([1, model.vocabulary]), _TOP_P)


def _loss_and_optimizer(model: Model) -> Iterator[Call]:
    """Yield the head with its loss, and AdamW's step over the weight of one gate."""
    tokens = TOKENS["training"]
    head = T([tokens, model.width]), T([model.vocabulary, model.width]), T([tokens], "i64")
    for chunked in (False, True):
        yield _call("linear_cross_entropy_with_grads", *head, chunked=chunked)
    weights = T([1, model.hidden, model.width])
    yield _call("adamw_step", weights, weights, fused=True)


def _without_gradient(node: Any) -> Any:
    """Return a floating input as one that gets no gradient, and any other node as it is."""
    is_floating = isinstance(node, T) and dtype_of(node.dtype or "float32").kind == "float"
    return node._with(grad=False) if is_floating else node


def calls_of(model: Model, phase: str) -> list[Call]:
    """Return the calls that stand for a model in a phase, in the order in which it makes them."""
    block = _experts if model.experts else _feed_forward
    calls = [*_attention(model, phase), *block(model, phase)]
    if phase == "training":
        return [*calls, *_loss_and_optimizer(model)]
    if phase == "decode":
        calls += _sampling(model)
    return [rebuild(call, _without_gradient) for call in calls]


def llm_cases(categories: Sequence[str] = ()) -> list[Case]:
    """Return the preset's cases, or those of `categories`. Each of those is a model, a phase, or `MODEL/PHASE`."""
    known = [*TOKENS, *(model.name for model in MODELS)]
    known += [f"{model.name}/{phase}" for model in MODELS for phase in TOKENS]
    owners: dict[tuple[str, Call], dict[str, Call]] = {}  # the models that make a call, each with its miniature's call
    for model in MODELS:
        for phase in TOKENS:
            for call, miniature in zip(calls_of(model, phase), calls_of(miniature_of(model), phase), strict=True):
                owners.setdefault((phase, call), {})[model.name] = miniature
    cases = []
    for (phase, call), miniatures in owners.items():
        category = f"{'+'.join(miniatures)}/{phase}"
        names = {category, phase, *miniatures, *(f"{model}/{phase}" for model in miniatures)}
        known.append(category)
        if not categories or not names.isdisjoint(categories):
            cases.append(Case((call,), op=call.op, category=category, miniature=next(iter(miniatures.values()))))
    for category in categories:
        if category not in known:
            raise unknown("model or phase", category, dict.fromkeys(known))
    return cases
