"""Keeps a script from changing the files that existed before it ran, such as the checkpoints of a finished training.

A write to such a file goes to a stand-in in a temporary folder, and the script then reads that back. Removing one does
nothing. A symbolic link is kept like a file. New files are written as usual, so a data set that the script downloads
stays.

This covers Python's own functions, `torch.save`, TorchScript and safetensors, also in the processes of
`multiprocessing`. It is no sandbox: other native code, and programs that the script starts, write where they like.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import PurePath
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
_MOST_LINKS = 40  # in a chain, as on Linux
_UNTIL_EXIT = contextlib.ExitStack()


class KeptFiles:
    """Diverts changes of existing files into `folder`, while its `diverting` block lasts."""

    def __init__(self, folder: str, created: Iterable[str] = ()) -> None:
        self.spared: dict[str, None] = {}  # the files and folders that would have been changed, in order
        self._folder = os.path.realpath(folder)
        self._created = set(created)
        self._left_unmade: set[str] = set()  # the names that the script believes it has given to kept folders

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
            ("os", "symlink", self._make_symlink),
            ("os", "link", self._make_hard_link),
            ("os", "truncate", self._truncate),
            ("os", "mkdir", self._make_folder),
            ("os", "rmdir", self._remove),
            ("os", "chmod", self._set_metadata),
            ("os", "chown", self._set_metadata),
            ("os", "utime", self._set_metadata),
            ("shutil", "rmtree", self._remove),
            ("multiprocessing.spawn", "get_preparation_data", self._prepare_child),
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
        """Return whether an entry of a folder is one of the user's that the script did not create."""
        is_shared = path.startswith((*_SHARED_STARTS, self._folder)) or path.endswith(".lock")
        if is_shared or path in self._created or any(part in path for part in _SHARED_PARTS):
            return False
        if any(str(folder) in self._created for folder in PurePath(path).parents):
            return False
        return os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)

    def _target(self, file: Any) -> str:
        """Return the entry that a path leads to, through the links as the script believes them to be."""
        path = _entry(file)
        for _ in range(_MOST_LINKS):
            link = self._stand_in(path) if path in self.spared else path
            if path.startswith(_SHARED_STARTS) or not os.path.islink(link):
                break
            path = _entry(os.path.join(os.path.dirname(path), os.readlink(link)))
        return path

    def _stand_in(self, path: str) -> str:
        """Return the path of a file's stand-in. It depends on nothing else, so that forked processes agree on it."""
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _to_read(self, file: Any) -> Any:
        """Return what to open in order to read `file`: its stand-in if it has one."""
        if not self.spared or not _is_path(file):
            return file
        path = self._target(file)
        if os.path.exists(stand_in := self._stand_in(path)):
            return stand_in
        return file if path == _real(file) or path.startswith(_SHARED_STARTS) else path

    def _to_write(self, file: Any, keeps_contents: bool = False) -> Any:
        """Return what to open in order to write `file`."""
        if not _is_path(file) or os.path.isdir(file):
            return file
        path = self._target(file)
        stand_in = self._stand_in(path)
        if os.path.exists(stand_in):
            return stand_in
        if not self._is_kept(path):
            self._created.add(path)
            return file if path == _real(file) or path.startswith(_SHARED_STARTS) else path
        if keeps_contents and os.path.isfile(path):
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
        """Rename what the script has made onto a new name. What is kept is copied, and replaced only by a stand-in."""
        source, destination = _entry(src), _entry(dst)
        if any(kwargs.values()) or source == destination or not (self._is_kept(source) or self._is_kept(destination)):
            self._note_if_new(dst)
            original(src, dst, **kwargs)
            return
        if os.path.isdir(source) and not os.path.islink(source):
            self._move_folder(source, destination)
            return
        self._spare(destination)
        stand_in = self._stand_in(source)
        current = stand_in if os.path.lexists(stand_in) else source
        if os.path.islink(current):
            if not self._is_kept(destination) and os.path.lexists(destination):
                os.remove(destination)
            os.symlink(os.readlink(current), destination)
        else:
            shutil.copyfile(current, self._to_write(destination))
        os.remove(source)

    def _move_folder(self, source: str, destination: str) -> None:
        """Turn the files of a new folder into stand-ins for those of a kept one. A kept folder stays where it is."""
        if self._spare(source):
            self._left_unmade.add(destination)
            return
        self._spare(destination)
        for folder, _, names in os.walk(source):
            for name in names:
                file = os.path.join(folder, name)
                shutil.move(file, self._stand_in(destination + file.removeprefix(source)))
        shutil.rmtree(source)

    def _remove(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is None:
            entry = _entry(path)
            if self._spare(entry) or (entry in self._left_unmade and not os.path.lexists(entry)):
                return
        original(path, *args, **kwargs)

    def _spare(self, entry: str) -> bool:
        """Return whether an entry that the script removes or replaces is kept. If so, it no longer counts as a link."""
        if not self._is_kept(entry):
            return False
        self.spared[entry] = None
        if os.path.islink(stand_in := self._stand_in(entry)):
            os.remove(stand_in)
        return True

    def _make_symlink(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """Make a symbolic link, as a stand-in if it replaces what the script believes it has removed."""
        if kwargs.get("dir_fd") is None and (entry := _entry(dst)) in self.spared:
            dst = self._stand_in(entry)
            with contextlib.suppress(FileNotFoundError):
                os.remove(dst)
        self._note_if_new(dst)
        original(src, dst, *args, **kwargs)

    def _make_hard_link(self, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        """Make a hard link, or a copy if either end is kept: a write to the new name would change the kept file."""
        is_copied = _entry(dst) in self.spared or (self._is_kept(self._target(src)) and not os.path.lexists(dst))
        if is_copied and kwargs.get("src_dir_fd") is None and kwargs.get("dst_dir_fd") is None:
            self._spare(_entry(dst))
            shutil.copyfile(self._to_read(src), self._to_write(dst))
        else:
            self._note_if_new(dst)
            original(src, dst, **kwargs)

    def _truncate(self, original: Callable[..., Any], path: Any, length: int) -> None:
        original(self._to_write(path, keeps_contents=True), length)

    def _set_metadata(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """Set the mode, owner or times of a new file or a stand-in. Programs find the newest checkpoint by its time."""
        if _is_path(path) and kwargs.get("dir_fd") is None:
            path = self._to_read(path)
            if self._is_kept(target := self._target(path)):
                self.spared[target] = None
                return
        original(path, *args, **kwargs)

    def _prepare_child(self, original: Callable[..., dict[str, Any]], name: str) -> dict[str, Any]:
        """Return what a spawned process reads first, with an item that makes it keep the files too."""
        return original(name) | {"opperf": _ChildsFiles(self._folder, self._created)}

    def _make_folder(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """Make a folder, unless it is one that the script believes it has removed."""
        if _entry(path) not in self.spared:
            self._note_if_new(path)
            original(path, *args, **kwargs)

    def _note_if_new(self, file: Any) -> None:
        if _is_path(file) and not os.path.lexists(file):
            self._created.add(_entry(file))


@dataclass
class _ChildsFiles:
    """Unpickling this calls `keep_from_now_on`, before a spawned process has its path or has imported the script."""

    folder: str
    created: set[str]

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path[:] = path; import {__name__} as files; files.keep_from_now_on(folder, created)"
        return exec, (code, {"path": [*sys.path], "folder": self.folder, "created": {*self.created}})


def keep_from_now_on(folder: str, created: set[str]) -> None:
    """Divert changes for the rest of this process's life. `created` holds the files that its parent has made."""
    _UNTIL_EXIT.enter_context(KeptFiles(folder, created).diverting())


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _entry(path: Any) -> str:
    """Return the absolute path of a folder's entry, which for a symbolic link is the link itself."""
    folder, name = os.path.split(os.fsdecode(path))
    return _real(path) if name in ("", ".", "..") else os.path.join(_real(folder), name)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))
