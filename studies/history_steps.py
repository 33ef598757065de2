"""Whether `history` places a planted step in a series of real runs, and finds none where there is none.

    python studies/history_steps.py FOLDER [--load]

It makes 20 runs of a part of the quick preset on one thread, unless FOLDER has them; with --load, beside two processes
that copy memory in bursts. A step is planted by multiplying the times of one case in ten, from a random run on.
"""

import argparse
import copy
import random
from pathlib import Path

from other_work import BURSTS, beside

import benchmark
from benchmark.base.settings import PASSES

RUNS, FACTOR, PARTS = 20, 1.15, 10
_FIRST, _LAST = 3, 17  # of the runs at which a step begins, from 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--load", action="store_true")
    options = parser.parse_args()
    paths = [options.folder / f"{number:02}.json" for number in range(RUNS)]
    with beside(BURSTS, 2 * options.load):
        for number, path in enumerate(paths):
            if not path.exists():
                benchmark.run(preset="quick", shard="5/12", threads=1, ctx="cpu", label=number, output=path)
    runs, draw = [*map(benchmark.load, paths)], random.Random(0)
    plain = benchmark.history(runs)
    false = [row for row in plain.rows if row["verdict"] in ("slower", "faster")]
    print(f"{len(false)} false steps in {plain.header['series']} series; {len(plain.rows) - len(false)} other rows")
    cases, placed, exact, planted = [row["case"] for row in runs[0].rows], 0, 0, 0
    for trial in range(5 * PARTS):
        changed, starts = (
            copy.deepcopy(runs),
            {case: draw.randint(_FIRST, _LAST) for case in cases[trial % PARTS :: PARTS]},
        )
        series = set()
        for number, run in enumerate(changed):
            for row in (row for row in run.rows if number >= starts.get(row["case"], RUNS)):
                for name in (name for name in PASSES if row[name] and row[name]["best_us"]):
                    row[name]["best_us"] *= FACTOR
                    series.add((row["case"], name))
        found = {
            (row["case"], row["pass"]): int(row["at"])
            for row in benchmark.history(changed).rows
            if row["verdict"] == "slower"
        }
        errors = [abs(found.get(key, -RUNS) - starts[key[0]]) for key in series]
        placed, exact, planted = placed + sum(e <= 1 for e in errors), exact + errors.count(0), planted + len(errors)
    print(f"of {planted} steps, {placed / planted:.1%} are placed within one run, and {exact / planted:.1%} exactly")


if __name__ == "__main__":
    main()
