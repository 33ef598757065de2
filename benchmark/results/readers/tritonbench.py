"""Reads TritonBench's CSV: a line for each input, and columns such as `aten-latency` for the implementations."""

from __future__ import annotations

import re
from typing import Any

from benchmark.base.errors import UsageError, one_line
from benchmark.base.vocabulary import Status
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import microseconds, result_of, row_of, timed
from benchmark.results.result import Result

# The implementation, the metric, and any unit that a user has added.
_COLUMN = re.compile(r"([^,;|]+)-(\w+?)(?:_?\(([\w/]+)\))?")  # the tool names no unit, and writes times in ms
_TIMES = ("latency", "walltime", "cuda_time")
_USUAL_METRICS = (*_TIMES, "speedup", "tflops", "gbps", "accuracy")
_USUAL_INPUT = re.compile(r"x_val|config_name|\(.+")
_LAST_LINES = ("average", "hashes")
_SPREAD = re.compile(r" ?\(±.*%\)$")
_CANNOT_RUN = ("cuda oom", "not supported")


def read(text: str) -> Result | None:
    """Return the result in TritonBench's CSV, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, _is_heading)
    if sheet is None:
        return None
    columns = [match for heading in sheet.headings if (match := _COLUMN.fullmatch(heading))]
    others = [heading for heading in sheet.headings if heading and not _COLUMN.fullmatch(heading)]
    key = next(filter(_USUAL_INPUT.fullmatch, others), others[0] if others else "")
    ends = [(line, record) for line, record in sheet.records if record.get(key, "").lower() in _LAST_LINES]
    if not (ends or _USUAL_INPUT.fullmatch(key)):  # anyone's table may have a p99-latency, in any unit
        return None
    times = [column for column in columns if column[2] in _TIMES]
    if not times:
        metrics = one_line(", ".join(dict.fromkeys(column[2] for column in columns)), 100)
        raise UsageError(f"TritonBench's CSV holds no times, only {metrics}; run it with --metrics latency")
    records = [(line, record) for line, record in sheet.records if _is_input(line, record, key, columns)]
    cells = [(line, time[0], _figure(record.get(time[0], ""))) for line, record in records for time in times]
    mark = sheet.decimal_mark(cells, written_with=";")
    rows = [_row(line, record, key, time, columns, mark) for line, record in records for time in times]
    notes = ["TritonBench's CSV does not name its mode, so its times are shown as forward."]
    return result_of("TritonBench CSV", "TritonBench", rows, notes=notes + sheet.notes_on_the_rest(records + ends))


def _is_heading(headings: list[str]) -> bool:
    """Return whether a line has a column of one of the tool's usual metrics."""
    columns = map(_COLUMN.fullmatch, headings)
    return len(headings) > 1 and any(column and column[2] in _USUAL_METRICS for column in columns)


def _is_input(line: int, record: dict[str, str], key: str, columns: list[re.Match[str]]) -> bool:
    """Return whether a line holds an input's figures, and is no line of a log and no summary. `key` is the inputs'
    column.
    """
    name = record.get(key, "").lower()
    if _is_heading([cell.lower() for cell in record.values()]):
        raise UsageError(f"line {line} starts another table; give each in a file of its own")
    return name not in ("", *_LAST_LINES, *spreadsheet.SUMMARIES) and any(record.get(column[0]) for column in columns)


def _figure(cell: str) -> str:
    """Return a cell's number without its spread, or an empty string where a message stands in its place."""
    return _SPREAD.sub("", cell) if re.match(r"[-+.,]?\d", cell) else ""


def _row(
    line: int, record: dict[str, str], key: str, column: re.Match[str], columns: list[re.Match[str]], mark: str
) -> dict[str, Any]:
    """Return the row for one input and one `column` of times: the time, or else why there is none."""
    name, metric, unit = column.groups()
    case = f"{name} {record[key]}" if metric == "latency" else f"{name} {record[key]} [{metric}]"
    if figure := _figure(record.get(column[0], "")):
        time_us = microseconds(spreadsheet.number(figure, mark), unit or "ms", f"line {line}")
        return row_of(case, name, forward=timed(wall_us=time_us))
    # What went wrong stands in the implementation's first column, whichever metric that is for.
    cells = [record.get(other[0], "") for other in columns if other[1] == name]
    message = next((cell for cell in cells if not (_figure(cell) or spreadsheet.is_empty(cell))), None)
    status = Status.SKIPPED if message is None or message.lower() in _CANNOT_RUN else Status.ERROR
    return row_of(case, name, status=status, reason=message and one_line(message))
