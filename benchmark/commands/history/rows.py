"""What the rows of a history have in common."""

from __future__ import annotations

import math
import re

from benchmark.analysis.noise import MOST_SLOWDOWN_FELT, REFERENCE_DRIFT
from benchmark.analysis.stats import LogRatio, tidy, tidy_interval
from benchmark.base.vocabulary import Verdict
from benchmark.commands.history.format import ALL_CASES, StepRow
from benchmark.commands.history.saved_runs import Point, SavedRuns, Track
from benchmark.commands.shared import differences
from benchmark.results.rows.comparison import ComparedSide
from benchmark.results.rows.records import as_json

_COMMIT = re.compile(r"[0-9a-f]{7,64}( \(\d+\))?")  # a label, numbered if it has come before


def step_row(saved: SavedRuns, track: Track, last: int, first: int, change: LogRatio | None) -> StepRow:
    """Between the runs `last` and `first`. Without a change, it is a failure."""
    known = saved.rows[track.key]
    return StepRow(
        **known.values("case", "op", "category"),
        command=_command(known.command, saved.runs[last].label, saved.runs[first].label),
        direction=track.direction,
        metric=track.metric,
        verdict=Verdict.FAILED if change is None else Verdict.SLOWER if change.centre > 0 else Verdict.FASTER,
        ratio=tidy(change.ratio) if change else None,
        interval=tidy_interval(change.interval()) if change else None,
        b=ComparedSide(case=known.case, **known.settings),
        at=saved.runs[first].label,
        before=saved.runs[last].label,
        run=first,
    )


def _command(of_run: str | None, good: str, bad: str) -> str | None:
    """Where the runs are named by their commits, the search between them."""
    if not (of_run and of_run.startswith("opperf run ") and all(map(_COMMIT.fullmatch, (good, bad)))):
        return of_run
    flags = re.sub(r" (-w|-r|-p|--warmup|--runs|--profiler) \w+", "", of_run.removeprefix("opperf run "))
    return f"opperf bisect {flags} --good {good.split()[0]} --bad {bad.split()[0]}"


def row_of_all(saved: SavedRuns, any_track: Track, last: int, first: int, change: float | None) -> StepRow:
    row = step_row(saved, any_track, last, first, None if change is None else LogRatio(change))
    row.case, row.direction, row.op, row.category, row.command, row.b = ALL_CASES, "both", None, None, None, None
    return row


def what_differs(saved: SavedRuns, before: Point, after: Point) -> list[str]:
    ours, theirs = ([as_json(saved.environments.get(one.environment or "", {}))] for one in (before, after))
    return differences.between_machines(ours, theirs)


def blame_machine(row: StepRow, reference_change: float | None, least_change: float) -> bool:
    """Gives it that verdict, if the reference workload's change explains its own."""
    change = math.log(row.ratio or 1)
    felt = math.copysign(1, change) * (reference_change or 0)
    if is_machines := felt > REFERENCE_DRIFT and abs(change) - MOST_SLOWDOWN_FELT * felt < least_change:
        moved = f"the reference workload moved too, by {math.expm1(reference_change or 0):+.0%}"
        row.verdict, row.reason = Verdict.MACHINE, "; ".join(filter(None, [row.reason, moved]))
    return is_machines
