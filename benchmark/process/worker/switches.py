"""Sets the switches of `base/switches.py`, and takes back what a case does to torch's global switches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import backends

from benchmark.base.errors import UsageError
from benchmark.base.switches import switches_in
from benchmark.base.worker import torch_private

_ATTENTION: dict[str, Callable[[bool], None]] = {
    "math": backends.cuda.enable_math_sdp,  # the CPU obeys these too
    "flash": backends.cuda.enable_flash_sdp,
    "efficient": backends.cuda.enable_mem_efficient_sdp,
    "cudnn": backends.cuda.enable_cudnn_sdp,
}


def _allow_tf32(is_on: bool) -> None:
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_on


_SETTERS: dict[str, Callable[[bool], None]] = {
    "mkldnn": partial(setattr, backends.mkldnn, "enabled"),
    "cudnn": partial(setattr, backends.cudnn, "enabled"),
    "cudnn_benchmark": partial(setattr, backends.cudnn, "benchmark"),
    "tf32": _allow_tf32,
    "deterministic": torch.use_deterministic_algorithms,
    "mha_fastpath": backends.mha.set_fastpath_enabled,
    "opt_einsum": partial(setattr, backends.opt_einsum, "enabled"),
}
_AVAILABLE: dict[str, Callable[[], bool]] = {
    "mkldnn": backends.mkldnn.is_available,
    "cudnn": backends.cudnn.is_available,
    "opt_einsum": backends.opt_einsum.is_available,
}


_MKLDNN: Any = backends.mkldnn  # whose stub lacks `matmul`


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it has been set through fp32_precision, too
        return "highest"


def _cudnn_allows_tf32() -> bool | None:
    try:
        return backends.cudnn.allow_tf32
    except RuntimeError:  # it has been set through fp32_precision, too
        return None


# Each as its getter and its setter.
_GLOBAL: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda both: torch_private.set_deterministic(both[0], warn_only=both[1]),
    ),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_matmul_precision, torch.set_float32_matmul_precision),
    (_cudnn_allows_tf32, partial(setattr, backends.cudnn, "allow_tf32")),
    *(_attribute(one, "fp32_precision") for one in (backends, backends.cuda.matmul, _MKLDNN.matmul)),
    *(_attribute(one, "enabled") for one in (backends.mkldnn, backends.cudnn, backends.opt_einsum)),
    *(_attribute(backends.cudnn, name) for name in ("benchmark", "deterministic")),
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    (backends.cuda.math_sdp_enabled, _ATTENTION["math"]),
    (backends.cuda.flash_sdp_enabled, _ATTENTION["flash"]),
    (backends.cuda.mem_efficient_sdp_enabled, _ATTENTION["efficient"]),
    (backends.cuda.cudnn_sdp_enabled, _ATTENTION["cudnn"]),
]
_usual: list[Any] = []


def snapshot() -> list[Any]:
    return [get() for get, _ in _GLOBAL]


def put_back(values: list[Any]) -> None:
    for (get, put), value in zip(_GLOBAL, values, strict=False):
        if value is not None and get() != value:
            put(value)


def remember() -> None:
    """Once the settings and the loaded files have had their say."""
    _usual[:] = snapshot()


def forget() -> None:
    _usual.clear()


def restore() -> None:
    put_back(_usual)


def check(text: str | None) -> None:
    for name, value in switches_in(text).items():
        if value == "on" and name in _AVAILABLE and not _AVAILABLE[name]():
            raise UsageError(f"{name}=on would change nothing: this installation of torch has no {name}")


def apply(text: str | None) -> None:
    for name, value in switches_in(text).items():
        if name == "attention":
            for kernel, enable in _ATTENTION.items():
                enable(kernel == value)
        else:
            _SETTERS[name](value == "on")
