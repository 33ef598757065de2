"""The slice timer. Clocks count nanoseconds and are passed in. The garbage collector stays on, as in a program."""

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
from benchmark.measure.worker.reference import cycles_us, reference_us
from benchmark.process.messages import SingleTimes, SliceOrder, Timing
from benchmark.process.worker import heap, host, switches
from benchmark.process.worker.devices import Device

_MOST_SLICES = 12  # of a visit; a shared cache takes a dozen passes to hold a few megabytes
_STILL_WARMING = 0.96  # of the quickest slice before
# A cache warms in steps, with level stretches of a few calls between them. A slice of fewer calls than this can lie
# wholly on one. A slice that is longer than _LONGEST_WARMING_US has more data than any cache holds.
_LEVEL_CALLS = 3
_LONGEST_WARMING_US = 2000
_REST_SECONDS, _LOOK_NS = 0.25, 10**5  # Intel's OpenMP spins for 0.2 s
_RECOVERY_NS, _ALIKE, _SELF_INFLICTED = 25 * 10**5, 1.05, 1.4  # a shared core is slower still
_ALL_CORES = 0.9  # a call that uses this much of the machine has only its own threads to wait for


@dataclass
class Workload:
    """One pass of a subject, ready to be called any number of times."""

    function: Callable[..., Any]
    loop: Loop
    frames: list[Frame]  # the arguments of successive calls
    device: Device
    mode: Callable[[], Any] = contextlib.nullcontext
    restore: Callable[[], None] | None = None  # makes `frames` fit for use again, after each has been used once
    turns: int = 1  # the calls of one rotation
    cold: bool = False
    clock: Clock = time.perf_counter_ns
    position: int = 0  # of the next frame
    maps_blocks: bool = False  # a call allocates 32 MB or more at once
    rotates_inputs: bool = False  # `frames` hold several sets of inputs

    def bursts(self, calls: int, singly: bool = False) -> Iterator[Iterable[Frame]]:
        """Splits `calls` into runs of calls with nothing between them, and does the untimed work before each."""
        heap.HEAP.prepare_for(self.maps_blocks)
        count, singly = len(self.frames), singly or self.cold
        if self.restore is None and not singly:
            yield itertools.repeat(self.frames[0], calls) if count == 1 else self._cycle(calls)
            return
        while calls:
            start = self.position
            if self.restore is not None and start == 0:
                self.restore()
            size = 1 if singly else min(calls, count - start)
            self.position, calls = (start + size) % count, calls - size
            if self.cold:
                self.device.flush_cache()
            yield self.frames[start : start + size]

    def _cycle(self, calls: int) -> list[Frame]:
        start, self.position = self.position, (self.position + calls) % len(self.frames)
        return list(itertools.islice(itertools.cycle(self.frames), start, start + calls))

    def _time(self, burst: Iterable[Frame]) -> float:
        if self.device.wait is not None:
            self.device.wait()
        return self.loop(burst, self.clock, self.device.timed_wait)

    @cached_property
    def _overhead(self) -> float:
        """Of reading the clock twice and waiting for the device."""
        return statistics.median(self._time(()) for _ in range(15))

    @property
    def wait_us(self) -> float:
        """What it costs to wait for the device at the end of a slice. It is taken off each time."""
        return self._overhead / 1000 if self.device.wait else 0.0

    def _times_us(self, calls: int, singly: bool) -> list[float]:
        overhead = self._overhead
        with self.mode():
            return [max(self._time(burst) - overhead, 0) / 1000 for burst in self.bursts(calls, singly)]

    def time(self, calls: int) -> float:
        """The time of all the calls, in microseconds."""
        return sum(self._times_us(calls, singly=False))

    def time_returning_memory(self, calls: int) -> float:
        """Return the time of calls after each of which glibc returns the freed pages, with the time of that."""
        heap.return_pages()
        return sum(self.time(1) + heap.timed_return_ns() / 1000 for _ in range(calls))

    def time_singly(self, calls: int, untimed: int = 0) -> SingleTimes:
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
        """The result of the first frame."""
        return self.timed_call()[0]

    def timed_call(self) -> tuple[Any, float]:
        """With its time in microseconds."""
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

    waited, busy, start = host.waiting_ns(), busy_ns(), time.perf_counter_ns()

    def share() -> float:
        passed, used = max(time.perf_counter_ns() - start, 1), busy_ns() - busy
        if accelerators:
            return max(min(host.waiting_ns() - waited, passed - used), 0) / passed
        has_all_cores = used >= _ALL_CORES * (host.usable_cores() or 1) * passed
        return 0.0 if has_all_cores else (host.waiting_ns() - waited) / passed

    return share


def time_slices(
    turns: Sequence[tuple[Workload, SliceOrder]], reference: Callable[[], float] = reference_us
) -> list[Timing]:
    """One slice a turn, each with the mean time of the reference workload before and after it."""
    timings = []
    # Threads that have been paused often wake on one core, and take milliseconds to part. That is no other work.
    if turns and (waking := (turns[0][1].untimed + 1) // 2):
        workload, turn = turns[0]
        workload.time(waking)
        turns = [(workload, turn._replace(untimed=turn.untimed - waking)), *turns[1:]]
    pages, first_faults = host.resident_pages(), host.page_faults()
    cycles, waiting, before = cycles_us(), waiting_from_now(*(workload.device for workload, _ in turns)), reference()
    for workload, turn in turns:
        faults = host.page_faults()  # not between the two: after a system call, a long path runs slowly for a while
        if turn.untimed:
            workload.time(turn.untimed)
        time_us = workload.time_returning_memory(turn.calls) if turn.returns_memory else workload.time(turn.calls)
        faults = round((host.page_faults() - faults) * turn.calls / (turn.calls + turn.untimed))
        switches.restore()
        after = reference()
        timings.append(Timing(time_us, (before + after) / 2, faults))
        before = after
    cycles, share = min(cycles, cycles_us()), waiting()
    kept_share = min(max(host.resident_pages() - pages, 0) / max(host.page_faults() - first_faults, 1), 1)
    return [
        timing._replace(
            waiting=share,
            cycles_us=0 if workload.device.wait else cycles,
            growth_faults=round(timing.page_faults * kept_share),
        )
        for timing, (workload, _) in zip(timings, turns, strict=True)
    ]


def time_cpu(workload: Workload, calls: int) -> tuple[float, float]:
    """The calls' CPU time, and their wall time or 0. Threads spin for a while after other work, so they rest first."""
    clocks, end = host.cpu_clocks(), time.perf_counter() + _REST_SECONDS

    def others_ns() -> int:
        return host.cpu_ns(clocks) - time.thread_time_ns()

    while torch.get_num_threads() > 1 and time.perf_counter() < end:
        before, until = others_ns(), time.perf_counter_ns() + _LOOK_NS
        while time.perf_counter_ns() < until:
            pass
        if others_ns() - before < _LOOK_NS / 2:
            break
    workload.time(min(calls, workload.turns) if calls > 1 else 0)  # wakes those that it uses
    clocks = host.cpu_clocks()
    waiting, start, used = waiting_from_now(workload.device), time.perf_counter_ns(), host.cpu_ns(clocks)
    wall_us = workload.time(calls)
    # With the untimed work, which is taken to keep as many cores busy.
    passed, used = time.perf_counter_ns() - start, host.cpu_ns(clocks) - used
    if waiting() >= CONTENDED:  # the wait may have been in that work, and it is in the wall time, which tells nothing
        return max(wall_us * used / max(passed, 1), min(used / 1000, wall_us)), 0
    return wall_us * used / max(passed, 1), wall_us


def visit(workload: Workload, calls: int, before_us: float, reference: Callable[[], float] = reference_us) -> Timing:
    """Time slices for as long as they get quicker, while the caches warm, and return the quickest.

    `before_us` is the reference workload's time just now.
    """

    def one_slice() -> tuple[float, int]:
        faults = host.page_faults()
        return workload.time(calls), host.page_faults() - faults

    cycles, slices = cycles_us(), [one_slice()]
    waiting = waiting_from_now()  # once the threads are awake
    patience = math.ceil(_LEVEL_CALLS / calls) if slices[0][0] < _LONGEST_WARMING_US else 1
    while len(slices) <= patience or (
        len(slices) < _MOST_SLICES and min(slices[-patience:])[0] < _STILL_WARMING * min(slices[:-patience])[0]
    ):
        slices.append(one_slice())
    time_us, faults = min(slices)
    cycles = min(cycles, cycles_us())
    share, after_us, end = waiting(), reference(), workload.clock() + _RECOVERY_NS
    # Wide vector instructions lower some cores' clocks for a moment. That is the call's own doing.
    while _ALIKE * before_us < after_us < _SELF_INFLICTED * before_us and workload.clock() < end:
        after_us = reference()
    return Timing(time_us, max(before_us, after_us), faults, share, cycles)
