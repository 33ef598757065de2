"""The tasks of a transformers language model, each as a module that takes tensors and keeps no state.

    loss       the loss of a batch of tokens, as in training
    prefill    a prompt's pass through the model, which gives the next token's logits and fills the cache
    decode     one more token, on the cache of that prompt
    generate   all of `generate`: greedy, and without an early end

A decode step takes the cache's tensors as inputs. So every call sees the same cache, and the step can be compiled,
exported, converted to another dtype and checked like any other model.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.errors import UsageError


def build(task: str, model: Any, prompts: Sequence[Tensor], new_tokens: int) -> tuple[nn.Module, list[tuple[Any, ...]]]:
    """Return the module for a task, and its inputs for each of the prompts."""
    if task == "decode":
        step = DecodeStep(model)
        return step, [step.inputs_after(prompt) for prompt in prompts]
    if task == "loss":
        return Loss(model), [(prompt,) for prompt in prompts]
    module = Prefill(model) if task == "prefill" else Generate(model, new_tokens)
    return module, [(prompt,) for prompt in prompts]


class LanguageTask(nn.Module):
    """A module that runs one task of `model`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class Loss(LanguageTask):
    """The model's own loss, with the tokens as their labels."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._options = _if_accepted(model, use_cache=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, **self._options).loss


class Prefill(LanguageTask):
    """The first pass of `generate`, which computes logits only for the prompt's last position."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._options = _if_accepted(model, logits_to_keep=1)

    def all_outputs(self, prompt: Tensor) -> Any:
        """Return all that the model gives for a prompt, with its cache."""
        start = {"decoder_input_ids": prompt[:, :1]} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=prompt, use_cache=True, **start, **self._options)

    def forward(self, prompt: Tensor) -> Tensor:
        return self.all_outputs(prompt).logits


class DecodeStep(LanguageTask):
    """One token's pass through the model. It takes that token, any encoder's output, and the cache's tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        names = _if_accepted(model, cache=None, past_key_values=None, cache_params=None)  # by version and by model
        if not names:
            raise UsageError(f"a {model.config.model_type} model keeps no cache, so it has no decode step")
        self._cache_name = next(iter(names))
        self._empty_caches: dict[tuple[int, ...], Any] = {}  # by the sizes of their tensors
        self._is_seq2seq = model.config.is_encoder_decoder

    def inputs_after(self, prompt: Tensor) -> tuple[Tensor, ...]:
        """Run a prompt through the model, and return the inputs of the step that follows it."""
        with torch.no_grad():
            result = Prefill(self.model).all_outputs(prompt)
        tensors = [result.encoder_last_hidden_state] if self._is_seq2seq else []

        def take(tensor: Tensor) -> Any:
            tensors.append(tensor.contiguous())
            return Tensor

        empty = _rebuilt(result[self._cache_name], take)
        self._empty_caches[self._key(tensors)] = empty
        return prompt[:, -1:].clone(), *tensors

    @staticmethod
    def _key(tensors: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple([tensor.numel() for tensor in tensors])

    def forward(self, token: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        inputs: dict[str, Any] = {"input_ids": token}
        if self._is_seq2seq:
            inputs = {"decoder_input_ids": token, "encoder_outputs": (next(given),)}
        inputs[self._cache_name] = _rebuilt(self._find_cache(tensors), lambda _: next(given), token.device)
        return self.model(**inputs, use_cache=True).logits

    def _find_cache(self, tensors: Sequence[Tensor]) -> Any:
        """Return the cache, without its tensors, that these tensors were taken from."""
        caches = self._empty_caches
        return next(iter(caches.values())) if len(caches) == 1 else caches[self._key(tensors)]


def _rebuilt(value: Any, replace: Callable[[Any], Any], device: torch.device | None = None) -> Any:
    """Return a copy of a cache in which each tensor, or the class `Tensor` that marks its place, is replaced."""
    if value is None or isinstance(value, int):
        return value
    if value is Tensor or isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, torch.device):
        return device or value
    if type(value) in (list, tuple):
        return type(value)([_rebuilt(item, replace, device) for item in value])
    if type(value) is dict:
        return {key: _rebuilt(item, replace, device) for key, item in value.items()}
    if isinstance(value, type) or not type(value).__name__.endswith(("Cache", "Layer")):
        return value
    copy = object.__new__(type(value))
    for name, item in vars(value).items():
        setattr(copy, name, _rebuilt(item, replace, device))
    return copy


class Generate(LanguageTask):
    """Greedy generation of a fixed number of tokens. The model's own settings for generation are not used."""

    def __init__(self, model: Any, new_tokens: int) -> None:
        from transformers import GenerationConfig

        super().__init__(model)
        self.vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
        start = {"decoder_start_token_id": 0} if model.config.is_encoder_decoder else {}
        model.generation_config = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, **start)

    def forward(self, prompt: Tensor) -> Tensor:
        return self.model.generate(prompt)


def _if_accepted(model: Any, **options: Any) -> dict[str, Any]:
    """Return those of the options that the model's `forward` names."""
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in accepted}
