"""Notices clocks and functions of torch that a user's code has replaced, and settings that it leaves changed."""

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
_MOST_NAMED = 4
_left_changed: dict[str, None] = {}


def _places() -> dict[str, Any]:
    nn = torch.nn
    layers = {f"torch.nn.{name}": one for name, one in vars(nn).items() if isinstance(one, type)}
    modules = [time, timeit, torch, nn, nn.functional, torch.linalg, torch.special, torch.fft, torch.autograd]
    modules += [torch.cuda, torch.accelerator, torch.testing]
    return {one.__name__: one for one in modules} | layers | {"Tensor": torch.Tensor, "Event": torch.cuda.Event}


@cache
def remember_originals() -> dict[str, tuple[Any, dict[str, Any]]]:
    """Before the first of a user's code runs."""
    return {name: (place, dict(vars(place))) for name, place in _places().items()}


def _is_torchs_own(function: Any) -> bool:
    """Its compilers wrap some functions as they load."""
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER)


def find_replacements() -> str | None:
    replaced = []
    for name, (place, before) in remember_originals().items():
        for key, now in vars(place).items():
            inherited = next((vars(one)[key] for one in getattr(place, "__mro__", ())[1:] if key in vars(one)), None)
            was = before.get(key, inherited)
            if callable(was) and now is not was and not _is_torchs_own(now):
                replaced.append(f"{name}.{key}")
    if replaced:
        return f"its code has replaced {', '.join(replaced[:_MOST_NAMED])}"
    if torch_private.function_modes() or torch_private.dispatch_modes():
        return "its code has left a mode on that intercepts torch's functions"
    return None


def _settings() -> dict[str, Any]:
    return {
        "the flushing of denormal numbers": sys.float_info.min / 2 == 0,
        "the number of threads": torch.get_num_threads(),
        "the default device": torch.get_default_device(),
        "a global switch of torch, such as the precision of matrix products": switches.snapshot(),
    }


@contextlib.contextmanager
def watching_settings() -> Iterator[None]:
    before = _settings()
    yield
    _left_changed.update({name: None for name, value in _settings().items() if value != before[name]})


def find_changed_settings() -> str | None:
    return f"a call leaves changed {' and '.join(_left_changed)}" if _left_changed else None
