"""Do two runs of the quick preset agree, and how does that compare with the last release?

    python studies/repeatability.py FOLDER [--threads N] [--release COMMIT]

It runs today's code and the release by turns, twice each, so that each one's runs lie minutes apart. Runs that FOLDER
already has are not made again. Each is judged by the time that its table shows, and by its own `compare`.
"""

import argparse
import io
import json
import math
import subprocess
import sys
import tarfile
import time
from collections import Counter
from pathlib import Path

from benchmark.analysis.stats import percentile
from benchmark.base.settings import PASSES

ROOT = Path(__file__).parent.parent
RELEASE = "2540b58"


def release_in(folder: Path, commit: str = RELEASE) -> Path:
    archive = subprocess.run(["git", "archive", commit, "benchmark"], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / commit, filter="data")
    return folder / commit


def opperf(code: Path, *words: object) -> tuple[str, float]:
    """What it prints, and the seconds that it takes. `python -m` prefers the working folder's package."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmark.opperf", *map(str, words)]
    return subprocess.run(command, cwd=code, stdout=subprocess.PIPE, text=True).stdout, time.perf_counter() - start


def passes_of(path: Path) -> dict[tuple[str, str], dict]:
    """Each with the time that a table shows, as `us`."""
    passes = {(row["case"], name): row[name] for row in json.loads(path.read_text())["rows"] for name in PASSES}
    found = {}
    for key, one in passes.items():
        kind = "best" if "best_us" in (one or {}) else "wall"
        if one and one[f"{kind}_us"]:
            found[key] = one | {"us": one[f"{kind}_us"], "interval": one[f"{kind}_interval_us"]}
    return found


def cells(code: Path, files: list[Path]) -> list[str]:
    first, second = map(passes_of, files)
    pairs = [(first[key], second[key]) for key in first if key in second]
    errors = [math.expm1(abs(math.log(a["us"] / b["us"]))) for a, b in pairs]
    both_ways = [pair for a, b in pairs for pair in ((a, b), (b, a)) if pair[0]["interval"]]
    covered = sum(a["interval"][0] <= b["us"] <= a["interval"][1] for a, b in both_ways)
    widths = [max(abs(end / a["us"] - 1) for end in a["interval"]) for a, _ in both_ways]
    forward = [one for (_, name), one in first.items() if name == "forward" and one["op_us"]]
    verdicts = Counter(row["verdict"] for row in json.loads(opperf(code, "compare", *files, "-f", "json")[0])["rows"])
    return [
        f"{len(pairs):,}",
        f"{percentile(errors, 50):.1%}, {percentile(errors, 90):.1%}",
        f"±{percentile(widths, 50):.0%}",
        f"{covered / len(both_ways):.1%}",
        f"{sum(one['op_us'] > one['us'] for one in forward) / len(forward):.0%}",
        f"{verdicts['same'] / verdicts.total():.0%}",
        f"{(verdicts['slower'] + verdicts['faster']) / verdicts.total():.1%}",
        " and ".join(file.with_suffix(".seconds").read_text() for file in files) + " s",
        f"{max(file.stat().st_size for file in files) / 1e6:.1f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--release", default=RELEASE, help="a commit, or none")
    options = parser.parse_args()
    codes = {"today": ROOT} | (
        {} if options.release == "none" else {"release": release_in(options.folder, options.release)}
    )
    files = {name: [options.folder / f"{name}-{options.threads}-{turn}.json" for turn in "ab"] for name in codes}
    for turn in range(2):
        for name, code in codes.items():
            if not (file := files[name][turn]).with_suffix(".seconds").exists():
                words = ["--preset", "quick", "--ctx", "cpu", "--threads", options.threads, "-o", file, "--force"]
                file.with_suffix(".seconds").write_text(f"{opperf(code, *words)[1]:.0f}")
    headings = ["code", "threads", "passes", "differ: median, 90th", "usual ±", "covers", "op over its time"]
    headings += ["same", "false alarms", "time", "JSON", "one call"]
    print(f"| {' | '.join(headings)} |\n|---{'|--:' * (len(headings) - 1)}|")
    for name, code in codes.items():
        single = opperf(code, "relu(T([1024, 1024]))", "--ctx", "cpu", "--threads", options.threads)[1]
        print(f"| {name} | {options.threads} | {' | '.join(cells(code, files[name]))} | {single:.1f} s |")


if __name__ == "__main__":
    main()
