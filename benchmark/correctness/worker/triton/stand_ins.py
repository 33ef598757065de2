"""What kernels and their wrappers expect of a GPU, and Triton's interpreter lacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import autotuner, driver, interpreter
from triton.runtime.interpreter import TensorHandle

_LIKE_TORCHS = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot"
    " isinf isnan lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE = {name: name for name in _LIKE_TORCHS.split()} | {
    "rint": "round",
    "nearbyint": "round",
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_dividef": "div",
    "div_rn": "div",
}
_PROPERTIES = {"multiprocessor_count": 4, "max_num_regs": 65536, "max_shared_mem": 232448, "warpSize": 32}


@cache
def install() -> None:
    autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3  # so the first configuration is taken
    driver.set_active(
        SimpleNamespace(
            get_active_torch_device=lambda: torch.device("cpu"),
            get_current_device=lambda: 0,
            get_current_target=lambda: SimpleNamespace(backend="cpu", arch=0, warp_size=32),
            utils=SimpleNamespace(get_device_properties=lambda index: _PROPERTIES),
        )
    )
    for name, like in _LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, partial(_elementwise, getattr(torch, like)))
    interpreter._implicit_cvt = partial(_as_on_a_gpu, interpreter._implicit_cvt)
    _pass_for_cuda()
    _compute_in_bfloat16()


def _as_on_a_gpu(convert: Callable[[Any], Any], argument: Any) -> Any:
    """The interpreter would leave a float as Python's, and hold an integer just beyond int32 as uint32."""
    if type(argument) is float:
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    if type(argument) is int and 2**31 <= argument < 2**32:
        return tl.tensor(TensorHandle(np.array([argument], np.int64), tl.int64), tl.int64)
    return convert(argument)


def _elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    blocks = [one for one in operands if isinstance(one, tl.tensor)]
    plain = [
        np.array(one.handle.data if isinstance(one, tl.tensor) else getattr(one, "value", one)) for one in operands
    ]
    data, dtype = function(*map(torch.from_numpy, plain)).numpy(), blocks[0].dtype
    dtype, data = (tl.int1, data) if data.dtype == bool else (dtype, data.astype(blocks[0].handle.data.dtype))
    is_block = any(one.type.is_block() for one in blocks)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype)


def _pass_for_cuda() -> None:
    """Wrappers assert `x.is_cuda`. It holds for any file but torch's that has imported Triton."""
    real = torch.Tensor.is_cuda

    def is_cuda(tensor: torch.Tensor) -> bool:
        names = getattr(getattr(inspect.currentframe(), "f_back", None), "f_globals", {})
        is_wrapper = "triton" in names and not names.get("__name__", "").startswith("torch.")
        return is_wrapper or real.__get__(tensor)  # type: ignore[attr-defined]

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar == tl.bfloat16 and handle.data.dtype == np.uint16


def _widened(handle: Any) -> Any:
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(data: Any) -> Any:
    rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _compute_in_bfloat16() -> None:
    """The interpreter holds bfloat16 as its bits, would compute on those, and truncates where a GPU rounds."""
    builder = interpreter.InterpreterBuilder
    cast, dot, reduce = builder.cast_impl, builder.create_dot, interpreter.ReduceScanOpInterface.apply

    def through_float32(method: Callable[..., Any]) -> Callable[..., Any]:
        def compute(self: Any, first: Any, *args: Any) -> Any:
            if not _is_bfloat16(first):
                return method(self, first, *args)
            result = method(self, *map(_widened, (first, *args)))
            return _narrowed(result.data) if result.data.dtype == np.float32 else result

        return compute

    def rounding_cast(self: Any, source: Any, wanted: Any) -> Any:
        source = _widened(source)
        return _narrowed(source.data) if wanted.scalar == tl.bfloat16 else cast(self, source, wanted)

    def widening_reduce(self: Any, block: Any) -> Any:
        if not (isinstance(block, tl.tensor) and _is_bfloat16(block.handle)):
            return reduce(self, block)
        result = reduce(self, block.to(tl.float32))
        return result.to(tl.bfloat16) if isinstance(result, tl.tensor) else result

    builder.binary_op, builder.unary_op = through_float32(builder.binary_op), through_float32(builder.unary_op)
    builder.cast_impl, builder.get_bf16 = rounding_cast, lambda self, value: _narrowed([value])
    builder.create_dot = lambda self, *args: dot(self, *map(_widened, args))
    interpreter.ReduceScanOpInterface.apply = widening_reduce
