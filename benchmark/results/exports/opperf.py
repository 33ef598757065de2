"""A `run` result in the shape that MXNet OpPerf returns and saves."""

from __future__ import annotations

from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.settings import PASSES
from benchmark.base.vocabulary import Flag
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import value_text
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views.common import varying_settings


def by_operator(result: RunResult) -> dict[str, list[dict[str, Any]]]:
    rows = result.rows
    varying = varying_settings(rows)
    found: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        name = str(row.op)
        inputs = _inputs(row.case) | {setting: row.value(setting) for setting in varying if setting != "dtype"}
        inputs |= {"run_dtype": row.value("dtype")} if "dtype" in varying else {}
        found.setdefault(name, []).append(opperf_row(row, name, inputs))
    return found


def opperf_row(row: RunRow, name: str, inputs: Any) -> dict[str, Any]:
    """Times in ms and memory in kB. A key is missing where nothing was measured."""
    timed = [one for one in row.passes if one.wall_us is not None]
    values: dict[str, float | None] = {}
    if row.profiler == "python":
        # OpPerf times forward and backward as one call. Here they are timed apart, and added.
        for prefix, key in (("avg", "average_us"), ("p50", "p50_us"), ("p90", "p90_us"), ("p99", "p99_us")):
            parts = [one.value(key) for one in timed]
            values[f"{prefix}_time_{name}"] = sum(parts) / 1000 if parts and None not in parts else None
    else:
        for direction in PASSES:
            op_us = _average_op_us(row, row.of(direction))
            values[f"avg_time_{direction}_{name}"] = op_us and op_us / 1000
    peaks = [one.peak_bytes for one in timed if one.peak_bytes is not None]
    kind, _, index = str(row.value("device")).replace("cuda", "gpu").partition(":")
    values[f"max_storage_mem_alloc_{kind}/{index or 0}"] = max(peaks) / 1000 if peaks else None
    measured = {key: float(f"{value:.6g}") for key, value in values.items() if value is not None}
    problem = {"status": row.status, "reason": row.reason} if row.reason else {}
    warning = "; ".join(flag.meaning for flag in (Flag.FEWER_THREADS, Flag.BUSY) if flag in row.flags)
    return {"inputs": inputs, **measured, **problem, **({"warning": warning} if warning else {})}


def _average_op_us(row: RunRow, one: Pass) -> float | None:
    """Return the operator's own time in the average call. On a CPU, `op_us` is its share of the best one."""
    if one.op_us and one.stretch_calls:  # a rare cost may lie outside any operator, and must not be left out
        return one.mean_us
    if one.op_us and one.best_us and one.mean_us and not one.kernels_us and row.value("device") == "cpu":
        return one.op_us * one.mean_us / one.best_us
    return one.op_us


def _inputs(case: str) -> dict[str, Any]:
    try:
        call = parse_call(case)
    except UsageError:
        return {"case": case}
    return {key if isinstance(key, str) else f"args{key}": _plain(value) for key, value in call.arguments()}


def _plain(value: Any) -> Any:
    """A tensor that has only a shape is that shape; what JSON cannot hold is its text."""
    if isinstance(value, T) and value == T(value.shape):
        return value.shape
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and value - value == 0)
    return value if is_json else value_text(value)
