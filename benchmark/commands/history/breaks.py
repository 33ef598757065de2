"""Finds where series end: at another machine, in a failure, or because a case is no longer run."""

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
    """Yield a row for the first run under each new set of conditions, which says what has changed."""
    seen: set[Hashable] = set()
    places = [place for place, run in enumerate(saved.runs) if run.points]
    for last, first in zip([None, *places], places, strict=False):
        run = saved.runs[first]
        conditions = {(track.conditions, *run.about.values()) for track in run.points}
        if last is not None and conditions - seen:
            earlier = saved.runs[last]
            changed = what_differs(saved, next(iter(earlier.points.values())), next(iter(run.points.values())))
            changed += differences.between([earlier.about], [run.about])
            if changed:
                row = row_of_all(saved, next(iter(run.points)), last, first, _median_change(earlier, run))
                row.verdict = Verdict.MACHINE
                row.reason = f"{'; '.join(changed)}. Each has series of its own"
                yield row
        seen |= conditions


def _median_change(earlier: SavedRun, later: SavedRun) -> float | None:
    """Return the median log ratio of the passes that both runs have, whatever their settings."""
    before, after = (
        {(track.case, track.direction): log(point.value) for track, point in run.points.items() if point.value}
        for run in (earlier, later)
    )
    changes = [after[key] - before[key] for key in before.keys() & after.keys()]
    return statistics.median(changes) if changes else None


def missing(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> list[StepRow]:
    """Return a row for each case with a pass that the latest runs no longer have, under any settings.

    If all cases end at the same run, one row stands for them.
    """
    latest: dict[tuple[str, str], TimeSeries] = {}  # for each case and pass, the series that goes on longest
    for series in all_series:
        name = series.track.case, series.track.direction
        latest[name] = max(latest.get(name, series), series, key=_last_run)
    whole_runs = [place for place, run in enumerate(saved.runs) if run.is_whole]
    rows: dict[str, StepRow] = {}
    for (case, _), series in latest.items():
        last = _last_run(series)
        since = [place for place in whole_runs if place > last]
        if series.runs and since:
            row = rows.setdefault(case, step_row(saved, series.track, last, since[0], None))
            row.verdict = Verdict.MISSING
            row.reason = f"no later run has its {series.track.metric}".replace("wall", "time")
            row.statuses = [Status.OK, Status.SKIPPED if case in saved.runs[-1].cases else Status.ABSENT]
    are_all_missing = len(rows) == len({case for case, _ in latest})
    if len(rows) > 1 and are_all_missing and len({row.run for row in rows.values()}) == 1:
        series = max(latest.values(), key=_last_run)
        first = next(iter(rows.values()))
        row = row_of_all(saved, series.track, _last_run(series), first.run, None)
        row.verdict = Verdict.MISSING
        row.reason = first.reason
        row.statuses = [Status.OK, Status.SKIPPED]
        return [row]
    return [*rows.values()]


def _last_run(series: TimeSeries) -> int:
    return max(series.points)


def failures(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> tuple[list[StepRow], list[str]]:
    """Return rows for the cases that once ran and now fail, on any machine, and the names of those that run again."""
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
            row.reason = row.reason or point.failure
            row.explanation = what_differs(saved, points[good[-1]][1], point)
        elif bad:
            track, _ = points[bad[-1]]
            mended[f"{track.case} at {saved.runs[bad[-1]].label}"] = None
    return [*failing.values()], [*mended]


def unjudged_in_latest(saved: SavedRuns, all_series: Sequence[TimeSeries]) -> Iterator[str]:
    """Yield a line for each reason why passes of the latest run cannot be judged. A case that is new needs none."""
    latest = len(saved.runs) - 1
    known_passes = {
        (series.track.case, series.track.direction) for series in all_series if series.runs and series.runs[0] < latest
    }
    known_cases = {case for case, _ in known_passes}
    cases_by_reason: dict[str, dict[str, None]] = {}
    for series in all_series:
        if latest not in series.points:
            continue
        point = series.points[latest]
        case = series.track.case
        if point.failure and case not in known_cases:
            reason = "has never run without failing"
        elif not (point.failure or point.value):
            reason = "has no time that can be trusted in the latest run"
        elif point.value and len(series.runs) == 1 and (case, series.track.direction) in known_passes:
            reason = "has no earlier run on a like machine and under equal settings"
        else:
            continue
        cases_by_reason.setdefault(reason, {})[case] = None
    for reason, (first, *others) in cases_by_reason.items():
        yield f"{first} {reason}" + (f", like {plural(len(others), 'other case')}" if others else "")
