"""Runs kernels on tensors of more than 2^31 elements that have no memory, to see whether their offsets overflow.

The wrapper runs on fake tensors. Of each grid and each loop only a few iterations are run, the last among them. Loads
give ones, or a chosen index, and stores do nothing, but both are checked against made-up addresses. An access outside
its tensor counts only after some 32-bit arithmetic has wrapped, since the made-up values could cause one too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from benchmark.base.errors import Unsupported, WrongAccess
from benchmark.base.worker import torch_private
from benchmark.correctness.worker.triton import addresses
from benchmark.correctness.worker.triton.addresses import ACCESSES, LAUNCH, Extent, kernel_line
from benchmark.process.worker.failures import wrong_access_behind

_BYTES_APART = 2**44  # between made-up tensors, so that no wrapped offset reaches another
_MOST_ITERATIONS = 8  # of a loop that is run whole
_MOST_ACCESSES = 20_000  # after so many, a kernel is taken to have a loop that cannot be cut short
_MOST_PROGRAMS = (2**31 - 1, 65_535, 65_535)  # along each axis of a grid, in CUDA
_MAY_WRAP = (np.add, np.multiply, np.subtract, np.left_shift)


def find_overflow(run: Callable[[], Any], index: int) -> str | None:
    """Return what overflows while `run` makes and uses its tensors, if each integer that is loaded is `index`.

    Raises Unsupported if it cannot run without memory.
    """
    dry_run = _DryRun(index)
    try:
        with dry_run.patched(), torch_private.fake_tensors(), _ScalarsAreOne():
            run()
    except Exception as error:
        if dry_run.wrapped_at and (access := wrong_access_behind(error)):
            return f"an int32 overflows in {dry_run.wrapped_at}, so {access}"
        raise Unsupported(str(error.__cause__ or error) or type(error).__name__) from None
    if not dry_run.accesses:
        raise Unsupported("it launches no kernel at that size")
    return None


class _ScalarsAreOne(torch_private.EagerDispatchMode):
    """Has `item()` give 1 for a fake tensor, which has no value, so that a wrapper that reads one can go on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch_private.READ_SCALAR:
            return func(*args, **(kwargs or {}))
        if args[0].dtype == torch.bool:
            return True
        return 1.0 if args[0].is_floating_point() else 1


class _Pointer:
    """A stand-in for a kernel's tensor argument, with all that the interpreter needs: an address and a dtype."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self._address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self._address


def _short_range(*limits: Any) -> Sequence[Any]:
    """Stand in for `range`, giving only a few of a long range's values: the first, a late one, and the last two.

    A compiled loop counts in the widest type of its limits, where the interpreter would use Python's integers, which
    never overflow. So if a limit is a tensor, the values are tensors of that type.
    """
    values: Sequence[int] = range(*limits)
    if len(values) > _MOST_ITERATIONS:
        values = [values[0], values[len(values) * 3 // 4], *values[-2:]]
    widths = [limit.dtype.primitive_bitwidth for limit in limits if isinstance(limit, tl.tensor)]
    if not widths:
        return values
    dtype, numpy_dtype = (tl.int64, np.int64) if max(widths) == 64 else (tl.int32, np.int32)
    return [tl.tensor(TensorHandle(np.array([value], numpy_dtype), dtype), dtype) for value in values]


class _DryRun:
    """Makes the interpreter run kernels without memory, and notes where 32-bit arithmetic wraps."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.wrapped_at: str | None = None  # the first source line at which it has, in the running program
        self.accesses = 0  # loads, stores and atomics so far

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Patch the interpreter for as long as the context lasts."""
        builder = interpreter.interpreter_builder
        executor_class = interpreter.GridExecutor
        launch = executor_class.__call__

        def launch_shortened(executor: Any, *args: Any, **kwargs: Any) -> None:
            with (
                patch.dict(executor.fn.__globals__, range=_short_range),  # the kernel's loops
                patch.dict(vars(interpreter), range=_short_range),  # the loops over the grid
                torch_private.without_dispatch_modes(),
            ):
                launch(executor, *args, **kwargs)

        with (
            patch.multiple(executor_class, __call__=launch_shortened, _init_args_hst=_with_made_up_pointers),
            patch.object(executor_class, "_restore_args_dev", lambda *_: None),
            patch.dict(vars(builder), {method: partial(self._access, method) for method in ACCESSES}),
            patch.object(builder, "binary_op", partial(self._compute, builder.binary_op)),
            patch.object(builder, "set_grid_dim", partial(_set_grid, builder.set_grid_dim)),
            patch.object(builder, "set_grid_idx", partial(self._begin_program, builder.set_grid_idx)),
        ):
            yield

    def _begin_program(self, begin: Callable[..., None], *program_ids: int) -> None:
        self.wrapped_at = None
        begin(*program_ids)

    def _compute(self, compute: Callable[..., Any], left: Any, right: Any, operator: Any) -> Any:
        """Run a binary operator, and note its line if int64 would have given another result than int32 has."""
        result = compute(left, right, operator)
        if not self.wrapped_at and result.data.dtype == np.int32 and operator in _MAY_WRAP:
            wide_result = operator(left.data.astype(np.int64), right.data)
            if (wide_result != result.data).any():
                self.wrapped_at = kernel_line()
        return result

    def _access(self, method: str, *args: Any) -> Any:
        """Stand in for a load, a store or an atomic: check its addresses, and return made-up values."""
        self.accesses += 1
        if self.accesses > _MOST_ACCESSES:
            raise Unsupported("a loop of the kernel cannot be cut short")
        try:
            addresses.check(method, args)
        except WrongAccess:
            if self.wrapped_at:
                raise
        pointers = args[ACCESSES[method].pointers]
        dtype = pointers.get_element_ty()
        if method == "create_atomic_cas":
            value = 0  # a lock has to be found free
        elif dtype in (tl.int32, tl.int64) and self._index < 2**31:
            value = self._index
        else:
            value = 1
        return TensorHandle(np.full(pointers.data.shape, value, interpreter._get_np_dtype(dtype)), dtype)


def _set_grid(set_grid: Callable[..., None], *sizes: int) -> None:
    """Set a launch's grid. Raises Unsupported for one that CUDA would not launch."""
    if any(size > most for size, most in zip(sizes, _MOST_PROGRAMS, strict=True)):
        raise Unsupported(f"a GPU would refuse its grid of {list(sizes)}")
    set_grid(*sizes)


def _with_made_up_pointers(
    executor: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return a launch's arguments with a made-up address for each tensor, and note the extent of each."""
    LAUNCH.extents = []
    LAUNCH.makes_pointers = False

    def pointer(name: str, tensor: Tensor) -> _Pointer:
        start = _BYTES_APART * (len(LAUNCH.extents) + 1)
        LAUNCH.extents.append(Extent(name, start, start + tensor.untyped_storage().nbytes()))
        return _Pointer(start + int(tensor.storage_offset()) * tensor.itemsize, tensor.dtype)

    def convert(name: str, argument: Any) -> Any:
        return torch_private.pytree.tree_map_only(Tensor, partial(pointer, name), argument)

    new_args = [convert(name, argument) for name, argument in zip(executor.arg_names, args, strict=False)]
    return new_args, {name: convert(name, argument) for name, argument in kwargs.items()}
