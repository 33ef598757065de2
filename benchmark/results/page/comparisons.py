"""The charts of results that hold ratios: `ab`, `compare`, `range` and `minimize`."""

from __future__ import annotations

from collections import Counter
from typing import Any

from benchmark.analysis.stats import log
from benchmark.base.units import format_time
from benchmark.base.vocabulary import Verdict
from benchmark.commands.shared.ranges.format import MinimizeResult, Nodes, RangeResult, RangeRow
from benchmark.commands.shared.ranges.view import ops_text
from benchmark.results.page import history
from benchmark.results.page.charts import (
    TONES,
    Axis,
    Chart,
    ChartSeries,
    Dots,
    Figure,
    Guide,
    Item,
    Overview,
    Plot,
    counted,
    grouped,
    tone_of,
)
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow
from benchmark.results.views.common import ratio_text
from benchmark.results.views.comparison import importance

_LEAST_DOTS, _MOST_DOTS = 12, 25


def _dot(number: int, row: ComparisonRow | RangeRow, label: str, detail: str) -> Item:
    assert row.ratio
    return Item(
        label, detail, f"{ratio_text(row.ratio)}×", [row.ratio], number, row.interval, tone_of(row.verdict, "calm")
    )


def verdicts(result: ComparisonResult) -> Overview:
    counts, naming = Counter(row.verdict for row in result.rows), history.conditions(result)
    figures = [Figure(f"{counts[name]:,}", str(name), tone_of(name)) for name in Verdict if counts[name]]
    rated = [(number, row) for number, row in enumerate(result.rows) if row.ratio]
    rated.sort(key=lambda one: (one[1].verdict not in TONES, -abs(log(one[1].ratio or 1))))
    count = min(max(sum(row.verdict in TONES for _, row in rated), _LEAST_DOTS), _MOST_DOTS)
    items = [
        _dot(
            number,
            row,
            row.b.case if row.b and row.b.case else row.case,
            ", ".join(filter(None, [f"{row.verdict}{_against(row)}", row.direction, naming(row)])),
        )
        for number, row in sorted(rated[:count], key=lambda one: (one[1].verdict not in TONES, -(one[1].ratio or 1)))
    ]
    a, b = result.side_names
    which = counted(count, len(rated), "changes first, the largest of them")
    note = f"Each ratio of {b} over {a}, with its interval. The band is the threshold.{which}"
    dots = Dots(items, threshold=result.threshold)
    charts = [Chart("What changed", note, {"": dots} if items else {}, wide=True)]
    timed = grouped([one for one in rated if one[1].a_us], lambda row: row.verdict)
    if len(rated) > count and timed:
        series = [
            ChartSeries(str(name), [[row.a_us, row.ratio, n] for n, row in timed[name]], tone=tone_of(name, "calm"))
            for name in reversed(Verdict)
            if name in timed
        ]
        plot = Plot(Axis(f"time on {a}", "time"), Axis(f"{b} over {a}", "ratio"), series, [Guide("equal", 1, 0)])
        charts.append(Chart("Every ratio", "A change among short calls points to overhead.", {"": plot}, wide=True))
    # A case has a row for each pass in one run, which is no history.
    cases = history.histories(result, lambda row: (row.case, row.b and row.b.key))
    cases = [group for group in cases if len({(row.direction, row.created) for _, row in group}) > _passes(group)]
    charts.append(history.over_time(cases, naming, lambda row: [(row.direction, row.ratio, row.interval)], "ratio"))
    return Overview(figures, charts, sorted(range(len(result.rows)), key=lambda n: importance(result.rows[n])))


def _against(row: ComparisonRow) -> str:
    is_other_call = row.b and row.b.case and row.b.case != row.case
    return f", against {row.names[0] if row.names else row.case}" if is_other_call else ""


def _passes(group: list[tuple[int, ComparisonRow]]) -> int:
    return len({row.direction for _, row in group})


def _nodes(span: Nodes) -> str:
    return f"nodes {span[0]} to {span[1]}"


def ranges(result: RangeResult) -> Overview:
    items = [
        _dot(number, row, _nodes(row.range), ops_text(row.ops)) for number, row in enumerate(result.rows) if row.ratio
    ]
    dots = Dots(items[:_MOST_DOTS], threshold=result.threshold)
    return Overview(
        [],
        [
            Chart(
                "B over A",
                f"With its interval.{counted(_MOST_DOTS, len(items), 'the first')}",
                {"": dots} if items else {},
                wide=True,
            )
        ],
    )


def search(result: MinimizeResult) -> Overview:
    blocks = [
        _block(span, row.gap_us / (row.copies or 1), None, row.ops, row.module)
        for row in result.survey
        for span in row.spans or [row.range]
    ]
    found = [
        _block(span, row.lost_us / len(row.copies), number, row.ops, row.module)
        for number, row in enumerate(result.rows)
        if row.lost_us and row.copies
        for span in row.copies
    ]
    series = [
        ChartSeries("a block that loses", [one for one in blocks if one[1] > 0], "blocks", "c1"),
        ChartSeries("a block that gains", [one for one in blocks if one[1] <= 0], "blocks", "good"),
        ChartSeries("a range that was found", found, "blocks", "bad"),
    ]
    plot = Plot(Axis("node", "number", False), Axis("B minus A", "time", False), [one for one in series if one.points])
    note = "The time that B loses or gains in each block by itself, and in the ranges that explain the loss."
    whole = {"on A": result.whole.a_us, "on B": result.whole.b_us} if result.whole else {}
    figures = [Figure(format_time(time), label) for label, time in whole.items() if time]
    figures.append(Figure(f"{len(result.rows):,}", "found", "bad" if result.rows else None))
    gap = Chart("The gap along the graph", note, {"": plot} if plot.series else {}, wide=True)
    return Overview(figures, [gap, *ranges(result).charts])


def _block(span: Nodes, gap_us: float, number: int | None, ops: list[str], module: str) -> list[Any]:
    return [span[0], gap_us, number, span[1] + 1, ", ".join(filter(None, [_nodes(span), ops_text(ops), module]))]
