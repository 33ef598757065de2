"""Two versions of a project's code: where each side imports it from, and the proof that each ran its own."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from benchmark.base.errors import UsageError
from benchmark.base.files import is_code_file, is_installed
from benchmark.base.publishing import public_path
from benchmark.base.settings import Launch, SourceTree
from benchmark.base.units import plural
from benchmark.commands.shared.checkouts import package_parent
from benchmark.process.messages import Sources
from benchmark.results.views.common import some

_DIGEST_LENGTH = 12  # hex digits of a file's SHA-256 that the result keeps


def with_own_trees(a: Launch, b: Launch) -> tuple[Launch, Launch]:
    """Return the launches, each with a source tree if both load files of their own, as base/ops.py and ops.py.

    Each side then imports the modules that lie around its own file, and not the other's.
    """
    files = [
        [
            Path(source).expanduser().resolve()
            for source in own.load
            if source not in other.load and is_code_file(source)
        ]
        for own, other in ((a, b), (b, a))
    ]
    if not all(files) or a.python != b.python:
        return a, b
    roots = files[0][0].parent, files[1][0].parent
    while roots[0] != roots[1] and roots[0].name == roots[1].name:
        roots = roots[0].parent, roots[1].parent

    def tree(side: int) -> SourceTree:
        above = [folder for file in files[side] for folder in file.parents if folder.is_relative_to(roots[side])]
        folders = [
            *(file.parent for file in files[side]),
            *map(package_parent, files[side]),
            *above,
            roots[side] / "src",
        ]
        return SourceTree(str(roots[side]), tuple(dict.fromkeys(map(str, folders))), str(roots[1 - side]))

    return replace(a, tree=tree(0)), replace(b, tree=tree(1))


class Versions:
    """The source files that the two sides have imported so far, with a digest of each. Side 0 is A, and side 1 is B."""

    def __init__(self, trees: Sequence[SourceTree], sources: Sequence[Sources]) -> None:
        self._trees, self._sources = trees, sources
        self._roots = [Path(tree.root) for tree in trees]
        self._files = [set(map(Path, side.files)) for side in sources]
        self._shared = self._files[0] & self._files[1]
        self.digests = [
            {self._name(file, side): _digest(file) for file in sorted(files) if not is_installed(file)}
            for side, files in enumerate(self._files)
        ]

    def _name(self, file: Path, side: int) -> str:
        """Return what the result calls a file: its path within the side's tree, else a path that is fit to publish."""
        return str(file.relative_to(self._roots[side])) if self._is_own(file, side) else public_path(str(file))

    def _is_own(self, file: Path, side: int) -> bool:
        """Return whether a file lies in this side's tree, and only this side has imported it."""
        return file.is_relative_to(self._roots[side]) and file not in self._shared and not is_installed(file)

    def note(self) -> str:
        """Say which of the imported files differ between the sides."""
        digests_a, digests_b = self.digests
        changed = [name for name in {**digests_a, **digests_b} if digests_a.get(name) != digests_b.get(name)]
        imported = plural(len({**digests_a, **digests_b}), "source file")
        if not changed:
            return f"The sides imported {imported}, with the same contents. Files of data may still differ."
        return f"Of the {imported} that the sides imported, these differ: {some(changed)}."

    def require_own_code(self, has_run: bool, differ_otherwise: bool) -> None:
        """Refuse sides that should run two versions, and do not.

        Until the cases have run, more may be imported. Equal code is no fault if the sides `differ_otherwise`, as two
        calls do.
        """
        if problem := next(self._problems(has_run and not differ_otherwise), None):
            raise UsageError(problem)

    def _problems(self, is_complete: bool) -> Iterator[str]:
        """Yield each sign that a side has not run its own version. `is_complete` says that all imports are known."""
        is_base = self._trees[0].is_checkout
        fix = "pass a --build that makes it in place" if is_base else "build it in each side's tree"
        for name in sorted(self._sources[0].unbuilt | self._sources[1].unbuilt):
            yield f"{name} is compiled, and a side has no version of its own; {fix}"
        for side, files in enumerate(self._files):
            for file in sorted(file for file in files if not self._is_own(file, side)):
                if place := self._changed_twin_of(file):
                    install = "install the project with pip install -e, or not at all"
                    yield f"{place} differs between the sides, but {'AB'[side]} ran another copy of it; {install}"
                elif is_base and file.suffix != ".py" and self._is_in_working_tree(file):
                    yield f"both sides would run {public_path(str(file))} from your working tree; {fix}"
        if not is_complete:
            return
        if not any(self._is_own(file, 0) for file in self._files[0]):
            names = some([*self.digests[0]]) or "none of the project's"
            yield f"both sides ran the same source files ({names}), so there is nothing to compare"
        borrowed = [file for file in self._shared if file.is_relative_to(self._roots[1]) and not is_installed(file)]
        if borrowed and not is_base and self._roots[0] != self._roots[1] and self.digests[0] == self.digests[1]:
            name = public_path(str(min(borrowed)))
            yield f"both sides ran {name}, and their own files are equal; give side A a whole copy of the project"

    def _is_in_working_tree(self, file: Path) -> bool:
        """Return whether a file is the user's own, and not a checkout's copy or an installed one."""
        return file.is_relative_to(str(self._trees[0].other_root)) and not is_installed(file)

    def _changed_twin_of(self, file: Path) -> Path | None:
        """Return where the trees hold two unlike versions of a module that was imported from elsewhere."""
        if self._trees[0].is_checkout and self._is_in_working_tree(file):
            places = [file.relative_to(str(self._trees[0].other_root))]
        else:
            module = file.relative_to(package_parent(file))
            places = [folder / module for folder in self._shallow_folders] if len(module.parts) > 1 else []
        for place in places:
            file_a, file_b = (root / place for root in self._roots)
            if os.path.isfile(file_a) and os.path.isfile(file_b) and _digest(file_a) != _digest(file_b):
                return place
        return None

    @cached_property
    def _shallow_folders(self) -> list[Path]:
        """The folders of A's tree, to a depth of three, that hold a top-level package."""
        parents = {
            package_parent(file)
            for depth in ("*/", "*/*/", "*/*/*/")
            for file in self._roots[0].glob(f"{depth}__init__.py")
        }
        return [folder.relative_to(self._roots[0]) for folder in parents if folder.is_relative_to(self._roots[0])]


def _digest(file: Path) -> str:
    """Return a short hash of a file's contents."""
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except OSError:
        return "unreadable"
