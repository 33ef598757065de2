"""Measures how each device spent the elapsed time: busy, idle, or communicating with nothing else to do.

A device's *span* runs from the first to the last kernel that the profile launched. It is *busy* while any kernel, copy
or fill runs on any of its streams. *Exposed communication* is the part of that in which collectives run and no other
kernel does.

A *step* ends on a device when both the host and the step's kernels have finished, and the next one starts there. So
steps also hold what the span leaves out, such as loading the first batch.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from benchmark.base.vocabulary import IdleCause
from benchmark.dumps import kernel_kinds, roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.diagnosis import idle
from benchmark.dumps.events import Column, Events
from benchmark.dumps.intervals import Intervals
from benchmark.dumps.steps import Steps

_CULPRITS_OF_A_CAUSE = 3
_LARGEST_GAPS = 10
# The compact timeline has so many equal parts.
_PARTS = 200
# The steps are described in place of the span if they are this many times as long.
_STEPS_TELL_MORE = 1.25


def steps_tell_more(steps_time: float, span_time: float) -> bool:
    """Return whether so much of the steps lies outside the span that a diagnosis must describe them."""
    return steps_time > _STEPS_TELL_MORE * span_time


def timelines(events: Events, attribution: Attribution, steps: Steps | None) -> list[dict[str, Any]]:
    """Return the header's `timeline`: an entry for each device that ran a kernel."""
    process = events.process_of(attribution.kernels)
    entries = []
    for number in np.unique(process).tolist():
        device = _Device(events, attribution, np.flatnonzero(process == number), steps)
        device_id = events.process_ids[number]
        gpu = events.gpu_of(number)
        identity = {
            "device": int(device_id) if device_id.isdecimal() else device_id,
            "name": (gpu and gpu.name) or None,
        }
        entries.append(identity | device.describe())
    return sorted(entries, key=lambda entry: (isinstance(entry["device"], str), entry["device"]))


class _Device:
    """The timeline of one device. `kernels` are its own, as indices into `attribution.kernels`."""

    def __init__(self, events: Events, attribution: Attribution, kernels: Column, steps: Steps | None) -> None:
        self._events, self._attribution = events, attribution
        self._kernels = kernels = kernels[np.argsort(events.start[attribution.kernels[kernels]], kind="stable")]
        own = attribution.kernels[kernels]
        self._busy = Intervals.of(events, own)
        self._span = np.array([events.start[own].min(), events.end[own].max()])
        self._step_edges = self._find_step_edges(steps) if steps else np.zeros(0, np.int64)
        self._exposed = self._exposed_communication()

        edges = np.append(self._span, self._step_edges)
        gaps = Intervals.between(edges.min(), edges.max()).without(self._busy)
        following = np.searchsorted(events.start[own], gaps.end)
        self._gaps = idle.Gaps(gaps, np.append(kernels, -1)[following])
        launchers = attribution.launcher[kernels]
        main_thread = steps.thread if steps else int(events.thread[launchers.max()])
        self._blames = idle.explain(events, attribution, kernels, self._gaps, main_thread)
        # Culprits and gaps are those of the time that the opening sentences describe.
        steps_ns = int(np.diff(self._step_edges).sum())
        described = self._step_edges if steps_tell_more(steps_ns, self._span[1] - self._span[0]) else self._span
        self._described = Intervals.between(described[0], described[-1])
        self._listed = [blame.within(self._described) for blame in self._blames]
        self._culprits = [idle.name_culprits(events, attribution, blame) for blame in self._listed]

    def _find_step_edges(self, steps: Steps) -> Column:
        """Return the start of the first step on this device, and then the end of each."""
        events, attribution = self._events, self._attribution
        own, launcher = attribution.kernels[self._kernels], attribution.launcher[self._kernels]
        step = steps.step_at(events.start[np.where(launcher >= 0, launcher, own)])
        edges = np.append(steps.start, steps.ends)
        is_in_time = step < len(steps.ends)
        np.maximum.at(edges, step[is_in_time] + 1, events.end[own[is_in_time]])
        earlier = np.flatnonzero(attribution.role == roles.EARLIER)
        earlier = earlier[events.process_of(earlier) == events.process_of(own[:1])]
        # The first step cannot begin before the device has finished what was left from before the profile.
        edges[0] = max(edges[0], min(events.end[earlier].max(initial=edges[0]), self._span[0]))
        # A trace may lack those kernels. They show all the same, in a first kernel that had to wait for its turn.
        if launcher[0] < 0 or self._span[0] - events.end[launcher[0]] > idle.LONGEST_LATENCY_NS:
            edges[0] = max(edges[0], self._span[0])
        return np.maximum.accumulate(edges)

    def _exposed_communication(self) -> Intervals:
        """Return the time in which a collective ran and no other kernel did. Copies do not hide it."""
        events, own = self._events, self._attribution.kernels[self._kernels]
        communicates = events.named(lambda name: kernel_kinds.kind_of(name) == kernel_kinds.COMMUNICATION, own)
        computes = ~communicates & ~events.named(kernel_kinds.is_memory_operation, own)
        return Intervals.of(events, own[communicates]).without(Intervals.of(events, own[computes]))

    def describe(self) -> dict[str, Any]:
        """Return the keys of this device's entry."""
        steps = self._breakdowns(self._step_edges)
        edges = np.linspace(0, self._span[1] - self._span[0], _PARTS + 1).astype(np.int64) + self._span[0]
        busy_shares = np.diff(self._busy.total_before(edges)) / np.maximum(np.diff(edges), 1)
        return {
            **self._breakdowns(self._span)[0],
            "kernels": len(self._kernels),
            "steps": steps,
            "culprits": self._main_culprits(),
            "gaps": self._largest_gaps(),
            "busy_shares": np.round(busy_shares, 3).tolist(),
        }

    def _breakdowns(self, edges: Column) -> list[dict[str, Any]]:
        """Return how the time between each two neighbouring edges was spent."""

        def micros(time: Intervals) -> Column:
            return np.diff(time.total_before(edges)) / 1000

        spans, busy, exposed = np.diff(edges) / 1000, micros(self._busy), micros(self._exposed)
        by_cause = {cause: np.zeros(len(spans)) for cause in IdleCause}
        for blame in self._blames:
            by_cause[blame.cause] += micros(blame.time)
        return [
            {
                "span_us": float(spans[part]),
                "busy_us": float(busy[part]),
                "idle_us": round(float(spans[part] - busy[part]), 3),
                "idle_us_by_cause": {str(cause): round(float(times[part]), 3) for cause, times in by_cause.items()},
                "exposed_communication_us": float(exposed[part]),
            }
            for part in range(len(spans))
        ]

    def _main_culprits(self) -> list[dict[str, Any]]:
        """Return the operators and lines behind most of each cause's idle time."""
        times: dict[IdleCause, Counter[tuple[str | None, str | None]]] = {cause: Counter() for cause in IdleCause}
        for blame, culprits in zip(self._listed, self._culprits, strict=True):
            for op, line, length in zip(*culprits, blame.time.lengths.tolist(), strict=True):
                times[blame.cause][op, line] += length
        entries = [
            {"cause": str(cause), "op": op, "line": line, "idle_us": length / 1000}
            for cause, by_culprit in times.items()
            for (op, line), length in by_culprit.most_common(_CULPRITS_OF_A_CAUSE)
            if op or line
        ]
        return sorted(entries, key=lambda entry: -entry["idle_us"])

    def _largest_gaps(self) -> list[dict[str, Any]]:
        """Return the longest gaps, each with the cause and the culprit of its longest piece."""
        gaps = self._gaps.time.intersection(self._described)
        entries = []
        for gap in np.argsort(-gaps.lengths, kind="stable")[:_LARGEST_GAPS].tolist():
            time_by_cause = Counter[IdleCause]()
            longest: dict[IdleCause, tuple[int, str | None, str | None]] = {}
            for blame, culprits in zip(self._listed, self._culprits, strict=True):
                first, last = np.searchsorted(blame.time.start, [gaps.start[gap], gaps.end[gap]])
                lengths = blame.time.end[first:last] - blame.time.start[first:last]
                time_by_cause[blame.cause] += int(lengths.sum())
                if len(lengths) and lengths.max() > longest.get(blame.cause, (0,))[0]:
                    piece = first + lengths.argmax()
                    longest[blame.cause] = int(lengths.max()), culprits.ops[piece], culprits.lines[piece]
            cause = time_by_cause.most_common(1)[0][0]
            start_us, idle_us = (gaps.start[gap] - self._span[0]) / 1000, gaps.lengths[gap] / 1000
            _, op, line = longest[cause]
            entries.append(
                {"start_us": float(start_us), "idle_us": float(idle_us), "cause": str(cause), "op": op, "line": line}
            )
        return entries
