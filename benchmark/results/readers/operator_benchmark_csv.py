"""Reads the CSV of PyTorch's operator_benchmark."""

from __future__ import annotations

import re

from benchmark.base.errors import UsageError
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import microseconds
from benchmark.results.readers.operator_benchmark import ReportedTiming, result_from
from benchmark.results.result import Result

_TIME = re.compile(r"execution_time(?:_?\((\w+)\))?")  # the tool names no unit, and writes µs
_PEAK = "peak_memory_(kb)"
_BACKWARD = re.compile("_BACKWARD$", re.IGNORECASE)


def read(text: str) -> Result | None:
    """Return the result in operator_benchmark's CSV, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, _is_heading)
    if sheet is None:
        return None
    column = next(filter(None, map(_TIME.fullmatch, sheet.headings)), None)
    if column is None or "case_name" not in sheet.headings:
        raise UsageError(f"the CSV has no column named {'Case Name' if column else 'Execution Time'}")
    time, unit = column.group(0, 1)
    module = next((heading for heading in sheet.headings if heading.endswith("module_name")), "")
    records = [(line, record) for line, record in sheet.records if _is_test(line, record, time)]
    mark = sheet.decimal_mark([(line, key, record.get(key, "")) for line, record in records for key in (time, _PEAK)])
    timings = []
    for line, record in records:
        name, has_suffix = _BACKWARD.subn("", record["case_name"])
        is_backward = spreadsheet.is_true(line, "run_backward", record.get("run_backward", "")) or has_suffix
        times = [microseconds(spreadsheet.number(record[time], mark), unit or "us", f"line {line}")]
        peak = spreadsheet.number(record.get(_PEAK, ""), mark)
        timings.append(ReportedTiming(name, record.get(module), "backward" if is_backward else "forward", times, peak))
    return result_from("operator_benchmark CSV", timings, sheet.notes_on_the_rest(records))


def _is_heading(headings: list[str]) -> bool:
    """Return whether these are the tool's headings, even if some columns have been deleted."""
    return "benchmarking_framework" in headings or {"case_name", "run_backward"} <= set(headings)


def _is_test(line: int, record: dict[str, str], time: str) -> bool:
    """Return whether a line is a test's, and not a line of a log or a total that someone has added."""
    name = record.get("case_name", "")
    if not name or name.lower() in spreadsheet.SUMMARIES:
        return False
    if time not in record and record.get("benchmarking_framework", "").lower() == "pytorch":
        raise UsageError(f"line {line} is cut short")
    return time in record
