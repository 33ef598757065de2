"""A model with the chosen changes: a copy of it, in which some modules have a shortcut."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmark import kernels
from benchmark.base.errors import Unsupported
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.calls.tree import Let, rebuild
from benchmark.calls.worker.inputs import duplicate, place, placed
from benchmark.calls.worker.program import Input, Program
from benchmark.commands.advise.messages import CallSite, Edits, Replacement
from benchmark.commands.advise.worker import shortcuts
from benchmark.commands.advise.worker.module_calls import ModuleCall, ModuleTrace
from benchmark.models.cases import GivenModel
from benchmark.models.worker.models import with_tensors_made


def edited(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], edits: Edits) -> nn.Module:
    """Return a copy in eval mode. The call sites of `edits` are those of a trace of this call."""
    module = copy.deepcopy(module).eval()
    if edits.is_channels_last:
        assert not edits.replacements, "a replacement has been measured in the usual layout"
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if edits.replacements or edits.folds:
        _add_shortcuts(module, args, kwargs, edits)
    if edits.is_channels_last:
        vars(module)["forward"] = _ChannelsLast(module)
    return module


def of_given(given: GivenModel, edits: Edits, dtype: str) -> nn.Module:
    """In the user's own process, and in the dtype that was measured."""
    module = copy.deepcopy(given.function)
    device = str(next(iter(tree_tensors((given.args, given.kwargs, [*module.parameters()]))), torch.empty(0)).device)
    place(module, device, dtype)
    args, kwargs = pytree.tree_map_only(Tensor, lambda one: placed(one, device, dtype), with_tensors_made(given, 0))
    return edited(module, args, kwargs, edits)


def _add_shortcuts(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], edits: Edits) -> None:
    copies = {id(one): duplicate(one) for one in tree_tensors((args, kwargs))}
    args, kwargs = pytree.tree_map_only(Tensor, lambda one: copies[id(one)], (tuple(args), dict(kwargs)))
    buffers, trace = {name: one.clone() for name, one in module.named_buffers()}, ModuleTrace(module)
    trace.run(lambda: module(*args, **kwargs), [*copies.values()])
    for name, buffer in module.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    by_call: dict[ModuleCall, dict[Any, Any]] = {}
    for replacement in edits.replacements:
        for site in (one for one in replacement.sites if not obstacle_to(one, trace)):
            *others, last = (trace.nodes[number] for number in site.nodes)
            function = _function_of(replacement)
            if replacement.is_native:
                function = kernels.load(replacement.call.op, last.meta["val"].device.type)
            by_call.setdefault(trace.owners[last], {})[last] = others, [trace.nodes[n] for n in site.inputs], function
    folds = (shortcuts.folding_once if edits.folds_once else shortcuts.folding_each_call) if edits.folds else None
    for call in trace.calls:
        if call in by_call or (folds and shortcuts.foldable_pairs(call)):
            with contextlib.suppress(Unsupported):  # the survey has said so
                shortcuts.add_replay(call, by_call.get(call, {}), folds)


def obstacle_to(site: CallSite, trace: ModuleTrace) -> str | None:
    """Return why a call site cannot be replaced safely."""
    owners = {trace.owners.get(trace.nodes[number]) for number in site.nodes}
    if len(owners) > 1 or (call := owners.pop()) is None:
        return "it spans several modules"
    try:
        shortcuts.replay_of(call, {}, None)
    except Unsupported as obstacle:
        return f"in {type(call.module).__name__}, {obstacle}"
    return None


def _is_image(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dim() == 4


class _ChannelsLast:
    """Stands in the `forward` of a model whose weights are in that format, which its convolutions then follow.

    Images go back to the layout that they came in. A model that cannot view its tensors so returns to the usual one.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._forward = module, vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward or partial(type(self._module).forward, self._module)
        try:
            result = forward(*args, **kwargs)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            self._module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            return forward(*args, **kwargs)
        if all(one.is_contiguous() for one in tree_tensors((args, kwargs)) if _is_image(one)):
            return pytree.tree_map_only(Tensor, lambda one: one.contiguous() if _is_image(one) else one, result)
        return result


def _function_of(replacement: Replacement) -> Callable[..., Any]:
    numbers = {let.name: number for number, let in enumerate(replacement.call.lets)}
    timed = replace(replacement.call, lets=())
    program = Program([rebuild(timed, lambda node: Input(numbers[node.name]) if isinstance(node, Let) else node)])

    def suggestion(*tensors: Tensor) -> Any:
        return program.function(*program.frame(0, tensors))

    return suggestion
