"""The kinds of drawing that a `Chart` can hold, and functions that make them from a table's rows and columns.

    bars        a bar for each row, stacked from one or more columns
    breakdown   one bar, split among the rows
    dots        a dot with its interval for each row
    Plot        points and lines on two axes; `points` reads them from two columns, and `roofs` makes it a roofline
    Timeline    spans of time in lanes

A drawing takes both its numbers and their texts from the columns, so it cannot disagree with its table. Each mark
links to its row, which a click opens. That row must be in one of the document's tables, as the very same object.
The scripts in `page/` draw these classes by their `type`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmark.base.units import format_number, format_time
from benchmark.base.vocabulary import FAILURES, REGRESSIONS, CheckVerdict, DoctorVerdict, RevisionVerdict, Verdict
from benchmark.results.document import Column, Drawing, R

Unit = Literal["time", "ratio", "number"]  # a time is in microseconds
Shape = Literal["points", "line", "dashes", "level", "blocks"]

# A tone is a colour of the page: "good", "bad", "doubt", "calm", or what `colour` returns.
TONES: dict[str, str] = {
    **dict.fromkeys((*FAILURES, *REGRESSIONS, CheckVerdict.FAIL, RevisionVerdict.BAD), "bad"),
    **dict.fromkeys((Verdict.UNSURE, Verdict.MACHINE, DoctorVerdict.WARN), "doubt"),
    Verdict.FASTER: "good",
}


def tone_of(word: str | None) -> str:
    """Return the colour of a verdict or a status."""
    return TONES.get(word or "", "calm")


def colour(number: int) -> str:
    """Return one of the colours that only tell things apart. They repeat after the eighth."""
    return f"c{number % 8}"


def shown_of(shown: int, total: int, which: str) -> str:
    """Return a sentence for the note of a chart that has no room for all, or nothing if it has."""
    return f" Shown are {shown:,} of {total:,}: {which}." if shown < total else ""


class Link:
    """A mark's reference to a row of a table. The page turns it into that row's number."""

    __slots__ = ("row",)

    def __init__(self, row: object) -> None:
        self.row = row


class Segment(NamedTuple):
    """A coloured part of a bar."""

    name: str
    value: float
    text: str
    link: Link | None = None  # in a breakdown, where each segment is a row


@dataclass
class Bar:
    """One line of `Bars`."""

    label: str
    detail: str  # fainter, beside the label
    text: str  # after the bar
    segments: list[Segment]
    link: Link


@dataclass
class Bars(Drawing):
    """Horizontal bars on one scale."""

    items: list[Bar]
    full: float | None = None  # the value of a full bar; by default, that of the longest
    type: str = "bars"

    def is_empty(self) -> bool:
        return not self.items


def bars(
    rows: Iterable[R],
    columns: Sequence[Column[R]],
    label: Callable[[R], str],
    detail: Callable[[R], str] = lambda row: "",
    show: Callable[[float], str] = format_time,
    full: float | None = None,
) -> Bars:
    """Return a bar for each row, with a segment for each column. `show` gives the text for their sum."""
    items = []
    for row in rows:
        segments = [Segment(column.heading, column.number(row) or 0, column.text(row)) for column in columns]
        if total := sum(segment.value for segment in segments):
            items.append(Bar(label(row), detail(row), show(total), segments, Link(row)))
    return Bars(items, full)


@dataclass
class Breakdown(Drawing):
    """One bar that shows how a whole divides, above a legend with each part's number."""

    segments: list[Segment]
    type: str = "breakdown"

    def is_empty(self) -> bool:
        return not self.segments


def breakdown(rows: Iterable[R], column: Column[R], label: Callable[[R], str]) -> Breakdown:
    """Return one bar with a segment for each row. The rows must make up the whole; there are eight colours."""
    return Breakdown(
        [Segment(label(row), value, column.text(row), Link(row)) for row in rows if (value := column.number(row))]
    )


@dataclass
class Dot:
    """One line of `Dots`."""

    label: str
    detail: str
    text: str
    value: float
    interval: Sequence[float] | None
    tone: str
    link: Link


@dataclass
class Dots(Drawing):
    """Values with their intervals. Ratios stand on a logarithmic axis around 1, and times on a linear one around 0."""

    items: list[Dot]
    unit: Unit = "ratio"
    threshold: float | None = None  # ratios within it lie in a shaded band
    type: str = "dots"

    def is_empty(self) -> bool:
        return not self.items


def dots(
    rows: Iterable[R],
    column: Column[R],
    interval: Callable[[R], Sequence[float] | None],
    label: Callable[[R], str],
    detail: Callable[[R], str] = lambda row: "",
    tone: Callable[[R], str] = lambda row: "c0",
    unit: Unit = "ratio",
    threshold: float | None = None,
) -> Dots:
    """Return a dot for each row that has a number in the column."""
    items = [
        Dot(label(row), detail(row), column.text(row), value, interval(row), tone(row), Link(row))
        for row in rows
        if (value := column.number(row)) is not None
    ]
    return Dots(items, unit, threshold)


@dataclass
class Axis:
    """An axis of a `Plot`."""

    label: str
    unit: Unit
    log: bool = True
    from_zero: bool = True  # if it is linear
    names: Sequence[str] | None = None  # shown in the place of the numbers 1, 2 and so on


class Point(NamedTuple):
    """A point of a `PlotSeries`."""

    x: float
    y: float
    link: Link | None = None
    interval: Sequence[float] | None = None  # of y
    end: float | None = None  # of a block, which reaches from x to here


def points(rows: Iterable[R], x: Column[R], y: Column[R]) -> list[Point]:
    """Return a point for each row whose numbers in both columns are above zero, as logarithmic axes need."""
    pairs = ((x.number(row) or 0, y.number(row) or 0, row) for row in rows)
    return [Point(across, up, Link(row)) for across, up, row in pairs if across > 0 and up > 0]


@dataclass
class PlotSeries:
    """Points of one colour. A "line" joins them, "dashes" joins hollow ones, and a "level" is a line without points."""

    name: str  # for the legend
    points: list[Point]
    shape: Shape = "points"
    tone: str | None = None  # by default, a colour for each name


class Guide(NamedTuple):
    """The labelled line y = factor * x ** power, up to y = `ceiling`. The power is 0 or 1."""

    label: str
    factor: float
    power: int
    ceiling: float | None = None


def roofs(gflop_per_s: float | None, gb_per_s: dict[str, float]) -> list[Guide]:
    """Return the guides of a roofline: a level at the peak of arithmetic, and a slope for each named bandwidth.

    They belong on logarithmic axes, with FLOPs a byte as x and GFLOP/s as y.
    """
    guides = []
    if gflop_per_s:
        guides.append(Guide(f"{format_number(gflop_per_s)} GFLOP/s", gflop_per_s, 0))
    for name, rate in gb_per_s.items():
        guides.append(Guide(f"{format_number(rate)} GB/s {name}".strip(), rate, 1, gflop_per_s))
    return guides


@dataclass
class Plot(Drawing):
    """Series of points on two axes."""

    x: Axis
    y: Axis
    series: list[PlotSeries]
    guides: list[Guide] = field(default_factory=list)
    type: str = "plot"

    def __post_init__(self) -> None:
        self.series = [series for series in self.series if series.points]

    def is_empty(self) -> bool:
        return not self.series


class TimeSpan(NamedTuple):
    """A stretch of time in a lane of a `Timeline`."""

    lane: str
    start_us: float
    end_us: float
    kind: str  # gives it its colour, and its entry in the legend
    label: str = ""  # shown under the pointer
    link: Link | None = None


@dataclass
class Timeline(Drawing):
    """Spans along one axis of time, with a thin lane for each name that they have as `lane`. Thousands stay quick."""

    spans: list[TimeSpan]
    type: str = "timeline"

    def is_empty(self) -> bool:
        return not self.spans


def grouped(rows: Iterable[R], key: Callable[[R], Any]) -> dict[Any, list[R]]:
    """Return the rows by their key, both in the order of their first appearance."""
    groups: dict[Any, list[R]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups
