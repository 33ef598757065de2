"""Runs trials on a reference and a candidate, each in a worker of its own.

The reference runs first and keeps its answer. The candidate is told only which weights and gradients there are, and
its answer is carried to the reference's worker to be judged. So a candidate never meets the right answer.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from benchmark.base.publishing import public_text
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import Status
from benchmark.calls.cases import Case
from benchmark.correctness import requests
from benchmark.correctness.matches import GIVEN, CallMatch, Match, Sizes, Trial
from benchmark.correctness.messages import (
    BuiltSide,
    Judgement,
    KernelGaps,
    ReferenceInfo,
    Scenario,
    SideEffect,
    missing_kernel_in,
)
from benchmark.measure.plan import Plan
from benchmark.process.messages import Failure
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import Release, Reply, Request

# A long row makes a product such as `kron` explode. So a trial is left out if its outputs exceed both of these.
_MOST_OUTPUT_ELEMENTS = 2**22
_MOST_OUTPUT_GROWTH = 4  # times the outputs on the given inputs


class ReferenceFailed(Exception):
    """The reference does not run on the trial's inputs, so there is no right answer to compare with."""


@dataclass
class TrialResult:
    """What one trial has shown: the candidate is right, is wrong, or refuses the inputs."""

    trial: Trial
    scenario: Scenario
    reference: Case
    candidate: Case
    built: BuiltSide  # the reference
    reference_info: ReferenceInfo
    judgement: Judgement
    failure: Failure | None = None  # why the candidate gave no answer
    must_answer: bool = False  # an error is no refusal, unless it says that a kernel is missing

    @property
    def is_refused(self) -> bool:
        """True if the candidate has raised an error, which is honest. A crash, a hang or a device's fault is not."""
        if self.failure is None or self.failure.fatal:
            return False
        return self.failure.status == Status.SKIPPED or (self.failure.status == Status.ERROR and not self.must_answer)

    @property
    def wrong(self) -> str | None:
        """How the candidate is wrong. None if it is right, or refuses the inputs."""
        if self.failure and not self.is_refused:
            return self.failure.reason
        return self.judgement.wrong

    @property
    def is_right(self) -> bool:
        """True if the candidate has answered, with outputs of the right form and values."""
        return not (self.failure or self.judgement.wrong)


class Harness:
    """Runs the trials of one match. Start with `begin`, and end with `close`."""

    def __init__(
        self,
        pool: Pool,
        match: Match,
        launch: Launch,
        settings: Settings,
        plan: Plan,
        candidate: tuple[Launch, Settings] | None = None,
    ) -> None:
        """Run the reference with `launch` and `settings`.

        `candidate` is how the candidate runs, where more than the match's backend sets it apart.
        """
        self.pool = pool
        self.match = match
        self.launch = launch
        self.settings = settings
        self.plan = plan
        self.candidate_launch, self.candidate_settings = candidate or (launch, replace(settings, backend=match.backend))
        self.scenario = Scenario()  # the one that suits the sides, from which each trial's starts
        self.is_random = False  # the reference draws random numbers
        self.has_hung = False  # the candidate has run out of time
        self.is_interpreted = False  # it has run a kernel in Triton's interpreter
        self.makes_pointers = False  # such a kernel has made pointers from integers
        self._missing_kernels: list[str] = []  # that refusals have named, such as those for one dtype
        self._has_built = False  # the candidate's present worker has built it once
        self._most_output_elements = math.inf

    # The two workers

    def send_to_reference(self, request: Request[Reply]) -> Reply:
        """Send a request to the reference's worker, and return its reply. Raises ReferenceFailed."""
        try:
            worker = self.pool.worker(self.launch, self.settings, "reference")
            return self.pool.request(worker, request, self.plan.limits.timeout)
        except RequestFailed as error:
            raise ReferenceFailed(public_text(error.failure.reason)) from None

    def send_to_candidate(self, request: Request[Reply]) -> Reply:
        """Send a request to the candidate's worker, and return its reply. Raises RequestFailed.

        A backend may compile in any request, and a solution when it is first built. Those get the longer timeout.
        """
        limits = self.plan.limits
        is_first_build = isinstance(request, requests.BuildSide) and not self._has_built
        if self.match.backend != "eager" or is_first_build:
            seconds, flag = limits.compile_timeout, "--compile-timeout"
        else:
            seconds, flag = limits.timeout, "--timeout"
        seconds = min(seconds, limits.deadline - self.pool.clock())
        self._has_built = True
        try:
            worker = self.pool.worker(self.candidate_launch, self.candidate_settings, "candidate")
            return self.pool.request(worker, request, seconds)
        except RequestFailed as error:
            if error.failure.status == Status.TIMEOUT:
                self.has_hung = True
            if error.failure.fatal:
                self._has_built = False
            reason = error.failure.reason
            if self.has_hung:
                reason = f"it gives no answer within {seconds:g} s; {flag} allows more"
            raise RequestFailed(error.failure._replace(reason=public_text(reason))) from None

    def close(self) -> None:
        """End both workers. The next match's will start with what the reference and a backend have imported."""
        if self.match.backend != "eager" and not self.has_hung:
            with contextlib.suppress(RequestFailed):
                self.pool.note_imports(self.candidate_launch, self.send_to_candidate(Release()))
        with contextlib.suppress(ReferenceFailed):
            self.pool.note_imports(self.launch, self.send_to_reference(Release()))
        self.pool.retire_workers()

    # The first trial

    def begin(self) -> TrialResult:
        """Run the given inputs, and choose the scenario in which the sides can be compared. Raises ReferenceFailed.

        Two right sides may still disagree, because they start from other weights or draw other random numbers. Then
        the reference's weights are copied, modules run in eval mode, or as a last resort only forms are compared.
        """
        first = self.run_trial(GIVEN)
        self._learn_from(first)
        results = [first]
        if first.judgement.values or first.judgement.missing_part:
            for changes in self._remedies(first):
                results.append(self.run_trial(GIVEN, **changes))
                if results[-1].is_right:
                    break
        best = _best_result(results)
        scenario = best.scenario if best else Scenario(only_forms=True, copies_weights=first.built.has_weights)
        self.scenario = replace(scenario, shared=self.scenario.shared)
        # The workers must hold the trial that is returned.
        return best if best is results[-1] else self.run_trial(GIVEN)

    def _learn_from(self, first: TrialResult) -> None:
        """Note what the first trial has shown of the sides, for the choice of later ones."""
        self.match.learn(first.built)
        if self.is_interpreted:
            self.match.shrink_for_interpreter()
        if isinstance(self.match, CallMatch):
            grown = _MOST_OUTPUT_GROWTH * first.reference_info.output_elements
            self._most_output_elements = max(_MOST_OUTPUT_ELEMENTS, grown)
        self.is_random = first.reference_info.is_random

    def _remedies(self, first: TrialResult) -> list[dict[str, Any]]:
        """Return the changes of scenario that might make the sides agree, in the order in which to try them."""
        remedies: list[dict[str, Any]] = []
        may_copy = first.built.has_weights and self.match.is_varied  # a model with other weights is wrong
        if may_copy:
            remedies.append({"copies_weights": True})
        if self.is_random and first.built.has_modules and first.judgement.values:
            remedies.append({"is_eval": True})
            if may_copy:
                remedies.append({"is_eval": True, "copies_weights": True})
        return remedies

    @cached_property
    def small_sizes(self) -> Sizes | None:
        """The smaller sizes that most trials run on. None if the given ones are small, or a side fails on those."""
        if self.match.small != self.match.sizes:
            with contextlib.suppress(ReferenceFailed):
                if self.run_trial(Trial("", sizes=self.match.small)).is_right:
                    return self.match.small
        return None

    # Trials

    def run_trial(self, trial: Trial, **changes: Any) -> TrialResult:
        """Build both sides on a trial's inputs, run them, and judge the candidate. Raises ReferenceFailed.

        `changes` are fields of the scenario, for this trial alone.
        """
        scenario = replace(self.scenario, **changes)
        *earlier, last = self.match.references(trial)
        for reference in earlier:
            with contextlib.suppress(ReferenceFailed):
                return self._run_against(reference, trial, scenario)
        return self._run_against(last, trial, scenario)

    def run_again(self, last: TrialResult, **changes: Any) -> TrialResult:
        """Run and judge the sides as the last trial left them, without building them anew. Raises ReferenceFailed."""
        scenario = replace(self.scenario, **changes)
        reference_info = self.send_to_reference(requests.RunReference(scenario, self.candidate_settings))
        result = replace(last, scenario=scenario, reference_info=reference_info, judgement=Judgement())
        try:
            result.judgement = self._run_and_judge_candidate(scenario, reference_info)
        except RequestFailed as error:
            result.failure = error.failure
        return result

    def run_reference(self, trial: Trial, **changes: Any) -> None:
        """Run only the reference, to see whether it takes a trial's inputs. Raises ReferenceFailed if not."""
        self.send_to_reference(requests.BuildSide(self.match.references(trial)[-1], self.settings, self.plan.seed))
        self.send_to_reference(requests.RunReference(replace(self.scenario, **changes), self.candidate_settings))

    def _run_against(self, reference: Case, trial: Trial, scenario: Scenario) -> TrialResult:
        """Run one case of the reference, then the candidate's until one is right. If none is, the first counts."""
        settings = replace(self.settings, dtype=trial.dtype or self.settings.dtype)
        candidate_settings = replace(self.candidate_settings, dtype=trial.dtype or self.candidate_settings.dtype)
        built = self._build_reference(reference, settings)
        reference_info = self.send_to_reference(requests.RunReference(scenario, candidate_settings))
        if trial.sizes and reference_info.output_elements > self._most_output_elements:
            raise ReferenceFailed("its outputs would be far larger than on the given inputs")
        results = []
        keeps_dtypes = candidate_settings.dtype != settings.dtype
        for candidate in self.match.candidates(trial, built, keeps_dtypes, reference):
            result = TrialResult(trial, scenario, reference, candidate, built, reference_info, Judgement())
            try:
                built_candidate = self.send_to_candidate(
                    requests.BuildSide(candidate, candidate_settings, self.plan.seed)
                )
                self._note_shared_inputs(built, built_candidate)
                result.judgement = self._run_and_judge_candidate(scenario, reference_info)
            except RequestFailed as error:
                self._note_failure(result, error.failure)
            if result.is_right or self.has_hung:
                return result
            results.append(result)
        return results[0]

    def _build_reference(self, reference: Case, settings: Settings) -> BuiltSide:
        """Build the reference, in a new worker if the old one dies of it on an accelerator.

        A device that an earlier trial has faulted may show that only now.
        """
        worker = self.pool.worker(self.launch, self.settings, "reference")
        request = requests.BuildSide(reference, settings, self.plan.seed)
        try:
            return self.send_to_reference(request)
        except ReferenceFailed:
            if worker.alive or settings.device == "cpu":
                raise
        return self.send_to_reference(request)

    def _run_and_judge_candidate(self, scenario: Scenario, reference_info: ReferenceInfo) -> Judgement:
        answer = self.send_to_candidate(requests.RunCandidate(scenario, reference_info))
        self.is_interpreted |= answer.is_interpreted
        self.makes_pointers |= answer.makes_pointers
        return self.send_to_reference(requests.JudgeAnswer(answer))

    def _note_shared_inputs(self, reference: BuiltSide, candidate: BuiltSide) -> None:
        """Limit later edits to the inputs that both sides take as they are.

        An input that only one side makes something from cannot change for both.
        """
        are_alike = (reference.inputs, reference.consumed) == (candidate.inputs, candidate.consumed)
        if self.scenario.shared is None and not are_alike:
            plain = {f"input {number}" for number in range(len(reference.specs))}
            shared = (plain & {*reference.inputs} & {*candidate.inputs}) - {*reference.consumed, *candidate.consumed}
            self.scenario = replace(self.scenario, shared=frozenset(shared))

    def _note_failure(self, result: TrialResult, failure: Failure) -> None:
        """Record why the candidate gave no answer, and any kernel that its error says is missing."""
        result.failure = failure
        # Torch's own operator has to take on another device whatever it takes on the reference's.
        result.must_answer = self.match.is_one_call and self.candidate_settings.device != self.settings.device
        if result.must_answer and failure.status == Status.ERROR and failure.reason.startswith("NotImplementedError"):
            result.failure = failure._replace(status=Status.SKIPPED)  # the device says that something is missing
        if kernel := missing_kernel_in(failure.reason):
            if result.trial.dtype:
                kernel += f" in {result.trial.dtype}"
            if kernel not in self._missing_kernels:
                self._missing_kernels.append(kernel)

    # Beside the answers

    def observe(self, side_effect: SideEffect) -> str | None:
        """Return the words for a side effect that the candidate has and the reference has not. No patch is excused."""
        request = requests.Observe(side_effect)
        try:
            observed = self.send_to_candidate(request)
        except RequestFailed:
            self.send_to_reference(request)  # which raises ReferenceFailed, unless the fault is the candidate's
            raise
        if observed and side_effect is not SideEffect.PATCHES and self.send_to_reference(request):
            return None
        return observed

    def kernel_gaps(self) -> KernelGaps:
        """Return the operators that the candidate's device lacks or hands to the CPU, forward and backward."""
        result = self.run_trial(GIVEN, backward=True)
        gaps = KernelGaps()
        with contextlib.suppress(RequestFailed):
            self.send_to_candidate(requests.BuildSide(result.candidate, self.candidate_settings, self.plan.seed))
            gaps = self.send_to_candidate(requests.FindKernelGaps(result.reference_info.gradients))
        others = [kernel for kernel in self._missing_kernels if kernel.partition(" in ")[0] not in gaps.missing]
        return gaps._replace(missing=(*gaps.missing, *others))


def _best_result(results: list[TrialResult]) -> TrialResult | None:
    """Return the last result that is right, or else the least wrong. None if randomness may explain each of them."""
    for result in reversed(results):
        if result.is_right:
            return result
    telling = [result for result in results if not (result.reference_info.is_random and result.judgement.values)]
    return min(telling, key=lambda result: result.judgement.max_error or math.inf, default=None)
