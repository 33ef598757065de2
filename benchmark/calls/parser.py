"""Parses a call's text into a `Call`.

Calls come in files from other people, so the text is parsed and never evaluated. This module splits off what is not
Python (`||` between the calls of a rotation, and the lets after `with`) and gives the rest to Python's parser. `reader`
then turns the syntax tree into a `Call`.
"""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.calls.reader import MAX_LENGTH, Reader
from benchmark.calls.tree import Call, has_only_functions

Lets = Sequence[tuple[str, str]]  # names and their texts
LetTrees = list[tuple[str, ast.expr]]  # names and their syntax trees

# Each pattern that is built on this one skips strings and comments, and has what it looks for in group 1.
_STRING_OR_COMMENT = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|#.*"""
_WITH = re.compile(rf"{_STRING_OR_COMMENT}|(\bwith\s+)(?=\w+\s*=)")
_DOUBLE_BAR = re.compile(rf"{_STRING_OR_COMMENT}|(\|\|)")
# A number such as 1,024, which Python would read as two.
_THOUSANDS = re.compile(rf"{_STRING_OR_COMMENT}|(?<![\w.])(\d{{1,3}}(?:,\d{{3}})*,0\d\d)(?![\d.])")
_BAR_BETWEEN_CALLS = re.compile(r"(?<=\)) \| (?=[\w.]+\()")


def parse_call(text: str, variables: Mapping[str, Any] | None = None, lets: Lets = ()) -> Call:
    """Return the call that the text describes, or raise `UsageError`.

    `variables` gives values to the names of a sweep. Of `lets`, the call takes those that it needs.
    """
    with _quoting_in_errors(text):
        if calls := calls_joined_by_bars(text, variables):
            call = f"{calls[0].op}(...)"
            raise UsageError(
                f"write {call} || {call} to rotate through the calls, or ({call} | {call}) for Python's operator"
            )
        statements, own_lets = _statements_and_lets(text)
        all_lets = [*_parse_lets(lets), *own_lets]
        needed = _names_needed(statements, all_lets)
        needed_lets = [(name, tree) for name, tree in all_lets if name in needed]
        untimed, statements = _move_forward_pass(needed_lets, statements)
        reader = Reader(variables or {})
        for name, tree in untimed:
            reader.let(name, tree)
        call = reader.statements(statements)
    if not isinstance(call, Call):
        raise UsageError(f"{one_line(text, 80)!r} is not a call; write one such as relu(T([1024, 1024]))")
    return replace(call, lets=reader.lets_of(call))


def parse_rotation(text: str, variables: Mapping[str, Any], lets: Lets = ()) -> list[Call]:
    """Return the calls that `||` joins in the text, or its single call."""
    return [parse_call(part, variables, lets) for part in _split(_DOUBLE_BAR, text)]


def calls_joined_by_bars(text: str, variables: Mapping[str, Any] | None = None) -> list[Call]:
    """Return the calls of a text such as `f(T([2])) | f(T([3]))`, and an empty list for any other text.

    Release 0.1 wrote a rotation so. Scripts still hold such labels, and to read one as Python's operator would
    silently time something else. `parse_call` therefore refuses it, and takes the operator in parentheses.
    """
    parts = _BAR_BETWEEN_CALLS.split(text)
    if len(parts) < 2:
        return []
    try:
        calls = [parse_call(part, variables) for part in parts]
    except UsageError:  # the bar stands inside a larger expression
        return []
    if all(has_only_functions(call) and call.op == calls[0].op for call in calls):
        return calls
    return []


def parse_value(text: str, variables: Mapping[str, Any] | None = None) -> Any:
    """Return the value of a text that may be any argument of a call, such as `[2, 3]` or `T([4])`."""
    with _quoting_in_errors(text):
        return Reader(variables or {}).read(_syntax_tree(text, "eval").body)


def names_in(text: str, lets: Lets = ()) -> set[str]:
    """Return the bare names that the text uses as values, itself or through `lets`."""
    names: set[str] = set()
    with _quoting_in_errors(text):
        for part in _split(_DOUBLE_BAR, text):
            statements, own_lets = _statements_and_lets(part)
            names |= _names_needed(statements, [*_parse_lets(lets), *own_lets])
    return names


@contextlib.contextmanager
def _quoting_in_errors(text: str) -> Iterator[None]:
    """Refuse a text that is too long, and add the text to any `UsageError` raised inside."""
    try:
        if len(text) > MAX_LENGTH:
            raise UsageError(f"a call may have at most {MAX_LENGTH:,} characters")
        yield
    except UsageError as error:
        raise UsageError(f"{error} (in {one_line(text, 80)})") from None


def _split(separator: re.Pattern[str], text: str) -> list[str]:
    """Split the text at a separator, except inside strings and comments."""
    parts = []
    start = 0
    for match in separator.finditer(text):
        if match[1]:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


def _statements_and_lets(text: str) -> tuple[list[ast.stmt], LetTrees]:
    """Return the syntax trees of the timed statements, and of the lets that follow `with`."""
    timed, *rest = _split(_WITH, text)
    match _syntax_tree(f"f({', '.join(rest)}\n)", "eval").body:
        case ast.Call(func=ast.Name(), args=[], keywords=keywords) if all(item.arg for item in keywords):
            return _syntax_tree(timed, "exec").body, [(str(item.arg), item.value) for item in keywords]
    raise UsageError("cannot read what follows `with`; name the inputs as in x @ y with x=T([64, 64]), y=T([64])")


def _move_forward_pass(lets: LetTrees, statements: list[ast.stmt]) -> tuple[LetTrees, list[ast.stmt]]:
    """Return the lets and the statements, with the forward pass moved from the former to the latter.

    In `loss.backward() with x=T([4]), loss=x.sum()`, the lets that lead from the inputs and modules to the loss are the
    forward pass, and must be timed. A call that is not a lone `.backward()` stays as it is.
    """
    match statements:
        case [ast.Expr(ast.Call(func=ast.Attribute(value=loss, attr="backward")))]:
            tensors = {name for name, tree in lets if any(isinstance(node, ast.Call) for node in ast.walk(tree))}
            path = _names_needed([loss], lets)
            steps = [(name, tree) for name, tree in lets if name in path and _names_used(tree, tensors) & tensors]
            steps = [(name, tree) for name, tree in steps if "nn." not in ast.unparse(tree)]
            forward: list[ast.stmt] = [ast.Assign([ast.Name(name)], tree) for name, tree in steps]
            timed = {id(tree) for _, tree in steps}
            return [(name, tree) for name, tree in lets if id(tree) not in timed], forward + statements
    return lets, statements


def _parse_lets(lets: Lets) -> LetTrees:
    """Return each let's name with its syntax tree."""
    return [(name, _syntax_tree(text, "eval", f"{name}={one_line(text, 60)}").body) for name, text in lets]


def _names_used(tree: ast.AST, callables: Container[str]) -> set[str]:
    """Return the names that a tree uses as values. A name that is called counts only if it is among `callables`."""
    nodes = list(ast.walk(tree))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return {name.id for name in names if id(name) not in called or name.id in callables}


def _names_needed(statements: Sequence[ast.AST], lets: LetTrees) -> set[str]:
    """Return the names that the statements use, themselves or through lets."""
    known = {name for name, _ in lets}
    needed = {name for statement in statements for name in _names_used(statement, known)}
    for name, tree in reversed(lets):
        if name in needed:
            needed |= _names_used(tree, known)
    return needed


def _syntax_tree(text: str, mode: str, what: str = "the call") -> Any:
    """Return `ast.parse(text, mode=mode)`. `what` names the text in the `UsageError` that a mistake raises."""
    if number := next((match[1] for match in _THOUSANDS.finditer(text) if match[1]), None):
        raise UsageError(f"write {number.replace(',', '')} without commas, or put a space after each")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode=mode)
    except SyntaxError as error:
        raise UsageError(f"cannot read {what}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise UsageError(f"cannot read {what}") from None
