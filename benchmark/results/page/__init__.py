"""Renders a document as one HTML file that needs nothing else.

The document travels as JSON, and the scripts build the page from it out of text nodes, so no label is ever markup.
The page knows no kind of result: every cell, sentence and plotted number comes from the document.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

import msgspec

from benchmark.results.charts import TONES, Link
from benchmark.results.document import Chart, Column, Document, Drawing, Figures, Listing, Notice, Part, Table, legend

_SCRIPTS = ("base.js", "view.js", "lists.js", "plot.js", "search.js", "table.js", "main.js")


def as_page(document: Document, byline: str) -> str:
    """Return the HTML of a document. The byline stands beside its title."""
    script = "\n".join(map(_read, _SCRIPTS))
    return Template(_read("page.html")).substitute(
        title=html.escape(document.title),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_as_json(_content(document, byline)).replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    """Return the text of a file in this folder."""
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _as_json(content: dict[str, Any]) -> str:
    """Encode the content, with null for numbers that are not finite, which JSON lacks."""
    try:
        return msgspec.json.encode(content).decode()
    except UnicodeError:  # a lone surrogate, from a file name or a trace
        return json.dumps(json.loads(json.dumps(content), parse_constant=lambda name: None))


def _content(document: Document, byline: str) -> dict[str, Any]:
    """Return a document as the scripts read it. The rows of all its tables are numbered through, for the links."""
    rows = [row for part in document.parts if isinstance(part, Table) for row in part.rows]
    row_numbers: dict[int, int] = {}
    for number, row in enumerate(rows):
        row_numbers.setdefault(id(row), number)
    return {
        "title": document.title,
        "byline": byline,
        "tones": [(str(word), tone) for word, tone in TONES.items()],
        "notices": [str(part) for part in document.parts if isinstance(part, Notice)],
        "parts": [content for part in document.parts if (content := _part_content(part, row_numbers))],
    }


def _part_content(part: Part, row_numbers: dict[int, int]) -> dict[str, Any] | None:
    """Return a part as the scripts read it, or None if it is empty or is shown elsewhere."""
    if isinstance(part, Notice):
        return None
    if isinstance(part, str):
        return {"type": "paragraph", "text": str(part)}
    if isinstance(part, Listing):
        return {"type": "listing", "lines": list(part.lines), "comments": list(part.comments)}
    if isinstance(part, Figures):
        return {"type": "figures", "figures": list(part.figures)} if part.figures else None
    if isinstance(part, Chart):
        return _chart_content(part, row_numbers)
    return _table_content(part)


def _chart_content(chart: Chart, row_numbers: dict[int, int]) -> dict[str, Any] | None:
    """Return a chart with a row's number in the place of each link, or None if it has nothing to draw."""

    def number_of(link: Link) -> int:
        if id(link.row) not in row_numbers:
            raise ValueError(f"the chart {chart.title!r} draws a row that is in none of the document's tables")
        return row_numbers[id(link.row)]

    named = {"": chart.drawings} if isinstance(chart.drawings, Drawing) else chart.drawings
    drawings = [(name, drawing) for name, drawing in named.items() if not drawing.is_empty()]
    if not drawings:
        return None
    return {
        "type": "chart",
        "title": chart.title,
        "note": chart.note,
        "wide": chart.wide,
        "inRows": chart.in_rows,
        "drawings": msgspec.to_builtins(drawings, enc_hook=number_of),
    }


def _table_content(table: Table) -> dict[str, Any] | None:
    """Return a table with all of its rows, by column, or None if it has no row."""
    rows = table.rows
    if not rows:
        return None
    columns, shown = [], []
    for column in table.columns:
        if content := _column_content(column, rows, table.totals):
            content["values"] = [column.number(row) for row in rows] if column.value else None
            columns.append(content)
            shown.append(column)
    return {
        "type": "table",
        "count": len(rows),
        "sections": [
            {"title": section.title, "count": len(section.rows), "folded": section.folded}
            for section in table.sections
            if section.rows
        ],
        "columns": columns,
        "details": [content for column in table.details if (content := _column_content(column, rows, ()))],
        "copied": [_copied_lines(table, row) for row in rows],
        "legend": legend(shown, rows),
    }


def _copied_lines(table: Table, row: Any) -> list[str] | None:
    """Return the lines that a row's button copies. A command is one line, even if it holds a line break."""
    copied = table.copied(row) if table.copied else None
    if not copied:
        return None
    return [copied] if isinstance(copied, str) else list(copied)


def _column_content(column: Column[Any], rows: list[Any], totals: Sequence[Any]) -> dict[str, Any] | None:
    """Return a column's cells, or None if all are empty. Where all are equal, it holds only one."""
    cells = [column.text(row) for row in rows]
    total_cells = [column.text(row) for row in totals]
    if not (any(cells) or any(total_cells)):
        return None
    return {
        "heading": column.heading,
        "style": column.style,
        "spare": column.spare,
        "meaning": column.meaning,
        "cells": cells if len(set(cells)) > 1 else cells[:1],
        "totals": total_cells,
    }
