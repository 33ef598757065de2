"""Changes a side's inputs and weights in place. Each change depends only on seeds, so both sides make the same."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from benchmark.calls.worker import values
from benchmark.calls.worker.borrowed import without_repeats
from benchmark.correctness.messages import Edit
from benchmark.correctness.worker.sides.instances import Instance

_WEIGHT_STREAM = 503  # sets these random numbers apart from those of the inputs
_SMALL_VARIANCE = 1e-4  # a factor for some running variances, since an epsilon shows only beside a small one
_SPREAD = 0.618  # of the elements lie between one edited place and the next: the golden ratio, which spreads them


def change_weights(weights: Mapping[str, Tensor], seed: int, draw: int) -> None:
    """Give the weights other values, since initial ones and zeros hide a scale or a bias that is never applied.

    Each is multiplied by 0.5 to 1.5, which keeps a variance positive. A weight of zeros gets -0.5 to 0.5. `draw` is 0
    before a side's first call, and counts its edits after that.
    """
    for name, weight in weights.items():
        stream = _WEIGHT_STREAM + zlib.crc32(name.encode()) + draw  # the same on a side that lacks another weight
        noise = values.noise(weight.numel(), seed, stream).to(weight).reshape(weight.shape)
        weight.copy_(weight * (0.5 + noise) if weight.any() else noise - 0.5)
        if draw and name.endswith("running_var"):
            weight.view(-1)[::4] *= _SMALL_VARIANCE


def plant_sentinel(tensor: Tensor, value: int) -> None:
    """Set every third element to a value that may have a special meaning, such as a loss's `ignore_index`."""
    tensor = _writable(tensor)
    tensor[torch.arange(tensor.numel()).reshape(tensor.shape) % 3 == 1] = value


def edit_inputs(instance: Instance, edit: Edit, place: int, shared: Collection[str] | None, draw: int) -> None:
    """Write new values to the inputs, or only to those in `shared`. `place` picks the input and the element."""
    fresh = instance.drawn_again(draw)
    names = sorted(
        name
        for name, tensor in instance.inputs.items()
        if name in fresh and tensor.layout == torch.strided and (shared is None or name in shared)
    )
    if edit in (Edit.ALL, Edit.ONE_INPUT):
        chosen = names if edit is Edit.ALL else names[place : place + 1]
        for name in chosen:
            _writable(instance.inputs[name]).copy_(_writable(fresh[name]))
    elif free := [name for name in names if name in instance.free and instance.inputs[name].dim()]:
        name = free[place % len(free)]
        _edit_elements(_writable(instance.inputs[name]), _writable(fresh[name]), edit, place)


def _edit_elements(tensor: Tensor, fresh: Tensor, edit: Edit, place: int) -> None:
    """Swap two elements, or move one to the further end of its domain, which the values of `fresh` show."""
    if not tensor.numel():
        return
    first, second = _spread_index(tensor, place + 1), _spread_index(tensor, place + 2)
    if edit is Edit.SWAP:
        tensor[first], tensor[second] = tensor[second].clone(), tensor[first].clone()
        return
    if fresh.is_floating_point() and fresh.itemsize == 1:  # float8 has no min and max
        fresh = fresh.float()
    low, high = (fresh[first], fresh[second]) if fresh.is_complex() else (fresh.min(), fresh.max())
    old = tensor[first].item()
    tensor[first] = low if abs(old - low.item()) > abs(old - high.item()) else high


def _writable(tensor: Tensor) -> Tensor:
    """Return a view that can be written to, even if the tensor is expanded."""
    return tensor.detach()[without_repeats(tensor)]


def _spread_index(tensor: Tensor, step: int) -> tuple[int, ...]:
    """Return the index of an element. Those of consecutive steps lie far apart."""
    position = int(step * _SPREAD % 1 * tensor.numel())
    index = []
    for size in reversed(tensor.shape):
        position, coordinate = divmod(position, size)
        index.append(coordinate)
    return tuple(reversed(index))
