"""A cache of compiled files on disk, each under the digest of what it was made from."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmark.base.files import cache_folder


def path_for(kind: str, content: object, suffix: str) -> Path:
    """Return the path in the cache's folder `kind` for what is made from `content`, whose `repr` is the key."""
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        folder = _temporary_folder()
    if not os.access(folder, os.W_OK):
        folder = _temporary_folder()
    return folder / (hashlib.sha256(repr(content).encode()).hexdigest()[:32] + suffix)


@functools.cache
def _temporary_folder() -> Path:
    """Return a folder for this process alone, which serves where the cache cannot be written."""
    folder = tempfile.mkdtemp(prefix="opperf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def fetch(kind: str, content: object, name: str, make: Callable[[Path], object]) -> tuple[Path, bool]:
    """Return the path of a cached file, and whether it was there already. If not, `make(path)` writes it first.

    `make` may write other files beside it. All of them appear at once, or never.
    """
    folder = path_for(kind, content, "")
    if (folder / name).exists():
        return folder / name, True
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, "made")
        made.mkdir()
        make(made / name)
        try:
            made.rename(folder)
        except OSError:
            if not (folder / name).exists():  # else another process was first
                raise
    return folder / name, False
