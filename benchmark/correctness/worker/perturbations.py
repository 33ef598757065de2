"""Alters a reference's inputs and weights, to show the judge what rounding can do to its answer.

`widened` gives the exact answer. `Perturbation` and `rounded_to` move the inputs as rounding would, and `breaking_ties`
shows which indices depend on the order of equal values.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmark.base.worker.torch_private import map_tensors_of_module, pytree
from benchmark.calls.worker import values
from benchmark.calls.worker.inputs import duplicate, memory_of
from benchmark.correctness.worker.distance import is_inexact
from benchmark.correctness.worker.tolerance import perturbation_steps
from benchmark.process.worker.devices import device_for

# Returns what to use in a tensor's place, which may be the tensor itself. Each tensor of a call comes with another
# number, and so gets other noise.
Alteration = Callable[[Tensor, int], Tensor]
Tree = TypeVar("Tree")

_NOISE_STREAM = 307  # sets these random numbers apart from those of the inputs
_NOISE_PERIOD = 262_147  # elements after which a perturbation repeats; a prime
_TIE_BREAKER = 1e-12  # a relative change that separates equal integers, and changes no other order
_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "fix", "frac", "eq", "ne", "lt", "le", "gt", "ge", "int", "long"}


def _convert_storage(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `convert` to the tensor's whole storage, and return a view of that with the same strides and offset."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return convert(tensor.detach())
    return convert(memory_of(tensor)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _on_device_with_float64(tensor: Tensor) -> Tensor:
    """Return the tensor, on the CPU if its own device lacks float64, as MPS does."""
    return tensor if device_for(str(tensor.device)).has_float64 else _convert_storage(tensor, Tensor.cpu)


def _is_movable(tensor: Tensor) -> bool:
    """Return whether the tensor's storage is a plain array of its values, so that each can be moved."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _noise(count: int, draw: int, number: int) -> Tensor:
    """Return random numbers between 0 and 1, which depend only on the draw and the tensor's number."""
    return values.noise(count, 0, _NOISE_STREAM + 31 * draw + number)


def widened(tensor: Tensor, number: int) -> Tensor:
    """Return a floating or complex tensor in double precision. This is an `Alteration`."""
    tensor = _on_device_with_float64(tensor)
    if not is_inexact(tensor):
        return tensor
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return _convert_storage(tensor, lambda memory: memory.to(wide, copy=True))


def rounded_to(dtype: torch.dtype) -> Alteration:
    """Return the alteration that rounds floating values to `dtype`, and stores them in their own dtype again."""

    def alter(tensor: Tensor, number: int) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return _convert_storage(tensor, lambda memory: memory.to(dtype, copy=True).to(tensor.dtype))

    return alter


class Perturbation(TorchFunctionMode):
    """An alteration that moves each element by a few rounding steps: of its dtype, or of `rounding` if that is coarser.

    Two of them with the same `draw` and opposite signs move each element in opposite directions.

    It is also a mode to run the reference in. A step function that is applied straight to an input then gets the input
    as it was. Nothing has rounded that, so `x.round()` has only one right answer.
    """

    def __init__(self, draw: int, sign: int, rounding: torch.dtype | None, moves_integers: bool) -> None:
        super().__init__()
        self._draw = draw
        self._sign = sign
        self._rounding = rounding
        self._moves_integers = moves_integers
        # By the id of a moved tensor: itself, so that the id is not used again, and its original.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor, number: int) -> Tensor:
        """Return a moved copy of the tensor. Integers move as far as a conversion to float32 could move them."""
        is_integer = not is_inexact(tensor)
        if not _is_movable(tensor) or tensor.itemsize == 1 or (is_integer and not self._moves_integers):
            return tensor
        dtype = torch.float32 if is_integer else coarsest([tensor.dtype, self._rounding])
        moved = duplicate(tensor)
        memory = memory_of(moved)
        noise = _noise(min(len(memory), _NOISE_PERIOD), self._draw, number)
        shares = (noise.double() - 0.5) * (2 * self._sign * perturbation_steps(dtype) * torch.finfo(dtype).eps)
        if is_integer:
            shares = shares.to(torch.float32).to(memory.device)
            for part in memory.split(_NOISE_PERIOD):
                part.add_((part * shares[: len(part)]).to(part.dtype))  # small ones stay as they are
        else:
            factors_dtype = torch.float64 if dtype.to_real().itemsize > 4 else torch.float32
            factors = (1 + shares).to(factors_dtype).to(memory.device)
            for part in memory.split(_NOISE_PERIOD):
                part.mul_(factors[: len(part)])
        if self._rounding is None:
            self._originals[id(moved)] = moved, tensor
        return moved

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith("__"):
            name = name[2:-2]
        if name in _STEP_FUNCTIONS:
            args = [self._originals[id(arg)][1] if id(arg) in self._originals else arg for arg in args]
        return func(*args, **(kwargs or {}))


def breaking_ties(draw: int, rounding: torch.dtype | None, is_thorough: bool = False) -> Alteration:
    """Return the alteration that makes equal values unequal, in float64 so that they are not rounded together again.

    Floats move by a rounding step or two, and integers by next to nothing. No factor separates zeros, infinities or
    NaNs. With `is_thorough`, they first become tiny or huge numbers that sort as they do.
    """

    def alter(tensor: Tensor, number: int) -> Tensor:
        def moved(memory: Tensor) -> Tensor:
            noise = _noise(len(memory), draw, number).to(memory.device).double()
            if is_thorough and not memory.is_complex():
                limits = torch.finfo(torch.float64)
                memory = memory.double().nan_to_num(limits.max / 2, limits.max / 4, -limits.max / 4)
                memory = memory.where(memory != 0, (1 + noise) * limits.smallest_normal)
            if not is_inexact(tensor):
                return memory * (1 + noise * _TIE_BREAKER)
            return memory * (1 + (4 * noise - 2) * torch.finfo(coarsest([tensor.dtype, rounding])).eps)

        return _convert_storage(_on_device_with_float64(tensor), moved) if _is_movable(tensor) else tensor

    return alter


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """Return the dtype with the largest rounding step. None is passed over."""
    return max((dtype for dtype in dtypes if dtype), key=lambda dtype: torch.finfo(dtype).eps)


def altered_tensors(tree: Tree, alter: Alteration | None) -> Tree:
    """Return nested lists, tuples and dictionaries with each tensor in them altered."""
    if alter is None:
        return tree
    numbers = itertools.count()
    return pytree.tree_map_only(Tensor, lambda tensor: alter(tensor, next(numbers)), tree)


def altered_copy(modules: Iterable[nn.Module], holder: Tree, alter: Alteration, first_number: int = 100) -> Tree:
    """Return a deep copy of `holder`, in which the weights of `modules` are altered.

    The weights are numbered from `first_number`, so that they get other noise than the inputs.
    """
    copies, holder = copy.deepcopy(([*modules], holder))
    numbers = itertools.count(first_number)
    for module in copies:
        map_tensors_of_module(module, lambda tensor: alter(tensor, next(numbers)))
    return holder
