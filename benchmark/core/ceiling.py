"""Best times on a core whose clock has no usual value.

Some clocks sit low and get passing boosts. Others wander below a ceiling with the load on the other cores, so that one
run's usual clock is not the next one's, and only the ceiling repeats. Few visits fall on it, so times are scaled to it.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from benchmark.core.best import QUICK, USUAL_CLOCK, Best, Visit
from benchmark.core.stats import log, percentile

_FARTHEST = 0.15  # from the usual clock, as a logarithm; no time is shortened by more
# A highest clock that is further off than so many times the spread between these percentiles is a passing boost.
_SPREADS, _SPREAD = 4, (40, 90)
_LEAST_READINGS, _SURE_READINGS, _FREAKS = 100, 2000, 2
_LEAST_VISITS = 6  # fewer undisturbed ones cannot show by themselves whether a call follows the clock
_STEADIER = 3  # a call whose times agree this much better as they are than in cycles is watching the time


class Ceiling:
    """A clock that has long been seen to wander keeps its ceiling, even if load then holds it low."""

    def __init__(self) -> None:
        self.us = 0.0  # of the fixed cycles at the ceiling; 0 if there is none
        self._is_sure = False

    def learn(self, cycles_us: Sequence[float]) -> None:
        """From those beside all of the run's undisturbed visits so far."""
        if len(cycles_us) < _LEAST_READINGS or not (top := sorted(cycles_us)[_FREAKS]):
            return
        usual, high, low = (log(percentile(cycles_us, percent)) for percent in (USUAL_CLOCK, *_SPREAD))
        if usual - log(top) <= min(_FARTHEST, math.inf if self._is_sure else _SPREADS * (low - high)):
            self.us, self._is_sure = top, self._is_sure or len(cycles_us) >= _SURE_READINGS
        elif not self._is_sure:
            self.us = 0


def follows_clock(quick: Sequence[Visit], disturbed: Sequence[Visit]) -> bool:
    """By its visits, as they were timed."""
    if not quick or not all(visit.cycles_us for visit in quick):
        return False
    if disturbed and _typical(disturbed) - _typical(quick) > QUICK:  # a call that watches the time feels no slow spell
        return True
    in_cycles = _spread([visit.best_us / visit.cycles_us for visit in quick])
    return len(quick) >= _LEAST_VISITS and _STEADIER * _spread([visit.best_us for visit in quick]) > in_cycles


def _typical(visits: Sequence[Visit]) -> float:
    return log(statistics.median(visit.best_us for visit in visits))


def _spread(values: Sequence[float]) -> float:
    return log(statistics.median(values)) - log(min(values))


def at_ceiling(best: Best, ceiling_us: float, usual_us: float, seen_us: float) -> Best:
    """`best` is at the usual clock, where the fixed cycles take `usual_us`, or near it. `seen_us` is as timed."""
    share = min(max(ceiling_us / best.cycles_us, math.exp(-_FARTHEST)), 1)
    return best._replace(
        us=best.us * share,
        interval=best.interval and (best.interval[0] * share, best.interval[1] * share),
        reference_us=best.reference_us * min(share, ceiling_us / usual_us),
        cycles_us=best.cycles_us * share,
        seen_us=seen_us,
    )
