"""Compiled files, kept on disk under the digest of what they were made from."""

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


def place(kind: str, content: object, suffix: str) -> Path:
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        folder = _stand_in()
    folder = folder if os.access(folder, os.W_OK) else _stand_in()
    return folder / (hashlib.sha256(repr(content).encode()).hexdigest()[:32] + suffix)


@functools.cache
def _stand_in() -> Path:
    """Without a cache that can be written, each process compiles for itself."""
    folder = tempfile.mkdtemp(prefix="opperf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def fetch(kind: str, content: object, name: str, make: Callable[[Path], object]) -> tuple[Path, bool]:
    """The file, and whether it was there already. `make` may write others beside it; all appear at once or never."""
    folder = place(kind, content, "")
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
