"""Finds the inputs that a call changes, and restores them outside the timing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmark.base.worker.torch_private import pytree, version_of
from benchmark.calls.worker.inputs import duplicate, memory_of
from benchmark.calls.worker.program import Frame

# A quick in-place call is timed in a burst over several copies of its inputs, few enough to stay in a core's cache.
_MOST_COPIES = 32
_COPIES_BYTES = 2**15
_SAMPLED_ELEMENTS = 257  # of each input, compared before and after a call


class MutationWatch:
    """Remembers tensors as they are now, to tell later which have changed.

    It keeps a sample of their values too, since version counters alone miss batch_norm's running statistics.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._before = [(tensor, version_of(tensor), geometry_of(tensor), _sample(tensor)) for tensor in tensors]

    def mutated(self) -> tuple[int, ...]:
        """Return the numbers of the tensors that have changed in any way."""
        return tuple(
            number
            for number, (tensor, version, geometry, sample) in enumerate(self._before)
            if (version_of(tensor), geometry_of(tensor)) != (version, geometry)
            or not torch.equal(_sample(tensor), sample)
        )

    def reshaped(self) -> bool:
        """Return whether any tensor's shape, strides or storage size has changed."""
        return any(geometry_of(tensor) != geometry for tensor, _, geometry, _ in self._before)


class ListWatch:
    """Remembers what the lists and dictionaries among a call's arguments hold, to tell later if that has changed."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._before = pytree.tree_leaves(frame)

    def changed(self) -> bool:
        """Return whether an item has been added, removed or replaced."""
        return [*map(id, pytree.tree_leaves(self._frame))] != [*map(id, self._before)]


def geometry_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a tensor's shape and, if it is dense, its strides, offset and storage size."""
    if tensor.layout != torch.strided:
        return (tensor.shape,)
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _sample(tensor: Tensor) -> Tensor:
    """Return the bytes of some evenly spaced elements. As bytes, a NaN equals itself."""
    if tensor.layout != torch.strided or not tensor.numel():
        return torch.empty(0)
    flat = memory_of(tensor)
    sample = flat[:: max(flat.numel() // _SAMPLED_ELEMENTS, 1)].cpu()
    return torch.empty(sample.shape, dtype=sample.dtype).copy_(sample).view(torch.uint8)


class Copies:
    """Frames for the timed loop, in which each input that the call mutates is a copy that can be restored."""

    def __init__(
        self,
        inputs: Sequence[Sequence[Tensor]],
        mutated: Sequence[int],
        bind: Callable[[int, list[Tensor]], Frame],
        *,
        single: bool,
        renew: bool,
    ) -> None:
        """Make the frames.

        `inputs` has one list for each call of a rotation, and `bind` makes a frame of such a list. `single` asks for
        one frame a call. `renew` makes new tensors on each restore, for calls that change more than the values: a
        shape, or the history that autograd keeps.
        """
        originals = [tensors[number] for tensors in inputs for number in mutated]
        self._renew = renew or any(tensor.layout != torch.strided for tensor in originals)
        size = sum(tensor.numel() * tensor.element_size() for tensor in originals)
        self._copies = 1
        if mutated and not single:
            self._copies = min(max(_COPIES_BYTES // max(size, 1), 1), _MOST_COPIES)
        self._inputs = inputs
        self._mutated = mutated
        self._bind = bind
        self.frames: list[Frame] = []
        self.make()

    def make(self) -> None:
        """Fill `frames` anew, with new copies of the mutated inputs."""
        self.frames.clear()
        self.tensors: list[list[Tensor]] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for turn, originals in [*enumerate(self._inputs)] * self._copies:
            tensors = list(originals)
            for number in self._mutated:
                tensors[number] = duplicate(originals[number])
                if not self._renew:
                    self._pairs.append((memory_of(tensors[number]), memory_of(originals[number])))
            self.tensors.append(tensors)
            self.frames.append(self._bind(turn, tensors))

    def restore(self) -> None:
        """Undo what the calls have done to the copies."""
        if self._renew:
            self.make()
        for copy, original in self._pairs:
            copy.copy_(original)
