"""The build cache, with a script standing in for the compiler."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmark.base.errors import Unsupported
from benchmark.kernels import _build

pytestmark = pytest.mark.slow


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Writes its output in two halves and runs the commands in `between` in the middle."""
    script = tmp_path / "cxx"
    script.write_text(
        f'#!/bin/sh\ncd "{tmp_path}"\nfor out; do :; done\necho >> runs\n'
        'printf half > "$out"\n. ./between\nprintf -- -whole >> "$out"\n'
    )
    script.chmod(0o755)
    (tmp_path / "between").touch()
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("OPPERF_CACHE_DIR", str(tmp_path / "a cache"))
    return script


def runs(compiler):
    return len(compiler.with_name("runs").read_text())


def test_callers_that_start_together_share_one_whole_build(compiler):
    compiler.with_name("between").write_text("sleep 0.2")
    with ThreadPoolExecutor(4) as pool:  # the lock is one of open files, so threads contend as processes do
        assert list(pool.map(lambda _: _build.library().read_text(), range(4))) == ["half-whole"] * 4
    assert _build.library().read_text() == "half-whole"
    assert runs(compiler) == 1


def test_a_process_killed_in_mid_build_leaves_nothing_in_the_way(compiler):
    compiler.with_name("between").write_text("kill -9 $PPID; exit")
    killed = subprocess.run([sys.executable, "-c", "from benchmark.kernels import _build; _build.library()"])
    assert killed.returncode == -signal.SIGKILL
    compiler.with_name("between").write_text("")
    library = _build.library()
    assert library.read_text() == "half-whole"
    assert list(compiler.parent.rglob("*.so")) == [library]


@pytest.mark.parametrize("changed", ["source", "torch", "python", "compiler", "flags", "cpu"])
def test_whatever_shapes_the_library_gets_its_own_build(compiler, tmp_path, monkeypatch, changed):
    before = _build.library()
    monkeypatch.setattr(_build, "SOURCES", shutil.copytree(_build.SOURCES, tmp_path / "moved"))
    assert _build.library() == before
    {
        "source": lambda: (_build.SOURCES / "simd.h").write_text("// changed"),
        "torch": lambda: monkeypatch.setattr(torch.version, "git_version", "another"),
        "python": lambda: monkeypatch.setattr(_build, "EXTENSION_SUFFIXES", [".cpython-399.so"]),
        "compiler": lambda: os.utime(compiler, (1, 1)),
        "flags": lambda: monkeypatch.setenv("CXX", f"{compiler} -g"),
        "cpu": lambda: monkeypatch.setattr(_build, "_cpu", lambda: ["flags: sse2"]),
    }[changed]()
    assert _build.library() != before
    assert runs(compiler) == 2


def test_the_cache_follows_xdg_and_then_home(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _build.library().is_relative_to(tmp_path / "a cache")
    monkeypatch.delenv("OPPERF_CACHE_DIR")
    assert _build.library().is_relative_to(tmp_path / "xdg/opperf")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert _build.library().is_relative_to(tmp_path / ".cache/opperf")


def test_a_failed_build_gives_its_first_error_and_is_not_kept(compiler):
    compiler.with_name("between").write_text("echo 'In file x:\nx.h:1: error: no <bit>' >&2; exit 1")
    with pytest.raises(Unsupported, match=r"\(x.h:1: error: no <bit>\); see .*build.log"):
        _build.library()
    assert not list(compiler.parent.rglob("*.so"))
    assert "In file x:" in next(compiler.parent.rglob("build.log")).read_text()


@pytest.mark.parametrize(
    ("cxx", "message"), [("", "install g.. or clang"), ("absent++", "not a program"), ("'g++", "not a program")]
)
def test_no_compiler_is_unsupported(tmp_path, monkeypatch, cxx, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(Unsupported, match=message):
        _build.library()


def test_no_python_headers_is_unsupported(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(_build.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(Unsupported, match="install python3-dev"):
        _build.library()


def test_a_cache_that_cannot_be_written_is_unsupported(compiler, monkeypatch):
    monkeypatch.setenv("OPPERF_CACHE_DIR", str(compiler))
    with pytest.raises(Unsupported, match="set OPPERF_CACHE_DIR"):
        _build.library()


def test_a_library_that_does_not_load_is_unsupported(compiler):
    with pytest.raises(Unsupported, match=r"cannot load .* to rebuild"):
        _build.import_module()
