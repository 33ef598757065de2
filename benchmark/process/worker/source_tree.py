"""Makes a worker import one version of the user's project, and tells which files it has imported.

An entry at the front of `sys.path` would not do. Editable installs bring finders that come before it, or that supply a
package's missing modules from the user's own tree. So this finder comes before all others.
"""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import torch

from benchmark.base.files import is_installed
from benchmark.base.settings import SourceTree
from benchmark.process.messages import Sources

_OWN_PACKAGES = ("benchmark", "torch")  # the worker runs on these, so they never come from the tree
_reported: set[str] = set()  # the files that `new_sources` will not return again
_unbuilt: set[str] = set()  # the compiled modules that were refused because the tree lacks them


class _TreeFinder:
    """An import finder that takes the project's modules from one source tree, and never from another version."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._root = Path(tree.root)
        self._other_root = Path(tree.other_root) if tree.other_root else None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] in (*sys.stdlib_module_names, *_OWN_PACKAGES):
            return None
        if path is None:
            return self._find_top_level(name)
        if own_folders := [folder for folder in path if self._is_in_tree(Path(folder))]:
            return self._find_submodule(name, own_folders, path)
        return None

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        """Find a top-level module in the tree's import folders.

        Failing that, if Python would take it from the other version, look in the same place in this one.
        """
        if (spec := PathFinder.find_spec(name, self._tree.import_folders)) and spec.has_location:
            return spec
        if not ((usual := self._find_as_usual(name, None)) and usual.origin and usual.has_location):
            return None
        file = Path(usual.origin).resolve()
        if self._other_root is None or not file.is_relative_to(self._other_root) or is_installed(file):
            return usual
        folder = file.parents[1 if usual.submodule_search_locations else 0]
        if self._is_in_tree(file) or not folder.is_relative_to(self._other_root):
            return usual
        if spec := PathFinder.find_spec(name, [str(self._root / folder.relative_to(self._other_root))]):
            return spec
        return self._refuse_if_compiled(usual)

    def _find_submodule(self, name: str, own_folders: list[str], path: Sequence[str]) -> ModuleSpec | None:
        """Find a module of a package in the tree. One that this version lacks must not come from another version."""
        if (spec := PathFinder.find_spec(name, own_folders)) and spec.has_location:
            return spec
        usual = self._find_as_usual(name, path) or self._find_in_other_tree(name, own_folders)
        is_in_namespace = not any(os.path.isfile(os.path.join(folder, "__init__.py")) for folder in own_folders)
        if usual and usual.has_location and self._refuse_if_compiled(usual) and not is_in_namespace:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None

    def _find_in_other_tree(self, name: str, own_folders: list[str]) -> ModuleSpec | None:
        """Find a submodule in the other version's counterparts of these folders."""
        if self._other_root is None:
            return None
        folders = [str(self._other_root / Path(folder).resolve().relative_to(self._root)) for folder in own_folders]
        return PathFinder.find_spec(name, folders)

    def _refuse_if_compiled(self, spec: ModuleSpec) -> ModuleSpec:
        """Return the spec, unless it is a compiled module: one built from other sources would time the wrong code."""
        if str(spec.origin).endswith(tuple(EXTENSION_SUFFIXES)):
            _unbuilt.add(spec.name)
            fix = "pass a --build that makes it in place" if self._tree.is_checkout else "build it in each side's tree"
            raise ModuleNotFoundError(f"No module named {spec.name!r}, which is compiled; {fix}", name=spec.name)
        return spec

    def _find_as_usual(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Return what Python would import without this finder."""
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

    def _is_in_tree(self, path: Path) -> bool:
        """Return whether a path belongs to this version of the project.

        The other version may lie inside this one's folder, and a virtual environment inside either.
        """
        path = path.resolve()
        other = self._other_root
        if other and other != self._root and other.is_relative_to(self._root) and path.is_relative_to(other):
            return False
        return path.is_relative_to(self._root) and not is_installed(path)


def enter(tree: SourceTree) -> None:
    """Make all later imports take the project's modules from this tree."""
    sys.meta_path.insert(0, _TreeFinder(tree))
    sys.path += tree.import_folders  # for namespace packages
    if tree.is_checkout:
        # Sides that shared this folder would rebuild each other's extensions in every worker.
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{tree.root}.extensions"
    _reported.update(_imported_files())


def _imported_files() -> set[str]:
    """Return the files of all imported modules, and the libraries of operators that torch has loaded."""
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)  # wakes no lazy module
    return {file for file in files if isinstance(file, str)} | set(torch.ops.loaded_libraries)


def new_sources() -> Sources:
    """Return the files that have been imported since the last call, without those of Python, torch and opperf."""
    files = _imported_files() - _reported
    _reported.update(files)
    skipped = tuple(os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in _OWN_PACKAGES)
    standard_library = sysconfig.get_path("stdlib")
    kept = set()
    for file in files:
        if not os.path.isfile(file) or file.startswith(skipped):
            continue
        if is_installed(Path(file)) or not file.startswith(standard_library):  # site-packages may lie inside that
            kept.add(os.path.realpath(file))
    return Sources(frozenset(kept), frozenset(_unbuilt))
