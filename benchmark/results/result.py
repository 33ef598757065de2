"""Results and their JSON, format 1. Rows are plain dictionaries here, so unknown keys survive loading and saving.

`core/rows/` has them as types, which is how they are made and read.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmark.analysis.stats import CONFIDENCE
from benchmark.base.publishing import environment_id
from benchmark.base.settings import SETTING_NAMES
from benchmark.base.version import FORMAT, REFERENCE_VERSION, VERSION

PlainRow = dict[str, Any]

KEY_SETTINGS = (*SETTING_NAMES, "no_repeat", "preload")


@dataclass
class Result:
    """`header` holds the other top-level keys. Its `notes` are sentences that every rendering shows."""

    kind: str
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: list[PlainRow] = field(default_factory=list)
    header: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        own = {"tool_version": VERSION, "reference_version": REFERENCE_VERSION, "confidence": CONFIDENCE}
        self.header = own | self.header

    def add_environment(self, environment: Mapping[str, Any]) -> str:
        """Returns the id by which rows name it. Equal environments have equal ids in every file."""
        name = environment_id(environment)
        self.environments[name] = dict(environment)
        return name


def row_key(row: Mapping[str, Any]) -> tuple[Any, ...]:
    """`Row.key` of a plain row."""
    return (row.get("case"), *(row.get(name) or None for name in KEY_SETTINGS))


def dumps(result: Result) -> str:
    """Indented JSON with one row a line, which keeps large files small and their diffs readable."""
    import msgspec

    head = {"format": FORMAT, "kind": result.kind, **result.header, "environments": result.environments}
    rows = ",\n".join("  " + _encode(row, msgspec.json.encode) for row in result.rows)
    return f'{json.dumps(head, indent=1)[:-2]},\n "rows": [\n{rows}\n ]\n}}\n'


def _encode(row: PlainRow, fast: Any) -> str:
    try:
        return fast(row).decode()
    except UnicodeError:  # a lone surrogate, from a file name or a trace
        return json.dumps(row)
