"""What `compare` compares: any result as rows of a run, and the rows that belong together."""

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
from benchmark.results.rows.profile import ProfileResult, ProfileRow
from benchmark.results.rows.records import MOST
from benchmark.results.rows.run import Pass, RunResult, RunRow


def read_runs(sources: Sequence[StrPath | Results], labels: Sequence[str], only_latest: bool = True) -> list[RunResult]:
    """A `parse` or `model` result becomes each operator's mean time a call: on the device if both have that."""
    results = [_read(source, label) for source, label in zip(sources, labels, strict=True)]
    results = [*map(latest, results)] if only_latest else results
    profiles = [one.rows for one in results if isinstance(one, ProfileResult)]
    on_device = all(any(row.of(name).device_us for row in rows for name in PASSES) for rows in profiles)
    clock, timer = ("device_us", "a trace's device times") if on_device else ("cpu_us", "a trace's CPU times")
    by_model = any(len({row.model for row in rows}) > 1 for rows in profiles)

    def as_run(one: Any) -> RunResult:
        shared = one.values("kind", "tool_version", "reference_version", "confidence", "environments", "created")
        if isinstance(one, ProfileResult):
            rows = [_of_operator(row, clock, by_model) for row in one.rows]
            return RunResult(**shared, rows=rows, timer=timer, warnings=one.warnings)
        if isinstance(one, OverheadResult):
            return RunResult(**shared, rows=list(map(_of_rung, one.rows)), **one.values("complete", "superseded"))
        return one

    return list(map(as_run, results))


def _read(source: StrPath | Results, label: str) -> Result:
    if isinstance(source, Results):
        with blaming(label):
            result = source._to_result()
    else:
        result = open_result_or_dump(source)
    if result.kind not in ("run", "parse", "model", "overhead"):
        raise UsageError(f"{label} is a result of {result.kind}, not of run, parse, model or overhead")
    return result


def _of_operator(row: ProfileRow, clock: str, by_model: bool) -> RunRow:
    case = " ".join(filter(None, [row.model if by_model else None, row.op, row.shape, row.kernel, row.place]))
    run = RunRow(case=case, op=row.op, environment=row.environment, **row.settings)
    for name in PASSES:
        if (time := row.of(name).value(clock)) and (calls := row.of(name).calls):
            setattr(run, name, Pass(op_us=min(time / calls, MOST)))
    return run


def _of_rung(row: RungRow) -> RunRow:
    shared = row.values("case", "op", "environment", "status", "reason", "flags", "command", "created")
    return RunRow(**shared, **row.settings, forward=Pass(wall_us=row.wall_us, slices=row.slices or []))


def matched_rows(base: RunResult, new: RunResult, keys: Sequence[str]) -> Iterator[tuple[RunRow | None, RunRow | None]]:
    """Where both have a case from like machines, those rows are paired."""
    kinds = [{(row.case, one.environment_of(row).hardware) for row in one.rows} for one in (base, new)]
    shared = kinds[0] & kinds[1] if is_mixed(base) or is_mixed(new) else set()
    groups: dict[tuple[Any, ...], tuple[list[RunRow], list[RunRow]]] = defaultdict(lambda: ([], []))
    for side, one in enumerate((base, new)):
        for row in one.rows:
            kind = row.case, one.environment_of(row).hardware
            groups[(row.case, kind in shared and kind, *(row.value(name) or None for name in keys))][side].append(row)
    for ours, theirs in groups.values():
        if min(len(ours), len(theirs)) == 1:  # a setting is ignored, and one file has several values of it
            yield from ((x, y) for x in ours for y in theirs)
            continue
        for rows in (ours, theirs):
            rows.sort(key=lambda row: [str(row.value(name)) for name in KEY_SETTINGS])
        yield from itertools.zip_longest(ours, theirs)
