"""The times of a training loop's steps, and which of them are ordinary ones."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A step that other work than loading makes this many times as long as usual holds more, such as an evaluation.
_UNUSUAL_FACTOR = 1.5


class StepTime(NamedTuple):
    """The time of one step, without the profiler."""

    wall_us: float
    loading_us: float = 0.0  # the part of it that was spent in a `DataLoader`
    starts_loader: bool = False  # a loop over a `DataLoader` began in it, as between two epochs
    optimizer_us: float = 0.0  # the part of it that the host spent in optimizers' steps, without their closures


def ordinary(steps: Sequence[StepTime]) -> list[StepTime]:
    """Return the steps that hold no change of epoch, evaluation or checkpoint. What every step does is ordinary.

    A long wait for data is ordinary too: workers deliver their batches in bursts, and a data set may read a shard at a
    time. The work after such a wait is slower, since the caches have gone cold. So extra work is measured against the
    usual work plus the waiting. A step with a long wait that still works too long stays, with only the usual work.
    """
    within_epochs = [step for step in steps if not step.starts_loader] or steps
    usual_us = statistics.median_low(step.wall_us - step.loading_us for step in within_epochs)
    usual_optimizer_us = statistics.median_low(step.optimizer_us for step in within_epochs)
    mean_wait_us = statistics.fmean(step.loading_us for step in within_epochs)
    kept = []
    for step in within_epochs:
        extra_us = step.wall_us - step.loading_us - usual_us
        if extra_us <= (_UNUSUAL_FACTOR - 1) * (max(usual_us, 0) + max(step.loading_us, mean_wait_us)):
            kept.append(step)
        elif step.loading_us > _UNUSUAL_FACTOR * mean_wait_us:
            kept.append(step._replace(wall_us=step.wall_us - extra_us, optimizer_us=usual_optimizer_us))
    return kept


def typical_us(steps: Sequence[StepTime]) -> float:
    """Return the mean time of the ordinary steps."""
    return statistics.fmean(step.wall_us for step in ordinary(steps))
