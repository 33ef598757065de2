"""A user's functions with a cost that recurs every few hundred calls, and steady ones to compare them with.

All return `x.abs()`, so any two can be a pair.
"""

import random
import time

import torch
from torch import Tensor

_TABLE = torch.linspace(-1, 1, 384 * 384).reshape(384, 384)
_SCORES = torch.rand(30_000, generator=torch.Generator().manual_seed(0))
_CHANCE = random.Random(0)
_log: list[float] = []
_calls = {"refreshes": 0, "waits": 0}


def _is_due(name: str, period: int) -> bool:
    """Count a call of the named function, and return whether it ends a period."""
    _calls[name] += 1
    return _calls[name] % period == 0


def flushes(x: Tensor) -> Tensor:
    """Log each call, and format the log when it has 100 entries."""
    _log.append(time.time())
    if len(_log) == 100:
        "\n".join(f"{time.ctime(moment)} {moment!r} {moment - _log[0]:.9f}" for moment in _log)
        _log.clear()
    return x.abs()


def refreshes(x: Tensor) -> Tensor:
    """Compute a product of matrices on every 400th call."""
    if _is_due("refreshes", 400):
        _TABLE @ _TABLE
    return x.abs()


def waits(x: Tensor) -> Tensor:
    """Sleep for 8 ms on every 800th call, as if for a disk."""
    if _is_due("waits", 800):
        time.sleep(0.008)
    return x.abs()


def samples(x: Tensor) -> Tensor:
    """Sort a table of scores on one call in 250, at random."""
    if _CHANCE.random() < 1 / 250:
        _SCORES.sort()
    return x.abs()


def steady(x: Tensor) -> Tensor:
    """Take two operators on every call."""
    return x.neg().abs()


def steady_and_slow(x: Tensor) -> Tensor:
    """Take 25 operators on every call, which is more than any of the recurring costs comes to."""
    for _ in range(24):
        x = x.neg()
    return x.abs()
