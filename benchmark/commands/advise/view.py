"""What `advise` found: a table of gains, and each as Python to paste."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.base.errors import one_line
from benchmark.base.settings import SETTINGS
from benchmark.base.units import format_bytes, format_time, plural
from benchmark.commands.advise.format import AdviceResult, AdviceRow, Searched
from benchmark.results.document import Column, Document, Listing, field_column, table
from benchmark.results.views import common

_MOST_LISTED, _WIDEST = 10, 48


def document(result: AdviceResult) -> Document:
    shown = Document("opperf advise", [_summary(result)])
    machines = dict.fromkeys(map(common.machine, result.environments.values()))
    shown.parts += filter(None, ["; ".join(filter(None, [*machines, common.shared_settings(result.rows)]))])
    numbers = {id(row): number for number, row in enumerate(result.rows, 1)}
    for lowers, title in ((False, None), (True, "With lower precision")):
        if rows := [row for row in result.rows if row.lowers_precision == lowers]:
            shown.parts.append(table(_columns(numbers), rows, title))
            shown.parts.append(Listing([line for row in rows for line in _lines(numbers[id(row)], row)][1:]))
    helped = {row.case for row in result.rows}
    shown.parts += _nothing([one for one in result.searched if one.case not in helped])
    return shown


def _summary(result: AdviceResult) -> str:
    cases = plural(len(result.searched), "case")
    text = f"{plural(len(result.rows), 'confirmed gain')} in {cases}." if result.rows else f"Nothing found in {cases}."
    if result.searched and not any(one.is_measured for one in result.searched):
        text = f"Could not run {cases}."
    if result.unreached:
        text += f" The budget did not reach {result.unreached:,} more; raise it."
    return text if result.complete else f"{text} The run was interrupted."


def _columns(numbers: dict[int, int]) -> list[Column[AdviceRow]]:
    return [
        Column("#", lambda row: numbers[id(row)]),
        field_column("kind"),
        Column("instead of", lambda row: one_line(row.original, _WIDEST), "code"),
        Column("calls", lambda row: row.count and f"{row.count:,}"),
        Column("time", lambda row: row.a_us and format_time(row.a_us)),
        Column("ratio", lambda row: f"{row.ratio:.3g}"),
        Column("interval", lambda row: f"{row.interval[0]:.3g} to {row.interval[1]:.3g}", spare=2),
        Column("saves", lambda row: row.saved_us and format_time(row.saved_us)),
        Column("backward", lambda row: row.backward_ratio and f"{row.backward_ratio:.3g}", spare=1),
    ]


def _lines(number: int, row: AdviceRow) -> Iterator[str]:
    yield ""
    yield f"# {number}. {1 / row.ratio:.3g} times as fast as {one_line(row.case, 240)}"
    yield from [f"# in {one_line(row.where, 400)}"] if row.where else []
    facts = [] if row.max_error is None else [f"max error {row.max_error:.2g}"]
    if row.a_bytes is not None and row.b_bytes is not None:
        facts.append(f"peak memory {format_bytes(row.b_bytes)} against {format_bytes(row.a_bytes)}")
    yield from (f"# {one_line(line, 400)}" for line in ("; ".join(facts), _in_training(row), row.caveat) if line)
    yield from row.python.splitlines()


def _in_training(row: AdviceRow) -> str | None:
    if not (row.both_ratio and row.backward_ratio and row.backward_interval and row.backward_interval[0] > 1):
        return None
    text = f"backward takes {row.backward_ratio:.3g} times as long, and both passes {row.both_ratio:.3g} times"
    return f"not for training: {text}" if row.both_ratio > 1 else text


def _nothing(searched: Sequence[Searched]) -> Iterator[str]:
    """Among many cases, only those with a reason are named."""
    named = (
        searched if len(searched) <= _MOST_LISTED else [one for one in searched if not one.is_measured][:_MOST_LISTED]
    )
    for one in named:
        start = "Nothing found for" if one.is_measured else "Could not run"
        reason = f" ({one.reason})" if one.reason else ""
        yield f"{start} {one_line(one.case, 160)}{reason}.{_tried([one]) if one.is_measured else ''}"
    if rest := [one for one in searched if one not in named]:
        yield f"Nothing found for {plural(len(rest), 'more case' if named else 'case')}.{_tried(rest)}"


def _tried(searched: Sequence[Searched]) -> str:
    counts = sum((Counter(one.tried) for one in searched), Counter[str]())
    listed = ", ".join(f"{kind} {count:,}" for kind, count in counts.most_common())
    if counts:
        return f" Tried: {listed}."
    return "" if all(one.reason for one in searched) else " No law or spelling applies."


def records(result: AdviceResult) -> list[dict[str, Any]]:
    return [
        {
            **row.values("case", "kind", "suggestion"),
            "settings": " ".join(f"{name}={value}" for name, value in row.changes.items()),
            **row.values("original", "python", "ratio"),
            **common.ends(row.interval),
            **row.values("a_us", "b_us", "count", "saved_us", "backward_ratio"),
            **common.ends(row.backward_interval, "backward_ratio_low", "backward_ratio_high"),
            "both_ratio": row.both_ratio,
            **row.values("a_bytes", "b_bytes", "max_error", "caveat", "lowers_precision", "where"),
            "flags": " ".join(row.flags),
            **row.values(*SETTINGS, *result.keys_among("created"), "command"),
        }
        for row in result.rows
    ]
