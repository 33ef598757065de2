"""Answers a worker's requests in the caller's own process, on its own objects, and leaves it as it was found.

Nothing here touches the allocator, the garbage collector or `torch.compile`'s caches.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.calls.worker import prepared, set_up, state
from benchmark.calls.worker.borrowed import BorrowedTensor
from benchmark.calls.worker.snapshot import Snapshot
from benchmark.process import requests
from benchmark.process.messages import ResolvedSettings
from benchmark.process.worker import loading, process_state, switches
from benchmark.process.worker.conversation import with_room_for_frames
from benchmark.process.worker.devices import device_for
from benchmark.rules.rule import Rule
from benchmark.rules.user_rules import USER_RULES
from benchmark.worker import serve


@cache
def _resolve_once(settings: Settings) -> ResolvedSettings:
    """Resolve settings, and cache that: describing a machine takes milliseconds, or 0.1 s with a GPU."""
    return serve.resolve_settings(requests.ResolveSettings(settings))


class CallersProcess:
    """The `Host` of a `LocalPool`.

    `rules` and `tensors` are the caller's functions and tensors, by the names that its cases use. `others` are further
    objects, such as modules, whose state has to be restored too.
    """

    def __init__(self, rules: Mapping[str, Rule], tensors: Mapping[str, Tensor], others: Sequence[Any]) -> None:
        self._rules = rules
        self._tensors = tensors
        self._others = others
        self._entered: Settings | None = None  # whose threads and switches are in force
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Make the caller's objects known to cases, and afterwards restore them and torch's global state."""
        serve.warm_imports()
        self._threads = torch.get_num_threads()
        self._switches = switches.snapshot()
        with self._stack as stack:
            stack.callback(self._leave_settings)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(process_state.left_to_users_code())
            borrowed_tensors = {name: BorrowedTensor(tensor) for name, tensor in self._tensors.items()}
            stack.callback(Snapshot(self._others, self._tensors.values(), is_complete=True).restore, keeps_logs=True)
            stack.callback(state.forget_all)
            for tensor in borrowed_tensors.values():
                stack.callback(tensor.give_back)
            stack.enter_context(patch.dict(loading.TENSORS, borrowed_tensors))
            stack.callback(_forget_rules, self._rules)
            USER_RULES.update(self._rules)
            for forget in (prepared.stop_sharing, set_up.forget_modules):  # they know objects by names that recur
                forget()
                stack.callback(forget)
            yield

    def worker(self, load: tuple[str, ...], settings: Settings | None) -> Callable[[requests.Request[Any]], Any]:
        """Load the given sources, and return a function that answers requests under these settings."""
        for source in load:
            loading.load(source)
        slots = serve.Slots()
        table = serve.handlers(slots) | {
            **requests.ResolveSettings.handled_by(lambda request: self._resolve_settings(request.settings)),
            **requests.Release.handled_by(lambda request: slots.release_subjects_only(request.keep_slots)),
        }

        @with_room_for_frames
        def answer(request: requests.Request[Any]) -> Any:
            self._enter_settings(settings)
            return slots.answer(table, request, (Exception, SystemExit))

        return answer

    def _resolve_settings(self, settings: Settings) -> ResolvedSettings:
        """Resolve settings with the caller's threads as the default, and refuse those that could not be undone."""
        if settings.allocator != "system" or settings.flush_denormal:
            name = "flush_denormal" if settings.flush_denormal else "allocator"
            raise UsageError(f"{name} cannot be taken back in your own process; leave out either it or isolate=False")
        resolved = _resolve_once(replace(settings, threads=settings.threads or self._threads))
        self._leave_settings()
        self._stack.enter_context(device_for(str(resolved.settings.device)).borrowed())
        return resolved

    def _enter_settings(self, settings: Settings | None) -> None:
        """Switch to these settings' threads, switches and device, unless they are in force already."""
        if settings is not None and settings != self._entered:
            self._leave_settings()
            self._set_threads(settings.threads or self._threads)
            switches.apply(settings.switches)
            switches.remember()
            device_for(str(settings.device)).make_current()
            self._entered = settings

    def _leave_settings(self) -> None:
        """Switch back to the caller's own threads and switches."""
        self._entered = None
        self._set_threads(self._threads)
        switches.forget()
        switches.put_back(self._switches)

    def _set_threads(self, threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _forget_rules(rules: Mapping[str, Rule]) -> None:
    for name in rules:
        USER_RULES.pop(name, None)
