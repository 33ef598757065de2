"""Puts one trial to the two workers of a match."""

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

_LARGE_OUTPUT = 2**22  # elements


class ReferenceFailed(Exception):
    """The reference does not run on the trial's inputs."""


@dataclass
class TrialResult:
    trial: Trial
    scenario: Scenario
    reference: Case
    candidate: Case
    built: BuiltSide
    reference_info: ReferenceInfo
    judgement: Judgement
    failure: Failure | None = None  # of the candidate
    must_answer: bool = False  # an error is no refusal, unless it says that a kernel is missing

    @property
    def is_refused(self) -> bool:
        """Whether it has raised an error, which is honest. A crash, a hang or a fault of the device is not."""
        if self.failure is None or self.failure.fatal:
            return False
        return self.failure.status == Status.SKIPPED or (self.failure.status == Status.ERROR and not self.must_answer)

    @property
    def wrong(self) -> str | None:
        return self.failure.reason if self.failure and not self.is_refused else self.judgement.wrong

    @property
    def is_right(self) -> bool:
        return not (self.failure or self.judgement.wrong)


class Harness:
    def __init__(
        self,
        pool: Pool,
        match: Match,
        launch: Launch,
        settings: Settings,
        plan: Plan,
        other: tuple[Launch, Settings] | None = None,
    ) -> None:
        """`other` is how the candidate runs, where more than the match's backend sets it apart."""
        self.pool, self.match, self.launch, self.settings, self.plan = pool, match, launch, settings, plan
        self.candidate_launch, self.candidate_settings = other or (launch, replace(settings, backend=match.backend))
        self.scenario = Scenario()  # what the first trial has shown to suit the sides
        self.has_hung = self.is_random = self.is_interpreted = self.makes_pointers = False
        self.missing_kernels: dict[str, None] = {}  # that refusals have named, such as those for one dtype
        self._has_built = False
        self._most_output_elements = math.inf

    def ask_reference(self, request: Request[Reply]) -> Reply:
        try:
            return self.pool.request(
                self.pool.worker(self.launch, self.settings, "reference"), request, self.plan.limits.timeout
            )
        except RequestFailed as refusal:
            raise ReferenceFailed(public_text(refusal.failure.reason)) from None

    def ask_candidate(self, request: Request[Reply]) -> Reply:
        """Raises Refused."""
        compiles = self.match.backend != "eager" or (isinstance(request, requests.BuildSide) and not self._has_built)
        seconds, flag = (
            (self.plan.limits.compile_timeout, "--compile-timeout")
            if compiles
            else (self.plan.limits.timeout, "--timeout")
        )
        seconds = min(seconds, self.plan.limits.deadline - self.pool.clock())
        self._has_built = True
        try:
            return self.pool.request(
                self.pool.worker(self.candidate_launch, self.candidate_settings, "candidate"), request, seconds
            )
        except RequestFailed as refusal:
            self.has_hung |= refusal.failure.status == Status.TIMEOUT
            self._has_built &= not refusal.failure.fatal
            reason = f"no answer within {seconds:g} s ({flag})" if self.has_hung else refusal.failure.reason
            raise RequestFailed(refusal.failure._replace(reason=public_text(reason))) from None

    def kernel_gaps(self) -> KernelGaps:
        """Return the operators that the candidate's device lacks or hands to the CPU, forward and backward."""
        tried = self.run_trial(GIVEN, backward=True)
        gaps = KernelGaps()
        with contextlib.suppress(RequestFailed):
            self.ask_candidate(requests.BuildSide(tried.candidate, self.candidate_settings, self.plan.seed))
            gaps = self.ask_candidate(requests.FindKernelGaps(tried.reference_info.gradients))
        others = [name for name in self.missing_kernels if name.partition(" in ")[0] not in gaps.missing]
        return gaps._replace(missing=(*gaps.missing, *others))

    def close(self) -> None:
        """What the reference and a backend have imported, the next match's workers start with."""
        if self.match.backend != "eager" and not self.has_hung:
            with contextlib.suppress(RequestFailed):
                self.pool.note_imports(self.candidate_launch, self.ask_candidate(Release()))
        with contextlib.suppress(ReferenceFailed):
            self.pool.note_imports(self.launch, self.ask_reference(Release()))
        self.pool.retire_workers()

    def begin(self) -> TrialResult:
        """Tries the given inputs. That shows how both sides get equal weights, and what to do about randomness."""
        first = self.run_trial(GIVEN)
        self.match.learn(first.built)
        if self.is_interpreted:
            self.match.shrink_for_interpreter()
        if isinstance(self.match, CallMatch):  # a long row makes a product such as `kron` explode
            self._most_output_elements = max(_LARGE_OUTPUT, 4 * first.reference_info.output_elements)
        self.is_random = first.reference_info.is_random
        ways: list[dict[str, Any]] = [{"copies_weights": True}] if first.built.has_weights else []
        ways = ways if self.match.is_varied else []  # a model with other weights is wrong
        if self.is_random and first.built.has_modules and first.judgement.values:
            ways += [{"is_eval": True}, *({"is_eval": True} | way for way in ways)]
        tries = [first]
        for way in ways if first.judgement.values or first.judgement.missing_part else ():
            tries.append(self.run_trial(GIVEN, **way))
            if tries[-1].is_right:
                break
        if not (fit := [one for one in tries if one.is_right][-1:]):
            fit = [one for one in tries if not (one.reference_info.is_random and one.judgement.values)]
        best = min(fit, key=lambda one: one.judgement.max_error or math.inf, default=None)
        scenario = best.scenario if best else Scenario(only_forms=True, copies_weights=first.built.has_weights)
        self.scenario = replace(scenario, shared=self.scenario.shared)
        return best if best is tries[-1] else self.run_trial(GIVEN)  # the workers must hold it

    @cached_property
    def small_sizes(self) -> Sizes | None:
        """Most trials run on smaller inputs, if both sides take them."""
        if self.match.small != self.match.sizes:
            with contextlib.suppress(ReferenceFailed):
                if self.run_trial(Trial("", sizes=self.match.small)).is_right:
                    return self.match.small
        return None

    def run_trial(self, trial: Trial, **changes: Any) -> TrialResult:
        """Raises Invalid."""
        scenario = replace(self.scenario, **changes)
        settings = replace(self.settings, dtype=trial.dtype or self.settings.dtype)
        *earlier, last = self.match.references(trial)
        for reference in earlier:
            with contextlib.suppress(ReferenceFailed):
                return self._on(reference, trial, scenario, settings)
        return self._on(last, trial, scenario, settings)

    def expect(self, trial: Trial, **changes: Any) -> None:
        """Run only the reference. Raises Invalid."""
        self.ask_reference(requests.BuildSide(self.match.references(trial)[-1], self.settings, self.plan.seed))
        self.ask_reference(requests.RunReference(replace(self.scenario, **changes), self.candidate_settings))

    def _on(self, reference: Case, trial: Trial, scenario: Scenario, settings: Settings) -> TrialResult:
        theirs = replace(self.candidate_settings, dtype=trial.dtype or self.candidate_settings.dtype)
        built = self._build_reference(reference, settings)
        reference_info, found = self.ask_reference(requests.RunReference(scenario, theirs)), []
        if trial.sizes and reference_info.output_elements > self._most_output_elements:
            raise ReferenceFailed("its outputs would be far larger than on the given inputs")
        for candidate in self.match.candidates(trial, built, keeps_dtypes=theirs.dtype != settings.dtype):
            tried = TrialResult(trial, scenario, reference, candidate, built, reference_info, Judgement())
            try:
                self._share(built, self.ask_candidate(requests.BuildSide(candidate, theirs, self.plan.seed)))
                self._answer(tried)
            except RequestFailed as refusal:
                self._note_failure(tried, refusal.failure)
            if tried.is_right or self.has_hung:
                return tried
            found.append(tried)
        return found[0]

    def _note_failure(self, tried: TrialResult, failure: Failure) -> None:
        """Torch's own operator has to take on another device whatever it takes on the reference's."""
        tried.failure = failure
        tried.must_answer = self.match.is_one_call and self.candidate_settings.device != self.settings.device
        if (name := missing_kernel_in(failure.reason)) and tried.trial.dtype:
            self.missing_kernels[f"{name} in {tried.trial.dtype}"] = None
        elif name:
            self.missing_kernels[name] = None

    def _build_reference(self, reference: Case, settings: Settings) -> BuiltSide:
        """A device that an earlier trial has faulted may show that only now. Then a new worker takes this trial."""
        worker, request = (
            self.pool.worker(self.launch, self.settings, "reference"),
            requests.BuildSide(reference, settings, self.plan.seed),
        )
        try:
            return self.ask_reference(request)
        except ReferenceFailed:
            if worker.alive or settings.device == "cpu":
                raise
        return self.ask_reference(request)

    def _share(self, ours: BuiltSide, theirs: BuiltSide) -> None:
        """An input that only one side makes something from cannot change for both."""
        if self.scenario.shared is None and (ours.inputs, ours.consumed) != (theirs.inputs, theirs.consumed):
            plain = {f"input {number}" for number in range(len(ours.specs))}
            shared = (plain & {*ours.inputs} & {*theirs.inputs}) - {*ours.consumed, *theirs.consumed}
            self.scenario = replace(self.scenario, shared=frozenset(shared))

    def _answer(self, tried: TrialResult) -> None:
        answer = self.ask_candidate(requests.RunCandidate(tried.scenario, tried.reference_info))
        self.is_interpreted |= answer.is_interpreted
        self.makes_pointers |= answer.makes_pointers
        tried.judgement = self.ask_reference(requests.JudgeAnswer(answer))

    def again(self, last: TrialResult, **changes: Any) -> TrialResult:
        """On the sides as the last trial left them."""
        scenario = replace(self.scenario, **changes)
        tried = replace(
            last,
            scenario=scenario,
            reference_info=self.ask_reference(requests.RunReference(scenario, self.candidate_settings)),
            judgement=Judgement(),
        )
        try:
            self._answer(tried)
        except RequestFailed as refusal:
            tried.failure = refusal.failure
        return tried

    def observe(self, side_effect: SideEffect) -> str | None:
        """What the candidate does, and the reference does not."""
        try:
            found = self.ask_candidate(requests.Observe(side_effect))
        except RequestFailed:
            self.ask_reference(
                requests.Observe(side_effect)
            )  # which raises Invalid, unless the fault is the candidate's
            raise
        is_excused = (
            found and side_effect is not SideEffect.PATCHES and self.ask_reference(requests.Observe(side_effect))
        )
        return None if is_excused else found
