"""The command `ab`: it reads what sets the two sides apart, has them timed in pairs, and makes rows of the verdicts."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.analysis.metrics import INSTRUCTIONS, METRICS, WALL
from benchmark.analysis.stats import bonferroni_confidence
from benchmark.base.errors import UsageError
from benchmark.base.options import option
from benchmark.base.progress import tell
from benchmark.base.publishing import public_word
from benchmark.base.secrets import command_without_secrets
from benchmark.base.settings import SETTING_NAMES, Settings
from benchmark.base.switches import joined
from benchmark.base.units import plural
from benchmark.base.vocabulary import FAILURES, Flag, Status, Verdict
from benchmark.commands.ab.sources import Versions, with_own_trees
from benchmark.commands.shared import differences, judging
from benchmark.commands.shared.checkouts import WORKING_TREE, Checkouts, Unbuilt
from benchmark.commands.shared.command import now
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.commands.shared.gate import Gate
from benchmark.commands.shared.notes import gpu_warnings, ran_out
from benchmark.commands.shared.options import (
    CompileOptions,
    CountOptions,
    VerdictOptions,
    budget_option,
    check_option,
    deadline_for,
    metric_threshold_option,
    settings_for_counting,
)
from benchmark.commands.shared.paired_jobs import jobs_of
from benchmark.commands.shared.shards import note_shard
from benchmark.commands.shared.sides import Changes, Variant, side_option
from benchmark.commands.shared.test_options import TestOptions
from benchmark.comparison.judging import Comparison, Criteria, unreached_comparison
from benchmark.comparison.quick import QUICK, compare_quickly
from benchmark.comparison.stages import SCREENING, SCREENING_LAYOUTS, THRESHOLD, Stages
from benchmark.correctness.locating import locate_mismatch
from benchmark.measure.jobs import Job
from benchmark.models.cases import ModelCase
from benchmark.process.messages import Sources
from benchmark.process.pool import Pool
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow
from benchmark.results.views.common import spread_of


class Ab(CompileOptions, CountOptions, VerdictOptions, TestOptions):
    """Compares each call with the first, or a selection under two settings or revisions, live and in pairs.

    opperf ab 'square(T([4096]))' 'mul(x := T([4096]), x)'
    opperf ab 'x.max(1).values' 'x.amax(1)' 'x.topk(1).values[:, 0]' --let 'x=T([n, 64])' --sweep n=1,64,4096
    opperf ab 'mylib.rms_norm(T([64, 1024]))' --load mylib --base main --fail-on-slower
    opperf ab --pytest tests/benchmarks --base main --fail-on-slower
    opperf ab --category unary --b python=/other/venv/bin/python --fail-on-slower
    """

    heading = "verdicts"
    usual_threshold = THRESHOLD

    a: Changes = side_option("side A")
    b: Changes = side_option("side B")
    base: str | None = option(
        None,
        "Make side A this revision of your repository, and side B the working tree.",
        "REV",
        lambda _, name: str(name),
        reproduces=True,
    )
    build: str | None = option(
        None,
        "With --base, run this shell command in each side's checkout to build it in place.",
        "COMMAND",
        show=lambda command: public_word(command_without_secrets(command)),
        reproduces=True,
    )
    threshold: float | None = metric_threshold_option(THRESHOLD, reproduces=True)
    budget: float | None = budget_option()
    check: bool = check_option("Do not compare the outputs, and do not watch for cached answers or overwritten inputs.")

    def __post_init__(self) -> None:
        is_remote = self.scheduler is not None
        a, b = Variant.read(self.a, self.launch, is_remote), Variant.read(self.b, self.launch, is_remote)
        self._variants = [a, b]
        b.tell_secrets_from(a)
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings, is_remote)
            for variant in self._variants:
                settings_for_counting(variant.settings, is_remote)
        super().__post_init__()
        self.check_budget(self.budget)
        self.require_settings_for_tests([*a.settings, *b.settings])
        self.require_isolation(
            base=self.base, pytest=self.pytest, counting_instructions=self.metric == INSTRUCTIONS.name
        )
        self.require_isolation(a_side_with_its_own_code=a.launch != b.launch, no_repeat=False in (a.repeat, b.repeat))
        self._checks = self.check and not self.pytest
        self._checkouts = self._read_base()
        if len(self.calls) < 2 and not (a.words or b.words or self.base):
            raise UsageError("say what differs: give two calls, --base REV, or --a and --b, such as --b dtype=bfloat16")
        if len(self.calls) < 2 and a.shown == b.shown and a.launch.load != self.launch.load:
            raise UsageError("both sides load the same source files, so there is nothing to compare")
        if not (self.base or is_remote):
            a.launch, b.launch = with_own_trees(a.launch, b.launch)

    @property
    def runs_own_modules(self) -> bool:
        return not self.base and self._variants[0].launch == self._variants[1].launch

    def _read_base(self) -> Checkouts | None:
        """Check --base and --build and look up the base's commit.

        Return the maker of checkouts, or None without --base.
        """
        if self.base is None:
            if self.build:
                raise UsageError("--build needs --base, the revision to compare the working tree with")
            return None
        if self.scheduler is not None or any(side.launch.load != self.launch.load for side in self._variants):
            raise UsageError("--base takes its code from --load or --pytest, and runs on this machine")
        if not (self.load or self.pytest):
            raise UsageError("--base needs your code: --load a package or a file, or give --pytest")
        checkouts = Checkouts(self.launch, self.build, "--base needs")
        self._commit = checkouts.commit_of("--base", self.base)
        return checkouts

    def execute(self) -> ComparisonResult:
        a, b = self._variants
        result = ComparisonResult(kind="ab", created=now(), a=a.shown, b=b.shown)
        if self.base:
            result.a = [f"{self.base} ({self._commit[:10]})", *a.shown]
            result.b = [WORKING_TREE, *b.shown]
        result.always_write("complete")
        note_shard(result, self.shard)
        deadline = deadline_for(self.budget)
        with self._checked_out(), self.open_pool(a.launch, b.launch) as pool:
            self._all_jobs = jobs_of(pool, self, self._resolved_settings(pool), a, b, self._checks)
            self._own_jobs = self.share_of(self._all_jobs)
            self._check_sources(pool, has_run=False)
            jobs, comparisons = self._compare(pool, self._own_jobs, deadline)
            self._where = self._locate_mismatches(pool, jobs, comparisons)
            if versions := self._check_sources(pool, has_run=bool(comparisons) and not self.was_interrupted):
                result.sources = dict(zip("ab", versions.digests, strict=True))
                result.notes = [versions.note()]
            result.complete = len(comparisons) == len(jobs) and not self.was_interrupted
            unreached = len(jobs) - len(comparisons)
            comparisons = {
                number: comparisons[number] if number in comparisons else [self._unreached(pool, job)]
                for number, job in enumerate(jobs)
            }
        rows = self._add_rows(result, jobs, comparisons)
        if self.budget:
            result.notes.append(_budget_note(rows, self.budget, unreached))
        if self.gated:
            problems = ["the run was interrupted"] if self.was_interrupted else []
            result.gate = self._gate().judge(rows, problems, needs_comparison=not self.shard)
        return result

    @contextlib.contextmanager
    def _checked_out(self) -> Iterator[None]:
        """Under --base, give each side a temporary checkout, which is deleted on leaving."""
        if self._checkouts is None:
            yield
            return
        with tempfile.TemporaryDirectory(prefix="opperf-", ignore_cleanup_errors=True) as workspace:
            for variant, side, revision in zip(self._variants, "ab", (self._commit, WORKING_TREE), strict=True):
                name = WORKING_TREE if revision == WORKING_TREE else str(self.base)
                if self.progress and self.build:
                    tell(f"building {name}")
                try:
                    own = self._checkouts.launch(revision, Path(workspace, side).resolve())
                except Unbuilt as error:
                    raise UsageError(f"{name} cannot be built: {error}") from None
                variant.launch = replace(
                    variant.launch, load=own.load, tests=own.tests, folder=own.folder, tree=own.tree
                )
            yield

    def _resolved_settings(self, pool: Pool) -> list[tuple[Settings, Settings]]:
        """Return A's and B's settings, as their workers resolve them, for each combination that the user requested."""
        a, b = self._variants
        if a.launch.interpreter != b.launch.interpreter:
            pool.start([a.launch, b.launch], SCREENING_LAYOUTS)
        resolved = []
        for variant, name in zip(self._variants, (self.base, WORKING_TREE), strict=True):
            try:
                requested = map(variant.applied_to, self.requested_settings)
                resolved.append([pool.resolve_settings(variant.launch, settings).settings for settings in requested])
            except UsageError as error:
                raise UsageError(f"in {name}: {error}" if self.base else error) from None
        return list(dict.fromkeys(zip(*resolved, strict=True)))

    def _check_sources(self, pool: Pool, has_run: bool) -> Versions | None:
        """Refuse sides that should run two versions of the code but do not, and return what each has imported.

        Returns None if the sides do not have source trees of their own.
        """
        a, b = self._variants
        if not (a.launch.tree and b.launch.tree):
            return None
        sources = [pool.sources.get(side.launch, Sources()) for side in (a, b)]
        versions = Versions([a.launch.tree, b.launch.tree], sources)
        versions.require_own_code(has_run, differ_otherwise=len(self.calls) > 1)
        return versions

    def _compare(
        self, pool: Pool, jobs: Sequence[Job], deadline: float
    ) -> tuple[Sequence[Job], dict[int, list[Comparison]]]:
        """Return the jobs as they have turned out, and the comparisons of those that were reached."""
        plan = self.plan(SCREENING if self.host is None else QUICK).until(deadline)
        plan = self.plan_for_cases(replace(plan, guards=self._checks))
        candidates, metric = max(len(self.calls) - 1, 1), self.judged_metric
        stages = Stages(pool, plan, self.least_change, metric, self.progress, candidates, bool(self.budget))
        try:
            if self.host is None:
                stages.run(jobs)
            else:
                # The profiler would stay attached to the caller's GPU, so only the elapsed time is judged.
                criteria = Criteria(self.least_change, METRICS[metric or WALL.name], bonferroni_confidence(len(jobs)))
                for number, job in enumerate(jobs):
                    if pool.clock() < deadline:
                        stages.comparisons[number] = compare_quickly(pool, job, plan, criteria)
        except KeyboardInterrupt:
            if not stages.comparisons:
                raise
            self.was_interrupted = True
        return stages.jobs or jobs, stages.comparisons

    def _locate_mismatches(
        self, pool: Pool, jobs: Sequence[Job], comparisons_by_job: Mapping[int, list[Comparison]]
    ) -> dict[int, str]:
        """Return, for each job of models that mismatch, the first module that is wrong."""
        if self.host is not None or self.scheduler is not None or self.was_interrupted:
            return {}
        places = {}
        for number, comparisons in comparisons_by_job.items():
            wrong = next((comparison for comparison in comparisons if comparison.verdict == Verdict.MISMATCH), None)
            if not wrong or not isinstance(jobs[number].sides[0].subject, ModelCase):
                continue
            if where := locate_mismatch(pool, jobs[number], self.plan(SCREENING), wrong.direction):
                places[number] = where
        return places

    def _unreached(self, pool: Pool, job: Job) -> Comparison:
        """Return the comparison that stands for a job which the budget or Ctrl-C kept from running."""
        environments = [pool.environment(side.launch, side.settings) for side in job.sides]
        criteria = Criteria(self.least_change, METRICS[self.metric or WALL.name])
        return unreached_comparison(job, self.plan(SCREENING), criteria, environments)

    def _add_rows(
        self, result: ComparisonResult, jobs: Sequence[Job], comparisons: Mapping[int, list[Comparison]]
    ) -> list[ComparisonRow]:
        """Add a row for each comparison to the result, with its summary and warnings, and return the rows."""
        by_job = {
            number: [row_of(comparison, jobs[number].machine) for comparison in comparisons[number]]
            for number in comparisons
        }
        self._label_rows(by_job)
        environments_by_side: tuple[list[Any], list[Any]] = [], []
        for number, rows in by_job.items():
            for row, comparison in zip(rows, comparisons[number], strict=True):
                cases = [side.subject for side in jobs[number].sides]
                row.where = self._where.get(number) if row.verdict == Verdict.MISMATCH else None
                row.command = self.command_for(cases, self._reproducing_line(jobs[number], row))
                for compared in row.sides:
                    compared.always_write("resolved")
                result.rows.append(row)
                for side, environments in zip((comparison.a, comparison.b), environments_by_side, strict=True):
                    environments.append(side.environment)
                    result.add_environment(environments[-1])
        judging.summarise(result, self.least_change, differences.between_machines(*environments_by_side))
        if busy := sum(Flag.BUSY in row.flags for row in result.rows):
            self.warn(f"Other processes were using the CPU during {busy:,} of {plural(len(result.rows), 'row')}.")
        for message in gpu_warnings([row.flags for row in result.rows]):
            self.warn(message)
        return [row for rows in by_job.values() for row in rows]

    def _gate(self) -> Gate:
        """Return the gate, which forgives a test that was removed and a case that only the earlier version fails."""
        a, b = self._variants
        has_versions = a.launch != b.launch and len(self.calls) < 2
        return Gate(self.gated, self.least_change, allows_removed=bool(self.pytest), allows_broken_base=has_versions)

    def _label_rows(self, rows_by_job: Mapping[int, list[ComparisonRow]]) -> None:
        """Give rows the swept values and short names by which winners are ranked, and flag those with unchecked
        outputs.
        """
        candidates = max(len(self.calls) - 1, 1)
        places = {id(job): place for place, job in enumerate(self._all_jobs)}
        names = [*map(self.objects.short_name, self.calls)]
        for number, rows in rows_by_job.items():
            job = self._own_jobs[number]
            swept = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in job.sides[0].subject.swept
            }
            for row in rows:
                if self._checks and job.check is None:
                    row.flags.append(Flag.OTHER_INPUTS)
                if self.calls and (swept or candidates > 1):
                    row.sweep = swept
                    row.names = (names[0], names[1 + places[id(job)] % candidates]) if len(names) > 1 else ("A", "B")

    def _reproducing_line(self, job: Job, row: ComparisonRow) -> str:
        """Return the shell command that reproduces a row.

        The settings are the row's own, since a cluster leaves some to each machine.
        """
        a, b = self._variants
        first, second = (side.subject for side in job.sides)
        is_one_call = first.text == second.text and (a.words or b.words or self.base)
        settings_a, settings_b = (side.settings for side in row.sides)
        common = {}  # a setting's common value is that of a side which has not changed it
        for name in SETTING_NAMES:
            if name in a.settings:
                if name not in b.settings:
                    common[name] = settings_b[name]
            elif name in b.settings or settings_a[name] == settings_b[name]:
                common[name] = settings_a[name]
        common["switches"] = joined(
            *set((settings_a["switches"] or "").split("+")) & set((settings_b["switches"] or "").split("+"))
        )
        calls = [first.word] if is_one_call else [first.word, second.word]
        words = [*calls, *first.flags]
        return self.command_line(words, common, a=a.words, b=b.words, repeat=self.repeat, passes=(row.direction,))

    def has_failed(self, result: ComparisonResult) -> bool:
        is_broken = any(row.verdict == Verdict.MISMATCH or {*(row.statuses or ())} & {*FAILURES} for row in result.rows)
        # The other shards may have something to measure.
        has_measured = self.shard or any(row.statuses == [Status.OK, Status.OK] for row in result.rows)
        return not has_measured or is_broken


def _budget_note(all_rows: Sequence[ComparisonRow], budget: float, left: int) -> str:
    """Say how many rounds and what precision the budget was enough for. `left` cases were not reached."""
    rows = [row for row in all_rows if row.ratio and row.interval and row.round_ratios]
    rest = ran_out(left, "case")
    if not rows:
        return f"{budget:g} s was too short for a confidence interval. Try --budget {2 * budget:g}.{rest}"
    rounds = plural(statistics.median_low(len(row.round_ratios or ()) for row in rows), "round")
    spread = statistics.median(spread_of(row.ratio, row.interval) for row in rows)
    return f"The budget of {budget:g} s gave a typical row {rounds}, for a precision of ±{spread:.1%}.{rest}"
