"""All rows and notes of a history, and the steps of single cases among them."""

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
from benchmark.commands.history.steps import SURE, Level, Rules, change_between, levels_of, noise_of
from benchmark.commands.shared import differences, judging
from benchmark.results.views.common import some
from benchmark.results.views.comparison import importance

_MOVES = 2  # runs
_LEAST_RUNS = 4  # for a step in times


class Findings:
    def __init__(self, saved: SavedRuns, threshold: float) -> None:
        self._saved, self._least_change = saved, max(math.log1p(threshold), 1e-6)
        self._all = [TimeSeries.of(*item) for item in saved.points_by_track().items()]
        self.series = [one for one in self._all if len(one.points) > 1 and one.runs]
        self.notes: list[str] = []
        self.suspects: list[str] = []  # passes that are far slower in the latest run alone
        self._noise_limit = math.log(noise_limit(threshold))

    def rows(self) -> list[StepRow]:
        groups: dict[Hashable, list[TimeSeries]] = {}
        for one in (one for one in self.series if len(one.runs) > 1):
            groups.setdefault((one.track.metric, one.track.conditions), []).append(one)
        rows = _once([row for group in groups.values() for row in self._of_group(group)])
        failing, mended = breaks.failures(self._saved, self._all)
        if mended:
            self.notes.append(f"Failed for a while, and no longer: {some(mended)}.")
        if self._has_too_few_runs:
            self.notes.append(f"A step in times needs {_LEAST_RUNS} runs at least. opperf compare judges two.")
        rows += [*breaks.other_machines(self._saved), *failing, *breaks.missing(self._saved, self._all)]
        return sorted(rows, key=lambda row: (importance(row)[0], -row.run, importance(row)[1]))

    @property
    def _has_too_few_runs(self) -> bool:
        has_times = not all(METRICS[one.track.metric].is_counted for one in self.series)
        return has_times and len(self._saved.runs) < _LEAST_RUNS

    def gaps(self) -> Iterator[str]:
        """Yield what keeps a gate from judging the latest run. `rows` must have been called."""
        if self._has_too_few_runs:
            yield f"a step in times needs {_LEAST_RUNS} runs at least"
        if self.suspects:
            yield f"suspected, but not confirmed by a second run: {some(self.suspects)}"
        yield from breaks.unjudged_in_latest(self._saved, self._all)

    def _of_group(self, group: list[TimeSeries]) -> Iterator[StepRow]:
        """Of series under equal conditions. None counts as steadier than the usual one."""
        is_exact, runs = METRICS[group[0].track.metric].is_counted, self._saved.runs
        least = LEAST_NOISE_OF_COUNTS if is_exact else LEAST_NOISE_OF_TIMES
        shifts = Shifts(self._saved, group, Rules(self._least_change, least, is_exact))
        yield from shifts.rows
        if nights := [f"{runs[run].label} ({math.expm1(off):+.0%})" for run, off in shifts.bad_nights.items()]:
            self.notes.append(f"Nearly all cases were off in {some(nights)}, and only there, so that is no step.")
        noise = max(statistics.median(noise_of(one.values) for one in group), least)
        rules, latest = Rules(self._least_change, noise, is_exact), []
        for whole in group:
            if not (series := whole.without({*shifts.bad_nights, *whole.slow_spells()})).runs:
                continue
            levels = levels_of(series.values, rules)
            if whole.runs[-1] == len(runs) - 1:
                self._suspect_latest(whole, series, levels[-1], noise)
            steps = (self._step(series, levels, *pair, rules) for pair in itertools.pairwise(levels))
            yield from (row for row in steps if not shifts.explain(row))
            is_off = series.values[-1] - levels[-1].value > max(self._least_change, SURE * noise)
            if is_off and series.runs[-1] == len(runs) - 1:
                latest.append(f"{series.track.key[0]} {series.track.direction}")
        if latest:
            self.notes.append(f"Slower in the latest run alone, which may be a bad night: {some(latest)}.")

    def _suspect_latest(self, whole: TimeSeries, kept: TimeSeries, level: Level, least_noise: float) -> None:
        """Note a latest value that lies far above its level, by more than a slower machine explains."""
        earlier = [value for run, value in zip(kept.runs, kept.values, strict=True) if run != whole.runs[-1]]
        if not (earlier := earlier[level.start :]):  # it is a step of its own
            return
        change = whole.values[-1] - statistics.median(earlier)
        drift = whole.reference_change(StepWindow(kept.runs[level.start], whole.runs[-1], whole.runs[-1])) or 0
        noise = min(max(noise_of(whole.values), least_noise), self._noise_limit)
        if change - MOST_SLOWDOWN_FELT * max(drift, 0) > max(self._noise_limit, SURE * noise):
            self.suspects.append(f"{whole.track.key[0]} {whole.track.direction}, at a ratio of {math.exp(change):.3g}")

    def _step(self, series: TimeSeries, levels: list[Level], before: Level, after: Level, rules: Rules) -> StepRow:
        runs, metric = series.runs, METRICS[series.track.metric]
        window, last = StepWindow(runs[before.start], runs[after.start], runs[after.stop - 1]), runs[after.start - 1]
        row = step_row(self._saved, series.track, last, window.cut, change_between(series.values, before, after, rules))
        for key, value in judging.amounts(metric, _amount(before, metric), _amount(after, metric)).items():
            setattr(row, key, value)
        row.points = [one.value if (one := series.points.get(run)) else None for run in range(len(self._saved.runs))]
        row.levels = [(runs[one.start], runs[one.stop - 1], _amount(one, metric)) for one in levels]
        if not blame_machine(row, series.reference_change(window), self._least_change):
            ours, theirs = series.points[last], series.points[window.cut]
            row.explanation = what_differs(self._saved, ours, theirs)
            beneath = differences.underneath(ours.underneath, theirs.underneath)
            row.explanation += [line for line in beneath if line != differences.SAME_OPERATORS]
        return row


def mark_new(rows: Sequence[StepRow], earlier: Sequence[StepRow], threshold: float) -> None:
    """Mark the rows that the history did not show without its latest runs, or whose step has grown since.

    More runs can move a step a little.
    """
    known: dict[Hashable, list[StepRow]] = {}
    for row in earlier:
        known.setdefault(_kind_of(row), []).append(row)
    for row in sorted(rows, key=lambda row: row.run):
        near = [old for old in known.get(_kind_of(row), ()) if abs(old.run - row.run) <= _MOVES]
        same = min(near, key=lambda old: old.run, default=None)
        row.is_new = same is None or (row.ratio or 1) > (same.ratio or 1) * noise_limit(threshold)
        if same:
            known[_kind_of(row)].remove(same)


def _kind_of(row: StepRow) -> Hashable:
    return row.case, row.b and row.b.key, row.direction, row.verdict


def _amount(level: Level, metric: Metric) -> float:
    return round(math.exp(level.value)) if metric.is_counted else tidy(math.exp(level.value))


def _once(rows: list[StepRow]) -> list[StepRow]:
    """Where machines take turns, each shows a step at its own next run. The earliest stands for all."""
    kept: list[StepRow] = []
    seen: dict[Hashable, list[StepRow]] = {}
    for row in sorted(rows, key=lambda row: row.run):
        others = seen.setdefault(_kind_of(row), [])
        last_before = max((last for _, last, _ in row.levels or () if last < row.run), default=row.run)
        if not any(other.run > last_before for other in others):
            others.append(row)
            kept.append(row)
    return kept
