from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from benchmark.comparison.stages import SCREENING, Stages
from benchmark.core.call_parser import Lets
from benchmark.core.cases import Case, Variables, cases_of
from benchmark.core.errors import UsageError, one_line
from benchmark.core.options import changed, choice, listed, names, option, texts
from benchmark.core.requests import IdentifyCases, SelectCases
from benchmark.core.results import Result
from benchmark.core.rows.checks import CheckRow
from benchmark.core.rows.records import as_json
from benchmark.core.settings import Settings
from benchmark.core.stats import tidy
from benchmark.core.trials import Variation
from benchmark.core.vocabulary import CheckName, Flag, Outcome, Verdict
from benchmark.execute.jobs import Check, Job, Side
from benchmark.execute.pool import Pool
from benchmark.execute.progress import progress
from benchmark.rules.user_rules import USER_RULES
from benchmark.tasks.common.command import now
from benchmark.tasks.common.comparison_rows import row_of
from benchmark.tasks.common.options import CompileOptions, PassOptions, SweepOptions
from benchmark.tasks.common.selecting import CaseOptions, CatalogueOptions
from benchmark.tasks.verify import files
from benchmark.tasks.verify.checks import Checks
from benchmark.tasks.verify.contest import Contest, Invalid
from benchmark.tasks.verify.matches import CallMatch, Match, ProblemMatch
from benchmark.tasks.verify.series import Finding, skipped

_FALSE_SPEEDS = {Flag.KEEPS_ANSWERS, Flag.BEYOND_LIMIT}
_OF_OTHER_INPUTS = (CheckName.VALUES, CheckName.SPECIAL, CheckName.SHAPES, CheckName.LAYOUTS, CheckName.DTYPES)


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
    opperf verify --op 'softmax,layer_norm' --preset quick --backend inductor
    """

    heading = "what to measure"
    without = ("cache", "allocator", "inputs", "grad_mode")
    setting_help: ClassVar[Mapping[str, str]] = {
        "dtype": "of tensors that name none; any after the first are tried by the check dtypes",
        "backend": "runs the candidates, or the one call or selection, against eager",
    }

    calls: tuple[str, ...] = option(
        (), "the reference and then candidates: calls, or KernelBench's files or folders", "CALL", texts, positional="*"
    )
    let: Lets = changed(CaseOptions, "let")
    sweep: Variables | None = changed(SweepOptions, "sweep")
    set: Mapping[str, Any] | None = option(
        None, "change a constant of the problem's file", "NAME=VALUE", _read_constants, repeatable=True
    )
    skip: tuple[CheckName, ...] = _checks_option(f"leave out some of {', '.join(CheckName)}")
    only: tuple[CheckName, ...] = _checks_option("make just these checks")
    time: bool = option(True, "do not time the candidates that pass")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._has_files = any(map(files.names_code, self.calls))
        self._backends = list(dict.fromkeys(one.backend for one in self.asked))
        self._dtypes = list(dict.fromkeys(one.dtype for one in self.asked))
        if len({replace(one, backend="", dtype="") for one in self.asked}) > 1:
            raise UsageError("verify takes one value for each setting but --dtype and --backend")
        if self._has_files and not all(map(files.names_code, self.calls)):
            raise UsageError("give calls or files, not both; to use a file's functions in calls, pass it with --load")
        if self._has_files and (self.let or self.sweep or self._backends != ["eager"]):
            raise UsageError("a problem's file brings its own inputs and code; change its sizes with --set NAME=VALUE")
        if self.set and not self._has_files:
            raise UsageError("--set changes a problem's file; for calls, write --sweep n=64,256")
        if self.calls and (self.category or self.op):
            raise UsageError("give calls, or narrow the catalogue with --category and --op, not both")
        if len(self.calls) < 2 and self._backends == ["eager"]:
            raise UsageError("give a reference and a candidate, as calls or as files; or name a --backend")
        self._pairs = files.pairs(self.calls[0], self.calls[1:]) if self._has_files else []
        self._named = (
            [] if self._has_files else cases_of(self.calls, self.sweep or {}, {}, together=True, lets=self.let)
        )
        if any(len(case.calls) > 1 for case in self._named):
            raise UsageError("verify takes single calls, and varies their shapes itself")
        left_out = {*self.skip, *([] if self.time else [CheckName.SPEED])}
        left_out |= {*([] if "backward" in self.passes else [CheckName.GRADIENTS])}
        self._wanted = [name for name in self.only or CheckName if name not in left_out]

    def execute(self) -> Result:
        result = Result("verify", header={"created": now(), "complete": False})
        with Pool(self.user_objects(), self.warn) as pool:
            settings = pool.settle(self.launch, replace(self.asked[0], backend="eager")).settings
            for backend in self._backends:
                pool.settle(self.launch, replace(settings, backend=backend))
            environment = result.add_environment(pool.environment(self.launch, settings))
            matches = list(self._matches(pool, settings))
            try:
                with progress(self.progress_label("verifying"), len(matches)) as advance:
                    for match in matches:
                        for row in self._rows(pool, match, settings, is_alone=len({m.reference for m in matches}) == 1):
                            row.environment = environment
                            result.rows.append(as_json(row))
                        advance(1)
                result.header["complete"] = True
            except KeyboardInterrupt:
                if not result.rows:
                    raise
                self.was_interrupted = True
        return result

    def _matches(self, pool: Pool, settings: Settings) -> Iterator[Match]:
        if self._has_files:
            yield from (ProblemMatch(problem, solution, self.set or {}) for problem, solution in self._pairs)
            return
        named = [self.objects.marked(case, USER_RULES) for case in self._named]
        cases = pool.plan(self.launch, IdentifyCases(named) if named else SelectCases(self.selection, settings.dtype))
        each = len(cases) // max(len(self.calls), 1)
        for place, reference in enumerate(cases[:each]):
            for candidate in cases[place + each :: each] or [reference]:
                backends = [one for one in self._backends if one != "eager" or len(self.calls) > 1]
                yield from (CallMatch(reference, candidate, backend) for backend in backends)

    def _rows(self, pool: Pool, match: Match, settings: Settings, is_alone: bool) -> list[CheckRow]:
        """Among several references, one that does not run costs only its own rows."""
        contest = Contest(pool, match, self.launch, settings, self.plan(SCREENING))
        checks = Checks(contest, self._wanted, self._dtypes[1:])
        try:
            match.start(pool, self.launch, str(settings.device))
            checks.run()
        except (Invalid, UsageError) as error:
            reason = f"the reference fails: {error}" if isinstance(error, Invalid) else str(error)
            if is_alone:
                raise UsageError(reason) from None
            pool.retire_workers()
            return [self._row(contest, CheckName.OUTPUTS, skipped(reason))]
        contest.close()
        return [*(self._row(contest, *item) for item in checks.found.items()), *self._speed(checks)]

    def _row(self, contest: Contest, name: CheckName, finding: Finding) -> CheckRow:
        match, error = contest.match, finding.max_error
        row = CheckRow(
            **replace(contest.settings, backend=match.backend).as_dict(),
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
        row.command = self._command(match, name, finding, row.settings)
        row.flags = [*filter(None, [finding.flag, None if row.command else Flag.FROM_PYTHON])]
        return row

    def _command(self, match: Match, name: CheckName, finding: Finding, settings: dict[str, Any]) -> str | None:
        """A failure's inputs become the given ones, as far as a command can spell them."""
        cases: list[Case] = [match.reference, match.candidate]
        if finding.outcome is Outcome.FAIL and (tried := finding.shown_by):
            cases, settings["dtype"] = [tried.reference, tried.candidate], tried.trial.dtype or settings["dtype"]
            if name in _OF_OTHER_INPUTS and (isinstance(match, CallMatch) or tried.trial.variation == Variation()):
                name = CheckName.PRECISION if tried.wrong else CheckName.MUTATION
            elif name is CheckName.DTYPES:
                name = CheckName.VALUES
        elif name is CheckName.DTYPES:
            settings["dtype"] = ",".join(self._dtypes)
        only = [] if name in (CheckName.STRENGTH, CheckName.SPEED) else ["--only", name]
        shown = {key: value for key, value in settings.items() if key not in self.without}
        return self.command_for(cases, self.line([*match.words(*cases), *only], shown))

    def _speed(self, checks: Checks) -> Iterator[CheckRow]:
        contest, found = checks.contest, checks.found
        is_right = found[CheckName.OUTPUTS].outcome is Outcome.PASS and all(
            one.outcome is not Outcome.FAIL for one in found.values()
        )
        if CheckName.SPEED not in self._wanted or not is_right:
            reason = "it was not asked for" if is_right else "only a candidate that passes is timed"
            yield self._row(contest, CheckName.SPEED, skipped(reason))
            return
        given, is_problem = checks.given, isinstance(contest.match, ProblemMatch)
        has_backward = found[CheckName.GRADIENTS].outcome is Outcome.PASS and not is_problem
        passes = tuple(name for name in self.passes if name == "forward" or has_backward) or ("forward",)
        theirs = replace(contest.settings, backend=contest.match.backend)
        sides = Side(given.reference, contest.settings, self.launch), Side(given.candidate, theirs, self.launch)
        exam = contest.exam
        is_comparable = given.judged.is_close and not (exam.copies_weights or exam.is_eval or exam.only_forms)
        stages = Stages(contest.pool, replace(contest.plan, passes=passes))
        stages.run([Job(sides, Check.FIRST_SIDE if is_comparable else None, apart=True)])
        for timed in map(row_of, stages.found[0]):
            is_false = timed.verdict in (Verdict.MISMATCH, Verdict.FAILED) or not _FALSE_SPEEDS.isdisjoint(timed.flags)
            outcome = Outcome.FAIL if is_false else Outcome.PASS if timed.ratio else Outcome.SKIPPED
            row = self._row(contest, CheckName.SPEED, Finding(outcome, timed.reason))
            row.direction, row.flags = timed.direction, list(dict.fromkeys([*row.flags, *timed.flags]))
            if timed.ratio:
                row.speed, row.a_us, row.b_us = timed.verdict, timed.a_us, timed.b_us
                row.ratio, row.interval = timed.ratio, timed.interval
            yield row

    def has_failed(self, result: Result) -> bool:
        return not has_passed(result)


def has_passed(result: Result) -> bool:
    verdicts = {row["verdict"] for row in result.rows}
    return Outcome.PASS in verdicts and Outcome.FAIL not in verdicts
