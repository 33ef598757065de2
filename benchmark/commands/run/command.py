"""The options of `opperf run`, and its steps: choose a plan, make the jobs, measure them, and keep their rows."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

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
from benchmark.process.pool import Pool
from benchmark.results import text
from benchmark.results.rows.run import RunResult, RunRow

if TYPE_CHECKING:
    from benchmark.commands.run.checklist import Checklist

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
_HASTY_ROUND_SECONDS = 0.2  # the least length of a round while someone waits at a prompt
_MOST_ROWS_ON_SCREEN = 40


class Run(CompileOptions, CountOptions, PassOptions, PreloadOptions, CaseOptions):
    """Times each call, forward and backward. Without calls, it times the catalogue of operators.

    opperf run 'add(T([1024, 1024]), T([1024, 1]), alpha=2)'
    opperf run '(x * y).sum(-1)' 'x @ y' --let 'x=T([1024, 1024])' --let 'y=T([1024])'
    opperf run --category unary --preset quick -o unary.md
    """

    heading = "sampling"

    profiler: str = option(
        "native",
        "Choose native to also measure the time inside the operator (op_us) with torch's profiler, or python not to.",
        choices=("native", "python"),
        short="-p",
        reproduces=True,
    )
    metric: str | None = option(
        None,
        "Choose instructions to also count the instructions of each call. The other metrics are always measured.",
        choices=METRICS,
        reproduces=True,
    )
    label: str | None = option(
        None,
        "Give the run this name in a history (default: the commit of the file of --load, else the time).",
        "TEXT",
        lambda _, text: str(text),
    )
    budget: float | None = budget_option()
    resume: bool = option(False, "Continue the run in the JSON file that -o names, and measure only what it lacks.")
    retry: bool = option(False, "With --resume, also measure the cases that failed again.")
    in_haste: bool = False  # someone is waiting at a prompt

    def __post_init__(self) -> None:
        if self.metric == INSTRUCTIONS.name:
            self.settings = settings_for_counting(self.settings, self.scheduler is not None)
        super().__post_init__()
        if self.retry and not self.resume:
            raise UsageError(
                "--retry repeats the failed cases of a saved run; also pass --resume, and -o with its file"
            )
        self.check_budget(self.budget)
        self.require_isolation(counting_instructions=self.metric == INSTRUCTIONS.name)

    @cached_property
    def destination(self) -> Destination:
        return self.destination_for("run", resume=self.resume)

    def execute(self) -> RunResult:
        from benchmark.commands.run.checklist import Checklist  # not needed for --help

        plan = self._requested_plan()
        requested = self.requested_settings
        result: RunResult = self.destination.load_earlier() or RunResult()
        earlier = [row for row in result.rows if not row.is_withheld]  # the machine may be free by now
        unfinished = [row for row in earlier if self._is_unfinished(row)]
        plan = _with_passes_of(plan, unfinished)
        with self.open_pool(self.launch) as pool:
            pool.start([self.launch], plan.rounds.layouts)
            if plan.probe(OperatorTimes):
                importlib.import_module("benchmark.dumps.windows")  # while the worker is busy importing torch
            resolved = list(dict.fromkeys(pool.resolve_settings(self.launch, choice).settings for choice in requested))
            jobs = self.share_of(self._jobs(pool, resolved))
            checklist = Checklist(jobs, resolved, earlier, unfinished)
            if self.progress and checklist.done:
                tell(f"resuming: {len(jobs) - len(checklist.pending):,} of {len(jobs):,} cases are done")
            self._begin_header(result)
            self._measure(pool, self._fitted_to_jobs(plan, jobs), checklist, result)
        self._finish(result, checklist)
        return result

    def _requested_plan(self) -> Plan:
        """Return how to sample and what else to measure, as far as the options decide that."""
        plan = self.plan(PLAN if self.host is None else _QUICK_PLAN).until(deadline_for(self.budget))
        if self.host is not None and self.profiler == "native":
            plan = plan.with_probes(*PLAN.probes)
        if self.profiler == "python":
            plan = plan.without_probe(OperatorTimes)
        if self.metric == INSTRUCTIONS.name:
            plan = plan.with_probes(Instructions())
        if self.in_haste and plan.best_times and plan.best_times.least_round_seconds > _HASTY_ROUND_SECONDS:
            plan = replace(plan, best_times=replace(plan.best_times, least_round_seconds=_HASTY_ROUND_SECONDS))
        return plan

    def _fitted_to_jobs(self, plan: Plan, jobs: Sequence[Job]) -> Plan:
        """Return the plan with more interpreters for a long run, and with more samples for a run of speed-ups."""
        if self.runs is not None:
            return plan
        if len(jobs) > _MOST_ROWS_ON_SCREEN and not self.budget:  # each interpreter costs the seconds of an import
            plan = plan.with_rounds(layouts=plan.rounds.count)
        if all(len(job.sides) > 1 for job in jobs):
            # A round gives one ratio, the median over its pairs, so a single stall would decide a round of one pair.
            plan = plan.with_rounds(count=5, slow_count=None).with_slices(least=8)
        return plan

    def _is_unfinished(self, row: RunRow) -> bool:
        """Return whether a row of the resumed file lacks something that this command is to measure."""
        if row.status != Status.OK:
            return self.retry and row.status in FAILURES
        if self.metric == INSTRUCTIONS.name and any(saved.instructions is None for saved in row.passes):
            return self.retry or Flag.UNCOUNTED not in row.flags
        missing_passes = {name for name in self.passes if not getattr(row, name)}
        if row.no_gradient:
            missing_passes.discard("backward")
        return bool(missing_passes) or (row.profiler == "python" and self.profiler == "native")

    def _jobs(self, pool: Pool, resolved: Sequence[Settings]) -> Sequence[Job]:
        """Return a job for each case under each of the settings, with the jobs of one case together.

        Settings that differ only in their backend make one job, so that they are measured in pairs.
        """
        groups: dict[Settings, list[Settings]] = {}
        for settings in resolved:
            groups.setdefault(replace(settings, backend="eager"), []).append(settings)
        numbered_jobs = [
            (place, self._job(case, group))
            for eager, group in groups.items()
            for place, case in enumerate(self.find(pool, self.launch, eager))
        ]
        if not numbered_jobs:
            raise UsageError("the selection has no cases; `opperf list` shows the operators and categories")
        return [job for _, job in sorted(numbered_jobs, key=lambda pair: pair[0])]

    def _job(self, case: Case, group: list[Settings]) -> Job:
        """Return the job that times a case on some backends. Unless the user names any, the case adds its rule's."""
        if self.settings.get("backend") is None:
            group = [*group, *(replace(group[0], backend=name) for name in case.backends)]
        check = Check.FLOAT64 if any(settings.backend != "eager" for settings in group) else None
        return Job(tuple(Side(case, settings, self.launch) for settings in group), check)

    def _begin_header(self, result: RunResult) -> None:
        """Mark a new or resumed result as unfinished, and give it its time, label and shard."""
        result.created = result.created or now()
        result.complete = False
        result.always_write("complete")
        result.label = self.label or result.label or self._commit_of_loaded_code() or result.created
        result.remove("notes")  # they spoke of the part that was done before
        note_shard(result, self.shard)

    def _commit_of_loaded_code(self) -> str | None:
        """Return the commit of the first file of --load that lies in a git checkout."""
        for path in self.load:
            if state := git.state_of(path):
                return state
        return None

    def _measure(self, pool: Pool, plan: Plan, checklist: Checklist, result: RunResult) -> None:
        """Measure the pending jobs. The result gets their rows, and is saved, as they come."""
        result.rows = checklist.rows()
        label = self.progress_label("measuring")
        with self.destination.journaling(result):
            for measurements in measure(pool, checklist.pending, plan, label, Limits(plan.limits.deadline)):
                for measurement in measurements:
                    if measurement.rounds > 0:  # a budget may end before a job's first round does
                        checklist.add(self._rows(measurement, plan, result))
                result.rows = checklist.rows()
                self.destination.write_journal(result)

    def _rows(self, measurement: Measurement, plan: Plan, result: RunResult) -> list[RunRow]:
        """Return a measurement's rows, and add the environments and peaks that they refer to to the result."""
        from benchmark.commands.run.rows import rows_of

        if measurement.peaks:
            result.peaks = merged_peaks(result.peaks, measurement)
        rows = rows_of(measurement, plan)
        for row, record in zip(rows, measurement.sides, strict=True):
            case = record.side.subject
            line = self.command_line([case.word, *case.flags], record.side.settings.as_dict(), repeat=case.repeat)
            row.command = self.command_for([case], line)
            row.environment = result.add_environment(record.environment)
            row.machine = measurement.job.machine
        return rows

    def _finish(self, result: RunResult, checklist: Checklist) -> None:
        """Put the rows in order, say whether the run is complete, and add its notes and warnings."""
        from benchmark.commands.shared.notes import budget_note, busy_warning, gpu_warnings, unreplayed_note

        result.rows = checklist.ranked_rows()
        missing = checklist.count_missing()
        result.complete = not missing
        if self.budget:
            result.notes.append(budget_note(result.rows, self.budget, missing))
        if note := unreplayed_note(checklist.rows_of_model_calls()):
            result.notes.append(note)
        if warning := busy_warning(result.rows):
            self.warn(warning)
        for warning in gpu_warnings([row.flags for row in result.rows]):
            self.warn(warning)

    def on_screen(self, result: RunResult, output_format: str) -> str:
        """Return the table. A long run ends with a summary, which replaces the table if that is in a file."""
        from benchmark.commands.run import long_run

        if (
            output_format != "text"
            or len(result.rows) <= _MOST_ROWS_ON_SCREEN
            or (self.output_format and not self.output)
        ):
            return super().on_screen(result, output_format)
        summary = text.as_text(long_run.document(result), text.screen_width())
        return summary if self.destination.files else f"{super().on_screen(result, output_format)}\n{summary}"

    def remarks(self, result: RunResult, output_format: str) -> Iterable[str]:
        """After a long run, say how to see the table that the summary has replaced."""
        saved = [path for path, name in self.destination.files.items() if name == "json"]
        if len(result.rows) > _MOST_ROWS_ON_SCREEN and saved:
            yield f"to see the whole table, run: {shell_line(['opperf', 'report', str(saved[0])])}"

    def has_failed(self, result: RunResult) -> bool:
        """Return whether a case has failed, or none could be measured."""
        statuses = {row.status for row in result.rows}
        if self.shard and statuses <= {Status.SKIPPED}:  # the other shards may have something to measure
            return False
        return Status.OK not in statuses or not statuses.isdisjoint(FAILURES)


def _with_passes_of(plan: Plan, rows: Sequence[RunRow]) -> Plan:
    """Return the plan with the passes that these rows have too, so that measuring them again loses none."""
    wanted = {*plan.passes, *(name for row in rows for name in PASSES if getattr(row, name))}
    return replace(plan, passes=tuple(name for name in PASSES if name in wanted))
