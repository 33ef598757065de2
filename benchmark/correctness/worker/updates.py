"""Judges whether two training steps do the same: by what they return, and by how they move each weight.

The weights themselves would agree whatever a step did, since it moves them so little. And their changes cannot be
compared element by element: Adam scales a gradient that is only rounding noise up to a full step. So the reference
runs again from weights that are off by a few roundings, and a tensor's change must agree with the reference's within

    8 × the distance between those runs  +  0.1% of the change  +  the rounding of the weights themselves

where each is a sum of absolute values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.base.units import plural
from benchmark.process.messages import Difference

_NOISE_FACTOR = 8
_SHARE = 1e-3  # of a change; it allows for the few elements that cross a kink, such as ReLU's
_RATE_SHARE = 1e-11  # a cosine over a million steps moves a learning rate by about so much in its first two
_MOST_NOISE = 0.5  # of all changes together; beyond it, a step that does nothing would pass
_AVERAGE_SHARE = 0.5  # of a weight, by which its average may lie behind it; an optimizer's state is off by all of it
_SAMPLED = 256  # elements that show whether a tensor lies near a weight
_SUMMING_SHARE = 1e-12  # by which two sums of the same numbers may differ in float64


class Outcome(NamedTuple):
    """What some steps have done."""

    before: list[Tensor]  # the weights that they have moved or given a gradient, and then other tensors that have moved
    changes: list[Tensor]  # of each; its gradient, if the steps move no weight
    results: list[Tensor]  # that each step has returned
    rate_factors: Tensor  # the least and the largest by which a learning rate has changed; empty if there is none

    def flattened(self) -> list[Tensor]:
        """Return it as one list of tensors, as a subject's outputs are."""
        return [torch.tensor(len(self.before)), *self.before, *self.changes, *self.results, self.rate_factors]

    @classmethod
    def unflattened(cls, tensors: Sequence[Tensor]) -> Outcome:
        count = int(tensors[0])
        *rest, rate_factors = tensors[1:]
        return cls(rest[:count], rest[count : 2 * count], rest[2 * count :], rate_factors)


def are_identical(first: Outcome, second: Outcome) -> bool:
    """Return whether two outcomes agree exactly, which spares the perturbed runs."""
    a, b = first.flattened(), second.flattened()
    return _shapes(a) == _shapes(b) and not any(map(_distance, a, b))


def difference(reference: Outcome, perturbed: Sequence[Outcome], candidate: Outcome, epsilon: float) -> Difference:
    """Return how a candidate's steps differ from the reference's. `epsilon` is that of the coarsest dtype in use."""
    if sorted(_shapes(candidate.before)) != sorted(_shapes(reference.before)):
        counts = plural(len(reference.before), "tensor"), len(candidate.before)
        what = "weights, moving averages or statistics of norms"
        return Difference(None, f"the steps change different {what}: the first {counts[0]}, and the second {counts[1]}")
    order = _pair_up(reference, candidate)
    if order is None:
        return Difference(None, "the steps start from different weights; give both one model, or seed each alike")
    worst = total_noise = total_change = 0.0
    for number, (weight, change) in enumerate(zip(reference.before, reference.changes, strict=True)):
        other = candidate.changes[order[number]]
        noise = max(_distance(change, outcome.changes[number]) for outcome in perturbed)
        rounding = _epsilon(weight, candidate.before[order[number]]) * _size(weight * (change != 0))
        distance = _distance(change, other)
        if not distance <= _NOISE_FACTOR * noise + _SHARE * _size(change) + 2 * rounding:
            amount = f"{distance / _size(change):.2%} of its change" if _size(change) else "though it should stay"
            problem = f"the steps change a weight or buffer of shape {list(weight.shape)} differently, by {amount}"
            return Difference(_largest_error(change, other), problem)
        worst = max(worst, _largest_error(change, other))
        total_noise += _NOISE_FACTOR * noise
        total_change += _size(change)
    factors = reference.rate_factors, candidate.rate_factors
    if all(map(len, factors)) and not torch.allclose(*factors, rtol=_RATE_SHARE, atol=0):
        return Difference(
            worst, "the steps change their learning rates differently, as if one did not step its scheduler"
        )
    returns_alike = _shapes(reference.results) == _shapes(candidate.results)
    if not returns_alike and not total_change:  # beside an equal update, one may also return its accuracy
        return Difference(None, "the steps return tensors of different shapes")
    if returns_alike:
        for number, (result, other) in enumerate(zip(reference.results, candidate.results, strict=True)):
            noise = max(_distance(result, outcome.results[number]) for outcome in perturbed)
            if not _distance(result, other) <= _NOISE_FACTOR * noise + max(_SHARE, epsilon) * _size(result):
                error = _largest_error(result, other)
                return Difference(error, f"what the steps return differs, by up to {error:.3g}")
    if total_noise > _MOST_NOISE * total_change and worst:
        return Difference(worst, "rounding alone changes the first step too much to compare it; pass --no-check")
    return Difference(worst, None)


def ids_of_averages(tensors: Sequence[Tensor], containers: Sequence[Any], weights: Sequence[Tensor]) -> set[int]:
    """Return the ids of those tensors that have the shape of a weight and about its values, as its average does.

    The average of a bias of zeros looks like a fresh optimizer's state. It counts if its container has other averages.
    """
    samples_by_shape = defaultdict(list)
    for weight in weights:
        if weight.numel() > 1:  # a single number may lie near any other
            samples_by_shape[weight.shape].append(_sample_of(weight))

    def is_near(tensor: Tensor) -> bool:
        samples = samples_by_shape[tensor.shape]
        return any(_distance(_sample_of(tensor), sample) <= _AVERAGE_SHARE * _size(sample) for sample in samples)

    near = {id(tensor): tensor for tensor in tensors if is_near(tensor)}
    certain = {key for key, tensor in near.items() if tensor.any()}
    groups = ({*map(id, items.values() if isinstance(items, dict) else items)} for items in containers)
    return certain.union(*(group & near.keys() for group in groups if group & certain))


def _sample_of(tensor: Tensor) -> Tensor:
    """Return a copy of a few evenly spaced elements."""
    return tensor.detach().take(torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLED + 1, device=tensor.device))


def _pair_up(reference: Outcome, candidate: Outcome) -> list[int] | None:
    """Return the candidate's weight for each of the reference's, or None if one lacks.

    That is the one with its values. Of several such, as fresh norms have, it is the one that changes most like it.
    """
    sizes = {number: _size(other) for number, other in enumerate(candidate.before)}  # of those not yet paired
    order = []
    for weight, change in zip(reference.before, reference.changes, strict=True):
        size = _size(weight)
        alike = []
        for number, other_size in sizes.items():
            other = candidate.before[number]
            limit = _epsilon(weight, other) * size
            may_agree = other.shape == weight.shape and abs(other_size - size) <= limit + _SUMMING_SHARE * size
            if may_agree and _distance(weight, other) <= limit:
                alike.append(number)
        if not alike:
            return None
        distances = [_distance(change, candidate.changes[number]) for number in alike]
        order.append(alike[distances.index(min(distances))])
        del sizes[order[-1]]
    return order


def _shapes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _epsilon(*tensors: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps for tensor in tensors)


def _precise(tensor: Tensor) -> Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _size(tensor: Tensor) -> float:
    return float(_precise(tensor).abs().sum())


def _distance(first: Tensor, second: Tensor) -> float:
    return _size(_precise(first) - _precise(second))


def _largest_error(first: Tensor, second: Tensor) -> float:
    return float((_precise(first) - _precise(second)).abs().max()) if first.numel() else 0.0
