"""The short visits that give a pass its best time.

A visit is worth making only while the core runs at its full speed, which the reference workload shows, and that may be
a tenth of the time. So a worker holds on to the passes of a batch. Whenever the core turns out to be quick, the passes
that have had the fewest such visits get them; while it is slow, other cases are prepared.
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

_PATIENCE_SECONDS = 0.03  # of one request, for a quick core
_TRIES = 3  # for each visit that is wanted; a quick spell may end in the middle of one


@dataclass
class _Visited:
    link: JobWorkers
    side: int
    record: SideRecord
    direction: str
    number: int  # of its slot, or among the held passes
    is_held: bool
    wanted: int  # quick visits in this round
    earlier: int  # visits before this round
    tries: int = 0

    @property
    def one(self) -> PassRecord:
        return self.record.passes[self.direction]

    @property
    def is_there(self) -> bool:
        return self.link.workers[self.side].alive and self.one.is_open


class Visits:
    def __init__(self, pool: Pool, plan: Plan, speed: CoreSpeed) -> None:
        self._clock, self._plan, self._speed = pool.clock, plan, speed
        self._held: list[_Visited] = []

    def add(self, link: JobWorkers, side: int, record: SideRecord) -> None:
        """For the pass that is open, once it has this round's slices. One that cannot be held is visited at once."""
        assert link.direction is not None
        one, slot = record.passes[link.direction], link.slot(side)
        self._speed.note_slices(piece for piece in one.slices if piece.round == one.slices[-1].round)
        best_times = self._plan.best_times
        wanted = best_times and sizing.visits_for(one.cost, self._plan.slices, best_times, self._speed.is_calm)
        if not wanted or record.side.settings.device != "cpu":  # a slice must be long beside the wait for a device
            return
        held = link.ask(side, requests.HoldPass(slot, _peak_bytes(record))) if record.side.is_light else None
        number = slot if held is None else held
        visited = _Visited(link, side, record, link.direction, number, held is not None, wanted, len(one.visits))
        if held is not None:
            self._held.append(visited)
        for _ in range(wanted if held is None else 0):
            self._visit(visited, _PATIENCE_SECONDS, insist=True)

    def while_quick(self) -> None:
        """Costs one request if the core is slow."""
        self._catch_up(0, math.inf)

    def finish(self, at_least_until: float, at_most_until: float) -> None:
        """Waits for quick moments for the passes that lack them, and forgets all.

        A few passes alone could be done within one slow spell, and take that for the machine's full speed.
        """
        self._catch_up(_PATIENCE_SECONDS, at_most_until)
        while self._clock() < at_least_until and (there := [one for one in self._held if one.is_there]):
            for visited in there:
                if self._clock() < at_least_until:
                    self._try(visited, _PATIENCE_SECONDS)
        self._held = []

    def _catch_up(self, patience: float, until: float) -> None:
        queue = [(self._quick(one, 0), place) for place, one in enumerate(self._held) if self._lacks(one)]
        heapq.heapify(queue)
        while queue and self._clock() < until:
            visited = self._held[queue[0][1]]
            if visited.is_there and not self._try(visited, patience) and not patience:
                return
            place = heapq.heappop(queue)[1]
            if self._lacks(visited):
                heapq.heappush(queue, (self._quick(visited, 0), place))

    def _quick(self, visited: _Visited, since: int) -> int:
        return sum(map(self._speed.is_quick, visited.one.visits[since:]))

    def _lacks(self, visited: _Visited) -> bool:
        may_try = visited.is_there and visited.tries < _TRIES * visited.wanted
        return may_try and self._quick(visited, visited.earlier) < visited.wanted

    def _try(self, visited: _Visited, patience: float) -> bool:
        with contextlib.suppress(SideFailed):
            return self._visit(visited, patience)
        return False

    def _visit(self, visited: _Visited, patience: float, insist: bool = False) -> bool:
        """False if the core was slow, and so nothing was timed."""
        one, visited.link.direction = visited.one, visited.direction
        calls, limit_us = sizing.calls_in(sizing.VISIT_SLICE_US, one.cost), full_speed_limit_us(self._speed.quick_us)
        request = requests.Visit(visited.number, visited.is_held, calls, limit_us, patience, insist)
        if (found := visited.link.ask(visited.side, request)) is None:
            return False
        visited.tries += 1
        last = one.slices[-1]
        self._speed.note_visit(visit := found.as_slice(last.process, last.round, calls))
        if found.waiting >= CONTENDED and not visited.record.is_oversubscribed:
            one.disturbances.spoilt_visits += 1
        else:
            one.visits.append(visit)
        return True


def _peak_bytes(record: SideRecord) -> int:
    return sum(one.details.peak_bytes or 0 for one in record.passes.values())
