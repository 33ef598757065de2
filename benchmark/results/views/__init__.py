"""One module a kind of result.

Each has `document(result)`, for people, and `records(result)`: flat rows for CSV and data frames, with the unit in
each name. Both take the kind's typed result. So does `row_columns`, which gives the page the document's columns.
"""

from __future__ import annotations

import importlib
from typing import Any

from benchmark.base.vocabulary import Flag
from benchmark.results.document import Document, Table, table
from benchmark.results.result import Result

# The module of each kind's view. It is imported on first use, since most belong to a command.
_VIEWS = {
    "run": "results.views.run",
    "parse": "results.views.profile",
    "ab": "results.views.comparison",
    "compare": "results.views.comparison",
    "list": "commands.list.view",
    "history": "commands.history.view",
    "bisect": "commands.bisect.view",
    "doctor": "commands.doctor.view",
    "verify": "commands.verify.view",
    "advise": "commands.advise.view",
    "model": "commands.model.view",
    "overhead": "commands.overhead.view",
    "range": "commands.shared.ranges.view",
    "minimize": "commands.shared.ranges.view",
}


def _view(kind: str) -> Any:
    return importlib.import_module(f"benchmark.{_VIEWS[kind]}")


def document(result: Result, with_notes: bool = True) -> Document:
    """The view's document, what the rows' flags mean, and the result's `notes`."""
    shown: Document = _view(result.kind).document(result)
    if result.gate:
        shown.parts.insert(0, result.gate.summary)
    flags = dict.fromkeys(flag for row in result.rows for flag in getattr(row, "flags", ()))
    shown.parts += [f"{flag}: {Flag(flag).meaning}." for flag in flags if flag in list(Flag)]
    if with_notes:
        shown.parts += result.notes
    return shown


def row_table(result: Result) -> Table | None:
    """All rows in the document's columns, if that has a line for each row."""
    columns = getattr(_view(result.kind), "row_columns", None)
    return columns and table(columns(result), result.rows)


def records(result: Result) -> list[dict[str, Any]]:
    return _view(result.kind).records(result)
