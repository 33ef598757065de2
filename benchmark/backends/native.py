"""The `native` backend: opperf's own kernels in place of the operators that they implement. The rest is eager."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from benchmark import kernels
from benchmark.backends.interface import Backend, Lowered, LoweringRequest, Source, require_no_options
from benchmark.base.errors import Unsupported
from benchmark.base.worker.torch_private import OpOverload, tree_tensors
from benchmark.kernels import _build, plain

_PLAIN: dict[str, Callable[..., Any]] = {name: getattr(plain, name) for name in ("signed_log1p", "stick", "unstick")}


def backend(options: Mapping[str, Any]) -> Backend:
    """Return the backend, which takes no options."""
    require_no_options("native", options)
    return _lower


def _lower(request: LoweringRequest) -> Lowered:
    """Put the kernels into a graph, into a call's expression, or in the place of a plain function."""
    start = time.time()
    function = request.function
    source = request.source
    if isinstance(function, fx.GraphModule):
        function = fx.GraphModule(function, copy.deepcopy(function.graph))
        nodes = [node for node in function.graph.nodes if node.op == "call_function"]
        for node, target in zip(nodes, _with_kernels([node.target for node in nodes], request), strict=True):
            node.target = target
        function.recompile()
    elif source is not None:
        called = [name for name, item in source.names.items() if callable(item)]
        replacements = _with_kernels([source.names[name] for name in called], request)
        source = Source(
            source.expression, source.parameters, source.names | dict(zip(called, replacements, strict=True))
        )
        function = eval(f"lambda {', '.join(source.parameters)}: {source.expression}", dict(source.names))
    else:
        (function,) = _with_kernels([function], request)
    return Lowered(function, source=source, cached=_build.library().stat().st_mtime < start)


def _with_kernels(functions: list[Any], request: LoweringRequest) -> list[Any]:
    """Return the functions with each replaced by its native kernel, if it has one. At least one must."""
    names = [_kernel_name(function) for function in functions]
    if not any(names):
        raise Unsupported(f"native kernels exist only for {', '.join(_PLAIN)}; use another backend")
    tensors = tree_tensors(request.examples[0])
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise Unsupported("native kernels take only dense tensors; use eager")
    dtype = tensors[0].dtype if len(functions) == 1 and tensors else None
    device_type = torch.device(request.device).type
    return [
        kernels.load(name, device_type, dtype) if name else function
        for name, function in zip(names, functions, strict=True)
    ]


def _kernel_name(function: Any) -> str | None:
    """Return the name of the kernel for a function of `kernels.plain` or an `opperf` operator, else None."""
    registered = str(function).removesuffix(".default") if isinstance(function, OpOverload) else None
    return next((name for name, own in _PLAIN.items() if function is own or registered == f"opperf.{name}"), None)
