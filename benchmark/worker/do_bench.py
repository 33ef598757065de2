"""`benchmark.do_bench`, which works like `triton.testing.do_bench`, but on any device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmark.analysis.stats import percentile
from benchmark.base.errors import UsageError
from benchmark.base.options import choice
from benchmark.base.settings import device_name
from benchmark.calls.worker.program import calling
from benchmark.measure.worker import device_timer
from benchmark.measure.worker.timer import Workload
from benchmark.process.worker.conversation import with_room_for_frames
from benchmark.process.worker.devices import Accelerator, Device, device_for

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_MOST_CALLS_AT_ONCE = 2000  # between two checks of the time that is left


@with_room_for_frames
def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Return the milliseconds that a call of `fn` takes, as `triton.testing.do_bench` does.

    `warmup` and `rep` are the milliseconds to spend on untimed and on timed calls. The gradients of `grad_to_none` are
    dropped before each call. The result is the `return_mode` of the calls' times (min, max, mean, median or all), or
    else their `quantiles`: a list, unless there is only one.

    A call that launches work on an accelerator is timed by the device's events, after its cache has been flushed. Any
    other is timed by the clock, with warm caches.
    """
    summary = _SUMMARIES[choice("return_mode", return_mode, _SUMMARIES)]
    if quantiles is not None and not all(0 <= quantile <= 1 for quantile in quantiles):
        raise UsageError(f"quantiles must lie between 0 and 1, unlike {list(quantiles)}")
    leaves = [] if grad_to_none is None else list(grad_to_none)

    def drop_gradients() -> None:
        for leaf in leaves:
            leaf.grad = None

    fn()  # it may compile, and be the first to use its device
    workload = Workload(fn, calling(fn, 0), [()], _device_in_use(), restore=drop_gradients if leaves else None)
    time_calls = _timer_for(workload)
    _time_calls_for(warmup, time_calls)
    times_ms = [time_us / 1000 for time_us in _time_calls_for(rep, time_calls)]
    if quantiles is None:
        return summary(times_ms)
    values_ms = [percentile(times_ms, 100 * quantile) for quantile in quantiles]
    return values_ms[0] if len(values_ms) == 1 else values_ms


def _device_in_use() -> Device:
    """Return the current accelerator if this process has started it, and else the CPU."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or not getattr(module := getattr(torch, kind.type), "is_initialized", lambda: True)():
        return device_for("cpu")
    return device_for(device_name(f"{kind.type}:{getattr(module, 'current_device', lambda: 0)()}"))


def _timer_for(workload: Workload) -> Callable[[int], list[float]]:
    """Return a function that makes a given number of calls, and returns the microseconds of each."""
    device = workload.device
    if isinstance(device, Accelerator) and device.event() is not None:
        if device_timer.launches_work(workload):
            return lambda calls: device_timer.cold_times_us(workload, calls)
        workload = replace(workload, device=device_for("cpu"))
    return lambda calls: workload.time_singly(calls).times_us


def _time_calls_for(milliseconds: float, time_calls: Callable[[int], list[float]]) -> list[float]:
    """Time calls until `milliseconds` have passed, at least one, and return the microseconds of each."""
    start = time.perf_counter()
    times_us = time_calls(1)
    while (left := milliseconds / 1000 - (spent := time.perf_counter() - start)) > 0:
        fitting = int(left / spent * len(times_us)) + 1
        times_us += time_calls(min(fitting, 4 * len(times_us), _MOST_CALLS_AT_ONCE))
    return times_us
