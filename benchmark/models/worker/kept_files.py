"""Keeps a script from changing the files that existed before it ran, such as the checkpoints of a finished training.

A write to such a file goes to a stand-in in a temporary folder, and the script then reads that back. Removing one does
nothing. New files are written as usual, so a data set that the script downloads stays.

This covers Python's own functions, `torch.save`, TorchScript and safetensors. It is no sandbox: other native code, and
programs that the script starts, write where they like.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from benchmark.models.worker.training import wrapped

# Functions that open a file in native code: the module, the function, the path's position and keyword, and whether
# they write.
_NATIVE = (
    ("torch", "save", 1, "f", True),
    ("torch", "jit.RecursiveScriptModule.save", 1, "f", True),
    ("safetensors.torch", "serialize_file", 1, "filename", True),
    ("safetensors.torch", "load_file", 0, "filename", False),
)
# Paths with these parts belong to the system, or to caches and locks that other processes have to see.
_SHARED_PARTS = ("/.cache/", "/torchinductor_", "/.triton/", "/__pycache__/")
_SHARED_STARTS = ("/dev/", "/proc/", "/sys/")


class KeptFiles:
    """Diverts changes of existing files into `folder`, while its `diverting` block lasts."""

    def __init__(self, folder: str) -> None:
        self.spared: dict[str, None] = {}  # the files and folders that would have been changed, in order
        self._folder = os.path.realpath(folder)
        self._created: set[str] = set()

    @contextlib.contextmanager
    def diverting(self) -> Iterator[None]:
        """Replace the functions that change files, for the length of the block."""
        wrappers: list[tuple[str, str, Callable[..., Any]]] = [
            ("builtins", "open", self._open),
            ("io", "open", self._open),
            ("os", "open", self._open_descriptor),
            ("os", "rename", self._rename),
            ("os", "replace", self._rename),
            ("os", "remove", self._remove),
            ("os", "unlink", self._remove),
            ("os", "mkdir", self._make_folder),
            ("shutil", "rmtree", self._remove),
        ]
        for module, name, *path_argument in _NATIVE:
            if importlib.util.find_spec(module.partition(".")[0]):
                wrappers.append((module, name, partial(self._call_native, *path_argument)))  # type: ignore[arg-type]
        with contextlib.ExitStack() as stack:
            for module, name, wrapper in wrappers:
                inner, _, function = name.rpartition(".")
                owner = importlib.import_module(module)
                owner = attrgetter(inner)(owner) if inner else owner
                if hasattr(owner, function):
                    stack.enter_context(wrapped(owner, function, wrapper))
            yield

    def _is_kept(self, path: str) -> bool:
        """Return whether a real path is one of the user's that the script did not create."""
        is_shared = path.startswith((*_SHARED_STARTS, self._folder)) or path.endswith(".lock")
        if is_shared or path in self._created or any(part in path for part in _SHARED_PARTS):
            return False
        return os.path.isfile(path) or os.path.isdir(path)

    def _stand_in(self, path: str) -> str:
        """Return the path of a file's stand-in. It depends on nothing else, so that forked processes agree on it."""
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _to_read(self, file: Any) -> Any:
        """Return what to open in order to read `file`: its stand-in if it has one."""
        if not self.spared or not _is_path(file):
            return file
        stand_in = self._stand_in(_real(file))
        return stand_in if os.path.exists(stand_in) else file

    def _to_write(self, file: Any, keeps_contents: bool = False) -> Any:
        """Return what to open in order to write `file`."""
        if not _is_path(file) or os.path.isdir(file):
            return file
        path = _real(file)
        if not self._is_kept(path):
            self._created.add(path)
            return file
        stand_in = self._stand_in(path)
        if keeps_contents and not os.path.exists(stand_in):
            shutil.copyfile(path, stand_in)
        self.spared[path] = None
        return stand_in

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "x" in mode:  # which fails on a file that exists
            self._note_if_new(file)
        elif set(mode) & set("wa+"):
            file = self._to_write(file, keeps_contents="w" not in mode)
        else:
            file = self._to_read(file)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_EXCL:
            self._note_if_new(path)
        elif flags & (os.O_WRONLY | os.O_RDWR) and kwargs.get("dir_fd") is None:
            path = self._to_write(path, keeps_contents=not flags & os.O_TRUNC)
        return original(path, flags, *args, **kwargs)

    def _call_native(
        self, position: int, keyword: str, writes: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        divert = self._to_write if writes else self._to_read
        if keyword in kwargs:
            kwargs[keyword] = divert(kwargs[keyword])
        elif position < len(args):
            args = (*args[:position], divert(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        """Rename what the script has made onto a new name. Anything else is copied, and the original stays."""
        moves_kept = self._is_kept(_real(src))
        if kwargs or not (moves_kept or self._is_kept(_real(dst))):
            self._note_if_new(dst)
            original(src, dst, **kwargs)
        elif os.path.isdir(src):
            self.spared[_real(src if moves_kept else dst)] = None
        else:
            shutil.copyfile(src, dst)  # which opens both by way of `_open`
            os.remove(src)

    def _remove(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is None and self._is_kept(_real(path)) and not os.path.islink(path):
            self.spared[_real(path)] = None
        else:
            original(path, *args, **kwargs)

    def _make_folder(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """Make a folder, unless it is one that the script believes it has removed."""
        if _real(path) not in self.spared:
            self._note_if_new(path)
            original(path, *args, **kwargs)

    def _note_if_new(self, file: Any) -> None:
        if _is_path(file) and not os.path.exists(file):
            self._created.add(_real(file))


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))
