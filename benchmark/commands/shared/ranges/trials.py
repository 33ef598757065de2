"""Times ranges of one graph on two backends, as jobs for the scheduler.

Lowering a range, which is compiling it for a backend, takes far longer than timing it. So a worker keeps what it has
lowered for as long as it lives. Ranges that are timed together alternate in each round, which makes their times
comparable.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from benchmark.analysis.metrics import WALL
from benchmark.analysis.stats import paired_ratio
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import Flag
from benchmark.comparison.evidence import amounts_by_round
from benchmark.comparison.judging import Comparison, Criteria, compare_passes
from benchmark.comparison.stages import plan_for_criteria
from benchmark.measure.jobs import Check, Job, Measurement, OutOfTime, Side
from benchmark.measure.measuring import measure_all
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Rounds, Slices
from benchmark.models.graph_summary import Span
from benchmark.models.range_cases import ALONE, INSIDE, Origin, RangeCase
from benchmark.process.messages import Difference, Failure
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply, Request

PLAN = Plan(
    rounds=Rounds(slow_count=None, keeps_subjects=True, batch_seconds=math.inf),
    # A call of over 20 ms finds the caches as it would leave them, whatever ran before.
    slices=Slices(round_us=6000, paired_slice_us=500, untimed_calls=1, slow_us=20_000),
)
_LEAST_ROUNDS = 3  # after which a deadline may end a timing


@dataclass
class RangeTrial:
    """What is known of one range."""

    span: Span
    compile_us: list[float | None] = field(default_factory=lambda: [None, None])
    failure: Failure | None = None
    difference: Difference | None = None
    flags: list[Flag] = field(default_factory=list)
    comparison: Comparison | None = None  # of the latest timing

    @property
    def a_us(self) -> float | None:
        """A's time as a mean, so that those of ranges that were timed together add up. None if it is withheld."""
        if self.comparison is None or self.comparison.amounts[0] is None:
            return None
        return paired_ratio([*amounts_by_round(self.comparison.passes[0], WALL).values()]).ratio


class RangeTrials(dict[Span, RangeTrial]):
    """The ranges that have been tried, with the means to try more.

    `lower` and `time` raise OutOfTime at the deadline.
    """

    def __init__(
        self, pool: Pool, launch: Launch, sides: Sequence[Settings], origin: Origin, plan: Plan, threshold: float
    ) -> None:
        self.threshold = threshold
        self.pool, self.launch, self.sides, self.origin, self.plan = pool, launch, sides, origin, plan
        self.lowerings = 0  # on a backend other than eager
        self.deadline = math.inf  # by the pool's clock

    def request(self, request: Request[Reply]) -> Reply:
        """Send a request to side A's worker, whatever the deadline, and return the reply. Raises RequestFailed."""
        return self.pool.request(self.pool.worker(self.launch, self.sides[0]), request)

    def _sides_of(self, span: Span) -> tuple[Side, ...]:
        """Return a job's two sides: the range on each backend."""
        return tuple(
            Side(RangeCase((), origin=self.origin, span=span), settings, self.launch) for settings in self.sides
        )

    def lower(self, span: Span) -> RangeTrial:
        """Compile a range for both backends and compare their outputs, unless that has been done."""
        trial = self.setdefault(span, RangeTrial(span))
        if trial.failure is None and trial.difference is None:
            plan = replace(self.plan, conditions=None).with_rounds(count=1).with_slices(runs=1, warmup=0)
            (measurement,) = self._measure({span: ALONE}, Check.FIRST_SIDE, plan)
            records = [side.passes[ALONE] for side in measurement.sides]
            trial.compile_us = [record.compiled and record.compiled.compile_us for record in records]
            trial.difference = records[1].checks.difference
            if trial.failure is None and trial.difference is None:
                raise OutOfTime
        return trial

    def time(
        self,
        spans: Sequence[Span],
        rounds: int,
        processes: int = 1,
        inside: Sequence[Span] = (),
        with_kernels: bool = False,
    ) -> list[RangeTrial]:
        """Time the ranges together, and give each one's trial a new comparison or a failure.

        The ranges of `inside` are timed within the running model. `rounds` are for each process, and each process after
        the first lowers the ranges anew. `with_kernels` also judges an accelerator's own time, which ends the workers
        and so loses what they have lowered.
        """
        passes = {span: INSIDE if span in inside else ALONE for span in spans if self.lower(span).failure is None}
        plan = self.plan.with_rounds(count=rounds * processes, per_process=rounds)
        criteria = Criteria(self.threshold, with_kernels=with_kernels and self.sides[0].device != "cpu")
        plan = plan_for_criteria(plan, criteria)
        measurements = self._measure(passes, None, plan)
        timed = {
            span: measurement
            for span, measurement in zip(passes, measurements, strict=True)
            if self[span].failure is None
        }
        if (finished := min((measurement.rounds for measurement in timed.values()), default=rounds)) < _LEAST_ROUNDS:
            raise OutOfTime
        for span, measurement in timed.items():
            for record in (side.passes[passes[span]] for side in measurement.sides):
                record.slices = [piece for piece in record.slices if piece.round < finished]
            (self[span].comparison,) = compare_passes(measurement, plan, criteria)
        return [self[span] for span in spans]

    def _measure(self, passes: dict[Span, str], check: Check | None, plan: Plan) -> list[Measurement]:
        """Measure each range in its pass, alone or inside the model, and note flags and failures in its trial."""
        jobs = [Job(self._sides_of(span), check, (name,)) for span, name in passes.items()]
        done = measure_all(self.pool, jobs, replace(plan, stage=len(self)).until(self.deadline))
        for (span, name), measurement in zip(passes.items(), done, strict=True):
            trial = self[span]
            for record in measurement.sides:
                backend = record.side.settings.backend
                self.lowerings += 0 if backend == "eager" else record.preparations
                trial.flags = list(dict.fromkeys([*trial.flags, *record.flags]))
                if (failure := record.passes[name].failure) and trial.failure is None:
                    trial.failure = failure._replace(reason=f"{backend}: {failure.reason}")
        return done
