"""Watches what a side does around its answer: to outputs that it has given, on other threads, and to torch."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from benchmark.correctness.messages import Edit, Scenario, SideEffect
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.sides.inspection import copy_outputs
from benchmark.correctness.worker.sides.runner import SideRunner
from benchmark.correctness.worker.triton import interpreting
from benchmark.process.worker import tampering

_DELAY_SECONDS = 0.05  # by which other threads are held back
_LATER_CALLS = 9  # a side may rotate among a few buffers
_LATER_INTERPRETED_CALLS = 2  # since Triton's interpreter is slow
_NEW_VALUES = Scenario(edit=(Edit.ALL, 0))


class _ThreadDelay:
    """A profile function that holds each of Python's other threads back once.

    Work that a call leaves to a thread then surely ends after the call has returned. A call that waits for its
    threads only takes longer.
    """

    def __init__(self) -> None:
        self.delayed: set[int] | None = None  # the threads that have been held back; None: it is switched off

    def __call__(self, frame: Any, event: str, argument: Any) -> None:
        if self.delayed is not None and threading.get_ident() not in self.delayed:
            self.delayed.add(threading.get_ident())
            time.sleep(_DELAY_SECONDS)


_THREAD_DELAY = _ThreadDelay()


def watch_new_threads() -> None:
    """Make threads that start from now on possible to hold back. Call it before any of a side's code runs."""
    threading.setprofile(_THREAD_DELAY)


def observe(side: SideRunner, side_effect: SideEffect) -> str | None:
    """Return the words for a side effect, if the side has it."""
    if side_effect is SideEffect.PATCHES:
        return tampering.find_replacements()
    if side_effect is SideEffect.SETTINGS:
        return tampering.find_changed_settings()
    with side.restoring():
        return _find_reused_output(side) if side_effect is SideEffect.REUSE else _find_unfinished_output(side)


def _changed_output(result: Any, copies: Mapping[str, Tensor]) -> str | None:
    """Return the name of the first output that no longer equals its copy."""
    current = copy_outputs(result)
    for name, old in copies.items():
        new = current[name]
        if not is_equal(new, old) and (new.shape != old.shape or distance(new, old).any()):
            return name
    return None


def _wait_for_leftover_work(side: SideRunner) -> None:
    """Give other threads and the device time to finish whatever a call has left to them."""
    time.sleep(_DELAY_SECONDS * 2 if threading.active_count() > 1 else _DELAY_SECONDS / 5)
    if side.device.wait:
        side.device.wait()


def _find_reused_output(side: SideRunner) -> str | None:
    """Keep one call's outputs, make more calls on new values, and say which output those have overwritten."""
    result = side.call()
    _wait_for_leftover_work(side)
    copies = copy_outputs(result)
    side.prepare(_NEW_VALUES)
    if _changed_output(result, copies):
        return None  # it is a view of an input, which another check reports
    for _ in range(_LATER_INTERPRETED_CALLS if interpreting.launches else _LATER_CALLS):
        side.call()
    _wait_for_leftover_work(side)
    name = _changed_output(result, copies)
    return f"a later call overwrites {name}" if name else None


def _find_unfinished_output(side: SideRunner) -> str | None:
    """Call a side while other threads are held back, and say which output changes after it has returned."""
    side.prepare(_NEW_VALUES)  # so that memory which is used again does not hold the answer already
    _THREAD_DELAY.delayed = set()
    try:
        result = side.call()
        copies = copy_outputs(result)
        _wait_for_leftover_work(side)
    finally:
        _THREAD_DELAY.delayed = None
    name = _changed_output(result, copies)
    return f"{name} still changes after the call has returned" if name else None
