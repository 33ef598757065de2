"""Reads the CSV of Liger-Kernel's benchmarks, `all_benchmark_data.csv`.

It has a line for each figure: a time or a peak of memory, of one kernel, provider, input and mode. The modes `forward`
and `backward` become the passes of one row. Any other mode, such as `full` for both passes together, is a case of its
own, so that it is only ever compared with the same mode.

The figure is the median, `y_value_50`. The other two percentiles tell how single calls spread in one process, not how
far another run may differ, so they make no interval.
"""

from __future__ import annotations

import contextlib
import json
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from benchmark.base.errors import UsageError
from benchmark.base.settings import PASSES
from benchmark.results.readers import spreadsheet
from benchmark.results.readers.common import UNITS_US, microseconds, quantity, result_of, row_of
from benchmark.results.result import Result

_MEDIAN = "y_value_50"
_CONFIG = "extra_benchmark_config_str"
_NEEDED = ("kernel_name", "kernel_provider", "kernel_operation_mode", "metric_unit", "x_value", _MEDIAN)
_MB = 2**20  # what Liger divides its bytes by
_BOTH_PASSES = "full"

_Modes = dict[str, dict[str, Any]]  # the fields of a pass, by mode


class _Subject(NamedTuple):
    """What the lines of one row have in common."""

    case: str
    kernel: str
    gpu: str
    repetition: int  # from 1, for a file that holds the same figure more than once


def read(text: str) -> Result | None:
    """Return the result in Liger's CSV, or None if the text is something else."""
    sheet = spreadsheet.find_sheet(text, lambda headings: "kernel_provider" in headings)
    if sheet is None:
        return None
    for heading in _NEEDED:
        if heading not in sheet.headings:
            raise UsageError(f"Liger-Kernel's CSV has no column named {heading}")
    records = [(line, record) for line, record in sheet.records if _is_figure(line, record, sheet.headings)]
    mark = sheet.decimal_mark([(line, _MEDIAN, record[_MEDIAN]) for line, record in records])
    subjects = _group_figures(records, mark)
    gpus = defaultdict(set)
    for subject in subjects:
        gpus[subject.case].add(subject.gpu)
    rows = []
    for subject, modes in subjects.items():
        case = f"{subject.case} on {subject.gpu}" if len(gpus[subject.case]) > 1 else subject.case
        environment = {"gpu": {"name": subject.gpu}} if subject.gpu else {}
        for ending, passes in _passes_by_case(modes).items():
            rows.append(row_of(case + ending, subject.kernel, **passes, environment=environment))
    notes = _notes(subjects) + sheet.notes_on_the_rest(records)
    return result_of("Liger-Kernel CSV", "Liger-Kernel", rows, notes=notes)


def _is_figure(line: int, record: dict[str, str], headings: list[str]) -> bool:
    """Return whether a line holds a time or a peak, and not another metric, a total or a remark."""
    if not record.get("kernel_provider") or record.get("kernel_name", "").lower() in ("", *spreadsheet.SUMMARIES):
        return False
    if any(heading in headings and heading not in record for heading in (*_NEEDED, _CONFIG, "gpu_name")):
        raise UsageError(f"line {line} is cut short")
    return record["metric_unit"].lower() in ("mb", *UNITS_US)


def _group_figures(records: list[tuple[int, dict[str, str]]], mark: str) -> dict[_Subject, _Modes]:
    """Return the time and the peak of each mode of each subject, in the file's order."""
    subjects: dict[_Subject, _Modes] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for line, record in records:
        case = _case_of(record, mark)
        gpu = " ".join(record.get("gpu_name", "").split())
        mode = record["kernel_operation_mode"].lower() or "no mode"
        median = spreadsheet.number(record[_MEDIAN], mark)
        if record["metric_unit"].lower() == "mb":
            field = "peak_bytes"
            value = quantity(median, f"line {line}", _MB)
            value = value and round(value)
        else:
            field = "wall_us"
            value = microseconds(median, record["metric_unit"], f"line {line}")
        seen[case, gpu, mode, field] += 1
        subject = _Subject(case, record["kernel_name"], gpu, seen[case, gpu, mode, field])
        subjects.setdefault(subject, {}).setdefault(mode, {})[field] = value
    return subjects


def _case_of(record: dict[str, str], mark: str) -> str:
    """Return a name such as `rms_norm liger H=1024 M=2048`, in which the order of the config's keys does not matter."""
    words = [record["kernel_name"], record["kernel_provider"]]
    words.append(f"{record.get('x_name') or 'x'}={spreadsheet.parameter(record['x_value'], mark)}")
    config = record.get(_CONFIG, "")
    with contextlib.suppress(ValueError, AttributeError, RecursionError):  # any other text stays as it is
        config = " ".join(f"{key}={value}" for key, value in sorted(json.loads(config).items()))
    if not spreadsheet.is_empty(config):
        words.append(config)
    return " ".join(words)


def _passes_by_case(modes: _Modes) -> dict[str, dict[str, Any]]:
    """Return the passes of each of a subject's rows, by the ending of its case.

    Liger mostly measures memory only in the mode `full`. That peak also goes to backward, if it has none of its own.
    """
    passes = {mode: {"wall_us": None, "op_us": None, "peak_bytes": None} | fields for mode, fields in modes.items()}
    if _BOTH_PASSES in passes and "backward" in passes and "peak_bytes" not in modes["backward"]:
        passes["backward"]["peak_bytes"] = passes[_BOTH_PASSES]["peak_bytes"]
        if "wall_us" not in modes[_BOTH_PASSES]:
            del passes[_BOTH_PASSES]
    cases: dict[str, dict[str, Any]] = defaultdict(dict)
    for mode, fields in passes.items():
        has_figure = any(value is not None for value in fields.values())
        ending, name = ("", mode) if mode in PASSES else (f" [{mode}]", "forward")
        cases[ending][name] = fields if has_figure else None
    return cases


def _notes(subjects: dict[_Subject, _Modes]) -> list[str]:
    """Return what a reader must know to match the table with the file."""
    notes = []
    if any("wall_us" in modes.get(_BOTH_PASSES, ()) for modes in subjects.values()):
        notes.append("A case that ends in [full] is forward and backward together. Its time is shown as forward.")
    if any("peak_bytes" in fields for modes in subjects.values() for fields in modes.values()):
        notes.append("Liger-Kernel's MB is 1,048,576 bytes and opperf's is 1,000,000, so peaks read 5% higher here.")
    return notes
