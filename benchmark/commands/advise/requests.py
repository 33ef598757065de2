"""What `advise` asks of a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.commands.advise import messages
from benchmark.process.requests import Request


class AuditRewriteRules(Request[list[str]]):
    """What is wrong with the user's."""

    settings: Settings
    rules: Sequence[Any]  # a Python program's own


class Propose(Request[messages.Proposed]):
    case: Case
    settings: Settings
    seed: int
    rules: Sequence[Any]  # a Python program's own


class SurveyStep(Request[messages.Survey | None]):
    case: Case
    settings: Settings
    seed: int
    rules: Sequence[Any]
