"""Which of a run's samples can be trusted, and the best times that they give.

A sample is dropped only for a cause that was observed: its threads waited for a core, or its GPU was throttled. Being
slow is no cause by itself, since a call may really be slow at times. The one exception is a call on several threads
that is already known to have run beside other work.

A pass that is left with fewer than two rounds has its time withheld, because a wrong time is worse than none.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmark.analysis import noise
from benchmark.analysis.best import best_time, gap_to_next_processes, noise_factor
from benchmark.analysis.slices import Slice, by_round
from benchmark.base.units import plural
from benchmark.base.vocabulary import Flag, Status
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.speed import CoreSpeed
from benchmark.measure.verbose import explain
from benchmark.process.messages import Failure

WITHHELD = "its time is withheld, since other processes were using the CPU; try again when the machine is idle"
_LEAST_UNDISTURBED_ROUNDS = 2  # of a pass in which any round was disturbed


def usable_slices(record: PassRecord) -> list[Slice]:
    """Return the slices that a best time may come from: the pass's visits, and its undisturbed ordinary slices.

    A very short slice counts only if there are no visits, since the clock's jitter could pass for a best time.
    """
    slices = [piece for piece in record.slices if piece.round not in record.disturbances.contended]
    return record.visits + [piece for piece in slices if piece.time_us >= noise.SHORTEST_SLICE_US or not record.visits]


def processes_at_full_speed(record: PassRecord, speed: CoreSpeed) -> int:
    """Count the processes in which the pass has met a core at full speed."""
    return len({piece.process for piece in usable_slices(record) if speed.is_at_full_speed(piece)})


def missed_full_speed(side: SideRecord, speed: CoreSpeed) -> bool:
    """Return whether a pass of this side has its best time from a core that was far from its full speed."""
    best_times = [record.best for record in side.passes.values() if record.best and record.slices]
    is_far = any(best.reference_us > noise.SHARED_CORE_FACTOR * speed.undisturbed_us for best in best_times)
    return is_far and side.side.settings.device == "cpu"


def rounds_missing(side: SideRecord, record: PassRecord) -> int:
    """Return how many more undisturbed rounds one of a side's passes needs, or else its time is withheld."""
    rounds = {piece.round for piece in record.slices}
    disturbed = rounds & record.disturbances.contended
    if not disturbed or side.is_oversubscribed:
        return 0
    return max(_LEAST_UNDISTURBED_ROUNDS - len(rounds - disturbed), 0)


def drop_throttled(sides: Sequence[SideRecord]) -> None:
    """Drop the rounds in which a GPU was throttled. A pass that has hardly any others keeps them, and is flagged."""
    for side in sides:
        for direction, record in side.passes.items():
            if not (throttled := record.disturbances.throttled):
                continue
            rounds = {piece.round for piece in record.slices}
            cause = f"The GPU was throttled in {len(rounds & throttled)} of {plural(len(rounds), 'round')}."
            if len(rounds - throttled) < 2:
                side.note(Flag.THROTTLED)
                explain(side.side, direction, f"{cause} Too few others are left, so all are kept, and flagged.")
                continue
            explain(side.side, direction, f"{cause} Those are dropped.")
            record.slices = [piece for piece in record.slices if piece.round not in throttled]
            record.profile.op_us = {
                number: time_us for number, time_us in record.profile.op_us.items() if number not in throttled
            }
            record.singles_us = []  # nothing tells which of these were throttled


def drop_disturbed(sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    """Drop what was timed while threads waited for a core. First tell `speed` how far each pass's processes differ."""
    for side in sides:
        for direction, record in side.passes.items():
            gap = gap_to_next_processes(usable_slices(record), speed.undisturbed_us)
            if gap is not None:
                speed.gaps.append(gap)
            if record.slices:
                _drop_disturbed_rounds(side, direction)


def find_best_times(sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    """Give each pass its best time, with an interval from what the run knows of the machine so far."""
    factor = noise_factor(speed.gaps, speed.calm_share)
    for side in sides:
        for record in side.passes.values():
            if record.slices:
                undisturbed_us = speed.undisturbed_us or record.slices[0].reference_us
                work = record.details.work
                streams = bool(work and (work.bytes_moved or 0) > noise.STREAMING_BYTES)
                record.best = best_time(usable_slices(record), undisturbed_us, factor, streams)
        side.flags = [flag for flag in side.flags if flag != Flag.SLOW_SPELL]
        if speed.is_in_slow_period and missed_full_speed(side, speed):
            side.note(Flag.SLOW_SPELL)


def _drop_disturbed_rounds(side: SideRecord, direction: str) -> None:
    """Drop a pass's rounds that other work has disturbed, or withhold its time if fewer than two would be left."""
    record = side.passes[direction]
    disturbances = record.disturbances
    rounds = {piece.round for piece in record.slices}
    visits = len(record.visits) + disturbances.dropped_visits
    is_busy = (
        len(disturbances.contended) > noise.BUSY_SHARE * len(rounds)
        or disturbances.dropped_visits > noise.BUSY_SHARE * visits
    )
    if side.is_oversubscribed:  # the waiting is what the user asked to see
        disturbances.contended.clear()
    elif is_busy and side.side.settings.threads != 1:
        disturbances.contended |= _far_slower_rounds(record)

    disturbed = rounds & disturbances.contended
    cause = (
        f"Other processes were using the CPU in {len(disturbed)} of {plural(len(rounds), 'round')}"
        f" and {disturbances.dropped_visits} of {plural(visits, 'visit')}."
    )
    if rounds_missing(side, record):
        explain(side.side, direction, f"{cause} Too few rounds are left, so its time is withheld.")
        _withhold_time(record)
        is_busy = True
    else:
        if disturbed or disturbances.dropped_visits:
            explain(side.side, direction, f"{cause} Those are dropped.")
        record.slices = [piece for piece in record.slices if piece.round not in disturbed]
        undisturbed = [piece for piece in record.returned if piece.round not in disturbances.contended]
        record.returned = undisturbed or record.returned
    if is_busy:
        side.note(Flag.BUSY)
    if is_busy and not side.is_oversubscribed:  # nothing tells which of these were disturbed
        record.singles_us = []
        record.first_us = {}
        record.cpu.cores = []


def _far_slower_rounds(record: PassRecord) -> set[int]:
    """Return the rounds that took far longer than the fastest.

    Threads that share a core can slow a round without any of them being seen to wait.
    """
    medians_us = {number: statistics.median(times) for number, times in by_round(record.slices).items()}
    limit_us = noise.DISTURBED_ROUND_FACTOR * min(medians_us.values())
    return {number for number, median_us in medians_us.items() if median_us > limit_us}


def _withhold_time(record: PassRecord) -> None:
    """Drop all of a pass's timed samples, and give that as the reason why it has no time."""
    record.slices = []
    record.visits = []
    record.returned = []
    record.profile.op_us = {}
    record.profile.shares = []
    record.disturbances.is_withheld = True
    record.failure = record.failure or Failure(Status.SKIPPED, WITHHELD)
