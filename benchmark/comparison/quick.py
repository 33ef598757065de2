"""A paired verdict within a quarter of a second, for sides in the caller's own process.

There is one stage of many short rounds, whose number depends on the clock alone. Its medians would miss a cost that
only some calls pay. Such a cost sets the means apart from them, and only then is it looked for, which takes longer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from benchmark.analysis.slices import Slice
from benchmark.analysis.stats import log
from benchmark.comparison.judging import Comparison, Criteria, compare_passes
from benchmark.comparison.stages import plan_for_criteria
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.measuring import measure_all
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Conditions, Rounds, Slices
from benchmark.process.pool import Pool

_MOST_ROUNDS = 48
QUICK = Plan(
    rounds=Rounds(_MOST_ROUNDS, None, extra=0, per_process=_MOST_ROUNDS + 1, keeps_subjects=True, enough_seconds=0.23),
    slices=Slices(round_us=4000, least=2, paired_round_us=4000),
    conditions=Conditions(scanning_seconds=0),
    guards=True,
)
_LONE_PAUSE = 0.2  # of a side's whole time; an interrupt or a neighbour takes less


def compare_quickly(pool: Pool, job: Job, plan: Plan, criteria: Criteria) -> list[Comparison]:
    plan = plan_for_criteria(plan, criteria)
    measurement = _measured(pool, job, plan)
    found = compare_passes(measurement, plan, criteria)
    if plan.conditions and any(_may_hide_rare_costs(comparison) for comparison in found):
        plan = replace(plan, conditions=Conditions())
        found = compare_passes(_measured(pool, job, plan), plan, criteria)
    return found


def _measured(pool: Pool, job: Job, plan: Plan) -> Measurement:
    pool.retire_workers()
    return measure_all(pool, [job], plan)[0]


def _may_hide_rare_costs(comparison: Comparison) -> bool:
    """Return whether the ratio of the sides' means lies far from the comparison's own."""
    if not comparison.ratio or not any(
        side.facts and side.facts.runs_users_code for side in (comparison.a, comparison.b)
    ):
        return False
    slices = [record.slices for record in comparison.passes]

    def distance(pauses_left_out: int) -> float:
        ours, theirs = (_mean_us(side, pauses_left_out) for side in slices)
        return abs(log(theirs) - log(ours) - log(comparison.ratio or 1))

    return distance(0) > _LONE_PAUSE or distance(1) > max(math.log1p(comparison.criteria.threshold), _LONE_PAUSE / 4)


def _mean_us(slices: Sequence[Slice], slowest_left_out: int) -> float:
    kept = sorted(slices, key=lambda piece: -piece.call_us)[min(slowest_left_out, len(slices) - 1) :]
    return sum(piece.time_us for piece in kept) / sum(piece.calls for piece in kept)
