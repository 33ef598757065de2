"""Ways to run a call or an FX graph: one module a backend, each with a function `backend(options)`. Private.

A backend is a function from a `LoweringRequest` to a `Lowered`. It compiles all that the examples need before it
returns, under the caller's grad mode and thread count. It raises `Unsupported`, with the reason and the fix, for what
it cannot run.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType

from benchmark.backends.interface import Backend, Lowered, LoweringRequest, Source, no_options
from benchmark.base.backend_names import split_backend
from benchmark.base.worker.torch_private import AOT_AUTOGRAD, DYNAMO, EXPORT

__all__ = ["Backend", "Lowered", "LoweringRequest", "Source", "compiles_on_call", "find", "forget", "import_compiler"]

_MODULES = {"inductor": "inductor", "aoti": "aoti", "onnxruntime": "onnx", "numpy": "ndarray", "native": "native"}
_DYNAMO = (DYNAMO, AOT_AUTOGRAD)
_INDUCTOR = (*_DYNAMO, f"{__name__}.inductor_start")
_IMPORTS = {
    "eager": (),
    "native": (),
    "numpy": (DYNAMO, "torch.fx.experimental.proxy_tensor"),
    "onnxruntime": (*_DYNAMO, EXPORT),
    "aoti": (*_INDUCTOR, EXPORT),
    "inductor": _INDUCTOR,
}


def find(name: str, loaded: Mapping[str, ModuleType] | None = None) -> Backend:
    """`loaded` has the user's modules, by prefix. Raises UsageError for an unknown name or option."""
    base, options = split_backend(name)
    if base == "eager":
        no_options(base, options)
        return lambda request: Lowered(request.function, source=request.source)
    if base in _MODULES:
        return importlib.import_module(f"{__name__}.{_MODULES[base]}").backend(options)
    from benchmark.backends import compiled

    return compiled.backend(base, options, loaded or {}, others=["eager", *_MODULES])


def import_compiler(name: str) -> None:
    """Imports the parts of torch that the backend will need, which takes seconds and is not compile time."""
    for module in _IMPORTS.get(split_backend(name)[0], _DYNAMO):
        importlib.import_module(module)


def compiles_on_call(name: str) -> bool:
    """Whether it can be called with shapes that were not among the examples."""
    return split_backend(name)[0] not in ("aoti", "onnxruntime", "numpy")


def forget() -> None:
    """Drops what `torch.compile` holds in memory, so that one case's graphs and guards cannot slow the next."""
    if compiled := sys.modules.get(f"{__name__}.compiled"):
        compiled.forget()
