"""A series of trials as one finding. A failure among them is shrunk to a small input."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.base.errors import one_line
from benchmark.base.units import plural
from benchmark.base.vocabulary import CheckVerdict, Flag
from benchmark.correctness import requests, variations
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.locating import FaultLocation
from benchmark.correctness.matches import Trial
from benchmark.correctness.messages import Training, Variation

_SHRINKING_SECONDS = 3
_TRAINING = {
    Training.ONCE: ", with gradients on",
    Training.INTERLEAVED: ", with another forward call before backward",
    Training.TWICE: ", in a second backward",
    Training.SECOND_DERIVATIVE: ", in the second derivative",
}


@dataclass
class CheckResult:
    outcome: CheckVerdict
    reason: str | None = None
    max_error: float | None = None
    shown_by: TrialResult | None = None
    trials: int = 0
    refused: int = 0
    flag: Flag | None = None
    untried: list[str] = field(default_factory=list)  # what a user might take the check to cover
    located: FaultLocation | None = None


def skipped(reason: str, *untried: str) -> CheckResult:
    return CheckResult(CheckVerdict.SKIPPED, reason, untried=[*untried])


@dataclass
class TrialRunner:
    harness: Harness
    given: TrialResult  # the trial of the inputs as they are
    sees_error: bool = False  # see `Strength`; of any trial so far
    sees_inputs: bool = False
    passed: list[TrialResult] = field(default_factory=list)  # of the checks that vary the inputs

    def gauge(self, tried: TrialResult) -> None:
        """Right after the trial, which the reference still holds."""
        if tried.is_right and not (self.sees_error and self.sees_inputs) and not tried.scenario.only_forms:
            with contextlib.suppress(ReferenceFailed):
                strength = self.harness.ask_reference(requests.GaugeStrength())
                self.sees_error |= strength.sees_error
                self.sees_inputs |= strength.sees_inputs

    def _problem(self, tried: TrialResult) -> str | None:
        """No statistics can be kept of an empty batch, so what is written then is let pass."""
        return tried.wrong or (
            None if self.given.judgement.mutation or tried.trial.is_empty else tried.judgement.mutation
        )

    def vary(self, trials: Iterable[Trial], gauges: bool = False, **changes: Any) -> CheckResult:
        return self.sum_up(self.each(trials, **changes), gauges)

    def each(self, trials: Iterable[Trial], **changes: Any) -> Iterator[TrialResult]:
        """Those that change anything, and that the reference runs on."""
        for trial in trials:
            is_idle = trial.variation != Variation() and not trial.dtype
            plain = replace(trial, variation=Variation())
            if not (is_idle and self.harness.match.references(trial) == self.harness.match.references(plain)):
                with contextlib.suppress(ReferenceFailed):
                    yield self.harness.run_trial(trial, **changes)

    def sum_up(self, tries: Iterable[TrialResult], gauges: bool = False) -> CheckResult:
        answered, refused = list[TrialResult](), list[TrialResult]()
        for tried in tries:
            if self._problem(tried):
                return replace(self.failure(tried), trials=len(answered) + 1, refused=len(refused))
            (refused if tried.failure else answered).append(tried)
            self.passed += (
                [] if tried.failure else [replace(tried, reference_info=tried.reference_info._replace(weights=None))]
            )
            if gauges:
                self.gauge(tried)
        reason = next(
            filter(
                None,
                (one.judgement.missing_part for one in answered if one.scenario.backward or one.scenario.other_weights),
            ),
            None,
        )
        outcome = CheckVerdict.PASS if answered and not reason else CheckVerdict.SKIPPED
        if refused and (failure := refused[0].failure):
            inputs = f"{len(refused)} of {plural(len(refused) + len(answered), 'input')}"
            reason = (
                f"it refuses {inputs} with an error, such as {self._label(refused[0])}: {one_line(failure.reason, 160)}"
            )
        elif not answered:
            reason = "the reference takes no such inputs, or their values are given"
        # An error of a huge value would say nothing of the others.
        errors = [
            one.judgement.max_error
            for one in answered
            if not one.trial.variation.scale and one.judgement.max_error is not None
        ]
        return CheckResult(
            outcome, reason, None if gauges else max(errors, default=None), None, len(answered), len(refused)
        )

    def _label(self, tried: TrialResult) -> str:
        trial = tried.trial
        sizes = self.harness.match.describe(trial.sizes) if trial.sizes else ""
        inputs = " of ".join(filter(None, [" in ".join(filter(None, [trial.label, trial.dtype])), sizes]))
        return (inputs or "the given inputs") + (_TRAINING[tried.scenario.training] if tried.scenario.backward else "")

    def failure(self, tried: TrialResult) -> CheckResult:
        tried = self._shrunk(tried)
        return CheckResult(
            CheckVerdict.FAIL, f"on {self._label(tried)}, {self._problem(tried)}", tried.judgement.max_error, tried, 1
        )

    def _shrunk(self, tried: TrialResult) -> TrialResult:
        """The smallest inputs that are found to fail in the same way."""
        harness, scenario = self.harness, vars(tried.scenario)
        sizes, end = dict(tried.trial.sizes or harness.match.sizes), harness.pool.clock() + _SHRINKING_SECONDS
        for steps in variations.smaller(harness.match, sizes):
            for smaller in steps:
                if harness.has_hung or harness.pool.clock() > end:
                    return tried
                with contextlib.suppress(ReferenceFailed):
                    other = harness.run_trial(replace(tried.trial, sizes=smaller), **scenario)
                    if _kind_of(other) == _kind_of(tried) and self._problem(other):
                        tried = other
                        sizes.update(smaller)
                        break
        return tried


def _kind_of(tried: TrialResult) -> tuple[Any, ...]:
    """How far a kernel reaches out of bounds depends on the sizes."""
    return tried.failure and re.sub(r"[\d,]+ elements?", "", tried.failure.reason), bool(tried.judgement.form)
