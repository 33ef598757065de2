"""Reads the table that Google Benchmark prints, with whatever a log has around it."""

from __future__ import annotations

import re

from benchmark.base.errors import UsageError, one_line
from benchmark.base.vocabulary import Status
from benchmark.results.readers.common import LOG_PREFIX, UNITS_US, microseconds, result_of
from benchmark.results.readers.gbench import TIMER, OutputLine, rows_of, with_aggregates_marked
from benchmark.results.result import Result

_HEADING = re.compile(r"Benchmark Time(?:\((\w+)\))? CPU(?:\(\w+\))? Iterations")
_TIME = rf"(-?\d[\d.,]*(?:[eE][-+]?\d+)?) ?({'|'.join(UNITS_US)})"
_ROW = re.compile(rf"(.+?) {_TIME} {_TIME}(?: (\d+))?(?: |$)")
# Without a heading, only the spaces before its units tell a row from one of a profiler's table.
_SURE_ROW = re.compile(rf"(?: \S*\d ({'|'.join(UNITS_US)})){{2}} \d+(?: |$)")
_ROW_WITHOUT_UNITS = re.compile(r"(.+?) (\d+) \d+ (\d+)(?: |$)")  # the oldest releases name the unit in the heading
_PROBLEM = re.compile(r"(.+?) (ERROR OCCURRED|SKIPPED): '?(.*?)'?$")
_LOOKS_TIMED = re.compile(rf" {_TIME} ")
_MACHINE = re.compile(r"Run on \((\d{1,9}) X (\d{1,9}(?:\.\d*)?) MHz CPU")
_LONGEST_LINE = 4000  # no row is longer, and the patterns are slow on a line that is


def read(text: str) -> Result | None:
    """Return the result in Google Benchmark's console text, or None if the text is something else."""
    lines = [LOG_PREFIX.sub("", " ".join(line[:_LONGEST_LINE].split())) for line in text.replace("μ", "µ").split("\n")]
    heading = next(filter(None, map(_HEADING.search, lines)), None)
    if heading is None and not any(map(_SURE_ROW.search, lines)):
        return None
    unit = heading[1] if heading else None
    runs = [run for number, line in enumerate(lines, 1) if (run := _parse_line(line, number, unit))]
    machine = _MACHINE.search(text)
    environment = {"cores": int(machine[1]), "cpu_mhz": round(float(machine[2]))} if machine else {}
    return result_of("Google Benchmark console text", TIMER, rows_of(with_aggregates_marked(runs)), environment)


def _parse_line(line: str, number: int, unit: str | None) -> OutputLine | None:
    """Return what a line reports, or None if it is no row of a benchmark. `unit` is the heading's, if that has one."""
    if match := _PROBLEM.match(line):
        return OutputLine(match[1], problem=(Status.SKIPPED if match[2] == "SKIPPED" else Status.ERROR, match[3]))
    if unit and (match := _ROW_WITHOUT_UNITS.match(line)):
        return OutputLine(match[1], microseconds(match[2], unit, f"line {number}"), match[3])
    match = _ROW.match(line)
    if match is None:
        if line.startswith("BM_") and _LOOKS_TIMED.search(f"{line} "):
            raise UsageError(f"line {number} is cut short or wrapped: {one_line(line, 80)}")
        return None
    if match[1].endswith(("_BigO", "_RMS")):
        return None
    time = match[2]
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", time):
        raise UsageError(f"line {number}: the comma in {time} may mark decimals or thousands; use the JSON output")
    time = time.replace(",", "." if re.fullmatch(r"\d+,\d+", time) else "")
    return OutputLine(match[1], microseconds(time, match[3], f"line {number}"), match[6])
