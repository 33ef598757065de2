"""Which of a run's samples can be trusted: how fast the machine can go, and what other work has spoilt."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from itertools import filterfalse

from benchmark.core import best, ceiling
from benchmark.core.best import FAR, Best, Reading, Visit, best_of, gap_of, is_quick, noise_of
from benchmark.core.matching import STREAMING_BYTES
from benchmark.core.messages import Failure, Visited
from benchmark.core.pairs import by_round, round_medians
from benchmark.core.vocabulary import Flag, Status
from benchmark.execute.jobs import PassRecord, SideRecord, Slice

_SHORTEST_US = 30  # in a shorter slice, the clock's own jitter could pass for a best time
_GROWN = 1.05  # times as many readings, and they are summed up again
_CALM, _LEAST_SLICES = 0.6, 300  # of a run's slices that have met a core at full speed
_WORKING = 0.8  # of a core; a call that keeps less busy is waiting, and no clock shortens that
_BUSY = 0.25  # of a pass's rounds, or of its visits; a few meet other work on any machine
_SPOILT = 2  # times the quickest round's time, which is more than a core's two speeds explain


class Speed:
    """An undisturbed core at its usual clock, as far as this run has seen one."""

    def __init__(self) -> None:
        self.quick_us = 0.0  # the reference workload's time on it
        self.calm_share: float | None = None  # of the slices that have met it, once there are enough to tell
        self.gaps: list[float] = []  # between the processes of each finished pass
        self._visits, self._slices = list[Reading](), list[Reading]()
        self._cycles_us, self._ceiling, self._counted = 0.0, ceiling.Ceiling(), 0

    def note(self, samples: Iterable[Slice | Visited]) -> None:
        for one in samples:
            (self._slices if isinstance(one, Slice) else self._visits).append(Reading(one.reference_us, one.cycles_us))
        if (count := len(self._visits) + len(self._slices)) > _GROWN * self._counted:
            cycles_us, self._counted = best.undisturbed_cycles_us(self._visits), count
            self.quick_us, self._cycles_us = best.usual_speed(cycles_us, self._visits + self._slices)
            self._ceiling.learn(cycles_us)
            if len(self._slices) >= _LEAST_SLICES:
                self.calm_share = statistics.fmean(map(self.is_quick, self._slices))

    @property
    def is_calm(self) -> bool:
        return (self.calm_share or 0) >= _CALM

    def is_quick(self, sample: Visit | Reading) -> bool:
        return is_quick(sample.reference_us * best.boost(sample.cycles_us, self._cycles_us), self.quick_us)

    def quiet_processes(self, record: PassRecord) -> int:
        """Those in which the pass has met an undisturbed core."""
        return len({visit.process for visit in _usable(record) if self.is_quick(visit)})

    def was_unlucky(self, sides: Sequence[SideRecord]) -> bool:
        """A pass of these has a best time from a core that was far from its full speed."""
        passes = [one for side in sides if side.side.settings.device == "cpu" for one in side.passes.values()]
        least_us = (min(visit.reference_us for visit in self.samples(one)) for one in passes if one.best and one.slices)
        return any(reference_us > FAR * self.quick_us for reference_us in least_us)

    def samples(self, record: PassRecord) -> list[Visit]:
        """At the usual clock."""
        return [visit.at_clock(self._cycles_us) for visit in _usable(record)]

    def at_ceiling(self, found: Best, record: PassRecord) -> Best:
        """If the clock has one, and the pass is seen to follow the clock."""
        visits = _usable(record) if record.visits else []
        quick, disturbed = [*filter(self.is_quick, visits)], [*filterfalse(self.is_quick, visits)]
        if not (self._ceiling.us and found.us and ceiling.follows_clock(quick, disturbed)):
            return found
        seen_us = min(visit.best_us for visit in visits)
        return ceiling.at_ceiling(found, self._ceiling.us, self._cycles_us, seen_us)


def _usable(record: PassRecord) -> list[Visit]:
    """Its visits, and the slices that can stand for one."""
    slices = [piece for piece in record.slices if piece.round not in record.contended]
    usable = [piece for piece in slices if piece.time_us >= _SHORTEST_US or not record.visits]
    return record.visits + [
        Visit(one.process, one.call_us, one.call_us, one.reference_us, one.cycles_us) for one in usable
    ]


def _is_the_cores_work(side: SideRecord, record: PassRecord) -> bool:
    """The call does not wait, and its data fits the caches, which run at the core's clock as the memory does not."""
    work, cache_bytes = record.details.work, side.environment.get("cache_bytes") or 2 * STREAMING_BYTES
    size = max(work.bytes_moved if work else 0, record.details.peak_bytes or 0)
    return size <= cache_bytes / 2 and min(record.cores, default=1) >= _WORKING


def drop_throttled(sides: Sequence[SideRecord]) -> None:
    """A pass that has hardly any other rounds keeps them, and is flagged."""
    for side in sides:
        for record in (record for record in side.passes.values() if record.throttled):
            if len({piece.round for piece in record.slices} - record.throttled) < 2:
                side.note(Flag.THROTTLED)
                continue
            record.slices = [piece for piece in record.slices if piece.round not in record.throttled]
            record.op_us = {number: time for number, time in record.op_us.items() if number not in record.throttled}
            record.singles_us = []  # nothing tells which of these were spoilt


def conclude(sides: Sequence[SideRecord], speed: Speed) -> None:
    """Drops what was timed while threads waited for a core, and finds the best times in the rest."""
    gaps = (gap_of(speed.samples(record), speed.quick_us) for side in sides for record in side.passes.values())
    speed.gaps += [gap for gap in gaps if gap is not None]
    for side in sides:
        _drop_spoilt(side)
    find_best_times(sides, speed)


def find_best_times(sides: Sequence[SideRecord], speed: Speed) -> None:
    """By what the run knows of the machine so far."""
    noise = noise_of(speed.gaps, speed.calm_share)
    for side in sides:
        for record in (record for record in side.passes.values() if record.slices):
            quick_us, work = speed.quick_us or record.slices[0].reference_us, record.details.work
            streams = bool(work and (work.bytes_moved or 0) > STREAMING_BYTES)
            typical_us = statistics.median(round_medians(record.slices))
            found = best_of(speed.samples(record), quick_us, noise, typical_us, streams)
            record.best = speed.at_ceiling(found, record) if _is_the_cores_work(side, record) else found


def _spoilt_unseen(record: PassRecord) -> set[int]:
    """Threads that share a core can slow a round without any of them being seen to wait."""
    times = {number: statistics.median(times) for number, times in by_round(record.slices).items()}
    return {number for number, time in times.items() if time > _SPOILT * min(times.values())}


def _drop_spoilt(side: SideRecord) -> None:
    for record in (record for record in side.passes.values() if record.slices):
        rounds = {piece.round for piece in record.slices}
        visits = len(record.visits) + record.spoilt_visits
        is_busy = len(record.contended) > _BUSY * len(rounds) or record.spoilt_visits > _BUSY * visits
        if side.is_oversubscribed:  # the waiting is what the user asked to see
            record.contended.clear()
        elif is_busy and side.side.settings.threads != 1:
            record.contended |= _spoilt_unseen(record)
        if len(rounds - record.contended) < min(len(rounds), 2):
            record.slices, record.op_us, record.op_shares, record.faults = [], {}, [], []
            record.is_withheld = is_busy = True
            record.failure = record.failure or Failure(Status.SKIPPED, "withheld, since other work held the cores")
        else:
            record.slices = [piece for piece in record.slices if piece.round not in record.contended]
        if is_busy:
            side.flags.append(Flag.BUSY)
        if is_busy and not side.is_oversubscribed:  # nothing tells which of these were spoilt
            record.singles_us, record.first_us, record.cores = [], {}, []
