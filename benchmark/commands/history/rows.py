"""Makes the rows of a history, and adds what explains a step."""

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
    """Return the row for a track's step between the `last` unchanged run and the `first` changed one.

    Without a change, the row is of a failure.
    """
    verdict = Verdict.FAILED
    if change is not None:
        verdict = Verdict.SLOWER if change.centre > 0 else Verdict.FASTER
    known = saved.rows[track.key]
    return StepRow(
        **known.values("case", "op", "category"),
        command=_next_command(known.command, saved.runs[last].label, saved.runs[first].label),
        direction=track.direction,
        metric=track.metric,
        verdict=verdict,
        ratio=tidy(change.ratio) if change else None,
        interval=tidy_interval(change.interval()) if change else None,
        b=ComparedSide(case=known.case, **known.settings),
        at=saved.runs[first].label,
        before=saved.runs[last].label,
        run=first,
    )


def _next_command(of_run: str | None, good: str, bad: str) -> str | None:
    """Return the `bisect` command for two runs whose labels are commits, or else the command of the run."""
    if not (of_run and of_run.startswith("opperf run ") and all(map(_COMMIT.fullmatch, (good, bad)))):
        return of_run
    flags = re.sub(r" (-w|-r|-p|--warmup|--runs|--profiler) \w+", "", of_run.removeprefix("opperf run "))
    return f"opperf bisect {flags} --good {good.split()[0]} --bad {bad.split()[0]}"


def row_of_all(saved: SavedRuns, any_track: Track, last: int, first: int, change: float | None) -> StepRow:
    """Return the row for something that has happened to all cases at once."""
    row = step_row(saved, any_track, last, first, None if change is None else LogRatio(change))
    row.case = ALL_CASES
    row.direction = "both"
    row.op = row.category = row.command = row.b = None
    return row


def what_differs(saved: SavedRuns, before: Point, after: Point) -> list[str]:
    """Return a line for each difference between the environments of two points."""
    earlier, later = ([as_json(saved.environments.get(point.environment or "", {}))] for point in (before, after))
    return differences.between_machines(earlier, later)


def blame_machine(row: StepRow, reference_change: float | None, least_change: float) -> bool:
    """Give a row the verdict `machine` if the reference workload's change explains its own. Return whether it does."""
    change = math.log(row.ratio or 1)
    same_way = math.copysign(1, change) * (reference_change or 0)  # how far the reference moved in the row's direction
    is_explained = same_way > REFERENCE_DRIFT and abs(change) - MOST_SLOWDOWN_FELT * same_way < least_change
    if is_explained:
        moved = f"the reference workload moved too, by {math.expm1(reference_change or 0):+.0%}"
        row.verdict = Verdict.MACHINE
        row.reason = f"{row.reason}; {moved}" if row.reason else moved
    return is_explained
