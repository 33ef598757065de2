"""One pass's values along the runs."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from benchmark.analysis.noise import SLOW_RUN_SPREAD
from benchmark.analysis.stats import log
from benchmark.commands.history.saved_runs import Point, Track
from benchmark.commands.history.steps import Level, running_median

T = TypeVar("T")


class StepWindow(NamedTuple):
    """The runs of two neighbouring levels, by their places among all runs."""

    first: int
    cut: int  # the first of the later level
    last: int

    @classmethod
    def of(cls, runs: Sequence[int], before: Level, after: Level) -> StepWindow:
        """Return the window of two levels in a series whose values come from `runs`."""
        return cls(runs[before.start], runs[after.start], runs[after.stop - 1])


@dataclass
class TimeSeries:
    """The values of one track. A run is known by its place among all runs."""

    track: Track
    points: dict[int, Point]  # by run, failures too
    runs: list[int]  # those that have a value
    values: list[float]  # logarithms, one for each of `runs`
    references: list[float] | None  # likewise, the times of the reference workload, if every run has one

    @classmethod
    def of(cls, track: Track, points: dict[int, Point]) -> TimeSeries:
        """Return the series of a track's points, which come by run."""
        values = {run: log(point.value) for run, point in points.items() if point.value}
        references = [log(us) for run in values if (us := points[run].reference_us)]
        return cls(track, points, [*values], [*values.values()], references if len(references) == len(values) else None)

    def slow_runs(self) -> set[int]:
        """Return the runs in which this pass met only a slow core, as the reference workload shows."""
        references = self.references or []
        around = zip(self.runs, references, running_median(references, 3), strict=False)
        return {run for run, own, usual in around if own > usual + SLOW_RUN_SPREAD}

    def without(self, runs: Collection[int]) -> TimeSeries:
        """Return the series without the values of these runs."""

        def kept(values: Sequence[T]) -> list[T]:
            return [value for run, value in zip(self.runs, values, strict=True) if run not in runs]

        references = kept(self.references) if self.references else None
        return replace(self, runs=kept(self.runs), values=kept(self.values), references=references)

    def change(self, window: StepWindow) -> float | None:
        """Return how far the median moves at the window's cut, or None if one side has no value."""
        return self._median_change(self.values, window)

    def reference_change(self, window: StepWindow) -> float | None:
        """Return how far the reference workload's median moves at the window's cut, if that is known."""
        return self._median_change(self.references, window) if self.references else None

    def _median_change(self, values: Sequence[float], window: StepWindow) -> float | None:
        before = [value for run, value in zip(self.runs, values, strict=True) if window.first <= run < window.cut]
        after = [value for run, value in zip(self.runs, values, strict=True) if window.cut <= run <= window.last]
        return statistics.median(after) - statistics.median(before) if before and after else None
