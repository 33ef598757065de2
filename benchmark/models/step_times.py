"""The times of a training loop's steps, and which of them are ordinary ones."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A step that works this many times as long as the median one has done something else too, such as an evaluation.
_UNUSUAL_FACTOR = 1.5


class StepTime(NamedTuple):
    """The time of one step, without the profiler."""

    wall_us: float
    loading_us: float = 0.0  # the part of it that was spent in a `DataLoader`
    starts_loader: bool = False  # a loop over a `DataLoader` began in it, as between two epochs


def ordinary(steps: Sequence[StepTime]) -> list[StepTime]:
    """Return the steps that hold no change of epoch, evaluation or checkpoint. What every step does is ordinary.

    A long wait for data is ordinary too: several workers deliver their batches in bursts.
    """
    within_epochs = [step for step in steps if not step.starts_loader] or steps
    usual_us = statistics.median_low(step.wall_us - step.loading_us for step in within_epochs)
    return [step for step in within_epochs if step.wall_us - step.loading_us <= _UNUSUAL_FACTOR * max(usual_us, 0)]


def typical_us(steps: Sequence[StepTime]) -> float:
    """Return the mean time of the ordinary steps."""
    return statistics.fmean(step.wall_us for step in ordinary(steps))
