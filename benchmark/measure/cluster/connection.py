"""The connection to a Dask scheduler, whose failures become one-line errors."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from typing import Any

from benchmark.base.errors import UsageError, describe, needs_extra, one_line

CONNECT_SECONDS = 10.0
REPLY_SECONDS = 60.0  # for what the cluster already knows, and only has to send
_POLL_SECONDS = 1.0  # how soon a worker that has come or gone is noticed


def _entry_points() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the functions that make a pickled call on a Dask worker: as a task, and beside its tasks.

    They are nested so that Dask sends their code. Then the scheduler needs no opperf, and a worker without it says so.
    """

    def opperf(call: bytes, dask_worker: Any = None) -> tuple[str, bytes]:
        import distributed

        dask_worker = dask_worker or distributed.get_worker()
        try:
            function, arguments = pickle.loads(call)
            return dask_worker.address, pickle.dumps(function(dask_worker, *arguments))
        except Exception as error:
            return dask_worker.address, pickle.dumps(error)

    async def in_thread(call: bytes, dask_worker: Any) -> tuple[str, bytes]:
        return await asyncio.to_thread(opperf, call, dask_worker)

    return opperf, in_thread


class Connection:
    """A Dask client. The functions that it calls remotely get their Dask worker as their first argument."""

    def __init__(self, scheduler: Any) -> None:
        """Connect to an address, a scheduler file or a Dask cluster, or use a Dask client and leave it open."""
        try:
            import distributed
        except ImportError:
            raise needs_extra("--scheduler", "distributed", "dask") from None
        self._as_task, self._in_thread = _entry_points()
        self._cleanup = contextlib.ExitStack()
        if isinstance(scheduler, distributed.Client):
            self._client = scheduler
            return
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            self._cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)  # it prints tracebacks for what we report in a line
        try:
            with warnings.catch_warnings(action="ignore"):  # about packages that differ by machine, which rows record
                self._client = distributed.Client(**_locate(scheduler), set_as_default=False, timeout=CONNECT_SECONDS)
        except Exception as error:
            self.close()
            cause = "it did not answer" if isinstance(error, OSError) else one_line(error, 200)
            raise UsageError(f"cannot reach a Dask scheduler at {scheduler}: {cause}") from None
        self._cleanup.callback(self._client.close, timeout=CONNECT_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._cleanup.close()

    @contextlib.contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        """Turn a failure to talk to the scheduler into a one-line error."""
        try:
            if self._client.status != "running":
                raise ConnectionError("the connection was closed")
            with warnings.catch_warnings(action="ignore"):  # about the size of a message
                yield
        except Exception as error:
            raise UsageError(f"the Dask scheduler was lost ({describe(error)})") from None

    def workers(self) -> list[str]:
        """Return the addresses of the workers that the cluster has now."""
        with self._reporting_loss():
            return sorted(self._client.nthreads(callback_timeout=REPLY_SECONDS))

    def python_versions(self) -> tuple[str, dict[str, str]]:
        """Return the scheduler's version of Python, such as "3.12", and each worker's. This sends them no code."""

        def minor_version(versions: dict[str, Any]) -> str:
            return ".".join(versions["host"]["python"].split(".")[:2])

        with self._reporting_loss():
            cluster: Any = self._client.get_versions(check=False)
        workers = {address: minor_version(versions) for address, versions in cluster["workers"].items()}
        return minor_version(cluster["scheduler"]), workers

    def call(self, workers: Collection[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Call a function on each worker, and return its value or exception by address. Lost workers are left out."""
        if not workers:
            return {}
        call = pickle.dumps((function, arguments))
        with self._reporting_loss():
            replies = self._client.run(self._in_thread, call, workers=list(workers), on_error="ignore")
        return {address: pickle.loads(reply) for address, reply in replies.values()}

    def submit(self, workers: Collection[str], function: Callable[..., Any], *arguments: Any) -> Any:
        """Submit a task that Dask may run on any of the workers, and return its future."""
        call = pickle.dumps((function, arguments))
        with self._reporting_loss():
            return self._client.submit(self._as_task, call, workers=list(workers), pure=False)

    def wait(self, futures: Collection[Any]) -> None:
        """Wait until one of the futures is done, or until it is time to look at the cluster's workers again."""
        import distributed

        with contextlib.suppress(TimeoutError, CancelledError, OSError), self._client.as_current():
            distributed.wait(list(futures), timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")


def _locate(scheduler: Any) -> dict[str, Any]:
    """Return the argument by which a Dask client finds the scheduler."""
    if not isinstance(scheduler, str | os.PathLike):
        return {"address": scheduler}
    text = os.fspath(scheduler).strip()
    if os.path.isfile(text):
        return {"scheduler_file": text}
    if ":" not in text:
        raise ValueError("write tcp://HOST:PORT, or name a scheduler file")
    return {"address": text}
