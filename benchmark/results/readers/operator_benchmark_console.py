"""Reads what PyTorch's operator_benchmark prints, with whatever a log has around it."""

from __future__ import annotations

import re

from benchmark.base.errors import UsageError
from benchmark.results.readers.common import microseconds
from benchmark.results.readers.operator_benchmark import ReportedTiming, result_from
from benchmark.results.result import Result

_OPERATOR = re.compile(r"# Benchmarking (\w+): (.+)", re.IGNORECASE)
_MODE = re.compile(r"# Mode: (\w+)", re.IGNORECASE)
_NAME = re.compile(r"# Name: (\S+)", re.IGNORECASE)
_TIME = re.compile(r"(?:Run: (\d{1,9}), )?(Forward|Backward) Execution Time \((\w+)\) ?: ?(\S*)", re.IGNORECASE)
_PEAK = re.compile(r"Peak Memory \(KB\) ?: ?(\S+)", re.IGNORECASE)


def read(text: str) -> Result | None:
    """Return the result in operator_benchmark's console text, or None if the text is something else."""
    lines = [" ".join(line.split()) for line in text.split("\n")]
    if not any(map(_TIME.search, lines)):
        return None
    timings: list[ReportedTiming] = []
    op = runtime = None
    for number, line in enumerate(lines, 1):
        if match := _OPERATOR.search(line):
            op, runtime = match[2], match[1]  # Caffe2's tests have the names of PyTorch's, and no mode
        elif match := _MODE.search(line):
            runtime = match[1]
        elif match := _NAME.search(line):
            timings.append(ReportedTiming(match[1], op, runtime=runtime))
            op = runtime = None
        elif match := _TIME.search(line):
            if not timings or int(match[1] or 0) != len(timings[-1].times_us):
                raise UsageError(f"line {number} has a time but no `# Name:` above; are lines lost, or two logs mixed?")
            timings[-1].direction = match[2].lower()
            timings[-1].times_us.append(microseconds(match[4], match[3], f"line {number}"))
        elif timings and (match := _PEAK.search(line)):
            timings[-1].peak_kb = match[1]
    return result_from("operator_benchmark console text", timings)
