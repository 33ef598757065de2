"""The requests that `overhead` sends to a worker. worker/planning.py answers them."""

from __future__ import annotations

from typing import Any

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.commands.overhead.rungs import RungCase
from benchmark.process.requests import Request


class ListUserRungs(Request[list[str]]):
    """List the names of the rungs that the loaded files have added."""


class FindTinyCase(Request[Case]):
    """Find a call of an operator on 1x1 tensors that works, or check a call that the user wrote."""

    wanted: str | Case
    settings: Settings


class GrowCase(Request[list[tuple[int, Case]]]):
    """Make a case at growing sizes. The reply has each with the number of elements of its largest input."""

    case: Case
    settings: Settings


class ProfileRung(Request[list[dict[str, Any]]]):
    """Profile one rung. The reply has each event's name, calls and times for one call."""

    case: RungCase
    settings: Settings
