"""The view of `parse`: what each operator in a profile cost. `model` shows the same table and charts."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

from msgspec import UNSET

from benchmark.base.settings import PASSES
from benchmark.base.units import format_time
from benchmark.results import charts
from benchmark.results.charts import Axis, Bars, Guide, Plot, PlotSeries
from benchmark.results.document import Chart, Column, Document, Notice, field_column, number_column, table
from benchmark.results.rows.diagnosis import Rates
from benchmark.results.rows.profile import ParseResult, ProfileResult, ProfileRow, Totals
from benchmark.results.rows.records import Record
from benchmark.results.views import diagnosis
from benchmark.results.views.common import joined, pass_keys

_CLOCKS = {"cpu": "CPU", "device": "device"}
_SHORT = {"forward": "fwd", "backward": "bwd"}
_MEANINGS = {
    "cpu": "the time that the CPU spent in all calls of the operator (fwd is forward, and bwd backward)",
    "device": "the time that the device spent on the kernels which those calls launched",
    "mean": "the mean time of one call",
    "inclusive": "the time of all calls, with the operators that they call in turn",
    "places": "how many places in the model call it. The module and line are the costliest; --by place shows all",
}
_MOST_BARS = 15
# Kernels' names run to thousands of characters. JSON and CSV have them whole.
_KERNEL_WIDTH = 120
_NAMESPACES = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def document(result: ProfileResult) -> Document:
    """Return a GPU trace's diagnosis, and then charts and a table for each profile in the result."""
    shown = Document("Operator times in a profile")
    if isinstance(result, ParseResult):
        if result.findings:
            shown.parts.append(" ".join(result.findings))
        shown.parts += diagnosis.device_parts(result.timeline)
        if result.limits and result.limits.calls:
            shown.parts += diagnosis.limit_parts(result.limits)
    for rows in charts.grouped(result.rows, lambda row: row.environment).values():
        environment = result.environment_of(rows[0])
        title = environment.source and f"{environment.source} ({environment.dump_format})"
        has_sum = len(rows) > 1 and any(row.cpu_share is not None or row.device_share is not None for row in rows)
        shown.parts += charts_of(rows, environment.source if len(result.environments) > 1 else None)
        shown.parts.append(table(columns_of(rows), rows, title, totals=[total_of(rows)] if has_sum else []))
    shown.parts += [Notice(f"Warning: {warning}.") for warning in result.warnings]
    return shown


def columns_of(rows: Sequence[ProfileRow]) -> list[Column[ProfileRow]]:
    """Return the columns of a table of operators."""
    columns: list[Column[ProfileRow]] = [
        field_column("op", style="code"),
        field_column("phase", style="choice"),
        field_column("shape", style="code"),
        Column("kernel", lambda row: _shortened(row.kernel), "code"),
        field_column("input_dtype", "dtype", "choice"),
    ]
    for direction in PASSES:
        columns.append(_pass_column(direction, "calls", "calls", "{:,}".format))
        for clock, word in _CLOCKS.items():
            columns.append(_time_column(direction, clock))
            # The mean of a text table's self times would say little, so its inclusive time has that place.
            is_flat = any(getattr(row.in_pass(direction), f"inclusive_{clock}_us") is not UNSET for row in rows)
            kind = "inclusive" if is_flat else "mean"
            key = f"{kind}_{clock}_us"
            columns.append(_pass_column(direction, f"{word} {kind}", key, format_time, 1, _MEANINGS[kind]))
        columns += diagnosis.rate_columns(methodcaller("in_pass", direction), f"{_SHORT[direction]} ", spare=2)
    return [
        *columns,
        *map(_share_column, _CLOCKS),
        field_column("module", style="code"),
        field_column("line", style="code"),
        Column("places", lambda row: f"{row.places:,}" if (row.places or 0) > 1 else "", meaning=_MEANINGS["places"]),
    ]


def _pass_column(
    direction: str, heading: str, key: str, show: Callable[[float], str], spare: int = 0, meaning: str = ""
) -> Column[ProfileRow]:
    """Return the column of one field of a pass. A zero has no unit."""
    return number_column(
        f"{_SHORT[direction]} {heading}",
        lambda row: row.in_pass(direction).value(key),
        lambda value: show(value) if value else "0",
        spare,
        meaning,
    )


def _time_column(direction: str, clock: str) -> Column[ProfileRow]:
    """Return the column of the time that all calls of an operator took in one pass, on the CPU or on the device."""
    return _pass_column(direction, _CLOCKS[clock], f"{clock}_us", format_time, meaning=_MEANINGS[clock])


def _share_column(clock: str) -> Column[ProfileRow]:
    """Return the column of an operator's share of the whole profile, even if only some operators are shown."""
    word = _CLOCKS[clock]
    return number_column(
        f"{word} %",
        lambda row: row.value(f"{clock}_share"),
        lambda share: f"{100 * share:.1f}",
        meaning=f"the operator's share of all {word} time in the profile, forward and backward together",
    )


def charts_of(rows: Sequence[ProfileRow], source: str | None = None) -> list[Chart]:
    """Return the charts of a table of operators, for each clock. `source` names the profile among several."""
    start = f"{source}. " if source else ""
    slowest, plots = [], {}
    for clock, word in reversed(_CLOCKS.items()):
        times = [_time_column(direction, clock) for direction in PASSES]
        bars, left_out = _slowest(rows, times, _share_column(clock))
        note = f"{start}The {word} time of all calls of an operator, with its share of the whole profile.{left_out}"
        slowest.append(Chart(f"Slowest by {word} time", note, bars))
        axes = Axis(f"forward, {word} time", "time"), Axis(f"backward, {word} time", "time")
        plots[f"{word} time"] = Plot(*axes, [PlotSeries("", charts.points(rows, *times))], [Guide("equal", 1, 1)])
    return [*slowest, Chart("Forward against backward", f"{start}Each point is an operator.", plots)]


def _slowest(
    rows: Sequence[ProfileRow], times: Sequence[Column[ProfileRow]], share: Column[ProfileRow]
) -> tuple[Bars, str]:
    """Return bars for the rows with the most time in these columns, and a sentence on what is left out."""
    ranked = sorted(rows, key=lambda row: -sum(column.number(row) or 0 for column in times))
    bars = charts.bars(
        ranked[:_MOST_BARS],
        times,
        label=lambda row: joined(
            [row.op, row.phase and f"({row.phase})", row.shape, _shortened(row.kernel), row.place], " "
        ),
        detail=lambda row: share.text(row) and f"{share.text(row)}%",
    )
    return bars, charts.shown_of(len(bars.items), len(rows), "the slowest")


def _shortened(kernel: str | None) -> str:
    """Return the start of a kernel's name, without the namespaces that nearly all have."""
    text = _NAMESPACES.sub("", kernel or "")
    return text if len(text) <= _KERNEL_WIDTH else text[: _KERNEL_WIDTH - 3] + "..."


def total_of(rows: Sequence[ProfileRow]) -> ProfileRow:
    """Return a row with the sums of the times and shares. Times without shares overlap, and have no sum."""
    clocks = [clock for clock in _CLOCKS if any(row.value(f"{clock}_share") is not None for row in rows)]

    def added(cells: Sequence[Record], ending: str) -> dict[str, Any]:
        known = {key: [cell.value(key) for cell in cells] for key in (f"{clock}_{ending}" for clock in clocks)}
        return {key: sum(filter(None, values)) for key, values in known.items() if set(values) - {None}}

    forward, backward = (Totals(**added([row.in_pass(name) for row in rows], "us")) for name in PASSES)
    return ProfileRow(op="total", forward=forward, backward=backward, **added(rows, "share"))


def records(result: ProfileResult) -> list[dict[str, Any]]:
    """Return a flat row for each operator, with each pass's totals under that pass's name."""
    used = pass_keys(result)
    fields = ["calls", "cpu_us", "mean_cpu_us", "device_us", "mean_device_us"]
    fields += [key for key in ("inclusive_cpu_us", "inclusive_device_us") if key in used]
    rates = [key for key in Rates.field_names() if key in used]
    details = result.keys_among("shape", "kernel")
    origins = result.keys_among("input_dtype", "module", "line", "places", "phase")
    return [
        {
            **row.values("op", *details),
            **{f"{name}_{key}": row.in_pass(name).value(key) for name in PASSES for key in fields},
            **row.values("cpu_share", "device_share"),
            "source": result.environment_of(row).source,
            **row.values(*origins),
            **{f"{name}_{key}": row.in_pass(name).value(key) for name in PASSES for key in rates},
        }
        for row in result.rows
    ]
