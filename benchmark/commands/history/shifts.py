"""Finds what moves nearly all cases at once: a shift, which lasts, or a bad night, which does not.

Each series is taken relative to its own median, and the median of those in each run makes one common series. A step in
that is a shift, which is reported once and not for every case.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

from benchmark.analysis.metrics import METRICS
from benchmark.analysis.noise import MOST_SLOWDOWN_FELT
from benchmark.analysis.stats import log, tidy
from benchmark.base.units import plural
from benchmark.base.vocabulary import Verdict
from benchmark.commands.history.format import StepRow
from benchmark.commands.history.rows import blame_machine, row_of_all, what_differs
from benchmark.commands.history.saved_runs import SavedRuns
from benchmark.commands.history.series import StepWindow, TimeSeries
from benchmark.commands.history.steps import Level, Sensitivity, levels_of

_LEAST_CASES = 3  # fewer can move together by chance
_NEARLY_ALL = 0.8  # of the series


class Shifts:
    """The shifts and bad nights of a group of series that were measured under equal conditions."""

    def __init__(self, saved: SavedRuns, group: Sequence[TimeSeries], sensitivity: Sensitivity) -> None:
        self._saved = saved
        self._group = group
        self._least_change = sensitivity.least_change
        self.rows: list[StepRow] = []  # one for each shift
        self.bad_nights: dict[int, float] = {}  # how far each such run was off, as a logarithm
        if len({series.track.key for series in group}) < _LEAST_CASES:
            return
        self._offsets: dict[int, list[float]] = {}  # by run, of each series from its own median
        for series in group:
            median = statistics.median(series.values)
            for run, value in zip(series.runs, series.values, strict=True):
                self._offsets.setdefault(run, []).append(value - median)
        self._runs = sorted(self._offsets)
        self._common = [statistics.median(self._offsets[run]) for run in self._runs]
        finer = Sensitivity(sensitivity.least_change / 2, sensitivity.least_noise / 2, sensitivity.is_exact)
        self._levels = levels_of(self._common, finer)
        self.rows = [row for pair in itertools.pairwise(self._levels) if (row := self._shift_row(*pair))]
        for level in self._levels:
            if level.length > 2:
                self._find_bad_nights(level)

    def explain(self, row: StepRow) -> bool:
        """Return whether one case's step is part of a shift. Operators feel one cause unequally."""
        own = log(row.ratio or 1)
        near = (log(shift.ratio or 1) for shift in self.rows if abs(row.run - shift.run) <= 1)
        return any(
            own * common > 0 and abs(own) < MOST_SLOWDOWN_FELT * abs(common) + self._least_change for common in near
        )

    def _find_bad_nights(self, level: Level) -> None:
        """Note the runs of a level in which nearly all series were off it."""
        for place in range(level.start, level.stop):
            run = self._runs[place]
            offset = self._common[place] - level.value
            if abs(offset) > self._least_change and _nearly_all_moved(self._offsets[run], level.value, offset):
                self.bad_nights[run] = offset

    def _shift_row(self, before: Level, after: Level) -> StepRow | None:
        """Return the row for a step in the common series, unless it is too small or too few series take part."""
        window = StepWindow.of(self._runs, before, after)
        last = self._runs[after.start - 1]
        changes = [own for series in self._group if (own := series.change(window)) is not None]
        if not changes:
            return None
        change = statistics.median(changes)
        if not _nearly_all_moved(changes, 0, change):
            return None
        row = row_of_all(self._saved, self._group[0].track, last, window.cut, change)
        row.reason = f"{plural(len(changes), 'pass')} moved together"
        for series in self._group:
            if last in series.points and window.cut in series.points:
                row.explanation = what_differs(self._saved, series.points[last], series.points[window.cut])
                break
        self._add_chart(row, before.value)
        references = [own for series in self._group if (own := series.reference_change(window)) is not None]
        if references and blame_machine(row, statistics.median(references), self._least_change):
            return row
        if references:
            row.reason += ", and the reference workload did not"
        elif not (METRICS[row.metric].is_counted or row.explanation):
            row.verdict = Verdict.UNSURE
            row.reason += "; these files cannot tell whether it was the machine"
        return row if abs(change) >= self._least_change else None

    def _add_chart(self, row: StepRow, base: float) -> None:
        """Give a row the common series and its levels, as ratios to the level `base`."""
        runs = self._runs
        points = {run: tidy(math.exp(value - base)) for run, value in zip(runs, self._common, strict=True)}
        row.points = [points.get(run) for run in range(len(self._saved.runs))]
        row.levels = [
            (runs[level.start], runs[level.stop - 1], tidy(math.exp(level.value - base))) for level in self._levels
        ]


def _nearly_all_moved(values: Sequence[float], usual: float, change: float) -> bool:
    """Return whether nearly all values lie off `usual` by over a third of `change`, and in its direction."""
    return sum((value - usual) * change > change**2 / 3 for value in values) >= _NEARLY_ALL * len(values)
