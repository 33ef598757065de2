"""Merged runs: what tells their rows apart, what changed, and each case over time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmark.analysis.stats import log
from benchmark.base.settings import PASSES
from benchmark.base.vocabulary import FAILURES, Status
from benchmark.results.merged_runs import seconds_of
from benchmark.results.page.charts import (
    MOST_BARS,
    Axis,
    Chart,
    ChartSeries,
    Dots,
    Item,
    Numbered,
    Plot,
    Unit,
    counted,
    grouped,
)
from benchmark.results.result import Result
from benchmark.results.rows.common import R, Row
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.run import RunResult, RunRow
from benchmark.results.views import common

# One pass or ratio of a row: its name, its value and its interval.
Reading = tuple[str, float | None, Sequence[float] | None]
Naming = Callable[[Row], str]


def machine_names(result: Result) -> dict[str | None, str]:
    """A short name for each environment, if the machines are unlike."""
    kinds = {name: one.hardware for name, one in result.environments.items()}
    distinct = list(dict.fromkeys(kinds.values()))
    return {
        name: f"machine {distinct.index(kind) + 1} ({kind[-1] or kind[0]})"
        for name, kind in kinds.items()
        if len(distinct) > 1
    }


def conditions(result: Result) -> Naming:
    """Names the settings and the machine of a row, as far as they vary."""

    def side(row: Row) -> Row:
        return (row.b or row.a or row) if isinstance(row, ComparisonRow) else row

    varying, machines = common.varying_settings(list(map(side, result.rows))), machine_names(result)
    return lambda row: ", ".join(
        filter(None, [common.settings_text(side(row), varying), machines.get(row.environment)])
    )


def histories(result: Result[R], key: Callable[[R], Any]) -> list[list[Numbered[R]]]:
    """For each case that has several runs on like machines, its rows from the earliest on."""
    dated = [(number, row) for number, row in enumerate(result.rows) if seconds_of(row.created) is not None]
    groups = grouped(dated, lambda row: (key(row), result.environment_of(row).hardware)).values()
    return [sorted(group, key=lambda one: one[1].created or "") for group in groups if len(group) > 1]


def over_time(
    cases: Iterable[list[Numbered[R]]], naming: Naming, read: Callable[[R], list[Reading]], unit: Unit
) -> Chart:
    plots = {}
    for group in cases:
        lines: dict[str, list[list[Any]]] = {}
        for number, row in group:
            for name, value, interval in read(row):
                if value:
                    lines.setdefault(name, []).append([seconds_of(row.created), value, number, *(interval or ())])
        if lines:
            label = ", ".join(filter(None, [group[0][1].case, naming(group[0][1])]))
            y = Axis("time of a call" if unit == "time" else unit, unit, log=False)
            series = [ChartSeries(name, points, "line") for name, points in lines.items()]
            plots[label] = Plot(Axis("run (UTC)", "date", log=False), y, series)
    return Chart("Over time", "One case in each run, with its intervals.", dict(plots), in_rows=True)


def _times(row: RunRow) -> list[Reading]:
    if row.status == Status.MISMATCH:
        return []
    return [(name, row.of(name).time_us, row.of(name).time_interval_us) for name in PASSES]


def of_runs(result: RunResult, naming: Naming) -> tuple[list[Chart], list[Chart]]:
    """What changed, and each case over time, the most changed first. Both are empty for a single run."""
    cases = histories(result, lambda row: row.key)
    if not cases:
        return [], []
    moves = [(place, item) for place, group in enumerate(cases) for item in _moves(group[-2][1], group[-1], naming)]
    moves.sort(key=lambda move: -abs(log(move[1].values[0])))
    order = dict.fromkeys([*(place for place, _ in moves), *range(len(cases))])
    note = (
        f"The latest run over the one before, for the {len(moves):,} passes whose intervals do not overlap."
        f"{counted(MOST_BARS, len(moves), 'the largest')} Some differ by chance: opperf compare gives verdicts."
    )
    if broken := [new.case for *_, (_, old), (_, new) in cases if old.status == Status.OK and new.status in FAILURES]:
        note += f" Began to fail: {'; '.join(broken[:MOST_BARS])}.{counted(MOST_BARS, len(broken), 'the first')}"
    changed = Chart("What changed", note, {"": Dots([item for _, item in moves[:MOST_BARS]])}, wide=True)
    return [changed], [over_time([cases[place] for place in order], naming, _times, "time")]


def _moves(before: RunRow, after: Numbered[RunRow], naming: Naming) -> Iterable[Item]:
    number, row = after
    for (name, x, old), (_, y, new) in zip(_times(before), _times(row), strict=False):
        if x and y and old and new and min(*old, *new) > 0 and (new[0] > old[1] or new[1] < old[0]):
            detail, interval = ", ".join(filter(None, [name, naming(row)])), [new[0] / old[1], new[1] / old[0]]
            yield Item(
                row.case, detail, f"{common.ratio_text(y / x)}×", [y / x], number, interval, "bad" if y > x else "good"
            )
