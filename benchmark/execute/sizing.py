"""How many calls to make: pure functions of a plan and of what is known about a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from benchmark.execute.jobs import PassRecord, Plan

MOST_CALLS = 2**17  # in a slice; calibration ends here even on a clock that never moves
_MOST_SLICES = 50
_MOST_FIXED_SLICES = 10
_VERY_SLOW_US = 200_000
_GROWTH = 8
_SIMILAR = 1.5
# A long path through Python and torch loses some 10 µs at the start of each slice. Between like sides that cancels.
_UNLIKE_SLICE_US = 1500
VISIT_SLICE_US = 40
LONGEST_VISITED_US = 10_000  # a longer call outlasts any quick spell, and its slices must do


def calibrate(time_us: Callable[[int], float], record: PassRecord, plan: Plan) -> float:
    """A call's rough time. `time_us(calls)` times that many; the pass's first call has already been made."""
    calls, most = record.step, record.most_calls or MOST_CALLS
    while True:
        elapsed = time_us(calls)
        if elapsed >= plan.slice_us / 4 or calls >= most:
            return elapsed / calls
        calls *= _GROWTH


def calls_in(slice_us: float, record: PassRecord, call_us: float | None = None) -> int:
    """Whole turns of a rotation, and at least one."""
    calls = min(slice_us / max(call_us or record.call_us or 0, 1e-6), record.most_calls or MOST_CALLS)
    return max(round(calls / record.step), 1) * record.step


def whole_turns(calls: float, record: PassRecord) -> int:
    return max(int(calls) // record.step, 1) * record.step


def _are_similar(times: Sequence[float]) -> bool:
    return min(times) * _SIMILAR > max(times)


def slice_sizes(records: Sequence[PassRecord], plan: Plan, round_number: int) -> list[list[int]]:
    """For each side, the calls of each slice of a round. All sides get as many slices."""
    if plan.runs is not None:
        return [_fixed_sizes(record, plan, round_number, len(records)) for record in records]
    times = [record.call_us or 0.0 for record in records]
    slowest = max(times)
    if len(times) == 2 and not _are_similar(times):
        plan = replace(plan, slice_us=max(plan.slice_us, _UNLIKE_SLICE_US))
    # Like sides make equal numbers of calls, so that whatever a slice costs to start weighs the same on each.
    calls = [
        calls_in(plan.slice_us, record, slowest if _are_similar([time, slowest]) else time)
        for record, time in zip(records, times, strict=True)
    ]
    longest = max(plan.slice_us, *(count * record.cost_us for count, record in zip(calls, records, strict=True)))
    least = min(plan.least_slices, int(_VERY_SLOW_US / longest))
    slices = min(max(round(plan.round_us / longest), least, 1), _MOST_SLICES)
    return [[count] * slices for count in calls]


def visits_for(record: PassRecord, plan: Plan, is_calm: bool) -> int:
    """In a round. On a calm machine its slices mostly meet a quick core too, and stand for one."""
    turn_us = max(record.cost_us * record.step, VISIT_SLICE_US)
    # Whoever fixes the number of slow calls wants no more of them, and a cold call's flush is slow.
    if record.most_calls == 1 or (plan.runs is not None and turn_us > plan.slow_us):
        return 0
    return min(plan.visits - (is_calm and plan.visits > 1), int(LONGEST_VISITED_US / turn_us))


def _fixed_sizes(record: PassRecord, plan: Plan, round_number: int, sides: int) -> list[int]:
    assert plan.runs is not None
    turns = _shares(max(plan.runs // record.step, 1), rounds_for([record], plan))
    mine = turns[round_number] if round_number < len(turns) else turns[-1]
    each = calls_in(plan.slice_us, record) // record.step
    slices = min(mine, _MOST_FIXED_SLICES) if sides > 1 else max(mine // each, 1)
    return [share * record.step for share in _shares(mine, slices)]


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(min(parts, total))]


def rounds_for(records: Sequence[PassRecord], plan: Plan) -> int:
    """It depends on how long a call takes, never on the spread seen so far, which would flatter the interval."""
    if plan.runs is not None:
        return min([plan.slow_rounds, *(max(plan.runs // record.step, 1) for record in records)])
    is_slow = any((record.call_us or 0) * record.step > plan.slow_us for record in records)
    return plan.slow_rounds if is_slow else plan.rounds
