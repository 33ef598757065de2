"""Exports a `run` result in version 1 of the Bencher Metric Format, which new projects require."""

from __future__ import annotations

import hashlib
from typing import Any

from benchmark.results.exports.dashboards import measured_passes, named_rows, nanoseconds
from benchmark.results.merged_runs import latest
from benchmark.results.rows.records import Interval
from benchmark.results.rows.run import Pass, RunResult

_LONGEST_NAME = 1024  # Bencher's limit, which we hold in bytes


def as_bencher(result: RunResult) -> dict[str, Any]:
    """Return a document with one benchmark for each pass that was measured."""
    return {
        _shortened_name(f"{stem}/{direction}"): [{"measures": measures}]
        for stem, row in named_rows(latest(result))
        for direction, saved in measured_passes(row)
        if (measures := _measures(saved))
    }


def _measures(saved: Pass) -> dict[str, Any]:
    """Return a pass's measures by name. `latency` is built into Bencher, which adds the others on first sight."""
    measures = {
        "latency": _time_measure(saved.time_us, saved.time_interval_us),
        "op-latency": _time_measure(saved.op_us, saved.op_interval_us),
        "peak-bytes": None if saved.peak_bytes is None else {"value": saved.peak_bytes},
    }
    return {name: measure for name, measure in measures.items() if measure}


def _time_measure(time_us: float | None, interval: Interval | None) -> dict[str, float] | None:
    """Return a time and its interval as a measure in nanoseconds, or None if there is no time."""
    if time_us is None:
        return None
    times = [time_us, *(interval or ())]
    return dict(zip(("value", "lower_value", "upper_value"), map(nanoseconds, times), strict=False))


def _shortened_name(name: str) -> str:
    """Return a name within Bencher's limit. A longer one keeps its start and its pass, and gains a hash."""
    data = name.encode(errors="backslashreplace")
    if len(data) <= _LONGEST_NAME:
        return data.decode()
    end = f"...{hashlib.sha256(data).hexdigest()[:12]}/{name.rpartition('/')[2]}"
    return data[: _LONGEST_NAME - len(end)].decode(errors="ignore") + end
