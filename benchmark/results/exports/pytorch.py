"""A `run` result as records of PyTorch's OSS benchmark database, in version 3 of its schema.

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
    return [
        {
            "benchmark": {
                "name": "opperf",
                "mode": MODES[direction],
                "dtype": row.value("dtype") or "",
                "extra_info": _conditions(row, result.environment_of(row)) | {"pass": direction, "timer": result.timer},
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
        for direction, one in measured_passes(row)
        for metric in _metrics(one)
    ]


def _conditions(row: RunRow, environment: Environment) -> dict[str, str]:
    """The database holds these as text."""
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


def _metrics(one: Pass) -> Iterator[dict[str, Any]]:
    peak = None if one.peak_bytes is None else one.peak_bytes / KB
    amounts = [("latency", "us", one.time_us), ("op latency", "us", one.op_us), ("peak memory", "KB", peak)]
    for name, unit, value in amounts:
        if value is not None:  # the schema has no column for a unit, so only `extra_info` carries it into the table
            yield {"name": name, "unit": unit, "benchmark_values": [value], "extra_info": {"unit": unit}}
