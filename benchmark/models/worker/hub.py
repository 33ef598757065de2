"""Loads `hf:` models, with random inputs for them.

The variable `task` says what runs. By default that is the body of a transformers model, without a head. The other tasks
are those of a language model; see language_tasks.py.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.errors import UsageError, describe, one_line, unknown
from benchmark.base.options import whole_number
from benchmark.models.cases import HUB_TASKS
from benchmark.models.worker import language_tasks, weightless

# For each kind of input that can be generated, its variables and their defaults.
_DEFAULTS = {"input_ids": {"batch": 1, "seq_len": 128}, "pixel_values": {"batch": 1}}
_INPUT_NAMES = (*_DEFAULTS, "input_features", "input_values")  # the last two are audio
_WRAP_ADVICE = "write a function that returns (module, example_args)"
_CHARACTERS = 128  # the vocabulary of a model that has no table of embeddings
_SAFE_TRANSFORMERS = (5, 5)  # earlier ones ignore trust_remote_code=False in CVE-2026-4372 and CVE-2026-5241
_NEW_TOKENS = 16  # enough for a steady time per token, and few enough to profile many times
_IMAGE_SIZE = 224  # for convolutional models, whose configuration names none


class HubModel(nn.Module):
    """A transformers model that takes tensors by position and returns a tuple of them, as `torch.export` needs."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(value for value in outputs.values() if isinstance(value, Tensor))


def load(
    source: str, turns: Sequence[Mapping[str, Any]], seed: int, has_weights: bool = True
) -> tuple[nn.Module, list[tuple[Any, ...]]]:
    """Return a model, and its inputs for each turn of a rotation. `source` is a name on the hub, or a folder.

    The weights stay where `from_pretrained` leaves them, as in the user's program: often unaligned, in the mapped file.
    Unless it `has_weights`, only its configuration is read, and its weights take no memory.
    """
    task = _same_in_all(turns, "task", "body")
    if task not in HUB_TASKS:
        raise unknown("task", str(task), HUB_TASKS)
    if task != "generate" and "new_tokens" in turns[0]:
        raise UsageError("--new-tokens goes with --task generate")
    new_tokens = whole_number("new_tokens", _same_in_all(turns, "new_tokens", _NEW_TOKENS))
    added_tokens = {"generate": new_tokens, "decode": 1}.get(task, 0)
    model = _build(source, task, has_weights).eval()
    accepted = inspect.signature(model.forward).parameters
    taken = list(dict.fromkeys([model.main_input_name, *(name for name in _INPUT_NAMES if name in accepted)]))
    if (len(taken) > 1 and task == "body") or taken[0] not in _DEFAULTS:
        takes = " and ".join(taken)
        raise UsageError(
            f"hf:{source} takes {takes}, and inputs are made only for models of text or of images; {_WRAP_ADVICE}"
        )
    sizes = [{name: size for name, size in turn.items() if name not in ("task", "new_tokens")} for turn in turns]
    inputs = [_random_inputs(model, variables, seed, added_tokens) for variables in sizes]
    if task == "body":
        return HubModel(model, list(inputs[0])), [tuple(named.values()) for named in inputs]
    return language_tasks.build(task, model, [named["input_ids"] for named in inputs], new_tokens)


def _same_in_all(turns: Sequence[Mapping[str, Any]], name: str, default: Any) -> Any:
    """Return the value of a variable that a rotation cannot change."""
    if any(turn.get(name) != turns[0].get(name) for turn in turns):
        raise UsageError(f"{name} cannot be rotated; use --sweep {name}=...")
    return turns[0].get(name, default)


def try_out(source: str, module: nn.Module, arguments: Sequence[Any]) -> None:
    """Run the model on one sample of its inputs, and raise a `UsageError` if that fails."""
    try:
        with torch.no_grad():
            module.eval()(*(tensor[:1] for tensor in arguments) if isinstance(module, HubModel) else arguments)
    except Exception as error:
        reason = one_line(describe(error), 160)
        raise UsageError(
            f"hf:{source} does not run on the inputs that are made for it ({reason}); {_WRAP_ADVICE}"
        ) from None


def _build(source: str, task: str, has_weights: bool) -> Any:
    """Load a transformers model in float32, without ever running code that comes with it."""
    try:
        import transformers
    except ImportError:
        raise UsageError("hf: models need transformers: pip install 'opperf[transformers]'") from None
    if not source:
        raise UsageError("hf: needs a name, such as hf:microsoft/resnet-50")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _SAFE_TRANSFORMERS:
        raise UsageError(
            f"transformers {transformers.__version__} can be made to run code from a model's files;"
            " pip install 'transformers>=5.5'"
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if _names_hub_kernels(transformers.PretrainedConfig.get_config_dict(source)[0]):
            raise ValueError("its kernels would need trust_remote_code")
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind = _auto_class(config, task)
        if has_weights:
            model = kind.from_pretrained(source, config=config, trust_remote_code=False, dtype=torch.float32)
        else:
            with torch.device("meta"):
                model = kind.from_config(config, trust_remote_code=False, dtype=torch.float32)
            weightless.leave_meta_device(model)
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"hf:{source} brings code of its own, which is never run; load it in a function") from None
        raise UsageError(f"cannot load hf:{source}: {describe(error)}") from None
    model.config.use_cache, model.config.return_dict = False, True
    return model


def _auto_class(config: Any, task: str) -> Any:
    """Return the class of transformers that builds a model of this configuration for a task."""
    import transformers

    saved_as = (config.architectures or [""])[0]
    is_encoder = saved_as.endswith("EncoderModel")  # as a whole T5, it would get a random decoder
    if task == "body":
        return transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel
    kinds = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
    ]
    if config.is_encoder_decoder:
        kinds = [(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM)]
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        kinds = (
            [(transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModelForMaskedLM)] if task == "loss" else []
        )
    for configurations, kind in kinds:
        if type(config) in configurations and not is_encoder:
            return kind
    raise UsageError(f"--task {task} needs a model that generates text from text, and {config.model_type} is none")


def _names_hub_kernels(config: Any, is_implementation: bool = False) -> bool:
    """Return whether a configuration names a repository as an implementation, which transformers would import."""
    if isinstance(config, dict):
        return any(
            _names_hub_kernels(value, is_implementation or "implementation" in key) for key, value in config.items()
        )
    if isinstance(config, list):
        return any(_names_hub_kernels(value, is_implementation) for value in config)
    return is_implementation and isinstance(config, str) and "/" in config


def _random_inputs(model: Any, variables: Mapping[str, Any], seed: int, added_tokens: int) -> dict[str, Tensor]:
    """Return random images or tokens for the model, by parameter name. `variables` override the default sizes.

    Room is left for `added_tokens` after the prompt.
    """
    config = model.config
    sizes = dict(_DEFAULTS[model.main_input_name])
    for name, value in variables.items():
        if name not in sizes:
            raise unknown(f"variable of a {config.model_type} model", name, sizes)
        sizes[name] = whole_number(name, value)
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", None) or _IMAGE_SIZE
        sides = size if isinstance(size, list | tuple) else (size, size)
        frames = [config.num_frames] if getattr(config, "num_frames", None) else []  # of a video
        shape = (sizes["batch"], *frames, getattr(config, "num_channels", 3), *sides)
        return {"pixel_values": torch.randn(shape, generator=generator)}
    longest = _most_tokens(model)
    total = sizes["seq_len"] + added_tokens
    if longest is not None and total > longest:
        if "seq_len" in variables or added_tokens >= longest:
            raise UsageError(f"this {config.model_type} model takes at most {longest} tokens, not {total}")
        sizes["seq_len"] = longest - added_tokens
    try:
        vocabulary_size = model.get_input_embeddings().num_embeddings
    except (NotImplementedError, AttributeError):  # it takes characters or bytes
        vocabulary_size = _CHARACTERS
    tokens = torch.randint(vocabulary_size, (sizes["batch"], sizes["seq_len"]), generator=generator)
    inputs = {"input_ids": tokens}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens.clone()
    return inputs


def _most_tokens(model: Any) -> int | None:
    """Return the length of the longest sequence that the model takes, or None if it has no limit."""
    positions = getattr(model.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if padding is None:
        return positions
    return positions - (padding + 1)  # RoBERTa and its kin count positions from just after the padding token's
