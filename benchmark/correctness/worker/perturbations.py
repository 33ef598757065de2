"""Other inputs and weights for a reference, which show what rounding can do to its answer."""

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

Alteration = Callable[[Tensor, int], Tensor]  # of a tensor, given its number. It may return the tensor itself.
Held = TypeVar("Held")

_PERTURBATION_STREAM = 307
_PERIOD = 262_147  # elements after which a nudge repeats; a prime
_TIE = 1e-12  # parts equal integers, and changes no other order
_STEPS = {"round", "floor", "ceil", "trunc", "fix", "frac", "eq", "ne", "lt", "le", "gt", "ge", "int", "long"}


def _with_memory(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        return convert(tensor.detach())
    return convert(memory_of(tensor)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _where_float64_is(tensor: Tensor) -> Tensor:
    """Return the tensor, on the CPU if its own device lacks float64, as MPS does."""
    return tensor if device_for(str(tensor.device)).has_float64 else _with_memory(tensor, Tensor.cpu)


def widened(tensor: Tensor, number: int) -> Tensor:
    tensor = _where_float64_is(tensor)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return _with_memory(tensor, lambda memory: memory.to(wide, copy=True)) if is_inexact(tensor) else tensor


def rounded_to(dtype: torch.dtype) -> Alteration:
    def alter(tensor: Tensor, number: int) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return _with_memory(tensor, lambda memory: memory.to(dtype, copy=True).to(tensor.dtype))

    return alter


class Perturbation(TorchFunctionMode):
    """Moves each element by about a rounding step: of its own dtype, or of `coarse` if that is larger.

    While it is entered, an operator with steps gets an input as it was. Nothing has rounded that, so `x.round()` has
    only one right answer.
    """

    def __init__(self, trial: int, sign: int, coarse: torch.dtype | None, moves_integers: bool) -> None:
        super().__init__()
        self._trial, self._sign, self._coarse, self._moves_integers = trial, sign, coarse, moves_integers
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor, number: int) -> Tensor:
        is_integer = not is_inexact(tensor)
        is_movable = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_movable or tensor.itemsize == 1 or (is_integer and not self._moves_integers):
            return tensor
        dtype = coarsest([torch.float32] if is_integer else [tensor.dtype, self._coarse])
        memory = memory_of(moved := duplicate(tensor))
        noise = values.noise(min(len(memory), _PERIOD), 0, _PERTURBATION_STREAM + 31 * self._trial + number)
        shares = (noise.double() - 0.5) * (2 * self._sign * perturbation_steps(dtype) * torch.finfo(dtype).eps)
        factors = (1 + shares).to(torch.float64 if dtype.to_real().itemsize > 4 else torch.float32)
        factors, shares = factors.to(memory.device), shares.to(torch.float32).to(memory.device)
        for part in memory.split(_PERIOD):
            if is_integer:
                part.add_((part * shares[: len(part)]).to(part.dtype))  # small ones stay as they are
            else:
                part.mul_(factors[: len(part)])
        if self._coarse is None:
            self._originals[id(moved)] = moved, tensor
        return moved

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (name[2:-2] if name.startswith("__") else name) in _STEPS:
            args = [self._originals.get(id(one), (one, one))[1] for one in args]
        return func(*args, **(kwargs or {}))


def parting_ties(trial: int, coarse: torch.dtype | None) -> Alteration:
    """Return what moves floats by a rounding step without rounding them again, and integers by next to nothing."""

    def alter(tensor: Tensor, number: int) -> Tensor:
        def moved(memory: Tensor) -> Tensor:
            noise = values.noise(len(memory), 0, _PERTURBATION_STREAM + 31 * trial + number).to(memory.device).double()
            if not is_inexact(tensor):
                return memory * (1 + noise * _TIE)
            return memory * (1 + (4 * noise - 2) * torch.finfo(coarsest([tensor.dtype, coarse])).eps)

        is_movable = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        return _with_memory(_where_float64_is(tensor), moved) if is_movable else tensor

    return alter


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def altered_tensors(held: Held, alter: Alteration | None) -> Held:
    numbers = itertools.count()
    return pytree.tree_map_only(Tensor, lambda one: alter(one, next(numbers)), held) if alter else held


def altered_copy(modules: Iterable[nn.Module], held: Held, alter: Alteration, first_number: int = 100) -> Held:
    """Return a deep copy of `held`, in which the weights of `modules` are altered."""
    copies, held = copy.deepcopy(([*modules], held))
    numbers = itertools.count(first_number)
    for module in copies:
        map_tensors_of_module(module, lambda tensor: alter(tensor, next(numbers)))
    return held
