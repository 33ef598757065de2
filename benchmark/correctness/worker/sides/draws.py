"""Compares the distribution of a random candidate's outputs with the reference's.

Each side is called under 64 seeds of its own. For a few statistics of one call's outputs, such as their mean or their
share of zeros, the two sides' averages over the calls must lie within six standard errors of each other. A dropout
that forgets to scale has another mean size, and one that keeps its mask does not change from call to call.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmark.correctness.worker.sides.inspection import copy_outputs
from benchmark.correctness.worker.sides.runner import SideRunner

_CALLS = 64
_MOST_ELEMENTS = 8192  # are kept of each call
_MOST_STANDARD_ERRORS = 6
_ROUNDING_SHARE = 1e-3  # of a statistic: a smaller gap is put down to rounding, however significant it is
_MOST_MEAN_SQUARE = 3  # of the elements' own gaps, in standard errors; it is about 1 for equal distributions


def _change_between_elements(rows: Tensor) -> Tensor:
    """Return, for each call, how far the random parts of neighbouring elements lie apart."""
    centred = rows - rows.mean(0)
    return (centred - centred.roll(1, 1)).abs().mean(1)


# Each takes a row for each call, and gives a number for each call.
_STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda rows: rows.mean(1),
    "mean square": lambda rows: rows.square().mean(1),
    "mean size": lambda rows: rows.abs().mean(1),
    "share of zeros": lambda rows: (rows == 0).double().mean(1),
    "change from call to call": lambda rows: (rows - rows.roll(1, 0)).abs().mean(1),
    "change from element to element": _change_between_elements,
}


def draw_as_candidate(side: SideRunner) -> Tensor:
    """Return a row of outputs for each of many calls, under other seeds than the reference will use."""
    return _draw(side, side.seed + 1)


def _draw(side: SideRunner, first_seed: int) -> Tensor:
    """Return a row for each call, with elements from all over its outputs, or else over the inputs it writes to."""
    rows = []
    inputs = side.instance.inputs
    for seed in range(first_seed, first_seed + _CALLS):
        with side.restoring() as changed:
            tensors = copy_outputs(side.call(seed=seed))
            if not tensors:
                tensors = copy_outputs([inputs[name] for name in changed() if name in inputs])
        real = [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors.values()]
        flat = torch.cat([tensor.double().flatten() for tensor in real])
        rows.append(flat[:: len(flat) // _MOST_ELEMENTS + 1].nan_to_num(0, 0, 0))
    return torch.stack(rows)


def _gaps(reference: Tensor, candidate: Tensor) -> Tensor:
    """Return the gap between the two sides' means of each column, in standard errors."""
    standard_error = ((reference.var(0) + candidate.var(0)) / _CALLS).sqrt()
    gap = (reference.mean(0) - candidate.mean(0)).abs()
    return (gap / standard_error).where(gap > _ROUNDING_SHARE * reference.abs().mean(0), 0)


def judge_draws(side: SideRunner, candidate: Tensor) -> str | None:
    """Draw from a side as the reference, and return how the distribution of a candidate's draws differs."""
    reference = _draw(side, side.seed + 1 + _CALLS)
    if reference.shape != candidate.shape or not reference.numel():
        return None  # its size is random too
    if reference.var(0).any() and not candidate.var(0).any():
        return "it gives the same output on every call, and the reference does not"
    for name, statistic in _STATISTICS.items():
        expected, actual = statistic(reference), statistic(candidate)
        # Changes are not independent from one call to the next, so their standard error is too small.
        limit = 2 * _MOST_STANDARD_ERRORS if name.startswith("change") else _MOST_STANDARD_ERRORS
        if _gaps(expected, actual) > limit:
            return f"over {_CALLS} calls its {name} is {actual.mean():.3g}, and the reference's {expected.mean():.3g}"
    squares = _gaps(reference, candidate).square().clamp(max=_MOST_STANDARD_ERRORS**2)
    if len(squares) >= _CALLS and squares.mean() > _MOST_MEAN_SQUARE:
        return f"over {_CALLS} calls its elements have other means than the reference's"
    return None
