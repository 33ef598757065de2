"""Puts a worker's process into the state that a `Settings` describes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmark import backends
from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.process import cgroups
from benchmark.process.worker import allocator, heap, switches
from benchmark.process.worker.devices import choose_device, device_for, hide_gpus
from benchmark.process.worker.loading import MODULES
from benchmark.rules.user_rules import USER_RULES

_GRAD_MODES: dict[str, Callable[[], Any]] = {
    "off": torch.no_grad,
    "record": torch.enable_grad,
    "inference": torch.inference_mode,
}
_MOST_THREADS = 4096
_PARALLEL_ELEMENTS = 2**15  # torch's grain: the work that it gives each thread at least
_DEFAULT_THREADS: list[int] = []
_is_users = False


def forward_mode(settings: Settings, grad_mode: str) -> Callable[[], Any]:
    """What a forward call runs under. Autocast keeps no cast weights: a model pays for them in every step too."""
    if settings.autocast is None:
        return _GRAD_MODES[grad_mode]
    kind, dtype = device_for(str(settings.device)).type, getattr(torch, settings.autocast)

    @contextlib.contextmanager
    def mode() -> Iterator[None]:
        with _GRAD_MODES[grad_mode](), torch.autocast(kind, dtype, cache_enabled=False):
            yield

    return mode


def _usual_threads() -> int:
    """torch's own, but within a quota of CPU time, which torch does not read."""
    quota = None if "OMP_NUM_THREADS" in os.environ else cgroups.cpu_quota()
    return min(torch.get_num_threads(), max(int(quota), 1)) if quota else torch.get_num_threads()


def settle(settings: Settings) -> Settings:
    if not _DEFAULT_THREADS:
        _DEFAULT_THREADS.append(_usual_threads())
    if (settings.threads or 0) > _MOST_THREADS:
        raise UsageError(f"threads must be at most {_MOST_THREADS}, not {settings.threads}")
    if settings.allocator == "warm" and not heap.is_glibc():
        raise UsageError("--allocator warm needs glibc's own malloc; use --allocator system")
    if settings.flush_denormal and not torch.set_flush_denormal(False):
        raise UsageError("this CPU cannot flush denormals")
    backends.find(settings.backend, MODULES)
    switches.check(settings.switches)
    torch.set_num_threads(settings.threads or _DEFAULT_THREADS[0])
    return replace(
        settings,
        device=choose_device(settings.device),
        threads=torch.get_num_threads(),
    )


def enter(settings: Settings, leaves_heap_alone: bool = False) -> None:
    """Once in a process, before its first case. Starts what the first call of any operator would have to."""
    assert settings.device is not None and settings.threads is not None
    if settings.device == "cpu" and not (MODULES or USER_RULES):  # the user's own code may want a GPU beside the CPU
        hide_gpus()
    device_for(settings.device).start()
    if settings.allocator == "warm":
        heap.keep_pages()
    elif heap.can_be_steered() and not leaves_heap_alone:
        heap.HEAP.steer()
    apply(settings, seed=0)  # before the threads start: they inherit the denormal mode
    switches.remember()
    leaf = torch.ones(_PARALLEL_ELEMENTS * settings.threads, requires_grad=True)
    (leaf * leaf).sum().backward()
    if settings.device == "cpu":
        allocator.limit_to_free_memory()


@contextlib.contextmanager
def left_to_users_code() -> Iterator[None]:
    """Within this, torch's state stays as the user's code sets it: under pytest, and in the caller's own process."""
    global _is_users
    switches.forget()
    _is_users = True
    try:
        yield
    finally:
        _is_users = False


def apply(settings: Settings, seed: int) -> None:
    """Before each case, since the one before may have changed these."""
    if _is_users:
        return
    assert settings.device is not None and settings.threads is not None
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(settings.flush_denormal)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    switches.apply(settings.switches)
    torch.default_generator.manual_seed(seed)
    device_for(settings.device).make_current()
    if settings.device != "cpu":
        torch.manual_seed(seed)
