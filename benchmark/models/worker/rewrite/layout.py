"""The `layout` pass: removes conversions that repeat or exactly undo others, and then puts the native kernels in.

A *conversion* is a cast, a change of strides, a permutation, or `stick` or `unstick`. For a float16 `x`:

    x.float(), x.float()    a repeat: the second becomes the first
    x.float().half()        a round trip: it becomes x

With a float32 `x`, `x.half().float()` stays, because it rounds.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from benchmark import kernels
from benchmark.base.worker.torch_private import is_erased
from benchmark.kernels import plain
from benchmark.models.worker.rewrite.editor import Editor, value_of

_aten = torch.ops.aten
# They change the dtype or the strides, and leave each element at its index.
_CASTS = (_aten.to.dtype, _aten.to.dtype_layout, _aten.to.device, _aten._to_copy.default, _aten.contiguous.default)
_PERMUTATIONS = (_aten.permute.default, _aten.transpose.int, _aten.t.default)
_TILINGS = (plain.stick, plain.unstick)
# The dtypes that hold every value of another.
_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
    torch.uint8: (torch.int16, torch.int32, torch.int64),
    torch.int8: (torch.int16, torch.int32, torch.int64),
    torch.int16: (torch.int32, torch.int64),
    torch.int32: (torch.int64,),
}


def layout(editor: Editor) -> None:
    """Remove needless conversions until none is left, then give `stick` and `unstick` on the CPU their kernels."""
    # Repeats go first, so that a conversion which several undo is one node when its last user goes.
    while _remove_repeats(editor) + _remove_round_trips(editor):
        pass
    for node in editor.calls():
        if node.target in _TILINGS and (value := value_of(node)) is not None and value.device.type == "cpu":
            editor.retarget(node, kernels.load(node.target.__name__), *node.args)
            editor.counts["conversions given the native kernel"] += 1


def _is_conversion(node: Any, targets: tuple[Any, ...] = (*_CASTS, *_PERMUTATIONS, *_TILINGS)) -> bool:
    """Return whether a node calls one of `targets` on a single dense tensor of a static shape."""
    if not isinstance(node, fx.Node) or node.target not in targets or len(node.all_input_nodes) != 1:
        return False
    values = value_of(node), value_of(node.args[0])
    return all(value is not None and all(isinstance(size, int) for size in value.shape) for value in values)


def _source(node: fx.Node) -> fx.Node:
    """Return the node that a conversion converts."""
    return node.all_input_nodes[0]


def _remove_repeats(editor: Editor) -> int:
    """Replace each conversion that repeats an earlier one, and return how many were removed.

    A permutation costs nothing, so its repeats go only where that brings two real conversions together.
    """
    seen: dict[Any, list[fx.Node]] = {}
    removed = 0
    for node in editor.calls():
        if is_erased(node) or not _is_conversion(node) or node.target in _PERMUTATIONS:
            continue
        views: list[fx.Node] = []
        while _is_conversion(source := _source(views[-1] if views else node), _PERMUTATIONS):
            views.append(source)
        key = (source, *((step.target, repr(step.args[1:]), repr(step.kwargs)) for step in (node, *views)))
        earlier = seen[key][-1] if key in seen else None
        if earlier and not editor.is_written([source, earlier, node], [earlier]) and editor.can_share(node, earlier):
            editor.replace(node, earlier)
            editor.erase_unused(views)
            removed += 1
        else:
            seen.setdefault(key, []).append(node)
    editor.counts["repeated conversions removed"] += removed
    return removed


def _remove_round_trips(editor: Editor) -> int:
    """Replace each chain of conversions that gives back its input by that input, and return how many went."""
    removed = 0
    for node in editor.calls():
        chain = None if is_erased(node) else _tiling_undone(editor, node) or _casts_undone(node)
        if chain:
            origin = _source(chain[-1])
            if not editor.is_written([origin, *chain], chain) and editor.can_share(node, origin):
                editor.replace(node, origin)
                editor.erase_unused(chain)
                removed += 1
    editor.counts["round trips removed"] += removed
    return removed


def _tiling_undone(editor: Editor, node: fx.Node) -> list[fx.Node] | None:
    """Return the two nodes of stick(unstick(y)), if `node` ends such a pair and it gives exactly y. Else None.

    That holds if y's padding is zero. The reverse, unstick(stick(x)), is never x: it has been rounded to float16.
    """
    if not (_is_conversion(node, (plain.stick,)) and _is_conversion(inner := _source(node), (plain.unstick,))):
        return None
    origin = _source(inner)
    _, rows, cols = inner.meta["val"].shape
    is_full = rows % plain.TILE_ROWS == 0 and cols % plain.TILE_COLS == 0
    is_padded_alike = origin.target is plain.stick and _source(origin).meta["val"].shape[1:] == (rows, cols)
    is_exact = is_full or (is_padded_alike and not editor.is_written([origin], after=[origin]))
    return [node, inner] if is_exact and _is_alike(node.meta["val"], origin.meta["val"]) else None


def _casts_undone(node: fx.Node) -> list[fx.Node] | None:
    """Return the casts and permutations, from `node` backwards, that together give back their input, or None.

    Every element has to come back unrounded, and in its place.
    """
    chain: list[fx.Node] = []
    current = node
    result = node.meta.get("val")
    if not isinstance(result, Tensor):
        return None
    order = list(range(result.dim()))  # for each dimension of the result, the one of `current` that it is
    while _is_conversion(current, (*_CASTS, *_PERMUTATIONS)):
        if current.meta["val"].dtype not in (result.dtype, *_WIDER.get(result.dtype, ())):
            return None
        chain.append(current)
        order = [_permutation(current)[dim] for dim in order]
        current = _source(current)
        if len(chain) > 1 and order == sorted(order) and _is_alike(result, current.meta["val"]):
            return chain
    return None


def _permutation(node: Any) -> list[int]:
    """Return, for each dimension of a conversion's result, the dimension of its input that it is."""
    order = list(range(node.meta["val"].dim()))
    if node.target is _aten.permute.default:
        return [order[dim] for dim in node.args[1]]
    if node.target is _aten.transpose.int and order:
        first, second = node.args[1:]
        order[first], order[second] = order[second], order[first]
    return order[::-1] if node.target is _aten.t.default else order


def _is_alike(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the same dtype, device, shape and strides."""
    return (a.dtype, a.device, a.shape, a.stride()) == (b.dtype, b.device, b.shape, b.stride())
