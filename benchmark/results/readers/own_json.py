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
    """The keys that every saved result has beside its rows."""

    format: Literal[1]
    kind: str
    environments: dict[str, dict[str, Any]]


class _DecodedFrame(_Head):
    """The outline of a result, for checking a document that has been decoded already."""

    rows: list[Any]


class _EncodedFrame(_Head):
    """The outline of a result, with its rows left undecoded so that it is quick to read."""

    rows: list[msgspec.Raw]


def read_unchanged(text: str, keeps_unknown_keys: bool) -> Result | None:
    """Return the result in a text that is as opperf wrote it, or None, which leaves the text to `read`.

    msgspec decodes several times faster than `json`, but it refuses NaN, and other output around the document. If a run
    need not keep its unknown keys, it is decoded straight into records, in a fraction of the memory.
    """
    try:
        head = msgspec.json.decode(text, type=_EncodedFrame)
        if keeps_unknown_keys or head.kind != "run":
            return json_format.from_document(msgspec.json.decode(text))
        run = msgspec.json.decode(text, type=RunResult)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    run.environments = from_json(head.environments, dict[str, Environment])  # comparisons name any key that differs
    return run


def read(document: Any) -> Result | None:
    """Return the result that opperf has saved, of any kind, or None if the document is something else."""
    if not (isinstance(document, dict) and "format" in document and "kind" in document):
        return None
    if isinstance(document["format"], int) and document["format"] > FORMAT:
        raise UsageError(f"format {document['format']} is newer than this opperf reads ({FORMAT}); upgrade opperf")
    from_json(document, _DecodedFrame)
    return json_format.from_document(document)
