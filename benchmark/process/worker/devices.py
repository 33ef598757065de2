"""One interface to the CPU, CUDA and whatever other device torch knows.

`Device` is the CPU, where a call has ended when it returns. `Accelerator` is any other device. Its calls only queue
work, so timing has to wait for that.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import torch

from benchmark.base.errors import UsageError, missing_from_machine, unknown
from benchmark.base.worker import torch_private
from benchmark.process.worker import host

_DEVICE_TYPES = ("cpu", "gpu", "cuda", "mps", "xpu")
_UNKNOWN_CACHE_BYTES = 128 * 2**20  # assumed where a device does not report its cache's size
_MOST_FLUSHED_BYTES = 2**30  # limits the buffer that is read to flush the cache
_MOST_CYCLES_PER_US = 3000  # 3 GHz, taken as the highest clock that a GPU may have
_WARMING_SIDE = 2048  # of the matrices whose product brings a GPU's clock up
_EXCLUSIVE_MODE_ERROR = re.compile(r"busy or unavailable|cudaErrorDevicesUnavailable|exclusive", re.IGNORECASE)
_EXCLUSIVE_MODE_ADVICE = (
    "the GPU is in exclusive-process mode, and another process holds it. verify, and sides with their own code or"
    " Python, need two processes at once: allow that with nvidia-smi -c DEFAULT, or run side A with --a ctx=cpu"
)
_in_use: set[Accelerator] = set()  # those that this process has made current at some time


class Device:
    """The CPU, and the base class of accelerators."""

    wait: Callable[[], None] | None = None  # blocks until queued work is done; None where nothing is queued
    timed_wait: Callable[[], None] | None = None  # the same, at a cost that is equal whether or not work is queued
    waited_ns = 0  # spent in `timed_wait` so far
    has_float64 = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.type = name.partition(":")[0]

    def make_current(self) -> None:
        """Make this the device that torch uses where code names no index."""

    def start(self) -> None:
        """Do what the first call of any operator would have to, such as opening a GPU's context."""

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Make the device current within the block, then restore the current device and its random number state."""
        yield

    def cache_bytes(self) -> int | None:
        """Return the size of the last-level cache, or None if it is not known."""
        return host.last_level_cache_bytes()

    def free_bytes(self) -> int | None:
        """Return how much memory tensors can still take, or None if it is not known."""
        return host.available_bytes()

    def peak_bytes(self, run: Callable[[], Any]) -> int | None:
        """Call `run`, and return the most memory that it held at once, or None if the device keeps no count."""
        return None

    def describe(self) -> dict[str, Any] | None:
        """Return an accelerator's name, memory and versions, for a result's environment. None for the CPU."""
        return None

    def is_usable(self) -> bool:
        """Return whether the device still runs calls."""
        return True

    def tf32_kinds(self) -> list[str]:
        """Return the kinds of float32 operation ("matmul", "convolution") that it may round to TF32 just now."""
        return []

    def replays_graphs(self) -> bool:
        """Return whether `torch.compile` has begun to run code as CUDA graphs."""
        return False

    def random_state(self) -> list[torch.Tensor]:
        """Return the states of the random number generators that a call on this device may draw from."""
        return [torch.get_rng_state()]

    def has_drawn_since(self, random_state: list[torch.Tensor]) -> bool:
        """Return whether any random numbers have been drawn since `random_state` was taken."""
        return not all(map(torch.equal, random_state, self.random_state()))

    @cached_property
    def _flush_buffer(self) -> torch.Tensor:
        """A tensor of twice the cache's size."""
        size = min(2 * (self.cache_bytes() or _UNKNOWN_CACHE_BYTES), _MOST_FLUSHED_BYTES)
        with torch.inference_mode(False):
            return torch.zeros(size // 4, dtype=torch.float32, device=self.name)

    def flush_cache(self) -> None:
        """Evict the caches, by reading twice the size of the last level on every thread.

        Writing would leave dirty lines, which the timed call would have to pay for.
        """
        self._flush_buffer.sum()


class Accelerator(Device):
    """Any device but the CPU. It uses what the device's module in torch offers, which may be little out of tree."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.index = int(name.partition(":")[2] or 0)
        self.module: Any = getattr(torch, self.type, None)
        synchronize = getattr(self.module, "synchronize", None)
        self.wait = partial(synchronize, self.index) if synchronize and self.type in ("cuda", "xpu") else synchronize
        self.timed_wait = self._launch_and_wait if self.wait else None

    def start(self) -> None:
        try:
            torch.ones(1).to(self.name)
        except RuntimeError as error:
            if _EXCLUSIVE_MODE_ERROR.search(str(error)):
                raise UsageError(_EXCLUSIVE_MODE_ADVICE) from None
            raise

    @cached_property
    def _launch_tiny_kernel(self) -> Callable[[], Any]:
        """A function that queues the least work that the device can do."""
        with torch.inference_mode(False), contextlib.suppress(NotImplementedError):
            return torch.ones(1).to(self.name).zero_().zero_
        return lambda: None

    def _launch_and_wait(self) -> None:
        """Queue a tiny kernel and wait for it.

        Waiting for an idle device is nearly free, but on Metal any queued work makes it cost some 220 µs. With a kernel
        in every wait, a loop without calls pays that too, so the timer can take it off.
        """
        assert self.wait is not None
        self._launch_tiny_kernel()
        start = time.perf_counter_ns()
        self.wait()
        self.waited_ns += time.perf_counter_ns() - start

    @cached_property
    def has_float64(self) -> bool:  # type: ignore[override]
        """True if the device computes in float64, found by trying it."""
        try:
            torch.ones(1).to(self.name).to(torch.float64).neg().cpu()
        except (TypeError, RuntimeError):
            return False
        return True

    def keep_busy(self, seconds: float) -> None:
        """Run matrix products for so many seconds, which makes an idle GPU raise its clock."""
        matrix = torch.ones(_WARMING_SIDE, _WARMING_SIDE, device=self.name)
        end = time.perf_counter() + seconds
        while self.wait and time.perf_counter() < end:
            matrix @ matrix
            self.wait()

    def _try_call(self, function: str, *arguments: Any) -> Any:
        """Call a function of the device's module, such as `torch.cuda`. Return None if the module lacks it."""
        with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
            return getattr(self.module, function)(*arguments)
        return None

    def make_current(self) -> None:
        _in_use.add(self)
        self._try_call("set_device", self.index)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        current = self._try_call("current_device")
        self.make_current()
        random_state = self._try_call("get_rng_state")
        try:
            yield
        finally:
            self.make_current()
            if random_state is not None:
                self._try_call("set_rng_state", random_state)
            if current is not None:
                self._try_call("set_device", current)

    def cache_bytes(self) -> int | None:
        return getattr(self._try_call("get_device_properties", self.index), "L2_cache_size", None)

    def free_bytes(self) -> int | None:
        if (memory := self._try_call("mem_get_info", self.index)) is not None:
            reserved, allocated = (
                self._try_call(name, self.index) or 0 for name in ("memory_reserved", "memory_allocated")
            )
            return memory[0] + reserved - allocated
        if (limit := self._try_call("recommended_max_memory")) is not None:  # MPS shares the host's memory
            return min(limit - (self._try_call("current_allocated_memory") or 0), host.available_bytes())
        return None

    def peak_bytes(self, run: Callable[[], Any]) -> int | None:
        before = self._try_call("memory_allocated", self.index)
        if before is None:
            return self._sampled_peak_bytes(run)
        self._try_call("reset_peak_memory_stats", self.index)
        run()
        peak = self._try_call("max_memory_allocated", self.index)
        return None if peak is None else peak - before

    def _sampled_peak_bytes(self, run: Callable[[], Any]) -> int | None:
        """Estimate the peak by reading the allocated memory after each operator, since MPS keeps no peak.

        That misses the scratch memory inside an operator.
        """
        read = partial(self._try_call, "current_allocated_memory")
        if (before := read()) is None:
            return None
        readings = [before]

        class Reading(torch_private.EagerDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = func(*args, **(kwargs or {}))
                readings.append(read())
                return result

        with Reading():
            run()
        return max(readings) - before

    def describe(self) -> dict[str, Any] | None:
        properties = self._try_call("get_device_properties", self.index)
        description = {
            "name": getattr(properties, "name", self.type),
            "memory_bytes": getattr(properties, "total_memory", None) or self._try_call("recommended_max_memory"),
            "driver": getattr(properties, "driver_version", None),
        }
        if self._try_call("is_tf32_supported"):
            description["tf32"] = self.tf32_kinds()
        if self.type == "cuda":
            description |= {
                "driver": host.gpu_driver(),
                "capability": f"{properties.major}.{properties.minor}",
                "runtime": torch.version.cuda or torch.version.hip,
                **_cudnn(),
            }
        return description

    def tf32_kinds(self) -> list[str]:
        backends: Any = torch.backends  # whose stubs lack these
        settings = {"matmul": backends.cuda.matmul, "convolution": backends.cudnn.conv}
        is_able = self._try_call("is_tf32_supported")
        return [kind for kind, setting in settings.items() if is_able and setting.fp32_precision == "tf32"]

    def replays_graphs(self) -> bool:
        return self.type == "cuda" and torch_private.has_cuda_graphs(self.index)

    def event(self) -> Any:
        """Return a new timing event, or None if the device has none that can be trusted.

        Those of MPS can deadlock, and are stamped by callbacks on the host (pytorch/pytorch 162872 and 196395).
        """
        has_events = hasattr(self.module, "Event") and self.wait is not None and self.type != "mps"
        return self.module.Event(enable_timing=True) if has_events else None

    def spin(self, cycles: float) -> bool:
        """Queue a kernel that only waits for so many cycles. Return False if the device has no such kernel."""
        if spin := torch_private.spinning_kernel(self.module):
            spin(int(cycles))
        return spin is not None

    def hold(self, us: float) -> None:
        """Keep the queue busy for at least `us` microseconds, if the device can, so that launches pile up behind."""
        self.spin(us * _MOST_CYCLES_PER_US)

    def captured(self, launch: Callable[[], None]) -> Callable[[], None] | None:
        """Capture what `launch` queues as one graph, and return the function that replays it.

        Returns None if the device has no graphs. Raises RuntimeError if the capture fails.
        """
        if (graph_class := getattr(self.module, f"{self.type.upper()}Graph", None)) is None:
            return None
        graph = graph_class()
        usual_stream = self.module.current_stream()
        try:
            with self.module.graph(graph):
                launch()
        finally:
            self.module.set_stream(usual_stream)  # a capture that fails leaves its own stream current
        graph.replay()
        return graph.replay

    def random_state(self) -> list[torch.Tensor]:
        states = super().random_state()
        if (own := self._try_call("get_rng_state")) is not None:
            states.append(own)
        return states

    def is_usable(self) -> bool:
        """Return whether it still runs calls. After a device-side assert, CUDA fails for the rest of the process."""
        try:
            if self.wait is not None:
                self.wait()
        except RuntimeError:
            return False
        return True


def _cudnn() -> dict[str, Any]:
    """Return cuDNN's version or, where another copy on the library path does not suit torch, what is wrong."""
    try:
        return {"cudnn": torch.backends.cudnn.version()}
    except RuntimeError as error:
        return {"cudnn": None, "cudnn_problem": missing_from_machine(str(error)) or "cuDNN does not load"}


def has_lost_a_device() -> bool:
    """Return whether an accelerator of this worker has faulted, after which the process can never use it again."""
    return not all(device.is_usable() for device in _in_use)


def warm_up(name: str, seconds: float) -> None:
    """Keep the named device busy for so many seconds, if it is an accelerator."""
    if isinstance(device := device_for(name), Accelerator):
        device.keep_busy(seconds)


def hide_gpus() -> None:
    """Keep this process off the GPUs. Autograd's first backward would otherwise start the driver for each of them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@cache
def device_for(name: str) -> Device:
    """Return the one `Device` for a name such as "cpu" or "cuda:1"."""
    return Device(name) if name == "cpu" else Accelerator(name)


def accelerator_id(name: str) -> str | None:
    """Return an accelerator's UUID, or its name if it has none. None for the CPU.

    Unlike an index, a UUID does not depend on which of the machine's accelerators a process can see.
    """
    device = device_for(name)
    if not isinstance(device, Accelerator):
        return None
    return str(getattr(device._try_call("get_device_properties", device.index), "uuid", name))


def accelerators() -> tuple[str, ...]:
    """Return the names of all accelerators that torch can use here, such as ("cuda", "cuda:1")."""
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        return ()
    count = getattr(torch, device.type).device_count()
    return tuple(f"{device.type}:{index}" if index else device.type for index in range(count))


def choose_device(name: str | None) -> str:
    """Check that the named device exists, and return its name. For None, choose the GPU if there is one."""
    if name is None:
        return next((kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available()), "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", name, _DEVICE_TYPES) from None
    module = getattr(torch, device.type, None)
    if module is None or not getattr(module, "is_available", lambda: True)():
        raise UsageError(f"there is no {device.type} device for torch {torch.__version__} here; try --ctx cpu")
    count = getattr(module, "device_count", lambda: 1)()
    if (device.index or 0) >= count:
        raise UsageError(f"there is no {name}: this machine has {count} {device.type} device(s), counted from 0")
    return name
