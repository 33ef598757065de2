"""Whether `bisect` names a planted 10% among 64 commits, and how long it takes.

    python studies/bisect_planted.py [TRIALS]

Each trial has a repository of its own, in which a random commit makes a function call its operator 22 times and not 20.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark.base import git

COMMITS = 64
_CALLS = (
    "'add', T([16]), T([16])",
    "'tanh', T([4096])",
    "'sum', T([64, 1024])",
    "'mm', T([64, 64]), T([64, 64])",
    "'relu', T([256, 256])",
)
_SOURCE = """import torch

def times(name, *tensors):  # {number}
    function = getattr(torch, name)
    for _ in range({count} - 1):
        function(*tensors)
    return function(*tensors)
"""


def trial(folder: Path, call: str, guilty: int) -> tuple[bool, float]:
    git.output(folder, "init", "-q")
    for number in range(COMMITS + 1):
        (folder / "ops.py").write_text(_SOURCE.format(number=number, count=22 if number >= guilty else 20))
        git.output(folder, "add", "ops.py")
        git.output(
            folder, "-c", "user.name=study", "-c", "user.email=study@example.com", "commit", "-qm", f"Change {number}."
        )
    words = ["bisect", f"ops.times({call})", "--load", folder / "ops.py", "--good", f"HEAD~{COMMITS}", "--threads", "1"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "benchmark.opperf", *words, "--ctx", "cpu"], capture_output=True, text=True
    )
    answer, seconds = done.stdout.partition("\n")[0], time.perf_counter() - start
    print(f"{call}, planted at {guilty}, {seconds:.0f} s: {answer or done.stderr}", flush=True)
    return answer.endswith(f": Change {guilty}."), seconds


if __name__ == "__main__":
    draw, results = random.Random(0), []
    for number in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        with tempfile.TemporaryDirectory() as folder:
            results.append(trial(Path(folder), _CALLS[number % len(_CALLS)], draw.randint(1, COMMITS)))
    named, seconds = zip(*results, strict=True)
    print(f"{sum(named)} of {len(named)} named; median {statistics.median(seconds):.0f} s, most {max(seconds):.0f} s")
