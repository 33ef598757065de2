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
from benchmark.calls.worker.snapshot import Snapshot
from benchmark.commands.advise.messages import CallSite, Edits, Replacement
from benchmark.commands.advise.worker import shortcuts
from benchmark.commands.advise.worker.module_calls import ModuleCall, ModuleTrace
from benchmark.commands.advise.worker.steps.linear_weights import RECIPES
from benchmark.models.cases import GivenModel
from benchmark.models.worker.models import with_tensors_made


def edited(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], edits: Edits, shares_weights: bool = False
) -> nn.Module:
    """Return a copy in eval mode. The call sites of `edits` are those of a trace of this call.

    With `shares_weights` they stay in the original's memory. A copy's alignment would pass for their gain.
    """
    weights = [weight for weight in module.parameters() if shares_weights and type(weight) is nn.Parameter]
    module = copy.deepcopy(module, {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in weights})
    module.eval()
    if edits.weights:
        RECIPES[edits.weights].apply(module)
    if edits.is_channels_last:
        assert not edits.replacements, "a replacement has been measured in the usual layout"
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if edits.replacements or edits.folds:
        _add_shortcuts(module, args, kwargs, edits)
    if edits.is_channels_last:
        vars(module)["forward"] = _ChannelsLast(module)
    return module


def edited_given(given: GivenModel, edits: Edits, dtype: str) -> nn.Module:
    """Return an edited copy of a module that was given to the API, in the dtype that was measured.

    This runs in the user's own process.
    """
    module = copy.deepcopy(given.function)
    tensors = tree_tensors((given.args, given.kwargs, [*module.parameters()]))
    device = str(tensors[0].device if tensors else torch.get_default_device())
    place(module, device, dtype)
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda tensor: placed(tensor, device, dtype), with_tensors_made(given, 0)
    )
    return edited(module, args, kwargs, edits)


def _trace_without_effects(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ModuleTrace:
    """Trace one call of the module, and leave its inputs, buffers and other state as they were."""
    copies = {id(tensor): duplicate(tensor) for tensor in tree_tensors((args, kwargs))}
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], (tuple(args), dict(kwargs)))
    before = Snapshot([module, args, kwargs], copies.values(), is_complete=True)
    trace = ModuleTrace(module)
    trace.run(lambda: module(*args, **kwargs), [*copies.values()])
    before.restore()
    return trace


def _add_shortcuts(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], edits: Edits) -> None:
    """Give a shortcut to each submodule that has a replaced call or a BatchNorm to fold."""
    trace = _trace_without_effects(module, args, kwargs)
    by_call: dict[ModuleCall, list[shortcuts.ReplacedSite]] = {}
    for replacement in edits.replacements:
        for site in replacement.sites:
            if obstacle_to(site, trace):
                continue
            nodes, inputs, results = ([trace.nodes[number] for number in numbers] for numbers in site)
            function = _function_of(replacement)
            if replacement.is_native:
                function = kernels.load(replacement.call.op, results[0].meta["val"].device.type)
            replaced = shortcuts.ReplacedSite(nodes, inputs, results, function)
            by_call.setdefault(trace.owners[nodes[0]], []).append(replaced)
    folds = None
    if edits.folds:
        folds = shortcuts.folding_once if edits.folds_once else shortcuts.folding_each_call
    for call in trace.calls:
        if call in by_call or (folds and shortcuts.foldable_pairs(call)):
            with contextlib.suppress(Unsupported):  # the survey has already reported why
                shortcuts.add_replay(call, by_call.get(call, []), folds)


def obstacle_to(site: CallSite, trace: ModuleTrace) -> str | None:
    """Return why a call site cannot be replaced safely, or None if it can."""
    owners = {trace.owners.get(trace.nodes[number]) for number in site.nodes}
    if len(owners) > 1 or (call := owners.pop()) is None:
        return "it spans several modules"
    try:
        shortcuts.replay_of(call, [], None)
    except Unsupported as obstacle:
        return f"in {type(call.module).__name__}, {obstacle}"
    return None


def _is_image(tensor: Tensor) -> bool:
    """Return whether the tensor has the four dimensions that channels_last needs."""
    return tensor.layout == torch.strided and tensor.dim() == 4


class _ChannelsLast:
    """Stands in the `forward` of a model whose weights are channels_last, which its convolutions then follow.

    Images go back to the layout that they came in. A model that cannot view its tensors so returns to the usual one.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._forward = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward or partial(type(self._module).forward, self._module)
        try:
            result = forward(*args, **kwargs)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            self._module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            return forward(*args, **kwargs)
        if all(tensor.is_contiguous() for tensor in tree_tensors((args, kwargs)) if _is_image(tensor)):
            return pytree.tree_map_only(Tensor, lambda leaf: leaf.contiguous() if _is_image(leaf) else leaf, result)
        return result


def _function_of(replacement: Replacement) -> Callable[..., Any]:
    """Return the replacement's call as a function of a call site's input tensors."""
    numbers = {let.name: number for number, let in enumerate(replacement.call.lets)}
    timed = replace(replacement.call, lets=())
    program = Program([rebuild(timed, lambda node: Input(numbers[node.name]) if isinstance(node, Let) else node)])

    def suggestion(*tensors: Tensor) -> Any:
        return program.function(*program.frame(0, tensors))

    return suggestion
