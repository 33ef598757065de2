from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchmark.comparison.stages import SCREENING, SCREENING_LAYOUTS, THRESHOLD, Stages
from benchmark.core.errors import UsageError
from benchmark.core.metrics import INSTRUCTIONS
from benchmark.core.options import changed, option
from benchmark.core.results import Result
from benchmark.core.rows.comparison import ComparisonRow
from benchmark.core.rows.records import as_json
from benchmark.core.settings import SETTING_NAMES
from benchmark.core.switches import joined
from benchmark.core.units import plural
from benchmark.core.vocabulary import FAILURES, Flag, Status, Verdict
from benchmark.execute.jobs import Job
from benchmark.report.views.run import spread_of
from benchmark.tasks.ab.sides import Changes, Variant, jobs_of
from benchmark.tasks.common import differences, judging
from benchmark.tasks.common.command import now
from benchmark.tasks.common.comparison_rows import row_of
from benchmark.tasks.common.options import (
    CompileOptions,
    CountOptions,
    VerdictOptions,
    deadline_for,
    metric_threshold_option,
    settings_for_counting,
)
from benchmark.tasks.common.selecting import CaseOptions
from benchmark.tasks.common.shards import note_shard
from benchmark.tasks.run.command import Run
from benchmark.tasks.run.notes import gpu_warnings, ran_out

_KEYS = "a setting, a switch of torch, no-repeat, python, load, preload or env.NAME"


class Ab(CompileOptions, CountOptions, VerdictOptions, CaseOptions):
    """Compares each call with the first, or a selection under two settings, live and in pairs.

    opperf ab 'square(T([4096]))' 'mul(x := T([4096]), x)'
    opperf ab 'x.max(1).values' 'x.amax(1)' 'x.topk(1).values[:, 0]' --let 'x=T([n, 64])' --sweep n=1,64,4096
    opperf ab --category unary --b python=/other/venv/bin/python --fail-on-slower
    """

    heading = "verdicts"
    usual_threshold = THRESHOLD

    a: Changes = option(None, f"for side A: {_KEYS}", "KEY=VALUE", repeatable=True, reproduces=True)
    b: Changes = option(None, f"for side B: {_KEYS}", "KEY=VALUE", repeatable=True, reproduces=True)
    threshold: float | None = metric_threshold_option(THRESHOLD, reproduces=True)
    budget: float | None = changed(Run, "budget")
    check: bool = option(
        True, "do not compare the outputs, or watch for kept answers and overwritten inputs", reproduces=True
    )

    def __post_init__(self) -> None:
        is_remote = self.scheduler is not None
        self._variants = [Variant.read(one, self.launch, is_remote) for one in (self.a, self.b)]
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings, is_remote)
            for variant in self._variants:
                settings_for_counting(variant.settings, is_remote)
        super().__post_init__()
        self.check_budget(self.budget)
        if len(self.calls) < 2 and not any(variant.words for variant in self._variants):
            raise UsageError("say what differs: give two calls, or --a and --b, such as --b dtype=bfloat16")

    def execute(self) -> Result:
        (a, b), asked, deadline = self._variants, self.asked, deadline_for(self.budget)
        result = Result("ab", header={"created": now(), "a": a.words, "b": b.words, "complete": False})
        note_shard(result, self.shard)
        with self.open_pool(a.launch, b.launch) as pool:
            if a.launch.interpreter != b.launch.interpreter:
                pool.start([a.launch, b.launch], SCREENING_LAYOUTS)
            ours, theirs = ([pool.settle(v.launch, v.applied_to(one)).settings for one in asked] for v in (a, b))
            both = list(dict.fromkeys(zip(ours, theirs, strict=True)))
            self._all_jobs = jobs_of(pool, self, both, a, b, self.check)
            jobs = self.share_of(self._all_jobs)
            candidates = max(len(self.calls) - 1, 1)
            plan = replace(self.plan(SCREENING), guards=self.check).until(deadline)
            stages = Stages(
                pool, plan, self.least_change, self.metric, self.progress, candidates, spends_budget=bool(self.budget)
            )
            try:
                stages.run(jobs)
                result.header["complete"] = True
            except KeyboardInterrupt:
                if not stages.found:
                    raise
        found = {n: [row_of(each, stages.jobs[n].machine) for each in stages.found[n]] for n in sorted(stages.found)}
        self._mark(jobs, found)
        described: tuple[list[Any], list[Any]] = [], []
        for number, rows in found.items():
            for row, comparison in zip(rows, stages.found[number], strict=True):
                row.command = self.command_for(
                    [side.subject for side in jobs[number].sides], self._line(jobs[number], row)
                )
                result.rows.append(as_json(row, nulls=["resolved"]))
                for side, environments in zip((comparison.a, comparison.b), described, strict=True):
                    environments.append(side.environment)
                    result.add_environment(environments[-1])
        judging.summarise(result, self.least_change, differences.between_machines(*described))
        if busy := sum(Flag.BUSY in row["flags"] for row in result.rows):
            self.warn(
                f"Other work kept the threads of {busy:,} of {plural(len(result.rows), 'row')} waiting for a core."
            )
        for message in gpu_warnings([row["flags"] for row in result.rows]):
            self.warn(message)
        if self.budget:
            result.header["notes"] = [_bought(found, self.budget, len(jobs))]
        return result

    def _mark(self, jobs: Sequence[Job], found: Mapping[int, list[ComparisonRow]]) -> None:
        """What the view needs to name the winners, and whose outputs nothing has checked."""
        count, places = max(len(self.calls) - 1, 1), {id(job): place for place, job in enumerate(self._all_jobs)}
        names = [*map(self.objects.short_name, self.calls)]
        for number, rows in found.items():
            job = jobs[number]
            swept = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in job.sides[0].subject.swept
            }
            for row in rows:
                if self.check and job.check is None:
                    row.flags.append(Flag.OTHER_INPUTS)
                if self.calls and (swept or count > 1):
                    row.sweep = swept
                    row.names = (names[0], names[1 + places[id(job)] % count]) if len(names) > 1 else ("A", "B")

    def _line(self, job: Job, row: ComparisonRow) -> str:
        """The settings are the row's own, since a cluster leaves some to each machine."""
        (a, b), (first, second) = self._variants, (side.subject for side in job.sides)
        is_one_call = first.text == second.text and (a.words or b.words)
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
        return self.line(words, common, a=a.words, b=b.words, repeat=self.repeat, passes=(row.direction,))

    def has_failed(self, result: Result) -> bool:
        if not result.header["complete"]:
            raise KeyboardInterrupt
        is_broken = any(row["verdict"] == Verdict.MISMATCH or {*row["statuses"]} & {*FAILURES} for row in result.rows)
        # The other shards may have something to measure.
        has_measured = self.shard or any(row["statuses"] == [Status.OK, Status.OK] for row in result.rows)
        return not has_measured or (self.trips(result) if self.gate else is_broken)


def _bought(found: Mapping[int, list[ComparisonRow]], budget: float, jobs: int) -> str:
    rows = [row for rows in found.values() for row in rows if row.ratio and row.interval and row.round_ratios]
    rest = ran_out(jobs - len(found), "case")
    if not rows:
        return f"The budget of {budget:g} s bought no interval.{rest}"
    rounds = statistics.median_low(len(row.round_ratios or ()) for row in rows)
    spread = statistics.median(spread_of(row.ratio, row.interval) for row in rows)
    return (
        f"The budget of {budget:g} s bought the usual row {plural(rounds, 'round')}, which gives ±{spread:.1%}.{rest}"
    )
