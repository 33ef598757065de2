"""Where series end: on another machine, in a failure, or without a word."""

from __future__ import annotations

import statistics
from collections.abc import Hashable, Iterator, Sequence

from benchmark.analysis.stats import log
from benchmark.base.units import plural
from benchmark.base.vocabulary import Status, Verdict
from benchmark.commands.history.format import StepRow
from benchmark.commands.history.rows import row_of_all, step_row, what_differs
from benchmark.commands.history.saved_runs import Point, SavedRun, SavedRuns, Track
from benchmark.commands.history.series import TimeSeries
from benchmark.commands.shared import differences


def other_machines(saved: SavedRuns) -> Iterator[StepRow]:
    """One row for the first run under each new set of conditions."""
    seen: set[Hashable] = set()
    places = [place for place, run in enumerate(saved.runs) if run.points]
    for last, first in zip([None, *places], places, strict=False):
        run = saved.runs[first]
        conditions = {(track.conditions, *run.about.values()) for track in run.points}
        if last is not None and conditions - seen:
            earlier = saved.runs[last]
            found = what_differs(saved, *(next(iter(one.points.values())) for one in (earlier, run)))
            if found := found + differences.between([earlier.about], [run.about]):
                row = row_of_all(saved, next(iter(run.points)), last, first, _usual_change(earlier, run))
                row.verdict, row.reason = Verdict.MACHINE, f"{'; '.join(found)}. Each has series of its own"
                yield row
        seen |= conditions


def _usual_change(earlier: SavedRun, later: SavedRun) -> float | None:
    ours, theirs = (
        {(track.key[0], track.direction): log(point.value) for track, point in run.points.items() if point.value}
        for run in (earlier, later)
    )
    changes = [theirs[key] - ours[key] for key in ours.keys() & theirs.keys()]
    return statistics.median(changes) if changes else None


def missing(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> list[StepRow]:
    """The cases with a pass that the latest runs no longer have, under any settings."""
    latest: dict[tuple[str, str], tuple[int, TimeSeries]] = {}
    for series in all_series:
        name, last = (series.track.key[0], series.track.direction), max(series.points)
        latest[name] = max(latest.get(name, (last, series)), (last, series), key=lambda one: one[0])
    whole, rows = [place for place, run in enumerate(saved.runs) if run.is_whole], dict[str, StepRow]()
    for (case, _), (last, series) in latest.items():
        if series.runs and (since := [place for place in whole if place > last]):
            row = rows.setdefault(case, step_row(saved, series.track, last, since[0], None))
            row.verdict, row.reason = (
                Verdict.MISSING,
                f"no run since has its {series.track.metric}".replace("wall", "time"),
            )
            row.statuses = [Status.OK, Status.SKIPPED if case in saved.runs[-1].cases else Status.ABSENT]
    if (
        len(rows) > 1
        and len(rows) == len({case for case, _ in latest})
        and len({row.run for row in rows.values()}) == 1
    ):
        last, series = max(latest.values(), key=lambda one: one[0])
        row = row_of_all(saved, series.track, last, (first := next(iter(rows.values()))).run, None)
        row.verdict, row.reason, row.statuses = Verdict.MISSING, first.reason, [Status.OK, Status.SKIPPED]
        return [row]
    return [*rows.values()]


def failures(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> tuple[list[StepRow], list[str]]:
    """The cases that fail now and once ran, on whichever machines, and the names of those that have been mended."""
    by_pass: dict[Hashable, dict[int, tuple[Track, Point]]] = {}
    for series in all_series:
        known = by_pass.setdefault((series.track.key, series.track.direction), {})
        known |= {run: (series.track, point) for run, point in series.points.items() if point.value or run not in known}
    failing: dict[Hashable, StepRow] = {}
    mended: dict[str, None] = {}
    for points in by_pass.values():
        good = [run for run in sorted(points) if points[run][1].value]
        bad = [run for run in sorted(points) if points[run][1].failure and good and run > good[0]]
        if since := [run for run in bad if run > good[-1]]:
            track, point = points[since[0]]
            row = failing.setdefault(track.key, step_row(saved, track, good[-1], since[0], None))
            row.reason, row.explanation = row.reason or point.failure, what_differs(saved, points[good[-1]][1], point)
        elif bad:
            mended[f"{points[bad[-1]][0].key[0]} at {saved.runs[bad[-1]].label}"] = None
    return [*failing.values()], [*mended]


def unjudged_in_latest(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> Iterator[str]:
    """Yield the kinds of pass in the latest run that can be set against no earlier run, and are not simply new."""
    latest = len(saved.runs) - 1
    known = {(one.track.key[0], one.track.direction) for one in all_series if one.runs and one.runs[0] < latest}
    known_cases = {case for case, _ in known}
    kinds: dict[str, dict[str, None]] = {}
    for series in (one for one in all_series if latest in one.points):
        point, name = series.points[latest], (series.track.key[0], series.track.direction)
        if point.failure and name[0] not in known_cases:
            kind = "has never run without failing"
        elif not (point.failure or point.value):
            kind = "has no time that can be trusted in the latest run"
        elif point.value and len(series.runs) == 1 and name in known:
            kind = "has no earlier run on a like machine and under equal settings"
        else:
            continue
        kinds.setdefault(kind, {})[name[0]] = None
    for kind, cases in kinds.items():
        first, *others = cases
        yield f"{first} {kind}" + (f", like {plural(len(others), 'other case')}" if others else "")
