"""Puts a worker's process into the state that a `Settings` describes.

`resolve` checks the settings and fills in defaults, `enter` sets the process up once, and `apply` runs before each
case.
"""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmark import backends
from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.process import cgroups
from benchmark.process.worker import heap, host, switches
from benchmark.process.worker.devices import choose_device, device_for, hide_gpus
from benchmark.process.worker.loading import MODULES
from benchmark.rules.user_rules import USER_RULES

_GRAD_MODES: dict[str, Callable[[], Any]] = {
    "off": torch.no_grad,
    "record": torch.enable_grad,
    "inference": torch.inference_mode,
}
_MOST_THREADS = 4096  # any more is taken for a mistake
_PARALLEL_ELEMENTS = 2**15  # torch's grain: the work that it gives each thread at least
_default_threads: int | None = None  # read once, before any settings have changed torch's number
_is_left_to_user = False  # see `left_to_users_code`


def forward_mode(settings: Settings, grad_mode: str) -> Callable[[], Any]:
    """Return a factory for the context that a forward call runs in: its grad mode, and autocast if that is set.

    Autocast does not cache the weights that it casts, since a model pays for those casts in every step too.
    """
    if settings.autocast is None:
        return _GRAD_MODES[grad_mode]
    device_type = device_for(str(settings.device)).type
    dtype = getattr(torch, settings.autocast)

    @contextlib.contextmanager
    def mode() -> Iterator[None]:
        with _GRAD_MODES[grad_mode](), torch.autocast(device_type, dtype, cache_enabled=False):
            yield

    return mode


def _usual_threads() -> int:
    """Return torch's default number of threads, lowered to a container's CPU quota, which torch does not read."""
    quota = None if "OMP_NUM_THREADS" in os.environ else cgroups.cpu_quota()
    return min(torch.get_num_threads(), max(int(quota), 1)) if quota else torch.get_num_threads()


def resolve(settings: Settings) -> Settings:
    """Return the settings with their device and threads filled in. Raises `UsageError` if they cannot work here."""
    global _default_threads
    if _default_threads is None:
        _default_threads = _usual_threads()
    if (settings.threads or 0) > _MOST_THREADS:
        raise UsageError(f"threads must be at most {_MOST_THREADS}, not {settings.threads}")
    if settings.allocator == "warm" and not heap.is_glibc():
        raise UsageError("--allocator warm needs glibc's own malloc; use --allocator system")
    if settings.flush_denormal and not torch.set_flush_denormal(False):
        raise UsageError("this CPU cannot flush denormals to zero; leave out --flush-denormal")
    backends.find(settings.backend, MODULES)
    switches.check(settings.switches)
    torch.set_num_threads(settings.threads or _default_threads)
    return replace(
        settings,
        device=choose_device(settings.device),
        threads=torch.get_num_threads(),
    )


def enter(settings: Settings, leaves_heap_alone: bool = False) -> None:
    """Set the process up for resolved settings, once, before its first case.

    It also starts the device, the thread pool and autograd, so that no operator's first call pays for those.
    """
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
        _limit_to_free_memory()


def _limit_to_free_memory() -> None:
    """Make an allocation beyond the free memory fail at once, with its size, so that the machine never swaps."""
    held = host.data_bytes()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if held is not None and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (held + host.available_bytes(), hard))


@contextlib.contextmanager
def left_to_users_code() -> Iterator[None]:
    """Switch `apply` off within the block, so that torch's state stays as the user's code sets it.

    That is wanted under pytest, and in the caller's own process.
    """
    global _is_left_to_user
    switches.forget()
    _is_left_to_user = True
    try:
        yield
    finally:
        _is_left_to_user = False


def apply(settings: Settings, seed: int) -> None:
    """Reset torch's threads, modes, switches and seed before a case, since the one before may have changed them."""
    if _is_left_to_user:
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
