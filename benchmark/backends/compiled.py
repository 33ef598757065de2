"""Runs a function through `torch.compile`, with any backend that it knows, or with a user's function as that."""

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
    """Return the backend of this name. `dynamic` is an option of `torch.compile`, and the rest go to the backend.

    `others` are the names of opperf's own backends, to suggest after a misspelt name.
    """
    compiler = _find_users_backend(name, loaded) if "." in name else name
    if compiler == name and name not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise unknown("backend", name, [*others, *known])
    rest = dict(options)
    dynamic = pop_dynamic(rest)

    def lower(request: LoweringRequest) -> Lowered:
        try:
            wrapper = with_graph_count(torch_private.CompileWrapper)(compiler, None, rest, dynamic)
        except ImportError as error:
            raise _lacks_package(name, error) from None
        return compile_with(wrapper, request, {"dynamic": dynamic, **rest})

    return lower


def _find_users_backend(name: str, loaded: Mapping[str, ModuleType]) -> Callable[..., Any]:
    """Return the function that a name such as "mine.backend" refers to, in a loaded module."""
    prefix, _, attribute = name.rpartition(".")
    if prefix not in loaded:
        raise UsageError(f"unknown backend {name!r}; if it is yours, pass --load {prefix}.py")
    functions = {key: item for key, item in vars(loaded[prefix]).items() if callable(item) and not key.startswith("__")}
    if attribute not in functions:
        raise unknown("backend", name, [f"{prefix}.{key}" for key in functions])
    return functions[attribute]


def pop_dynamic(options: dict[str, Any]) -> bool:
    """Remove the option `dynamic` from `options` and return it. It is False unless given.

    It is never torch's default of None, under which a case's code would depend on the shapes of the cases before it.
    """
    dynamic = options.pop("dynamic", False)
    if not isinstance(dynamic, bool):
        raise UsageError(f"the option dynamic is True or False, not {dynamic!r}")
    return dynamic


def with_graph_count(wrapper: Any) -> Any:
    """Return a subclass of one of `torch.compile`'s backend wrappers, which counts the graphs that it compiles.

    Its instances equal only themselves, so that Dynamo never gives one side the code that it compiled for another.
    """

    class Counting(wrapper):
        graphs = 0
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            self.graphs += 1
            return super().__call__(*arguments, **keywords)

    return Counting


def compile_with(wrapper: Any, request: LoweringRequest, options: Mapping[str, Any]) -> Lowered:
    """Compile the request's function as `torch.compile` does, with this backend wrapper, and run each example."""
    _configure_dynamo()
    counters = torch_private.dynamo.utils.counters
    function = torch_private.dynamo.optimize(backend=wrapper, dynamic=wrapper.dynamic)(request.function)

    def read_counters() -> tuple[int, int, int]:
        """Return the graph breaks so far, and the hits and the misses of Inductor's cache on disk."""
        graphs = counters["inductor"]
        misses = graphs["fxgraph_cache_miss"] + graphs["fxgraph_cache_bypass"]
        return sum(counters["graph_break"].values()), graphs["fxgraph_cache_hit"], misses

    before = read_counters()
    try:
        for example in request.examples:
            function(*example)
    except torch_private.dynamo.exc.BackendCompilerFailed as error:
        raise _as_unsupported(wrapper.compiler_name, error.inner_exception) from None
    breaks, hits, misses = (now - then for now, then in zip(read_counters(), before, strict=True))
    flags = []
    if not wrapper.graphs:
        flags.append(Flag.EAGER_FALLBACK)
    elif breaks:
        flags.append(Flag.GRAPH_BREAK)
    return Lowered(
        function,
        flags=flags,
        options=options,
        cached=not misses if hits or misses else None,
        compilations=lambda: wrapper.graphs,
    )


def _configure_dynamo() -> None:
    """Make Dynamo raise where it would silently run eagerly, and make a compiled backward fit to be timed."""
    global _lowered_since_reset
    _lowered_since_reset = True
    toolchain.remember_probes()
    dynamo = torch_private.dynamo.config
    autograd = torch_private.functorch_config
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_COMPILATIONS
    dynamo.suppress_errors = False
    dynamo.fail_on_recompile_limit_hit = True
    autograd.donated_buffer = False  # backward is repeated on one graph
    if hasattr(autograd, "force_non_lazy_backward_lowering"):  # from torch 2.10 on
        autograd.force_non_lazy_backward_lowering = True  # so that backward's first call holds no compilation


def _as_unsupported(name: str, error: BaseException) -> BaseException:
    """Return an `Unsupported` for a compiler's error that is no fault of the case, and any other error as it is."""
    if isinstance(error, ImportError):
        return _lacks_package(name, error)
    if isinstance(error, NotImplementedError):
        return Unsupported(f"{name} cannot compile this ({describe(error)}); use another backend")
    return toolchain.missing_compiler(error) or error


def _lacks_package(name: str, error: ImportError) -> Unsupported:
    """Return the reason to skip a case whose backend cannot import a package."""
    return Unsupported(f"{name} lacks a package ({describe(error)}); install it, or use another backend")


def forget() -> None:
    """Reset Dynamo, if anything has been compiled since the last reset."""
    global _lowered_since_reset
    if _lowered_since_reset:
        _lowered_since_reset = False
        torch_private.dynamo.reset()
