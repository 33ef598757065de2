"""Saved runs in their order, with each pass's value. A file's rows are dropped once it has been read."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchmark.analysis.metrics import INSTRUCTIONS, METRICS, OP, WALL, Metric
from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.garbage import without_collection
from benchmark.base.publishing import public_path, public_text
from benchmark.base.vocabulary import FAILURES, Flag, Status
from benchmark.commands.history.files import BrokenFile, in_natural_order, name_pattern
from benchmark.commands.shared import release_0_1
from benchmark.commands.shared.saved_runs import read_runs
from benchmark.results.merged_runs import seconds_of
from benchmark.results.public import Results
from benchmark.results.rows.common import KEY_SETTINGS, Environment
from benchmark.results.rows.run import Pass, RunResult, RunRow
from benchmark.results.views.common import varying_settings

_UNDERNEATH = ("dispatched", "allocations", "peak_bytes", "instructions", "instructions_by_function")
_UNTRUSTED = {Flag.THROTTLED, Flag.SHARED_GPU}


class Point(NamedTuple):
    """One pass in one run."""

    value: float | None  # None: it failed, or cannot be trusted
    typical: float | None  # `wall_us`, where the value is a best time
    reference_us: float | None
    environment: str | None
    underneath: Pass
    failure: str | None = None


class Track(NamedTuple):
    """What one series is of."""

    key: tuple[Any, ...]  # of its rows
    direction: str
    metric: str
    conditions: Hashable  # what its values cannot be compared across: the machine, the timer, the counter

    @property
    def case(self) -> str:
        return self.key[0]


@dataclass(eq=False)
class SavedRun:
    label: str
    created: str | None
    file: str
    about: dict[str, Any] = field(default_factory=dict)  # its timer, and the settings that all of its rows have
    shards: Sequence[tuple[int, int]] = ()
    is_whole: bool = True  # neither unfinished, nor a part of its shards
    has_lost_events: bool = False  # it is a profiler's dump that was read only in part
    cases: set[str] = field(default_factory=set)  # of all its rows, also of those without a point
    points: dict[Track, Point] = field(default_factory=dict)


@dataclass
class SavedRuns:
    metric: str | None
    directions: Sequence[str]
    runs: list[SavedRun] = field(default_factory=list)
    rows: dict[tuple[Any, ...], RunRow] = field(default_factory=dict)  # one of each key, without its passes
    environments: dict[str, Environment] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    broken: list[BrokenFile] = field(default_factory=list)
    _known: dict[Track, tuple[Track, Pass]] = field(default_factory=dict)  # equal ones are kept once

    def read(self, sources: Sequence[StrPath | Results], optional: Collection[StrPath] = ()) -> None:
        """An `optional` file that is no run is left out."""
        for place, source in enumerate(sources, 1):
            name = f"run {place}" if isinstance(source, Results) else public_path(str(source))
            try:
                with without_collection():
                    result = read_runs([source], [name], only_latest=False)[0]
                    self._add(result, name)
                if not result.rows:
                    self.broken.append(BrokenFile(name, seconds_of(result.created)))
            except UsageError as error:
                if isinstance(source, Results) or source not in optional:
                    raise
                self.notes.append(f"Warning: left out, since {public_text(str(error))}.")
                self.broken += filter(None, [BrokenFile.of(Path(source), name)])
        self._drop_copies()
        self._join_shards()
        if len(self.runs) < 2:
            raise UsageError("a history takes at least two runs, and about ten to find a step in times")
        if all(moments := [seconds_of(run.created) for run in self.runs]):
            self.runs = [self.runs[place] for _, place in sorted((one, n) for n, one in enumerate(moments))]
        elif (files := [run.file for run in self.runs]) == sorted(files):  # as a shell lists them, with 10 before 2
            self.runs.sort(key=lambda run: in_natural_order(run.file))
            self.notes.append(
                "Some files do not say when they were measured, so the runs are in the order of their names."
            )
        else:
            self.notes.append("Some files do not say when they were measured, so the runs are in the order given.")
        counts, seen = Counter(run.label for run in self.runs), Counter[str]()
        for run in (run for run in self.runs if counts[run.label] > 1):
            seen[run.label] += 1
            run.label += f" ({seen[run.label]})" if seen[run.label] > 1 else ""

    def troubles_of_latest(self) -> Iterator[str]:
        """Yield what is wrong with the latest run, or with a file that may hold a later one."""
        latest = self.runs[-1]
        if not latest.is_whole:
            yield f"the latest run, {latest.file}, is unfinished or lacks some of its shards"
        if latest.has_lost_events:
            yield f"the latest run, {latest.file}, was read only in part"
        for file in self.broken:
            if not file.is_older_than(latest.file, seconds_of(latest.created), [run.file for run in self.runs]):
                yield f"{file.name} is broken or empty, and may be the latest run"

    def _drop_copies(self) -> None:
        """Count a run once, though it is also in a file such as latest.json.

        Runs without a date can be equal by chance, so one of those is a copy only if it is not named like the others.
        """
        names = Counter(name_pattern(run.file) for run in self.runs)
        originals: dict[Hashable, list[SavedRun]] = {}
        for run in sorted(self.runs, key=lambda run: -names[name_pattern(run.file)]):
            values = frozenset((track, point.value, point.failure) for track, point in run.points.items())
            equals = originals.setdefault((run.created, run.created and run.label, values), [])
            is_named_apart = bool(equals) and names[name_pattern(equals[0].file)] > names[name_pattern(run.file)]
            if equals and (run.created or is_named_apart):
                self.runs.remove(run)
                self.notes.append(f"{run.file} repeats a run of {equals[0].file}, which counts once.")
            else:
                equals.append(run)

    def _add(self, result: RunResult, name: str) -> None:
        self.environments |= result.environments
        self.notes += [f"Warning: {name}: {warning}" for warning in result.warnings]
        parts: dict[tuple[str | None, str | None], list[RunRow]] = {}
        for row in result.rows:
            parts.setdefault((row.label or result.label, row.created or result.created), []).append(row)
        for (label, created), rows in parts.items():
            is_foreign = result.source is not None and len(parts) == 1
            run = SavedRun(label or (None if is_foreign else created) or Path(name).name, created, name)
            run.is_whole, run.shards, varying = result.complete, result.shards, varying_settings(rows)
            run.has_lost_events, run.cases = bool(result.warnings), {row.case for row in rows}
            self.notes += [] if result.complete else [f"Warning: {name} is an unfinished run."]
            shared = [one for one in KEY_SETTINGS if one not in varying]
            run.about = rows[0].values(*shared) | {"timer": _timer_of(result, rows[0])}
            for row in rows:
                self.rows[self._key_of(row)] = replace(row, forward=None, backward=None)
                run.points |= dict(self._points(result, row))
            self.runs.append(run)

    def _points(self, result: RunResult, row: RunRow) -> Iterator[tuple[Track, Point]]:
        for direction, metric in ((name, one) for name in self.directions for one in self._metrics_of(row, name)):
            one = row.of(direction)
            value = one.time_us if metric is WALL else one.value(metric.field)
            has_failed = row.status in FAILURES and row.failed_pass in (None, direction)
            is_spoilt = not (metric.is_counted or _UNTRUSTED.isdisjoint(row.flags))
            if not (has_failed or value or ((is_spoilt or row.is_withheld) and getattr(row, direction))):
                continue
            # Callgrind shows a program one made-up CPU, and memory is the same on any.
            is_portable = metric.is_counted and (metric is not INSTRUCTIONS or one.counter == "callgrind")
            machine = None if is_portable else result.environment_of(row).hardware
            track = Track(
                self._key_of(row),
                direction,
                metric.name,
                (machine, result.timer, one.counter if metric is INSTRUCTIONS else None),
            )
            underneath = Pass(**one.values(*_UNDERNEATH))
            track, earlier = self._known.get(track, (track, None))
            self._known[track] = track, (underneath := earlier if earlier == underneath else underneath)
            if has_failed:
                failure = f"{Status(row.status)}: {row.reason}" if row.reason else row.status
                yield track, Point(None, None, None, row.environment, underneath, failure)
            elif not value or is_spoilt:
                yield track, Point(None, None, None, row.environment, underneath)
            else:
                typical = one.wall_us if metric is WALL and one.best_us else None
                reference_us = (
                    None if metric.is_counted or row.value("device") not in (None, "cpu") else _reference(one)
                )
                yield track, Point(value, typical, reference_us, row.environment, underneath)

    def _key_of(self, row: RunRow) -> tuple[Any, ...]:
        """Instructions are counted on one set of inputs and outside the allocator, so neither setting matters."""
        ignored: dict[str, Any] = {"allocator": None, "inputs": None}
        return replace(row, **ignored).key if self.metric == INSTRUCTIONS.name else row.key

    def _metrics_of(self, row: RunRow, direction: str) -> list[Metric]:
        """On an accelerator, the kernels' time and the elapsed time each make a series."""
        one = row.of(direction)
        if self.metric:
            return [METRICS[self.metric]]
        if one.op_us and not one.time_us:
            return [OP]
        return [OP, WALL] if one.op_us and row.value("device") not in (None, "cpu") else [WALL]

    def _join_shards(self) -> None:
        """Those that have one label are one run."""
        whole: dict[Hashable, SavedRun] = {}
        parts: dict[SavedRun, set[tuple[int, int]]] = {}
        for run in self.runs:
            first = whole.setdefault(run.label if run.shards else run, run)
            if first is not run and first.points.keys() & run.points.keys():
                whole[run] = run
            elif first is not run:
                first.points |= run.points
                first.cases |= run.cases
                first.is_whole &= run.is_whole
            parts.setdefault(whole.get(run, first), set()).update(run.shards)
        self.runs = list(whole.values())
        for run, shards in parts.items():
            run.is_whole &= all(len(shards) >= count for _, count in shards)

    def points_by_track(self) -> dict[Track, dict[int, Point]]:
        """By the run's place. One that reaches back to before best times is of typical times throughout."""
        found: dict[Track, dict[int, Point]] = {}
        for place, run in enumerate(self.runs):
            for track, point in run.points.items():
                found.setdefault(track, {})[place] = point
        for points in found.values():
            if any(point.value and not point.typical for point in points.values()):
                points |= {
                    n: one._replace(value=one.typical, reference_us=None) for n, one in points.items() if one.typical
                }
        return found


def _timer_of(result: RunResult, row: RunRow) -> str:
    """Name the timer. Release 0.1's held for other conditions, so its times make series of their own."""
    if result.kind == "run" and release_0_1.is_its_row(row):
        return "opperf 0.1" if result.timer == "opperf" else f"{result.timer} with opperf 0.1"
    return result.timer


def _reference(one: Pass) -> float | None:
    return one.best_reference_us or (
        statistics.median(piece.reference_us for piece in one.slices) if one.slices else None
    )
