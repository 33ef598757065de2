"""MXNet OpPerf's functions for merging and saving its shape of results."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

from benchmark.base import files
from benchmark.base.options import choice
from benchmark.results import text
from benchmark.results.document import Column, Document, Listing, Style, table
from benchmark.results.exports import records_as_csv

__all__ = ["merge_map_list", "save_to_file"]

# The column for each key of a row, by the key's start. The first that matches decides.
_HEADINGS = {
    "avg_time_forward_": "Avg Forward Time (ms)",
    "avg_time_backward_": "Avg Backward Time (ms)",
    "avg_time_": "Avg Time (ms)",
    **{f"p{percent}_time_": f"P{percent} Time (ms)" for percent in (50, 90, 99)},
    "max_storage_mem_alloc_": "Max Mem Usage (kB)",
    "reason": "Reason",
    "warning": "Warning",
}
_STYLES: dict[str, Style] = {"Operator": "text", "Inputs": "code", "Reason": "text", "Warning": "text"}


def merge_map_list(map_list: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge results into one dictionary, sorted by operator. An operator that is in several keeps all its rows."""
    merged: dict[str, Any] = {}
    for results in map_list:
        for name, rows in results.items():
            if name not in merged:
                merged[name] = rows
            elif isinstance(merged[name], list) and isinstance(rows, list):
                merged[name] = merged[name] + rows
    return dict(sorted(merged.items()))


def save_to_file(
    inp_dict: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    out_filepath: files.StrPath,
    out_format: str = "json",
    runtime_features: Mapping[str, Any] | None = None,
    profiler: str = "native",
) -> None:
    """Save `{op: [row, ...]}`, or a list of those, as json, md or csv. Like OpPerf's, it replaces an existing file.

    The columns follow from the rows, so `profiler` makes no difference.
    """
    results = inp_dict if isinstance(inp_dict, Mapping) else merge_map_list(inp_dict)
    if choice("output format", out_format, ("json", "md", "csv")) == "json":
        content = json.dumps(results, indent=4, default=_describe) + "\n"
    else:
        records = [_flat_record(name, row) for name, rows in results.items() for row in rows]
        content = records_as_csv(records) if out_format == "csv" else _as_markdown(records, runtime_features)
    files.write_text(out_filepath, content)


def _as_markdown(records: list[dict[str, Any]], features: Mapping[str, Any] | None) -> str:
    """Return the records as a Markdown table, with the runtime's `features` below it."""
    headings = ["Operator", "Inputs", *_HEADINGS.values()]
    columns = [Column(name, methodcaller("get", name), _STYLES.get(name, "number")) for name in headings]
    document = Document("Benchmark Results", [table(columns, records)])
    if features:
        document.parts.append(Listing([f"{name}: {value}" for name, value in features.items()]))
    return text.as_markdown(document)


def _describe(value: Any) -> str:
    """Return a tensor as its shape and dtype, and any other value as text."""
    return f"<Tensor {list(value.shape)} {value.dtype}>" if hasattr(value, "__dlpack__") else str(value)


def _flat_record(name: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return one row of the operator `name` as cells by their headings."""
    given = row.get("inputs", {})
    inputs = {key: _describe(value) if hasattr(value, "__dlpack__") else value for key, value in given.items()}
    record: dict[str, Any] = {"Operator": name, "Inputs": str(inputs)}
    for key, value in row.items():
        if heading := next((heading for prefix, heading in _HEADINGS.items() if key.startswith(prefix)), None):
            record[heading] = value
    return record
