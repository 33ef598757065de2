"""Profiles some steps, and turns the profiler's events into the plain records that the parent reads.

A trace records one of three things beside its operators, since each slows them down in its own way: nothing, their
shapes and places, or also their work. Only the first kind is fit for times.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from torch.autograd import profiler

from benchmark.analysis.limits import Work
from benchmark.base.dtypes import find_dtype
from benchmark.base.garbage import without_collection
from benchmark.dumps.records import ANNOTATION, CPP_DTYPES, KERNEL, LAUNCH, OPERATOR, Record, input_shapes, raw_events
from benchmark.measure.worker import profiling
from benchmark.measure.worker.limits.work import watching_each_operator
from benchmark.models.cases import WORK_LABEL
from benchmark.models.worker.places import PlaceTracker
from benchmark.process.messages import OperatorCall, Place, StepTrace
from benchmark.process.worker.devices import Device

_STEP_LABEL = "opperf step"
_LOADING_LABEL = "enumerate(DataLoader)"  # torch's own, around each batch


class Tracer:
    """One session of the profiler. With `module_names`, it also records where each operator was called."""

    def __init__(
        self, device: Device, shapes: bool = False, module_names: Mapping[int, str] | None = None, work: bool = False
    ) -> None:
        self._session = profiling.session(device, record_shapes=shapes)
        self._has_shapes = shapes
        self._has_places = module_names is not None
        self._places = PlaceTracker(module_names or {})
        self._counts_work = work
        self._works: dict[Work | None, int] = {}  # numbered as they first occur

    @contextlib.contextmanager
    def recording(self, follows_callers: bool = False) -> Iterator[None]:
        """Profile the block. `follows_callers` is for code that is already running, as a script's loop is."""
        with without_collection(), self._session, contextlib.ExitStack() as stack:
            if self._counts_work:
                stack.enter_context(watching_each_operator(self._mark_work))
            if self._has_places:
                stack.enter_context(self._places.marking(follows_callers))
            yield

    def mark_step(self) -> None:
        """Mark this moment as the start or the end of a step."""
        with profiler.record_function(_STEP_LABEL):
            pass

    def _mark_work(self, work: Work | None) -> None:
        """Leave a label, inside the operator that is running, that stands for its work."""
        with profiler.record_function(f"{WORK_LABEL}{self._works.setdefault(work, len(self._works))}"):
            pass

    def trace(self) -> StepTrace:
        """Return all that was recorded."""
        return self._as_trace(self._events())

    def traces_of_steps(self) -> list[StepTrace]:
        """Return a trace for each stretch between two marks. A kernel belongs to the step that launched it."""
        events = self._events()
        marks = sorted(record[3] for record, _, _ in events if record[1] == _STEP_LABEL)
        launched = {record[7]: record[3] for record, _, _ in events if record[0] == LAUNCH}
        by_step: list[list[tuple[Record, Any, Place]]] = [[] for _ in range(len(marks) + 1)]
        for event in events:
            source, _, _, start, *_, correlation, _ = event[0]
            by_step[bisect.bisect(marks, launched.get(correlation, start) if source == KERNEL else start)].append(event)
        return [
            self._step_without_loading(step, end - start)
            for step, (start, end) in zip(by_step[1:-1], itertools.pairwise(marks), strict=True)
        ]

    def _step_without_loading(self, events: list[tuple[Record, Any, Place]], length_ns: int) -> StepTrace:
        """Return a step's trace without what a `DataLoader` did in it. That time is taken without the profiler."""
        starts: list[int] = []
        ends: list[int] = []
        for start, duration in sorted(record[3:5] for record, _, _ in events if record[1].startswith(_LOADING_LABEL)):
            if not ends or start >= ends[-1]:
                starts.append(start)
                ends.append(start + duration)

        def is_loading(record: Record) -> bool:
            passed = bisect.bisect(starts, record[3])
            return record[0] == OPERATOR and passed > 0 and record[3] < ends[passed - 1]

        trace = self._as_trace([event for event in events if not is_loading(event[0])])
        return trace._replace(wall_us=(length_ns - sum(ends) + sum(starts)) / 1000)

    def _events(self) -> list[tuple[Record, Any, Place]]:
        """Return each record with the profiler's own event and its place. The marks of places are left out."""
        assert self._session.kineto_results is not None
        events: list[Any] = []
        with without_collection():
            records = raw_events(self._session.kineto_results.events(), events)
            marks = {record: self._places.marked_by(record[1]) for record in records if record[0] == ANNOTATION}
            changes = sorted((record[3], place) for record, place in marks.items() if place is not None)
            places = [Place(), *(place for _, place in changes)]
            return [
                (record, event, places[bisect.bisect(changes, record[3], key=itemgetter(0))])
                for record, event in zip(records, events, strict=True)
                if marks.get(record) is None
            ]

    def _as_trace(self, events: list[tuple[Record, Any, Place]]) -> StepTrace:
        calls = []
        if self._has_shapes:
            operators = [(event, place) for record, event, place in events if record[0] == OPERATOR]
            calls = [OperatorCall(input_shapes(event), _dtype_of(event), place) for event, place in operators]
        return StepTrace([record for record, _, _ in events], calls, works=tuple(self._works))


def operator_names(trace: StepTrace) -> tuple[str, ...]:
    """Return the names of a trace's operators. Two traces with the same names can share their shapes and places."""
    return tuple(record[1] for record in trace.records if record[0] == OPERATOR)


def _dtype_of(event: Any) -> str | None:
    """Return the dtype of a call's first floating input, or else of its first tensor."""
    dtypes = [find_dtype(CPP_DTYPES.get(name)) for name in event.dtypes()]
    known = sorted(filter(None, dtypes), key=lambda dtype: dtype.kind not in ("float", "complex"))
    return known[0].name if known else None
