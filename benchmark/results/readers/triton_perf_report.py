"""Reads the CSV that `triton.testing.perf_report` saves: a line for each input, a column for each implementation.

    M,N,Triton (ms),Torch (ms)
    512.000000,512.000000,0.011000,0.014000

The first columns are the benchmark's `x_names`. Each other heading is one of its `line_names`, with its `ylabel` in
brackets. The figures are whatever the user's function returned, often GB/s or TFLOPS, so they are taken for times only
if that label names a unit of time.
"""

from __future__ import annotations

import re

from benchmark.base.errors import UsageError, one_line
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import UNITS_US, microseconds, result_of, row_of, timed
from benchmark.results.result import Result

# A name and its label, either of which may hold brackets: `Torch (jit) (time (ms))`.
_COLUMN = re.compile(r"(.{1,200}?)\s*\(((?:[^()]|\([^()]*\))*)\)")
# Older releases write no label. Their file is known only by its six decimals.
_WITHOUT_LABELS = re.compile(r"[A-Za-z_]\w*(,[^,\n]+)+\n[^\n]*,\d+\.\d{6}$", re.MULTILINE)
_UNITS = {unit: unit for unit in UNITS_US} | {"μs": "us", "usec": "us", "msec": "ms", "sec": "s"}
_UNITS |= {"nanoseconds": "ns", "microseconds": "us", "milliseconds": "ms", "seconds": "s"}
_NAME_THE_UNIT = "If they are times, put the unit at the end of each one's heading, as in `Triton (ms)`"


def read(text: str) -> Result | None:
    """Return the result in a CSV of `perf_report`, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, _is_heading)
    if sheet is None:
        if _WITHOUT_LABELS.match(text):
            raise UsageError(
                f"it looks like a CSV of Triton's perf_report, but its figures have no unit. {_NAME_THE_UNIT}"
            )
        return None
    columns = {heading: match for heading, title in sheet.titles.items() if (match := _COLUMN.fullmatch(title))}
    inputs = _input_headings(sheet.headings, list(columns))
    # They are keywords of the user's function. This also keeps out a profiler's table, with its `Total Count`.
    if not inputs or not all(sheet.titles[heading].isidentifier() for heading in inputs):
        return None
    records = [(line, record) for line, record in sheet.records if _is_input(record, inputs)]
    if not any(record.get(heading, "")[:1].isdigit() for _, record in records for heading in columns):
        return None
    units = {heading: unit for heading, match in columns.items() if (unit := _unit_of_time(match[2]))}
    if not units:
        labels = one_line(", ".join(dict.fromkeys(match[2] or "no unit" for match in columns.values())), 100)
        raise UsageError(
            f"this CSV of Triton's perf_report holds no times, only figures with {labels}. Have the benchmark return"
            f" milliseconds, with ylabel='ms'. {_NAME_THE_UNIT}"
        )
    for line, record in records:
        if not units.keys() <= record.keys():
            raise UsageError(f"line {line} is cut short")
    mark = sheet.decimal_mark([(line, heading, record[heading]) for line, record in records for heading in units])
    rows = []
    for line, record in records:
        values = " ".join(
            f"{sheet.titles[name]}={spreadsheet.parameter(record.get(name, ''), mark)}" for name in inputs
        )
        for heading, unit in units.items():
            name = columns[heading][1]
            time_us = microseconds(spreadsheet.number(record[heading], mark), unit, f"line {line}")
            rows.append(row_of(f"{name} {values}", name, forward=timed(wall_us=time_us)))
    notes = ["The CSV of perf_report does not name the pass, so its times are shown as forward."]
    if others := [title for heading, title in sheet.titles.items() if heading and heading not in (*inputs, *units)]:
        notes.append(f"Columns without a unit of time were left out: {one_line(', '.join(others))}.")
    return result_of("Triton perf_report CSV", "triton.testing", rows, notes=notes + sheet.notes_on_the_rest(records))


def _is_heading(headings: list[str]) -> bool:
    """Return whether a line has both the name of an input and a column with a label."""
    return any(map(str.isidentifier, headings)) and any(map(_COLUMN.fullmatch, headings))


def _input_headings(headings: list[str], labelled: list[str]) -> list[str]:
    """Return the columns that hold inputs: those before the first labelled one, as later ones are a user's additions.

    If there is none before it, the columns have been moved, and all that have no label are inputs.
    """
    plain = [heading for heading in headings if heading and heading not in labelled]
    first = headings.index(labelled[0]) if labelled else 0
    return [heading for heading in plain if headings.index(heading) < first] or plain


def _is_input(record: dict[str, str], inputs: list[str]) -> bool:
    """Return whether a line holds the figures of an input, and not a total or a remark."""
    values = [record.get(heading, "").lower() for heading in inputs]
    has_more_cells = sum(map(bool, record.values())) > 1
    is_number = values[0][:1].isdigit()
    return any(values) and values[0] not in spreadsheet.SUMMARIES and (has_more_cells or is_number)


def _unit_of_time(label: str) -> str | None:
    """Return the unit in a label such as `Latency (ms)` or `us/call`, or None for one such as `GB/s`."""
    numerator = re.split(r"/|\bper\b", label.lower())[0]
    return next((_UNITS[word] for word in re.findall(r"[^\W_]+", numerator) if word in _UNITS), None)
