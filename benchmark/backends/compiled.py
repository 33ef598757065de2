"""Any backend that `torch.compile` knows, or a user's function with such a backend's signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from benchmark.backends import toolchain
from benchmark.backends.interface import Backend, Lowered, LoweringRequest
from benchmark.base.errors import Unsupported, UsageError, describe, unknown
from benchmark.base.vocabulary import Flag
from benchmark.base.worker import torch_private

# Dynamo runs a function eagerly, and only logs it, once it has compiled it 8 times.
_MOST_COMPILATIONS = 2**20
_lowered_since_reset = False


def backend(name: str, options: Mapping[str, Any], loaded: Mapping[str, ModuleType], others: Sequence[str]) -> Backend:
    """`dynamic` is an option of `torch.compile`; the others go to the backend."""
    compiler = _users(name, loaded) if "." in name else name
    if compiler == name and name not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise unknown("backend", name, [*others, *known])
    rest = dict(options)
    dynamic = take_dynamic(rest)

    def lower(request: LoweringRequest) -> Lowered:
        try:
            wrapper = counting(torch_private.CompileWrapper)(compiler, None, rest, dynamic)
        except ImportError as error:
            raise _lacks_package(name, error) from None
        return compile_with(wrapper, request, {"dynamic": dynamic, **rest})

    return lower


def _users(name: str, loaded: Mapping[str, ModuleType]) -> Callable[..., Any]:
    prefix, _, attribute = name.rpartition(".")
    if prefix not in loaded:
        raise UsageError(f"unknown backend {name!r}; if it is yours, pass --load {prefix}.py")
    functions = {key: item for key, item in vars(loaded[prefix]).items() if callable(item) and key[:2] != "__"}
    if attribute not in functions:
        raise unknown("backend", name, [f"{prefix}.{key}" for key in functions])
    return functions[attribute]


def take_dynamic(options: dict[str, Any]) -> bool:
    """Never torch's default, under which a case's code would depend on the shapes of the cases before it."""
    dynamic = options.pop("dynamic", False)
    if not isinstance(dynamic, bool):
        raise UsageError(f"the option dynamic is True or False, not {dynamic!r}")
    return dynamic


def counting(wrapper: Any) -> Any:
    """One of `torch.compile`'s own wrappers, which also counts its graphs and shares none with another."""

    class Counting(wrapper):
        graphs = 0
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            self.graphs += 1
            return super().__call__(*arguments, **keywords)

    return Counting


def compile_with(wrapper: Any, request: LoweringRequest, options: Mapping[str, Any]) -> Lowered:
    """Does what `torch.compile` does once it has made its wrapper, and runs each example."""
    _configure()
    counters = torch_private.dynamo.utils.counters
    function = torch_private.dynamo.optimize(backend=wrapper, dynamic=wrapper.dynamic)(request.function)

    def tally() -> tuple[int, int, int]:
        graphs = counters["inductor"]
        misses = graphs["fxgraph_cache_miss"] + graphs["fxgraph_cache_bypass"]
        return sum(counters["graph_break"].values()), graphs["fxgraph_cache_hit"], misses

    before = tally()
    try:
        for example in request.examples:
            function(*example)
    except torch_private.dynamo.exc.BackendCompilerFailed as error:
        raise _explained(wrapper.compiler_name, error.inner_exception) from None
    breaks, hits, misses = (now - then for now, then in zip(tally(), before, strict=True))
    return Lowered(
        function,
        flags=[Flag.EAGER_FALLBACK] if not wrapper.graphs else [Flag.GRAPH_BREAK] if breaks else [],
        options=options,
        cached=not misses if hits or misses else None,
        compilations=lambda: wrapper.graphs,
    )


def _configure() -> None:
    global _lowered_since_reset
    _lowered_since_reset = True
    toolchain.remember_probes()
    dynamo, autograd = torch_private.dynamo.config, torch_private.functorch_config
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_COMPILATIONS
    dynamo.suppress_errors, dynamo.fail_on_recompile_limit_hit = False, True
    autograd.donated_buffer = False  # backward is repeated on one graph
    if hasattr(autograd, "force_non_lazy_backward_lowering"):  # from torch 2.10 on
        autograd.force_non_lazy_backward_lowering = True  # so that backward's first call holds no compilation


def _explained(name: str, error: BaseException) -> BaseException:
    if isinstance(error, ImportError):
        return _lacks_package(name, error)
    if isinstance(error, NotImplementedError):
        return Unsupported(f"{name} cannot compile this ({describe(error)}); use another backend")
    return toolchain.lacking(error) or error


def _lacks_package(name: str, error: ImportError) -> Unsupported:
    return Unsupported(f"{name} lacks a package ({describe(error)}); install it, or use another backend")


def forget() -> None:
    global _lowered_since_reset
    if _lowered_since_reset:
        _lowered_since_reset = False
        torch_private.dynamo.reset()
