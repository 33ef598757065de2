"""Reads both JSONs of PyTorch's operator_benchmark, and makes the rows for all four of its formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from benchmark.base.errors import UsageError, one_line, unknown
from benchmark.base.settings import PASSES
from benchmark.results.exports.pytorch import KB, MODES
from benchmark.results.readers.common import microseconds, quantity, repeated, result_of, row_of, with_passes_joined
from benchmark.results.result import Result
from benchmark.results.rows.records import Record, from_json

_RUNTIMES = ("eager", "jit", "compile", "caffe2")
_PASS_OF_MODE = {mode: direction for direction, mode in MODES.items()}


@dataclass
class ReportedTiming:
    """One pass of one test, as any of the tool's four formats reports it."""

    name: str
    op: str | None = None
    direction: str = "forward"
    times_us: list[float | None] = field(default_factory=list)
    peak_kb: Any = None
    runtime: str | None = None


class _Entry(Record):
    """One item of the plain JSON: a pass of a test."""

    test_name: str
    run: str
    latency: Any = None
    latency_unit: str = msgspec.field(name="latency unit", default="")
    peak: Any = msgspec.field(name="peak memory", default=None)
    peak_unit: Any = msgspec.field(name="memory unit", default=None)
    input_config: str = ""
    runtime: Any = None
    mode: Any = None  # the runtime's earlier key, which a test's own `mode` overwrites


class _Benchmark(Record):
    """The `benchmark` of a database record. Its mode tells the pass."""

    mode: str = ""
    extra_info: dict[str, Any] = {}


class _Model(Record):
    """The `model` of a database record, whose name is the test's."""

    name: str


class _Metric(Record):
    """The `metric` of a database record: a latency or a peak, with its values."""

    name: str
    unit: str = ""
    benchmark_values: list[Any] = []


class _DatabaseRecord(Record):
    """One item of the JSON for PyTorch's benchmark database: one metric of one test."""

    benchmark: _Benchmark
    model: _Model
    metric: _Metric


def read(document: Any) -> Result | None:
    """Return the result in either of operator_benchmark's JSONs, or None if the document is something else."""
    first = document[0] if isinstance(document, list) and document and isinstance(document[0], dict) else {}
    if {"test_name", "run", "latency"} <= first.keys():
        return result_from("operator_benchmark JSON", list(map(_timing_of_entry, from_json(document, list[_Entry]))))
    if {"benchmark", "model", "metric"} <= first.keys():
        timings = list(_timings_of_records(from_json(document, list[_DatabaseRecord])))
        return result_from("operator_benchmark dashboard JSON", timings)
    return None


def _timing_of_entry(entry: _Entry) -> ReportedTiming:
    """Return the timing in an item of the plain JSON."""
    name = entry.test_name
    if entry.run.lower() not in PASSES:
        raise unknown("run", one_line(entry.run, 40), PASSES)
    times = [microseconds(entry.latency, entry.latency_unit, name)]
    peak = entry.peak if entry.peak_unit == "KB" else None
    runtime = str(entry.runtime or entry.mode)
    return ReportedTiming(name, _operator_name(name, entry.input_config), entry.run.lower(), times, peak, runtime)


def _timings_of_records(records: Sequence[_DatabaseRecord]) -> Iterator[ReportedTiming]:
    """Yield a timing for each latency among the records. A test's peak memory follows, and is added to it."""
    last = None
    for record in records:
        name = record.model.name
        about = record.benchmark.extra_info
        metric = record.metric
        if "input_config" not in about:  # elsewhere, training is more than backward, and a latency may be anything
            raise UsageError("of the records for PyTorch's benchmark database, opperf reads only operator_benchmark's")
        if (direction := _PASS_OF_MODE.get(record.benchmark.mode)) is None:
            raise unknown("mode", one_line(record.benchmark.mode, 40), _PASS_OF_MODE)
        if metric.name == "latency":
            times = [microseconds(value, metric.unit, name) for value in metric.benchmark_values]
            runtime = "compile" if str(about.get("use_compile")).lower() == "true" else None
            last = ReportedTiming(
                name, _operator_name(name, str(about["input_config"])), direction, times, runtime=runtime
            )
            yield last
        elif (metric.name, metric.unit) == ("peak memory", "KB") and last and last.name == name:
            last.peak_kb = next(iter(metric.benchmark_values), None)


def _operator_name(name: str, inputs: str) -> str:
    """Return the operator in a test's name, such as `add` in `add_M8_N2_cpu`.

    The name is the operator's, and then each input as key and value. A device has no key.
    """
    key, _, rest = inputs.partition(": ")
    value = rest.partition(",")[0].replace(" ", "")
    return name.partition(f"_{value}" if key == "device" else f"_{key}{value}")[0]


def result_from(source: str, timings: Sequence[ReportedTiming], notes: Sequence[str] = ()) -> Result:
    """Return the timings as a result, with both passes of a test in one row. `source` names the format."""
    return result_of(source, "operator_benchmark", with_passes_joined(list(map(_row, timings))), notes=notes)


def _row(timing: ReportedTiming) -> dict[str, Any]:
    """Return a row that holds only this pass."""
    figures = repeated(timing.times_us)
    if figures and (peak := quantity(timing.peak_kb, timing.name, KB)):  # on a CPU it measures none, and writes 0
        figures["peak_bytes"] = round(peak)
    fields: dict[str, Any] = {timing.direction: figures}
    if figures is None and timing.direction == "backward":
        fields["failed_pass"] = "backward"
    if (runtime := str(timing.runtime).lower()) in _RUNTIMES:
        fields["backend"] = runtime
    # With a gradient for every input, it is the plain backward of the test. `_bwd1` and the like are other cases.
    case = timing.name.removesuffix("_bwdall") if timing.direction == "backward" else timing.name
    return row_of(case, timing.op, **fields)
