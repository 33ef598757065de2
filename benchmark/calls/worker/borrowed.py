"""A tensor of the caller's own, which calls get as it is, and which is given back as it was."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.worker import torch_private
from benchmark.process.module_state import closure_values

_MOST_STORAGE_FACTOR = 4  # a smaller part of a storage is copied, since guards write to whole storages


def without_repeats(tensor: Tensor) -> tuple[slice, ...]:
    """Return the index that leaves out an expanded tensor's repeats. Torch refuses to write to a tensor with those."""
    return tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())


class BorrowedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.original = tensor, tensor.detach().clone()
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        # A storage that torch did not allocate may be mapped read-only.
        self._can_be_shared = (
            storage is not None
            and storage.resizable()
            and storage.nbytes() <= _MOST_STORAGE_FACTOR * max(tensor.nbytes, 1)
            and not tensor.is_inference()
        )
        self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset()) if self._can_be_shared else None
        self._first_version = torch_private.version_of(tensor) if self._can_be_shared else 0

    def itself(self) -> Tensor | None:
        """Return the caller's tensor with its first values, or None if a copy has to stand for it."""
        if self._can_be_shared and torch_private.version_of(self._tensor) != self._first_version:
            self._restore_values()
        return self._tensor if self._can_be_shared else None

    def give_back(self) -> None:
        """Restore its values, and its version too, which a graph of the caller's checks in backward."""
        if self._can_be_shared:
            self._restore_values()
            torch_private.set_version(self._tensor, self._first_version)

    def _restore_values(self) -> None:
        assert self._geometry is not None
        with torch.no_grad():
            if (self._tensor.shape, self._tensor.stride(), self._tensor.storage_offset()) != self._geometry:
                self._tensor.as_strided_(*self._geometry)
            distinct = without_repeats(self._tensor)
            self._tensor[distinct].copy_(self.original[distinct])


def tensors_held_by(lent: Iterable[Any]) -> list[Tensor]:
    """Return the tensors inside lent arguments, and the buffers of modules that are lent or that a function names."""
    found: dict[int, Tensor] = {}
    pending, seen = [(one, True) for one in lent], set()
    while pending:
        one, is_argument = pending.pop()
        if (id(one), is_argument) in seen:
            continue
        seen.add((id(one), is_argument))
        if isinstance(one, nn.Module):
            found |= {id(buffer): buffer for buffer in one.buffers() if not nn.parameter.is_lazy(buffer)}
        elif isinstance(one, Tensor) and is_argument and type(one) is Tensor and not one.is_nested:
            found[id(one)] = one
        elif isinstance(one, dict | list | tuple) and is_argument:
            pending += [(item, True) for item in (one.values() if isinstance(one, dict) else one)]
        else:
            pending += [(item, False) for item in _named_by(one)]
    return [*found.values()]


def _named_by(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    if not inspect.isfunction(function):
        return []
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [*named, *closure_values(function), *(function.__defaults__ or ())]
