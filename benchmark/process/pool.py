"""The pool, which starts the workers of a run and sends them requests.

There is one worker for each launch (which Python, environment and code) and each set of process-wide settings (such as
the device and the threads). Only one runs at a time: the others are stopped with SIGSTOP, so that their threads cannot
spin beside it. Typical use:

    with Pool() as pool:
        settings = pool.resolve_settings(launch, settings).settings
        worker = pool.worker(launch, settings)
        reply = pool.request(worker, SomeRequest(...))
"""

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
from benchmark.process.cores import fewer_threads_warning, free_cores
from benchmark.process.messages import ResolvedSettings, Sources, UserObjects
from benchmark.process.processes import START_SECONDS, ForkServer, RequestFailed, Worker, preloaded_libraries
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

_FOR_QUERIES = "queries"  # in the key of the worker that serves `Pool.query`
_CLEANING_SECONDS = 60  # for the fixtures of a pytest session to clean up
_WARMING_SECONDS = 0.1  # between two readings of a GPU's clock
_MOST_WARMINGS = 10  # so a GPU gets a second at most to raise its clock


def _has_started_cuda() -> bool:
    """Return whether this process has a context on a GPU, as a notebook has that made its tensors there."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized()


def redact(launch: Launch, reason: str) -> str:
    """Return a worker's message without secrets, and without the temporary path of its checkout."""
    if launch.tree and launch.tree.is_checkout:
        reason = reason.replace(launch.tree.root + os.sep, "")
    return without_secrets(reason, secrets_among(os.environ, dict(launch.env)))


class Pool:
    """The fork servers and workers of one run. Leaving its `with` block ends them."""

    clock = staticmethod(time.monotonic)  # the scheduler reads the time and sleeps only here, so tests can fake both
    sleep = staticmethod(time.sleep)
    is_in_callers_process = False

    def __init__(self, objects: UserObjects | None = None, warn: Callable[[str], None] = lambda message: None) -> None:
        self._objects = objects or UserObjects()
        self._warn = warn
        self._free: dict[int, int] = {}  # how many cores were free, by how many were wanted
        self._lowered: set[Hashable] = set()  # the settings whose threads were reduced because of other work
        self._servers: dict[Launch, list[ForkServer]] = {}
        self.on_one_core = False  # keep the parent and the running worker on one core; see `affinity`
        self.layout = 0  # which of a launch's fork servers, each with its own memory layout, gives the next workers
        self._workers: dict[Hashable, Worker] = {}
        self._running: Worker | None = None  # the one worker that is not stopped
        self._imports: dict[Launch, dict[str, None]] = {}  # modules for each fork server to import before it forks
        self._environments: dict[tuple[Launch, Hashable], dict[str, Any]] = {}
        self._heap_is_controlled: set[tuple[Launch, Hashable]] = set()
        self._page_fault_us: dict[tuple[Launch, Hashable], float | None] = {}
        self._gpus: dict[tuple[Launch, str | None], str | None] = {}  # the UUID for each launch and device
        self._warm_mhz: dict[str | None, int] = {}  # the clock of each GPU under load, by UUID
        self._has_accelerator = False
        self._running_tests: list[Worker] = []  # the workers that have a pytest session
        self.sources: dict[Launch, Sources] = {}  # of each launch that has a source tree
        self.loading_seconds = 0.0  # how long the latest worker took to load the user's code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        # Any other error may have cut a server's reply short. And a server that has imported more of torch may have
        # touched the GPU's driver, after which its forks cannot use the GPU.
        may_keep = kind in (None, UsageError) and not (self._has_accelerator and any(self._imports.values()))
        if may_keep and kept_servers.are_wanted(Launch()):
            self.retire_workers()
            kept_servers.keep(self._servers.pop(Launch(), []))
        self.retire_interpreters()

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        """Start `layouts` fork servers for each launch, without waiting, so that they import torch side by side."""
        for interpreter in {launch.interpreter for launch in launches}:
            if interpreter not in self._servers:
                self._servers[interpreter] = kept_servers.take() if kept_servers.are_wanted(interpreter) else []
            servers = self._servers[interpreter]
            servers += [ForkServer(interpreter) for _ in range(layouts - len(servers))]

    def _wait_for_servers(self) -> None:
        """Wait until every fork server has imported torch, so that nothing is timed beside an import."""
        for server in itertools.chain(*self._servers.values()):
            server.wait()

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        """Send a request that involves no timing to a worker kept for those, and return its reply.

        Any failure is raised as a `UsageError`.
        """
        try:
            return self.request(self._worker((_FOR_QUERIES, launch), launch, None), request)
        except RequestFailed as refusal:
            raise UsageError(refusal.failure.reason) from None

    def resolve_settings(self, launch: Launch, settings: Settings) -> ResolvedSettings:
        """Check the settings, fill in the machine's defaults, and warn of what will distort or prevent timing.

        Call this before `worker`, `environment` or any other method that takes settings.
        """
        resolved = self.query(launch, ResolveSettings(settings))
        wanted_threads = resolved.settings.threads or 1
        if wanted_threads > 1 and resolved.settings.device == "cpu":
            resolved = self._fit_to_free_cores(launch, settings, resolved)
        quota = resolved.environment.get("cpu_quota", wanted_threads)
        if (resolved.settings.threads or 1) > max(quota, 1):
            self._warn(
                f"This process's CPU quota of {quota:g} cores will pause {wanted_threads} threads again and again,"
                " which distorts their times. Lower --threads."
            )
        if problem := (resolved.environment.get("gpu") or {}).get("cudnn_problem"):
            self._warn(f"Calls that need cuDNN will be skipped: {problem}.")
        self._gpus[launch, resolved.settings.device] = resolved.gpu
        self._has_accelerator |= bool(resolved.accelerators) or resolved.settings.device != "cpu"
        self._environments[launch, resolved.settings.of_process] = resolved.environment
        if resolved.controls_heap and not launch.leaves_heap_alone:
            self._heap_is_controlled.add((launch, resolved.settings.of_process))
        return resolved

    def _fit_to_free_cores(self, launch: Launch, given: Settings, resolved: ResolvedSettings) -> ResolvedSettings:
        """Lower the default number of threads to the cores that are free. A number that the user gave stays."""
        threads = resolved.settings.threads or 1
        free = self._free_cores(threads)
        if free >= threads:
            return resolved
        if given.threads is not None:
            self._warn(f"Other work leaves too few cores for {threads} threads. Stop that work, or lower --threads.")
            return resolved
        lowered = self.query(launch, ResolveSettings(replace(given, threads=max(free, 1))))
        self._lowered.add(lowered.settings.of_process)
        self._warn(fewer_threads_warning(max(free, 1), threads))
        return lowered

    def _free_cores(self, wanted: int) -> int:
        """Return how many of the wanted cores other work leaves free. It is measured once for each number."""
        if wanted not in self._free:
            self._wait_for_servers()
            self._free[wanted] = free_cores(wanted)
        return self._free[wanted]

    def environment(self, launch: Launch, settings: Settings) -> dict[str, Any]:
        """Return the versions and hardware that `resolve_settings` found for these settings."""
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
        """Return whether `resolve_settings` lowered these settings' threads because other work was using the cores."""
        return settings.of_process in self._lowered

    def gpu_state(self, launch: Launch, settings: Settings) -> nvml.GpuState | None:
        """Return the GPU's present clocks, temperature and other users, or None for any device but an NVIDIA GPU."""
        if (uuid := self._gpus.get((launch, settings.device))) is None:
            return None
        pids = {worker.pid for worker in self._workers.values() if worker.alive and worker.device == settings.device}
        if _has_started_cuda():
            pids.add(os.getpid())
        state = nvml.read_state(uuid, pids)
        return state and state.noting_idleness(self._warm_mhz.get(uuid))

    def warm_up_gpu(self, worker: Worker, launch: Launch, settings: Settings) -> None:
        """Keep an NVIDIA GPU busy until its clock stops rising, unless the clock is already at its level under load."""
        state = self.gpu_state(launch, settings)
        uuid = self._gpus.get((launch, settings.device))
        if state is None or not (mhz := state.sm_mhz) or mhz >= self._warm_mhz.get(uuid, state.most_sm_mhz or 0):
            return
        for _ in range(_MOST_WARMINGS):
            self.request(worker, WarmUpDevice(str(settings.device), _WARMING_SECONDS))
            state = self.gpu_state(launch, settings)
            previous_mhz = mhz
            mhz = (state and state.sm_mhz) or 0
            if mhz <= previous_mhz or mhz >= self._warm_mhz.get(uuid, math.inf):
                break
        self._warm_mhz.setdefault(uuid, mhz)

    def worker(self, launch: Launch, settings: Settings, group: Hashable = 0) -> Worker:
        """Return the worker for these settings, and start it if need be. Each `group` gets a process of its own."""
        return self._worker((launch, settings.of_process, group), launch, settings)

    def plain_worker(self, launch: Launch) -> Worker:
        """End all workers, and return a fresh one that no settings were applied to, as a script expects to find it."""
        self.retire_workers()
        return self._worker((launch, None), launch, None)

    def _worker(self, key: Hashable, launch: Launch, settings: Settings | None) -> Worker:
        """Return the live worker under `key`, or start one. Without `settings` it only serves queries."""
        if key in self._workers and self._workers[key].alive:
            return self._workers[key]
        self.start([launch])
        if settings is not None:
            self._wait_for_servers()
        self._workers[key] = worker = self._fork(launch)
        start = self.clock()
        try:
            self._initialize(worker, launch, settings)
        except RequestFailed as refusal:
            raise UsageError(refusal.failure.reason) from None
        finally:
            self.note_sources(launch, worker)
        self.loading_seconds = self.clock() - start
        return worker

    def _fork(self, launch: Launch) -> Worker:
        """Get a fresh worker from the launch's current fork server."""
        # Some of torch's modules touch the GPU's driver as they load, after which a fork could not use it.
        known = self._imports.get(replace(launch.interpreter, in_callgrind=False), ())
        modules = [] if self._has_accelerator and not launch.in_callgrind else list(known)
        servers = self._servers[launch.interpreter]
        worker = servers[self.layout % len(servers)].worker(modules)
        worker.redact = partial(redact, launch)
        return worker

    def _initialize(self, worker: Worker, launch: Launch, settings: Settings | None) -> None:
        """Have a fresh worker load the user's code, apply the settings, and start the launch's pytest session."""
        objects = self._objects if launch.python is None else replace(self._objects, path=())
        folder = launch.folder or os.getcwd()
        self.request(worker, Load(launch.load, objects, preloaded_libraries(launch.preload), folder, launch.tree))
        if settings is not None:
            self.request(worker, ApplySettings(settings, launch.leaves_heap_alone))
            worker.device = settings.device
        if launch.tests:
            checkout = launch.tree.root if launch.tree and launch.folder else None
            self.request(worker, StartTests(launch.tests, checkout))
            self._running_tests.append(worker)

    def request(self, worker: Worker, request: Request[Reply], seconds: float = START_SECONDS) -> Reply:
        """Send a request to a worker and return its reply, while all other workers are stopped.

        Raises `RequestFailed` if the request fails, the worker dies, or no reply comes within `seconds`.
        """
        if worker is not self._running:
            if self._running is not None:
                self._running.signal(signal.SIGSTOP)
            worker.signal(signal.SIGCONT)
            self._running = worker
        return worker.request(request, seconds, self.on_one_core)

    def note_sources(self, launch: Launch, worker: Worker) -> None:
        """Add the files that the worker has imported to `sources`, if its launch has a source tree."""
        if launch.tree and worker.alive and not worker.is_answering:
            with contextlib.suppress(RequestFailed):
                self.sources[launch] = self.sources.get(launch, Sources()).joined(self.request(worker, ListSources()))

    def note_imports(self, launch: Launch, modules: Iterable[str]) -> None:
        """Have the launch's fork servers import these modules before they next fork, so that workers inherit them."""
        self._imports.setdefault(launch.interpreter, {}).update(dict.fromkeys(modules))

    def retire_group(self, group: Hashable) -> None:
        """End the workers that `worker` started for this group."""
        for key in [key for key in self._workers if isinstance(key, tuple) and key[2:] == (group,)]:
            self._workers.pop(key).close()

    def retire_workers(self) -> None:
        """End all workers, after letting their pytest sessions clean up. The fork servers stay."""
        try:
            while self._running_tests:
                if (worker := self._running_tests.pop()).alive and not worker.is_answering:
                    with contextlib.suppress(RequestFailed):
                        self.request(worker, EndTests(), _CLEANING_SECONDS)
        finally:
            while self._workers:
                self._workers.popitem()[1].close()

    def retire_interpreters(self) -> None:
        """End all workers and fork servers, so that the next workers get a new memory layout.

        Forks share their server's layout, which can make a call a little faster or slower in all of them.
        """
        try:
            self.retire_workers()
        finally:
            while self._servers:
                for server in self._servers.popitem()[1]:
                    server.close()
