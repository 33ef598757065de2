"""Runs kernels on tensors of more than 2^31 elements that have no memory, to see whether their offsets overflow.

The wrapper runs on fake tensors. Of each grid and each loop only a few turns are run, the last among them. Loads give
ones, or a chosen index, and stores do nothing, but both are checked against made-up addresses. An access outside its
tensor counts only after some 32-bit arithmetic has wrapped, since the made-up values could cause one too.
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

_APART = 2**44  # bytes between made-up tensors, so that no wrapped offset reaches another
_MOST_TURNS = 8  # of a loop that is run whole
_MOST_ACCESSES = 20_000
_MOST_PROGRAMS = (2**31 - 1, 65_535, 65_535)  # along each axis of a grid, in CUDA


def overflow_in(run: Callable[[], Any], index: int) -> str | None:
    """Return what overflows while `run` makes and uses its tensors, if each integer that is loaded is `index`.

    Raises Unsupported if it cannot run without memory.
    """
    dry = _DryRun(index)
    try:
        with dry.patched(), torch_private.fake_tensors(), _KnowingValues():
            run()
    except Exception as error:
        if not (dry.wrapped_at and (access := wrong_access_behind(error))):
            raise Unsupported(str(error.__cause__ or error) or type(error).__name__) from None
        return f"an int32 overflows in {dry.wrapped_at}, so {access}"
    if not dry.accesses:
        raise Unsupported("it launches no kernel at that size")
    return None


class _KnowingValues(torch_private.EagerDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_private.READ_SCALAR:
            return True if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        return func(*args, **(kwargs or {}))


class _Pointer:
    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.dtype, self.data_ptr = dtype, lambda: address


def _some_turns(*limits: Any) -> Sequence[Any]:
    """A compiled loop counts in the widest type of its limits, where the interpreter would use Python's integers."""
    every = range(*limits)
    turns = every if len(every) <= _MOST_TURNS else [every[0], every[len(every) * 3 // 4], *every[-2:]]
    if not (widths := [one.dtype.primitive_bitwidth for one in limits if isinstance(one, tl.tensor)]):
        return turns
    dtype, array = (tl.int64, np.int64) if max(widths) == 64 else (tl.int32, np.int32)
    return [tl.tensor(TensorHandle(np.array([turn], array), dtype), dtype) for turn in turns]


class _DryRun:
    def __init__(self, index: int) -> None:
        self._index = index
        self.wrapped_at: str | None = None  # in the running program
        self.accesses = 0

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        builder, executor = interpreter.interpreter_builder, interpreter.GridExecutor
        launch = executor.__call__

        def launch_some(one: Any, *args: Any, **kwargs: Any) -> None:
            with (
                patch.dict(one.fn.__globals__, range=_some_turns),
                patch.dict(vars(interpreter), range=_some_turns),
                torch_private.without_dispatch_modes(),
            ):
                launch(one, *args, **kwargs)

        with (
            patch.multiple(executor, __call__=launch_some, _init_args_hst=_with_pointers),
            patch.object(executor, "_restore_args_dev", lambda *_: None),
            patch.dict(vars(builder), {name: partial(self._access, name) for name in ACCESSES}),
            patch.object(builder, "binary_op", partial(self._compute, builder.binary_op)),
            patch.object(builder, "set_grid_dim", partial(_set_grid, builder.set_grid_dim)),
            patch.object(builder, "set_grid_idx", partial(self._begin_program, builder.set_grid_idx)),
        ):
            yield

    def _begin_program(self, begin: Callable[..., None], *place: int) -> None:
        self.wrapped_at = None
        begin(*place)

    def _compute(self, compute: Callable[..., Any], left: Any, right: Any, operator: Any) -> Any:
        result = compute(left, right, operator)
        is_narrow = result.data.dtype == np.int32 and operator in (np.add, np.multiply, np.subtract, np.left_shift)
        if (
            is_narrow
            and not self.wrapped_at
            and (operator(left.data.astype(np.int64), right.data) != result.data).any()
        ):
            self.wrapped_at = kernel_line()
        return result

    def _access(self, method: str, *args: Any) -> Any:
        self.accesses += 1
        if self.accesses > _MOST_ACCESSES:
            raise Unsupported("a loop of the kernel cannot be cut short")
        try:
            addresses.check(method, args)
        except WrongAccess:
            if self.wrapped_at:
                raise
        pointers = args[ACCESSES[method][1]]
        dtype = pointers.get_element_ty()
        value = self._index if dtype in (tl.int32, tl.int64) and self._index < 2**31 else 1
        if method == "create_atomic_cas":  # a lock has to be found free
            value = 0
        return TensorHandle(np.full(pointers.data.shape, value, interpreter._get_np_dtype(dtype)), dtype)


def _set_grid(set_grid: Callable[..., None], *sizes: int) -> None:
    if any(size > most for size, most in zip(sizes, _MOST_PROGRAMS, strict=True)):
        raise Unsupported(f"a GPU would refuse its grid of {list(sizes)}")
    set_grid(*sizes)


def _with_pointers(executor: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    LAUNCH.extents, LAUNCH.makes_pointers = [], False

    def pointer(name: str, tensor: Tensor) -> _Pointer:
        start = _APART * (len(LAUNCH.extents) + 1)
        LAUNCH.extents.append(Extent(name, start, start + tensor.untyped_storage().nbytes()))
        return _Pointer(start + int(tensor.storage_offset()) * tensor.itemsize, tensor.dtype)

    def converted(name: str, argument: Any) -> Any:
        return torch_private.pytree.tree_map_only(Tensor, partial(pointer, name), argument)

    return [*map(converted, executor.arg_names, args)], {name: converted(name, one) for name, one in kwargs.items()}
