"""Traces one step of a model or a function, and lists the calls in it that are worth advice."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from benchmark.calls.worker.state import CallState
from benchmark.commands.advise.messages import Survey, Target
from benchmark.commands.advise.worker import patterns, rewriting
from benchmark.commands.advise.worker.faster import obstacle_to
from benchmark.commands.advise.worker.module_calls import ModuleCall, ModuleTrace
from benchmark.commands.advise.worker.shortcuts import foldable_pairs
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, is_view
from benchmark.commands.advise.worker.tracing import FunctionTrace, is_operator, name_of, place_of
from benchmark.commands.advise.worker.trying import Original
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import module_names, shared_model
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.process.messages import CaseFacts, Place
from benchmark.process.worker.devices import device_for
from benchmark.rules.rewrites import RewriteRule

_ONEDNN_OPERATORS = re.compile(r"conv|linear|matmul|^(add|b|badd)?b?mm$|gelu|lstm")
_LEAST_SHARE = 0.005  # a call that takes less of a step's time is not searched
_LEAST_LOOP_CALLS = 16  # so many calls of one operator, on one line of one module, count as a loop
_SAMPLED_ELEMENTS = 2**12  # of a tensor are looked at for denormal numbers


class Step(NamedTuple):
    """One step of a model or a function, ready to run."""

    run: Callable[[], Any]
    inputs: list[Tensor]
    module_names: dict[int, str]  # by the id of each module
    root: nn.Module  # the calls of the modules inside it are followed
    state: CallState = CallState([])  # what a run changes, such as a key-value cache
    run_on_copies: Callable[[], Any] = tuple  # the same as `run`, on copies of the inputs

    def learn_state(self) -> None:
        """Find out what a run changes, so that `state.rewind` can put it back."""
        self.state.learn(self.run_on_copies, self.inputs)


def settings_for(trace: FunctionTrace, settings: Settings) -> tuple[SuggestionKind, ...]:
    """Return the kinds of setting that could matter to the traced code, beyond the number of threads."""
    if settings.device != "cpu":
        return ()
    kinds = []
    if any(_has_denormals(tensor) for node in trace.nodes for tensor in tree_tensors(node.meta.get("val"))):
        kinds.append(SuggestionKind.DENORMALS)
    if any(_ONEDNN_OPERATORS.search(name_of(node)) for node in trace.nodes):
        kinds.append(SuggestionKind.LIBRARY)
    return tuple(kinds)


def _has_denormals(tensor: Tensor) -> bool:
    """Return whether a sample of the tensor holds a denormal number."""
    if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16) or tensor.layout != torch.strided:
        return False
    sizes = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS | 1].abs()
    return bool(((sizes > 0) & (sizes < torch.finfo(tensor.dtype).tiny)).any())


def survey(case: Case, settings: Settings, seed: int, rules: Sequence[RewriteRule]) -> Survey | None:
    """Trace a case, and return what could be changed inside it. None for a call that shows all its operators itself."""
    if not (step := step_of(case, settings, seed)):
        return None
    with torch.no_grad():
        step.learn_state()
    trace = _warm_trace(step, settings)
    subgraphs = _subgraphs(trace, _Comparer(settings, seed), rules)
    pairs = [pair for call in trace.calls if not call.obstacle for pair in foldable_pairs(call).items()]
    return Survey(
        _targets(trace, subgraphs, isinstance(case, ModelCase), trace.spent_us),
        settings_for(trace, settings),
        has_images=any(name_of(node) in ("conv2d", "conv_transpose2d") for node in trace.nodes),
        foldable=[place_of(_operators_of(norm)[-1]) for _, norm in pairs],
        folded_nodes=frozenset(node.meta["number"] for pair in pairs for call in pair for node in _operators_of(call)),
        loops=_loops(trace),
    )


def costly_calls(
    step: Step, settings: Settings, seed: int, rules: Sequence[RewriteRule], whole_us: float
) -> list[Target]:
    """Trace a model's forward pass, and return the calls that take a notable share of a training step of `whole_us`."""
    trace = _warm_trace(step, settings)
    subgraphs = _subgraphs(trace, _Comparer(settings, seed), rules)
    return _targets(trace, subgraphs, False, whole_us)


def _warm_trace(step: Step, settings: Settings) -> ModuleTrace:
    """Trace the step twice, since the first run is cold, and return the second trace."""
    for _ in range(2):
        trace = ModuleTrace(step.root, device_for(str(settings.device)), step.module_names)
        trace.run(step.run, step.inputs)
        step.state.rewind()
    return trace


def _targets(trace: ModuleTrace, subgraphs: Iterator[Subgraph], is_model: bool, whole_us: float) -> list[Target]:
    """Group the subgraphs by the call that they make, and return those calls that take a notable share of the step."""
    operator_count = sum(map(is_operator, trace.nodes))
    targets: dict[Call, Target] = {}
    for subgraph in subgraphs:
        if not (is_model or subgraph.joint_results) and len(subgraph.operators) >= operator_count:
            continue  # it is the whole call, which has been searched already
        with contextlib.suppress(UsageError):  # the call language cannot express it
            if subgraph.call not in targets:
                case = selection.identify(Case((parse_call(str(subgraph.call)),)))
                targets[subgraph.call] = Target(case, is_inner=True)
            target = targets[subgraph.call]
            target.is_pattern = len(subgraph.operators) > 1
            target.cost_us += subgraph.cost_us
            target.places += dict.fromkeys(map(place_of, subgraph.operators))
            target.sites.append(subgraph.site)
    costly = [target for target in targets.values() if target.cost_us >= _LEAST_SHARE * whole_us]
    for target in costly:
        target.case = replace(target.case, count=len(target.sites))
        if is_model:
            target.obstacles = {site: why for site in target.sites if (why := obstacle_to(site, trace))}
    return costly


def _loops(trace: FunctionTrace) -> list[tuple[Place, int]]:
    """Return the places that call one operator many times, each with the number of calls."""
    counts = Counter((place_of(node), node.target) for node in trace.nodes if is_operator(node) and not is_view(node))
    return list({place: calls for (place, _), calls in counts.items() if calls >= _LEAST_LOOP_CALLS}.items())


def _operators_of(call: ModuleCall) -> list[fx.Node]:
    """Return the nodes of a module's own code, without those of the modules that it calls."""
    return [step for step in call.steps if isinstance(step, fx.Node)]


def step_of(case: Case, settings: Settings, seed: int) -> Step | None:
    """Return how to run a case, or None if it calls neither a module nor a function of the user's."""
    if isinstance(case, ModelCase):
        model = shared_model(case, settings, seed)
        inputs = model.inputs[0]
        module = model.module
        names = module_names(module)
        return Step(lambda: module(*model.bind(0, inputs)), inputs, names, module, model.state, model.call_on_copies)
    prepared = PreparedCall(case.calls, settings, seed, CaseFacts())
    calls_users_code = any(isinstance(node, Call) and operators.is_users(node.op) for node in walk(case.calls))
    if not (prepared.modules or calls_users_code):
        return None
    frame = prepared.bind(0, prepared.inputs[0])
    names = {key: name for module in prepared.modules for key, name in module_names(module).items()}
    run = partial(prepared.function, *frame)
    return Step(run, prepared.inputs[0], names, nn.Module(), prepared.state, prepared.call_on_copies)


class _Comparer:
    """Finds whether two calls agree. A model repeats its layers, so it compares each pair only once."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._known: dict[tuple[Call, Call], bool] = {}
        self._original: Original | None = None

    def agree(self, call: Call, other: Call, is_coarse: bool) -> bool:
        """Return whether `other` gives the result of `call`, to bfloat16's precision if `is_coarse`."""
        if (call, other) not in self._known:
            self._known[call, other] = False
            with contextlib.suppress(Exception):  # such as indices that only the model's own values make valid
                if self._original is None or self._original.call != call:
                    self._original = Original(call, self._settings, self._seed)
                self._known[call, other] = self._original.tried(other, is_coarse) is not None
        return self._known[call, other]


def _subgraphs(trace: FunctionTrace, comparer: _Comparer, rules: Sequence[RewriteRule]) -> Iterator[Subgraph]:
    """Yield each operator by itself, and each larger subgraph for which a rule has a replacement that agrees.

    That may give two results at once, as `topk` does for the first values and indices of a sort.
    """
    editor = Editor(trace.graph)
    roots = [node for node in trace.nodes if node.op == "call_function" and node.users and "val" in node.meta]
    for root in roots:
        subgraphs = []
        if is_operator(root) and not is_view(root):
            # An operator of whose several results only one is used goes together with the choice of that one.
            uses_one_result = isinstance(root.meta["val"], list | tuple) and len(root.users) == 1
            single = Subgraph([root, *root.users] if uses_one_result else [root])
            if single.inputs and single.is_sound(editor):
                subgraphs.append(single)
        if isinstance(root.meta["val"], Tensor):
            subgraphs += _replaceable(patterns.rewrites(root, rules), editor, comparer)
        yield from subgraphs
    yield from _replaceable(rewriting.joint_rewrites(roots, rules), editor, comparer)


def _replaceable(rewrites: Iterator[Rewrite], editor: Editor, comparer: _Comparer) -> list[Subgraph]:
    """Return each subgraph of several operators that one of the rewrites can stand for."""
    subgraphs = []
    with contextlib.suppress(UsageError):
        for subgraph, call, idea, _ in rewrites:
            is_new = len(subgraph.operators) > 1 and subgraph not in subgraphs and subgraph.is_sound(editor)
            if is_new and comparer.agree(subgraph.call, subgraph.with_lets(call), idea.lowers_precision):
                subgraphs.append(subgraph)
    return subgraphs
