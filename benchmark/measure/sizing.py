"""How many calls to make: pure functions of how a plan samples, and of a pass's pace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from benchmark.analysis.noise import WAITS_IN_A_SLICE
from benchmark.measure.jobs import CallCost
from benchmark.measure.sampling import BestTimes, Rounds, Slices

MOST_CALLS = 2**17  # in a slice; calibration ends here even on a clock that never moves
VISIT_SLICE_US = 400  # short enough to fit a moment of full speed, and long enough to average what calls vary by
LONGEST_VISITED_US = 10_000  # a longer call outlasts any moment of full speed, and its slices must do
_MOST_SLICES = 50
_MOST_FIXED_SLICES = 10
_VERY_SLOW_US = 200_000
_GROWTH = 8
_SIMILAR = 1.5
# A long path through Python and torch loses some 10 µs at the start of each slice. Between like sides that cancels.
_UNLIKE_SLICE_US = 1500
_WAKING_US = 300  # of untimed calls after a process has slept, while its threads find their cores and caches


def calibrate(time_us: Callable[[int], float], cost: CallCost, slices: Slices) -> float:
    """Return a call's rough time. `time_us(calls)` times that many; the pass's first call has already been made."""
    calls, most = cost.least_calls, cost.most_calls or MOST_CALLS
    while True:
        elapsed = time_us(calls)
        if elapsed >= max(slices.slice_us / 4, cost.wait_us) or calls >= most:
            return elapsed / calls
        calls *= _GROWTH


def calls_in(slice_us: float, cost: CallCost, call_us: float | None = None) -> int:
    """Return the calls of a slice of about that length: whole rotations and stretches, and at least one."""
    slice_us = max(slice_us, WAITS_IN_A_SLICE * cost.wait_us)
    calls = min(slice_us / max(call_us or cost.call_us or 0, 1e-6), cost.most_calls or MOST_CALLS)
    return max(round(calls / cost.least_calls), 1) * cost.least_calls


def waking_calls(cost: CallCost) -> int:
    """Return the untimed calls that bring a process back to its speed after it has slept."""
    return calls_in(_WAKING_US, replace(cost, stretch=1))


def untimed_before_few(cost: CallCost, slices: Slices) -> int:
    """Return the waking calls before a fixed number of `runs`, which may be too few to outweigh slow first ones."""
    is_needed = slices.runs is not None and cost.most_calls != 1 and 0 < cost.cost_us < slices.slow_us
    return waking_calls(cost) if is_needed else 0


def whole_turns(calls: float, cost: CallCost) -> int:
    return max(int(calls) // cost.step, 1) * cost.step


def _are_similar(times: Sequence[float]) -> bool:
    return min(times) * _SIMILAR > max(times)


def slice_sizes(costs: Sequence[CallCost], slices: Slices, rounds: Rounds, round_number: int) -> list[list[int]]:
    """Return, for each side, the calls of each slice of a round. All sides get as many slices."""
    if slices.runs is not None:
        return [
            _fixed_sizes(cost, slices, rounds_for(costs, slices, rounds), round_number, len(costs)) for cost in costs
        ]
    times = [cost.call_us or 0.0 for cost in costs]
    slowest, slice_us = max(times), slices.slice_us
    if len(times) == 2 and not _are_similar(times):
        slice_us = max(slice_us, _UNLIKE_SLICE_US)
    # Like sides make equal numbers of calls, so that whatever a slice costs to start weighs the same on each.
    calls = [
        calls_in(slice_us, cost, slowest if _are_similar([time, slowest]) else time)
        for cost, time in zip(costs, times, strict=True)
    ]
    longest = max(slice_us, *(count * cost.cost_us for count, cost in zip(calls, costs, strict=True)))
    least = min(slices.least, int(_VERY_SLOW_US / longest))
    count = min(max(round(slices.round_us / longest), least, 1), _MOST_SLICES)
    return [[size] * count for size in calls]


def visits_for(cost: CallCost, slices: Slices, best_times: BestTimes, is_calm: bool) -> int:
    """Return the visits of one round. On a calm machine its slices mostly meet a quick core too, and stand for one."""
    least_us = max(cost.cost_us * cost.least_calls, VISIT_SLICE_US)
    # Whoever fixes the number of slow calls wants no more of them, and a cold call's flush is slow.
    if cost.most_calls == 1 or (slices.runs is not None and least_us > slices.slow_us):
        return 0
    return min(best_times.visits - (is_calm and best_times.visits > 1), int(LONGEST_VISITED_US / least_us))


def _fixed_sizes(cost: CallCost, slices: Slices, rounds: int, round_number: int, sides: int) -> list[int]:
    assert slices.runs is not None
    units = _shares(max(slices.runs // cost.least_calls, rounds), rounds)
    mine = units[min(round_number, len(units) - 1)]
    each = calls_in(slices.slice_us, cost) // cost.least_calls
    count = min(mine, _MOST_FIXED_SLICES) if sides > 1 else max(mine // each, 1)
    return [share * cost.least_calls for share in _shares(mine, count)]


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(min(parts, total))]


def rounds_for(costs: Sequence[CallCost], slices: Slices, rounds: Rounds) -> int:
    """Return the rounds of a job, by how long its calls take. The spread seen so far would flatter the interval."""
    if slices.runs is not None:
        return min([rounds.of_slow_calls, *(max(slices.runs // cost.step, 1) for cost in costs)])
    is_slow = any((cost.call_us or 0) * cost.least_calls > slices.slow_us for cost in costs)
    return rounds.of_slow_calls if is_slow else rounds.count
