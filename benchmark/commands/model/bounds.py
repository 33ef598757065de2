"""Gives each row of a model its rates and its bound, from the work of its operators and this machine's peaks.

The work is counted as `run` counts it, operator by operator, in a step of its own. A row is then judged by its mean
call. Its calls may be of many sizes, so its peak bandwidth is the one at which each would move its own bytes.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmark.analysis.limits import Limit, Peak, Peaks, Work, needed_peaks
from benchmark.base.errors import UsageError
from benchmark.base.switches import switches_in
from benchmark.commands.shared.passes import rates_and_bound
from benchmark.measure.jobs import Side
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import MeasurePeak

Works = Counter[Work | None]  # how often each operator's work occurs in a row's pass; None where it is unknown
PeaksOf = Callable[[Work], Peaks | None]

_TIMEOUT_SECONDS = 30  # for one measurement of a peak
_TRIES = 2  # of each peak, of which the better counts
_ADDED_UP = ("bytes_moved", "product_flops", "traffic_bytes", "operators", "crossing_bytes")
_SET_UP_CALLS = 50  # an operator that takes no longer than so many trivial calls is still being set up
_MOST_COLD_SLOWDOWN = 10  # main memory is at most so many times slower than a cache; beyond that, the kernel is slow
_NO_WORK = Work(0, None, 0, None, None, 0, 1, ())


class MachinePeaks:
    """Measures the peaks under one side's settings, each when it is first needed."""

    def __init__(self, pool: Pool, side: Side) -> None:
        tf32 = switches_in(side.settings.switches).get("tf32")
        self._pool = pool
        self._launch = side.launch
        self._settings = replace(side.settings, autocast=None, switches=tf32 and f"tf32={tf32}")
        self._cache_bytes = pool.environment(side.launch, side.settings).get("cache_bytes")
        self._values: dict[Peak, float | None] = {}

    def __call__(self, work: Work) -> Peaks | None:
        """Return the peaks that concern this work, or None if one cannot be measured.

        A backward node costs what a forward call does, since autograd's engine is started only once for all of them.
        """
        needed = needed_peaks(work, "forward", self._settings.device, self._cache_bytes)
        values: dict[str, Any] = {name: self._value_of(peak) for name, peak in needed.items()}
        return Peaks(**values) if all(values.values()) else None

    def _value_of(self, peak: Peak) -> float | None:
        if peak not in self._values:
            values = []
            for _ in range(_TRIES):
                with contextlib.suppress(RequestFailed, UsageError):
                    worker = self._pool.worker(self._launch, self._settings, group="peaks")
                    values.append(self._pool.request(worker, MeasurePeak(self._settings, peak), _TIMEOUT_SECONDS))
            better = min if peak.limit == Limit.OVERHEAD else max  # a time, or a rate
            self._values[peak] = better(values, default=None)
        return self._values[peak]


def rates(works: Works, calls: float, cpu_us: float, device_us: float | None, peaks_of: PeaksOf) -> dict[str, Any]:
    """Return the fields of `Rates` for one pass of a row, which made `calls` calls in a step with this work in all."""
    known = Counter({work: count for work, count in works.items() if work is not None} or {_NO_WORK: 1})
    if works[None] or not (device_us or cpu_us):
        return {}
    total = _total(known)
    calls = max(calls, 1)
    mean_call = total._replace(
        flops=total.flops and round(total.flops / calls),
        **{name: round(getattr(total, name) / calls) for name in _ADDED_UP},
    )
    wall_us = max(cpu_us, device_us or 0) / calls
    peaks = _blended_peaks(known, peaks_of)
    limits = rates_and_bound(mean_call, peaks, wall_us, device_us / calls if device_us else None)
    if not total.traffic_bytes and "opaque" not in total.traits:  # it only makes views or allocates
        limits = limits._replace(bound="overhead")
    elif (
        limits.limit_share is None
        and peaks
        and _streams_weights(mean_call, peaks, device_us / calls if device_us else wall_us)
    ):
        limits = limits._replace(bound="memory")
    elif limits.bound is None and peaks and "opaque" not in total.traits:
        limits = limits._replace(bound=_likeliest_bound(mean_call, peaks, wall_us))
    return {"flops": total.flops, "bytes_moved": total.bytes_moved, **limits._asdict()}


def _total(works: Counter[Work]) -> Work:
    """Add up the work of a row's operators. Beside a product, it does not matter that some FLOPs are not defined."""
    sums: dict[str, Any] = {name: sum(getattr(work, name) * n for work, n in works.items()) for name in _ADDED_UP}
    is_defined = sums["product_flops"] or all(work.flops or set(work.traits) <= {"moves", "jumps"} for work in works)
    flops = sum((work.flops or work.product_flops) * count for work, count in works.items()) if is_defined else 0
    traits = tuple(sorted({trait for work in works for trait in work.traits}))
    return max(works, key=lambda work: work.product_flops)._replace(flops=flops or None, traits=traits, **sums)


def _blended_peaks(works: Counter[Work], peaks_of: PeaksOf) -> Peaks | None:
    """Return the peaks at which a row's whole work would take as long as its operators do at their own."""
    each = {work: peaks for work in works if (peaks := peaks_of(work))}
    if len(each) < len(works):
        return None

    def blended(amount: str, rate: str) -> float | None:
        pairs = [(getattr(work, amount) * works[work], getattr(peaks, rate)) for work, peaks in each.items()]
        least_ns = sum(size / peak for size, peak in pairs if peak)
        return sum(size for size, peak in pairs if peak) / least_ns if least_ns else None

    return next(iter(each.values()))._replace(
        gb_per_s=blended("bytes_moved", "gb_per_s"),
        gflop_per_s=blended("product_flops", "gflop_per_s"),
        transfer_gb_per_s=blended("crossing_bytes", "transfer_gb_per_s"),
    )


def _streams_weights(work: Work, peaks: Peaks, busy_us: float) -> bool:
    """Return whether a product waits for its weights, as in a decode step, though it is far from its peak bandwidth.

    That peak is for data that stays in the caches. In a model, the other layers push each weight out of them.
    """
    if work.product_kind != "matmul" or not (peaks.gb_per_s and peaks.gflop_per_s):
        return False
    memory_us = work.bytes_moved / 1000 / peaks.gb_per_s
    return memory_us > max(work.product_flops / 1000 / peaks.gflop_per_s, busy_us / _MOST_COLD_SLOWDOWN)


def _likeliest_bound(work: Work, peaks: Peaks, wall_us: float) -> str:
    """Return the bound of one of torch's own operators that is near no limit, and so gets no share of one."""
    if wall_us < _SET_UP_CALLS * peaks.call_us:
        return "overhead"
    return "compute" if {"math", "algorithm"} & set(work.traits) and "jumps" not in work.traits else "memory"
