"""How often `ab` and `compare` are right, idle and beside a bursty load, against torch's Timer given the same time.

    python studies/verdicts.py PART FILE    adds one part's trials to FILE, under --load for the second half
    python studies/verdicts.py summary FILE

The parts are `ab`, `environments` (needs --python, a second environment with the same torch), and `before` and
`after`, the two runs of `compare`: run the others between them, so that they lie minutes apart.
Coverage counts identical code alone, where the truth is exact.
A trial is one pass of one case on one thread. A planted slowdown is 21, 22 or 25 calls of an operator against 20.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from other_work import BURSTS, beside

import benchmark
from benchmark.analysis.stats import percentile
from benchmark.base.settings import Launch, Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.comparison import stages as ab
from benchmark.measure.jobs import Check, Job, Side
from benchmark.process.pool import Pool
from benchmark.results.rows.records import as_json

PLANTED = str(Path(__file__).with_name("planted.py"))
TRIALS, PLANTED_TRIALS = 150, 50  # of each part, once idle and once under load
# From bound by overhead (1 µs) to bound by arithmetic or the outer cache (about 1 ms).
_CALLS = [
    *("add(T([{n}]), T([{n}]))", "relu(T([{n}, 64]))", "sum(T([{n}, 1024]), 1)", "tanh(T([{n}, 512]))"),
    *("mm(T([{n}, 128]), T([128, 128]))", "softmax(T([{n}, 256]), 1)", "layer_norm(T([{n}, 768]), [768])"),
    *("mul(T([{n}, 4096]), T([{n}, 4096]))", "conv2d(T([1, 8, {n}, 16]), T([8, 8, 3, 3]))", "sort(T([{n}, 32]))"),
]
_PLANTABLE = [
    *("'add', {count}T([{n}]), T([{n}])", "'relu', {count}T([{n}, 64])", "'sum', {count}T([{n}, 1024])"),
    *("'tanh', {count}T([{n}, 64])", "'mm', {count}T([{n}, 64]), T([64, 64])"),
]


def plain_calls() -> list[str]:
    sizes = (16 + 16 * (number // len(_CALLS)) for number in range(TRIALS))
    return [call.format(n=n) for call, n in zip(itertools.cycle(_CALLS), sizes)]


def planted_calls(count: int | None, trials: int = PLANTED_TRIALS) -> list[str]:
    """Without a count, the environment gives it."""
    sizes = (16 + 16 * (number // len(_PLANTABLE)) for number in range(trials))
    function, argument = ("times", f"{count}, ") if count else ("by_environment", "")
    return [
        f"planted.{function}({call.format(n=n, count=argument)})" for call, n in zip(itertools.cycle(_PLANTABLE), sizes)
    ]


def trial(method: str, truth: float, row: dict, **more: float) -> dict:
    return {
        "method": method,
        "truth": truth,
        **{key: row[key] for key in ("case", "a_us", "ratio", "interval", "verdict")},
        **more,
    }


def timer_us(text: str, direction: str, seconds: float) -> float:
    import torch
    from peers import subject, timer

    case = subject(text)
    case.open(direction)
    with torch.no_grad():
        return timer(case).blocked_autorange(min_run_time=seconds).median * 1e6


def in_one_process() -> Iterator[dict]:
    """Each trial is an `ab` of its own, screening and confirmation, from a fork server that is already running."""
    launch, draw = Launch(load=(PLANTED,)), random.Random(0)
    pairs = [(text, text, 1.0, draw.choice(["forward", "backward"])) for text in plain_calls()]
    pairs += [(a, b, 1.05, "forward") for a, b in zip(planted_calls(20), planted_calls(21), strict=True)]
    with Pool() as pool:
        settings = pool.resolve_settings(launch, Settings("cpu", threads=1)).settings
        for seed, (a, b, truth, direction) in enumerate(pairs):
            job = Job(tuple(Side(Case((parse_call(text),)), settings, launch) for text in (a, b)), Check.FIRST_SIDE)
            stages, start = ab.Stages(pool, replace(ab.SCREENING, passes=(direction,), seed=seed)), time.perf_counter()
            stages.run([job])
            seconds = time.perf_counter() - start
            peer = (
                {"timer": timer_us(b, direction, seconds / 2) / timer_us(a, direction, seconds / 2)} if a == b else {}
            )
            yield trial("ab", truth, as_json(row_of(stages.comparisons[0][0])), seconds=seconds, **peer)


def across_environments(python: str, scratch: Path) -> Iterator[dict]:
    scratch.write_text("\n".join(plain_calls()[:100] + planted_calls(None, 100)))
    other = {"python": python, "env.PLANTED_TIMES": "22"}
    for row in benchmark.ab(cases=scratch, b=other, load=PLANTED, passes="forward", ctx="cpu", threads=1).rows:
        yield trial("ab across environments", 1.1 if row["op"].startswith("planted") else 1.0, row)


def saved_run(count: int, path: Path) -> dict[str, float]:
    """Saves a run, and returns Timer's times for its plain calls, each measured for as long as opperf took."""
    calls, start = plain_calls() + planted_calls(count), time.perf_counter()
    result = benchmark.run(calls, load=PLANTED, passes="forward", ctx="cpu", threads=1)
    seconds = (time.perf_counter() - start) / len(calls)
    for row, label in zip(result.rows[TRIALS:], planted_calls(20), strict=True):
        row["case"] = label
    result.save(path, "json", force=True)
    return {row["case"]: timer_us(row["case"], "forward", seconds) for row in result.rows[:TRIALS]}


def after(stem: Path, load: bool) -> Iterator[dict]:
    """The base is always an idle run."""
    before, now = json.loads(stem.with_suffix(".timer").read_text()), saved_run(25, stem.with_suffix(f".new{load:d}"))
    for row in benchmark.compare(stem.with_suffix(".base"), stem.with_suffix(f".new{load:d}")).rows:
        peer = {"timer": now[row["case"]] / before[row["case"]]} if row["case"] in now else {}
        yield trial("compare", 1.0 if peer else 1.25, row, **peer)


def summary(trials: list[dict]) -> None:
    groups = defaultdict(list)
    for one in trials:
        for load in ("load" if one["load"] else "idle", "both"):
            groups[one["method"], load].append(one)
    print("| method | machine | error, 95th percentile | Timer's | false alarms | planted found | covered | s a case |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for (method, load), group in sorted(
        groups.items(), key=lambda item: (item[0][0], item[0][1] == "both", item[0][1])
    ):
        same, planted = [one for one in group if one["truth"] == 1], [one for one in group if one["truth"] != 1]
        errors = [[abs(one[key] - 1) for one in same if one.get(key)] for key in ("ratio", "timer")]
        covered = sum(one["interval"][0] <= 1 <= one["interval"][1] for one in same if one["interval"])
        seconds = [one["seconds"] for one in group if "seconds" in one]
        cells = [
            *(f"{percentile(values, 95):.2%}" if values else "" for values in errors),
            f"{sum(one['verdict'] in ('slower', 'faster') for one in same)}/{len(same)}",
            f"{sum(one['verdict'] == 'slower' for one in planted)}/{len(planted)} at {planted[0]['truth'] - 1:.0%}",
            f"{covered / len(same):.1%}",
            f"mean {statistics.fmean(seconds):.2f}, most {max(seconds):.2f}" if seconds else "",
        ]
        print(f"| {method} | {load} | {' | '.join(cells)} |")
    print("\n| `ab` on identical calls of | trials | within 1% | error, 95th percentile |\n|---|--:|--:|--:|")
    identical = [one for one in groups["ab", "both"] if one["truth"] == 1 and one["a_us"] and one["ratio"]]
    for low, high in itertools.pairwise((0, 10, 100, 500, 10_000)):
        if errors := [abs(one["ratio"] - 1) for one in identical if low <= one["a_us"] < high]:
            within = sum(error <= 0.01 for error in errors)
            print(f"| {low:,} to {high:,} µs | {len(errors)} | {within} | {percentile(errors, 95):.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["ab", "environments", "before", "after", "summary"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--load", action="store_true", help="beside two processes that copy memory in bursts")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    if options.part == "summary":
        return summary([json.loads(line) for line in options.file.read_text().splitlines()])
    if options.part == "before":
        times = saved_run(20, options.file.with_suffix(".base"))
        options.file.with_suffix(".timer").write_text(json.dumps(times))
        return None
    parts = {
        "ab": in_one_process,
        "environments": lambda: across_environments(options.python, options.file.with_suffix(".cases")),
        "after": lambda: after(options.file, options.load),
    }
    with beside(BURSTS, 2 * options.load), options.file.open("a") as file:
        for one in parts[options.part]():
            print(json.dumps(one | {"load": options.load}), file=file, flush=True)


if __name__ == "__main__":
    main()
