"""Compiles csrc/ on first use, for this torch, Python and CPU, and keeps the result."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import torch

from benchmark.base.errors import Unsupported, one_line
from benchmark.base.files import cache_folder

SOURCES = Path(__file__).with_name("csrc")
_MODULE = "opperf_kernels"
_TORCH = Path(torch.__file__).parent

# The lines of /proc/cpuinfo that decide what "native" means to a compiler, on x86, Arm, POWER, IBM Z and RISC-V.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "features", "cpu implementer", "cpu part", "cpu", "isa"}


def import_module() -> ModuleType:
    """Load the library, which registers the operators, and return it as a module. A process may do so only once."""
    path = library()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise Unsupported(
            f"cannot load the native kernels: {one_line(error)}; delete {path.parent} to rebuild them, "
            "or set OPPERF_CACHE_DIR to a folder that may hold programs"
        ) from None


def library() -> Path:
    """Return the path of the compiled library, and build it first unless it is in the cache."""
    if sys.platform == "win32":
        raise Unsupported("the native kernels do not build on Windows; use WSL")
    compiler = _compiler()
    folder = cache_folder() / "kernels" / _cache_key(compiler)
    target = folder / f"{_MODULE}.so"
    try:
        if not target.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder / "lock"):
                if not target.exists():
                    _compile(compiler, target)
    except OSError as error:
        raise Unsupported(
            f"cannot build the native kernels in {folder}: {error.strerror}; set OPPERF_CACHE_DIR to a writable folder"
        ) from None
    return target


def _compiler() -> list[str]:
    """Return the compiler's command: $CXX, which may hold a launcher and flags, or else a usual one on the PATH."""
    if chosen := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):  # unbalanced quotes
            name, *rest = shlex.split(chosen)
            if program := shutil.which(name):
                return [program, *rest]
        raise Unsupported(f"CXX is {chosen!r}, which is not a program; unset it, or set it to g++ or clang++")
    for name in ("g++", "c++", "clang++"):
        if program := shutil.which(name):
            return [program]
    raise Unsupported("the native kernels need a C++20 compiler; install g++ or clang++, or set CXX")


def _cache_key(compiler: list[str]) -> str:
    """Return a digest of all that shapes the library. It starts no process, so that a cached build loads quickly."""
    programs = [os.path.realpath(program) for word in compiler if (program := shutil.which(word))]
    facts = (
        [(path.name, path.read_bytes()) for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")],
        (str(torch.__version__), torch.version.git_version),
        EXTENSION_SUFFIXES[0],
        (compiler[1:], [(path, os.path.getsize(path), os.path.getmtime(path)) for path in programs]),
        _flags(),
        _cpu(),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _cpu() -> list[str]:
    """Return lines that identify the CPU and its features, which decide what `-march=native` produces."""
    lines = [platform.machine()]
    try:
        with open("/proc/cpuinfo") as file:
            for line in file:
                if not line.strip():
                    break  # the first core speaks for all, and reading hundreds is slow
                if line.partition(":")[0].strip().lower() in _CPU_FIELDS:
                    lines.append(line)
    except OSError:
        lines.append(platform.node())  # features unknown: share the build with no other machine
    return lines


def _flags() -> list[str]:
    """Return the compiler's flags for this platform."""
    native = "-mcpu=native" if platform.machine().startswith(("arm64", "ppc")) else "-march=native"
    flags = ["-std=c++20", "-O2", native, "-ffp-contract=off", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-w"]
    return [*flags, "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else flags


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock on a file within the block, so that several processes do not build the same library.

    The system drops the lock when its holder dies, so it is never stale.
    """
    import fcntl

    with path.open("a") as file:
        with contextlib.suppress(OSError):  # on a file system without locks each process builds, which is safe
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _compile(compiler: list[str], target: Path) -> None:
    """Compile the sources into `target`, which appears whole or not at all. The output goes to build.log beside it."""
    python_headers = sysconfig.get_path("include")
    if not Path(python_headers, "Python.h").exists():
        raise Unsupported(f"the native kernels need Python.h in {python_headers}; install python3-dev or its like")
    # The compiler of a killed process may still be writing, so each attempt has a name of its own.
    draft = target.with_name(f"draft-{os.urandom(6).hex()}.so")
    command = [*compiler, *_flags(), f"-I{_TORCH / 'include'}", f"-I{python_headers}", str(SOURCES / "module.cpp")]
    command += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", str(draft)]
    log = target.with_name("build.log")
    try:
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Unsupported(f"cannot run {compiler[0]}: {error.strerror}; set CXX to g++ or clang++") from None
        log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}", encoding="utf-8")
        if done.returncode or not draft.exists():
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            reason = one_line(next(errors, f"exit status {done.returncode}"), 200)
            raise Unsupported(
                f"the native kernels did not compile ({reason}); see {log}, or set CXX to a C++20 compiler"
            )
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    for abandoned in target.parent.glob("draft-*.so"):
        abandoned.unlink(missing_ok=True)
