"""Sets the switches of `--torch` (see `base/switches.py`), and undoes what a case does to torch's global switches."""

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
    """Return a getter and a setter for an attribute."""
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it has been set through fp32_precision, too
        return "highest"


def _cudnn_allows_tf32() -> bool | None:
    """Return cuDNN's `allow_tf32`, or None if torch refuses to tell."""
    try:
        return backends.cudnn.allow_tf32
    except RuntimeError:  # it has been set through fp32_precision, too
        return None


# Every global switch of torch that can change a time or a result, as its getter and its setter.
_GLOBAL: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda both: torch_private.set_deterministic(both[0], warn_only=both[1]),
    ),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_matmul_precision, torch.set_float32_matmul_precision),
    (_cudnn_allows_tf32, partial(setattr, backends.cudnn, "allow_tf32")),
    *(_attribute(owner, "fp32_precision") for owner in (backends, backends.cuda.matmul, _MKLDNN.matmul)),
    *(_attribute(owner, "enabled") for owner in (backends.mkldnn, backends.cudnn, backends.opt_einsum)),
    *(_attribute(backends.cudnn, name) for name in ("benchmark", "deterministic")),
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    (backends.cuda.math_sdp_enabled, _ATTENTION["math"]),
    (backends.cuda.flash_sdp_enabled, _ATTENTION["flash"]),
    (backends.cuda.mem_efficient_sdp_enabled, _ATTENTION["efficient"]),
    (backends.cuda.cudnn_sdp_enabled, _ATTENTION["cudnn"]),
]
_remembered: list[Any] = []


def snapshot() -> list[Any]:
    """Return the present value of every global switch."""
    return [get() for get, _ in _GLOBAL]


def put_back(values: list[Any]) -> None:
    """Set the global switches to the values of a `snapshot`."""
    for (get, put), value in zip(_GLOBAL, values, strict=False):
        if value is not None and get() != value:
            put(value)


def remember() -> None:
    """Keep the present values for `restore`. Call it once the settings and the loaded files have set theirs."""
    _remembered[:] = snapshot()


def forget() -> None:
    """Drop the remembered values, so that `restore` does nothing."""
    _remembered.clear()


def restore() -> None:
    """Set the global switches back to what `remember` saw."""
    put_back(_remembered)


def check(text: str | None) -> None:
    """Raise a `UsageError` if the switches in `text` turn on a library that this torch lacks."""
    for name, value in switches_in(text).items():
        if value == "on" and name in _AVAILABLE and not _AVAILABLE[name]():
            raise UsageError(f"{name}=on would change nothing: this installation of torch has no {name}")


def apply(text: str | None) -> None:
    """Set the switches that `text` names, such as "tf32=on"."""
    for name, value in switches_in(text).items():
        if name == "attention":
            for kernel, enable in _ATTENTION.items():
                enable(kernel == value)
        else:
            _SETTERS[name](value == "on")
