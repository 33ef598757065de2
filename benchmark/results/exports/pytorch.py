"""Exports a `run` result as records of PyTorch's OSS benchmark database, in version 3 of its schema.

Modes, metrics and units are named as operator_benchmark names them, since the dashboards look for those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmark.results.exports.dashboards import measured_passes, named_rows
from benchmark.results.merged_runs import latest
from benchmark.results.rows.common import Environment
from benchmark.results.rows.run import Pass, RunResult, RunRow

MODES = {"forward": "inference", "backward": "training"}
KB = 1024


def as_database_records(result: RunResult) -> list[dict[str, Any]]:
    """Return a record for each metric of each pass that was measured."""
    return [
        {
            "benchmark": {
                "name": "opperf",
                "mode": MODES[direction],
                "dtype": row.value("dtype") or "",
                "extra_info": _extra_info(row, result.environment_of(row)) | {"pass": direction, "timer": result.timer},
            },
            "model": {
                "name": name,
                "type": "micro-benchmark",
                "backend": row.value("backend") or "",
                "origins": ["opperf"],
            },
            "metric": metric,
        }
        for name, row in named_rows(latest(result))
        for direction, saved in measured_passes(row)
        for metric in _metrics(saved)
    ]


def _extra_info(row: RunRow, environment: Environment) -> dict[str, str]:
    """Return a row's settings, hardware and flags, each as text, which is how the database holds them."""
    device = (row.value("device") or "").partition(":")[0]
    conditions = {
        **row.settings,
        "device": device,
        "arch": environment.cpu if device in ("", "cpu") else environment.gpu and environment.gpu.name,
        "operator_name": row.op,
        "torch": environment.torch,
        "flags": " ".join(row.flags),
    }
    return {key: str(value) for key, value in conditions.items() if value}


def _metrics(saved: Pass) -> Iterator[dict[str, Any]]:
    """Yield the pass's time, its operator's time and its peak memory, as far as they were measured."""
    peak = None if saved.peak_bytes is None else saved.peak_bytes / KB
    amounts = [("latency", "us", saved.time_us), ("op latency", "us", saved.op_us), ("peak memory", "KB", peak)]
    for name, unit, value in amounts:
        if value is not None:  # the schema has no column for a unit, so only `extra_info` carries it into the table
            yield {"name": name, "unit": unit, "benchmark_values": [value], "extra_info": {"unit": unit}}
