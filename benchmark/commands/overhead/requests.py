"""What `overhead` asks of a worker."""

from __future__ import annotations

from typing import Any

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.commands.overhead.rungs import RungCase
from benchmark.process.requests import Request


class ListUserRungs(Request[list[str]]):
    pass


class FindTinyCase(Request[Case]):
    wanted: str | Case
    settings: Settings


class GrowCase(Request[list[tuple[int, Case]]]):
    case: Case
    settings: Settings


class ProfileRung(Request[list[dict[str, Any]]]):
    case: RungCase
    settings: Settings
