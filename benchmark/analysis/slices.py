"""Slices of timed calls, and the times and ratios that they give.

The slices of one round share their processes and their moment, so they are not independent. Each round is therefore
reduced to its median, and counts as one piece of evidence however many slices it has.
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

    process: int  # the number of the process that made the calls, among the job's
    round: int
    calls: int
    time_us: float  # of all the calls
    reference_us: float  # of the reference workload beside it
    cycles_us: float = 0.0  # of a fixed number of the core's cycles; 0 if that is unknown
    page_faults: int = 0

    @property
    def call_us(self) -> float:
        """The mean time of one call."""
        return self.time_us / self.calls


class Sample(Protocol):
    """A measured or saved slice, as far as its round and its time per call go."""

    @property
    def round(self) -> int: ...

    @property
    def call_us(self) -> float: ...


def by_round(slices: Iterable[Sample]) -> dict[int, list[float]]:
    """Return the slices' times per call, grouped by the number of their round."""
    rounds = defaultdict(list)
    for piece in slices:
        rounds[piece.round].append(piece.call_us)
    return rounds


def round_medians(slices: Iterable[Sample]) -> list[float]:
    """Return the median time per call of each round."""
    return [statistics.median(times) for times in by_round(slices).values()]


def round_ratios(a: Sequence[Sample], b: Sequence[Sample]) -> dict[int, float]:
    """Return, for each round that both sides took part in, the median over its pairs of B's time over A's."""
    rounds_of_b = by_round(b)
    ratios = {}
    for number, times_a in by_round(a).items():
        if number in rounds_of_b:
            pairs = zip(times_a, rounds_of_b[number], strict=False)
            ratios[number] = math.exp(statistics.median(log(b_us) - log(a_us) for a_us, b_us in pairs))
    return ratios
