"""Finds the tables that `key_averages().table()` printed in a text, and reads their rows."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmark.base.units import plural
from benchmark.dumps import prefixes, writers

_TIME = r"\d{1,18}(?:\.\d{1,18})?(?:e[-+]?\d+)? ?(?:[nuµμm]?s)"
_SHARE = r"-?\d+(?:\.\d+)?%?|(?i:-?(?:nan|inf))%?"
_MEMORY = r"-?\d+(?:\.\d+)? ?[KMGT]?[bB]"
_DEVICE = r"(?!CPU)[A-Z][A-Za-z0-9]+"
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}

# A heading, the field that it fills (if any), and the form of its cells. Longer headings come before their beginnings.
_COLUMNS = [
    (re.compile(rf"(?:{heading})(?: |$)"), key, cell)
    for heading, key, cell in (
        (r"Overload Name", None, None),
        (r"Self CPU(?: total)? %", "self_cpu_share", _SHARE),
        (rf"(?:Self )?(?:CPU|{_DEVICE})(?: total)? %", None, _SHARE),
        (rf"(?:Self )?(?:CPU|{_DEVICE}) Mem", None, _MEMORY),
        (r"Self CPU(?: total)?", "self_cpu", _TIME),
        (rf"Self {_DEVICE}(?: total)?", "self_device", _TIME),
        (r"CPU total", "cpu", _TIME),
        (r"CPU time(?: avg)?", "mean_cpu", _TIME),
        (rf"{_DEVICE} total", "device", _TIME),
        (rf"{_DEVICE} time(?: avg)?", "mean_device", _TIME),
        (r"# of Calls|Number of Calls|Calls", "calls", r"\d{1,18}"),
    )
]
_HEADER = re.compile(r"(?<!\w)(?<!Overload )Name (?=Overload Name|Self |CPU |\w+ total)")
_FOOTER = re.compile(rf"(?:Self )?(CPU|{_DEVICE}) time total: ({_TIME})")
_RULE = re.compile(r"[: ]*+[-—]{3}[-:— ]*+")
_SHAPES = re.compile(r"\[[][\d, ]*")
_HAS_TIME = re.compile(rf"(?<![\w.]){_TIME}\b|\d%")
_FOOTER_LINES = 5  # the totals are looked for this far below a table's end


@dataclass
class Line:
    """A row of a table, in µs. `cpu` and `device` include what ran inside; a column that is missing gives None."""

    name: str
    calls: int | None = None
    self_cpu: float | None = None
    cpu: float | None = None
    self_device: float | None = None
    device: float | None = None
    shapes: str | None = None


@dataclass
class ProfilerTable:
    """One printed table: its rows, the totals of its footer, and what went wrong in reading it."""

    lines: list[Line] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)  # of the whole profile, by "cpu" and "device"
    has_shapes: bool = False
    warnings: list[str] = field(default_factory=list)
    writer: str = field(default="", compare=False)  # the prefix of its lines, where several processes share the text
    is_mixed: bool = False  # with the rows of another, and nothing tells whose each is


def read_tables(lines: list[str]) -> list[ProfilerTable]:
    """Return every table in the lines, whose white space is already single spaces."""
    headers = {
        at: (header, row)
        for at, line in enumerate(lines)
        if (header := _HEADER.search(line)) and (row := _row_pattern(line[header.end() :]))
    }
    before = {at: lines[at][: header.start()] for at, (header, _) in headers.items()}
    own_lines = writers.lines_by_header(lines, before, _looks_like_row)
    by_writer: dict[int, list[int]] = {}
    for at, own in own_lines.items():
        by_writer.setdefault(id(own), []).append(at)

    tables = {}
    for starts in by_writer.values():
        own = own_lines[starts[0]]
        ends = [at for at in own if "CPU time total" in lines[at]]
        for number, at in enumerate(starts):
            table = tables[at] = ProfilerTable(has_shapes="Input Shapes" in lines[at])
            table.writer = before[at].strip(": ") if len(by_writer) > 1 else ""
            prefix = re.compile(prefixes.pattern_of(before[at]))
            following = (lines[own[place]] for place in range(bisect.bisect(own, at), len(own)))
            _read_rows(table, following, prefix, headers[at][1], "Overload Name" in lines[at])
            # Every table has its footer, yet one is still open where this or the next begins.
            near = list(enumerate(starts[number : number + 2], number))
            table.is_mixed = len(ends) == len(starts) and any(bisect.bisect(ends, start) < n for n, start in near)
    return [tables[at] for at in headers]


def _looks_like_row(line: str) -> bool:
    """Return whether a line has several times or percentages, as a table's row does."""
    return len(_HAS_TIME.findall(line)) > 1


def _row_pattern(headings: str) -> re.Pattern[str] | None:
    """Return a pattern for the rows under these headings, with a group for each column, or None if none is a time."""
    cells, at = {}, 0
    while column := next(((m, key, cell) for head, key, cell in _COLUMNS if (m := head.match(headings, at))), None):
        match, key, cell = column
        if cell:
            cells[key if key and key not in cells else f"unused{at}"] = cell
        at = match.end()
    if not cells.keys() & {"self_cpu", "cpu", "mean_cpu", "self_device", "device"}:
        return None
    return re.compile(
        "(?P<name>.+?) " + " ".join(f"(?P<{key}>{cell})" for key, cell in cells.items()) + "(?: (?P<rest>.*))?"
    )


def _read_rows(
    table: ProfilerTable, lines: Iterable[str], prefix: re.Pattern[str], row: re.Pattern[str], overloads: bool
) -> None:
    """Add the rows and totals in the lines after a header to the table.

    `prefix` matches what a logger put before each line, and `overloads` says that names have an overload after them.
    """
    unread, closed_at, shares = 0, None, []
    for at, text in enumerate(lines, 1):
        line = prefix.sub("", text, count=1).strip()
        if _HEADER.search(line) or (closed_at is not None and at > closed_at + _FOOTER_LINES):
            break
        if footer := _FOOTER.search(line):
            # Before tables had self device times, the device's footer added up inclusive ones.
            if footer[0].startswith("Self") or "self_device" in row.groupindex:
                table.totals.setdefault("cpu" if footer[1] == "CPU" else "device", _microseconds(footer[2]))
            closed_at = closed_at or at
        elif closed_at is not None:
            continue
        elif _RULE.fullmatch(line):
            closed_at = at if table.lines else None
        elif match := row.fullmatch(line):
            table.lines.append(_line(match.groupdict(), table.has_shapes, overloads))
            shares.append(match.groupdict().get("self_cpu_share") or "")
        else:
            unread += _looks_like_row(line)
    if unread:
        table.warnings.append(f"{plural(unread, 'row')} of the table could not be read and went uncounted")
    if "cpu" in table.totals:
        for item, share in zip(table.lines, shares, strict=True):
            if item.self_cpu is None and re.fullmatch(r"[\d.]+%", share):
                item.self_cpu = float(share[:-1]) / 100 * table.totals["cpu"]


def _microseconds(text: str) -> float:
    """Convert a cell such as "1.5ms" to microseconds."""
    number = text.rstrip("nuµμms")
    return min(float(number) * _MICROSECONDS[text[len(number) :]], 1e18)


def _line(cells: dict[str, str], has_shapes: bool, overloads: bool) -> Line:
    """Return a row from its cells. A missing total or number of calls is worked out from the mean."""
    name = cells["name"]
    line = Line(name.split()[0] if overloads and re.match(r"\w+::\w+ \w+$", name) else name)
    line.calls = int(cells["calls"]) if "calls" in cells else None
    for key in ("self_cpu", "cpu", "self_device", "device"):
        if key in cells:
            setattr(line, key, _microseconds(cells[key]))
    for key in ("cpu", "device"):
        if key not in cells and f"mean_{key}" in cells and line.calls is not None:
            setattr(line, key, _microseconds(cells[f"mean_{key}"]) * line.calls)
    if line.calls is None and line.cpu and (mean := _microseconds(cells.get("mean_cpu", "0us"))):
        line.calls = round(line.cpu / mean)
    if has_shapes and (shapes := _SHAPES.search(cells["rest"] or "")):
        line.shapes = shapes[0].rstrip()
    return line
