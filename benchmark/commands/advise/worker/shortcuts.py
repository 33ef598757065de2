"""A faster `forward` for one module, which runs only where it is known to do what the module's own code does.

It replays the module's own operators with some replaced. The modules inside are called as ever, and weights are read
on each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from benchmark.base.errors import Unsupported
from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.commands.advise.worker.module_calls import ModuleCall, State

# By the last node of a call site: its other nodes, its inputs, and the function that stands for them.
Replacements = Mapping[fx.Node, tuple[Collection[fx.Node], Collection[fx.Node], Callable[..., Any]]]

_PLAIN = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
_CONVOLUTIONS: dict[type, type] = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


class _Strayed(Exception):
    """A module inside has answered in another form than it did in the trace."""


def _form(held: Any) -> Any:
    """Return all but the tensors' values, with which of them are one tensor."""
    leaves, structure = pytree.tree_flatten(held)
    places = {id(one): place for place, one in enumerate(leaves)}
    return structure, [
        (type(one), one.shape, one.stride(), one.dtype, one.device, places[id(one)])
        if isinstance(one, Tensor) and one.layout == torch.strided and not one.is_nested
        else (type(one), one if isinstance(one, _PLAIN[1:]) else object())
        for one in leaves
    ]


class _Pattern:
    """Some arguments or a result, into which other tensors can be put."""

    def __init__(self, held: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(held)
        if other := next((type(one) for one in leaves if not isinstance(one, _PLAIN)), None):
            raise Unsupported(f"it passes on a {other.__name__}")
        self._leaves = [... if isinstance(one, Tensor) else one for one in leaves]

    def filled(self, tensors: Collection[Tensor]) -> Any:
        rest = iter(tensors)
        return pytree.tree_unflatten([next(rest) if one is ... else one for one in self._leaves], self._structure)


class Shortcut:
    """Stands in a module's `forward`. A copy or a saved module has the module's own code again."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._state = module, State(module)
        self.replays: list[tuple[Any, Callable[..., Any]]] = []  # each with the form of its arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain_inference(args, kwargs) and self._state.holds():
            form = _form((args, kwargs))
            if replay := next((replay for known, replay in self.replays if known == form), None):
                try:
                    return replay(*tree_tensors((args, kwargs)))
                except _Strayed:
                    pass
        return type(self._module).forward(self._module, *args, **kwargs)

    def _is_plain_inference(self, args: Any, kwargs: Any) -> bool:
        """A trace does not hold custom backward passes or autocast's choices."""
        tensors = tree_tensors((args, kwargs))
        if torch.is_grad_enabled() and any(one.requires_grad for one in (*tensors, *self._module.parameters())):
            return False
        is_autocast = any(torch.is_autocast_enabled(kind) for kind in {"cpu", *(one.device.type for one in tensors)})
        return not (is_autocast or torch.compiler.is_compiling() or torch.jit.is_tracing())

    def __reduce__(self) -> Any:
        return partial, (type(self._module).forward, self._module)


def add_replay(call: ModuleCall, replacements: Replacements, folds: Callable[..., Any] | None) -> None:
    module, replay = call.module, replay_of(call, replacements, folds)
    vars(module).setdefault("forward", Shortcut(module)).replays.append((_form(call.arguments), replay))


def replay_of(call: ModuleCall, replacements: Replacements, folds: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return a function of the call's tensors. Raises Unsupported if that could differ from the module's code."""
    if call.obstacle:
        raise Unsupported(call.obstacle)
    _Pattern(call.arguments)
    module, graph = call.module, fx.Graph()
    known = {id(one): graph.placeholder(f"input_{n}") for n, one in enumerate(tree_tensors(call.arguments))}
    weights = {id(one): name for name, one in (*module.named_parameters(), *module.named_buffers())}
    names = {id(one): name for name, one in module.named_modules()}

    def node_for(value: Any) -> fx.Node:
        if id(value) not in known and id(value) not in weights:
            raise Unsupported("it uses a tensor that is neither an input nor one of its weights")
        return known.get(id(value)) or emit(partial(operator.attrgetter(weights[id(value)]), module), [])

    def emit(function: Callable[..., Any], inputs: Collection[Any]) -> fx.Node:
        def step(*values: Any) -> Any:
            return function(*values)

        return graph.call_function(step, tuple(map(node_for, inputs)))

    pairs = foldable_pairs(call) if folds else {}
    skipped = {*pairs, *(node for nodes, _, _ in replacements.values() for node in nodes)}
    layers = {norm: layer for layer, norm in pairs.items()}
    for step in (
        one for one in call.steps if one not in skipped and (isinstance(one, ModuleCall) or "number" in one.meta)
    ):
        if isinstance(step, ModuleCall):
            first = layers.get(step, step)
            if not {id(first.module), id(step.module)} <= names.keys():
                raise Unsupported("it calls a module that it does not hold")
            getters = [partial(module.get_submodule, names[id(one.module)]) for one in dict.fromkeys([first, step])]
            inner = folds(*getters) if folds and first is not step else partial(_call_inside, getters[0])
            made = emit(_checked(inner, first, step), tree_tensors(first.arguments))
            for place, tensor in enumerate(tree_tensors(step.result)):
                known[id(tensor)] = graph.call_function(operator.getitem, (made, place))
        elif step in replacements:
            _, inputs, function = replacements[step]
            known[id(step.meta["val"])] = emit(function, [node.meta["val"] for node in inputs])
        else:
            known[id(step.meta["val"])] = graph.node_copy(step, lambda node: node_for(node.meta["val"]))
    graph.output([*map(node_for, tree_tensors(call.result))])
    for node in graph.nodes:
        node.meta = {}
    run, result = fx.GraphModule(nn.Module(), graph).forward, _Pattern(call.result)
    return lambda *tensors: result.filled(run(*tensors))


def _call_inside(find: Callable[[], nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    return find()(*args, **kwargs)


def _checked(function: Callable[..., Any], first: ModuleCall, last: ModuleCall) -> Callable[..., list[Tensor]]:
    arguments, form = _Pattern(first.arguments), _form(last.result)
    _Pattern(last.result)

    def call(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = arguments.filled(tensors)
        if _form(result := function(*args, **kwargs)) != form:
            raise _Strayed
        return tree_tensors(result)

    return call


# Folding


def foldable_pairs(call: ModuleCall) -> dict[ModuleCall, ModuleCall]:
    """Return each convolution whose result goes straight into a BatchNorm with running statistics, and nowhere else."""
    found: dict[ModuleCall, ModuleCall] = {}
    for layer, norm in zip(call.steps, call.steps[1:], strict=False):
        if not (isinstance(layer, ModuleCall) and isinstance(norm, ModuleCall)):
            continue
        if _CONVOLUTIONS.get(type(layer.module)) is type(norm.module) and norm.module.running_mean is not None:
            users = [step for step in (*call.steps, None) if any(one is layer.result for one in _read_by(step, call))]
            found |= {layer: norm} if users == [norm] else {}
    return found


def _read_by(step: fx.Node | ModuleCall | None, call: ModuleCall) -> list[Any]:
    if isinstance(step, fx.Node):
        return [node.meta["val"] for node in step.all_input_nodes]
    return tree_tensors(step.arguments if step else call.result)


def _folded_weights(layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return nn.utils.fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)


def folding_each_call(find_layer: Callable[[], Any], find_norm: Callable[[], Any]) -> Callable[[Tensor], Tensor]:
    """Nothing is kept, since a write through `.data` leaves no sign by which a kept weight could be renewed."""
    first = find_layer(), find_norm()

    def folded(tensor: Tensor) -> Tensor:
        layer, norm = pair = find_layer(), find_norm()
        if pair != first or norm.training or any(map(torch_private.has_forward_hooks, pair)):
            return norm(layer(tensor))
        return torch_private.convolve(layer, tensor, *_folded_weights(layer, norm))

    return folded


def folding_once(find_layer: Callable[[], Any], find_norm: Callable[[], Any]) -> Callable[[Tensor], Tensor]:
    """Only to measure what `fuse_conv_bn_eval` would gain."""
    layer, weights = find_layer(), _folded_weights(find_layer(), find_norm())
    return lambda tensor: torch_private.convolve(layer, tensor, *weights)
