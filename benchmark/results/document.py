"""The document: what a view shows of a result, before it has a format.

A view builds one `Document`, and the terminal's text, the Markdown and the HTML page all render that. So no format
works out a number or a sentence of its own. Some parts are for the page alone, and the other formats skip them:
charts, headline figures, and the details of an opened row.

    TIME = number_column("time", lambda row: row.time_us, format_time, meaning="the mean time of one call")
    Document("Times", [
        "A paragraph.",
        Chart("Slowest", "The time of one call.", bars(rows, [TIME], label=lambda row: row.case)),
        table([field_column("case", style="code"), TIME], rows),
    ])

`charts.py` has the kinds of drawing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from benchmark.base.vocabulary import Term

R = TypeVar("R")

# "code" is a call or a name from a user's file. "choice" is text from a short list, such as a verdict or a dtype, by
# which the page can filter; several are separated by ", ". Every kind of cell is escaped as its format needs.
Style = Literal["text", "choice", "code", "number"]
Copied = str | Sequence[str] | None  # a command, lines of code, or nothing


@dataclass(frozen=True)
class Column(Generic[R]):
    """A column of a table: its heading, and how to get its cell from a row."""

    heading: str
    cell: Callable[[R], Any]  # None or "" for an empty cell
    style: Style = "number"
    spare: int = 0  # a screen that lacks room leaves out the highest first, and never 0
    meaning: str = ""  # for the legend, which explains only the columns that are shown
    value: Callable[[R], float | None] | None = None  # the number that the cell shows, for charts and sorting
    terms: Callable[[R], Iterable[Term]] | None = None  # the words in the cell that the legend explains

    def text(self, row: R) -> str:
        """Return the row's cell as text."""
        cell = self.cell(row)
        return "" if cell is None else str(cell)

    def number(self, row: R) -> float | None:
        """Return the number that the row's cell shows, or None if it shows none."""
        return self.value(row) if self.value else None


def field_column(name: str, heading: str | None = None, style: Style = "text", meaning: str = "") -> Column[Any]:
    """Return a column that shows an attribute of each row as it is."""
    return Column(heading or name, attrgetter(name), style, meaning=meaning)


def number_column(
    heading: str, value: Callable[[R], float | None], show: Callable[[float], str], spare: int = 0, meaning: str = ""
) -> Column[R]:
    """Return a column that a chart can draw: its cell is `show(value(row))`, or empty where that value is None."""

    def cell(row: R) -> str | None:
        number = value(row)
        return None if number is None else show(number)

    return Column(heading, cell, "number", spare, meaning, value)


class Section(NamedTuple):
    """Some of a table's rows. Text and Markdown print each section as a table by itself; the page joins them."""

    title: str | None
    rows: Sequence[Any]
    folded: bool = False  # closed at first, where the format can do that
    most: int | None = None  # text and Markdown print only so many of the rows; the page has all


@dataclass
class Table:
    """Rows of any type, and the columns that show them. Every format leaves out a column that would be empty."""

    columns: Sequence[Column[Any]]
    sections: Sequence[Section]
    totals: Sequence[Any] = ()  # last rows, which sorting leaves in their place
    details: Sequence[Column[Any]] = ()  # what the page adds when a row is opened
    copied: Callable[[Any], Copied] | None = None  # for a row's button on the page

    @property
    def rows(self) -> list[Any]:
        """The rows of all sections, without the totals."""
        return [row for section in self.sections for row in section.rows]


def table(
    columns: Iterable[Column[R]],
    rows: Sequence[R],
    title: str | None = None,
    folded: bool = False,
    *,
    most: int | None = None,
    totals: Sequence[R] = (),
    details: Sequence[Column[R]] = (),
    copied: Callable[[R], Copied] | None = None,
) -> Table:
    """Return a table of one section. `Section` and `Table` explain the arguments."""
    return Table(list(columns), [Section(title, rows, folded, most)], totals, details, copied)


def legend(columns: Iterable[Column[R]], rows: Sequence[R]) -> list[tuple[str, str]]:
    """Return the words that these columns and rows show, each with its meaning. Alike columns share an entry."""
    headings: dict[str, list[str]] = {}
    terms: dict[tuple[str, str], None] = {}
    for column in columns:
        if column.meaning:
            headings.setdefault(column.meaning, []).append(column.heading)
        if column.terms:
            terms |= {(str(term), term.meaning): None for row in rows for term in column.terms(row)}
    return [*((", ".join(names), meaning) for meaning, names in headings.items()), *terms]


@dataclass(frozen=True)
class Listing:
    """Lines to be shown as they are, such as a command. The page's button copies them without the comments."""

    lines: Sequence[str]
    comments: Sequence[str] = ()  # shown above the lines


class Notice(str):
    """A paragraph that must not be missed, such as a warning. The page moves it to the top."""


class Figure(NamedTuple):
    """A headline number on the page, such as a count that the summary or a table also gives."""

    value: str
    label: str
    tone: str | None = None  # a colour; see `charts.tone_of`


@dataclass
class Figures:
    """A line of headline numbers, for the page alone."""

    figures: Sequence[Figure]


class Drawing:
    """The picture in a chart. `charts.py` has its kinds."""

    def is_empty(self) -> bool:
        """Return whether there is nothing to draw."""
        raise NotImplementedError


@dataclass
class Chart:
    """A picture of the numbers in one of the document's tables, for the page alone. An empty one is left out."""

    title: str
    note: str  # a sentence or two on how to read it
    drawings: Drawing | Mapping[str, Drawing]  # among several, the reader chooses by name
    wide: bool = False  # it takes the page's whole width
    in_rows: bool = False  # of plots: an opened row shows the one that it is in


Part = str | Table | Listing | Figures | Chart  # a string is a paragraph


@dataclass
class Document:
    """A title, and the parts in the order in which they are read."""

    title: str
    parts: list[Part] = field(default_factory=list)
