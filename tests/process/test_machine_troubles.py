"""What a worker does where a GPU, a toolkit or a build is in trouble."""

import os
import subprocess
import sys

import pytest
import torch

from benchmark.base.errors import UsageError
from benchmark.process.worker import devices, extensions
from benchmark.process.worker.failures import classify

BUILD = """
import sys, time
from torch.utils.file_baton import FileBaton
from benchmark.process.worker import extensions
extensions.lock_builds_until_exit()
print(FileBaton(sys.argv[1] + "/lock").try_acquire(), flush=True)
time.sleep(float(sys.argv[2]))
"""


def raising(message):
    def function(*args):
        raise RuntimeError(message)

    return function


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("CUDA_HOME environment variable is not set. Please set it to your CUDA install root.", "no CUDA toolkit"),
        ("Error building extension 'x': /bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "no CUDA toolkit"),
        ("cuDNN version incompatibility: PyTorch was compiled against (9, 1, 0)", "LD_LIBRARY_PATH"),
    ],
)
def test_what_the_machine_lacks_is_no_fault_of_the_call(message, advice):
    failure = classify(RuntimeError(message))
    assert failure.status == "skipped" and advice in failure.reason


def test_a_mismatched_cudnn_is_recorded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", raising("cuDNN version incompatibility: ..."))
    assert "LD_LIBRARY_PATH" in devices._cudnn()["cudnn_problem"]


def test_a_gpu_in_exclusive_mode_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", raising("CUDA error: CUDA-capable device(s) is/are busy or unavailable"))
    with pytest.raises(UsageError, match="exclusive-process mode"):
        devices.Accelerator("cuda").start()


def test_the_events_of_mps_are_never_used():
    assert devices.Accelerator("mps").event() is None


@pytest.mark.slow
def test_a_killed_build_leaves_no_lock(tmp_path):
    with subprocess.Popen([sys.executable, "-c", BUILD, tmp_path, "600"], stdout=subprocess.PIPE, text=True) as build:
        assert build.stdout.readline() == "True\n"
        build.kill()
    assert not list(tmp_path.iterdir())
    assert subprocess.check_output([sys.executable, "-c", BUILD, tmp_path, "0"], text=True, timeout=120) == "True\n"


def test_each_solution_builds_in_a_folder_of_its_own(monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "the user's")
    folders = {os.environ["TORCH_EXTENSIONS_DIR"]}
    for solution in ("a/kernel.py", "b/kernel.py", "a/kernel.py"):
        extensions.build_apart(solution)
        folders.add(os.environ["TORCH_EXTENSIONS_DIR"])
    assert len(folders) == 3
