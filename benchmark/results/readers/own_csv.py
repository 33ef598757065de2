"""Reads the CSV that `run` writes, also after a spreadsheet has saved it."""

from __future__ import annotations

import contextlib
import re
from typing import Any, get_args

import msgspec

from benchmark.analysis.metrics import METRICS
from benchmark.base.errors import UsageError, one_line
from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.vocabulary import Status
from benchmark.calls.parser import parse_call
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import quantity, result_of, row_of
from benchmark.results.result import Result
from benchmark.results.rows.common import SETTING_TYPES
from benchmark.results.rows.run import PassColumns

_WHOLE = ["count", *(name for name, kind in SETTING_TYPES.items() if int in (kind, *get_args(kind)))]
_SWITCHES = [name for name, kind in SETTING_TYPES.items() if kind is bool]
_NAMES = ("backend", "preload", "machine")  # the user's own, so taken as they are written
_JUDGED = "|".join([r"\w+_us", "page_faults", *(metric.field for metric in METRICS.values())])
# These must be numbers, and they tell the decimal mark. A pass's other columns are read as far as they can be.
_NUMERIC = re.compile("|".join([f"(forward|backward)_({_JUDGED})", *_WHOLE]))
_COLUMNS = {field.name: field.type for field in msgspec.structs.fields(PassColumns) if field.name != "json_keys"}
_TIMES = [f"{name}_{time}_us" for name in PASSES for time in ("wall", "op", "best")]
_CREATED = re.compile(r"\d{4}-\d\d-\d\dT.+")  # in any other form, the texts would not sort in the order of time


def read(text: str) -> Result | None:
    """Return the result in a CSV of `run`, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, lambda headings: any(time in headings for time in _TIMES))
    if sheet is None:
        return None
    if sheet.records and not any("case" in record for _, record in sheet.records):
        raise UsageError("the CSV has no column named case")
    records = [(line, record) for line, record in sheet.records if _is_case(line, record)]
    numeric = [
        (line, heading, cell.removeprefix("'"))
        for line, record in records
        for heading, cell in record.items()
        if _NUMERIC.fullmatch(heading)
    ]
    mark = sheet.decimal_mark(numeric)
    rows = [_row(line, record, mark) for line, record in records]
    return result_of("opperf CSV", "opperf", rows, notes=sheet.notes_on_the_rest(records))


def _is_case(line: int, record: dict[str, str]) -> bool:
    """Return whether a line is a case's, and not a total or a remark that someone has added."""
    status = record.get("status", "").lower()
    if "(" not in record.get("case", "") and status not in list(Status):
        return False
    if not record.get("case"):
        raise UsageError(f"line {line} has no case")
    if not any(time in record for time in _TIMES) and status in ("", Status.OK):
        raise UsageError(f"line {line} is cut short")
    return True


def _row(line: int, record: dict[str, str], mark: str) -> dict[str, Any]:
    """Return the row in one line. `mark` is the decimal mark, and a leading ' only guards against formulas."""
    texts = {heading: cell.removeprefix("'") for heading, cell in record.items() if not spreadsheet.is_empty(cell)}
    status = texts.get("status", Status.OK).lower()
    if status not in list(Status):
        raise UsageError(f"line {line}: unknown status {one_line(status, 40)!r}")
    cells: dict[str, Any] = {heading: spreadsheet.normalised(text, mark) for heading, text in texts.items()}
    cells |= {heading: quantity(cell, f"line {line}") for heading, cell in cells.items() if _NUMERIC.fullmatch(heading)}
    fields: dict[str, Any] = {name: round(cells[name]) for name in _WHOLE if cells.get(name) is not None}
    fields |= {name: texts[name] for name in ("category", "reason", "failed_pass", "command", *_NAMES) if name in texts}
    fields |= {name: spreadsheet.is_true(line, name, texts.get(name, "")) for name in _SWITCHES if name in record}
    fields |= {
        name: _parse_setting(line, name, texts[name]) for name in SETTINGS if name in texts and name not in fields
    }
    fields |= {name: _parse_pass(line, name, cells) for name in PASSES}
    if _CREATED.fullmatch(texts.get("created", "")):
        fields["created"] = texts["created"]
    fields["environment"] = {name: texts.get(name) for name in ("torch", "cpu")}
    case = _canonical_case(record["case"].removeprefix("'"))
    op = texts.get("op") or case.partition("(")[0]
    return row_of(case, op, status=status, flags=texts.get("flags", "").split(), **fields)


def _canonical_case(case: str) -> str:
    """Return a call as opperf writes it, whatever has happened to its spaces. Other text stays as it is."""
    try:
        return str(parse_call(case))
    except UsageError:  # a rotation, or the case of another tool
        return case


def _parse_setting(line: int, name: str, cell: str) -> Any:
    """Return a setting's value from its cell, which a spreadsheet may have capitalised."""
    with contextlib.suppress(UsageError):
        return SETTINGS[name].value_of(cell)
    try:
        return SETTINGS[name].value_of(cell.lower())
    except UsageError as error:
        raise UsageError(f"line {line}: {error}") from None


def _parse_pass(line: int, name: str, cells: dict[str, Any]) -> dict[str, Any] | None:
    """Return the pass `name` from a line's cells, with its intervals checked, or None if it has no figure."""
    given = {
        key.removeprefix(f"{name}_"): cells[key] for key in cells if key.startswith(name) and _NUMERIC.fullmatch(key)
    }
    if not given:
        return None
    for key, kind in _COLUMNS.items():
        if key not in given and f"{name}_{key}" in cells:
            with contextlib.suppress(msgspec.ValidationError):
                given[key] = msgspec.convert(cells[f"{name}_{key}"], kind, strict=False)
    figures: dict[str, Any] = {"wall_us": None, "op_us": None, "peak_bytes": None, "wall_interval_us": None} | given
    if figures["peak_bytes"] is not None:
        figures["peak_bytes"] = round(figures["peak_bytes"])
    for time in ("wall", "best"):
        low = figures.pop(f"{time}_low_us", None)
        value = figures.get(f"{time}_us")
        high = figures.pop(f"{time}_high_us", None)
        if low is None or value is None or high is None:
            continue
        # A spreadsheet that takes 12.345 for twelve thousand and leaves 12.34 alone ends up here.
        if not low <= value <= high:
            raise UsageError(
                f"line {line}: {name}_{time}_us ({value:g}) lies outside its interval ({low:g} to {high:g});"
                " if a spreadsheet has changed the numbers, use the JSON result"
            )
        figures[f"{time}_interval_us"] = [low, high]
    return figures
