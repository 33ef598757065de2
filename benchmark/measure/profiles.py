"""A pass's operator times, from torch's profiler.

The profiler slows every operator that it records, so it watches calls of its own, after the timed ones. On a CPU that
happens within the round.

Once it has watched a GPU, the profiler stays attached and slows every launch (pytorch/pytorch issue 146604). So a
worker profiles an accelerator's passes only once it has timed all of its rounds, and is then ended.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from benchmark.base.units import format_time
from benchmark.measure import conditions
from benchmark.measure.job_workers import JobWorkers, SideFailed
from benchmark.measure.jobs import Measurement, OperatorProfile, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.probes import Probe
from benchmark.measure.sampling import Slices
from benchmark.measure.verbose import explain
from benchmark.process import requests
from benchmark.process.messages import MARKER, Profiled
from benchmark.process.pool import Pool

if TYPE_CHECKING:
    from benchmark.dumps.windows import MarkedCall

Item = TypeVar("Item")

PROFILED_CALLS = 12  # at most, in one profile
_PROFILED_COLD_CALLS = 3  # the same where each call brings slow untimed work with it, such as flushing the caches
_LONGEST_STRETCH = 1000  # rotations that a profile may hold, to include a cost that only some calls pay
_IMPLAUSIBLE_FACTOR = 2  # a profile is taken again if its operators' time is this many times the call's own
_LEAST_FAULTING_US = 50  # for a shorter call, the profiler's own overhead explains that factor
_MORE_PROFILED_CALLS = (4, 12)  # that are added in the second and the third attempt


@dataclass(frozen=True)
class OperatorTimes(Probe):
    """Takes operator times from the profiler, in the first few rounds. The result is `profile`."""

    rounds: float = 1
    rounds_on_accelerator: float = math.inf  # where the profiler's time is the one that counts

    def is_due(self, side: SideRecord, record: PassRecord, round_number: int) -> bool:
        """Return whether a round of this pass has been timed, is to have a profile, and lacks one."""
        wanted = self.rounds if side.side.settings.device == "cpu" else self.rounds_on_accelerator
        is_timed = record.is_open and any(piece.round == round_number for piece in reversed(record.slices))
        lacks_profile = not record.profile.has_failed and round_number not in record.profile.rounds
        return round_number < wanted and is_timed and lacks_profile and side.side.subject.repeat

    def take(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Profile a pass on a CPU. One on an accelerator is left to `profile_accelerators`."""
        if workers.records[side].side.settings.device == "cpu":
            self.profile(workers, side, slices, round_number)

    def profile(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Profile the side's open pass for this round, if that is due and there is time for it."""
        side_record, record = workers.records[side], workers.pass_of(side)
        cost = record.cost
        if not self.is_due(side_record, record, round_number):
            return
        record.profile.rounds.add(round_number)
        if not workers.can_afford(side, cost.rotation_calls):
            return
        # A cost that only some calls pay must be in the profile, or its share would be guessed from the others.
        group_calls = cost.rotation_calls * min(cost.stretch, _LONGEST_STRETCH)

        def take_profile(calls: float, keeps_least: bool = False) -> None:
            request = requests.Profile(workers.slot(side), max(int(calls) // group_calls, 1) * group_calls)
            profiled = workers.request_profiled(side, request)
            _keep_profile(profiled, record.profile, group_calls, round_number, keeps_least)
            if profiled.stand_in:
                side_record.note(profiled.stand_in.flag)

        call_us = max(cost.call_us or 0, 1e-3)
        calls = min(_PROFILED_COLD_CALLS if cost.most_calls == 1 else PROFILED_CALLS, slices.round_us // call_us)
        take_profile(calls)
        # Starting the profiler can set the heap growing again, and then the first calls take page faults.
        for more in _MORE_PROFILED_CALLS:
            op_us = record.profile.op_us.get(round_number, 0)
            if (
                call_us > _LEAST_FAULTING_US
                and op_us > _IMPLAUSIBLE_FACTOR * call_us
                and workers.can_afford(side, more)
            ):
                times = f"{format_time(op_us)} for a call of {format_time(call_us)}"
                explain(side_record.side, workers.direction, f"The profiler gave {times}. Profiling it again.")
                take_profile(calls + more, keeps_least=True)


def profile_accelerators(pool: Pool, measurements: Sequence[Measurement], plan: Plan) -> bool:
    """Take a profile for each round that lacks one. Return whether any worker has profiled, and so has to end."""
    if (probe := plan.probe(OperatorTimes)) is None:
        return False
    has_profiled = False
    for measurement in measurements:
        for direction in measurement.sides[0].passes:
            while due := _due_on_accelerators(measurement, direction, probe):  # a failure costs only its own side
                has_profiled = True
                with contextlib.suppress(SideFailed):
                    workers = plan.workers_for(pool, measurement, sorted({side for _, side in due}))
                    workers.direction = direction
                    _profile_rounds(workers, due, probe, plan.slices)
    return has_profiled


def _due_on_accelerators(measurement: Measurement, direction: str, probe: OperatorTimes) -> list[tuple[int, int]]:
    """Return the rounds and sides of a pass that lack their profile, as pairs of their numbers."""
    return [
        (round_number, place)
        for round_number in range(measurement.rounds)
        for place, side in enumerate(measurement.sides)
        if side.side.settings.device != "cpu" and probe.is_due(side, side.passes[direction], round_number)
    ]


def _profile_rounds(workers: JobWorkers, due: list[tuple[int, int]], probe: OperatorTimes, slices: Slices) -> None:
    """Open the pass of each side once more, and take a profile for each round and side in `due`."""
    try:
        for side in workers.by_side:
            workers.prepare(side)
            if workers.open(side):
                conditions.adapt(workers, [side])
            else:
                workers.pass_of(side).profile.has_failed = True
        for round_number, side in due:
            workers.warm_up_gpu([side])
            probe.profile(workers, side, slices, round_number)
            workers.watch_gpu([side], round_number)
    finally:
        workers.release()


def _keep_profile(
    profiled: Profiled, profile: OperatorProfile, group_calls: int, round_number: int, keeps_least: bool
) -> None:
    """Turn a worker's profiler events into the round's operator time, and add that to the pass's profile.

    Calls are averaged in groups of `group_calls`, which each do the same work. The round's time is the median of the
    groups, or with `keeps_least` the least.
    """
    marked_calls = _complete_calls(profiled, group_calls)
    # A device that queues nothing does its work inside the operators' spans. On others those hold only launches.
    on_cpu = profiled.is_synchronous and not any(call.device_us for call in marked_calls)
    times_us = [(call.cpu_us if on_cpu else call.device_us) or 0 for call in marked_calls]
    groups = _in_groups(times_us, group_calls)
    means_us = [sum(group) / len(group) for group in groups if any(group)]
    if means_us:
        warm_us = _without_first(means_us)
        profile.op_us[round_number] = min(warm_us) if keeps_least else statistics.median(warm_us)
        profile.has_device_time = not on_cpu
    if profiled.stand_in:
        profile.op_us[round_number] = profiled.stand_in.us
        profile.has_device_time = True
    if means_us and on_cpu:
        elapsed_us = [
            sum(profiled.calls_us[start : start + group_calls]) for start in range(0, len(times_us), group_calls)
        ]
        shares = [sum(group) / span_us for group, span_us in zip(groups, elapsed_us, strict=True) if span_us]
        profile.shares = _without_first(shares)
    if marked_calls:
        profile.ops = marked_calls[-1].ops
        profile.dispatched = marked_calls[-1].dispatched
        profile.kernels = marked_calls[-1].kernels
    for group in _in_groups(marked_calls, group_calls):
        mean_by_name: defaultdict[str, float] = defaultdict(float)
        for call in group:
            for name, time_us in (call.ops if on_cpu else call.kernels).items():
                mean_by_name[name] += time_us / group_calls
        for name, time_us in mean_by_name.items():
            profile.least_by_op[name] = min(time_us, profile.least_by_op.get(name, time_us))


def _complete_calls(profiled: Profiled, group_calls: int) -> list[MarkedCall]:
    """Return the events of each profiled call, from the first whole group after any call whose kernels were lost."""
    from benchmark.dumps.windows import split_windows

    marked_calls = split_windows(profiled.records, MARKER)
    lost = [place for place, call in enumerate(marked_calls) if call.has_lost_kernels]
    if lost and not profiled.stand_in:
        return marked_calls[(lost[-1] // group_calls + 1) * group_calls :]
    return marked_calls


def _in_groups(items: list[Item], size: int) -> list[list[Item]]:
    """Cut a list into consecutive groups of this size, of which the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def _without_first(values: list[float]) -> list[float]:
    """Leave out the first group's value, which has paid for warming the profiler up, unless it is the only one."""
    return values[1:] if len(values) > 1 else values
