"""The workers of a run. Only one runs at a time: the others are stopped, so their threads cannot spin beside it."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from benchmark.base.errors import UsageError
from benchmark.base.secrets import secrets_among, without_secrets
from benchmark.base.settings import Launch, Settings
from benchmark.process import kept_servers, nvml
from benchmark.process.cores import fewer_threads, free_cores
from benchmark.process.messages import ResolvedSettings, Sources, UserObjects
from benchmark.process.processes import START_SECONDS, ForkServer, RequestFailed, Worker, libraries
from benchmark.process.requests import (
    ApplySettings,
    EndTests,
    ListSources,
    Load,
    Reply,
    Request,
    ResolveSettings,
    StartTests,
    TimePageFault,
    WarmUpDevice,
)

_PLANNER = "planner"
_CLEANING_SECONDS = 60  # for the fixtures of a session of pytest
_WARMING_SECONDS = 0.1  # between two readings of a GPU's clock
_MOST_WARMINGS = 10


def _has_started_cuda() -> bool:
    """Return whether this process has a context on a GPU, as a notebook has that made its tensors there."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized()


def fit_to_publish(launch: Launch, reason: str) -> str:
    """Return a worker's message without secrets, and without the passing place of its checkout."""
    if launch.tree and launch.tree.is_checkout:
        reason = reason.replace(launch.tree.root + os.sep, "")
    return without_secrets(reason, secrets_among(os.environ, dict(launch.env)))


class Pool:
    clock = staticmethod(time.monotonic)  # all of the scheduler's time
    sleep = staticmethod(time.sleep)
    is_in_callers_process = False

    def __init__(self, objects: UserObjects | None = None, warn: Callable[[str], None] = lambda message: None) -> None:
        self._objects, self._warn = objects or UserObjects(), warn
        self._free: dict[int, int] = {}
        self._lowered: set[Hashable] = set()
        self._servers: dict[Launch, list[ForkServer]] = {}
        self.on_one_core = False  # see `affinity`
        self.layout = 0  # which of a launch's servers gives the next workers
        self._workers: dict[Hashable, Worker] = {}
        self._running: Worker | None = None
        self._imports: dict[Launch, dict[str, None]] = {}
        self._environments: dict[tuple[Launch, Hashable], dict[str, Any]] = {}
        self._heap_is_controlled: set[tuple[Launch, Hashable]] = set()
        self._page_fault_us: dict[tuple[Launch, Hashable], float | None] = {}
        self._gpus: dict[tuple[Launch, str | None], str | None] = {}
        self._warm_mhz: dict[str | None, int] = {}  # of each GPU under load
        self._has_accelerator = False
        self._running_tests: list[Worker] = []
        self.sources: dict[Launch, Sources] = {}  # of each launch that has a source tree
        self.loading_seconds = 0.0  # that the latest worker took to load the user's code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        # Any other error may have cut a server's reply short, and torch's modules can spoil a GPU for later forks.
        may_keep = kind in (None, UsageError) and not (self._has_accelerator and any(self._imports.values()))
        if may_keep and kept_servers.are_wanted(Launch()):
            self.retire_workers()
            kept_servers.keep(self._servers.pop(Launch(), []))
        self.retire_interpreters()

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        """Lets interpreters start side by side, so many for each launch."""
        for launch in {one.interpreter for one in set(launches)}:
            if launch not in self._servers:
                self._servers[launch] = kept_servers.take() if kept_servers.are_wanted(launch) else []
            servers = self._servers[launch]
            servers += [ForkServer(launch) for _ in range(layouts - len(servers))]

    def _wait_for_servers(self) -> None:
        """Nothing is timed beside an import of torch."""
        for server in itertools.chain(*self._servers.values()):
            server.wait()

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        """Asks a question that involves no timing. Whatever goes wrong is wrong usage."""
        try:
            return self.request(self._worker((_PLANNER, launch), launch, None), request)
        except RequestFailed as refusal:
            raise UsageError(refusal.failure.reason) from None

    def resolve_settings(self, launch: Launch, settings: Settings) -> ResolvedSettings:
        """Threads that were not asked for are as many as there are cores free."""
        settled = self.query(launch, ResolveSettings(settings))
        threads = settled.settings.threads or 1
        if threads > 1 and settled.settings.device == "cpu" and (free := self._free_cores(threads)) < threads:
            if settings.threads is None:
                settled = self.query(launch, ResolveSettings(replace(settings, threads=max(free, 1))))
                self._lowered.add(settled.settings.of_process)
                self._warn(fewer_threads(max(free, 1), threads))
            else:
                self._warn(f"Other work leaves too few cores for {threads} threads. Stop it, or lower --threads.")
        if (settled.settings.threads or 1) > max(quota := settled.environment.get("cpu_quota", threads), 1):
            self._warn(f"A quota of {quota:g} cores will pause {threads} threads again and again. Lower --threads.")
        if problem := (settled.environment.get("gpu") or {}).get("cudnn_problem"):
            self._warn(f"Calls that need cuDNN will be skipped: {problem}.")
        self._gpus[launch, settled.settings.device] = settled.gpu
        self._has_accelerator |= bool(settled.accelerators) or settled.settings.device != "cpu"
        self._environments[launch, settled.settings.of_process] = settled.environment
        if settled.controls_heap and not launch.leaves_heap_alone:
            self._heap_is_controlled.add((launch, settled.settings.of_process))
        return settled

    def _free_cores(self, wanted: int) -> int:
        if wanted not in self._free:
            self._wait_for_servers()
            self._free[wanted] = free_cores(wanted)
        return self._free[wanted]

    def environment(self, launch: Launch, settings: Settings) -> dict[str, Any]:
        """Of settings that have been settled."""
        return self._environments[launch, settings.of_process]

    def controls_heap(self, launch: Launch, settings: Settings) -> bool:
        """Return whether a worker can keep one case's use of the allocator from changing the next one's time."""
        return (launch, settings.of_process) in self._heap_is_controlled

    def page_fault_us(self, launch: Launch, settings: Settings, limit_us: float) -> float | None:
        """Return what one page fault costs an operator. It is measured once, in a worker of its own."""
        if (key := (launch, settings.of_process)) not in self._page_fault_us:
            self._page_fault_us[key] = None
            with contextlib.suppress(RequestFailed, UsageError):
                worker = self.worker(launch, replace(settings, device="cpu"), group="page faults")
                self._page_fault_us[key] = self.request(worker, TimePageFault(limit_us))
                worker.close()
        return self._page_fault_us[key]

    def has_fewer_threads(self, settings: Settings) -> bool:
        """Than it would have been settled with, but for other work."""
        return settings.of_process in self._lowered

    def gpu_state(self, launch: Launch, settings: Settings) -> nvml.GpuState | None:
        """Just now. None for any but an NVIDIA GPU."""
        if (uuid := self._gpus.get((launch, settings.device))) is None:
            return None
        pids = [worker.pid for worker in self._workers.values() if worker.alive and worker.device == settings.device]
        state = nvml.state_of(uuid, {*pids, *([os.getpid()] if _has_started_cuda() else [])})
        return state and state.beside(self._warm_mhz.get(uuid))

    def warm_up_gpu(self, worker: Worker, launch: Launch, settings: Settings) -> None:
        """Keep an NVIDIA GPU busy until its clock stops rising, unless it is already as high as it was then."""
        state, uuid = self.gpu_state(launch, settings), self._gpus.get((launch, settings.device))
        if state is None or not (mhz := state.sm_mhz) or mhz >= self._warm_mhz.get(uuid, state.most_sm_mhz or 0):
            return
        for _ in range(_MOST_WARMINGS):
            self.request(worker, WarmUpDevice(str(settings.device), _WARMING_SECONDS))
            state = self.gpu_state(launch, settings)
            before, mhz = mhz, (state and state.sm_mhz) or 0
            if mhz <= before or mhz >= self._warm_mhz.get(uuid, math.inf):
                break
        self._warm_mhz.setdefault(uuid, mhz)

    def worker(self, launch: Launch, settings: Settings, group: Hashable = 0) -> Worker:
        """The worker for these settings. Callers that differ in `group` get different processes."""
        return self._worker((launch, settings.of_process, group), launch, settings)

    def _worker(self, key: Hashable, launch: Launch, settings: Settings | None) -> Worker:
        if key in self._workers and self._workers[key].alive:
            return self._workers[key]
        self.start([launch])
        # Some of torch's modules touch the GPU's driver as they load, after which a fork could not use it.
        known = self._imports.get(replace(launch.interpreter, in_callgrind=False), ())
        modules = [] if self._has_accelerator and not launch.in_callgrind else list(known)
        servers = self._servers[launch.interpreter]
        if settings is not None:
            self._wait_for_servers()
        self._workers[key] = worker = servers[self.layout % len(servers)].worker(modules)
        worker.censor = partial(fit_to_publish, launch)
        objects = self._objects if launch.python is None else replace(self._objects, path=())
        folder = launch.folder or os.getcwd()
        start = self.clock()
        try:
            self.request(worker, Load(launch.load, objects, libraries(launch.preload), folder, launch.tree))
            if settings is not None:
                self.request(worker, ApplySettings(settings, launch.leaves_heap_alone))
                worker.device = settings.device
            if launch.tests:
                self.request(
                    worker, StartTests(launch.tests, launch.tree.root if launch.tree and launch.folder else None)
                )
                self._running_tests.append(worker)
        except RequestFailed as refusal:
            raise UsageError(refusal.failure.reason) from None
        finally:
            self.note_sources(launch, worker)
        self.loading_seconds = self.clock() - start
        return worker

    def request(self, worker: Worker, request: Request[Reply], seconds: float = START_SECONDS) -> Reply:
        """Raises Refused."""
        if worker is not self._running:
            if self._running is not None:
                self._running.signal(signal.SIGSTOP)
            worker.signal(signal.SIGCONT)
            self._running = worker
        return worker.request(request, seconds, self.on_one_core)

    def note_sources(self, launch: Launch, worker: Worker) -> None:
        if launch.tree and worker.alive and not worker.is_answering:
            with contextlib.suppress(RequestFailed):
                self.sources[launch] = self.sources.get(launch, Sources()).joined(self.request(worker, ListSources()))

    def note_imports(self, launch: Launch, modules: Iterable[str]) -> None:
        self._imports.setdefault(launch.interpreter, {}).update(dict.fromkeys(modules))

    def retire_group(self, group: Hashable) -> None:
        """End the workers that were asked for with this `group`."""
        for key in [key for key in self._workers if isinstance(key, tuple) and key[2:] == (group,)]:
            self._workers.pop(key).close()

    def retire_workers(self) -> None:
        try:
            while self._running_tests:
                if (worker := self._running_tests.pop()).alive and not worker.is_answering:
                    with contextlib.suppress(RequestFailed):
                        self.request(worker, EndTests(), _CLEANING_SECONDS)
        finally:
            while self._workers:
                self._workers.popitem()[1].close()

    def retire_interpreters(self) -> None:
        """Forks share their server's memory layout; the next workers will not."""
        try:
            self.retire_workers()
        finally:
            while self._servers:
                for server in self._servers.popitem()[1]:
                    server.close()
