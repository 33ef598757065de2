"""Fits the cells of a table into the width of a terminal, by wrapping them at the best place that there is.

The best place is a space outside a shape such as `[30522, 384]`, then any space, and last the punctuation in a long
name. A word, a number and a time with its unit are never split: a table that does not fit otherwise stays too wide.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

_BEFORE_NO_UNIT = r"(?!(?:[nµm]?s|[kMGTP]?B)\b)"
_BREAKS = (
    re.compile(rf"(?<= ){_BEFORE_NO_UNIT}(?![\d, ]*\])"),
    re.compile(rf"(?<= ){_BEFORE_NO_UNIT}"),
    re.compile(r"(?<=[(<=/])|(?<=::)|(?<=,)(?=\D)"),
)
_INDENT = "  "  # of a cell's later lines
_GAP = 2  # between columns
_LEAST_WIDTHS = (16, 12, 12)  # of a column, with each kind of break


def _pieces(text: str, width: int, breaks: Sequence[re.Pattern[str]]) -> Iterator[str]:
    """Split text at the first kind of break, and any piece that is still wider than `width` at the next kind."""
    for piece in breaks[0].split(text):
        if len(piece.rstrip()) > width and len(breaks) > 1:
            yield from _pieces(piece, width, breaks[1:])
        else:
            yield piece


def wrapped(cell: str, width: int) -> list[str]:
    """Return the lines of a cell. One is wider than `width` only if it holds a piece that cannot be split."""
    if len(cell) <= width:
        return [cell]
    lines = [""]
    for piece in _pieces(cell, width - len(_INDENT), _BREAKS):
        if lines[-1].strip() and len(lines[-1] + piece.rstrip()) > width:
            lines.append(_INDENT)
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def excess(widths: Sequence[int], screen_width: int) -> int:
    """Return by how many characters columns of these widths are wider than the screen."""
    return sum(widths) + _GAP * (len(widths) - 1) - screen_width


def narrowed(
    widths: Sequence[int], least: Sequence[int], wrappable: Mapping[int, Sequence[str]], screen_width: int
) -> list[int]:
    """Return widths that fit the screen, by narrowing the widest of the columns that may be wrapped.

    `wrappable` has the cells that must stay readable in each such column, by its place. None gets narrower than its
    entry in `least`. A worse kind of break is allowed only once the better ones have given all the room they can.
    """
    widths = list(widths)
    for kinds, least_width in enumerate(_LEAST_WIDTHS, 1):
        if excess(widths, screen_width) <= 0:
            break
        floors = {}
        for place, cells in wrappable.items():
            pieces = (piece for cell in cells for piece in _pieces(cell, 0, _BREAKS[:kinds]))
            longest = max((len(piece.rstrip()) for piece in pieces), default=0)
            floors[place] = max(longest + len(_INDENT), least[place], least_width)
        for _ in range(excess(widths, screen_width)):
            if loose := [place for place, floor in floors.items() if widths[place] > floor]:
                widths[max(loose, key=widths.__getitem__)] -= 1
    return widths
