"""Reads opperf's own JSON."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from benchmark.base.errors import UsageError
from benchmark.base.version import FORMAT
from benchmark.results import json_format
from benchmark.results.result import Result
from benchmark.results.rows.common import Environment
from benchmark.results.rows.records import from_json
from benchmark.results.rows.run import RunResult


class _Head(msgspec.Struct):
    format: Literal[1]
    kind: str
    environments: dict[str, dict[str, Any]]


class _DecodedFrame(_Head):
    rows: list[Any]


class _EncodedFrame(_Head):
    rows: msgspec.Raw


def read_run(text: str) -> RunResult | None:
    """Decode a run straight into records, of which only the environments keep their unknown keys.

    That spares the dictionaries, which take several times the room. Return None for all but a run as we write it.
    """
    try:
        head, run = msgspec.json.decode(text, type=_EncodedFrame), msgspec.json.decode(text, type=RunResult)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    run.environments = from_json(head.environments, dict[str, Environment])
    return run if head.kind == "run" else None


def read(document: Any) -> Result | None:
    """Return the result that opperf has saved, of any kind, or None if the document is something else."""
    if not (isinstance(document, dict) and "format" in document and "kind" in document):
        return None
    if isinstance(document["format"], int) and document["format"] > FORMAT:
        raise UsageError(f"format {document['format']} is newer than this opperf reads ({FORMAT}); upgrade opperf")
    from_json(document, _DecodedFrame)
    return json_format.from_document(document)
