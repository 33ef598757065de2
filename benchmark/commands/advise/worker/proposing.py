"""Other calls that give one call's result."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from benchmark.base.errors import UsageError, describe, one_line
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.calls.forms import CallForm
from benchmark.calls.parser import parse_call, parse_value
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Let, Named, children, holds, walk, with_children
from benchmark.calls.worker import outputs, selection
from benchmark.commands.advise.messages import Idea, Proposal, Proposed
from benchmark.commands.advise.worker import expressions, patterns, transforms
from benchmark.commands.advise.worker.reusing import Reuser
from benchmark.commands.advise.worker.subgraphs import is_view
from benchmark.commands.advise.worker.surveying import settings_for
from benchmark.commands.advise.worker.tracing import FunctionTrace, arguments_of, is_operator
from benchmark.commands.advise.worker.trying import Original
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.rules.rewrites import RewriteRule
from benchmark.rules.user_rules import USER_RULES, register

_NOTING = "opperf_noting"
_LARGE_BYTES = 2**17
_MOST_PARTS = 3  # that the transforms are tried on, beside the whole
_SECONDS = 5.0  # for the rewrites, and again for the transforms
_UNNOTED = (CallForm.STATEMENTS, CallForm.ASSIGNMENT, CallForm.UPDATE)


@dataclass
class _Noted:
    """A node of the call's tree, once it has run."""

    written: Any
    value: Any = None
    node: fx.Node | None = None
    own_us: float = 0.0


def propose(case: Case, settings: Settings, seed: int, rules: Sequence[RewriteRule]) -> Proposed:
    if len(case.calls) > 1:
        return Proposed(obstacle="it is a rotation")
    original = Original(call := expressions.with_named_inputs(case.calls[0]), settings, seed)
    found = Proposed(expressions.python_of(call), tuple(let.name for let in call.lets if holds(let, T)))
    if original.has_setup or not found.names:
        return replace(found, obstacle="it has no inputs that could be changed")
    proposer = _Proposer(original)
    found.settings = settings_for(proposer.trace, settings)
    found.allocates_much = proposer.allocates_much
    if proposer.writes_to_inputs:
        return replace(found, obstacle="it writes to an input")
    if not original.is_steady:
        return replace(found, obstacle="it draws random numbers; a let would draw an input only once")
    known = {call}
    for guesses in (proposer.rewritten(rules), proposer.by_transforms()):
        end = time.monotonic() + _SECONDS
        for guess, idea in guesses:
            found.proposals += [] if guess in known else _proposals(original, case, guess, idea)
            known.add(guess)
            if time.monotonic() > end:
                break
    if found.allocates_much:
        found.reusing = [*_reusing(original, case, proposer)]
    return found


def audit(rules: Sequence[RewriteRule], settings: Settings) -> list[str]:
    """A line for each one that does not replace its own example."""
    found = []
    for one in rules:
        try:
            original = Original(expressions.with_named_inputs(one.example_call), replace(settings, dtype="float32"), 0)
            if any(_Proposer(original).rewritten([one])):
                continue
            fault = original.objection or "it uses a name that the example does not give, or leaves out a tensor"
        except Exception as error:
            fault = f"the example does not run: {describe(error)}"
        found.append(f"the rewrite {one.instead!r} does not replace {one.example!r}: {one_line(fault, 200)}")
    return found


def _proposals(original: Original, case: Case, call: Call, idea: Idea) -> Iterator[Proposal]:
    """If the result has other strides, also with a copy that mends them."""
    if not (tried := original.tried(call, idea.lowers_precision)):
        return
    with contextlib.suppress(UsageError):  # too deep for a command
        other = selection.identify(replace(case, calls=(parse_call(str(call)),), label=None, op=""))
        keeps, python = original.has_strides_of(tried[1]), expressions.python_of(other.calls[0])
        if SuggestionKind.NATIVE in idea.kinds:
            device = str(original.settings.device).partition(":")[0]
            python = f"from benchmark import kernels; signed_log1p = kernels.load('signed_log1p', {device!r}); {python}"
        yield Proposal(other, idea, python, keeps, original.rough_ratio(tried[0]))
        if (
            not keeps
            and isinstance(tried[1], Tensor)
            and not tried[1].is_contiguous()
            and original.result.is_contiguous()
        ):
            timed = replace(call, lets=())
            yield from _proposals(
                original, case, replace(parse_value("x.contiguous()", {"x": timed}), lets=call.lets), idea
            )


def _reusing(original: Original, case: Case, proposer: _Proposer) -> Iterator[Proposal]:
    for call, idea, setup in proposer.reuser().forms():
        if original.agrees_on_copies(call := original.on_its_values(call)):
            with contextlib.suppress(UsageError):  # too deep for a command
                other = selection.identify(replace(case, calls=(parse_call(str(call)),), label=None, op=""))
                python = "\n".join(filter(None, [setup, expressions.python_of(other.calls[0])]))
                yield Proposal(other, idea, python, setup=setup)


class _Proposer:
    def __init__(self, original: Original) -> None:
        self._original, self._call = original, original.call
        self._timed = replace(self._call, lets=())
        self._noted: dict[int, _Noted] = {}  # by the id of what is written
        self._wrapped: dict[str, Named] = {}
        self.trace, self._spent_us = FunctionTrace(original.device), 0.0
        register(_NOTING, self._note)
        try:
            prepared = original.prepared(replace(self._noting(self._timed), lets=self._call.lets))
        finally:
            del USER_RULES[_NOTING]
        frame = prepared.bind(0, prepared.inputs[0])
        self._result = self.trace.run(lambda: prepared.function(*frame), prepared.inputs[0])
        self._editor, given = Editor(self.trace.graph), self.trace.nodes[: len(prepared.inputs[0])]
        self.writes_to_inputs = self._editor.writes_to(given, self.trace.nodes[0], self.trace.nodes[-1])

    def _noting(self, node: Any) -> Any:
        """A copy in which each expression of the inputs reports its value."""
        if not holds(node, T):
            return node
        if type(node) is Named:
            if node.name not in self._wrapped:
                self._wrapped[node.name] = Named(node.name, self._reporting(node, self._noting(node.value)))
            return self._wrapped[node.name]
        if isinstance(node, Let):
            return self._reporting(node, node)
        made = with_children(node, [*map(self._noting, children(node))])
        return self._reporting(node, made) if isinstance(node, Call) and node.form not in _UNNOTED else made

    def _reporting(self, written: Any, made: Any) -> Call:
        self._noted.setdefault(id(written), _Noted(written))
        return Call(_NOTING, (made, id(written)))

    def _note(self, value: Any, key: int) -> Any:
        noted = self._noted[key]
        noted.value, noted.own_us, self._spent_us = value, self.trace.spent_us - self._spent_us, self.trace.spent_us
        if isinstance(value, Tensor):
            noted.node = self.trace.node_of(value)
        elif tensors := outputs.tensors_in(value):
            noted.node = next(iter(self.trace.node_of(tensors[0]).all_input_nodes), None)
        return value

    def _written_as(self, kind: type) -> dict[fx.Node | None, Any]:
        """Each node of the trace as the outermost expression that gives it. A name goes before what it names."""
        found = sorted(self._noted.values(), key=lambda one: isinstance(one.written, Named))
        return {
            one.node: one.written for one in found if isinstance(one.written, kind) and isinstance(one.value, Tensor)
        }

    def rewritten(self, rules: Sequence[RewriteRule]) -> Iterator[tuple[Call, Idea]]:
        roots, written, done = self._written_as(Call), self._written_as(object), set[object]()
        for root in (node for node in self.trace.nodes[::-1] if node in roots):
            for subgraph, template, idea, rule in patterns.rewrites(root, rules):
                if rule in done or not (written.keys() >= set(subgraph.inputs) and subgraph.is_sound(self._editor)):
                    continue
                values = {let.name: written[node] for node, let in subgraph.lets.items()}
                made = expressions.substituted(template, values, expressions.free_names(self._call))
                if self._original.tried(
                    call := expressions.replaced(self._call, roots[root], made), idea.lowers_precision
                ):
                    done |= {rule} - {None}
                    yield call, idea

    @property
    def allocates_much(self) -> bool:
        """Whether an operator of the call makes a tensor that is large enough to take page faults."""
        made = (node.meta.get("val") for node in self.trace.nodes if is_operator(node) and not is_view(node))
        dense = (tensor for tensor in outputs.tensors_in([*made]) if tensor.layout == torch.strided)
        return self._original.device.type == "cpu" and any(tensor.nbytes >= _LARGE_BYTES for tensor in dense)

    def reuser(self) -> Reuser:
        def is_a_view(written: Any) -> bool:
            node = self._noted[id(written)].node if id(written) in self._noted else None
            return node is None or not is_operator(node) or is_view(node)

        return Reuser(self._call, self._timed, {key: noted.value for key, noted in self._noted.items()}, is_a_view)

    def by_transforms(self) -> Iterator[tuple[Call, Idea]]:
        calls = [one for one in self._noted.values() if isinstance(one.written, Call) and one.node]
        calls = [one for one in calls if one.node and not is_view(one.node)]
        lets = [node for node in walk(self._timed) if isinstance(node, Let)]
        parts = [self._part(self._timed, lets, self._result, None)]
        for one in sorted(calls, key=lambda one: -one.own_us)[:_MOST_PARTS]:
            items = [
                item for child in children(one.written) for item in (child if isinstance(child, list) else [child])
            ]
            parts.append(self._part(one.written, items, one.value, one.node))
        for part in parts:
            for made, idea in transforms.transformed(part) if isinstance(part.result, Tensor | tuple | list) else ():
                yield expressions.replaced(self._call, part.call, made), idea

    def _part(self, call: Call, operands: Sequence[Any], result: Any, node: fx.Node | None) -> transforms.Subcall:
        values = [(one, self._noted[id(one)].value) for one in operands if id(one) in self._noted]
        values = [(one, value) for one, value in values if isinstance(value, Tensor) and value.layout == torch.strided]
        dim = arguments_of(node).get("dim") if node and is_operator(node) else None
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        names = functools.partial(expressions.free_names, self._call)
        return transforms.Subcall(call, values, result, names, dim if isinstance(dim, int) else None)
