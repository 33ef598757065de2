"""Reads Google Benchmark's JSON, and makes the rows that it shares with the tool's CSV and console text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import has_entries, microseconds, repeated, result_of, row_of, timed
from benchmark.results.result import Result
from benchmark.results.rows.records import Record, from_json

TIMER = "google benchmark"
_USUAL_AGGREGATES = ("mean", "median", "stddev", "cv")


@dataclass(frozen=True)
class OutputLine:
    """One line of the output: a repetition, a statistic over repetitions, or a failure."""

    name: str
    time_us: float | None = None
    iterations: Any = None
    aggregate: str | None = None  # the name of the statistic, such as mean; None for a repetition
    problem: tuple[Status, str] | None = None  # the status and the reason of a failure or a skip


class Entry(Record):
    """One item of the JSON's list `benchmarks`."""

    name: str
    run_type: str | None = None
    aggregate_name: str | None = None
    iterations: Any = None
    real_time: Any = None
    time_unit: str = "ns"
    error_occurred: Any = False
    error_message: str | None = None
    skipped: Any = False
    skip_message: str | None = None
    big_o: Any = None
    rms: Any = None


class _Cache(Record):
    """One of the machine's caches, with its size in bytes."""

    size: int | float = 0


class _Context(Record):
    """The machine and the build that the benchmarks ran on."""

    num_cpus: int | None = None
    mhz_per_cpu: Any = None
    caches: list[_Cache] = []
    cpu_scaling_enabled: Any = None
    library_version: Any = None
    library_build_type: Any = None


class _File(Record):
    """The parts of the JSON that are read."""

    benchmarks: list[Entry]
    context: _Context | None = None


def read(document: Any) -> Result | None:
    """Return the result in Google Benchmark's JSON, or None if the document is something else."""
    if not has_entries(document, "context", "real_time"):
        return None
    file = from_json(document, _File)
    runs = [run_of(entry) for entry in file.benchmarks if not _is_complexity(entry)]
    if not any(entry.run_type for entry in file.benchmarks):
        runs = with_aggregates_marked(runs)
    context = file.context or _Context()
    environment = {
        "cores": context.num_cpus,
        "cpu_mhz": context.mhz_per_cpu,
        "cache_bytes": max((cache.size for cache in context.caches), default=None),
        "cpu_scaling": context.cpu_scaling_enabled,
        "google_benchmark": context.library_version,
        "build_type": context.library_build_type,
    }
    return result_of("Google Benchmark JSON", TIMER, rows_of(runs), environment)


def _is_complexity(entry: Entry) -> bool:
    """Return whether an entry is a fit of asymptotic complexity, and no measurement.

    A user's counter may also be named `big_o` or `rms`, but it stands beside a time.
    """
    return entry.real_time is None and (entry.big_o is not None or entry.rms is not None)


def run_of(entry: Entry) -> OutputLine:
    """Return an entry as a line of output. Of the statistics, only the mean and the median are times."""
    name = entry.name
    aggregate = None
    if entry.run_type == "aggregate":
        aggregate = entry.aggregate_name or name.rpartition("_")[2]
        name = name.removesuffix(f"_{aggregate}")
    if entry.error_occurred is True or entry.error_message:  # a counter of such a name holds a number
        return OutputLine(name, problem=(Status.ERROR, entry.error_message or "an error occurred"))
    if entry.skipped is True or entry.skip_message:
        return OutputLine(name, problem=(Status.SKIPPED, entry.skip_message or "skipped"))
    is_time = aggregate in (None, "mean", "median")
    time_us = microseconds(entry.real_time if is_time else None, entry.time_unit, name)
    return OutputLine(name, time_us, entry.iterations, aggregate)


def with_aggregates_marked(runs: Sequence[OutputLine]) -> list[OutputLine]:
    """Return the lines with their statistics marked, for output in which only a name's suffix tells them.

    `BM_mean` is a statistic only beside `BM_stddev`. A custom one follows another statistic of its benchmark, and has
    the same number of iterations.
    """
    names = {run.name for run in runs}
    marked: list[OutputLine] = []
    for run in runs:
        base, _, suffix = run.name.rpartition("_")
        is_usual = suffix in _USUAL_AGGREGATES and f"{base}_mean" in names and f"{base}_stddev" in names
        last = marked[-1] if marked else OutputLine("")
        is_custom = last.aggregate and (last.name, last.iterations) == (base, run.iterations)
        marked.append(replace(run, name=base, aggregate=suffix) if is_usual or is_custom else run)
    return marked


def rows_of(runs: Sequence[OutputLine]) -> list[dict[str, Any]]:
    """Return one row for each benchmark, from all the lines that have its name."""
    groups: dict[str, list[OutputLine]] = {}
    for run in runs:
        groups.setdefault(run.name, []).append(run)
    return [_row(name, group) for name, group in groups.items()]


def _row(name: str, runs: Sequence[OutputLine]) -> dict[str, Any]:
    """Return a benchmark's row: its first problem, or else its repetitions, or else its median or mean."""
    # How long and how often a benchmark ran is no part of what it measures.
    case = re.sub(r"/(repeats|iterations|min_time|min_warmup_time):[\d.]+", "", name)
    op = name.partition("/")[0]
    if problem := next((run.problem for run in runs if run.problem), None):
        return row_of(case, op, status=problem[0], reason=problem[1])
    statistics = {run.aggregate: run.time_us for run in runs}
    forward = repeated([run.time_us for run in runs if run.aggregate is None])
    forward = forward or timed(wall_us=statistics.get("median", statistics.get("mean")))
    return row_of(case, op, forward=forward)
