"""Reads MXNet OpPerf's JSON, which `-f opperf` also writes: `{operator: [row, ...]}`, or a list of those."""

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
    """Return the result in OpPerf's JSON, or None if the document is something else."""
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
    """Return a result from pairs of an operator and one of its rows in OpPerf's JSON. `source` names the format."""
    rows = [_row(op, entry) for op, entry in entries]
    # Only the name of the memory's key tells the device, and some rows lack it or name the host's memory.
    devices = {device for _, entry in entries for device in _memory_by_device(entry)} - {None}
    devices = (devices - {"cpu"}) or devices
    if len(devices) == 1:
        rows = [row | {"device": next(iter(devices))} for row in rows]
    return result_of(source, _timer_of(rows), rows, environment)


def _timer_of(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return which timer took these times, as the file does not say: opperf's, MXNet's profiler, or Python's."""
    positional = sum("args0=" in row["case"] and "<NDArray" not in row["case"] for row in rows)
    if positional > len(rows) / 2:
        return "opperf"  # few of MXNet's operators take positional inputs
    if any(row[name] and row[name]["op_us"] is not None for row in rows for name in PASSES):
        return "mxnet profiler"
    return "mxnet python"


def case_of(op: str, inputs: Any) -> str:
    """Return the case's name. Equal inputs give equal text, whatever their order, and whether a shape is a tuple or a
    list.
    """
    if not isinstance(inputs, dict):
        return f"{op}({'' if inputs is None else _CONTEXT.sub('', str(inputs))})"
    return f"{op}({', '.join(f'{key}={_format_input(inputs[key])}' for key in sorted(inputs, key=str))})"


def _format_input(value: Any) -> str:
    """Return an input's canonical text: tuples as lists, keys sorted, 1.0 as 1, and arrays without their device."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_input, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_format_input(value[key])}" for key in sorted(value, key=str)) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return repr(_CONTEXT.sub("", value) if isinstance(value, str) else value)


def _memory_by_device(entry: Mapping[str, Any]) -> dict[str | None, Any]:
    """Return a row's peak memory by the device that its key names, or under None if the key names none."""
    memory: dict[str | None, Any] = {}
    for key, value in entry.items():
        if match := _MEMORY.search(key):
            memory["cpu" if match[1].startswith("cpu") else device_name(f"{match[1]}:{match[2]}")] = value
        elif key.startswith("max_storage_mem_alloc"):
            memory[None] = value
    return memory


def _row(op: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return our row for one of OpPerf's, whose times are in ms."""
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
    memory = _memory_by_device(entry)
    device = max(memory, key=lambda name: name != "cpu", default=None)
    peak = quantity(memory.get(device), case, 1000)  # in kB, whatever the heading says
    if peak is not None and (first := passes["forward"] or passes["backward"]):
        first["peak_bytes"] = round(peak)
    status = entry["status"] if entry.get("status") in list(Status) else Status.OK
    row = row_of(case, op, **passes, status=status, reason=entry.get("reason"))
    if device:
        row["device"] = device
    return row
