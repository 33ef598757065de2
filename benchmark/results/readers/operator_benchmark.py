"""Both JSONs of PyTorch's operator_benchmark, and the rows that they share with its CSV and console text."""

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
    """One pass of one test."""

    name: str
    op: str | None = None
    direction: str = "forward"
    times_us: list[float | None] = field(default_factory=list)
    peak_kb: Any = None
    runtime: str | None = None


class _Entry(Record):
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
    mode: str = ""
    extra_info: dict[str, Any] = {}


class _Model(Record):
    name: str


class _Metric(Record):
    name: str
    unit: str = ""
    benchmark_values: list[Any] = []


class _DatabaseRecord(Record):
    benchmark: _Benchmark
    model: _Model
    metric: _Metric


def read(document: Any) -> Result | None:
    first = document[0] if isinstance(document, list) and document and isinstance(document[0], dict) else {}
    if {"test_name", "run", "latency"} <= first.keys():
        return result_from("operator_benchmark JSON", list(map(_of_entry, from_json(document, list[_Entry]))))
    if {"benchmark", "model", "metric"} <= first.keys():
        timings = list(_of_records(from_json(document, list[_DatabaseRecord])))
        return result_from("operator_benchmark dashboard JSON", timings)
    return None


def _of_entry(entry: _Entry) -> ReportedTiming:
    name = entry.test_name
    if entry.run.lower() not in PASSES:
        raise unknown("run", one_line(entry.run, 40), PASSES)
    times = [microseconds(entry.latency, entry.latency_unit, name)]
    peak = entry.peak if entry.peak_unit == "KB" else None
    runtime = str(entry.runtime or entry.mode)
    return ReportedTiming(name, _operator(name, entry.input_config), entry.run.lower(), times, peak, runtime)


def _of_records(records: Sequence[_DatabaseRecord]) -> Iterator[ReportedTiming]:
    """A test's latency comes first, and its other metrics follow."""
    last = None
    for record in records:
        name, about, metric = record.model.name, record.benchmark.extra_info, record.metric
        if "input_config" not in about:  # elsewhere, training is more than backward, and a latency may be anything
            raise UsageError("of the records for PyTorch's benchmark database, opperf reads only operator_benchmark's")
        if (direction := _PASS_OF_MODE.get(record.benchmark.mode)) is None:
            raise unknown("mode", one_line(record.benchmark.mode, 40), _PASS_OF_MODE)
        if metric.name == "latency":
            times = [microseconds(value, metric.unit, name) for value in metric.benchmark_values]
            runtime = "compile" if str(about.get("use_compile")).lower() == "true" else None
            last = ReportedTiming(name, _operator(name, str(about["input_config"])), direction, times, runtime=runtime)
            yield last
        elif (metric.name, metric.unit) == ("peak memory", "KB") and last and last.name == name:
            last.peak_kb = next(iter(metric.benchmark_values), None)


def _operator(name: str, inputs: str) -> str:
    """A test's name is its operator's, and then each input as key and value; a device has no key."""
    key, _, rest = inputs.partition(": ")
    value = rest.partition(",")[0].replace(" ", "")
    return name.partition(f"_{value}" if key == "device" else f"_{key}{value}")[0]


def result_from(source: str, timings: Sequence[ReportedTiming], notes: Sequence[str] = ()) -> Result:
    return result_of(source, "operator_benchmark", with_passes_joined(list(map(_row, timings))), notes=notes)


def _row(timing: ReportedTiming) -> dict[str, Any]:
    one = repeated(timing.times_us)
    if one and (peak := quantity(timing.peak_kb, timing.name, KB)):  # on a CPU it measures none, and writes 0
        one["peak_bytes"] = round(peak)
    fields: dict[str, Any] = {timing.direction: one}
    if one is None and timing.direction == "backward":
        fields["failed_pass"] = "backward"
    if (runtime := str(timing.runtime).lower()) in _RUNTIMES:
        fields["backend"] = runtime
    # With a gradient for every input, it is the plain backward of the test. `_bwd1` and the like are other cases.
    case = timing.name.removesuffix("_bwdall") if timing.direction == "backward" else timing.name
    return row_of(case, timing.op, **fields)
