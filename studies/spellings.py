"""Does an expression take as long as the same functions nested, and how soon does a notebook answer?

    python studies/spellings.py

Each pair is set against each other by `ab` on one thread, and by `timeit` in alternating slices. Where the two agree on
a difference, it is torch's own. The notebook is a real kernel.
"""

import statistics
import time
import timeit

import torch
from jupyter_client.manager import start_new_kernel

import benchmark

PAIRS = {
    "(x * y).sum(-1)": "sum(mul(x, y), -1)",
    "x @ y": "matmul(x, y)",
    "x.abs().sqrt() + y": "add(sqrt(abs(x)), y)",
    "x.softmax(-1)": "softmax(x, -1)",
    "x.t().contiguous()": "contiguous(t(x))",
}
SIZES = (4, 256, 1024)


def by_timeit(typed: str, nested: str, size: int) -> float:
    """Return the median ratio of the typed form's time to the nested one's. Each goes first in half of the pairs."""
    names = {name: getattr(torch, name) for name in ("sum", "mul", "matmul", "add", "sqrt", "abs", "softmax", "t")}
    names |= {"contiguous": torch.Tensor.contiguous, "x": torch.rand(size, size) - 0.5, "y": torch.rand(size)}
    timers = [timeit.Timer(text, globals=names) for text in (nested, typed)]
    number = max(int(2e-4 / (timers[0].timeit(20) / 20)), 1)
    ratios = []
    with torch.no_grad():
        for pair in range(400):
            order = timers[::-1] if pair % 2 else timers
            seconds = {timer: timer.timeit(number) for timer in order}
            ratios.append(seconds[timers[1]] / seconds[timers[0]])
    return statistics.median(ratios)


def expressions() -> None:
    """Print each expression's time over that of its nested form."""
    torch.set_num_threads(1)
    print("| typed | n | time | over nested (95% interval) | the same by timeit |\n|---|--:|--:|--:|--:|")
    for typed, nested in PAIRS.items():
        lets = {"x": "T([n, n])", "y": "T([n])"} if "y" in typed.replace("sqrt", "") else {"x": "T([n, n])"}
        for row in benchmark.ab(nested, typed, let=lets, sweep={"n": SIZES}, passes="forward", threads=1).rows:
            size, (low, high) = row["sweep"]["n"], row["interval"]
            ratio = f"{row['ratio']:.3f} ({low:.3f} to {high:.3f})"
            print(f"| `{typed}` | {size} | {row['b_us']:.3g} µs | {ratio} | {by_timeit(typed, nested, size):.3f} |")


def notebook() -> None:
    """Print how long a notebook waits for its first `%opperf`, and for later ones beside `%timeit`."""
    manager, client = start_new_kernel()

    def seconds(code: str) -> float:
        start = time.perf_counter()
        reply = client.execute_interactive(code, output_hook=lambda message: None, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return time.perf_counter() - start

    try:
        seconds("%load_ext benchmark\nimport torch\nx, y = torch.rand(64, 64, requires_grad=True), torch.rand(64)")
        print(f"\nfirst %opperf: {seconds('%opperf (x * y).sum(-1)'):.2f} s")
        later = [[seconds(f"%{magic} (x * y).sum(-1)") for magic in ("opperf", "timeit")] for _ in range(10)]
        for magic, times in zip(("opperf", "timeit"), zip(*later, strict=True), strict=True):
            print(f"ten more of %{magic}: median {statistics.median(times):.2f} s, most {max(times):.2f} s")
    finally:
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    expressions()
    notebook()
