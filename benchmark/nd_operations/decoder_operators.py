"""What a language model's decoder needs beside torch's own operators: its cache, its experts and its sampling.

Each is written in plain operators, as models write it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import WEIGHTS, argument, by_size, domain_of, element_bytes, elements, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Sizes, tensors
from benchmark.rules.domains import WIDE
from benchmark.rules.rule import Category, args

_decoder = Category("decoder")

# The cache of keys and values: (batch, heads, cached tokens, head size, new tokens).
_CACHES = Sizes(
    (1, 2, 16, 16, 1), ((1, 2, 16, 16, 1), (1, 8, 512, 128, 1), (1, 8, 512, 128, 128)), ((32, 8, 8192, 128, 1),)
)


def _cache(batch: int, heads: int, length: int, size: int, tokens: int) -> Call:
    """Return a case whose arguments are the cached keys and values, and the new ones."""
    return args(*[T([batch, heads, length, size])] * 2, *[T([batch, heads, tokens, size])] * 2)


@_decoder.composite(
    by_size(lambda *sizes: args(*_cache(*sizes).args, T([sizes[-1]], "i64")), _CACHES),
    domain=domain_of(4, "positions", "arange"),
    backward=False,
    memory=lambda call: 2 * elements(call, 0, "keys") * element_bytes(call),  # the copies that are written to
)
def kv_cache_update(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, positions: Tensor) -> None:
    """Write new tokens into a preallocated cache of [batch, heads, tokens, size]."""
    keys.index_copy_(2, positions, new_keys)
    values.index_copy_(2, positions, new_values)


@_decoder.composite(by_size(_cache, _CACHES), backward=False)
def kv_cache_append(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a cache that has grown by the new tokens, which copies all of it."""
    return torch.cat((keys, new_keys), dim=2), torch.cat((values, new_values), dim=2)


# Mixtures of experts: (tokens, width, experts, experts for each token, an expert's hidden width).
_MIXTURES = Sizes(
    (8, 32, 4, 2, 16),
    ((8, 32, 4, 2, 16), (1, 512, 8, 2, 256), (64, 256, 16, 4, 128)),
    ((4096, 2048, 128, 8, 768), (4096, 4096, 8, 2, 14336)),  # Qwen3-30B-A3B and Mixtral 8x7B
)


def _routing(tokens: int, width: int, experts: int, active: int, _: int) -> Call:
    return args(T([tokens, width]), T([experts, width]), active)


def _routing_flops(call: Call) -> int:
    return 2 * elements(call, 0, "x") * shape_of(call, 1, "router")[0]


@_decoder.composite(by_size(_routing, _MIXTURES), domain=domain_of(1, "router", WEIGHTS), flops=_routing_flops)
def route_experts(x: Tensor, router: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Choose `k` experts for each row of `x`. Return their weights, which add up to 1, and their numbers."""
    logits = functional.linear(x, router)
    probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    weights, experts = probabilities.topk(k, dim=-1)
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype), experts


def _mixture(tokens: int, width: int, experts: int, active: int, hidden: int) -> Call:
    weights = T([experts, width]), T([experts, 2 * hidden, width]), T([experts, width, hidden])
    return args(T([tokens, width]), *weights, active)


def _expert_rows(call: Call) -> int:
    """Return how many rows the experts get together: one for each token and each of its experts."""
    return shape_of(call, 0, "x")[0] * argument(call, 4, "k")


def _mixture_flops(call: Call) -> int:
    """Count the operations of the router's product, and of the three products of each chosen expert."""
    return _routing_flops(call) + 6 * _expert_rows(call) * math.prod(shape_of(call, 3, "down")[1:])


def _mixture_bytes(call: Call) -> int:
    """Return the size of the experts' activations: four of their hidden width, and three of the model's."""
    _, width, hidden = shape_of(call, 3, "down")
    return _expert_rows(call) * (4 * hidden + 3 * width) * element_bytes(call)


@_decoder.composite(
    by_size(_mixture, _MIXTURES),
    domain=domain_of(1, "router", WEIGHTS) | domain_of(2, "gate_up", WEIGHTS) | domain_of(3, "down", WEIGHTS),
    flops=_mixture_flops,
    memory=_mixture_bytes,
)
def moe_layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, k: int) -> Tensor:
    """Send each row of `x` through `k` SwiGLU experts, and add up their weighted results.

    `gate_up` is [experts, 2 * hidden, width] and `down` is [experts, width, hidden]. The rows are sorted by expert, so
    that two grouped products do the work of all experts.
    """
    weights, experts = route_experts(x, router, k)
    sorted_experts, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(len(router), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, offs=ends).chunk(2, dim=-1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    by_token = results[order.argsort()].unflatten(0, (-1, k))
    return (by_token * weights.unsqueeze(-1)).sum(1)


# Sampling the next token, from logits of [batch, vocabulary]. The vocabularies are Mistral's and Llama 3's.
_LOGITS = Sizes((2, 256), ((2, 256), (1, 32000)), ((1, 128256), (64, 128256)))
_sampling = Category("decoder", domain={0: WIDE, "logits": WIDE}, backward=False)


@_sampling.composite(tensors(1, 50, sizes=_LOGITS))
def sample_top_k(logits: Tensor, k: int, temperature: float = 1.0) -> Tensor:
    """Draw a token for each row from its `k` likeliest."""
    best, tokens = logits.topk(k, dim=-1)
    choice = torch.multinomial((best / temperature).softmax(-1, dtype=torch.float32), 1)
    return tokens.gather(-1, choice)


@_sampling.composite(tensors(1, 0.9, sizes=_LOGITS))
def sample_top_p(logits: Tensor, p: float, temperature: float = 1.0) -> Tensor:
    """Draw a token for each row from the fewest likeliest whose probabilities add up to more than `p`."""
    probabilities, tokens = (logits / temperature).softmax(-1, dtype=torch.float32).sort(dim=-1, descending=True)
    is_in_tail = probabilities.cumsum(-1) - probabilities > p
    choice = torch.multinomial(probabilities.masked_fill(is_in_tail, 0), 1)
    return tokens.gather(-1, choice)


run_decoder_operators_benchmarks = category_runner("decoder")
