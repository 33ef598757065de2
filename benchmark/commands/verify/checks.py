"""The checks of one match, in their order."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag, Status
from benchmark.commands.verify import training
from benchmark.commands.verify.coverage import coverage
from benchmark.commands.verify.trial_runner import CheckResult, TrialRunner, skipped
from benchmark.correctness import requests, variations
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.locating import locate
from benchmark.correctness.matches import GIVEN, Sizes, Trial
from benchmark.correctness.messages import Edit, SideEffect, Variation
from benchmark.process.processes import RequestFailed

_REPEATS = 3000
_MOST_SINGLE_INPUTS = 4
_EDITS = {
    Edit.ALL: "after new values in the same memory",
    Edit.ONE_INPUT: "after new values in one input",
    Edit.ONE_ELEMENT: "after a change of one element",
    Edit.SWAP: "after two elements changed places",
}
# Once one of the first has failed, the second would only say so again, with commands that might not show it.
_BASIC = (CheckName.PRECISION, CheckName.FINISHED, CheckName.MEMORY, CheckName.STATE, CheckName.REPEATS)
_BY_VALUES = (
    *(CheckName.STATE, CheckName.REPEATS, CheckName.VALUES, CheckName.SPECIAL, CheckName.SHAPES, CheckName.LAYOUTS),
    *(CheckName.DTYPES, CheckName.WEIGHTS, CheckName.EVAL, CheckName.GRADIENTS, CheckName.RANDOM),
    *(CheckName.OFFSETS, CheckName.STRENGTH),
)
_OF_A_MODEL = (
    *(CheckName.PRECISION, CheckName.MUTATION, CheckName.ALIASING, CheckName.MEMORY, CheckName.WEIGHTS),
    *(CheckName.GRADIENTS, CheckName.RANDOM, CheckName.PATCHES, CheckName.COVERAGE),
)
_SENTINELS = (-100, -1)
_NEEDS_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|(be|on) a? ?CUDA (tensor|device)")


@dataclass
class CheckRunner:
    harness: Harness
    wanted: Collection[CheckName]
    dtypes: Sequence[str] = ()  # beyond the first
    found: dict[CheckName, CheckResult] = field(default_factory=dict)

    def run(self) -> None:
        """Raises Invalid if the reference does not run as it is given."""
        self.given = self.harness.begin()
        self._series = TrialRunner(self.harness, self.given)
        self._series.gauge(self.given)
        for name, check in self._checks().items():
            if name not in self.wanted and name is not CheckName.OUTPUTS:
                self.found[name] = skipped("it was not asked for")
            elif reason := self._why_not(name):
                self.found[name] = skipped(reason)
            else:
                self.found[name] = self._guarded(check)
        self._locate_first_failure()

    def _locate_first_failure(self) -> None:
        for finding in self.found.values():
            if finding.outcome is CheckVerdict.FAIL and finding.shown_by and finding.shown_by.judgement.values:
                finding.located = locate(self.harness, finding.shown_by)
                return

    def _checks(self) -> dict[CheckName, Callable[[], CheckResult]]:
        judged = self.given.judgement
        return {
            CheckName.OUTPUTS: self._outputs,
            CheckName.PRECISION: self._precision,
            CheckName.MUTATION: lambda: self._of_given(judged.mutation),
            CheckName.ALIASING: lambda: self._of_given(judged.aliasing),
            CheckName.REUSE: lambda: self._of_given(self.harness.observe(SideEffect.REUSE)),
            CheckName.FINISHED: lambda: self._of_given(self.harness.observe(SideEffect.UNFINISHED)),
            CheckName.MEMORY: self._memory,
            CheckName.STATE: self._state,
            CheckName.REPEATS: self._repeats,
            CheckName.VALUES: self._values,
            CheckName.SPECIAL: self._special,
            CheckName.SHAPES: self._shapes,
            CheckName.LAYOUTS: lambda: self._series.vary(variations.layouts(self._small)),
            CheckName.DTYPES: self._dtypes,
            CheckName.WEIGHTS: self._weights,
            CheckName.EVAL: self._eval,
            CheckName.GRADIENTS: self._gradients,
            CheckName.OFFSETS: self._offsets,
            CheckName.RANDOM: self._random,
            CheckName.PATCHES: self._patches,
            CheckName.STRENGTH: self._strength,
            CheckName.COVERAGE: self._coverage,
        }

    def _guarded(self, check: Callable[[], CheckResult]) -> CheckResult:
        try:
            return check()
        except ReferenceFailed as error:
            return skipped(f"the reference fails: {error}")
        except RequestFailed as refusal:
            return CheckResult(CheckVerdict.FAIL, refusal.failure.reason, shown_by=self.given)

    def _has_failed(self, name: CheckName) -> bool:
        return name in self.found and self.found[name].outcome is CheckVerdict.FAIL

    def _has_passed(self, name: CheckName) -> bool:
        return self.found[name].outcome is CheckVerdict.PASS

    def _why_not(self, name: CheckName) -> str | None:
        if name is CheckName.OUTPUTS:
            return None
        if not self._has_passed(CheckName.OUTPUTS):
            return "it has no outputs to compare"
        if self.harness.has_hung:
            return "it has hung"
        if not self.harness.match.is_varied and name not in _OF_A_MODEL:
            return "a model is tried on its own inputs"
        if name in _BY_VALUES and (basic := next(filter(self._has_failed, _BASIC), None)):
            return f"it has failed {basic}"
        judges_values = (CheckName.PRECISION, CheckName.MEMORY, *_BY_VALUES[:4], CheckName.WEIGHTS, CheckName.EVAL)
        if self.harness.scenario.only_forms and name in (*judges_values, CheckName.GRADIENTS, CheckName.STRENGTH):
            return "the sides draw unlike random numbers"
        return None

    # The given inputs

    def _of_given(self, problem: str | None) -> CheckResult:
        return CheckResult(CheckVerdict.FAIL if problem else CheckVerdict.PASS, problem, shown_by=self.given, trials=1)

    def _outputs(self) -> CheckResult:
        failure = self.given.failure
        if failure and failure.status == Status.SKIPPED:
            return skipped(failure.reason)
        if failure and self.harness.candidate_settings.device == "cpu" and _NEEDS_GPU.search(failure.reason):
            return skipped(f"it needs a GPU: {failure.reason}")
        finding = self._of_given(failure.reason if failure else self.given.judgement.form)
        shrunk, remark = self.harness.match.shrunk, self.harness.match.remark
        notes = "; ".join(filter(None, [shrunk and f"shrunk to fit: {shrunk}", remark]))
        finding.reason, finding.flag = finding.reason or notes or None, Flag.SHRUNK if shrunk else None
        return finding

    def _precision(self) -> CheckResult:
        judged, scenario = self.given.judgement, self.harness.scenario
        if judged.values:
            return self._series.failure(self.given)
        if judged.max_error is None:
            return skipped("the reference's values are arbitrary")
        notes = {
            "the reference does not run in float64, so it stands in itself": not judged.has_float64,
            "with the reference's weights copied in": scenario.copies_weights,
            "in eval mode, since the sides draw unlike random numbers": scenario.is_eval,
            "both sides draw the same random numbers": self.given.reference_info.is_random,
        }
        return CheckResult(CheckVerdict.PASS, "; ".join(filter(notes.get, notes)) or None, judged.max_error, trials=1)

    @property
    def _small(self) -> Sizes | None:
        return self.harness.small_sizes

    @property
    def _base(self) -> Sizes:
        return self._small or self.harness.match.sizes

    # State

    def _memory(self) -> CheckResult:
        if self.given.judgement.values and not self.harness.match.is_varied:
            return skipped("it has failed precision")
        tried = self.harness.run_trial(GIVEN, poisons=True)
        if tried.is_refused or (self.given.judgement.values and tried.judgement.max_error != math.inf):
            return skipped(tried.failure.reason if tried.failure else "it has failed precision")
        return self._of_given(tried.wrong and f"when new memory holds NaN, {tried.wrong}")

    def _in_turn(self, steps: Iterable[tuple[str, dict[str, Any]]]) -> CheckResult:
        """Calls on the same memory. All have valid inputs, so an error is no refusal."""
        last, errors = self.harness.run_trial(Trial("", sizes=self._small)), list[float]()
        for label, changes in [("", {}), *steps]:
            tried = self.harness.again(last, **changes) if label and last.is_right else last
            if tried.is_refused and tried.failure and tried.scenario.is_eval != last.scenario.is_eval:
                return skipped(f"it refuses eval mode: {tried.failure.reason}", "eval mode, which it refuses")
            if problem := tried.failure.reason if tried.failure else tried.wrong:
                reason = f"{label or 'in a later call'}, {problem}"
                return CheckResult(CheckVerdict.FAIL, reason, tried.judgement.max_error, self.given, len(errors) + 1)
            errors.append(tried.judgement.max_error or 0)
            self._series.gauge(tried)
        return CheckResult(CheckVerdict.PASS, None, max(errors), trials=len(errors))

    def _state(self) -> CheckResult:
        count = min(len(self.given.built.inputs), _MOST_SINGLE_INPUTS)
        edits = [(Edit.ALL, 0), *((Edit.ONE_INPUT, n) for n in range(count) if count > 1)]
        edits += [(edit, n) for edit in (Edit.ONE_ELEMENT, Edit.SWAP) for n in range(max(count, 2))]
        return self._in_turn((_EDITS[edit], {"edit": (edit, place)}) for edit, place in edits)

    def _repeats(self) -> CheckResult:
        steps: dict[str, dict[str, Any]] = {
            "in one of many calls": {"repeats": _REPEATS, "edit": (Edit.ALL, 0)},
            "after many calls and on new values": {"edit": (Edit.ALL, 0)},
        }
        return self._in_turn(steps.items())

    # Other inputs

    def _values(self) -> CheckResult:
        harness = self.harness
        dtype = "float16" if harness.candidate_settings.dtype == "float16" else harness.settings.dtype
        hard = [*variations.hard_values(self._small, dtype)]
        trials = [*variations.values(self._small, dtype), *(hard[::2] if harness.is_interpreted else hard)]
        return self._series.vary(trials, gauges=True)

    def _special(self) -> CheckResult:
        built, small = self.given.built, self._small
        if built.has_structure:
            return skipped("an input has a structure, which a NaN would break", "NaN and infinities")

        def tries() -> Iterator[TrialResult]:
            yield from self._series.each(
                [*variations.special(small), *([*variations.special(None)][-1:] if small else [])]
            )
            for sentinel in ((place, value) for place in range(built.integers) for value in _SENTINELS):
                if self._is_special(*sentinel):
                    trial = Trial(f"integers with {sentinel[1]}", sizes=small)
                    yield from self._series.each([trial], sentinel=sentinel)

        return self._series.sum_up(tries())

    def _is_special(self, place: int, value: int) -> bool:
        """Return whether the reference refuses the next lower integer, as a loss does beside its `ignore_index`."""
        harness = self.harness
        if harness.settings.device != "cpu":  # an index out of range would end a GPU's process
            return False
        with contextlib.suppress(ReferenceFailed):
            harness.expect(Trial("", sizes=self._small), sentinel=(place, value - 1))
            return False
        return True

    def _shapes(self) -> CheckResult:
        match, has_weights = self.harness.match, self.given.built.has_weights
        extents = match.real_extents(may_grow=not self.harness.is_interpreted)
        trials = [*variations.shapes(match, self._base, has_weights)]
        trials += (
            [] if self._has_failed(CheckName.VALUES) else variations.shapes_with_values(match, self._base, has_weights)
        )
        trials += [Trial("", sizes=sizes) for sizes in extents.values() if sizes]
        unfit = [f"{name} at the file's own size" for name, sizes in extents.items() if not sizes]
        return replace(self._series.vary(trials), untried=unfit)

    def _dtypes(self) -> CheckResult:
        if not self.dtypes:
            return skipped(f"name more with --dtype {self.harness.settings.dtype},bfloat16", "other dtypes")
        plain = Trial("", sizes=self._small)
        return self._series.vary(
            replace(one, dtype=dtype)
            for dtype in self.dtypes
            for one in (plain, *variations.values(self._small, dtype))
        )

    def _weights(self) -> CheckResult:
        if not self.given.built.has_weights:
            return skipped("the reference has none")
        if self.given.judgement.missing_part:
            return skipped(self.given.judgement.missing_part, "other weights, since it lacks some of the reference's")
        trials = [Trial("other weights", variation, self._small) for variation in (Variation(), variations.NORMAL)]
        finding = self._series.vary(trials, gauges=self.harness.match.is_varied, other_weights=True)
        if finding.outcome is not CheckVerdict.PASS or not self.harness.match.is_varied:
            return finding
        later = self._in_turn([("after its weights have changed in place", {"edit": (Edit.WEIGHTS, 0)})])
        return replace(finding, trials=finding.trials + later.trials) if later.outcome is CheckVerdict.PASS else later

    def _eval(self) -> CheckResult:
        if not self.given.built.has_modules:
            return skipped("the reference has no module")
        steps = {"in eval mode": {"is_eval": True, "edit": (Edit.ALL, 0)}}
        if self._has_passed(CheckName.WEIGHTS) or (
            CheckName.WEIGHTS not in self.wanted and not self.given.judgement.missing_part
        ):
            steps["in eval mode, after its weights have changed"] = {"is_eval": True, "edit": (Edit.WEIGHTS, 0)}
        return self._in_turn([*steps.items(), ("after eval mode", {"edit": (Edit.ALL, 0)})])

    def _gradients(self) -> CheckResult:
        varies = self.harness.match.is_varied and not self._has_failed(CheckName.VALUES)
        in_eval_mode = self.given.built.has_modules and not self._has_failed(CheckName.EVAL)
        return training.gradients(self._series, self._has_passed(CheckName.WEIGHTS), in_eval_mode, varies)

    def _offsets(self) -> CheckResult:
        harness, match = self.harness, self.harness.match
        if not harness.is_interpreted:
            return skipped("it has run no kernel in Triton's interpreter")
        if not (sizes := match.beyond_int32()):
            return skipped("no input has a batch to enlarge", "offsets beyond 2^31")
        finding = self._offsets_at(sizes, index=1)
        if finding.outcome is not CheckVerdict.PASS or not self.given.built.integers:
            return finding
        table = match.table_beyond_int32()
        of_table = self._offsets_at(*table) if table else None
        if of_table is None or of_table.outcome is CheckVerdict.SKIPPED:
            return replace(finding, untried=["large values of indices"])
        return replace(of_table, trials=finding.trials + of_table.trials)

    def _offsets_at(self, sizes: Sizes, index: int) -> CheckResult:
        """Run the kernels without memory at these sizes, where every integer that they load is `index`."""
        harness, match, trial = self.harness, self.harness.match, Trial("", sizes=sizes)
        case = match.candidates(trial, self.given.built._replace(specs=match.specs_of(trial)))[-1]
        has_backward = self.found[CheckName.GRADIENTS].flag is not Flag.NO_BACKWARD
        for backward in (False, True) if has_backward else (False,):
            try:
                problem = harness.ask_candidate(requests.TryOffsets(case, harness.candidate_settings, backward, index))
            except RequestFailed as refusal:
                untried = "offsets beyond 2^31" + (" in backward" if backward else "")
                return skipped(f"it does not run on {match.describe(sizes)}: {refusal.failure.reason}", untried)
            if problem:
                with_index = f" with the index {index}" if index > 1 else ""
                return self._of_given(f"on {match.describe(sizes)}{with_index}, {problem}")
        return CheckResult(CheckVerdict.PASS, trials=1 + has_backward)

    def _patches(self) -> CheckResult:
        harness = self.harness
        is_meant = harness.candidate_launch.load != harness.launch.load  # to load overrides for one side
        return self._of_given(
            (None if is_meant else harness.observe(SideEffect.PATCHES)) or harness.observe(SideEffect.SETTINGS)
        )

    def _coverage(self) -> CheckResult:
        if any(map(self._has_failed, self.found)):
            return skipped("it has failed a check")
        made = [name for name in self.given.built.inputs if not name.startswith("input ")]
        untried = {
            "other inputs, and training mode": not self.harness.match.is_varied,
            "its values, which are random": self.harness.scenario.only_forms,
            "a GPU, with its races and other autotuned configurations": self.harness.is_interpreted,
            "the bounds of pointers that it makes from integers": self.harness.makes_pointers,
            f"other kinds of values for {', '.join(made)}, which you have computed": bool(made),
            "gradients of inputs that have a structure": self.given.built.has_structure,
        }
        return coverage(self.found, self.wanted, [*filter(untried.get, untried)])

    def _random(self) -> CheckResult:
        if not self.harness.is_random:
            return skipped("the reference is not random")
        self.harness.run_trial(Trial("", sizes=self._small), is_eval=False, only_forms=True)
        draws = self.harness.ask_candidate(requests.Draw())
        return self._of_given(self.harness.ask_reference(requests.JudgeDraws(draws)))

    # The problem

    def _strength(self) -> CheckResult:
        if not any(map(self._has_passed, (CheckName.STATE, CheckName.VALUES))):
            return skipped("it needs the trials of state or values")
        if self._series.sees_error and self._series.sees_inputs:
            return CheckResult(CheckVerdict.PASS)
        reason = "too weak: an error of 1% would pass, since the outputs are zeros or mostly rounding"
        if dtype_of(self.harness.settings.dtype).size < 4:
            reason = "too weak: rounding to 16 bits hides an error of 1%; verify in float32 too"
        if self._series.sees_error:
            reason = "too weak: a constant would pass, since the outputs hardly depend on the inputs"
        return CheckResult(CheckVerdict.SKIPPED, reason, flag=Flag.WEAK)
