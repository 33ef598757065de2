"""A pass's operator times, from the profiler.

Once it has watched a GPU, the profiler stays attached and slows every launch (pytorch/pytorch issue 146604). So an
accelerator's passes are profiled after a round's timing, in workers that never time anything.
"""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Sequence

from benchmark.core import requests
from benchmark.core.messages import MARKER, Profiled
from benchmark.execute import sizing
from benchmark.execute.job_workers import JobWorkers, SideFailed
from benchmark.execute.jobs import Measurement, PassRecord, Plan, SideRecord
from benchmark.execute.pool import Pool

PROFILED_CALLS = 12
_SEVERAL = 5
_MORE_PROFILED_CALLS = (4, 12)
_FAULTING_US, _IMPLAUSIBLE = 50, 2  # an operator's own time over its wall time, in calls longer than that


def _is_due(side: SideRecord, record: PassRecord, plan: Plan, number: int) -> bool:
    in_some = number == 0 or side.side.settings.device != "cpu"  # where the profiler's time is the one that counts
    is_wanted = {"none": False, "first": number == 0, "some": in_some, "several": number < _SEVERAL}.get(
        plan.profile, True
    )
    is_timed = record.is_open and bool(record.slices) and record.slices[-1].round == number
    return is_wanted and is_timed and side.side.subject.repeat and not record.is_unprofiled


def profile_accelerators(pool: Pool, measurements: Sequence[Measurement], plan: Plan) -> None:
    """For the round that these have just had. It leaves no worker behind, if there was any to profile."""
    if not (wanting := [(one, due) for one in measurements if (due := _due_on_accelerators(one, plan))]):
        return
    pool.retire_workers()
    try:
        for measurement, due in wanting:
            while due:  # a failure costs only its own pass
                with contextlib.suppress(SideFailed):
                    _profile_anew(
                        JobWorkers(pool, measurement, plan, sorted({side for side, _ in due})),
                        due,
                        plan,
                        measurement.rounds - 1,
                    )
    finally:
        pool.retire_workers()


def _due_on_accelerators(measurement: Measurement, plan: Plan) -> list[tuple[int, str]]:
    return [
        (place, direction)
        for direction in measurement.sides[0].passes
        for place, side in enumerate(measurement.sides)
        if side.side.settings.device != "cpu" and _is_due(side, side.passes[direction], plan, measurement.rounds - 1)
    ]


def _profile_anew(link: JobWorkers, due: list[tuple[int, str]], plan: Plan, number: int) -> None:
    try:
        while due:
            side, link.direction = due.pop(0)
            link.prepare(side)
            if link.open(side):
                profile(link, side, plan, number)
                link.watch_gpu([side], number)
    finally:
        link.release()


def profile(link: JobWorkers, side: int, plan: Plan, number: int) -> None:
    """The open pass, if the plan wants that in this round."""
    record = link.pass_of(side)
    if not (_is_due(link.records[side], record, plan, number) and link.can_afford(side, record.step)):
        return

    def take(calls: float, best: bool = False) -> None:
        profiled = link.ask_profiler(side, requests.Profile(link.slot(side), sizing.whole_turns(calls, record)))
        _keep(profiled, record, number, best)
        if profiled.stand_in:
            link.records[side].note(profiled.stand_in.flag)

    call_us = max(record.call_us or 0, 1e-3)
    calls = min(PROFILED_CALLS if record.most_calls != 1 else 3, plan.round_us // call_us)
    take(calls)
    # Starting the profiler can set the heap growing again, and then the first calls take page faults.
    for more in _MORE_PROFILED_CALLS:
        is_off = call_us > _FAULTING_US and record.op_us.get(number, 0) > _IMPLAUSIBLE * call_us
        if is_off and link.can_afford(side, more):
            take(calls + more, best=True)


def _keep(profiled: Profiled, record: PassRecord, number: int, best: bool) -> None:
    from benchmark.dumps.windows import split_windows

    windows = split_windows(profiled.records, MARKER)
    # A device that queues nothing does its work inside the operators' spans. On others those hold only launches.
    on_cpu = profiled.is_synchronous and not any(window.device_us for window in windows)
    times = [window.cpu_us if on_cpu else window.device_us for window in windows]
    turns = [times[start : start + record.step] for start in range(0, len(times), record.step)]
    if means := [sum(time or 0 for time in turn) / len(turn) for turn in turns if any(turn)]:
        warm = means[len(means) > 1 :]  # the first warms the profiler
        record.op_us[number], record.has_device_time = min(warm) if best else statistics.median(warm), not on_cpu
    if profiled.stand_in:
        record.op_us[number], record.has_device_time = profiled.stand_in.us, True
    if means and on_cpu:
        spans = [sum(profiled.calls_us[start : start + record.step]) for start in range(0, len(times), record.step)]
        shares = [sum(time or 0 for time in turn) / span for turn, span in zip(turns, spans, strict=True) if span]
        record.op_shares = shares[len(shares) > 1 :]
    if windows:
        last = windows[-1]
        record.ops, record.dispatched, record.kernels = last.ops, last.dispatched, last.kernels
    for start in range(0, len(windows), record.step):
        turn: defaultdict[str, float] = defaultdict(float)
        for window in windows[start : start + record.step]:
            for name, time in (window.ops if on_cpu else window.kernels).items():
                turn[name] += time / record.step
        record.least_by_op |= {name: min(time, record.least_by_op.get(name, time)) for name, time in turn.items()}
