"""The ways to run a call or an FX graph: eager, Inductor, ONNX Runtime and others. This package is private.

To *lower* a function is to turn it into the form that a backend runs. A backend is a function from a `LoweringRequest`
to a `Lowered`, and each has a module here whose `backend(options)` returns it:

    lowered = find("inductor+dynamic")(LoweringRequest(function, examples))
    lowered.function(*lowered.prepare(arguments))

A backend compiles all that the examples need before it returns, under the caller's grad mode and thread count. It
raises `Unsupported`, with the reason and the fix, for what it cannot run.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType

from benchmark.backends.interface import Backend, Lowered, LoweringRequest, Source, require_no_options
from benchmark.base.backend_names import split_backend
from benchmark.base.worker.torch_private import AOT_AUTOGRAD, DYNAMO, EXPORT

__all__ = ["Backend", "Lowered", "LoweringRequest", "Source", "compiles_on_call", "find", "forget", "import_compiler"]

# The module of each backend. Any other name goes to `torch.compile`.
_MODULES = {"inductor": "inductor", "aoti": "aoti", "onnxruntime": "onnx", "numpy": "ndarray", "native": "native"}
_DYNAMO = (DYNAMO, AOT_AUTOGRAD)
_INDUCTOR = (*_DYNAMO, f"{__name__}.inductor_start")
# The parts of torch that each backend loads on first use.
_IMPORTS = {
    "eager": (),
    "native": (),
    "numpy": (DYNAMO, "torch.fx.experimental.proxy_tensor"),
    "onnxruntime": (*_DYNAMO, EXPORT),
    "aoti": (*_INDUCTOR, EXPORT),
    "inductor": _INDUCTOR,
}


def find(name: str, loaded: Mapping[str, ModuleType] | None = None) -> Backend:
    """Return the backend for a name such as "inductor+dynamic". Raises UsageError for an unknown name or option.

    `loaded` has the user's modules by prefix, for a name such as "mine.backend".
    """
    base, options = split_backend(name)
    if base == "eager":
        require_no_options(base, options)
        return lambda request: Lowered(request.function, source=request.source)
    if base in _MODULES:
        return importlib.import_module(f"{__name__}.{_MODULES[base]}").backend(options)
    from benchmark.backends import compiled

    return compiled.backend(base, options, loaded or {}, others=["eager", *_MODULES])


def import_compiler(name: str) -> None:
    """Import the parts of torch that the backend will need. That takes seconds, which are not compile time."""
    for module in _IMPORTS.get(split_backend(name)[0], _DYNAMO):
        importlib.import_module(module)


def compiles_on_call(name: str) -> bool:
    """Return whether the backend compiles on demand, and so can take shapes that were not among the examples."""
    return split_backend(name)[0] not in ("aoti", "onnxruntime", "numpy")


def forget() -> None:
    """Drop what `torch.compile` holds in memory, so that one case's graphs and guards cannot slow the next."""
    if compiled := sys.modules.get(f"{__name__}.compiled"):
        compiled.forget()
