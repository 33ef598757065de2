"""What runs inside a Dask worker: a pool of our own workers, kept for as long as a run lasts."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import queue
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.measure import schedule
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.jobs import Job, Measurement, SideRecord
from benchmark.measure.plan import Plan
from benchmark.process.messages import ResolvedSettings, UserObjects
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply, Request

_IDLE_SECONDS = 600  # after which the program that opened a pool is taken to be gone
_GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)


class Closed(Exception):
    """The pool is no longer there."""


class Hardware(NamedTuple):
    """Dask workers that are equal in this have the same hardware before them."""

    machine: str
    visible_gpus: tuple[str | None, ...]
    version: str


class Payload(NamedTuple):
    objects: UserObjects
    files: PackedFiles


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def hardware() -> Hardware:
    """Containers on one host share its boot id, as they share its caches and memory."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    name = os.environ.get("OPPERF_MACHINE") or (
        boot.read_text() if boot.exists() else f"{socket.gethostname()} {uuid.getnode()}"
    )
    return Hardware(_digest(name), tuple(map(os.environ.get, _GPU_VARIABLES)), VERSION)


_POOLS: dict[str, RemotePool] = {}


def visit(name: str, payload: Payload | None, method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a method of `RemotePool`. The first visit brings the payload."""
    if payload is not None and name not in _POOLS:
        _POOLS[name] = RemotePool(name, payload)
    if (pool := _POOLS.get(name)) is None:
        raise Closed
    return pool.ask(partial(method, pool, *arguments))


def leave(run: str) -> None:
    for name, pool in list(_POOLS.items()):
        if name.startswith(run):
            pool.close()


class RemotePool:
    """It has a thread of its own, because the processes that a thread starts end with that thread."""

    def __init__(self, name: str, payload: Payload) -> None:
        self._name, self._files, self._pool = name, payload.files, Pool(payload.objects)
        self._folder = tempfile.TemporaryDirectory(prefix="opperf-")
        self._files.unpack(Path(self._folder.name))
        self._machine, self._unset = hardware().machine, _set_by_dask()
        self._after_round: schedule.AfterRound | None = None
        self._requests: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._closed, self._closing = False, threading.Lock()
        threading.Thread(target=self._serve, name="opperf", daemon=True).start()

    def ask(self, work: Callable[[], Any]) -> Any:
        answer: Future[Any] = Future()
        with self._closing:
            self._check_open()
            self._requests.put((answer, work))
        return answer.result()

    def close(self) -> None:
        """A measurement in progress stops at the end of its round."""
        with self._closing:
            self._closed = True
            self._requests.put(None)

    def _check_open(self, *_: object) -> None:
        if self._closed:
            raise Closed

    def _serve(self) -> None:
        with self._folder, self._pool:
            while (item := self._next_request()) is not None:
                answer, work = item
                try:
                    answer.set_result(work())
                except Exception as error:
                    answer.set_exception(error)
            _POOLS.pop(self._name, None)

    def _next_request(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        try:
            return self._requests.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            self.close()
            return self._requests.get()

    def _here(self, launch: Launch) -> Launch:
        return replace(self._files.unpacked(launch, Path(self._folder.name)), unset=self._unset)

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        with _locked(self._machine, shared=True):
            return self._pool.query(self._here(launch), request)

    def resolve_settings(self, asked: Sequence[tuple[Launch, Settings]]) -> list[ResolvedSettings]:
        with _locked(self._machine, shared=True):
            self._pool.start(self._here(launch) for launch, _ in asked)
            found = [self._pool.resolve_settings(self._here(launch), settings) for launch, settings in asked]
        return [one._replace(gpu=one.gpu and _digest(one.gpu)) for one in found]

    def measure(
        self, measurements: list[Measurement], gpus: Sequence[str], plan: Plan, after_round: schedule.AfterRound | None
    ) -> list[Measurement]:
        """Fills in blank measurements. Without `gpus` they have the whole machine."""
        jobs = [self._moved(blank.job, blank.sides) for blank in measurements]
        with contextlib.ExitStack() as held:
            held.enter_context(_locked(self._machine, shared=bool(gpus)))
            for gpu in sorted(gpus):
                held.enter_context(_locked(f"{self._machine}-{gpu}"))
            held.callback(self._pool.retire_workers)
            self._check_open()
            self._after_round = self._after_round or after_round
            parts = schedule.measure(self._pool, jobs, plan, self._check_open, self._after_round)
            done = sorted({one.number: one for part in parts for one in part}.values(), key=lambda one: one.number)
        for one, blank in zip(done, measurements, strict=True):  # rows name the user's files, not our copies
            one.number, one.job = blank.number, replace(blank.job, apart=one.job.apart)
            for record, original in zip(one.sides, blank.sides, strict=True):
                record.side = original.side
        return done

    def _moved(self, job: Job, records: Sequence[SideRecord]) -> Job:
        folder = Path(self._folder.name)
        sides = [
            replace(side, subject=self._files.unpacked_case(side.subject, folder), launch=self._here(side.launch))
            for side in (record.side for record in records)
        ]
        return replace(job, sides=tuple(sides))


def _set_by_dask() -> tuple[str, ...]:
    """A nanny gives its worker one thread and another malloc threshold. Those must not pass for the machine's own."""
    import dask.config
    import distributed

    if not distributed.get_worker().nanny:
        return ()
    defaults = dask.config.get("distributed.nanny.pre-spawn-environ", None) or {}
    return tuple(name for name, value in defaults.items() if os.environ.get(name) == str(value))


@contextlib.contextmanager
def _locked(name: str, shared: bool = False) -> Iterator[None]:
    """Keeps out other runs on the same cluster, and a worker that was given up for lost but still measures."""
    path = os.path.join(tempfile.gettempdir(), f"opperf-{name}.lock")
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # it may be another user's
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
