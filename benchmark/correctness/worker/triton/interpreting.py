"""Sets Triton's interpreter up as soon as any code imports Triton, if TRITON_INTERPRET asks for it."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

launches = 0  # of kernels, in this process
has_made_pointers = False  # a kernel has made a pointer from an integer


def prepare() -> None:
    """Set the interpreter up now if Triton is imported, and otherwise once it is. Most workers never import it."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    if "triton" in sys.modules:
        _set_up()
    else:
        sys.meta_path.insert(0, _AfterImport())


def _count_launch() -> None:
    global launches
    launches += 1


def _note_pointer() -> None:
    global has_made_pointers
    has_made_pointers = True


def _set_up() -> None:
    """Add the checks of addresses to the interpreter, and what it lacks of a GPU."""
    from benchmark.correctness.worker.triton import addresses, stand_ins

    addresses.install(_count_launch, _note_pointer)
    stand_ins.install()


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that leaves finding Triton to the other finders, and sets the interpreter up after it loads."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # the caller may only have asked whether it exists
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_set_up(module: ModuleType) -> None:
                execute(module)
                _set_up()

            vars(spec.loader)["exec_module"] = execute_and_set_up
        return spec
