"""Are the printed times true beside heavy other work, and with few calls? Today's code against the last release.

    python studies/disturbed.py FOLDER [--release COMMIT]

Each time is set against the same code's on the idle machine, on one thread and without -w or -r.
"""

import argparse
import statistics
from pathlib import Path

from other_work import SPINNING, beside
from repeatability import RELEASE, ROOT, opperf, passes_of, release_in

# Large enough for torch to share them among threads.
_MANY = ["clip(T([256, 256]), 0, 1)", "tanh(T([256, 256]))", "sum(T([1024, 1024]), 1)", "softmax(T([256, 1024]), 1)"]
_MANY += ["mm(T([256, 256]), T([256, 256]))", "add(T([1024, 1024]), T([1024, 1024]))"]
_TINY = ["relu(T([4]))", "--threads", "1"]
# A name, the idle run to judge it by, its flags, and how many processes spin beside it.
_TRIALS = [
    ("four spinners, `--threads 1`", "many", [*_MANY, "--threads", "1"], 4),
    ("four spinners, `--threads 2`", "many", [*_MANY, "--threads", "2"], 4),
    ("four spinners, threads not given", "many", _MANY, 4),
    ("`-r 3`", "tiny", [*_TINY, "-r", "3"], 0),
    ("`-w 10 -r 25`", "tiny", [*_TINY, "-w", "10", "-r", "25"], 0),
]


def times(code: Path, words: list[str], file: Path) -> dict[tuple[str, str], float]:
    opperf(code, *words, "--ctx", "cpu", "-o", file, "--force")
    return {key: one["us"] for key, one in passes_of(file).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--release", default=RELEASE)
    options = parser.parse_args()
    file = options.folder / "disturbed.json"
    print("| code | run | times printed | over idle: median | most | over 3 |\n|---|---|--:|--:|--:|--:|")
    for name, code in {"today": ROOT, "release": release_in(options.folder, options.release)}.items():
        idle = {"many": times(code, [*_MANY, "--threads", "1"], file), "tiny": times(code, _TINY, file)}
        for label, base, words, spinners in _TRIALS:
            with beside(SPINNING, spinners):
                found = times(code, words, file)
            ratios = [us / idle[base][key] for key, us in found.items() if key in idle[base]]
            sizes = [f"{pick(ratios):.2f}" if ratios else "" for pick in (statistics.median, max)]
            cells = [name, label, f"{len(ratios)} of {len(idle[base])}", *sizes, str(sum(one > 3 for one in ratios))]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
