"""A `run` result in version 1 of the Bencher Metric Format, which new projects require."""

from __future__ import annotations

import hashlib
from typing import Any

from benchmark.results.exports.dashboards import measured_passes, named_rows, nanoseconds
from benchmark.results.merged_runs import latest
from benchmark.results.rows.records import Interval
from benchmark.results.rows.run import Pass, RunResult

_LONGEST_NAME = 1024  # Bencher's limit, which we hold in bytes


def as_bencher(result: RunResult) -> dict[str, Any]:
    return {
        _fitted(f"{stem}/{direction}"): [{"measures": measures}]
        for stem, row in named_rows(latest(result))
        for direction, one in measured_passes(row)
        if (measures := _measures(one))
    }


def _measures(one: Pass) -> dict[str, Any]:
    """`latency` is built into Bencher, in ns. It adds the others when it first sees them."""
    measures = {
        "latency": _time(one.time_us, one.time_interval_us),
        "op-latency": _time(one.op_us, one.op_interval_us),
        "peak-bytes": None if one.peak_bytes is None else {"value": one.peak_bytes},
    }
    return {name: measure for name, measure in measures.items() if measure}


def _time(time_us: float | None, interval: Interval | None) -> dict[str, float] | None:
    if time_us is None:
        return None
    times = [time_us, *(interval or ())]
    return dict(zip(("value", "lower_value", "upper_value"), map(nanoseconds, times), strict=False))


def _fitted(name: str) -> str:
    """A name that is too long keeps its start and its pass, and a hash tells it from others."""
    data = name.encode(errors="backslashreplace")
    if len(data) <= _LONGEST_NAME:
        return data.decode()
    end = f"...{hashlib.sha256(data).hexdigest()[:12]}/{name.rpartition('/')[2]}"
    return data[: _LONGEST_NAME - len(end)].decode(errors="ignore") + end
