"""What the page's scripts can draw. A `row` is the number of a row in the table, which a click opens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from benchmark.base.vocabulary import FAILURES, REGRESSIONS, CheckVerdict, DoctorVerdict, Verdict
from benchmark.results.rows.common import R

Unit = Literal["time", "ratio", "share", "number", "date"]
Numbered = tuple[int, R]
Key = TypeVar("Key", bound=Hashable)
MOST_BARS = 10
TONES: dict[str | None, str] = {
    **dict.fromkeys((*FAILURES, *REGRESSIONS, CheckVerdict.FAIL), "bad"),
    Verdict.FASTER: "good",
}


def tone_of(term: str | None, otherwise: str | None = None) -> str | None:
    return "c1" if term in (Verdict.UNSURE, Verdict.MACHINE, DoctorVerdict.WARN) else TONES.get(term, otherwise)


def counted(shown: int, total: int, which: str) -> str:
    """For a note, if a chart has no room for all."""
    return f" {shown:,} of {total:,}: {which}." if shown < total else ""


class Figure(NamedTuple):
    value: str
    label: str
    tone: str | None = None  # good, bad or calm


@dataclass
class Item:
    label: str
    detail: str
    text: str
    values: list[float]  # the parts of a bar, or the place of a dot
    row: int | None = None
    interval: Sequence[float] | None = None
    tone: str | None = None


@dataclass
class Bars:
    items: list[Item]
    legend: list[str] = field(default_factory=list)
    most: float | None = None  # the value of a full bar
    type: str = "bars"


@dataclass
class Dots:
    """Values with their intervals. Ratios stand on a logarithmic axis around 1, times on a linear one from 0."""

    items: list[Item]
    unit: Unit = "ratio"
    threshold: float | None = None
    type: str = "dots"


@dataclass
class Axis:
    label: str
    unit: Unit
    log: bool = True
    from_zero: bool = True  # if it is linear
    names: list[str] | None = None  # of the places 1, 2 and so on


@dataclass
class ChartSeries:
    name: str  # series of one name share a colour
    points: list[list[Any]]  # x, y, row, and then the ends of y's interval or, for a block, its last x and its label
    shape: Literal["points", "line", "dashes", "level", "blocks"] = "points"
    tone: str | None = None


class Guide(NamedTuple):
    """The line y = factor * x ** power, up to `ceiling`."""

    label: str
    factor: float
    power: int
    ceiling: float | None = None


@dataclass
class Plot:
    x: Axis
    y: Axis
    series: list[ChartSeries]
    guides: list[Guide] = field(default_factory=list)
    type: str = "plot"


@dataclass
class Chart:
    title: str
    note: str
    drawings: dict[str, Bars | Dots | Plot]  # the reader chooses among several
    wide: bool = False
    in_rows: bool = False  # an opened row shows the drawing that it is in


@dataclass
class Overview:
    figures: list[Figure] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    order: list[int] | None = None  # of the table's rows at first


def grouped(rows: Iterable[Numbered[R]], key: Callable[[R], Key]) -> dict[Key, list[Numbered[R]]]:
    groups: dict[Key, list[Numbered[R]]] = {}
    for numbered in rows:
        groups.setdefault(key(numbered[1]), []).append(numbered)
    return groups
