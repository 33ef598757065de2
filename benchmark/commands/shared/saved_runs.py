"""Opens what `compare` and `history` take, each as the rows of a run, and pairs the rows of two runs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.settings import PASSES
from benchmark.commands.shared.opening import open_result_or_dump
from benchmark.results.loading import blaming
from benchmark.results.merged_runs import is_mixed, latest
from benchmark.results.public import Results
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.overhead import OverheadResult, RungRow
from benchmark.results.rows.profile import ProfileResult, ProfileRow, Totals, model_key
from benchmark.results.rows.records import MOST
from benchmark.results.rows.run import Pass, RunResult, RunRow

TRACED_CPU_TIMES = "a trace's CPU times"  # the `timer` of a profile that is compared on that clock


def read_runs(sources: Sequence[StrPath | Results], labels: Sequence[str], only_latest: bool = True) -> list[RunResult]:
    """Open results of `run`, `overhead`, `parse` or `model`, or profiler dumps, and return each as a run."""
    return as_runs(read_results(sources, labels), only_latest)


def read_results(sources: Sequence[StrPath | Results], labels: Sequence[str]) -> list[Result]:
    """Open results or dumps, and refuse those that hold no times to compare. `labels` name them in messages."""
    return [_open_source(source, label) for source, label in zip(sources, labels, strict=True)]


def as_runs(results: Sequence[Result], only_latest: bool = True) -> list[RunResult]:
    """Return each result as a run. With `only_latest`, a merged file gives only each case's latest rows.

    A profile becomes each operator's mean time a call: on the device if all the profiles have that, else on the CPU.
    """
    if only_latest:
        results = [latest(result) for result in results]
    profiles = [result.rows for result in results if isinstance(result, ProfileResult)]
    on_device = all(any(row.in_pass(name).device_us for row in rows for name in PASSES) for rows in profiles)
    names_models = any(len({row.model for row in rows}) > 1 for rows in profiles)
    return [_as_run(result, on_device, names_models) for result in results]


def _as_run(result: Any, on_device: bool, names_models: bool) -> RunResult:
    """Return a result with the rows of a run. It keeps its `kind`."""
    shared = result.values("kind", "tool_version", "reference_version", "confidence", "environments", "created")
    if isinstance(result, ProfileResult):
        clock = "device" if on_device else "cpu"
        timer = "a trace's device times" if on_device else TRACED_CPU_TIMES
        rows = _operators_as_run_rows(result.rows, clock, names_models)
        return RunResult(**shared, rows=rows, timer=timer, warnings=result.warnings)
    if isinstance(result, OverheadResult):
        rows = [_rung_as_run_row(row) for row in result.rows]
        return RunResult(**shared, rows=rows, complete=result.complete, superseded=result.superseded)
    return result


def _open_source(source: StrPath | Results, label: str) -> Result:
    """Return the result in a file or in memory, if it is of a kind that has times to compare."""
    if isinstance(source, Results):
        with blaming(label):
            result = source._to_result()
    else:
        result = open_result_or_dump(source)
    if result.kind not in ("run", "parse", "model", "overhead"):
        raise UsageError(
            f"{label} is a result of {result.kind}, not of run, parse, model or overhead; give one of those"
        )
    return result


def _operators_as_run_rows(rows: Sequence[ProfileRow], clock: str, names_models: bool) -> list[RunRow]:
    """Return a row for each operator. Its phases are taken together, since not every profile tells them apart."""
    phases: dict[tuple[Any, ...], list[ProfileRow]] = defaultdict(list)
    for row in rows:
        case = " ".join(filter(None, [row.model if names_models else None, row.op, row.shape, row.kernel, row.place]))
        phases[case, *model_key(row)].append(row)
    runs = []
    for (case, *_), same in phases.items():
        runs.append(run := RunRow(case=case, op=same[0].op, environment=same[0].environment, **same[0].settings))
        for name in PASSES:
            if mean := _mean_of([row.in_pass(name) for row in same], clock):
                setattr(run, name, mean)
    return runs


def _mean_of(totals: Sequence[Totals], clock: str) -> Pass | None:
    """Return the mean time of a call over these totals, with an interval if each that has a time has one."""
    calls = sum(total.calls or 0 for total in totals)
    timed = [total for total in totals if total.value(f"{clock}_us")]
    if not calls or not timed:
        return None
    mean = Pass(op_us=min(sum(total.value(f"{clock}_us") for total in timed) / calls, MOST))
    if all(total.bytes_moved is not None for total in timed):
        mean.bytes_moved = round(sum(total.bytes_moved or 0 for total in timed) / calls)
    intervals = [(total.value(f"mean_{clock}_interval_us"), total.calls or 0) for total in timed]
    if all(interval for interval, _ in intervals):
        low, high = (sum(interval[end] * count for interval, count in intervals) / calls for end in (0, 1))
        mean.op_interval_us = low, high
    return mean


def _rung_as_run_row(row: RungRow) -> RunRow:
    """Return a row of `overhead` as a run's, with a forward pass alone."""
    shared = row.values("case", "op", "environment", "status", "reason", "flags", "command", "created")
    return RunRow(**shared, **row.settings, forward=Pass(wall_us=row.wall_us, slices=row.slices or []))


def matched_rows(base: RunResult, new: RunResult, keys: Sequence[str]) -> Iterator[tuple[RunRow | None, RunRow | None]]:
    """Yield pairs of rows that have the same case and agree in the settings `keys`. A lone row is paired with None.

    Where a run spans unlike machines and both have a case from like ones, those rows are paired.
    """
    measured = [{(row.case, run.environment_of(row).hardware) for row in run.rows} for run in (base, new)]
    on_like_machines = measured[0] & measured[1] if is_mixed(base) or is_mixed(new) else set()
    groups: dict[tuple[Any, ...], tuple[list[RunRow], list[RunRow]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((base, new)):
        for row in run.rows:
            hardware = run.environment_of(row).hardware
            machine = hardware if (row.case, hardware) in on_like_machines else None
            groups[(row.case, machine, *(row.value(name) or None for name in keys))][side].append(row)
    for base_rows, new_rows in groups.values():
        if min(len(base_rows), len(new_rows)) == 1:  # a setting is ignored, and one file has several values of it
            yield from itertools.product(base_rows, new_rows)
            continue
        for rows in (base_rows, new_rows):
            rows.sort(key=lambda row: [str(row.value(name)) for name in KEY_SETTINGS])
        yield from itertools.zip_longest(base_rows, new_rows)
