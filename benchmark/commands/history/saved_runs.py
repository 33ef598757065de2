"""Reads saved runs, puts them in the order of time, and keeps one point for each pass of each.

A file's rows are dropped once it has been read, since a history can span hundreds of files.
"""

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

# The fields of a pass that can explain its step.
_UNDERNEATH = ("dispatched", "allocations", "peak_bytes", "instructions", "instructions_by_function")
_UNTRUSTED = {Flag.THROTTLED, Flag.SHARED_GPU}  # a time with one of these flags is left out


class Point(NamedTuple):
    """One pass in one run."""

    value: float | None  # None: it failed, or cannot be trusted
    typical: float | None  # `wall_us`, where the value is a best time
    reference_us: float | None  # the reference workload's time beside it
    environment: str | None
    underneath: Pass  # only its operators, memory and instructions
    failure: str | None = None


class Track(NamedTuple):
    """What identifies a series: one metric of one pass of one case, under equal settings and conditions."""

    key: tuple[Any, ...]  # of its rows
    direction: str
    metric: str
    conditions: Hashable  # what its values cannot be compared across: the machine, the timer, the counter

    @property
    def case(self) -> str:
        return self.key[0]


@dataclass(eq=False)
class SavedRun:
    """One run of a history. A merged file holds several, and shards in several files make one."""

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
    """All the runs of a history, the earliest first, with notes on what was wrong with their files."""

    metric: str | None  # None: whichever times a pass has
    directions: Sequence[str]
    runs: list[SavedRun] = field(default_factory=list)
    rows: dict[tuple[Any, ...], RunRow] = field(default_factory=dict)  # one of each key, without its passes
    environments: dict[str, Environment] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    broken: list[BrokenFile] = field(default_factory=list)
    _known: dict[Track, tuple[Track, Pass]] = field(default_factory=dict)  # equal ones are kept once

    def read(self, sources: Sequence[StrPath | Results], optional: Collection[StrPath] = ()) -> None:
        """Read the runs and put them in order. An `optional` file that is no run is left out with a note."""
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
                self.notes.append(f"Warning: a file was left out, since {public_text(str(error))}.")
                if broken := BrokenFile.of(Path(source), name):
                    self.broken.append(broken)
        self._drop_copies()
        self._join_shards()
        if len(self.runs) < 2:
            raise UsageError("a history takes at least two runs, and about ten to find a step in times")
        self._sort()
        seen = Counter[str]()
        for run in self.runs:  # a label that has come before gets a number
            seen[run.label] += 1
            if seen[run.label] > 1:
                run.label += f" ({seen[run.label]})"

    def _sort(self) -> None:
        """Put the runs in the order of their dates. If one has none, go by their names or by the order given."""
        files = [run.file for run in self.runs]
        if all(seconds_of(run.created) for run in self.runs):
            self.runs.sort(key=lambda run: seconds_of(run.created) or 0)
        elif files == sorted(files):  # as a shell lists them, with 10 before 2
            self.runs.sort(key=lambda run: in_natural_order(run.file))
            self.notes.append(
                "Some files do not say when they were measured, so the runs are in the order of their names."
            )
        else:
            self.notes.append("Some files do not say when they were measured, so the runs are in the order given.")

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
        """Add the runs that one file holds."""
        self.environments |= result.environments
        self.notes += [f"Warning: {name}: {warning}" for warning in result.warnings]
        parts: dict[tuple[str | None, str | None], list[RunRow]] = {}
        for row in result.rows:
            parts.setdefault((row.label or result.label, row.created or result.created), []).append(row)
        for (label, created), rows in parts.items():
            is_foreign = result.source is not None and len(parts) == 1
            run = SavedRun(label or (None if is_foreign else created) or Path(name).name, created, name)
            run.is_whole = result.complete
            run.shards = result.shards
            run.has_lost_events = bool(result.warnings)
            run.cases = {row.case for row in rows}
            if not result.complete:
                self.notes.append(f"Warning: {name} is an unfinished run.")
            varying = varying_settings(rows)
            shared = [setting for setting in KEY_SETTINGS if setting not in varying]
            run.about = rows[0].values(*shared) | {"timer": _timer_of(result, rows[0])}
            for row in rows:
                self.rows[self._key_of(row)] = replace(row, forward=None, backward=None)
                run.points |= dict(self._points(result, row))
            self.runs.append(run)

    def _points(self, result: RunResult, row: RunRow) -> Iterator[tuple[Track, Point]]:
        """Yield a row's point for each pass and metric in which it has a value, has failed, or was disturbed."""
        for direction in self.directions:
            for metric in self._metrics_of(row, direction):
                if point := _point_of(row, direction, metric):
                    track = self._track_of(result, row, direction, metric)
                    track, earlier = self._known.get(track, (track, None))
                    if earlier is not None and earlier == point.underneath:
                        point = point._replace(underneath=earlier)
                    self._known[track] = track, point.underneath
                    yield track, point

    def _track_of(self, result: RunResult, row: RunRow, direction: str, metric: Metric) -> Track:
        """Return the series to which one metric of a row's pass belongs."""
        counter = row.in_pass(direction).counter if metric is INSTRUCTIONS else None
        # Callgrind shows a program one made-up CPU, and memory is the same on any.
        is_portable = metric.is_counted and (metric is not INSTRUCTIONS or counter == "callgrind")
        machine = None if is_portable else result.environment_of(row).hardware
        return Track(self._key_of(row), direction, metric.name, (machine, result.timer, counter))

    def _key_of(self, row: RunRow) -> tuple[Any, ...]:
        """Return a row's case and settings.

        Instructions are counted on one set of inputs and outside the allocator, so for them neither setting matters.
        """
        ignored: dict[str, Any] = {"allocator": None, "inputs": None}
        return replace(row, **ignored).key if self.metric == INSTRUCTIONS.name else row.key

    def _metrics_of(self, row: RunRow, direction: str) -> list[Metric]:
        """Return the metrics to follow in a pass. On an accelerator, both its kernels' and its elapsed time count."""
        if self.metric:
            return [METRICS[self.metric]]
        measured = row.in_pass(direction)
        if measured.op_us and not measured.time_us:
            return [OP]
        return [OP, WALL] if measured.op_us and _is_on_accelerator(row) else [WALL]

    def _join_shards(self) -> None:
        """Make one run of the shards that share a label, unless they overlap."""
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
        """Return each track's points, by the place of their run.

        A track that reaches back to runs without best times is of typical times throughout.
        """
        tracks: dict[Track, dict[int, Point]] = {}
        for place, run in enumerate(self.runs):
            for track, point in run.points.items():
                tracks.setdefault(track, {})[place] = point
        for points in tracks.values():
            if any(point.value and not point.typical for point in points.values()):
                for place, point in points.items():
                    if point.typical:
                        points[place] = point._replace(value=point.typical, reference_us=None)
        return tracks


def _point_of(row: RunRow, direction: str, metric: Metric) -> Point | None:
    """Return one metric of a row's pass as a point, or None if the row says nothing of it."""
    measured = row.in_pass(direction)
    value = measured.time_us if metric is WALL else measured.value(metric.field)
    has_failed = row.status in FAILURES and row.failed_pass in (None, direction)
    is_disturbed = not metric.is_counted and not _UNTRUSTED.isdisjoint(row.flags)
    was_measured_in_vain = (is_disturbed or row.is_withheld) and getattr(row, direction)
    if not (has_failed or value or was_measured_in_vain):
        return None
    underneath = Pass(**measured.values(*_UNDERNEATH))
    if has_failed:
        failure = f"{Status(row.status)}: {row.reason}" if row.reason else row.status
        return Point(None, None, None, row.environment, underneath, failure)
    if not value or is_disturbed:
        return Point(None, None, None, row.environment, underneath)
    typical = measured.wall_us if metric is WALL and measured.best_us else None
    reference_us = None if metric.is_counted or _is_on_accelerator(row) else _reference_us(measured)
    return Point(value, typical, reference_us, row.environment, underneath)


def _is_on_accelerator(row: RunRow) -> bool:
    return row.value("device") not in (None, "cpu")


def _timer_of(result: RunResult, row: RunRow) -> str:
    """Name the timer. Release 0.1's held for other conditions, so its times make series of their own."""
    if result.kind == "run" and release_0_1.is_its_row(row):
        return "opperf 0.1" if result.timer == "opperf" else f"{result.timer} with opperf 0.1"
    return result.timer


def _reference_us(measured: Pass) -> float | None:
    """Return the reference workload's time beside a pass: that at its best time, or else the median."""
    if measured.best_reference_us:
        return measured.best_reference_us
    return statistics.median(piece.reference_us for piece in measured.slices) if measured.slices else None
