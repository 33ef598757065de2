"""The catalogue: categories, operators, cases, or what it lacks."""

from __future__ import annotations

from typing import Any

from benchmark.commands.list.format import ListResult
from benchmark.results.document import Column, Document, field_column, table
from benchmark.results.rows.records import as_json


def document(result: ListResult) -> Document:
    if any(row.case for row in result.rows):
        columns = [field_column("category"), field_column("case", style="code")]
    else:
        columns = [
            field_column("op", style="code"),
            field_column("category"),
            Column("backward", lambda row: {True: "yes", False: "no"}.get(row.backward), "text"),
            field_column("operators", style="number"),
            Column("cases", lambda row: _count(row.cases)),
            field_column("status"),
            field_column("reason"),
        ]
    title = "Catalogue" if result.coverage is None else "Operators that the catalogue lacks"
    return Document(title, [table(columns, result.rows)] if result.rows else [])


def _count(value: Any) -> Any:
    return len(value) if isinstance(value, list) else value


def records(result: ListResult) -> list[dict[str, Any]]:
    return [{key: _count(value) for key, value in row.items()} for row in as_json(result.rows)]
