"""Finds other calls that give one call's result.

The call is traced once, and each expression in its text is matched with the node of the trace that it has made.
Rewrites are found in the trace, where one formula looks the same however it was written. They are then put into the
user's own text, and count only if that gives the original's values.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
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
from benchmark.calls.worker import operators, outputs, selection
from benchmark.calls.worker.state import rewind_all
from benchmark.commands.advise.messages import Idea, Proposal, Proposed
from benchmark.commands.advise.worker import expressions, patterns, rewriting, transforms
from benchmark.commands.advise.worker.reusing import Reuser
from benchmark.commands.advise.worker.subgraphs import Rewrite, Subgraph, is_view
from benchmark.commands.advise.worker.surveying import settings_for
from benchmark.commands.advise.worker.tracing import FunctionTrace, arguments_of, is_operator
from benchmark.commands.advise.worker.trying import Original
from benchmark.models.worker.rewrite.editor import Editor
from benchmark.rules.rewrites import RewriteRule
from benchmark.rules.user_rules import USER_RULES, register

Guesses = Iterator[tuple[Call, Idea]]  # whole calls that may stand for the original

_RECORDER = "opperf_noting"  # the name under which a traced call reaches `_TracedCall._record`
_LARGE_BYTES = 2**17  # from this size on, glibc may map a tensor's pages anew
_MOST_SUBCALLS = 3  # that the transforms are tried on, beside the whole call
_SECONDS = 5.0  # for the rewrites, and again for the transforms
_FORMS_WITHOUT_VALUE = (CallForm.STATEMENTS, CallForm.ASSIGNMENT, CallForm.UPDATE)


def propose(case: Case, settings: Settings, seed: int, rules: Sequence[RewriteRule]) -> Proposed:
    """Return the calls that give the case's values on its inputs, each with a rough time, or why there can be none."""
    if len(case.calls) > 1:
        return Proposed(obstacle="it is a rotation")
    call = expressions.with_named_inputs(case.calls[0])
    original = Original(call, settings, seed)
    proposed = Proposed(expressions.python_of(call), tuple(let.name for let in call.lets if holds(let, T)))
    if original.has_setup or not proposed.names:
        return replace(proposed, obstacle="it has no inputs that could be changed")
    traced = _TracedCall(original, call)
    proposed.settings = settings_for(traced.trace, settings)
    proposed.allocates_much = traced.allocates_much
    if traced.writes_to_inputs:
        return replace(proposed, obstacle="it writes to an input")
    if not original.is_steady:
        return replace(proposed, obstacle="it draws random numbers; a let would draw an input only once")
    known = {call}
    for guesses in (_rewritten(original, traced, rules), traced.transformed()):
        deadline = time.monotonic() + _SECONDS
        for guess, idea in guesses:
            if guess not in known:
                known.add(guess)
                proposed.proposals += _proposals(original, case, guess, idea)
            if time.monotonic() > deadline:
                break
    if proposed.allocates_much:
        proposed.reusing = [*_reusing_proposals(original, case, traced)]
    return proposed


def audit(rules: Sequence[RewriteRule], settings: Settings) -> list[str]:
    """Return a warning for each rule that does not replace its own example."""
    warnings = []
    for rule in rules:
        try:
            original = Original(expressions.with_named_inputs(rule.example_call), replace(settings, dtype="float32"), 0)
            if _TracedCall(original, original.call).is_rewritten_by(rule):
                continue
            fault = original.objection or "it uses a name that the example does not give, or leaves out a tensor"
        except Exception as error:
            fault = f"the example does not run: {describe(error)}"
        warnings.append(f"the rewrite {rule.instead!r} does not replace {rule.example!r}: {one_line(fault, 200)}")
    return warnings


def _rewritten(original: Original, traced: _TracedCall, rules: Sequence[RewriteRule]) -> Guesses:
    """Yield the rewrites of the call as it is written, and then those inside functions such as `F.normalize`."""
    yield from traced.rewritten(rules)
    with contextlib.suppress(UsageError):  # an operator inside has an argument that a call cannot state
        inlined = traced.inlined()
        if inlined and original.tried(inlined):
            yield from _TracedCall(original, inlined).rewritten(rules)


def _case_with(case: Case, call: Call) -> Case:
    """Return the case with another call, as a command would read it. Raises UsageError if that nests too deeply."""
    return selection.identify(replace(case, calls=(parse_call(str(call)),), label=None, op=""))


def _proposals(original: Original, case: Case, guess: Call, idea: Idea) -> Iterator[Proposal]:
    """Yield the guess if it gives the original's values. If it has lost their contiguity, yield it with a copy too."""
    equivalent = original.tried(guess, idea.lowers_precision)
    if not equivalent:
        return
    with contextlib.suppress(UsageError):
        other = _case_with(case, guess)
        python = expressions.python_of(other.calls[0])
        if SuggestionKind.NATIVE in idea.kinds:
            device = str(original.settings.device).partition(":")[0]
            python = f"from benchmark import kernels; signed_log1p = kernels.load('signed_log1p', {device!r}); {python}"
        result = equivalent.result
        keeps_strides = original.has_strides_of(result)
        yield Proposal(other, idea, python, keeps_strides, original.rough_ratio(equivalent.function))
        if keeps_strides or not (isinstance(result, Tensor) and isinstance(original.result, Tensor)):
            return
        if original.result.is_contiguous() and not result.is_contiguous():
            copied = parse_value("x.contiguous()", {"x": replace(guess, lets=())})
            yield from _proposals(original, case, replace(copied, lets=guess.lets), idea)


def _reusing_proposals(original: Original, case: Case, traced: _TracedCall) -> Iterator[Proposal]:
    """Yield the forms of the call that allocate less and give its values."""
    for guess, idea, setup in traced.reuser().forms():
        guess = original.on_its_values(guess)
        if original.agrees_on_copies(guess):
            with contextlib.suppress(UsageError):
                other = _case_with(case, guess)
                python = expressions.python_of(other.calls[0])
                yield Proposal(other, idea, f"{setup}\n{python}" if setup else python, setup=setup)


@dataclass
class _Evaluated:
    """An expression of the call's text, and what it gave when the call was traced."""

    expression: Any
    value: Any = None
    node: fx.Node | None = None  # for several tensors, the operator that has made them
    own_us: float = 0.0  # without the expressions inside it


class _TracedCall:
    """A call that has run once on the original's inputs, with each expression of its text tied to its trace."""

    def __init__(self, original: Original, call: Call) -> None:
        self._original = original
        self._call = call
        self._timed = replace(call, lets=())
        self._evaluated: dict[int, _Evaluated] = {}  # by the id of the expression
        self._recording_names: dict[str, Named] = {}
        self._recorded_us = 0.0
        self.trace = FunctionTrace(original.device)

        register(_RECORDER, self._record)
        try:
            prepared = original.prepared(replace(self._with_recorders(self._timed), lets=call.lets))
        finally:
            del USER_RULES[_RECORDER]
        inputs = prepared.inputs[0]
        arguments = prepared.bind(0, inputs)
        rewind_all()
        self._result = self.trace.run(lambda: prepared.function(*arguments), inputs)

        nodes = self.trace.nodes
        self._editor = Editor(self.trace.graph)
        self.writes_to_inputs = self._editor.writes_to(nodes[: len(inputs)], nodes[0], nodes[-1])
        self._calls = self._expressions_by_node(Call)  # these can be replaced
        self._operands = self._expressions_by_node(object)  # these can be used in a replacement

    # Tying the text to the trace

    def _with_recorders(self, expression: Any) -> Any:
        """Return a copy in which each expression that depends on an input passes its value through `_record`."""
        if not holds(expression, T):
            return expression
        if isinstance(expression, Let):
            return self._recorder(expression, expression)
        if isinstance(expression, Named):
            if expression.name not in self._recording_names:
                value = self._recorder(expression, self._with_recorders(expression.value))
                self._recording_names[expression.name] = Named(expression.name, value)
            return self._recording_names[expression.name]
        copy = with_children(expression, [*map(self._with_recorders, children(expression))])
        if isinstance(expression, Call) and expression.form not in _FORMS_WITHOUT_VALUE:
            return self._recorder(expression, copy)
        return copy

    def _recorder(self, expression: Any, copy: Any) -> Call:
        """Return a call that evaluates `copy`, and records the value as that of `expression`."""
        self._evaluated.setdefault(id(expression), _Evaluated(expression))
        return Call(_RECORDER, (copy, id(expression)))

    def _record(self, value: Any, key: int) -> Any:
        """Note an expression's value, its node and its time, and pass the value on."""
        evaluated = self._evaluated[key]
        evaluated.value = value
        evaluated.own_us = self.trace.spent_us - self._recorded_us
        self._recorded_us = self.trace.spent_us
        if isinstance(value, Tensor):
            evaluated.node = self.trace.node_of(value)
        elif tensors := outputs.tensors_in(value):
            evaluated.node = next(iter(self.trace.node_of(tensors[0]).all_input_nodes), None)
        return value

    def _expressions_by_node(self, kind: type) -> dict[fx.Node, Any]:
        """Return, for each node, the outermost expression of this kind that gives it. A name beats what it names.

        An operator with several results counts if more than one of them is used.
        """
        by_node = {}
        for evaluated in sorted(self._evaluated.values(), key=lambda item: isinstance(item.expression, Named)):
            node = evaluated.node
            if node and isinstance(evaluated.expression, kind):
                gives_several = isinstance(node.meta["val"], tuple) and len(node.users) > 1
                if isinstance(evaluated.value, Tensor) or gives_several:
                    by_node[node] = evaluated.expression
        return by_node

    # Rewrites

    def rewritten(self, rules: Sequence[RewriteRule]) -> Guesses:
        """Yield the call under each rewrite that gives the original's values, starting from its last operator."""
        roots = [node for node in reversed(self.trace.nodes) if node in self._calls]
        single = (rewrite for root in roots for rewrite in patterns.rewrites(root, rules))
        return self._equivalents(itertools.chain(single, rewriting.joint_rewrites(roots, rules)))

    def is_rewritten_by(self, rule: RewriteRule) -> bool:
        """Return whether this one rule gives an equivalent. Rewrites that need no rule do not count."""
        roots = [node for node in reversed(self.trace.nodes) if node in self._calls]
        single = (rewrite for root in roots for rewrite in rewriting.rewrites(root, [rule]))
        return any(self._equivalents(itertools.chain(single, rewriting.joint_rewrites(roots, [rule]))))

    def _equivalents(self, rewrites: Iterator[Rewrite]) -> Guesses:
        """Put each rewrite into the call, and yield those that give the original's values."""
        solved_groups: set[object] = set()
        known = {self._call}
        for subgraph, template, idea, group in rewrites:
            is_written = self._operands.keys() >= set(subgraph.inputs)
            if group in solved_groups or not is_written or not subgraph.is_sound(self._editor):
                continue
            guess = expressions.replaced(self._call, self._replacements(subgraph, template))
            if guess in known:
                continue
            known.add(guess)
            if self._original.tried(guess, idea.lowers_precision):
                if group is not None:
                    solved_groups.add(group)
                yield guess, idea

    def _replacements(self, subgraph: Subgraph, template: Call) -> dict[Call, Any]:
        """Return the expressions that give the subgraph's results, each with what the template puts in its place."""
        names = expressions.free_names(self._call)
        expression = self._on_operands(subgraph, template, names)
        results = dict(enumerate(subgraph.joint_results))
        if not results and isinstance(expression, tuple) and isinstance(subgraph.root.meta["val"], tuple):
            # A plain tuple has no fields such as `.values`, so the expressions that take a result are replaced.
            results = {user.args[1]: user for user in subgraph.root.users}  # type: ignore[misc]
        if not results or not all(node in self._calls for node in results.values()):
            return {self._calls[subgraph.root]: expression}
        if not isinstance(expression, tuple):
            whole = {"x": Named(next(names), expression)}
            expression = tuple(parse_value(f"x[{position}]", whole) for position in results)
        return {self._calls[results[position]]: item for position, item in enumerate(expression) if position in results}

    def _on_operands(self, subgraph: Subgraph, template: Call, names: Iterator[str]) -> Any:
        """Return a template with the call's own expressions in the place of the subgraph's lets."""
        values = {let.name: self._operands[node] for node, let in subgraph.lets.items()}
        return expressions.substituted(template, values, names)

    def inlined(self) -> Call | None:
        """Return the call with one of torch's composite functions written out as its operators, or None if it has none.

        That is the costliest function that runs several operators, as `F.normalize` does.
        """
        for evaluated in sorted(self._evaluated.values(), key=lambda item: -item.own_us):
            call = evaluated.expression
            if not (isinstance(call, Call) and call.form is CallForm.FUNCTION) or operators.is_users(call.op):
                continue
            if evaluated.node and isinstance(evaluated.value, Tensor) and self._calls.get(evaluated.node) is call:
                subgraph = self._own_subgraph(evaluated.node)
                is_composite = sum(not is_view(node) for node in subgraph.operators) > 1
                if is_composite and self._operands.keys() >= set(subgraph.inputs) and subgraph.is_sound(self._editor):
                    expression = self._on_operands(subgraph, subgraph.call, expressions.free_names(self._call))
                    return expressions.replaced(self._call, {self._calls[evaluated.node]: expression})
        return None

    def _own_subgraph(self, root: fx.Node) -> Subgraph:
        """Return the root with all operators before it that have no expression of their own."""
        subgraph = Subgraph([root])
        while more := [node for node in subgraph.inputs if node.op == "call_function" and node not in self._operands]:
            subgraph = Subgraph.of([*subgraph.nodes, *more])
        return subgraph

    # Forms that allocate less

    @property
    def allocates_much(self) -> bool:
        """Whether an operator of the call makes a tensor that is large enough to take page faults."""
        results = [node.meta.get("val") for node in self.trace.nodes if is_operator(node) and not is_view(node)]
        dense = (tensor for tensor in outputs.tensors_in(results) if tensor.layout == torch.strided)
        return self._original.device.type == "cpu" and any(tensor.nbytes >= _LARGE_BYTES for tensor in dense)

    def reuser(self) -> Reuser:
        """Return the writer of the call's forms that work in place, or into a given tensor."""

        def may_be_a_view(expression: Any) -> bool:
            evaluated = self._evaluated.get(id(expression))
            node = evaluated.node if evaluated else None
            return node is None or not is_operator(node) or is_view(node)

        values = {key: evaluated.value for key, evaluated in self._evaluated.items()}
        return Reuser(self._call, self._timed, values, may_be_a_view)

    # Transforms

    def transformed(self) -> Guesses:
        """Yield the call with each transform applied: to all of it, and to each of its costliest subcalls."""
        lets = [node for node in walk(self._timed) if isinstance(node, Let)]
        subcalls = [self._subcall(self._timed, lets, self._result, None)]
        working = [
            evaluated
            for evaluated in self._evaluated.values()
            if isinstance(evaluated.expression, Call) and evaluated.node and not is_view(evaluated.node)
        ]
        for evaluated in sorted(working, key=lambda item: -item.own_us)[:_MOST_SUBCALLS]:
            operands = []
            for argument in children(evaluated.expression):
                operands += argument if isinstance(argument, list) else [argument]
            subcalls.append(self._subcall(evaluated.expression, operands, evaluated.value, evaluated.node))
        for subcall in subcalls:
            if isinstance(subcall.result, Tensor | tuple | list):
                for expression, idea in transforms.transformed(subcall):
                    yield expressions.replaced(self._call, {subcall.call: expression}), idea

    def _subcall(self, call: Call, operands: Sequence[Any], result: Any, node: fx.Node | None) -> transforms.Subcall:
        """Return a call with the values of its dense operands, and the axis that its node works on."""
        dense = []
        for operand in operands:
            evaluated = self._evaluated.get(id(operand))
            if evaluated and isinstance(evaluated.value, Tensor) and evaluated.value.layout == torch.strided:
                dense.append((operand, evaluated.value))
        dim = arguments_of(node).get("dim") if node and is_operator(node) else None
        if isinstance(dim, list | tuple) and len(dim) == 1:
            dim = dim[0]
        names = functools.partial(expressions.free_names, self._call)
        return transforms.Subcall(call, dense, result, names, dim if isinstance(dim, int) else None)
