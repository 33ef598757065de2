"""A pool whose workers are all the caller's own process, for answers within a fraction of a second."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, Self

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.process.messages import Failure
from benchmark.process.pool import Pool, redact
from benchmark.process.processes import RequestFailed, Worker
from benchmark.process.requests import Reply, Request

Handler = Callable[[Request[Any]], Any]

_page_fault_us: dict[tuple[Launch, Hashable], float | None] = {}  # outlives a pool, as measuring it is slow


class Host(Protocol):
    """The caller's process, as a place to run requests. `benchmark/worker/in_process.py` implements it."""

    def borrowed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that undoes, at its end, all that requests have changed in the process."""

    def worker(self, load: tuple[str, ...], settings: Settings | None) -> Handler:
        """Return a function that answers requests under these settings, with slots of its own."""


class _LocalWorker(Worker):
    """A `Worker` that answers by a function call. It has no process to pause or to end."""

    def __init__(self, answer: Handler) -> None:
        self._answer: Handler | None = answer
        self.pid = os.getpid()
        self.alive = True
        self.is_answering = False
        self.slots = {}
        self.jobs = set()

    def request(self, request: Request[Reply], seconds: float, on_one_core: bool = False) -> Reply:
        """Answer the request. Nothing can stop a call in this process, so `seconds` is ignored."""
        assert self._answer is not None
        if isinstance(reply := self._answer(request), Failure):
            raise RequestFailed(reply._replace(reason=redact(Launch(), reply.reason)))
        return reply

    def signal(self, number: int) -> None:
        pass

    def close(self) -> None:
        self.alive = False
        self._answer = None


class LocalPool(Pool):
    """The pool behind `isolate=False`. It starts no process, and leaves the caller's as it found it."""

    is_in_callers_process = True

    def __init__(self, host: Host, warn: Callable[[str], None]) -> None:
        super().__init__(warn=warn)
        self._page_fault_us = _page_fault_us
        self._host = host
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self._host.borrowed())
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        with self._stack:
            self.retire_workers()

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        """Do nothing, as there are no fork servers."""

    def controls_heap(self, launch: Launch, settings: Settings) -> bool:
        """Return True: the heap is in the very state that the user's program has, so no case needs a fresh one."""
        return True

    def _free_cores(self, wanted: int) -> int:
        """Return `wanted`: the threads are the user's choice, and samples show it if they wait for a core."""
        return wanted

    def _worker(self, key: Hashable, launch: Launch, settings: Settings | None) -> Worker:
        """Return the in-process worker under `key`, and make one if need be."""
        if launch != Launch(load=launch.load):
            raise UsageError("python, env and preload need a separate process, so they do not work with isolate=False")
        if key not in self._workers or not self._workers[key].alive:
            self._workers[key] = _LocalWorker(self._host.worker(launch.load, settings))
        return self._workers[key]
