"""A document for the terminal, as Markdown, and for a notebook."""

from __future__ import annotations

import html
import itertools
import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmark.results.document import Document, Listing, Table

_WIDTHS = {"code": 64, "text": 56}
_ROOMY_WIDTHS = {"code": 44, "text": 22}  # spare columns go before any is wrapped more narrowly than this
_LEAST_WIDTH = 12
_MOST_NOTE_LINES = 3
_SCREEN_WIDTH = 120
_NOTEBOOK_ROWS = 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_LIVE = re.compile(
    r"((?:\b(?:[a-z]{2,9}://|www\.)[^\s<>`|\\]+|(?<![\w.+/-])[\w.+/-]*[@#]\w[\w/-]*(?:\.\w[\w-]*)*|\bGH-\d+)+)", re.I
)
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def visible(text: str) -> str:
    """Control characters could break a line or drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _tabulate(table: Table, cells: list[list[str]], headings: list[str], style: str) -> str:
    from tabulate import tabulate

    alignment = ["right" if kind == "number" else "left" for kind in table.styles]
    return tabulate(cells, headings, tablefmt=style, colalign=alignment, disable_numparse=True) if cells else ""


def as_text(document: Document) -> str:
    blocks = []
    tables = [part for part in document.parts if isinstance(part, Table) and part.cells]
    most_spare = min(map(_most_spare, tables), default=0)  # for all alike, so that they can be read together
    for part in document.parts:
        if isinstance(part, str):
            blocks.append(textwrap.fill(visible(part), _SCREEN_WIDTH, break_on_hyphens=False))
        elif isinstance(part, Listing):
            blocks.append("\n".join(f"  {visible(line)}".rstrip() for line in part.lines))
        elif part.cells:
            title = f"{visible(part.title)}\n" if part.title else ""
            blocks.append(title + _fitted(_without_spare(part, most_spare)))
    left_out = [
        name for one in tables for name, spare in zip(one.headings, one.spare, strict=False) if spare > most_spare
    ]
    if left_out:
        blocks.append(f"For lack of room, see -f md for: {', '.join(dict.fromkeys(left_out))}.")
    return "\n\n".join(blocks) + "\n"


def _widths(table: Table, most: Mapping[str, int]) -> list[int]:
    longest = [max(len(visible(cell)) for cell in column) for column in zip(*table.cells, strict=True)]
    return [
        max(min(length, most.get(style, length)), len(heading) + 2)  # tabulate pads a heading
        for length, style, heading in zip(longest, table.styles, table.headings, strict=True)
    ]


def _excess(widths: list[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1) - _SCREEN_WIDTH


def _most_spare(table: Table) -> float:
    """Of the columns that there is room for."""
    levels = [math.inf, *sorted({spare - 1 for spare in table.spare if spare}, reverse=True)]
    return next((n for n in levels if _excess(_widths(_without_spare(table, n), _ROOMY_WIDTHS)) <= 0), levels[-1])


def _without_spare(table: Table, most: float) -> Table:
    def kept(items: list[Any]) -> list[Any]:
        return [item for item, spare in itertools.zip_longest(items, table.spare, fillvalue=0) if spare <= most]

    return replace(table, headings=kept(table.headings), styles=kept(table.styles), cells=[*map(kept, table.cells)])


def _fitted(table: Table) -> str:
    """Wraps the widest columns until it fits the screen. Numbers are never wrapped."""
    widths = _widths(table, _WIDTHS)
    least = [max(_LEAST_WIDTH, len(heading) + 2) for heading in table.headings]
    whole_words = [max(floor, _longest_word(table, n) + 2) for n, floor in enumerate(least)]
    for floors in (whole_words, least):
        for _ in range(_excess(widths)):
            if loose := [n for n, style in enumerate(table.styles) if style in _WIDTHS and widths[n] > floors[n]]:
                widths[max(loose, key=lambda n: widths[n] / _ROOMY_WIDTHS[table.styles[n]])] -= 1
    cells = [[_wrapped(visible(cell), width) for cell, width in zip(line, widths, strict=True)] for line in table.cells]
    below = {}  # by row, a note that would make it tall
    for number, line in enumerate(cells if table.headings[-1] == "notes" else ()):
        if line[-1].count("\n") >= _MOST_NOTE_LINES:
            note, line[-1] = visible(table.cells[number][-1]), "see below"
            below[number] = textwrap.wrap(note, _SCREEN_WIDTH, initial_indent="  ", subsequent_indent="  ")
    lines = iter(_tabulate(table, cells, [visible(text) for text in table.headings], "simple").split("\n"))
    shown = [next(lines), next(lines)]
    for number, line in enumerate(cells):
        shown += [*itertools.islice(lines, max(cell.count("\n") for cell in line) + 1), *below.get(number, ())]
    return "\n".join(shown)


def _longest_word(table: Table, column: int) -> int:
    return max((len(word) for line in table.cells for word in line[column].split()), default=0)


def _wrapped(cell: str, width: int) -> str:
    return cell if len(cell) <= width else textwrap.fill(cell, width, subsequent_indent="  ", break_on_hyphens=False)


def as_markdown(document: Document) -> str:
    blocks = [f"# {_escaped(document.title)}"]
    for part in document.parts:
        if isinstance(part, str):
            blocks.append(_escaped(part))
        elif isinstance(part, Listing):
            lines = "\n".join(map(visible, part.lines))
            fence = _fence(lines, least=3)
            blocks.append(f"{fence}\n{lines}\n{fence}")
        elif part.cells:
            blocks += _markdown_table(part)
    return "\n\n".join(blocks) + "\n"


def _markdown_table(table: Table) -> list[str]:
    """Without padding: one long call would widen every line."""
    cells = [
        [_code(cell) if style == "code" else _escaped(cell) for cell, style in zip(line, table.styles, strict=True)]
        for line in table.cells
    ]
    lines = _tabulate(table, cells, [_escaped(text) for text in table.headings], "pipe").splitlines()
    lines[1] = re.sub("-{3,}", "---", lines[1])
    body = "\n".join(re.sub(r"(?<!\\)\| {2,}", "| ", re.sub(r" {2,}\|", " |", line)) for line in lines)
    if table.folded:
        return [f"<details><summary>{html.escape(visible(table.title or 'More'))}</summary>", body, "</details>"]
    return [f"## {_escaped(table.title)}", body] if table.title else [body]


def _escaped(text: str) -> str:
    """GitHub would make a link or a mention of some words, unless they are code."""
    parts = _LIVE.split(visible(text))
    return "".join(f"`{part}`" if number % 2 else _plain(part) for number, part in enumerate(parts))


def _plain(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False)


def _fence(text: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def _code(text: str) -> str:
    if not text or "\\|" in text or "<" in text:  # a code span cannot hold the first, and not every renderer the second
        return _escaped(text)
    fence, space = _fence(text, least=1), " " if "`" in text else ""
    return fence + space + visible(text).replace("|", "\\|") + space + fence


def as_notebook_html(document: Document) -> str:
    blocks = []
    for part in document.parts:
        if isinstance(part, str):
            blocks.append(f"<p>{html.escape(part)}</p>")
        elif isinstance(part, Listing):
            blocks.append("<pre>" + html.escape("\n".join(part.lines)) + "</pre>")
        elif part.cells:
            title = f"<h4>{html.escape(part.title)}</h4>" if part.title else ""
            hidden = len(part.cells) - _NOTEBOOK_ROWS
            more = f"<p>{hidden:,} more rows: see to_frame()</p>" if hidden > 0 else ""
            blocks.append(title + str(_tabulate(part, part.cells[:_NOTEBOOK_ROWS], part.headings, "html")) + more)
    return "\n".join(blocks)
