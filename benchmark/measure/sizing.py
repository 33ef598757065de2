"""How many calls to make: pure functions of how a plan samples, and of how long a pass's calls take.

A slice should be long beside the clock's resolution, and short beside the machine's changes of speed. So sizes are set
in time, and turned into calls. With slices of 500 µs and rounds of 3,000 µs, a call of 10 µs gets 6 slices of 50 calls
in each round, and a call of 5 ms gets one slice of one call.

If the user fixes the number of timed calls (`runs`), that number is dealt out over the rounds instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from benchmark.analysis.noise import WAITS_IN_A_SLICE
from benchmark.measure.jobs import CallCost
from benchmark.measure.sampling import BestTimes, Rounds, Slices

MOST_CALLS = 2**17  # in a slice; calibration ends here even on a clock that never moves
VISIT_SLICE_US = 400  # short enough to fit a moment of full speed, and long enough to average what calls vary by
LONGEST_VISITED_US = 10_000  # a longer call outlasts any moment of full speed, and its slices must do
_MOST_SLICES = 50  # of one side in a round
_MOST_FIXED_SLICES = 10  # the same where `runs` is fixed and there are several sides
_VERY_SLOW_US = 200_000  # a plan's least number of slices holds only as far as they fit this time
_CALIBRATION_GROWTH = 8  # each attempt of a calibration makes this many times as many calls as the last
_SIMILAR_FACTOR = 1.5  # sides whose times lie within this factor count as alike
# A long path through Python and torch loses some 10 µs at the start of each slice. Between like sides that cancels, and
# unlike ones get slices of this length.
_UNLIKE_SLICE_US = 1500
_WAKING_US = 300  # of untimed calls after a process has slept, while its threads find their cores and caches


def calibrate(time_us: Callable[[int], float], cost: CallCost, slices: Slices) -> float:
    """Return a call's rough time, by timing ever more calls until they last a quarter of a slice.

    `time_us(calls)` times that many. The pass's first call has already been made.
    """
    calls = cost.least_calls
    while True:
        elapsed_us = time_us(calls)
        if elapsed_us >= max(slices.slice_us / 4, cost.wait_us) or calls >= (cost.most_calls or MOST_CALLS):
            return elapsed_us / calls
        calls *= _CALIBRATION_GROWTH


def calls_in(slice_us: float, cost: CallCost, call_us: float | None = None) -> int:
    """Return the calls of a slice of about that length: whole rotations and stretches, and at least one.

    `call_us` replaces the time of a call that `cost` gives.
    """
    slice_us = max(slice_us, WAITS_IN_A_SLICE * cost.wait_us)
    calls = min(slice_us / max(call_us or cost.call_us or 0, 1e-6), cost.most_calls or MOST_CALLS)
    return max(round(calls / cost.least_calls), 1) * cost.least_calls


def waking_calls(cost: CallCost) -> int:
    """Return the untimed calls that bring a process back to its speed after it has slept."""
    return calls_in(_WAKING_US, replace(cost, stretch=1))


def waking_calls_for_runs(cost: CallCost, slices: Slices) -> int:
    """Return the waking calls before a fixed number of `runs`, which may be too few to outweigh slow first ones."""
    is_needed = slices.runs is not None and cost.most_calls != 1 and 0 < cost.cost_us < slices.slow_us
    return waking_calls(cost) if is_needed else 0


def in_whole_rotations(calls: float, cost: CallCost) -> int:
    """Round a number of calls down to whole rotations, but to one at least."""
    return max(int(calls) // cost.rotation_calls, 1) * cost.rotation_calls


def slice_sizes(costs: Sequence[CallCost], slices: Slices, rounds: Rounds, round_number: int) -> list[list[int]]:
    """Return, for each side, the calls of each slice of a round. All sides get as many slices."""
    if slices.runs is not None:
        round_count = rounds_for(costs, slices, rounds)
        return [_sizes_for_runs(cost, slices, round_count, round_number, len(costs)) for cost in costs]
    times_us = [cost.call_us or 0.0 for cost in costs]
    slowest_us = max(times_us)
    slice_us = slices.slice_us
    if len(times_us) == 2 and not _are_similar(times_us):
        slice_us = max(slice_us, _UNLIKE_SLICE_US)
    # Like sides make equal numbers of calls, so that whatever a slice costs to start weighs the same on each.
    sizes = [
        calls_in(slice_us, cost, slowest_us if _are_similar([time_us, slowest_us]) else time_us)
        for cost, time_us in zip(costs, times_us, strict=True)
    ]
    longest_us = max(slice_us, *(size * cost.cost_us for size, cost in zip(sizes, costs, strict=True)))
    least = min(slices.least, int(_VERY_SLOW_US / longest_us))
    count = min(max(round(slices.round_us / longest_us), least, 1), _MOST_SLICES)
    return [[size] * count for size in sizes]


def visits_for(cost: CallCost, slices: Slices, best_times: BestTimes, is_calm: bool) -> int:
    """Return how many visits a pass should get in one round."""
    visit_us = max(cost.cost_us * cost.least_calls, VISIT_SLICE_US)
    # A cold call's flush is slow, and whoever fixes the number of slow calls wants no more of them.
    if cost.most_calls == 1 or (slices.runs is not None and visit_us > slices.slow_us):
        return 0
    visits = best_times.visits
    if is_calm and visits > 1:  # the round's slices then mostly meet a core at full speed too, and stand for one
        visits -= 1
    return min(visits, int(LONGEST_VISITED_US / visit_us))


def rounds_for(costs: Sequence[CallCost], slices: Slices, rounds: Rounds) -> int:
    """Return the rounds of a job, by how long its calls take. The spread seen so far would flatter the interval."""
    if slices.runs is not None:
        return min([rounds.count_if_slow, *(max(slices.runs // cost.rotation_calls, 1) for cost in costs)])
    is_slow = any((cost.call_us or 0) * cost.least_calls > slices.slow_us for cost in costs)
    return rounds.count_if_slow if is_slow else rounds.count


def _are_similar(times_us: Sequence[float]) -> bool:
    return min(times_us) * _SIMILAR_FACTOR > max(times_us)


def _sizes_for_runs(cost: CallCost, slices: Slices, rounds: int, round_number: int, sides: int) -> list[int]:
    """Return the calls of each of a side's slices in one round, where all rounds together are to make `runs` calls."""
    assert slices.runs is not None
    # A unit is the fewest calls that a slice can have.
    units_by_round = _split_evenly(max(slices.runs // cost.least_calls, rounds), rounds)
    units = units_by_round[min(round_number, len(units_by_round) - 1)]
    units_per_slice = calls_in(slices.slice_us, cost) // cost.least_calls
    count = min(units, _MOST_FIXED_SLICES) if sides > 1 else max(units // units_per_slice, 1)
    return [share * cost.least_calls for share in _split_evenly(units, count)]


def _split_evenly(total: int, parts: int) -> list[int]:
    """Split a total into at most so many parts, none of them empty, such as 7 into [3, 2, 2]."""
    size, remainder = divmod(total, parts)
    return [size + 1 if part < remainder else size for part in range(min(parts, total))]
