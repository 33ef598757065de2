"""How long `ab` takes across environments, and how precise it is on a small model. The last release is the peer.

    python studies/upgrade.py FOLDER PYTHON [NEWER]

PYTHON is a second environment with the same torch, so every ratio should be 1. NEWER has another torch.
"""

import json
import statistics
import sys
from pathlib import Path

from repeatability import ROOT, opperf, release_in

CALLS = [
    "add(T([16]), T([16]))",
    "tanh(T([4096]))",
    "softmax(T([64, 256]), 1)",
    "mm(T([128, 128]), T([128, 128]))",
    "conv2d(T([1, 8, 64, 16]), T([8, 8, 3, 3]))",
]


def compared(code: Path, python: str, *words: object) -> float:
    out, seconds = opperf(code, "ab", *words, "--b", f"python={python}", "--ctx", "cpu", "--threads", 1, "-f", "json")
    found = [
        f"{row['verdict']} {row['ratio']:.3f} ({row['interval'][0]:.3f} to {row['interval'][1]:.3f})"
        for row in json.loads(out)["rows"]
    ]
    print(
        f"| {'today' if code == ROOT else 'release'} | `{words[0]}` | {python} | {seconds:.1f} | {'; '.join(found)} |",
        flush=True,
    )
    return seconds


if __name__ == "__main__":
    folder, same, *newer = sys.argv[1:]
    times = [compared(ROOT, same, call) for call in CALLS]
    peer = compared(release_in(Path(folder)), same, CALLS[1])
    print(f"One call: {statistics.median(times):.1f} s at the median, {max(times):.1f} s at most; release {peer:.1f} s")
    for python in (same, *newer):
        compared(ROOT, python, "small_cnn.model", "--load", ROOT / "examples" / "small_cnn.py", "--budget", 60)
