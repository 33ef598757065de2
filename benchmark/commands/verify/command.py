from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from benchmark.analysis.stats import tidy
from benchmark.base.errors import UsageError, one_line
from benchmark.base.options import changed, choice, listed, names, option, texts
from benchmark.base.progress import progress
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag
from benchmark.calls.cases import Case, Variables, cases_of
from benchmark.calls.parser import Lets
from benchmark.commands.shared.command import now
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.commands.shared.options import CompileOptions, PassOptions, SweepOptions
from benchmark.commands.shared.selecting import CaseOptions, CatalogueOptions
from benchmark.commands.shared.sides import Changes, Variant, side_option
from benchmark.commands.verify import files, timing
from benchmark.commands.verify.checks import CheckRunner
from benchmark.commands.verify.coverage import OF_OTHER_INPUTS
from benchmark.commands.verify.format import CheckRow, LayerRecord, VerifyResult
from benchmark.commands.verify.trial_runner import CheckResult, skipped
from benchmark.comparison.stages import SCREENING, Stages
from benchmark.correctness.harness import Harness, ReferenceFailed
from benchmark.correctness.matches import CallMatch, Match, ModelMatch, ProblemMatch
from benchmark.correctness.messages import KernelGaps, Variation
from benchmark.measure.jobs import Job
from benchmark.models.cases import is_model, model_cases
from benchmark.process.pool import Pool
from benchmark.process.requests import IdentifyCases, SelectCases
from benchmark.rules.user_rules import USER_RULES

_INTERPRET = ("TRITON_INTERPRET", "1")
# These look for tricks of a user's own function, and would take most of the time of a device's catalogue.
_NOT_IN_A_SURVEY = (CheckName.REUSE, CheckName.REPEATS, CheckName.PATCHES)


def _checks_option(help: str) -> Any:
    def read(what: str, given: Any) -> tuple[CheckName, ...]:
        return tuple(CheckName(choice("check", name.lower(), [*CheckName])) for name in names(what, given))

    return option((), help, "CHECK,...", read, repeatable=True)


def _read_constants(what: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    found = {}
    for item in listed(given):
        name, _, text = (part.strip() for part in item.partition("="))
        try:
            found[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise UsageError(f"cannot read {one_line(item, 80)!r}; write NAME=VALUE, such as batch_size=16") from None
    return found


class Verify(CompileOptions, PassOptions, CatalogueOptions):
    """Checks each candidate against the reference, and times those that are right.

    opperf verify 'mine.plain(x)' 'mine.fused(x)' --let 'x=T([64, 1024])' --load mine.py
    opperf verify 19_ReLU.py solution.py --set batch_size=16
    opperf verify KernelBench/level1 solutions -o verdicts.md
    opperf verify mine.model mine.patched --load mine.py
    opperf verify hf:distilbert/distilgpt2 --b backend=inductor
    opperf verify --op 'softmax,layer_norm' --preset quick --backend inductor
    opperf verify --preset quick --a ctx=cpu --b ctx=mydevice --load mydevice.py
    """

    heading = "what to measure"
    without = ("cache", "allocator", "inputs", "grad_mode")
    setting_help: ClassVar[Mapping[str, str]] = {
        "dtype": "of tensors that name none; any after the first are tried by the check dtypes",
        "backend": "runs the candidates, or the one call or selection, against eager",
    }

    calls: tuple[str, ...] = option(
        (),
        "the reference, then candidates: calls, models, or KernelBench's files or folders",
        "CALL",
        texts,
        positional="*",
    )
    let: Lets = changed(CaseOptions, "let")
    sweep: Variables | None = changed(SweepOptions, "sweep")
    set: Mapping[str, Any] | None = option(
        None, "change a constant of the problem's file", "NAME=VALUE", _read_constants, repeatable=True
    )
    a: Changes = side_option("the reference")
    b: Changes = side_option("the candidates")
    skip: tuple[CheckName, ...] = _checks_option(f"leave out some of {', '.join(CheckName)}")
    only: tuple[CheckName, ...] = _checks_option("make just these checks")
    time: bool = option(True, "do not time the candidates that pass")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._variants = a, b = Variant.read(self.a, self.launch), Variant.read(self.b, self.launch)
        b.tell_secrets_from(a)
        self._has_files = any(map(files.names_code, self.calls))
        are_models = {
            not self._has_files and is_model(text) and text.partition(".")[0] not in dict(self.let)
            for text in self.calls
        }
        if len(are_models) > 1:
            raise UsageError("give models or calls, not both; a call has its arguments, as in mine.swish(T([64]))")
        self._has_models = True in are_models
        if False in (a.repeat, b.repeat):
            raise UsageError("verify takes single calls, so no-repeat means nothing to it")
        self._backends = list(dict.fromkeys(one.backend for one in self.requested_settings))
        self._dtypes = list(dict.fromkeys(one.dtype for one in self.requested_settings))
        if len({replace(one, backend="", dtype="") for one in self.requested_settings}) > 1:
            raise UsageError("verify takes one value for each setting but --dtype and --backend")
        if self._has_files and not all(map(files.names_code, self.calls)):
            raise UsageError("give calls or files, not both; to use a file's functions in calls, pass it with --load")
        if self._has_files and (self.let or self.sweep or self._backends != ["eager"]):
            raise UsageError("a problem's file brings its own inputs and code; change its sizes with --set NAME=VALUE")
        if self.set and not self._has_files:
            raise UsageError("--set changes a problem's file; for calls, write --sweep n=64,256")
        if self.calls and (self.category or self.op):
            raise UsageError("give calls, or narrow the catalogue with --category and --op, not both")
        if len(self.calls) < 2 and self._backends == ["eager"] and not (a.words or b.words):
            raise UsageError("give a reference and a candidate; or say how one differs, with --backend or --b")
        self._pairs = files.pairs(self.calls[0], self.calls[1:]) if self._has_files else []
        self._named = self._named_cases()
        if any(len(case.calls) > 1 for case in self._named):
            raise UsageError("verify takes single calls, and varies their shapes itself")
        left_out = {*self.skip, *([] if self.time else [CheckName.SPEED])}
        left_out |= {*([] if "backward" in self.passes else [CheckName.GRADIENTS])}
        only = [*self.only, CheckName.COVERAGE] if self.only else CheckName
        self._wanted = [name for name in only if name not in left_out]

    def _named_cases(self) -> list[Case]:
        if self._has_models:
            return [*model_cases(self.calls, self.sweep or {}, {})]
        return [] if self._has_files else cases_of(self.calls, self.sweep or {}, {}, together=True, lets=self.let)

    @property
    def runs_own_modules(self) -> bool:
        return self._variants[0].launch == self._variants[1].launch

    def _settle(self, pool: Pool, variant: Variant, backend: str, may_interpret: bool) -> tuple[Launch, Settings]:
        """Without a GPU, Triton has to be told to interpret before it is imported."""
        asked = variant.applied_to(replace(self.requested_settings[0], backend=backend))
        if may_interpret and asked.device in (None, "cpu"):
            launch = replace(variant.launch, env=(_INTERPRET, *variant.launch.env))
            if (settled := pool.resolve_settings(launch, asked).settings).device == "cpu":
                return launch, settled
        return variant.launch, pool.resolve_settings(variant.launch, asked).settings

    def execute(self) -> VerifyResult:
        result = VerifyResult(created=now(), complete=False)
        rows: list[CheckRow] = []
        with Pool(self.user_objects(), self.warn) as pool:
            a, b = self._variants
            each = [self._settle(pool, b, backend, may_interpret=True) for backend in self._backends]
            self._ours = self._settle(pool, a, "eager", may_interpret=each[0][1].device == "cpu")
            self._theirs = {settings.backend: (launch, settings) for launch, settings in each}
            self._has_two_devices = self._ours[1].device != each[0][1].device
            environment = result.add_environment(pool.environment(*each[0]))
            try:
                self._verify_all(pool, list(self._matches(pool)), rows)
                result.complete = True
            except KeyboardInterrupt:
                if not rows:
                    raise
                self.was_interrupted = True
        if self._surveys_device:
            timing.flag_slow(rows)
            result.surveyed_device = each[0][1].device
        for row in rows:
            row.environment = environment
        result.rows = rows
        result.passed = self._has_passed(result)
        return result

    @property
    def _surveys_device(self) -> bool:
        """Whether the catalogue is tried on another device. Its cases then share workers, and are timed together."""
        return self._has_two_devices and not self.calls

    def _verify_all(self, pool: Pool, matches: list[Match], rows: list[CheckRow]) -> None:
        """Add each candidate's rows as they come."""
        is_alone = len({match.reference for match in matches}) == 1
        waiting: list[tuple[Job, CheckRow]] = []
        with progress(self.progress_label("verifying"), len(matches)) as advance:
            for match in matches:
                new, job = self._check(pool, match, is_alone)
                rows += new
                waiting += [(job, new[-1])] if job else []
                if not self._surveys_device:
                    self._time(pool, waiting, rows)
                advance(1)
        self._time(pool, waiting, rows)

    def _has_passed(self, result: VerifyResult) -> bool:
        """Each named candidate has to be checked. The catalogue has operators that a backend or a device lacks."""
        verdicts = {row.verdict for row in result.rows}
        is_unchecked = any(
            row.check == CheckName.OUTPUTS and row.verdict == CheckVerdict.SKIPPED for row in result.rows
        )
        is_whole = result.complete and not (is_unchecked and self.calls)
        return is_whole and CheckVerdict.PASS in verdicts and CheckVerdict.FAIL not in verdicts

    def _matches(self, pool: Pool) -> Iterator[Match]:
        (launch, settings), (candidate_launch, _) = self._ours, next(iter(self._theirs.values()))
        if self._has_files:
            for problem, solution in self._pairs:
                yield ProblemMatch(problem, solution, self.set or {}, next(iter(self._theirs)))
            return
        named = [self.objects.marked(case, USER_RULES) for case in self._named]
        each = len(named) // max(len(self.calls), 1)
        references = pool.query(
            launch, IdentifyCases(named[:each]) if named else SelectCases(self.selection, settings.dtype)
        )
        candidates = pool.query(candidate_launch, IdentifyCases(named[each:])) if named[each:] else []
        backends = [one for one, other in self._theirs.items() if other != self._ours or candidates]
        for place, reference in enumerate(references):
            for candidate in candidates[place::each] if candidates else [reference]:
                kind = ModelMatch if self._has_models else CallMatch
                yield from (kind(reference, candidate, backend) for backend in backends or self._theirs)

    def _check(self, pool: Pool, match: Match, is_alone: bool) -> tuple[list[CheckRow], Job | None]:
        """Return a candidate's rows, the last one for its speed, and the job that is to time it.

        Among several references, one that does not run costs only its own rows.
        """
        launch, settings = self._ours
        harness = Harness(pool, match, launch, settings, self.plan(SCREENING), self._theirs[match.backend])
        left_out = () if self.only or not self._surveys_device else _NOT_IN_A_SURVEY
        checks = CheckRunner(harness, [name for name in self._wanted if name not in left_out], self._dtypes[1:])
        try:
            match.start(pool, launch, str(settings.device))
            checks.run()
            gaps = harness.kernel_gaps() if self._has_two_devices and not harness.has_hung else KernelGaps()
        except (ReferenceFailed, UsageError) as error:
            reason = f"the reference fails: {error}" if isinstance(error, ReferenceFailed) else str(error)
            if is_alone:
                raise UsageError(reason) from None
            pool.retire_workers()
            return [self._row(harness, CheckName.OUTPUTS, skipped(reason))], None
        if not self._surveys_device:
            harness.close()
        rows = [self._row(harness, name, finding) for name, finding in checks.found.items()]
        rows[0].missing_kernels, rows[0].cpu_fallbacks = [*gaps.missing] or None, [*gaps.fallbacks] or None
        rows[0].flags += [Flag.FALLBACK] if gaps.fallbacks else []
        why_untimed = timing.why_untimed(checks)
        rows.append(self._row(harness, CheckName.SPEED, skipped(why_untimed or "the run ended before it was timed")))
        return rows, None if why_untimed else timing.job_for(checks, self.passes)

    def _row(self, harness: Harness, name: CheckName, finding: CheckResult) -> CheckRow:
        match, error = harness.match, finding.max_error
        row = CheckRow(
            **harness.candidate_settings.as_dict(),
            case=match.reference.short_name,
            candidate=match.candidate.short_name,
            check=name.value,
            verdict=finding.outcome,
            reason=finding.reason,
            max_error=tidy(error) if error is not None and math.isfinite(error) else None,
            trials=finding.trials,
            refused=finding.refused,
            asked=None if name in self._wanted or name is CheckName.OUTPUTS else False,
        )
        if located := finding.located:
            row.where, row.layers = located.where, [LayerRecord(**layer._asdict()) for layer in located.layers]
        row.command = self._command(match, name, finding, self._common_settings(harness))
        row.flags = [*filter(None, [finding.flag, None if row.command else Flag.FROM_PYTHON])]
        return row

    def _common_settings(self, harness: Harness) -> dict[str, Any]:
        """Return those that a command gives to both sides, before --a and --b change them."""
        (a, b), ours, theirs = self._variants, harness.settings.as_dict(), harness.candidate_settings.as_dict()
        common = {name: (theirs if name in a.settings else ours)[name] for name in ours}
        return common | {
            "backend": "eager" if "backend" in b.settings else theirs["backend"],
            "switches": self.requested_settings[0].switches,
        }

    def _command(self, match: Match, name: CheckName, finding: CheckResult, settings: dict[str, Any]) -> str | None:
        """A failure's inputs become the given ones, as far as a command can spell them."""
        cases: list[Case] = [match.reference, match.candidate]
        if finding.outcome is CheckVerdict.FAIL and (tried := finding.shown_by):
            cases, settings["dtype"] = [tried.reference, tried.candidate], tried.trial.dtype or settings["dtype"]
            if tried.scenario.sentinel:
                cases = [match.reference, match.candidate]
            elif name in OF_OTHER_INPUTS and (isinstance(match, CallMatch) or tried.trial.variation == Variation()):
                name = CheckName.PRECISION if tried.wrong else CheckName.MUTATION
            elif name is CheckName.DTYPES:
                name = CheckName.VALUES
        elif name is CheckName.DTYPES:
            settings["dtype"] = ",".join(self._dtypes)
        a, b = self._variants
        only = [] if name in (CheckName.STRENGTH, CheckName.COVERAGE, CheckName.SPEED) else ["--only", name]
        shown = {key: value for key, value in settings.items() if key not in self.without}
        return self.command_for(cases, self.command_line([*match.words(*cases), *only], shown, a=a.words, b=b.words))

    def _time(self, pool: Pool, waiting: list[tuple[Job, CheckRow]], rows: list[CheckRow]) -> None:
        """Time the jobs that are waiting, and put the rows of their passes in the place of each one's blank row."""
        if not waiting:
            return
        stages = Stages(pool, self.plan(SCREENING), shows_progress=self.progress and len(waiting) > 1, explains=False)
        jobs = [job for job, _ in waiting]
        if self._surveys_device:  # only a slowdown by several times counts there, which the screening shows
            stages.screen(jobs)
        else:
            stages.run(jobs)
        timed = {id(waiting[number][1]): comparisons for number, comparisons in stages.comparisons.items()}
        rows[:] = [
            new
            for row in rows
            for new in [timing.speed_row(row, row_of(one)) for one in timed.get(id(row), ())] or [row]
        ]
        waiting.clear()
        pool.retire_workers()

    def has_failed(self, result: VerifyResult) -> bool:
        return not result.passed
