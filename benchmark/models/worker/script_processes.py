"""The processes of a training script: its ranks, the workers of its loaders, and how they all end.

Steps can be seen only in this process. So rank 0 of `torch.multiprocessing.spawn` runs here, and the other ranks in
children as usual. A script that needs `torchrun` gets the variables that it would set for a single process.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from benchmark.base.errors import one_line
from benchmark.models.worker.training import wrapped

# Port 0 lets the system choose a free one, which no other rank needs to know.
_SINGLE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "localhost",
    "MASTER_PORT": "0",
}
ONLY_THIS_PROCESS = "Steps are seen only in the script's own process, and in rank 0 of torch.multiprocessing.spawn"
_NAMES_TORCHRUN = re.compile(rf"\b(?:{'|'.join(_SINGLE_RANK)}|torchrun)\b")


class ScriptProcesses:
    """Watches the processes that a script starts. `fail` ends the script, with a reason that follows its name."""

    def __init__(self, fail: Callable[[str], NoReturn]) -> None:
        self.has_started_any = False
        self._fail = fail
        self._semaphores: list[str] = []  # the names of those that the processes share
        self._is_ending = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Install the hooks for the length of the block."""
        with (
            wrapped(multiprocessing.process.BaseProcess, "start", self._start_process),
            wrapped(multiprocessing.resource_tracker, "register", self._register),
            wrapped(importlib.import_module("torch.multiprocessing.spawn"), "start_processes", self._start_ranks),
            wrapped(torch.multiprocessing, "start_processes", self._start_ranks),
        ):
            yield

    def imitate_torchrun_after(self, error: BaseException) -> bool:
        """Set torchrun's variables if the script has failed for the lack of them, and return whether it has."""
        if "RANK" in os.environ or not _NAMES_TORCHRUN.search("".join(traceback.format_exception(error))):
            return False
        os.environ.update(_SINGLE_RANK | dict(os.environ))
        return True

    def _start_ranks(
        self,
        original: Callable[..., Any],
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        """Do what `start_processes` does, with rank 0 in this process. The parameters have its names."""
        if not join or nprocs < 1:
            return original(fn, args, nprocs, join, daemon, start_method)
        others = original(partial(_run_later_rank, fn), args, nprocs - 1, False, daemon, start_method)
        watcher = threading.Thread(target=self._wait_for_ranks, args=(others,), daemon=True)
        watcher.start()
        fn(0, *args)
        watcher.join()
        return None

    def _wait_for_ranks(self, ranks: Any) -> None:
        """Wait until the other ranks end. If one fails, so does the script: rank 0 might wait for it without end."""
        try:
            while not ranks.join():
                pass
        except Exception as error:
            if not self._is_ending:
                reason = one_line(str(error).strip().rpartition("\n")[2])
                self._fail(f"failed in rank {getattr(error, 'error_index', 0) + 1}: {reason}")

    def _start_process(self, original: Callable[..., None], process: Any) -> None:
        """Start a process of the script's, unless it is given a model to train, which would be out of reach."""
        if any(isinstance(argument, nn.Module) for argument in vars(process).get("_args", ())):
            self._fail(f"trains in other processes. {ONLY_THIS_PROCESS}")
        self.has_started_any = True
        original(process)

    def _register(self, original: Callable[..., None], name: str, kind: str) -> None:
        """Note a new semaphore. Python's tracker, which would remove it in the end, is killed with the script."""
        if kind == "semaphore":
            self._semaphores.append(name.lstrip("/"))
        original(name, kind)

    def end_all(self) -> None:
        """Kill the processes, and remove the semaphores that they leave."""
        self._is_ending = True
        with contextlib.suppress(ValueError):  # off the main thread
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader's handler would raise
        for pid in _descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for name in self._semaphores:
            Path(f"/dev/shm/sem.{name}").unlink(missing_ok=True)  # where Linux keeps it


def rank_count() -> int:
    """Return how many processes train together with this one, itself included."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1


def _run_later_rank(function: Callable[..., Any], index: int, *args: Any) -> None:
    function(index + 1, *args)


def _descendants(pid: int) -> list[int]:
    """Return all processes below this one on Linux, even those that have left the process group that the parent ends.

    torch's manager of shared memory is left out: it cleans up and ends by itself.
    """
    processes = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                if not Path(f"/proc/{child}/comm").read_text().startswith("torch_shm"):
                    processes += [child, *_descendants(child)]
    return processes
