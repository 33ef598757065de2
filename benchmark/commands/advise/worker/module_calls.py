"""A trace that knows which call of which module each operator belongs to, and what the graph does not show of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree
from benchmark.commands.advise.worker.tracing import FunctionTrace
from benchmark.models.worker.places import is_library_frame
from benchmark.process import module_state
from benchmark.process.worker.devices import Device

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_HARMLESS_MODULES = {"builtins", "math", "torch", "_operator", "itertools", "_functools", "collections", "_abc"}
_ESCAPES = {"tolist", "numpy", "data_ptr", "untyped_storage", "print", "open", "next"}
_DEPTH = 3  # to which containers and other objects are looked into


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    arguments: tuple[Any, Any]
    result: Any = None
    steps: list[fx.Node | ModuleCall] = field(default_factory=list)  # its own operators, and the modules that it calls
    obstacle: str | None = None  # why its steps cannot stand for its code


class ModuleTrace(FunctionTrace):
    def __init__(self, root: nn.Module, device: Device | None = None, names: Mapping[int, str] | None = None) -> None:
        super().__init__(device, names)
        self._root, self._stack, self._is_recording = root, list[ModuleCall](), False
        self.calls: list[ModuleCall] = []
        self.owners: dict[fx.Node, ModuleCall] = {}

    def run(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        with self._following_modules():
            return super().run(function, inputs)

    @contextlib.contextmanager
    def _following_modules(self) -> Iterator[None]:
        """By a wrapper of each `forward`, since hooks would turn off torch's fast paths."""
        modules = [one for one in self._root.modules() if "forward" not in vars(one)]
        earlier = sys.getprofile()
        for module in modules:
            vars(module)["forward"] = partial(self._forward, module, module.forward)
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(earlier)
            for module in modules:
                del vars(module)["forward"]

    def _forward(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = ModuleCall(module, pytree.tree_map(lambda leaf: leaf, (args, kwargs)))
        if self._stack:
            self._stack[-1].steps.append(call)
            self._object("a module that it calls has hooks" if torch_private.has_forward_hooks(module) else None)
        with self._unwatched():
            state = State(module)
        self._stack.append(call)
        try:
            result = forward(*args, **kwargs)
            call.result = pytree.tree_map(lambda leaf: leaf, result)
            with self._unwatched():
                self._object(None if state.holds() else "it changes its own state")
        finally:
            self.calls.append(self._stack.pop())
        return result

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def _object(self, obstacle: str | None) -> None:
        self._stack[-1].obstacle = self._stack[-1].obstacle or obstacle

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        """Notice compiled functions by which values or effects get past torch's operators."""
        is_plumbing = self._is_recording or frame.f_globals is vars(contextlib)
        if event == "c_call" and self._stack and not is_plumbing:
            home = function.__module__ or type(function.__self__).__module__
            is_harmless = home.partition(".")[0] in _HARMLESS_MODULES or is_library_frame(frame)
            is_read = function.__name__ in _ESCAPES and (
                isinstance(function.__self__, Tensor) or not is_library_frame(frame)
            )
            if is_read or not is_harmless:
                self._object(f"it calls {function.__name__}()")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = len(self.graph.nodes)
        with self._unwatched():
            result = super().__torch_dispatch__(func, types, args, kwargs)
            new = [
                node for node, _ in zip(reversed(self.graph.nodes), range(len(self.graph.nodes) - count), strict=False)
            ]
        for node in reversed(new) if self._stack else ():
            if node.op == "call_function":
                self._stack[-1].steps.append(node)
                self.owners[node] = self._stack[-1]
                self._object("it depends on the values of a tensor" if node.meta.get("reads_values") else None)
        return result


class State:
    """What a module's own code may read, apart from the values of tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._reads = [(owner, name) for owner, name, _ in module_state.reads([type(module)]) if name[:2] != "__"]
        self._first = self._now()

    def holds(self) -> bool:
        return self._now() == self._first

    def _now(self) -> Any:
        cells = getattr(type(self._module).forward, "__closure__", None) or ()
        named = [vars(owner).get(name) for owner, name in self._reads] + [cell.cell_contents for cell in cells]
        is_torchs = type(self._module).__module__.startswith("torch.")  # then it reads nothing of the modules inside
        inside = [] if is_torchs else [*self._module.children()]
        return [_frozen(named, _DEPTH + 1), *map(_attributes_of, [self._module, *inside])]


def _attributes_of(module: nn.Module) -> Any:
    return {
        name: _frozen(one, _DEPTH) for name, one in vars(module).items() if name != "forward" and "hook" not in name
    }


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if depth and isinstance(value, dict):
        return {key: _frozen(one, depth - 1) for key, one in value.items()}
    if depth and isinstance(value, list | tuple | set):
        return [_frozen(one, depth - 1) for one in value]
    is_data = hasattr(value, "__dict__") and not callable(value) and type(value) is not type(sys)
    return _frozen(vars(value), depth - 1) if depth and is_data else id(value)
