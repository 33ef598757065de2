"""A pool whose workers are all the caller's own process, for answers within a fraction of a second."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, Self

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.process.messages import Failure
from benchmark.process.pool import Pool, fit_to_publish
from benchmark.process.processes import RequestFailed, Worker
from benchmark.process.requests import Reply, Request

Answer = Callable[[Request[Any]], Any]

_page_fault_us: dict[tuple[Launch, Hashable], float | None] = {}  # kept, since it takes as long as a whole answer


class Host(Protocol):
    """The caller's process, which `worker.in_process` knows how to borrow."""

    def borrowed(self) -> contextlib.AbstractContextManager[None]:
        """Whatever is changed within this is put back at its end."""

    def worker(self, load: tuple[str, ...], settings: Settings | None) -> Answer:
        """Return what answers requests under these settings, with slots of its own."""


class _LocalWorker(Worker):
    def __init__(self, answer: Answer) -> None:
        self._answer: Answer | None = answer
        self.pid, self.alive, self.is_answering = os.getpid(), True, False
        self.slots, self.jobs = {}, set()

    def request(self, request: Request[Reply], seconds: float, on_one_core: bool = False) -> Reply:
        """Nothing can stop a call in this process, so there is no time-out."""
        assert self._answer is not None
        if isinstance(reply := self._answer(request), Failure):
            raise RequestFailed(reply._replace(reason=fit_to_publish(Launch(), reply.reason)))
        return reply

    def signal(self, number: int) -> None:
        pass

    def close(self) -> None:
        self.alive, self._answer = False, None


class LocalPool(Pool):
    is_in_callers_process = True

    def __init__(self, host: Host, warn: Callable[[str], None]) -> None:
        super().__init__(warn=warn)
        self._page_fault_us = _page_fault_us
        self._host, self._stack = host, contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self._host.borrowed())
        return self

    def __exit__(self, kind: object = None, *exception: object) -> None:
        with self._stack:
            self.retire_workers()

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        pass

    def controls_heap(self, launch: Launch, settings: Settings) -> bool:
        """The heap is in the very state that the user's program has, so no case needs a fresh one."""
        return True

    def _free_cores(self, wanted: int) -> int:
        """The threads are the user's own. If they have to wait for a core, the samples show it."""
        return wanted

    def _worker(self, key: Hashable, launch: Launch, settings: Settings | None) -> Worker:
        if launch != Launch(load=launch.load):
            raise UsageError("python, env and preload need processes of their own; leave out isolate=False")
        if key not in self._workers or not self._workers[key].alive:
            self._workers[key] = _LocalWorker(self._host.worker(launch.load, settings))
        return self._workers[key]
