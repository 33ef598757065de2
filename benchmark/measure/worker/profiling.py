"""Runs a workload under torch's profiler, for its operators and its memory. The parent turns events into times."""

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
    """Return a session of the profiler, which also records the kernels of `device` if it knows that type of device."""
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
    if lost_launches(records):
        return 0
    return sum(duration_ns for source, _, _, _, duration_ns, *_ in records if source == KERNEL) / 1000


@cache
def sees_kernels(device: Device) -> bool:
    """Return whether the profiler records kernels on this device, by trying one.

    It does not without CUPTI, without the right to use it, beside another profiler, or on some types of device.
    """
    return _kernels_us(device, torch.ones(1, device=device.name).neg) > 0


def least_device_us(workload: Workload, calls: int) -> float | None:
    """Return an accelerator's least time for one of so many calls, taken in the same way as a row's time there."""
    if sees_kernels(workload.device):
        times_us = []
        for burst in workload.bursts(calls, singly=True):
            if time_us := _kernels_us(workload.device, partial(workload.loop, burst, workload.clock, None)):
                times_us.append(time_us)
        if times_us:
            return min(times_us)
    by_events = time_on_device(workload, calls)
    return by_events.us if by_events else None


def _marked_call(workload: Workload, burst: Iterable[Frame]) -> float:
    """Make one call inside an annotation named MARKER, and return its elapsed time in microseconds."""
    with profiler.record_function(MARKER):
        return workload.loop(burst, workload.clock, None) / 1000


def trace(workload: Workload, calls: int) -> Profiled:
    """Profile so many calls, each inside an annotation named MARKER, and return the profiler's events.

    Shapes and memory are not recorded: that slows small operators. Where the profiler misses an accelerator's kernels,
    the device's own events give their time.
    """
    device = workload.device
    sees_no_kernels = device.wait is not None and not sees_kernels(device)
    if device.wait is not None and not workload.cold:
        workload.time(workload.rotation_calls)
    with without_collection(), workload.mode(), session(device) as profiled:
        calls_us = [_marked_call(workload, burst) for burst in workload.bursts(calls, singly=True)]
        if device.wait is not None:
            device.wait()
    records = raw_events(profiled.kineto_results.events())
    starts = sorted(start_ns for _, name, _, start_ns, *_ in records if name == MARKER)
    # A few lost calls at the start are left out by the parent.
    if sees_no_kernels or any(start >= starts[len(starts) // 2] for start in lost_launches(records)):
        records = [record for record in records if record[0] != KERNEL]
        return Profiled(records, calls_us, False, time_on_device(workload, calls))
    return Profiled(records, calls_us, device.wait is None)


def memory(workload: Workload) -> MemoryAndWorkCounts:
    """Return what one call allocates beyond its inputs. For a rotation, that is the call that needs most."""
    with workload.mode():
        calls = [_memory_of_call(workload, burst) for burst in workload.bursts(workload.rotation_calls, singly=True)]
    return max(calls, key=lambda counts: counts.peak_bytes or 0)


def _memory_of_call(workload: Workload, burst: Iterable[Frame]) -> MemoryAndWorkCounts:
    """Make one call, and return its peak memory. On a CPU, add the number of its allocations and the largest."""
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
