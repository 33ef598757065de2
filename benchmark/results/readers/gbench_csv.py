"""Reads Google Benchmark's CSV, from --benchmark_format=csv."""

from __future__ import annotations

from benchmark.base.errors import UsageError, one_line
from benchmark.base.vocabulary import Status
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import microseconds, result_of
from benchmark.results.readers.gbench import TIMER, OutputLine, rows_of, with_aggregates_marked
from benchmark.results.result import Result


def read(text: str) -> Result | None:
    """Return the result in Google Benchmark's CSV, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, lambda headings: "name" in headings and "real_time" in headings)
    if sheet is None:
        return None
    if "time_unit" not in sheet.headings:
        raise UsageError("the CSV has no column named time_unit, so the unit of its times is unknown")
    records = [(line, record) for line, record in sheet.records if _is_benchmark(record)]
    timed = [(line, record) for line, record in records if not _is_complexity(record)]
    mark = sheet.decimal_mark([(line, "real_time", record.get("real_time", "")) for line, record in timed])
    runs = with_aggregates_marked([_parse_record(line, record, mark) for line, record in timed])
    for (line, record), run in zip(timed, runs, strict=True):
        if not (run.aggregate or run.problem or record.get("time_unit")):  # a statistic in percent has no unit
            raise UsageError(f"line {line}: {one_line(run.name, 100)} has no time_unit")
    return result_of("Google Benchmark CSV", TIMER, rows_of(runs), notes=sheet.notes_on_the_rest(records))


def _is_benchmark(record: dict[str, str]) -> bool:
    """Return whether a line is a benchmark's, and not a line of a log or a total that someone has added."""
    if record.get("name", "").lower() in spreadsheet.SUMMARIES:
        return False
    return bool(record.get("name")) and any(map(record.get, ("real_time", "error_occurred", "error_message")))


def _is_complexity(record: dict[str, str]) -> bool:
    """Return whether a line is a fit of asymptotic complexity, and no measurement."""
    return record["name"].lower().endswith(("_bigo", "_rms")) and spreadsheet.is_empty(record.get("iterations", ""))


def _parse_record(line: int, record: dict[str, str], mark: str) -> OutputLine:
    """Return the time, the error or the skip that a line reports. `mark` is the decimal mark."""
    name, unit = record["name"], record.get("time_unit")
    failed, message = (_cell_text(record, heading) for heading in ("error_occurred", "error_message"))
    if spreadsheet.is_true(line, "error_occurred", failed):
        return OutputLine(name, problem=(Status.ERROR, message or "an error occurred"))
    time = spreadsheet.number(record.get("real_time", ""), mark)
    if time is None and (failed or message):
        return OutputLine(name, problem=(Status.SKIPPED, message or "skipped"))
    return OutputLine(name, microseconds(time, unit, f"line {line}") if unit else None, record.get("iterations"))


def _cell_text(record: dict[str, str], heading: str) -> str:
    """Return a cell's text, or an empty string if it is missing or says `n/a` or the like."""
    return "" if spreadsheet.is_empty(cell := record.get(heading, "")) else cell
