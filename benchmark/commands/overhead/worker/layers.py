"""What each rung does to the plain call.

A layer rewrites the call's expression rather than wrap its function, so that no rung pays for an extra Python call.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmark.backends import Source
from benchmark.base.errors import Unsupported, one_line
from benchmark.base.worker import torch_private
from benchmark.calls.worker import operators
from benchmark.calls.worker.outputs import tensors_in
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.calls.worker.program import define
from benchmark.commands.overhead.rungs import UserRung
from benchmark.measure.worker import profiling
from benchmark.measure.worker.timer import Workload

_custom_ops = itertools.count()


@dataclass(frozen=True)
class CallSource:
    """One operator's call as source, `f0(a0, alpha=a1)`, with what is needed to write it in another way."""

    arguments: tuple[str, ...]
    parameters: tuple[str, ...]  # the names that a frame fills
    names: dict[str, Any]
    op: str
    workload: Workload  # of the plain call
    mutates: bool
    template: str = "f0({})"

    @classmethod
    def of(cls, prepared: PreparedCall, op: str, workload: Workload) -> Self:
        """Take the source from a call that has been prepared for timing."""
        expression, parameters, names = prepared.program.source
        arguments = re.findall(r"(?:\w+=)?\ba\d+\b(?!=)", expression)
        names = {**names, "f0": operators.resolve(prepared.calls[0].op)}
        return cls(tuple(arguments), tuple(parameters), names, op, workload, bool(prepared.facts.mutated))

    def source(self) -> Source:
        """Return the expression with its parameters and globals, ready to be compiled."""
        return Source(self.template.format(", ".join(self.arguments)), self.parameters, self.names)

    def calling(self, function: Any) -> Self:
        """Return the same call, of another function."""
        return replace(self, names={**self.names, "f0": function})

    def on_frame(self, function: Any) -> Self:
        """Return a call of `function` with only the arguments that hold tensors."""
        return replace(self.calling(function), arguments=self.parameters)

    def as_function(self, *leading: str) -> Callable[..., Any]:
        """Compile the call into a function of its tensors, with any `leading` parameters in front, such as `self`."""
        expression, parameters, names = self.source()
        return define(expression, [*leading, *parameters], names)[0]

    def run(self) -> Any:
        """Make the call once, and return its result."""
        return replace(self.workload, function=self.as_function()).call()

    def values(self) -> tuple[Any, ...]:
        """Return the arguments of one call that hold tensors."""
        return self.workload.frames[0]


@dataclass(frozen=True)
class CallLayer:
    """What one rung changes about the plain call. A field that is None changes nothing."""

    form: CallSource | None = None  # what to run in place of the plain call
    tensor: Callable[[Tensor], Any] | None = None  # converts each input
    context: Callable[[], Any] | None = None  # makes the context manager in which the calls run
    rounds: bool = False  # the result may have a coarser dtype


def user_layer(rung: UserRung, plain: CallSource) -> CallLayer:
    """Return the layer of a rung that a user has added."""
    if rung.wrap is None:
        return CallLayer(None, rung.tensor, rung.context)
    wrapped = rung.wrap(plain.names["f0"])
    if not callable(wrapped):
        raise TypeError(f"wrap returned {one_line(repr(wrapped), 40)}, not something to call")
    return CallLayer(plain.calling(wrapped), rung.tensor, rung.context)


# Other ways to write the call


def _layer_if_it_works(form: CallSource, name: str) -> CallLayer:
    """Return the layer for another form of the call, if it runs and returns the same shapes; else raise Unsupported.

    Functions of one name need not take the same arguments, or return as many tensors.
    """
    try:
        shapes = _shapes(form.run())
    except (TypeError, RuntimeError, AttributeError, IndexError):
        raise Unsupported(f"{name} does not take these arguments") from None
    if shapes != _shapes(form.workload.call()):
        raise Unsupported(f"{name} returns other tensors")
    return CallLayer(form)


def _shapes(result: Any) -> list[torch.Size]:
    """Return the shape of each tensor in a call's result."""
    return [tensor.shape for tensor in tensors_in(result)]


def _find_in_torch(plain: CallSource, prefix: str) -> Any:
    """Return the function of the operator's name under a prefix, such as "Tensor." or "aten.", or raise Unsupported."""
    name = plain.op.removeprefix("nn.functional.").removeprefix("torch.").removeprefix("Tensor.")
    name = prefix + (name.replace(".", "_") if prefix == "aten." else name)
    if (function := operators.find(name)) is None:
        raise Unsupported(f"there is no {name}")
    return function


def _empty(plain: CallSource) -> CallLayer:
    """Call a Python function that does nothing, which is the least that any call can cost."""
    return CallLayer(plain.on_frame(define("None", plain.parameters, {})[0]))


def _method(plain: CallSource) -> CallLayer:
    """Call the operator as a method of its first argument: `x.relu()`."""
    _find_in_torch(plain, "Tensor.")
    name = plain.op.rpartition(".")[2]
    if not plain.arguments or "=" in plain.arguments[0]:
        raise Unsupported("the call has no positional argument")
    return _layer_if_it_works(
        replace(plain, arguments=plain.arguments[1:], template=f"{plain.arguments[0]}.{name}({{}})"), "the method"
    )


def _function(plain: CallSource) -> CallLayer:
    """Call the operator as a function of torch: `torch.relu(x)`."""
    return _layer_if_it_works(plain.calling(_find_in_torch(plain, "torch.")), "the function")


def _packet(plain: CallSource) -> Any:
    """Return the operator's entry in `torch.ops`, which holds all its overloads."""
    return torch_private.packet_of(plain.names["f0"]) or _find_in_torch(plain, "aten.")


def _aten(plain: CallSource) -> CallLayer:
    """Call the operator through `torch.ops`, which chooses the overload in each call."""
    return _layer_if_it_works(plain.calling(_packet(plain)), "the dispatcher's operator")


def _overload(plain: CallSource) -> CallLayer:
    """Call the overload that fits the arguments directly: `torch.ops.aten.relu.default(x)`."""
    _aten(plain)
    packet = _packet(plain)
    name = plain.calling(partial(torch_private.resolve_overload, torch_private.qualified_name(packet))).run()
    return _layer_if_it_works(plain.calling(getattr(packet, name)), "the overload")


def _out(plain: CallSource) -> CallLayer:
    """Call the operator with `out=`, so that it allocates nothing."""
    result = plain.run()
    if plain.mutates or _is_alias(plain, result) or not tensors_in(result):
        raise Unsupported("the call allocates no tensor")
    # Not the right values, so that the check shows whether they get written.
    buffers = tuple(torch.zeros_like(tensor) for tensor in tensors_in(result))
    out = buffers[0] if isinstance(result, Tensor) else buffers
    written = replace(plain, arguments=(*plain.arguments, "out=out"), names={**plain.names, "out": out})
    with contextlib.suppress(Unsupported):
        return _layer_if_it_works(written, "")
    raise Unsupported(f"{plain.op} takes no out=")


def _is_alias(plain: CallSource, result: Any) -> bool:
    """Return whether any output shares memory with an input, as a view does."""
    return any(torch_private.is_alias_of(a, b) for a in tensors_in(result) for b in tensors_in(plain.values()))


# Autograd and autocast


def _backward(plain: CallSource) -> CallLayer:
    """Follow each call with `torch.autograd.grad` of its outputs."""
    if plain.mutates:
        raise Unsupported("the call is in place; time the out-of-place form")
    result = plain.run()
    results = {"y": result} if isinstance(result, Tensor) else {f"y[{n}]": item for n, item in enumerate(result)}
    recorded = {name: item for name, item in results.items() if isinstance(item, Tensor) and item.requires_grad}
    names = {
        "grad": torch.autograd.grad,
        "leaves": [tensor for tensor in tensors_in(plain.values()) if tensor.requires_grad],
        "gradients": [torch.ones_like(tensor) for tensor in recorded.values()],
    }
    template = f"(y := f0({{}}), grad(({', '.join(recorded)},), leaves, gradients))[0]"
    return CallLayer(replace(plain, template=template, names=plain.names | names))


def _autocast(plain: CallSource) -> CallLayer:
    """Run the calls under `torch.autocast`."""
    return CallLayer(context=lambda: torch.autocast(plain.workload.device.type), rounds=True)


# Layers that only pass the call on


class _Subclass(Tensor):
    """A tensor subclass that adds nothing."""

    pass


class _FunctionMode(TorchFunctionMode):
    """A function mode that only passes each call on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _DispatchMode(torch_private.TorchDispatchMode):
    """A dispatch mode that only passes each call on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _subclass(plain: CallSource) -> CallLayer:
    """Pass each input as a tensor subclass."""
    if any(tensor.layout != torch.strided for tensor in tensors_in([plain.values(), plain.run()])):
        raise Unsupported("the subclass holds only dense tensors")
    if not plain.parameters:
        raise Unsupported("the call takes no tensor")
    return CallLayer(tensor=lambda tensor: tensor.as_subclass(_Subclass))


def _module(plain: CallSource) -> CallLayer:
    """Make the call inside the `forward` of an `nn.Module`."""
    return CallLayer(plain.on_frame(type("Call", (torch.nn.Module,), {"forward": plain.as_function("self")})()))


def _autograd_function(plain: CallSource) -> CallLayer:
    """Make the call inside the `forward` of a `torch.autograd.Function`."""
    function: Any = type("Call", (torch.autograd.Function,), {"forward": staticmethod(plain.as_function("ctx"))})
    return CallLayer(plain.on_frame(function.apply))


def _custom_op(plain: CallSource) -> CallLayer:
    """Make the call inside an operator that `torch.library.custom_op` defines."""
    result = plain.run()
    if plain.mutates or _is_alias(plain, result):
        raise Unsupported("a custom operator may not return an input or a view of one")
    typed = [f"{_schema_type(value)} {name}" for name, value in zip(plain.parameters, plain.values(), strict=True)]
    returns = f"({', '.join(map(_schema_type, result))})" if isinstance(result, tuple) else _schema_type(result)
    name, schema = f"opperf_overhead::call{next(_custom_ops)}", f"({', '.join(typed)}) -> {returns}"
    return CallLayer(plain.on_frame(torch.library.custom_op(name, plain.as_function(), mutates_args=(), schema=schema)))


def _schema_type(value: Any) -> str:
    """Return what an operator's schema calls a value's type."""
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, list | tuple) and all(isinstance(item, Tensor) for item in value):
        return "Tensor[]"
    raise Unsupported("the rung's custom operator takes and returns only tensors")


@contextlib.contextmanager
def _profiling() -> Iterator[None]:
    """Run the block under torch's profiler."""
    with profiling.session():
        torch.empty(0)  # a session's first event sets up its buffers
        yield


LAYERS: dict[str, Callable[[CallSource], CallLayer]] = {
    "empty": _empty,
    "method": _method,
    "function": _function,
    "aten": _aten,
    "overload": _overload,
    "out": _out,
    "backward": _backward,
    "autocast": _autocast,
    "subclass": _subclass,
    "function_mode": lambda plain: CallLayer(context=_FunctionMode),
    "dispatch_mode": lambda plain: CallLayer(context=_DispatchMode),
    "module": _module,
    "autograd_function": _autograd_function,
    "custom_op": _custom_op,
    "profiler": lambda plain: CallLayer(context=_profiling),
}
