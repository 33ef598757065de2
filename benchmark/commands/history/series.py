"""One pass's values along the runs."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from benchmark.analysis.noise import SLOW_RUN_SPREAD
from benchmark.analysis.stats import log
from benchmark.commands.history.saved_runs import Point, Track
from benchmark.commands.history.steps import running_median

T = TypeVar("T")


class StepWindow(NamedTuple):
    """The runs of two levels, by their places among all."""

    first: int
    cut: int  # the first of the later level
    last: int


@dataclass
class TimeSeries:
    """Values and reference times are logarithms, one for each of `runs`."""

    track: Track
    points: dict[int, Point]  # all of them, failures too
    runs: list[int]
    values: list[float]
    references: list[float] | None

    @classmethod
    def of(cls, track: Track, points: dict[int, Point]) -> TimeSeries:
        values = {run: log(one.value) for run, one in points.items() if one.value}
        references = [log(us) for run in values if (us := points[run].reference_us)]
        return cls(track, points, [*values], [*values.values()], references if len(references) == len(values) else None)

    def slow_spells(self) -> set[int]:
        """The runs in which this pass met only a slow core."""
        references = self.references or []
        around = zip(self.runs, references, running_median(references, 3), strict=False)
        return {run for run, own, usual in around if own > usual + SLOW_RUN_SPREAD}

    def without(self, runs: Collection[int]) -> TimeSeries:
        def kept(values: Sequence[T]) -> list[T]:
            return [value for run, value in zip(self.runs, values, strict=True) if run not in runs]

        references = kept(self.references) if self.references else None
        return replace(self, runs=kept(self.runs), values=kept(self.values), references=references)

    def change(self, window: StepWindow) -> float | None:
        return self._across(self.values, window)

    def reference_change(self, window: StepWindow) -> float | None:
        return self._across(self.references, window) if self.references else None

    def _across(self, values: Sequence[float], window: StepWindow) -> float | None:
        before = [one for run, one in zip(self.runs, values, strict=True) if window.first <= run < window.cut]
        after = [one for run, one in zip(self.runs, values, strict=True) if window.cut <= run <= window.last]
        return statistics.median(after) - statistics.median(before) if before and after else None
