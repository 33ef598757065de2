"""Calls whose time is known, or known beside another's. `doctor` loads this module."""

from __future__ import annotations

import time
from functools import cache

import torch
from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.process.worker.devices import Accelerator, device_for

_LONG_CYCLES = 10**8  # tens of milliseconds, beside which a launch does not count


def wait(tensor: Tensor, us: float) -> Tensor:
    """Keep the tensor's device busy for this many microseconds, and return the tensor."""
    if isinstance(device := device_for(str(tensor.device)), Accelerator) and device.wait is not None:
        device.spin(us * _cycles_per_us(device))
    else:
        end = time.perf_counter_ns() + us * 1000
        while time.perf_counter_ns() < end:
            pass
    return tensor


@cache
def _cycles_per_us(device: Accelerator) -> float:
    """Return the device's clock cycles in a microsecond, from waits so long that the host's clock times them well.

    The first waits bring the device's clock up.
    """
    assert device.wait is not None
    times_ns = []
    for _ in range(3):
        device.wait()
        start = time.perf_counter_ns()
        if not device.spin(_LONG_CYCLES):
            raise Unsupported(f"{device.type} has no kernel that only waits")
        device.wait()
        times_ns.append(time.perf_counter_ns() - start)
    return _LONG_CYCLES * 1000 / min(times_ns)


def twice(name: str, *tensors: Tensor) -> Tensor:
    """Call one of torch's functions twice, and return the second result."""
    getattr(torch, name)(*tensors)
    return getattr(torch, name)(*tensors)
