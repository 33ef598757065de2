"""The loops on instruction sets other than this CPU's. Arm needs a cross-compiler, and QEMU to run."""

import math
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from benchmark.kernels import _build, plain

ROWS, COLS = 35, 149

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles from x86-64")]


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def compile_loops(compiler, *flags):
    command = [need(compiler), "-std=c++20", "-O2", "-ffp-contract=off", f"-DROWS={ROWS}", f"-DCOLS={COLS}", *flags]
    command += [f"-I{_build.SOURCES}", Path(__file__).with_name("loops.cpp")]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("compiler", "arch", "instructions"),
    [
        ("g++", "x86-64-v4", [rf"{name}\s.*%zmm" for name in (r"vfmadd\d+ps", r"vfmadd\d+pd", "vdivps", "vcvtps2ph")]),
        ("aarch64-linux-gnu-g++", "armv8-a", [r"fmla\s.*\.4s", r"fmla\s.*\.2d", r"fdiv\s.*\.4s", r"fcvtn\s.*\.4s"]),
    ],
    ids=["avx512", "arm"],
)
def test_the_loops_use_whole_vectors(compiler, arch, instructions):
    assembly = compile_loops(compiler, f"-march={arch}", "-S", "-o", "-")
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []
    assert not re.search(r"comis[sd]|fcmpe?\s", assembly), "a comparison was split into scalars"


@pytest.mark.parametrize(
    ("compiler", "flag", "emulator"),
    [("g++", "-march=x86-64", None), ("aarch64-linux-gnu-g++", "-static", "qemu-aarch64")],
    ids=["sse2", "arm"],
)
def test_the_loops_give_torchs_results(tmp_path, compiler, flag, emulator):
    command = [need(emulator), tmp_path / "loops"] if emulator else [tmp_path / "loops"]
    compile_loops(compiler, flag, "-o", tmp_path / "loops")
    torch.manual_seed(0)
    x = torch.randn(1, ROWS, COLS) * (torch.randn(1, ROWS, COLS) * 5).exp()
    x[0, 0, :7] = torch.tensor([0, -0.0, 1e-40, 3e38, math.inf, -math.inf, math.nan])
    output = subprocess.run(command, input=x.numpy().tobytes(), stdout=subprocess.PIPE, check=True).stdout
    gradient = torch.autograd.functional.vjp(plain.signed_log1p, x, x)[1]
    forward = [(plain.signed_log1p(x), 3), (plain.signed_log1p(x.double()), 3)]
    for expected, ulp in [*forward, (gradient, 0), (plain.stick(x), 0), (x.half().float(), 0)]:
        actual = torch.frombuffer(bytearray(output[: expected.nbytes]), dtype=expected.dtype).view(expected.shape)
        output = output[expected.nbytes :]
        torch.testing.assert_close(actual, expected, rtol=ulp * torch.finfo(actual.dtype).eps, atol=0, equal_nan=True)
