"""The parent's handles on its child processes, `Worker` and `ForkServer`, and how those are started.

The children's side is `benchmark/worker/lifetime.py`.
"""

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

CAN_FORK = sys.platform == "linux"  # elsewhere each worker is a new interpreter
START_SECONDS = 900.0  # the time-out for starting a worker, which is long because a loaded file may build an extension
_BOOT = Path(__file__).parent.parent / "worker" / "boot.py"
_LOG_TAIL_BYTES = 2000  # how much of a dead process's output is searched for its last line
_TORCH_LOG_PREFIXES = ("USDT:", "STAGE:", "[W")  # lines of the profiler and of C++ warnings, which explain no crash


class RequestFailed(Exception):
    """A request failed. `failure.fatal` says whether it took the worker with it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


@dataclass
class Slot:
    """The parent's record of one subject that a worker holds, and of the pass of it that is open."""

    number: int
    direction: str | None = None
    opened: Opened | None = None
    behaviour: Behaviour | None = None


class Worker:
    """The parent's handle on one worker process.

    The worker leads a process group of its own, so that whatever it starts is paused and ended with it.
    """

    device: str | None = None  # the device that it has initialized

    def __init__(self, pid: int, channel: Channel, log: IO[bytes], reap: Callable[[], int]) -> None:
        """`log` receives the process's output, and `reap` waits for its end and returns its exit status."""
        self.pid = pid
        self._channel = channel
        self._log = log
        self._reap = reap
        self._core: int | None = None  # the core on which it waits for the next request, if it is pinned
        self.alive = True
        self.is_answering = False  # it stays true if Ctrl-C has cut a request short
        self.redact: Callable[[str], str] = str  # removes secrets from the reason for a failure
        self.slots: dict[Hashable, Slot] = {}
        self.jobs: set[int] = set()  # the numbers of the jobs that it has served
        self._case_log_start = 0  # where in the log the output of the current case begins

    def request(self, request: Request[Reply], seconds: float, on_one_core: bool = False) -> Reply:
        """Send a request and return its reply. Raises `RequestFailed`, and ends the worker if `seconds` run out."""
        if isinstance(request, Prepare):  # what earlier cases have printed cannot explain a crash of this one
            self._case_log_start = os.fstat(self._log.fileno()).st_size
        try:
            self._channel.socket.settimeout(max(seconds, 0.001))
            self.is_answering = True
            with pinned(self._core):
                self._channel.send((request, on_one_core))
                reply, self._core = self._channel.receive()
            self.is_answering = False
        except TimeoutError:
            self.close()
            raise RequestFailed(Failure(Status.TIMEOUT, "the worker did not answer in time", fatal=True)) from None
        except (EOFError, ConnectionError):
            last_line = self.redact(_last_line(self._log, self._case_log_start))
            raise RequestFailed(Failure(Status.CRASHED, _cause_of_death(self.close(), last_line), fatal=True)) from None
        if isinstance(reply, Failure):
            if reply.fatal:
                self.close()
            raise RequestFailed(reply._replace(reason=self.redact(reply.reason)))
        return reply

    def signal(self, number: int) -> None:
        """Send a signal to the worker and to all that it has started."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def close(self) -> int | None:
        """End the process, and return its exit status if that can be had."""
        if not self.alive:
            return None
        self.signal(signal.SIGKILL)
        self.alive = False
        self._channel.close()
        self._log.close()
        with contextlib.suppress(OSError, EOFError):
            return self._reap()
        return None


def _last_line(log: IO[bytes], start: int = 0) -> str:
    """Return the last telling line that a process has printed after the offset `start`, or an empty string."""
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, start))
    lines = log.read().decode(errors="replace").splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith(_TORCH_LOG_PREFIXES)]
    return one_line(lines[-1], 200) if lines else ""


def _cause_of_death(status: int | None, last_line: str) -> str:
    """Say why a worker ended, from its exit status (negative for a signal) and the last line that it printed."""
    if status is None:
        cause = "the worker ended, and its exit status is not known"
    elif status >= 0:
        cause = f"the worker exited with status {status}"
    else:
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = "perhaps out of memory" if name == "SIGKILL" else signal.strsignal(-status)
        cause = f"the worker was killed by {name} ({hint})"
    return f"{cause}: {last_line}" if last_line else cause


def interpreter(python: str | None) -> str:
    """Return the absolute path of a Python, given as a program or a virtual environment's folder. None is this one.

    Symbolic links are not followed, since that would leave the virtual environment.
    """
    if python is None:
        return sys.executable
    path = os.path.expanduser(python)
    program = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if program is None:
        raise UsageError(f"python={python}: no such program or virtual environment")
    return os.path.abspath(program)


def preloaded_libraries(preload: str | None) -> list[str]:
    """Split and check the `preload` option: paths, or names for the dynamic loader to find, separated by colons."""
    if preload is None:
        return []
    libraries = []
    for name in preload.split(":"):
        path = os.path.expanduser(name)
        if not name or "\0" in name:
            raise UsageError("preload takes a library's path or name, such as libjemalloc.so.2")
        if os.path.isfile(path):
            path = os.path.abspath(path)
        elif os.sep in path:
            raise UsageError(f"cannot preload {name}: no such file")
        if " " in path:
            raise UsageError(
                f"cannot preload {path}: the dynamic loader splits paths at spaces; link to it from a path without any"
            )
        libraries.append(path)
    return libraries


def _environment_variables(launch: Launch) -> dict[str, str]:
    """Return the environment of a launch's processes: this process's, with the launch's changes."""
    environment = {name: value for name, value in os.environ.items() if name not in launch.unset}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool of compilers beside the timing
    if launch.python is not None:  # these could make the other Python import this one's torch
        for name in ("PYTHONPATH", "PYTHONHOME"):
            environment.pop(name, None)
    environment.update(launch.env)
    if launch.preload is not None:
        variable = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
        libraries = preloaded_libraries(launch.preload)
        if inherited := environment.get(variable):
            libraries.append(inherited)
        environment[variable] = ":".join(libraries)
    return environment


def _spawn(launch: Launch, role: str, dumps: str | None) -> tuple[subprocess.Popen[bytes], Channel, IO[bytes]]:
    """Start a new interpreter as a "worker" or a "fork-server", and return it with its channel and its log.

    With `dumps` it runs under callgrind, which writes to that folder.
    """
    environment = _environment_variables(launch)
    parent_end, child_end = socket.socketpair()
    log = tempfile.TemporaryFile()  # noqa: SIM115
    command = [interpreter(launch.python), "-P", str(_BOOT), role, str(child_end.fileno()), str(os.getpid())]
    if dumps is not None:
        command = [*callgrind.command(dumps), *command]
        environment |= {callgrind.FOLDER_VARIABLE: dumps, "PYTHONHASHSEED": "0"}
    with child_end:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
    return process, Channel(parent_end), log


class ForkServer:
    """A process that imports torch once, and then forks fresh workers of one launch.

    It starts to import at once, without making its caller wait. Where forking is unsafe there is no such process, and
    each worker is a new interpreter.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._start()

    def _start(self) -> None:
        """Start the server's process, without waiting for it."""
        self._dumps = tempfile.mkdtemp(prefix="opperf-") if self._launch.in_callgrind else None
        self._started = _spawn(self._launch, "fork-server", self._dumps) if CAN_FORK else None
        self._has_forked = False

    def wait(self) -> None:
        """Wait until the server has imported torch."""
        if self._started is not None and not self._has_forked:
            self.worker([]).close()

    def worker(self, modules: list[str]) -> Worker:
        """Return a fresh worker. The server first imports `modules`, once, so that no worker has to."""
        if self._started is None:
            process, channel, log = _spawn(self._launch, "worker", self._dumps)
            return Worker(process.pid, channel, log, process.wait)
        _, server, server_log = self._started
        parent_end, child_end = socket.socketpair()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with child_end:
                server.socket.settimeout(START_SECONDS)
                server.send(("fork", modules))
                socket.send_fds(server.socket, [b"."], [child_end.fileno(), log.fileno()])
                pid = server.receive()
        except (EOFError, OSError):
            last_line = _last_line(server_log) or "it ended without a message"
            self.close()
            if not self._has_forked:
                raise UsageError(f"{interpreter(self._launch.python)} cannot run a worker: {last_line}") from None
            self._start()  # it worked before, so something has killed it
            return self.worker([])
        self._has_forked = True

        def reap() -> int:
            server.send(("reap", pid))
            return server.receive()

        return Worker(pid, Channel(parent_end), log, reap)

    def close(self) -> None:
        """End the server, and delete callgrind's dumps."""
        if self._started is not None:
            process, channel, log = self._started
            process.kill()
            process.wait()
            channel.close()
            log.close()
        if self._dumps is not None:
            shutil.rmtree(self._dumps, ignore_errors=True)
