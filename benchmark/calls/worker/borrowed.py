"""The caller's own tensors, under `isolate=False`: calls get them as they are, and they are restored afterwards."""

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
    """One of the caller's tensors, with a copy of its first values in `original`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.original = tensor.detach().clone()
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
        """Restore the tensor's values, and its version too, which a graph of the caller's checks in backward."""
        if self._can_be_shared:
            self._restore_values()
            torch_private.set_version(self._tensor, self._first_version)

    def _restore_values(self) -> None:
        """Give the tensor its first shape, strides and values again."""
        assert self._geometry is not None
        with torch.no_grad():
            if (self._tensor.shape, self._tensor.stride(), self._tensor.storage_offset()) != self._geometry:
                self._tensor.as_strided_(*self._geometry)
            distinct = without_repeats(self._tensor)
            self._tensor[distinct].copy_(self.original[distinct])


def tensors_held_by(objects: Iterable[Any]) -> list[Tensor]:
    """Return the tensors that a call may change through the caller's objects, so that they can be restored too.

    Those are the tensors inside the objects' lists and dictionaries, and the buffers of any module that is among the
    objects or that a function among them names.
    """
    tensors: dict[int, Tensor] = {}
    pending = [(value, True) for value in objects]
    seen = set()
    while pending:
        value, is_argument = pending.pop()
        if (id(value), is_argument) in seen:
            continue
        seen.add((id(value), is_argument))
        if isinstance(value, nn.Module):
            tensors |= {id(buffer): buffer for buffer in value.buffers() if not nn.parameter.is_lazy(buffer)}
        elif isinstance(value, Tensor) and is_argument and type(value) is Tensor and not value.is_nested:
            tensors[id(value)] = value
        elif isinstance(value, dict | list | tuple) and is_argument:
            items = value.values() if isinstance(value, dict) else value
            pending += [(item, True) for item in items]
        else:
            pending += [(item, False) for item in _named_by(value)]
    return [*tensors.values()]


def _named_by(function: Any) -> list[Any]:
    """Return the objects that a function can reach by name: its globals, closure, defaults and bound arguments."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    if not inspect.isfunction(function):
        return []
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [*named, *closure_values(function), *(function.__defaults__ or ())]
