"""A series of trials as one finding. A failure among them is shrunk to a small input."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.core import requests
from benchmark.core.errors import one_line
from benchmark.core.trials import Training, Variation
from benchmark.core.units import plural
from benchmark.core.vocabulary import Flag, Outcome
from benchmark.tasks.verify import plans
from benchmark.tasks.verify.contest import Contest, Invalid, Tried
from benchmark.tasks.verify.locating import Whereabouts
from benchmark.tasks.verify.matches import Trial

_SHRINKING_SECONDS = 3
_TRAINING = {
    Training.ONCE: ", with gradients on",
    Training.INTERLEAVED: ", with another forward call before backward",
    Training.TWICE: ", in a second backward",
    Training.SECOND_DERIVATIVE: ", in the second derivative",
}


@dataclass
class Finding:
    outcome: Outcome
    reason: str | None = None
    max_error: float | None = None
    shown_by: Tried | None = None
    trials: int = 0
    refused: int = 0
    flag: Flag | None = None
    untried: list[str] = field(default_factory=list)  # what a user might take the check to cover
    located: Whereabouts | None = None


def skipped(reason: str, *untried: str) -> Finding:
    return Finding(Outcome.SKIPPED, reason, untried=[*untried])


@dataclass
class Series:
    contest: Contest
    given: Tried  # the trial of the inputs as they are
    sees_error: bool = False  # see `Strength`; of any trial so far
    sees_inputs: bool = False
    passed: list[Tried] = field(default_factory=list)  # of the checks that vary the inputs

    def gauge(self, tried: Tried) -> None:
        """Right after the trial, which the reference still holds."""
        if tried.is_right and not (self.sees_error and self.sees_inputs) and not tried.exam.only_forms:
            with contextlib.suppress(Invalid):
                strength = self.contest.ask_reference(requests.GaugeStrength())
                self.sees_error |= strength.sees_error
                self.sees_inputs |= strength.sees_inputs

    def _problem(self, tried: Tried) -> str | None:
        """No statistics can be kept of an empty batch, so what is written then is let pass."""
        return tried.wrong or (None if self.given.judged.mutation or tried.trial.is_empty else tried.judged.mutation)

    def vary(self, trials: Iterable[Trial], gauges: bool = False, **changes: Any) -> Finding:
        return self.sum_up(self.each(trials, **changes), gauges)

    def each(self, trials: Iterable[Trial], **changes: Any) -> Iterator[Tried]:
        """Those that change anything, and that the reference runs on."""
        for trial in trials:
            is_idle = trial.variation != Variation() and not trial.dtype
            plain = replace(trial, variation=Variation())
            if not (is_idle and self.contest.match.references(trial) == self.contest.match.references(plain)):
                with contextlib.suppress(Invalid):
                    yield self.contest.try_(trial, **changes)

    def sum_up(self, tries: Iterable[Tried], gauges: bool = False) -> Finding:
        answered, refused = list[Tried](), list[Tried]()
        for tried in tries:
            if self._problem(tried):
                return replace(self.failure(tried), trials=len(answered) + 1, refused=len(refused))
            (refused if tried.failure else answered).append(tried)
            self.passed += [] if tried.failure else [replace(tried, brief=tried.brief._replace(weights=None))]
            if gauges:
                self.gauge(tried)
        reason = next(
            filter(None, (one.judged.lacks for one in answered if one.exam.backward or one.exam.other_weights)), None
        )
        outcome = Outcome.PASS if answered and not reason else Outcome.SKIPPED
        if refused and (failure := refused[0].failure):
            inputs = f"{len(refused)} of {plural(len(refused) + len(answered), 'input')}"
            reason = (
                f"it refuses {inputs} with an error, such as {self._label(refused[0])}: {one_line(failure.reason, 160)}"
            )
        elif not answered:
            reason = "the reference takes no such inputs, or their values are given"
        # An error of a huge value would say nothing of the others.
        errors = [
            one.judged.max_error
            for one in answered
            if not one.trial.variation.scale and one.judged.max_error is not None
        ]
        return Finding(
            outcome, reason, None if gauges else max(errors, default=None), None, len(answered), len(refused)
        )

    def _label(self, tried: Tried) -> str:
        trial = tried.trial
        sizes = self.contest.match.describe(trial.sizes) if trial.sizes else ""
        inputs = " of ".join(filter(None, [" in ".join(filter(None, [trial.label, trial.dtype])), sizes]))
        return (inputs or "the given inputs") + (_TRAINING[tried.exam.training] if tried.exam.backward else "")

    def failure(self, tried: Tried) -> Finding:
        tried = self._shrunk(tried)
        return Finding(
            Outcome.FAIL, f"on {self._label(tried)}, {self._problem(tried)}", tried.judged.max_error, tried, 1
        )

    def _shrunk(self, tried: Tried) -> Tried:
        """The smallest inputs that are found to fail in the same way."""
        contest, exam = self.contest, vars(tried.exam)
        sizes, end = dict(tried.trial.sizes or contest.match.sizes), contest.pool.clock() + _SHRINKING_SECONDS
        for steps in plans.smaller(contest.match, sizes):
            for smaller in steps:
                if contest.has_hung or contest.pool.clock() > end:
                    return tried
                with contextlib.suppress(Invalid):
                    other = contest.try_(replace(tried.trial, sizes=smaller), **exam)
                    if _kind_of(other) == _kind_of(tried) and self._problem(other):
                        tried = other
                        sizes.update(smaller)
                        break
        return tried


def _kind_of(tried: Tried) -> tuple[Any, ...]:
    """How far a kernel reaches out of bounds depends on the sizes."""
    return tried.failure and re.sub(r"[\d,]+ elements?", "", tried.failure.reason), bool(tried.judged.form)
