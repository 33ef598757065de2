"""Sets each call's time against the least that the GPU could take for its work.

    least time = max(FLOPs / peak FLOP/s,  bytes / peak bandwidth,  the time of an empty kernel)

The largest term is the call's *bound*, and `least time / time` is the share of that limit which it reaches. A bfloat16
product of 51.6 GFLOP that takes 84 µs on an H100 (989 TFLOP/s) needs 52 µs at least: it is bound by compute, at 62%.

Work is counted on the outermost operators that have a formula, such as the `addmm` inside a `linear`. A row has rates
only if nearly all of its time lies in those.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmark.analysis.limits import share_if_plausible
from benchmark.analysis.stats import tidy
from benchmark.base.settings import PASSES
from benchmark.dumps import kernel_kinds, recorded_work, roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events
from benchmark.dumps.gpu_peaks import GpuPeaks
from benchmark.dumps.intervals import surrounding
from benchmark.dumps.nesting import outer_spans, outermost_of
from benchmark.dumps.summary import shape_label

# `transfer` is a copy to or from the host. A trace does not say how fast that link is, so it has no share.
BOUNDS = ("compute", "memory", "overhead", "transfer")
_TRANSFER = BOUNDS.index("transfer")
# No kernel is taken to need more than this for starting and ending. A trace's shortest kernel may show less.
_EMPTY_KERNEL_NS = 2000
# A row has rates if at least this share of its time lies in operators whose work is known.
_LEAST_COUNTED = 0.95
_MOST_RANKED = 100
_LEAST_RANKED_AN_OP = 8  # kept beyond those, for `--op` to show


@dataclass
class CountedCalls:
    """The calls whose work is known. Each column has an item a call, which for a graph holds all its replays."""

    calls: Column  # events
    span: Column  # index into `Attribution.spans`
    signature: Column  # the same number for calls of one operator with the same arguments
    time: Column  # ns: of its kernels, or on the CPU in a trace without any
    flops: Column  # NaN where they are not defined
    bytes_moved: Column
    least_time: Column  # ns; NaN where the peak is unknown
    bound: Column  # index into BOUNDS, or -1
    uncounted_time: Column  # with an item for each span: the ns of its work that lie in none of these calls
    call_of_kernel: Column  # with an item for each kernel: the index of its call, or -1

    def rates_by_group(self, group: Column, count: int) -> list[dict[str, Any]]:
        """Return the keys that a pass gains, for each of so many groups of spans. `group` has an item a span."""
        uncounted = np.bincount(group, self.uncounted_time, count)
        return [
            rates if time >= _LEAST_COUNTED * (time + rest) else {}
            for (time, _, rates), rest in zip(self._sums(group[self.span], count), uncounted.tolist(), strict=True)
        ]

    def _sums(self, group: Column, count: int) -> list[tuple[float, float, dict[str, Any]]]:
        """Return the time, the time that could be saved, and the rates, for each of so many groups of calls."""
        columns = self.time, self.flops, self.bytes_moved, self.least_time, self.savable_time
        sums = [np.bincount(group, column, count).tolist() for column in columns]
        # Products hold nearly all of a row's FLOPs, so beside them it does not matter that some are not defined.
        known_flops = np.bincount(group, np.nan_to_num(self.flops), count).tolist()
        undefined_time = np.bincount(group, self.time * np.isnan(self.flops), count).tolist()
        time_by_bound = np.array([np.bincount(group, self.time * (self.bound == n), count) for n in range(len(BOUNDS))])
        groups = []
        for number, (time, flops, moved, least, savable) in enumerate(zip(*sums, strict=True)):
            if np.isnan(flops):
                flops = known_flops[number] if undefined_time[number] < time / 2 else 0
            has_bound = time_by_bound[:, number].sum() > time / 2
            rates = {
                "flops": round(flops) or None,
                "bytes_moved": round(moved),
                "gflop_per_s": tidy(flops / time) if flops and time else None,
                "gb_per_s": tidy(moved / time) if time else None,
                "bound": BOUNDS[time_by_bound[:, number].argmax()] if has_bound else None,
                "limit_share": share_if_plausible(tidy(least / time)) if least > 0 and time else None,
            }
            groups.append((time, savable, rates if time else {}))
        return groups

    def ranking(self, events: Events, attribution: Attribution) -> list[dict[str, Any]]:
        """Return the calls that could save the most time, with equal calls taken together.

        Without peaks, they are the costliest ones.
        """
        keys = attribution.op[self.span], attribution.backward[self.span], self.signature, self.bound == _TRANSFER
        _, firsts, group = np.unique(np.column_stack(keys), axis=0, return_index=True, return_inverse=True)
        repeats = np.bincount(group.ravel(), events.repeats(self.calls), len(firsts)).tolist()
        entries = []
        for first, calls, (time, savable, rates) in zip(
            firsts, repeats, self._sums(group.ravel(), len(firsts)), strict=True
        ):
            call, span = self.calls[first], self.span[first]
            if rates:
                entry = {
                    "op": attribution.ops[attribution.op[span]],
                    "direction": PASSES[bool(attribution.backward[span])],
                    "call": events.name_of(call).removeprefix("aten::"),
                    "shape": shape_label(events.describe(events.inputs[call]).dims),
                    "calls": round(calls),
                    "device_us": round(time / 1000, 3),
                    "savable_us": None if np.isnan(savable) else round(savable / 1000, 3),
                }
                entries.append(entry | rates)
        entries.sort(key=lambda entry: (-(entry["savable_us"] or 0), -entry["device_us"]))
        rank_in_op = Counter[str]()
        kept = []
        for rank, entry in enumerate(entries):
            rank_in_op[entry["op"]] += 1
            if rank < _MOST_RANKED or rank_in_op[entry["op"]] <= _LEAST_RANKED_AN_OP:
                kept.append(entry)
        return kept

    @property
    def savable_time(self) -> Column:
        """The ns that each call would save at its limit; NaN where the peak is unknown."""
        return np.maximum(self.time - self.least_time, 0)


def count_work(events: Events, attribution: Attribution, peaks: GpuPeaks | None) -> CountedCalls | None:
    """Return the calls whose work is known, with their distance from the peaks. Return None if there are none."""
    calls = np.flatnonzero((attribution.role == roles.OPERATOR) & (events.inputs >= 0) & (attribution.outermost >= 0))
    calls = events.having_name(recorded_work.has_formula, calls)
    keys = _name_and_inputs(events, calls)
    distinct = np.unique(keys)
    works = [recorded_work.work_of(events.names[key >> 32], events.describe(key % 2**32)) for key in distinct.tolist()]
    calls = calls[np.array([work is not None for work in works], bool)[np.searchsorted(distinct, keys)]]
    if not len(calls):
        return None
    calls = np.sort(outermost_of(events, calls))
    call_of_kernel = _calls_of_kernels(events, attribution, calls)
    if len(attribution.kernels):
        # The others worked on the CPU's tensors.
        has_call = call_of_kernel >= 0
        launching, renumbered = np.unique(call_of_kernel[has_call], return_inverse=True)
        call_of_kernel[has_call] = renumbered
        calls = calls[launching]
        time = _sum_over_kernels(call_of_kernel, events.length(attribution.kernels), len(calls))
        uncounted = events.length(attribution.kernels) * (~has_call & ~attribution.collective)
        uncounted_time = _sum_over_kernels(attribution.kernel_span, uncounted, len(attribution.spans))
    else:
        time = events.length(calls).astype(float)
        uncounted_time = _uncounted_cpu_time(events, attribution, calls)

    signature = np.searchsorted(distinct, _name_and_inputs(events, calls))
    repeats = events.repeats(calls)
    flops = np.array([np.nan if work is None or work.flops is None else work.flops for work in works], float)
    bytes_moved = np.array([work.bytes_moved if work else 0 for work in works], float)
    counted = CountedCalls(
        calls=calls,
        span=np.searchsorted(attribution.spans, attribution.outermost[calls]),
        signature=signature,
        time=time,
        flops=flops[signature] * repeats,
        bytes_moved=bytes_moved[signature] * repeats,
        least_time=np.full(len(calls), np.nan),
        bound=np.full(len(calls), -1, np.int8),
        uncounted_time=uncounted_time,
        call_of_kernel=call_of_kernel,
    )
    if peaks and len(attribution.kernels) and len(calls):
        dtypes = np.array([(work and work.product_dtype) or "" for work in works])[signature]
        _add_limits(counted, events, attribution.kernels, dtypes, peaks)
    return counted


def _name_and_inputs(events: Events, calls: Column) -> Column:
    """Return one number for each call, with its name's in the upper 32 bits and its inputs' in the lower."""
    return events.name[calls].astype(np.int64) << 32 | events.inputs[calls]


def _calls_of_kernels(events: Events, attribution: Attribution, calls: Column) -> Column:
    """Return the position in `calls` of the one that launched each kernel, or -1."""
    has_owner = (attribution.kernel_span >= 0) & ~attribution.uncaptured
    around = np.full(len(attribution.kernels), -1)
    around[has_owner] = surrounding(events, calls, attribution.issuer[has_owner])
    return np.where(around >= 0, np.searchsorted(calls, around), -1)


def _sum_over_kernels(owner: Column, amounts: Column, count: int) -> Column:
    return np.bincount(owner[owner >= 0], amounts[owner >= 0], count)


def _uncounted_cpu_time(events: Events, attribution: Attribution, calls: Column) -> Column:
    """Return, for each span, the time in operators whose work is unknown.

    One of aten's that holds a counted call only passes the work on, as `linear` does. A custom operator or Function may
    work by itself too, so all of its time outside counted calls is unknown.
    """
    spans = attribution.spans
    is_operator = (attribution.role == roles.OPERATOR) & (attribution.outermost >= 0)
    others = np.flatnonzero(is_operator & ~events.named(recorded_work.does_no_work))
    uncounted = np.zeros(len(spans))
    is_counted = np.zeros(len(events), bool)
    is_counted[calls] = True
    for on_thread in events.by_thread(others):
        counted = events.in_time_order(on_thread[is_counted[on_thread]])
        # Counted calls do not overlap, so an event meets one if more start before its end than end before it.
        begun = np.searchsorted(events.start[counted], events.end[on_thread])
        unknown = events.in_time_order(
            on_thread[begun <= np.searchsorted(events.end[counted], events.start[on_thread], "right")]
        )
        unknown = unknown[outer_spans(events.start[unknown], events.end[unknown])]
        np.add.at(uncounted, np.searchsorted(spans, attribution.outermost[unknown]), events.length(unknown))
    is_custom = ~events.named(_is_torchs_own, spans)
    counted_time = np.bincount(np.searchsorted(spans, attribution.outermost[calls]), events.length(calls), len(spans))
    uncounted[is_custom] = np.maximum(attribution.time - counted_time, 0)[is_custom]
    return uncounted


def _is_torchs_own(name: str) -> bool:
    """Return whether a span is an aten operator or one of torch's backward nodes, whose names end in a number."""
    return name.startswith(("aten::", roles.ACCUMULATE_GRAD)) or re.fullmatch(r"\w+Backward\d+", name) is not None


def _add_limits(counted: CountedCalls, events: Events, kernels: Column, dtypes: Column, peaks: GpuPeaks) -> None:
    """Fill in each call's least time and bound. `dtypes` has that of each product, and "" for the other calls."""

    def launches(test: Any) -> Column:
        return _sum_over_kernels(counted.call_of_kernel, events.named(test, kernels), len(counted.calls)) > 0

    flops_per_ns = np.where(dtypes == "", np.inf, np.nan)
    for dtype, tflop_per_s in peaks.tflop_per_s.items():
        flops_per_ns[dtypes == dtype] = tflop_per_s * 1000
    # A float32 product ran in TF32 if its kernel's name says so, or if it beat the peak of float32.
    is_tf32 = (dtypes == "f32") & (launches(kernel_kinds.uses_tf32) | (counted.flops / flops_per_ns > counted.time))
    flops_per_ns[is_tf32] = peaks.tflop_per_s.get("tf32", np.nan) * 1000

    real_kernels = kernels[~events.named(kernel_kinds.is_memory_operation, kernels)]
    empty_kernel_ns = events.length(real_kernels).min(initial=_EMPTY_KERNEL_NS)
    limits = [
        np.nan_to_num(counted.flops) / flops_per_ns,
        counted.bytes_moved / peaks.gb_per_s,
        np.minimum(empty_kernel_ns * events.repeats(counted.calls), counted.time),
    ]
    counted.least_time = np.max(limits, axis=0)
    counted.bound = np.where(np.isnan(counted.least_time), -1, np.argmax(limits, axis=0))
    is_transfer = launches(kernel_kinds.crosses_to_the_host)
    counted.least_time[is_transfer] = np.nan
    counted.bound[is_transfer] = _TRANSFER
