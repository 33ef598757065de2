"""Reads the tables that `torch.utils.benchmark.Compare` prints, with whatever a log has around them.

    [------- title -------]
             |  old  |  new
    1 threads: ------------
          4  |  2.5  |  2.0

    Times are in microseconds (us).

Each cell is a case, such as `title: 4 [old]` at one thread.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.results.readers.common import LOG_PREFIX, microseconds, result_of, row_of, timed
from benchmark.results.result import Result

_TITLE = re.compile(r"\[-+ (.*) -*\]$|\[ (.*) -?\]$")
_THREADS = re.compile(r"(\s*)(\d{1,9}) threads?:\s*-*$", re.IGNORECASE)
_FOOTER = re.compile(r"Times are in \w+ \((\w+)\)", re.IGNORECASE)
# Only an environment's first row names it. A row's own name, which may start with a bracket too, is set further in.
_ENVIRONMENT = re.compile(r" {0,2}(\(.*?\)) {2,}(?=\S)")
_CELL = re.compile(r"(\d+(?:\.\d*)?)(?: ?\((?:! ?(\d+%)|(?:\+-|±) ?[\d.]+)\))?")
# Scripts add columns of their own to the table.
_NO_TIME = re.compile(
    r"speed[- _]?up|flops|\b[kmgt]i?b(/s|ps)\b|\(([kmgt]i?b|%)\)|\b(ratio|throughput)\b(?! ?=)", re.IGNORECASE
)

Line = tuple[int, str]  # its number in the file, and its text


def read(text: str) -> Result | None:
    """Return the result in all the text's tables, or None if it has none."""
    lines = [(number, LOG_PREFIX.sub("", line).rstrip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line.replace("\xa0", " ")) for number, line in lines if line]
    rows: list[dict[str, Any]] = []
    left_out: list[str] = []
    for title, heading, body, unit in _find_tables(lines):
        columns = [" ".join(cell.split()) for cell in heading.split("|")[1:]]
        left_out += filter(_NO_TIME.search, columns)
        for number, threads, name, cells in _parse_rows(body, len(columns)):
            for column, cell in zip(columns, cells, strict=True):
                if cell and not _NO_TIME.search(column):
                    case = _case_name(title, name, column)
                    rows.append(row_of(case, title or name, threads=threads, **_parse_cell(cell, unit, number)))
    if not (rows or left_out):
        return None
    notes = []
    if left_out:
        names = one_line(", ".join(dict.fromkeys(left_out)))
        notes.append(f"Columns whose headings suggest no time were left out: {names}.")
    return result_of("torch.utils.benchmark tables", "torch.utils.benchmark", rows, notes=notes)


def _case_name(title: str, row: str, column: str) -> str:
    """Return `title: row [column]`, without the parts that are empty."""
    case = ": ".join(part for part in (title, row) if part)
    return f"{case} [{column}]" if column else case


def _find_tables(lines: list[Line]) -> Iterator[tuple[str, str, list[Line], str]]:
    """Yield each table's title, heading, lines and unit. A table opens at its first count of threads."""
    start = None
    for at, (number, line) in enumerate(lines):
        if at and _THREADS.match(line) and _is_heading(lines[at - 1][1]):
            if start is not None:
                break
            start = at
        elif footer := _FOOTER.match(line.lstrip()):
            if start is not None:
                title = _TITLE.search(lines[start - 2][1]) if start > 1 else None
                label = " ".join((title[1] or title[2] or "").split()) if title else ""
                yield label, lines[start - 1][1], lines[start:at], footer[1]
            elif at and "|" in lines[at - 1][1]:
                raise UsageError(f"the table that ends at line {number} lacks its heading or its `1 threads: ---`")
            start = None
    if start is not None:
        raise UsageError(f"the table at line {lines[start][0]} lacks its `Times are in ...`, so its unit is unknown")


def _is_heading(line: str) -> bool:
    """Return whether a line names columns: it has no row's name before its first bar."""
    return line.lstrip().startswith("|")


def _parse_rows(body: list[Line], width: int) -> Iterator[tuple[int, int, str, list[str]]]:
    """Yield each row's line number, threads, name and `width` cells.

    A row that is named by its statement may have several lines, and bars of its own.
    """
    threads = 0
    indent = environment = ""
    earlier: list[str] = []  # the lines of a name before the one that has the cells
    for number, line in body:
        if match := _THREADS.match(line):
            indent = match[1]
            threads = int(match[2])
            environment = ""
            earlier = []
            continue
        line = line.removeprefix(indent)
        if not earlier and (match := _ENVIRONMENT.match(line.partition("|")[0])):
            environment = match[1]
            line = line[match.end() :]
        if "|" not in line:
            earlier.append(line)
            continue
        name, *cells = line.rsplit("|", width)
        if len(cells) < width or _CELL.fullmatch(name.rpartition("|")[2].strip() if "  |  " in name else ""):
            raise UsageError(f"line {number} lacks the heading's {width} columns; is it cut short or wrapped?")
        yield number, threads, " ".join(" ".join([environment, *earlier, name]).split()), [*map(str.strip, cells)]
        earlier = []
    if earlier:
        raise UsageError(f"line {body[-1][0]} is no row of its table; is it cut short or wrapped?")


def _parse_cell(cell: str, unit: str, number: int) -> dict[str, Any]:
    """Return a row's fields from a cell: its time and any warning, or the word in its place as the reason."""
    if match := _CELL.fullmatch(" ".join(cell.split())):
        reason = match[2] and f"high variance: the interquartile range is {match[2]} of the median"
        return {"forward": timed(wall_us=microseconds(match[1], unit, f"line {number}")), "reason": reason}
    if re.search(r"\d", cell):
        raise UsageError(f"line {number}: {one_line(cell, 40)!r} is not a time as torch prints it")
    return {"reason": one_line(cell)}  # such as OOM
