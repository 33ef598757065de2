"""The timer: it makes the calls of a slice in a plain loop, and reads the clock only before and after them.

    wait for the device
    start = clock()
    for arguments in frames:
        the call
    wait for the device
    time = clock() - start - the same for a loop without calls

A *frame* is the arguments of one call, built beforehand. Some calls need untimed work between them, such as restoring
an input that they overwrite. Their slice is split into *bursts*, each one loop with that work before it.

Clocks count nanoseconds and are passed in, for tests. The garbage collector stays on, as in a program. Whatever is
added around a loop here changes what the caches hold, and so the time of short calls.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from benchmark.analysis.noise import CONTENDED
from benchmark.calls.worker.program import Clock, Frame, Loop
from benchmark.calls.worker.state import rewind_all
from benchmark.measure.worker.reference import cycles_us, reference_us
from benchmark.process.messages import SingleTimes, SliceOrder, Timing
from benchmark.process.worker import heap, host, switches
from benchmark.process.worker.devices import Device

_MOST_SLICES = 12  # of a visit; a shared cache takes a dozen passes to hold a few megabytes
_STILL_WARMING = 0.96  # a visit goes on while a slice takes less than this share of the fastest before
# A cache warms in steps, with level stretches of a few calls between them. A slice of fewer calls than this can lie
# wholly on one.
_LEVEL_CALLS = 3
_LONGEST_WARMING_US = 2000  # a longer slice has more data than any cache holds
_RECOVERY_NS = 25 * 10**5  # that a core gets after a visit, to return from a clock which the call itself has lowered
_RECOVERED_FACTOR = 1.05  # it has, once the reference workload is within this factor of its time before
_SELF_INFLICTED_FACTOR = 1.4  # no call lowers the clock by more; a shared core is slower still
_REST_SECONDS = 0.25  # that idle threads get to stop spinning; Intel's OpenMP spins for 0.2 s
_LOOK_NS = 10**5  # each look at whether they still spin lasts this long
_ALL_CORES_SHARE = 0.9  # a call that uses this much of the machine has only its own threads to wait for


@dataclass
class Workload:
    """One pass of a subject, ready to be called any number of times."""

    function: Callable[..., Any]  # makes one call, given a frame
    loop: Loop  # makes a call for each of some frames, and returns their time
    frames: list[Frame]  # the arguments of successive calls
    device: Device
    mode: Callable[[], Any] = contextlib.nullcontext  # entered around the calls, such as `torch.no_grad`
    restore: Callable[[], None] | None = None  # makes `frames` fit for use again, after each has been used once
    rotation_calls: int = 1  # the calls of one rotation
    cold: bool = False  # the caches are flushed before each call
    clock: Clock = time.perf_counter_ns
    position: int = 0  # of the next frame
    maps_blocks: bool = False  # a call allocates 32 MB or more at once
    rotates_inputs: bool = False  # `frames` hold several sets of inputs
    rewind: Callable[[], None] | None = None  # puts back the state that each call changes, such as a cache

    def bursts(self, calls: int, singly: bool = False) -> Iterator[Iterable[Frame]]:
        """Yield the frames of so many calls in bursts, and do the untimed work before each.

        With `singly`, each burst is one call.
        """
        heap.HEAP.prepare_for(self.maps_blocks)
        count = len(self.frames)
        singly = singly or self.cold or self.rewind is not None
        if self.restore is None and not singly:
            yield itertools.repeat(self.frames[0], calls) if count == 1 else self._next_frames(calls)
            return
        while calls:
            start = self.position
            if self.restore is not None and start == 0:
                self.restore()
            size = 1 if singly else min(calls, count - start)
            self.position = (start + size) % count
            calls -= size
            if self.rewind is not None:
                self.rewind()
            if self.cold:
                self.device.flush_cache()
            yield self.frames[start : start + size]
        if self.rewind is not None:  # for another side that reads the same state
            self.rewind()

    def _next_frames(self, calls: int) -> list[Frame]:
        """Return the frames of the next calls, starting over at the end, and move on by as many."""
        start = self.position
        self.position = (start + calls) % len(self.frames)
        return list(itertools.islice(itertools.cycle(self.frames), start, start + calls))

    def _time_burst_ns(self, burst: Iterable[Frame]) -> float:
        """Time the calls of one burst, with the overhead of the timing itself."""
        if self.device.wait is not None:
            self.device.wait()
        return self.loop(burst, self.clock, self.device.timed_wait)

    @cached_property
    def _overhead_ns(self) -> float:
        """The time of a loop without calls: reading the clock twice, and waiting for the device."""
        return statistics.median(self._time_burst_ns(()) for _ in range(15))

    @property
    def wait_us(self) -> float:
        """What it costs to wait for the device at the end of a slice. It is taken off each time."""
        return self._overhead_ns / 1000 if self.device.wait else 0.0

    def _times_us(self, calls: int, singly: bool) -> list[float]:
        """Make so many calls, and return the time of each burst without the timing's overhead."""
        overhead_ns = self._overhead_ns
        with self.mode():
            return [max(self._time_burst_ns(burst) - overhead_ns, 0) / 1000 for burst in self.bursts(calls, singly)]

    def time(self, calls: int) -> float:
        """Make so many calls, and return the time of all of them in microseconds."""
        return sum(self._times_us(calls, singly=False))

    def time_returning_memory(self, calls: int) -> float:
        """Time calls after each of which glibc returns the freed pages to the kernel. That counts as their time too."""
        heap.return_pages()
        return sum(self.time(1) + heap.timed_return_ns() / 1000 for _ in range(calls))

    def time_singly(self, calls: int, untimed: int = 0) -> SingleTimes:
        """Time so many calls one by one, after `untimed` others."""
        self._times_us(untimed, singly=True)
        waiting = waiting_from_now(self.device)
        return SingleTimes(self._times_us(calls, singly=True), waiting())

    def next_call(self) -> tuple[Any, float]:
        """Call the next frame under the caller's mode, and return its result and its time in microseconds."""
        wait = self.device.wait or (lambda: None)
        (frame,) = next(self.bursts(1, singly=True))
        wait()
        start = self.clock()
        result = self.function(*frame)
        wait()
        return result, (self.clock() - start) / 1000

    def call(self) -> Any:
        """Call the first frame, and return its result."""
        return self.timed_call()[0]

    def timed_call(self) -> tuple[Any, float]:
        """Call the first frame, and return its result and its time in microseconds.

        The result may be a view of the call's state, so that state stays as it is until the next call of any side.
        """
        rewind_all()
        self.position = 0
        with self.mode():
            result, time_us = self.next_call()
        switches.restore()
        return result, time_us


def waiting_from_now(*devices: Device) -> Callable[[], float]:
    """Return a function that gives the share of the time since now in which threads have waited for other work.

    On an accelerator, backward runs on a thread of autograd's, and the two threads wait for each other's core at every
    hand-off. So only time counts there in which none of the process's threads ran or waited for the device.
    """
    accelerators = {device for device in devices if device.type != "cpu"}

    def busy_ns() -> int:
        return time.process_time_ns() + sum(device.waited_ns for device in accelerators)

    waited = host.waiting_ns()
    busy = busy_ns()
    start = time.perf_counter_ns()

    def share() -> float:
        passed = max(time.perf_counter_ns() - start, 1)
        used = busy_ns() - busy
        if accelerators:
            return max(min(host.waiting_ns() - waited, passed - used), 0) / passed
        has_all_cores = used >= _ALL_CORES_SHARE * (host.usable_cores() or 1) * passed
        return 0.0 if has_all_cores else (host.waiting_ns() - waited) / passed

    return share


def time_slices(
    slices: Sequence[tuple[Workload, SliceOrder]], reference: Callable[[], float] = reference_us
) -> list[Timing]:
    """Time these slices one after another, and return a timing for each.

    Each has the mean time of the reference workload before and after it. The clock and the time spent waiting for a
    core are read once for all of them.
    """
    timings = []
    # Threads that have been paused often wake on one core, and take milliseconds to part. That is no other work.
    # So half of the first untimed calls are made before their waiting is watched.
    if slices and (waking := (slices[0][1].untimed + 1) // 2):
        workload, order = slices[0]
        workload.time(waking)
        slices = [(workload, order._replace(untimed=order.untimed - waking)), *slices[1:]]
    pages = host.resident_pages()
    first_faults = host.page_faults()
    cycles = cycles_us()
    waiting = waiting_from_now(*(workload.device for workload, _ in slices))
    before = reference()
    for workload, order in slices:
        # This is read before the untimed calls: after a system call, a long path runs slowly for a while.
        faults = host.page_faults()
        if order.untimed:
            workload.time(order.untimed)
        time_us = workload.time_returning_memory(order.calls) if order.returns_memory else workload.time(order.calls)
        faults = round((host.page_faults() - faults) * order.calls / (order.calls + order.untimed))
        switches.restore()
        after = reference()
        timings.append(Timing(time_us, (before + after) / 2, faults))
        before = after
    cycles = min(cycles, cycles_us())
    waiting_share = waiting()
    # Page faults whose pages the process has kept are those of a heap that grows.
    kept_share = min(max(host.resident_pages() - pages, 0) / max(host.page_faults() - first_faults, 1), 1)
    return [
        timing._replace(
            waiting=waiting_share,
            cycles_us=0 if workload.device.wait else cycles,
            growth_faults=round(timing.page_faults * kept_share),
        )
        for timing, (workload, _) in zip(timings, slices, strict=True)
    ]


def time_cpu(workload: Workload, calls: int) -> tuple[float, float]:
    """Return the CPU time of so many calls over all threads, and their elapsed time, in microseconds.

    The elapsed time is 0 if the threads had to wait for a core.
    """
    _let_threads_rest()
    workload.time(min(calls, workload.rotation_calls) if calls > 1 else 0)  # wakes the threads that it uses
    clocks = host.cpu_clocks()
    waiting = waiting_from_now(workload.device)
    start = time.perf_counter_ns()
    used = host.cpu_ns(clocks)
    wall_us = workload.time(calls)
    # These two include the calls' untimed work, which is taken to keep as many cores busy.
    passed = time.perf_counter_ns() - start
    used = host.cpu_ns(clocks) - used
    if waiting() >= CONTENDED:  # the wait may have been in that work, and it is in the wall time, which tells nothing
        return max(wall_us * used / max(passed, 1), min(used / 1000, wall_us)), 0
    return wall_us * used / max(passed, 1), wall_us


def _let_threads_rest() -> None:
    """Wait until the process's other threads stop spinning after earlier work, which would count as CPU time."""
    clocks = host.cpu_clocks()
    end = time.perf_counter() + _REST_SECONDS

    def others_ns() -> int:
        return host.cpu_ns(clocks) - time.thread_time_ns()

    while torch.get_num_threads() > 1 and time.perf_counter() < end:
        before = others_ns()
        until = time.perf_counter_ns() + _LOOK_NS
        while time.perf_counter_ns() < until:
            pass
        if others_ns() - before < _LOOK_NS / 2:
            break


def visit(workload: Workload, calls: int, before_us: float, reference: Callable[[], float] = reference_us) -> Timing:
    """Time slices for as long as they get faster, while the caches warm, and return the fastest.

    `before_us` is the reference workload's time just now.
    """

    def time_slice() -> tuple[float, int]:
        faults = host.page_faults()
        return workload.time(calls), host.page_faults() - faults

    cycles = cycles_us()
    slices = [time_slice()]
    waiting = waiting_from_now()  # once the threads are awake
    # The visit ends once this many slices in a row have not beaten those before.
    patience = math.ceil(_LEVEL_CALLS / calls) if slices[0][0] < _LONGEST_WARMING_US else 1
    while len(slices) <= patience or (
        len(slices) < _MOST_SLICES and min(slices[-patience:])[0] < _STILL_WARMING * min(slices[:-patience])[0]
    ):
        slices.append(time_slice())
    time_us, faults = min(slices)
    cycles = min(cycles, cycles_us())
    waiting_share = waiting()
    after_us = reference()
    end = workload.clock() + _RECOVERY_NS
    # Wide vector instructions lower some cores' clocks for a moment. That is the call's own doing.
    while _RECOVERED_FACTOR * before_us < after_us < _SELF_INFLICTED_FACTOR * before_us and workload.clock() < end:
        after_us = reference()
    return Timing(time_us, max(before_us, after_us), faults, waiting_share, cycles)
