"""A pass's operator times, from the profiler.

Once it has watched a GPU, the profiler stays attached and slows every launch (pytorch/pytorch issue 146604). So an
accelerator's passes are profiled after a round's timing, in workers that never time anything.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from benchmark.core import requests
from benchmark.core.messages import MARKER, Profiled
from benchmark.execute import conditions
from benchmark.execute.job_workers import JobWorkers, SideFailed
from benchmark.execute.jobs import Measurement, OperatorProfile, PassRecord, SideRecord
from benchmark.execute.plan import Plan
from benchmark.execute.pool import Pool
from benchmark.execute.probes import Probe
from benchmark.execute.sampling import Slices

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
        is_timed = record.is_open and bool(record.slices) and record.slices[-1].round == round_number
        return round_number < wanted and is_timed and side.side.subject.repeat and not record.profile.has_failed

    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        if link.records[side].side.settings.device == "cpu":
            self.profile(link, side, slices, round_number)

    def profile(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        record = link.pass_of(side)
        pace = record.pace
        if not (self.is_due(link.records[side], record, round_number) and link.can_afford(side, pace.step)):
            return
        # A cost that only some calls pay must be in the profile, or its share would be guessed from the others.
        group = pace.step * min(pace.stretch, _LONGEST_STRETCH)

        def take(calls: float, best: bool = False) -> None:
            profiled = link.ask_profiler(side, requests.Profile(link.slot(side), max(int(calls) // group, 1) * group))
            _keep(profiled, record.profile, group, round_number, best)
            if profiled.stand_in:
                link.records[side].note(profiled.stand_in.flag)

        call_us = max(pace.call_us or 0, 1e-3)
        calls = min(PROFILED_CALLS if pace.most_calls != 1 else 3, slices.round_us // call_us)
        take(calls)
        # Starting the profiler can set the heap growing again, and then the first calls take page faults.
        for more in _MORE_PROFILED_CALLS:
            is_off = call_us > _FAULTING_US and record.profile.op_us.get(round_number, 0) > _IMPLAUSIBLE * call_us
            if is_off and link.can_afford(side, more):
                take(calls + more, best=True)


def profile_accelerators(pool: Pool, measurements: Sequence[Measurement], plan: Plan) -> None:
    """Profile the round that these have just had. It leaves no worker behind, if there was any to profile."""
    if (probe := plan.probe(OperatorTimes)) is None:
        return
    if not (wanting := [(one, due) for one in measurements if (due := _due_on_accelerators(one, probe))]):
        return
    pool.retire_workers()
    try:
        for measurement, due in wanting:
            while due:  # a failure costs only its own pass
                with contextlib.suppress(SideFailed):
                    link = plan.workers_for(pool, measurement, sorted({side for side, _ in due}))
                    _profile_anew(link, due, probe, plan.slices, measurement.rounds - 1)
    finally:
        pool.retire_workers()


def _due_on_accelerators(measurement: Measurement, probe: OperatorTimes) -> list[tuple[int, str]]:
    return [
        (place, direction)
        for direction in measurement.sides[0].passes
        for place, side in enumerate(measurement.sides)
        if side.side.settings.device != "cpu" and probe.is_due(side, side.passes[direction], measurement.rounds - 1)
    ]


def _profile_anew(
    link: JobWorkers, due: list[tuple[int, str]], probe: OperatorTimes, slices: Slices, number: int
) -> None:
    try:
        while due:
            side, link.direction = due.pop(0)
            link.prepare(side)
            if link.open(side):
                conditions.adapt(link, [side])
                probe.profile(link, side, slices, number)
                link.watch_gpu([side], number)
    finally:
        link.release()


def _keep(profiled: Profiled, record: OperatorProfile, group: int, number: int, best: bool) -> None:
    from benchmark.dumps.windows import split_windows

    windows = split_windows(profiled.records, MARKER)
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
