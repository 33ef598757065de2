"""Remembers everything that a call can reach in the user's objects, to see later what has changed and to put it back.

The search starts at some functions and objects. It follows attributes, containers, closures, default arguments, and the
globals that the user's own code names. Each thing that can change on the way is a *variable*: an entry of a dictionary
(so also an attribute or a global), the contents of a list, a cell of a closure, or the memory of a tensor.

Objects are never copied. A snapshot holds on to the old ones and puts those same ones back, so that identities last.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark.base.errors import Unsupported
from benchmark.base.files import is_installed
from benchmark.calls.worker.borrowed import BorrowedTensor
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.calls.worker.outputs import tensors_in
from benchmark.process.module_state import LEFT_ALONE, names_in
from benchmark.process.worker.devices import device_for

ABSENT: Any = object()  # the value of an entry, attribute or cell that does not exist
SCALARS = (bool, int, float, complex, str, bytes, type(None))

_PLAIN_HOLDERS = (nn.Module, types.SimpleNamespace, UserDict, UserList)  # libraries' classes that hold the user's data
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # of a norm; training moves them, like weights
_TRAINING_NAMES = {"backward", "grad"}  # code that names neither is taken to leave the weights alone
_NOTABLE_BYTES = 2**28  # fewer are copied without asking how much memory is free


class Change(NamedTuple):
    """One variable that has changed since a snapshot."""

    key: Hashable  # the same for the same variable in any snapshot
    name: str  # of the attribute, global or entry that leads to it
    old: Any  # for a tensor or an array that was written to, `old` and `new` are both that object
    new: Any
    undo: Callable[[], None]

    @property
    def is_log(self) -> bool:
        """Whether it is a container that was empty and has gained no tensor, such as a record of the calls."""
        return type(self.old) in (list, dict) and not self.old and not tensors_in(self.new)

    @property
    def owner(self) -> Hashable:
        """What the entries of one dictionary, or the attributes of one object, have in common."""
        return self.key[0] if isinstance(self.key, tuple) else self.key


class Snapshot:
    """The variables that can be reached from `roots`, with their present values.

    The tensors in `ignored` are left out. So is what training changes (weights, their gradients, the statistics of
    norms, optimizers) and the tensors' versions, unless the snapshot `is_complete`.
    With `trains`, the code is known to train, whatever its names suggest.
    `opaque` names the objects whose state cannot be read.
    """

    def __init__(
        self, roots: Iterable[Any], ignored: Iterable[Tensor] = (), is_complete: bool = False, trains: bool = False
    ) -> None:
        self.opaque: list[str] = []
        self.modules: list[nn.Module] = []  # all that it has come across
        self.tensors: list[Tensor] = []  # all plain dense ones that it has come across
        self.containers: list[Any] = []  # likewise all dictionaries, lists and tuples
        self._is_complete = is_complete
        self._trains = trains
        self._weights: list[tuple[str, Tensor]] = []
        self._statistics: list[BorrowedTensor] = []  # of norms, where they are no variables
        self._checks: list[Callable[[], Iterable[Change]]] = []
        self._copied_bytes = 0
        self._pending = deque((type(root).__name__, root) for root in roots)
        self._root_ids = {id(root) for _, root in self._pending}
        seen: dict[int, Any] = {id(tensor): tensor for tensor in ignored}  # holding an object keeps its id unique
        while self._pending:
            name, value = self._pending.popleft()
            if type(value) not in SCALARS and value is not ABSENT and id(value) not in seen:
                seen[id(value)] = value
                self._visit(name, value)
        if is_complete and self._trains:
            for name, weight in self._weights:
                self._watch_tensor(name, weight)
                self._watch_attribute("grad", weight, "grad", follows=False)
                if weight.grad is not None:
                    self._watch_tensor(name, weight.grad)

    def changes(self) -> list[Change]:
        """Return the variables that are not as they were."""
        return list({change.key: change for check in self._checks for change in check()}.values())

    def restore(self, keeps_logs: bool = False) -> None:
        """Undo every change, or with `keeps_logs` every one but the entries that logs have gained."""
        changes = self.changes()
        logs = {change.owner for change in changes if keeps_logs and change.is_log}
        for change in changes:
            if change.owner not in logs:
                change.undo()

    def restore_statistics(self) -> None:
        """Put back the statistics of norms, which `restore` leaves alone unless the snapshot is complete."""
        for borrowed in self._statistics:
            borrowed.undo_writes(with_version=False)

    def _visit(self, name: str, value: Any) -> None:
        """Watch one object's variables, and queue the objects that they hold."""
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self._pending += [(name, value.__self__), (name, getattr(value, "__func__", None))]
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, partial):
            self._pending += [(name, item) for item in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value).__module__ == "numpy" and type(value).__name__ == "ndarray":
            self._watch_array(name, value)
        elif not isinstance(value, types.ModuleType):
            self._visit_object(name, value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return
        self.tensors.append(tensor)
        if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            self._weights.append((name, tensor))
        elif self._is_complete or name not in _STATISTICS:
            self._watch_tensor(name, tensor)
        else:
            self._statistics.append(BorrowedTensor(tensor))

    def _visit_function(self, function: types.FunctionType) -> None:
        """Follow a function's closure and, if it is the user's, its defaults and the globals that it names."""
        code = function.__code__
        self._pending.append((code.co_name, vars(function).get("__wrapped__")))
        if _is_left_alone(function.__globals__.get("__name__")) and "__wrapped__" in vars(function):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch_attribute(name, cell, "cell_contents")
        is_library = is_installed(Path(code.co_filename)) and id(function) not in self._root_ids
        if is_library or _is_left_alone(function.__globals__.get("__name__")):
            return
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending += [(f"a default argument of {code.co_name}", value) for value in defaults]
        self._watch_entries(code.co_name, vars(function))
        names = sorted(names_in(code))
        self._trains |= not _TRAINING_NAMES.isdisjoint(names)
        scopes = [function.__globals__, *map(vars, _enclosed_modules(function))]
        for scope in scopes:  # the list grows, as in `package.module.NAME`
            self._watch_entries(code.co_name, scope, names)
            for value in map(scope.get, names):
                if inspect.ismodule(value) and _is_users(value.__name__) and all(vars(value) is not s for s in scopes):
                    scopes.append(vars(value))

    def _visit_class(self, kind: type) -> None:
        """Follow the methods and the attributes of a class of the user's."""
        if _is_users(kind.__module__):
            self._pending += [(base.__name__, base) for base in kind.__bases__]
            for name, value in vars(kind).items():
                if callable(value) or inspect.ismethoddescriptor(value) or inspect.isdatadescriptor(value):
                    self._pending.append((name, value))
                elif not name.startswith(("__", "_abc")):
                    self._watch_attribute(name, kind, name)

    def _visit_object(self, name: str, value: Any) -> None:
        """Follow a container's items and an object's attributes. Libraries' own objects, such as loggers, are left."""
        kind = type(value)
        if isinstance(value, dict | list | tuple):
            self.containers.append(value)
        if isinstance(value, dict):
            self._watch_entries(name, value)
        elif isinstance(value, list | set | deque | bytearray):
            self._watch_items(name, value)
        elif isinstance(value, tuple | frozenset):
            self._pending += [(name, item) for item in value]
        elif isinstance(value, Iterator | Queue | SimpleQueue | torch.ScriptObject):
            if _is_left_alone(kind.__module__) or not hasattr(value, "__dict__"):
                self.opaque.append(f"{name} ({kind.__name__})")
        elif not _is_left_alone(kind.__module__) and not hasattr(value, "__dict__") and not hasattr(kind, "__slots__"):
            self.opaque.append(f"{name} ({kind.__name__})")
        if isinstance(value, nn.Module):
            self.modules.append(value)
        is_optimizer = isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
        self._trains |= is_optimizer
        if is_optimizer and not self._is_complete:
            return
        if is_optimizer or isinstance(value, _PLAIN_HOLDERS) or not _is_left_alone(kind.__module__):
            self._pending.append((kind.__name__, kind))
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._pending.append((name, attributes))
            for base in kind.__mro__:
                if "__slots__" in vars(base):
                    for slot in filter(inspect.ismemberdescriptor, vars(base).values()):
                        self._watch_attribute(slot.__name__, value, slot.__name__)

    # The kinds of variable

    def _watch_entries(self, name: str, entries: dict[Any, Any], keys: list[str] | None = None) -> None:
        """Watch a dictionary's entries: those with these keys, or else all that it has or gets."""
        before = dict(entries) if keys is None else {key: entries[key] for key in keys if key in entries}

        def name_of(key: Any) -> str:
            return key if isinstance(key, str) else name

        def put_back(key: Any) -> None:
            if key in before:
                entries[key] = before[key]
            else:
                entries.pop(key, None)

        def put_all_back() -> None:
            entries.clear()
            entries.update(before)

        def check() -> Iterator[Change]:
            if keys is None and len(entries) != len(before):
                yield Change((id(entries),), name, before, dict(entries), put_all_back)
            for key in keys if keys is not None else {**before, **entries}:
                old, new = before.get(key, ABSENT), entries.get(key, ABSENT)
                if _differs(old, new):
                    yield Change((id(entries), key), name_of(key), old, new, partial(put_back, key))

        self._checks.append(check)
        self._pending += [(name_of(key), value) for key, value in before.items()]

    def _watch_items(self, name: str, items: Any) -> None:
        """Watch the contents of a list, set, deque or bytearray as a whole."""
        before = list(items)

        def put_back() -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(before)

        def check() -> Iterator[Change]:
            if len(items) != len(before) or any(map(_differs, before, items)):
                yield Change(id(items), name, before, list(items), put_back)

        self._checks.append(check)
        self._pending += [(name, item) for item in before if type(item) not in SCALARS]

    def _watch_attribute(self, name: str, owner: Any, attribute: str, follows: bool = True) -> None:
        """Watch an attribute that is kept in no dictionary which could be written to, such as a slot."""

        def read() -> Any:
            try:
                return getattr(owner, attribute)
            except (AttributeError, ValueError):  # the latter for an empty cell
                return ABSENT

        before = read()
        assign = setattr if isinstance(owner, type) else object.__setattr__  # a frozen dataclass refuses the former

        def put_back() -> None:
            if before is not ABSENT:
                assign(owner, attribute, before)
            elif read() is not ABSENT:
                delattr(owner, attribute)

        def check() -> Iterator[Change]:
            if _differs(before, now := read()):
                yield Change((id(owner), attribute), name, before, now, put_back)

        self._checks.append(check)
        if follows:
            self._pending.append((name, before))

    def _watch_tensor(self, name: str, tensor: Tensor, key: int | None = None) -> None:
        """Watch a tensor's memory. If there is no room for a copy, undoing a write raises `Unsupported`."""

        def refuse() -> None:
            raise Unsupported(
                f"the call writes to {name}, and there is not enough memory for a copy to restore it from"
            )

        borrowed = BorrowedTensor(tensor) if self._has_room_for(tensor) else None
        watch = MutationWatch([] if borrowed or tensor.is_inference() else [tensor])

        def check() -> Iterator[Change]:
            if borrowed is None:
                if watch.mutated():
                    yield Change(key or id(tensor), name, tensor, tensor, refuse)
            elif borrowed.has_changed(self._is_complete):
                yield Change(key or id(tensor), name, tensor, tensor, partial(borrowed.undo_writes, self._is_complete))

        self._checks.append(check)

    def _has_room_for(self, tensor: Tensor) -> bool:
        """Return whether a copy of the tensor leaves at least as much memory free as it takes."""
        self._copied_bytes += tensor.nbytes
        if self._copied_bytes < _NOTABLE_BYTES:
            return True
        free = device_for(str(tensor.device)).free_bytes()
        return free is None or 2 * tensor.nbytes < free

    def _watch_array(self, name: str, array: Any) -> None:
        """Watch a NumPy array of numbers, through a tensor on its memory."""
        if array.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # torch has no such dtype, or no such strides
                self._watch_tensor(name, torch.from_numpy(array), id(array))


def _enclosed_modules(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Yield the user's modules that a function holds in its closure, as after an import inside another function."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            if inspect.ismodule(cell.cell_contents) and _is_users(cell.cell_contents.__name__):
                yield cell.cell_contents


def _differs(old: Any, new: Any) -> bool:
    """Return whether a variable has got another object, unless both are equal numbers or strings."""
    return old is not new and not (type(old) in SCALARS and type(old) is type(new) and old == new)


def _is_left_alone(module: str | None) -> bool:
    """Return whether a module is part of Python, torch, NumPy or opperf, whose own state is none of the call's."""
    return str(module).partition(".")[0] in LEFT_ALONE


def _is_users(module: str) -> bool:
    """Return whether a module is the user's own code, and no installed package."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not _is_left_alone(module) and not is_installed(Path(file))
