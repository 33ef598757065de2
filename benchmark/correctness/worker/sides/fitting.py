"""Shrinks a problem's constants until it fits, by trying it on tensors that have no data."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import tree_tensors
from benchmark.correctness.messages import ProblemCase, ProblemSizes
from benchmark.correctness.worker.sides import problems

_FLOPS_AN_ELEMENT = 100  # take about as long as writing one
_WORTH_IT = 0.9  # of the cost, at most, after a step
_FLOORS = (16, 4, 2)  # no size goes below one of these while another can still be halved above it
_MOST_GROUPS = 4  # or halving the channels would leave one to a group


class _Counting(torch_private.EagerDispatchMode):
    cost = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        self.cost += 0 if func.is_view else sum(tensor.numel() for tensor in tree_tensors(result))
        if formula := flop_registry.get(func.overloadpacket):
            self.cost += formula(*args, **(kwargs or {}), out_val=result) / _FLOPS_AN_ELEMENT
        return result


def _cost(path: str, sizes: Mapping[str, Any], runs: bool) -> float:
    """In elements. Infinite for sizes that do not go together."""
    try:
        arguments, module = problems.blank(path, sizes)
        held = sum(tensor.numel() for tensor in tree_tensors([arguments, [*module.parameters()]]))
        if not runs:
            return held
        with torch.no_grad(), torch.device("meta"), _Counting() as counting:
            result = module(*arguments)
    except Exception:
        return math.inf
    return held + counting.cost if all(tensor.numel() for tensor in tree_tensors(result)) else math.inf


def _half(size: int) -> int:
    """An odd size was chosen to be awkward."""
    return size // 2 | size % 2


def _steps(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Names to halve: the largest by itself, with its equals, or with any other that it may be tied to."""
    for floor in _FLOORS:
        names = sorted((name for name, size in sizes.items() if size >= 2 * floor), key=lambda name: -sizes[name])
        for name in names:
            yield [name]
            if len(equals := [other for other in names if sizes[other] == sizes[name]]) > 1:
                yield equals
        yield from ([name, other] for place, name in enumerate(names) for other in names[place + 1 :])


def _input_shapes(path: str, sizes: Mapping[str, Any]) -> list[Any] | None:
    with contextlib.suppress(Exception):
        return [tensor.shape for tensor in tree_tensors(next(problems.blank(path, sizes)))]
    return None


def fit(case: ProblemCase, elements: int, pinned: Sequence[str]) -> ProblemSizes:
    path, given = case.name, dict(case.fixed)
    own = problems.constants(path, given)
    sizes = {name: size for name, size in own.items() if name not in pinned and name.partition("[")[0] not in pinned}
    runs = math.isfinite(_cost(path, given, runs=True))  # some operators need data
    cost = _cost(path, given, runs)
    for name in [name for name in sizes if "groups" in name] if elements < cost < math.inf else ():
        while sizes[name] > _MOST_GROUPS and _cost(path, given | sizes | {name: sizes[name] // 2}, runs) < math.inf:
            sizes[name] //= 2
    while elements < cost < math.inf:
        for names in _steps({name: size for name, size in sizes.items() if "groups" not in name}):
            smaller = sizes | {name: _half(sizes[name]) for name in names}
            if (less := _cost(path, given | smaller, runs)) < cost * _WORTH_IT:
                sizes, cost = smaller, less
                break
        else:
            break
    fitted = own | sizes
    shapes = _input_shapes(path, given | sizes)
    of_inputs = [name for name in own if _input_shapes(path, given | fitted | {name: fitted[name] + 1}) != shapes]
    return ProblemSizes(own, fitted, of_inputs, cost)
