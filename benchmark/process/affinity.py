"""Keeps the parent and a worker, which never run at the same time, on one core.

Otherwise each wakes the other on an idle core. That is often the other half of the same physical core, where a virtual
machine goes on polling after the thread has gone to sleep, and the worker then seldom sees its full speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from functools import cache

CAN_PIN = hasattr(os, "sched_setaffinity")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def current_core() -> int | None:
    """Return the number of the core that this thread runs on, or None where threads cannot be pinned."""
    return _libc().sched_getcpu() if CAN_PIN else None


@contextlib.contextmanager
def pinned(core: int | None) -> Iterator[None]:
    """Keep this thread on one core within the block. None, or a core that it may not use, changes nothing.

    Use it only around waiting: a thread or process that was started inside would inherit the one core.
    """
    allowed = os.sched_getaffinity(0) if core is not None else set()
    if core is None or core not in allowed:
        yield
        return
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
