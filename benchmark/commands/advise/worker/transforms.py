"""Transforms for any operator: its operands are stored otherwise, and its result is brought back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.parser import parse_value
from benchmark.calls.tree import Call, Named, children, symbol, with_children
from benchmark.commands.advise.messages import Idea
from benchmark.commands.advise.worker.expressions import uses_in

Change = Callable[[Tensor], str | None]  # an expression of `x`, for such a tensor

_VECTOR, _MOST_SINGLY = 16, 2
_CASTS = {torch.float32: "float", torch.float64: "double", torch.float16: "half", torch.bfloat16: "bfloat16"}
_CASTS |= {torch.bool: "bool", torch.int64: "long", torch.int32: "int"}
_WHOLE = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _lossy(caveat: str) -> Idea:
    return Idea((SuggestionKind.DTYPE,), (caveat,), lowers_precision=True)


_OTHER_DTYPES: list[tuple[tuple[torch.dtype, ...], torch.dtype, Idea]] = [
    ((torch.float16, torch.bfloat16), torch.float32, Idea((SuggestionKind.DTYPE,))),
    ((torch.float32,), torch.float64, Idea((SuggestionKind.DTYPE,))),
    ((torch.bool,), torch.uint8, Idea((SuggestionKind.DTYPE,))),
    (_WHOLE[:3], torch.int32, Idea((SuggestionKind.DTYPE,), ("intermediate results do not wrap around",))),
    (_WHOLE, torch.float64, Idea((SuggestionKind.DTYPE,), ("exact only up to 2^53",))),
    ((torch.float64,), torch.float32, _lossy("float32 in the place of float64")),
    ((torch.float32,), torch.bfloat16, replace(_lossy("bfloat16 in the place of float32"), is_like_autocast=True)),
]


@dataclass
class Subcall:
    """A call within the whole one, or that itself."""

    call: Call
    operands: list[tuple[Any, Tensor]]  # nodes in it, with their values
    result: Any
    names: Callable[[], Iterator[str]]  # that are free
    dim: int | None = None  # the axis that it works on

    def made(self, change: Change, back: Change = lambda tensor: None, call: Call | None = None) -> Any:
        """None if `change` is for no operand."""
        texts = {id(node): text for node, tensor in self.operands if (text := change(tensor))}
        if not texts:
            return None
        names, uses, done = self.names(), uses_in(self.call), dict[int, Any]()

        def visit(node: Any) -> Any:
            if id(node) in texts and id(node) not in done:
                made = parse_value(texts[id(node)], {"x": node})
                done[id(node)] = Named(next(names), made) if uses[getattr(node, "name", "")] > 1 else made
            elif isinstance(node, Named) and id(node) not in done:
                done[id(node)] = with_children(node, [visit(node.value)]) if type(node) is Named else node
            return done[id(node)] if id(node) in done else with_children(node, [*map(visit, children(node))])

        changed = visit(call or self.call)
        if isinstance(self.result, Tensor):
            return parse_value(back(self.result) or "x", {"x": changed})
        backs = [back(one) if isinstance(one, Tensor) else None for one in self.result]
        if not any(backs):
            return changed
        whole = {"x": Named(next(names), changed)}
        return tuple(parse_value(text or "x", {"x": parse_value(f"x[{n}]", whole)}) for n, text in enumerate(backs))


def transformed(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    for transform in (_strides, _memory_format, _dtypes, _axis, _padding):
        yield from ((made, idea) for made, idea in transform(part) if made is not None)


def _strides(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    yield part.made(lambda one: None if one.is_contiguous() else "x.contiguous()"), Idea((SuggestionKind.STRIDES,))
    for tensor in [one for _, one in part.operands if one.dim() > 1 and one.is_contiguous()][:_MOST_SINGLY]:
        transposed = part.made(lambda one, own=tensor: "x.mT.contiguous().mT" if one is own else None)  # type: ignore[misc]
        yield transposed, Idea((SuggestionKind.AXIS,))


def _memory_format(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    def change(tensor: Tensor) -> str | None:
        wanted = _FORMATS.get(tensor.dim())
        is_other = wanted and not tensor.is_contiguous(memory_format=wanted)
        return f"x.contiguous(memory_format={symbol(wanted)})" if is_other else None

    yield part.made(change), Idea((SuggestionKind.MEMORY_FORMAT,))


def _cast(dtype: torch.dtype) -> str:
    return f"x.{_CASTS[dtype]}()" if dtype in _CASTS else f"x.to({symbol(dtype)})"


def _dtypes(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    for sources, target, idea in _OTHER_DTYPES:
        there = "x.view(u8)" if target == torch.uint8 else _cast(target)

        def change(tensor: Tensor, sources: Any = sources, there: str | None = there) -> str | None:
            return (there or _cast(tensor.dtype)) if tensor.dtype in sources else None

        yield part.made(change, lambda tensor, change=change: change(tensor, there=None)), idea  # type: ignore[misc]


def _axis(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    if part.dim is None or not part.operands or (rank := part.operands[0][1].dim()) < 2:
        return
    dim = part.dim % rank
    for new in {0, rank - 1} - {dim}:

        def moved(value: Any, new: int = new) -> Any:
            is_it = type(value) is int and value in (dim, dim - rank)
            return new if is_it else [moved(value[0])] if isinstance(value, list) and len(value) == 1 else value

        def moving(text: str) -> Change:
            return lambda tensor: text if tensor.dim() == rank else None

        # Another argument may have the same value, so the last one is tried.
        call, places = part.call, [n for n, value in enumerate(part.call.args) if moved(value) != value]
        if "dim" in call.kwargs or not places:
            call = replace(call, kwargs={**call.kwargs, "dim": new})
        else:
            call = replace(call, args=tuple(moved(one) if n == places[-1] else one for n, one in enumerate(call.args)))
        there, back = moving(f"x.movedim({dim}, {new}).contiguous()"), moving(f"x.movedim({new}, {dim})")
        yield part.made(there, back, call), Idea((SuggestionKind.AXIS,))


def _padding(part: Subcall) -> Iterator[tuple[Any, Idea]]:
    awkward = sorted({size for _, one in part.operands for size in one.shape if size % (_VECTOR // 2) and size > 2})
    for sizes in dict.fromkeys([*((size,) for size in awkward[-_MOST_SINGLY - 1 :]), tuple(awkward)]):

        def pad(tensor: Tensor, sizes: tuple[int, ...] = sizes) -> str | None:
            more = [-size % _VECTOR if size in sizes else 0 for size in tensor.shape]
            first = next((axis for axis, one in enumerate(more) if one), None)
            return None if first is None else f"F.pad(x, {[n for one in more[first:][::-1] for n in (0, one)]})"

        def cut(tensor: Tensor, sizes: tuple[int, ...] = sizes) -> str | None:
            parts = ", ".join(f":{size}" if size in sizes else ":" for size in tensor.shape)
            return f"x[{parts}]" if set(sizes) & set(tensor.shape) else None

        yield part.made(pad, cut), Idea((SuggestionKind.PADDING,))
