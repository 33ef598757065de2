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

_MOST_KEPT = 2  # each holds an import of torch in memory
_kept: list[ForkServer] = []
_environment: dict[str, str] = {}  # the environment variables with which they started


def are_wanted(launch: Launch) -> bool:
    """Return whether this launch's servers should be kept: it is the default launch, under IPython.

    Only the main thread may keep any, because a server ends with the thread that started it.
    """
    is_interactive = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)() is not None
    return is_interactive and launch == Launch() and threading.current_thread() is threading.main_thread()


def take() -> list[ForkServer]:
    """Hand over the kept servers. If the environment variables have changed since they started, close them instead."""
    if _environment != os.environ:
        close()
        _environment.clear()
        _environment.update(os.environ)
    taken = list(_kept)
    _kept.clear()
    return taken


def keep(servers: Iterable[ForkServer]) -> None:
    """Keep these servers for the next pool, and close any beyond the limit."""
    _kept.extend(servers)
    while len(_kept) > _MOST_KEPT:
        _kept.pop().close()


def start() -> None:
    """Start servers in the background, so that torch is already imported at the first call."""
    servers = take()
    keep([*servers, *(ForkServer(Launch()) for _ in range(_MOST_KEPT - len(servers)))])


@atexit.register
def close() -> None:
    """End all kept servers."""
    while _kept:
        _kept.pop().close()
