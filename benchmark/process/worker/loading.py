"""Loads the user's code into a worker: the files and modules of `--load`, and what a Python program sends."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmark.base.errors import UsageError, describe, missing_from_machine
from benchmark.base.files import is_code_file
from benchmark.calls.worker.borrowed import BorrowedTensor
from benchmark.process import module_state
from benchmark.process.messages import UserObjects
from benchmark.process.worker import tampering
from benchmark.rules.user_rules import USER_RULES

MODULES: dict[str, ModuleType] = {}  # what has been loaded, by the prefix that calls use: `mine` in mine.f(...)
TENSORS: dict[str, bytes | BorrowedTensor] = {}  # by name: pickled, or the caller's own under isolate=False


def require_preloaded(libraries: Sequence[str]) -> None:
    """Raise a `UsageError` unless these libraries are in the process.

    The dynamic loader only warns of a library that it cannot preload, and carries on without it.
    """
    for library in libraries:
        try:
            ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
        except OSError:
            try:
                ctypes.CDLL(library)
                cause = "the dynamic loader ignored it"
            except OSError as error:
                cause = str(error).removeprefix(f"{library}: ")
            raise UsageError(f"cannot preload {library}: {cause}") from None


def receive(user_objects: UserObjects) -> None:
    """Install the functions, tensors and module state that a Python program has sent."""
    sys.path += [entry for entry in user_objects.path if entry not in sys.path]
    TENSORS.update(user_objects.tensors)
    for name, data in user_objects.rules.items():
        tampering.remember_originals()
        try:
            USER_RULES[name] = pickle.loads(data)
        except Exception as error:
            raise UsageError(f"a worker cannot load the function {name}: {describe(error)}") from None
    try:
        module_state.assign(user_objects.state)
    except Exception as error:
        raise UsageError(f"a worker cannot take over the state of your modules: {describe(error)}") from None


def load(source: str) -> None:
    """Load one argument of `--load`: a Python file, a compiled extension, a library of operators, or a module."""
    path = Path(source)
    is_file = is_code_file(source)
    if is_file and not path.is_file():
        raise UsageError(f"cannot load {source}: no such file")
    tampering.remember_originals()
    try:
        if not is_file:
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            MODULES[source] = MODULES[source.rpartition(".")[2]] = importlib.import_module(source)
        elif path.suffix == ".py" or f"PyInit_{_module_name(path)}".encode() in path.read_bytes():
            MODULES[_module_name(path)] = import_file(path)
        else:
            torch.ops.load_library(str(path.absolute()))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {source}: {missing_from_machine(str(error)) or describe(error)}") from None


def _module_name(path: Path) -> str:
    """Return the name that a file is imported under: `my_ops` for my-ops.cpython-311.so."""
    return path.name.partition(".")[0].replace("-", "_")


def import_file(path: Path, names: Mapping[str, Any] | None = None) -> ModuleType:
    """Import a file as a module, unless it is imported already. `names` are defined in it before it runs."""
    name = _module_name(path)
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path.absolute()):
            return sys.modules[name]
        name = f"_loaded_{name}"  # the user's benchmark.py or random.py must not replace the real one
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if spec is None or spec.loader is None:
        raise ImportError("not a Python module")
    sys.path.append(str(path.absolute().parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(names or {})
    spec.loader.exec_module(module)
    return module
