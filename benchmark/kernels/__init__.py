"""Hand-written kernels, to compare with torch's operators and generated code. Importing this builds nothing."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

from benchmark.base.errors import Unsupported

if TYPE_CHECKING:
    import torch

__all__ = ["load"]

# For each kernel, its device types and the dtypes of its input.
_KERNELS = {
    "signed_log1p": (("cpu", "cuda"), ("float32", "float64", "float16", "bfloat16")),
    "stick": (("cpu",), ("float32",)),
    "unstick": (("cpu",), ("float16",)),
}


def load(name: str, device_type: str = "cpu", dtype: torch.dtype | str | None = None) -> Callable[..., torch.Tensor]:
    """Return the fastest entry point of a kernel, which is built on first use. It also becomes `torch.ops.opperf.NAME`.

    Raises `Unsupported` if the kernel cannot be built, or does not cover the device or the input's `dtype`.
    """
    if name not in _KERNELS:
        raise Unsupported(f"no native kernel for {name}; use another backend, or one of {', '.join(_KERNELS)}")
    devices, dtypes = _KERNELS[name]
    if device_type not in devices:
        raise Unsupported(f"no native {name} on {device_type}; use {' or '.join(devices)}")
    if dtype is not None and (given := str(dtype).removeprefix("torch.")) not in dtypes:
        raise Unsupported(f"no native {name} for {given}; use {' or '.join(dtypes)}")
    if device_type == "cuda" and importlib.util.find_spec("triton") is None:
        raise Unsupported(f"native {name} on cuda needs Triton; pip install triton")
    entry_points = importlib.import_module("benchmark.kernels._entry")
    if device_type == "cuda":
        importlib.import_module("benchmark.kernels._triton").register()
    return getattr(entry_points, name)
