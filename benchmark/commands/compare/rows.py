"""Judges pairs of saved rows, which were measured at different times and so were not paired.

Each pass gets a ratio, NEW over BASE, from the best evidence that both rows have: best times, else slices at equal
speeds of the machine, else samples or intervals. Its interval decides the verdict. At the end, changes that could be
chance among so many comparisons become `unsure`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from benchmark.analysis import best, matching, noise
from benchmark.analysis.metrics import INSTRUCTIONS, METRICS, OP, WALL, Metric
from benchmark.analysis.stats import (
    CONFIDENCE,
    LogRatio,
    bonferroni_confidence,
    discovery_cutoff,
    log,
    percentile,
    tidy,
    tidy_interval,
)
from benchmark.analysis.verdicts import verdict_on_counts
from benchmark.base.vocabulary import CHANGES, FAILURES, Flag, Status, Verdict
from benchmark.commands.shared import differences, judging, release_0_1
from benchmark.commands.shared.saved_runs import TRACED_CPU_TIMES
from benchmark.comparison.heap_states import verdict_in_both
from benchmark.comparison.outcomes import SideStatus, verdict_without_time
from benchmark.comparison.two_times import JudgedTime, disagreement, precedence
from benchmark.measure.speed import LIKENESS
from benchmark.results.merged_runs import is_mixed
from benchmark.results.rows.common import Environment
from benchmark.results.rows.comparison import ComparedSide, ComparisonRow, OtherTime
from benchmark.results.rows.run import Pass, RunResult, RunRow

NAMES = ("BASE", "NEW")
Metrics = tuple[Metric, Metric]  # for each side
_UNLIKE_TIMES = "Warning: wall-clock times are compared with a profiler's, which leave out the call's overhead."
_UNLIKE_OP_TIMES = "Warning: only one result's operator times are best times; the other's are typical ones, and higher."
# Benjamini and Hochberg's limit rises with every real change, until over 1% of the unchanged passes get through.
_MOST_LENIENT_P = 0.002


class Comparer:
    """Makes the comparison rows of two runs, and remembers their estimates for `allow_for_chance`."""

    def __init__(self, a: RunResult, b: RunResult, threshold: float, metric: str | None) -> None:
        self.a, self.b, self.threshold, self.metric = a, b, threshold, metric
        self.notes: list[str] = []
        self._is_mixed = is_mixed(a) or is_mixed(b)
        self._spans_methods = release_0_1.lies_between(a, b)
        self._tested: list[tuple[ComparisonRow, LogRatio]] = []

    def rows(self, row_a: RunRow | None, row_b: RunRow | None, directions: Sequence[str]) -> Iterator[ComparisonRow]:
        """Yield a judged row for each pass of one case. A side that lacks the case is None."""
        either = row_b or row_a
        assert either is not None
        first_statuses = [outcome.status for outcome in self._outcomes(row_a, row_b, directions[0])]
        for direction in directions:
            outcomes = self._outcomes(row_a, row_b, direction)
            statuses = {outcome.status for outcome in outcomes}
            # A case that fails or is missing as a whole gets one row, not one for each pass.
            is_repeat = direction != directions[0] and set(first_statuses) not in ({Status.OK}, {Status.ABSENT})
            is_repeat &= outcomes[1].status not in FAILURES or outcomes[1].status == first_statuses[1]
            if (is_repeat and statuses != {Status.OK}) or statuses <= {Status.ABSENT, Status.SKIPPED}:
                continue
            pass_a, pass_b = (saved.in_pass(direction) if saved else Pass() for saved in (row_a, row_b))
            metrics = self._metrics(either, pass_a, pass_b)
            amounts = _amounts(pass_a, pass_b, metrics)
            row = ComparisonRow(
                **either.values("case", "op", "category", "environment"),
                **judging.amounts(metrics[1], *amounts),
                direction=direction,
                metric=metrics[1].name,
                verdict=Verdict.UNSURE,
                command=_command(either, (self.b if row_b else self.a).kind, direction),
                flags=[Flag.BUSY] if any(saved and Flag.BUSY in saved.flags for saved in (row_a, row_b)) else [],
                a=_side(row_a),
                b=_side(row_b),
                statuses=[outcome.status for outcome in outcomes],
            )
            if Status.WITHHELD in statuses:
                row.reason = "a time was withheld, since other processes were using the CPU"
            elif problem := verdict_without_time(*outcomes, NAMES):
                row.verdict, row.reason = problem
            elif self.metric is None and _has_two_times(either, pass_a) and _has_two_times(either, pass_b):
                row = self._judged_by_both_times(row, pass_a, pass_b)
            else:
                self._judge(row, pass_a, pass_b, metrics)
            if self._spans_methods and row.ratio and row_a and row_b and not metrics[0].is_counted:
                release_0_1.excuse(row, *((row_a, row_b) if release_0_1.has_measured(self.a) else (row_b, row_a)))
            if row.verdict in CHANGES or row.heap_verdicts:
                row.explanation = differences.underneath(pass_a, pass_b)
            yield row

    def _outcomes(self, row_a: RunRow | None, row_b: RunRow | None, direction: str) -> tuple[SideStatus, SideStatus]:
        """Return how each side fared. One that alone lacks the metric that was asked for has nothing to show."""
        if self.metric is None:
            return _outcome(row_a, direction), _outcome(row_b, direction)
        metric = METRICS[self.metric]
        is_known_to_either = any(row and _has_metric(row.in_pass(direction), metric) for row in (row_a, row_b))

        def outcome_of(row: RunRow | None) -> SideStatus:
            if metric is INSTRUCTIONS and _is_counted(row, direction):
                return SideStatus(Status.OK)
            outcome = _outcome(row, direction)
            if (
                row
                and outcome.status == Status.OK
                and is_known_to_either
                and not _has_metric(row.in_pass(direction), metric)
            ):
                return SideStatus(Status.SKIPPED, row.in_pass(direction).why_uncounted or f"it has no {metric.field}")
            return outcome

        return outcome_of(row_a), outcome_of(row_b)

    def _metrics(self, row: RunRow, pass_a: Pass, pass_b: Pass) -> Metrics:
        """Return the metric to take from each side. They differ only if the files have no kind of time in common."""
        if self.metric is not None:
            return METRICS[self.metric], METRICS[self.metric]
        preferred = (WALL, OP) if row.value("device") in (None, "cpu") else (OP, WALL)
        available = [[metric for metric in preferred if _has_metric(measured, metric)] for measured in (pass_a, pass_b)]
        if shared := [metric for metric in preferred if all(metric in of_side for of_side in available if of_side)]:
            return shared[0], shared[0]
        self.notes = [_UNLIKE_TIMES]
        return available[0][0], available[1][0]

    def _judged_by_both_times(self, blank: ComparisonRow, pass_a: Pass, pass_b: Pass) -> ComparisonRow:
        """Judge an accelerator's pass by its kernels' time and by its elapsed time, and return the deciding row."""
        rows = []
        for metric in (OP, WALL):
            amounts = judging.amounts(metric, *_amounts(pass_a, pass_b, (metric, metric)))
            rows.append(row := replace(blank, metric=metric.name, flags=[*blank.flags], **amounts))
            self._judge(row, pass_a, pass_b, (metric, metric))
        return _with_deciding_time(rows, self.threshold)

    def _judge(self, row: ComparisonRow, pass_a: Pass, pass_b: Pass, metrics: Metrics) -> None:
        """Fill in the row's ratio and verdict, or the reason why it can have none."""
        amount_a, amount_b = _amounts(pass_a, pass_b, metrics)
        if amount_a is None or amount_b is None:
            row.reason = f"{NAMES[amount_a is not None]} has no {metrics[0].field}"
        elif metrics[0] is INSTRUCTIONS and pass_a.counter != pass_b.counter:
            row.reason = f"counts by {pass_a.counter} and by {pass_b.counter} cannot be compared"
        elif self._is_mixed and len({environment.hardware for environment in self._environments(row)}) > 1:
            row.reason = "measured on unlike machines"  # by the chance of which was free
        elif metrics[0].is_counted:
            if amount_a and amount_b:
                judging.set_ratio(row, LogRatio(log(amount_b) - log(amount_a), 0.0), self.threshold)
            row.verdict = verdict_on_counts(amount_a, amount_b, self.threshold)
        elif not (amount_a and amount_b):
            row.reason = "a time of 0 gives no ratio"
        else:
            estimate = self._estimate(row, pass_a, pass_b, metrics, log(amount_b) - log(amount_a))
            if self._spans_methods:
                estimate = release_0_1.with_its_bias(estimate, is_base=release_0_1.has_measured(self.a))
            if estimate.error is not None:
                self._tested.append((row, estimate))
            judging.set_ratio(row, estimate, self.threshold)
            if metrics[0] is WALL and not self._spans_methods:
                self._judge_heap_states(row, pass_a, pass_b, estimate)
            is_traced = self.a.timer == self.b.timer == TRACED_CPU_TIMES
            if is_traced and row.verdict in CHANGES and _may_be_page_faults(pass_a, pass_b, self.threshold):
                judging.leave_unconfirmed(row, "could be page faults, which traces do not show; use `ab`")
            # Between interruptions a lone thread has its whole core. Several may never have had all of theirs.
            is_spared = _is_on_one_thread(row) and None not in (pass_a.best_us, pass_b.best_us)
            if Flag.BUSY in row.flags and row.verdict in CHANGES and not is_spared:
                row.verdict, row.reason = Verdict.UNSURE, "other processes were using the CPU during one of the runs"

    def _judge_heap_states(self, row: ComparisonRow, pass_a: Pass, pass_b: Pass, reused: LogRatio) -> None:
        """Add a second ratio, for a heap that returns memory, and judge the row by both.

        Where the runs allocate differently, a change must also hold while glibc returns the memory of each call.
        """
        if not (pass_a.returned_us or pass_b.returned_us) or pass_a.peak_bytes == pass_b.peak_bytes:
            return
        a_us, b_us = (measured.returned_us or measured.time_us or 0 for measured in (pass_a, pass_b))
        error = math.hypot(reused.error or 0, noise.PAGE_FAULT_SPREAD / 2)
        returned = reused._replace(centre=log(b_us) - log(a_us), error=error)
        row.returned_ratio, row.returned_interval = tidy(returned.ratio), tidy_interval(returned.interval())
        row.flags.append(Flag.HEAP_STATES)
        if reused.error is not None:
            row.verdict, row.reason, row.heap_verdicts = verdict_in_both(reused, returned, self.threshold, CONFIDENCE)

    def _estimate(self, row: ComparisonRow, pass_a: Pass, pass_b: Pass, metrics: Metrics, raw: float) -> LogRatio:
        """Return the log of NEW over BASE with its error, from the best evidence that both passes have.

        `raw` is the log of the plain ratio of their times. The row gets a flag if the method calls for one.
        """
        if metrics[0] != metrics[1]:
            return LogRatio(raw)
        if metrics[0] is WALL and (a := _best_time(pass_a)) and (b := _best_time(pass_b)):
            is_alike = self._are_alike(row) and bool(a.reference_us and b.reference_us)
            estimate, is_in_doubt = best.ratio_of_runs(a, b, is_alike, _is_on_one_thread(row))
            if not is_alike:
                row.flags.append(Flag.RAW)
            elif is_in_doubt:
                row.flags.append(Flag.SCALED)
            return estimate
        if metrics[0] is OP and not pass_a.kernels_us and (pass_a.best_us is None) != (pass_b.best_us is None):
            self.notes = [_UNLIKE_OP_TIMES]
            return LogRatio(raw)
        if metrics[0] is WALL and pass_a.slices and pass_b.slices:
            streams = (pass_a.bytes_moved or 0) > noise.STREAMING_BYTES
            estimate, flag = matching.ratio_from_slices(pass_a.slices, pass_b.slices, self._are_alike(row), streams)
            if flag:
                row.flags.append(flag)
            return estimate
        if self.a.kind == self.b.kind == "parse" and pass_a.op_interval_us and pass_b.op_interval_us:
            return matching.ratio_of_normal_intervals(raw, pass_a.op_interval_us, pass_b.op_interval_us)
        return matching.unpaired_ratio(raw, _spread(pass_a, metrics[0]), _spread(pass_b, metrics[0]))

    def _environments(self, row: ComparisonRow) -> list[Environment]:
        """Return the environment in which each side of the row was measured."""
        return [run.environment_of(side) for run, side in zip((self.a, self.b), row.sides, strict=True)]

    def _are_alike(self, row: ComparisonRow) -> bool:
        """Return whether the two sides' readings of the machine's speed can be compared."""
        x, y = (environment.values(*LIKENESS) for environment in self._environments(row))
        return x == y and self.a.reference_version == self.b.reference_version

    def allow_for_chance(self) -> None:
        """Turn the changes that could be chance among so many comparisons into `unsure`.

        Among a thousand 95% intervals, fifty miss by chance, mostly where a few rounds happened to agree. So no case
        counts as steadier than the lower quartile of them all.
        """
        least_error = percentile([estimate.error or 0 for _, estimate in self._tested] or [0], 25)
        p_values = [
            estimate._replace(error=max(estimate.error or 0, least_error)).p_value() for _, estimate in self._tested
        ]
        limit = min(discovery_cutoff(p_values), max(_MOST_LENIENT_P, 1 - bonferroni_confidence(len(p_values))))
        for (row, _), p in zip(self._tested, p_values, strict=True):
            if row.verdict in CHANGES and p > limit:
                row.verdict, row.reason = Verdict.UNSURE, f"could be chance among {len(self._tested):,} comparisons"


def _may_be_page_faults(pass_a: Pass, pass_b: Pass, threshold: float) -> bool:
    """Return whether page faults alone could bring the faster of two traced times within the threshold of the other."""
    faster, slower = sorted((pass_a, pass_b), key=lambda measured: measured.op_us or 0)
    faster_us = faster.op_us or 0
    if slower.bytes_moved is None:
        with_faults_us = faster_us * noise.MOST_PAGE_FAULT_FACTOR
    else:
        with_faults_us = faster_us + slower.bytes_moved * noise.MOST_PAGE_FAULT_US_A_BYTE
    return (slower.op_us or 0) <= with_faults_us * (1 + threshold)


def _has_two_times(row: RunRow, measured: Pass) -> bool:
    """Return whether a pass ran on an accelerator, and has both its kernels' time and an elapsed time."""
    return row.value("device") not in (None, "cpu") and bool(measured.op_us and measured.time_us)


def _with_deciding_time(rows: Sequence[ComparisonRow], threshold: float) -> ComparisonRow:
    """Return the row whose time gives the verdict, with the other time added to it."""

    def judged(row: ComparisonRow) -> JudgedTime:
        return JudgedTime(row.metric, row.verdict, row.ratio)

    deciding, other = sorted(rows, key=lambda row: -precedence(judged(row), threshold))
    deciding.other_time = OtherTime(**other.values(*OtherTime.field_names()))
    if reason := disagreement(judged(deciding), judged(other)):
        deciding.reason, deciding.flags = reason, [*deciding.flags, Flag.TIMES_DISAGREE]
    return deciding


def _is_on_one_thread(row: ComparisonRow) -> bool:
    return all(side.settings.get("threads") == 1 for side in row.sides)


def _is_counted(row: RunRow | None, direction: str) -> bool:
    """Return whether a pass has a usable count of instructions. Its count stands, even if its time was withheld."""
    return bool(row and row.in_pass(direction).instructions and (row.status == Status.OK or row.is_withheld))


def _has_metric(measured: Pass, metric: Metric) -> bool:
    """Return whether a pass has a value for the metric."""
    return (measured.time_us if metric is WALL else measured.value(metric.field)) is not None


def _amounts(pass_a: Pass, pass_b: Pass, metrics: Metrics) -> tuple[float | None, float | None]:
    """Return each side's value of its metric.

    Times are best times, unless that would set one against a typical time.
    """
    has_typical = any(measured.best_us is None and measured.wall_us is not None for measured in (pass_a, pass_b))
    x, y = (
        measured.time_us if metric is WALL and not (has_typical and measured.wall_us) else measured.value(metric.field)
        for measured, metric in zip((pass_a, pass_b), metrics, strict=True)
    )
    return x, y


def _best_time(measured: Pass) -> best.BestTime | None:
    """Return a pass's best time with its interval and the machine's speed, or None if it has none."""
    if not measured.best_us:
        return None
    return best.BestTime(
        measured.best_us,
        measured.reused_interval_us or measured.best_interval_us,
        measured.best_reference_us or 0,
        cycles_us=measured.best_cycles_us or 0,
    )


def _outcome(row: RunRow | None, direction: str) -> SideStatus:
    """Return how one pass of a saved row fared, from the row's status and what the pass holds."""
    if row is None:
        return SideStatus(Status.ABSENT)
    if row.is_withheld and row.in_pass(direction).visits == 0:
        return SideStatus(Status.WITHHELD)
    if row.is_withheld and row.in_pass(direction).time_us:
        return SideStatus(Status.OK)
    if row.status != Status.OK and row.failed_pass in (None, direction):
        return SideStatus(row.status, row.reason)
    if any(_has_metric(row.in_pass(direction), metric) for metric in METRICS.values()):
        return SideStatus(Status.OK)
    return SideStatus(Status.SKIPPED, row.reason) if row.failed_pass else SideStatus(Status.ABSENT)


def _command(row: RunRow, kind: str, direction: str) -> str | None:
    """Return the command that reproduces a row, narrowed to one pass if it takes --pass and lacks it."""
    if not row.command or kind != "run" or "--pass" in row.command.split():
        return row.command
    return f"{row.command} --pass {direction}"


def _side(row: RunRow | None) -> ComparedSide | None:
    """Return a saved row's case, environment and settings, as one side of a comparison."""
    return ComparedSide(case=row.case, environment=row.environment, **row.settings) if row else None


def _spread(measured: Pass, metric: Metric) -> matching.Spread | None:
    """Return how much a pass's metric varies, from its samples or else its interval, or None if it has neither."""
    if metric is WALL and measured.samples_us:
        return matching.spread_of_samples(measured.samples_us)
    interval = getattr(measured, f"{metric.name}_interval_{metric.unit}", None)
    return matching.spread_of_interval(*interval) if interval else None
