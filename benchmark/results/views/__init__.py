"""The views: for each kind of result, the module that says how it is shown.

A view has two functions. `document(result)` is for people, and feeds the text, the Markdown and the page.
`records(result)` is for programs: flat rows for the CSV and data frames, with the unit in each name. A view that only
one command uses lies in that command's folder.
"""

from __future__ import annotations

import importlib
from typing import Any

from benchmark.results.document import Document, Notice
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
    """Import the view of a kind of result."""
    return importlib.import_module(f"benchmark.{_VIEWS[kind]}")


def document(result: Result) -> Document:
    """Return the document of a result: its gate's outcome, what its view shows, and its notes."""
    shown: Document = _view(result.kind).document(result)
    if result.gate:
        shown.parts.insert(0, result.gate.summary if result.gate.passed else Notice(result.gate.summary))
    shown.parts += map(Notice, result.notes)
    return shown


def records(result: Result) -> list[dict[str, Any]]:
    """Return the rows of a result as flat dictionaries."""
    return _view(result.kind).records(result)
