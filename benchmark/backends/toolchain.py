"""Identifies the compilers that Inductor and AOTInductor call, and explains it when one is missing."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from typing import Any

import torch

from benchmark.backends import store
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.worker import torch_private
from benchmark.kernels import _build


def missing_compiler(error: BaseException) -> Unsupported | None:
    """Return the reason to skip a case if Inductor failed for want of a compiler or its headers, else None."""
    error = getattr(error, "inner_exception", error)
    kind = type(error).__name__
    if kind == "InvalidCxxCompiler":
        return Unsupported("Inductor needs a C++ compiler; install g++, or set CXX")
    if kind in ("TritonMissing", "GPUTooOldForTriton"):
        return Unsupported(f"Inductor needs Triton on this device ({one_line(error, 120)}); pip install triton")
    if kind == "CppCompileError" and "Python.h: No such file" in str(error):
        return Unsupported("Inductor needs Python.h; install python3-dev or its like")
    return None


def identity() -> tuple[Any, ...]:
    """Return what decides whether compiled code suits this process: its torch, Python, compiler and CPU."""
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    program = compiler and (os.path.realpath(compiler), os.path.getmtime(compiler))
    return str(torch.__version__), torch.version.git_version, sys.prefix, program, _build._cpu()


@functools.cache
def remember_probes() -> None:
    """Patch Inductor so that it remembers on disk which of its probes for instruction sets have passed.

    It would otherwise try each instruction set in a new Python, in every process, which takes seconds.
    """
    probe = torch_private.VecISA.check_build

    def check_build(self: Any, code: str) -> bool:
        mark = store.path_for("probes", (identity(), self.build_arch_flags(), code), ".ok")
        if mark.exists():
            return True
        if passed := probe(self, code):
            mark.touch()
        return passed

    torch_private.VecISA.check_build = check_build
