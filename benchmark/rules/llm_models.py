"""The sizes of the language models from which the preset `llm` is derived."""

from __future__ import annotations

from typing import NamedTuple


class Model(NamedTuple):
    """A decoder with grouped-query attention and SwiGLU layers. The comments name the keys of its `config.json`."""

    name: str
    width: int  # hidden_size
    heads: int  # num_attention_heads
    key_heads: int  # num_key_value_heads
    head_size: int  # head_dim
    hidden: int  # intermediate_size, or moe_intermediate_size: of the feed-forward layer, or of one expert
    vocabulary: int  # vocab_size
    experts: int = 0  # num_experts; 0 for a dense model
    active_experts: int = 0  # num_experts_per_tok


MODELS = (
    # The entry "0.6B" in torchtitan/models/qwen3/__init__.py of github.com/pytorch/torchtitan.
    Model("qwen3-0.6b", 1024, 16, 8, 128, 3072, 151936),
    # Both from the tables in configs/recipes/llama3_1/README.md of the Oumi project.
    Model("llama-3.1-8b", 4096, 32, 8, 128, 14336, 128256),
    Model("llama-3.1-70b", 8192, 64, 8, 128, 28672, 128256),
    # The entry "30B-A3B" in the same file of torchtitan.
    Model("qwen3-30b-a3b", 2048, 32, 4, 128, 768, 151936, experts=128, active_experts=8),
    # The defaults of MixtralConfig in transformers.
    Model("mixtral-8x7b", 4096, 32, 8, 128, 14336, 32000, experts=8, active_experts=2),
)


def miniature_of(model: Model) -> Model:
    """Return a model with the same kinds of layers, whose products are small but still run at about full speed."""
    experts = 8 if model.experts else 0
    return Model(model.name, 512, 2, 1, 128, 512, 1024, experts, min(model.active_experts, 2))
