"""Notices that a tensor has changed between operators, as it does when a native kernel updates it in place.

The dispatcher sees nothing of such a kernel, so its bytes and FLOPs cannot be counted. A sample of each storage is
taken after every operator that uses it, and is compared before the next one and at the end of the call.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from benchmark.base.worker import torch_private
from benchmark.calls.worker.outputs import tensors_in

_SAMPLED_BYTES = 1024  # of each storage; a kernel that is worth counting changes some of them


@contextlib.contextmanager
def refusing_outside_writes(inputs: Any) -> Iterator[None]:
    """Raise LookupError after the block if something other than an operator has changed a tensor in it.

    It watches the tensors in `inputs`, and any that an operator takes or returns.
    """
    samples = _Samples()
    samples.take(inputs)
    with samples:
        yield
    if samples.have_changed():
        raise LookupError("a tensor was changed outside the operators")


class _Samples(torch_private.EagerDispatchMode):
    """A dispatch mode that keeps a sample of each storage as the operators have left it. It keeps none alive."""

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._has_seen_change = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._has_seen_change |= any(map(self._has_changed, _storages_in((args, kwargs))))
        output = func(*args, **(kwargs or {}))
        self.take((args, kwargs, output))
        return output

    def take(self, value: Any) -> None:
        """Sample the storage of each tensor in a nested value."""
        for storage in _storages_in(value):
            self._by_storage[storage] = _sample_of(storage)

    def have_changed(self) -> bool:
        """Return whether any storage has differed from its sample, before an operator or now."""
        return self._has_seen_change or any(map(self._has_changed, list(self._by_storage)))

    def _has_changed(self, storage: UntypedStorage) -> bool:
        sample = self._by_storage.get(storage)
        return sample is not None and not torch.equal(sample, _sample_of(storage))


def _storages_in(value: Any) -> set[UntypedStorage]:
    """Return the storages of the plain dense tensors in a nested value."""
    tensors = (tensor for tensor in tensors_in(value) if type(tensor) in (Tensor, nn.Parameter))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and not tensor.is_meta}


def _sample_of(storage: UntypedStorage) -> Tensor:
    """Return a copy of evenly spaced bytes. Their distance is odd, so they fall on every byte of an element."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole[:: storage.nbytes() // _SAMPLED_BYTES | 1].clone()
