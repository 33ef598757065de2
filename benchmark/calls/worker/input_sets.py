"""Further sets of inputs for a call: with other values, or with weights of their own.

A loop that repeats one small input lets the CPU's branch predictor learn its values, and a loop that repeats one weight
keeps it in the cache. A real program does neither, so the timer can cycle through several sets.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from benchmark.calls.worker import inputs
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.process.worker.loading import TENSORS

# A branch predictor cannot learn more values than this, so a larger input stays as it is.
_MOST_LEARNT_ELEMENTS = 2**16
_CHANCE_DEVIATIONS = 4  # counts that differ by up to this many standard deviations may differ by chance

# Sides in one process share these too. Each entry is by the original tensor's id and the set's number.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()


def learnable_inputs(prepared: PreparedCall, turn: int) -> list[int]:
    """Return the numbers of the inputs that are small enough for a branch predictor to learn."""
    tensors = prepared.inputs[turn]
    dense = (number for number in prepared.timed_inputs() if tensors[number].layout == torch.strided)
    return [number for number in dense if 1 < tensors[number].numel() <= _MOST_LEARNT_ELEMENTS]


def with_other_values(prepared: PreparedCall, turn: int, variant: int) -> list[Tensor]:
    """Return the inputs of one call of the rotation, with other values of the same kind in the small ones."""
    tensors = list(prepared.inputs[turn])
    made = prepared.made_again(turn, variant)
    for number in learnable_inputs(prepared, turn):
        if number in made:
            other = made[number]
        elif prepared.specs[turn][number].values in TENSORS:
            other = _shuffled(tensors[number], variant)
        else:
            other = prepared.drawn_again(turn, number, variant)
        tensors[number] = _shared_like(tensors[number], other, "values", variant)
    # What the set-up made from one input must stay in step with it, whatever its size.
    if any(tensors[number] is not prepared.inputs[turn][number] for number in made):
        tensors = [made.get(number, tensor) for number, tensor in enumerate(tensors)]
    return tensors


def copied(prepared: PreparedCall, turn: int, tensors: list[Tensor]) -> list[Tensor]:
    """Return a set of inputs with copies in the place of the small ones, which no cache has seen in use."""
    small = learnable_inputs(prepared, turn)
    return [inputs.duplicate(tensor) if number in small else tensor for number, tensor in enumerate(tensors)]


def with_own_weights(tensors: list[Tensor], weights: tuple[int, ...], copy: int) -> list[Tensor]:
    """Return `tensors` with copy number `copy` of each weight among them."""
    return [
        _shared_like(tensor, inputs.duplicate(tensor), "weights", copy) if number in weights else tensor
        for number, tensor in enumerate(tensors)
    ]


def _shared_like(original: Tensor, other: Tensor, *key: Any) -> Tensor:
    """Return the tensor that another side has made from the same original, or else `other`."""
    known = _shared.get((id(original), *key))
    if known is not None and vars(known)["opperf_original"]() is original:  # an id can be used again
        return known
    if other is not original:
        vars(other)["opperf_original"] = weakref.ref(original)
        _shared[id(original), *key] = other
    return other


def _shuffled(tensor: Tensor, variant: int) -> Tensor:
    """Return a user's own values in another order, or the tensor itself if their order may mean something."""
    if tensor.is_complex() or 0 in tensor.stride():
        return tensor
    order = torch.randperm(tensor.numel(), generator=torch.Generator().manual_seed(variant))
    other = inputs.duplicate(tensor).copy_(tensor.flatten()[order].view(tensor.shape))
    is_symmetric = tensor.dim() > 1 and torch.equal(tensor, tensor.mT)
    is_sorted = torch.equal(tensor, tensor.flatten().sort()[0])
    looks_random = all(
        abs(before - after) <= _CHANCE_DEVIATIONS * math.sqrt(after / 2 + 1)
        for before, after in zip(_rises_and_ties(tensor), _rises_and_ties(other), strict=True)
    )
    if is_symmetric or is_sorted or not looks_random:
        return tensor
    return other


def _rises_and_ties(tensor: Tensor) -> list[int]:
    """Count the neighbours that rise and those that are equal, along each dimension."""
    steps = [tensor.cpu().double().diff(dim=dim) for dim in range(tensor.dim())]
    return [int(mask.sum()) for step in steps for mask in (step > 0, step == 0)]
