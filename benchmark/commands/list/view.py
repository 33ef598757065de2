"""The view of `list`: the catalogue's categories, operators or cases, or the operators that it lacks."""

from __future__ import annotations

from typing import Any

from benchmark.commands.list.format import ListResult, ListRow
from benchmark.results.document import Column, Document, field_column, table
from benchmark.results.rows.records import as_json

_CATEGORY = field_column("category", style="choice")
_OF_CASES = [_CATEGORY, field_column("case", style="code")]
# For operators, categories and gaps alike: each fills only some of these.
_OF_OTHERS: list[Column[ListRow]] = [
    field_column("op", style="code"),
    _CATEGORY,
    Column("backward", lambda row: {True: "yes", False: "no"}.get(row.backward), "choice"),
    field_column("operators", style="number"),
    Column("cases", lambda row: _count(row.cases)),
    field_column("status", style="choice"),
    field_column("reason"),
]


def document(result: ListResult) -> Document:
    """Return the table of whatever was listed."""
    if result.coverage is not None:
        return _gaps(result.rows)
    columns = _OF_CASES if any(row.case for row in result.rows) else _OF_OTHERS
    return Document("Catalogue", [table(columns, result.rows)])


def _gaps(rows: list[ListRow]) -> Document:
    """Return the excluded functions as a paragraph for each reason, and then a table of the real gaps."""
    shown = Document("Operators that the catalogue lacks")
    excluded: dict[str | None, list[str]] = {}
    for row in rows:
        if row.status == "excluded":
            excluded.setdefault(row.reason, []).append(str(row.op))
    shown.parts += [f"Excluded ({reason}): {', '.join(names)}." for reason, names in excluded.items()]
    if gaps := [row for row in rows if row.status != "excluded"]:
        shown.parts.append(table(_OF_OTHERS, gaps))
    return shown


def _count(value: Any) -> Any:
    """Return the length of a list, and any other value as it is."""
    return len(value) if isinstance(value, list) else value


def records(result: ListResult) -> list[dict[str, Any]]:
    """Return each row as it is saved, with a count in the place of a list of cases."""
    return [{key: _count(value) for key, value in row.items()} for row in as_json(result.rows)]
