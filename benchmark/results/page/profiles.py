"""The charts of results that split a time: among operators (`parse`, `model`), or among layers (`overhead`)."""

from __future__ import annotations

from benchmark.base.settings import PASSES
from benchmark.base.units import format_time
from benchmark.results.page import history
from benchmark.results.page.charts import (
    Axis,
    Bars,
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
)
from benchmark.results.rows.overhead import OverheadResult
from benchmark.results.rows.profile import ProfileResult, ProfileRow
from benchmark.results.views.common import signed_time

_MOST_OPERATORS = 15


def operators(result: ProfileResult) -> Overview:
    naming = history.conditions(result)

    def source(row: ProfileRow) -> str:
        dump = result.environment_of(row).source
        return ", ".join(filter(None, [row.model or dump, "training" if row.train else "", naming(row)]))

    bars, plots, figures, most_rows = {}, {}, [], 0
    for name, rows in grouped(enumerate(result.rows), source).items():
        for clock, word in (("device_us", "device"), ("cpu_us", "CPU")):
            times = {number: [row.of(one).value(clock) or 0 for one in PASSES] for number, row in rows}
            total = sum(map(sum, times.values()))
            if not total:
                continue
            has_shares = any(row.value(clock.replace("_us", "_share")) for _, row in rows)  # else the times overlap
            label = ", ".join(filter(None, [name, f"{word} time"]))
            figures += [Figure(format_time(total), f"{label} in all")] if has_shares else []
            most_rows = max(most_rows, len(rows))
            items = [
                Item(
                    " ".join(filter(None, [row.op, row.shape, row.kernel, row.place])),
                    f"{sum(times[number]) / total:.1%}" if has_shares else "",
                    format_time(sum(times[number])),
                    times[number],
                    number,
                )
                for number, row in sorted(rows, key=lambda one: -sum(times[one[0]]))[:_MOST_OPERATORS]
            ]
            bars[label] = Bars(items, list(PASSES))
            if points := [[*both, number] for number, both in times.items() if all(both)]:
                axes = Axis("forward", "time"), Axis("backward", "time")
                plots[label] = Plot(*axes, [ChartSeries("", points)], [Guide("equal", 1, 1)])
    note = f"The total over all calls of an operator.{counted(_MOST_OPERATORS, most_rows, 'the slowest')}"
    slowest = Chart("Slowest", note, dict(bars), wide=not plots)
    return Overview(figures, [slowest, Chart("Forward against backward", "Each point is an operator.", dict(plots))])


def ladders(result: OverheadResult) -> Overview:
    naming = history.conditions(result)
    dots: dict[str, Dots] = {}
    for number, row in enumerate(result.rows):
        if row.added_us is not None:
            name = ", ".join(filter(None, [row.call or row.op, naming(row), (row.created or "")[:19]]))
            item = Item(row.rung, "", signed_time(row.added_us), [row.added_us], number, row.added_interval_us)
            dots.setdefault(name, Dots([], "time")).items.append(item)
    added = Chart("What each layer adds", "Over the plain call, with its interval.", dict(dots), wide=True)
    cases = history.histories(result, lambda row: row.key)
    return Overview([], [added, history.over_time(cases, naming, lambda row: [("", row.wall_us, None)], "time")])
