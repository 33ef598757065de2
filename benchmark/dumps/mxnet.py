"""Reads MXNet's aggregate statistics, as text or JSON, and the operators of its traces."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from benchmark.base.errors import UsageError
from benchmark.base.units import plural
from benchmark.dumps import prefixes
from benchmark.dumps.events import Events
from benchmark.dumps.nesting import outermost_of
from benchmark.dumps.records import UNSORTED
from benchmark.dumps.summary import Summary
from benchmark.rules import aliases

_HEADER = re.compile(r"Name Total Count (?:Time \(ms\)|Min Use)")
_ROW = re.compile(r"(\S.*?) ?(\d{1,15})((?: -?\d{1,15}\.\d{1,15}){3,4})")
_OPERATORS = ("operator", "Custom Operator")
_MEMORY = "Device Storage"
_PYTHON = "pure_python"


@dataclass
class Statistics:
    """One dump. An entry is a name, its calls, and its time in µs on the CPU or on a GPU."""

    entries: list[tuple[str, int, float | None, float | None]] = field(default_factory=list)
    memory_kb: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    sections: set[str] = field(default_factory=set)


def read_text(lines: list[str]) -> list[Statistics]:
    """Return every dump in the lines, whose white space is already single spaces."""
    dumps: list[Statistics] = []
    for at, line in enumerate(lines):
        header = _HEADER.search(line)
        if header is None:
            continue
        prefix = re.compile(prefixes.pattern_of(line[: header.start()]))
        above = (prefix.sub("", text).strip() for text in reversed(lines[max(at - 4, 0) : at]))
        # A table pasted without its title is taken for the operators'.
        title = next((text for text in above if text.strip("= ")), "")
        underlined = any("====" in text for text in lines[max(at - 2, 0) : at])
        other = title if underlined else _OPERATORS[0]
        section = next((name for name in (_MEMORY, *_OPERATORS) if title.endswith(name)), other)
        if not dumps or section in dumps[-1].sections:
            dumps.append(Statistics())
        dumps[-1].sections.add(section)
        if section == _MEMORY or section in _OPERATORS:
            rest = (prefix.sub("", lines[number]).strip() for number in range(at + 1, len(lines)))
            _read_section(dumps[-1], section, rest)
    return dumps


def _read_section(dump: Statistics, section: str, lines: Iterable[str]) -> None:
    """Add the rows of one table, of operators or of memory, to a dump. The next heading ends it."""
    unread = 0
    for line in lines:
        if "====" in line or _HEADER.search(line) or line.startswith("```"):
            break
        row = _ROW.fullmatch(line)
        numbers = [float(number) for number in row[3].split()] if row else []
        if row and section == _MEMORY:
            dump.memory_kb[row[1].removeprefix("Memory: ")] = numbers[-2]
        elif row and len(numbers) == 4 and numbers[0] >= 0:
            dump.entries.append((row[1], int(row[2]), numbers[0] * 1000, None))
        else:
            unread += re.match(r"\S+ \d+ -?\d+\.\d", line) is not None
    if unread:
        dump.warnings.append(f"{plural(unread, 'row')} of the table could not be read and went uncounted")


def read_json(text: str) -> list[Statistics]:
    """Return the dump that `dumps(format="json")` wrote into the text, in a list that is empty if there is none."""
    start = re.search(r'\{\s*+"Time"\s*+:\s*+\{', text)
    if start is None:
        return []
    try:
        document = json.JSONDecoder().raw_decode(text, start.start())[0]
        timed = [item for section in _OPERATORS for item in document["Time"].get(section, {}).items()]
        memory = document.get("Memory", {}).get(_MEMORY, {})
        return [
            Statistics(
                [(name, int(row["Count"]), float(row["Total"]) * 1000, None) for name, row in timed],
                {name.removeprefix("Memory: "): float(row["Max"]) for name, row in memory.items()},
            )
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UsageError("damaged JSON statistics of MXNet") from None


def from_events(events: Events, on_device: list[bool]) -> Statistics:
    """Sum the outermost operators of an MXNet trace by name. `on_device` says which threads are a GPU's."""
    real = np.array([not _is_bookkeeping(name) and name != "Custom" for name in events.names], bool)
    spans = outermost_of(events, np.flatnonzero((events.source == UNSORTED) & real[events.name]))
    dump = Statistics(warnings=events.warnings)
    device = np.array(on_device, bool)[events.thread[spans]]
    for is_device in (False, True):
        some = spans[device == is_device]
        calls = np.bincount(events.name[some])
        times = np.bincount(events.name[some], events.end[some] - events.start[some]) / 1000
        for name in np.flatnonzero(calls):
            time = float(times[name])
            cpu_us, device_us = (None, time) if is_device else (time, None)
            dump.entries.append((events.names[name], int(calls[name]), cpu_us, device_us))
    return dump


def _is_bookkeeping(name: str) -> bool:
    """Return whether an entry is MXNet's own housekeeping, and no operator."""
    return name.rpartition("::")[2] in aliases.entries("events")["bookkeeping"]


def summarise(dump: Statistics, format: str, by: str | None, alias: Mapping[str, str]) -> Summary:
    """Return a dump's time by operator and pass.

    A custom operator's rows, `Name::part`, make one operator, called as often as its Python function.
    """
    if by == "shape":
        raise UsageError("MXNet's profiler records no input shapes")
    summary = Summary(format, by, warnings=dump.warnings, memory_kb=dump.memory_kb)
    for entry, calls, cpu_us, device_us in dump.entries:
        if _is_bookkeeping(entry):
            continue
        owner, _, part = entry.partition("::")
        name = owner.removeprefix(aliases.MXNET_BACKWARD)
        op = aliases.mxnet_operator(name, backward=name != owner)
        summary.add(
            alias.get(owner) or alias.get(name) or alias.get(op) or op,
            entry if by else None,
            name != owner,
            calls=calls if by or part in ("", _PYTHON) else None,
            cpu_us=cpu_us,
            device_us=device_us,
        )
    if not summary.cells:
        raise UsageError("; ".join(["MXNet's dump holds no operators", *dump.warnings]))
    if any("::" in entry[0] for entry in dump.entries):
        summary.notes.append("A custom operator's time is its Python code plus the operators that it ran.")
    if dump.sections and any(device.startswith("gpu") for device in dump.memory_kb):
        summary.notes.append("MXNet's statistics do not say where an operator ran; GPU time is in the CPU columns.")
    return summary
