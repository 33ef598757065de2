"""Transforms that suit any operator: its operands are stored in another way, and its result is brought back.

For example, `x.softmax(1)` over a short axis becomes `x.movedim(1, 0).contiguous().softmax(0).movedim(0, 1)`. Nothing
here knows what an operator does. Each transform is a guess, which counts once it has given the original's values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.parser import parse_value
from benchmark.calls.tree import Call, Named, children, symbol, with_children
from benchmark.calls.worker.outputs import tensors_in
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.expressions import uses_in
from benchmark.correctness.worker.distance import is_inexact

# Returns what to do to such a tensor, as an expression of `x`, or None to leave it as it is.
Change = Callable[[Tensor], str | None]
Guesses = Iterator[tuple[Any, Idea]]  # expressions that may stand for a subcall

_GOOD_MULTIPLE = 8  # a size that this divides is not padded
_PADDED_MULTIPLE = 16  # the float32 lanes of the widest vector
_MOST_PADDED_SINGLY = 3  # sizes that are also padded each by itself
_MOST_TRANSPOSED = 2  # operands that are stored transposed, each by itself
_CAST_METHODS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.bool: "bool",
    torch.int64: "long",
    torch.int32: "int",
}
_SHORT_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}

_CAST = Idea((SuggestionKind.DTYPE,))
_LOSSY_CAST = replace(_CAST, lowers_precision=True)
_BREAKS_TIES = Idea(caveats=("values that rounded alike may now differ, and give other indices",))
# Operands of the first dtypes are cast to the second.
_OTHER_DTYPES: list[tuple[tuple[torch.dtype, ...], torch.dtype, Idea]] = [
    ((torch.float16, torch.bfloat16), torch.float32, _CAST),
    ((torch.float32,), torch.float64, _CAST),
    ((torch.bool,), torch.uint8, _CAST),
    (_SHORT_INTEGERS, torch.int32, replace(_CAST, caveats=("intermediate results do not wrap around",))),
    ((*_SHORT_INTEGERS, torch.int32, torch.int64), torch.float64, replace(_CAST, caveats=("exact only up to 2^53",))),
    ((torch.float64,), torch.float32, replace(_LOSSY_CAST, caveats=("float32 in the place of float64",))),
    (
        (torch.float32,),
        torch.bfloat16,
        replace(_LOSSY_CAST, caveats=("bfloat16 in the place of float32",), is_like_autocast=True),
    ),
]


@dataclass
class Subcall:
    """A call within the whole one, or the whole one itself, with the values that it has taken and given."""

    call: Call
    operands: list[tuple[Any, Tensor]]  # nodes of the call's tree, with their values
    result: Any
    names: Callable[[], Iterator[str]]  # gives names that the whole call does not use
    dim: int | None = None  # the axis that it works on

    def changed(self, change: Change, back: Change = lambda tensor: None) -> Any:
        """Return the call with `change` applied to its operands and `back` to its results.

        Return None if `change` leaves every operand as it is.
        """
        texts = {id(node): text for node, tensor in self.operands if (text := change(tensor))}
        if not texts:
            return None
        names = self.names()
        call = self._with_operands(texts, names)
        if isinstance(self.result, Tensor):
            return parse_value(back(self.result) or "x", {"x": call})
        back_texts = [back(item) if isinstance(item, Tensor) else None for item in self.result]
        if not any(back_texts):
            return call
        results = Named(next(names), call)
        items = [parse_value(f"x[{number}]", {"x": results}) for number in range(len(back_texts))]
        return tuple(parse_value(text or "x", {"x": item}) for text, item in zip(back_texts, items, strict=True))

    def _with_operands(self, texts: dict[int, str], names: Iterator[str]) -> Any:
        """Return the call with each operand put into its text, by the operand's id. One used twice is changed once."""
        uses = uses_in(self.call)
        done: dict[int, Any] = {}

        def visit(node: Any) -> Any:
            if id(node) in done:
                return done[id(node)]
            if id(node) in texts:
                operand = parse_value(texts[id(node)], {"x": node})
                is_shared = isinstance(node, Named) and uses[node.name] > 1
                done[id(node)] = Named(next(names), operand) if is_shared else operand
            elif isinstance(node, Named):  # a let is made outside the timing, so it stays as it is
                done[id(node)] = with_children(node, [visit(node.value)]) if type(node) is Named else node
            else:
                return with_children(node, [*map(visit, children(node))])
            return done[id(node)]

        return visit(self.call)


def transformed(subcall: Subcall) -> Guesses:
    """Yield the subcall under each transform that changes one of its operands."""
    for transform in (_other_strides, _channels_last, _other_dtypes, _moved_axis, _padded):
        for guess, idea in transform(subcall):
            if guess is not None:
                yield guess, idea


def _other_strides(subcall: Subcall) -> Guesses:
    """Make all operands contiguous, or store one that is contiguous by columns."""

    def by_columns(chosen: Tensor, tensor: Tensor) -> str | None:
        return "x.mT.contiguous().mT" if tensor is chosen else None

    contiguous = subcall.changed(lambda tensor: None if tensor.is_contiguous() else "x.contiguous()")
    yield contiguous, Idea((SuggestionKind.STRIDES,))
    matrices = [tensor for _, tensor in subcall.operands if tensor.dim() > 1 and tensor.is_contiguous()]
    for matrix in matrices[:_MOST_TRANSPOSED]:
        yield subcall.changed(partial(by_columns, matrix)), Idea((SuggestionKind.AXIS,))


def _channels_last(subcall: Subcall) -> Guesses:
    """Store operands of four or five axes with their channels last."""

    def change(tensor: Tensor) -> str | None:
        memory_format = _CHANNELS_LAST_BY_RANK.get(tensor.dim())
        if not memory_format or tensor.is_contiguous(memory_format=memory_format):
            return None
        return f"x.contiguous(memory_format={symbol(memory_format)})"

    yield subcall.changed(change), Idea((SuggestionKind.MEMORY_FORMAT,))


def _cast_text(dtype: torch.dtype) -> str:
    return f"x.{_CAST_METHODS[dtype]}()" if dtype in _CAST_METHODS else f"x.to({symbol(dtype)})"


def _other_dtypes(subcall: Subcall) -> Guesses:
    """Compute in another dtype, and cast the result back."""

    def cast(sources: Collection[torch.dtype], target: torch.dtype, tensor: Tensor) -> str | None:
        if tensor.dtype not in sources:
            return None
        return "x.view(u8)" if target == torch.uint8 else _cast_text(target)  # booleans are bytes without a copy

    def cast_back(sources: Collection[torch.dtype], tensor: Tensor) -> str | None:
        return _cast_text(tensor.dtype) if tensor.dtype in sources else None

    for sources, target, idea in _OTHER_DTYPES:
        if sources[0].is_floating_point and not idea.lowers_precision and _compares_computed_values(subcall):
            idea += _BREAKS_TIES
        yield subcall.changed(partial(cast, sources, target), partial(cast_back, sources)), idea


def _compares_computed_values(subcall: Subcall) -> bool:
    """Return whether the call gives indices or booleans for values that it has computed, as `(x @ y).argmax()` does."""
    operands = {id(node) for node, _ in subcall.operands}
    computes = any(isinstance(child, Call) and id(child) not in operands for child in children(subcall.call))
    return computes and not all(map(is_inexact, tensors_in(subcall.result)))


def _moved_axis(subcall: Subcall) -> Guesses:
    """Move the axis that the call works on to the front or to the end."""
    if subcall.dim is None or not subcall.operands:
        return
    rank = subcall.operands[0][1].dim()
    if rank < 2:
        return

    def at_full_rank(text: str) -> Change:
        return lambda tensor: text if tensor.dim() == rank else None

    old = subcall.dim % rank
    for new in {0, rank - 1} - {old}:
        moved = replace(subcall, call=_with_axis(subcall.call, (old, old - rank), new))
        there = at_full_rank(f"x.movedim({old}, {new}).contiguous()")
        back = at_full_rank(f"x.movedim({new}, {old})")
        yield moved.changed(there, back), Idea((SuggestionKind.AXIS,))


def _with_axis(call: Call, old: Collection[int], new: int) -> Call:
    """Return the call with `new` as its axis. `old` has both numbers of the present one, from the front and the end."""

    def moved(value: Any) -> Any:
        if type(value) is int and value in old:
            return new
        if isinstance(value, list) and len(value) == 1:
            return [moved(value[0])]
        return value

    positions = [position for position, value in enumerate(call.args) if moved(value) != value]
    if "dim" in call.kwargs or not positions:
        return replace(call, kwargs={**call.kwargs, "dim": new})
    args = list(call.args)
    args[positions[-1]] = moved(args[positions[-1]])  # another argument may have the same value; the last is a guess
    return replace(call, args=tuple(args))


def _padded(subcall: Subcall) -> Guesses:
    """Pad awkward sizes with zeros and cut the result: each of the largest sizes by itself, and then all."""
    all_sizes = {size for _, tensor in subcall.operands for size in tensor.shape}
    awkward = sorted(size for size in all_sizes if size % _GOOD_MULTIPLE and size > 2)
    singles = [(size,) for size in awkward[-_MOST_PADDED_SINGLY:]]
    for sizes in dict.fromkeys([*singles, tuple(awkward)]):
        yield subcall.changed(partial(_pad_text, sizes), partial(_cut_text, sizes)), Idea((SuggestionKind.PADDING,))


def _pad_text(sizes: Collection[int], tensor: Tensor) -> str | None:
    """Return the call of `F.pad` that grows the tensor's axes of these sizes, or None if it has none."""
    extra = [-size % _PADDED_MULTIPLE if size in sizes else 0 for size in tensor.shape]
    if not any(extra):
        return None
    first = next(axis for axis, amount in enumerate(extra) if amount)
    return f"F.pad(x, {[side for amount in reversed(extra[first:]) for side in (0, amount)]})"


def _cut_text(sizes: Collection[int], tensor: Tensor) -> str | None:
    """Return the subscript that cuts a padded result back to the tensor's shape, or None if it has not grown."""
    if set(sizes).isdisjoint(tensor.shape):
        return None
    return f"x[{', '.join(f':{size}' if size in sizes else ':' for size in tensor.shape)}]"
