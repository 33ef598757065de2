"""Checks each load and store of an interpreted kernel against the memory of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from triton.runtime import interpreter

from benchmark.base.errors import WrongAccess
from benchmark.base.units import plural
from benchmark.base.worker.torch_private import pytree
from benchmark.models.worker.places import source_line, users_frame

# The builder's methods that touch memory, each with its verb and the places of its pointers and of its mask.
ACCESSES = {
    "create_masked_load": ("reads", 0, 1),
    "create_masked_store": ("writes", 0, 2),
    "create_atomic_rmw": ("updates", 1, 3),
    "create_atomic_cas": ("updates", 0, None),
}


class Extent(NamedTuple):
    """The storage of a kernel's argument."""

    name: str
    start: int
    end: int


@dataclass
class _Launch:
    extents: list[Extent]
    makes_pointers: bool = False  # from integers, which may point at any tensor


LAUNCH = _Launch([])


def kernel_line() -> str:
    frame = users_frame()
    return f"{frame.f_code.co_name} ({source_line(frame)})" if frame else "a kernel"


def tensors_in(names: list[str], args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
        for leaf in pytree.tree_leaves(argument):
            if isinstance(tensor := getattr(leaf, "base", leaf), Tensor):  # of a descriptor or a reinterpreted tensor
                yield name, tensor


def check(method: str, args: tuple[Any, ...]) -> None:
    """Raise WrongAccess unless all lanes that the mask lets through lie in one tensor."""
    verb, place, mask_place = ACCESSES[method]
    pointers = args[place]
    addresses = pointers.data.view(np.int64)
    if mask_place is not None:
        addresses = addresses[np.broadcast_to(args[mask_place].data.astype(bool), addresses.shape)]
    if not addresses.size:
        return
    width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    low, high = int(addresses.min()), int(addresses.max()) + width
    if LAUNCH.makes_pointers or any(one.start <= low and high <= one.end for one in LAUNCH.extents):
        return
    # Rarely, the lanes of one access are meant for several tensors. Those that run off a tensor's end pass through it.
    inside = [(addresses >= one.start) & (addresses + width <= one.end) for one in LAUNCH.extents]
    if np.logical_or.reduce(inside).all() and not any((addresses == one.end).any() for one in LAUNCH.extents):
        return
    first = int(addresses.flat[0])
    nearest = min(LAUNCH.extents, key=lambda one: max(one.start - first, first - one.end + 0.5, 0))
    beyond, side = (
        (high - nearest.end, "past the end") if high > nearest.end else (nearest.start - low, "before the start")
    )
    raise WrongAccess(f"{kernel_line()} {verb} {plural(beyond // width, 'element')} {side} of {nearest.name}")


def _checked(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(builder: Any, *args: Any, **kwargs: Any) -> Any:
        check(name, args)
        return method(builder, *args, **kwargs)

    return checked


@cache
def install(on_launch: Callable[[], None], on_pointer: Callable[[], None]) -> None:
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    to_host, to_pointer = executor._init_args_hst, builder.create_int_to_ptr

    def note_extents(self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_launch()
        args, kwargs = to_host(self, args, kwargs)
        storages = [(name, tensor.untyped_storage()) for name, tensor in tensors_in(self.arg_names, args, kwargs)]
        LAUNCH.extents = [Extent(name, one.data_ptr(), one.data_ptr() + one.nbytes()) for name, one in storages]
        LAUNCH.makes_pointers = False
        return args, kwargs

    def note_pointer(*args: Any) -> Any:
        on_pointer()
        LAUNCH.makes_pointers = True
        return to_pointer(*args)

    executor._init_args_hst, builder.create_int_to_ptr = note_extents, note_pointer
    for name in ACCESSES:
        setattr(builder, name, _checked(name, getattr(builder, name)))
