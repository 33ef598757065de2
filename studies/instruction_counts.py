"""Whether counts of instructions repeat, find a small change, and are quick.

python studies/instruction_counts.py count FILE [--load]    the quick preset, alone or beside two spinning processes
python studies/instruction_counts.py repeat FILE FILE       how far two of those differ
python studies/instruction_counts.py planted FOLDER         100 calls of an operator against 101, in saved runs
python studies/instruction_counts.py duration               100 small cases, over one import of torch
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from other_work import SPINNING, beside

import benchmark
from benchmark.analysis.stats import percentile

PLANTED = str(Path(__file__).with_name("planted.py"))
_OPERATORS = ("relu", "tanh", "neg", "exp", "sum", "abs", "sigmoid", "clone", "mean", "sin")


def count(file: Path, load: bool) -> None:
    with beside(SPINNING, 2 * load):
        benchmark.run(preset="quick", metric="instructions", runs=2, profiler="python", output=file, force=True)


def repeat(a: Path, b: Path) -> None:
    rows = [row for row in benchmark.compare(a, b, metric="instructions").rows if row["a"] and row["b"]]
    errors = [abs(row["ratio"] - 1) for row in rows if row["ratio"]]
    within = sum(error <= 0.005 for error in errors)
    print(f"{within} of {len(rows)} passes ({within / len(rows):.1%}) within 0.5%; {len(errors)} have two counts")
    print(", ".join(f"{share}th percentile {percentile(errors, share):.3%}" for share in (50, 95, 99)))
    for row in sorted(rows, key=lambda row: -abs((row["ratio"] or 2) - 1))[:20]:
        print(row["case"], row["pass"], row["ratio"] or row["reason"], *row["explanation"][:1], sep=" | ")


def planted(folder: Path) -> None:
    """Each side is a run of its own, and the second takes its cases in another order."""
    shapes = [(name, size) for size in range(16, 176, 16) for name in _OPERATORS]
    results = []
    for calls, order in ((100, 1), (101, -1)):
        texts = [f"planted.times('{name}', {calls}, T([{size}]))" for name, size in shapes[::order]]
        result = benchmark.run(texts, load=PLANTED, passes="forward", metric="instructions", runs=2, profiler="python")
        for row in result.rows:
            row["case"] = row["case"].replace(f", {calls}, ", ", 100, ")
        result.save(folder / f"planted-{calls}.json", force=True)
        results.append(result)
    rows = benchmark.compare(*results, metric="instructions").rows
    ratios = [row["ratio"] for row in rows]
    print(f"{sum(row['verdict'] == 'slower' for row in rows)} of {len(rows)} found, as {min(ratios)} to {max(ratios)}")


def seconds(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return time.perf_counter() - start


def duration() -> None:
    calls = [f"{name}(T([{size}, 64]))" for size in range(8, 88, 8) for name in _OPERATORS]
    ours = seconds("-m", "benchmark.opperf", "run", *calls, "--metric", "instructions")
    peer = seconds("-c", "import torch")
    print(f"{len(calls)} cases, timed and counted in both passes: {ours:.0f} s, {ours / peer:.0f} times import torch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["count", "repeat", "planted", "duration"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--load", action="store_true")
    options = parser.parse_args()
    if options.part == "count":
        count(options.paths[0], options.load)
    else:
        {"repeat": repeat, "planted": planted, "duration": duration}[options.part](*options.paths)
