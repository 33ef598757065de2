"""The machine's full speed, as the reference workload shows it in this run and has shown it in earlier ones.

The reference workload is timed beside every slice, so a run has thousands of its readings. Nearly the least of them is
taken as its time on an undisturbed core, and a slice whose own reading lies close to that has met the full speed.

A short run can fall wholly in a slow period, and would take that for the full speed. So each run leaves what it saw in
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

# Equal reference times mean equal speeds only if these keys of two environments are equal.
LIKENESS = ("cpu", "cpu_model", "cores", "python", "system")
_UPDATE_GROWTH = 1.05  # the estimates sort all readings, so they are renewed only once there are this many times more
_REMEMBERED_RUNS = 20  # a machine that has become slower for good is believed after this many runs
_REMEMBERED_SECONDS = 14 * 24 * 3600  # or after this long
_LEAST_REMEMBERED_READINGS = 10  # a run with fewer has too little to tell later ones
_LEAST_RUNS_TO_SKIP_BEST = 5  # among this many runs, the best one may be a freak


def speeds_folder() -> Path:
    """Return the folder in which runs leave the full speed that they saw, in one file for each kind of machine."""
    return files.cache_folder() / "speeds"


class SavedSpeeds:
    """The full speeds of one machine's latest runs. Nothing depends on the file: a run without it knows less."""

    def __init__(self, environment: Mapping[str, Any]) -> None:
        machine = {key: environment.get(key) for key in LIKENESS} | {"reference": REFERENCE_VERSION}
        self._path = speeds_folder() / f"{environment_id(machine)}.json"

    def _runs(self) -> list[tuple[float, float]]:
        """Return when each recent run ended, and its reference time at full speed."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            runs = [(float(ended), float(time_us)) for ended, time_us in json.loads(self._path.read_bytes())]
            oldest = time.time() - _REMEMBERED_SECONDS
            return [(ended, time_us) for ended, time_us in runs if ended > oldest and time_us > 0]
        return []

    def recall_us(self) -> float | None:
        """Return the best reference time of earlier runs, or the second best among many, or None without any."""
        times_us = sorted(time_us for _, time_us in self._runs())
        if not times_us:
            return None
        return times_us[1] if len(times_us) >= _LEAST_RUNS_TO_SKIP_BEST else times_us[0]

    def keep(self, undisturbed_us: float) -> None:
        """Add this run's reference time at full speed to the file, if that can be written."""
        with contextlib.suppress(UsageError):
            runs = [*self._runs(), (time.time(), undisturbed_us)]
            files.write_text(self._path, json.dumps(runs[-_REMEMBERED_RUNS:]))


class CoreSpeed:
    """A run's growing estimate of how fast an undisturbed core is at its usual clock, and how often it meets one."""

    def __init__(self, saved: SavedSpeeds | None = None) -> None:
        self.calm_share: float | None = None  # of the slices that have met full speed, once there are enough to tell
        self.gaps: list[float] = []  # between the processes of each finished pass
        self._saved = saved
        self._recalled_us = saved.recall_us() if saved else None  # the reference time at full speed in earlier runs
        self._seen_us = 0.0  # the same in this run
        self._usual_cycles_us = 0.0
        self._visits: list[Slice] = []
        self._slices: list[Slice] = []
        self._readings = 0  # that the estimates rest on

    @property
    def is_in_slow_period(self) -> bool:
        """True if this run has yet to come near the speed of earlier ones."""
        return self._recalled_us is not None and self._seen_us > noise.SHARED_CORE_FACTOR * self._recalled_us

    @property
    def slowdown(self) -> float:
        """How many times slower this run has been at its best than earlier ones, or 1 if there were none."""
        return self._seen_us / self._recalled_us if self._recalled_us else 1

    @property
    def undisturbed_us(self) -> float:
        """The reference workload's time at full speed. In a slow period, it is that of earlier runs."""
        return self._recalled_us if self._recalled_us and self.is_in_slow_period else self._seen_us

    @property
    def is_calm(self) -> bool:
        """True if most of the run's slices meet a core at full speed."""
        return (self.calm_share or 0) >= noise.CALM_SHARE

    def is_at_full_speed(self, sample: Slice) -> bool:
        """Return whether the core ran at its full speed during this slice or visit."""
        return is_at_full_speed(self._reference_at_usual_clock(sample), self.undisturbed_us)

    def note_slices(self, slices: Iterable[Slice]) -> None:
        """Add the reference readings of these slices to the estimates."""
        self._slices += slices
        self._update_estimates()

    def note_visit(self, visit: Slice) -> None:
        """Add the reference and clock readings of a visit to the estimates."""
        self._visits.append(visit)
        self._update_estimates()

    def remember(self, only_if_best: bool = False) -> None:
        """Leave this run's full speed for later runs.

        Very short runs pass `only_if_best`, since many of them in one slow period must not displace all others.
        """
        if only_if_best and self._seen_us >= (self._recalled_us or math.inf):
            return
        if self._saved and self._readings >= _LEAST_REMEMBERED_READINGS:
            self._saved.keep(self._seen_us)

    def _reference_at_usual_clock(self, sample: Slice) -> float:
        """Return a sample's reference time, scaled to the usual clock if the clock was higher.

        A passing boost of the clock must not make the usual clock look like a slow period.
        """
        if not sample.cycles_us:
            return sample.reference_us
        return sample.reference_us * max(self._usual_cycles_us / sample.cycles_us, 1)

    def _update_estimates(self) -> None:
        """Estimate the usual clock, the full speed and the calm share anew, if enough readings have been added."""
        readings = len(self._visits) + len(self._slices)
        if readings <= _UPDATE_GROWTH * self._readings:
            return
        self._readings = readings
        # The clock is read beside visits. In slices, wide vector instructions may have lowered it.
        limit_us = noise.SHARED_CORE_FACTOR * full_speed_us([visit.reference_us for visit in self._visits])
        cycles_us = [visit.cycles_us for visit in self._visits if visit.reference_us <= limit_us]
        self._usual_cycles_us = percentile(cycles_us or [0], noise.USUAL_CLOCK_PERCENTILE)
        references_us = [self._reference_at_usual_clock(sample) for sample in self._visits + self._slices]
        self._seen_us = full_speed_us(references_us)
        if len(self._slices) >= noise.LEAST_SLICES_FOR_CALM:
            self.calm_share = statistics.fmean(map(self.is_at_full_speed, self._slices))
