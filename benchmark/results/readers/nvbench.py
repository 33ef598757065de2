"""Reads nvbench's JSON, from --json or --jsonbin."""

from __future__ import annotations

import re
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.settings import device_name
from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import has_entries, microseconds, result_of, row_of, timed
from benchmark.results.result import Result
from benchmark.results.rows.records import Count, Record, from_json

# A state's time, in seconds, is the first of these that it has. Each ends the case in its own way, so that unlike times
# are never compared.
_TIMES = {"nv/cold/time/gpu/mean": "", "nv/batch/time/gpu/mean": "[batch]", "nv/cpu_only/time/cpu/mean": "[CPU only]"}
_FILE_VERSION = 1


class _Value(Record):
    """One field of a summary. The figure itself is the one named `value`."""

    name: str
    value: Any = None


class _Summary(Record):
    """One figure of a state, named by its tag."""

    tag: str
    data: list[_Value] | None = None


class _State(Record):
    """A benchmark at one value of each of its axes, on one device."""

    name: str = ""
    device: Count | None = None
    summaries: list[_Summary] | None = None
    is_skipped: bool = False
    skip_reason: str = "skipped"


class _Benchmark(Record):
    """One benchmark, with a state for each combination of its axes."""

    name: str
    states: list[_State] | None = None


class _Device(Record):
    """A GPU, with the number by which states name it."""

    id: int
    name: str | None = None


class _Version(Record):
    """A version of nvbench or of its file format."""

    major: int = 0
    string: str | None = None


class _Meta(Record):
    """The versions that wrote the file: `json` for the format, and `nvbench`."""

    version: dict[str, _Version] = {}


class _Head(Record):
    """What is read first, to tell whether the rest can be."""

    meta: _Meta | None = None


class _File(Record):
    """The measurements, and the GPUs that they ran on."""

    benchmarks: list[_Benchmark]
    devices: list[_Device] | None = None


def read(document: Any) -> Result | None:
    """Return the result in nvbench's JSON, or None if the document is something else."""
    if not has_entries(document, "devices", "states"):
        return None
    versions = (from_json(document, _Head).meta or _Meta()).version
    is_keyed = any(  # the oldest files hold their states by name
        isinstance(entry, dict) and isinstance(entry.get("states"), dict) for entry in document["benchmarks"]
    )
    if is_keyed or ("json" in versions and versions["json"].major != _FILE_VERSION):
        raise UsageError(f"opperf reads version {_FILE_VERSION} of nvbench's JSON, written since 2022; this is another")
    file = from_json(document, _File)
    gpus = {device.id: device.name for device in file.devices or ()}
    rows = [_row(benchmark.name, state, gpus) for benchmark in file.benchmarks for state in benchmark.states or ()]
    return result_of("nvbench JSON", "nvbench", rows, {"nvbench": versions.get("nvbench", _Version()).string})


def _row(name: str, state: _State, gpus: dict[int, str | None]) -> dict[str, Any]:
    """Return the row of one state of the benchmark `name`. `gpus` has each device's name."""
    axes = re.sub(r"^Device=\d+ ?", "", state.name)
    case = f"{name} {axes}" if axes else name
    fields: dict[str, Any] = {}
    if state.device is not None:
        fields = {
            "device": device_name(f"cuda:{state.device}"),
            "environment": {"gpu": {"name": gpus.get(state.device)}},
        }
    if state.is_skipped:
        status = Status.ERROR if state.skip_reason.startswith("Unexpected error") else Status.SKIPPED
        return row_of(case, name, **fields, status=status, reason=state.skip_reason)
    values = {
        summary.tag: item.value
        for summary in state.summaries or ()
        for item in summary.data or ()
        if item.name == "value"
    }
    tag = next((tag for tag in _TIMES if tag in values), None)
    if tag is None:
        return row_of(case, name, **fields)
    forward = timed(wall_us=microseconds(values[tag], "s", case))
    return row_of(f"{case} {_TIMES[tag]}".rstrip(), name, **fields, forward=forward)
