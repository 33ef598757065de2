"""`ab --pytest --base` on another project's unchanged benchmarks, against pytest-benchmark's own gate.

    python studies/pytest_suites.py CLONE FOLDER PATH... [--build COMMAND] [--most N]

CLONE is a clone of the project in which pytest can run the tests of PATH. Of those, at most N are drawn, and a third
of them get a planted 10% (see pytest_suites/planting.py). The others run identical code. Both gates get a threshold of
5% and one thread. pytest-benchmark measures the base and then the change, at its defaults. Its gate is worked out from
its JSON for each statistic that --benchmark-compare-fail is commonly given. FOLDER keeps all results.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

THRESHOLD = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--build")
    parser.add_argument("--most", type=int, default=150)
    parser.add_argument("--without-peer", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(Path(__file__).absolute().with_suffix("")), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_PLUGINS": "planting", "OMP_NUM_THREADS": "1"}

    def run(*words: object) -> tuple[str, float]:
        start, command = time.monotonic(), [sys.executable, "-m", *map(str, words)]
        done = subprocess.run(command, cwd=options.clone, env=environment, stdout=subprocess.PIPE, text=True)
        return done.stdout, time.monotonic() - start

    listing, _ = run("pytest", *options.paths, "--collect-only", "--verbosity=-1")
    tests, draw = [line for line in listing.splitlines() if "::" in line and not line.startswith(" ")], random.Random(0)
    drawn = set(draw.sample(tests, min(options.most, len(tests))))
    tests = [test for test in tests if test in drawn]
    planted, file = set(draw.sample(tests, len(tests) // 3)), options.clone / "planted.txt"

    def by_peer(name: str) -> tuple[dict[str, dict], float]:
        saved = options.folder / f"{name}.json"
        _, seconds = run("pytest", *tests, "--benchmark-enable", "--benchmark-only", f"--benchmark-json={saved}")
        return {entry["fullname"]: entry["stats"] for entry in json.loads(saved.read_text())["benchmarks"]}, seconds

    def report(method: str, alarms: dict[str, bool], seconds: float) -> None:
        groups = [[alarm for test, alarm in alarms.items() if (test in planted) == wanted] for wanted in (False, True)]
        print(f"| {method} | {' | '.join(f'{sum(group)} of {len(group)}' for group in groups)} | {seconds:.0f} s |")

    print("| gate | false alarms | planted found | time |\n|---|--:|--:|--:|")
    file.unlink(missing_ok=True)
    before, first_seconds = ({}, 0) if options.without_peer else by_peer("before")
    file.write_text("\n".join(planted))
    try:
        after, second_seconds = ({}, 0) if options.without_peer else by_peer("after")
        words = [*(f"--pytest={test}" for test in tests), *(["--build", options.build] if options.build else [])]
        words += ["--base", "HEAD", "--threshold", THRESHOLD, "--fail-on-slower", "--force"]
        _, seconds = run("benchmark.opperf", "ab", *words, "-o", options.folder / "ab.json")
    finally:
        file.unlink()
    for statistic in () if options.without_peer else ("min", "median", "mean"):
        alarms = {test: after[test][statistic] > (1 + THRESHOLD) * before[test][statistic] for test in after}
        report(f"pytest-benchmark, `{statistic}:5%`", alarms, first_seconds + second_seconds)
    report("`ab --fail-on-slower`", failing_rows(options.folder / "ab.json"), seconds)


def failing_rows(saved: Path) -> dict[str, bool]:
    """Return, for each test that was not skipped, whether it fails the gate for any reason."""
    from benchmark.base.vocabulary import REGRESSIONS
    from benchmark.commands.shared.gate import Gate
    from benchmark.results.loading import load_result

    gate, rows = Gate(REGRESSIONS, THRESHOLD), load_result(saved).rows
    return {row.case: bool(gate.objection_to(row)) for row in rows if row.statuses != ["skipped", "skipped"]}


if __name__ == "__main__":
    main()
