"""Carries what a program has changed in its imported modules over to its workers, which import them afresh.

Say that a program sets `config.BLOCK = 128`, and then times a function that reads `config.BLOCK`. A worker would import
`config` and see the default. So the parent records the value (`capture`), and the worker sets it (`assign`).

Code is followed from the functions and classes that are sent, through the names that it uses. Torch, NumPy, Triton and
Python's own library are left as a worker imports them.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.base.files import is_installed

LEFT_ALONE = {"torch", "numpy", "triton", "benchmark", "pytest", "_pytest", *sys.stdlib_module_names}
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MOST_ITEMS = 256  # of a container in an installed package; a larger one is a table or a cache
_weights: dict[tuple[int, int], Any] = {}  # see `shared_weight`


class Assignment(NamedTuple):
    """One attribute of a module or a class, with the value that a worker should give it."""

    module: str
    owner: str  # the qualified name of a class in it, or "" for the module itself
    name: str
    value: bytes  # pickled


def capture(code: Iterable[Any], pickled: Callable[[Any], bytes]) -> list[Assignment]:
    """Return the values that these functions and classes read from modules and classes, where they can be pickled."""
    assignments = []
    for owner, name, value in reads(code):
        module, qualname = (owner.__module__, owner.__qualname__) if isinstance(owner, type) else (owner.__name__, "")
        if module != "__main__" and "<locals>" not in qualname and _may_have_changed(module, name, value):
            with contextlib.suppress(ValueError):
                assignments.append(Assignment(module, qualname, name, pickled(value)))
    return assignments


def assign(assignments: Iterable[Assignment]) -> None:
    """Make the assignments in a worker. An equal value is left alone, so that a sentinel keeps its identity."""
    for module, qualname, name, data in assignments:
        import cloudpickle  # another environment needs it only if objects are sent

        try:
            owner = importlib.import_module(module)
            if qualname:
                owner = operator.attrgetter(qualname)(owner)
        except (ImportError, AttributeError):  # the owner was pickled by value, with its state
            continue
        value = pickle.loads(data)
        holds_weights = shared_weight.__name__.encode() in data  # which other objects that were sent may train
        with contextlib.suppress(Exception):
            if not holds_weights and cloudpickle.dumps(vars(owner)[name]) == cloudpickle.dumps(value):
                continue
        setattr(owner, name, value)


def shared_weight(identity: int, data: bytes) -> Any:
    """Unpickle a weight, once in a process. So a model and its optimizer share it, though they were pickled apart."""
    key = identity, hash(data)
    if key not in _weights:
        _weights[key] = pickle.loads(data)
    return _weights[key]


def _is_followed(module: str | None) -> bool:
    """Return whether a module's state is carried over: it is imported, and not of a package that is left alone."""
    return module in sys.modules and str(module).partition(".")[0] not in LEFT_ALONE


def _is_installed(module: str | None) -> bool:
    """Return whether a module belongs to an installed package, and not to the user's own files."""
    return is_installed(Path(getattr(sys.modules.get(str(module)), "__file__", None) or ""))


def names_in(code: types.CodeType) -> set[str]:
    """Return the globals and attributes that code names, also in the functions inside it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
    return names


def closure_values(function: types.FunctionType) -> Iterator[Any]:
    """Yield the values that a function has captured from enclosing scopes."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not yet assigned
            yield cell.cell_contents


def reads(code: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield (module or class, name, value) for each attribute that the code may read, also through what it calls."""
    pending = list(code)
    seen = set()
    yielded = set()
    while pending:
        definition = _function_or_class(pending.pop())
        if definition in seen:
            continue
        seen.add(definition)
        attributes: list[tuple[Any, str]] = []
        if not isinstance(definition, type):
            if "__wrapped__" in vars(definition):
                pending.append(vars(definition)["__wrapped__"])
            attributes = list(_attributes_named_by(definition))
        elif _is_followed(definition.__module__):
            pending += definition.__bases__
            attributes = [(definition, name) for name in vars(definition)]
        for owner, name in attributes:
            if (id(owner), name) not in yielded:
                yielded.add((id(owner), name))
                pending.append(vars(owner)[name])
                yield owner, name, vars(owner)[name]


def _function_or_class(value: Any) -> type | types.FunctionType:
    """Return what holds a value's code: a function or class itself, a method's function, or an object's class."""
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    return value if isinstance(value, type | types.FunctionType) else type(value)


def _attributes_named_by(function: types.FunctionType) -> Iterator[tuple[Any, str]]:
    """Yield (module, name) for each attribute of a module that a function may read.

    A name in its code may be one of its globals, or an attribute of any module that the code names.
    """
    home = function.__globals__.get("__name__")
    if not _is_followed(home) and home != "__main__":
        return
    names = names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names] + [sys.modules.get(name) for name in names]
    named += closure_values(function)
    modules = [sys.modules[str(home)], *filter(inspect.ismodule, named)]
    for module in modules:  # the list grows, as in `package.module.NAME`
        if not _is_followed(module.__name__) and module is not modules[0]:
            continue
        for name in names & vars(module).keys():
            value = vars(module)[name]
            if inspect.ismodule(value) and value not in modules:
                modules.append(value)
            yield module, name


def _may_have_changed(module: str, name: str, value: Any) -> bool:
    """Return whether an attribute is worth sending, because a fresh import might give it another value.

    A function or class under its own name is not. Of an installed package's data, only small plain values are.
    """
    if name.startswith(("__", "_abc")) or inspect.ismodule(value) or inspect.isdatadescriptor(value):
        return False
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, type | types.FunctionType):
        # A compiled extension's class may claim to be a builtin, and then no copy of it can be made.
        is_at_home = value.__module__ in (module, "builtins") and value.__name__ == name
        is_made_on_import = "<" in value.__qualname__ and _is_installed(value.__module__)
        return not (is_at_home or is_made_on_import)
    is_of_torch = type(value).__module__.partition(".")[0] in ("torch", "triton")
    if _is_installed(module):
        return _is_plain(value)
    return not (callable(value) and is_of_torch) or hasattr(value, "state_dict")  # not a kernel or an operator


def _is_plain(value: Any) -> bool:
    """Return whether a value is a scalar, or a small tuple, list or dict of plain values."""
    if type(value) in (tuple, list, dict):
        items = [*value.items()] if isinstance(value, dict) else value
        return len(items) <= _MOST_ITEMS and all(map(_is_plain, items))
    return type(value) in _SCALARS
