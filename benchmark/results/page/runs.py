"""The charts of a `run` result. All but those of its history show the latest run."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from benchmark.base.settings import PASSES
from benchmark.base.units import format_bytes, format_time
from benchmark.base.vocabulary import FAILURES, Flag, Status
from benchmark.results.merged_runs import latest
from benchmark.results.page import history
from benchmark.results.page.charts import (
    MOST_BARS,
    Axis,
    Bars,
    Chart,
    ChartSeries,
    Figure,
    Guide,
    Item,
    Numbered,
    Overview,
    Plot,
    counted,
    grouped,
)
from benchmark.results.page.history import Naming
from benchmark.results.rows.common import Row
from benchmark.results.rows.run import RunResult, RunRow, SavedPeak
from benchmark.results.views import common

Rows = Sequence[Numbered[RunRow]]
_SHAPE = re.compile(r"(?<=T\()\[[\d, ]*\]|(?<=^)(?!.*T\()[\w.]+\(\[[\d, ]*\]")
_FEW = MOST_BARS // 2
_BOUNDS = ("overhead", "memory", "compute")


def overview(result: RunResult) -> Overview:
    current = {id(row) for row in latest(result).rows}
    rows = [(number, row) for number, row in enumerate(result.rows) if id(row) in current]
    # The time of a wrong answer is no time of that operator.
    timed = [(number, row) for number, row in rows if row.status != Status.MISMATCH and _total(row)]
    naming = history.conditions(result)
    changes, over_time = history.of_runs(result, naming)
    charts = [*changes, _slowest(timed, naming), _furthest(timed, naming), *over_time, _sizes(timed, naming)]
    return Overview(_figures(rows, _newest_run(result)), [*charts, _passes(timed, naming), _rooflines(result, timed)])


def _time(row: RunRow, direction: str) -> float:
    return row.of(direction).time_us or 0


def _total(row: RunRow) -> float:
    return row.time_us * (row.count or 1)


def _newest_run(result: RunResult) -> str:
    """When the last of several runs of the same cases began. Shards of one run have no case in common."""
    return min((group[-1][1].created or "" for group in history.histories(result, lambda row: row.key)), default="")


def _figures(rows: Rows, since: str) -> list[Figure]:
    older = sum(row.status in FAILURES and (row.created or "") < since for _, row in rows)
    rows = [(number, row) for number, row in rows if (row.created or "") >= since]
    statuses = Counter(row.status for _, row in rows)
    bounds = Counter(row.of("forward").bound for _, row in rows)
    failed = sum(statuses[name] for name in FAILURES)
    return [
        Figure(f"{len({row.op for _, row in rows}):,}", "operators"),
        Figure(f"{statuses[Status.OK]:,}", "cases measured"),
        Figure(f"{failed:,}", "failed", "bad" if failed else None),
        *([Figure(f"{older:,}", "failed in an older run, and not run since")] if older else []),
        *([Figure(f"{statuses[Status.SKIPPED]:,}", "skipped")] if statuses[Status.SKIPPED] else []),
        *(Figure(f"{bounds[name]:,}", f"bound by {name}") for name in _BOUNDS if bounds[name]),
    ]


def _one_an_operator(bars: Sequence[tuple[RunRow, Item]]) -> tuple[list[Item], str]:
    """The first of each, unless there are too few operators to fill a chart. With words for the chart's note."""
    firsts: dict[str | None, Item] = {}
    for row, item in bars:
        firsts.setdefault(row.op, item)
    is_thinned = _FEW <= len(firsts) < len(bars)
    items = (list(firsts.values()) if is_thinned else [item for _, item in bars])[:MOST_BARS]
    return items, counted(len(items), len(bars), "the first of each operator" if is_thinned else "from the top")


def _doubts(row: RunRow) -> list[str]:
    return [flag for flag in (Flag.BUSY, Flag.NOISY) if flag in row.flags]


def _slowest(rows: Rows, naming: Naming) -> Chart:
    bars = []
    for number, row in sorted(rows, key=lambda one: -_total(one[1])):
        detail = ", ".join(filter(None, [f"× {row.count:,}" if row.count else "", naming(row), *_doubts(row)]))
        times = [_time(row, direction) * (row.count or 1) for direction in PASSES]
        bars.append((row, Item(row.case, detail, format_time(_total(row)), times, number)))
    items, which = _one_an_operator(bars)
    what = "Count times the time of a call" if any(row.count for _, row in rows) else "The time of one call"
    return Chart("Slowest", f"{what}, forward plus backward.{which}", {"": Bars(items, list(PASSES))} if items else {})


def _furthest(rows: Rows, naming: Naming) -> Chart:
    bars, working = [], []  # the second are not bound by overhead, so they have more to gain
    for number, row in rows:
        for direction in PASSES:
            bound, share = row.of(direction).bound, row.of(direction).limit_share
            if share:
                detail = ", ".join(filter(None, [direction, bound, naming(row), *_doubts(row)]))
                text = f"{share:.{0 if share >= 0.1 else 1}%}"
                bars.append((row, Item(row.case, detail, text, [share], number, tone="c2")))
                if bound != "overhead":
                    working.append(bars[-1])
    bars, left_out = (
        (working, " Calls that overhead bounds are left out.") if MOST_BARS <= len(working) < len(bars) else (bars, "")
    )
    items, which = _one_an_operator(sorted(bars, key=lambda bar: bar[1].values))
    note = f"The share that a call reaches of the measured limit that bounds it.{left_out}{which}"
    return Chart("Furthest from the machine's limit", note, {"": Bars(items, most=1)} if items else {})


def _elements(row: RunRow) -> int:
    """Of all inputs, or of the shape that a call without inputs makes. A rotation has no one size."""
    shapes = [] if ") | " in row.case else _SHAPE.findall(row.case)
    return min(sum(math.prod(map(int, re.findall(r"\d{1,19}", shape.partition("[")[2]))) for shape in shapes), 2**63)


def _sizes(rows: Rows, naming: Naming) -> Chart:
    plots = {}
    for op, group in grouped(rows, lambda row: str(row.op)).items():
        sizes = {number: size for number, row in group if (size := _elements(row))}
        if len(set(sizes.values())) < 2:
            continue
        # A line joins only calls that differ in nothing but their shapes.
        lines = grouped(group, lambda row: (naming(row), _SHAPE.sub("", row.case)))
        series = [
            ChartSeries(name or direction, sorted(points), "line" if direction == "forward" else "dashes")
            for (name, _), line in lines.items()
            for direction in PASSES
            if (
                points := [
                    [sizes[n], _time(row, direction), n] for n, row in line if n in sizes and _time(row, direction)
                ]
            )
        ]
        plots[op] = Plot(Axis("elements in the inputs", "number"), Axis("time of a call", "time"), series)
    first = max(plots, key=lambda op: max(len(one.points) for one in plots[op].series), default="")
    names = sorted(plots, key=lambda op: (op != first, op))
    note = "For one operator. Solid lines are forward, dashed ones backward."
    return Chart("Time against size", note, {name: plots[name] for name in names}, in_rows=True)


def _passes(rows: Rows, naming: Naming) -> Chart:
    both = [(number, row) for number, row in rows if all(_time(row, direction) for direction in PASSES)]
    series = [
        ChartSeries(name, [[_time(row, "forward"), _time(row, "backward"), number] for number, row in group])
        for name, group in grouped(both, naming).items()
    ]
    plot = Plot(Axis("forward", "time"), Axis("backward", "time"), series, [Guide("equal", 1, 1)])
    note = "Each point is a case. Backward includes the autograd engine's fixed cost."
    return Chart("Forward against backward", note, {"": plot} if series else {})


def _rooflines(result: RunResult, rows: Rows) -> Chart:
    def conditions(row: Row) -> tuple[object, ...]:
        return row.environment, row.machine, *row.values("device", "threads", "cache").values()

    plots = {}
    machines = history.machine_names(result)
    for group in grouped(rows, lambda row: (conditions(row), row.value("dtype"))).values():
        points: dict[str, list[list[float]]] = {direction: [] for direction in PASSES}
        for number, row in group:
            for direction in PASSES:
                one = row.of(direction)
                if one.flops and one.bytes_moved and one.gflop_per_s:
                    points[direction].append([float(f"{one.flops / one.bytes_moved:.4g}"), one.gflop_per_s, number])
        if series := [ChartSeries(name, found) for name, found in points.items() if found]:
            first = group[0][1]
            peaks = [peak for peak in result.peaks if conditions(peak) == conditions(first)]
            settings = common.settings_text(first, ("device", "dtype", "threads", "cache"))
            name = ", ".join(filter(None, [settings, machines.get(first.environment), first.machine]))
            if name in plots:
                name += f" ({first.environment})"
            axes = Axis("FLOPs a byte", "number"), Axis("GFLOP/s", "number")
            roofs = _roofs(peaks, first.value("dtype"))
            if any(roof.power == 0 for roof in roofs):  # a run without products has measured no level
                plots[name] = Plot(*axes, series, roofs)
    note = "Calls whose arithmetic is known, under the peaks that were measured on their machine."
    return Chart("Roofline", note, dict(plots))


def _roofs(peaks: Sequence[SavedPeak], dtype: str | None) -> list[Guide]:
    """The bandwidth depends on the cache that the data fits in: the fastest is drawn, and that of the most data."""
    ceiling = max((one.gflop_per_s for one in peaks if one.value("dtype") == dtype), default=None)
    guides = [Guide(f"{ceiling:,.0f} GFLOP/s", ceiling, 0)] if ceiling else []
    if streams := [one for one in peaks if one.limit == "memory"]:
        ends = [max(streams, key=lambda one: one.gb_per_s), max(streams, key=lambda one: one.working_set_bytes)]
        for one in ends[: 1 + (ends[0] is not ends[1])]:
            label = f"{one.gb_per_s:,.0f} GB/s on {format_bytes(one.working_set_bytes)}"
            guides.append(Guide(label, one.gb_per_s, 1, ceiling))
    return guides
