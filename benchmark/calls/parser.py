"""Text to `Call`. Calls come in files from other people, so the text is parsed and never evaluated."""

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
Trees = list[tuple[str, ast.expr]]

_TEXT = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|#.*"""  # in which no sign counts
_WITH = re.compile(rf"{_TEXT}|(\bwith\s+)(?=\w+\s*=)")
_TURN = re.compile(rf"{_TEXT}|(\|\|)")
_THOUSANDS = re.compile(rf"{_TEXT}|(?<![\w.])(\d{{1,3}}(?:,\d{{3}})*,0\d\d)(?![\d.])")
_BAR_BETWEEN_CALLS = re.compile(r"(?<=\)) \| (?=[\w.]+\()")


def parse_call(text: str, variables: Mapping[str, Any] | None = None, lets: Lets = ()) -> Call:
    """`variables` gives values to the names of a sweep. Of `lets`, those count that the text needs."""
    with _reading(text):
        if calls := calls_joined_by_bars(text, variables):
            call = f"{calls[0].op}(...)"
            raise UsageError(
                f"write {call} || {call} to rotate through the calls, or ({call} | {call}) for Python's operator"
            )
        statements, own = _parts(text)
        reader, needed = Reader(variables or {}), _needed(statements, [*_trees(lets), *own])
        untimed, statements = _with_forward([one for one in [*_trees(lets), *own] if one[0] in needed], statements)
        for name, tree in untimed:
            reader.let(name, tree)
        call = reader.statements(statements)
    if not isinstance(call, Call):
        raise UsageError(f"{one_line(text, 80)!r} is not a call; write one such as relu(T([1024, 1024]))")
    return replace(call, lets=reader.lets_of(call))


def parse_rotation(text: str, variables: Mapping[str, Any], lets: Lets = ()) -> list[Call]:
    """Return the calls that `||` joins in the text, or its single call."""
    return [parse_call(part, variables, lets) for part in _split(_TURN, text)]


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
    """Anything that may be an argument of a call."""
    with _reading(text):
        return Reader(variables or {}).read(_syntax_tree(text, "eval").body)


def names_in(text: str, lets: Lets = ()) -> set[str]:
    """The bare names that the text uses as values, itself or through `lets`."""
    with _reading(text):
        parts = map(_parts, _split(_TURN, text))
        return {name for statements, own in parts for name in _needed(statements, [*_trees(lets), *own])}


@contextlib.contextmanager
def _reading(text: str) -> Iterator[None]:
    try:
        if len(text) > MAX_LENGTH:
            raise UsageError(f"a call may have at most {MAX_LENGTH:,} characters")
        yield
    except UsageError as error:
        raise UsageError(f"{error} (in {one_line(text, 80)})") from None


def _split(sign: re.Pattern[str], text: str) -> list[str]:
    ends = [0, *(end for match in sign.finditer(text) if match[1] for end in match.span()), len(text)]
    return [text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]


def _parts(text: str) -> tuple[list[ast.stmt], Trees]:
    """What is timed, and the lets that follow `with`."""
    timed, *rest = _split(_WITH, text)
    match _syntax_tree(f"f({', '.join(rest)}\n)", "eval").body:
        case ast.Call(func=ast.Name(), args=[], keywords=keywords) if all(item.arg for item in keywords):
            return _syntax_tree(timed, "exec").body, [(str(item.arg), item.value) for item in keywords]
    raise UsageError("name the inputs as in x @ y with x=T([64, 64]), y=T([64])")


def _with_forward(lets: Trees, statements: list[ast.stmt]) -> tuple[Trees, list[ast.stmt]]:
    """For `loss.backward()`, the lets that lead from the inputs and modules to the loss are the forward pass."""
    match statements:
        case [ast.Expr(ast.Call(func=ast.Attribute(value=loss, attr="backward")))]:
            tensors = {name for name, tree in lets if any(isinstance(node, ast.Call) for node in ast.walk(tree))}
            path = _needed([loss], lets)
            steps = [(name, tree) for name, tree in lets if name in path and _used(tree, tensors) & tensors]
            steps = [(name, tree) for name, tree in steps if "nn." not in ast.unparse(tree)]
            forward: list[ast.stmt] = [ast.Assign([ast.Name(name)], tree) for name, tree in steps]
            timed = {id(tree) for _, tree in steps}
            return [one for one in lets if id(one[1]) not in timed], forward + statements
    return lets, statements


def _trees(lets: Lets) -> Trees:
    return [(name, _syntax_tree(text, "eval", f"{name}={one_line(text, 60)}").body) for name, text in lets]


def _used(tree: ast.AST, callables: Container[str]) -> set[str]:
    """A name that is called is a function's, unless it is among `callables`."""
    nodes = list(ast.walk(tree))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {one.id for one in nodes if isinstance(one, ast.Name) and (id(one) not in called or one.id in callables)}


def _needed(statements: Sequence[ast.AST], lets: Trees) -> set[str]:
    known = {name for name, _ in lets}
    needed = {name for statement in statements for name in _used(statement, known)}
    for name, tree in reversed(lets):
        if name in needed:
            needed |= _used(tree, known)
    return needed


def _syntax_tree(text: str, mode: str, what: str = "the call") -> Any:
    if number := next((match[1] for match in _THOUSANDS.finditer(text) if match[1]), None):
        raise UsageError(f"write {number.replace(',', '')} without commas, or put a space after each")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode=mode)
    except SyntaxError as error:
        raise UsageError(f"cannot read {what}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise UsageError(f"cannot read {what}") from None
