"""The Dask workers that a run uses: one for each machine, or for each set of GPUs that a machine's workers see."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmark.base.errors import UsageError, describe
from benchmark.base.progress import tell
from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.measure.cluster import remote_pool
from benchmark.measure.cluster.dask_link import PYTHON, Link, Lost
from benchmark.measure.cluster.remote_pool import Closed, Hardware, Payload
from benchmark.process.messages import ResolvedSettings

WAIT_SECONDS = 3600.0  # for a worker, when there is none: a batch queue can be slow
_LOOK_SECONDS = 0.5


@dataclass(eq=False)
class DaskWorker:
    address: str
    hardware: Hardware
    name: str
    has_payload: bool = False
    future: Any = None  # of the request that it is busy with
    settled: dict[tuple[Launch, Settings], ResolvedSettings] = field(default_factory=dict)

    @property
    def gpus(self) -> set[str]:
        """Those it measures on. Empty if it needs the whole machine."""
        gpus = {one.gpu for one in self.settled.values()}
        return set() if None in gpus else set(filter(None, gpus))

    def disturbs(self, other: DaskWorker) -> bool:
        return self.hardware.machine == other.hardware.machine and not (
            self.gpus and other.gpus and self.gpus.isdisjoint(other.gpus)
        )


class DaskWorkers:
    def __init__(self, scheduler: Any, payload: Payload) -> None:
        self._link, self._payload, self._run = Link(scheduler), payload, uuid.uuid4().hex
        self._remotes: list[DaskWorker] = []
        self._hardware: dict[str, Hardware | None] = {}  # of every worker seen; None for one that is left out
        self._complaints: dict[str, None] = {}
        self._told: set[str] = set()
        self._visited: set[str] = set()
        self._was_lost = False  # whether the last one to go was lost, and so may be replaced

    def close(self) -> None:
        with contextlib.suppress(UsageError):
            self._link.call(sorted(self._visited & set(self._link.workers())), remote_pool.leave, self._run)
        self._link.close()

    def present(self) -> list[DaskWorker]:
        """Waits until there is one."""
        start, told = time.monotonic(), False
        while not self._look():
            if self._complaints and not self._was_lost:
                raise UsageError(f"no Dask worker can do this: {next(reversed(self._complaints))}")
            if time.monotonic() - start > WAIT_SECONDS:
                raise UsageError(f"the Dask cluster has had no usable worker for {WAIT_SECONDS:g} s")
            if not told:
                tell("waiting for a Dask worker")
            told = True
            time.sleep(_LOOK_SECONDS)
        return list(self._remotes)

    def _look(self) -> bool:
        workers = self._link.workers()
        self._hardware = {worker: hardware for worker, hardware in self._hardware.items() if worker in workers}
        is_changed = not self._hardware or not self._hardware.keys() >= set(workers)
        for worker, python in self._link.other_pythons().items() if is_changed else ():
            self._hardware[worker] = None
            self._complaints[f"it runs Python {python}, and this is {PYTHON}; use the same on both"] = None
        if new := [worker for worker in workers if worker not in self._hardware]:
            for worker, hardware in self._link.call(new, remote_pool.hardware).items():
                is_fit = isinstance(hardware, Hardware) and hardware.version == VERSION
                self._hardware[worker] = hardware if is_fit else None
                if not is_fit:
                    found = f"it has {hardware.version}" if isinstance(hardware, Hardware) else describe(hardware)
                    self._complaints[f"opperf {VERSION} must be installed there ({found})"] = None
        self._remotes = [remote for remote in self._remotes if remote.address in workers or remote.future is not None]
        for worker, hardware in self._hardware.items():
            if hardware is not None and all(remote.hardware != hardware for remote in self._remotes):
                self._remotes.append(DaskWorker(worker, hardware, f"{self._run}-{uuid.uuid4().hex}"))
        return bool(self._remotes)

    def leave_out(self, remote: DaskWorker, error: BaseException) -> None:
        self._hardware = {
            worker: None if hardware == remote.hardware else hardware for worker, hardware in self._hardware.items()
        }
        self._remotes.remove(remote)
        self._was_lost = False
        self._complaints[describe(error)] = None

    def tell_complaints(self) -> None:
        for complaint in self._complaints.keys() - self._told:
            self._told.add(complaint)
            tell(f"a Dask worker is left out: {complaint}")

    def send(self, remote: DaskWorker, method: Callable[..., Any], *arguments: Any) -> None:
        payload, remote.has_payload = None if remote.has_payload else self._payload, True
        self._visited.add(remote.address)
        remote.future = self._link.send(remote.address, remote_pool.visit, remote.name, payload, method, *arguments)

    def answers(self) -> Iterator[tuple[DaskWorker, Any]]:
        """Those that have come within a second. An answer may be an exception; with `Lost` the worker is gone."""
        busy = [remote for remote in self._remotes if remote.future is not None]
        if busy:
            self._link.wait([remote.future for remote in busy])
        workers = self._link.workers()
        for remote in busy:
            if remote.address in workers and not remote.future.done():
                continue
            future, remote.future = remote.future, None
            try:
                answer = self._link.answer(future) if remote.address in workers else Lost()
            except Exception as error:
                answer = error
            if isinstance(answer, Lost | Closed):
                self._remotes.remove(remote)
                answer, self._was_lost = Lost(), True
            future.release()
            yield remote, answer

    def ask(self, remotes: list[DaskWorker], method: Callable[..., Any], *arguments: Any) -> dict[DaskWorker, Any]:
        """The answers of those that are not lost meanwhile."""
        found: dict[DaskWorker, Any] = {}
        for remote in remotes:
            self.send(remote, method, *arguments)
        while any(remote.future is not None for remote in remotes):
            found |= dict(self.answers())
        return {remote: found[remote] for remote in remotes if not isinstance(found[remote], Lost)}
