"""Writes the sentences that open a trace's result: what limits the step, what mending it could gain, and the fix."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from benchmark.analysis import flops
from benchmark.base.errors import one_line
from benchmark.base.units import format_time, plural
from benchmark.base.vocabulary import IdleCause
from benchmark.dumps.diagnosis.timeline import steps_tell_more

# Idle time or exposed communication is worth mending from this share of the time on.
_WORTH_MENDING = 0.1
# Kernels overlap, on several streams or devices, if their times add up to this many times the busy time.
_OVERLAPPING = 1.05
# A wait ends soon after the device's last kernel. If it goes on for this long, there was more to wait for.
_LONG_WAIT_US = 10_000

_ALLOCATES = re.compile(r"(?:cuda|cu|hip)\w*(?:Malloc|Alloc)\w*")

# For each cause: what happened, and the usual fix.
_CAUSES = {
    IdleCause.LAUNCH: (
        "the host cannot launch kernels fast enough",
        'The usual fix is fewer launches: a CUDA graph, torch.compile(mode="reduce-overhead"), or a larger batch.',
    ),
    IdleCause.SYNC: (
        "the host waits for a result, and so falls behind",
        "The usual fix is to keep values on the device, read them every few steps, and copy from pinned memory with "
        "non_blocking=True.",
    ),
    IdleCause.DATA_LOADING: (
        "the host is loading data",
        "The usual fix is a DataLoader with more num_workers, pin_memory=True and persistent_workers=True.",
    ),
    IdleCause.PYTHON: (
        "the host runs other Python, or works on CPU tensors",
        "The usual fix is to move that work out of the step, or into another process.",
    ),
    IdleCause.QUEUED: (
        "it pauses between kernels that were already queued",
        "Many short pauses are the cost of starting a kernel, and the usual fix is to fuse kernels, as torch.compile "
        "does. A long one is a wait for another device, or a kernel that the trace lacks.",
    ),
}


def describe(timeline: list[dict[str, Any]], limits: dict[str, Any] | None, kernels_us: float) -> list[str]:
    """Return the sentences for the header's `timeline` and `limits`. Of several devices, the busiest is described.

    `kernels_us` is the sum of all kernels' times.
    """
    device = max(timeline, key=lambda entry: entry["busy_us"])
    times, period = _period_of(device)
    # The profiler's own work would not be there in an ordinary run.
    causes = Counter(times["idle_us_by_cause"])
    profiler_us, unknown_us = causes.pop(IdleCause.PROFILER), causes.pop(IdleCause.UNKNOWN)
    elapsed_us = times["span_us"] - profiler_us
    if elapsed_us <= 0:
        return []

    name = f"Device {device['device']}" + (f" ({one_line(device['name'], 60)})" if device["name"] else "")
    if len(timeline) > 1:
        name += f", the busiest of {len(timeline)},"
    sentences = [f"{name} is idle for {times['idle_us'] / times['span_us']:.1%} of {period}."]
    if profiler_us >= _WORTH_MENDING * times["span_us"]:
        sentences.append(
            f"The profiler's own work causes {format_time(profiler_us)} of that; a warm-up step avoids it."
        )
    exposed_us = times["exposed_communication_us"]
    if unknown_us > max(causes.total(), _WORTH_MENDING * elapsed_us):
        sentences.append(
            "The trace lacks the launches that would say why; record it with ProfilerActivity.CPU as well."
        )
    elif exposed_us >= max(causes.total(), _WORTH_MENDING * elapsed_us):
        sentences += _on_communication(exposed_us, elapsed_us)
    elif causes.total() >= _WORTH_MENDING * elapsed_us:
        sentences += _on_idle_time(device, causes, elapsed_us)
    else:
        sentences += _on_kernels(limits, elapsed_us, kernels_us > _OVERLAPPING * device["busy_us"])
    return sentences


def _period_of(device: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the times to describe, and their name: the span, or the steps if much of them lies outside it."""
    steps = device["steps"]
    steps_us = sum(step["span_us"] for step in steps)
    if not steps_tell_more(steps_us, device["span_us"]):
        return device, f"the {format_time(device['span_us'])} from its first kernel to its last"
    times = {key: sum(step[key] for step in steps) for key in ("span_us", "idle_us", "exposed_communication_us")}
    times["idle_us_by_cause"] = {cause: sum(step["idle_us_by_cause"][cause] for step in steps) for cause in IdleCause}
    return times, f"the {format_time(steps_us)} of {plural(len(steps), 'step')}"


def _gain(saved_us: float, elapsed_us: float) -> str:
    """Return a clause such as "save at most 5 ms, and make it up to 2.0 times as fast"."""
    if saved_us >= elapsed_us:
        return f"save at most {format_time(saved_us)}"
    factor = elapsed_us / (elapsed_us - saved_us)
    return f"save at most {format_time(saved_us)}, and make it up to {factor:.{2 if factor < 2 else 1}f} times as fast"


def _place(culprit: dict[str, Any] | None, opening: str) -> str:
    """Return a clause such as ", at item in train.py(7): log", or nothing if the trace names no place."""
    parts = [one_line(culprit[key], 120) for key in ("op", "line") if culprit[key]] if culprit else []
    if not parts:
        return ""
    return f"{opening} {'' if parts[0].startswith('before ') else 'at '}{' in '.join(parts)}"


def _on_idle_time(device: dict[str, Any], causes: Counter[str], elapsed_us: float) -> list[str]:
    """Return the sentences for a device that idles: the main cause, its place, the gain and the fix."""
    cause, idle_us = causes.most_common(1)[0]
    what_happens, fix = _CAUSES[IdleCause(cause)]
    longest = device["gaps"][0]
    is_one_long_wait = longest["cause"] == cause and longest["idle_us"] >= max(_LONG_WAIT_US, idle_us / 2)
    if is_one_long_wait and cause in (IdleCause.SYNC, IdleCause.QUEUED):
        waiting = "the host waits for the device" if cause == IdleCause.SYNC else "a kernel waits for its turn"
        return [
            f"Most of that is one gap of {format_time(longest['idle_us'])} in which {waiting}{_place(longest, ',')}.",
            "No kernel of the trace runs then, so the runtime was starting up, or the device was busy with work that "
            "the trace lacks.",
            "Profile several steps in a row after a warm-up, with nothing else on the device.",
        ]
    culprit = next((entry for entry in device["culprits"] if entry["cause"] == cause), None)
    where = _place(culprit, ", above all")
    if cause == IdleCause.PYTHON and culprit and _ALLOCATES.fullmatch(culprit["op"] or ""):
        what_happens = "the host is allocating memory from the driver"
        fix = "The usual fix is to warm up first, to keep shapes fixed, and not to call torch.cuda.empty_cache()."
    sentences = [
        f"The main cause is that {what_happens}{where}.",
        f"Mending that could {_gain(idle_us, elapsed_us)}.",
        fix,
    ]
    if cause == IdleCause.LAUNCH:
        sentences.append("The profiler slows launching down, so an ordinary run idles less.")
    return sentences


def _on_communication(exposed_us: float, elapsed_us: float) -> list[str]:
    """Return the sentences for a step that exposed communication limits."""
    return [
        f"Communication limits the step: for {exposed_us / elapsed_us:.1%} of the time it runs with nothing beside it.",
        f"Hiding it could {_gain(exposed_us, elapsed_us)}.",
        "The usual fix is to overlap it with computation, as DDP's buckets and FSDP's prefetching do. A collective "
        "also waits for the slowest rank, so compare the ranks' traces.",
    ]


def _on_kernels(limits: dict[str, Any] | None, elapsed_us: float, overlap: bool) -> list[str]:
    """Return the sentences for a busy device: what its calls could save, and which could save most."""
    sentences = ["Its kernels limit the step, so only faster or fewer kernels can shorten it."]
    if not limits or not limits["calls"] or not (worst := limits["calls"][0])["savable_us"]:
        return sentences
    call = f"{one_line(worst['op'], 60)} ({worst['call']} on {worst['shape']}, {worst['direction']})"
    gain = _gain(limits["savable_us"], elapsed_us)
    if overlap:
        gain = f"save at most {format_time(limits['savable_us'])} of it, though kernels overlap, so the step gains less"
    return [
        *sentences,
        f"Of the {limits['counted_share']:.0%} of their time whose work is known, bringing every call to the "
        f"hardware's limit could {gain}.",
        f"The most, {format_time(worst['savable_us'])}, is in {call}, which is bound by {worst['bound']}.",
        f"The usual fix is {_fix_for(worst['call'], worst['bound'])}.",
    ]


def _fix_for(call: str, bound: str) -> str:
    """Return the usual way to speed up an aten operator that has this bound."""
    if bound == "overhead":
        return "to fuse such small kernels, as torch.compile does"
    if flops.ATTENTION.fullmatch(call):
        return "another backend, which torch.nn.attention.sdpa_kernel chooses"
    if call.startswith("convolution"):
        return "torch.channels_last, a lower precision, or torch.backends.cudnn.benchmark = True"
    if call not in flops.MATRIX_OPERANDS:
        return "to fuse it with its neighbours, as torch.compile does"
    if bound == "memory":
        return "a larger batch, or weights in a smaller dtype"
    return 'a lower precision, sizes that are multiples of 64, or tuning with torch.compile(mode="max-autotune")'
