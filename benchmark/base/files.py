"""Reads text as people save it, replaces files atomically, and tells what kind of thing a path names."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from benchmark.base.errors import COLOUR_CODE, UsageError

StrPath = str | os.PathLike[str]

# In order of preference. UTF-16 and UTF-32 need their byte order mark. Any bytes are valid Latin-1, so one always fits.
_ENCODINGS = ["utf_16", "utf_32", "utf_8", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    """Return a file's text with plain newlines, no byte order mark and no colour codes."""
    text = str(_best_match(data))
    return COLOUR_CODE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def encoding_of(data: bytes) -> str:
    """Return the name of the encoding that `decode` reads these bytes in."""
    return _best_match(data).encoding


def _best_match(data: bytes) -> Any:
    """Return charset-normalizer's match for the first of `_ENCODINGS` in which all of `data` is valid.

    The library would also rank the encodings by how much a sample looks like prose. Calls and tables do not, and
    valid UTF-8 would then be taken for a code page. So the sample is one character, and no score is too bad.
    """
    from charset_normalizer import from_bytes  # not at the top: workers import this module

    return from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=float("inf"), preemptive_behaviour=False
    ).best()


def read_text(path: StrPath) -> str:
    """Return the text of a file, or of standard input for `-`, as `decode` gives it."""
    try:
        return decode(sys.stdin.buffer.read() if str(path) == "-" else Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def system_text(path: StrPath) -> str:
    """Return the text of a file in /proc or /sys, or an empty string where the system has no such file."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def is_file(word: str) -> bool:
    """Return whether an argument that may also be a call names an existing file."""
    return "(" not in word and os.path.isfile(word)


def is_code_file(source: str) -> bool:
    """Return whether a value of `--load` is the path of a file, and not the name of a module."""
    return Path(source).suffix in (".py", ".so", ".dylib") or os.sep in source


def is_installed(path: Path) -> bool:
    """Return whether a file belongs to an environment's packages, and not to a source tree."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def cache_folder() -> Path:
    """Return the folder of opperf's caches: $OPPERF_CACHE_DIR, or else `opperf` in the user's cache folder."""
    if chosen := os.environ.get("OPPERF_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opperf").absolute()


def check_writable(path: StrPath, *, overwrite: bool) -> None:
    """Raise UsageError if `write_text` would fail or destroy a file, so that this shows before any work is done."""
    target = Path(path)
    if target.is_dir():
        raise UsageError(f"{path} is a folder; give the name of a file")
    if target.exists() and not target.is_file():  # a pipe or a device, of which nothing can be lost
        return
    if target.exists() and not overwrite:
        raise UsageError(f"{path} exists; pass --force to overwrite it")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder")


def write_text(path: StrPath, text: str) -> None:
    """Write the text as UTF-8, replacing the file in one step, so that a reader or a crash never sees half of it."""
    target = Path(path)
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device, such as /dev/stdout
            target.write_bytes(data)
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        cause = "a file stands in the place of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write {path}: {cause}") from None
