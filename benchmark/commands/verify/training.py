"""The check `gradients`: every trial that has passed, again as training would run it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmark.base.vocabulary import CheckVerdict, Flag, Status
from benchmark.commands.verify.trial_runner import CheckResult, TrialRunner, skipped
from benchmark.correctness import variations
from benchmark.correctness.harness import TrialResult
from benchmark.correctness.matches import GIVEN, ProblemMatch, Trial
from benchmark.correctness.messages import Training, Variation

# A candidate may decline these with an error.
_OPTIONAL = {Training.TWICE: "a second backward", Training.SECOND_DERIVATIVE: "second derivatives"}
_MOST_COMPILED_SHAPES = 2


def gradients(series: TrialRunner, other_weights: bool, in_eval_mode: bool, varies: bool) -> CheckResult:
    """`varies`: other inputs than the given ones are tried, since those without gradients were right."""
    first = series.harness.run_trial(GIVEN, backward=True)
    if not first.reference_info.gradients:
        return skipped("the reference has none")
    if first.failure and first.failure.status == Status.ERROR and _must_have_backward(series, first.failure.reason):
        return series.failure(replace(first, must_answer=True))
    if not first.is_right or first.judgement.missing_part:
        finding = series.sum_up([first])
        is_skipped = finding.outcome is CheckVerdict.SKIPPED
        return replace(finding, flag=Flag.NO_BACKWARD, untried=["backward"], refused=0) if is_skipped else finding
    untried: list[str] = []

    def tries() -> Iterator[TrialResult]:
        yield first
        for trial, changes in (
            _trials(series, other_weights, in_eval_mode, len(first.reference_info.gradients)) if varies else ()
        ):
            for tried in series.each([trial], backward=True, **changes):
                if tried.reference_info.gradients and tried.is_refused and tried.scenario.training in _OPTIONAL:
                    untried.append(f"{_OPTIONAL[tried.scenario.training]}, which it does not offer")
                elif tried.reference_info.gradients:
                    yield tried

    return replace(series.sum_up(tries()), untried=untried)


def _must_have_backward(series: TrialRunner, error: str) -> bool:
    """Return whether an error in backward is a fault. A function may say that it has none; a solution needs none."""
    return not isinstance(series.harness.match, ProblemMatch) and not error.startswith("NotImplementedError")


def _trials(
    series: TrialRunner, other_weights: bool, in_eval_mode: bool, gradients: int
) -> Iterator[tuple[Trial, dict[str, Any]]]:
    harness, passed = series.harness, [one for one in series.passed if not one.scenario.backward]
    small, weights = harness.small_sizes, {"other_weights": other_weights}
    plain = Trial("", sizes=small)
    for training in (Training.INTERLEAVED, *_OPTIONAL):
        yield plain, {"training": training, **weights}
    for layout in ("transposed", "expanded"):
        yield Trial(f"{layout} gradients", sizes=small), {"gradient_layout": layout}
    for place in (0, -1) if gradients > 1 else ():
        yield Trial("one input that requires a gradient", sizes=small), {"only_gradient": place}
    if in_eval_mode:
        yield Trial("modules in eval mode", sizes=small), {"is_eval": True, **weights}
    usual = [Trial(f"values around {scale:g}", Variation("normal", scale), small) for scale in (10, 1e-3)]
    trials = [(one, None) for one in (Trial("normal values", variations.NORMAL, small), *usual)]
    again = [(one.trial, one.scenario.sentinel) for one in passed if not one.scenario.other_weights]
    if harness.match.backend != "eager":  # each further shape is compiled again
        shapes = [one.sizes for one, _ in again if one.sizes not in (small, None)][:_MOST_COMPILED_SHAPES]
        again = [pair for pair in again if pair[0].sizes in (small, None, *shapes)]
    for trial, sentinel in {
        repr((one.variation, one.sizes, one.dtype, s)): (one, s) for one, s in trials + again
    }.values():
        yield trial, {"gradients": variations.gradients_on(trial), "sentinel": sentinel, **weights}
