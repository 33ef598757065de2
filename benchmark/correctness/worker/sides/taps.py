"""Records what goes into and out of each module, and can put the reference's own tensors in its place.

A *tap* is one tensor at the boundary of one call of a module, such as "encoder.fc#0 output 0 of 1". To *force* a tap is
to record the tensor that arrives there, and to pass on the reference's instead.

With every tap forced, a tensor depends only on the code since the taps before it. So a module that is wrong shows, and
one that would only pass an error on does not. Gradients are tapped and forced in the same way.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.correctness.messages import OperatorSite, call_name
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.models.worker.places import source_line, users_frame

GRADIENT = "gradient of "  # begins the name of a tap in backward
OPERATOR = "operator "  # begins the name of an operator's result, in the call whose operators are listed


class _TapBothPasses(torch.autograd.Function):
    """Sends a tensor through one function, and its gradient through another."""

    @staticmethod
    def forward(
        context: Any, tensor: Tensor, on_forward: Callable[..., Tensor], on_backward: Callable[..., Tensor]
    ) -> Tensor:
        context.on_backward = on_backward
        return on_forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.on_backward(gradient), None, None


class _PassedOn(NamedTuple):
    """A tensor that a tap has passed on, with its version at that time and its values on the CPU."""

    tensor: Tensor
    version: int
    values: Tensor


class Taps(TorchFunctionMode):
    """The taps of one run of some modules. They work inside `attached`."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        forced: Mapping[str, Tensor] | None = None,
        only_records: bool = False,
        alter: Alteration | None = None,
        watched: str | None = None,
    ) -> None:
        """Tap every boundary of the modules, or with `forced` only those that it has a tensor for.

        Those tensors are passed on, changed by `alter`, unless `only_records`. `watched` is the call of a module whose
        own operators are listed.
        """
        super().__init__()
        self._modules = modules
        self._forced = forced
        self._only_records = only_records
        self._alter = alter
        self._watched = watched
        self.tensors: dict[str, Tensor] = {}  # by tap, as they arrive and in that order
        self.owners: dict[str, str] = {}  # for each tap, the call whose own code has made its tensor
        self.kinds: dict[str, str] = {}  # for each call, the module's class
        self.operators: list[OperatorSite] = []  # of the watched call itself
        self._running_calls: list[str] = []  # the innermost is last
        self._call_counts: Counter[str] = Counter()
        self._is_tapping = False  # then the operators that run are the taps' own
        self._last: _PassedOn | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the taps into the modules for as long as the context lasts."""
        with contextlib.ExitStack() as stack:
            for name, module in self._modules.items():
                tap_inputs = partial(self._tap_inputs, name)
                stack.enter_context(module.register_forward_pre_hook(tap_inputs, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._tap_outputs))
            if self._watched:
                stack.enter_context(self)
            yield

    def _tap_inputs(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = call_name(name, self._call_counts[name])
        caller = self._running_calls[-1] if self._running_calls else call
        self._call_counts[name] += 1
        self._running_calls.append(call)
        self.kinds[call] = type(module).__name__
        return self._tap_all((args, kwargs), f"{call} input", producer=caller, consumer=call)

    def _tap_outputs(self, module: nn.Module, args: Any, result: Any) -> Any:
        call = self._running_calls.pop()
        caller = self._running_calls[-1] if self._running_calls else call
        return self._tap_all(result, f"{call} output", producer=call, consumer=caller)

    def _tap_all(self, tree: Any, boundary: str, producer: str, consumer: str) -> Any:
        """Tap each dense tensor in a module's arguments or result, and return what to use in their place.

        `producer` is the call whose own code has made the tensors, and `consumer` the one that makes their gradients.
        """
        self._is_tapping = True
        dense = [tensor for tensor in tree_tensors(tree) if tensor.layout == torch.strided and not tensor.is_nested]
        distinct = {id(tensor): tensor for tensor in dense}
        replacements = {}
        for number, tensor in enumerate(distinct.values()):
            tap = f"{boundary} {number} of {len(distinct)}"
            if self._forced is None or (tap in self._forced and self._forced[tap].shape == tensor.shape):
                on_forward = partial(self._record_and_pass_on, tap, producer)
                on_backward = partial(self._record_and_pass_on, GRADIENT + tap, consumer)
                if tensor.requires_grad:
                    replacements[id(tensor)] = _TapBothPasses.apply(tensor, on_forward, on_backward)
                else:
                    replacements[id(tensor)] = on_forward(tensor)
        self._is_tapping = False
        if not replacements:
            return tree
        return pytree.tree_map_only(Tensor, lambda tensor: replacements.get(id(tensor), tensor), tree)

    def _record_and_pass_on(self, tap: str, owner: str, tensor: Tensor) -> Tensor:
        """Record the tensor that arrives at a tap, and return a copy of it, or of the one that is forced there."""
        if self._forced is not None and tap not in self._forced:
            return tensor
        self.tensors[tap] = self._values_on_cpu(tensor)
        self.owners[tap] = owner
        if self._forced is None or self._only_records:
            values = self.tensors[tap]
            passed = tensor.clone()
        else:
            values = self._alter(self._forced[tap], len(self.tensors)) if self._alter else self._forced[tap]
            passed = torch.empty_like(tensor).copy_(values)
        is_exact_copy = values.dtype == passed.dtype
        self._last = _PassedOn(passed, torch_private.version_of(passed), values) if is_exact_copy else None
        return passed

    def _values_on_cpu(self, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor. One module's output is mostly the next one's input, and is then kept only once."""
        last = self._last
        if last and tensor is last.tensor and torch_private.version_of(tensor) == last.version:
            return last.values
        return tensor.detach().to("cpu", copy=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        is_watched = self._running_calls[-1:] == [self._watched] and not self._is_tapping
        if is_watched and name != "get" and tree_tensors(result):  # `__get__` only reads an attribute
            self.tensors[f"{OPERATOR}{len(self.operators)}"] = tree_tensors(result)[0].detach().to("cpu", copy=True)
            self.operators.append(_operator_site(name))
        return result


def _operator_site(name: str) -> OperatorSite:
    """Return where the user's code is calling an operator. Inside an autograd Function, its name says which."""
    frame = users_frame()
    if frame is None:
        return OperatorSite(name, None, is_custom=False)
    first_argument = next(iter(frame.f_locals.values()), None)
    is_custom = isinstance(first_argument, FunctionCtx)
    if is_custom:
        name = f"{frame.f_code.co_qualname.rpartition('.')[0]}'s {name}"
    return OperatorSite(name, source_line(frame), is_custom)
