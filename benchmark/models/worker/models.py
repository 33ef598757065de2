"""Turns a model's name into a module and its example inputs, which are equal in every process.

A name is one of:

    mine.NAME      a function in a loaded file, which returns (module, example_args)
    mine.NAME(...) a call of a function in a loaded file, such as a step of training or decoding
    FILE.pt2       a program that torch.export.save has written
    hf:ORG/NAME    a transformers model; see hub.py
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import random
import sys
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.errors import UsageError, describe, unknown
from benchmark.base.settings import Settings
from benchmark.base.worker.torch_private import map_tensors_of_module, pytree, tree_tensors
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import CACHE_LINE, T
from benchmark.calls.worker import operators
from benchmark.calls.worker.inputs import build, duplicate, placed, torch_dtype
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import Frame
from benchmark.calls.worker.resolve import filled
from benchmark.calls.worker.state import CallState, rewind_all
from benchmark.models.cases import GivenModel, ModelCase
from benchmark.models.worker import hub
from benchmark.models.worker.training import noting_backward
from benchmark.process import module_state
from benchmark.process.messages import CaseFacts
from benchmark.process.worker.loading import MODULES
from benchmark.rules.user_rules import USER_RULES

_STEP_HINT = "; if it does a training step, write its call, as in '{}(T([8, 32]))'"

Loaded = tuple[nn.Module, tuple[Any, ...]]  # a module and its positional arguments


class LoadedModel:
    """A module with its arguments. `inputs` has the distinct tensors among them, for each turn of a rotation."""

    def __init__(self, module: nn.Module, arguments: Sequence[Frame]) -> None:
        self.module = module
        self._arguments = arguments
        self.inputs = [list({id(tensor): tensor for tensor in tree_tensors(args)}.values()) for args in arguments]
        self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self.state = CallState([module, arguments, *(module.uses if isinstance(module, _Adapter) else ())])

    def call_on_copies(self) -> Any:
        """Call the module on copies of the first turn's inputs, and return its result."""
        return self.module(*self.fresh_frame())

    def bind(self, turn: int, tensors: Sequence[Tensor]) -> Frame:
        """Return the arguments of one turn, with `tensors` in the place of its inputs."""
        given = {id(own): tensor for own, tensor in zip(self.inputs[turn], tensors, strict=True)}
        return pytree.tree_map_only(Tensor, lambda own: given[id(own)], self._arguments[turn])

    def fresh_frame(self, turn: int = 0) -> Frame:
        """Return the arguments of one turn as copies, which the call may overwrite."""
        return self.bind(turn, [duplicate(tensor) for tensor in self.inputs[turn]])

    def rewind(self) -> None:
        """Put the buffers and any other state back, so that a result does not depend on the calls before it."""
        rewind_all()
        for name, buffer in self.module.named_buffers():
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(self._buffers[name])


# Sides in one process share the weights, so that where those lie in memory cannot favour one.
_shared: weakref.WeakValueDictionary[str, LoadedModel] = weakref.WeakValueDictionary()


def shared_model(case: ModelCase, settings: Settings, seed: int) -> LoadedModel:
    """Return the case's model, and load it unless another side in this process holds it already."""
    assert settings.device is not None
    request = case.name, case.turns, settings.device, settings.dtype, seed
    model = _shared.get(repr(request))
    if model is None:
        loaded = load_turns(*request)
        _shared[repr(request)] = model = LoadedModel(loaded[0][0], [args for _, args in loaded])
    return model


def trainable_weights(module: nn.Module) -> list[Tensor]:
    """Return the parameters that require a gradient."""
    return [weight for weight in module.parameters() if weight.requires_grad]


def has_unaligned_weights(module: nn.Module) -> bool:
    """Return whether most of a module's weights on the CPU start within a cache line, as in a mapped file."""
    weights = [weight for weight in module.parameters() if weight.is_cpu and type(weight.data) is Tensor]
    dense = [weight for weight in weights if weight.layout == torch.strided]
    unaligned_bytes = sum(weight.nbytes for weight in dense if weight.untyped_storage().data_ptr() % CACHE_LINE)
    return 2 * unaligned_bytes > sum(weight.nbytes for weight in dense)


def load_model(name: str, variables: Mapping[str, Any], device: str, dtype: str, seed: int) -> Loaded:
    """Return the module in eval mode and its arguments, on the device.

    Tensors that are float32 take `dtype`. Other dtypes are the model's own choice, and stay.
    """
    return load_turns(name, [variables], device, dtype, seed)[0]


def load_turns(
    name: str, turns: Sequence[Mapping[str, Any]], device: str, dtype: str, seed: int, has_weights: bool = True
) -> list[Loaded]:
    """Return the module and its arguments for each turn of a rotation, as `load_model` does for one.

    Only an hf: model can be built without weights.
    """
    if name.endswith(".pt2"):
        return [_from_file(name, variables, device, torch_dtype(dtype)) for variables in turns]
    if name.startswith("hf:"):
        _seed(seed)
        module, inputs = hub.load(name.removeprefix("hf:"), turns, seed, has_weights)
    elif "(" in name and name.partition("(")[0].rpartition(".")[0] in MODULES:
        return [_from_call(name, variables, Settings(device, dtype), seed) for variables in turns]
    else:
        module, args = _from_function(name, turns[0], seed)
        inputs = [args]
        for variables in turns[1:]:
            other, args = _from_function(name, variables, seed)
            if _weight_shapes(other) != _weight_shapes(module):
                raise UsageError(f"{name} has other weights for each rotated value; use --sweep, or rotate its inputs")
            inputs.append(args)
    try:
        return _move_to_device(module.eval(), inputs, device, dtype)
    except Exception as error:
        raise UsageError(f"cannot put {name} on {device} as {dtype}: {describe(error)}") from None


def check(name: str, turns: Sequence[Mapping[str, Any]]) -> None:
    """Raise a `UsageError` for a wrong name or variable, before any timing. A model of the hub is downloaded here."""
    if name.endswith(".pt2"):
        _from_file(name, turns[0], "cpu", torch.float32)
    elif name.startswith("hf:"):
        source = name.removeprefix("hf:")
        module, inputs = hub.load(source, turns, 0)
        hub.try_out(source, module, inputs[0])
    else:
        _find_function(name, turns[0])


def _seed(seed: int) -> None:
    """Seed the generators that a model's code may draw from: Python's, torch's and NumPy's."""
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def _weight_shapes(module: nn.Module) -> list[Any]:
    return [(name, weight.shape) for name, weight in module.named_parameters()]


def _move_to_device(module: nn.Module, inputs: list[tuple[Any, ...]], device: str, dtype: str) -> list[Loaded]:
    """Move the module and each turn's inputs to the device and the dtype."""
    moved: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor

    def place_once(tensor: Tensor) -> Tensor:
        return moved.setdefault(id(tensor), placed(tensor.detach(), device, dtype))

    map_tensors_of_module(module, lambda tensor: placed(tensor, device, dtype))
    return [(module, pytree.tree_map_only(Tensor, place_once, args)) for args in inputs]


def _find_function(name: str, variables: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the user's function that builds a model, after checking that it takes these variables."""
    prefix = name.partition("(")[0].rpartition(".")[0]
    if prefix not in MODULES and name not in USER_RULES:
        is_plain = prefix.isidentifier() and not name.endswith((".py", ".pt", ".pth", ".onnx", ".safetensors"))
        hint = f"pass --load {prefix}.py" if is_plain else "write mine.NAME (with --load), FILE.pt2 or hf:ORG/NAME"
        raise UsageError(f"unknown model {name!r}; {hint}")
    if "(" in name:
        raise UsageError(f"{name} calls no function of a loaded file")
    function = operators.find(name)
    if function is None:
        members = vars(MODULES[prefix]).items()
        raise unknown("model function", name, [f"{prefix}.{key}" for key, item in members if inspect.isfunction(item)])
    if isinstance(function, nn.Module):
        raise UsageError(f"{name} is a module; a model is a function that returns (module, example_args)")
    try:
        inspect.signature(function).bind(**variables)
    except TypeError as error:
        raise UsageError(f"cannot call {name}{inspect.signature(function)}: {error}{_STEP_HINT.format(name)}") from None
    return function


def _from_function(name: str, variables: Mapping[str, Any], seed: int) -> Loaded:
    """Call the user's function, and return the module and the arguments that it builds."""
    function = _find_function(name, variables)
    _seed(seed)
    try:
        with noting_backward() as passes:
            made = function(**variables)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name} failed: {describe(error)}") from None
    if isinstance(made, GivenModel):
        return _with_positional_args(made.function, *with_tensors_made(made, seed))
    if not isinstance(made, tuple | list) or len(made) != 2 or not isinstance(made[0], nn.Module):
        if passes:  # it is a training step that needs no arguments
            return _Adapter(partial(function, **variables), ()), ()
        raise UsageError(f"{name} must return (module, example_args), not {type(made).__name__}")
    module, args = made
    if isinstance(args, Mapping):
        return _with_positional_args(module, (), args)
    return module, tuple(args) if isinstance(args, tuple | list) else (args,)


def _from_call(text: str, variables: Mapping[str, Any], settings: Settings, seed: int) -> Loaded:
    """Return the call of a function, such as a step of training or decoding, as a module, with its arguments."""
    prepared = PreparedCall([parse_call(text, variables)], settings, seed, CaseFacts())
    frame = prepared.bind(0, prepared.inputs[0])
    return _Adapter(prepared.function, (), prepared.roots), frame


def is_bare_step(name: str, variables: Mapping[str, Any]) -> bool:
    """Return whether a name is that of a function which does a training step, and builds no model.

    Only a function that may be one, by the names in its code, is called to find out.
    """
    function = operators.find(name)
    if variables or not inspect.isfunction(function) or not any(map(_names_backward, [function, *_callees(function)])):
        return False
    module, _ = _from_function(name, variables, 0)
    return isinstance(module, _Adapter) and getattr(module.model, "func", None) is function


def _callees(function: Callable[..., Any]) -> list[Any]:
    return [value for _, _, value in module_state.reads([function]) if inspect.isfunction(value)]


def _names_backward(function: Any) -> bool:
    return "backward" in module_state.names_in(function.__code__)


def with_tensors_made(given: GivenModel, seed: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a given model's positional and keyword arguments, with a real tensor in the place of each `T`."""
    numbers = itertools.count()
    return pytree.tree_map_only(
        T, lambda spec: build(filled(spec, None, "float32"), "cpu", seed, next(numbers)), (given.args, given.kwargs)
    )


class _Adapter(nn.Module):
    """A module that calls a module or a function, and passes its last arguments on as the keywords `names`.

    `uses` are the user's functions and objects inside generated code, where their state could not be found.
    """

    def __init__(self, model: Callable[..., Any], names: Sequence[str], uses: Sequence[Any] = ()) -> None:
        super().__init__()
        self.uses = tuple(uses)
        self.model = model
        self.names = tuple(names)

    def forward(self, *args: Any) -> Any:
        positional = len(args) - len(self.names)
        return self.model(*args[:positional], **dict(zip(self.names, args[positional:], strict=True)))


def _with_positional_args(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loaded:
    """Return a module that takes all the arguments by position, and those arguments."""
    module = model if isinstance(model, nn.Module) and not kwargs else _Adapter(model, list(kwargs))
    return module, (*args, *kwargs.values())


def module_names(module: nn.Module) -> dict[int, str]:
    """Return the path of each submodule, by its `id`. The outermost module goes by the name of its class."""
    model = module.model if isinstance(module, _Adapter) else module
    if not isinstance(model, nn.Module):
        return {}
    return {id(submodule): name or type(submodule).__name__ for name, submodule in model.named_modules()}


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    """Silence logging within the block. Before `torch.export` raises, it logs a traceback or the graph so far."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _from_file(name: str, variables: Mapping[str, Any], device: str, dtype: torch.dtype) -> Loaded:
    """Load a .pt2 file, and return its module and the example inputs that were saved with it."""
    from torch.export.passes import move_to_device_pass

    if variables:
        raise UsageError(f"{name} has the shapes that it was exported with, so {next(iter(variables))} cannot be set")
    if not Path(name).is_file():
        raise UsageError(f"cannot load {name}: no such file")
    if not zipfile.is_zipfile(name):
        raise UsageError(f"cannot load {name}: it is not a file of torch.export.save")
    try:
        with without_logging():
            program = torch.export.load(name)
            examples = program.example_inputs
            module: nn.Module = move_to_device_pass(program, device).module()
    except Exception as error:
        raise UsageError(f"cannot load {name}: {describe(error)}") from None
    if examples is None:
        raise UsageError(f"{name} was saved without example inputs")
    tensors = tree_tensors((examples, module.state_dict()))
    if dtype != torch.float32 and any(tensor.dtype == torch.float32 for tensor in tensors):
        raise UsageError(f"{name} has the dtypes that it was exported with; export it again in that dtype")
    # Export replaces these methods with ones that raise. The graph keeps its mode whatever the module's flag says.
    for method in ("train", "eval"):
        vars(module).pop(method, None)
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device), examples)
    module, args = _with_positional_args(module, args, kwargs)
    return module.eval(), args
