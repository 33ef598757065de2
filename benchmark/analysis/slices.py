"""Slices of timed calls, and the times and ratios that they give.

A round is one piece of evidence, however many slices it has.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from benchmark.analysis.stats import log


class Slice(NamedTuple):
    """Consecutive calls of one pass, timed as a whole."""

    process: int
    round: int
    calls: int
    time_us: float
    reference_us: float  # of the reference workload beside it
    cycles_us: float = 0.0  # of a fixed number of the core's cycles; 0 if that is unknown
    page_faults: int = 0

    @property
    def call_us(self) -> float:
        return self.time_us / self.calls


class Sample(Protocol):
    @property
    def round(self) -> int: ...

    @property
    def call_us(self) -> float: ...


def by_round(slices: Iterable[Sample]) -> dict[int, list[float]]:
    rounds = defaultdict(list)
    for piece in slices:
        rounds[piece.round].append(piece.call_us)
    return rounds


def round_medians(slices: Iterable[Sample]) -> list[float]:
    return [statistics.median(times) for times in by_round(slices).values()]


def round_ratios(a: Sequence[Sample], b: Sequence[Sample]) -> dict[int, float]:
    """Return, for each round that both sides took part in, the median over its pairs of B's time over A's."""
    of_b = by_round(b)
    return {
        number: math.exp(statistics.median(log(y) - log(x) for x, y in zip(times, of_b[number], strict=False)))
        for number, times in by_round(a).items()
        if number in of_b
    }
