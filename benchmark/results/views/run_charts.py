"""The headline figures and the charts of a run. Of merged runs, they show each case's latest measurement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from benchmark.base.settings import PASSES
from benchmark.base.units import format_bytes, format_share
from benchmark.base.vocabulary import FAILURES, Flag, Status
from benchmark.results import charts
from benchmark.results.charts import Axis, Bar, Bars, Guide, Link, Plot, PlotSeries, Segment, grouped, shown_of
from benchmark.results.document import Chart, Column, Figure, Figures
from benchmark.results.merged_runs import latest
from benchmark.results.rows.common import Row
from benchmark.results.rows.run import RunResult, RunRow, SavedPeak
from benchmark.results.views import common, run_columns

T = TypeVar("T")
Namer = Callable[[Row], str]
_MOST_BARS = 10
_FEW_OPERATORS = 5  # too few to fill a chart with one bar each
_BOUNDS = ("overhead", "memory", "compute", "page faults")


def figures(result: RunResult, newest_run: str) -> Figures:
    """Count the rows of the newest run, which began at `newest_run`, by their status and by what bounds them."""
    current = latest(result).rows
    rows = [row for row in current if (row.created or "") >= newest_run]
    statuses = Counter(row.status for row in rows)
    bounds = Counter(run_columns.bound_name(row.in_pass("forward")) for row in rows)
    failed = sum(statuses[status] for status in FAILURES)
    operators = len({row.op for row in rows})
    shown = [
        Figure(f"{operators:,}", "operator" if operators == 1 else "operators"),
        Figure(f"{statuses[Status.OK]:,}", "case measured" if statuses[Status.OK] == 1 else "cases measured"),
        Figure(f"{failed:,}", "failed", "bad" if failed else None),
    ]
    counts = {
        "failed in an older run, and not run since": sum(row.status in FAILURES for row in current) - failed,
        "skipped": statuses[Status.SKIPPED],
        **{f"bound by {bound}": bounds[bound] for bound in _BOUNDS},
    }
    return Figures([*shown, *(Figure(f"{count:,}", label) for label, count in counts.items() if count)])


def charts_of(result: RunResult) -> list[Chart]:
    """Return the charts of a run. They leave out wrong answers, whose time is no time of that operator."""
    rows = [row for row in latest(result).rows if row.status != Status.MISMATCH and row.time_us]
    times = [run_columns.time_column(direction, result) for direction in PASSES]
    namer = common.conditions_namer(result, rows)
    return [
        _slowest(rows, times, namer),
        _furthest_from_peak(rows, namer),
        _time_against_size(rows, times, namer),
        _forward_against_backward(rows, times, namer),
        _rooflines(result, rows),
    ]


def _leaders(ranked: Sequence[T], operator: Callable[[T], str | None]) -> tuple[list[T], str]:
    """Return the top of a ranking, with each operator once if there are enough, and a sentence on what is left out."""
    firsts = [group[0] for group in grouped(ranked, operator).values()]
    if _FEW_OPERATORS <= len(firsts) < len(ranked):
        return firsts[:_MOST_BARS], shown_of(len(firsts[:_MOST_BARS]), len(ranked), "the first of each operator")
    return list(ranked[:_MOST_BARS]), shown_of(_MOST_BARS, len(ranked), "the first")


def _doubts(row: RunRow) -> list[str]:
    """Return the flags that make a row's place in a ranking unsure."""
    return [flag for flag in (Flag.BUSY, Flag.NOISY) if flag in row.flags]


def _slowest(rows: Sequence[RunRow], times: Sequence[Column[RunRow]], namer: Namer) -> Chart:
    """Rank the cases by their time, or by the time of all their calls if they have counts."""
    if rows and all(row.count for row in rows):
        columns, note = [run_columns.WEIGHTED], "The time of all calls of a case, forward plus backward."
    else:
        columns, note = list(times), "The time of one call, forward plus backward."
    ranked = sorted(rows, key=lambda row: -sum(column.number(row) or 0 for column in columns))
    leaders, left_out = _leaders(ranked, lambda row: row.op)

    def detail(row: RunRow) -> str:
        return common.joined([row.count and f"× {row.count:,}", namer(row), *_doubts(row)])

    return Chart("Slowest", note + left_out, charts.bars(leaders, columns, lambda row: row.case, detail))


def _furthest_from_peak(rows: Sequence[RunRow], namer: Namer) -> Chart:
    """Rank the passes by the share of the machine's peak that they reach, as their bound gives it."""
    shares = [
        (share, row, direction)
        for row in rows
        for direction in PASSES
        if (share := run_columns.peak_share(row.in_pass(direction)))
    ]
    leaders, left_out = _leaders(sorted(shares, key=lambda entry: entry[0]), lambda entry: entry[1].op)
    items = []
    for share, row, direction in leaders:
        detail = common.joined([direction, row.in_pass(direction).bound, namer(row), *_doubts(row)])
        segment = Segment(direction, min(share, 1), run_columns.bound_text(row.in_pass(direction)))
        items.append(Bar(row.case, detail, format_share(segment.value), [segment], Link(row)))
    note = "The share of this machine's peak that a call reaches, for calls that memory or arithmetic limits."
    return Chart("Furthest from the machine's peak", note + left_out, Bars(items, full=1))


def _time_against_size(rows: Sequence[RunRow], times: Sequence[Column[RunRow]], namer: Namer) -> Chart:
    """Plot each operator that was timed at several sizes. The one with the longest line comes first."""
    plots = {}
    for operator, of_operator in grouped(rows, lambda row: str(row.op)).items():
        if len(of_operator) < 2 or len(set(map(run_columns.ELEMENTS.number, of_operator)) - {None}) < 2:
            continue
        series = []
        conditions = list(dict.fromkeys(map(namer, of_operator)))
        # A line joins only calls that differ in nothing but their shapes.
        lines = grouped(of_operator, lambda row: (namer(row), run_columns.SHAPE.sub("", row.case)))
        for (name, _), line in lines.items():
            for place, direction in enumerate(PASSES):
                points = sorted(charts.points(line, run_columns.ELEMENTS, times[place]), key=lambda point: point.x)
                tone = charts.colour(conditions.index(name) if len(conditions) > 1 else place)
                shape: charts.Shape = "line" if direction == "forward" else "dashes"
                series.append(PlotSeries(common.joined([name, direction]), points, shape, tone))
        plots[operator] = Plot(Axis("elements in the inputs", "number"), Axis("time of a call", "time"), series)
    first = max(plots, key=lambda name: max((len(line.points) for line in plots[name].series), default=0), default="")
    names = sorted(plots, key=lambda name: (name != first, name))
    note = "One operator at each of its sizes. Backward has hollow points and dashed lines."
    return Chart("Time against size", note, {name: plots[name] for name in names}, in_rows=True)


def _forward_against_backward(rows: Sequence[RunRow], times: Sequence[Column[RunRow]], namer: Namer) -> Chart:
    """Plot each case's backward time against its forward time."""
    series = [PlotSeries(name, charts.points(group, *times)) for name, group in grouped(rows, namer).items()]
    plot = Plot(Axis("forward", "time"), Axis("backward", "time"), series, [Guide("equal", 1, 1)])
    note = "Each point is a case. Backward includes the autograd engine's fixed cost."
    return Chart("Forward against backward", note, plot)


def _rooflines(result: RunResult, rows: Sequence[RunRow]) -> Chart:
    """Plot a roofline for each machine, dtype and number of threads whose peak of arithmetic was measured."""

    def conditions(row: Row) -> tuple[object, ...]:
        return row.environment, row.machine, *row.values("device", "threads", "cache").values()

    numbers, _ = run_columns.machine_numbers(result)
    plots = {}
    for group in grouped(rows, lambda row: (conditions(row), row.value("dtype"))).values():
        first = group[0]
        roofs = _roofs([peak for peak in result.peaks if conditions(peak) == conditions(first)], first.value("dtype"))
        if not roofs:
            continue
        settings = common.settings_text(first, ("device", "dtype", "threads", "cache"))
        name = common.joined([settings, numbers.get(first.environment), first.machine])
        if name in plots:
            name += f" ({first.environment})"
        series = [
            PlotSeries(direction, charts.points(group, *run_columns.roofline_columns(direction)))
            for direction in PASSES
        ]
        plots[name] = Plot(Axis("FLOPs for each byte moved", "number"), Axis("GFLOP/s", "number"), series, roofs)
    note = "Each point is a pass. The lines are the machine's peaks: memory limits the left, and arithmetic the right."
    return Chart("Roofline", note, plots)


def _roofs(peaks: Sequence[SavedPeak], dtype: str | None) -> list[Guide]:
    """Return the lines of a roofline, or none if the run had no matrix product, and so no peak of arithmetic.

    The bandwidth depends on the cache that the data fits in: the fastest is drawn, and that of the most data.
    """
    gflop_per_s = max((peak.gflop_per_s for peak in peaks if peak.value("dtype") == dtype), default=None)
    if not gflop_per_s:
        return []
    bandwidths = {}
    if copies := [peak for peak in peaks if peak.limit == "memory"]:
        for peak in (max(copies, key=lambda peak: peak.gb_per_s), max(copies, key=lambda peak: peak.working_set_bytes)):
            bandwidths[f"on {format_bytes(peak.working_set_bytes)}"] = peak.gb_per_s
    return charts.roofs(gflop_per_s, bandwidths)
