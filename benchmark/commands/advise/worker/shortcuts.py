"""A faster `forward` for one module, which runs only where it is known to do what the module's own code does.

A *replay* runs the operators that a trace has seen the module call, with some of them replaced. The modules inside are
called as ever, and weights are read on each call. A *shortcut* stands in for `forward`. It runs a replay if the
arguments have the traced shapes and the module is unchanged, and the module's own code otherwise.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from benchmark.base.errors import Unsupported
from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.commands.advise.worker.module_calls import ModuleCall, State

# Takes functions that find a convolution and its BatchNorm, and returns one function that does the work of both.
Folding = Callable[..., Any]

_CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.device)
_NORM_AFTER: dict[type, type] = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


class ReplacedSite(NamedTuple):
    """Some nodes of a trace, and the function that stands for them."""

    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    results: Sequence[fx.Node]  # if there are several, the function returns a tuple
    function: Callable[..., Any]


class _UnexpectedResult(Exception):
    """A module inside has answered in another form than it did in the trace."""


def _form(nested: Any) -> Any:
    """Return all that describes nested arguments or results, apart from their tensors' values.

    That includes which of the tensors are the same one. The form of any other object equals no other form.
    """
    leaves, structure = pytree.tree_flatten(nested)
    positions = {id(leaf): position for position, leaf in enumerate(leaves)}

    def describe(leaf: Any) -> tuple[Any, ...]:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            return type(leaf), leaf.shape, leaf.stride(), leaf.dtype, leaf.device, positions[id(leaf)]
        return type(leaf), leaf if isinstance(leaf, _CONSTANT_TYPES) else object()

    return structure, [describe(leaf) for leaf in leaves]


class _Template:
    """Nested arguments or results, into which other tensors can be put."""

    def __init__(self, nested: Any) -> None:
        """Raises Unsupported if they hold anything but tensors and constants."""
        leaves, self._structure = pytree.tree_flatten(nested)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *_CONSTANT_TYPES)):
                raise Unsupported(f"it passes on a {type(leaf).__name__}")
        self._leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def filled(self, tensors: Collection[Tensor]) -> Any:
        """Return the nested values with these tensors in the place of the traced ones."""
        rest = iter(tensors)
        return pytree.tree_unflatten([next(rest) if leaf is ... else leaf for leaf in self._leaves], self._structure)


class Shortcut:
    """Stands in for a module's `forward`. A copy or a saved module has the module's own code again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._state = State(module)
        self.replays: list[tuple[Any, Callable[..., Any]]] = []  # each after the form of its arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain_inference(args, kwargs) and self._state.holds():
            form = _form((args, kwargs))
            if replay := next((replay for known, replay in self.replays if known == form), None):
                try:
                    return replay(*tree_tensors((args, kwargs)))
                except _UnexpectedResult:
                    pass
        return type(self._module).forward(self._module, *args, **kwargs)

    def _is_plain_inference(self, args: Any, kwargs: Any) -> bool:
        """Return whether the call needs no gradient, and runs without autocast, a compiler or a tracer.

        A replay holds neither custom backward passes nor autocast's choices.
        """
        tensors = tree_tensors((args, kwargs))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *self._module.parameters())):
            return False
        device_types = {"cpu", *(tensor.device.type for tensor in tensors)}
        is_autocast = any(map(torch.is_autocast_enabled, device_types))
        return not (is_autocast or torch.compiler.is_compiling() or torch.jit.is_tracing())

    def __reduce__(self) -> Any:
        return partial, (type(self._module).forward, self._module)


def add_replay(call: ModuleCall, sites: Collection[ReplacedSite], folds: Folding | None) -> None:
    """Give the call's module a shortcut for arguments like the traced ones. Raises Unsupported, as `replay_of` does."""
    replay = replay_of(call, sites, folds)
    shortcut = vars(call.module).setdefault("forward", Shortcut(call.module))
    shortcut.replays.append((_form(call.arguments), replay))


def replay_of(call: ModuleCall, sites: Collection[ReplacedSite], folds: Folding | None) -> Callable[..., Any]:
    """Return a function of the call's tensors. Raises Unsupported if that could differ from the module's code."""
    if call.obstacle:
        raise Unsupported(call.obstacle)
    _Template(call.arguments)  # only to refuse other objects
    builder = _ReplayBuilder(call)
    pairs = foldable_pairs(call) if folds else {}
    layer_before = {norm: layer for layer, norm in pairs.items()}
    # A site's first result may be read before its second is taken, so its function runs in the place of the first.
    site_at = {min(site.results, key=lambda node: node.meta["number"]): site for site in sites}
    skipped = {*pairs, *(node for site in sites for node in site.nodes if node not in site_at)}
    for step in call.steps:
        if step in skipped:
            continue
        if isinstance(step, ModuleCall):
            if folds and step in layer_before:
                layer = layer_before[step]
                builder.add_modules(folds(builder.finder(layer), builder.finder(step)), layer, step)
            else:
                builder.add_modules(partial(_call_submodule, builder.finder(step)), step, step)
        elif step in site_at:
            builder.add_replacement(site_at[step])
        elif "number" in step.meta:  # the trace has erased the others, which take results that nothing uses
            builder.add_operator(step)
    return builder.finish()


class _ReplayBuilder:
    """Builds the graph of a replay, one traced step after the other."""

    def __init__(self, call: ModuleCall) -> None:
        self._call = call
        self._graph = fx.Graph()
        module = call.module
        # All three are keyed by the id of an object of the trace.
        self._nodes = {
            id(tensor): self._graph.placeholder(f"input_{number}")
            for number, tensor in enumerate(tree_tensors(call.arguments))
        }
        self._weight_names = {
            id(weight): name for name, weight in (*module.named_parameters(), *module.named_buffers())
        }
        self._module_names = {id(submodule): name for name, submodule in module.named_modules()}

    def finder(self, inner: ModuleCall) -> Callable[[], nn.Module]:
        """Return a function that looks an inner module up by its name, so that the user may still swap it."""
        if id(inner.module) not in self._module_names:
            raise Unsupported("it calls a module that it does not hold")
        return partial(self._call.module.get_submodule, self._module_names[id(inner.module)])

    def add_modules(self, function: Callable[..., Any], first: ModuleCall, last: ModuleCall) -> None:
        """Add a function that takes the arguments of `first` and gives the result of `last`."""
        results = self._add_call(_checking_result(function, first, last), tree_tensors(first.arguments))
        self._unpack(results, tree_tensors(last.result))

    def add_replacement(self, site: ReplacedSite) -> None:
        """Add the function that stands for a site."""
        answer = self._add_call(site.function, [node.meta["val"] for node in site.inputs])
        values = [node.meta["val"] for node in site.results]
        if len(values) > 1:
            self._unpack(answer, values)
        else:
            self._nodes[id(values[0])] = answer

    def add_operator(self, step: fx.Node) -> None:
        """Add an operator as it was traced."""
        self._nodes[id(step.meta["val"])] = self._graph.node_copy(step, lambda node: self._node_for(node.meta["val"]))

    def finish(self) -> Callable[..., Any]:
        """Return the graph as a function, whose result is nested as the module's is."""
        self._graph.output([*map(self._node_for, tree_tensors(self._call.result))])
        for node in self._graph.nodes:
            node.meta = {}  # or the replay would keep the traced tensors alive
        run = fx.GraphModule(nn.Module(), self._graph).forward
        result = _Template(self._call.result)
        return lambda *tensors: result.filled(run(*tensors))

    def _node_for(self, value: Any) -> fx.Node:
        """Return the node that gives a traced value. A weight gets a node that reads it anew on each call."""
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if id(value) not in self._weight_names:
            raise Unsupported("it uses a tensor that is neither an input nor one of its weights")
        return self._add_call(partial(operator.attrgetter(self._weight_names[id(value)]), self._call.module), [])

    def _unpack(self, results: fx.Node, values: Sequence[Any]) -> None:
        """Let the items of a node's result stand for these traced values."""
        for position, value in enumerate(values):
            self._nodes[id(value)] = self._graph.call_function(operator.getitem, (results, position))

    def _add_call(self, function: Callable[..., Any], inputs: Collection[Any]) -> fx.Node:
        def step(*values: Any) -> Any:  # fx needs a target with a name, which a `partial` lacks
            return function(*values)

        return self._graph.call_function(step, tuple(map(self._node_for, inputs)))


def _call_submodule(find: Callable[[], nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    return find()(*args, **kwargs)


def _checking_result(function: Callable[..., Any], first: ModuleCall, last: ModuleCall) -> Callable[..., list[Tensor]]:
    """Return `function` on flat tensors. It raises _UnexpectedResult unless the result has the form that `last` had."""
    arguments = _Template(first.arguments)
    expected_form = _form(last.result)
    _Template(last.result)  # only to refuse other objects

    def call(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = arguments.filled(tensors)
        result = function(*args, **kwargs)
        if _form(result) != expected_form:
            raise _UnexpectedResult
        return tree_tensors(result)

    return call


# Folding a BatchNorm into the convolution before it


def foldable_pairs(call: ModuleCall) -> dict[ModuleCall, ModuleCall]:
    """Return each convolution whose result goes straight into a BatchNorm with running statistics, and nowhere else."""
    pairs: dict[ModuleCall, ModuleCall] = {}
    for layer, norm in itertools.pairwise(call.steps):
        if not (isinstance(layer, ModuleCall) and isinstance(norm, ModuleCall)):
            continue
        if _NORM_AFTER.get(type(layer.module)) is not type(norm.module) or norm.module.running_mean is None:
            continue
        readers = [step for step in call.steps if any(value is layer.result for value in _values_read_by(step))]
        is_returned = any(tensor is layer.result for tensor in tree_tensors(call.result))
        if readers == [norm] and not is_returned:
            pairs[layer] = norm
    return pairs


def _values_read_by(step: fx.Node | ModuleCall) -> list[Any]:
    if isinstance(step, fx.Node):
        return [node.meta["val"] for node in step.all_input_nodes]
    return tree_tensors(step.arguments)


def _folded_weights(layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one convolution that does the work of both."""
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return nn.utils.fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)


def folding_each_call(find_layer: Callable[[], Any], find_norm: Callable[[], Any]) -> Callable[[Tensor], Tensor]:
    """Return the pair as one convolution, whose weights are folded anew on each call.

    Nothing is kept, since a write through `.data` leaves no sign by which a kept weight could be renewed.
    """
    traced_pair = find_layer(), find_norm()

    def folded(tensor: Tensor) -> Tensor:
        layer, norm = pair = find_layer(), find_norm()
        if pair != traced_pair or norm.training or any(map(torch_private.has_forward_hooks, pair)):
            return norm(layer(tensor))
        return torch_private.convolve(layer, tensor, *_folded_weights(layer, norm))

    return folded


def folding_once(find_layer: Callable[[], Any], find_norm: Callable[[], Any]) -> Callable[[Tensor], Tensor]:
    """Return the pair as one convolution with fixed weights. It only serves to measure `fuse_conv_bn_eval`'s gain."""
    layer = find_layer()
    weights = _folded_weights(layer, find_norm())
    return lambda tensor: torch_private.convolve(layer, tensor, *weights)
