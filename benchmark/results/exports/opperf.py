"""Exports a `run` result in the shape that MXNet OpPerf returns and saves."""

from __future__ import annotations

import math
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
    """Return OpPerf's entries, one for each row, by operator. Settings that vary are listed with the inputs."""
    varying = varying_settings(result.rows)
    entries: dict[str, list[dict[str, Any]]] = {}
    for row in result.rows:
        name = str(row.op)
        inputs = _inputs(row.case) | {setting: row.value(setting) for setting in varying if setting != "dtype"}
        if "dtype" in varying:  # an operator may have an argument of that name
            inputs["run_dtype"] = row.value("dtype")
        entries.setdefault(name, []).append(opperf_row(row, name, inputs))
    return entries


def opperf_row(row: RunRow, name: str, inputs: Any) -> dict[str, Any]:
    """Return OpPerf's entry for a row of the operator `name`. A key is missing where nothing was measured."""
    entry = {"inputs": inputs}
    entry |= {key: float(f"{value:.6g}") for key, value in _figures(row, name).items() if value is not None}
    if row.reason:
        entry |= {"status": row.status, "reason": row.reason}
    if warning := "; ".join(flag.meaning for flag in (Flag.FEWER_THREADS, Flag.BUSY) if flag in row.flags):
        entry["warning"] = warning
    return entry


def _figures(row: RunRow, name: str) -> dict[str, float | None]:
    """Return a row's times in ms and its memory in kB, under OpPerf's keys."""
    timed = [saved for saved in row.passes if saved.wall_us is not None]
    figures: dict[str, float | None] = {}
    if row.profiler == "python":
        # OpPerf times forward and backward as one call. Here they are timed apart, and added.
        for prefix, key in (("avg", "average_us"), ("p50", "p50_us"), ("p90", "p90_us"), ("p99", "p99_us")):
            parts = [saved.value(key) for saved in timed]
            figures[f"{prefix}_time_{name}"] = sum(parts) / 1000 if parts and None not in parts else None
    else:
        for direction in PASSES:
            op_us = _average_op_us(row, row.in_pass(direction))
            figures[f"avg_time_{direction}_{name}"] = op_us and op_us / 1000
    peaks = [saved.peak_bytes for saved in timed if saved.peak_bytes is not None]
    kind, _, index = str(row.value("device")).replace("cuda", "gpu").partition(":")
    figures[f"max_storage_mem_alloc_{kind}/{index or 0}"] = max(peaks) / 1000 if peaks else None
    return figures


def _average_op_us(row: RunRow, saved: Pass) -> float | None:
    """Return the operator's own time in the average call. On a CPU, `op_us` is its share of the best one."""
    if saved.op_us and saved.stretch_calls:  # a rare cost may lie outside any operator, and must not be left out
        return saved.mean_us
    if saved.op_us and saved.best_us and saved.mean_us and not saved.kernels_us and row.value("device") == "cpu":
        return saved.op_us * saved.mean_us / saved.best_us
    return saved.op_us


def _inputs(case: str) -> dict[str, Any]:
    """Return a call's arguments by name or as `args0` and so on. A case that is no single call is given whole."""
    try:
        call = parse_call(case)
    except UsageError:
        return {"case": case}
    return {key if isinstance(key, str) else f"args{key}": _json_argument(value) for key, value in call.arguments()}


def _json_argument(value: Any) -> Any:
    """Return an argument as JSON: a tensor that has only a shape as that shape, and what JSON cannot hold as text."""
    if isinstance(value, T) and value == T(value.shape):
        return value.shape
    if isinstance(value, list | tuple):
        return [_json_argument(item) for item in value]
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else value_text(value)
