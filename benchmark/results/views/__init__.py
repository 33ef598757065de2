"""One module a kind of result.

Each has `document(result)`, for people, and `records(result)`: flat rows for CSV and data frames, with the unit in
each name. Both take the kind's typed result. So does `row_columns`, which gives the page the document's columns.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from benchmark.base.errors import unknown
from benchmark.base.vocabulary import Flag
from benchmark.results.document import Document, Table, table
from benchmark.results.result import Result

if TYPE_CHECKING:
    from benchmark.results.rows.common import TypedResult

# The module of each kind's view, and its type. Both are imported on first use, since most belong to a command.
_KINDS = {
    "run": ("results.views.run", "results.rows.run:RunResult"),
    "parse": ("results.views.profile", "results.rows.profile:ProfileResult"),
    "ab": ("results.views.comparison", "results.rows.comparison:ComparisonResult"),
    "compare": ("results.views.comparison", "results.rows.comparison:ComparisonResult"),
    "list": ("commands.list.view", "commands.list.format:ListResult"),
    "history": ("commands.history.view", "commands.history.format:HistoryResult"),
    "bisect": ("commands.bisect.view", "commands.bisect.format:BisectResult"),
    "doctor": ("commands.doctor.view", "commands.doctor.format:DoctorResult"),
    "verify": ("commands.verify.view", "commands.verify.format:VerifyResult"),
    "advise": ("commands.advise.view", "commands.advise.format:AdviceResult"),
    "model": ("commands.model.view", "results.rows.profile:ModelResult"),
    "overhead": ("commands.overhead.view", "results.rows.overhead:OverheadResult"),
    "range": ("commands.shared.ranges.view", "commands.shared.ranges.format:RangeResult"),
    "minimize": ("commands.shared.ranges.view", "commands.shared.ranges.format:MinimizeResult"),
}


def typed(result: Result) -> Any:
    """The `TypedResult` of its kind. For a result from the user, `loading.checked` turns a failure into one line."""
    from benchmark.results.rows.records import from_json

    if result.kind not in _KINDS:
        raise unknown("kind of result", result.kind, _KINDS)
    parts = {"kind": result.kind, "environments": result.environments, "rows": result.rows, "plain": result}
    return from_json(result.header | parts, pkgutil.resolve_name(f"benchmark.{_KINDS[result.kind][1]}"))


def _view(kind: str) -> Any:
    return importlib.import_module(f"benchmark.{_KINDS[kind][0]}")


def document(result: TypedResult[Any], with_notes: bool = True) -> Document:
    """The view's document, what the rows' flags mean, and the result's `notes`."""
    shown: Document = _view(result.kind).document(result)
    if result.gate:
        shown.parts.insert(0, result.gate.summary)
    flags = dict.fromkeys(flag for row in result.rows for flag in getattr(row, "flags", ()))
    shown.parts += [f"{flag}: {Flag(flag).meaning}." for flag in flags if flag in list(Flag)]
    if with_notes:
        shown.parts += result.notes
    return shown


def row_table(result: TypedResult[Any]) -> Table | None:
    """All rows in the document's columns, if that has a line for each row."""
    columns = getattr(_view(result.kind), "row_columns", None)
    return columns and table(columns(result), result.rows)


def records(result: TypedResult[Any]) -> list[dict[str, Any]]:
    return _view(result.kind).records(result)
