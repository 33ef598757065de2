"""Measures the machine's peaks, against which a call's rates are set: its overhead, bandwidth and arithmetic.

A peak is measured when a call first needs it. It is a best time like a call's, so it is measured again in each of the
next rounds, and now and then after that.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from benchmark.analysis.limits import Limit, Peak, Peaks, needed_peaks
from benchmark.base.errors import UsageError
from benchmark.base.publishing import environment_id
from benchmark.base.settings import Launch
from benchmark.base.switches import switches_in
from benchmark.commands.shared.passes import four_digits
from benchmark.measure.jobs import Measurement, SideRecord
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed
from benchmark.process.requests import MeasurePeak
from benchmark.results.rows.records import as_json, from_json
from benchmark.results.rows.run import SavedPeak

_TIMEOUT_SECONDS = 30  # for one measurement of a peak
_FIRST_TRIES = 5  # so many rounds in a row measure a peak
_SECONDS_BETWEEN_TRIES = 20  # after those
# For each limit, the keys of a saved peak that say what it was measured for, and that hold its value.
_SAVED_KEYS = {
    Limit.OVERHEAD: ("pass", "wall_us"),
    **dict.fromkeys((Limit.MEMORY, Limit.MEMORY_IN_PLACE, Limit.TRANSFER), ("working_set_bytes", "gb_per_s")),
    **dict.fromkeys((Limit.MATMUL, Limit.CONVOLUTION), ("dtype", "gflop_per_s")),
}


@dataclass
class _BestSoFar:
    """The best value that a peak has shown, and how often and when it was last measured."""

    value: float | None = None
    tries: int = 0
    tried_at: float = 0.0

    def is_due(self, start: float) -> bool:
        """Return whether to measure the peak again. `start` is when the work after the latest round began."""
        if not self.tries:
            return True
        pause = 0 if self.tries < _FIRST_TRIES else _SECONDS_BETWEEN_TRIES
        return self.tried_at < start - pause


class Limits:
    """A callback for the end of each round. It gives each pass whose work was counted the `peaks` that concern it."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._best: dict[tuple[Any, ...], _BestSoFar] = {}

    def __call__(self, pool: Pool, measurements: list[Measurement]) -> None:
        start = pool.clock()
        passes = [
            (
                measurement,
                side,
                timed,
                needed_peaks(work, direction, side.side.settings.device, side.environment.get("cache_bytes")),
            )
            for measurement in measurements
            for side in measurement.sides
            for direction, timed in side.passes.items()
            if (work := timed.details.work) and timed.slices
        ]
        # These go first, since an accelerator's other peaks are profiled, which slows its launches from then on.
        for measurement, side, _, needed in passes:
            for peak in needed.values():
                if peak.limit == Limit.OVERHEAD:
                    self._value_of_peak(pool, start, measurement, side, peak)
        for measurement in measurements:
            measurement.peaks = []
        for measurement, side, timed, needed in passes:
            values: dict[str, Any] = {
                name: self._value_of_peak(pool, start, measurement, side, peak) for name, peak in needed.items()
            }
            timed.peaks = Peaks(**values) if all(values.values()) else None
        pool.retire_group("peaks")

    def _value_of_peak(
        self, pool: Pool, start: float, measurement: Measurement, record: SideRecord, peak: Peak
    ) -> float | None:
        """Return a peak under a side's settings, measured first if that is due, and list it in the measurement."""
        tf32 = switches_in(record.side.settings.switches).get("tf32")
        settings = replace(record.side.settings, autocast=None, switches=tf32 and f"tf32={tf32}")
        conditions: dict[str, Any] = {"environment": environment_id(record.environment)}
        conditions |= {name: getattr(settings, name) for name in ("device", "threads", "cache")}
        if tf32:
            conditions["switches"] = str(settings.switches)
        best = self._best.setdefault((*conditions.values(), peak), _BestSoFar())
        if best.is_due(start):
            self._try_to_improve(best, pool, record.side.launch, MeasurePeak(settings, peak))
        if best.value:
            detail_key, value_key = _SAVED_KEYS[peak.limit]
            saved = conditions | {
                "limit": peak.limit.value,
                detail_key: peak.detail,
                value_key: four_digits(best.value),
            }
            if measurement.job.machine:
                saved["machine"] = measurement.job.machine
            measurement.peaks.append(saved)
        return best.value

    def _try_to_improve(self, best: _BestSoFar, pool: Pool, launch: Launch, request: MeasurePeak) -> None:
        """Measure a peak once more, if the budget has time left. A failure leaves its value as it was."""
        seconds = min(_TIMEOUT_SECONDS, self._deadline - pool.clock())
        if seconds <= 0:
            return
        with contextlib.suppress(RequestFailed, UsageError):
            # An accelerator's worker has done its timing, and another would take seconds to start.
            worker = pool.worker(launch, request.settings, group="peaks" if request.settings.device == "cpu" else 0)
            value = pool.request(worker, request, seconds)
            better = min if request.peak.limit == Limit.OVERHEAD else max  # a time, or a rate
            best.value = better(value, best.value or value)
        best.tries += 1
        best.tried_at = pool.clock()


def merged_peaks(earlier: list[SavedPeak], measurement: Measurement) -> list[SavedPeak]:
    """Return a result's peaks together with a measurement's, each once, with its latest value."""
    value_keys = {key for _, key in _SAVED_KEYS.values()}

    def identity(peak: SavedPeak) -> str:
        return str([(key, value) for key, value in as_json(peak).items() if key not in value_keys])

    peaks = earlier + from_json(measurement.peaks, list[SavedPeak])
    return list({identity(peak): peak for peak in peaks}.values())
