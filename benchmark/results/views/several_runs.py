"""What a result of merged runs adds: what has changed from run to run, and each case over time.

A pass has changed if its latest interval lies clear of an earlier run's, and also of the run's before that, so that
one bad night is no change. With times of 10, 10, 15, 15 and 15 µs, it has been 1.5 times slower since the third run.
With 10, 10, 15, 10 and 10 µs, nothing has changed. This allows neither for chance nor for the machine's speed, as
`opperf history` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmark.base.settings import PASSES
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import FAILURES, Status, Verdict
from benchmark.results import charts
from benchmark.results.charts import Axis, Link, Plot, PlotSeries, Point
from benchmark.results.document import Chart, Column, Part, field_column, number_column, table
from benchmark.results.merged_runs import seconds_of
from benchmark.results.result import Result
from benchmark.results.rows.common import R, Row
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views import common

# One value of a row over time: the name of its line, the value, and its interval.
Reading = tuple[str, float | None, Sequence[float] | None]

_MOST_DOTS = 10
_MOST_PRINTED = 20


def histories(result: Result[R], key: Callable[[R], Hashable]) -> list[list[R]]:
    """Return the rows of each case that was measured in several runs on like machines, from the earliest on."""
    dated = [row for row in result.rows if seconds_of(row.created) is not None]
    groups = charts.grouped(dated, lambda row: (key(row), result.environment_of(row).hardware)).values()
    return [
        sorted(rows, key=lambda row: row.created or "") for rows in groups if len({row.created for row in rows}) > 1
    ]


def over_time(
    cases: Sequence[Sequence[R]], conditions: Callable[[R], str], read: Callable[[R], Iterable[Reading]], y: Axis
) -> Chart:
    """Return a chart with a plot for each of `histories`, which has a line for each name that `read` gives."""
    run_name = common.run_namer([row for rows in cases for row in rows])
    plots = {}
    for rows in cases:
        places = {name: place for place, name in enumerate(dict.fromkeys(map(run_name, rows)), 1)}
        lines: dict[str, list[Point]] = {}
        for row in rows:
            for name, value, interval in read(row):
                if value:
                    lines.setdefault(name, []).append(Point(places[run_name(row)], value, Link(row), interval))
        series = [PlotSeries(name, points, "line") for name, points in lines.items()]
        x = Axis("run", "number", log=False, names=list(places))
        plots[common.joined([rows[0].case, conditions(rows[0])])] = Plot(x, y, series)
    return Chart("Over time", "One case in each run, with its intervals.", plots, wide=True, in_rows=True)


@dataclass
class Change:
    """A pass whose time has changed, or a case that has begun to fail."""

    verdict: Verdict
    before: RunRow  # the last run before the change
    since: RunRow  # the first run after it
    latest: RunRow
    direction: str | None = None
    before_us: float | None = None
    latest_us: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None  # from the ends of the two runs' intervals


def _timing(row: RunRow, direction: str) -> Pass:
    """Return a row's pass. The time of a wrong answer does not count."""
    return Pass() if row.status == Status.MISMATCH else row.in_pass(direction)


def _interval(row: RunRow, direction: str) -> tuple[float, float] | None:
    """Return the interval of a pass's time, if it has a time and an interval above zero."""
    timing = _timing(row, direction)
    return timing.time_interval_us if timing.time_us and min(timing.time_interval_us or (0,)) > 0 else None


def _changed_time(rows: Sequence[RunRow], direction: str) -> Change | None:
    """Return the most recent change in a pass's time that still holds in its latest run."""
    timed = [(row, interval) for row in rows if (interval := _interval(row, direction))]
    if not timed or timed[-1][0] is not rows[-1]:
        return None
    latest, (low, high) = timed[-1]
    # For each run, 1 if the latest is clearly slower than it, -1 if clearly faster, and 0 if they overlap.
    sides = [(low > interval[1]) - (high < interval[0]) for _, interval in timed]
    for place in reversed(range(len(timed) - 1)):
        if sides[place] and sides[max(place - 1, 0)] == sides[place]:
            before, (before_low, before_high) = timed[place]
            before_us, latest_us = before.in_pass(direction).time_us or 1, latest.in_pass(direction).time_us or 1
            verdict = Verdict.SLOWER if sides[place] > 0 else Verdict.FASTER
            ratio, interval = latest_us / before_us, (low / before_high, high / before_low)
            return Change(
                verdict, before, timed[place + 1][0], latest, direction, before_us, latest_us, ratio, interval
            )
    return None


def _changes(rows: Sequence[RunRow]) -> Iterator[Change]:
    """Yield what has changed in the history of one case."""
    working = [place for place, row in enumerate(rows) if row.status == Status.OK]
    if working and rows[-1].status in FAILURES:
        since = next(row for row in rows[working[-1] :] if row.status in FAILURES)
        yield Change(Verdict.FAILED, rows[working[-1]], since, rows[-1], rows[-1].failed_pass)
    for direction in PASSES:
        if change := _changed_time(rows, direction):
            yield change


def newest_run(cases: Sequence[Sequence[Row]]) -> str:
    """Return when the newest of several runs began, or "" for a single run.

    The shards of a run begin at different times and have no case in common, so it is the earliest time since which
    no case has been measured twice.
    """
    repeated = max((rows[-2].created or "" for rows in cases), default="")
    return min((rows[-1].created or "" for rows in cases if (rows[-1].created or "") > repeated), default="")


def changes_of(result: RunResult, cases: Sequence[Sequence[RunRow]]) -> list[Part]:
    """Return what has changed over the runs, as a sentence, charts and a table. `cases` are their `histories`."""
    newest = newest_run(cases)
    conditions = common.conditions_namer(result, result.rows)

    def importance(change: Change) -> tuple[bool, float]:
        is_stale = (change.latest.created or "") < newest
        return is_stale, -abs(math.log(change.ratio)) if change.ratio else -math.inf

    def readings(row: RunRow) -> list[Reading]:
        return [(name, _timing(row, name).time_us, _timing(row, name).time_interval_us) for name in PASSES]

    changes = sorted((change for rows in cases for change in _changes(rows)), key=importance)
    ranks = {id(change.latest): rank for rank, change in reversed(list(enumerate(changes)))}
    most_changed_first = sorted(cases, key=lambda rows: ranks.get(id(rows[-1]), len(changes)))
    return [
        _summary(changes, cases),
        *_changes_parts(changes, conditions, common.run_namer(result.rows), newest),
        over_time(most_changed_first, conditions, readings, Axis("time of a call", "time", log=False)),
    ]


def _summary(changes: Sequence[Change], cases: Sequence[Sequence[RunRow]]) -> str:
    """Count the changes, and the passes that cannot be judged."""
    counts = ", ".join(f"{figure.value} {figure.label}" for figure in common.verdict_figures(changes))
    text = f"Changes over these runs: {counts}." if changes else "No time has clearly changed over these runs."
    unjudged = sum(
        bool(_timing(rows[-1], direction).time_us) and not _interval(rows[-1], direction)
        for rows in cases
        for direction in PASSES
    )
    if unjudged:
        text += f" {plural(unjudged, 'pass')} cannot be judged, for lack of an interval in the latest run."
    return f"{text} opperf history gives verdicts that allow for chance and for the machine's speed."


def _changes_parts(
    changes: Sequence[Change], conditions: Callable[[Row], str], run_name: Callable[[Row], str], newest: str
) -> list[Part]:
    """Return the chart and the table of the changes."""

    def staleness(change: Change) -> str:
        return f"not run since {run_name(change.latest)}" if (change.latest.created or "") < newest else ""

    def remark(change: Change) -> str:
        failure = common.joined([change.latest.status, change.latest.reason], ": ")
        return common.joined([change.verdict is Verdict.FAILED and failure, staleness(change)], "; ")

    def detail(change: Change) -> str:
        since = f"since {run_name(change.since)}"
        return common.joined([change.direction, conditions(change.latest), since, staleness(change)])

    ratio = common.ratio_column("the latest time divided by the last one before the change")
    columns: list[Column[Any]] = [
        field_column("verdict", "change", "choice"),
        Column("case", lambda change: common.short_case(change.latest.case), "code"),
        Column("settings", lambda change: conditions(change.latest), "text"),
        field_column("direction", "pass", "choice"),
        Column("since", lambda change: run_name(change.since), "choice", meaning="the first run with the change"),
        number_column("before", lambda change: change.before_us, format_time),
        number_column("latest", lambda change: change.latest_us, format_time),
        ratio,
        Column("notes", remark, "text"),
    ]
    timed = [change for change in changes if change.ratio]
    dots = charts.dots(
        timed[:_MOST_DOTS],
        ratio,
        interval=lambda change: change.interval,
        label=lambda change: change.latest.case,
        detail=detail,
        tone=lambda change: charts.tone_of(change.verdict),
    )
    note = "The latest time divided by the last one before the change, where their intervals do not overlap."
    return [
        Chart("Changes in time", note + charts.shown_of(_MOST_DOTS, len(timed), "the largest"), dots, wide=True),
        table(columns, changes, "What changed", most=_MOST_PRINTED, copied=lambda change: change.latest.command),
    ]
