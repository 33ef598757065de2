"""The calls in one step of a model or a function that are worth advice."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import SuggestionKind
from benchmark.base.worker.torch_private import tree_tensors
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.tree import Call, walk
from benchmark.calls.worker import operators, selection
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.commands.advise.messages import Survey, Target
from benchmark.commands.advise.worker import patterns
from benchmark.commands.advise.worker.faster import obstacle_to
from benchmark.commands.advise.worker.module_calls import ModuleCall, ModuleTrace
from benchmark.commands.advise.worker.shortcuts import foldable_pairs
from benchmark.commands.advise.worker.subgraphs import Subgraph, is_view
from benchmark.commands.advise.worker.tracing import FunctionTrace, is_operator, name_of, place_of
from benchmark.commands.advise.worker.trying import Original
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import module_names, shared_model
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.process.messages import CaseFacts
from benchmark.process.worker.devices import device_for
from benchmark.rules.rewrites import RewriteRule

_OF_ONEDNN = re.compile(r"conv|linear|matmul|^(add|b|badd)?b?mm$|gelu|lstm")
_LEAST_SHARE = 0.005  # of a step's time
_LEAST_TURNS = 16  # of one operator, on one line of one module
_SAMPLED = 2**12


def settings_for(trace: FunctionTrace, settings: Settings) -> tuple[SuggestionKind, ...]:
    if settings.device != "cpu":
        return ()
    values = (tensor for node in trace.nodes for tensor in tree_tensors(node.meta.get("val")))
    found = {
        SuggestionKind.DENORMALS: any(map(_has_denormals, values)),
        SuggestionKind.LIBRARY: any(_OF_ONEDNN.search(name_of(node)) for node in trace.nodes),
    }
    return tuple(filter(found.get, found))


def _has_denormals(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16) or tensor.layout != torch.strided:
        return False
    sizes = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1].abs()
    return bool(((sizes > 0) & (sizes < torch.finfo(tensor.dtype).tiny)).any())


def survey(case: Case, settings: Settings, seed: int, rules: Sequence[RewriteRule]) -> Survey | None:
    """None for a call that shows all its operators itself."""
    if not (step := _step(case, settings, seed)):
        return None
    function, inputs, names, root = step
    for _ in range(2):  # the first is cold
        trace = ModuleTrace(root, device_for(str(settings.device)), names)
        trace.run(function, inputs)
    editor, targets = Editor(trace.graph), dict[Call, Target]()
    count = sum(map(is_operator, trace.nodes))
    for subgraph in _subgraphs(trace, editor, _Comparer(settings, seed), rules):
        with contextlib.suppress(UsageError):
            if isinstance(case, ModelCase) or len(subgraph.operators) < count:
                if subgraph.call not in targets:
                    targets[subgraph.call] = Target(
                        selection.identify(Case((parse_call(str(subgraph.call)),))), is_inner=True
                    )
                target = targets[subgraph.call]
                target.is_pattern = len(subgraph.operators) > 1
                target.cost_us += subgraph.cost_us
                target.places += dict.fromkeys(map(place_of, subgraph.operators))
                target.sites.append(subgraph.site)
    worthy = [one for one in targets.values() if one.cost_us >= _LEAST_SHARE * trace.spent_us]
    for target in worthy:
        target.case = replace(target.case, count=len(target.sites))
        if isinstance(case, ModelCase):
            target.obstacles = {site: why for site in target.sites if (why := obstacle_to(site, trace))}
    pairs = [pair for call in trace.calls if not call.obstacle for pair in foldable_pairs(call).items()]
    turns = Counter((place_of(node), node.target) for node in trace.nodes if is_operator(node) and not is_view(node))
    return Survey(
        worthy,
        settings_for(trace, settings),
        has_images=any(name_of(node) in ("conv2d", "conv_transpose2d") for node in trace.nodes),
        foldable=[place_of(_operators_of(norm)[-1]) for _, norm in pairs],
        folded_nodes=frozenset(node.meta["number"] for pair in pairs for one in pair for node in _operators_of(one)),
        loops=list({place: calls for (place, _), calls in turns.items() if calls >= _LEAST_TURNS}.items()),
    )


def _operators_of(call: ModuleCall) -> list[fx.Node]:
    return [step for step in call.steps if isinstance(step, fx.Node)]


def _step(
    case: Case, settings: Settings, seed: int
) -> tuple[Callable[[], Any], list[Tensor], dict[int, str], nn.Module] | None:
    """Return what runs it, its inputs, the names of its modules, and the one whose calls are followed."""
    if isinstance(case, ModelCase):
        model = shared_model(case, settings, seed)
        return (
            lambda: model.module(*model.bind(0, model.inputs[0])),
            model.inputs[0],
            module_names(model.module),
            model.module,
        )
    prepared = PreparedCall(case.calls, settings, seed, CaseFacts())
    if not (prepared.modules or any(isinstance(one, Call) and operators.is_users(one.op) for one in walk(case.calls))):
        return None
    frame = prepared.bind(0, prepared.inputs[0])
    names = {key: name for module in prepared.modules for key, name in module_names(module).items()}
    return lambda: prepared.function(*frame), prepared.inputs[0], names, nn.Module()


class _Comparer:
    """A model repeats its layers, so each pair of calls is compared once."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self._made_by, self._known = (settings, seed), dict[tuple[Call, Call], bool]()
        self._original: Original | None = None

    def agree(self, call: Call, other: Call, is_coarse: bool) -> bool:
        if (call, other) not in self._known:
            self._known[call, other] = False
            with contextlib.suppress(Exception):  # such as indices that only the model's own values make valid
                if self._original is None or self._original.call != call:
                    self._original = Original(call, *self._made_by)
                self._known[call, other] = self._original.tried(other, is_coarse) is not None
        return self._known[call, other]


def _subgraphs(
    trace: FunctionTrace, editor: Editor, comparer: _Comparer, rules: Sequence[RewriteRule]
) -> Iterator[Subgraph]:
    """Each operator, and the larger subgraphs that something else could stand for."""
    for root in trace.nodes:
        if root.op != "call_function" or not root.users or "val" not in root.meta:
            continue
        used = [*root.users] if isinstance(root.meta["val"], list | tuple) else []
        found = (
            [Subgraph([root, *used] if len(used) == 1 else [root])] if is_operator(root) and not is_view(root) else []
        )
        found = [subgraph for subgraph in found if subgraph.inputs and subgraph.is_sound(editor)]
        with contextlib.suppress(UsageError):
            for subgraph, call, idea, _ in (
                patterns.rewrites(root, rules) if isinstance(root.meta["val"], Tensor) else ()
            ):
                if len(subgraph.operators) > 1 and subgraph not in found and subgraph.is_sound(editor):
                    found += (
                        [subgraph]
                        if comparer.agree(subgraph.call, subgraph.with_lets(call), idea.lowers_precision)
                        else []
                    )
        yield from found
