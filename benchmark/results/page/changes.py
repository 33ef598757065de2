"""The charts of when something changed: `history` and `bisect`."""

from __future__ import annotations

from collections import Counter

from benchmark.analysis.metrics import METRICS, WALL
from benchmark.base.vocabulary import RevisionVerdict, Verdict
from benchmark.commands.bisect.format import BisectResult
from benchmark.commands.bisect.view import short
from benchmark.commands.history.format import ALL_CASES, HistoryResult, StepRow
from benchmark.results.page.charts import (
    Axis,
    Chart,
    ChartSeries,
    Dots,
    Figure,
    Item,
    Overview,
    Plot,
    Unit,
    counted,
    tone_of,
)
from benchmark.results.views import common

_MOST_PLOTS = 300


def steps(result: HistoryResult) -> Overview:
    counts = Counter(row.verdict for row in result.rows)
    figures = [Figure(f"{counts[name]:,}", str(name), tone_of(name)) for name in Verdict if counts[name]]
    figures += [Figure(f"{result.series:,}", "series"), Figure(f"{len(result.runs):,}", "runs")]
    drawn = [(number, row) for number, row in enumerate(result.rows) if row.points]
    plots = {_name(number, row): _plot(result, number, row) for number, row in drawn[:_MOST_PLOTS]}
    note = f"Each run's value, and the levels between the steps.{counted(_MOST_PLOTS, len(drawn), 'the first')}"
    return Overview(figures, [Chart("Steps", note, dict(plots), wide=True, in_rows=True)])


def _name(number: int, row: StepRow) -> str:
    return f"{number + 1}. {row.case}, {row.direction}: {row.verdict} at {row.at}"


def _plot(result: HistoryResult, number: int, row: StepRow) -> Plot:
    is_time = METRICS.get(row.metric, WALL).unit == "us"
    unit: Unit = "ratio" if row.case == ALL_CASES else "time" if is_time else "number"
    points = [[place + 1, value, number] for place, value in enumerate(row.points or ()) if value]
    line = [[end, value, None] for first, last, value in row.levels or () for end in (first + 0.5, last + 1.5)]
    series = [
        ChartSeries("a run", [point for point in points if point[0] != row.run + 1], tone="c1"),
        ChartSeries(
            f"first changed: {row.at}",
            [point for point in points if point[0] == row.run + 1],
            tone=tone_of(row.verdict, "c2"),
        ),
        ChartSeries("level", line, "level", "calm"),
    ]
    x = Axis("run", "number", log=False, names=[run.label for run in result.runs])
    y = Axis(
        {"ratio": "over the level before", "time": "time of a call"}.get(unit, row.metric),
        unit,
        log=False,
        from_zero=False,
    )
    return Plot(x, y, [one for one in series if one.points])


def revisions(result: BisectResult) -> Overview:
    found = Figure(short(result.commit), "first bad revision", "bad") if result.commit else Figure("none", "found")
    items = [
        Item(
            short(row.commit),
            ", ".join(filter(None, ["first bad" if row.commit == result.commit else row.counts_as, row.subject])),
            f"{common.ratio_text(row.ratio)}×",
            [row.ratio],
            number,
            row.interval,
            "bad" if row.counts_as is RevisionVerdict.BAD else "calm",
        )
        for number, row in enumerate(result.rows)
        if row.ratio
    ]
    note = "Each revision over the good end, with its interval, in the order of the search."
    chart = Chart("Revisions", note, {"": Dots(items, threshold=result.threshold)} if items else {}, wide=True)
    return Overview([found, Figure(f"{len(result.rows):,}", "tried")], [chart])
