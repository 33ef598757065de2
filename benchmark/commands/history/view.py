"""The view of `history`: the steps that were found in a series of runs, and a plot of each."""

from __future__ import annotations

from typing import Any

from benchmark.analysis.metrics import METRICS, WALL
from benchmark.base.units import plural
from benchmark.commands.history.format import ALL_CASES, HistoryResult, StepRow
from benchmark.results import charts
from benchmark.results.charts import Axis, Link, Plot, PlotSeries, Point
from benchmark.results.document import Chart, Column, Document, Figure, Figures, Table, field_column
from benchmark.results.views import common, comparison

_MOST_PLOTS = 300


def document(result: HistoryResult) -> Document:
    """Return the summary, the steps as plots and as a table, and what lies behind each."""
    runs = Figure(f"{len(result.runs):,}", "run" if len(result.runs) == 1 else "runs")
    figures = Figures([*common.verdict_figures(result.rows), Figure(f"{result.series:,}", "series"), runs])
    details = [field_column("op", "operator", "code"), field_column("category", style="choice"), comparison.EXPLANATION]
    steps = comparison.section("Steps", result.rows)
    table = Table(_columns(result), [steps], details=details, copied=lambda row: row.command)
    shown = Document("opperf history", [_summary(result), figures, _chart(result), table])
    shown.parts += comparison.explanations(
        [row for row in result.rows if row.explanation or (row.command or "").startswith("opperf bisect")],
        lambda row: f" at {row.at}",
    )
    return shown


def _summary(result: HistoryResult) -> str:
    """Count the steps, and say where they were looked for."""
    counts = ", ".join(f"{figure.value} {figure.label}" for figure in common.verdict_figures(result.rows))
    runs = plural(len(result.runs), "run")
    if result.runs:
        runs += f", from {result.runs[0].label} to {result.runs[-1].label}"
    return (
        f"{counts or 'There is no step'} in {runs}. A step is a lasting change in a series, which is one pass of one"
        f" case over the runs; {result.series:,} {'was' if result.series == 1 else 'were'} searched."
        f" {common.threshold_sentence(result.threshold)}"
    )


def _columns(result: HistoryResult) -> list[Column[StepRow]]:
    """Return the columns of the table of steps."""
    varying = common.varying_settings([row.b for row in result.rows if row.b])
    levels = "the usual cost of a call before the step, and after it"
    return [
        common.verdict_column(),
        Column("case", lambda row: common.short_case(row.case), "code"),
        Column("settings", lambda row: row.b and common.settings_text(row.b, varying), "choice"),
        Column("pass", lambda row: row.direction + ("" if row.metric == WALL.name else f" ({row.metric})"), "choice"),
        field_column("at", style="choice", meaning="the first run with the change"),
        Column("last unchanged", lambda row: row.before, "text", spare=2),
        Column("from", lambda row: row.shown_amount("a"), meaning=levels),
        Column("to", lambda row: row.shown_amount("b"), meaning=levels),
        common.ratio_column("the cost after the step divided by the cost before it"),
        common.interval_column(spare=1),
        common.notes_column(lambda row: row.reason),
    ]


def _chart(result: HistoryResult) -> Chart:
    """Return a plot for each step that has a series of values."""
    rows = [row for row in result.rows if row.points]
    x = Axis("run", "number", log=False, names=[run.label for run in result.runs])
    plots = {
        f"{number}. {row.case}, {row.direction}: {row.verdict} at {row.at}": _plot(row, x)
        for number, row in enumerate(rows[:_MOST_PLOTS], 1)
    }
    note = "Each point is a run. The line is the usual cost between the steps."
    return Chart("Over time", note + charts.shown_of(_MOST_PLOTS, len(rows), "the first"), plots, True, in_rows=True)


def _plot(row: StepRow, x: Axis) -> Plot:
    """Plot the series in which a step lies. A run's place on the axis counts from 1, and `row.run` from 0."""
    if row.case == ALL_CASES:
        y = Axis("median, relative to before the step", "ratio", log=False, from_zero=False)
    elif METRICS.get(row.metric, WALL).unit == "us":
        y = Axis("time of a call", "time", log=False, from_zero=False)
    else:
        y = Axis(row.metric, "number", log=False, from_zero=False)
    points = [Point(place, value, Link(row)) for place, value in enumerate(row.points or (), 1) if value]
    levels = [Point(end, value) for first, last, value in row.levels or () for end in (first + 0.5, last + 1.5)]
    first_changed = [point for point in points if point.x == row.run + 1]
    series = [
        PlotSeries("a run", [point for point in points if point not in first_changed], tone=charts.colour(0)),
        PlotSeries(f"first changed: {row.at}", first_changed, tone=charts.tone_of(row.verdict)),
        PlotSeries("usual cost", levels, "level", "calm"),
    ]
    return Plot(x, y, series)


def records(result: HistoryResult) -> list[dict[str, Any]]:
    """Return a flat row for each step: a comparison's columns, and the runs around the step."""
    own = [row.values("at", "before", "run") for row in result.rows]
    return [
        {"case": row["case"], "pass": row["pass"], **more, **row}
        for row, more in zip(comparison.records(result), own, strict=True)
    ]
