"""Keeps the builds of `torch.utils.cpp_extension` from blocking or overwriting each other."""

from __future__ import annotations

import fcntl
import os
import sys
from typing import Any

import torch
from torch.utils import file_baton

from benchmark.backends import store


def lock_builds_until_exit() -> None:
    """Make torch lock a build by a means that ends with the process.

    Its own lock is a file that exists. A worker that is killed in a build would leave it behind, and every later load
    of that extension would wait forever, in the user's own programs too.
    """

    def acquire(baton: Any) -> bool:
        baton.fd = os.open(os.path.dirname(baton.lock_file_path), os.O_RDONLY)
        fcntl.flock(baton.fd, fcntl.LOCK_EX)
        return True

    def release(baton: Any) -> None:
        os.close(baton.fd)

    for name, method in (("try_acquire", acquire), ("release", release)):
        setattr(file_baton.FileBaton, name, method)


def build_apart(solution: str) -> None:
    """Give a solution file's extensions a build folder of their own, since different solutions often share a name."""
    identity = os.path.abspath(solution), str(torch.__version__), sys.prefix
    os.environ["TORCH_EXTENSIONS_DIR"] = str(store.path_for("extensions", identity, ""))
