"""Reads opperf's own JSON."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from benchmark.base.errors import UsageError
from benchmark.base.version import FORMAT
from benchmark.results.result import Result
from benchmark.results.rows.records import Record, from_json
from benchmark.results.rows.run import RunResult


class _Head(Record):
    format: Literal[1]
    kind: str
    environments: dict[str, dict[str, Any]]


class _Frame(_Head):
    rows: list[dict[str, Any]]


def read_run(text: str) -> RunResult | None:
    """Without plain rows, which take several times the room. None for all but a run as we write it."""
    try:
        head, run = msgspec.json.decode(text, type=_Head), msgspec.json.decode(text, type=RunResult)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    run.plain = Result(head.kind, head.environments)
    return run if head.kind == "run" else None


def read(document: Any) -> Result | None:
    """Return the result that opperf has saved, of any kind, or None if the document is something else."""
    if not (isinstance(document, dict) and "format" in document and "kind" in document):
        return None
    if isinstance(document["format"], int) and document["format"] > FORMAT:
        raise UsageError(f"format {document['format']} is newer than this opperf reads ({FORMAT}); upgrade opperf")
    frame = from_json(document, _Frame)
    header = {key: value for key, value in document.items() if key not in _Frame.__struct_fields__}
    return Result(frame.kind, frame.environments, frame.rows, header)
