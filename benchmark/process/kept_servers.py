"""Fork servers that outlive a pool, so that a notebook's next call need not wait for torch's import.

They hold none of the user's code, which each worker loads for itself.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterable

from benchmark.base.settings import Launch
from benchmark.process.processes import ForkServer

_MOST = 2
_kept: list[ForkServer] = []
_environment: dict[str, str] = {}  # in which they started


def are_wanted(launch: Launch) -> bool:
    """A server ends with the thread that started it."""
    is_interactive = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)() is not None
    return is_interactive and launch == Launch() and threading.current_thread() is threading.main_thread()


def take() -> list[ForkServer]:
    if _environment != os.environ:
        close()
        _environment.clear()
        _environment.update(os.environ)
    taken, _kept[:] = [*_kept], []
    return taken


def keep(servers: Iterable[ForkServer]) -> None:
    _kept.extend(servers)
    while len(_kept) > _MOST:
        _kept.pop().close()


def start() -> None:
    servers = take()
    keep([*servers, *(ForkServer(Launch()) for _ in range(_MOST - len(servers)))])


@atexit.register
def close() -> None:
    while _kept:
        _kept.pop().close()
