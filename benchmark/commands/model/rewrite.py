"""Measures what rewriting a model's graph is worth, for `model --rewrite`.

The graph is compared with its rewritten self, as a whole and by the operators that each rewrite touches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from benchmark.analysis.stats import tidy
from benchmark.commands.shared import judging
from benchmark.commands.shared.comparison_rows import row_of
from benchmark.comparison.stages import Stages
from benchmark.measure.jobs import Check, Job, Side
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Rounds, Slices
from benchmark.models.cases import ModelCase, RewriteCase
from benchmark.process.pool import Pool
from benchmark.process.requests import CountRewrites
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow

REWRITES = ("fuse", "layout")
# A rewrite is often worth a percent of a model, so the threshold is low and the rounds are long.
_THRESHOLD = 0.01
# The jobs of a model make one batch, in which each worker exports it once.
PLAN = Plan(("forward",), Rounds(8, slow_count=None, batch_seconds=math.inf), Slices(round_us=1e6), guards=True)


def compare_rewrites(
    pool: Pool,
    models: Sequence[Side],
    names: tuple[str, ...],
    plan: Plan,
    command_of: Callable[[Side], str | None],
    shows_progress: bool,
) -> ComparisonResult:
    """Compare each model before and after the named rewrites, and return a result of the kind `ab`.

    Side A is the exported graph as it is, so that both sides pay alike for being a graph.
    """
    result = ComparisonResult(kind="ab", a=["the exported graph"], b=[f"rewritten by {' and '.join(names)}"])
    result.rewrites = []
    for side in models:
        case = side.subject
        assert isinstance(case, ModelCase)
        whole = RewriteCase(
            op=case.op, name=case.name, fixed=case.fixed, rewrites=names, is_from_python=case.is_from_python
        )
        counts = pool.query(side.launch, CountRewrites(whole, side.settings, plan.seed))
        parts = [replace(whole, part=name) for name in names if any(counts[name].values())]
        rows = _compare_sides(pool, side, [*parts, whole], plan, shows_progress) if parts else []
        result.add_environment(pool.environment(side.launch, side.settings))
        for row in rows:
            row.command = command_of(side)
            for compared in row.sides:
                compared.always_write("resolved")
            if row.rewrite:
                row.always_write("model_share")
            result.rows.append(row.always_write("rewrite"))
        result.rewrites.append({"model": case.text, **counts})
        shares = {row.rewrite: row.model_share for row in rows}
        result.notes += [_note(case, name, counts[name], shares.get(name)) for name in names]
    judging.summarise(result, _THRESHOLD, [])
    result.geometric_mean = result.common_shift = None  # the rows are a whole and its parts
    return result


def _compare_sides(
    pool: Pool, side: Side, subjects: Sequence[RewriteCase], plan: Plan, shows_progress: bool
) -> list[ComparisonRow]:
    """Time each subject before and after rewriting, and return its row. The last subject is the whole model."""
    jobs = [
        Job(
            tuple(replace(side, subject=replace(case, is_rewritten=after)) for after in (False, True)), Check.FIRST_SIDE
        )
        for case in subjects
    ]
    # Each job is wanted whatever it shows, so nothing is picked for its noise, and one stage is enough.
    stages = Stages(pool, plan, _THRESHOLD, shows_progress=shows_progress, explains=False)
    stages.screen(jobs)
    rows = [row_of(stages.comparisons[number][0]) for number in range(len(jobs))]
    *parts, whole = rows
    for row, subject in zip(parts, subjects, strict=False):
        row.rewrite = subject.part
        if row.a_us and row.b_us and whole.a_us and whole.b_us:  # on a busy machine these are withheld
            a, b = (tidy(row.value(key) / whole.value(key)) for key in ("a_us", "b_us"))
            row.model_share = a, b
    return rows


def _note(case: ModelCase, name: str, counts: Mapping[str, int], shares: Sequence[float] | None) -> str:
    """Say what one rewrite has changed in a model. `shares` are its operators' part of the time, before and after."""
    changes = ", ".join(f"{what}: {count:,}" for what, count in counts.items() if count)
    if not changes:
        return f"{name} finds nothing to rewrite in {case.text}."
    text = f"{name} in {case.text}: {changes}."
    if shares:
        text += f" Timed alone, its operators go from {shares[0]:.2%} to {shares[1]:.2%} of the model's time."
    return text
