"""Times a pass under the conditions of an ordinary program.

A loop over one input, in a heap that has settled, flatters some calls. So each pass is examined once, and only one that
needs it gets changing values, slices that hold its rare costs, or further slices in the second state of glibc's heap.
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

_EXAMINING_CALLS = 3

_RETURNED_SLICES = 2  # in a round
_MOST_RETURNED_CALLS = 8  # in a slice; they are timed one by one
_ALIKE_HEAP_BYTES = 0.02  # sides that touch as much of the heap, within this share, lose the same time to page faults

_COLD_CACHES = 3  # weights are cold once this many times the last cache has been read since their last use
_USUAL_CACHE_BYTES = 2**26
MOST_WEIGHT_SETS = 256


def examine(link: JobWorkers, sides: Sequence[int], conditions: Conditions, slices: Slices) -> None:
    """Examine the open pass of each side that is new, and set all sides up for what was found."""
    new = [side for side in sides if link.pass_of(side).behaviour is None]
    for side in new:
        record, settings = link.pass_of(side), link.records[side].side.settings
        first_seconds = min(record.first_us.values()) * record.cost.step / 1e6
        is_affordable = first_seconds * _EXAMINING_CALLS < link.spare_seconds(side) or record.compiled is not None
        if is_affordable and not record.cost.untimed_us:
            record.behaviour = link.examine(side, conditions.fresh_values and settings.inputs == "fresh")
        else:  # glibc's own limits suit any call
            record.behaviour = Behaviour(HeapUse(maps_blocks=True), call_us=math.inf)
    adapt(link, sides)
    for side in new if conditions.scanning_seconds else ():
        _find_rare_costs(link, side, slices, conditions.scanning_seconds)
    for side in sides:
        behaviour, cost = link.pass_of(side).behaviour, link.pass_of(side).cost
        if behaviour and behaviour.stretch > cost.stretch:
            cost.stretch, cost.call_us = behaviour.stretch, behaviour.call_us
            link.records[side].note(Flag.UNEVEN)


def adapt(link: JobWorkers, sides: Sequence[int], weight_sets: int | None = None) -> None:
    """Set the open passes up as they were found to need. If one side gets changing values, all get the same ones."""
    behaviours = [record.passes[str(link.direction)].behaviour for record in link.records]
    value_sets = max((behaviour.value_sets for behaviour in behaviours if behaviour), default=1)
    for side in sides:
        record, own = link.records[side], link.pass_of(side)
        wanted = value_sets if record.side.settings.inputs == "fresh" else 1
        copies = weight_sets or _weight_sets(record)
        if own.heap.maps_blocks or wanted > 1 or copies > 1:
            link.ask(side, requests.AdaptPass(link.slot(side), own.heap.maps_blocks, wanted, copies))
        if own.behaviour and own.behaviour.value_sets > 1:
            record.note(Flag.FRESH_VALUES)


def cold_bytes(record: SideRecord) -> int:
    """Return how many bytes of weights must be read in turn, for each to be as cold as in the case's model."""
    cache_bytes = record.environment.get("cache_bytes") if record.side.settings.device == "cpu" else None
    return min(record.side.subject.step_weight_bytes or 0, _COLD_CACHES * (cache_bytes or _USUAL_CACHE_BYTES))


def _weight_sets(record: SideRecord) -> int:
    """Return how many copies of its weights a model's call needs, while it is timed without the model's other calls."""
    if not record.is_in_step or not (own_bytes := weight_bytes(record.side.subject)):
        return 1
    needed = math.ceil(cold_bytes(record) / own_bytes)
    return needed if needed <= MOST_WEIGHT_SETS else min(record.side.subject.count or 1, MOST_WEIGHT_SETS)


def _find_rare_costs(link: JobWorkers, side: int, slices: Slices, seconds: float) -> None:
    """Time a long series of single calls, and lengthen the pass's slices if some calls cost much more than others."""
    facts, record = link.records[side].facts, link.pass_of(side)
    assert record.behaviour is not None
    cost, call_us = record.cost, record.behaviour.call_us
    # Whoever fixes the number of slow calls wants no more of them.
    is_kept_short = slices.runs is not None and call_us * cost.step > slices.slow_us
    if not (facts and facts.runs_users_code) or cost.most_calls == 1 or is_kept_short:
        return

    def time_rotations(count: int) -> SingleTimes:
        times_us, waiting = link.ask(side, requests.TimeSingly(link.slot(side), count * cost.step))
        return SingleTimes([sum(times_us[n * cost.step : (n + 1) * cost.step]) for n in range(count)], waiting)

    found = stretches.scan(time_rotations, call_us * cost.step, min(seconds, link.spare_seconds(side) / 2))
    if found.stretch > 1:
        record.behaviour = record.behaviour._replace(stretch=found.stretch, call_us=found.mean_us / cost.step)


def allocate_alike(records: Sequence[PassRecord]) -> bool:
    """Return whether the state of the heap adds the same time to each of these passes."""
    sizes = [record.heap.heap_bytes if record.heap.has_two_states else 0 for record in records]
    return max(sizes) - min(sizes) <= _ALIKE_HEAP_BYTES * max(sizes)


def returning_turns(link: JobWorkers, sides: Sequence[int], slices: Slices) -> list[SliceOrder]:
    """Return the turns that time the open passes while glibc returns their memory, for those that it may."""
    turns = []
    for side in sides:
        record = link.pass_of(side)
        cost = record.cost
        calls = max(min(sizing.calls_in(slices.slice_us, cost), _MOST_RETURNED_CALLS * cost.step), cost.least_calls)
        count = _RETURNED_SLICES if calls * cost.cost_us < sizing.LONGEST_VISITED_US else 1
        if record.heap.has_two_states and link.can_afford(side, 4 * calls * count):
            turns += [(number, SliceOrder(side, calls, returns_memory=True)) for number in range(count)]
    return [turn for _, turn in sorted(turns, key=lambda pair: pair[0])]
