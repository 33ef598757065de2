"""What a call takes while nothing disturbs it, from many short visits.

A shared machine flips between speeds, so a median lands on either. Disturbances only ever add time, and the least of
visits that are spread over processes and seconds repeats, once a passing boost of the clock is taken out of each.
studies/repeatability.py checks the interval's coverage.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmark.core.stats import CONFIDENCE, LogRatio, log, percentile, t_quantile

# Logarithms, by a call's microseconds. Two runs differ by this much 19 times in 20 even where each run's processes
# agree. A longer call touches more code and data, and so feels more of where they lie.
_BETWEEN_RUNS = {log(5): 0.06, log(50): 0.10}
# That is for a machine whose passes' next best processes usually lie this far behind the best. It shrinks with the gap.
_NOISY_GAP, _LEAST_SHRINKING, _LEAST_GAPS = 0.05, 0.65, 20
# By the share of a run in which the core was at its full speed. Where that is rare, its quick moments are not quite
# undisturbed either, and all of a run's processes are off together, which no gap between them shows.
_NOISE_BY_CALM = {0.1: 1.5, 0.6: _LEAST_SHRINKING}
_STREAMING_GAPS = 2  # neighbours in the shared cache change more between runs than between a run's processes
_USUAL_PROCESSES = 4  # fewer have less chance of a good place in memory, and of a quiet moment
MOST_FELT = 1.5  # an operator's slowdown over the reference workload's
QUICK = 0.14  # a reference time within this of the machine's best shows an undisturbed core; a shared one is 0.4 off
FAR = 1.25  # times the best reference time; beyond that a core is shared, and not only at a lower clock
USUAL_CLOCK = 80  # percent of visits are at this clock or a higher one; the low end of its range is the steady one
_DRIFT = 0.04  # of the reference's best time between runs, which `_BETWEEN_RUNS` allows for
_FREEDOM = 60  # the intervals rest on thousands of passes, not on a pass's own few processes
# With the clock taken out, this share of two runs' joined intervals holds their ratio 19 times in 20. The rare misses
# are as far off as ever, hence the heavier tails. It needs one thread: nothing tells the speed of another one's core.
_AT_EQUAL_CLOCKS, _FREEDOM_AT_EQUAL_CLOCKS = 0.8, 15
_UNEVEN, _LEAST_FOR_UNEVEN = 2.0, 6  # beyond what a neighbour can do to another thread's core, unseen by the reference


class Reading(NamedTuple):
    """Of a core's speed."""

    reference_us: float
    cycles_us: float


class Visit(NamedTuple):
    """A few slices of one pass, one after the other."""

    process: int
    best_us: float  # of a call, in the quickest slice
    mean_us: float  # of a call, once the caches are warm
    reference_us: float
    cycles_us: float = 0.0  # of a fixed number of the core's cycles; 0: unknown

    def at_clock(self, usual_cycles_us: float) -> Visit:
        """Without what a higher clock than the usual one gave it.

        A lower clock is not made up for, since a call that waits, or is bound by memory, has not felt it.
        """
        factor = boost(self.cycles_us, usual_cycles_us)
        return Visit(self.process, *(time_us * factor for time_us in self[1:]))


class Best(NamedTuple):
    us: float
    interval: tuple[float, float] | None  # holds a later run's value; None after a single process
    reference_us: float  # the least beside any visit
    is_uneven: bool = False  # undisturbed, its calls take far longer on average than at best
    cycles_us: float = 0.0  # tells the clock at which a call takes `us`
    seen_us: float = 0.0  # the least that was timed, where `us` has been scaled to the clock's ceiling


def quick_time_us(references_us: Sequence[float]) -> float:
    """The reference workload's time on an undisturbed core, from sorted ones. The very least may be a turbo's."""
    return references_us[len(references_us) // 50] if references_us else 0.0


def boost(cycles_us: float, usual_cycles_us: float) -> float:
    return max(usual_cycles_us / cycles_us, 1) if cycles_us else 1


def undisturbed_cycles_us(visits: Sequence[Reading]) -> list[float]:
    """Slices would not do: in those, wide vector instructions may have lowered the clock."""
    limit_us = FAR * quick_time_us(sorted(one.reference_us for one in visits))
    return [one.cycles_us for one in visits if one.reference_us <= limit_us]


def usual_speed(cycles_us: Sequence[float], readings: Sequence[Reading]) -> Reading:
    """Of an undisturbed core at its usual clock."""
    usual = percentile(cycles_us or [0], USUAL_CLOCK)
    return Reading(quick_time_us(sorted(one.reference_us * boost(one.cycles_us, usual) for one in readings)), usual)


def quick_limit_us(quick_us: float) -> float:
    """`quick_us` is the reference workload's time on an undisturbed core."""
    return quick_us * math.exp(QUICK)


def is_quick(reference_us: float, quick_us: float) -> bool:
    return reference_us <= quick_limit_us(quick_us)


def _between(ends: Mapping[float, float], at: float) -> float:
    """On the line between two points, and level beyond them."""
    (start, first), (end, last) = ends.items()
    return first + (last - first) * min(max((at - start) / (end - start), 0), 1)


def _runners_up(visits: Sequence[Visit], quick_us: float) -> list[float]:
    """The best times of the two processes after the best one."""
    by_process: dict[int, float] = {}
    # Processes that met only a slow core say nothing of how quick ones differ.
    quiet = {visit.process for visit in visits if is_quick(visit.reference_us, quick_us)}
    for visit in visits:
        if visit.process in quiet or not quiet:
            by_process[visit.process] = min(visit.best_us, by_process.get(visit.process, math.inf))
    return sorted(by_process.values())[1:3]


def gap_of(visits: Sequence[Visit], quick_us: float) -> float | None:
    """How far the next two processes lie behind the best, as a logarithm. None if there are none."""
    others = _runners_up(visits, quick_us)
    return statistics.fmean(map(log, others)) - log(min(visit.best_us for visit in visits)) if others else None


def noise_of(gaps: Sequence[float], calm_share: float | None) -> float:
    """A factor on what runs differ by, from the gaps of a run's passes. A few passes could agree by chance."""
    by_gaps = min(statistics.median(gaps) / _NOISY_GAP, 1) if len(gaps) >= _LEAST_GAPS else 1
    return max(by_gaps, _LEAST_SHRINKING if calm_share is None else _between(_NOISE_BY_CALM, calm_share))


def best_of(
    visits: Sequence[Visit], quick_us: float, noise: float = 1, typical_us: float = math.inf, streams: bool = False
) -> Best:
    """`streams`: the call's data does not fit the core's own caches."""
    quickest, reference_us = min(visits, key=lambda visit: visit.best_us), min(one.reference_us for one in visits)
    best = min(quickest.best_us, typical_us)
    cycles_us = quickest.cycles_us * best / quickest.best_us if best else 0
    # The largest may hold a pause of the host.
    means = sorted(visit.mean_us for visit in visits if is_quick(visit.reference_us, quick_us))[:-1]
    is_uneven = len(means) >= _LEAST_FOR_UNEVEN and statistics.fmean(means) > _UNEVEN * best
    if len({visit.process for visit in visits}) < 2:
        return Best(best, None, reference_us, is_uneven, cycles_us)
    processes = len(_runners_up(visits, quick_us)) + 2
    factor = noise if processes >= _USUAL_PROCESSES else max(noise, math.sqrt(_USUAL_PROCESSES / processes))
    floor = _between(_BETWEEN_RUNS, log(best)) * factor
    half = math.hypot(floor, (gap_of(visits, quick_us) or 0) * (_STREAMING_GAPS if streams else 1))
    # If no visit met an undisturbed core, a later run may find the call quicker by all that it felt of that.
    missed = MOST_FELT * max(log(reference_us / quick_us) - QUICK / 2, 0)
    return Best(best, (best * math.exp(-half - missed), best * math.exp(half)), reference_us, is_uneven, cycles_us)


def ratio_of(a: Best, b: Best, alike: bool, on_one_thread: bool) -> tuple[LogRatio, bool]:
    """B over A, of two runs, and whether the machine's speed leaves a doubt. Speeds count if runs are `alike`."""
    clock = log(b.cycles_us) - log(a.cycles_us) if alike and a.cycles_us and b.cycles_us else math.inf
    knows_clock = abs(clock) < log(FAR)  # else the cores are unlike, or one of them was shared
    clock = clock if knows_clock else 0
    centre = log(b.us) - log(a.us) - clock
    if a.interval is None or b.interval is None:
        return LogRatio(centre), False
    ups = [log(high) - log(us) for us, (_, high) in ((a.us, a.interval), (b.us, b.interval))]
    missed = [
        max(2 * log(us) - log(low) - log(high), 0) for us, (low, high) in ((a.us, a.interval), (b.us, b.interval))
    ]
    # A whole run may have fallen in one slow spell, which only the other run can show.
    drift = log(b.reference_us) - log(a.reference_us) - clock if alike else 0
    # A call that waits, or is bound by memory, has not felt the clock.
    slack = (
        max(missed[1], MOST_FELT * (drift - _DRIFT), -clock - _DRIFT),
        max(missed[0], MOST_FELT * (-drift - _DRIFT), clock - _DRIFT),
    )
    share, freedom = (_AT_EQUAL_CLOCKS, _FREEDOM_AT_EQUAL_CLOCKS) if knows_clock and on_one_thread else (1, _FREEDOM)
    half = share * math.hypot(*ups) / math.sqrt(2)  # each interval spans two runs already
    return LogRatio(centre, half / t_quantile(CONFIDENCE, freedom), freedom, slack), max(slack) > QUICK
