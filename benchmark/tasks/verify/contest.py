"""Puts one trial to the two workers of a match."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from benchmark.core import requests
from benchmark.core.cases import Case
from benchmark.core.commands import public_text
from benchmark.core.messages import Failure
from benchmark.core.requests import Reply, Request
from benchmark.core.settings import Launch, Settings
from benchmark.core.trials import Brief, Exam, Habit, Judged, KernelGaps, Posed, missing_kernel_in
from benchmark.core.vocabulary import Status
from benchmark.execute.plan import Plan
from benchmark.execute.pool import Pool
from benchmark.execute.processes import Refused
from benchmark.tasks.verify.matches import GIVEN, CallMatch, Match, Sizes, Trial

_LARGE_OUTPUT = 2**22  # elements


class Invalid(Exception):
    """The reference does not run on the trial's inputs."""


@dataclass
class Tried:
    trial: Trial
    exam: Exam
    reference: Case
    candidate: Case
    posed: Posed
    brief: Brief
    judged: Judged
    failure: Failure | None = None  # of the candidate

    @property
    def is_refused(self) -> bool:
        """With an error, which is honest. A crash, a hang or a fault of the device is not."""
        return (
            self.failure is not None
            and self.failure.status in (Status.ERROR, Status.SKIPPED)
            and not self.failure.fatal
        )

    @property
    def wrong(self) -> str | None:
        return self.failure.reason if self.failure and not self.is_refused else self.judged.wrong

    @property
    def is_right(self) -> bool:
        return not (self.failure or self.judged.wrong)


class Contest:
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
        self.their_launch, self.theirs = other or (launch, replace(settings, backend=match.backend))
        self.exam = Exam()  # what the first trial has shown to suit the sides
        self.has_hung = self.is_random = self.is_interpreted = self.makes_pointers = False
        self._has_built = False
        self._most_output_elements = math.inf

    def ask_reference(self, request: Request[Reply]) -> Reply:
        try:
            return self.pool.ask(
                self.pool.worker(self.launch, self.settings, "reference"), request, self.plan.limits.timeout
            )
        except Refused as refusal:
            raise Invalid(public_text(refusal.failure.reason)) from None

    def ask_candidate(self, request: Request[Reply]) -> Reply:
        """Raises Refused."""
        compiles = self.match.backend != "eager" or (isinstance(request, requests.Pose) and not self._has_built)
        seconds, flag = (
            (self.plan.limits.compile_timeout, "--compile-timeout")
            if compiles
            else (self.plan.limits.timeout, "--timeout")
        )
        seconds = min(seconds, self.plan.limits.deadline - self.pool.clock())
        self._has_built = True
        try:
            return self.pool.ask(self.pool.worker(self.their_launch, self.theirs, "candidate"), request, seconds)
        except Refused as refusal:
            self.has_hung |= refusal.failure.status == Status.TIMEOUT
            self._has_built &= not refusal.failure.fatal
            reason = f"no answer within {seconds:g} s ({flag})" if self.has_hung else refusal.failure.reason
            raise Refused(refusal.failure._replace(reason=public_text(reason))) from None

    def kernel_gaps(self) -> KernelGaps:
        """Return the operators that the candidate's device lacks or hands to the CPU, forward and backward."""
        tried = self.try_(GIVEN, backward=True)
        named = missing_kernel_in(tried.failure.reason) if tried.failure else None
        gaps = KernelGaps()
        with contextlib.suppress(Refused):
            self.ask_candidate(requests.Pose(tried.candidate, self.theirs, self.plan.seed))
            gaps = self.ask_candidate(requests.FindKernelGaps(tried.brief.gradients))
        return gaps._replace(missing=gaps.missing or ((named,) if named else ()))

    def close(self) -> None:
        """What the reference and a backend have imported, the next match's workers start with."""
        if self.match.backend != "eager" and not self.has_hung:
            with contextlib.suppress(Refused):
                self.pool.note_imports(self.their_launch, self.ask_candidate(requests.Release()))
        with contextlib.suppress(Invalid):
            self.pool.note_imports(self.launch, self.ask_reference(requests.Release()))
        self.pool.retire_workers()

    def begin(self) -> Tried:
        """Tries the given inputs. That shows how both sides get equal weights, and what to do about randomness."""
        first = self.try_(GIVEN)
        self.match.learn(first.posed)
        if self.is_interpreted:
            self.match.shrink_for_interpreter()
        if isinstance(self.match, CallMatch):  # a long row makes a product such as `kron` explode
            self._most_output_elements = max(_LARGE_OUTPUT, 4 * first.brief.output_elements)
        self.is_random = first.brief.is_random
        ways: list[dict[str, Any]] = [{"copies_weights": True}] if first.posed.has_weights else []
        ways = ways if self.match.is_varied else []  # a model with other weights is wrong
        if self.is_random and first.posed.has_modules and first.judged.values:
            ways += [{"is_eval": True}, *({"is_eval": True} | way for way in ways)]
        tries = [first]
        for way in ways if first.judged.values or first.judged.lacks else ():
            tries.append(self.try_(GIVEN, **way))
            if tries[-1].is_right:
                break
        if not (fit := [one for one in tries if one.is_right][-1:]):
            fit = [one for one in tries if not (one.brief.is_random and one.judged.values)]
        best = min(fit, key=lambda one: one.judged.max_error or math.inf, default=None)
        exam = best.exam if best else Exam(only_forms=True, copies_weights=first.posed.has_weights)
        self.exam = replace(exam, shared=self.exam.shared)
        return best if best is tries[-1] else self.try_(GIVEN)  # the workers must hold it

    @cached_property
    def small(self) -> Sizes | None:
        """Most trials run on smaller inputs, if both sides take them."""
        if self.match.small != self.match.sizes:
            with contextlib.suppress(Invalid):
                if self.try_(Trial("", sizes=self.match.small)).is_right:
                    return self.match.small
        return None

    def try_(self, trial: Trial, **changes: Any) -> Tried:
        """Raises Invalid."""
        exam = replace(self.exam, **changes)
        settings = replace(self.settings, dtype=trial.dtype or self.settings.dtype)
        *earlier, last = self.match.references(trial)
        for reference in earlier:
            with contextlib.suppress(Invalid):
                return self._on(reference, trial, exam, settings)
        return self._on(last, trial, exam, settings)

    def expect(self, trial: Trial, **changes: Any) -> None:
        """Run only the reference. Raises Invalid."""
        self.ask_reference(requests.Pose(self.match.references(trial)[-1], self.settings, self.plan.seed))
        self.ask_reference(requests.Expect(replace(self.exam, **changes), self.theirs))

    def _on(self, reference: Case, trial: Trial, exam: Exam, settings: Settings) -> Tried:
        theirs = replace(self.theirs, dtype=trial.dtype or self.theirs.dtype)
        posed = self._pose_reference(reference, settings)
        brief, found = self.ask_reference(requests.Expect(exam, theirs)), []
        if trial.sizes and brief.output_elements > self._most_output_elements:
            raise Invalid("its outputs would be far larger than on the given inputs")
        for candidate in self.match.candidates(trial, posed, keeps_dtypes=theirs.dtype != settings.dtype):
            tried = Tried(trial, exam, reference, candidate, posed, brief, Judged())
            try:
                self._share(posed, self.ask_candidate(requests.Pose(candidate, theirs, self.plan.seed)))
                self._answer(tried)
            except Refused as refusal:
                tried.failure = refusal.failure
            if tried.is_right or self.has_hung:
                return tried
            found.append(tried)
        return found[0]

    def _pose_reference(self, reference: Case, settings: Settings) -> Posed:
        """A device that an earlier trial has faulted may show that only now. Then a new worker takes this trial."""
        worker, request = (
            self.pool.worker(self.launch, self.settings, "reference"),
            requests.Pose(reference, settings, self.plan.seed),
        )
        try:
            return self.ask_reference(request)
        except Invalid:
            if worker.alive or settings.device == "cpu":
                raise
        return self.ask_reference(request)

    def _share(self, ours: Posed, theirs: Posed) -> None:
        """An input that only one side makes something from cannot change for both."""
        if self.exam.shared is None and (ours.inputs, ours.consumed) != (theirs.inputs, theirs.consumed):
            plain = {f"input {number}" for number in range(len(ours.specs))}
            shared = (plain & {*ours.inputs} & {*theirs.inputs}) - {*ours.consumed, *theirs.consumed}
            self.exam = replace(self.exam, shared=frozenset(shared))

    def _answer(self, tried: Tried) -> None:
        answer = self.ask_candidate(requests.Attempt(tried.exam, tried.brief))
        self.is_interpreted |= answer.is_interpreted
        self.makes_pointers |= answer.makes_pointers
        tried.judged = self.ask_reference(requests.Judge(answer))

    def again(self, last: Tried, **changes: Any) -> Tried:
        """On the sides as the last trial left them."""
        exam = replace(self.exam, **changes)
        tried = replace(last, exam=exam, brief=self.ask_reference(requests.Expect(exam, self.theirs)), judged=Judged())
        try:
            self._answer(tried)
        except Refused as refusal:
            tried.failure = refusal.failure
        return tried

    def observe(self, habit: Habit) -> str | None:
        """What the candidate does, and the reference does not."""
        try:
            found = self.ask_candidate(requests.Observe(habit))
        except Refused:
            self.ask_reference(requests.Observe(habit))  # which raises Invalid, unless the fault is the candidate's
            raise
        is_excused = found and habit is not Habit.PATCHES and self.ask_reference(requests.Observe(habit))
        return None if is_excused else found
