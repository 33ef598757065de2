"""Compares the steps of two traces, and accounts for the difference in their time.

On a device, a step's elapsed time is the sum of three things, so its change is the sum of their changes:

    step = the operators' kernels  -  what of them overlaps  +  idle time, by cause

On a CPU it is the operators' time, and the time outside them.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping

from benchmark.analysis import noise
from benchmark.analysis.metrics import WALL
from benchmark.analysis.stats import LogRatio, log
from benchmark.analysis.verdicts import verdict
from benchmark.base.settings import PASSES
from benchmark.base.vocabulary import CHANGES, Verdict
from benchmark.commands.shared import judging
from benchmark.results.result import Result
from benchmark.results.rows.comparison import ComparedSide, ComparisonRow
from benchmark.results.rows.diagnosis import Breakdown, StepAccount, StepPart
from benchmark.results.rows.profile import ParseResult

STEP = "(step)"
# Kernels are compared by name if this share of each trace's time is in kernels that the other has too.
_LEAST_SHARED = 0.5
_LEAST_FOR_SPEED = 5  # operators whose common change says something of the machine
_ROUNDING_SHARE = 1e-4  # by which the saved rows may fall short of the saved total


class _Trace:
    """The mean step of one trace."""

    def __init__(self, result: ParseResult, elapsed_us: list[float]) -> None:
        self.result = result
        self._elapsed_us = elapsed_us
        self.step_count = len(elapsed_us)
        self.is_marked = bool(result.steps and result.steps.marked_by)
        self.step_us = statistics.fmean(elapsed_us)
        device = max(result.timeline, key=lambda entry: entry.busy_us, default=None)
        self._steps: list[Breakdown] = (device.steps or [device]) if device else []
        self.busy_us = self._per_step(sum(step.busy_us for step in self._steps))

    def _per_step(self, total: float) -> float:
        return total / self.step_count

    def idle_us(self) -> dict[str, float]:
        """Return a step's idle time by cause."""
        totals: Counter[str] = Counter()
        for step in self._steps:
            totals.update(step.idle_us_by_cause)
        return {cause: self._per_step(total) for cause, total in totals.items()}

    def operators_us(self, clock: str) -> dict[str, float]:
        """Return the time of each operator and pass, and what is left of the step's busy time."""
        times: dict[str, float] = {}
        for row in self.result.rows:
            for direction in PASSES:
                name = row.op if direction == "forward" else f"{row.op}, backward"
                times[name] = times.get(name, 0) + self._per_step(row.in_pass(direction).value(f"{clock}_us") or 0)
        whole_us = self._per_step(self.result.totals.value(f"{clock}_us") or 0) if self.result.totals else 0
        if (omitted_us := whole_us - sum(times.values())) > _ROUNDING_SHARE * whole_us > 0:
            times["(operators that --op left out)"] = omitted_us
        if clock == "cpu":
            return times | {"(outside operators)": self.step_us - sum(times.values())}
        return self._with_overlap(times)

    def kernels_us(self, key: str) -> dict[str, float]:
        """Return the time of each kernel or of each kind, whichever the key names."""
        times: dict[str, float] = {}
        for kernel in self.result.kernels:
            times[kernel.value(key)] = times.get(kernel.value(key), 0) + self._per_step(kernel.device_us)
        return self._with_overlap(times)

    def _with_overlap(self, times: dict[str, float]) -> dict[str, float]:
        return times | {"(overlapping, or outside the steps)": self.busy_us - sum(times.values())}

    def calls(self) -> dict[str, float]:
        """Return how often each operator was called forward in the whole trace."""
        counts: dict[str, float] = {}
        for row in self.result.rows:
            counts[row.op] = counts.get(row.op, 0) + (row.in_pass("forward").calls or 0)
        return counts

    def call_times_us(self) -> dict[tuple[str | None, ...], float]:
        """Return the mean CPU time of a call, for each pass of each row."""
        return {
            (row.op, row.shape, row.phase, direction): totals.cpu_us / totals.calls
            for row in self.result.rows
            for direction in PASSES
            if (totals := row.in_pass(direction)).cpu_us and totals.calls
        }

    def relative_error(self) -> float:
        """Return the standard error of the step's time over that time.

        It has the spread of the steps, and what differs between any two traces: little for kernels, more for the host.
        """
        host_us = self.step_us - self.busy_us
        between = math.hypot(noise.BETWEEN_TRACES["device"] * self.busy_us, noise.BETWEEN_TRACES["cpu"] * host_us)
        within = statistics.stdev(self._elapsed_us) / math.sqrt(self.step_count) if self.step_count > 1 else 0
        return math.hypot(between, within) / self.step_us


class StepComparison:
    """The mean steps of two traces."""

    def __init__(self, a: _Trace, b: _Trace) -> None:
        self._a, self._b = a, b

    @classmethod
    def of(cls, *results: Result) -> StepComparison | None:
        """Return the comparison of two results, or None unless each comes from one trace."""
        traces = [
            _Trace(result, result.steps.elapsed_us)
            for result in results
            if isinstance(result, ParseResult) and result.steps and any(result.steps.elapsed_us)
        ]
        return cls(*traces) if len(traces) == len(results) else None

    def _are_alike(self) -> bool:
        """Return whether a step means the same in both. Without marks, most operators must be called equally often."""
        if self._a.is_marked and self._b.is_marked:
            return True
        a_calls, b_calls = self._a.calls(), self._b.calls()
        a_steps, b_steps = self._a.step_count, self._b.step_count
        shared = [op for op in a_calls.keys() & b_calls.keys() if a_calls[op] and b_calls[op]]
        return 2 * sum(a_calls[op] * b_steps == b_calls[op] * a_steps for op in shared) >= len(shared)

    def row(self, threshold: float) -> ComparisonRow:
        """Return the verdict on the elapsed time of a step."""
        a, b = self._a, self._b
        a_side, b_side = (ComparedSide(case=STEP, environment=next(iter(t.result.environments), None)) for t in (a, b))
        row = ComparisonRow(
            case=STEP,
            direction="forward",
            metric=WALL.name,
            verdict=Verdict.UNSURE,
            a=a_side,
            b=b_side,
            environment=b_side.environment,
            **judging.amounts(WALL, a.step_us, b.step_us),
        )
        if self._are_alike():
            error = math.hypot(a.relative_error(), b.relative_error())
            estimate = LogRatio(log(b.step_us) - log(a.step_us), error, noise.DEGREES_OF_FREEDOM)
            judging.set_ratio(row, estimate, threshold)
            at_equal_speed = estimate._replace(centre=estimate.centre - self._common_slowdown())
            if (
                row.verdict in CHANGES
                and verdict(at_equal_speed.ratio, at_equal_speed.interval(), threshold) != row.verdict
            ):
                judging.leave_unconfirmed(row, "most operators changed alike, as if the CPU's speed had")
        else:
            row.reason = "the traces may hold different numbers of steps; mark each with the profiler's step()"
        return row

    def _common_slowdown(self) -> float:
        """Return the log of the factor by which most operators of two CPU traces differ, as far as a shared core can.

        A trace has no other sign of how fast its core was.
        """
        if self._a.result.timeline or self._b.result.timeline:
            return 0.0
        a, b = self._a.call_times_us(), self._b.call_times_us()
        changes = [log(b[key]) - log(a[key]) for key in a.keys() & b.keys()]
        if len(changes) < _LEAST_FOR_SPEED:
            return 0.0
        return min(max(statistics.median(changes), -noise.MOST_TRACED_SLOWDOWN), noise.MOST_TRACED_SLOWDOWN)

    def account(self) -> StepAccount | None:
        """Return the step's time by operator, kernel and idle cause, or None if the steps are not alike."""
        a, b = self._a, self._b
        if not self._are_alike():
            return None
        step = StepPart(name=STEP, a_us=round(a.step_us, 3), b_us=round(b.step_us, 3))
        if not (a.result.timeline and b.result.timeline):
            return StepAccount(step=step, operators=_parts(a.operators_us("cpu"), b.operators_us("cpu")))
        by_kind = min(_shared_share(a, b), _shared_share(b, a)) < _LEAST_SHARED
        key = "kind" if by_kind else "kernel"
        return StepAccount(
            step=step,
            operators=_parts(a.operators_us("device"), b.operators_us("device")),
            kernels=_parts(a.kernels_us(key), b.kernels_us(key)),
            idle=_parts(a.idle_us(), b.idle_us()),
            kernels_by_kind=by_kind,
        )


def _shared_share(trace: _Trace, other: _Trace) -> float:
    """Return the share of a trace's kernel time that lies in kernels which the other trace has too."""
    others = {kernel.kernel for kernel in other.result.kernels}
    total_us = sum(kernel.device_us for kernel in trace.result.kernels)
    return sum(kernel.device_us for kernel in trace.result.kernels if kernel.kernel in others) / (total_us or 1)


def _parts(a: Mapping[str, float], b: Mapping[str, float]) -> list[StepPart]:
    """Return what takes time in either trace, the largest change first."""
    parts = [StepPart(name=name, a_us=round(a.get(name, 0), 3), b_us=round(b.get(name, 0), 3)) for name in {**a, **b}]
    return sorted((part for part in parts if part.a_us or part.b_us), key=lambda part: -abs(part.change_us))
