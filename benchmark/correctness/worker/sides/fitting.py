"""Shrinks a problem's constants until it fits, by trying it on tensors that have no data.

The *cost* of a problem is the number of elements that one call holds and makes, with 100 FLOPs counting as one more.
The largest constant is halved, again and again, until the cost is low enough. Where that breaks the problem or saves
little, as when two sizes must stay equal, constants are halved together.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import tree_tensors
from benchmark.correctness.messages import ProblemCase, ProblemSizes
from benchmark.correctness.worker.sides import problems

_FLOPS_PER_ELEMENT = 100  # take about as long as writing one
_WORTHWHILE_SHARE = 0.9  # a step is taken only if it leaves less than this share of the cost
_FLOORS = (16, 4, 2)  # no size goes below one of these while another can still be halved above it
_MOST_GROUPS = 4  # of a convolution or a norm; with more, halving the channels would leave one to a group


class _CostCounter(torch_private.EagerDispatchMode):
    """Adds up the elements that operators make, and their FLOPs."""

    cost = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.cost += sum(tensor.numel() for tensor in tree_tensors(result))
        if count_flops := flop_registry.get(func.overloadpacket):
            self.cost += count_flops(*args, **(kwargs or {}), out_val=result) / _FLOPS_PER_ELEMENT
        return result


def _cost(path: str, constants: Mapping[str, Any], calls_model: bool) -> float:
    """Return a problem's cost with these constants. It is infinite if they do not go together, or empty an output.

    Without `calls_model`, only the inputs and parameters count.
    """
    try:
        names = problems.run_file(path, constants)
        arguments = problems.meta_arguments(names)
        module = problems.meta_module(names)
        held = sum(tensor.numel() for tensor in tree_tensors([arguments, [*module.parameters()]]))
        if not calls_model:
            return held
        with torch.no_grad(), torch.device("meta"), _CostCounter() as counter:
            result = module(*arguments)
    except Exception:
        return math.inf
    return held + counter.cost if all(tensor.numel() for tensor in tree_tensors(result)) else math.inf


def _half(size: int) -> int:
    """Return half of a size. An odd one was chosen to be awkward, and stays odd."""
    return size // 2 | size % 2


def _names_to_halve(sizes: Mapping[str, int]) -> Iterator[Sequence[str]]:
    """Yield steps to try, best first: the largest by itself, with its equals, or with any other it may be tied to."""
    for floor in _FLOORS:
        names = sorted((name for name, size in sizes.items() if size >= 2 * floor), key=lambda name: -sizes[name])
        for name in names:
            yield [name]
            equals = [other for other in names if sizes[other] == sizes[name]]
            if len(equals) > 1:
                yield equals
        yield from itertools.combinations(names, 2)


def _input_shapes(path: str, constants: Mapping[str, Any]) -> list[Any] | None:
    """Return the shapes of a problem's inputs with these constants, or None if it cannot make them."""
    with contextlib.suppress(Exception):
        return [tensor.shape for tensor in tree_tensors(problems.meta_arguments(problems.run_file(path, constants)))]
    return None


def fit(case: ProblemCase, elements: int, pinned: Sequence[str]) -> ProblemSizes:
    """Shrink a problem's constants, except the pinned ones, until its cost is at most `elements` or nothing helps."""
    path, given = case.name, dict(case.fixed)
    original = problems.integer_constants(path, given)
    # To pin a tuple is to pin each of its items.
    free = {name: size for name, size in original.items() if name not in pinned and name.split("[")[0] not in pinned}
    sizes, cost = _shrink(path, given, free, elements)
    fitted = original | sizes
    shapes = _input_shapes(path, given | sizes)
    of_inputs = [name for name in original if _input_shapes(path, given | fitted | {name: fitted[name] + 1}) != shapes]
    return ProblemSizes(original, fitted, of_inputs, cost)


def _shrink(path: str, given: dict[str, Any], free: Mapping[str, int], elements: int) -> tuple[dict[str, int], float]:
    """Return the free constants after shrinking, and the problem's cost with them."""
    calls_model = math.isfinite(_cost(path, given, calls_model=True))  # some operators need data

    def cost_with(changed: dict[str, int]) -> float:
        return _cost(path, given | changed, calls_model)

    sizes = dict(free)
    cost = cost_with({})
    group_counts = [name for name in sizes if "groups" in name]
    if elements < cost < math.inf:
        for name in group_counts:
            while sizes[name] > _MOST_GROUPS and cost_with(sizes | {name: sizes[name] // 2}) < math.inf:
                sizes[name] //= 2
    while elements < cost < math.inf:
        for names in _names_to_halve({name: size for name, size in sizes.items() if name not in group_counts}):
            smaller = sizes | {name: _half(sizes[name]) for name in names}
            smaller_cost = cost_with(smaller)
            if smaller_cost < cost * _WORTHWHILE_SHARE:
                sizes, cost = smaller, smaller_cost
                break
        else:
            break  # no step is worth taking
    return sizes, cost
