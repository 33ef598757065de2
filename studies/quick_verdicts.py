"""How quick and how right `ab(isolate=False)` is, against `do_bench` and torch's Timer on each side in turn.

    python studies/quick_verdicts.py [--trials N]

A trial takes one of ten operators at a random size, on one thread. Its sides are two functions that each make 20 calls
of it, or for a planted 5% B makes 21. A third kind of trial has a single call on each side. Timer gets 0.125 s a side,
as `do_bench` takes.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import benchmark

OPERATORS = (
    *(torch.relu, torch.tanh, torch.exp, torch.sum, F.gelu, F.silu),
    *(lambda x: x.softmax(-1), lambda x: x * x, lambda x: x @ x.T, lambda x: F.layer_norm(x, x.shape[-1:])),
)
KINDS = {"identical, one call": (1, 1), "identical, 20 calls": (20, 20), "planted 5%": (20, 21)}
THRESHOLD = 0.03


def repeated(operator: Callable, count: int) -> Callable:
    """Return a function with code of its own, as two that a user has written have."""
    scope = {"operator": operator}
    exec("def side(x):\n" + "    operator(x)\n" * (count - 1) + "    return operator(x)", scope)
    return scope["side"]


def by_timer(function: Callable, x: torch.Tensor) -> float:
    return Timer("f(x)", globals={"f": function, "x": x}).blocked_autorange(min_run_time=0.125).median


def by_do_bench(function: Callable, x: torch.Tensor) -> float:
    return benchmark.do_bench(lambda: function(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=60, help="of each kind")
    trials, draw = parser.parse_args().trials, random.Random(0)
    torch.set_num_threads(1)
    start = time.perf_counter()
    benchmark.ab(torch.neg, torch.negative, args=(torch.rand(4),), isolate=False)
    print(f"The first verdict of a process takes {time.perf_counter() - start:.2f} s.\n")
    found = defaultdict(list)
    for _ in range(trials):
        for kind, counts in KINDS.items():
            operator, side = draw.choice(OPERATORS), round(2 ** draw.uniform(2, 9 if counts[0] == 1 else 7))
            x, (a, b) = torch.rand(side, side) * 2 - 1, (repeated(operator, count) for count in counts)
            start = time.perf_counter()
            (row,) = benchmark.ab(a, b, args=(x,), isolate=False, threshold=THRESHOLD).rows
            found[kind, "ab"].append((row["ratio"] or 0, row["verdict"], time.perf_counter() - start))
            for name, timer in (("do_bench", by_do_bench), ("Timer", by_timer)):
                start = time.perf_counter()
                ratio = 1 / (timer(a, x) / timer(b, x))
                verdict = "slower" if ratio > 1 + THRESHOLD else "faster" if ratio < 1 / (1 + THRESHOLD) else "same"
                found[kind, name].append((ratio, verdict, time.perf_counter() - start))
    print("| trials | method | within 1% | error, 95th percentile | slower | faster | seconds: median, 95th |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for (kind, name), results in found.items():
        ratios, verdicts, seconds = zip(*results, strict=True)
        errors = [abs(ratio * KINDS[kind][0] / KINDS[kind][1] - 1) for ratio in ratios]
        cells = [kind, name, f"{sum(error <= 0.01 for error in errors)} of {trials}"]
        cells += [f"{statistics.quantiles(errors, n=20)[-1]:.2%}", verdicts.count("slower"), verdicts.count("faster")]
        cells += [f"{statistics.median(seconds):.2f}, {statistics.quantiles(seconds, n=20)[-1]:.2f}"]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
