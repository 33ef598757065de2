"""Times the cases of a model as the model meets them, by replaying them together as one step.

Each case has been measured by itself first, which shows that it runs and gives its profile. Its slices are then
replaced by one from each replay. Each replay has a fresh worker.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from benchmark.analysis.noise import CONTENDED
from benchmark.analysis.slices import Slice
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.tree import tensors_of
from benchmark.measure import conditions
from benchmark.measure.job_workers import SideFailed
from benchmark.measure.jobs import Job, Measurement, OutOfTime, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.process import requests
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.rules.weights import bytes_of, weight_bytes

_REPLAYS = 4
_REPLAY_SECONDS = 0.2
_PATIENCE_SECONDS = 1.5  # of each, for a core at full speed
_MOST_STEP_US = 2e6  # a longer step is replayed with fewer calls of each case
_MOST_STEP_CALLS = 5000
_MEMORY_SHARE = 0.2  # of the machine's, for the cases of one replay
_USUAL_MEMORY_GB = 8
_GOLDEN_RATIO = 0.618034  # its multiples spread cases of one count evenly over a step
_MOST_SINGLES = 100  # that are kept of one replay


def is_replayed(job: Job) -> bool:
    """Return whether the job is one call of a model on a CPU, with no other side that it must be paired with."""
    side = job.sides[0]
    if len(job.sides) > 1 or not side.is_light or side.subject.step_weight_bytes is None:
        return False
    return (side.settings.device, side.settings.cache, side.settings.inputs) == ("cpu", "warm", "fresh")


def replay_steps(pool: Pool, measurements: Sequence[Measurement], plan: Plan, limit_us: float) -> None:
    """Give each pass the slices of its replays. One that cannot be replayed keeps those that it has.

    A core is at its full speed while the reference workload takes at most `limit_us`.
    """
    steps: dict[object, list[Measurement]] = {}
    for measurement in (one for one in measurements if is_replayed(one.job)):
        side = measurement.job.sides[0]
        steps.setdefault((side.settings, side.launch, side.subject.step_weight_bytes), []).append(measurement)
    with contextlib.suppress(OutOfTime):
        for step in steps.values():
            for direction in step[0].sides[0].passes:
                timed = [one for one in step if _pass(one, direction).slices and _pass(one, direction).is_open]
                for part in _parts_that_fit(timed, direction):
                    _replay_part(pool, part, direction, plan, limit_us)
    pool.retire_workers()


def _pass(measurement: Measurement, direction: str) -> PassRecord:
    return measurement.sides[0].passes[direction]


def _parts_that_fit(step: Sequence[Measurement], direction: str) -> Iterator[list[Measurement]]:
    """Deal the cases out among as few replays as memory allows."""
    if step:
        made_bytes = sum(one.details.peak_bytes or 0 for case in step for one in case.sides[0].passes.values())
        given_bytes = sum(bytes_of(tensors_of(case.job.sides[0].subject.calls[0])) for case in step)
        room = step[0].sides[0].environment.get("memory_gb", _USUAL_MEMORY_GB) * 1e9 * _MEMORY_SHARE
        count = min(math.ceil((given_bytes + (made_bytes if direction == "backward" else 0) + 1) / room), len(step))
        yield from (list(step[first::count]) for first in range(count))


def _replay_part(pool: Pool, part: Sequence[Measurement], direction: str, plan: Plan, limit_us: float) -> None:
    replays: list[list[tuple[Slice, list[float]]]] = []
    try:
        for number in range(_REPLAYS):
            pool.retire_workers()
            pool.layout = number % plan.rounds.layouts
            with contextlib.suppress(RequestFailed, SideFailed):
                replays += filter(None, [_replay(pool, part, direction, plan, number, limit_us)])
    finally:
        for measurement, found in zip(part, zip(*replays, strict=True), strict=False):
            record = _pass(measurement, direction)
            record.slices, record.visits = [piece for piece, _ in found], []
            record.singles_us = [time_us for _, times_us in found for time_us in times_us]
            record.disturbances.contended.clear()
            measurement.sides[0].note(Flag.IN_STEP)


def _replay(
    pool: Pool, part: Sequence[Measurement], direction: str, plan: Plan, number: int, limit_us: float
) -> list[tuple[Slice, list[float]]]:
    """Return each case's slice and single times from one replay, or nothing if other work has spoilt it."""
    records = [measurement.sides[0] for measurement in part]
    counts = [record.side.subject.count or 1 for record in records]
    step_us = sum(count * _pass(one, direction).cost.cost_us for count, one in zip(counts, part, strict=True))
    share = min(_MOST_STEP_US / max(step_us, 1), _MOST_STEP_CALLS / sum(counts), 1)
    all_bytes = sum(count * weight_bytes(one.side.subject) for count, one in zip(counts, records, strict=True))
    copies_a_call = conditions.cold_bytes(records[0]) / max(all_bytes, 1)
    slots = []
    for record, count in zip(records, counts, strict=True):
        link = plan.workers_for(pool, _stand_in(record, direction), [0])
        link.direction = direction
        link.prepare(0)
        link.open(0)
        weight_sets = math.ceil(count * copies_a_call) if weight_bytes(record.side.subject) else 1
        conditions.adapt(link, [0], min(max(weight_sets, 1), conditions.MOST_WEIGHT_SETS))
        slots.append(link.slot(0))
    if (seconds_left := plan.limits.deadline - pool.clock()) <= _REPLAY_SECONDS:
        raise OutOfTime
    order = _order([record.side.subject for record in records], share)
    patience = min(_PATIENCE_SECONDS, seconds_left / _REPLAYS / 2)
    request = requests.ReplayStep(slots, order, _REPLAY_SECONDS, limit_us, patience)
    replayed = pool.request(link.workers[0], request, min(seconds_left, plan.limits.timeout))
    if replayed[0].timing.waiting >= CONTENDED and not records[0].is_oversubscribed:
        return []
    return [(timing.as_slice(number, number, len(times_us)), times_us[:_MOST_SINGLES]) for times_us, timing in replayed]


def _order(cases: Sequence[Case], share: float) -> list[int]:
    """Return the calls of a step by their cases' numbers, with this share of each case's.

    Where the model's own order is not known, each case's calls are spread evenly.
    """
    is_known = all(len(case.places) == case.count for case in cases)
    calls: list[tuple[float, int]] = []
    for number, case in enumerate(cases):
        kept = math.ceil((case.count or 1) * share)
        places = (
            case.places[:kept] if is_known else [(call + number * _GOLDEN_RATIO % 1) / kept for call in range(kept)]
        )
        calls += [(place, number) for place in places]
    return [number for _, number in sorted(calls)]


def _stand_in(record: SideRecord, direction: str) -> Measurement:
    """Return a measurement to prepare the case with. A failure in a replay is no fault of the case's own row."""
    passes = {direction: PassRecord(behaviour=record.passes[direction].behaviour)}
    return Measurement(Job((record.side,)), 0, [SideRecord(record.side, passes, record.facts)])
