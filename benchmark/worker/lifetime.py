"""How workers start and end.

Importing torch takes seconds and a fork takes milliseconds. So on Linux a fork server imports torch once and forks a
worker on request. It never runs an operator or touches a device, which would make forking unsafe.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from benchmark.process.channel import Channel

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h: get a signal when the parent ends


def main(role: str, descriptor: int, parent: int) -> None:
    """Import torch, and then serve as a "fork-server" or a "worker" on the socket with this descriptor."""
    _die_with(parent)
    channel = Channel(socket.socket(fileno=descriptor))
    gc.disable()  # a tenth of torch's import time is spent collecting nothing
    from benchmark.worker import serve

    serve.warm_imports()
    if role == "fork-server":
        _serve_forks(channel)
    else:
        _run_worker(channel)


def _die_with(parent: int) -> None:
    """End this process when its parent ends, even by kill -9 and in the middle of a hung operator."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _run_worker(channel: Channel) -> None:
    """Serve requests until the parent is done, and then exit. This never returns."""
    from benchmark.worker import serve

    faulthandler.disable()
    os.set_inheritable(channel.socket.fileno(), False)
    os.register_at_fork(after_in_child=channel.close)  # or a case's child would hide this process's end
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # short of memory, the kernel ends this, not the run
    gc.freeze()
    gc.enable()
    try:
        serve.serve(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve_forks(channel: Channel) -> None:
    """Serve as a fork server: answer ("fork", modules) with a new worker's pid, and ("reap", pid) with its status."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, argument = channel.receive()
            if request == "fork":
                channel.send(_fork(channel, argument))
            else:
                channel.send(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]))


def _fork(channel: Channel, modules: list[str]) -> int:
    """Fork a worker, and return its pid. Its socket and its log arrive over the channel as file descriptors.

    `modules` are imported first. They are parts of torch that earlier workers imported on demand.
    """
    connection, log = socket.recv_fds(channel.socket, 1, 2)[1]
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    server = os.getpid()
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        _die_with(server)
        channel.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        _run_worker(Channel(socket.socket(fileno=connection)))
    with contextlib.suppress(OSError):
        os.setpgid(child, child)  # here too, so that the group exists before the parent can signal it
    os.close(connection)
    os.close(log)
    return child
