"""A model's traces as rows, through the attribution that `parse` uses, and the figures that sum them up."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmark.analysis.stats import tidy
from benchmark.base.errors import UsageError
from benchmark.dumps.attribution import Attribution, attribute
from benchmark.dumps.events import Events, from_records
from benchmark.dumps.records import KERNEL, OPERATOR, lost_launches
from benchmark.dumps.summary import RowKey, Summary, shape_label
from benchmark.dumps.totals import summarise
from benchmark.measure.jobs import Side
from benchmark.process.messages import ModelProfile, Place, StepTrace
from benchmark.results.rows.profile import ModelResult, ModelSummary, ProfileRow
from benchmark.results.rows.records import from_json

# The operators that only move data, convert it, or view it in another way.
_COPYING = "_to_copy cat clone contiguous copy_ repeat stack stick to type_as unstick"
_VIEWING = (
    "alias as_strided chunk expand expand_as flatten movedim narrow numpy_T permute reshape reshape_as select slice"
    " split split_with_sizes squeeze swapaxes t transpose unbind unflatten unsqueeze view view_as _unsafe_view mT"
)
_MOVING = frozenset(f"{_COPYING} {_VIEWING}".split())
_COSTLIEST_SHAPES = 15


class _Detail(NamedTuple):
    shape: str | None = None
    dtype: str | None = None
    place: Place = Place()

    def label(self, by: str | None) -> str | None:
        return self.shape if by == "shape" else " ".join(filter(None, self.place)) if by == "place" else None


class _Reading(NamedTuple):
    cells: dict[RowKey, dict[str, dict[str, Any]]]  # as in a `Summary`, by operator and `_Detail`
    total_us: float
    moving_us: float
    inner_copies_us: float


def add_profile(
    result: ModelResult, profile: ModelProfile, side: Side, train: bool, environment: str, command: str | None
) -> None:
    by = result.by
    rows, shapes, totals = tabulate(profile, side.settings.device != "cpu", by)
    key: dict[str, Any] = {
        "model": side.subject.text,
        "train": train,
        **side.settings.as_dict(),
        "environment": environment,
    }
    for row in rows:
        for name, value in key.items():
            setattr(row, name, value)
    result.rows += rows
    shapes.sort(key=lambda row: -(row.value(f"{totals['clock']}_share") or 0))
    costliest = [] if by == "shape" else shapes[:_COSTLIEST_SHAPES]
    result.models.append(ModelSummary(**key, **totals, command=command, shapes=costliest))


def tabulate(
    profile: ModelProfile, on_device: bool, by: str | None = None
) -> tuple[list[ProfileRow], list[ProfileRow], dict[str, Any]]:
    """For one step: the rows by operator and `by`, those by shape, and the totals.

    Each is the mean over the middle half of the traces, which leaves out disturbed ones and still adds up.
    """
    traces = [trace for trace in profile.traces if not lost_launches(trace.records)]
    on_device = on_device and any(record[0] == KERNEL for trace in traces for record in trace.records)
    readings = [_read(trace, on_device) for trace in (traces if on_device else profile.traces)]
    kept = _middle(sorted(readings, key=lambda reading: reading.total_us))
    steps = len(kept) * profile.steps
    total_us = sum(reading.total_us for reading in kept)
    wall_us = statistics.fmean(_middle(sorted(profile.wall_us)))
    totals = {
        "clock": "device" if on_device else "cpu",
        "steps": len(readings) * profile.steps,
        "wall_us": tidy(wall_us),
        "wall_range_us": (tidy(min(profile.wall_us)), tidy(max(profile.wall_us))),
        "sum_us": tidy(total_us / steps),
        "sum_over_wall": tidy(total_us / steps / wall_us),
        "copy_share": tidy(sum(reading.moving_us for reading in kept) / total_us) if total_us else None,
        "inner_copy_share": tidy(sum(reading.inner_copies_us for reading in kept) / total_us) if total_us else None,
        "varies": profile.varies,
    }
    if profile.launching_us is not None and not on_device:
        totals["launching_us"] = tidy(profile.launching_us)
    return _mean(kept, steps, by), _mean(kept, steps, "shape"), totals


def _middle(ordered: Sequence[Any]) -> Sequence[Any]:
    cut = (len(ordered) + 1) // 4
    return ordered[cut : len(ordered) - cut]


def _read(trace: StepTrace, on_device: bool) -> _Reading:
    if not trace.calls:
        raise UsageError("the model calls no operator of torch's")
    events = from_records(trace.records)
    events.inputs[events.source == OPERATOR] = np.arange(len(trace.calls))
    details = [_Detail(shape_label(call.shapes), call.dtype, call.place) for call in trace.calls]
    found = attribute(events)
    summary = summarise(events, found, "live profile", "shape", detail=details.__getitem__)
    clock = "device" if on_device else "cpu"
    cells = [cell for key, passes in summary.cells.items() if key.op in _MOVING for cell in passes.values()]
    moving_us = sum(cell[f"{clock}_us"] or 0 for cell in cells)
    return _Reading(summary.cells, summary.total(clock) or 0.0, moving_us, _inner_copies_us(events, found, on_device))


def _inner_copies_us(events: Events, found: Attribution, on_device: bool) -> float:
    """The copies that other operators make for themselves, as `matmul` does of a strided input."""
    computing = found.spans[~np.array([op in _MOVING for op in found.ops], bool)[found.op]]
    is_copy = np.array([name == "aten::copy_" for name in events.names], bool)[events.name]
    copies = np.flatnonzero(is_copy & np.isin(found.outermost, computing))
    copies = copies[np.argsort(events.start[copies], kind="stable")]
    copies = copies[np.diff(np.maximum.accumulate(events.end[copies]), prepend=0) > 0]  # not those inside another
    if not on_device or not len(copies):
        return float((events.end[copies] - events.start[copies]).sum()) / 1000
    kernels, launched = found.kernels[found.launcher >= 0], events.start[found.launcher[found.launcher >= 0]]
    place = np.searchsorted(events.start[copies], launched, side="right") - 1
    kernels = kernels[(place >= 0) & (launched <= events.end[copies[place]])]
    return float((events.end[kernels] - events.start[kernels]).sum()) / 1000


def _mean(readings: Sequence[_Reading], steps: int, by: str | None) -> list[ProfileRow]:
    mean = Summary("live profile", by)
    calls, costs = Counter[tuple[str, str | None, str]](), defaultdict[Any, Counter[_Detail]](Counter)
    for reading in readings:
        for (op, detail, _), passes in reading.cells.items():
            label = (detail := detail or _Detail()).label(by)
            for name, cell in passes.items():
                times = {key: cell[key] and cell[key] / steps for key in ("cpu_us", "device_us")}
                mean.add(op, label, name == "backward", **times)
                calls[op, label, name] += cell["calls"] or 0
                costs[op, label][detail] += cell["device_us"] or cell["cpu_us"] or 0
    for (op, label, name), count in calls.items():
        mean.add(op, label, name == "backward", calls=round(count / steps, 3) if count % steps else count // steps)
    return from_json([row | _origin(costs[row["op"], row.get(by or "")]) for row in mean.rows()], list[ProfileRow])


def _origin(costs: Counter[_Detail]) -> dict[str, Any]:
    """A row's dtypes, and the place whose calls cost most."""
    places = Counter[Place]()
    for detail, cost in costs.items():
        places[detail.place] += cost
    dtypes = dict.fromkeys(detail.dtype for detail, _ in costs.most_common() if detail.dtype)
    return {"input_dtype": " ".join(dtypes) or None, **places.most_common(1)[0][0]._asdict(), "places": len(places)}
