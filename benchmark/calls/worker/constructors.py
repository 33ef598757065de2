"""What a call may name beside torch's operators: modules, distributions, and the usual ways to make their inputs."""

from __future__ import annotations

import importlib
import pkgutil
import re
from functools import cache
from typing import Any

import torch

from benchmark.calls.refusals import IN_A_FILE

# In each of these namespaces of torch, a call may name the subclasses of one class.
_BASE_CLASSES = {"nn": "nn.Module", "ao.nn.quantized": "nn.Module", "ao.nn.quantized.dynamic": "nn.Module"}
_BASE_CLASSES |= {"distributions": "distributions.Distribution"}
QUANTIZE_DYNAMIC = "ao.quantization.quantize_dynamic"
_TORCH_FUNCTIONS = (
    *(f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Short", "Byte", "Bool")),
    *("from_numpy", QUANTIZE_DYNAMIC),
)
_NUMPY_FUNCTIONS = (
    *("array", "asarray", "arange", "linspace", "zeros", "ones", "empty", "full", "eye"),
    *(f"random.{name}" for name in ("rand", "randn", "randint", "random", "normal", "uniform", "permutation")),
)
# Patterns for the start of a name, and what replaces each, in this order.
_CANONICAL_PREFIXES = {
    r"torch\.": "",
    r"numpy\.": "np.",
    r"(?=nn\.quantized\.|quantization\.)": "ao.",
    r"distributions\.[a-z_]+\.": "distributions.",
}
# What to do instead, for names that people type and a call cannot hold.
_FIXES = {
    r"(np|numpy)\..*": f"NumPy only makes inputs; time the torch call with --backend numpy, or {IN_A_FILE}",
    r"(torch\.)?(compile|jit\..*)": "write the call plainly, and pass --backend inductor",
    r"(torch\.)?(no_grad|inference_mode|enable_grad|.*autocast)": "pass --grad-mode or --autocast",
    r"(torch\.)?autograd\.(grad|backward)": "backward is timed for you; write the forward call",
    r"(torch\.)?cuda\.\w*Tensor": "write T([64, 64]), and pass --ctx gpu",
    r"(torch\.)?cuda\.synchronize": "leave it out, since the timer waits for the device",
    r"(torch\.)?(nn\.)?Parameter": "write T([64, 64], grad=True)",
    r"(torch\.)?(func\..*|vmap|optim\..*|utils\..*|autograd\..*)|math\..*": IN_A_FILE,
}


@cache
def known() -> dict[str, Any]:
    """Return each constructor by its canonical name. A text stands for one that is imported on first use."""
    by_name: dict[str, Any] = {name: f"torch.{name}" for name in _TORCH_FUNCTIONS}
    by_name |= {f"np.{name}": f"numpy.{name}" for name in _NUMPY_FUNCTIONS}
    for namespace, base_name in _BASE_CLASSES.items():
        module = importlib.import_module(f"torch.{namespace}")
        base = pkgutil.resolve_name(f"torch:{base_name}")
        for name, member in vars(module).items():
            if isinstance(member, type) and issubclass(member, base):
                by_name[f"{namespace}.{name}"] = member
    return by_name


def canonical(name: str) -> str:
    """Return the name as labels write it: `torch.nn.Linear` is `nn.Linear`, and `numpy.zeros` is `np.zeros`."""
    for pattern, replacement in _CANONICAL_PREFIXES.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name


@cache
def find(name: str) -> Any:
    """Return the class or function of this name, or None if it is no constructor."""
    constructor = known().get(canonical(name))
    return pkgutil.resolve_name(constructor) if isinstance(constructor, str) else constructor


def is_module_class(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, torch.nn.Module)


def fix_for(name: str) -> str | None:
    """Return what to write in the place of a name that a call cannot use, or None if there is no advice for it."""
    if f"nn.{name}" in known():
        return f"write nn.{name}"
    return next((fix for pattern, fix in _FIXES.items() if re.fullmatch(pattern, name)), None)
