"""Confirms, without `verify`, the faults that it reports in unchanged kernels of the held-out half.

    python studies/verify_mutants/confirming.py FOLDER

An overflow is shown on three rows that lie 2^30 elements apart, in memory that is mapped and hardly touched.
"""

import mmap
import os
import runpy
import sys

os.environ["TRITON_INTERPRET"] = "1"
import torch

_NO_RESERVE = 0x4000


def far_apart(rows):
    memory = mmap.mmap(-1, 4 * (2**32 + 64), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(memory, dtype=torch.float32).as_strided((3, 64), (2**30, 1), 2**31).copy_(rows)


def kernel(name):
    from triton.runtime.interpreter import GridExecutor

    GridExecutor._restore_args_dev = lambda *_: None  # it would copy all of that memory onto itself
    return runpy.run_path(f"{sys.argv[1]}/{name}/original.py")


if __name__ == "__main__":
    x, weight, bias = torch.randn(3, 64), torch.randn(64), torch.randn(64)
    softmax, result = kernel("tutorial_softmax")["softmax_kernel"], torch.empty(3, 64)
    softmax[(3,)](result, far_apart(x), 2**30, 64, 3, 64, 64, 2)
    print("softmax, each row's error:", (result - x.softmax(-1)).abs().amax(1))
    norm, results = kernel("tutorial_layer_norm")["_layer_norm_fwd_fused"], far_apart(torch.zeros(3, 64))
    norm[(3,)](far_apart(x), results, weight, bias, torch.empty(3), torch.empty(3), 2**30, 64, 1e-5, 64)
    print("layer_norm, each row's error:", (results - torch.layer_norm(x, [64], weight, bias)).abs().amax(1))
    nan = torch.full((1, 1), torch.nan)
    print("relu_squared of NaN:", kernel("liger_relu_squared")["candidate"](nan), "and in torch", nan.relu().square())
