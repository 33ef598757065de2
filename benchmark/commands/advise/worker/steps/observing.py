"""Watches one step, and keeps what is needed to propose changes and to check them on copies."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree
from benchmark.commands.advise.worker.steps.source import Line, line_of, name_in_use, users_frames
from benchmark.models.worker.places import users_frame
from benchmark.models.worker.training import weights_of, wrapped

# The methods by which Python reads a tensor's values. On an accelerator, each waits for all work that is queued.
_READS = ("item", "cpu", "tolist", "__bool__", "__float__", "__int__")


class ModelCall(NamedTuple):
    """The first call in a step of a module that no other module has called."""

    module: nn.Module
    name: str  # of the user's variable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device


class OptimizerCall(NamedTuple):
    """An optimizer, with the gradients that it was given in one step."""

    optimizer: Optimizer
    name: str | None  # of the user's variable
    gradients: dict[Tensor, Tensor]  # by their weights
    stack: list[Line]  # the user's lines that led to its step, the innermost first


class Read(NamedTuple):
    """One time that Python has read a tensor on an accelerator."""

    method: str
    tensor: Tensor
    value: Any


@dataclass
class Observation:
    """What one step has done."""

    models: dict[nn.Module, ModelCall] = field(default_factory=dict)
    optimizers: dict[Optimizer, OptimizerCall] = field(default_factory=dict)
    reads: dict[Line, list[Read]] = field(default_factory=dict)
    slow_clipping: dict[Line, tuple[float, float]] = field(default_factory=dict)  # `max_norm` and `norm_type`
    _is_in_model: bool = False
    _norm_type: float = 2.0

    @contextlib.contextmanager
    def watching(self, has_accelerator: bool) -> Iterator[None]:
        """Observe the code that runs in the block. Compiled code runs eagerly there."""
        norm_function, scaling_function = torch_private.CLIPPING_FUNCTIONS
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(wrapped(nn.Module, "__call__", self._call_module))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            stack.enter_context(wrapped(nn.utils.clip_grad, norm_function, self._take_norm))
            stack.enter_context(wrapped(nn.utils.clip_grad, scaling_function, self._scale_gradients))
            if has_accelerator:
                for method in _READS:
                    stack.enter_context(wrapped(Tensor, method, partial(self._read, method)))
            yield

    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module, and note the call if it is an outermost one that has weights."""
        weight = None if self._is_in_model else next(module.parameters(), None)
        if weight is None:
            return call(module, *args, **kwargs)
        if module not in self.models:
            device = weight.device.type
            autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
            name = name_in_use(module, users_frames()) or "model"
            self.models[module] = ModelCall(
                module, name, inputs[0], inputs[1], torch.get_autocast_dtype(device) if autocasts else None
            )
        self._is_in_model = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._is_in_model = False

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Keep the gradients that an optimizer is about to use."""
        gradients = {weight: weight.grad.clone() for weight in weights_of(optimizer) if weight.grad is not None}
        frames = users_frames()
        stack = [line_of(frame) for frame in frames]
        self.optimizers[optimizer] = OptimizerCall(optimizer, name_in_use(optimizer, frames), gradients, stack)

    def _take_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note which norm `clip_grad_norm_` takes."""
        self._norm_type = inspect.signature(original).bind(*args, **kwargs).arguments.get("norm_type", 2.0)
        return original(*args, **kwargs)

    def _scale_gradients(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note a call of `clip_grad_norm_` with `foreach=False`. By default it uses foreach on every device."""
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        if arguments.get("foreach") is False:
            self.slow_clipping[line_of(users_frame())] = arguments["max_norm"], self._norm_type
        return original(*args, **kwargs)

    def _read(self, method: str, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Read a tensor, and note the line if that has waited for an accelerator."""
        value = original(tensor, *args, **kwargs)
        if tensor.device.type != "cpu":
            self.reads.setdefault(line_of(users_frame()), []).append(Read(method, tensor.detach(), value))
        return value
