"""Whether `opperf model SCRIPT` tells the truth: its parts of a step, against a plain run of the same script.

python studies/training_scripts.py 'examples/dcgan/main.py --dataset fake' 'examples/imagenet/main.py --dummy -b 4'

Each argument is a script with its own arguments, and runs in the script's folder. The plain run uses nothing of opperf:
it reads a clock around `Tensor.backward` and each optimizer's step, and is killed after --seconds, so give it a copy of
the script whose checkpoints do not matter. Its step is the median time between two steps of the last optimizer, or else
between two backward passes. Its backward includes the Python between its operators, which opperf lists apart, and its
optimizer lacks clipping and hand-written updates.
"""

import argparse
import itertools
import json
import os
import runpy
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

LEAST_STEPS = 4  # of which the first two are warm-up


def run_plainly(output: str, seconds: float, script: str, *arguments: str) -> None:
    """Run the script in this process, and write the clocks' readings at the end of each step."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    spent: Counter[str] = Counter()
    ends: dict[object, list[dict[str, float]]] = {}  # by optimizer, and None for backward
    entered: list[float] = []
    backward = torch.Tensor.backward

    def save() -> None:
        Path(output).write_text(json.dumps([*ends.values()][-1]))

    def end_step(key: object) -> None:
        readings = ends.setdefault(key, [])
        readings.append({"step": time.perf_counter(), **spent})
        is_last = key is [*ends][-1]
        if is_last and len(readings) >= LEAST_STEPS and readings[-1]["step"] - readings[0]["step"] > seconds:
            save()
            os.killpg(0, signal.SIGKILL)

    def timed_backward(*args: object, **kwargs: object) -> None:
        start = time.perf_counter()
        backward(*args, **kwargs)
        spent["backward"] += time.perf_counter() - start
        if not entered and len(ends) <= 1 and not spent["optimizers"]:
            end_step(None)

    def enter(optimizer: object, args: tuple, kwargs: dict) -> None:
        spent["optimizers"] += 1
        spent["closures"] += len(args) > 1 or "closure" in kwargs
        entered.append(time.perf_counter())

    def leave(optimizer: object, *_: object) -> None:
        start = entered.pop()
        if not spent["closures"]:
            spent["optimizer"] += time.perf_counter() - start
        end_step(optimizer)

    torch.Tensor.backward = timed_backward
    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)
    sys.argv, sys.path[0] = [script, *arguments], os.getcwd()
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        save()


def plain_times(folder: Path, words: list[str], seconds: float) -> dict[str, float]:
    """Return the median microseconds of a step, its backward passes and its optimizers, in a plain run."""
    with tempfile.NamedTemporaryFile("r") as output:
        command = [sys.executable, Path(__file__).resolve(), "--plain", output.name, str(seconds), *words]
        subprocess.run(command, cwd=folder, capture_output=True, start_new_session=True, check=False)
        pairs = list(itertools.pairwise(json.load(output)[1:]))
    return {
        name: statistics.median(after.get(name, 0) - before.get(name, 0) for before, after in pairs) * 1e6
        for name in ("step", "backward", "optimizer")
    }


def compare(line: str, seconds: float) -> None:
    """Print the table's row for one script."""
    script, *arguments = shlex.split(line)
    folder, name = Path(script).resolve().parent, Path(script).name
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmark.opperf", "model", name, "-f", "json", "--", *arguments]
    profiled = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    took = time.perf_counter() - start
    if profiled.returncode:
        print(f"| {folder.name} | failed: {profiled.stderr.strip().splitlines()[-1]} |")
        return
    result = json.loads(profiled.stdout)
    parts = Counter({part["name"]: part["wall_us"] for part in result["models"][0]["phases"]})
    passes = [row[direction] for row in result["rows"] for direction in ("forward", "backward") if row[direction]]
    plain = plain_times(folder, [name, *arguments], seconds)
    cells = [folder.name, f"{plain['step'] / 1000:.1f} ms", f"{parts.total() / plain['step']:.2f}"]
    for part in ("backward", "optimizer"):
        cells.append(f"{parts[part] / parts.total():.1%} / {plain[part] / plain['step']:.1%}")
    cells += [f"{parts[part] / parts.total():.1%}" for part in ("forward", "outside operators", "loading data")]
    cells += [f"{sum(bool(totals.get('bound')) for totals in passes)} of {len(passes)}", f"{took:.0f} s"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="+", help="each a script's path and its arguments, in quotes")
    parser.add_argument("--seconds", type=float, default=10, help="of steps in the plain run")
    options = parser.parse_args()
    print(
        "| script | plain step | sum of parts over it | backward, opperf / plain | optimizer, opperf / plain | forward"
        " | outside operators | loading data | passes with a bound | opperf took |\n|---" + "|--:" * 9 + "|"
    )
    for line in options.scripts:
        compare(line, options.seconds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        run_plainly(sys.argv[2], float(sys.argv[3]), *sys.argv[4:])
    else:
        main()
