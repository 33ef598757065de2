"""Reads a `torch.profiler.profile` that has stopped, from its raw events, without importing torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmark.base.errors import UsageError
from benchmark.base.garbage import without_collection
from benchmark.dumps.events import Events, Inputs, from_records
from benchmark.dumps.records import input_shapes, raw_events


def is_profile(source: object) -> bool:
    return hasattr(source, "kineto_results") or (hasattr(source, "profiler") and hasattr(source, "key_averages"))


def read_profile(profile: Any, inputs: bool) -> Events:
    inner = getattr(profile, "profiler", profile)
    results = getattr(inner, "kineto_results", None)
    if results is None:
        raise UsageError("the profiler has recorded nothing yet; parse it after its `with` block, or in on_trace_ready")
    kept: list[Any] = []
    # So many new tuples would set off a full collection, which costs more than the reading once torch is loaded.
    with without_collection():
        events = from_records(raw_events(results.events(), kept))
    if inputs and inner.record_shapes:
        events.inputs = np.arange(len(kept), dtype=np.int32)
        events.describe = lambda number: _inputs(kept[number])
    if getattr(profile, "acc_events", False):
        events.warnings.append("a live profiler keeps the raw events of its last cycle only, and those were read")
    return events


def _inputs(event: Any) -> Inputs:
    strides = event.structured_input_strides() if hasattr(event, "structured_input_strides") else None
    values = ["" if one is None else one if isinstance(one, str) else repr(one) for one in event.concrete_inputs()]
    return Inputs.fitting(input_shapes(event), event.dtypes(), strides, values)
