"""What a call may name beside torch's operators: modules, distributions, and the usual ways to make their inputs."""

from __future__ import annotations

import importlib
import pkgutil
import re
from functools import cache
from typing import Any

import torch

from benchmark.calls.refusals import IN_A_FILE

_CLASSES = {"nn": "nn.Module", "ao.nn.quantized": "nn.Module", "ao.nn.quantized.dynamic": "nn.Module"}
_CLASSES |= {"distributions": "distributions.Distribution"}
QUANTIZE_DYNAMIC = "ao.quantization.quantize_dynamic"
_OF_TORCH = (
    *(f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Short", "Byte", "Bool")),
    *("from_numpy", QUANTIZE_DYNAMIC),
)
_OF_NUMPY = (
    *("array", "asarray", "arange", "linspace", "zeros", "ones", "empty", "full", "eye"),
    *(f"random.{name}" for name in ("rand", "randn", "randint", "random", "normal", "uniform", "permutation")),
)
_SPELLINGS = {
    r"torch\.": "",
    r"numpy\.": "np.",
    r"(?=nn\.quantized\.|quantization\.)": "ao.",
    r"distributions\.[a-z_]+\.": "distributions.",
}
# For what people type that a call cannot hold.
_CURES = {
    r"(np|numpy)\..*": f"NumPy only makes inputs; time torch's spelling with --backend numpy, or {IN_A_FILE}",
    r"(torch\.)?(compile|jit\..*)": "write the call plainly, and pass --backend inductor",
    r"(torch\.)?(no_grad|inference_mode|enable_grad|.*autocast)": "pass --grad-mode or --autocast",
    r"(torch\.)?autograd\.(grad|backward)": "backward is timed for you; write the forward call",
    r"(torch\.)?cuda\.\w*Tensor": "write T([64, 64]), and pass --ctx gpu",
    r"(torch\.)?cuda\.synchronize": "leave it out: the device is waited for",
    r"(torch\.)?(nn\.)?Parameter": "write T([64, 64], grad=True)",
    r"(torch\.)?(func\..*|vmap|optim\..*|utils\..*|autograd\..*)|math\..*": IN_A_FILE,
}


@cache
def known() -> dict[str, Any]:
    """By canonical name. A text stands for what is imported on first use."""
    found: dict[str, Any] = {name: f"torch.{name}" for name in _OF_TORCH}
    found |= {f"np.{name}": f"numpy.{name}" for name in _OF_NUMPY}
    for home, base in _CLASSES.items():
        members, kind = vars(importlib.import_module(f"torch.{home}")), pkgutil.resolve_name(f"torch:{base}")
        found |= {
            f"{home}.{key}": one for key, one in members.items() if isinstance(one, type) and issubclass(one, kind)
        }
    return found


def canonical(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name


@cache
def find(name: str) -> Any:
    found = known().get(canonical(name))
    return pkgutil.resolve_name(found) if isinstance(found, str) else found


def is_module_class(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, torch.nn.Module)


def fix_for(name: str) -> str | None:
    if f"nn.{name}" in known():
        return f"write nn.{name}"
    return next((fix for pattern, fix in _CURES.items() if re.fullmatch(pattern, name)), None)
