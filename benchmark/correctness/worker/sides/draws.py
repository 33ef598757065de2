"""Sets the distribution of a random candidate's outputs against the reference's."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmark.correctness.worker.sides.runner import SideRunner, copies_of

_DRAWS, _ELEMENTS = 64, 8192
_UNLIKELY = 6  # standard errors
_SURELY_ROUNDING = 1e-3  # of a statistic
_MOST_MEAN_SQUARE = 3  # of the elements' own standard errors; it is about 1 for equal distributions


def draw(side: SideRunner, first_seed: int) -> Tensor:
    """A row for each call, with elements from all over its outputs."""
    rows = []
    for seed in range(first_seed, first_seed + _DRAWS):
        with side.restoring() as written:
            held = side.instance.inputs
            found = copies_of(side.call(seed=seed)) or copies_of([held[name] for name in written() if name in held])
        flat = torch.cat([(one.abs() if one.is_complex() else one).double().flatten() for one in found.values()])
        rows.append(flat[:: len(flat) // _ELEMENTS + 1].nan_to_num(0, 0, 0))
    return torch.stack(rows)


def _errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """Between the means of each column, in standard errors."""
    spread = ((ours.var(0) + theirs.var(0)) / _DRAWS).sqrt()
    gap = (ours.mean(0) - theirs.mean(0)).abs()
    return (gap / spread).where(gap > _SURELY_ROUNDING * ours.abs().mean(0), 0)


def difference(reference: SideRunner, theirs: Tensor) -> str | None:
    ours = draw(reference, reference.seed + 1 + _DRAWS)
    if ours.shape != theirs.shape or not ours.numel():
        return None  # its size is random too
    if ours.var(0).any() and not theirs.var(0).any():
        return "it gives the same output on every call, and the reference does not"
    statistics = {
        "mean": lambda rows: rows.mean(1),
        "mean square": lambda rows: rows.square().mean(1),
        "mean size": lambda rows: rows.abs().mean(1),
        "share of zeros": lambda rows: (rows == 0).double().mean(1),
        "change from call to call": lambda rows: (rows - rows.roll(1, 0)).abs().mean(1),
        "change from element to element": lambda rows: (
            (centred := rows - rows.mean(0)).sub(centred.roll(1, 1)).abs().mean(1)
        ),
    }
    for name, statistic in statistics.items():
        wanted, got = statistic(ours), statistic(theirs)
        if _errors(wanted, got) > _UNLIKELY * (2 if "change" in name else 1):  # those rows are not independent
            return f"over {_DRAWS} calls its {name} is {got.mean():.3g}, and the reference's {wanted.mean():.3g}"
    squares = _errors(ours, theirs).square().clamp(max=_UNLIKELY**2)
    if len(squares) >= _DRAWS and squares.mean() > _MOST_MEAN_SQUARE:
        return f"over {_DRAWS} calls its elements have other means than the reference's"
    return None
