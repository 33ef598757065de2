"""Users' files, packed to travel with the work: exported models, loaded files and the neighbours they import."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.models.cases import ModelCase

_MODULES = "modules"  # the folder for what is loaded by a module's name


@dataclass
class PackedFiles:
    """The contents of the files that a run needs, and where each goes in a folder on another machine."""

    files: dict[str, bytes] = field(default_factory=dict)  # by their path in the folder they are unpacked to
    places: dict[str, str] = field(default_factory=dict)  # those paths, by the name that the user gave
    _folders: dict[Path, str] = field(default_factory=dict)  # each folder here gets a numbered one there

    @classmethod
    def of(cls, launches: Iterable[Launch], cases: Iterable[Case]) -> Self:
        """Pack the files that the launches load, and the cases' exported models."""
        packed = cls()
        for case in cases:
            if isinstance(case, ModelCase) and os.path.isfile(case.name):
                packed._pack_file(case.name)
        for launch in launches:
            packed.pack(launch)
        return packed

    def pack(self, launch: Launch) -> None:
        """Pack the files that a launch loads or preloads.

        What is not here, such as an installed module or a system library, is looked for on each machine.
        """
        for source in launch.load:
            if Path(source).suffix in (".py", ".so", ".dylib") or os.sep in source:
                self._pack_file(source)
            else:
                self._pack_module(Path.cwd(), source, _MODULES)
        for library in (launch.preload or "").split(":"):
            if os.path.isfile(library):
                self._pack_file(library)

    def _pack_file(self, source: str) -> None:
        """Pack a file that the user has named by its path."""
        path = Path(os.path.abspath(source))
        if not path.is_file():
            raise UsageError(f"cannot load {source}: no such file")
        folder = self._folders.setdefault(path.parent, str(len(self._folders)))
        self.places[source] = f"{folder}/{path.name}"
        self._add(path.parent, path, folder)

    def _pack_module(self, root: Path, name: str, folder: str) -> None:
        """Pack the module of this name, or the whole package around it, if it lies in `root`."""
        top = name.partition(".")[0]
        if not top.isidentifier() or top == "benchmark":  # a worker already has ours
            return
        is_package = (root / top / "__init__.py").is_file() or (root / f"{name.replace('.', '/')}.py").is_file()
        paths = [root / f"{top}.py", root / f"{top}.so", *root.glob(f"{top}.*.so")]
        if is_package:
            paths += [*(root / top).rglob("*.py"), *(root / top).rglob("*.so")]
        for path in paths:
            if path.is_file():
                self._add(root, path, folder)

    def _add(self, root: Path, path: Path, folder: str) -> None:
        """Read one file, and pack the neighbours that it imports."""
        place = f"{folder}/{path.relative_to(root).as_posix()}"
        if place in self.files:
            return
        try:
            self.files[place] = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot load {path.name}: {error.strerror}") from None
        if path.suffix == ".py":
            for name in _imported_names(self.files[place]):
                self._pack_module(root, name, folder)

    def unpack(self, folder: Path) -> None:
        """Write all the files into a folder."""
        for place, content in self.files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            (folder / place).write_bytes(content)

    def unpacked(self, launch: Launch, folder: Path) -> Launch:
        """Return the launch as it is with its files unpacked in `folder`."""

        def moved(source: str) -> str:
            return str(folder / self.places[source]) if source in self.places else source

        env = launch.env
        if (folder / _MODULES).is_dir():
            inherited = dict(env).get("PYTHONPATH", None if launch.python else os.environ.get("PYTHONPATH"))
            env = (*env, ("PYTHONPATH", os.pathsep.join(filter(None, [inherited, str(folder / _MODULES)]))))
        preload = launch.preload and ":".join(map(moved, launch.preload.split(":")))
        return replace(launch, load=tuple(map(moved, launch.load)), preload=preload, env=env)

    def unpacked_case(self, case: Case, folder: Path) -> Case:
        """Return the case as it is with its exported model unpacked in `folder`."""
        if isinstance(case, ModelCase) and case.name in self.places:
            return replace(case, name=str(folder / self.places[case.name]))
        return case


def _imported_names(source: bytes) -> Iterator[str]:
    """Yield every name in Python code's absolute imports that may be a module."""
    try:
        nodes: Iterable[ast.AST] = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # the worker that loads it says what is wrong
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
