"""Turns a model's traces into rows, through the attribution that `parse` uses, and into the figures for a step."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from benchmark.analysis.stats import tidy
from benchmark.base.errors import UsageError
from benchmark.base.settings import PASSES
from benchmark.commands.model import bounds, phases
from benchmark.dumps.attribution import Attribution, attribute
from benchmark.dumps.events import Column, Events, from_records
from benchmark.dumps.intervals import surrounding
from benchmark.dumps.records import KERNEL, OPERATOR, lost_launches
from benchmark.dumps.steps import PHASES, phases_of
from benchmark.dumps.summary import RowKey, Summary, shape_label
from benchmark.dumps.totals import summarise
from benchmark.measure.jobs import Side
from benchmark.models.cases import WORK_LABEL
from benchmark.models.step_times import StepTime, ordinary
from benchmark.process.messages import ModelProfile, Place, StepTrace, TrainingFacts
from benchmark.results.rows.profile import ModelResult, ModelSummary, PhaseTotal, ProfileRow
from benchmark.results.rows.records import from_json

Item = TypeVar("Item")

# The operators that only move data, convert it, or view it in another way.
_COPYING = "_to_copy cat clone contiguous copy_ repeat stack stick to type_as unstick"
_VIEWING = (
    "alias as_strided chunk expand expand_as flatten movedim narrow numpy_T permute reshape reshape_as select slice"
    " split split_with_sizes squeeze swapaxes t transpose unbind unflatten unsqueeze view view_as _unsafe_view mT"
)
_MOVING = frozenset(f"{_COPYING} {_VIEWING}".split())
_COSTLIEST_SHAPES = 15  # that a summary lists


class _Detail(NamedTuple):
    """What tells the calls of one operator apart."""

    shape: str | None = None
    dtype: str | None = None
    place: Place = Place()

    def label(self, by: str | None) -> str | None:
        """Return the text by which `--by` splits an operator into rows."""
        if by == "place":
            return " ".join(filter(None, self.place))
        return self.shape if by == "shape" else None


class _Reading(NamedTuple):
    """The totals of one trace."""

    cells: dict[RowKey, dict[str, dict[str, Any]]]  # as in a `Summary`, by operator, `_Detail` and phase
    total_us: float
    moving_us: float
    inner_copies_us: float
    events: Counter[str]  # by the part of the step
    optimizer: phases.OptimizerSteps
    wall_us: float | None  # of the profiled steps


@dataclass
class _CountedPass:
    """The calls and the work of one pass of a row, in the step in which work was counted."""

    calls: int = 0
    works: bounds.Works = field(default_factory=Counter)


def add_profile(
    result: ModelResult,
    profile: ModelProfile,
    side: Side,
    train: bool,
    environment: str,
    command: str | None,
    peaks_of: bounds.PeaksOf = lambda work: None,
) -> None:
    """Add one model's rows and its summary to a result."""
    rows, shapes, totals = tabulate(profile, side.settings.device != "cpu", result.by, peaks_of)
    key: dict[str, Any] = {
        "model": side.subject.text,
        "train": train or profile.training is not None,
        **side.settings.as_dict(),
        "environment": environment,
    }
    for row in rows:
        for name, value in key.items():
            setattr(row, name, value)
    result.rows += rows
    shapes.sort(key=lambda row: -(row.value(f"{totals['clock']}_share") or 0))
    costliest = [] if result.by == "shape" else shapes[:_COSTLIEST_SHAPES]
    result.models.append(ModelSummary(**key, **totals, command=command, shapes=costliest))


def tabulate(
    profile: ModelProfile, on_device: bool, by: str | None = None, peaks_of: bounds.PeaksOf = lambda work: None
) -> tuple[list[ProfileRow], list[ProfileRow], dict[str, Any]]:
    """Return, for one step, the rows by operator and `by`, the rows by shape, and the fields of its summary.

    Each is the mean over the middle half of the traces, which leaves out disturbed ones and still adds up.
    """
    complete = [trace for trace in profile.traces if not lost_launches(trace.records)]
    has_kernels = on_device and any(record[0] == KERNEL for trace in complete for record in trace.records)
    readings = [_read(trace, has_kernels, profile.training) for trace in (complete if has_kernels else profile.traces)]
    kept = _middle_half(sorted(readings, key=lambda reading: reading.total_us))
    steps = len(kept) * profile.steps
    total_us = sum(reading.total_us for reading in kept)
    # A training loop's steps have been sorted out already, and its long waits for data count.
    wall_us = statistics.fmean(profile.wall_us if profile.training else _middle_half(sorted(profile.wall_us)))
    totals: dict[str, Any] = {
        "clock": "device" if has_kernels else "cpu",
        "steps": len(readings) * profile.steps,
        "wall_us": tidy(wall_us),
        "wall_range_us": (tidy(min(profile.wall_us)), tidy(max(profile.wall_us))),
        "sum_us": tidy(total_us / steps),
        "sum_over_wall": tidy(total_us / steps / wall_us),
        "copy_share": tidy(sum(reading.moving_us for reading in kept) / total_us) if total_us else None,
        "inner_copy_share": tidy(sum(reading.inner_copies_us for reading in kept) / total_us) if total_us else None,
        "varies": profile.varies,
    }
    totals |= _token_times(profile)
    if profile.page_fault_us:
        totals["page_fault_us"] = tidy(min(profile.page_fault_us, wall_us))
    if profile.training:
        totals["timed_steps"] = len(profile.wall_us)
        totals["unusual_steps"] = len(profile.training.times) - len(profile.wall_us)
        totals["loop_us"] = tidy(statistics.fmean(step.wall_us for step in profile.training.times))
    if profile.launching_us is not None and not has_kernels:
        totals["launching_us"] = tidy(profile.launching_us)
    work = None
    if has_kernels or not on_device:  # the time of launching says nothing about phases or rates
        totals["phases"] = _phase_totals(kept, steps, wall_us, has_kernels, profile.training)
        work = _counted_work(profile.work, profile.training) if profile.work and profile.work.calls else None
    return _mean_rows(kept, steps, by, work, peaks_of), _mean_rows(kept, steps, "shape", work, peaks_of), totals


def _token_times(profile: ModelProfile) -> dict[str, float]:
    """Return the summary's fields for the calls of `generate` in the middle half of the steps, if there are any."""
    steps = sorted(profile.generations, key=lambda calls: sum(call.first_token_us + call.decode_us for call in calls))
    calls = [call for step in _middle_half(steps) for call in step]
    if not calls:
        return {}
    later_tokens = sum(call.later_tokens for call in calls)
    times = {
        "first_token_us": tidy(statistics.fmean(call.first_token_us for call in calls)),
        "new_tokens": tidy(1 + later_tokens / len(calls)),
    }
    if later_tokens:
        times["per_token_us"] = tidy(sum(call.decode_us for call in calls) / later_tokens)
    return times


def _middle_half(ordered: Sequence[Item]) -> Sequence[Item]:
    cut = (len(ordered) + 1) // 4
    return ordered[cut : len(ordered) - cut]


def _attributed(trace: StepTrace, training: TrainingFacts | None) -> tuple[Events, Attribution, Column, list[_Detail]]:
    """Return a trace's events, their attribution, each span's phase, and the detail that `Events.inputs` points to."""
    events = from_records(trace.records)
    is_operator = events.source == OPERATOR
    if not is_operator.any():
        raise UsageError("the model calls no operator of torch's")
    details = [_Detail(shape_label(call.shapes), call.dtype, call.place) for call in trace.calls]
    events.inputs[is_operator] = np.arange(len(details)) if details else 0
    attribution = attribute(events)
    if training:
        phases.extend_backward(events, attribution)
        phase = phases.training_phases(events, attribution, training.begins_with_update)
        if trace.calls:
            phases.remove_evaluations(phase, events, attribution, trace.calls, training.weight_shapes)
            phases.add_later_updates(phase, events, attribution, trace.calls, training.weight_shapes)
    else:
        phase = phases_of(events, attribution)
    return events, attribution, phase, details or [_Detail()]


def _read(trace: StepTrace, on_device: bool, training: TrainingFacts | None) -> _Reading:
    """Add up one trace."""
    events, attribution, phase, details = _attributed(trace, training)
    summary = summarise(events, attribution, "live profile", "shape", detail=details.__getitem__, phase=phase)
    clock = "device" if on_device else "cpu"
    moving = [cell for key, passes in summary.cells.items() if key.op in _MOVING for cell in passes.values()]
    return _Reading(
        cells=summary.cells,
        total_us=summary.total(clock) or 0.0,
        moving_us=sum(cell[f"{clock}_us"] or 0 for cell in moving),
        inner_copies_us=_inner_copies_us(events, attribution, on_device),
        events=phases.events_by_part(events, attribution, phase),
        optimizer=phases.optimizer_steps(events, attribution),
        wall_us=trace.wall_us,
    )


def _inner_copies_us(events: Events, attribution: Attribution, on_device: bool) -> float:
    """Return the time of the copies that other operators make for themselves, as `matmul` does of a strided input."""
    computing = attribution.spans[~np.array([op in _MOVING for op in attribution.ops], bool)[attribution.op]]
    copies = np.flatnonzero(events.named("aten::copy_".__eq__) & np.isin(attribution.outermost, computing))
    copies = copies[np.argsort(events.start[copies], kind="stable")]
    copies = copies[np.diff(np.maximum.accumulate(events.end[copies]), prepend=0) > 0]  # not those inside another
    if not on_device or not len(copies):
        return float(events.length(copies).sum()) / 1000
    has_launcher = attribution.launcher >= 0
    kernels = attribution.kernels[has_launcher]
    launched = events.start[attribution.launcher[has_launcher]]
    place = np.searchsorted(events.start[copies], launched, side="right") - 1
    return float(events.length(kernels[(place >= 0) & (launched <= events.end[copies[place]])]).sum()) / 1000


def _phase_totals(
    readings: Sequence[_Reading], steps: int, wall_us: float, on_device: bool, training: TrainingFacts | None
) -> list[PhaseTotal]:
    """Return the parts of the mean step. The readings hold so many steps in all."""
    times: defaultdict[str, float] = defaultdict(float)
    events: defaultdict[str, float] = defaultdict(float)
    for reading in readings:
        for key, passes in reading.cells.items():
            for direction, cell in passes.items():
                time = cell["device_us" if on_device else "cpu_us"] or 0
                times[phases.part_name(key.phase, direction)] += time / steps
        for name, count in reading.events.items():
            events[name] += count / steps
    timed = ordinary(training.times) if training else [StepTime(wall_us)]
    mean_step = StepTime(
        wall_us,
        loading_us=statistics.fmean(step.loading_us for step in timed),
        optimizer_us=statistics.fmean(step.optimizer_us for step in timed),
    )
    optimizer = phases.OptimizerSteps(
        length_us=sum(reading.optimizer.length_us for reading in readings) / steps,
        operators_us=sum(reading.optimizer.operators_us for reading in readings) / steps,
    )
    profiled_us = None if on_device else sum(reading.wall_us or 0 for reading in readings) / steps
    return phases.phase_totals(times, events, mean_step, profiled_us, optimizer)


def _counted_work(trace: StepTrace, training: TrainingFacts | None) -> dict[tuple[RowKey, str], _CountedPass]:
    """Return the calls and the work of each row and pass, from the labels that stand for work inside the spans."""
    events, attribution, phase, details = _attributed(trace, training)
    counted: dict[tuple[RowKey, str], _CountedPass] = {}
    of_span = []
    columns = attribution.op, attribution.forward, phase, attribution.backward, attribution.calls
    for op, forward, number, is_backward, calls in zip(*(column.tolist() for column in columns), strict=True):
        detail = details[events.inputs[forward]] if forward >= 0 else None
        key = RowKey(attribution.ops[op], detail, PHASES[number] if number >= 0 else None)
        of_span.append(counted.setdefault((key, PASSES[is_backward]), _CountedPass()))
        of_span[-1].calls += calls
    labels = np.flatnonzero(events.named(lambda name: name.startswith(WORK_LABEL)))
    if len(labels):
        for label, span in zip(labels.tolist(), surrounding(events, attribution.spans, labels).tolist(), strict=True):
            if span >= 0:
                work = trace.works[int(events.name_of(label).removeprefix(WORK_LABEL))]
                of_span[np.searchsorted(attribution.spans, span)].works[work] += 1
    return counted


def _labelled(key: RowKey, by: str | None) -> RowKey:
    """Return the key of the table's row that a reading's row belongs to."""
    return key._replace(detail=(key.detail or _Detail()).label(by))


def _mean_rows(
    readings: Sequence[_Reading],
    steps: int,
    by: str | None,
    work: dict[tuple[RowKey, str], _CountedPass] | None,
    peaks_of: bounds.PeaksOf,
) -> list[ProfileRow]:
    """Return the rows of the mean step. The readings hold so many steps in all."""
    mean = Summary("live profile", by)
    calls = Counter[tuple[RowKey, str]]()
    costs = defaultdict[RowKey, Counter[_Detail]](Counter)
    for reading in readings:
        for detailed, passes in reading.cells.items():
            key = _labelled(detailed, by)
            for direction, cell in passes.items():
                times = {clock: cell[clock] and cell[clock] / steps for clock in ("cpu_us", "device_us")}
                mean.add(key.op, key.detail, direction == "backward", key.phase, **times)
                calls[key, direction] += cell["calls"] or 0
                costs[key][detailed.detail or _Detail()] += cell["device_us"] or cell["cpu_us"] or 0
    for (key, direction), count in calls.items():
        mean.cells[key][direction]["calls"] = round(count / steps, 3) if count % steps else count // steps
    if work:
        _add_rates(mean, work, peaks_of)
    rows = [row | _origin(costs[RowKey(row["op"], row.get(by or ""), row["phase"])]) for row in mean.rows()]
    return from_json(rows, list[ProfileRow])


def _add_rates(mean: Summary, work: dict[tuple[RowKey, str], _CountedPass], peaks_of: bounds.PeaksOf) -> None:
    """Give each pass its rates and bound, unless the step in which work was counted made other calls for it."""
    merged: dict[tuple[RowKey, str], _CountedPass] = {}
    for (key, direction), counted in work.items():
        total = merged.setdefault((_labelled(key, mean.by), direction), _CountedPass())
        total.calls += counted.calls
        total.works.update(counted.works)
    for key, passes in mean.cells.items():
        for direction, cell in passes.items():
            if (same := merged.get((key, direction))) and same.calls == cell["calls"]:
                cell |= bounds.rates(same.works, cell["calls"], cell["cpu_us"] or 0, cell["device_us"], peaks_of)


def _origin(costs: Counter[_Detail]) -> dict[str, Any]:
    """Return a row's dtypes, and the place whose calls cost most."""
    places = Counter[Place]()
    for detail, cost in costs.items():
        places[detail.place] += cost
    dtypes = dict.fromkeys(detail.dtype for detail, _ in costs.most_common() if detail.dtype)
    return {"input_dtype": " ".join(dtypes) or None, **places.most_common(1)[0][0]._asdict(), "places": len(places)}
