"""The machine's full speed, as the reference workload shows it in this run and has shown it in earlier ones.

A short run can fall wholly in a slow spell, and would take that for the full speed. So each run leaves what it saw in
the cache folder. A run that stays far below that waits for the machine, and widens its intervals if that is in vain.
"""

from __future__ import annotations

import contextlib
import json
import math
import statistics
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmark.analysis import noise
from benchmark.analysis.best import full_speed_us, is_at_full_speed
from benchmark.analysis.slices import Slice
from benchmark.analysis.stats import percentile
from benchmark.base import files
from benchmark.base.errors import UsageError
from benchmark.base.publishing import environment_id
from benchmark.base.version import REFERENCE_VERSION

# Equal reference times mean equal speeds only if these are equal.
LIKENESS = ("cpu", "cpu_model", "cores", "python", "system")
_GROWN = 1.05  # times as many readings, and they are summed up again
_REMEMBERED_RUNS = 20
_REMEMBERED_SECONDS = 14 * 24 * 3600  # a machine that has become slower for good is believed after this, or those runs
_LEAST_REMEMBERED_READINGS = 10


def speeds_folder() -> Path:
    return files.cache_folder() / "speeds"


class SavedSpeeds:
    """The full speeds of one machine's latest runs. Nothing depends on the file: a run without it knows less."""

    def __init__(self, environment: Mapping[str, Any]) -> None:
        machine = {key: environment.get(key) for key in LIKENESS} | {"reference": REFERENCE_VERSION}
        self._path = speeds_folder() / f"{environment_id(machine)}.json"

    def _runs(self) -> list[tuple[float, float]]:
        """Return when each run ended, and its reference time at full speed."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            runs = [(float(moment), float(quick_us)) for moment, quick_us in json.loads(self._path.read_bytes())]
            return [run for run in runs if run[0] > time.time() - _REMEMBERED_SECONDS and run[1] > 0]
        return []

    def recall_us(self) -> float | None:
        """Return the best reference time. Among several runs it is the second best, since one may be a freak."""
        times_us = sorted(quick_us for _, quick_us in self._runs())
        return times_us[len(times_us) > 4] if times_us else None

    def keep(self, quick_us: float) -> None:
        with contextlib.suppress(UsageError):
            files.write_text(self._path, json.dumps([*self._runs(), (time.time(), quick_us)][-_REMEMBERED_RUNS:]))


class CoreSpeed:
    """What is known so far of an undisturbed core at its usual clock."""

    def __init__(self, memory: SavedSpeeds | None = None) -> None:
        self.calm_share: float | None = None  # of the slices that have met it, once there are enough to tell
        self.gaps: list[float] = []  # between the processes of each finished pass
        self._memory, self._recalled_us = memory, memory.recall_us() if memory else None
        self._visits, self._slices = list[Slice](), list[Slice]()
        self._seen_us, self._usual_cycles_us, self._counted = 0.0, 0.0, 0

    @property
    def is_in_slow_spell(self) -> bool:
        """Whether this run has yet to come near the speed of earlier ones."""
        return self._recalled_us is not None and self._seen_us > noise.SHARED_CORE_FACTOR * self._recalled_us

    @property
    def quick_us(self) -> float:
        """The reference workload's time at full speed."""
        return self._recalled_us if self._recalled_us and self.is_in_slow_spell else self._seen_us

    @property
    def is_calm(self) -> bool:
        return (self.calm_share or 0) >= noise.CALM_SHARE

    def is_quick(self, sample: Slice) -> bool:
        return is_at_full_speed(self._reference_at_usual_clock(sample), self.quick_us)

    def note_slices(self, slices: Iterable[Slice]) -> None:
        self._slices += slices
        self._update()

    def note_visit(self, visit: Slice) -> None:
        self._visits.append(visit)
        self._update()

    def remember(self, is_brief: bool = False) -> None:
        """Leave this run's full speed for later runs. Many brief ones in one slow spell must not displace the rest."""
        is_news = not is_brief or self._seen_us < (self._recalled_us or math.inf)
        if self._memory and is_news and self._counted >= _LEAST_REMEMBERED_READINGS:
            self._memory.keep(self._seen_us)

    def _reference_at_usual_clock(self, sample: Slice) -> float:
        """A passing boost of the clock must not make the usual clock look like a slow spell."""
        return sample.reference_us * (max(self._usual_cycles_us / sample.cycles_us, 1) if sample.cycles_us else 1)

    def _update(self) -> None:
        if (count := len(self._visits) + len(self._slices)) <= _GROWN * self._counted:
            return
        self._counted = count
        # The clock is read beside visits. In slices, wide vector instructions may have lowered it.
        limit_us = noise.SHARED_CORE_FACTOR * full_speed_us([visit.reference_us for visit in self._visits])
        cycles_us = [visit.cycles_us for visit in self._visits if visit.reference_us <= limit_us]
        self._usual_cycles_us = percentile(cycles_us or [0], noise.USUAL_CLOCK_PERCENTILE)
        self._seen_us = full_speed_us([*map(self._reference_at_usual_clock, self._visits + self._slices)])
        if len(self._slices) >= noise.LEAST_SLICES_FOR_CALM:
            self.calm_share = statistics.fmean(map(self.is_quick, self._slices))
