"""Sets measurements against the machine's peaks, each of which is measured when it is first needed.

A peak is a best time like a call's, so it is measured again in each of the next rounds, and now and then after that.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from benchmark.analysis.limits import TINY_BYTES, Limit, Peak, Peaks, Work, size_class
from benchmark.base.errors import UsageError
from benchmark.base.publishing import environment_id
from benchmark.base.switches import switches_in
from benchmark.commands.shared.passes import four_digits
from benchmark.measure.jobs import Measurement, SideRecord
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import MeasurePeak
from benchmark.results.rows.records import as_json, from_json
from benchmark.results.rows.run import SavedPeak

_SECONDS = 30
_FIRST_TRIES, _SECONDS_BETWEEN_TRIES = 5, 20
# For each limit, the names in the header of what it was measured for, and of its value.
_NAMES = {
    Limit.OVERHEAD: ("pass", "wall_us"),
    **dict.fromkeys((Limit.MEMORY, Limit.MEMORY_IN_PLACE, Limit.TRANSFER), ("working_set_bytes", "gb_per_s")),
    **dict.fromkeys((Limit.MATMUL, Limit.CONVOLUTION), ("dtype", "gflop_per_s")),
}


@dataclass
class _Known:
    value: float | None = None
    tries: int = 0
    tried_at: float = 0.0


class Limits:
    """After each round, gives each pass whose work was counted its `peaks`."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._known: dict[tuple[Any, ...], _Known] = {}

    def __call__(self, pool: Pool, measurements: list[Measurement]) -> None:
        start = pool.clock()
        passes = [
            (measurement, record, one, _wanted(record, direction, work))
            for measurement in measurements
            for record in measurement.sides
            for direction, one in record.passes.items()
            if (work := one.details.work) and one.slices
        ]
        # These go first, since an accelerator's other peaks are profiled, which slows its launches from then on.
        for measurement, record, _, wanted in passes:
            for peak in (peak for peak in wanted.values() if peak.limit == Limit.OVERHEAD):
                self._peak(pool, start, measurement, record, peak)
        for measurement in measurements:
            measurement.peaks = []
        for measurement, record, one, wanted in passes:
            found: dict[str, Any] = {
                name: self._peak(pool, start, measurement, record, peak) for name, peak in wanted.items()
            }
            one.peaks = Peaks(**found) if all(found.values()) else None
        pool.retire_group("peaks")

    def _peak(self, pool: Pool, start: float, measurement: Measurement, record: SideRecord, peak: Peak) -> float | None:
        tf32 = switches_in(record.side.settings.switches).get("tf32")
        launch, settings = (
            record.side.launch,
            replace(record.side.settings, autocast=None, switches=tf32 and f"tf32={tf32}"),
        )
        conditions = {"environment": environment_id(record.environment)}
        conditions |= {name: getattr(settings, name) for name in ("device", "threads", "cache")}
        conditions |= {"switches": str(settings.switches)} if tf32 else {}
        known = self._known.setdefault((*conditions.values(), peak), _Known())
        is_due = known.tried_at < (start if known.tries < _FIRST_TRIES else start - _SECONDS_BETWEEN_TRIES)
        if (is_due or not known.tries) and (seconds := min(_SECONDS, self._deadline - pool.clock())) > 0:
            with contextlib.suppress(RequestFailed, UsageError):
                # An accelerator's worker has done its timing, and another would take seconds to start.
                worker = pool.worker(launch, settings, group="peaks" if settings.device == "cpu" else 0)
                value = pool.request(worker, MeasurePeak(settings, peak), seconds)
                known.value = (min if peak.limit == Limit.OVERHEAD else max)(value, known.value or value)
            known.tries, known.tried_at = known.tries + 1, pool.clock()
        if known.value:
            measured = dict(zip(_NAMES[peak.limit], (peak.detail, four_digits(known.value)), strict=True))
            where = {"machine": measurement.job.machine} if measurement.job.machine else {}
            measurement.peaks.append({**conditions, "limit": peak.limit.value, **measured, **where})
        return known.value


def merged_peaks(earlier: list[SavedPeak], measurement: Measurement) -> list[SavedPeak]:
    """Return a result's peaks together with a measurement's, each once, with its latest value."""
    value_keys = {key for _, key in _NAMES.values()}

    def identity(peak: SavedPeak) -> str:
        return str([(key, value) for key, value in as_json(peak).items() if key not in value_keys])

    peaks = earlier + from_json(measurement.peaks, list[SavedPeak])
    return list({identity(peak): peak for peak in peaks}.values())


def _wanted(record: SideRecord, direction: str, work: Work) -> dict[str, Peak]:
    """By their fields in `Peaks`."""
    device, cache_bytes = record.side.settings.device, record.environment.get("cache_bytes")
    wanted = {"overhead_us": Peak(Limit.OVERHEAD, direction), "call_us": Peak(Limit.OVERHEAD, "forward")}
    if work.traffic_bytes > TINY_BYTES:
        size = size_class(work.bytes_moved, device, cache_bytes)
        wanted["gb_per_s"] = Peak(Limit.MEMORY_IN_PLACE if work.in_place else Limit.MEMORY, size)
        if work.product_kind and work.product_dtype and work.bytes_moved > TINY_BYTES:
            wanted["gflop_per_s"] = Peak(Limit(work.product_kind), work.product_dtype)
        if work.crossing_bytes > TINY_BYTES and device != "cpu":
            wanted["transfer_gb_per_s"] = Peak(Limit.TRANSFER, size_class(0, device, None))
    return wanted
