"""Puts together the keys that a trace adds to the header of its result."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmark.base.errors import one_line
from benchmark.dumps import kernel_kinds
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.diagnosis import findings
from benchmark.dumps.diagnosis.timeline import timelines
from benchmark.dumps.events import Events
from benchmark.dumps.gpu_peaks import GpuPeaks
from benchmark.dumps.roofline import CountedCalls
from benchmark.dumps.steps import Steps, find_steps
from benchmark.dumps.summary import Summary

# A note says why rates are missing if less than this share of the kernels' time has them.
_MOSTLY_COUNTED = 0.8


def add_diagnosis(
    summary: Summary, events: Events, attribution: Attribution, work: CountedCalls | None, peaks: GpuPeaks | None
) -> None:
    """Give the summary its `steps` and, if a device ran kernels, its `timeline`, `limits`, `kernels` and `findings`."""
    steps = find_steps(events, attribution)
    timeline = timelines(events, attribution, steps)
    summary.diagnosis = {"timeline": timeline, "steps": _step_times(events, attribution, steps, timeline)}
    if not timeline:
        return
    limits = _limits(events, attribution, work, peaks) if work and len(work.calls) else None
    if limits and not peaks:
        name = next((repr(one_line(device["name"], 60)) for device in timeline if device["name"]), None)
        problem = f"No peaks are known for {name}" if name else "The trace does not name its GPU"
        summary.notes.append(f"{problem}, so rates have no share of a limit. --peaks FILE gives them.")
    if limits and limits["counted_share"] < _MOSTLY_COUNTED:
        summary.notes.append(
            f"{1 - limits['counted_share']:.0%} of the kernels' time has no rates: it is communication or custom "
            "kernels, or the trace lacks some of their arguments."
        )
    sentences = findings.describe(timeline, limits, events.length(attribution.kernels).sum() / 1000)
    if not limits and len(attribution.spans) and not (events.inputs >= 0).any():
        sentences.append("For each call's distance from the hardware's limit, profile with record_shapes=True.")
    summary.diagnosis |= {
        "findings": sentences,
        "limits": limits,
        "kernels": _kernel_totals(events, attribution),
    }


def _step_times(
    events: Events, attribution: Attribution, steps: Steps | None, timeline: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return each step's elapsed time, on the busiest device if there is one. Without marks, all counts as one step."""
    if timeline:
        device = max(timeline, key=lambda entry: entry["busy_us"])
        elapsed_us = [step["span_us"] for step in device["steps"] or [device]]
    elif steps:
        elapsed_us = (np.diff(steps.ends, prepend=steps.start) / 1000).tolist()
    else:
        elapsed_us = [int(events.end[attribution.spans].max() - events.start[attribution.spans].min()) / 1000]
    return {"marked_by": steps.marked_by if steps else None, "elapsed_us": elapsed_us}


def _limits(events: Events, attribution: Attribution, work: CountedCalls, peaks: GpuPeaks | None) -> dict[str, Any]:
    """Return the header's `limits`: the GPU's peaks, and the calls that are furthest from them."""
    return {
        "peaks": peaks and {"gb_per_s": peaks.gb_per_s, "tflop_per_s": peaks.tflop_per_s, "source": peaks.source},
        "counted_share": round(float(work.time.sum() / max(events.length(attribution.kernels).sum(), 1)), 4),
        "savable_us": round(float(np.nansum(work.savable_time)) / 1000, 3) if peaks else None,
        "calls": work.ranking(events, attribution),
    }


def _kernel_totals(events: Events, attribution: Attribution) -> list[dict[str, Any]]:
    """Return the calls and the time of each kernel, the costliest first. `compare` accounts for a change with them."""
    names = events.name[attribution.kernels]
    calls, times = np.bincount(names), np.bincount(names, events.length(attribution.kernels))
    used = np.flatnonzero(calls)
    return [
        {
            "kernel": events.names[name],
            "kind": kernel_kinds.kind_of(events.names[name]),
            "calls": int(calls[name]),
            "device_us": float(times[name]) / 1000,
        }
        for name in used[np.argsort(-times[used], kind="stable")].tolist()
    ]
