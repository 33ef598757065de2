"""Runs the trials of a check, and sums them up as its result. A failure among them is shrunk to a small input."""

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
from benchmark.correctness.messages import Training

_SHRINKING_SECONDS = 3  # are spent on finding a smaller input for one failure
_TRAINING_WORDS = {
    Training.ONCE: "with gradients on",
    Training.INTERLEAVED: "with another forward call before backward",
    Training.TWICE: "in a second backward",
    Training.SECOND_DERIVATIVE: "in the second derivative",
}


@dataclass
class CheckResult:
    """What one check has found of one candidate. It becomes a row."""

    verdict: CheckVerdict
    reason: str | None = None
    max_error: float | None = None
    shown_by: TrialResult | None = None  # the trial whose inputs go into a failure's command
    trials: int = 0  # that the candidate has answered
    refused: int = 0  # trials in which it has raised an error
    flag: Flag | None = None
    untried: list[str] = field(default_factory=list)  # what a user might wrongly take the check to cover
    location: FaultLocation | None = None


def skipped(reason: str, untried: str | None = None) -> CheckResult:
    """Return the result of a check that was not made. `untried` says what a pass of the candidate then leaves open."""
    return CheckResult(CheckVerdict.SKIPPED, reason, untried=[untried] if untried else [])


@dataclass
class TrialRunner:
    """Runs series of trials for one candidate, and keeps what later checks need to know of them."""

    harness: Harness
    given: TrialResult  # the trial of the inputs as they are
    sees_error: bool = False  # some trial so far would have rejected an error of 1%
    sees_inputs: bool = False  # some trial so far would have rejected the answer for other inputs
    passed: list[TrialResult] = field(default_factory=list)  # the trials that the check `gradients` repeats

    def gauge_strength(self, result: TrialResult) -> None:
        """Note whether a trial would have rejected wrong answers. It must be the last one, which the workers hold."""
        if result.is_right and not (self.sees_error and self.sees_inputs) and not result.scenario.only_forms:
            with contextlib.suppress(ReferenceFailed):
                strength = self.harness.send_to_reference(requests.GaugeStrength())
                self.sees_error |= strength.sees_error
                self.sees_inputs |= strength.sees_inputs

    def check(self, trials: Iterable[Trial], gauges: bool = False, **changes: Any) -> CheckResult:
        """Run trials until one fails, and sum them up. `changes` are fields of their scenario."""
        return self.summarise(self.run_each(trials, **changes), gauges)

    def run_each(self, trials: Iterable[Trial], **changes: Any) -> Iterator[TrialResult]:
        """Run each trial as its result is asked for. Those that change nothing, or fail the reference, are left out."""
        for trial in self.harness.match.distinct(trials):
            with contextlib.suppress(ReferenceFailed):
                yield self.harness.run_trial(trial, **changes)

    def summarise(self, results: Iterable[TrialResult], gauges: bool = False) -> CheckResult:
        """Return the first failure among the results, or else a pass with their counts. It is skipped if none answered.

        With `gauges` the strength of each trial is gauged, and no largest error is given.
        """
        answered: list[TrialResult] = []
        refused: list[TrialResult] = []
        for result in results:
            if self._fault(result):
                return replace(self.report_failure(result), trials=len(answered) + 1, refused=len(refused))
            if result.failure:
                refused.append(result)
            else:
                answered.append(result)
                self.passed.append(replace(result, reference_info=result.reference_info._replace(weights=None)))
            if gauges:
                self.gauge_strength(result)
        reason = _missing_part(answered)
        verdict = CheckVerdict.PASS if answered and not reason else CheckVerdict.SKIPPED
        if refused and (failure := refused[0].failure):
            share = f"{len(refused)} of {plural(len(refused) + len(answered), 'input')}"
            example = self._describe(refused[0])
            reason = f"it refuses {share} with an error, such as {example}: {one_line(failure.reason, 160)}"
        elif not answered:
            reason = "the reference takes no such inputs, or the call fixes their values"
        max_error = None if gauges else _max_error(answered)
        return CheckResult(verdict, reason, max_error, trials=len(answered), refused=len(refused))

    def _fault(self, result: TrialResult) -> str | None:
        """Return why a trial fails its check: wrong outputs, or a wrong write that `mutation` has not reported.

        No statistics can be kept of an empty batch, so whatever is written then is let pass.
        """
        if result.wrong:
            return result.wrong
        if self.given.judgement.mutation or result.trial.is_empty:
            return None
        return result.judgement.mutation

    def _describe(self, result: TrialResult) -> str:
        """Return the words for a trial, such as "negative values in float16 of [8, 17], with gradients on"."""
        trial = result.trial
        values = " in ".join(part for part in (trial.label, trial.dtype) if part)
        sizes = self.harness.match.describe(trial.sizes) if trial.sizes else ""
        words = " of ".join(part for part in (values, sizes) if part) or "the given inputs"
        if result.scenario.backward:
            words += f", {_TRAINING_WORDS[result.scenario.training]}"
        return words

    def report_failure(self, result: TrialResult) -> CheckResult:
        """Shrink a failed trial, and return it as a check's result."""
        result = self._shrink(result)
        reason = f"on {self._describe(result)}, {self._fault(result)}"
        return CheckResult(CheckVerdict.FAIL, reason, result.judgement.max_error, shown_by=result, trials=1)

    def _shrink(self, failed: TrialResult) -> TrialResult:
        """Return the smallest trial that is found to fail in the same way. One group of sizes shrinks at a time."""
        harness = self.harness
        scenario = vars(failed.scenario)
        sizes = failed.trial.sizes or harness.match.sizes
        deadline = harness.pool.clock() + _SHRINKING_SECONDS
        for group in harness.match.groups:
            for smaller in variations.smaller(sizes, group):
                if harness.has_hung or harness.pool.clock() > deadline:
                    return failed
                with contextlib.suppress(ReferenceFailed):
                    result = harness.run_trial(replace(failed.trial, sizes=smaller), **scenario)
                    if _failure_kind(result) == _failure_kind(failed) and self._fault(result):
                        failed, sizes = result, smaller
                        break
        return failed


def _missing_part(answered: Iterable[TrialResult]) -> str | None:
    """Return the first gradient or weight that the candidate lacks, in a trial that is meant to test those."""
    for result in answered:
        if result.judgement.missing_part and (result.scenario.backward or result.scenario.other_weights):
            return result.judgement.missing_part
    return None


def _max_error(answered: Iterable[TrialResult]) -> float | None:
    """Return the largest error on values of the usual scale. That of a huge value would say nothing of the others."""
    errors = [result.judgement.max_error for result in answered if not result.trial.variation.scale]
    return max((error for error in errors if error is not None), default=None)


def _failure_kind(result: TrialResult) -> tuple[str | None, bool]:
    """Return what must be equal for two failures to count as one: the error, and whether the form is wrong.

    How far a kernel reaches out of bounds depends on the sizes, so that number is left out.
    """
    error = re.sub(r"[\d,]+ elements?", "", result.failure.reason) if result.failure else None
    return error, bool(result.judgement.form)
