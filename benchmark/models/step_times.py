"""The times of a training loop's steps, and which of them are ordinary ones."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A step that other work than loading makes this many times as long as usual holds more, such as an evaluation.
_UNUSUAL_FACTOR = 1.5
_LEAST_FOR_QUARTILES = 8


class StepTime(NamedTuple):
    """The time of one step, without the profiler."""

    wall_us: float
    loading_us: float = 0.0  # the part of it that was spent in a `DataLoader`
    starts_loader: bool = False  # a loop over a `DataLoader` began in it, as between two epochs
    optimizer_us: float = 0.0  # the part of it that the host spent in optimizers' steps, without their closures
    page_faults: int = 0


def ordinary(steps: Sequence[StepTime]) -> list[StepTime]:
    """Return the steps that hold no change of epoch, evaluation or checkpoint. What every step does is ordinary.

    A long wait for data is ordinary too: workers deliver their batches in bursts, and a data set may read a shard at a
    time. The work after such a wait is slower, since the caches have gone cold. So extra work is measured against the
    usual work plus the waiting. A step with a long wait that still works too long stays, with only the usual work.

    Where the work varies anyway, as with batches of different lengths, only a step far beyond that spread is left out.
    """
    within_epochs = [step for step in steps if not step.starts_loader] or steps
    works_us = [step.wall_us - step.loading_us for step in within_epochs]
    usual_us = statistics.median_low(works_us)
    spread_us = _far_fence(works_us) - usual_us if len(works_us) >= _LEAST_FOR_QUARTILES else 0.0
    usual_optimizer_us = statistics.median_low(step.optimizer_us for step in within_epochs)
    mean_wait_us = statistics.fmean(step.loading_us for step in within_epochs)
    kept = []
    for step in within_epochs:
        extra_us = step.wall_us - step.loading_us - usual_us
        allowed_us = (_UNUSUAL_FACTOR - 1) * (max(usual_us, 0) + max(step.loading_us, mean_wait_us))
        if extra_us <= max(allowed_us, spread_us):
            kept.append(step)
        elif step.loading_us > _UNUSUAL_FACTOR * mean_wait_us:
            kept.append(step._replace(wall_us=step.wall_us - extra_us, optimizer_us=usual_optimizer_us))
    return kept


def _far_fence(times: Sequence[float]) -> float:
    """Return the time above which Tukey's rule sees an outlier: on a log scale, two interquartile ranges above Q3."""
    low, _, high = statistics.quantiles(times, method="inclusive")
    return high * (high / low) ** 2 if low > 0 else high


def typical_us(steps: Sequence[StepTime]) -> float:
    """Return the mean time of the ordinary steps."""
    return statistics.fmean(step.wall_us for step in ordinary(steps))
