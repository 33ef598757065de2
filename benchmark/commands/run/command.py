from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from benchmark.analysis.metrics import INSTRUCTIONS, METRICS
from benchmark.base import git
from benchmark.base.errors import UsageError
from benchmark.base.options import option
from benchmark.base.progress import tell
from benchmark.base.publishing import shell_line
from benchmark.base.settings import PASSES, Settings
from benchmark.base.vocabulary import FAILURES, Flag, Status
from benchmark.calls.cases import Case
from benchmark.commands.run.limits import Limits, merged_peaks
from benchmark.commands.shared.command import now
from benchmark.commands.shared.destination import Destination
from benchmark.commands.shared.options import (
    CompileOptions,
    CountOptions,
    PassOptions,
    PreloadOptions,
    budget_option,
    deadline_for,
    settings_for_counting,
)
from benchmark.commands.shared.selecting import CaseOptions
from benchmark.commands.shared.shards import note_shard
from benchmark.measure.jobs import Check, Job, Measurement, Side
from benchmark.measure.measuring import measure
from benchmark.measure.plan import Plan
from benchmark.measure.probes import CpuTime, Instructions, MemoryAndWork, SingleCalls
from benchmark.measure.profiles import OperatorTimes
from benchmark.measure.sampling import BestTimes, Conditions, Rounds, Slices
from benchmark.measure.steps import is_replayed
from benchmark.process.pool import Pool
from benchmark.results import text
from benchmark.results.rows.common import KEY_SETTINGS, Row
from benchmark.results.rows.run import RunResult, RunRow

PLAN = Plan(
    rounds=Rounds(count=4, extra=2, layouts=2, batch_seconds=4),
    slices=Slices(round_us=1500),
    best_times=BestTimes(least_round_seconds=0.6),
    probes=(SingleCalls(), CpuTime(), OperatorTimes(), MemoryAndWork()),
    guards=True,
)
# In the caller's own process, where someone waits for each answer.
_QUICK_PLAN = Plan(
    rounds=Rounds(count=4, extra=0),
    slices=Slices(round_us=1500),
    best_times=BestTimes(least_round_seconds=0.035),
    conditions=Conditions(scanning_seconds=0.05),
    probes=(SingleCalls(),),
    guards=True,
)
_HASTY_ROUND_SECONDS = 0.2
_LONG = 40  # rows; more would not fit a screen


class Run(CompileOptions, CountOptions, PassOptions, PreloadOptions, CaseOptions):
    """Times the calls, else the catalogue, forward and backward.

    opperf run 'add(T([1024, 1024]), T([1024, 1]), alpha=2)'
    opperf run '(x * y).sum(-1)' 'x @ y' --let 'x=T([1024, 1024])' --let 'y=T([1024])'
    opperf run --category unary --preset quick -o unary.md
    """

    heading = "sampling"

    profiler: str = option(
        "native", "python leaves out op_us", choices=("native", "python"), short="-p", reproduces=True
    )
    metric: str | None = option(
        None, "instructions also counts those; the others are always taken", choices=METRICS, reproduces=True
    )
    label: str | None = option(
        None,
        "names the run in a history; default: the loaded file's commit, else the time",
        "TEXT",
        lambda _, text: str(text),
    )
    budget: float | None = budget_option()
    resume: bool = option(False, "continue the JSON file named by -o")
    retry: bool = option(False, "with --resume, also measure the rows that failed again")
    in_haste: bool = False  # someone is waiting at a prompt

    def __post_init__(self) -> None:
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings, self.scheduler is not None)
        super().__post_init__()
        if self.retry and not self.resume:
            raise UsageError("--retry goes with --resume")
        self.check_budget(self.budget)
        self.require_isolation(counting_instructions=self.metric == INSTRUCTIONS.name)

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for("run", resume=self.resume)

    def execute(self) -> RunResult:
        from benchmark.commands.shared.notes import bought, busy_warning, gpu_warnings, unreplayed_note
        from benchmark.commands.shared.passes import key_fields  # not for --help

        plan = self.plan(PLAN if self.host is None else _QUICK_PLAN).until(deadline_for(self.budget))
        if self.host is not None and self.profiler == "native":
            plan = plan.with_probes(*PLAN.probes)
        if self.profiler == "python":
            plan = plan.without_probe(OperatorTimes)
        if self.metric == INSTRUCTIONS.name:
            plan = plan.with_probes(Instructions())
        if self.in_haste and plan.best_times and plan.best_times.least_round_seconds > _HASTY_ROUND_SECONDS:
            plan = replace(plan, best_times=replace(plan.best_times, least_round_seconds=_HASTY_ROUND_SECONDS))
        asked = self.requested_settings
        result: RunResult = self.destination.earlier() or RunResult()
        result.rows = [row for row in result.rows if not row.is_withheld]  # the machine may be free by now
        lacking = [row for row in result.rows if self._is_lacking(row)]
        kept = {*plan.passes, *(name for row in lacking for name in PASSES if getattr(row, name))}
        plan = replace(plan, passes=tuple(name for name in PASSES if name in kept))
        with self.open_pool(self.launch) as pool:
            pool.start([self.launch], plan.rounds.layouts)
            if plan.probe(OperatorTimes):
                importlib.import_module("benchmark.dumps.windows")  # while the worker is busy importing torch
            settled = list(dict.fromkeys(pool.resolve_settings(self.launch, one).settings for one in asked))
            jobs = self.share_of(self._jobs(pool, settled))
            if len(jobs) > _LONG and self.runs is None and not self.budget:  # each costs the seconds of an import
                plan = plan.with_rounds(layouts=plan.rounds.count)
            if self.runs is None and all(len(job.sides) > 1 for job in jobs):
                plan = _for_speedups(plan)
            # What a cluster leaves to each machine does not make a case another one.
            unsettled = {name for one in settled for name, value in one.as_dict().items() if value is None}

            def key(row: Row) -> tuple[Any, ...]:
                settings = {"inputs": "same"} | row.settings  # release 0.1 had no other inputs, and did not name them
                return row.case, *(settings.get(name) or None for name in KEY_SETTINGS if name not in unsettled)

            places = {
                key(Row(**key_fields(side))): place for place, side in enumerate(s for job in jobs for s in job.sides)
            }
            done = set(map(key, result.rows)) - {key(row) for row in lacking}
            # A run that was interrupted before its replay has timed a model's calls only by themselves.
            alone = {key(row) for row in result.rows if row.status == Status.OK and Flag.IN_STEP not in row.flags}
            of_steps = {key(Row(**key_fields(job.sides[0]))) for job in jobs if is_replayed(job)}
            done -= alone & of_steps
            pending = [job for job in jobs if any(key(Row(**key_fields(side))) not in done for side in job.sides)]
            if self.progress and done:
                tell(f"resuming: {len(jobs) - len(pending):,} of {len(jobs):,} cases are done")
            result.created = result.created or now()
            result.complete = False
            result.always_write("complete")
            result.label = self.label or result.label or self._usual_label(result)
            result.remove("notes")  # they spoke of the part that was done before
            note_shard(result, self.shard)
            resumed, measured = [(key(row), row) for row in result.rows], dict[tuple[Any, ...], RunRow]()
            with self.destination.journaling(result):
                for finished in measure(
                    pool, pending, plan, self.progress_label("measuring"), Limits(plan.limits.deadline)
                ):
                    new = [row for one in finished if _has_begun(one) for row in self._rows(one, plan, result)]
                    measured |= {key(row): row for row in new if key(row) not in done}
                    result.rows = [*(row for name, row in resumed if name not in measured), *measured.values()]
                    self.destination.keep(result)
        rows = result.rows
        unreached = len(places.keys() - set(map(key, result.rows)))
        result.complete = not unreached
        if self.budget:
            result.notes.append(bought(rows, self.budget, unreached))
        if note := unreplayed_note([row for row in rows if key(row) in of_steps]):
            result.notes.append(note)
        for message in filter(None, [busy_warning(rows), *gpu_warnings([row.flags for row in rows])]):
            self.warn(message)
        # Cases that come with counts are ranked by count times time.
        weights = [(row.count or 0) * row.time_us for row in rows]
        ranked = sorted(zip(weights, result.rows, strict=True), key=lambda one: (-one[0], places.get(key(one[1]), -1)))
        result.rows = [row for _, row in ranked]
        return result

    def _usual_label(self, result: RunResult) -> str | None:
        return next(filter(None, map(git.state_of, self.load)), result.created)

    def _is_lacking(self, row: RunRow) -> bool:
        """An earlier row stays until it has been measured again."""
        if row.status != Status.OK:
            return self.retry and row.status in FAILURES
        missing = {name for name in self.passes if not getattr(row, name)} - {"backward" if row.no_gradient else ""}
        if self.metric == INSTRUCTIONS.name and any(one.instructions is None for one in row.passes):
            return self.retry or Flag.UNCOUNTED not in row.flags
        return bool(missing) or (row.profiler, self.profiler) == ("python", "native")

    def _jobs(self, pool: Pool, settled: Sequence[Settings]) -> Sequence[Job]:
        """Settings that differ only in their backend make one job, so that they are measured in pairs.

        Unless a backend is named, a case brings those that its rule asks for.
        """

        def job(case: Case, group: list[Settings]) -> Job:
            if self.settings.get("backend") is None:
                group = [*group, *(replace(group[0], backend=name) for name in case.backends)]
            check = Check.FLOAT64 if any(one.backend != "eager" for one in group) else None
            return Job(tuple(Side(case, one, self.launch) for one in group), check)

        groups: dict[Settings, list[Settings]] = {}
        for one in settled:
            groups.setdefault(replace(one, backend="eager"), []).append(one)
        cases = {key: self.find(pool, self.launch, key) for key in groups}
        jobs = [(place, job(case, group)) for key, group in groups.items() for place, case in enumerate(cases[key])]
        if not jobs:
            raise UsageError("the selection has no cases")
        return [one for _, one in sorted(jobs, key=lambda item: item[0])]

    def _rows(self, measurement: Measurement, plan: Plan, result: RunResult) -> Iterator[RunRow]:
        """Each says where it was measured, and the result learns of that place."""
        from benchmark.commands.run.rows import rows_of

        if measurement.peaks:
            result.peaks = merged_peaks(result.peaks, measurement)
        for row, record in zip(rows_of(measurement, plan), measurement.sides, strict=True):
            case, settings = record.side.subject, record.side.settings
            line = self.command_line([case.word, *case.flags], settings.as_dict(), repeat=case.repeat)
            row.command = self.command_for([case], line)
            row.environment, row.machine = result.add_environment(record.environment), measurement.job.machine
            yield row

    def on_screen(self, result: RunResult, output_format: str) -> str:
        """A long run ends with a summary, in the place of its table if that is in a file."""
        from benchmark.commands.run import long_run

        if output_format != "text" or len(result.rows) <= _LONG or (self.output_format and not self.output):
            return super().on_screen(result, output_format)
        summary = text.as_text(long_run.document(result), text.screen_width())
        return summary if self.destination.files else f"{super().on_screen(result, output_format)}\n{summary}"

    def remarks(self, result: RunResult, output_format: str) -> Iterable[str]:
        saved = [path for path, name in self.destination.files.items() if name == "json"]
        if len(result.rows) > _LONG and saved:
            yield f"for the whole table: {shell_line(['opperf', 'report', str(saved[0])])}"

    def has_failed(self, result: RunResult) -> bool:
        statuses = {row.status for row in result.rows}
        if self.shard and statuses <= {Status.SKIPPED}:  # the other shards may have something to measure
            return False
        return Status.OK not in statuses or not statuses.isdisjoint(FAILURES)


def _for_speedups(plan: Plan) -> Plan:
    """A round gives one ratio, the median over its pairs, so a round of one pair is at the mercy of a single stall."""
    return plan.with_rounds(count=5, slow_count=None).with_slices(least=8)


def _has_begun(measurement: Measurement) -> bool:
    """A budget may end before a job's first round does."""
    return measurement.rounds > 0
