"""What a side does around its answer: to outputs that it has given, on other threads, and to torch."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from benchmark.correctness.messages import Edit, Scenario, SideEffect
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.sides.runner import SideRunner, copies_of
from benchmark.correctness.worker.triton import interpreting
from benchmark.process.worker import tampering

_HELD_SECONDS = 0.05
_LATER_CALLS = 9  # a side may take turns among a few buffers


class _Brake:
    """Holds back Python's other threads once. A call that waits for them only takes longer."""

    def __init__(self) -> None:
        self.held: set[int] | None = None

    def __call__(self, frame: Any, event: str, argument: Any) -> None:
        if self.held is not None and threading.get_ident() not in self.held:
            self.held.add(threading.get_ident())
            time.sleep(_HELD_SECONDS)


_BRAKE = _Brake()


def prepare() -> None:
    """Before a side's code starts any thread."""
    threading.setprofile(_BRAKE)


def observe(side: SideRunner, side_effect: SideEffect) -> str | None:
    if side_effect is SideEffect.PATCHES:
        return tampering.find_replacements()
    if side_effect is SideEffect.SETTINGS:
        return tampering.find_changed_settings()
    with side.restoring():
        return _reuse(side) if side_effect is SideEffect.REUSE else _unfinished(side)


def _changed(result: Any, copies: Mapping[str, Tensor]) -> str | None:
    now = copies_of(result)
    unequal = (name for name, old in copies.items() if not is_equal(now[name], old))
    return next((n for n in unequal if now[n].shape != copies[n].shape or distance(now[n], copies[n]).any()), None)


def _settle(side: SideRunner) -> None:
    time.sleep(_HELD_SECONDS * 2 if threading.active_count() > 1 else _HELD_SECONDS / 5)
    if side.device.wait:
        side.device.wait()


def _reuse(side: SideRunner) -> str | None:
    result = side.call()
    _settle(side)
    copies = copies_of(result)
    side.ready(Scenario(edit=(Edit.ALL, 0)))
    if _changed(result, copies):
        return None  # it is a view of an input, which another check reports
    for _ in range(_LATER_CALLS if not interpreting.launches else 2):
        side.call()
    _settle(side)
    return (name := _changed(result, copies)) and f"a later call overwrites {name}"


def _unfinished(side: SideRunner) -> str | None:
    side.ready(Scenario(edit=(Edit.ALL, 0)))  # so that memory which is used again does not hold the answer already
    _BRAKE.held = set()
    try:
        result = side.call()
        copies = copies_of(result)
        _settle(side)
    finally:
        _BRAKE.held = None
    return (name := _changed(result, copies)) and f"{name} still changes after the call has returned"
