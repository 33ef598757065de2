"""Worker processes, seen from the parent."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmark.base.errors import UsageError, one_line
from benchmark.base.settings import Launch
from benchmark.base.vocabulary import Status
from benchmark.process import callgrind
from benchmark.process.affinity import pinned
from benchmark.process.channel import Channel
from benchmark.process.messages import Behaviour, Failure, Opened
from benchmark.process.requests import Prepare, Reply, Request

CAN_FORK = sys.platform == "linux"
START_SECONDS = 900.0  # a loaded file may build an extension
_BOOT = Path(__file__).parent.parent / "worker" / "boot.py"
_LOG_TAIL_BYTES = 2000


class RequestFailed(Exception):
    """A request failed. `failure.fatal` says whether it took the worker with it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


@dataclass
class Slot:
    """A subject that a worker holds, and the pass of it that is open."""

    number: int
    direction: str | None = None
    opened: Opened | None = None
    behaviour: Behaviour | None = None


class Worker:
    """A process in a group of its own, so that what it starts is paused and ended with it."""

    device: str | None = None  # that it has started

    def __init__(self, pid: int, channel: Channel, log: IO[bytes], reap: Callable[[], int]) -> None:
        self.pid, self._channel, self._log, self._reap = pid, channel, log, reap
        self._core: int | None = None  # where it sleeps
        self.alive = True
        self.is_answering = False  # it stays true if Ctrl-C has cut a request short
        self.censor: Callable[[str], str] = str  # every reason for a failure goes through it
        self.slots: dict[Hashable, Slot] = {}
        self.jobs: set[int] = set()  # the numbers of those that it has served
        self._printed = 0  # bytes, before the case under way

    def request(self, request: Request[Reply], seconds: float, on_one_core: bool = False) -> Reply:
        if isinstance(request, Prepare):  # what other cases have printed says nothing of this one's end
            self._printed = os.fstat(self._log.fileno()).st_size
        try:
            self._channel.socket.settimeout(max(seconds, 0.001))
            self.is_answering = True
            with pinned(self._core):
                self._channel.send((request, on_one_core))
                reply, self._core = self._channel.receive()
            self.is_answering = False
        except TimeoutError:
            self.close()
            raise RequestFailed(Failure(Status.TIMEOUT, "no answer in time", fatal=True)) from None
        except (EOFError, ConnectionError):
            words = self.censor(_last_words(self._log, self._printed))
            raise RequestFailed(Failure(Status.CRASHED, _cause_of_death(self.close(), words), fatal=True)) from None
        if isinstance(reply, Failure):
            if reply.fatal:
                self.close()
            raise RequestFailed(reply._replace(reason=self.censor(reply.reason)))
        return reply

    def signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def close(self) -> int | None:
        """Ends the process, and returns its exit status."""
        if not self.alive:
            return None
        self.signal(signal.SIGKILL)
        self.alive = False
        self._channel.close()
        self._log.close()
        with contextlib.suppress(OSError, EOFError):
            return self._reap()
        return None


def _last_words(log: IO[bytes], start: int = 0) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, start))
    lines = log.read().decode(errors="replace").splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith(("USDT:", "STAGE:", "[W"))]
    return one_line(lines[-1], 200) if lines else ""


def _cause_of_death(status: int | None, last_words: str) -> str:
    if status is None:
        cause = "the worker was lost"
    elif status >= 0:
        cause = f"the worker exited with status {status}"
    else:
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = "perhaps out of memory" if name == "SIGKILL" else signal.strsignal(-status)
        cause = f"the worker was killed by {name} ({hint})"
    return f"{cause}: {last_words}" if last_words else cause


def interpreter(python: str | None) -> str:
    """Takes a program or a virtual environment's folder. Links are not followed: that would leave the environment."""
    if python is None:
        return sys.executable
    path = os.path.expanduser(python)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise UsageError(f"python={python}: no such program or virtual environment")
    return os.path.abspath(found)


def libraries(preload: str | None) -> list[str]:
    """Paths, or names for the dynamic loader to find, separated by colons."""
    found = []
    for name in () if preload is None else preload.split(":"):
        path = os.path.expanduser(name)
        if not name or "\0" in name:
            raise UsageError("preload takes a library's path or name, such as libjemalloc.so.2")
        if os.sep in path and not os.path.isfile(path):
            raise UsageError(f"cannot preload {name}: no such file")
        found.append(os.path.abspath(path) if os.path.isfile(path) else path)
        if " " in found[-1]:
            raise UsageError(f"cannot preload {found[-1]}: the dynamic loader splits paths at spaces; link to it")
    return found


def _start(launch: Launch, role: str, dumps: str | None) -> tuple[subprocess.Popen[bytes], Channel, IO[bytes]]:
    environment = {name: value for name, value in os.environ.items() if name not in launch.unset}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool of compilers beside the timing
    if launch.python is not None:  # these could give the other Python our torch
        for name in ("PYTHONPATH", "PYTHONHOME"):
            environment.pop(name, None)
    environment.update(launch.env)
    if launch.preload is not None:
        variable = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
        environment[variable] = ":".join(filter(None, [*libraries(launch.preload), environment.get(variable)]))
    ours, theirs = socket.socketpair()
    log = tempfile.TemporaryFile()  # noqa: SIM115
    command = [interpreter(launch.python), "-P", str(_BOOT), role, str(theirs.fileno()), str(os.getpid())]
    if dumps is not None:
        command = [*callgrind.command(dumps), *command]
        environment |= {callgrind.FOLDER_VARIABLE: dumps, "PYTHONHASHSEED": "0"}
    with theirs:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
    return process, Channel(ours), log


class ForkServer:
    """Gives fresh workers of one launch. It starts to import torch at once, without making its caller wait."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._begin()

    def _begin(self) -> None:
        self._dumps = tempfile.mkdtemp(prefix="opperf-") if self._launch.in_callgrind else None
        self._started = _start(self._launch, "fork-server", self._dumps) if CAN_FORK else None
        self._has_forked = False

    def wait(self) -> None:
        """Until it has imported torch."""
        if self._started is not None and not self._has_forked:
            self.worker([]).close()

    def worker(self, modules: list[str]) -> Worker:
        """`modules` are imported before the fork, once, so that no worker has to."""
        if self._started is None:
            process, channel, log = _start(self._launch, "worker", self._dumps)
            return Worker(process.pid, channel, log, process.wait)
        _, server, server_log = self._started
        ours, theirs = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with theirs:
                server.socket.settimeout(START_SECONDS)
                server.send(("fork", modules))
                socket.send_fds(server.socket, [b"."], [theirs.fileno(), log.fileno()])
                pid = server.receive()
        except (EOFError, OSError):
            words = _last_words(server_log) or "it said nothing"
            self.close()
            if not self._has_forked:
                raise UsageError(f"{interpreter(self._launch.python)} cannot run a worker: {words}") from None
            self._begin()  # someone killed it
            return self.worker([])
        self._has_forked = True

        def reap() -> int:
            server.send(("reap", pid))
            return server.receive()

        return Worker(pid, Channel(ours), log, reap)

    def close(self) -> None:
        if self._started is not None:
            process, channel, log = self._started
            process.kill()
            process.wait()
            channel.close()
            log.close()
        if self._dumps is not None:
            shutil.rmtree(self._dumps, ignore_errors=True)
