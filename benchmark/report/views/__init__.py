"""One module a kind of result.

Each has `document(result)`, for people, and `records(result)`: flat rows for CSV and data frames, with the unit in
each name. Both take the kind's typed result. So does `row_columns`, which gives the page the document's columns.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from benchmark.core.errors import unknown
from benchmark.core.results import Result
from benchmark.core.vocabulary import Flag
from benchmark.report.document import Document, Table, table

if TYPE_CHECKING:
    from benchmark.core.rows.common import TypedResult

# Each kind's view, and its type in `core/rows/`. Both are imported on first use.
_KINDS = {
    "run": ("run", "run:RunResult"),
    "list": ("listing", "listing:ListResult"),
    "parse": ("parse", "profile:ProfileResult"),
    "ab": ("comparison", "comparison:ComparisonResult"),
    "compare": ("comparison", "comparison:ComparisonResult"),
    "history": ("steps", "steps:HistoryResult"),
    "bisect": ("bisection", "bisection:BisectResult"),
    "doctor": ("doctor", "doctor:DoctorResult"),
    "verify": ("checks", "checks:VerifyResult"),
    "advise": ("advice", "advice:AdviceResult"),
    "model": ("model", "profile:ModelResult"),
    "overhead": ("overhead", "overhead:OverheadResult"),
    "range": ("ranges", "ranges:RangeResult"),
    "minimize": ("ranges", "ranges:MinimizeResult"),
}


def typed(result: Result) -> Any:
    """The `TypedResult` of its kind. For a result from the user, `loading.checked` turns a failure into one line."""
    from benchmark.core.rows.records import from_json

    if result.kind not in _KINDS:
        raise unknown("kind of result", result.kind, _KINDS)
    parts = {"kind": result.kind, "environments": result.environments, "rows": result.rows, "plain": result}
    return from_json(result.header | parts, pkgutil.resolve_name(f"benchmark.core.rows.{_KINDS[result.kind][1]}"))


def _view(kind: str) -> Any:
    return importlib.import_module(f"{__name__}.{_KINDS[kind][0]}")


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
