"""Splits a worker's profile into the calls that it marked, and gives each call's operator time."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmark.dumps import records, roles
from benchmark.dumps.attribution import attribute
from benchmark.dumps.events import Column, from_records
from benchmark.dumps.summary import ACCUMULATION


@dataclass
class MarkedCall:
    """One marked call. Gradient accumulation and the autograd engine's own time are in none of the times."""

    cpu_us: float | None = None  # the outermost operators that started in the window, on any thread
    device_us: float | None = None  # kernels, copies and fills launched from the window, whenever they ran
    ops: dict[str, float] = field(default_factory=dict)  # `cpu_us` by catalogue name
    dispatched: dict[str, int] = field(default_factory=dict)  # operators and nodes by event name, nested ones too
    kernels: dict[str, float] = field(default_factory=dict)  # `device_us` by kernel name
    has_lost_kernels: bool = False  # the profile has a launch without its kernel, so `device_us` is too short


def split_windows(raw: Sequence[records.Record], marker: str) -> list[MarkedCall]:
    """Return what ran in each `record_function(marker)` among the records of `raw_events`, in the order of time."""
    events = from_records(raw)
    if marker not in events.names:
        return []
    marked = (events.name == events.names.index(marker)) & (events.source != records.KERNEL)
    events.source[marked] = records.ANNOTATION
    marks = np.flatnonzero(marked)
    marks = marks[np.argsort(events.start[marks])]
    windows = [MarkedCall() for _ in marks]
    if not windows:
        return []
    attribution = attribute(events)
    starts = sorted(record[3] for record in raw if record[1] == marker and record[0] != records.KERNEL)
    place = np.searchsorted(events.start[marks], events.start, side="right") - 1
    window_of = np.where(events.start <= events.end[marks[place]], place, -1)
    micros = (events.end - events.start) / 1000
    counted = np.array([op != ACCUMULATION for op in attribution.ops], bool)[attribution.op]

    spans = attribution.spans[counted]
    for index, op, time in _inside(window_of[spans], attribution.op[counted], attribution.time[counted] / 1000):
        window = windows[index]
        window.cpu_us = (window.cpu_us or 0.0) + time
        window.ops[attribution.ops[op]] = window.ops.get(attribution.ops[op], 0.0) + time

    kept = np.append(counted, True)[attribution.kernel_span]
    kernels = attribution.kernels[kept]
    launched = np.where(attribution.launcher[kept] >= 0, attribution.launcher[kept], kernels)
    for index, name, time in _inside(window_of[launched], events.name[kernels], micros[kernels]):
        window = windows[index]
        window.device_us = (window.device_us or 0.0) + time
        window.kernels[events.names[name]] = window.kernels.get(events.names[name], 0.0) + time

    for start in records.lost_launches(raw):
        windows[max(bisect.bisect(starts, start) - 1, 0)].has_lost_kernels = True

    work = (attribution.role == roles.OPERATOR) | (attribution.role == roles.NODE)
    for index, name, _ in _inside(window_of[work], events.name[work], micros[work]):
        dispatched = windows[index].dispatched
        dispatched[events.names[name]] = dispatched.get(events.names[name], 0) + 1
    return windows


def _inside(window: Column, key: Column, time: Column) -> list[tuple[int, int, float]]:
    """Return (window, key, time) for each item that lies in a window."""
    inside = window >= 0
    return list(zip(window[inside].tolist(), key[inside].tolist(), time[inside].tolist(), strict=True))
