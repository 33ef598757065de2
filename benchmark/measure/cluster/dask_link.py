"""The connection to a Dask scheduler. Dask only carries our requests: each is bound to the worker that we choose."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from benchmark.base.errors import UsageError, describe, one_line

CONNECT_SECONDS = 10.0
_POLL_SECONDS = 1.0
PYTHON = "{}.{}".format(*sys.version_info)


class Lost(Exception):
    """The worker went away with the request."""


def _courier() -> Callable[[bytes], bytes]:
    """A nested function is pickled by value, so the scheduler needs no opperf, and a worker without it can say so."""

    def deliver(request: bytes) -> bytes:
        try:
            function, arguments = pickle.loads(request)
            return pickle.dumps((function(*arguments), None))
        except Exception as error:
            return pickle.dumps((None, error))

    return deliver


class Link:
    def __init__(self, scheduler: Any) -> None:
        """Takes an address, a scheduler file, or a client or cluster of Dask's."""
        try:
            import distributed
        except ImportError:
            raise UsageError(
                "--scheduler needs Dask; install opperf's dask extra, or: pip install distributed"
            ) from None
        self._dask, self._deliver = distributed, _courier()
        self._exits = contextlib.ExitStack()
        if isinstance(scheduler, distributed.Client):
            self._client = scheduler
            return
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            self._exits.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)  # it prints tracebacks for what we report in a line
        try:
            with warnings.catch_warnings(action="ignore"):  # about packages that differ by machine, which rows record
                self._client = distributed.Client(**_where(scheduler), set_as_default=False, timeout=CONNECT_SECONDS)
        except Exception as error:
            self._exits.close()
            cause = "no answer" if isinstance(error, OSError) else one_line(error, 200)
            raise UsageError(f"cannot reach a Dask scheduler at {scheduler}: {cause}") from None
        self._exits.callback(self._client.close, timeout=CONNECT_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._exits.close()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise ConnectionError("the connection was closed")
            yield
        except Exception as error:
            raise UsageError(f"lost the Dask scheduler ({describe(error)})") from None

    def workers(self) -> list[str]:
        with self._talking():
            return sorted(self._client.sync(self._client.scheduler.ncores, callback_timeout=6 * CONNECT_SECONDS))

    def other_pythons(self) -> dict[str, str]:
        """Those of another minor version, by worker. Our requests would crash them. This one carries no code."""
        with self._talking():
            versions: Any = self._client.get_versions(check=False)
        found = {name: _python(one) for name, one in versions["workers"].items()}
        if (version := _python(versions["scheduler"])) != PYTHON:
            raise UsageError(f"the Dask scheduler runs Python {version}, and this is {PYTHON}; use the same on both")
        return {name: version for name, version in found.items() if version != PYTHON}

    def call(self, workers: Sequence[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Each worker's answer or exception, even while it is busy. Those that have gone are left out."""
        request = pickle.dumps((function, arguments))
        with self._talking():
            replies = self._client.run(self._deliver, request, workers=list(workers), on_error="ignore")
        return {worker: next(filter(None, pickle.loads(reply)), None) for worker, reply in replies.items()}

    def send(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        request = pickle.dumps((function, arguments))
        with self._talking(), warnings.catch_warnings(action="ignore"):  # about the size of a loaded library
            return self._client.submit(self._deliver, request, key=f"opperf-{uuid.uuid4().hex}", workers=[worker])

    def wait(self, futures: Sequence[Any]) -> None:
        """Until one is done, but only briefly: the request of a lost worker waits for ever."""
        with contextlib.suppress(TimeoutError, CancelledError, OSError), self._client.as_current():
            self._dask.wait(futures, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")

    def answer(self, future: Any) -> Any:
        try:
            reply = future.result(timeout=6 * CONNECT_SECONDS)
        except (Exception, CancelledError):
            raise Lost from None
        value, error = pickle.loads(reply)
        if error is not None:
            raise error
        return value


def _python(versions: dict[str, Any]) -> str:
    return ".".join(versions["host"]["python"].split(".")[:2])


def _where(scheduler: Any) -> dict[str, Any]:
    if not isinstance(scheduler, str | os.PathLike):
        return {"address": scheduler}
    text = os.fspath(scheduler).strip()
    if os.path.isfile(text):
        return {"scheduler_file": text}
    if ":" not in text:
        raise ValueError("write tcp://HOST:PORT, or name a scheduler file")
    return {"address": text}
