"""Which of a run's samples can be trusted, and the best times that they give."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmark.analysis import noise
from benchmark.analysis.best import best_time, gap_to_next_processes, noise_factor
from benchmark.analysis.slices import Slice, by_round
from benchmark.base.vocabulary import Flag, Status
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.speed import CoreSpeed
from benchmark.process.messages import Failure

WITHHELD = "withheld, since other work held the cores"


def usable_slices(record: PassRecord) -> list[Slice]:
    """Return the pass's visits, and the slices that can stand for one."""
    slices = [piece for piece in record.slices if piece.round not in record.disturbances.contended]
    return record.visits + [piece for piece in slices if piece.time_us >= noise.SHORTEST_SLICE_US or not record.visits]


def quiet_processes(record: PassRecord, speed: CoreSpeed) -> int:
    """Count the processes in which the pass has met an undisturbed core."""
    return len({piece.process for piece in usable_slices(record) if speed.is_quick(piece)})


def was_unlucky(side: SideRecord, speed: CoreSpeed) -> bool:
    """Return whether a pass of this side has its best time from a core that was far from its full speed."""
    bests = [record.best for record in side.passes.values() if record.best and record.slices]
    is_far = any(best.reference_us > noise.SHARED_CORE_FACTOR * speed.quick_us for best in bests)
    return is_far and side.side.settings.device == "cpu"


def drop_throttled(sides: Sequence[SideRecord]) -> None:
    """Drop the rounds in which a GPU was throttled. A pass that has hardly any others keeps them, and is flagged."""
    for side in sides:
        for record in side.passes.values():
            if not (throttled := record.disturbances.throttled):
                continue
            if len({piece.round for piece in record.slices} - throttled) < 2:
                side.note(Flag.THROTTLED)
                continue
            record.slices = [piece for piece in record.slices if piece.round not in throttled]
            record.profile.op_us = {
                number: time for number, time in record.profile.op_us.items() if number not in throttled
            }
            record.singles_us = []  # nothing tells which of these were spoilt


def conclude(sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    """Drop what was timed while threads waited for a core, and find the best times in the rest."""
    gaps = (
        gap_to_next_processes(usable_slices(record), speed.quick_us)
        for side in sides
        for record in side.passes.values()
    )
    speed.gaps += [gap for gap in gaps if gap is not None]
    for side in sides:
        for record in (record for record in side.passes.values() if record.slices):
            _drop_spoilt(side, record)
    find_best_times(sides, speed)


def find_best_times(sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    """Give each pass its best time, with an interval from what the run knows of the machine so far."""
    factor = noise_factor(speed.gaps, speed.calm_share)
    for side in sides:
        for record in (record for record in side.passes.values() if record.slices):
            quick_us, work = speed.quick_us or record.slices[0].reference_us, record.details.work
            streams = bool(work and (work.bytes_moved or 0) > noise.STREAMING_BYTES)
            record.best = best_time(usable_slices(record), quick_us, factor, streams)
        side.flags = [flag for flag in side.flags if flag != Flag.SLOW_SPELL]
        if speed.is_in_slow_spell and was_unlucky(side, speed):
            side.note(Flag.SLOW_SPELL)


def _spoilt_unseen(record: PassRecord) -> set[int]:
    """Threads that share a core can slow a round without any of them being seen to wait."""
    times = {number: statistics.median(times) for number, times in by_round(record.slices).items()}
    return {number for number, time in times.items() if time > noise.SPOILT_ROUND_FACTOR * min(times.values())}


def _drop_spoilt(side: SideRecord, record: PassRecord) -> None:
    rounds, found = {piece.round for piece in record.slices}, record.disturbances
    visits = len(record.visits) + found.spoilt_visits
    is_busy = len(found.contended) > noise.BUSY_SHARE * len(rounds) or found.spoilt_visits > noise.BUSY_SHARE * visits
    if side.is_oversubscribed:  # the waiting is what the user asked to see
        found.contended.clear()
    elif is_busy and side.side.settings.threads != 1:
        found.contended |= _spoilt_unseen(record)
    if len(rounds - found.contended) < min(len(rounds), 2):
        record.slices, record.visits, record.returned, record.profile.op_us, record.profile.shares = [], [], [], {}, []
        found.is_withheld = is_busy = True
        record.failure = record.failure or Failure(Status.SKIPPED, WITHHELD)
    else:
        record.slices = [piece for piece in record.slices if piece.round not in found.contended]
        record.returned = [piece for piece in record.returned if piece.round not in found.contended] or record.returned
    if is_busy:
        side.note(Flag.BUSY)
    if is_busy and not side.is_oversubscribed:  # nothing tells which of these were spoilt
        record.singles_us, record.first_us, record.cpu.cores = [], {}, []
