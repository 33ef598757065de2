"""Checks that a preloaded allocator is in the process, and keeps allocations within the free memory."""

from __future__ import annotations

import ctypes
import os
import resource
from collections.abc import Sequence

from benchmark.base.errors import UsageError
from benchmark.process.worker import host


def require_preloaded(libraries: Sequence[str]) -> None:
    """The dynamic loader only warns of a library that it cannot preload, and carries on without it."""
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


def limit_to_free_memory() -> None:
    """An allocation beyond the free memory then fails at once with its size, and the machine never swaps."""
    held = host.data_bytes()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if held is not None and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (held + host.available_bytes(), hard))
