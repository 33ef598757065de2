"""A call's time by an accelerator's own events, for where the profiler sees no kernels.

Two events around a short call would measure how fast the host launches, since the device waits for it in between. There
are two ways around that. The better one captures many calls in a graph, and times its replay. Where that is not
possible, the device is held back until the host has queued both events and the call between them.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from functools import partial

from benchmark.base.vocabulary import Flag
from benchmark.calls.worker.program import Frame
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import DeviceTime
from benchmark.process.worker.devices import Accelerator

_SAMPLES = 5  # of each time, of which the median or the least counts
_LEAST_KERNEL_US = 0.25  # half of what events resolve
_LEAST_HELD_US = 200  # that the device is held back, while the host queues the work
_HOLDING_FACTOR = 2  # and this many times as long as the host should need for that
# A graph that holds all of a call takes at least this share of the same kernels in a queue, less the gap between two.
_CAPTURED_SHARE = 0.9
_GAP_US = 1.0  # between two kernels in a queue


def time_on_device(workload: Workload, calls: int) -> DeviceTime | None:
    """Return the device's time for one call, by a graph or else by events, or None for a device without events."""
    device = workload.device
    if not isinstance(device, Accelerator) or device.event() is None:
        return None
    launch_us = workload.time(workload.rotation_calls) / workload.rotation_calls  # launching takes at most this long
    with workload.mode():
        if graph_us := _time_in_graph(device, workload, calls, launch_us):
            return DeviceTime(graph_us, Flag.BY_GRAPH)
        singles = (partial(_launch, workload, burst) for burst in workload.bursts(calls, singly=True))
        return DeviceTime(_median_us(device, singles, launch_us, workload.rotation_calls), Flag.BY_EVENTS)


def _time_in_graph(device: Accelerator, workload: Workload, calls: int, launch_us: float) -> float | None:
    """Return a call's time in a replayed graph, or None if a graph does not hold all of its work."""
    if workload.restore or workload.rewind or workload.cold:
        return None

    def launch_all() -> None:
        _launch(workload, next(workload.bursts(calls)))

    try:
        replay = device.captured(launch_all)
    except RuntimeError:  # it waits for the host, or runs on another stream, as backward does
        return None
    if replay is None:
        return None
    graph_us = _median_us(device, [replay] * _SAMPLES, launch_us) / calls
    # A kernel that is launched on the default stream runs at once, and is silently left out of the graph.
    queued_us = min(_between_events(device, launch_all, launch_us * calls) for _ in range(2)) / calls
    return graph_us if graph_us > _CAPTURED_SHARE * queued_us - _GAP_US else None


def _wait(device: Accelerator) -> None:
    """Wait for the whole device. Waiting for an event and then reading it deadlocks on some."""
    assert device.wait is not None
    device.wait()


def _launch(workload: Workload, burst: Iterable[Frame]) -> None:
    """Queue the calls of a burst, without waiting for the device."""
    workload.loop(burst, workload.clock, None)


def _median_us(
    device: Accelerator, launches: Iterable[Callable[[], None]], launch_us: float, rotation_calls: int = 1
) -> float:
    """Return the median time of the launches between two events, less that of the events alone.

    The launches of one rotation are averaged first.
    """
    times = [_between_events(device, launch, launch_us) for launch in launches]
    means = [statistics.fmean(times[start : start + rotation_calls]) for start in range(0, len(times), rotation_calls)]
    empty = min(_between_events(device, lambda: None, 0) for _ in range(_SAMPLES))
    return max(statistics.median(means) - empty, 0)


def _between_events(device: Accelerator, launch: Callable[[], None], launch_us: float) -> float:
    """Return the device's time for what `launch` queues, in microseconds. The host needs `launch_us` for that.

    The device is held back until all is queued, or the time would be that of launching.
    """
    start, end = device.event(), device.event()
    device.hold(_LEAST_HELD_US + _HOLDING_FACTOR * launch_us)
    start.record()
    launch()
    end.record()
    _wait(device)
    return start.elapsed_time(end) * 1000


def launches_work(workload: Workload) -> bool:
    """Return whether a call gives its accelerator anything to do."""
    device = workload.device
    assert isinstance(device, Accelerator)
    launch_us = workload.time(1)
    singles = (partial(_launch, workload, burst) for burst in workload.bursts(_SAMPLES, singly=True))
    return _median_us(device, singles, launch_us) > _LEAST_KERNEL_US


def cold_times_us(workload: Workload, calls: int) -> list[float]:
    """Return the time of each call between two events. The flush before it also lets the host run ahead."""
    device = workload.device
    assert isinstance(device, Accelerator)
    events = [(device.event(), device.event()) for _ in range(calls)]
    for (start, end), burst in zip(events, workload.bursts(calls, singly=True), strict=True):
        device.flush_cache()
        start.record()
        _launch(workload, burst)
        end.record()
    _wait(device)
    return [start.elapsed_time(end) * 1000 for start, end in events]
