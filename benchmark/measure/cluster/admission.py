"""Which of a cluster's Dask workers a run can use. Workers may come and go at any time."""

from __future__ import annotations

import contextlib
import sys
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any

from benchmark.base.errors import UsageError, describe
from benchmark.base.progress import tell
from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.measure.cluster import remote_pool
from benchmark.measure.cluster.connection import Connection
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.cluster.remote_pool import Hardware, Machine, PoolClosed, RemotePool
from benchmark.process.messages import UserObjects

PYTHON = "{}.{}".format(*sys.version_info)
_WAIT_SECONDS = 3600.0  # for a worker, when there is none: a batch queue can be slow
_POLL_SECONDS = 0.5


class Admission:
    """Checks each new Dask worker, sends it the user's files, and has it resolve the run's settings.

    This is no Dask plugin, since that would go to every worker, and one without opperf could then not even start.
    Nor are the files scattered: they would be lost with their worker, and draw every task to it.
    """

    def __init__(self, dask: Connection, objects: UserObjects, files: PackedFiles) -> None:
        self.run = uuid.uuid4().hex  # names this run's pools on the workers
        self.required: list[tuple[Launch, Settings]] = []
        self.refusals: list[str] = []  # why workers were left out
        self._dask, self._objects, self._files = dask, objects, files
        self._hardware: dict[str, Hardware | None] = {}  # by address; None for a worker that is left out
        self._with_pool: set[str] = set()
        self._admitted: dict[str, Machine] = {}
        self._expects_replacement = False  # the last worker to go was lost, and not left out

    def close(self) -> None:
        """Close the run's pools on the workers."""
        with contextlib.suppress(UsageError):
            self._dask.call(self._with_pool & set(self._dask.workers()), remote_pool.close_pool, self.run)

    def require(self, required: list[tuple[Launch, Settings]]) -> None:
        """From now on, admit only the workers that can resolve all of these settings."""
        self.required = required
        self._admitted.clear()

    def workers(self) -> dict[str, Machine]:
        """Return the admitted workers by address, the earliest first. Wait until there is one."""
        deadline = time.monotonic() + _WAIT_SECONDS
        self._refresh()
        if not self._admitted and (self._expects_replacement or not self.refusals):
            tell("waiting for a Dask worker")
        while not self._admitted:
            if self.refusals and not self._expects_replacement and not any(self._hardware.values()):
                raise UsageError(f"no Dask worker can do this: {self.refusals[-1]}")
            if time.monotonic() > deadline:
                raise UsageError(f"the Dask cluster has had no usable worker for {_WAIT_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)
            self._refresh()
        return dict(self._admitted)

    def reject(self, address: str, error: Exception) -> None:
        """Leave out a worker that raised an error, and those with its hardware. If its pool has closed, start anew."""
        self._admitted.pop(address, None)
        if isinstance(error, PoolClosed):
            self._with_pool.discard(address)
        elif hardware := self._hardware.get(address):
            self._hardware |= {other: None for other, its in self._hardware.items() if its == hardware}
            self.refusals.append(describe(error))
            self._expects_replacement = False

    def _refresh(self) -> None:
        """Forget the workers that have gone, and admit those that have come."""
        present = self._dask.workers()
        for address in self._hardware.keys() - present:
            del self._hardware[address]
            self._admitted.pop(address, None)
            if address in self._with_pool:
                self._with_pool.remove(address)
                self._expects_replacement = True
                tell("a Dask worker was lost; any cases that it was measuring will run again")
        new = [address for address in present if address not in self._hardware]
        if new or not present:
            self._identify(new)
        self._with_pool.update(
            self._call(self._candidates() - self._with_pool, remote_pool.open_pool, self._objects, self._files)
        )
        self._admitted |= self._call(
            self._candidates() & self._with_pool, remote_pool.call_pool, RemotePool.resolve_settings, self.required
        )

    def _identify(self, workers: list[str]) -> None:
        """Learn the hardware of new workers. Our code would crash another version of Python, so it gets none."""
        scheduler_python, pythons = self._dask.python_versions()
        if scheduler_python != PYTHON:
            raise UsageError(f"the Dask scheduler runs Python {scheduler_python}; use Python {PYTHON} there, as here")
        for address in workers:
            if pythons.get(address, PYTHON) != PYTHON:
                self._hardware[address] = None
                self.refusals.append(f"it runs Python {pythons[address]}; use Python {PYTHON} there, as here")
        safe = [address for address in workers if pythons.get(address) == PYTHON]
        for address, reply in self._dask.call(safe, remote_pool.identify).items():
            if isinstance(reply, Hardware) and reply.version == VERSION:
                self._hardware[address] = reply
            else:
                self._hardware[address] = None
                instead = f"it has {reply.version}" if isinstance(reply, Hardware) else describe(reply)
                self.refusals.append(f"opperf {VERSION} must be installed there ({instead})")

    def _candidates(self) -> set[str]:
        """Return the workers to admit next: the first with each hardware, unless its whole machine is in use.

        There it could measure nothing, and its import of torch would show in its neighbour's times.
        """
        in_use = {machine.name for machine in self._admitted.values() if not machine.gpus}
        first: dict[Hardware, str] = {}
        for address, hardware in self._hardware.items():
            if hardware and hardware.machine not in in_use:
                first.setdefault(hardware, address)
        return set(first.values()) - self._admitted.keys()

    def _call(self, workers: Collection[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Call a function with the run's name on each worker. Return the values, and reject the workers that raise."""
        values = {}
        for address, reply in self._dask.call(workers, function, self.run, *arguments).items():
            if isinstance(reply, Exception):
                self.reject(address, reply)
            else:
                values[address] = reply
        return values
