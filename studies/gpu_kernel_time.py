"""On a CUDA GPU: `op_us` against the kernel time that torch.profiler reports, and its cost against Triton's do_bench.

python studies/gpu_kernel_time.py

The targets are a ratio within 10% on the shortest kernel, in a fifth of do_bench's time.
"""

import statistics
import sys
import time

import torch
from peers import subject

from benchmark.core.messages import MARKER
from benchmark.dumps.windows import split_windows
from benchmark.execute.profiles import PROFILED_CALLS
from benchmark.execute.sampling import Rounds
from benchmark.worker import profiling

CASES = [f"{op}(T([{n}]))" for op in ("relu", "tanh") for n in (16, 2**20, 2**26)]
PEER_CALLS = 50


def compare(text: str, direction: str) -> None:
    from triton.testing import do_bench

    case = subject(text, "cuda")
    case.open(direction)
    workload = case.workload
    profiling.trace(workload, 1)  # the profiler's first start takes seconds, once in a process

    start, rounds = time.perf_counter(), []
    for _ in range(Rounds().count):
        windows = split_windows(profiling.trace(workload, PROFILED_CALLS).records, MARKER)
        rounds.append(statistics.median(window.device_us for window in windows[1:]))
    ours, our_seconds = statistics.median(rounds), time.perf_counter() - start

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        workload.time(PEER_CALLS)
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    peer = sum(event.device_time for event in kernels) / PEER_CALLS

    start = time.perf_counter()
    do_bench(workload.call)
    share = our_seconds / (time.perf_counter() - start)
    print(f"| `{text}` | {direction} | {ours:.2f} | {peer:.2f} | {ours / peer:.3f} | {share:.2f} |")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this study needs a CUDA GPU")
    print("| case | pass | op_us | profiler | ratio | time over do_bench's |\n|---|---|--:|--:|--:|--:|")
    for text in CASES:
        for direction in ("forward", "backward"):
            compare(text, direction)
