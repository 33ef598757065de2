"""Turns what was measured of one side into the parts of a saved row: its key, and each pass's figures."""

from __future__ import annotations

import heapq
import math
import statistics
from typing import Any

from benchmark.analysis import noise
from benchmark.analysis.best import BestTime
from benchmark.analysis.limits import Peaks, Roofline, Work, find_bound
from benchmark.analysis.slices import Slice, round_medians
from benchmark.analysis.stats import estimate, percentile, tidy, tidy_interval
from benchmark.base import publishing
from benchmark.base.vocabulary import Flag
from benchmark.measure.jobs import Counted, PassRecord, Side, SideRecord
from benchmark.results.rows.run import Pass, SavedSlice

# The calls that each percentile needs. With fewer, it would be the largest value under another name.
_LEAST_CALLS = {50: 1, 90: 10, 99: 100}
_SAVED_VISITS = 2  # the quickest of each process; a lone call has hundreds


def key_fields(side: Side) -> dict[str, Any]:
    """Return the fields that make the key of a side's row: its case and its settings."""
    row = {"case": side.subject.text, **side.settings.as_dict()}
    if not side.subject.repeat:
        row["no_repeat"] = True
    if side.launch.preload:
        row["preload"] = publishing.public_path(side.launch.preload)
    return row


def pass_of(side: SideRecord, direction: str, has_fixed_runs: bool = False) -> Pass | None:
    """Return one pass of a side, or None if nothing of it was measured.

    With `has_fixed_runs` the user chose the number of calls, and gets every percentile however few they are.
    """
    record = side.passes[direction]
    is_withheld = record.disturbances.is_withheld
    profile = record.profile
    if not (record.first_us or record.slices or is_withheld) and record.at_least_us is None:
        return None
    singles = record.singles_us
    details = record.details._asdict()
    work = details.pop("work")
    saved = Pass(
        **details,
        visits=0 if is_withheld else None,
        single_calls=len(singles),
        first_us=tidy(record.first_us[min(record.first_us)]) if record.first_us else None,
        at_least_us=record.at_least_us and tidy(record.at_least_us),
        bytes_moved=work and work.bytes_moved,
        flops=work and work.flops,
        ops_us={name: tidy(time) for name, time in profile.ops.items()} or None,
        dispatched=dict(profile.dispatched) or None,
        kernels_us={name: tidy(time) for name, time in profile.kernels.items()} or None,
    )
    if isinstance(record.counted, Counted):
        saved.instructions, saved.counter, functions = record.counted
        saved.instructions_by_function = {**functions} or None
    elif record.counted:
        saved.why_uncounted = publishing.public_text(record.counted)
    if record.slices:
        _add_slices(saved, record)
        if saved.interval_covers and Flag.IN_PROCESS in side.flags:
            saved.interval_covers = f"{len(round_medians(record.slices))} rounds in one process"
    if profile.op_us:
        op = estimate(list(profile.op_us.values()))
        saved.op_us = tidy(op.value)
        saved.op_interval_us = tidy_interval(op.interval)
    if record.best:
        _add_best(saved, record, record.best, side.page_fault_us)
    for percent, least in _LEAST_CALLS.items():
        if len(singles) >= (1 if has_fixed_runs else least):
            setattr(saved, f"p{percent}_us", tidy(percentile(singles, percent)))
    return saved


def _add_slices(saved: Pass, record: PassRecord) -> None:
    """Add the slices, and what follows from them: the typical time, the mean, and the page faults of a call."""
    slices = record.slices
    wall = estimate(round_medians(slices))
    saved.slices = SavedSlice.all_of(slices)
    saved.visit_slices = SavedSlice.all_of(_quickest_visits(record)) or None
    saved.wall_us = tidy(wall.value)
    saved.wall_interval_us = tidy_interval(wall.interval)
    saved.mean_us = tidy(sum(piece.time_us for piece in slices) / sum(piece.calls for piece in slices))
    saved.interval_covers = wall.interval and f"{len({piece.process for piece in slices})} processes"
    saved.page_faults = tidy(statistics.median(piece.page_faults / piece.calls for piece in slices))
    if record.cost.stretch > 1:
        saved.stretch_calls = record.cost.least_calls
    if record.behaviour and record.behaviour.value_sets > 1:
        saved.value_sets = record.behaviour.value_sets


def _quickest_visits(record: PassRecord) -> list[Slice]:
    """Return the few quickest visits of each process, which are the ones worth saving."""
    by_process: dict[int, list[Slice]] = {}
    for visit in record.visits:
        by_process.setdefault(visit.process, []).append(visit)
    return [
        visit
        for visits in by_process.values()
        for visit in heapq.nsmallest(_SAVED_VISITS, visits, key=lambda visit: visit.call_us)
    ]


def _add_best(saved: Pass, record: PassRecord, best: BestTime, page_fault_us: float | None) -> None:
    """Add the best time, and what rests on it: the operator's own time, the CPU time, the rates and the bound."""
    saved.best_us = tidy(best.us)
    saved.best_interval_us = tidy_interval(best.interval)
    saved.best_reference_us = tidy(best.reference_us)
    saved.visits = len(record.visits) + len(record.slices)
    saved.best_cycles_us = tidy(best.cycles_us) or None
    saved.page_faults = tidy(best.page_faults)
    if page_fault_us is not None or not best.page_faults:
        saved.page_fault_us = tidy(min(best.page_faults * (page_fault_us or 0), best.us))
    if record.returned:
        _add_second_heap_state(saved, record, best)

    def scaled_best(factor: float) -> tuple[float, tuple[float, float] | None]:
        interval = best.interval
        return tidy(best.us * factor), tidy_interval(interval and (interval[0] * factor, interval[1] * factor))

    profile = record.profile
    device_us = saved.op_us if profile.has_device_time else None
    if profile.op_us and profile.shares:  # the profiler slows a call, and sees it at whichever speed the machine has
        saved.op_us, saved.op_interval_us = scaled_best(statistics.median(profile.shares))
    if record.cpu.cores:
        saved.cpu_us, saved.cpu_interval_us = scaled_best(statistics.median(record.cpu.cores))
    if record.details.work and best.us:
        roofline = rates_and_bound(record.details.work, record.peaks, best.us, device_us)
        saved.gb_per_s, saved.gflop_per_s, saved.bound, saved.limit_share = roofline


def _add_second_heap_state(saved: Pass, record: PassRecord, best: BestTime) -> None:
    """Add the time while glibc returns freed memory to the system, and stretch the best time's interval over it.

    Nothing is added if the interval holds that time already.
    """
    returned_us = min(piece.call_us for piece in record.returned)
    if returned_us <= (best.interval[1] if best.interval else best.us * math.exp(noise.PAGE_FAULT_SPREAD)):
        return
    saved.returned_us = tidy(returned_us)
    saved.returned_slices = SavedSlice.all_of(record.returned)
    if best.interval:
        saved.reused_interval_us = saved.best_interval_us
        typical_us = statistics.median(piece.call_us for piece in record.returned)
        saved.best_interval_us = tidy_interval((best.interval[0], typical_us * math.exp(noise.PAGE_FAULT_SPREAD)))


def rates_and_bound(work: Work, peaks: Peaks | None, time_us: float, device_us: float | None) -> Roofline:
    """Return the call's rates, and how near they come to the machine's limit."""
    bound, share = find_bound(work, peaks, time_us, device_us) if peaks else (None, None)
    nanoseconds = (device_us or time_us) * 1000
    gb_per_s, gflop_per_s = (
        four_digits(count / nanoseconds) if count else None for count in (work.bytes_moved, work.flops)
    )
    return Roofline(gb_per_s, gflop_per_s, bound, share and four_digits(share))


def four_digits(value: float) -> float:
    """Round to four significant digits."""
    return float(f"{value:.4g}")
