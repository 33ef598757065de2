"""A paired verdict within a quarter of a second, for sides in the caller's own process.

There is one stage of many short rounds, whose number depends on the clock alone. Its medians would miss a cost that
only some calls pay, such as a buffer that is flushed on every 500th. Such a cost sets the ratio of the means apart from
that of the medians. Only then is it looked for (see `measure.stretches`), which takes longer, and the stage repeated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from benchmark.analysis.slices import Slice
from benchmark.analysis.stats import log
from benchmark.comparison.judging import Comparison, Criteria, compare_passes
from benchmark.comparison.stages import plan_for_criteria
from benchmark.measure.jobs import Job
from benchmark.measure.measuring import measure_all
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Conditions, Rounds, Slices
from benchmark.measure.verbose import explain
from benchmark.process.pool import Pool

_MOST_ROUNDS = 48  # the clock usually ends the stage before that
QUICK = Plan(
    rounds=Rounds(_MOST_ROUNDS, None, extra=0, per_process=_MOST_ROUNDS + 1, keeps_subjects=True, enough_seconds=0.23),
    slices=Slices(round_us=4000, least=2, paired_round_us=4000),
    conditions=Conditions(scanning_seconds=0),
    guards=True,
)
# A single pause counts as the call's own if it takes this share of a side's time. An interrupt takes less.
_SINGLE_PAUSE_SHARE = 0.2


def compare_quickly(pool: Pool, job: Job, plan: Plan, criteria: Criteria) -> list[Comparison]:
    """Measure a job's two sides in one short stage, and return a comparison for each pass."""
    plan = plan_for_criteria(plan, criteria)
    comparisons = _measure_and_compare(pool, job, plan, criteria)
    if plan.conditions and any(map(_may_hide_rare_costs, comparisons)):
        explain(job, None, "Some calls seem far slower than the rest. Measuring again, with a search for rare costs.")
        return _measure_and_compare(pool, job, replace(plan, conditions=Conditions()), criteria)
    return comparisons


def _measure_and_compare(pool: Pool, job: Job, plan: Plan, criteria: Criteria) -> list[Comparison]:
    """Measure the job on freshly prepared subjects, and judge each of its passes."""
    pool.retire_workers()
    return compare_passes(measure_all(pool, [job], plan)[0], plan, criteria)


def _may_hide_rare_costs(comparison: Comparison) -> bool:
    """Return whether the ratio of the sides' means lies far from the comparison's own, which rests on medians."""
    ratio = comparison.ratio
    runs_users_code = any(side.facts and side.facts.runs_users_code for side in (comparison.a, comparison.b))
    if not ratio or not runs_users_code:
        return False

    def distance(slowest_left_out: int) -> float:
        mean_a_us, mean_b_us = (_mean_call_us(record.slices, slowest_left_out) for record in comparison.passes)
        return abs(log(mean_b_us) - log(mean_a_us) - log(ratio))

    # What remains without each side's slowest slice has recurred, so less of it is enough.
    least_recurring = max(math.log1p(comparison.criteria.threshold), _SINGLE_PAUSE_SHARE / 4)
    return distance(slowest_left_out=0) > _SINGLE_PAUSE_SHARE or distance(slowest_left_out=1) > least_recurring


def _mean_call_us(slices: Sequence[Slice], slowest_left_out: int) -> float:
    """Return the mean time of a call over the slices, without so many of the slowest. One is always kept."""
    kept = sorted(slices, key=lambda piece: -piece.call_us)[min(slowest_left_out, len(slices) - 1) :]
    return sum(piece.time_us for piece in kept) / sum(piece.calls for piece in kept)
