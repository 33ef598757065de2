"""Forms of a call that allocate less: in place on its own temporaries or on its input, or into a given tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Let, children, with_children
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.expressions import free_names, uses_in

_COMMUTATIVE = ("add", "mul")
# Functions of `torch.nn.functional` that take `inplace=True`.
_WITH_INPLACE_FLAG = (
    "silu",
    "hardswish",
    "mish",
    "elu",
    "selu",
    "celu",
    "leaky_relu",
    "hardtanh",
    "relu6",
    "hardsigmoid",
)
# On other strides or dtypes these return their input itself, which is not the call's to overwrite.
_MAY_NOT_COPY = (
    "contiguous",
    "to",
    "type",
    "type_as",
    "reshape",
    "flatten",
    "ravel",
    "float",
    "double",
    "half",
    "bfloat16",
)
_OUT_OPERATORS = {"relu": ("clamp_min", (0,))}  # relu's own `out` form allocates its result, and then copies it
_FOR_INFERENCE = "for inference: autograd may need the tensor that is overwritten"


def _bare_name(call: Call) -> str | None:
    """Return an operator's name without namespace and overload, such as "add". None for other forms of call."""
    if call.form not in (CallForm.FUNCTION, CallForm.METHOD, CallForm.OPERATOR):
        return None
    if call.op.startswith("aten."):
        return call.op.split(".")[1]
    return call.op.rpartition(".")[2]


class Reuser:
    """Rewrites one call so that it reuses memory, as `x.sigmoid().mul_(x)` does for `x * x.sigmoid()`.

    `timed` is the call without its set-up. `values` has the result of each part of it, by the id of its node.
    """

    def __init__(self, call: Call, timed: Call, values: Mapping[int, Any], is_view: Callable[[Any], bool]) -> None:
        self._call = call
        self._timed = timed
        self._values = values
        self._is_view = is_view

    def forms(self) -> Iterator[tuple[Call, Idea, str | None]]:
        """Yield each form with its idea, and the Python that must run once before it."""
        uses = uses_in(self._timed)
        on_temporaries = self._in_place(self._timed, self._is_temporary)
        if on_temporaries != self._timed:
            idea = Idea((SuggestionKind.IN_PLACE,), (_FOR_INFERENCE,))
            yield replace(on_temporaries, lets=self._call.lets), idea, None

        def is_expendable(node: Any) -> bool:
            is_lone_input = isinstance(node, Let) and isinstance(node.value, T) and uses[node.name] == 1
            return is_lone_input or self._is_temporary(node)

        if (on_input := self._in_place(self._timed, is_expendable)) != on_temporaries:
            idea = Idea((SuggestionKind.IN_PLACE,), ("it overwrites its input", _FOR_INFERENCE), overwrites=True)
            yield replace(on_input, lets=self._call.lets), idea, None
        yield from self._with_out()

    def _is_temporary(self, node: Any) -> bool:
        """Return whether a node always makes a new tensor, which nothing outside the call can see."""
        return isinstance(node, Call) and _bare_name(node) not in (None, *_MAY_NOT_COPY) and not self._is_view(node)

    def _in_place(self, node: Any, is_expendable: Callable[[Any], bool]) -> Any:
        """Return the expression with each operator in place that has an expendable operand like its result."""
        if not isinstance(node, Call):
            return node
        made = with_children(node, [self._in_place(child, is_expendable) for child in children(node)])
        name = _bare_name(node)
        result = self._values.get(id(node))
        is_symmetric = name in _COMMUTATIVE and len(node.args) == 2 and not node.kwargs
        for place, operand in enumerate(node.args[: 2 if is_symmetric else 1]):
            value = self._values.get(id(operand))
            if not (isinstance(value, Tensor) and isinstance(result, Tensor) and is_expendable(operand)):
                continue
            if (value.shape, value.dtype) != (result.shape, result.dtype):
                continue
            if name in _WITH_INPLACE_FLAG and node.form is CallForm.FUNCTION:
                return replace(made, kwargs={**made.kwargs, "inplace": True})
            if hasattr(Tensor, f"{name}_") and not self._is_view(node):
                return Call(f"{name}_", made.args[::-1] if place else made.args, made.kwargs, CallForm.METHOD)
        return made

    def _with_out(self) -> Iterator[tuple[Call, Idea, str]]:
        """Yield the form that writes into a tensor which is allocated once, if the last operator takes `out=`."""
        name = _bare_name(self._timed)
        result = self._values.get(id(self._timed))
        if not (name and isinstance(result, Tensor) and result.layout == torch.strided and result.is_contiguous()):
            return
        name, more_args = _OUT_OPERATORS.get(name, (name, ()))
        if not hasattr(torch, name) or self._is_view(self._timed):
            return
        out = Let(next(free_names(self._call, ("out",))), T(list(result.shape), result.dtype, grad=False))
        args = tuple(self._in_place(arg, self._is_temporary) for arg in self._timed.args)
        made = Call(
            f"torch.{name}", (*args, *more_args), {**self._timed.kwargs, "out": out}, lets=(*self._call.lets, out)
        )
        idea = Idea(
            (SuggestionKind.OUT,),
            ("each call overwrites the last result", "autograd does not take out="),
            overwrites=True,
        )
        yield made, idea, f"{out.name} = torch.empty({list(result.shape)}, dtype={result.dtype})"
