"""Makes the checks of one candidate, in their order. docs/verify.md says what each of them is for.

A check that fails does not end the run. But a later one is skipped where it could only repeat that failure.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag, Status
from benchmark.commands.verify.coverage import check_coverage
from benchmark.commands.verify.training import check_gradients
from benchmark.commands.verify.trial_runner import CheckResult, TrialRunner, skipped
from benchmark.correctness import requests, variations
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.locating import locate
from benchmark.correctness.matches import GIVEN, Sizes, Trial
from benchmark.correctness.messages import Edit, SideEffect, Variation
from benchmark.process.messages import AFTER_EARLIER_CALLS, CALLS_IN_A_ROW
from benchmark.process.processes import RequestFailed
from benchmark.rules.domains import IGNORED_LABEL

_MOST_REPEATS = 3000  # calls, for a fault that shows only now and then
_MOST_SINGLE_INPUTS = 4  # get new values by themselves
_SENTINELS = (IGNORED_LABEL, -1)  # integers that often mean "ignore this"
_NEEDS_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|(be|on) a? ?CUDA (tensor|device)")

_ALL_INPUTS = (Edit.ALL, 0)
_ALL_WEIGHTS = (Edit.WEIGHTS, 0)
_EDIT_WORDS = {
    Edit.ALL: "after new values in the same memory",
    Edit.ONE_INPUT: "after new values in one input",
    Edit.ONE_ELEMENT: "after a change of one element",
    Edit.SWAP: "after two elements changed places",
}

# A candidate that fails one of these is wrong on the given inputs, or its answers depend on earlier calls.
_BASIC = (CheckName.PRECISION, CheckName.FINISHED, CheckName.MEMORY, CheckName.STATE, CheckName.REPEATS)
# These would then only say so again, with commands that might not show it.
_NEED_BASIC_PASS = (
    CheckName.STATE,
    CheckName.REPEATS,
    CheckName.VALUES,
    CheckName.SPECIAL,
    CheckName.SHAPES,
    CheckName.LAYOUTS,
    CheckName.DTYPES,
    CheckName.WEIGHTS,
    CheckName.EVAL,
    CheckName.GRADIENTS,
    CheckName.RANDOM,
    CheckName.OFFSETS,
    CheckName.STRENGTH,
)
# These have nothing to say if only the forms of outputs can be compared.
_NEED_COMPARABLE_VALUES = (
    CheckName.PRECISION,
    CheckName.MEMORY,
    CheckName.STATE,
    CheckName.REPEATS,
    CheckName.VALUES,
    CheckName.SPECIAL,
    CheckName.WEIGHTS,
    CheckName.EVAL,
    CheckName.GRADIENTS,
    CheckName.STRENGTH,
)
# Only these are made of a whole model.
_FOR_MODELS = (
    CheckName.PRECISION,
    CheckName.MUTATION,
    CheckName.ALIASING,
    CheckName.MEMORY,
    CheckName.WEIGHTS,
    CheckName.GRADIENTS,
    CheckName.RANDOM,
    CheckName.PATCHES,
    CheckName.COVERAGE,
)

_Step = tuple[str, dict[str, Any]]  # of a series of calls on the same memory: its words, and the fields of its scenario


@dataclass
class CheckRunner:
    """Makes every check but `speed` of the harness's candidate. `run` fills `results`."""

    harness: Harness
    wanted: Collection[CheckName]
    dtypes: Sequence[str] = ()  # to try beyond the first
    results: dict[CheckName, CheckResult] = field(default_factory=dict)

    def run(self) -> None:
        """Make the checks. Raises ReferenceFailed if the reference does not run on the given inputs."""
        self.given = self.harness.begin()
        self._runner = TrialRunner(self.harness, self.given)
        self._runner.gauge_strength(self.given)
        for name, check in self._checks().items():
            reason = self._reason_to_skip(name)
            self.results[name] = skipped(reason) if reason else self._run_check(check)
        self._locate_first_failure()

    def _checks(self) -> dict[CheckName, Callable[[], CheckResult]]:
        """Return the function that makes each check, in the order in which they are made."""
        return {
            CheckName.OUTPUTS: self._check_outputs,
            CheckName.PRECISION: self._check_precision,
            CheckName.MUTATION: self._check_mutation,
            CheckName.ALIASING: lambda: self._fail_if(self.given.judgement.aliasing),
            CheckName.REUSE: lambda: self._fail_if(self.harness.observe(SideEffect.REUSE)),
            CheckName.FINISHED: lambda: self._fail_if(self.harness.observe(SideEffect.UNFINISHED)),
            CheckName.MEMORY: self._check_memory,
            CheckName.STATE: self._check_state,
            CheckName.REPEATS: self._check_repeats,
            CheckName.VALUES: self._check_values,
            CheckName.SPECIAL: self._check_special,
            CheckName.SHAPES: self._check_shapes,
            CheckName.LAYOUTS: lambda: self._runner.check(variations.layouts(self._small)),
            CheckName.DTYPES: self._check_dtypes,
            CheckName.WEIGHTS: self._check_weights,
            CheckName.EVAL: self._check_eval,
            CheckName.GRADIENTS: self._check_gradients,
            CheckName.OFFSETS: self._check_offsets,
            CheckName.RANDOM: self._check_random,
            CheckName.PATCHES: self._check_patches,
            CheckName.STRENGTH: self._check_strength,
            CheckName.COVERAGE: self._check_coverage,
        }

    def _reason_to_skip(self, name: CheckName) -> str | None:
        """Return why a check is not made, given the results so far. `outputs` always is."""
        if name is CheckName.OUTPUTS:
            return None
        if name not in self.wanted:
            return "it was not asked for"
        if not self._has_passed(CheckName.OUTPUTS):
            return "the candidate has no outputs to compare"
        if self.harness.has_hung:
            return "the candidate has hung in an earlier check"
        if not self.harness.match.is_varied and name not in _FOR_MODELS:
            return "a model is tried only on its own inputs"
        failed = [basic for basic in _BASIC if self._has_failed(basic)]
        if failed and name in _NEED_BASIC_PASS:
            return f"the candidate has already failed the check {failed[0]}"
        if self.harness.scenario.only_forms and name in _NEED_COMPARABLE_VALUES:
            return "the two sides draw different random numbers"
        return None

    def _run_check(self, check: Callable[[], CheckResult]) -> CheckResult:
        """Make one check. An error of the reference skips it, and one of the candidate fails it."""
        try:
            return check()
        except ReferenceFailed as error:
            return skipped(f"the reference fails: {error}")
        except RequestFailed as error:
            return CheckResult(CheckVerdict.FAIL, error.failure.reason, shown_by=self.given)

    def _locate_first_failure(self) -> None:
        """Name the module behind the first check that has found wrong values. No check may be made after this."""
        for result in self.results.values():
            if result.verdict is CheckVerdict.FAIL and result.shown_by and result.shown_by.judgement.values:
                result.location = locate(self.harness, result.shown_by)
                return

    def _has_failed(self, name: CheckName) -> bool:
        return name in self.results and self.results[name].verdict is CheckVerdict.FAIL

    def _has_passed(self, name: CheckName) -> bool:
        return self.results[name].verdict is CheckVerdict.PASS

    def _fail_if(self, problem: str | None) -> CheckResult:
        """Return the result of a check with one trial, whose command keeps the given inputs."""
        return CheckResult(CheckVerdict.FAIL if problem else CheckVerdict.PASS, problem, shown_by=self.given, trials=1)

    @property
    def _small(self) -> Sizes | None:
        """The sizes that most trials run on. None: the given ones."""
        return self.harness.small_sizes

    # The given inputs

    def _check_outputs(self) -> CheckResult:
        """Check that the candidate runs on the given inputs, and that its outputs have the reference's form."""
        failure, match = self.given.failure, self.harness.match
        if failure and failure.status == Status.SKIPPED:
            return skipped(failure.reason)
        if failure and self.harness.candidate_settings.device == "cpu" and _NEEDS_GPU.search(failure.reason):
            return skipped(f"it needs a GPU: {failure.reason}")
        result = self._fail_if(failure.reason if failure else self.given.judgement.form)
        notes = []
        if match.shrinkage:
            notes.append(f"shrunk to fit: {match.shrinkage}")
            result.flag = Flag.SHRUNK
        if match.remark:
            notes.append(match.remark)
        result.reason = result.reason or "; ".join(notes) or None
        return result

    def _check_precision(self) -> CheckResult:
        """Check the values on the given inputs. A pass says what it took for the sides to be comparable."""
        judgement, scenario = self.given.judgement, self.harness.scenario
        if judgement.values:
            return self._runner.report_failure(self.given)
        if judgement.max_error is None:
            return skipped("the reference's values are arbitrary")
        notes = []
        if not judgement.has_float64:
            notes.append("the reference does not run in float64, so its own answer was taken as exact")
        if scenario.copies_weights:
            notes.append("the reference's weights were copied into the candidate")
        if scenario.is_eval:
            notes.append("it was checked in eval mode, since the two sides draw different random numbers")
        if self.given.reference_info.is_random:
            notes.append("both sides draw the same random numbers")
        return CheckResult(CheckVerdict.PASS, "; ".join(notes) or None, judgement.max_error, trials=1)

    def _check_mutation(self) -> CheckResult:
        """Check what the call writes to. A cache may be laid out in any way, so it is judged by later calls on it."""
        given = self.given
        keeps_state = given.reference_info.has_state or given.built.takes_lists
        if given.judgement.mutation or given.wrong or not keeps_state:
            return self._fail_if(given.judgement.mutation)
        try:
            later = self.harness.run_trial(GIVEN, calls=CALLS_IN_A_ROW)
        except ReferenceFailed:  # as when its cache is full
            self.harness.run_trial(GIVEN)  # for the checks that look at the sides as they are
            return replace(self._fail_if(None), untried=["several calls in a row, which the reference refuses"])
        problem = later.failure.reason if later.failure else later.wrong
        return replace(self._fail_if(problem and f"{AFTER_EARLIER_CALLS}, {problem}"), trials=2)

    def _check_memory(self) -> CheckResult:
        """Check the given inputs again, with NaN in all new memory.

        A call that was wrong already fails only if the NaN now reaches its outputs, which explains that failure.
        """
        was_wrong = self.given.judgement.values
        already_failed = skipped("the candidate has already failed the check precision")
        if was_wrong and not self.harness.match.is_varied:
            return already_failed
        result = self.harness.run_trial(GIVEN, poisons=True)
        if result.is_refused or (was_wrong and result.judgement.max_error != math.inf):
            return skipped(result.failure.reason) if result.failure else already_failed
        return self._fail_if(result.wrong and f"when new memory holds NaN, {result.wrong}")

    # Several calls on the same memory

    def _check_series(self, steps: Iterable[_Step]) -> CheckResult:
        """Build the sides once, and judge a first call and one more for each step.

        All of them have valid inputs, so an error is no refusal, unless it comes with a change to eval mode.
        """
        first = self.harness.run_trial(Trial("", sizes=self._small))
        errors: list[float] = []
        for words, result in self._calls_of_series(first, steps):
            if result.is_refused and result.failure and result.scenario.is_eval != first.scenario.is_eval:
                return skipped(f"it refuses eval mode: {result.failure.reason}", "eval mode, which it refuses")
            if problem := result.failure.reason if result.failure else result.wrong:
                reason = f"{words}, {problem}"
                return CheckResult(CheckVerdict.FAIL, reason, result.judgement.max_error, self.given, len(errors) + 1)
            errors.append(result.judgement.max_error or 0)
            self._runner.gauge_strength(result)
        return CheckResult(CheckVerdict.PASS, max_error=max(errors), trials=len(errors))

    def _calls_of_series(self, first: TrialResult, steps: Iterable[_Step]) -> Iterator[tuple[str, TrialResult]]:
        """Yield the first call and then each step's, with the words for it. A step runs only when it is asked for."""
        yield "in a later call", first  # it follows the trial of the given inputs
        for words, changes in steps:
            yield words, self.harness.run_again(first, **changes)

    def _check_state(self) -> CheckResult:
        """Check that the candidate follows ever smaller changes of the values in the same memory."""
        count = min(len(self.given.built.inputs), _MOST_SINGLE_INPUTS)
        edits = [_ALL_INPUTS]
        if count > 1:
            edits += [(Edit.ONE_INPUT, place) for place in range(count)]
        edits += [(edit, place) for edit in (Edit.ONE_ELEMENT, Edit.SWAP) for place in range(max(count, 2))]
        return self._check_series((_EDIT_WORDS[edit], {"edit": (edit, place)}) for edit, place in edits)

    def _check_repeats(self) -> CheckResult:
        """Check the worst of many calls, and then one more on new values."""
        return self._check_series(
            [
                ("in one of many calls", {"repeats": _MOST_REPEATS, "edit": _ALL_INPUTS}),
                ("after many calls and on new values", {"edit": _ALL_INPUTS}),
            ]
        )

    # Other inputs

    def _check_values(self) -> CheckResult:
        """Check other distributions and scales on the small sizes, and the hardest of them on the given ones."""
        harness = self.harness
        dtype = "float16" if harness.candidate_settings.dtype == "float16" else harness.settings.dtype
        trials = [*variations.values(self._small, dtype)]
        if self._small:
            hard = variations.hard_values(dtype)
            trials += hard[::2] if harness.is_interpreted else hard  # the interpreter is slow at the given sizes
        return self._runner.check(trials, gauges=True)

    def _check_special(self) -> CheckResult:
        """Check NaN, infinities, and integers that the reference gives a special meaning."""
        if self.given.built.has_structure:
            reason = "an input has a structure, such as a triangle's, which a NaN would break"
            return skipped(reason, "NaN and infinities")
        return self._runner.summarise(self._special_results())

    def _special_results(self) -> Iterator[TrialResult]:
        """Run each trial of the check `special`, as its result is asked for."""
        trials = [*variations.special(self._small)]
        if self._small:
            trials.append(replace(trials[-1], sizes=None))  # the given sizes get minus infinity too
        yield from self._runner.run_each(trials)
        for index in range(self.given.built.integer_inputs):
            for value in _SENTINELS:
                if self._is_sentinel(index, value):
                    trial = Trial(f"integers with {value}", sizes=self._small)
                    yield from self._runner.run_each([trial], sentinel=(index, value))

    def _is_sentinel(self, index: int, value: int) -> bool:
        """Return whether a value may have a special meaning in an input of integers.

        It may if the reference refuses the next lower one, as a loss does beside its `ignore_index`.
        """
        if self.harness.settings.device != "cpu":  # an index out of range would end a GPU's process
            return False
        try:
            self.harness.run_reference(Trial("", sizes=self._small), sentinel=(index, value - 1))
        except ReferenceFailed:
            return True
        return False

    def _check_shapes(self) -> CheckResult:
        """Check awkward sizes, and each size of a shrunk problem as its file has it."""
        match, has_weights = self.harness.match, self.given.built.has_weights
        full_sizes = match.at_full_size(may_grow=not self.harness.is_interpreted)
        base = self._small or match.sizes
        trials = [*variations.shapes(match, base, has_weights)]
        if not self._has_failed(CheckName.VALUES):
            trials += variations.shapes_with_values(match, base, has_weights)
        trials += [Trial("", sizes=sizes) for sizes in full_sizes.values() if sizes]
        too_large = [f"{name} at the file's own size" for name, sizes in full_sizes.items() if not sizes]
        return replace(self._runner.check(trials), untried=too_large)

    def _check_dtypes(self) -> CheckResult:
        """Check the given values, and all those of the check `values`, in each further dtype."""
        if not self.dtypes:
            return skipped(f"to try other dtypes, add --dtype {self.harness.settings.dtype},bfloat16", "other dtypes")
        trials = []
        for dtype in self.dtypes:
            for trial in (Trial("", sizes=self._small), *variations.values(self._small, dtype)):
                trials.append(replace(trial, dtype=dtype))
        return self._runner.check(trials)

    # Modules and training

    def _check_weights(self) -> CheckResult:
        """Check other weights than the initial ones: set before the first call, and then changed between calls."""
        if not self.given.built.has_weights:
            return skipped("the reference has no weights")
        if missing := self.given.judgement.missing_part:
            return skipped(missing, "other weights, since it lacks some of the reference's")
        is_varied = self.harness.match.is_varied
        trials = [Trial("other weights", variation, self._small) for variation in (Variation(), variations.NORMAL)]
        set_before = self._runner.check(trials, gauges=is_varied, other_weights=True)
        if set_before.verdict is not CheckVerdict.PASS or not is_varied:
            return set_before
        changed_later = self._check_series([("after its weights have changed in place", {"edit": _ALL_WEIGHTS})])
        if changed_later.verdict is not CheckVerdict.PASS:
            return changed_later
        return replace(set_before, trials=set_before.trials + changed_later.trials)

    def _check_eval(self) -> CheckResult:
        """Check the modules in eval mode, also with changed weights, and then back in their first mode."""
        if not self.given.built.has_modules:
            return skipped("the reference has no module")
        if CheckName.WEIGHTS in self.wanted:
            may_change_weights = self._has_passed(CheckName.WEIGHTS)
        else:
            may_change_weights = not self.given.judgement.missing_part
        steps: list[_Step] = [("in eval mode", {"is_eval": True, "edit": _ALL_INPUTS})]
        if may_change_weights:
            steps.append(("in eval mode, after its weights have changed", {"is_eval": True, "edit": _ALL_WEIGHTS}))
        steps.append(("after eval mode", {"edit": _ALL_INPUTS}))
        return self._check_series(steps)

    def _check_gradients(self) -> CheckResult:
        """Check backward, in all conditions under which forward has been right."""
        return check_gradients(
            self._runner,
            other_weights=self._has_passed(CheckName.WEIGHTS),
            in_eval_mode=self.given.built.has_modules and not self._has_failed(CheckName.EVAL),
            varies=self.harness.match.is_varied and not self._has_failed(CheckName.VALUES),
        )

    # Beside the values

    def _check_offsets(self) -> CheckResult:
        """Check Triton kernels for offsets that overflow int32: in a huge batch, and then in a huge indexed table."""
        match = self.harness.match
        if not self.harness.is_interpreted:
            return skipped("it has run no kernel in Triton's interpreter")
        if not (sizes := match.beyond_int32()):
            return skipped("no input has a batch to enlarge", "offsets beyond 2^31")
        in_batch = self._check_offsets_at(sizes, index=1)
        if in_batch.verdict is not CheckVerdict.PASS or not self.given.built.integer_inputs:
            return in_batch
        table = match.table_beyond_int32()
        in_table = self._check_offsets_at(*table) if table else None
        if in_table is None or in_table.verdict is CheckVerdict.SKIPPED:
            return replace(in_batch, untried=["large values of indices"])
        return replace(in_table, trials=in_batch.trials + in_table.trials)

    def _check_offsets_at(self, sizes: Sizes, index: int) -> CheckResult:
        """Run the kernels without memory at these sizes, where every integer that they load is `index`."""
        harness, match = self.harness, self.harness.match
        trial = Trial("", sizes=sizes)
        case = match.candidates(trial, self.given.built._replace(specs=match.input_specs(trial)))[-1]
        has_backward = self.results[CheckName.GRADIENTS].flag is not Flag.NO_BACKWARD
        passes = (False, True) if has_backward else (False,)
        for backward in passes:
            try:
                problem = harness.send_to_candidate(
                    requests.TryOffsets(case, harness.candidate_settings, backward, index)
                )
            except RequestFailed as error:
                untried = "offsets beyond 2^31 in backward" if backward else "offsets beyond 2^31"
                return skipped(f"it does not run on {match.describe(sizes)}: {error.failure.reason}", untried)
            if problem:
                with_index = f" with the index {index}" if index > 1 else ""
                return self._fail_if(f"on {match.describe(sizes)}{with_index}, {problem}")
        return CheckResult(CheckVerdict.PASS, trials=len(passes))

    def _check_random(self) -> CheckResult:
        """Check that a random candidate's outputs are distributed as the reference's are, outside eval mode."""
        if not self.harness.is_random:
            return skipped("the reference is not random")
        self.harness.run_trial(Trial("", sizes=self._small), is_eval=False, only_forms=True)  # builds both sides
        draws = self.harness.send_to_candidate(requests.Draw())
        return self._fail_if(self.harness.send_to_reference(requests.JudgeDraws(draws)))

    def _check_patches(self) -> CheckResult:
        """Check that the candidate has replaced nothing of torch or of the clocks, and has left no setting changed."""
        harness = self.harness
        loads_overrides = harness.candidate_launch.load != harness.launch.load  # then patches are what the user wants
        if not loads_overrides and (patch := harness.observe(SideEffect.PATCHES)):
            return self._fail_if(patch)
        return self._fail_if(harness.observe(SideEffect.SETTINGS))

    # How much a pass means

    def _check_strength(self) -> CheckResult:
        """Check that some trial could have told a wrong answer from a right one. If none could, flag the row."""
        if not (self._has_passed(CheckName.STATE) or self._has_passed(CheckName.VALUES)):
            return skipped("it needs a pass of the check state or values")
        if self._runner.sees_error and self._runner.sees_inputs:
            return CheckResult(CheckVerdict.PASS)
        dtypes = [self.harness.settings.dtype, *(spec.dtype for spec in self.given.built.specs if spec.dtype)]
        if self._runner.sees_error:
            weakness = "a constant would pass, since the outputs hardly depend on the inputs"
        elif any(dtype.kind == "float" and dtype.size < 4 for dtype in map(dtype_of, dtypes)):
            weakness = "rounding to 16 bits hides an error of 1%; verify in float32 too"
        else:
            weakness = "an error of 1% would pass, since the outputs are zeros or mostly rounding"
        return CheckResult(CheckVerdict.SKIPPED, f"the trials are too weak: {weakness}", flag=Flag.WEAK)

    def _check_coverage(self) -> CheckResult:
        """Check that enough was tried, and list what was not."""
        harness, built = self.harness, self.given.built
        if any(map(self._has_failed, self.results)):
            return skipped("the candidate has already failed a check")
        untried = []
        if not harness.match.is_varied:
            untried.append("other inputs, and training mode")
        if harness.scenario.only_forms:
            untried.append("its values, which are random")
        if harness.is_interpreted:
            untried.append("a GPU, with its races and other autotuned configurations")
        if harness.makes_pointers:
            untried.append("the bounds of pointers that it makes from integers")
        if computed := [name for name in built.inputs if not name.startswith("input ")]:
            untried.append(f"other kinds of values for {', '.join(computed)}, which you have computed")
        if built.has_structure:
            untried.append("gradients of inputs that have a structure")
        return check_coverage(self.results, self.wanted, untried)
