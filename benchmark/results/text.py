"""Renders a document as plain text, as Markdown, and as static HTML for a notebook. All three skip charts."""

from __future__ import annotations

import html
import itertools
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmark.base.units import plural
from benchmark.results import wrapping
from benchmark.results.document import Column, Document, Listing, Section, Table, legend

_ROOMY_WIDTHS = {"code": 44, "text": 22, "choice": 22}  # spare columns go before any is wrapped more narrowly than this
_HEADING_PADDING = 2  # that tabulate adds
_MOST_NOTE_LINES = 3  # a longer note goes below its row
_WIDEST_PARAGRAPH = 120
_NARROWEST_SCREEN = 40
_NOTEBOOK_ROWS = 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# What GitHub would turn into a link or a mention.
_LIVE = re.compile(
    r"((?:\b(?:[a-z]{2,9}://|www\.)[^\s<>`|\\]+|(?<![\w.+/-])[\w.+/-]*[@#]\w[\w/-]*(?:\.\w[\w-]*)*|\bGH-\d+)+)", re.I
)
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def screen_width() -> int | None:
    """Return the width of the terminal on standard output, or None if the output is a pipe or a file."""
    if sys.stdout is None or not sys.stdout.isatty():
        return None
    return max(shutil.get_terminal_size().columns, _NARROWEST_SCREEN)


def visible(text: str) -> str:
    """Replace control characters with escapes, since they could break a line or drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@dataclass
class _Grid:
    """The printed part of one section of a table."""

    section: Section
    columns: list[Column]
    cells: list[list[str]]  # by column

    @classmethod
    def of(cls, table: Table, section: Section) -> _Grid:
        """Work out the cells, without the columns that are empty."""
        rows = [*section.rows[: section.most], *table.totals]
        grid = cls(section, [], [])
        for column in table.columns:
            if any(cells := [visible(column.text(row)) for row in rows]):
                grid.columns.append(column)
                grid.cells.append(cells)
        return grid

    @property
    def lines(self) -> list[list[str]]:
        """The cells by row."""
        return [list(line) for line in zip(*self.cells, strict=True)]

    @property
    def headings(self) -> list[str]:
        return [visible(column.heading) for column in self.columns]

    @property
    def widths(self) -> list[int]:
        """The width of each column while nothing is wrapped."""
        return [
            max(len(heading) + _HEADING_PADDING, *map(len, cells))
            for heading, cells in zip(self.headings, self.cells, strict=True)
        ]

    def without_spare(self, most_spare: float) -> _Grid:
        """Return the grid without the columns that are more spare than this."""
        kept = [place for place, column in enumerate(self.columns) if column.spare <= most_spare]
        return replace(self, columns=[self.columns[n] for n in kept], cells=[self.cells[n] for n in kept])

    def tabulated(self, lines: list[list[str]], headings: list[str], style: str) -> str:
        """Lay out lines of cells in one of tabulate's styles, with numbers to the right."""
        from tabulate import tabulate

        alignment = ["right" if column.style == "number" else "left" for column in self.columns]
        return tabulate(lines, headings, tablefmt=style, colalign=alignment, disable_numparse=True)


class _Legend(list[str]):
    """Lines that each explain a column or a word of the table above."""


def _blocks(document: Document, width: int | None = None) -> Iterator[str | Listing | _Grid | _Legend]:
    """Yield what is printed of a document. A legend explains only what is printed, and nothing twice."""
    grids = {
        id(part): [grid for section in part.sections if (grid := _Grid.of(part, section)).cells]
        for part in document.parts
        if isinstance(part, Table)
    }
    all_grids = [grid for of_table in grids.values() for grid in of_table]
    most_spare = math.inf  # the same for all tables, so that they can be read together
    if width:
        most_spare = min((_most_spare(grid, width) for grid in all_grids), default=math.inf)
    explained: set[tuple[str, str]] = set()
    for part in document.parts:
        if isinstance(part, str | Listing):
            yield part
        elif isinstance(part, Table):
            yield from _table_blocks(part, [grid.without_spare(most_spare) for grid in grids[id(part)]], explained)
    if left_out := [column.heading for grid in all_grids for column in grid.columns if column.spare > most_spare]:
        yield f"The terminal is too narrow for some columns; see -f md for: {', '.join(dict.fromkeys(left_out))}."


def _table_blocks(table: Table, grids: list[_Grid], explained: set[tuple[str, str]]) -> Iterator[str | _Grid | _Legend]:
    """Yield a table's grids, and then the entries of its legend that are not yet in `explained`, which gains them."""
    for grid in grids:
        yield grid
        if left_out := len(grid.section.rows) - len(grid.section.rows[: grid.section.most]):
            yield f"There is no room here for {plural(left_out, 'more row')}. -o FILE.html shows them all."
    printed = {id(column) for grid in grids for column in grid.columns}
    rows = [row for grid in grids for row in grid.section.rows[: grid.section.most]]
    entries = legend([column for column in table.columns if id(column) in printed], rows)
    if new := [entry for entry in entries if entry not in explained]:
        explained.update(new)
        yield _Legend(f"{word}: {meaning}." for word, meaning in new)


def _most_spare(grid: _Grid, width: int) -> float:
    """Return the highest `spare` of the columns that there is room for."""
    levels = [math.inf, *sorted({column.spare - 1 for column in grid.columns if column.spare}, reverse=True)]
    roomy = [
        (column.spare, min(natural, _ROOMY_WIDTHS.get(column.style, natural)))
        for column, natural in zip(grid.columns, grid.widths, strict=True)
    ]
    for level in levels:
        if wrapping.excess([needed for spare, needed in roomy if spare <= level], width) <= 0:
            return level
    return levels[-1]


# Plain text


def as_text(document: Document, width: int | None = None) -> str:
    """Render a document for a terminal of this width. Without a width, as for a pipe or a file, nothing is wrapped."""
    blocks = []
    for block in _blocks(document, width):
        if isinstance(block, str):
            blocks.append(_paragraph(block, width))
        elif isinstance(block, _Legend):
            blocks.append("\n".join(_paragraph(line, width, later_indent="  ") for line in block))
        elif isinstance(block, Listing):
            blocks.append("\n".join(f"  {line}".rstrip() for line in _listed(block)))
        else:
            title = f"{visible(block.section.title)}\n" if block.section.title else ""
            body = _fitted(block, width) if width else block.tabulated(block.lines, block.headings, "simple")
            blocks.append(title + body)
    return "\n\n".join(blocks) + "\n"


def _paragraph(text: str, width: int | None, indent: str = "", later_indent: str = "") -> str:
    """Wrap a paragraph between its words, if there is a width."""
    if not width:
        return visible(text)
    return textwrap.fill(
        visible(text),
        min(width, _WIDEST_PARAGRAPH),
        initial_indent=indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listed(listing: Listing) -> list[str]:
    """Return a listing's lines, after its comments."""
    return [*(f"# {visible(comment)}" for comment in listing.comments), *map(visible, listing.lines)]


def _fitted(grid: _Grid, width: int) -> str:
    """Lay out a grid for a terminal. Numbers are never wrapped, and a note that would be tall goes below its row."""
    has_notes = grid.headings[-1] == "notes"
    wrappable = {place: grid.cells[place] for place, column in enumerate(grid.columns) if column.style != "number"}
    if has_notes:
        wrappable[len(grid.columns) - 1] = []  # a long word in a note need not widen its column
    least = [len(heading) + _HEADING_PADDING for heading in grid.headings]
    widths = wrapping.narrowed(grid.widths, least, wrappable, width)

    rows, notes_below = [], []
    for line in grid.lines:
        cells = [wrapping.wrapped(cell, cell_width) for cell, cell_width in zip(line, widths, strict=True)]
        if has_notes and (len(cells[-1]) > _MOST_NOTE_LINES or max(map(len, cells[-1])) > widths[-1]):
            cells[-1] = ["see below"]
            notes_below.append([_paragraph(line[-1], width, "  ", "  ")])
        else:
            notes_below.append([])
        rows.append(cells)

    joined = [["\n".join(cell) for cell in cells] for cells in rows]
    laid_out = iter(grid.tabulated(joined, grid.headings, "simple").split("\n"))
    shown = [next(laid_out), next(laid_out)]  # the headings, and the rule below them
    for cells, note in zip(rows, notes_below, strict=True):
        shown += [*itertools.islice(laid_out, max(map(len, cells))), *note]
    return "\n".join(shown)


# Markdown


def as_markdown(document: Document) -> str:
    """Render a document in GitHub's Markdown."""
    blocks = [f"# {_escaped(document.title)}"]
    for block in _blocks(document):
        if isinstance(block, str):
            blocks.append(_escaped(block))
        elif isinstance(block, _Legend):
            blocks.append("\n".join(f"- {_escaped(line)}" for line in block))
        elif isinstance(block, Listing):
            lines = "\n".join(_listed(block))
            fence = _fence(lines, least=3)
            blocks.append(f"{fence}\n{lines}\n{fence}")
        else:
            blocks += _markdown_table(block)
    return "\n\n".join(blocks) + "\n"


def _markdown_table(grid: _Grid) -> list[str]:
    """Return a grid's title and table. The cells are not padded, since one long call would widen every line."""
    escapes = [_code if column.style == "code" else _escaped for column in grid.columns]
    cells = [[escape(cell) for escape, cell in zip(escapes, line, strict=True)] for line in grid.lines]
    lines = grid.tabulated(cells, [_escaped(heading) for heading in grid.headings], "pipe").splitlines()
    lines[1] = re.sub("-{3,}", "---", lines[1])
    body = "\n".join(re.sub(r"(?<!\\)\| {2,}", "| ", re.sub(r" {2,}\|", " |", line)) for line in lines)
    title = grid.section.title
    if grid.section.folded:
        return [f"<details><summary>{html.escape(visible(title or 'More'))}</summary>", body, "</details>"]
    return [f"## {_escaped(title)}", body] if title else [body]


def _escaped(text: str) -> str:
    """Escape text for Markdown. Words of which GitHub would make a link or a mention become code."""
    parts = _LIVE.split(visible(text))
    return "".join(f"`{part}`" if number % 2 else _without_markup(part) for number, part in enumerate(parts))


def _without_markup(text: str) -> str:
    """Escape the characters that Markdown or HTML would act on."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False)


def _fence(text: str, least: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def _code(text: str) -> str:
    """Return a cell as a span of code, where that can hold it."""
    if not text or "\\|" in text or "<" in text:  # a code span cannot hold the first, and not every renderer the second
        return _escaped(text)
    fence = _fence(text, least=1)
    space = " " if "`" in text else ""
    return fence + space + text.replace("|", "\\|") + space + fence


# A notebook


def as_notebook_html(document: Document) -> str:
    """Render a document as HTML without scripts or styles, with long tables cut short."""
    blocks = []
    for block in _blocks(document):
        if isinstance(block, str):
            blocks.append(f"<p>{html.escape(block)}</p>")
        elif isinstance(block, _Legend):
            blocks.append("<p>" + "<br>".join(map(html.escape, block)) + "</p>")
        elif isinstance(block, Listing):
            blocks.append("<pre>" + html.escape("\n".join(_listed(block))) + "</pre>")
        else:
            lines = block.lines
            if block.section.title:
                blocks.append(f"<h4>{html.escape(block.section.title)}</h4>")
            blocks.append(str(block.tabulated(lines[:_NOTEBOOK_ROWS], block.headings, "html")))
            if len(lines) > _NOTEBOOK_ROWS:
                blocks.append(f"<p>to_frame() has {plural(len(lines) - _NOTEBOOK_ROWS, 'more row')}.</p>")
    return "\n".join(blocks)
