"""What a backend is given and what it returns."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from benchmark.base.errors import Unsupported, UsageError
from benchmark.base.vocabulary import Flag
from benchmark.base.worker.torch_private import pytree

Arguments = tuple[Any, ...]


class Source(NamedTuple):
    """A function as one expression, which a timed loop can hold in place of a call to it."""

    expression: str
    parameters: Sequence[str]
    names: dict[str, Any]


@dataclass(frozen=True)
class LoweringRequest:
    function: Callable[..., Any]  # the eager form: a call's function, or an FX graph module
    examples: Sequence[Arguments]  # once for each shape that it will see; the backend may run them, and so mutate them
    device: str = "cpu"
    training: bool = False  # the result must support backward
    source: Source | None = None  # of `function`, if it is a call's
    mutates: bool = False  # it writes to an argument


@dataclass(frozen=True)
class Lowered:
    """Time `function(*lowered.prepare(arguments))`, with `prepare` outside the timing."""

    function: Callable[..., Any]
    convert: Callable[[Arguments], Arguments] | None = None  # to the backend's own arguments, sharing their memory
    source: Source | None = None  # of `function`
    flags: Sequence[Flag] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # those in force
    cached: bool | None = None  # the compiler's work was found on disk; None: not known, or there is none
    compilations: Callable[[], int] = int  # so far; it grows if a call recompiles

    def prepare(self, arguments: Arguments) -> Arguments:
        return arguments if self.convert is None else self.convert(arguments)


Backend = Callable[[LoweringRequest], Lowered]


def signature(arguments: Arguments) -> str:
    """All of the arguments but the tensors' values."""
    return repr(pytree.tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), arguments))


def distinct(examples: Sequence[Arguments]) -> list[Arguments]:
    return list({signature(example): example for example in examples}.values())


def per_shape(request: LoweringRequest, lower: Backend) -> Lowered:
    """For a backend that fixes shapes: one lowering an example, chosen outside the timing."""
    each = {signature(one): lower(replace(request, examples=[one])) for one in distinct(request.examples)}
    first = next(iter(each.values()))

    def convert(arguments: Arguments) -> Arguments:
        lowered = each[signature(arguments)]
        return lowered.function, *lowered.prepare(arguments)

    if len(each) == 1:
        return first
    cached = first.cached and all(lowered.cached for lowered in each.values())
    return Lowered(operator.call, convert, flags=first.flags, options=first.options, cached=cached)


def no_options(name: str, options: Mapping[str, Any]) -> None:
    if options:
        raise UsageError(f"the backend {name} takes no options, but was given {', '.join(options)}")


def require_packages(name: str, *packages: str) -> None:
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise Unsupported(f"{name} needs {', '.join(missing)}; pip install {' '.join(missing)}")


def require_plain(name: str, request: LoweringRequest) -> None:
    """For the backends that take a fixed forward graph of dense tensors."""
    if request.training:
        raise Unsupported(f"{name} has no autograd; use inductor for gradients")
    for leaf in pytree.tree_leaves(request.examples[0]):
        if callable(leaf):
            raise Unsupported(f"{name} cannot take an operator that keeps state of its own; use inductor")
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            raise Unsupported(f"{name} takes only dense tensors; use eager")


def as_array(name: str, tensor: torch.Tensor) -> Any:
    try:
        return tensor.detach().numpy()
    except TypeError:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise Unsupported(f"{name} takes NumPy arrays, which have no {dtype}; use float16 or float32") from None
