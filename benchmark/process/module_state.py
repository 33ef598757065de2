"""Carries what a program has changed in its imported modules over to its workers, which import them afresh.

Code is followed from the functions and classes that are sent, through the names that it uses. Torch, NumPy, Triton and
Python's own library are left as a worker imports them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.base.files import is_installed

_LEFT_ALONE = {"torch", "numpy", "triton", "benchmark", "pytest", "_pytest", *sys.stdlib_module_names}
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MOST_ITEMS = 256  # of a container in an installed package; a larger one is a table or a cache


class Assignment(NamedTuple):
    module: str
    owner: str  # the qualified name of a class in it, or "" for the module itself
    name: str
    value: bytes  # pickled


def capture(code: Iterable[Any], pickled: Callable[[Any], bytes]) -> list[Assignment]:
    """Return the values that these functions and classes read from modules and classes, where they can be pickled."""
    found = []
    for owner, name, value in reads(code):
        module, qualname = (owner.__module__, owner.__qualname__) if isinstance(owner, type) else (owner.__name__, "")
        if module != "__main__" and "<locals>" not in qualname and _may_have_changed(module, name, value):
            with contextlib.suppress(ValueError):
                found.append(Assignment(module, qualname, name, pickled(value)))
    return found


def assign(assignments: Iterable[Assignment]) -> None:
    """Make those that change anything, so that an object such as a sentinel keeps its identity."""
    for module, qualname, name, data in assignments:
        import cloudpickle  # another environment needs it only if objects are sent

        try:
            owner = functools.reduce(getattr, filter(None, qualname.split(".")), importlib.import_module(module))
        except (ImportError, AttributeError):  # it has travelled by value
            continue
        value = pickle.loads(data)
        with contextlib.suppress(Exception):
            if cloudpickle.dumps(vars(owner)[name]) == cloudpickle.dumps(value):
                continue
        setattr(owner, name, value)


def _is_followed(module: str | None) -> bool:
    return module in sys.modules and str(module).partition(".")[0] not in _LEFT_ALONE


def _is_installed(module: str | None) -> bool:
    return is_installed(Path(getattr(sys.modules.get(str(module)), "__file__", None) or ""))


def _names_in(code: types.CodeType) -> set[str]:
    """Return the globals and attributes that code names, also in the functions inside it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)
    return names


def closure_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not yet assigned
            yield cell.cell_contents


def reads(code: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield each module or class, with the name and the value of an attribute that the code may read."""
    pending, seen, read = list(code), set(), set()
    while pending:
        one = pending.pop()
        one = getattr(one, "__func__", one) if isinstance(one, staticmethod | classmethod | types.MethodType) else one
        one = one if isinstance(one, type | types.FunctionType) else type(one)
        if one in seen:
            continue
        seen.add(one)
        if isinstance(one, type):
            pending += one.__bases__ if _is_followed(one.__module__) else ()
            places = [(one, name) for name in vars(one)] if _is_followed(one.__module__) else []
        else:
            pending += [vars(one)["__wrapped__"]] if "__wrapped__" in vars(one) else []
            places = [*_places_of(one)]
        for owner, name in places:
            if (id(owner), name) not in read:
                read.add((id(owner), name))
                pending.append(vars(owner)[name])
                yield owner, name, vars(owner)[name]


def _places_of(function: types.FunctionType) -> Iterator[tuple[Any, str]]:
    """A name in its code may be a global, or an attribute of any module that the code names."""
    if not _is_followed(home := function.__globals__.get("__name__")) and home != "__main__":
        return
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names] + [sys.modules.get(name) for name in names]
    named += closure_values(function)
    modules = [sys.modules[str(home)], *filter(inspect.ismodule, named)]
    for module in modules:
        for name in names & vars(module).keys() if _is_followed(module.__name__) or module is modules[0] else ():
            value = vars(module)[name]
            modules += [value] if inspect.ismodule(value) and value not in modules else []
            yield module, name


def _may_have_changed(module: str, name: str, value: Any) -> bool:
    if name.startswith(("__", "_abc")) or inspect.ismodule(value) or inspect.isdatadescriptor(value):
        return False
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, type | types.FunctionType):
        is_at_home = value.__module__ == module and value.__name__ == name
        is_made_on_import = "<" in value.__qualname__ and _is_installed(value.__module__)
        return not (is_at_home or is_made_on_import)
    is_of_torch = type(value).__module__.partition(".")[0] in ("torch", "triton")
    if _is_installed(module):
        return _is_plain(value)
    return not (callable(value) and is_of_torch) or hasattr(value, "state_dict")  # not a kernel or an operator


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        items = [*value.items()] if isinstance(value, dict) else value
        return len(items) <= _MOST_ITEMS and all(map(_is_plain, items))
    return type(value) in _SCALARS
