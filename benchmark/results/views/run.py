"""The view of `run`: a table with the times of each case. Its columns and its charts have modules of their own."""

from __future__ import annotations

from collections import Counter
from typing import Any

from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import Flag, Status
from benchmark.results.charts import grouped
from benchmark.results.document import Document, Section, Table
from benchmark.results.rows.run import Pass, PassColumns, RunResult, RunRow
from benchmark.results.views import common, run_charts, run_columns, several_runs

_FEW = 12  # rows, which need no headings of categories between them
_ALWAYS = ("op_us", "first_us", "peak_bytes")  # are columns, even where no pass has them


def document(result: RunResult) -> Document:
    """Return the machines and settings, what has changed if there are several runs, the charts, and the table."""
    rows = result.rows
    _, machines = run_columns.machine_numbers(result)
    shown = Document("Operator times", [*machines])
    if settings := common.shared_settings(rows):
        shown.parts.append(settings)
    cases = several_runs.histories(result, lambda row: row.key)
    shown.parts.append(run_charts.figures(result, several_runs.newest_run(cases)))
    if cases:
        shown.parts += several_runs.changes_of(result, cases)
    shown.parts += run_charts.charts_of(result)
    columns = run_columns.columns_of(result)
    shown.parts.append(Table(columns, _sections(rows), details=run_columns.details(), copied=lambda row: row.command))
    shown.parts.append(tally(result))
    if total := step_total(rows):
        shown.parts.append(total)
    return shown


def _sections(rows: list[RunRow]) -> list[Section]:
    """Split a long run by category. Cases with counts are those of a model, and keep their order."""
    categories = grouped(rows, lambda row: row.category)
    if len(rows) <= _FEW or len(categories) < 2 or any(row.count for row in rows):
        return [Section(None, rows)]
    return [Section(category, members) for category, members in categories.items()]


def step_total(rows: list[RunRow]) -> str | None:
    """Add up the cases of a model's step, if the rows are those of one run under one set of settings."""
    if not any(Flag.IN_STEP in row.flags for row in rows) or len({row.case for row in rows}) < len(rows):
        return None
    totals = {name: sum((row.count or 0) * (row.in_pass(name).time_us or 0) for row in rows) for name in PASSES}
    parts = [f"{format_time(total_us)} {name}" for name, total_us in totals.items() if total_us]
    return f"With their counts, the calls add up to {' and '.join(parts)}."


def tally(result: RunResult) -> str:
    """Count the rows by their status, as in "3 rows: 2 ok, 1 error."."""
    counts = Counter(row.status for row in result.rows)
    each = ", ".join(f"{counts[status]:,} {status}" for status in dict.fromkeys([*Status, *counts]) if counts[status])
    text = common.joined([plural(len(result.rows), "row"), each], ": ") + "."
    return text if result.complete else f"{text} The run is unfinished; repeat it with --resume to complete it."


def records(result: RunResult) -> list[dict[str, Any]]:
    """Return a flat row for each case, with each pass's fields under that pass's name."""
    optional = result.keys_among("count", "no_repeat", "preload", "machine", "created", "label")
    problem = ["reason", *result.keys_among("failed_pass")]
    used = common.pass_keys(result).union(_ALWAYS)
    fields = [field for field in PassColumns.field_names() if field in used]
    return [
        {
            **row.values("case", "op", "category", *SETTINGS, *optional, "status"),
            **{f"{name}_{key}": value for name in PASSES for key, value in _flat(row.in_pass(name), fields).items()},
            **row.values(*problem),
            "flags": " ".join(row.flags),
            **result.environment_of(row).values("torch", "cpu"),
            "command": row.command,
        }
        for row in result.rows
    ]


def _flat(timing: Pass, fields: list[str]) -> dict[str, Any]:
    """Return these fields of a pass, with the ends of its intervals as columns of their own."""
    flat = {"wall_us": timing.wall_us} | common.ends(timing.wall_interval_us, "wall_low_us", "wall_high_us")
    flat |= timing.values(*fields)
    if "best_us" in fields:
        flat |= common.ends(timing.best_interval_us, "best_low_us", "best_high_us") | timing.values("best_reference_us")
    return flat
