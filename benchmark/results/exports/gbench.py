"""Exports a `run` result as Google Benchmark's JSON, which dashboards read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmark.analysis.metrics import METRICS
from benchmark.base.vocabulary import Status
from benchmark.results.exports.dashboards import measured_passes, named_rows, nanoseconds
from benchmark.results.merged_runs import is_mixed, latest
from benchmark.results.rows.common import Environment
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views.common import machines

# The fields of a pass that become Google Benchmark's user counters.
_COUNTERS = [metric.field for metric in METRICS.values()]


def as_gbench(result: RunResult) -> dict[str, Any]:
    """Return a document with a family for each row, and a benchmark for each of its passes."""
    result = latest(result)
    entries: list[dict[str, Any]] = []
    for family, (stem, row) in enumerate(named_rows(result)):
        for instance, (direction, fields) in enumerate(_pass_entries(row)):
            name = f"{stem}/{direction}"
            entries.append(
                {"name": name, "family_index": family, "per_family_instance_index": instance, "run_name": name}
                | {"run_type": "iteration", "repetitions": 1, "repetition_index": 0}
                | {"threads": row.value("threads") or 1, **fields}
            )
    return {"context": _context(result), "benchmarks": entries}


def _pass_entries(row: RunRow) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each timed pass with its benchmark's fields, and then the pass that failed or was skipped, if any."""
    for direction, saved in measured_passes(row):
        if saved.time_us is not None:
            fields = _time_fields(saved, saved.time_us)
            if row.flags:
                fields["label"] = " ".join(row.flags)
            yield direction, fields
    if row.status != Status.OK:
        is_skipped = row.status == Status.SKIPPED
        flag, message = ("skipped", "skip_message") if is_skipped else ("error_occurred", "error_message")
        # The format has no null, and its readers expect the times even of what has failed.
        zeros = {"iterations": 0, "real_time": 0, "cpu_time": 0, "time_unit": "ns"}
        yield row.failed_pass or "forward", {flag: True, message: row.reason or row.status, **zeros}


def _time_fields(saved: Pass, time_us: float) -> dict[str, Any]:
    """Return a benchmark's times, rates and counters.

    Dashboards need `cpu_time`, which not every pass has, so both times are the wall time.
    """
    rates = {"bytes_per_second": saved.gb_per_s, "flops_per_second": saved.gflop_per_s}
    return {
        "iterations": sum(piece.calls for piece in saved.slices) or 1,
        "real_time": nanoseconds(time_us),
        "cpu_time": nanoseconds(time_us),
        "time_unit": "ns",
        **{name: round(rate * 1e9) for name, rate in rates.items() if rate},
        **{name: value for name, value in saved.values(*_COUNTERS).items() if value is not None},
    }


def _context(result: RunResult) -> dict[str, Any]:
    """Return the `context`: when, on which machine and by which tool the times were taken."""
    first = Environment() if is_mixed(result) else next(iter(result.environments.values()), Environment())
    context: dict[str, Any] = {
        "date": result.created,
        "executable": "opperf",
        "num_cpus": first.cores,
        "caches": [],
        "json_schema_version": 1,
        "opperf_version": result.tool_version,
        "opperf_timer": None if result.timer == "opperf" else result.timer,
        "notes": " ".join(result.notes) or None,
        "machine": "; ".join(dict.fromkeys(machines(result.environments).values())),
    }
    return {name: value for name, value in context.items() if value is not None}
