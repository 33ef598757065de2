"""A pass's operator times, from the profiler.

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

from benchmark.measure import conditions
from benchmark.measure.job_workers import JobWorkers, SideFailed
from benchmark.measure.jobs import Measurement, OperatorProfile, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.probes import Probe
from benchmark.measure.sampling import Slices
from benchmark.process import requests
from benchmark.process.messages import MARKER, Profiled
from benchmark.process.pool import Pool

PROFILED_CALLS = 12
_LONGEST_STRETCH = 1000  # calls
_MORE_PROFILED_CALLS = (4, 12)
_FAULTING_US, _IMPLAUSIBLE = 50, 2  # an operator's own time over its wall time, in calls longer than that


@dataclass(frozen=True)
class OperatorTimes(Probe):
    """Takes operator times from the profiler, in the first few rounds. The result is `profile`."""

    rounds: float = 1
    rounds_on_accelerator: float = math.inf  # where the profiler's time is the one that counts

    def is_due(self, side: SideRecord, record: PassRecord, round_number: int) -> bool:
        wanted = self.rounds if side.side.settings.device == "cpu" else self.rounds_on_accelerator
        is_timed = record.is_open and any(piece.round == round_number for piece in reversed(record.slices))
        is_open = not record.profile.has_failed and round_number not in record.profile.rounds
        return round_number < wanted and is_timed and is_open and side.side.subject.repeat

    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        if link.records[side].side.settings.device == "cpu":
            self.profile(link, side, slices, round_number)

    def profile(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        record = link.pass_of(side)
        cost = record.cost
        if not self.is_due(link.records[side], record, round_number):
            return
        record.profile.rounds.add(round_number)
        if not link.can_afford(side, cost.step):
            return
        # A cost that only some calls pay must be in the profile, or its share would be guessed from the others.
        group = cost.step * min(cost.stretch, _LONGEST_STRETCH)

        def take(calls: float, best: bool = False) -> None:
            profiled = link.ask_profiler(side, requests.Profile(link.slot(side), max(int(calls) // group, 1) * group))
            _keep(profiled, record.profile, group, round_number, best)
            if profiled.stand_in:
                link.records[side].note(profiled.stand_in.flag)

        call_us = max(cost.call_us or 0, 1e-3)
        calls = min(PROFILED_CALLS if cost.most_calls != 1 else 3, slices.round_us // call_us)
        take(calls)
        # Starting the profiler can set the heap growing again, and then the first calls take page faults.
        for more in _MORE_PROFILED_CALLS:
            is_off = call_us > _FAULTING_US and record.profile.op_us.get(round_number, 0) > _IMPLAUSIBLE * call_us
            if is_off and link.can_afford(side, more):
                take(calls + more, best=True)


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
                    link = plan.workers_for(pool, measurement, sorted({side for _, side in due}))
                    link.direction = direction
                    _profile_rounds(link, due, probe, plan.slices)
    return has_profiled


def _due_on_accelerators(measurement: Measurement, direction: str, probe: OperatorTimes) -> list[tuple[int, int]]:
    """Return the rounds and sides of a pass that lack their profile."""
    return [
        (number, place)
        for number in range(measurement.rounds)
        for place, side in enumerate(measurement.sides)
        if side.side.settings.device != "cpu" and probe.is_due(side, side.passes[direction], number)
    ]


def _profile_rounds(link: JobWorkers, due: list[tuple[int, int]], probe: OperatorTimes, slices: Slices) -> None:
    try:
        for side in link.workers:
            link.prepare(side)
            if link.open(side):
                conditions.adapt(link, [side])
            else:
                link.pass_of(side).profile.has_failed = True
        for number, side in due:
            link.warm_up_gpu([side])
            probe.profile(link, side, slices, number)
            link.watch_gpu([side], number)
    finally:
        link.release()


def _keep(profiled: Profiled, record: OperatorProfile, group: int, number: int, best: bool) -> None:
    from benchmark.dumps.windows import split_windows

    windows = split_windows(profiled.records, MARKER)
    if lost := [place for place, window in enumerate(windows) if window.has_lost_kernels and not profiled.stand_in]:
        windows = windows[(lost[-1] // group + 1) * group :]
    # A device that queues nothing does its work inside the operators' spans. On others those hold only launches.
    on_cpu = profiled.is_synchronous and not any(window.device_us for window in windows)
    times = [window.cpu_us if on_cpu else window.device_us for window in windows]
    turns = [times[start : start + group] for start in range(0, len(times), group)]
    if means := [sum(time or 0 for time in turn) / len(turn) for turn in turns if any(turn)]:
        warm = means[len(means) > 1 :]  # the first warms the profiler
        record.op_us[number], record.has_device_time = min(warm) if best else statistics.median(warm), not on_cpu
    if profiled.stand_in:
        record.op_us[number], record.has_device_time = profiled.stand_in.us, True
    if means and on_cpu:
        spans = [sum(profiled.calls_us[start : start + group]) for start in range(0, len(times), group)]
        shares = [sum(time or 0 for time in turn) / span for turn, span in zip(turns, spans, strict=True) if span]
        record.shares = shares[len(shares) > 1 :]
    if windows:
        last = windows[-1]
        record.ops, record.dispatched, record.kernels = last.ops, last.dispatched, last.kernels
    for start in range(0, len(windows), group):
        turn: defaultdict[str, float] = defaultdict(float)
        for window in windows[start : start + group]:
            for name, time in (window.ops if on_cpu else window.kernels).items():
                turn[name] += time / group
        record.least_by_op |= {name: min(time, record.least_by_op.get(name, time)) for name, time in turn.items()}
