"""A result as one HTML file that needs nothing else.

The result travels as JSON, and the scripts build the page from it out of text nodes, so no label is ever markup.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

import msgspec

from benchmark.results import views
from benchmark.results.document import LeftOut
from benchmark.results.page import changes, comparisons, profiles, runs
from benchmark.results.page.charts import Overview
from benchmark.results.page.columns import columns_of
from benchmark.results.result import Result

_SCRIPTS = ("base.js", "view.js", "lists.js", "plot.js", "table.js", "main.js")
# A kind that is not here still gets its view's document and a table of its records.
_OVERVIEWS: dict[str, Callable[[Any], Overview]] = {
    "run": runs.overview,
    "ab": comparisons.verdicts,
    "compare": comparisons.verdicts,
    "history": changes.steps,
    "bisect": changes.revisions,
    "range": comparisons.ranges,
    "minimize": comparisons.search,
    "parse": profiles.operators,
    "model": profiles.operators,
    "overhead": profiles.ladders,
}
_TABLES_ARE_ROWS = ("run", "ab", "compare", "parse", "list", "history", "doctor")


def page(result: Result) -> str:
    content = _content(result)
    style, script = _file("page.css"), "\n".join(map(_file, _SCRIPTS))
    return Template(_file("page.html")).substitute(
        title=html.escape(content["title"]),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_json(content).replace("<", "\\u003c"),
    )


def _file(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _json(content: dict[str, Any]) -> str:
    """With null for what is not finite, which JSON lacks."""
    try:
        return msgspec.json.encode(content).decode()
    except UnicodeError:  # a lone surrogate, from a file name or a trace
        return json.dumps(json.loads(json.dumps(content, default=asdict), parse_constant=lambda name: None))


def _content(result: Result) -> dict[str, Any]:
    document, records = views.document(result, with_notes=False), views.records(result)
    overview = _OVERVIEWS[result.kind](result) if result.kind in _OVERVIEWS else Overview()
    parts = document.parts
    first = next((place for place, part in enumerate(parts) if not isinstance(part, str)), len(parts))
    rest = parts[first:]
    if result.kind in _TABLES_ARE_ROWS:
        rest = [part for part in rest if isinstance(part, str) and not isinstance(part, LeftOut)]
    return {
        "title": document.title,
        "byline": " · ".join(filter(None, [f"opperf {result.tool_version}", (result.created or "")[:10]])),
        "intro": parts[:first],
        "notes": result.notes if result.complete else ["This result is unfinished.", *result.notes],
        "figures": overview.figures,
        "charts": [chart for chart in overview.charts if chart.drawings],
        "count": len(records),
        "order": overview.order,
        "columns": columns_of(result.kind, records),
        "table": views.row_table(result),
        "parts": rest,
        "partsFirst": result.kind not in _TABLES_ARE_ROWS,
    }
