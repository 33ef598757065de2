"""Times the cases of a model as the model meets them, by replaying them together as one step.

In a loop of its own, a call finds its weights and its code in the cache. In a model, the other operators have pushed
them out. So the cases of a model are called in the model's order, as often as it calls them, and each call is timed
(see `worker.replay`).

Each case has been measured by itself first, which shows that it runs and gives its profile. Its slices are then
replaced by one from each replay. Each replay has a fresh worker.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchmark.analysis.noise import CONTENDED
from benchmark.analysis.slices import Slice
from benchmark.base.units import plural
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.calls.tree import tensors_of
from benchmark.measure import conditions
from benchmark.measure.job_workers import SideFailed
from benchmark.measure.jobs import Job, Measurement, OutOfTime, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.verbose import LOGGER
from benchmark.process import requests
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed, Worker
from benchmark.rules.weights import bytes_of, weight_bytes

_REPLAYS = 4  # as many as a case has rounds
_REPLAY_SECONDS = 0.2  # of whole steps in each replay
_PATIENCE_SECONDS = 1.5  # that each replay waits for a core at full speed
_MOST_STEP_US = 2e6  # a longer step is replayed with fewer calls of each case
_MOST_STEP_CALLS = 5000  # and so is one with more calls
_MEMORY_SHARE = 0.2  # of the machine's, for the cases of one replay
_USUAL_MEMORY_GB = 8  # assumed where the machine's is unknown
_GOLDEN_RATIO = 0.618034  # its multiples spread cases of one count evenly over a step
_MOST_SINGLES = 100  # times of single calls that a case keeps from one replay


class _CaseReplay(NamedTuple):
    """The calls of one case in one replay: all together as a slice, and the first of them one by one."""

    slice: Slice
    singles_us: list[float]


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
    for measurement in measurements:
        if is_replayed(measurement.job):
            side = measurement.job.sides[0]
            steps.setdefault((side.settings, side.launch, side.subject.step_weight_bytes), []).append(measurement)
    try:
        for step in steps.values():
            for direction in step[0].sides[0].passes:
                sides = [measurement.sides[0] for measurement in step]
                timed = [side for side in sides if side.passes[direction].slices and side.passes[direction].is_open]
                for part in _parts_that_fit(timed, direction):
                    _replay_and_keep(pool, part, direction, plan, limit_us)
    except OutOfTime:
        LOGGER.info("The budget ran out before all replays of the model's step were done.")
    pool.retire_workers()


def _parts_that_fit(cases: list[SideRecord], direction: str) -> list[list[SideRecord]]:
    """Deal a step's cases out among as few replays as memory allows."""
    if not cases:
        return []
    needed_bytes = sum(bytes_of(tensors_of(case.side.subject.calls[0])) for case in cases)
    if direction == "backward":  # each case keeps its graph
        needed_bytes += sum(record.details.peak_bytes or 0 for case in cases for record in case.passes.values())
    room_bytes = cases[0].environment.get("memory_gb", _USUAL_MEMORY_GB) * 1e9 * _MEMORY_SHARE
    count = min(math.ceil((needed_bytes + 1) / room_bytes), len(cases))
    return [cases[first::count] for first in range(count)]


def _replay_and_keep(pool: Pool, cases: Sequence[SideRecord], direction: str, plan: Plan, limit_us: float) -> None:
    """Replay these cases together in several fresh workers. If any replay succeeds, replace the cases' samples."""
    replays: list[list[_CaseReplay]] = []
    try:
        for number in range(_REPLAYS):
            pool.retire_workers()
            pool.layout = number % plan.rounds.layouts
            try:
                if replay := _replay_once(pool, cases, direction, plan, number, limit_us):
                    replays.append(replay)
            except (RequestFailed, SideFailed):
                _explain_dropped(cases, direction, number, "it failed")
    finally:
        for case, own_replays in zip(cases, zip(*replays, strict=True), strict=False):
            record = case.passes[direction]
            record.slices = [replay.slice for replay in own_replays]
            record.visits = []
            record.singles_us = [time_us for replay in own_replays for time_us in replay.singles_us]
            record.disturbances.contended.clear()
            case.note(Flag.IN_STEP)


def _replay_once(
    pool: Pool, cases: Sequence[SideRecord], direction: str, plan: Plan, number: int, limit_us: float
) -> list[_CaseReplay]:
    """Return each case's samples from the replay with this number, or nothing if other work has disturbed it."""
    counts = [case.side.subject.count or 1 for case in cases]
    step_us = sum(count * case.passes[direction].cost.cost_us for count, case in zip(counts, cases, strict=True))
    share = min(_MOST_STEP_US / max(step_us, 1), _MOST_STEP_CALLS / sum(counts), 1)
    worker, slots = _open_cases(pool, cases, counts, direction, plan)
    seconds_left = plan.limits.deadline - pool.clock()
    if seconds_left <= _REPLAY_SECONDS:
        raise OutOfTime
    order = _order_of_calls([case.side.subject for case in cases], share)
    patience = min(_PATIENCE_SECONDS, seconds_left / _REPLAYS / 2)
    request = requests.ReplayStep(slots, order, _REPLAY_SECONDS, limit_us, patience)
    replayed = pool.request(worker, request, min(seconds_left, plan.limits.timeout))
    waiting = replayed[0].timing.waiting
    if waiting >= CONTENDED and not cases[0].is_oversubscribed:
        _explain_dropped(cases, direction, number, f"other processes were using the CPU for {waiting:.0%} of its time")
        return []
    return [
        _CaseReplay(timing.as_slice(number, number, len(times_us)), times_us[:_MOST_SINGLES])
        for times_us, timing in replayed
    ]


def _open_cases(
    pool: Pool, cases: Sequence[SideRecord], counts: Sequence[int], direction: str, plan: Plan
) -> tuple[Worker, list[int]]:
    """Open the pass of each case, with enough copies of its weights to keep them cold. Return the worker and slots."""
    all_bytes = sum(count * weight_bytes(case.side.subject) for count, case in zip(counts, cases, strict=True))
    copies_per_call = conditions.cold_bytes(cases[0]) / max(all_bytes, 1)
    slots = []
    for case, count in zip(cases, counts, strict=True):
        workers = plan.workers_for(pool, _scratch_measurement(case, direction), [0])
        workers.direction = direction
        workers.prepare(0)
        workers.open(0)
        weight_sets = math.ceil(count * copies_per_call) if weight_bytes(case.side.subject) else 1
        conditions.adapt(workers, [0], min(max(weight_sets, 1), conditions.MOST_WEIGHT_SETS))
        slots.append(workers.slot(0))
    return workers.by_side[0], slots


def _order_of_calls(cases: Sequence[Case], share: float) -> list[int]:
    """Return the calls of a step by their cases' numbers, with this share of each case's.

    Where the model's own order is not known, each case's calls are spread evenly.
    """
    is_known = all(len(case.places) == case.count for case in cases)
    calls: list[tuple[float, int]] = []
    for number, case in enumerate(cases):
        kept = math.ceil((case.count or 1) * share)
        if is_known:
            calls += [(place, number) for place in case.places[:kept]]
        else:
            offset = number * _GOLDEN_RATIO % 1
            calls += [((call + offset) / kept, number) for call in range(kept)]
    return [number for _, number in sorted(calls)]


def _scratch_measurement(case: SideRecord, direction: str) -> Measurement:
    """Return a measurement to prepare the case with, so that a failure in a replay stays out of the case's own row."""
    passes = {direction: PassRecord(behaviour=case.passes[direction].behaviour)}
    return Measurement(Job((case.side,)), 0, [SideRecord(case.side, passes, case.facts)])


def _explain_dropped(cases: Sequence[SideRecord], direction: str, number: int, cause: str) -> None:
    step = f"The model's step of {plural(len(cases), 'case')}, {direction}"
    LOGGER.info(f"{step}: Replay {number + 1} of {_REPLAYS} is dropped, because {cause}.")
