"""Notices clocks and functions of torch that the user's code has replaced, and settings that it leaves changed.

Either could make a candidate seem faster, or seem right, when it is not.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import timeit
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from benchmark.base.worker import torch_private
from benchmark.process.worker import switches

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MOST_NAMED = 4  # replaced functions that a message lists
_left_changed: dict[str, None] = {}  # an ordered set of the settings that any call has left changed


def _watched() -> dict[str, Any]:
    """Return the modules and classes whose functions are watched, by name."""
    nn = torch.nn
    layers = {f"torch.nn.{name}": member for name, member in vars(nn).items() if isinstance(member, type)}
    modules = [time, timeit, torch, nn, nn.functional, torch.linalg, torch.special, torch.fft, torch.autograd]
    modules += [torch.cuda, torch.accelerator, torch.testing]
    classes = {"Tensor": torch.Tensor, "Event": torch.cuda.Event}
    return {module.__name__: module for module in modules} | layers | classes


@cache
def remember_originals() -> dict[str, tuple[Any, dict[str, Any]]]:
    """Record and return each watched owner with its attributes. Call it before any of the user's code runs.

    Later calls return the same record.
    """
    return {name: (owner, dict(vars(owner))) for name, owner in _watched().items()}


def _is_torchs_own(function: Any) -> bool:
    """Return whether a function is defined in torch, whose compilers wrap some functions as they load."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER)


def find_replacements() -> str | None:
    """Return a message if the user's code has replaced a watched function or left a torch mode on, else None."""
    replaced = []
    for name, (owner, before) in remember_originals().items():
        for key, now in vars(owner).items():
            inherited = next((vars(base)[key] for base in getattr(owner, "__mro__", ())[1:] if key in vars(base)), None)
            was = before.get(key, inherited)
            if callable(was) and now is not was and not _is_torchs_own(now):
                replaced.append(f"{name}.{key}")
    if replaced:
        return f"its code has replaced {', '.join(replaced[:_MOST_NAMED])}"
    if torch_private.function_modes() or torch_private.dispatch_modes():
        return "its code has left a mode on that intercepts torch's functions"
    return None


def _settings() -> dict[str, Any]:
    """Return the process-wide settings that a call could change, by their descriptions."""
    return {
        "the flushing of denormal numbers": sys.float_info.min / 2 == 0,
        "the number of threads": torch.get_num_threads(),
        "the default device": torch.get_default_device(),
        "a global switch of torch, such as the precision of matrix products": switches.snapshot(),
    }


@contextlib.contextmanager
def watching_settings() -> Iterator[None]:
    """Note, for `find_changed_settings`, each setting that the block leaves changed."""
    before = _settings()
    yield
    _left_changed.update({name: None for name, value in _settings().items() if value != before[name]})


def find_changed_settings() -> str | None:
    """Return a message that names the settings which calls have left changed, or None."""
    return f"a call changes {' and '.join(_left_changed)}, and does not undo that" if _left_changed else None
