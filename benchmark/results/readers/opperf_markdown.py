"""Reads MXNet OpPerf's Markdown tables. Columns are found by their headings, since releases order them differently."""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.results.readers import opperf_json
from benchmark.results.readers.common import quantity
from benchmark.results.result import Result

# A heading's letters, and the key that the column has in OpPerf's JSON.
_COLUMNS = {
    "operator": "op",
    "inputs": "inputs",
    "avgforwardtimems": "avg_time_forward_",
    "avgbackwardtimems": "avg_time_backward_",
    "avgtimems": "avg_time_",
    "maxmemusagestoragebytes": "max_storage_mem_alloc_",
}
_NOTHING = re.compile(r"[-\u2013\u2014]*|n/?a|none", re.IGNORECASE)
_VERSION = re.compile(r"MXNet\s+-\s+v?(\d[\w.]*)")
_BARE_OBJECT = re.compile(r"(?<=[:\[,] )<[^<>]*>")


def read(text: str) -> Result | None:
    """Return the result in OpPerf's Markdown, or None if the text is something else."""
    keys: list[str | None] | None = None  # of the current table's columns
    entries: list[tuple[str, dict[str, Any]]] = []
    has_table = False
    for number, line in enumerate(text.split("\n"), 1):
        if "|" not in line:
            keys = None if line.lstrip().startswith("#") else keys
            continue
        cells = [cell.strip().strip("`*") for cell in re.split(r"(?<!\\)\|", line.strip().strip("|"))]
        headings = [_COLUMNS.get(re.sub(r"[^a-z]", "", cell.lower())) for cell in cells]
        if "op" in headings and any(key and key.startswith("avg_time") for key in headings):
            keys = headings
            has_table = True
        elif keys and not all(re.fullmatch(r"[-:\s]*", cell) for cell in cells):
            if len(cells) == len(keys):
                entries.append(_parse_row(dict(zip(keys, cells, strict=True)), number))
            elif line.lstrip().startswith("|"):
                raise UsageError(f"line {number} has {len(cells)} cells, but the table's heading has {len(keys)}")
    if not has_table:
        return None
    version = _VERSION.search(text)
    return opperf_json.result_from("OpPerf Markdown", entries, mxnet=version and version[1].rstrip("."))


def _parse_row(cells: dict[str | None, str], number: int) -> tuple[str, dict[str, Any]]:
    """Return the operator of the row at line `number`, and the row as OpPerf's JSON would have it."""
    entry: dict[str, Any] = {
        key: quantity(cell, f"line {number}")
        for key, cell in cells.items()
        if key not in (None, "op", "inputs") and key and not _NOTHING.fullmatch(cell)
    }
    entry["inputs"] = _parse_inputs(cells.get("inputs", "").replace("\\_", "_"), number)
    return cells["op"].replace("\\_", "_"), entry


def _parse_inputs(text: str, number: int) -> Any:
    """Return the dictionary of inputs that Python printed into a cell, or the cell's text if that cannot be parsed."""
    if _NOTHING.fullmatch(text):
        return None
    if text.startswith("{") and not text.endswith("}"):
        raise UsageError(f"line {number}: the inputs are cut short: {one_line(text, 80)}")
    text = re.sub(r"\s+", " ", re.sub("[\u2018\u2019]", "'", text))
    for attempt in (text, _BARE_OBJECT.sub(lambda match: repr(match[0]), text)):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(attempt)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            continue
    return text
