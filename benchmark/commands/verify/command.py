"""The command `verify`: it pairs each candidate with its reference, has it checked, and times it if it passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmark.base.errors import UsageError
from benchmark.base.progress import progress
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import CheckName, CheckVerdict
from benchmark.calls.cases import Case
from benchmark.commands.shared.command import now
from benchmark.commands.shared.sides import Variant
from benchmark.commands.verify import timing
from benchmark.commands.verify.checks import CheckRunner
from benchmark.commands.verify.format import CheckRow, VerifyResult
from benchmark.commands.verify.options import VerifyOptions
from benchmark.commands.verify.rows import add_kernel_gaps, check_row
from benchmark.commands.verify.timing import PendingTiming
from benchmark.commands.verify.trial_runner import skipped
from benchmark.comparison.stages import SCREENING, Stages
from benchmark.correctness.harness import Harness, ReferenceFailed
from benchmark.correctness.matches import CallMatch, Match, ModelMatch
from benchmark.correctness.messages import KernelGaps
from benchmark.correctness.problem_match import ProblemMatch
from benchmark.process.pool import Pool
from benchmark.process.requests import IdentifyCases, SelectCases
from benchmark.rules.user_rules import USER_RULES

_INTERPRET = ("TRITON_INTERPRET", "1")
# These look for tricks of a user's own function, and would take most of the time of a device's catalogue.
_NOT_IN_A_SURVEY = (CheckName.REUSE, CheckName.REPEATS, CheckName.PATCHES)

_Setup = tuple[Launch, Settings]  # how a side's worker starts, and the settings that it has resolved


class Verify(VerifyOptions):
    """Checks that each candidate gives the reference's answers, and times those that do.

    opperf verify 'mine.plain(x)' 'mine.fused(x)' --let 'x=T([64, 1024])' --load mine.py
    opperf verify 19_ReLU.py solution.py --set batch_size=16
    opperf verify KernelBench/level1 solutions -o verdicts.md
    opperf verify mine.model mine.patched --load mine.py
    opperf verify hf:distilbert/distilgpt2 --b backend=inductor
    opperf verify --op 'softmax,layer_norm' --preset quick --backend inductor
    opperf verify --preset quick --a ctx=cpu --b ctx=mydevice --load mydevice.py
    """

    def execute(self) -> VerifyResult:
        """Check and time all candidates. After Ctrl-C, return the rows of those that are done."""
        result = VerifyResult(created=now(), complete=False)
        rows: list[CheckRow] = []
        with Pool(self.user_objects(), self.warn) as pool:
            launch, settings = self._resolve_sides(pool)
            environment = result.add_environment(pool.environment(launch, settings))
            try:
                self._verify_all(pool, list(self._matches(pool)), rows)
                result.complete = True
            except KeyboardInterrupt:
                if not rows:
                    raise
                self.was_interrupted = True
        if self._surveys_device:
            timing.flag_slow(rows)
            result.surveyed_device = settings.device
        for row in rows:
            row.environment = environment
        result.rows = rows
        result.passed = self._has_passed(result)
        return result

    def has_failed(self, result: VerifyResult) -> bool:
        return not result.passed

    def _has_passed(self, result: VerifyResult) -> bool:
        """Return whether the run is complete, some check has passed, and none has failed.

        Each named candidate has to be checked. The catalogue has operators that a backend or a device lacks.
        """
        verdicts = {row.verdict for row in result.rows}
        has_unchecked = any(
            row.check == CheckName.OUTPUTS and row.verdict == CheckVerdict.SKIPPED for row in result.rows
        )
        if not result.complete or (has_unchecked and self.calls):
            return False
        return CheckVerdict.PASS in verdicts and CheckVerdict.FAIL not in verdicts

    # The two sides

    def _resolve_sides(self, pool: Pool) -> _Setup:
        """Work out how the reference runs, and the candidates on each backend. Return the first candidate's setup."""
        setups = [self._resolve(pool, self.candidate_variant, backend, may_interpret=True) for backend in self.backends]
        device = setups[0][1].device
        self._candidate_setups = {settings.backend: (launch, settings) for launch, settings in setups}
        self._reference_setup = self._resolve(pool, self.reference_variant, "eager", may_interpret=device == "cpu")
        self._has_two_devices = self._reference_setup[1].device != device
        return setups[0]

    def _resolve(self, pool: Pool, variant: Variant, backend: str, may_interpret: bool) -> _Setup:
        """Return how one side runs. On the CPU, its worker tells Triton to interpret before that is imported."""
        requested = variant.applied_to(replace(self.requested_settings[0], backend=backend))
        if may_interpret and requested.device in (None, "cpu"):
            launch = replace(variant.launch, env=(_INTERPRET, *variant.launch.env))
            settings = pool.resolve_settings(launch, requested).settings
            if settings.device == "cpu":
                return launch, settings
        return variant.launch, pool.resolve_settings(variant.launch, requested).settings

    @property
    def _surveys_device(self) -> bool:
        """True if the catalogue is tried on another device. Its cases then share workers, and are timed together."""
        return self._has_two_devices and not self.calls

    def _matches(self, pool: Pool) -> Iterator[Match]:
        """Yield each candidate with its reference, on each backend. Without candidates, a reference is its own."""
        backends = [*self._candidate_setups]
        if self.has_files:
            for problem, solution in self.file_pairs:
                yield ProblemMatch(problem, solution, self.set or {}, backends[0])
            return
        references, candidates = self._identify_cases(pool)
        if not candidates:  # then a backend that runs just as the reference does is left out, unless all do
            differing = [backend for backend in backends if self._candidate_setups[backend] != self._reference_setup]
            backends = differing or backends
        match_class = ModelMatch if self.has_models else CallMatch
        for position, reference in enumerate(references):
            for candidate in candidates[position :: len(references)] or [reference]:
                for backend in backends:
                    yield match_class(reference, candidate, backend)

    def _identify_cases(self, pool: Pool) -> tuple[list[Case], list[Case]]:
        """Return the reference's cases, one for each point of the sweep, and then those of each candidate."""
        launch, settings = self._reference_setup
        named = [self.objects.marked(case, USER_RULES) for case in self.given_cases]
        if not named:
            return pool.query(launch, SelectCases(self.selection, settings.dtype)), []
        points = len(named) // len(self.calls)
        references = pool.query(launch, IdentifyCases(named[:points]))
        if len(named) == points:
            return references, []
        candidate_launch, _ = next(iter(self._candidate_setups.values()))
        return references, pool.query(candidate_launch, IdentifyCases(named[points:]))

    # Checking and timing

    def _verify_all(self, pool: Pool, matches: list[Match], rows: list[CheckRow]) -> None:
        """Check and time each candidate, and add its rows to `rows` as they come, so that Ctrl-C loses none."""
        has_one_reference = len({match.reference for match in matches}) == 1
        pending: list[PendingTiming] = []
        with progress(self.progress_label("verifying"), len(matches)) as advance:
            for match in matches:
                new_rows, to_time = self._check(pool, match, has_one_reference)
                rows += new_rows
                if to_time and self._surveys_device:
                    pending.append(to_time)
                elif to_time:
                    self._time(pool, [to_time], rows)
                advance(1)
        if pending:
            self._time(pool, pending, rows)

    def _check(self, pool: Pool, match: Match, has_one_reference: bool) -> tuple[list[CheckRow], PendingTiming | None]:
        """Make a candidate's checks, and return its rows and, if it is to be timed, what that takes.

        A reference that does not run is a usage error. But among several, it costs only its own rows.
        """
        launch, settings = self._reference_setup
        harness = Harness(pool, match, launch, settings, self.plan(SCREENING), self._candidate_setups[match.backend])
        wanted = self.wanted_checks
        if self._surveys_device and not self.only:
            wanted = [name for name in wanted if name not in _NOT_IN_A_SURVEY]
        checks = CheckRunner(harness, wanted, self.dtypes[1:])
        try:
            match.start(pool, launch, str(settings.device))
            checks.run()
            gaps = harness.kernel_gaps() if self._has_two_devices and not harness.has_hung else KernelGaps()
        except (ReferenceFailed, UsageError) as error:
            reason = f"the reference fails: {error}" if isinstance(error, ReferenceFailed) else str(error)
            if self._surveys_device and isinstance(error, ReferenceFailed):
                reason = f"there is nothing to compare with, since it does not run on {settings.device}: {error}"
            if has_one_reference:
                raise UsageError(reason) from None
            pool.retire_workers()
            return [check_row(self, harness, CheckName.OUTPUTS, skipped(reason))], None
        if not self._surveys_device:
            harness.close()
        rows = [check_row(self, harness, name, result) for name, result in checks.results.items()]
        add_kernel_gaps(rows[0], gaps)
        if why_not := timing.reason_not_to_time(checks):
            return [*rows, check_row(self, harness, CheckName.SPEED, skipped(why_not))], None
        placeholder = check_row(self, harness, CheckName.SPEED, skipped("the run ended before it was timed"))
        return [*rows, placeholder], PendingTiming(timing.job_for(checks, self.passes), placeholder)

    def _time(self, pool: Pool, pending: list[PendingTiming], rows: list[CheckRow]) -> None:
        """Time candidates, and put the rows of their passes into `rows`, in the place of their placeholders."""
        stages = Stages(pool, self.plan(SCREENING), shows_progress=self.progress and len(pending) > 1, explains=False)
        jobs = [candidate.job for candidate in pending]
        if self._surveys_device:  # only a slowdown by several times counts there, which the screening shows
            stages.screen(jobs)
        else:
            stages.run(jobs)
        rows[:] = timing.with_speed_rows(rows, pending, stages)
        pool.retire_workers()
