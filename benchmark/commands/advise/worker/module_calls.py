"""A trace that knows which call of which module each operator belongs to.

A module's operators can be replayed in the place of its code only if they are all that the code does. So the trace also
looks for what a graph does not show: reading a tensor's values, changing an attribute, or calling compiled code outside
torch. Any of those becomes the call's `obstacle`.
"""

from __future__ import annotations

import contextlib
import itertools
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
# Compiled functions of these modules have no effect that a replay would lose, apart from those named next.
_HARMLESS_MODULES = {"builtins", "math", "torch", "_operator", "itertools", "_functools", "collections", "_abc"}
_ESCAPING_FUNCTIONS = {"tolist", "numpy", "data_ptr", "untyped_storage", "print", "open", "next"}
_DEPTH = 3  # to which containers and other objects are looked into


@dataclass(eq=False)
class ModuleCall:
    """One call of a module within a trace."""

    module: nn.Module
    arguments: tuple[Any, Any]
    result: Any = None
    steps: list[fx.Node | ModuleCall] = field(default_factory=list)  # its own operators, and the modules that it calls
    obstacle: str | None = None  # why its steps cannot stand for its code


class ModuleTrace(FunctionTrace):
    """A trace with the `calls` of the modules inside `root`, and the call that `owners` gives for each node."""

    def __init__(self, root: nn.Module, device: Device | None = None, names: Mapping[int, str] | None = None) -> None:
        super().__init__(device, names)
        self._root = root
        self._stack: list[ModuleCall] = []  # the calls that are running, the innermost last
        self._is_bookkeeping = False
        self.calls: list[ModuleCall] = []
        self.owners: dict[fx.Node, ModuleCall] = {}

    def run(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        with self._following_modules():
            return super().run(function, inputs)

    @contextlib.contextmanager
    def _following_modules(self) -> Iterator[None]:
        """Record module calls within the block. It wraps each `forward`, as hooks would turn off torch's fast paths."""
        modules = [module for module in self._root.modules() if "forward" not in vars(module)]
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
        """Run a module's own `forward`, and record the call."""
        call = ModuleCall(module, pytree.tree_map(lambda leaf: leaf, (args, kwargs)))
        if self._stack:
            self._stack[-1].steps.append(call)
            if torch_private.has_forward_hooks(module):
                self._note_obstacle("a module that it calls has hooks")
        with self._unwatched():
            state = State(module)
        self._stack.append(call)
        try:
            result = forward(*args, **kwargs)
            call.result = pytree.tree_map(lambda leaf: leaf, result)
            with self._unwatched():
                if not state.holds():
                    self._note_obstacle("it changes its own state")
        finally:
            self.calls.append(self._stack.pop())
        return result

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Mark the block as the trace's own work, whose calls are no obstacle."""
        self._is_bookkeeping = True
        try:
            yield
        finally:
            self._is_bookkeeping = False

    def _note_obstacle(self, obstacle: str) -> None:
        """Give the running call this obstacle, unless it has one already."""
        self._stack[-1].obstacle = self._stack[-1].obstacle or obstacle

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        """Notice compiled functions by which values or effects get past torch's operators."""
        is_plumbing = self._is_bookkeeping or frame.f_globals is vars(contextlib)
        if event == "c_call" and self._stack and not is_plumbing:
            home = function.__module__ or type(function.__self__).__module__
            is_harmless = home.partition(".")[0] in _HARMLESS_MODULES or is_library_frame(frame)
            is_read = function.__name__ in _ESCAPING_FUNCTIONS and (
                isinstance(function.__self__, Tensor) or not is_library_frame(frame)
            )
            if is_read or not is_harmless:
                self._note_obstacle(f"it calls {function.__name__}()")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = len(self.graph.nodes)
        with self._unwatched():
            result = super().__torch_dispatch__(func, types, args, kwargs)
            newest_first = list(itertools.islice(reversed(self.graph.nodes), len(self.graph.nodes) - count))
        if not self._stack:
            return result
        for node in reversed(newest_first):
            if node.op == "call_function":
                self._stack[-1].steps.append(node)
                self.owners[node] = self._stack[-1]
                if node.meta.get("reads_values"):
                    self._note_obstacle("it depends on the values of a tensor")
        return result


class State:
    """A snapshot of what a module's own code may read: attributes, globals and closures, but no tensor's values."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._reads = [(owner, name) for owner, name, _ in module_state.reads([type(module)]) if name[:2] != "__"]
        self._first = self._snapshot()

    def holds(self) -> bool:
        """Return whether all of it is still as it was."""
        return self._snapshot() == self._first

    def _snapshot(self) -> Any:
        """Return the state as it is now, as a value that can be compared."""
        cells = getattr(type(self._module).forward, "__closure__", None) or ()
        named = [vars(owner).get(name) for owner, name in self._reads] + [cell.cell_contents for cell in cells]
        is_torchs = type(self._module).__module__.startswith("torch.")  # then it reads nothing of the modules inside
        inside = [] if is_torchs else [*self._module.children()]
        return [_summary(named, _DEPTH + 1), *map(_attributes_of, [self._module, *inside])]


def _attributes_of(module: nn.Module) -> Any:
    """Return a summary of each of a module's attributes, apart from its hooks and a shortcut."""
    attributes = vars(module).items()
    return {name: _summary(value, _DEPTH) for name, value in attributes if name != "forward" and "hook" not in name}


def _summary(value: Any, depth: int) -> Any:
    """Return a comparable copy of a value, down to `depth` levels. Below that, an object counts by its identity."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if depth and isinstance(value, dict):
        return {key: _summary(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | set):
        return [_summary(item, depth - 1) for item in value]
    is_data = hasattr(value, "__dict__") and not callable(value) and type(value) is not type(sys)
    return _summary(vars(value), depth - 1) if depth and is_data else id(value)
