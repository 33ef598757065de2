"""The verdict on two saved rows."""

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
_UNLIKE_OP_TIMES = "Warning: only one result's operator times rest on a best time, and the other's read higher."
# Benjamini and Hochberg's limit rises with every real change, until over 1% of the unchanged passes get through.
_MOST_LENIENT_P = 0.002


class Comparer:
    def __init__(self, a: RunResult, b: RunResult, threshold: float, metric: str | None) -> None:
        self.a, self.b, self.threshold, self.metric = a, b, threshold, metric
        self.notes: list[str] = []
        self._is_mixed = is_mixed(a) or is_mixed(b)
        self._spans_methods = release_0_1.lies_between(a, b)
        self._tested: list[tuple[ComparisonRow, LogRatio]] = []

    def rows(self, x: RunRow | None, y: RunRow | None, directions: Sequence[str]) -> Iterator[ComparisonRow]:
        either = y or x
        assert either is not None
        first = [one.status for one in self._outcomes(x, y, directions[0])]
        for direction in directions:
            outcomes = self._outcomes(x, y, direction)
            statuses = {one.status for one in outcomes}
            is_repeat = direction != directions[0] and set(first) not in ({Status.OK}, {Status.ABSENT})
            is_repeat &= outcomes[1].status not in FAILURES or outcomes[1].status == first[1]
            if (is_repeat and statuses != {Status.OK}) or statuses <= {Status.ABSENT, Status.SKIPPED}:
                continue
            ours, theirs = (one.in_pass(direction) if one else Pass() for one in (x, y))
            metrics = self._metrics(either, ours, theirs)
            amounts = _amounts(ours, theirs, metrics)
            row = ComparisonRow(
                **either.values("case", "op", "category", "environment"),
                **judging.amounts(metrics[1], *amounts),
                direction=direction,
                metric=metrics[1].name,
                verdict=Verdict.UNSURE,
                command=_command(either, (self.b if y else self.a).kind, direction),
                flags=[Flag.BUSY] if any(one and Flag.BUSY in one.flags for one in (x, y)) else [],
                a=_side(x),
                b=_side(y),
                statuses=[one.status for one in outcomes],
            )
            if Status.WITHHELD in statuses:
                row.reason = "a time was withheld, since other work held the cores"
            elif problem := verdict_without_time(*outcomes, NAMES):
                row.verdict, row.reason = problem
            elif self.metric is None and _has_two_times(either, ours) and _has_two_times(either, theirs):
                row = self._judged_by_both_times(row, ours, theirs)
            else:
                self._judge(row, ours, theirs, metrics)
            if self._spans_methods and row.ratio and x and y and not metrics[0].is_counted:
                release_0_1.excuse(row, *((x, y) if release_0_1.has_measured(self.a) else (y, x)))
            if row.verdict in CHANGES or row.heap_verdicts:
                row.explanation = differences.underneath(ours, theirs)
            yield row

    def _outcomes(self, x: RunRow | None, y: RunRow | None, direction: str) -> tuple[SideStatus, SideStatus]:
        """Return how each side fared. One that alone lacks the metric that was asked for has nothing to show."""
        if self.metric is None:
            return _outcome(x, direction), _outcome(y, direction)
        metric = METRICS[self.metric]
        is_known_to_either = any(row and _has(row.in_pass(direction), metric) for row in (x, y))

        def outcome_of(row: RunRow | None) -> SideStatus:
            if metric is INSTRUCTIONS and _is_counted(row, direction):
                return SideStatus(Status.OK)
            outcome = _outcome(row, direction)
            if row and outcome.status == Status.OK and is_known_to_either and not _has(row.in_pass(direction), metric):
                return SideStatus(Status.SKIPPED, row.in_pass(direction).why_uncounted or f"it has no {metric.field}")
            return outcome

        return outcome_of(x), outcome_of(y)

    def _metrics(self, row: RunRow, ours: Pass, theirs: Pass) -> Metrics:
        """They differ only if the files have no kind of time in common."""
        if self.metric is not None:
            return METRICS[self.metric], METRICS[self.metric]
        preferred = (WALL, OP) if row.value("device") in (None, "cpu") else (OP, WALL)
        has = [[metric for metric in preferred if _has(one, metric)] for one in (ours, theirs)]
        if shared := [metric for metric in preferred if all(metric in one for one in has if one)]:
            return shared[0], shared[0]
        self.notes = [_UNLIKE_TIMES]
        return has[0][0], has[1][0]

    def _judged_by_both_times(self, blank: ComparisonRow, ours: Pass, theirs: Pass) -> ComparisonRow:
        rows = []
        for metric in (OP, WALL):
            amounts = judging.amounts(metric, *_amounts(ours, theirs, (metric, metric)))
            rows.append(row := replace(blank, metric=metric.name, flags=[*blank.flags], **amounts))
            self._judge(row, ours, theirs, (metric, metric))
        return _with_deciding_time(rows, self.threshold)

    def _judge(self, row: ComparisonRow, ours: Pass, theirs: Pass, metrics: Metrics) -> None:
        x, y = _amounts(ours, theirs, metrics)
        if x is None or y is None:
            row.reason = f"{NAMES[x is not None]} has no {metrics[0].field}"
        elif metrics[0] is INSTRUCTIONS and ours.counter != theirs.counter:
            row.reason = f"counts by {ours.counter} and by {theirs.counter} cannot be compared"
        elif self._is_mixed and len({one.hardware for one in self._environments(row)}) > 1:
            row.reason = "measured on unlike machines"  # by the chance of which was free
        elif metrics[0].is_counted:
            if x and y:
                judging.set_ratio(row, LogRatio(log(y) - log(x), 0.0), self.threshold)
            row.verdict = verdict_on_counts(x, y, self.threshold)
        elif not (x and y):
            row.reason = "a time of 0 gives no ratio"
        else:
            estimate = self._estimate(row, ours, theirs, metrics, log(y) - log(x))
            if self._spans_methods:
                estimate = release_0_1.with_its_bias(estimate, is_base=release_0_1.has_measured(self.a))
            if estimate.error is not None:
                self._tested.append((row, estimate))
            judging.set_ratio(row, estimate, self.threshold)
            if metrics[0] is WALL and not self._spans_methods:
                self._judge_heap_states(row, ours, theirs, estimate)
            # Between interruptions a lone thread has its whole core. Several may never have had all of theirs.
            is_spared = _is_on_one_thread(row) and None not in (ours.best_us, theirs.best_us)
            if Flag.BUSY in row.flags and row.verdict in CHANGES and not is_spared:
                row.verdict, row.reason = Verdict.UNSURE, "one of the runs had to wait for a core"

    def _judge_heap_states(self, row: ComparisonRow, ours: Pass, theirs: Pass, reused: LogRatio) -> None:
        """Where the runs allocate differently, a change must also hold while glibc returns the memory of each call."""
        if not (ours.returned_us or theirs.returned_us) or ours.peak_bytes == theirs.peak_bytes:
            return
        x, y = (one.returned_us or one.time_us or 0 for one in (ours, theirs))
        error = math.hypot(reused.error or 0, noise.PAGE_FAULT_SPREAD / 2)
        returned = reused._replace(centre=log(y) - log(x), error=error)
        row.returned_ratio, row.returned_interval = tidy(returned.ratio), tidy_interval(returned.interval())
        row.flags.append(Flag.HEAP_STATES)
        if reused.error is not None:
            row.verdict, row.reason, row.heap_verdicts = verdict_in_both(reused, returned, self.threshold, CONFIDENCE)

    def _estimate(self, row: ComparisonRow, ours: Pass, theirs: Pass, metrics: Metrics, raw: float) -> LogRatio:
        if metrics[0] != metrics[1]:
            return LogRatio(raw)
        if metrics[0] is WALL and (a := _best(ours)) and (b := _best(theirs)):
            is_alike = self._are_alike(row) and bool(a.reference_us and b.reference_us)
            estimate, is_in_doubt = best.ratio_of_runs(a, b, is_alike, _is_on_one_thread(row))
            row.flags += [Flag.RAW] if not is_alike else [Flag.SCALED] if is_in_doubt else []
            return estimate
        if metrics[0] is OP and not ours.kernels_us and (ours.best_us is None) != (theirs.best_us is None):
            self.notes = [_UNLIKE_OP_TIMES]
            return LogRatio(raw)
        if metrics[0] is WALL and ours.slices and theirs.slices:
            streams = (ours.bytes_moved or 0) > noise.STREAMING_BYTES
            estimate, flag = matching.ratio_from_slices(ours.slices, theirs.slices, self._are_alike(row), streams)
            row.flags += [flag] if flag else []
            return estimate
        return matching.unpaired_ratio(raw, _spread(ours, metrics[0]), _spread(theirs, metrics[0]))

    def _environments(self, row: ComparisonRow) -> list[Environment]:
        return [one.environment_of(side) for one, side in zip((self.a, self.b), row.sides, strict=True)]

    def _are_alike(self, row: ComparisonRow) -> bool:
        x, y = (one.values(*LIKENESS) for one in self._environments(row))
        return x == y and self.a.reference_version == self.b.reference_version

    def allow_for_chance(self) -> None:
        """Among a thousand 95% intervals, fifty miss by chance, mostly where a few rounds happened to agree.

        So no case counts as steadier than the lower quartile of them all.
        """
        least = percentile([one.error or 0 for _, one in self._tested] or [0], 25)
        p_values = [one._replace(error=max(one.error or 0, least)).p_value() for _, one in self._tested]
        limit = min(discovery_cutoff(p_values), max(_MOST_LENIENT_P, 1 - bonferroni_confidence(len(p_values))))
        for (row, _), p in zip(self._tested, p_values, strict=True):
            if row.verdict in CHANGES and p > limit:
                row.verdict, row.reason = Verdict.UNSURE, f"could be chance among {len(self._tested):,} comparisons"


def _has_two_times(row: RunRow, one: Pass) -> bool:
    return row.value("device") not in (None, "cpu") and bool(one.op_us and one.time_us)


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
    """Its count stands, even if its time was withheld."""
    return bool(row and row.in_pass(direction).instructions and (row.status == Status.OK or row.is_withheld))


def _has(one: Pass, metric: Metric) -> bool:
    return (one.time_us if metric is WALL else one.value(metric.field)) is not None


def _amounts(ours: Pass, theirs: Pass, metrics: Metrics) -> tuple[float | None, float | None]:
    """Best times, unless that would set one against a typical time."""
    has_typical = any(one.best_us is None and one.wall_us is not None for one in (ours, theirs))
    x, y = (
        one.time_us if metric is WALL and not (has_typical and one.wall_us) else one.value(metric.field)
        for one, metric in zip((ours, theirs), metrics, strict=True)
    )
    return x, y


def _best(one: Pass) -> best.BestTime | None:
    if not one.best_us:
        return None
    return best.BestTime(
        one.best_us,
        one.reused_interval_us or one.best_interval_us,
        one.best_reference_us or 0,
        cycles_us=one.best_cycles_us or 0,
    )


def _outcome(row: RunRow | None, direction: str) -> SideStatus:
    if row is None:
        return SideStatus(Status.ABSENT)
    if row.is_withheld and row.in_pass(direction).visits == 0:
        return SideStatus(Status.WITHHELD)
    if row.is_withheld and row.in_pass(direction).time_us:
        return SideStatus(Status.OK)
    if row.status != Status.OK and row.failed_pass in (None, direction):
        return SideStatus(row.status, row.reason)
    if any(_has(row.in_pass(direction), metric) for metric in METRICS.values()):
        return SideStatus(Status.OK)
    return SideStatus(Status.SKIPPED, row.reason) if row.failed_pass else SideStatus(Status.ABSENT)


def _command(row: RunRow, kind: str, direction: str) -> str | None:
    """Narrowed to the pass, where its command takes that flag and lacks it."""
    if not row.command or kind != "run" or "--pass" in row.command.split():
        return row.command
    return f"{row.command} --pass {direction}"


def _side(row: RunRow | None) -> ComparedSide | None:
    return ComparedSide(case=row.case, environment=row.environment, **row.settings) if row else None


def _spread(one: Pass, metric: Metric) -> matching.Spread | None:
    if metric is WALL and one.samples_us:
        return matching.spread_of_samples(one.samples_us)
    interval = getattr(one, f"{metric.name}_interval_{metric.unit}", None)
    return matching.spread_of_interval(*interval) if interval else None
