"""nvbench's JSON, from --json or --jsonbin."""

from __future__ import annotations

import re
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.settings import device_name
from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import has_entries, microseconds, result_of, row_of, timed
from benchmark.results.result import Result
from benchmark.results.rows.records import Count, Record, from_json

# The first that a state has is its time, in seconds. The ends of the case keep unlike ones from being compared.
_TIMES = {"nv/cold/time/gpu/mean": "", "nv/batch/time/gpu/mean": "[batch]", "nv/cpu_only/time/cpu/mean": "[CPU only]"}
_FILE_VERSION = 1


class _Value(Record):
    name: str
    value: Any = None


class _Summary(Record):
    tag: str
    data: list[_Value] | None = None


class _State(Record):
    name: str = ""
    device: Count | None = None
    summaries: list[_Summary] | None = None
    is_skipped: bool = False
    skip_reason: str = "skipped"


class _Benchmark(Record):
    name: str
    states: list[_State] | None = None


class _Device(Record):
    id: int
    name: str | None = None


class _Version(Record):
    major: int = 0
    string: str | None = None


class _Meta(Record):
    version: dict[str, _Version] = {}


class _Head(Record):
    meta: _Meta | None = None


class _File(Record):
    benchmarks: list[_Benchmark]
    devices: list[_Device] | None = None


def read(document: Any) -> Result | None:
    if not has_entries(document, "devices", "states"):
        return None
    versions = (from_json(document, _Head).meta or _Meta()).version
    is_keyed = any(isinstance(one, dict) and isinstance(one.get("states"), dict) for one in document["benchmarks"])
    if is_keyed or ("json" in versions and versions["json"].major != _FILE_VERSION):
        raise UsageError(f"opperf reads version {_FILE_VERSION} of nvbench's JSON, written since 2022; this is another")
    file = from_json(document, _File)
    gpus = {device.id: device.name for device in file.devices or ()}
    rows = [_row(benchmark.name, state, gpus) for benchmark in file.benchmarks for state in benchmark.states or ()]
    return result_of("nvbench JSON", "nvbench", rows, {"nvbench": versions.get("nvbench", _Version()).string})


def _row(name: str, state: _State, gpus: dict[int, str | None]) -> dict[str, Any]:
    case = " ".join(filter(None, [name, re.sub(r"^Device=\d+ ?", "", state.name)]))
    fields: dict[str, Any] = {}
    if state.device is not None:
        fields = {
            "device": device_name(f"cuda:{state.device}"),
            "environment": {"gpu": {"name": gpus.get(state.device)}},
        }
    if state.is_skipped:
        status = Status.ERROR if state.skip_reason.startswith("Unexpected error") else Status.SKIPPED
        return row_of(case, name, **fields, status=status, reason=state.skip_reason)
    values = {one.tag: item.value for one in state.summaries or () for item in one.data or () if item.name == "value"}
    tag = next((tag for tag in _TIMES if tag in values), None)
    if tag is None:
        return row_of(case, name, **fields)
    forward = timed(wall_us=microseconds(values[tag], "s", case))
    return row_of(f"{case} {_TIMES[tag]}".rstrip(), name, **fields, forward=forward)
