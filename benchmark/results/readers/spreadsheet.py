"""Finds a table in a CSV, and reads its numbers, however a spreadsheet has saved them.

The delimiter is the one under which some line is the heading that a reader expects. The decimal mark is the one under
which every figure is a number: `1,234` alone may be either, but beside `0,5` its comma marks decimals. Where the
figures leave that open, the file is refused, since a guess could be wrong by a factor of 1,000.
"""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from benchmark.base.errors import UsageError, one_line
from benchmark.results.readers.common import LOG_PREFIX

SUMMARIES = ("total", "totals", "sum", "average", "mean", "median", "geomean")  # lines that people add
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 2000  # a program's log may come first
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")  # between thousands
_EMPTY = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
# Spreadsheets translate these.
_TRUE = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda")
_FALSE = ("false", "0", "no", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "")
# By decimal mark, a number whose thousands may be grouped with the other mark, also in the Indian way: 12,34,567.8
_NUMBER = {
    mark: re.compile(
        rf"\+?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    """A table as text: its headings, and each line's cells by heading."""

    delimiter: str
    headings: list[str]  # in lower case, with underscores for spaces
    titles: dict[str, str]  # each heading as the file has it
    records: list[tuple[int, dict[str, str]]]  # each with its line; a short line lacks the last headings

    def decimal_mark(self, cells: Sequence[tuple[int, str, str]], written_with: str = ",") -> str:
        """Return the decimal mark of these cells, each given as (line, heading, text).

        A file that still has the delimiter that its tool writes, `written_with`, is taken to have the tool's points
        too.
        """
        filled = [(line, heading, cell) for line, heading, cell in cells if not _has_no_figure(cell)]
        as_written = self.delimiter == written_with and not any("," in cell for *_, cell in filled)
        return _decimal_mark(filled, usual="." if as_written else None)

    def notes_on_the_rest(self, used: Iterable[tuple[int, object]]) -> list[str]:
        """Return a note that names the lines which a reader has not used, if there are any."""
        lines = sorted(dict(self.records).keys() - dict(used))
        if not lines:
            return []
        return [f"Lines of the CSV without a case were left out: {one_line(', '.join(map(str, lines)))}."]


def find_sheet(text: str, is_heading: Callable[[list[str]], bool]) -> Sheet | None:
    """Return the table under the first line whose headings `is_heading` accepts, or None if there is no such line."""
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\0", "").split("\n")
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        bare = LOG_PREFIX.sub("", line)
        for delimiter in _DELIMITERS:
            cells = [cell.strip() for cell in bare.split(delimiter)]
            if not any("\t" in cell for cell in cells) and is_heading(list(map(_heading, cells))):
                table = lines[start:] if bare == line else [LOG_PREFIX.sub("", rest) for rest in lines[start:]]
                return _parse_sheet("\n".join(table), start, delimiter)
    return None


def _heading(cell: str) -> str:
    """Return a heading in lower case, without quotes, and with underscores for its spaces."""
    return "_".join(cell.strip().strip("\"'").lower().split())


def _parse_sheet(text: str, skipped: int, delimiter: str) -> Sheet:
    """Parse a table that starts with its heading, `skipped` lines into the file. Blank lines and repeated headings are
    dropped.
    """
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records = []
    try:
        titles = [cell.strip() for cell in next(reader)]
        headings = [_heading(title) for title in titles]
        if twice := next((name for name in headings if name and headings.count(name) > 1), None):
            raise UsageError(f"there are two columns named {twice}; delete one")
        for cells in reader:
            line = skipped + reader.line_num
            if any(cell.strip() for cell in cells[len(headings) :]):
                raise UsageError(f"line {line} has {len(cells)} cells, but the heading has {len(headings)}")
            if any(cell.strip() for cell in cells) and [_heading(cell) for cell in cells] != headings:
                records.append((line, {name: cell.strip() for name, cell in zip(headings, cells, strict=False)}))
    except csv.Error as error:
        raise UsageError(f"line {skipped + reader.line_num}: {error}") from None
    return Sheet(delimiter, headings, dict(zip(headings, titles, strict=True)), records)


def is_empty(cell: str) -> bool:
    """Return whether a cell is blank, or holds a word for that, such as `n/a`."""
    return cell.lower() in _EMPTY


def _has_no_figure(cell: str) -> bool:
    """Return whether a cell is empty or `inf`, which benchmarks write for a size that does not run."""
    return is_empty(cell) or cell.lower() == "inf"


def is_true(line: int, heading: str, cell: str) -> bool:
    """Return the truth value in a cell, in any language that we know. `line` and `heading` are for the message."""
    if cell.lower() not in _TRUE + _FALSE:
        raise UsageError(f"line {line}, {heading}: write TRUE or FALSE, not {one_line(cell, 40)!r}")
    return cell.lower() in _TRUE


def _decimal_mark(cells: Iterable[tuple[int, str, str]], usual: str | None) -> str:
    """Return the one mark under which every cell (line, heading, text) is a number.

    `usual` decides for a table such as 1.234 and 5.678, which can be read in both ways. Without it, that is an error.
    """
    needs: dict[str, str] = {}  # for each mark, the first cell that is a number only under it
    doubt = None  # the first cell that the two marks read differently
    for line, heading, cell in cells:
        text = _SPACING.sub("", cell)
        where = f"line {line}, {heading}: {one_line(cell, 40)}"
        marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if not marks:
            raise UsageError(f"{where} is not a number of zero or more")
        if len(marks) == 1:
            needs.setdefault(marks[0], where)
        elif not text.isdigit():
            doubt = doubt or where
    if len(needs) > 1:
        raise UsageError(f"decimal points ({needs['.']}) and commas ({needs[',']}) are mixed; use only one")
    if doubt and not needs and not usual:
        raise UsageError(f"{doubt} may have decimals or thousands; save the table without thousands, with 4 decimals")
    return next(iter(needs), usual or ".")


def number(cell: str, mark: str) -> str | None:
    """Return a cell's number as Python writes it, or None if the cell has no figure."""
    return None if _has_no_figure(cell) else normalised(cell, mark)


def normalised(cell: str, mark: str) -> str:
    """Return a number with this decimal mark as Python writes it. Other text stays as it is."""
    text = _SPACING.sub("", cell)
    return text.replace("," if mark == "." else ".", "").replace(mark, ".") if _NUMBER[mark].fullmatch(text) else cell


def parameter(cell: str, mark: str) -> str:
    """Return a cell as it stands in a case's name. `1,024` and `1024.000000` both give `1024`, and text stays."""
    text = normalised(cell, mark)
    return text.rstrip("0").removesuffix(".") if re.fullmatch(r"\d+\.\d*", text) else text
