"""Shows in plain PyTorch that a mutant differs from its original. Each runs in a process that may crash."""

import importlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import kernels

_DRAWS = 6
_DIFFERENT = 1e-3  # of the largest value


def differing(kernel: str, folder: Path, names: list[str], most: int) -> list[str]:
    words = [sys.executable, __file__, kernel, str(folder), str(most), *names]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def _answers(module, kernel, seed):
    """Draw 0 has the given sizes."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    rows, width = (draw.randint(1, 9), draw.choice([draw.randint(2, 40), draw.randint(40, 700)])) if seed else (4, 64)
    scale, offset = (10 ** draw.uniform(-2, 1.5), draw.choice([0, 0, -3, 3])) if seed else (1, 0)
    inputs = kernel.draw(lambda *shape: (torch.randn(*shape) + offset) * scale, rows, width)
    leaves = [one.requires_grad_() for one in inputs if one.is_floating_point()]
    result = module.candidate(*inputs)
    found = [result.detach().clone()]
    if result.requires_grad:
        found += torch.autograd.grad(result, leaves, torch.randn_like(result), materialize_grads=True)
    return found


def _is_different(ours, theirs):
    return any(
        not torch.allclose(one, other, rtol=0, atol=_DIFFERENT * float(one.abs().max()) + 1e-6, equal_nan=True)
        for one, other in zip(ours, theirs, strict=True)
    )


def _differs(name, kernel, wanted):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.alarm(20)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        module = importlib.import_module(name)
        os._exit(not any(_is_different(one, _answers(module, kernel, seed)) for seed, one in enumerate(wanted)))
    finally:
        os._exit(1)


if __name__ == "__main__":
    import warnings

    import torch

    from benchmark.correctness.worker.triton import stand_ins  # only so that the kernels run at all without a GPU

    stand_ins.install()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    kernel = next(one for one in kernels.KERNELS if one.name == sys.argv[1])
    sys.path.insert(0, sys.argv[2])
    wanted = [_answers(importlib.import_module("original"), kernel, seed) for seed in range(_DRAWS)]
    chosen = (name for name in sys.argv[4:] if _differs(name, kernel, wanted))
    print(*(name for _, name in zip(range(int(sys.argv[3])), chosen, strict=False)))
