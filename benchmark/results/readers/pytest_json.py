"""Reads pytest-benchmark's JSON, from --benchmark-json or --benchmark-save."""

from __future__ import annotations

from typing import Any

from benchmark.base.settings import PASSES
from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import has_entries, quantity, result_of, row_of, timed
from benchmark.results.result import Result
from benchmark.results.rows.records import Record, from_json
from benchmark.results.rows.run import RunRow

_LEAST_ROUNDS = 4  # that quartiles can rest on


class _Entry(Record):
    """One test, with its statistics in seconds."""

    name: str = ""
    fullname: str = ""
    stats: dict[str, Any] = {}
    extra_info: dict[str, Any] = {}


class _File(Record):
    """The parts of the JSON that are read."""

    benchmarks: list[_Entry]
    machine_info: dict[str, Any] = {}
    version: Any = None


def read(document: Any) -> Result | None:
    """Return the result in pytest-benchmark's JSON, or None if the document is something else.

    A test of opperf's suite or fixture names its call and pass in `extra_info`, and a call's two passes make one row.
    Any other test is a row of its own.
    """
    if not has_entries(document, "machine_info", "stats"):
        return None
    file = from_json(document, _File)
    rows: list[dict[str, Any]] = []
    rows_by_key: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry in file.benchmarks:
        name = entry.fullname or entry.name
        extra = entry.extra_info
        figures = _pass_of(entry.stats, name)
        if "opperf" not in extra or extra.get("pass") not in PASSES:
            path, mark, test = name.partition("::")
            op = (entry.name or name).partition("[")[0]
            rows.append(row_of(path.replace("\\", "/") + mark + test, op, forward=figures))
            continue
        given = from_json(extra, RunRow)
        direction = extra["pass"]
        other = rows_by_key.get(given.key)
        if other and other["status"] == Status.OK and other[direction] is None:
            other[direction] = figures
        else:
            fields = {"category": given.category, "flags": given.flags, **given.settings, direction: figures}
            rows.append(row_of(given.case, given.op, **fields, environment={"torch": extra.get("torch")}))
            rows_by_key[given.key] = rows[-1]
    return result_of("pytest-benchmark JSON", "pytest-benchmark", rows, _environment(file))


def _pass_of(stats: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Return the median with its quartiles. All rounds share one process, so more of them narrow nothing."""
    median_us, low_us, high_us = (
        quantity(value, name, 1e6)
        for value in (stats.get("median", stats.get("mean")), stats.get("q1"), stats.get("q3"))
    )
    rounds = quantity(stats.get("rounds"), name) or 0
    if not (median_us and low_us and high_us and low_us <= median_us <= high_us and rounds >= _LEAST_ROUNDS):
        return timed(wall_us=median_us)
    covers = f"the middle half of {rounds:,.0f} rounds in one process"
    return timed(wall_us=median_us, wall_interval_us=(low_us, high_us), interval_covers=covers)


def _environment(file: _File) -> dict[str, Any]:
    """Return the machine and the versions that the file names."""
    machine = file.machine_info
    cpu = machine["cpu"] if isinstance(machine.get("cpu"), dict) else {}

    def words(*keys: str) -> str:
        return " ".join(str(machine[key]) for key in keys if machine.get(key))

    return {
        "cpu": cpu.get("brand_raw") or cpu.get("brand"),
        "cores": cpu.get("count"),
        "python": words("python_implementation", "python_version"),
        "system": words("system", "machine"),
        "pytest_benchmark": file.version,
    }
