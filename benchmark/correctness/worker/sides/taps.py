"""Taps what goes into and out of each module, and can put the reference's own tensors in its place.

With every tap forced, a tensor depends only on the code since the taps before it. So a module that is wrong shows, and
one that would only pass an error on does not. Gradients are tapped and forced in the same way.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.correctness.messages import OperatorSite, call_name
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.models.worker.places import source_line, users_frame

GRADIENT, OPERATOR = "gradient of ", "operator "  # what the names of such taps begin with


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        context.back = back
        return there(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.back(gradient), None, None


class Taps(TorchFunctionMode):
    """With `forced`, only its taps are made, and unless `only_looks` they pass its tensors on."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        forced: Mapping[str, Tensor] | None = None,
        only_looks: bool = False,
        alter: Alteration | None = None,
        watched: str | None = None,
    ) -> None:
        super().__init__()
        self._modules, self._forced, self._only_looks = modules, forced, only_looks
        self._alter, self._watched = alter, watched
        self.tensors: dict[str, Tensor] = {}  # as they arrive, in the order of time
        self.owners: dict[str, str] = {}
        self.kinds: dict[str, str] = {}
        self.operators: list[OperatorSite] = []  # of the watched call itself
        self._stack: list[str] = []
        self._calls: Counter[str] = Counter()
        self._is_tapping = False
        self._last: tuple[Tensor, int, Tensor] | None = None  # that was passed on, with its version and its values

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._after))
            stack.enter_context(self if self._watched else contextlib.nullcontext())
            yield

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call, outer = call_name(name, self._calls[name]), self._stack[-1] if self._stack else None
        self._calls[name] += 1
        self._stack.append(call)
        self.kinds[call] = type(module).__name__
        return self._tapped((args, kwargs), f"{call} input", outer or call, call)

    def _after(self, module: nn.Module, args: Any, result: Any) -> Any:
        call = self._stack.pop()
        return self._tapped(result, f"{call} output", call, self._stack[-1] if self._stack else call)

    def _tapped(self, held: Any, place: str, maker: str, user: str) -> Any:
        """`maker` is the call whose own code has made these tensors, and `user` the one that makes their gradients."""
        self._is_tapping = True
        tensors = {id(one): one for one in tree_tensors(held) if one.layout == torch.strided and not one.is_nested}
        passed = {}
        for number, tensor in enumerate(tensors.values()):
            tap = f"{place} {number} of {len(tensors)}"
            if self._forced is None or (tap in self._forced and self._forced[tap].shape == tensor.shape):
                there, back = partial(self._pass, tap, maker), partial(self._pass, GRADIENT + tap, user)
                passed[id(tensor)] = _Tap.apply(tensor, there, back) if tensor.requires_grad else there(tensor)
        self._is_tapping = False
        return pytree.tree_map_only(Tensor, lambda one: passed.get(id(one), one), held) if passed else held

    def _pass(self, tap: str, owner: str, tensor: Tensor) -> Tensor:
        if self._forced is not None and tap not in self._forced:
            return tensor
        # One module's output is mostly the next one's input, and is then kept once.
        last, version, values = self._last or (None, 0, tensor)
        is_known = tensor is last and torch_private.version_of(tensor) == version
        self.tensors[tap], self.owners[tap] = values if is_known else tensor.detach().to("cpu", copy=True), owner
        if self._forced is None or self._only_looks:
            values, passed = self.tensors[tap], tensor.clone()
        else:
            values = self._alter(self._forced[tap], len(self.tensors)) if self._alter else self._forced[tap]
            passed = torch.empty_like(tensor).copy_(values)
        self._last = (passed, torch_private.version_of(passed), values) if values.dtype == passed.dtype else None
        return passed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if self._stack[-1:] == [self._watched] and not self._is_tapping and name != "get" and tree_tensors(result):
            frame = users_frame()
            first = next(iter(frame.f_locals.values()), None) if frame else None
            is_custom = isinstance(first, FunctionCtx)
            name = f"{frame.f_code.co_qualname.rpartition('.')[0]}'s {name}" if frame and is_custom else name
            self.tensors[f"{OPERATOR}{len(self.operators)}"] = tree_tensors(result)[0].detach().to("cpu", copy=True)
            self.operators.append(OperatorSite(name, source_line(frame) if frame else None, is_custom))
        return result
