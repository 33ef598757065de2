"""Reads a `torch.profiler.profile` that has stopped, from its raw events, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from benchmark.base.errors import UsageError
from benchmark.base.garbage import without_collection
from benchmark.dumps.events import Events, Gpu, Inputs, Numbering, from_records
from benchmark.dumps.records import KERNEL, input_shapes, raw_events


def is_profile(source: object) -> bool:
    return hasattr(source, "kineto_results") or (hasattr(source, "profiler") and hasattr(source, "key_averages"))


def read_profile(profile: Any) -> Events:
    """Return the events of a profiler, with their arguments if it recorded them."""
    inner = getattr(profile, "profiler", profile)
    results = getattr(inner, "kineto_results", None)
    if results is None:
        raise UsageError("the profiler has recorded nothing yet; parse it after its `with` block, or in on_trace_ready")
    kept: list[Any] = []
    # So many new tuples would set off a full collection, which costs more than the reading once torch is loaded.
    with without_collection():
        events = from_records(raw_events(results.events(), kept))
        if inner.record_shapes:
            _add_inputs(events, kept)
    _separate_devices(events, kept)
    if getattr(profile, "acc_events", False):
        events.warnings.append("a live profiler keeps the raw events of its last cycle only, and those were read")
    return events


def _add_inputs(events: Events, kept: list[Any]) -> None:
    """Number each distinct list of arguments, as the reader of files does."""
    numbers: Numbering[str] = Numbering()
    examples: list[Any] = []
    for place, event in enumerate(kept):
        events.inputs[place] = number = numbers[repr((input_shapes(event), event.dtypes(), *_details(event)))]
        if number == len(examples):
            examples.append(event)
    events.describe = lambda number: _inputs(examples[number])


def _details(event: Any) -> tuple[Any, list[Any]]:
    """Return the strides of an event's tensors, where torch records them, and the values of its other arguments."""
    strides = event.structured_input_strides() if hasattr(event, "structured_input_strides") else None
    return strides, event.concrete_inputs()


def _inputs(event: Any) -> Inputs:
    """Return a live event's arguments in the form that a trace file has them."""
    strides, values = _details(event)
    texts = ["" if value is None else value if isinstance(value, str) else repr(value) for value in values]
    return Inputs.fitting(input_shapes(event), event.dtypes(), strides, texts)


def _separate_devices(events: Events, kept: list[Any]) -> None:
    """Put each device's kernels into a process of their own, as a trace file does, and name the GPUs."""
    kernels = np.flatnonzero(events.source == KERNEL).tolist()
    streams: Numbering[tuple[int, int]] = Numbering()
    numbers = [streams[kept[kernel].device_index(), int(events.thread[kernel])] for kernel in kernels]
    events.thread[kernels] = len(events.processes) + np.array(numbers, np.int32)
    devices: Numbering[int] = Numbering()
    events.processes += [1 + devices[device] for device, _ in streams]
    events.process_ids = ["host", *map(str, devices)]
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized():
        for device in devices:
            properties = cuda.get_device_properties(device)
            events.gpus[str(device)] = Gpu(properties.name, properties.multi_processor_count)
