"""The best time of a pass: the lowest mean cost of a call among its slices, with an interval for a later run's.

A shared machine flips between speeds, so a median lands on either. Disturbances only ever add time, so the lowest of
slices that are spread over processes and seconds repeats. Each slice is long enough to hold the call's own occasional
costs (see `measure.stretches`). The best time is never scaled: the clock is corrected for only when two runs are
compared.

A minimum has no standard error, so its interval comes from a model (see `noise`). On the scale of logarithms:

    half width = sqrt((what two runs usually differ by)**2 + gap**2)

The gap is how far the next two processes lie behind the best one. Say the processes' best times are 100, 103, 105 and
130 µs. The gap is then 0.04, and runs of such a call usually differ by 0.10. The half width is 0.107, so the best time
is 100 µs, and a later run should find 90 to 111 µs.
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
    """The lowest mean time of one call in any slice of a pass, and the state of the machine at that moment."""

    us: float
    interval: tuple[float, float] | None  # holds a later run's value; None after a single process
    reference_us: float  # the reference workload's least time beside any slice
    cycles_us: float = 0.0  # tells the clock at which `us` was timed; 0 if that is unknown
    page_faults: float = 0.0  # of one call in that slice


def full_speed_us(references_us: Sequence[float]) -> float:
    """Return the reference workload's time on an undisturbed core, from many readings of it, or 0 without any."""
    if not references_us:
        return 0.0
    return sorted(references_us)[len(references_us) * noise.FULL_SPEED_PERCENTILE // 100]


def full_speed_limit_us(undisturbed_us: float) -> float:
    """Return the longest reference time that counts as full speed, where an undisturbed core takes `undisturbed_us`."""
    return undisturbed_us * math.exp(noise.FULL_SPEED_SPREAD)


def is_at_full_speed(reference_us: float, undisturbed_us: float) -> bool:
    """Return whether a reading of the reference workload is close enough to its time on an undisturbed core."""
    return reference_us <= full_speed_limit_us(undisturbed_us)


def _interpolate(ends: Mapping[float, float], at: float) -> float:
    """Return the value on the line between two points, which is level beyond them."""
    (start, first), (end, last) = ends.items()
    return first + (last - first) * min(max((at - start) / (end - start), 0), 1)


def _runners_up(slices: Sequence[Slice], undisturbed_us: float) -> list[float]:
    """Return the best times of the two processes after the best one."""
    best_by_process: dict[int, float] = {}
    # Processes that met only a slow core say nothing of how undisturbed ones differ.
    undisturbed = {piece.process for piece in slices if is_at_full_speed(piece.reference_us, undisturbed_us)}
    for piece in slices:
        if piece.process in undisturbed or not undisturbed:
            best_by_process[piece.process] = min(piece.call_us, best_by_process.get(piece.process, math.inf))
    return sorted(best_by_process.values())[1:3]


def gap_to_next_processes(slices: Sequence[Slice], undisturbed_us: float) -> float | None:
    """Return how far the next two processes lie behind the best, as a logarithm, or None if there are none."""
    runners_up = _runners_up(slices, undisturbed_us)
    if not runners_up:
        return None
    return statistics.fmean(map(log, runners_up)) - log(min(piece.call_us for piece in slices))


def noise_factor(gaps: Sequence[float], calm_share: float | None) -> float:
    """Return how noisy this run's machine is, as a factor on what two runs usually differ by.

    `gaps` has the `gap_to_next_processes` of each pass so far. `calm_share` is the share of the run's slices that met
    a core at full speed, or None if there are too few to tell.
    """
    by_gaps = 1.0
    if len(gaps) >= noise.LEAST_PASSES_FOR_GAPS:
        by_gaps = min(statistics.median(gaps) / noise.NOISY_GAP, 1)
    if calm_share is None:
        return max(by_gaps, noise.LEAST_NOISE_FACTOR)
    return max(by_gaps, _interpolate(noise.NOISE_FACTOR_BY_CALM_SHARE, calm_share))


def best_time(slices: Sequence[Slice], undisturbed_us: float, factor: float = 1, streams: bool = False) -> BestTime:
    """Return the best time among a pass's slices, with an interval if they come from several processes.

    `undisturbed_us` is the reference workload's time at full speed, and `factor` is the run's `noise_factor`.
    `streams` says that the call's data does not fit a core's own cache.
    """
    fastest = min(slices, key=lambda piece: piece.call_us)
    reference_us = min(piece.reference_us for piece in slices)
    best = BestTime(fastest.call_us, None, reference_us, fastest.cycles_us, fastest.page_faults / fastest.calls)
    if len({piece.process for piece in slices}) < 2:
        return best
    processes = len(_runners_up(slices, undisturbed_us)) + 2
    if processes < noise.USUAL_PROCESSES:
        factor = max(factor, math.sqrt(noise.USUAL_PROCESSES / processes))
    between_runs = _interpolate({log(us): spread for us, spread in noise.BETWEEN_RUNS_BY_CALL_US.items()}, log(best.us))
    gap = gap_to_next_processes(slices, undisturbed_us) or 0
    if streams:
        gap *= noise.STREAMING_GAP_FACTOR
    half_width = math.hypot(between_runs * factor, gap)
    # If no slice met an undisturbed core, a later run may find the call faster by all that it felt of that.
    slowdown = noise.MOST_SLOWDOWN_FELT * max(log(reference_us / undisturbed_us) - noise.FULL_SPEED_SPREAD / 2, 0)
    return best._replace(interval=(best.us * math.exp(-half_width - slowdown), best.us * math.exp(half_width)))


def ratio_of_runs(a: BestTime, b: BestTime, alike: bool, on_one_thread: bool) -> tuple[LogRatio, bool]:
    """Return B over A for the best times of two runs, and whether a change in the machine's speed leaves a doubt.

    If the machines are `alike`, the ratio is taken at equal clocks. What the machine's speed could explain beyond that
    becomes the ratio's `bias_bound`, which widens its interval on one side.
    """
    known_clock_change = _clock_change(a, b) if alike else None
    clock_change = known_clock_change or 0
    centre = log(b.us) - log(a.us) - clock_change
    if a.interval is None or b.interval is None:
        return LogRatio(centre), False
    half_width_a, slowdown_a = _parts_of_interval(a.us, a.interval)
    half_width_b, slowdown_b = _parts_of_interval(b.us, b.interval)
    # A whole run may have fallen in one slow period, which the other run shows.
    drift = log(b.reference_us) - log(a.reference_us) - clock_change if alike else 0
    # The last terms are for a call that waits, or is bound by memory, and so has not felt the clock.
    allowed = noise.REFERENCE_DRIFT
    bias_bound = (
        max(slowdown_b, noise.MOST_SLOWDOWN_FELT * (drift - allowed), -clock_change - allowed),
        max(slowdown_a, noise.MOST_SLOWDOWN_FELT * (-drift - allowed), clock_change - allowed),
    )
    share = 1.0
    degrees_of_freedom = noise.DEGREES_OF_FREEDOM
    if known_clock_change is not None and on_one_thread:
        share = noise.SHARE_AT_EQUAL_CLOCKS
        degrees_of_freedom = noise.DEGREES_OF_FREEDOM_AT_EQUAL_CLOCKS
    half_width = share * math.hypot(half_width_a, half_width_b) / math.sqrt(2)  # each interval spans two runs already
    error = half_width / t_quantile(CONFIDENCE, degrees_of_freedom)
    return LogRatio(centre, error, degrees_of_freedom, bias_bound), max(bias_bound) > noise.FULL_SPEED_SPREAD


def _clock_change(a: BestTime, b: BestTime) -> float | None:
    """Return how much longer a CPU cycle took for B than for A, as a logarithm, or None if that is unknown."""
    if not (a.cycles_us and b.cycles_us):
        return None
    change = log(b.cycles_us) - log(a.cycles_us)
    # A larger change is not the clock's: the cores are unlike, or one of them was shared.
    return change if abs(change) < log(noise.SHARED_CORE_FACTOR) else None


def _parts_of_interval(best_us: float, interval: tuple[float, float]) -> tuple[float, float]:
    """Return the half width of a best time's interval, and what `best_time` added below it for a slow core."""
    low, high = interval
    return log(high) - log(best_us), max(2 * log(best_us) - log(low) - log(high), 0)
