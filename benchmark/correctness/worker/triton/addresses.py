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


class Access(NamedTuple):
    """A method of the interpreter that touches memory: its verb in messages, and the positions of two arguments."""

    verb: str
    pointers: int
    mask: int | None


ACCESSES = {
    "create_masked_load": Access("reads", pointers=0, mask=1),
    "create_masked_store": Access("writes", pointers=0, mask=2),
    "create_atomic_rmw": Access("updates", pointers=1, mask=3),
    "create_atomic_cas": Access("updates", pointers=0, mask=None),
}


class Extent(NamedTuple):
    """The addresses of the storage behind a kernel's argument. `end` is the first beyond it."""

    name: str
    start: int
    end: int


@dataclass
class _Launch:
    """What is known of the memory that the running kernel may touch."""

    extents: list[Extent]
    makes_pointers: bool = False  # from integers, which may point at any tensor


LAUNCH = _Launch([])


def kernel_line() -> str:
    """Return the name of the running kernel, with its file and the line that it is at."""
    frame = users_frame()
    return f"{frame.f_code.co_name} ({source_line(frame)})" if frame else "a kernel"


def _tensor_arguments(names: list[str], args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor among a kernel's arguments, with its parameter's name."""
    for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
        for leaf in pytree.tree_leaves(argument):
            tensor = getattr(leaf, "base", leaf)  # of a descriptor or a reinterpreted tensor
            if isinstance(tensor, Tensor):
                yield name, tensor


def check(method: str, args: tuple[Any, ...]) -> None:
    """Raise WrongAccess unless all lanes that the mask lets through lie in the kernel's tensors.

    `method` is a key of `ACCESSES`, and `args` are its arguments.
    """
    access = ACCESSES[method]
    pointers = args[access.pointers]
    addresses = pointers.data.view(np.int64)
    if access.mask is not None:
        addresses = addresses[np.broadcast_to(args[access.mask].data.astype(bool), addresses.shape)]
    if not addresses.size or LAUNCH.makes_pointers:
        return
    width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    if not _is_in_bounds(addresses, width):
        raise WrongAccess(f"{kernel_line()} {access.verb} {_describe_overrun(addresses, width)}")


def _is_in_bounds(addresses: Any, width: int) -> bool:
    """Return whether elements of `width` bytes at these addresses all lie inside the launch's tensors."""
    low, high = int(addresses.min()), int(addresses.max()) + width
    if any(extent.start <= low and high <= extent.end for extent in LAUNCH.extents):
        return True
    # Rarely, the lanes of one access are meant for several tensors. Lanes that merely run off one tensor into the
    # next are told by the one that lies right at its end.
    inside = [(addresses >= extent.start) & (addresses + width <= extent.end) for extent in LAUNCH.extents]
    runs_off_an_end = any((addresses == extent.end).any() for extent in LAUNCH.extents)
    return bool(np.logical_or.reduce(inside).all()) and not runs_off_an_end


def _describe_overrun(addresses: Any, width: int) -> str:
    """Return the words for how far an access reaches outside the tensor that is nearest to its first lane."""
    first = int(addresses.flat[0])
    nearest = min(LAUNCH.extents, key=lambda extent: max(extent.start - first, first - extent.end + 0.5, 0))
    low, high = int(addresses.min()), int(addresses.max()) + width
    if high > nearest.end:
        return f"{plural((high - nearest.end) // width, 'element')} past the end of {nearest.name}"
    return f"{plural((nearest.start - low) // width, 'element')} before the start of {nearest.name}"


def _with_check(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Return one of the methods in `ACCESSES`, with its addresses checked first."""

    @wraps(method)
    def checked(builder: Any, *args: Any, **kwargs: Any) -> Any:
        check(name, args)
        return method(builder, *args, **kwargs)

    return checked


@cache
def install(on_launch: Callable[[], None], on_pointer: Callable[[], None]) -> None:
    """Patch the interpreter, once, to check every access.

    `on_launch` is called for each launch, and `on_pointer` whenever a kernel makes a pointer from an integer.
    """
    builder_class = interpreter.InterpreterBuilder
    executor_class = interpreter.GridExecutor
    to_host = executor_class._init_args_hst
    to_pointer = builder_class.create_int_to_ptr

    def note_extents(executor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_launch()
        args, kwargs = to_host(executor, args, kwargs)
        LAUNCH.extents = []
        LAUNCH.makes_pointers = False
        for name, tensor in _tensor_arguments(executor.arg_names, args, kwargs):
            storage = tensor.untyped_storage()
            LAUNCH.extents.append(Extent(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return args, kwargs

    def note_pointer(*args: Any) -> Any:
        on_pointer()
        LAUNCH.makes_pointers = True
        return to_pointer(*args)

    executor_class._init_args_hst = note_extents
    builder_class.create_int_to_ptr = note_pointer
    for name in ACCESSES:
        setattr(builder_class, name, _with_check(name, getattr(builder_class, name)))
