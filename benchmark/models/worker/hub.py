"""Loads `hf:` models: the body of a transformers model, without a task's head, and random inputs for it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.errors import UsageError, describe, one_line, unknown
from benchmark.base.options import whole_number

# For each kind of input that can be generated, its variables and their defaults.
_DEFAULTS = {"input_ids": {"batch": 1, "seq_len": 128}, "pixel_values": {"batch": 1}}
_INPUT_NAMES = (*_DEFAULTS, "input_features", "input_values")  # the last two are audio
_WRAP_ADVICE = "write a function that returns (module, example_args)"
_CHARACTERS = 128  # the vocabulary of a model that has no table of embeddings
_SAFE_TRANSFORMERS = (5, 5)  # earlier ones ignore trust_remote_code=False in CVE-2026-4372 and CVE-2026-5241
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


def load(source: str, turns: Sequence[Mapping[str, Any]], seed: int) -> tuple[nn.Module, list[tuple[Any, ...]]]:
    """Return a model, and its inputs for each turn of a rotation. `source` is a name on the hub, or a folder."""
    model = _load_pretrained(source)
    accepted = inspect.signature(model.forward).parameters
    taken = list(dict.fromkeys([model.main_input_name, *(name for name in _INPUT_NAMES if name in accepted)]))
    if len(taken) > 1 or taken[0] not in _DEFAULTS:
        takes = " and ".join(taken)
        raise UsageError(
            f"hf:{source} takes {takes}, and inputs are made only for models of text or of images; {_WRAP_ADVICE}"
        )
    inputs = [_random_inputs(model, variables, seed) for variables in turns]
    for tensor in (*model.parameters(), *model.buffers()):  # out of the mapped file, where they lie unaligned
        tensor.data = tensor.data.clone()
    return HubModel(model, list(inputs[0])), [tuple(named.values()) for named in inputs]


def try_out(source: str, module: nn.Module, arguments: Sequence[Any]) -> None:
    """Run the model on one sample of its inputs, and raise a `UsageError` if that fails."""
    try:
        with torch.no_grad():
            module.eval()(*(tensor[:1] for tensor in arguments))
    except Exception as error:
        reason = one_line(describe(error), 160)
        raise UsageError(
            f"hf:{source} does not run on the inputs that are made for it ({reason}); {_WRAP_ADVICE}"
        ) from None


def _load_pretrained(source: str) -> Any:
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
        saved_as = config.architectures or [""]
        is_encoder = saved_as[0].endswith("EncoderModel")  # as a whole T5, it would get a random decoder
        kind = transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel
        model = kind.from_pretrained(source, config=config, trust_remote_code=False, dtype=torch.float32)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"hf:{source} brings code of its own, which is never run; load it in a function") from None
        raise UsageError(f"cannot load hf:{source}: {describe(error)}") from None
    model.config.use_cache, model.config.return_dict = False, True
    return model


def _names_hub_kernels(config: Any, is_implementation: bool = False) -> bool:
    """Return whether a configuration names a repository as an implementation, which transformers would import."""
    if isinstance(config, dict):
        return any(
            _names_hub_kernels(value, is_implementation or "implementation" in key) for key, value in config.items()
        )
    if isinstance(config, list):
        return any(_names_hub_kernels(value, is_implementation) for value in config)
    return is_implementation and isinstance(config, str) and "/" in config


def _random_inputs(model: Any, variables: Mapping[str, Any], seed: int) -> dict[str, Tensor]:
    """Return random images or tokens for the model, by parameter name. `variables` override the default sizes."""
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
    if longest is not None and sizes["seq_len"] > longest:
        if "seq_len" in variables:
            raise UsageError(f"this {config.model_type} model takes at most {longest} tokens, not {sizes['seq_len']}")
        sizes["seq_len"] = longest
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
