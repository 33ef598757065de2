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
        "make side A this revision of your repository, and side B the working tree",
        "REV",
        lambda _, name: str(name),
        reproduces=True,
    )
    build: str | None = option(
        None,
        "with --base, a shell command that builds each side in place",
        "COMMAND",
        show=lambda command: public_word(command_without_secrets(command)),
        reproduces=True,
    )
    threshold: float | None = metric_threshold_option(THRESHOLD, reproduces=True)
    budget: float | None = budget_option()
    check: bool = check_option("do not compare the outputs, or watch for kept answers and overwritten inputs")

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
        names = ([f"{self.base} ({self._commit[:10]})"], [WORKING_TREE]) if self.base else ([], [])
        result = ComparisonResult(kind="ab", created=now(), a=[*names[0], *a.shown], b=[*names[1], *b.shown])
        result.always_write("complete")
        note_shard(result, self.shard)
        deadline = deadline_for(self.budget)
        with self._checked_out(), self.open_pool(a.launch, b.launch) as pool:
            self._all_jobs = jobs_of(pool, self, self._settled(pool), a, b, self._checks)
            self._own_jobs = self.share_of(self._all_jobs)
            self._check_sources(pool, has_run=False)
            jobs, found = self._compare(pool, self._own_jobs, deadline)
            self._where = self._locate(pool, jobs, found)
            if versions := self._check_sources(pool, has_run=bool(found) and not self.was_interrupted):
                result.sources = dict(zip("ab", versions.digests, strict=True))
                result.notes = [versions.note()]
            result.complete = len(found) == len(jobs) and not self.was_interrupted
            left = len(jobs) - len(found)
            found = {n: found[n] if n in found else [self._unreached(pool, job)] for n, job in enumerate(jobs)}
        rows = self._add_rows(result, jobs, found)
        if self.budget:
            result.notes.append(_bought(rows, self.budget, left))
        if self.gated:
            result.gate = self._gate().judge(
                rows, ["the run was interrupted"] if self.was_interrupted else [], needs_comparison=not self.shard
            )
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

    def _settled(self, pool: Pool) -> list[tuple[Settings, Settings]]:
        a, b = self._variants
        if a.launch.interpreter != b.launch.interpreter:
            pool.start([a.launch, b.launch], SCREENING_LAYOUTS)
        settled = []
        for variant, name in zip(self._variants, (self.base, WORKING_TREE), strict=True):
            try:
                settled.append(
                    [
                        pool.resolve_settings(variant.launch, variant.applied_to(one)).settings
                        for one in self.requested_settings
                    ]
                )
            except UsageError as error:
                raise UsageError(f"in {name}: {error}" if self.base else error) from None
        return list(dict.fromkeys(zip(*settled, strict=True)))

    def _check_sources(self, pool: Pool, has_run: bool) -> Versions | None:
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

    def _locate(self, pool: Pool, jobs: Sequence[Job], found: Mapping[int, list[Comparison]]) -> dict[int, str]:
        """Return, for each job of models that mismatch, the first module that is wrong."""
        places = {}
        for number, comparisons in found.items() if self.host is None and self.scheduler is None else ():
            wrong = next((one for one in comparisons if one.verdict == Verdict.MISMATCH), None)
            is_wanted = isinstance(jobs[number].sides[0].subject, ModelCase) and not self.was_interrupted
            if (
                wrong
                and is_wanted
                and (where := locate_mismatch(pool, jobs[number], self.plan(SCREENING), wrong.direction))
            ):
                places[number] = where
        return places

    def _unreached(self, pool: Pool, job: Job) -> Comparison:
        environments = [pool.environment(side.launch, side.settings) for side in job.sides]
        criteria = Criteria(self.least_change, METRICS[self.metric or WALL.name])
        return unreached_comparison(job, self.plan(SCREENING), criteria, environments)

    def _add_rows(
        self, result: ComparisonResult, jobs: Sequence[Job], found: Mapping[int, list[Comparison]]
    ) -> list[ComparisonRow]:
        by_job = {n: [row_of(comparison, jobs[n].machine) for comparison in found[n]] for n in found}
        self._mark(by_job)
        described: tuple[list[Any], list[Any]] = [], []
        for number, rows in by_job.items():
            for row, comparison in zip(rows, found[number], strict=True):
                cases = [side.subject for side in jobs[number].sides]
                row.where = self._where.get(number) if row.verdict == Verdict.MISMATCH else None
                row.command = self.command_for(cases, self._line(jobs[number], row))
                for compared in row.sides:
                    compared.always_write("resolved")
                result.rows.append(row)
                for side, environments in zip((comparison.a, comparison.b), described, strict=True):
                    environments.append(side.environment)
                    result.add_environment(environments[-1])
        judging.summarise(result, self.least_change, differences.between_machines(*described))
        if busy := sum(Flag.BUSY in row.flags for row in result.rows):
            self.warn(
                f"Other work kept the threads of {busy:,} of {plural(len(result.rows), 'row')} waiting for a core."
            )
        for message in gpu_warnings([row.flags for row in result.rows]):
            self.warn(message)
        return [row for rows in by_job.values() for row in rows]

    def _gate(self) -> Gate:
        a, b = self._variants
        has_versions = a.launch != b.launch and len(self.calls) < 2
        return Gate(self.gated, self.least_change, allows_removed=bool(self.pytest), allows_broken_base=has_versions)

    def _mark(self, found: Mapping[int, list[ComparisonRow]]) -> None:
        """Add what the view needs to name the winners, and whose outputs nothing has checked."""
        count, places = max(len(self.calls) - 1, 1), {id(job): place for place, job in enumerate(self._all_jobs)}
        names = [*map(self.objects.short_name, self.calls)]
        for number, rows in found.items():
            job = self._own_jobs[number]
            swept = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in job.sides[0].subject.swept
            }
            for row in rows:
                if self._checks and job.check is None:
                    row.flags.append(Flag.OTHER_INPUTS)
                if self.calls and (swept or count > 1):
                    row.sweep = swept
                    row.names = (names[0], names[1 + places[id(job)] % count]) if len(names) > 1 else ("A", "B")

    def _line(self, job: Job, row: ComparisonRow) -> str:
        """The settings are the row's own, since a cluster leaves some to each machine."""
        (a, b), (first, second) = self._variants, (side.subject for side in job.sides)
        is_one_call = first.text == second.text and (a.words or b.words or self.base)
        ours, theirs = (side.settings for side in row.sides)
        common = {
            name: (theirs if name in a.settings else ours)[name]
            for name in SETTING_NAMES
            if (name in a.settings) != (name in b.settings) or (name not in a.settings and ours[name] == theirs[name])
        }
        common["switches"] = joined(
            *set((ours["switches"] or "").split("+")) & set((theirs["switches"] or "").split("+"))
        )
        words = [first.word, *([] if is_one_call else [second.word]), *first.flags]
        return self.command_line(words, common, a=a.words, b=b.words, repeat=self.repeat, passes=(row.direction,))

    def has_failed(self, result: ComparisonResult) -> bool:
        is_broken = any(row.verdict == Verdict.MISMATCH or {*(row.statuses or ())} & {*FAILURES} for row in result.rows)
        # The other shards may have something to measure.
        has_measured = self.shard or any(row.statuses == [Status.OK, Status.OK] for row in result.rows)
        return not has_measured or is_broken


def _bought(all_rows: Sequence[ComparisonRow], budget: float, left: int) -> str:
    rows, rest = [row for row in all_rows if row.ratio and row.interval and row.round_ratios], ran_out(left, "case")
    if not rows:
        return f"The budget of {budget:g} s bought no interval.{rest}"
    rounds = statistics.median_low(len(row.round_ratios or ()) for row in rows)
    spread = statistics.median(spread_of(row.ratio, row.interval) for row in rows)
    return (
        f"The budget of {budget:g} s bought the usual row {plural(rounds, 'round')}, which gives ±{spread:.1%}.{rest}"
    )
