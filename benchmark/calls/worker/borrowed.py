"""The caller's own tensors, under `isolate=False`: calls get them as they are, and they are restored afterwards."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmark.base.worker import torch_private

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
        self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset()) if storage is not None else None
        self._first_version = self._present_version()
        self._had_history = tensor.grad_fn is not None

    def itself(self) -> Tensor | None:
        """Return the caller's tensor with its first values, or None if a copy has to stand for it."""
        if self._can_be_shared and torch_private.version_of(self._tensor) != self._first_version:
            self._restore_values()
        return self._tensor if self._can_be_shared else None

    def give_back(self) -> None:
        """Restore the tensor's values, and its version too, which a graph of the caller's checks in backward."""
        if self._can_be_shared:
            self.undo_writes(with_version=True)

    def has_changed(self, with_version: bool) -> bool:
        """Return whether a dense tensor's shape or any bit of its values is not what it was, or else its version."""
        if with_version and self._present_version() != self._first_version:
            return True
        now, before = (
            tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            for tensor in (self._tensor, self.original)
        )
        if self._tensor.shape != self.original.shape or now.dtype != before.dtype:
            return True
        return not torch.equal(*(flat.as_strided(flat.shape, [1]).view(torch.uint8) for flat in (now, before)))

    def _present_version(self) -> int:
        return 0 if self._tensor.is_inference() else torch_private.version_of(self._tensor)

    def undo_writes(self, with_version: bool) -> None:
        """Restore a dense tensor's values, and its lack of a history.

        Without `with_version` the version stays as it is now, so that a graph which the last call recorded can be run.
        """
        tensor = self._tensor
        version = self._first_version if with_version else self._present_version()
        if tensor.grad_fn is not None and not self._had_history and not torch_private.is_view(tensor):
            tensor.detach_()
        self._restore_values()
        if not tensor.is_inference():
            torch_private.set_version(tensor, version)

    def _restore_values(self) -> None:
        """Give the tensor its first shape, strides and values again."""
        assert self._geometry is not None
        with torch.inference_mode(self._tensor.is_inference()), torch.no_grad():
            if (self._tensor.shape, self._tensor.stride(), self._tensor.storage_offset()) != self._geometry:
                self._tensor.as_strided_(*self._geometry)
            distinct = without_repeats(self._tensor)
            self._tensor[distinct].copy_(self.original[distinct])
