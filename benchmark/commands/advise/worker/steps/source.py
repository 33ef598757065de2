"""Finds the lines and the names in the user's code that a suggestion refers to."""

from __future__ import annotations

import ast
import copy
import linecache
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from benchmark.models.worker.places import is_library_frame, source_line, users_frame
from benchmark.process.messages import Place


class Line(NamedTuple):
    """A line of the user's code."""

    path: str
    number: int
    file: str  # the path as it is shown

    @property
    def place(self) -> Place:
        return Place(line=f"{self.file}:{self.number}")


class LineEdit(NamedTuple):
    """Some code as it stands, and what to write in its place."""

    original: str
    python: str
    place: Place


def line_of(frame: FrameType | None) -> Line:
    """Return the line that a frame is running. Without a frame, it is a line of no file."""
    if frame is None:
        return Line("", 0, "<no file>")
    return Line(frame.f_code.co_filename, frame.f_lineno, source_line(frame).rpartition(":")[0])


def users_frames() -> list[FrameType]:
    """Return the running frames outside torch and opperf, the innermost first."""
    frames = []
    frame = users_frame()
    while frame:
        if not is_library_frame(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames


def name_in_use(value: Any, frames: Iterable[FrameType]) -> str | None:
    """Return the outermost variable that holds a value, such as "model" or "self.net", or None if there is none."""
    for frame in reversed([*frames]):
        if frame.f_code.co_filename.startswith("<frozen"):
            continue
        variables = frame.f_globals | dict(frame.f_locals)
        attributes = getattr(variables.get("self"), "__dict__", {})
        variables |= {f"self.{name}": held for name, held in attributes.items()}
        for name, held in variables.items():
            if held is value and name != "self":
                return name
    return None


@cache
def _parsed(path: str) -> tuple[str, list[ast.stmt]]:
    """Return a file's text, and its assignments, returns and expression statements. None, if it cannot be read."""
    text = "".join(linecache.getlines(path))
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return text, []
    simple = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return
    return text, [node for node in nodes if isinstance(node, simple)]


def statements_at(line: Line) -> list[ast.stmt]:
    """Return the simple statements that cover a line."""
    return [node for node in _parsed(line.path)[1] if node.lineno <= line.number <= (node.end_lineno or 0)]


def edit_of(line: Line, statement: ast.stmt, edited: ast.AST) -> LineEdit:
    """Return the edit that replaces a statement in the file of `line`."""
    original = ast.get_source_segment(_parsed(line.path)[0], statement) or ast.unparse(statement)
    return LineEdit(original, ast.unparse(edited), line._replace(number=statement.lineno).place)


def calls_in(tree: ast.AST, *names: str) -> Iterator[ast.Call]:
    """Yield the calls of functions or methods with one of these names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) in names:
            yield node


def statements_calling(name: str, files: Iterable[Line]) -> list[tuple[Line, ast.stmt]]:
    """Return the statements that call a function of this name, in the files of the given lines."""
    by_path = {line.path: line for line in files}
    return [(line, node) for path, line in by_path.items() for node in _parsed(path)[1] if any(calls_in(node, name))]


def with_flag(
    line: Line, statement: ast.stmt, function: str, flag: str, dropped: str = "", value: bool | str = True
) -> LineEdit | None:
    """Return the edit that passes `flag=value` to a function, and no longer the keyword `dropped`.

    Returns None if the statement does not call it exactly once, or passes `**options`, which may hold either keyword.
    """
    edited = copy.deepcopy(statement)
    calls = list(calls_in(edited, function))
    if len(calls) != 1 or any(keyword.arg is None for keyword in calls[0].keywords):
        return None
    kept = [keyword for keyword in calls[0].keywords if keyword.arg not in (flag, dropped)]
    calls[0].keywords = [*kept, ast.keyword(flag, ast.Constant(value))]
    return edit_of(line, statement, edited)
