"""Runs a workload under torch's profiler. The parent turns the events into times."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import profiler

from benchmark.base.garbage import without_collection
from benchmark.base.worker import torch_private
from benchmark.calls.worker.program import Frame
from benchmark.dumps.records import KERNEL, lost_launches, raw_events
from benchmark.measure.worker.device_timer import time_on_device
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import MARKER, MemoryAndWorkCounts, Profiled
from benchmark.process.worker.devices import Device


def session(device: Device | None = None, **options: Any) -> profiler.profile:
    """With a device, also of its kernels, where the profiler knows that type of device."""
    kind = device.type if device and device.type != "cpu" else None
    is_known = kind and kind in {activity.name.lower() for activity in torch_private.profiler_activities()}
    return profiler.profile(use_kineto=True, use_device=kind if is_known else None, **options)


def _kernels_us(device: Device, launch: Callable[[], Any]) -> float:
    """Return the time of the launched kernels, or 0 if the profiler has lost any."""
    assert device.wait is not None
    device.wait()
    with session(device) as profiled:
        launch()
        device.wait()
    records = raw_events(profiled.kineto_results.events())
    return 0 if lost_launches(records) else sum(record[4] for record in records if record[0] == KERNEL) / 1000


@cache
def sees_kernels(device: Device) -> bool:
    """It does not without CUPTI, without the right to use it, beside another profiler, or on some types of device."""
    return _kernels_us(device, torch.ones(1, device=device.name).neg) > 0


def least_device_us(workload: Workload, calls: int) -> float | None:
    """Of one call on an accelerator, by the same means as a row's time there."""
    if sees_kernels(workload.device):
        launches = (
            partial(workload.loop, burst, workload.clock, None) for burst in workload.bursts(calls, singly=True)
        )
        if times_us := [time_us for launch in launches if (time_us := _kernels_us(workload.device, launch))]:
            return min(times_us)
    found = time_on_device(workload, calls)
    return found.us if found else None


def _marked_call(workload: Workload, burst: Iterable[Frame]) -> float:
    with profiler.record_function(MARKER):
        return workload.loop(burst, workload.clock, None) / 1000


def trace(workload: Workload, calls: int) -> Profiled:
    """Each call lies in a window named MARKER. Shapes and memory are not recorded: that slows small operators."""
    device = workload.device
    is_blind = device.wait is not None and not sees_kernels(device)
    if device.wait is not None and not workload.cold:
        workload.time(workload.turns)
    with without_collection(), workload.mode(), session(device) as profiled:
        calls_us = [_marked_call(workload, burst) for burst in workload.bursts(calls, singly=True)]
        if device.wait is not None:
            device.wait()
    records = raw_events(profiled.kineto_results.events())
    starts = sorted(record[3] for record in records if record[1] == MARKER)
    # A few lost calls at the start are left out by the parent.
    if is_blind or any(start >= starts[len(starts) // 2] for start in lost_launches(records)):
        records = [record for record in records if record[0] != KERNEL]
        return Profiled(records, calls_us, False, time_on_device(workload, calls))
    return Profiled(records, calls_us, device.wait is None)


def memory(workload: Workload) -> MemoryAndWorkCounts:
    """What one call allocates beyond its inputs; for a rotation, the call that needs most."""
    with workload.mode():
        found = [_memory(workload, burst) for burst in workload.bursts(workload.turns, singly=True)]
    return max(found, key=lambda item: item.peak_bytes or 0)


def _memory(workload: Workload, burst: Iterable[Frame]) -> MemoryAndWorkCounts:
    if workload.device.type != "cpu":
        return MemoryAndWorkCounts(workload.device.peak_bytes(lambda: workload.loop(burst, workload.clock, None)))
    with session(profile_memory=True) as profiled:
        workload.loop(burst, workload.clock, None)
    events = [event for event in profiled.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    held = peak = 0
    for size in sizes:
        held += size
        peak = max(peak, held)
    return MemoryAndWorkCounts(peak, sum(size > 0 for size in sizes), max([0, *sizes]))
