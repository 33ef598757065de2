"""What runs inside a Dask worker: a pool of opperf's own workers, kept for as long as a run lasts."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.base.publishing import environment_id
from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.measure import schedule
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.plan import Plan
from benchmark.process.messages import ResolvedSettings, UserObjects
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply, Request

_IDLE_SECONDS = 600  # after which the program that opened a pool is taken to be gone
_GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)
_POOLS: dict[tuple[str, str], RemotePool] = {}  # by run and address, since Dask workers can share a process


class PoolClosed(Exception):
    """The run has no pool on this Dask worker any more."""


class Hardware(NamedTuple):
    """What a Dask worker can measure on. Of workers that are equal in this, a run needs only one."""

    machine: str
    visible_gpus: tuple[str | None, ...]
    version: str  # of opperf


@dataclass
class Machine:
    """A machine as one Dask worker sees it, with what the run's settings come to there."""

    name: str  # a hash, which is fit to publish
    settings: dict[tuple[Launch, Settings], ResolvedSettings] = field(default_factory=dict)

    @property
    def kind(self) -> tuple[str, ...]:
        """The ids of its environments, which like machines share."""
        return tuple(environment_id(resolved.environment) for resolved in self.settings.values())

    @property
    def gpus(self) -> set[str]:
        """The GPUs that it measures on, or none if it needs the whole machine."""
        gpus = [resolved.gpu for resolved in self.settings.values()]
        return set(filter(None, gpus)) if all(gpus) else set()

    def disturbs(self, other: Machine) -> bool:
        """Return whether the two must not measure at the same time."""
        have_own_gpus = self.gpus and other.gpus and self.gpus.isdisjoint(other.gpus)
        return self.name == other.name and not have_own_gpus

    def blank_measurement(self, job: Job, plan: Plan, number: int) -> Measurement:
        """Return a job's measurement before it begins, with this machine's name, settings and environment."""
        blank = Measurement.of(replace(job, machine=self.name), plan.passes, number)
        for record in blank.sides:
            side = record.side
            resolved = next(  # a case can bring a backend of its own, which changes no default
                resolved
                for (launch, settings), resolved in self.settings.items()
                if launch == side.launch and replace(settings, backend=side.settings.backend) == side.settings
            )
            record.side = replace(side, settings=replace(resolved.settings, backend=side.settings.backend))
            record.environment = resolved.environment
        return blank


def identify(dask_worker: Any) -> Hardware:
    """Return this Dask worker's hardware. Containers on one host share its boot id, as they share its caches."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    name = os.environ.get("OPPERF_MACHINE")
    if not name:
        name = boot_id.read_text() if boot_id.exists() else f"{socket.gethostname()} {uuid.getnode()}"
    return Hardware(_digest(name), tuple(map(os.environ.get, _GPU_VARIABLES)), VERSION)


def open_pool(dask_worker: Any, run: str, objects: UserObjects, files: PackedFiles) -> None:
    """Give a run its pool on this Dask worker."""
    _POOLS[run, dask_worker.address] = RemotePool(dask_worker, run, objects, files)


def call_pool(dask_worker: Any, run: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of the run's `RemotePool` on this Dask worker."""
    if (pool := _POOLS.get((run, dask_worker.address))) is None:
        raise PoolClosed
    return pool.call(method, *arguments)


def close_pool(dask_worker: Any, run: str) -> None:
    """Close the run's pool on this Dask worker. A measurement in progress stops at the end of its round."""
    if pool := _POOLS.pop((run, dask_worker.address), None):
        pool.close()


class RemotePool:
    """A run's pool on one Dask worker. It has a thread of its own, since processes end with the one that began them."""

    def __init__(self, dask_worker: Any, run: str, objects: UserObjects, files: PackedFiles) -> None:
        self._dask_worker, self._run, self._files = dask_worker, run, files
        self._machine = Machine(identify(dask_worker).machine)
        self._cleanup = contextlib.ExitStack()
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opperf-")))
        files.unpack(self._folder)
        self._pool = self._cleanup.enter_context(Pool(objects))
        self._after_round: schedule.AfterRound | None = None  # the first one to come, which keeps this machine's peaks
        self._thread = ThreadPoolExecutor(1, "opperf")
        self._is_closed = False
        self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        self._idle_timer = threading.Timer(_IDLE_SECONDS, close_pool, (self._dask_worker, self._run))
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of this pool's methods in its own thread, and wait for the value."""

        def work() -> Any:
            self._require_open()
            self._idle_timer.cancel()
            try:
                return method(self, *arguments)
            finally:
                self._start_idle_timer()

        return self._thread.submit(work).result()

    def close(self) -> None:
        self._is_closed = True
        self._thread.submit(lambda: self._idle_timer.cancel())  # the one that the call in progress will start
        self._thread.submit(self._cleanup.close)
        self._thread.shutdown(wait=False)

    def _require_open(self, progress: float = 0) -> None:
        if self._is_closed:
            raise PoolClosed

    def _local(self, launch: Launch) -> Launch:
        """Return the launch with this machine's copies of the user's files, and without Dask's own variables."""
        return replace(self._files.unpacked(launch, self._folder), unset=_set_by_nanny(self._dask_worker))

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        """Answer a request that involves no timing."""
        with _locked(self._machine.name, shared=True):
            return self._pool.query(self._local(launch), request)

    def resolve_settings(self, required: Sequence[tuple[Launch, Settings]]) -> Machine:
        """Fill in this machine's defaults for each of the run's settings."""
        self._machine = Machine(self._machine.name)
        with _locked(self._machine.name, shared=True):
            self._pool.start(self._local(launch) for launch, _ in required)
            for launch, settings in required:
                resolved = self._pool.resolve_settings(self._local(launch), settings)
                self._machine.settings[launch, settings] = resolved._replace(gpu=resolved.gpu and _digest(resolved.gpu))
        return self._machine

    def measure(self, jobs: dict[int, Job], plan: Plan, after_round: schedule.AfterRound | None) -> list[Measurement]:
        """Measure jobs, which come by their numbers, while holding the whole machine or the run's GPUs on it."""
        blanks = [self._machine.blank_measurement(job, plan, number) for number, job in jobs.items()]
        local_jobs = [self._local_job(blank) for blank in blanks]
        self._after_round = self._after_round or after_round
        with contextlib.ExitStack() as held:
            held.enter_context(_locked(self._machine.name, shared=bool(self._machine.gpus)))
            for gpu in sorted(self._machine.gpus):
                held.enter_context(_locked(f"{self._machine.name}-{gpu}"))
            held.callback(self._pool.retire_workers)
            self._require_open()
            batches = schedule.measure(self._pool, local_jobs, plan, self._require_open, self._after_round)
            latest = {measurement.number: measurement for batch in batches for measurement in batch}
        measurements = [latest[place] for place in range(len(blanks))]
        for measurement, blank in zip(measurements, blanks, strict=True):  # rows name the user's files, not our copies
            measurement.number, measurement.job = blank.number, replace(blank.job, apart=measurement.job.apart)
            for record, original in zip(measurement.sides, blank.sides, strict=True):
                record.side = original.side
        return measurements

    def _local_job(self, blank: Measurement) -> Job:
        """Return a measurement's job with this machine's settings and its copies of the user's files."""
        sides = []
        for record in blank.sides:
            subject = self._files.unpacked_case(record.side.subject, self._folder)
            sides.append(replace(record.side, subject=subject, launch=self._local(record.side.launch)))
        return replace(blank.job, sides=tuple(sides))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _set_by_nanny(dask_worker: Any) -> tuple[str, ...]:
    """Return the variables by which Dask's nanny has given its worker one thread and another malloc threshold."""
    import dask.config

    if not dask_worker.nanny:
        return ()
    defaults = dask.config.get("distributed.nanny.pre-spawn-environ", None) or {}
    return tuple(name for name, value in defaults.items() if os.environ.get(name) == str(value))


@contextlib.contextmanager
def _locked(name: str, shared: bool = False) -> Iterator[None]:
    """Hold a file lock on a machine or a GPU, which keeps out other runs.

    Dask's own lock has no shared mode, and would pass on from a worker that was taken for lost but still measures.
    """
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
