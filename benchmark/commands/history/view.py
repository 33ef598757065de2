"""The steps that `history` found."""

from __future__ import annotations

from collections import Counter
from typing import Any

from benchmark.analysis.metrics import WALL
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.history.format import HistoryResult, StepRow
from benchmark.results.document import Column, Document, field_column
from benchmark.results.views import common, comparison


def document(result: HistoryResult) -> Document:
    shown = Document("opperf history", [_summary(result)])
    shown.parts += comparison.limited(row_columns(result), result.rows, "Steps") if result.rows else []
    shown.parts += comparison.explanations(
        [row for row in result.rows if row.explanation or (row.command or "").startswith("opperf bisect")],
        lambda row: f" at {row.at}",
    )
    return shown


def _summary(result: HistoryResult) -> str:
    counts = Counter(row.verdict for row in result.rows)
    found = ", ".join(f"{counts[name]:,} {name}" for name in Verdict if counts[name]) or "no step"
    ends = f", from {result.runs[0].label} to {result.runs[-1].label}" if result.runs else ""
    searched = f"{result.series:,} series in {plural(len(result.runs), 'run')}{ends}"
    return f"{searched}: {found} (threshold {result.threshold * 100:g}%)."


def row_columns(result: HistoryResult) -> list[Column[StepRow]]:
    varying = common.varying_settings([row.b for row in result.rows if row.b])
    return [
        field_column("verdict"),
        Column("case", lambda row: common.short_case(row.case), "code"),
        Column("settings", lambda row: row.b and common.settings_text(row.b, varying), "text"),
        Column("pass", lambda row: row.direction + ("" if row.metric == WALL.name else f" ({row.metric})"), "text"),
        field_column("at"),
        Column("last unchanged", lambda row: row.before, "text", spare=2),
        Column("from", lambda row: row.shown_amount("a")),
        Column("to", lambda row: row.shown_amount("b")),
        common.RATIO[0],
        Column("interval", common.RATIO[1].cell, spare=1),
        field_column("reason", "notes"),
    ]


def records(result: HistoryResult) -> list[dict[str, Any]]:
    own = [row.values("at", "before", "run") for row in result.rows]
    return [
        {"case": row["case"], "pass": row["pass"], **more, **row}
        for row, more in zip(comparison.records(result), own, strict=True)
    ]
