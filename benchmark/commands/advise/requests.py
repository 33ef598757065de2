"""The requests that only `advise` sends to a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.commands.advise import messages
from benchmark.process.requests import Request


class AuditRewriteRules(Request[list[str]]):
    """Try each of the user's rewrite rules on its own example. The reply says what is wrong with those that fail."""

    settings: Settings
    rules: Sequence[Any]  # a Python program's own


class Propose(Request[messages.Proposed]):
    """Find other ways to make a call, which give its result on its own inputs."""

    case: Case
    settings: Settings
    seed: int
    rules: Sequence[Any]  # a Python program's own


class SurveyStep(Request[messages.Survey | None]):
    """Trace a model or a function, and list the calls inside it. The reply is None for a plain operator."""

    case: Case
    settings: Settings
    seed: int
    rules: Sequence[Any]


class SurveyChanges(Request[messages.StepSurvey | None]):
    """Run a whole step, and find and check the changes that apply. The reply is None for a plain operator."""

    case: Case
    settings: Settings
    seed: int
    rules: Sequence[Any]


class TimeChanges(Request[messages.StepTimes]):
    """Run a whole step, and time variants of it in turn with the unchanged one."""

    case: Case
    settings: Settings
    seed: int
    variants: Sequence[messages.Variant]
    rounds: int
    seconds: float  # after which no further round begins
    keeps_pages: bool  # have glibc keep its freed memory, so that no variant takes page faults


StepRequest = SurveyChanges | TimeChanges
