"""Finds the steps of a trace, and the phases inside them, from the labels that torch and other programs leave."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from benchmark.dumps import records
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events
from benchmark.dumps.intervals import Intervals, surrounding

PHASES = ("optimizer", "prefill", "decode")

# Labels that each hold one step: the profiler's, vLLM's, SGLang's and ONNX Runtime's. The first that occurs counts.
_STEP_LABELS = {
    "ProfilerStep": re.compile(r"ProfilerStep#\d+"),
    "execute": re.compile(r"execute_\w*context_.+"),
    "step": re.compile(r"step\[[A-Z_]+ .*"),
    "model_run": re.compile(r"model_run"),
}
_OPTIMIZER_STEP = "Optimizer.step"
_PHASE_LABEL = re.compile(r"(?P<optimizer>Optimizer\.(?:step|zero_grad)#.*)|(?P<prefill>prefill)|(?P<decode>decode)")


class Steps(NamedTuple):
    """The steps of a trace on the host's clock. Each runs from the end of the one before it."""

    marked_by: str
    start: int  # of the first, in ns
    ends: Column
    thread: int  # the one that ran them

    def step_at(self, times: Column) -> Column:
        """Return the step that each moment lies in: -1 before the first, and their count after the last."""
        return np.where(times < self.start, -1, np.searchsorted(self.ends, times))


def is_step_label(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _STEP_LABELS.values())


def labels_in(events: Events) -> Column:
    """Return the events that may be labels of `record_function`. Older traces file them with the operators."""
    is_possible = np.isin(events.source, (records.ANNOTATION, records.OPERATOR, records.UNSORTED))
    labels = np.flatnonzero(is_possible & ~events.named(lambda name: name.startswith(("aten::", "autograd::"))))
    return labels[~events.is_copied(labels)]


def find_steps(events: Events, attribution: Attribution) -> Steps | None:
    """Return the steps that labels mark, or else those that end with an optimizer's step. Empty ones are left out."""
    labels = labels_in(events)
    spans = attribution.spans[~events.is_copied(attribution.spans)]
    work = attribution.launcher[attribution.launcher >= 0] if len(attribution.kernels) else spans
    work_starts = np.sort(events.start[work])
    for kind, pattern in _STEP_LABELS.items():
        marks = _on_the_main_thread(events, events.having_name(pattern.fullmatch, labels))
        # A profiler opens one more step just before it stops.
        marks = marks[
            np.searchsorted(work_starts, events.start[marks]) < np.searchsorted(work_starts, events.end[marks])
        ]
        if len(marks):
            ends = np.maximum.accumulate(events.end[marks])
            return Steps(kind, int(events.start[marks[0]]), ends, int(events.thread[marks[0]]))
    marks = _on_the_main_thread(events, events.having_name(lambda name: name.startswith(f"{_OPTIMIZER_STEP}#"), labels))
    if not len(marks) or not len(spans):
        return None
    # One optimizer may wrap another, and several may follow one backward pass. The last of them ends the step.
    ends = Intervals.of(events, marks).end
    backward_starts = np.sort(events.start[attribution.spans[attribution.backward]])
    passes_before = np.searchsorted(backward_starts, ends)
    ends = ends[np.append(np.diff(passes_before) > 0, True)[: len(ends)]] if len(backward_starts) else ends
    start = min(events.start[spans].min(), events.start[labels].min())
    return Steps(_OPTIMIZER_STEP, int(start), ends, int(events.thread[marks[0]])) if len(ends) else None


def _on_the_main_thread(events: Events, marks: Column) -> Column:
    """Return, in order, the marks of the thread that has most of them."""
    return events.in_time_order(max(events.by_thread(marks), key=len))


def phases_of(events: Events, attribution: Attribution) -> Column:
    """Return the index into PHASES of each span, or -1.

    An optimizer that is given a closure runs forward and backward inside its step, so only what follows the last
    backward node in there is its own.
    """
    phase = np.full(len(attribution.spans), -1, np.int8)
    labels = events.having_name(_PHASE_LABEL.fullmatch, labels_in(events))
    if not len(labels):
        return phase
    by_name = np.full(len(events.names), -1, np.int8)
    for number in np.unique(events.name[labels]).tolist():
        if match := _PHASE_LABEL.fullmatch(events.names[number]):
            by_name[number] = PHASES.index(str(match.lastgroup))
    around = surrounding(events, labels, attribution.spans)
    inside = np.flatnonzero(around >= 0)
    phase[inside] = by_name[events.name[around[inside]]]

    backward_starts = np.sort(events.start[attribution.spans[attribution.backward]])
    earlier = np.searchsorted(backward_starts, events.start[attribution.spans[inside]])
    precedes_backward = earlier < np.searchsorted(backward_starts, events.end[around[inside]])
    phase[inside[precedes_backward & (phase[inside] == PHASES.index("optimizer"))]] = -1
    return phase
