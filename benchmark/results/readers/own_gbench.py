"""Reads what `-f gbench` writes back into its cases, settings and passes."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from benchmark.analysis.metrics import METRICS
from benchmark.base.settings import PASSES
from benchmark.results.exports.dashboards import DEFAULTS
from benchmark.results.readers import gbench
from benchmark.results.readers.common import quantity, result_of, row_of, timed, with_passes_joined
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS, SETTING_TYPES
from benchmark.results.rows.records import from_json

_SETTING = re.compile(f"/({'|'.join([*KEY_SETTINGS, 'machine'])}):")


def read(document: Any) -> Result | None:
    """Return the result in a file of `-f gbench`, or None if the document is something else."""
    context = document.get("context") if isinstance(document, dict) else None
    if not (isinstance(context, dict) and "opperf_version" in context):
        return None
    rows = [_row(entry) for entry in from_json(document.get("benchmarks"), list[dict[str, Any]])]
    defaults = {name: DEFAULTS.get(name) for name in KEY_SETTINGS if any(name in row for row in rows)}
    rows = with_passes_joined([row | {name: row.get(name, value) for name, value in defaults.items()} for row in rows])
    timer = context.get("opperf_timer", "opperf")
    result = result_of("opperf's Google Benchmark JSON", timer, rows, {"cores": context.get("num_cpus")})
    result.tool_version = str(context["opperf_version"])
    return result


def _row(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the row of one pass, from an entry with a name such as `relu(T([4]))/threads:1/forward`."""
    run = gbench.run_of(from_json(entry, gbench.Entry))
    stem, _, direction = run.name.rpartition("/")
    if direction not in PASSES:  # a script has added or renamed it
        stem, direction = run.name, "forward"
    case, *parts = _SETTING.split(stem)
    op = case.partition("(")[0]
    named = dict(zip(parts[::2], parts[1::2], strict=True))
    if machine := named.pop("machine", None):
        case += f"/machine:{machine}"
    fields = {name: msgspec.convert(text, SETTING_TYPES[name], strict=False) for name, text in named.items()}
    if run.problem:
        if direction == "backward":
            fields["failed_pass"] = direction
        return row_of(case, op, **fields, status=run.problem[0], reason=run.problem[1])
    return row_of(case, op, **fields | {direction: _parse_pass(entry, run)}, flags=str(entry.get("label", "")).split())


def _parse_pass(entry: dict[str, Any], run: gbench.OutputLine) -> dict[str, Any] | None:
    """Return a pass from an entry's counters. `real_time` is the best time, or the typical one of a result that has no
    best.
    """
    counters = {
        metric.field: quantity(entry[metric.field], run.name) for metric in METRICS.values() if metric.field in entry
    }
    is_best = counters.get("wall_us", run.time_us) != run.time_us
    return timed(**counters | {"best_us" if is_best else "wall_us": run.time_us})
