"""Puts together the rows and notes of a history, and finds the steps of single cases among them."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence

from benchmark.analysis.metrics import METRICS, Metric
from benchmark.analysis.noise import LEAST_NOISE_OF_COUNTS, LEAST_NOISE_OF_TIMES, MOST_SLOWDOWN_FELT
from benchmark.analysis.stats import tidy
from benchmark.analysis.verdicts import noise_limit
from benchmark.commands.history import breaks
from benchmark.commands.history.format import StepRow
from benchmark.commands.history.rows import blame_machine, step_row, what_differs
from benchmark.commands.history.saved_runs import SavedRuns
from benchmark.commands.history.series import StepWindow, TimeSeries
from benchmark.commands.history.shifts import Shifts
from benchmark.commands.history.steps import (
    LEAST_STANDARD_ERRORS,
    Level,
    Sensitivity,
    change_between,
    levels_of,
    noise_of,
)
from benchmark.commands.shared import differences, judging
from benchmark.results.views.common import some
from benchmark.results.views.comparison import importance

_MOST_MOVE = 2  # runs by which a known step may move when more runs are added
_LEAST_RUNS = 4  # for a step in times


class Findings:
    """What a list of saved runs shows. `rows()` does the search, and fills `notes` and `suspects` as it goes."""

    def __init__(self, saved: SavedRuns, threshold: float) -> None:
        self._saved = saved
        self._least_change = max(math.log1p(threshold), 1e-6)
        self._noise_limit = math.log(noise_limit(threshold))
        self._all_series = [TimeSeries.of(track, points) for track, points in saved.points_by_track().items()]
        self.series = [series for series in self._all_series if len(series.points) > 1 and series.runs]
        self.notes: list[str] = []
        self.suspects: list[str] = []  # passes that are far slower in the latest run alone

    def rows(self) -> list[StepRow]:
        """Return a row for each step, change of machine, failure and missing case: the gravest and latest first."""
        groups: dict[Hashable, list[TimeSeries]] = {}
        for series in self.series:
            if len(series.runs) > 1:
                groups.setdefault((series.track.metric, series.track.conditions), []).append(series)
        rows = _without_repeats([row for group in groups.values() for row in self._steps_of_group(group)])
        failing, mended = breaks.failures(self._saved, self._all_series)
        if mended:
            self.notes.append(f"These cases failed for a while, and run again now: {some(mended)}.")
        if self._has_too_few_runs:
            self.notes.append(f"A step in times needs {_LEAST_RUNS} runs at least. To judge two, use opperf compare.")
        rows += [*breaks.other_machines(self._saved), *failing, *breaks.missing(self._saved, self._all_series)]
        return sorted(rows, key=lambda row: (importance(row)[0], -row.run, importance(row)[1]))

    @property
    def _has_too_few_runs(self) -> bool:
        has_times = not all(METRICS[series.track.metric].is_counted for series in self.series)
        return has_times and len(self._saved.runs) < _LEAST_RUNS

    def gaps(self) -> Iterator[str]:
        """Yield what keeps a gate from judging the latest run. `rows` must have been called."""
        if self._has_too_few_runs:
            yield f"a step in times needs {_LEAST_RUNS} runs at least"
        if self.suspects:
            yield f"a slowdown is suspected, but not confirmed by a second run: {some(self.suspects)}"
        yield from breaks.unjudged_in_latest(self._saved, self._all_series)

    def _steps_of_group(self, group: list[TimeSeries]) -> Iterator[StepRow]:
        """Yield the steps of series under equal conditions: their common shifts, then each one's own steps.

        No series is taken to be steadier than the group's median one.
        """
        runs = self._saved.runs
        is_exact = METRICS[group[0].track.metric].is_counted
        least_noise = LEAST_NOISE_OF_COUNTS if is_exact else LEAST_NOISE_OF_TIMES
        shifts = Shifts(self._saved, group, Sensitivity(self._least_change, least_noise, is_exact))
        yield from shifts.rows
        if nights := [f"{runs[run].label} ({math.expm1(off):+.0%})" for run, off in shifts.bad_nights.items()]:
            self.notes.append(f"Nearly all cases moved in {some(nights)} and then came back, so that is no step.")
        noise = max(statistics.median(noise_of(series.values) for series in group), least_noise)
        sensitivity = Sensitivity(self._least_change, noise, is_exact)
        slower_in_latest = []
        for whole in group:
            series = whole.without({*shifts.bad_nights, *whole.slow_runs()})
            if not series.runs:
                continue
            levels = levels_of(series.values, sensitivity)
            if whole.runs[-1] == len(runs) - 1:
                self._suspect_latest(whole, series, levels[-1], noise)
            steps = (self._step_row(series, levels, *pair, sensitivity) for pair in itertools.pairwise(levels))
            yield from (row for row in steps if not shifts.explain(row))
            is_off = series.values[-1] - levels[-1].value > max(self._least_change, LEAST_STANDARD_ERRORS * noise)
            if is_off and series.runs[-1] == len(runs) - 1:
                slower_in_latest.append(f"{series.track.case} {series.track.direction}")
        if slower_in_latest:
            self.notes.append(
                f"These are slower in the latest run alone, so another run must confirm it: {some(slower_in_latest)}."
            )

    def _suspect_latest(self, whole: TimeSeries, kept: TimeSeries, level: Level, least_noise: float) -> None:
        """Note a latest value that lies far above its level, by more than a slower machine explains.

        `kept` is the `whole` series without its bad nights, and `level` is its last one.
        """
        latest = whole.runs[-1]
        earlier = [value for run, value in zip(kept.runs, kept.values, strict=True) if run != latest][level.start :]
        if not earlier:  # it is a step of its own
            return
        change = whole.values[-1] - statistics.median(earlier)
        drift = whole.reference_change(StepWindow(kept.runs[level.start], latest, latest)) or 0
        noise = min(max(noise_of(whole.values), least_noise), self._noise_limit)
        if change - MOST_SLOWDOWN_FELT * max(drift, 0) > max(self._noise_limit, LEAST_STANDARD_ERRORS * noise):
            self.suspects.append(f"{whole.track.case} {whole.track.direction}, at a ratio of {math.exp(change):.3g}")

    def _step_row(
        self, series: TimeSeries, levels: list[Level], before: Level, after: Level, sensitivity: Sensitivity
    ) -> StepRow:
        """Return the row for the step between two of a series' levels, with its chart and what else has changed."""
        runs = series.runs
        metric = METRICS[series.track.metric]
        window = StepWindow.of(runs, before, after)
        last = runs[after.start - 1]
        change = change_between(series.values, before, after, sensitivity)
        row = step_row(self._saved, series.track, last, window.cut, change)
        for key, value in judging.amounts(metric, _amount(before, metric), _amount(after, metric)).items():
            setattr(row, key, value)
        points = (series.points.get(run) for run in range(len(self._saved.runs)))
        row.points = [point.value if point else None for point in points]
        row.levels = [(runs[level.start], runs[level.stop - 1], _amount(level, metric)) for level in levels]
        if not blame_machine(row, series.reference_change(window), self._least_change):
            earlier, later = series.points[last], series.points[window.cut]
            row.explanation = what_differs(self._saved, earlier, later)
            beneath = differences.underneath(earlier.underneath, later.underneath)
            row.explanation += [line for line in beneath if line != differences.SAME_OPERATORS]
        return row


def mark_new(rows: Sequence[StepRow], earlier: Sequence[StepRow], threshold: float) -> None:
    """Mark the rows that the history did not show without its latest runs, or whose step has grown since.

    More runs can move a step a little.
    """
    known: dict[Hashable, list[StepRow]] = {}
    for row in earlier:
        known.setdefault(_finding_key(row), []).append(row)
    for row in sorted(rows, key=lambda row: row.run):
        near = [old for old in known.get(_finding_key(row), ()) if abs(old.run - row.run) <= _MOST_MOVE]
        same = min(near, key=lambda old: old.run, default=None)
        row.is_new = same is None or (row.ratio or 1) > (same.ratio or 1) * noise_limit(threshold)
        if same:
            known[_finding_key(row)].remove(same)


def _finding_key(row: StepRow) -> Hashable:
    """Return what two rows share if they say the same of the same pass, at whichever run."""
    return row.case, row.b and row.b.key, row.direction, row.verdict


def _amount(level: Level, metric: Metric) -> float:
    """Return a level's value in the metric's own unit, and no longer as a logarithm."""
    return round(math.exp(level.value)) if metric.is_counted else tidy(math.exp(level.value))


def _without_repeats(rows: list[StepRow]) -> list[StepRow]:
    """Keep the earliest row of each step. Where machines alternate, each shows the step at its own next run."""
    kept: list[StepRow] = []
    seen: dict[Hashable, list[StepRow]] = {}
    for row in sorted(rows, key=lambda row: row.run):
        others = seen.setdefault(_finding_key(row), [])
        last_before = max((last for _, last, _ in row.levels or () if last < row.run), default=row.run)
        if not any(other.run > last_before for other in others):
            others.append(row)
            kept.append(row)
    return kept
