"""Decides which cases a run consists of: picks them from the catalogue, or gives a user's their canonical names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, unknown
from benchmark.calls.cases import Case
from benchmark.calls.forms import CallForm
from benchmark.calls.tree import PYTHON_PREFIX, Call, Let, Named, children, rebuild, tensors_of, walk
from benchmark.calls.worker import members, operators, values
from benchmark.calls.worker.set_up import builds_module, names_variable, only_set_up
from benchmark.process.messages import Selection
from benchmark.rules.aliases import operator_of
from benchmark.rules.llm_params import llm_cases
from benchmark.rules.rule import RULES, Rule


def select_rules(selection: Selection) -> list[Rule]:
    """Return the rules that `--category` and `--op` choose, in the catalogue's order."""
    rules = list(operators.all_rules().values())
    categories = sorted({rule.category for rule in rules})
    for category in selection.categories:
        if category not in categories:
            raise unknown("category", category, categories)
    if selection.categories:
        rules = [rule for rule in rules if rule.category in selection.categories]
    chosen: set[str] = set()
    for pattern in selection.ops:
        bare = pattern.removeprefix("torch.").removeprefix("nn.functional.")
        names = [rule.name for rule in rules if fnmatchcase(rule.name, pattern) or fnmatchcase(rule.name, bare)]
        if not names:
            raise _no_match(pattern, rules)
        chosen.update(names)
    return [rule for rule in rules if rule.name in chosen or not selection.ops]


def describe_rules(selection: Selection) -> list[dict[str, Any]]:
    """Return a description of each chosen rule with its cases, for `opperf list`."""
    if selection.preset == "llm":
        return _describe_llm(selection)
    return [
        {
            "op": rule.name,
            "category": rule.category,
            "backward": rule.backward,
            "cases": [str(call) for call in rule.calls(selection.preset)],
        }
        for rule in select_rules(selection)
    ]


def _describe_llm(selection: Selection) -> list[dict[str, Any]]:
    """Return what `describe_rules` does for the preset `llm`, where an operator has cases in several categories."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for case in _select_llm(selection):
        groups.setdefault((case.op, case.category), []).append(case.text)
    return [
        {
            "op": op,
            "category": category,
            "backward": RULES[op].backward and str(category).endswith("/training"),
            "cases": texts,
        }
        for (op, category), texts in groups.items()
    ]


def _select_llm(selection: Selection) -> list[Case]:
    """Return the chosen cases of the preset `llm`, whose categories are models and phases."""
    ops = {rule.name for rule in select_rules(Selection(ops=selection.ops))}
    return [case for case in llm_cases(selection.categories) if case.op in ops]


def _no_match(pattern: str, rules: list[Rule]) -> UsageError:
    """Return the error for a pattern of `--op` that matches none of `rules`."""
    if rule := operators.rule_of(pattern):
        return UsageError(f"{pattern} is in the category {rule.category}, which is not selected")
    if operators.find(pattern):
        return UsageError(f"{pattern} has no default cases; give a call, such as '{pattern}(T([1024, 1024]))'")
    return unknown("operator", pattern, [rule.name for rule in rules])


def select(selection: Selection, dtype: str) -> list[Case]:
    """Return the catalogue's cases that the selection chooses, for a run of `dtype`."""
    if selection.preset == "llm":
        return _select_llm(selection)
    is_default = selection.preset == "default"
    return [
        Case((call,), op=rule.name, category=rule.category, backends=rule.backends if is_default else ())
        for rule in select_rules(selection)
        for call in dict.fromkeys(rule.calls(selection.preset, dtype_of(dtype).kind))
    ]


def identify(case: Case) -> Case:
    """Return a user's case with canonical function names, and with its `op` and `category` filled in.

    An unknown name is a UsageError, except that a file may name `aten` operators of another torch release.
    """
    if case.count is not None and case.calls[0].op.startswith("aten.") and not operators.find(case.calls[0].op):
        return replace(case, op=operator_of(case.calls[0].op), category="custom")
    calls = tuple(map(_canonical, case.calls))
    for spec in tensors_of(calls[0]):
        values.check_generator(spec.values)
    for variable in filter(names_variable, walk(calls[0])):
        operators.loaded_variable(variable.name)
    if builds_module(calls[0]):
        raise only_set_up(calls[0].op)
    names = list(_timed_names(calls[0], set())) or [calls[0].op]
    op = operator_of(names[0]) if names[0].startswith("aten.") else names[0]
    rule = operators.related_rule(names[0])
    if len(names) > 1:
        return replace(case, calls=calls, op="+".join(dict.fromkeys(names)), category="expression")
    return replace(case, calls=calls, op=op, category=rule.category if rule else "custom")


def _timed_names(node: Any, seen: set[str]) -> Iterator[str]:
    """Yield the names of the operators that are timed, the outermost first. A module goes by its class."""
    if isinstance(node, Let) or builds_module(node) or (isinstance(node, Named) and node.name in seen):
        return
    parts = children(node)
    if isinstance(node, Named):
        seen.add(node.name)
    elif isinstance(node, Call) and node.form is CallForm.APPLICATION:
        yield getattr(_owner(parts.pop(len(node.lets))), "op", node.op)
    elif isinstance(node, Call) and node.form is not CallForm.STATEMENTS:
        runs_operator = node.form is not CallForm.ATTRIBUTE or node.op in operators.PROPERTIES  # .T does, .shape not
        if runs_operator:
            yield node.op.removeprefix(PYTHON_PREFIX)
    for part in parts:
        yield from _timed_names(part, seen)


def _owner(node: Any) -> Any:
    """Return what a chain of members starts from: the value of `m` for `m.layers[0].weight`."""
    while isinstance(node, Named) or getattr(node, "form", None) in (
        CallForm.METHOD,
        CallForm.ATTRIBUTE,
        CallForm.SUBSCRIPT,
    ):
        node = node.value if isinstance(node, Named) else node.args[0]
    return node


def narrow(cases: list[Case], selection: Selection) -> list[Case]:
    """Return the cases that are in the selection's categories and match its operators. Either may be left open."""
    if selection.categories:
        cases = [case for case in cases if case.category in selection.categories]
    if selection.ops:
        cases = [case for case in cases if any(_matches(case, pattern) for pattern in selection.ops)]
    return cases


def _matches(case: Case, pattern: str) -> bool:
    """Return whether a pattern of `--op` matches the case's operator, by its name in tables or in the call."""
    return fnmatchcase(case.op, pattern) or any(fnmatchcase(call.op, pattern) for call in case.calls[:1])


def _canonical(call: Call) -> Call:
    """Return the call with each function under its canonical name, and refuse members that are not allowed.

    The members of a module are checked later, since they are known only once it is made.
    """
    nodes = list(walk(call))
    assigned: list[Any] = list(call.lets)
    if call.form is CallForm.STATEMENTS:
        assigned += call.args
    # A function keeps its longer name where the shorter one would read back as a name that the call defines.
    taken = {node.name for node in assigned if isinstance(node, Named)}
    taken |= {f"{node.name}." for node in nodes if isinstance(node, Named)}

    def renamed(node: Any) -> Any:
        if isinstance(node, Call) and node.form is CallForm.FUNCTION:
            name = operators.canonical(node.op)
            return node if "".join(name.partition(".")[:2]) in taken else replace(node, op=name)
        if isinstance(node, Call) and node.form in (CallForm.METHOD, CallForm.ATTRIBUTE):
            owner = _owner(node)
            may_be_module = (
                builds_module(owner) or isinstance(owner, list | tuple) or operators.is_users(getattr(owner, "op", ""))
            )
            if not may_be_module:
                members.checked(node)
        return node

    return rebuild(call, renamed)
