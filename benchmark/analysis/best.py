"""The best time of a pass: the lowest mean cost of a call among its slices, with an interval for a later run's.

A shared machine flips between speeds, so a median lands on either. Disturbances only ever add time, so the lowest of
slices that are spread over processes and seconds repeats. Each slice is long enough to hold the call's own occasional
costs (see `stretches`). The best time is never scaled: the clock is corrected for only when two runs are compared.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmark.analysis import noise
from benchmark.analysis.slices import Slice
from benchmark.analysis.stats import CONFIDENCE, LogRatio, log, t_quantile


class BestTime(NamedTuple):
    us: float
    interval: tuple[float, float] | None  # holds a later run's value; None after a single process
    reference_us: float  # the least beside any slice
    cycles_us: float = 0.0  # tells the clock at which `us` was timed; 0 if that is unknown
    page_faults: float = 0.0  # of one call in that slice


def full_speed_us(references_us: Sequence[float]) -> float:
    """Return the reference workload's time on an undisturbed core, from many readings of it."""
    return sorted(references_us)[len(references_us) * noise.FULL_SPEED_PERCENTILE // 100] if references_us else 0.0


def full_speed_limit_us(quick_us: float) -> float:
    """Return the longest reference time that counts as full speed, where an undisturbed core takes `quick_us`."""
    return quick_us * math.exp(noise.FULL_SPEED_SPREAD)


def is_at_full_speed(reference_us: float, quick_us: float) -> bool:
    return reference_us <= full_speed_limit_us(quick_us)


def _interpolate(ends: Mapping[float, float], at: float) -> float:
    """Return the value on the line between two points, which is level beyond them."""
    (start, first), (end, last) = ends.items()
    return first + (last - first) * min(max((at - start) / (end - start), 0), 1)


def _runners_up(slices: Sequence[Slice], quick_us: float) -> list[float]:
    """Return the best times of the two processes after the best one."""
    by_process: dict[int, float] = {}
    # Processes that met only a slow core say nothing of how quick ones differ.
    quiet = {piece.process for piece in slices if is_at_full_speed(piece.reference_us, quick_us)}
    for piece in slices:
        if piece.process in quiet or not quiet:
            by_process[piece.process] = min(piece.call_us, by_process.get(piece.process, math.inf))
    return sorted(by_process.values())[1:3]


def gap_to_next_processes(slices: Sequence[Slice], quick_us: float) -> float | None:
    """Return how far the next two processes lie behind the best, as a logarithm, or None if there are none."""
    others = _runners_up(slices, quick_us)
    return statistics.fmean(map(log, others)) - log(min(piece.call_us for piece in slices)) if others else None


def noise_factor(gaps: Sequence[float], calm_share: float | None) -> float:
    """Return the factor on what two runs usually differ by, from the gaps of this run's passes."""
    by_gaps = min(statistics.median(gaps) / noise.NOISY_GAP, 1) if len(gaps) >= noise.LEAST_PASSES_FOR_GAPS else 1
    if calm_share is None:
        return max(by_gaps, noise.LEAST_NOISE_FACTOR)
    return max(by_gaps, _interpolate(noise.NOISE_FACTOR_BY_CALM_SHARE, calm_share))


def best_time(slices: Sequence[Slice], quick_us: float, factor: float = 1, streams: bool = False) -> BestTime:
    """Return the best time. `factor` is the run's `noise_factor`, and `streams` says that the data outgrows a core."""
    quickest, reference_us = min(slices, key=lambda piece: piece.call_us), min(piece.reference_us for piece in slices)
    best = BestTime(quickest.call_us, None, reference_us, quickest.cycles_us, quickest.page_faults / quickest.calls)
    if len({piece.process for piece in slices}) < 2:
        return best
    processes = len(_runners_up(slices, quick_us)) + 2
    if processes < noise.USUAL_PROCESSES:
        factor = max(factor, math.sqrt(noise.USUAL_PROCESSES / processes))
    between_runs = _interpolate({log(us): spread for us, spread in noise.BETWEEN_RUNS_BY_CALL_US.items()}, log(best.us))
    gap = (gap_to_next_processes(slices, quick_us) or 0) * (noise.STREAMING_GAP_FACTOR if streams else 1)
    half = math.hypot(between_runs * factor, gap)
    # If no slice met an undisturbed core, a later run may find the call quicker by all that it felt of that.
    missed = noise.MOST_SLOWDOWN_FELT * max(log(reference_us / quick_us) - noise.FULL_SPEED_SPREAD / 2, 0)
    return best._replace(interval=(best.us * math.exp(-half - missed), best.us * math.exp(half)))


def ratio_of_runs(a: BestTime, b: BestTime, alike: bool, on_one_thread: bool) -> tuple[LogRatio, bool]:
    """Return B over A for two runs, and whether the machine's speed leaves a doubt.

    If the machines are `alike`, the ratio is taken at equal clocks.
    """
    clock = log(b.cycles_us) - log(a.cycles_us) if alike and a.cycles_us and b.cycles_us else math.inf
    knows_clock = abs(clock) < log(noise.SHARED_CORE_FACTOR)  # else the cores are unlike, or one of them was shared
    clock = clock if knows_clock else 0
    centre = log(b.us) - log(a.us) - clock
    if a.interval is None or b.interval is None:
        return LogRatio(centre), False
    ups = [log(high) - log(us) for us, (_, high) in ((a.us, a.interval), (b.us, b.interval))]
    missed = [
        max(2 * log(us) - log(low) - log(high), 0) for us, (low, high) in ((a.us, a.interval), (b.us, b.interval))
    ]
    # A whole run may have fallen in one slow spell, which the other run shows.
    drift = log(b.reference_us) - log(a.reference_us) - clock if alike else 0
    # A call that waits, or is bound by memory, has not felt the clock.
    bias_bound = (
        max(missed[1], noise.MOST_SLOWDOWN_FELT * (drift - noise.REFERENCE_DRIFT), -clock - noise.REFERENCE_DRIFT),
        max(missed[0], noise.MOST_SLOWDOWN_FELT * (-drift - noise.REFERENCE_DRIFT), clock - noise.REFERENCE_DRIFT),
    )
    share, degrees_of_freedom = 1.0, noise.DEGREES_OF_FREEDOM
    if knows_clock and on_one_thread:
        share, degrees_of_freedom = noise.SHARE_AT_EQUAL_CLOCKS, noise.DEGREES_OF_FREEDOM_AT_EQUAL_CLOCKS
    half = share * math.hypot(*ups) / math.sqrt(2)  # each interval spans two runs already
    estimate = LogRatio(centre, half / t_quantile(CONFIDENCE, degrees_of_freedom), degrees_of_freedom, bias_bound)
    return estimate, max(bias_bound) > noise.FULL_SPEED_SPREAD
