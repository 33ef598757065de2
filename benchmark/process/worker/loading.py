"""Users' code: `--load`, and what a Python program ships to its workers."""

from __future__ import annotations

import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Mapping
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

MODULES: dict[str, ModuleType] = {}  # by the prefix that calls use
TENSORS: dict[str, bytes | BorrowedTensor] = {}  # pickled, or the caller's own


def receive(user_objects: UserObjects) -> None:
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
    """Loads a Python file, a shared library or a module."""
    path, is_file = Path(source), is_code_file(source)
    if is_file and not path.is_file():
        raise UsageError(f"cannot load {source}: no such file")
    tampering.remember_originals()
    try:
        if not is_file:
            sys.path += [] if os.getcwd() in sys.path else [os.getcwd()]
            MODULES[source] = MODULES[source.rpartition(".")[2]] = importlib.import_module(source)
        elif path.suffix == ".py" or f"PyInit_{_stem(path)}".encode() in path.read_bytes():
            MODULES[_stem(path)] = import_file(path)
        else:
            torch.ops.load_library(str(path.absolute()))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {source}: {missing_from_machine(str(error)) or describe(error)}") from None


def _stem(path: Path) -> str:
    return path.name.partition(".")[0].replace("-", "_")


def import_file(path: Path, names: Mapping[str, Any] | None = None) -> ModuleType:
    """`names` are defined before the file runs."""
    name = _stem(path)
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
