"""What moves nearly all cases at once: for good, or for one night."""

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
from benchmark.commands.history.steps import Level, Rules, levels_of

_LEAST_CASES, _NEARLY_ALL = 3, 0.8


class Shifts:
    """Of series under equal conditions."""

    def __init__(self, saved: SavedRuns, group: Sequence[TimeSeries], rules: Rules) -> None:
        self._saved, self._group, self._least_change = saved, group, rules.least_change
        self.rows: list[StepRow] = []
        self.bad_nights: dict[int, float] = {}  # how far each run was off
        if len({one.track.key for one in group}) < _LEAST_CASES:
            return
        self._by_run: dict[int, list[float]] = {}
        for series in group:
            middle = statistics.median(series.values)
            for run, value in zip(series.runs, series.values, strict=True):
                self._by_run.setdefault(run, []).append(value - middle)
        self._runs = sorted(self._by_run)
        self._usual = [statistics.median(self._by_run[run]) for run in self._runs]
        self._levels = levels_of(self._usual, Rules(rules.least_change / 2, rules.least_noise / 2, rules.is_exact))
        self.rows = [row for pair in itertools.pairwise(self._levels) if (row := self._shift(*pair))]
        for level in (one for one in self._levels if one.stop - one.start > 2):
            for place in range(level.start, level.stop):
                run, off = self._runs[place], self._usual[place] - level.value
                if abs(off) > rules.least_change and _nearly_all(self._by_run[run], level.value, off):
                    self.bad_nights[run] = off

    def explain(self, row: StepRow) -> bool:
        """Whether one case's step is part of a shift. Operators feel one cause unequally."""
        own = log(row.ratio or 1)
        near = (log(shift.ratio or 1) for shift in self.rows if abs(row.run - shift.run) <= 1)
        return any(
            own * common > 0 and abs(own) < MOST_SLOWDOWN_FELT * abs(common) + self._least_change for common in near
        )

    def _shift(self, before: Level, after: Level) -> StepRow | None:
        runs, group = self._runs, self._group
        window, last = StepWindow(runs[before.start], runs[after.start], runs[after.stop - 1]), runs[after.start - 1]
        changes = [own for one in group if (own := one.change(window)) is not None]
        if not changes or not _nearly_all(changes, 0, change := statistics.median(changes)):
            return None
        references = [own for one in group if (own := one.reference_change(window)) is not None]
        row = row_of_all(self._saved, group[0].track, last, window.cut, change)
        row.reason = f"{plural(len(changes), 'pass')} moved together"
        for series in [one for one in group if {last, window.cut} <= one.points.keys()][:1]:
            row.explanation = what_differs(self._saved, series.points[last], series.points[window.cut])
        self._draw(row, before.value)
        if references and blame_machine(row, statistics.median(references), self._least_change):
            return row
        if references:
            row.reason += ", and the reference workload did not"
        elif not (METRICS[row.metric].is_counted or row.explanation):
            row.verdict = Verdict.UNSURE
            row.reason += "; these files cannot tell whether it was the machine"
        return row if abs(change) >= self._least_change else None

    def _draw(self, row: StepRow, base: float) -> None:
        runs = self._runs
        points = {run: tidy(math.exp(value - base)) for run, value in zip(runs, self._usual, strict=True)}
        row.points = [points.get(run) for run in range(len(self._saved.runs))]
        row.levels = [(runs[one.start], runs[one.stop - 1], tidy(math.exp(one.value - base))) for one in self._levels]


def _nearly_all(values: Sequence[float], usual: float, change: float) -> bool:
    """Whether they lie off `usual` by a good part of `change`."""
    return sum((value - usual) * change > change**2 / 3 for value in values) >= _NEARLY_ALL * len(values)
