"""MXNet OpPerf's JSON, which `-f opperf` also writes: `{operator: [row, ...]}`, or a list of those."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from benchmark.base.settings import PASSES, device_name
from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import quantity, result_of, row_of, timed
from benchmark.results.result import Result

_MEMORY = re.compile(r"storage_mem_alloc_(\w+)/(\d{1,9})$")
_CONTEXT = re.compile(r" ?@\w+\(\d+\)(?=>)")  # in <NDArray 5x5 @gpu(0)>


def read(document: Any) -> Result | None:
    tables = document if isinstance(document, list) else [document]
    if not all(isinstance(table, dict) for table in tables):
        return None
    entries = [
        (op, entry)
        for table in tables
        for op, listed in table.items()
        if isinstance(listed, list)
        for entry in listed
        if isinstance(entry, dict)
    ]
    if not any(key.startswith(("avg_time_", "max_storage_mem")) for _, entry in entries for key in entry):
        return None
    return result_from("OpPerf JSON", entries)


def result_from(source: str, entries: Sequence[tuple[str, Mapping[str, Any]]], **environment: Any) -> Result:
    rows = [_row(op, entry) for op, entry in entries]
    # Only the name of the memory's key tells the device, and some rows lack it or name the host's memory.
    devices = {device for _, entry in entries for device in _memory(entry)} - {None}
    if len(devices := devices - {"cpu"} or devices) == 1:
        rows = [row | {"device": next(iter(devices))} for row in rows]
    if 2 * sum("args0=" in row["case"] and "<NDArray" not in row["case"] for row in rows) > len(rows):
        timer = "opperf"  # few of MXNet's operators take positional inputs
    elif any(row[name] and row[name]["op_us"] is not None for row in rows for name in PASSES):
        timer = "mxnet profiler"
    else:
        timer = "mxnet python"
    return result_of(source, timer, rows, environment)


def case_of(op: str, inputs: Any) -> str:
    """Equal inputs give equal text, whatever their order, and whether a shape is a tuple or a list."""
    if not isinstance(inputs, dict):
        return f"{op}({'' if inputs is None else _CONTEXT.sub('', str(inputs))})"
    return f"{op}({', '.join(f'{key}={_text(inputs[key])}' for key in sorted(inputs, key=str))})"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_text(value[key])}" for key in sorted(value, key=str)) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return repr(_CONTEXT.sub("", value) if isinstance(value, str) else value)


def _memory(entry: Mapping[str, Any]) -> dict[str | None, Any]:
    found: dict[str | None, Any] = {}
    for key, value in entry.items():
        if match := _MEMORY.search(key):
            found["cpu" if match[1].startswith("cpu") else device_name(f"{match[1]}:{match[2]}")] = value
        elif key.startswith("max_storage_mem_alloc"):
            found[None] = value
    return found


def _row(op: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    case = case_of(op, entry.get("inputs"))
    passes: dict[str, dict[str, Any] | None] = {}
    for name in PASSES:
        # The key ends in the profiler's name for the operator, which may be an alias.
        keys = [key for key in entry if key.startswith(f"avg_time_{name}")]
        key = f"avg_time_{name}_{op}" if len(keys) != 1 else keys[0]
        passes[name] = timed(op_us=quantity(entry.get(key), case, 1000))
    if not any(passes.values()):  # Python's timer has one figure, which includes backward if that was run
        whole = [key for key in entry if re.match(r"avg_time_(?!forward|backward)", key)]
        passes["forward"] = timed(wall_us=quantity(entry[whole[0]], case, 1000)) if whole else None
    memory = _memory(entry)
    device = max(memory, key=lambda name: name != "cpu", default=None)
    peak = quantity(memory.get(device), case, 1000)  # in kB, whatever the heading says
    if peak is not None and (first := passes["forward"] or passes["backward"]):
        first["peak_bytes"] = round(peak)
    status = entry["status"] if entry.get("status") in list(Status) else Status.OK
    return row_of(
        case, op, **passes, status=status, reason=entry.get("reason"), **({"device": device} if device else {})
    )
