"""What a view shows, before it has a format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

R = TypeVar("R")

# "code" is a call or a name from a user's file. Every kind of cell is escaped as its format needs.
Style = Literal["text", "code", "number"]


@dataclass(frozen=True)
class Column(Generic[R]):
    heading: str
    cell: Callable[[R], Any]  # None or "" for an empty cell
    style: Style = "number"
    spare: int = 0  # a terminal that lacks room leaves out the highest first, and never 0


def field_column(name: str, heading: str | None = None, style: Style = "text") -> Column[Any]:
    return Column(heading or name, attrgetter(name), style)


@dataclass
class Table:
    headings: list[str]
    styles: list[Style]
    cells: list[list[str]]
    title: str | None = None
    folded: bool = False  # closed at first, where the format can do that
    spare: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Listing:
    """Lines to be shown as they are, such as a command to copy."""

    lines: Sequence[str]


class LeftOut(str):
    """A paragraph about the rows that a table had no room for."""


@dataclass
class Document:
    title: str
    parts: list[str | Table | Listing] = field(default_factory=list)  # a string is a paragraph


def table(columns: Iterable[Column[R]], rows: Sequence[R], title: str | None = None, folded: bool = False) -> Table:
    """Leaves out the columns that would be empty."""
    filled = [(column, [_text(column.cell(row)) for row in rows]) for column in columns]
    filled = [(column, cells) for column, cells in filled if any(cells)]
    cells = [list(line) for line in zip(*(cells for _, cells in filled), strict=True)]
    kept = [column for column, _ in filled]
    return Table([c.heading for c in kept], [c.style for c in kept], cells, title, folded, [c.spare for c in kept])


def _text(value: Any) -> str:
    return "" if value is None else str(value)
