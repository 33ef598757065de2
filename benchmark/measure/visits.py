"""The short visits that give a pass its best time.

A visit is worth making only while the core runs at its full speed, which the reference workload shows, and that may be
a tenth of the time. So a worker holds on to the passes of a batch. Whenever the core turns out to be at full speed, the
passes that have had the fewest such visits get them; while it is slow, other cases are prepared:

    core      slow ......................  full speed ...........  slow ......  full speed ...
    worker    round of a    round of b     visit a  b  a  b  a     round of c   visit c  c  b
"""

from __future__ import annotations

import contextlib
import heapq
import math
from dataclasses import dataclass

from benchmark.analysis.best import full_speed_limit_us
from benchmark.analysis.noise import CONTENDED
from benchmark.measure import sizing
from benchmark.measure.job_workers import JobWorkers, SideFailed
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.speed import CoreSpeed
from benchmark.process import requests
from benchmark.process.pool import Pool

_PATIENCE_SECONDS = 0.03  # that one request waits for a core at full speed
_TRIES = 3  # for each visit that is wanted; the core may slow down in the middle of one


@dataclass
class _VisitedPass:
    """One pass of one side, with the visits that it is to get in the current round."""

    workers: JobWorkers
    side: int
    direction: str
    number: int  # among the worker's held passes if it `is_held`, and else of its slot
    is_held: bool
    wanted: int  # visits at full speed in this round
    earlier: int  # visits before this round
    tries: int = 0

    @property
    def record(self) -> PassRecord:
        return self.workers.records[self.side].passes[self.direction]

    @property
    def can_be_visited(self) -> bool:
        """True if the pass's worker is still alive, and the pass has not failed."""
        return self.workers.by_side[self.side].alive and self.record.is_open


class Visits:
    """Keeps the passes of the current round that workers hold, and visits them at moments of full speed."""

    def __init__(self, pool: Pool, plan: Plan, speed: CoreSpeed) -> None:
        self._clock = pool.clock
        self._plan = plan
        self._speed = speed
        self._held: list[_VisitedPass] = []

    def add(self, workers: JobWorkers, side: int) -> None:
        """Have a worker hold the side's open pass, which has just had this round's slices, for later visits.

        A pass that cannot be held is visited at once, whatever the core's speed.
        """
        assert workers.direction is not None
        side_record, record = workers.records[side], workers.pass_of(side)
        self._speed.note_slices(piece for piece in record.slices if piece.round == record.slices[-1].round)
        # On an accelerator, a slice must be long beside the wait for the device, so there are no visits.
        if not self._plan.best_times or side_record.side.settings.device != "cpu":
            return
        wanted = sizing.visits_for(record.cost, self._plan.slices, self._plan.best_times, self._speed.is_calm)
        if not wanted:
            return
        slot = workers.slot(side)
        held_number = None
        if side_record.side.is_light:
            held_number = workers.request(side, requests.HoldPass(slot, _peak_bytes(side_record)))
        if held_number is not None:
            held = _VisitedPass(workers, side, workers.direction, held_number, True, wanted, len(record.visits))
            self._held.append(held)
            return
        visited = _VisitedPass(workers, side, workers.direction, slot, False, wanted, len(record.visits))
        for _ in range(wanted):
            self._visit(visited, _PATIENCE_SECONDS, insist=True)

    def while_at_full_speed(self) -> None:
        """Make the visits that are lacking, for as long as the core is at full speed. A slow one costs one request."""
        self._catch_up(0, math.inf)

    def finish(self, at_least_until: float, at_most_until: float) -> None:
        """Wait for moments of full speed for the passes that lack visits, and then forget all passes.

        Visits go on until `at_least_until` in any case. A few passes alone could be done within one slow period, and
        take that for the machine's full speed.
        """
        self._catch_up(_PATIENCE_SECONDS, at_most_until)
        while self._clock() < at_least_until and (passes := [held for held in self._held if held.can_be_visited]):
            for visited in passes:
                # The visit before may have ended the worker.
                if visited.can_be_visited and self._clock() < at_least_until:
                    self._try_visit(visited, _PATIENCE_SECONDS)
        self._held = []

    def _catch_up(self, patience: float, until: float) -> None:
        """Visit the passes that lack visits, always the one that has the fewest, until the clock reads `until`.

        Each visit waits `patience` seconds for full speed. Without any patience, a slow core ends the visits.
        """
        queue = [
            (self._visits_at_full_speed(held), place)
            for place, held in enumerate(self._held)
            if self._lacks_visits(held)
        ]
        heapq.heapify(queue)
        while queue and self._clock() < until:
            _, place = heapq.heappop(queue)
            visited = self._held[place]
            if visited.can_be_visited and not self._try_visit(visited, patience) and not patience:
                return
            if self._lacks_visits(visited):
                heapq.heappush(queue, (self._visits_at_full_speed(visited), place))

    def _visits_at_full_speed(self, visited: _VisitedPass, since: int = 0) -> int:
        """Count the pass's visits that met a core at full speed, from the one numbered `since` on."""
        return sum(map(self._speed.is_at_full_speed, visited.record.visits[since:]))

    def _lacks_visits(self, visited: _VisitedPass) -> bool:
        """Return whether the pass has had too few visits at full speed in this round, and may try again."""
        may_try = visited.can_be_visited and visited.tries < _TRIES * visited.wanted
        return may_try and self._visits_at_full_speed(visited, visited.earlier) < visited.wanted

    def _try_visit(self, visited: _VisitedPass, patience: float) -> bool:
        """Visit a held pass, and return whether it was timed. Its failure is recorded, and starts no round again."""
        with contextlib.suppress(SideFailed):
            return self._visit(visited, patience)
        return False

    def _visit(self, visited: _VisitedPass, patience: float, insist: bool = False) -> bool:
        """Wait up to `patience` seconds for full speed, and visit the pass. Return whether it was timed.

        If the core stays slow, it is timed only with `insist`.
        """
        record, workers = visited.record, visited.workers
        workers.direction = visited.direction
        calls = sizing.calls_in(sizing.VISIT_SLICE_US, record.cost)
        limit_us = full_speed_limit_us(self._speed.undisturbed_us)
        request = requests.Visit(visited.number, visited.is_held, calls, limit_us, patience, insist)
        if (timing := workers.request(visited.side, request)) is None:
            return False
        visited.tries += 1
        last_slice = record.slices[-1]
        visit = timing.as_slice(last_slice.process, last_slice.round, calls)
        self._speed.note_visit(visit)
        if timing.waiting >= CONTENDED and not workers.records[visited.side].is_oversubscribed:
            record.disturbances.dropped_visits += 1
        else:
            record.visits.append(visit)
        return True


def _peak_bytes(side: SideRecord) -> int:
    """Return roughly what a held pass keeps beyond its inputs: what a call of each of the side's passes allocates."""
    return sum(record.details.peak_bytes or 0 for record in side.passes.values())
