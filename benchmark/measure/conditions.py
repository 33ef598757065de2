"""Times a pass under the conditions of an ordinary program.

A tight loop over one input, in a heap that has stopped growing, flatters some calls in four ways:

    in the loop                                       so a pass that is affected gets
    the branch predictor learns the values            several sets of values, which it rotates through
    a short slice misses a cost that few calls pay    slices that are long enough to hold it (see `stretches`)
    glibc reuses memory that a program may not keep   further slices, while glibc returns each call's memory
    a model's weights stay in the cache               enough copies of its weights to push them out

Each remedy costs time. So a pass is examined once, in its first round, and gets only those that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from benchmark.base.vocabulary import Flag
from benchmark.measure import sizing, stretches
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.sampling import Conditions, Slices
from benchmark.process import requests
from benchmark.process.messages import Behaviour, HeapUse, SingleTimes, SliceOrder
from benchmark.rules.weights import weight_bytes

_EXAMINING_CALLS = 3  # that it takes to examine a slow call

_RETURNED_SLICES = 2  # in a round, while glibc returns each call's memory
_MOST_RETURNED_CALLS = 8  # in such a slice; they are timed one by one
_ALIKE_HEAP_SHARE = 0.02  # sides that touch as much of the heap, within this share, lose the same time to page faults

_COLD_CACHES = 3  # weights are cold once this many times the last cache has been read since their last use
_USUAL_CACHE_BYTES = 2**26  # assumed where the size of the last cache is unknown
MOST_WEIGHT_SETS = 256  # copies of one call's weights


def examine(workers: JobWorkers, sides: Sequence[int], conditions: Conditions, slices: Slices) -> None:
    """Examine the open pass of each side that has not been examined yet, and set all sides up for what they need."""
    unexamined = [side for side in sides if workers.pass_of(side).behaviour is None]
    for side in unexamined:
        workers.pass_of(side).behaviour = _find_behaviour(workers, side, conditions)
    adapt(workers, sides)
    if conditions.scanning_seconds:
        for side in unexamined:
            _find_rare_costs(workers, side, slices, conditions.scanning_seconds)
    for side in sides:
        record = workers.pass_of(side)
        if record.behaviour and record.behaviour.stretch > record.cost.stretch:
            record.cost.stretch = record.behaviour.stretch
            record.cost.call_us = record.behaviour.call_us
            workers.records[side].note(Flag.UNEVEN)


def _find_behaviour(workers: JobWorkers, side: int, conditions: Conditions) -> Behaviour:
    """Return what the open pass's time depends on. A call that is too slow to examine gets a safe assumption."""
    record = workers.pass_of(side)
    rotation_seconds = min(record.first_us.values()) * record.cost.rotation_calls / 1e6
    is_affordable = rotation_seconds * _EXAMINING_CALLS < workers.spare_seconds(side) or record.compiled is not None
    if not is_affordable or record.cost.untimed_us:
        return Behaviour(HeapUse(maps_blocks=True), call_us=math.inf)  # glibc's own limits suit any call
    tries_values = conditions.fresh_values and workers.records[side].side.settings.inputs == "fresh"
    return workers.examine(side, tries_values)


def adapt(workers: JobWorkers, sides: Sequence[int], weight_sets: int | None = None) -> None:
    """Set the open passes up as they were found to need. If one side gets changing values, all get the same ones."""
    behaviours = [record.passes[str(workers.direction)].behaviour for record in workers.records]
    most_value_sets = max((behaviour.value_sets for behaviour in behaviours if behaviour), default=1)
    for side in sides:
        side_record, record = workers.records[side], workers.pass_of(side)
        value_sets = most_value_sets if side_record.side.settings.inputs == "fresh" else 1
        copies = weight_sets or _weight_sets(side_record)
        if record.heap.maps_blocks or value_sets > 1 or copies > 1:
            workers.request(side, requests.AdaptPass(workers.slot(side), record.heap.maps_blocks, value_sets, copies))
        if record.behaviour and record.behaviour.value_sets > 1:
            side_record.note(Flag.FRESH_VALUES)


def cold_bytes(record: SideRecord) -> int:
    """Return how many bytes of weights must be read one after another, for each to be as cold as in its model."""
    cache_bytes = record.environment.get("cache_bytes") if record.side.settings.device == "cpu" else None
    return min(record.side.subject.step_weight_bytes or 0, _COLD_CACHES * (cache_bytes or _USUAL_CACHE_BYTES))


def _weight_sets(record: SideRecord) -> int:
    """Return how many copies of its weights a model's call needs, while it is timed without the model's other calls."""
    if not record.is_in_step or not (own_bytes := weight_bytes(record.side.subject)):
        return 1
    needed = math.ceil(cold_bytes(record) / own_bytes)
    return needed if needed <= MOST_WEIGHT_SETS else min(record.side.subject.count or 1, MOST_WEIGHT_SETS)


def _find_rare_costs(workers: JobWorkers, side: int, slices: Slices, seconds: float) -> None:
    """Time a long series of single calls, and lengthen the pass's slices if some calls cost much more than others."""
    facts = workers.records[side].facts
    record = workers.pass_of(side)
    assert record.behaviour is not None
    calls = record.cost.rotation_calls
    rotation_us = record.behaviour.call_us * calls
    # Whoever fixes the number of slow calls wants no more of them.
    is_kept_short = slices.runs is not None and rotation_us > slices.slow_us
    if not (facts and facts.runs_users_code) or record.cost.most_calls == 1 or is_kept_short:
        return

    def time_rotations(count: int) -> SingleTimes:
        times_us, waiting = workers.request(side, requests.TimeSingly(workers.slot(side), count * calls))
        return SingleTimes([sum(times_us[start : start + calls]) for start in range(0, count * calls, calls)], waiting)

    scan = stretches.scan(time_rotations, rotation_us, min(seconds, workers.spare_seconds(side) / 2))
    if scan.stretch > 1:
        record.behaviour = record.behaviour._replace(stretch=scan.stretch, call_us=scan.mean_us / calls)


def allocate_alike(records: Sequence[PassRecord]) -> bool:
    """Return whether the state of the heap adds the same time to each of these passes."""
    sizes = [record.heap.heap_bytes if record.heap.has_two_states else 0 for record in records]
    return max(sizes) - min(sizes) <= _ALIKE_HEAP_SHARE * max(sizes)


def slices_returning_memory(workers: JobWorkers, sides: Sequence[int], slices: Slices) -> list[SliceOrder]:
    """Return the slices to time while glibc returns each call's memory, for the open passes in which it may do so.

    The sides alternate: each gets its first slice before any gets its second.
    """
    numbered: list[tuple[int, SliceOrder]] = []
    for side in sides:
        record = workers.pass_of(side)
        cost = record.cost
        most_calls = _MOST_RETURNED_CALLS * cost.rotation_calls
        calls = max(min(sizing.calls_in(slices.slice_us, cost), most_calls), cost.least_calls)
        count = _RETURNED_SLICES if calls * cost.cost_us < sizing.LONGEST_VISITED_US else 1
        if record.heap.has_two_states and workers.can_afford(side, 4 * calls * count):
            numbered += [(number, SliceOrder(side, calls, returns_memory=True)) for number in range(count)]
    return [order for _, order in sorted(numbered, key=lambda pair: pair[0])]
