"""What a backend is given and what it returns, and the checks that several backends share."""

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
    """A function as the text of one expression, which a timed loop can inline to save the cost of calling it."""

    expression: str
    parameters: Sequence[str]
    names: dict[str, Any]  # the globals that the expression uses


@dataclass(frozen=True)
class LoweringRequest:
    """A function for a backend to compile, with examples of its arguments."""

    function: Callable[..., Any]  # the eager form: a call's function, or an FX graph module
    examples: Sequence[Arguments]  # once for each shape that it will see; the backend may run them, and so mutate them
    device: str = "cpu"
    training: bool = False  # the result must support backward
    source: Source | None = None  # of `function`, if it is a call's
    mutates: bool = False  # it writes to an argument


@dataclass(frozen=True)
class Lowered:
    """A function as a backend runs it.

    Time `lowered.function(*lowered.prepare(arguments))`, with `prepare` outside the timing.
    """

    function: Callable[..., Any]
    convert: Callable[[Arguments], Arguments] | None = None  # to the backend's own arguments, sharing their memory
    source: Source | None = None  # of `function`
    flags: Sequence[Flag] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # those in force
    cached: bool | None = None  # the compiler's work was found on disk; None: not known, or there is none
    compilations: Callable[[], int] = lambda: 0  # returns the count so far, which grows if a call recompiles

    def prepare(self, arguments: Arguments) -> Arguments:
        """Convert a call's arguments into those that `function` takes."""
        return arguments if self.convert is None else self.convert(arguments)


Backend = Callable[[LoweringRequest], Lowered]


def signature(arguments: Arguments) -> str:
    """Return text that describes all of the arguments but the tensors' values."""
    return repr(pytree.tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), arguments))


def distinct_examples(examples: Sequence[Arguments]) -> list[Arguments]:
    """Return one example for each signature."""
    return list({signature(example): example for example in examples}.values())


def lower_per_shape(request: LoweringRequest, lower: Backend) -> Lowered:
    """Lower each distinct example by itself, for a backend that fixes shapes.

    `prepare` picks the right function for a call's arguments, so the choice is not timed.
    """
    by_signature = {
        signature(example): lower(replace(request, examples=[example]))
        for example in distinct_examples(request.examples)
    }
    first = next(iter(by_signature.values()))

    def convert(arguments: Arguments) -> Arguments:
        lowered = by_signature[signature(arguments)]
        return lowered.function, *lowered.prepare(arguments)

    if len(by_signature) == 1:
        return first
    cached = first.cached and all(lowered.cached for lowered in by_signature.values())
    return Lowered(operator.call, convert, flags=first.flags, options=first.options, cached=cached)


def require_no_options(name: str, options: Mapping[str, Any]) -> None:
    if options:
        raise UsageError(f"the backend {name} takes no options, but was given {', '.join(options)}")


def require_packages(name: str, *packages: str) -> None:
    """Raise `Unsupported` unless these packages are installed. `name` is what needs them."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise Unsupported(f"{name} needs {', '.join(missing)}; pip install {' '.join(missing)}")


def require_dense_inference(name: str, request: LoweringRequest) -> None:
    """Raise `Unsupported` unless the request is a forward pass, on dense tensors, that keeps no state."""
    if request.training:
        raise Unsupported(f"{name} has no autograd; use inductor for gradients")
    for leaf in pytree.tree_leaves(request.examples[0]):
        if callable(leaf):
            raise Unsupported(f"{name} cannot take an operator that keeps state of its own; use inductor")
        if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided:
            raise Unsupported(f"{name} takes only dense tensors; use eager")


def as_array(name: str, tensor: torch.Tensor) -> Any:
    """Return a NumPy array that shares the tensor's memory. Raises `Unsupported` for a dtype that NumPy lacks."""
    try:
        return tensor.detach().numpy()
    except TypeError:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise Unsupported(f"{name} takes NumPy arrays, which have no {dtype}; use float16 or float32") from None
