"""A live profiler's events as plain tuples. Workers import this file, so it needs only the standard library."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

# What a profiler says that an event is. UNSORTED comes from dumps that file operators and annotations together.
# LAUNCH is any call of the device's runtime, FRAME a Python function, and OVERHEAD the work of the profiler or driver.
OPERATOR, ANNOTATION, LAUNCH, KERNEL, UNSORTED, FRAME, OVERHEAD = range(7)
DROPPED = -1

# source, name, thread, start (ns), duration (ns), sequence number, forward thread, correlation, external id
Record = tuple[int, str, int, int, int, int, int, int, int]

# C++'s names for element types, which differ between compilers.
CPP_DTYPES = {
    name: dtype
    for dtype, names in {
        "f32": "float",
        "f64": "double",
        "f16": "c10::Half",
        "bf16": "c10::BFloat16",
        "f8e4m3fn": "c10::Float8_e4m3fn",
        "f8e5m2": "c10::Float8_e5m2",
        "f8e4m3fnuz": "c10::Float8_e4m3fnuz",
        "f8e5m2fnuz": "c10::Float8_e5m2fnuz",
        "f8e8m0fnu": "c10::Float8_e8m0fnu",
        "i64": "long int,long,long long,long long int,__int64,int64_t",
        "i32": "int",
        "i16": "short int,short",
        "i8": "signed char",
        "u8": "unsigned char",
        "b8": "bool",
        "c64": "c10::complex<float>",
        "c128": "c10::complex<double>",
    }.items()
    for name in names.split(",")
}
RUNTIME_CALL = re.compile(r"(?:cuda|cu|hip|hipExt|ur|ze|mtia)[A-Z]\w*$|__cuda\w+$")
_KERNEL_LAUNCH = re.compile(r"(?!.*HostFunc)(?:cu|hip|ur|ze|mtia)\w*Launch")
# What the profiler itself does on the host, in the middle of a call of the runtime.
PROFILER_WORK = frozenset({"Activity Buffer Request", "Buffer Flush", "Instrumentation", "Resource"})
# Events that are neither operators nor kernels. Before `activity_type`, only their names tell them from those.
NOT_WORK = PROFILER_WORK | {
    "[memory]",
    "[OutOfMemory]",
    "Command Buffer Full",
    "Context Sync",
    "Driver Compiler",
    "Event Sync",
    "Lazy Function Loading",
    "Runtime Triggered Module Loading",
    "Stream Sync",
    "Stream Wait Event",
    "Unknown Sync",
    "Unrecognized",
}


def launches_kernel(name: str) -> bool:
    """Return whether a runtime call is one that must leave a kernel on the device."""
    return _KERNEL_LAUNCH.match(name) is not None


def launches_graph(name: str) -> bool:
    """Return whether a runtime call replays a CUDA or HIP graph."""
    return "GraphLaunch" in name


def lost_launches(records: Sequence[Record]) -> list[int]:
    """Return the start of each launch whose kernel the profiler has lost.

    With CUDA 12.6 to 13.0 it silently drops the first kernels of a profile, and more as the process ages
    (pytorch/pytorch issue 192021).
    """
    seen = {record[7] for record in records if record[0] == KERNEL and record[4] > 0}
    launches = (record for record in records if record[0] == LAUNCH and launches_kernel(record[1]))
    return [record[3] for record in launches if record[7] and record[7] not in seen]


def raw_events(events: Iterable[Any], kept: list[Any] | None = None) -> list[Record]:
    """Return a record for each `_KinetoEvent` that says something about operators. `kept` receives those events."""
    records: list[Record] = []
    host = None
    runtime: dict[str, bool] = {}
    for event in events:
        name = event.name()
        if name in NOT_WORK and name not in PROFILER_WORK:
            continue
        device = event.device_type()
        if host is None:
            host = type(device).CPU
        thread, start, duration = event.device_resource_id(), event.start_ns(), event.duration_ns()
        own = event.correlation_id()
        if name in PROFILER_WORK:
            records.append((OVERHEAD, name, thread, start, duration, -1, 0, 0, 0))
        elif device != host:
            if event.is_user_annotation():
                continue
            records.append((KERNEL, name, thread, start, duration, -1, 0, own, event.linked_correlation_id()))
        elif name.startswith("aten::"):
            records.append((OPERATOR, name, thread, start, duration, event.sequence_nr(), 0, 0, own))
        elif event.is_user_annotation():
            records.append((ANNOTATION, name, thread, start, duration, -1, 0, 0, own))
        elif hasattr(event, "is_python_function") and event.is_python_function():  # torch 2.11 drops them itself
            continue
        else:
            if name not in runtime:
                runtime[name] = RUNTIME_CALL.match(name) is not None
            linked = event.linked_correlation_id()
            if runtime[name] or linked > 0:
                records.append((LAUNCH, name, thread, start, duration, -1, 0, own, linked))
            else:
                records.append(
                    (OPERATOR, name, thread, start, duration, event.sequence_nr(), event.fwd_thread_id(), 0, own)
                )
        if kept is not None:
            kept.append(event)
    return records


def input_shapes(event: Any) -> list[Any]:
    """Return the shapes of an event's arguments. Newer versions of torch also give those in a list of tensors."""
    return getattr(event, "structured_input_shapes", event.shapes)()
