"""A tensor of the caller's own, which calls get as it is, and which is given back as it was."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmark import torch_private

_MOST_STORAGE_FACTOR = 4  # a smaller part of a storage is copied, since guards write to whole storages


class Lent:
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
            distinct = tuple(slice(1 if step == 0 else None) for step in self._tensor.stride())
            self._tensor[distinct].copy_(self.original[distinct])
