"""The check `gradients`: every trial that has passed, again as training would run it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmark.base.vocabulary import CheckVerdict, Flag, Status
from benchmark.commands.verify.trial_runner import CheckResult, TrialRunner, skipped
from benchmark.correctness import variations
from benchmark.correctness.harness import TrialResult
from benchmark.correctness.matches import GIVEN, Sizes, Trial
from benchmark.correctness.messages import Training, Variation
from benchmark.correctness.problem_match import ProblemMatch

# A candidate may decline these with an error. The words are for the list of what was not tried.
_OPTIONAL = {Training.TWICE: "a second backward", Training.SECOND_DERIVATIVE: "second derivatives"}
_MOST_COMPILED_SHAPES = 2  # are tried on a backend beyond the given and the small one, since each is compiled again

_Run = tuple[Trial, dict[str, Any]]  # a trial, and the fields of its scenario


def check_gradients(runner: TrialRunner, other_weights: bool, in_eval_mode: bool, varies: bool) -> CheckResult:
    """Run the given inputs through backward and then, if `varies`, many others.

    The flags say which earlier checks have left something worth repeating: other weights, eval mode, other inputs.
    """
    first = runner.harness.run_trial(GIVEN, backward=True)
    if not first.reference_info.gradients:
        if first.scenario.shared == frozenset():
            return skipped("the two sides take no input in the same form", "backward")
        return skipped("the reference has no gradients")
    if first.failure and first.failure.status == Status.ERROR and _must_have_backward(runner, first.failure.reason):
        return runner.report_failure(replace(first, must_answer=True))
    if not first.is_right or first.judgement.missing_part:
        summary = runner.summarise([first])
        if summary.verdict is CheckVerdict.SKIPPED:
            return replace(summary, flag=Flag.NO_BACKWARD, untried=["backward"], refused=0)
        return summary
    untried: list[str] = []

    def results() -> Iterator[TrialResult]:
        yield first
        if not varies:
            return
        gradient_count = len(first.reference_info.gradients)
        runs = [
            *_ways_of_training(runner.harness.small_sizes, other_weights, in_eval_mode, gradient_count),
            *_other_inputs(runner, other_weights),
        ]
        for trial, changes in runs:
            for result in runner.run_each([trial], backward=True, **changes):
                if not result.reference_info.gradients:
                    continue
                if result.is_refused and result.scenario.training in _OPTIONAL:
                    untried.append(f"{_OPTIONAL[result.scenario.training]}, which it does not offer")
                else:
                    yield result

    return replace(runner.summarise(results()), untried=untried)


def _must_have_backward(runner: TrialRunner, error: str) -> bool:
    """Return whether an error in backward is a fault. A function may say that it has none; a solution needs none."""
    return not isinstance(runner.harness.match, ProblemMatch) and not error.startswith("NotImplementedError")


def _ways_of_training(
    small: Sizes | None, other_weights: bool, in_eval_mode: bool, gradient_count: int
) -> Iterator[_Run]:
    """Yield the runs that keep the inputs' values, and use backward in other ways."""
    for training in (Training.INTERLEAVED, *_OPTIONAL):
        yield Trial("", sizes=small), {"training": training, "other_weights": other_weights}
    for layout in ("transposed", "expanded"):
        yield Trial(f"{layout} gradients", sizes=small), {"gradient_layout": layout}
    if gradient_count > 1:
        for index in (0, -1):
            yield Trial("one input that requires a gradient", sizes=small), {"only_gradient": index}
    if in_eval_mode:
        yield Trial("modules in eval mode", sizes=small), {"is_eval": True, "other_weights": other_weights}


def _other_inputs(runner: TrialRunner, other_weights: bool) -> Iterator[_Run]:
    """Yield a run for normal values at three scales, and for each trial that has passed without gradients, once."""
    small = runner.harness.small_sizes
    trials: list[tuple[Trial, tuple[int, int] | None]] = [  # each with its sentinel
        (Trial("normal values", variations.NORMAL, small), None),
        (Trial("values around 10", Variation("normal", 10), small), None),
        (Trial("values around 0.001", Variation("normal", 1e-3), small), None),
    ]
    passed = [result for result in runner.passed if not (result.scenario.backward or result.scenario.other_weights)]
    if runner.harness.match.backend != "eager":
        further = [result.trial.sizes for result in passed if result.trial.sizes not in (small, None)]
        compiled = [small, None, *further[:_MOST_COMPILED_SHAPES]]
        passed = [result for result in passed if result.trial.sizes in compiled]
    trials += [(result.trial, result.scenario.sentinel) for result in passed]
    # Sizes are a dictionary, which cannot be a key itself.
    distinct = {
        repr((trial.variation, trial.sizes, trial.dtype, sentinel)): (trial, sentinel) for trial, sentinel in trials
    }
    for trial, sentinel in distinct.values():
        gradients = variations.required_gradients(trial)
        yield trial, {"gradients": gradients, "sentinel": sentinel, "other_weights": other_weights}
