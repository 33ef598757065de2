"""What each operator in a profile cost."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import UNSET

from benchmark.base.settings import PASSES
from benchmark.base.units import format_time
from benchmark.results.document import Column, Document, field_column, table
from benchmark.results.rows.profile import ProfileResult, ProfileRow, Totals
from benchmark.results.rows.records import Record
from benchmark.results.views.common import pass_keys

_CLOCKS = {"cpu": "CPU", "device": "device"}
_SHORT = {"forward": "fwd", "backward": "bwd"}
# Kernels' names run to thousands of characters. JSON and CSV have them whole.
_KERNEL_WIDTH = 120
_NAMESPACES = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def document(result: ProfileResult) -> Document:
    shown = Document("Operator times in a profile")
    for name in dict.fromkeys(row.environment for row in result.rows):
        rows = [row for row in result.rows if row.environment == name]
        environment = result.environment_of(rows[0])
        title = environment.source and f"{environment.source} ({environment.dump_format})"
        has_sum = len(rows) > 1 and any(row.cpu_share is not None or row.device_share is not None for row in rows)
        shown.parts.append(table(columns_of(rows), [*rows, total_of(rows)] if has_sum else rows, title))
    shown.parts += [f"Warning: {warning}." for warning in result.warnings]
    return shown


def row_columns(result: ProfileResult) -> list[Column[ProfileRow]]:
    source = Column[ProfileRow]("source", lambda row: result.environment_of(row).source, "text")
    return [*columns_of(result.rows), *[source][: len(result.environments) > 1]]


def columns_of(rows: Sequence[ProfileRow]) -> list[Column[ProfileRow]]:
    columns: list[Column[ProfileRow]] = [
        field_column("op", style="code"),
        field_column("shape", style="code"),
        Column("kernel", lambda row: _shortened(row.kernel), "code"),
        field_column("input_dtype", "dtype"),
    ]
    for name in PASSES:
        columns.append(Column(f"{_SHORT[name]} calls", _cell(name, "calls", "{:,}".format)))
        for clock, word in _CLOCKS.items():
            # The mean of a text table's self times would say little, so its inclusive time has that place.
            is_flat = any(getattr(row.of(name), f"inclusive_{clock}_us") is not UNSET for row in rows)
            heading, key = ("inclusive", f"inclusive_{clock}_us") if is_flat else ("mean", f"mean_{clock}_us")
            columns.append(Column(f"{_SHORT[name]} {word}", _cell(name, f"{clock}_us", format_time)))
            columns.append(Column(f"{_SHORT[name]} {word} {heading}", _cell(name, key, format_time), spare=1))
    columns += [Column(f"{word} %", _share(clock)) for clock, word in _CLOCKS.items()]
    columns += [field_column("module", style="code"), field_column("line", style="code")]
    return [*columns, Column("of", lambda row: f"{row.places:,}" if (row.places or 0) > 1 else "")]


def _cell(name: str, key: str, show: Callable[[Any], str]) -> Callable[[ProfileRow], str]:
    def cell(row: ProfileRow) -> str:
        value = row.of(name).value(key)
        return "" if value is None else show(value) if value else "0"

    return cell


def _share(clock: str) -> Callable[[ProfileRow], str]:
    return lambda row: "" if (share := row.value(f"{clock}_share")) is None else f"{100 * share:.1f}"


def _shortened(kernel: str | None) -> str:
    text = _NAMESPACES.sub("", kernel or "")
    return text if len(text) <= _KERNEL_WIDTH else text[: _KERNEL_WIDTH - 3] + "..."


def total_of(rows: Sequence[ProfileRow]) -> ProfileRow:
    """Times without shares overlap, and have no sum."""
    clocks = [clock for clock in _CLOCKS if any(row.value(f"{clock}_share") is not None for row in rows)]

    def added(cells: Sequence[Record], ending: str) -> dict[str, Any]:
        known = {key: [cell.value(key) for cell in cells] for key in (f"{clock}_{ending}" for clock in clocks)}
        return {key: sum(filter(None, values)) for key, values in known.items() if set(values) - {None}}

    forward, backward = (Totals(**added([row.of(name) for row in rows], "us")) for name in PASSES)
    return ProfileRow(op="total", forward=forward, backward=backward, **added(rows, "share"))


def records(result: ProfileResult) -> list[dict[str, Any]]:
    used = pass_keys(result)
    fields = [key for key in Totals.field_names() if key in used or getattr(Totals(), key) is not UNSET]
    details = result.keys_among("shape", "kernel")
    origins = result.keys_among("input_dtype", "module", "line", "places")
    return [
        {
            **row.values("op", *details),
            **{f"{name}_{key}": row.of(name).value(key) for name in PASSES for key in fields},
            **row.values("cpu_share", "device_share"),
            "source": result.environment_of(row).source,
            **row.values(*origins),
        }
        for row in result.rows
    ]
