"""Measures what this machine can do at best, under the settings that the worker has entered.

A peak is the best time of torch's own simplest call for that limit: `neg` on one element for overhead, a copy or a sum
for bandwidth, and a square matrix product for arithmetic. So it is a rate that a call can really reach here, where a
data sheet's is not. `analysis.limits` sets calls against these peaks.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmark.analysis.limits import Limit, Peak
from benchmark.analysis.noise import CONTENDED, WAITS_IN_A_SLICE
from benchmark.base.errors import Unsupported
from benchmark.base.garbage import without_collection
from benchmark.base.settings import Settings
from benchmark.calls.worker import backward
from benchmark.calls.worker.program import Frame, Loop, calling
from benchmark.measure.worker import profiling
from benchmark.measure.worker.timer import Workload, waiting_from_now
from benchmark.process.worker.devices import device_for

_SLICE_US = 60  # on a CPU; short, so that some slices meet an undisturbed core
_MOST_TRIES = 40  # slices for one peak, of which the fastest counts
_LEAST_TRIES = 2  # however slow each is
_DEVICE_TRIES = 3  # profiled calls on an accelerator, whose kernels' times vary little
_PROBE_SECONDS = 0.008  # further tries are left out after this long
_LONG_ENOUGH_US = 1000  # a product of this length runs at full speed; an emulated dtype gets there at a small size
_SMALL_BYTES = 2**20  # up to this size, the overhead of a call is taken off its time
_SIDES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)  # of the square matrices that are tried


def measure(settings: Settings, peak: Peak, may_profile: bool = True) -> float:
    """Return one peak: microseconds for overhead, GB/s for memory and transfers, and GFLOP/s for arithmetic.

    Without `may_profile`, memory is timed without the profiler, which would slow a GPU's later launches.
    """
    with without_collection():
        if peak.limit == Limit.OVERHEAD:
            return _overhead_us(settings, str(peak.detail))
        if peak.limit in (Limit.MEMORY, Limit.MEMORY_IN_PLACE):
            best_us = _best_us if may_profile else _best_wall_us
            return _memory_gb_per_s(settings, int(peak.detail), peak.limit == Limit.MEMORY_IN_PLACE, best_us)
        if peak.limit == Limit.TRANSFER:
            return _transfer_gb_per_s(settings, int(peak.detail))
        return _gflop_per_s(settings, peak.limit, str(peak.detail))


def _best_us(settings: Settings, function: Callable[..., Any], frame: Frame) -> float:
    """Return a call's best time, which on an accelerator is that of its kernels.

    Rows are judged by that time too, and a wait and a launch would outweigh a short kernel.
    """
    device = device_for(str(settings.device))
    if device.wait is not None:
        workload = Workload(function, calling(function, len(frame)), [frame], device, cold=settings.cache == "cold")
        workload.time(1)
        if time_us := profiling.least_device_us(workload, _DEVICE_TRIES):
            return time_us
    return _best_wall_us(settings, function, frame)


def _best_wall_us(settings: Settings, function: Callable[..., Any], frame: Frame, loop: Loop | None = None) -> float:
    """Return a call's least elapsed time over a few short slices, leaving out those that waited for a core."""
    assert settings.device is not None
    device = device_for(settings.device)
    cold = settings.cache == "cold"
    workload = Workload(function, loop or calling(function, len(frame)), [frame], device)
    workload.time(1)
    deadline = time.monotonic() + _PROBE_SECONDS
    # An accelerator's slice must be long beside the wait that ends it.
    slice_us = _SLICE_US if device.wait is None else max(30 * _SLICE_US, WAITS_IN_A_SLICE * workload.wait_us)
    calls = 1 if cold else max(int(slice_us / max(min(workload.time(1), workload.time(1)), 0.1)), 1)
    workload.cold = cold
    times: list[float] = []
    tries = 0
    while tries < _LEAST_TRIES or (tries < _MOST_TRIES and time.monotonic() < deadline):
        tries += 1
        waiting = waiting_from_now(device)
        time_us = workload.time(calls) / calls
        if waiting() < CONTENDED:
            times.append(time_us)
    if not times:
        raise Unsupported("the machine's peak could not be measured, since other processes were using the CPU")
    return max(min(times), 1e-3)


def _overhead_us(settings: Settings, direction: str) -> float:
    """Return the time of the cheapest pass in this direction: that of negating one element."""
    tiny = torch.ones(1, device=settings.device, requires_grad=direction == "backward")
    if direction == "forward":
        return _best_wall_us(settings, torch.neg, (tiny,))
    function, loop = backward.engine_call()
    return _best_wall_us(settings, function, ((tiny.neg(),), (tiny.detach(),), (tiny,)), loop)


def _streaming_calls(settings: Settings, size: int, in_place: bool) -> list[tuple[Callable[..., Any], Frame]]:
    """Return simple calls with their arguments, each of which moves `size` bytes from end to end."""
    whole = torch.ones(size // 4, dtype=torch.float32, device=settings.device)
    halves = whole.chunk(2)
    if in_place:
        return [(Tensor.neg_, halves[:1]), (Tensor.copy_, halves)]
    return [(Tensor.copy_, halves), (torch.sum, (whole,)), (torch.dot, halves), (Tensor.fill_, (whole, 1.0))]


def _memory_gb_per_s(settings: Settings, size: int, in_place: bool, best_us: Callable[..., float]) -> float:
    """Return the highest bandwidth that any simple call reaches on `size` bytes, as `best_us` times it."""
    times = [best_us(settings, *stream) for stream in _streaming_calls(settings, size, in_place)]
    best = min(times)
    if size <= _SMALL_BYTES:  # the call's own cost is a limit of its own, but noise must not leave nothing
        same_call_on_tiny_data = _streaming_calls(settings, 8, in_place)[times.index(best)]
        best = max(best - best_us(settings, *same_call_on_tiny_data), best / 3)
    return size / 1000 / best


def _transfer_gb_per_s(settings: Settings, size: int) -> float:
    """Return the bandwidth between the host and the device, in the faster direction and with pinned memory."""
    host = torch.ones(size // 4)
    with contextlib.suppress(RuntimeError):
        host = host.pin_memory()
    pair = host, host.to(settings.device)
    warm = Settings(settings.device)
    return size / 1000 / min(_best_us(warm, Tensor.copy_, frame) for frame in (pair, pair[::-1]))


def _random_operand(dtype: torch.dtype, device: str | None, *shape: int) -> Tensor:
    """Return a tensor of random values. A chip draws less power on equal numbers, and so would run faster."""
    values = torch.empty(shape, device=device).uniform_(-1, 1)
    return (values if dtype.is_floating_point or dtype.is_complex else values * 100).to(dtype)


def _gflop_per_s(settings: Settings, kind: str, dtype_name: str) -> float:
    """Return the highest rate of matrix products or convolutions in a dtype, trying ever larger sizes."""
    dtype = getattr(torch, dtype_name)
    warm = Settings(settings.device)  # the arithmetic units are no slower for a cold cache
    best = 0.0
    for side in _SIDES:
        products = _products(kind, side, partial(_random_operand, dtype, settings.device))
        timed = [(flops, _best_us(warm, function, frame)) for flops, function, frame in products]
        best = max(best, *(flops / 1000 / time_us for flops, time_us in timed))
        if max(time_us for _, time_us in timed) > _LONG_ENOUGH_US:
            break
    return best * (4 if dtype.is_complex else 1)  # a complex product is four real ones


def _products(kind: str, side: int, operand: Callable[..., Tensor]) -> Iterator[tuple[int, Callable[..., Any], Frame]]:
    """Yield products of about `side` cubed multiplications, each as its FLOPs, its function and its arguments."""
    left, right = operand(side, side), operand(side, side)
    multiply = torch._int_mm if left.dtype == torch.int8 else torch.mm
    yield 2 * side**3, multiply, (left, right)
    yield 2 * side**3, multiply, (left, right.T)
    if kind == "convolution" and left.is_floating_point():
        channels = min(side // 4, 256)
        batch = max(side**3 // (32 * 32 * 9 * channels**2), 1)
        image = operand(batch, 34, 34, channels).permute(0, 3, 1, 2)
        weight = operand(channels, 3, 3, channels).permute(0, 3, 1, 2)
        yield 2 * batch * 32 * 32 * weight.numel(), torch.conv2d, (image, weight)
