"""Format 1, the JSON in which results are saved. A *document* is the decoded content of such a file."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import msgspec

from benchmark.base.errors import unknown
from benchmark.base.garbage import without_collection
from benchmark.base.publishing import public_text
from benchmark.base.version import FORMAT
from benchmark.results.result import Result
from benchmark.results.rows.records import as_json, from_json

# The class of each kind of result. It is imported on first use, since most belong to a command.
_CLASSES = {
    "run": "results.rows.run:RunResult",
    "parse": "results.rows.profile:ParseResult",
    "ab": "results.rows.comparison:ComparisonResult",
    "compare": "results.rows.comparison:ComparisonResult",
    "list": "commands.list.format:ListResult",
    "history": "commands.history.format:HistoryResult",
    "bisect": "commands.bisect.format:BisectResult",
    "doctor": "commands.doctor.format:DoctorResult",
    "verify": "commands.verify.format:VerifyResult",
    "advise": "commands.advise.format:AdviceResult",
    "model": "results.rows.profile:ModelResult",
    "overhead": "results.rows.overhead:OverheadResult",
    "range": "commands.shared.ranges.format:RangeResult",
    "minimize": "commands.shared.ranges.format:MinimizeResult",
}
# Every file begins with these, after the format and the kind.
VERSION_KEYS = ("tool_version", "reference_version", "confidence")


@without_collection()
def from_document(document: Mapping[str, Any]) -> Any:
    """Check a document, and return it as the `Result` subclass of its kind. A misfit raises ValidationError."""
    kind = document["kind"]
    if kind not in _CLASSES:
        raise unknown("kind of result", kind, _CLASSES)
    return from_json(document, pkgutil.resolve_name(f"benchmark.{_CLASSES[kind]}"))


@without_collection()
def to_document(result: Result) -> dict[str, Any]:
    """Return the document that a result is saved as."""
    return {"format": FORMAT, **result.values("kind", *VERSION_KEYS), **as_json(result)}


def encode(document: Mapping[str, Any]) -> str:
    """Return a document as indented JSON with one row a line, which keeps large files small and diffs readable."""
    header = {key: value for key, value in document.items() if key not in ("environments", "rows")}
    opening = json.dumps(header | {"environments": document["environments"]}, indent=1).removesuffix("\n}")
    rows = ",\n".join("  " + _encode_row(row) for row in document["rows"])
    return f'{opening},\n "rows": [\n{rows}\n ]\n}}\n'


def encode_for_publishing(document: Mapping[str, Any]) -> str:
    """Return the text of a document's file. Calls, labels and messages may name the user's home, which no file does."""
    return public_text(encode(document))


def _encode_row(row: Mapping[str, Any]) -> str:
    try:
        return msgspec.json.encode(row).decode()
    except UnicodeError:  # a lone surrogate, from a file name or a trace
        return json.dumps(row)
