"""From series to rows: steps in single cases, what moved all of them, other machines, and cases that began to fail."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmark.core.best import MOST_FELT
from benchmark.core.metrics import METRICS, Metric
from benchmark.core.rows.comparison import ComparedSide
from benchmark.core.rows.steps import ALL_CASES, StepRow
from benchmark.core.stats import LogRatio, log, tidy, tidy_interval
from benchmark.core.units import plural
from benchmark.core.vocabulary import Verdict
from benchmark.report.views.common import some
from benchmark.report.views.comparison import importance
from benchmark.tasks.common import differences, judging
from benchmark.tasks.history.series import Point, SavedRuns, Track
from benchmark.tasks.history.steps import Level, Rules, change_between, levels_of, noise_of, running_median

_LEAST_NOISE, _LEAST_NOISE_OF_COUNTS = 0.015, 0.0004
_SLOW_SPELL = 0.1  # of a reference time over those of the runs around it
_REFERENCE_MOVES = 0.04
_LEAST_CASES, _NEARLY_ALL = 3, 0.8
_LEAST_RUNS = 4  # for a step in times


@dataclass
class Series:
    """`runs` are places among all runs, and the other lists go with it. Values are logarithms."""

    track: Track
    runs: list[int]
    values: list[float]
    references: list[float] | None
    points: dict[int, Point]

    @classmethod
    def of(cls, track: Track, points: dict[int, Point]) -> Series:
        """Without the runs in which this pass met only a slow core."""
        kept = [(run, log(one.value), one.reference_us) for run, one in points.items() if one.value]
        if not (kept and all(reference for *_, reference in kept)):
            return cls(track, [run for run, *_ in kept], [value for _, value, _ in kept], None, points)
        usual = running_median([log(reference or 0) for *_, reference in kept], 3)
        quick = [one for one, around in zip(kept, usual, strict=True) if log(one[2] or 0) < around + _SLOW_SPELL]
        return cls(track, [x[0] for x in quick], [x[1] for x in quick], [log(x[2] or 0) for x in quick], points)

    def shift(self, values: Sequence[float], first: int, cut: int, last: int) -> float | None:
        """Of its values or references, from the runs before `cut` to those from it on."""
        before = [one for run, one in zip(self.runs, values, strict=True) if first <= run < cut]
        after = [one for run, one in zip(self.runs, values, strict=True) if cut <= run <= last]
        return statistics.median(after) - statistics.median(before) if before and after else None


class Findings:
    def __init__(self, saved: SavedRuns, threshold: float) -> None:
        self._saved, self._least_change = saved, max(math.log1p(threshold), 1e-6)
        self._all = [Series.of(*item) for item in saved.series().items()]
        self.series = [one for one in self._all if len(one.points) > 1 and one.runs]
        self.notes: list[str] = []

    def rows(self) -> list[StepRow]:
        groups: dict[Hashable, list[Series]] = {}
        for one in (one for one in self.series if len(one.runs) > 1):
            groups.setdefault((one.track.metric, one.track.conditions), []).append(one)
        rows = _once([row for group in groups.values() for row in self._of_group(group)])
        rows += [*self._other_machines(), *self._failures()]
        if len(self._saved.runs) < _LEAST_RUNS and not all(METRICS[one.track.metric].is_counted for one in self.series):
            self.notes.append(f"A step in times needs {_LEAST_RUNS} runs at least. opperf compare judges two.")
        return sorted(rows, key=lambda row: (importance(row)[0], -row.run, importance(row)[1]))

    def _label(self, run: int) -> str:
        return self._saved.runs[run].label

    def _of_group(self, group: list[Series]) -> Iterator[StepRow]:
        """Of series under equal conditions. None counts as steadier than the usual one."""
        metric = METRICS[group[0].track.metric]
        least = _LEAST_NOISE_OF_COUNTS if metric.is_counted else _LEAST_NOISE
        rules = Rules(self._least_change, least, metric.is_counted)
        shifts: list[StepRow] = []
        if len({one.track.key for one in group}) >= _LEAST_CASES:
            shifts, group = self._common(group, rules)
        rules = rules._replace(least_noise=max(statistics.median(noise_of(one.values) for one in group), least))
        latest = []
        for series in group:
            levels = levels_of(series.values, rules)
            for before, after in itertools.pairwise(levels):
                row = self._step(series, levels, before, after, rules)
                if not any(self._is_part_of(row, shift) for shift in shifts):
                    yield row
            is_off = series.values[-1] - levels[-1].value > max(self._least_change, 4 * rules.least_noise)
            if is_off and series.runs[-1] == len(self._saved.runs) - 1:
                latest.append(f"{series.track.key[0]} {series.track.direction}")
        if latest:
            self.notes.append(f"Slower in the latest run alone, which may be a bad night: {some(latest)}.")
        yield from shifts

    def _step(self, series: Series, levels: list[Level], before: Level, after: Level, rules: Rules) -> StepRow:
        track, runs, metric = series.track, series.runs, METRICS[series.track.metric]
        change = change_between(series.values, before, after, rules)
        last, first = runs[after.start - 1], runs[after.start]
        row = self._row(track, last, first, Verdict.SLOWER if change.centre > 0 else Verdict.FASTER, change)
        for key, value in judging.amounts(metric, *(_plain(one.value, metric) for one in (before, after))).items():
            setattr(row, key, value)
        row.points = [one.value if (one := series.points.get(run)) else None for run in range(len(self._saved.runs))]
        row.levels = [(runs[one.start], runs[one.stop - 1], _plain(one.value, metric)) for one in levels]
        moved = series.references and series.shift(series.references, runs[before.start], first, runs[after.stop - 1])
        ours, theirs = series.points[last], series.points[first]
        if self._is_the_machines(change.centre, moved or 0):
            row.verdict, row.reason = (
                Verdict.MACHINE,
                f"the reference workload moved too, by {math.expm1(moved or 0):+.0%}",
            )
        else:
            row.explanation = self._differences(ours, theirs) + differences.underneath(
                ours.underneath, theirs.underneath
            )
        return row

    def _is_the_machines(self, change: float, reference_change: float) -> bool:
        felt = math.copysign(1, change) * reference_change
        return felt > _REFERENCE_MOVES and abs(change) - MOST_FELT * felt < self._least_change

    def _differences(self, ours: Point, theirs: Point) -> list[str]:
        return differences.between_machines(
            *([self._saved.environments.get(one.environment or "", {})] for one in (ours, theirs))
        )

    def _row(
        self, track: Track | None, last: int, first: int, verdict: Verdict, change: LogRatio | None = None
    ) -> StepRow:
        known = self._saved.rows[track.key] if track else None
        return StepRow(
            **(known.values("case", "op", "category", "command") if known else {"case": ALL_CASES}),
            direction=track.direction if track else "both",
            metric=track.metric if track else self._all[0].track.metric,
            verdict=verdict,
            ratio=tidy(change.ratio) if change else None,
            interval=tidy_interval(change.interval()) if change else None,
            b=ComparedSide(case=known.case, **known.settings) if known else None,
            at=self._label(first),
            before=self._label(last),
            run=first,
        )

    # What moves all cases

    def _common(self, group: list[Series], rules: Rules) -> tuple[list[StepRow], list[Series]]:
        """The steps that nearly all share, and the series without what all of them felt of a single night."""
        by_run: dict[int, list[float]] = {}
        for series in group:
            middle = statistics.median(series.values)
            for run, value in zip(series.runs, series.values, strict=True):
                by_run.setdefault(run, []).append(value - middle)
        runs = sorted(by_run)
        usual = [statistics.median(by_run[run]) for run in runs]
        levels = levels_of(
            usual, rules._replace(least_change=rules.least_change / 2, least_noise=rules.least_noise / 2)
        )
        rows = [row for pair in itertools.pairwise(levels) if (row := self._shift(group, runs, *pair))]
        for row in rows:
            base = next(before.value for before, after in itertools.pairwise(levels) if runs[after.start] == row.run)
            points = dict(zip(runs, usual, strict=True))
            row.points = [
                tidy(math.exp(points[run] - base)) if run in points else None for run in range(len(self._saved.runs))
            ]
            row.levels = [(runs[one.start], runs[one.stop - 1], tidy(math.exp(one.value - base))) for one in levels]
        off = {runs[place]: usual[place] - one.value for one in levels for place in range(one.start, one.stop)}
        bad = {
            run: by
            for run, by in off.items()
            if abs(by) > self._least_change and _nearly_all(by_run[run], usual[runs.index(run)] - by, by)
        }
        if bad:
            nights = [f"{self._label(run)} ({math.expm1(by):+.0%})" for run, by in bad.items()]
            self.notes.append(f"Nearly all cases were off in {some(nights)}, and only there, so that is no step.")
        return rows, [_without(series, bad) for series in group if len(set(series.runs) - set(bad)) > 0]

    def _shift(self, group: list[Series], runs: list[int], before: Level, after: Level) -> StepRow | None:
        window = runs[before.start], runs[after.start], runs[after.stop - 1]
        changes = [own for one in group if (own := one.shift(one.values, *window)) is not None]
        if not changes or not _nearly_all(changes, 0, change := statistics.median(changes)):
            return None
        references = [one.shift(one.references, *window) for one in group if one.references]
        moved = statistics.median(known) if (known := [one for one in references if one is not None]) else None
        last, first = runs[after.start - 1], window[1]
        row = self._row(None, last, first, Verdict.SLOWER if change > 0 else Verdict.FASTER, LogRatio(change))
        row.metric, row.reason = group[0].track.metric, f"{plural(len(changes), 'pass')} moved together"
        ends = next(
            ((one.points[last], one.points[first]) for one in group if {last, first} <= one.points.keys()), None
        )
        row.explanation = self._differences(*ends) if ends else []
        if moved is not None and self._is_the_machines(change, moved):
            row.verdict, row.reason = (
                Verdict.MACHINE,
                f"{row.reason}, and the reference workload by {math.expm1(moved):+.0%}",
            )
        elif abs(change) < self._least_change:
            return None
        elif moved is not None:
            row.reason += ", and the reference workload did not"
        elif not (METRICS[row.metric].is_counted or row.explanation):
            row.verdict, row.reason = (
                Verdict.UNSURE,
                f"{row.reason}; these files cannot tell whether it was the machine",
            )
        return row

    def _is_part_of(self, row: StepRow, shift: StepRow) -> bool:
        """Operators feel one cause unequally."""
        own, common = log(row.ratio or 1), log(shift.ratio or 1)
        is_alike = own * common > 0 and abs(own) < MOST_FELT * abs(common) + self._least_change
        return abs(row.run - shift.run) <= 1 and is_alike

    def _other_machines(self) -> Iterator[StepRow]:
        """One row for the first run under each new set of conditions. Series do not reach across that."""
        seen: set[Hashable] = set()
        for place, run in enumerate(self._saved.runs):
            conditions = {(track.conditions, *run.about.values()) for track in run.points}
            if seen and conditions - seen and (earlier := self._saved.runs[place - 1]).points:
                ours, theirs = (
                    {(track.key[0], track.direction): point for track, point in one.points.items() if point.value}
                    for one in (earlier, run)
                )
                changes = [
                    log(theirs[key].value or 0) - log(ours[key].value or 0) for key in ours.keys() & theirs.keys()
                ]
                found = self._differences(*(next(iter(one.points.values())) for one in (earlier, run)))
                found += differences.between([earlier.about], [run.about])
                if found:
                    row = self._row(
                        None,
                        place - 1,
                        place,
                        Verdict.MACHINE,
                        LogRatio(statistics.median(changes)) if changes else None,
                    )
                    row.reason = f"{'; '.join(found)}. Steps are sought on each side of that"
                    yield row
            seen |= conditions

    # Failures

    def _failures(self) -> Iterator[StepRow]:
        by_case: dict[tuple[Any, ...], dict[int, tuple[Track, Point]]] = {}
        for series in self._all:
            points = by_case.setdefault((series.track.key, series.track.direction), {})
            points |= {
                run: (series.track, point) for run, point in series.points.items() if point.value or run not in points
            }
        mended, failing = [], set()
        for (key, _), points in by_case.items():
            runs = sorted(points)
            good = [run for run in runs if not points[run][1].failure]
            if good and good[-1] != runs[-1] and key not in failing:
                failing.add(key)  # its backward says nothing new
                first = runs[runs.index(good[-1]) + 1]
                track, point = points[first]
                row = self._row(track, good[-1], first, Verdict.FAILED)
                row.reason, row.explanation = point.failure, self._differences(points[good[-1]][1], point)
                yield row
            elif good and (bad := [run for run in runs if good[0] < run < good[-1] and points[run][1].failure]):
                mended.append(f"{key[0]} at {self._label(bad[-1])}")
        if mended:
            self.notes.append(f"Failed for a while, and no longer: {some(list(dict.fromkeys(mended)))}.")


def _plain(logarithm: float, metric: Metric) -> float:
    return round(math.exp(logarithm)) if metric.is_counted else tidy(math.exp(logarithm))


def _nearly_all(values: Sequence[float], usual: float, change: float) -> bool:
    """Whether they lie off `usual` by a good part of `change`."""
    return sum((value - usual) * change > change**2 / 3 for value in values) >= _NEARLY_ALL * len(values)


def _without(series: Series, runs: Collection[int]) -> Series:
    kept = [place for place, run in enumerate(series.runs) if run not in runs]
    values, references = ([one[place] for place in kept] if one else None for one in (series.values, series.references))
    return replace(series, runs=[series.runs[place] for place in kept], values=values or [], references=references)


def _once(rows: list[StepRow]) -> list[StepRow]:
    """Where machines take turns, each shows a step at its own next run. The earliest stands for all."""
    kept: list[StepRow] = []
    seen: dict[Hashable, list[StepRow]] = {}
    for row in sorted(rows, key=lambda row: row.run):
        others = seen.setdefault((row.case, row.b and row.b.key, row.direction, row.verdict), [])
        last_before = max((last for _, last, _ in row.levels or () if last < row.run), default=row.run)
        if not any(other.run > last_before for other in others):
            others.append(row)
            kept.append(row)
    return kept
