"""One round of one job: its sides take turns, in random order, in short slices."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import replace

from benchmark.analysis.noise import CONTENDED
from benchmark.analysis.slices import Slice, round_medians
from benchmark.measure import conditions, round_checks, sizing
from benchmark.measure.job_workers import SideFailed
from benchmark.measure.jobs import CallCost, Check, Measurement, OutOfTime, PassRecord
from benchmark.measure.plan import Plan
from benchmark.measure.visits import Visits
from benchmark.process.messages import SliceOrder, Timing
from benchmark.process.pool import Pool

_FAULT_US = 1.0  # about the least that a page fault costs
_ATTEMPTS = 2  # at a disturbed round, beyond the first. Sides in pairs suffer alike, so only a lone one tries again.
# glibc cannot reuse an aligned block until the slivers around it are free, so a heap can grow for a dozen calls.
_SETTLING_ATTEMPTS, _SETTLING_SECONDS = 16, 2
_RETURNING_ROUNDS = 2  # in which a lone side is also timed while glibc returns its memory
_SPOILING = 3  # a round's median is spoilt once one slice in so many has waited for a core
_LAPS = 2
_SLOW_FIRST_US = 50_000


def run_round(pool: Pool, measurement: Measurement, plan: Plan, order: random.Random, visits: Visits) -> None:
    while True:
        with contextlib.suppress(SideFailed):
            _Round(pool, measurement, plan, order).run(visits)
            measurement.rounds += 1
            return


class _Round:
    def __init__(self, pool: Pool, measurement: Measurement, plan: Plan, order: random.Random) -> None:
        self.clock, self.measurement, self.plan, self.order = pool.clock, measurement, plan, order
        self.number, self.records, self.layout = measurement.rounds, measurement.sides, pool.layout
        self.sides = [n for n, record in enumerate(self.records) if any(map(self._is_due, record.passes.values()))]
        self.link = plan.workers_for(pool, measurement, self._shuffled(self.sides))
        self._pass = self.link.pass_of
        is_on_cpu = all(record.side.settings.device == "cpu" for record in self.records)
        measurement.shares_process = is_on_cpu and len(set(self.link.workers.values())) == 1 < len(self.sides)
        self.slices = plan.slices.paired() if measurement.shares_process else plan.slices

    def run(self, visits: Visits) -> None:
        try:
            for side in self._shuffled(self.sides):
                self.link.prepare(side)
            for direction in self.records[0].passes:
                self.link.direction = direction
                for side in self._run_pass([side for side in self.sides if self._is_due(self._pass(side))]):
                    if self.records[side].side.subject.repeat:
                        visits.add(self.link, side, self.records[side])
            self.link.direction = None  # a failure from here on is one of every pass
            for side in self.sides:
                round_checks.note_flags(self.link, side)
        except (SideFailed, OutOfTime):
            self.link.release()
            raise
        self.link.release()

    def _is_due(self, record: PassRecord) -> bool:
        return record.is_open and not (record.slices and record.slices[-1].round == self.number)

    def _cost(self, side: int) -> CallCost:
        return self._pass(side).cost

    def _shuffled(self, sides: Sequence[int]) -> list[int]:
        return self.order.sample(sides, len(sides))

    def _run_pass(self, sides: list[int]) -> list[int]:
        """Returns the sides that have the pass."""
        sides = sorted(side for side in self._shuffled(sides) if self._open(side))
        if not sides:
            return []
        compares = self.measurement.job.check == Check.FIRST_SIDE and sides[0] == 0
        repeats = all(record.side.subject.repeat for record in self.records)
        is_guarded = repeats and self.link.is_guarded and len(sides) > 1
        if compares and is_guarded and self.number == self.plan.stage == 0:
            round_checks.compare_with_first(self.link, sides)
        if repeats:
            if self.plan.conditions:
                conditions.examine(self.link, sides, self.plan.conditions, self.plan.slices)
            self._sample(sides, is_guarded)
            for side, probe in itertools.product(sides, self.plan.probes):
                probe.take(self.link, side, self.plan.slices, self.number)
            self._sample_returning(sides)
            if is_guarded and self.number == 0:
                round_checks.measure_peaks(self.link, sides)
        else:  # the first call is spent; each of the others is new to this process
            turns = [self._one_lap(side) for side in self._shuffled(sides)]
            self._keep(turns, self.link.time(turns))
        if self.measurement.job.check == Check.FLOAT64:
            round_checks.check_accuracy(self.link, sides)
        elif compares and (self.number == 0 or (is_guarded and self._changes_values(sides))):
            round_checks.compare_with_first(self.link, sides, after_change=is_guarded)
        return sides

    def _one_lap(self, side: int) -> SliceOrder:
        """A side that repeats makes the same calls, once it has seen them all."""
        step = self._cost(side).step
        return SliceOrder(side, max(step - 1, 1), _LAPS * step if self.records[side].side.subject.repeat else 0)

    def _open(self, side: int) -> bool:
        opened, record = self.link.open(side), self._pass(side)
        if opened is None:
            record.closed = True
            return False
        self.records[side].facts = opened.facts
        record.first_us.setdefault(self.number, opened.first_us)
        record.compiled = record.compiled or opened.compiled
        cost = record.cost
        cost.step, cost.most_calls, cost.untimed_us = opened.step, opened.most_calls, opened.untimed_us
        cost.wait_us = opened.wait_us
        return True

    # Slices

    def _sample(self, sides: list[int], is_guarded: bool) -> None:
        self.link.warm_up_gpu(sides)
        for side in self._shuffled(sides):
            if self._warm_up(side, alone=len(sides) == 1):
                return
        sizes = sizing.slice_sizes([*map(self._cost, sides)], self.slices, self.plan.rounds, self.number)
        untimed = [max(self._untimed(side, sides), self._least_untimed(side)) for side in sides]
        turns = [
            SliceOrder(sides[index], calls[index], untimed[index])
            for calls in zip(*sizes, strict=False)
            for index in self._shuffled(range(len(sides)))
        ]
        timings = self._time_across_change(turns, sides) if is_guarded else self.link.time(turns)
        deadline = self.clock() + _SETTLING_SECONDS
        may_repeat = self.slices.runs is None or all(
            0 < self._cost(side).cost_us < self.slices.slow_us for side in sides
        )
        for attempt in range(_SETTLING_ATTEMPTS if may_repeat else 0):
            is_early = attempt < _ATTEMPTS
            is_growing = self._heap_grew(turns, timings) and (is_early or self.clock() < deadline)
            if not is_growing and not (is_early and len(sides) == 1 and timings[0].waiting >= CONTENDED):
                break
            timings = self.link.time(turns)
        self._keep(turns, timings)

    def _changes_values(self, sides: list[int]) -> bool:
        """That takes two more calls of each side, and sides apart send their outputs through a pipe."""
        is_cheap = self.measurement.shares_process and all(self._cost(n).cost_us < self.slices.slow_us for n in sides)
        return (is_cheap and self.plan.rounds.enough_seconds == math.inf) or self.number < round_checks.LEAST_REACTIONS

    def _time_across_change(self, turns: list[SliceOrder], sides: list[int]) -> list[Timing]:
        if not self._changes_values(sides):
            return self.link.time(turns)
        half = len(turns) // len(sides) // 2 * len(sides)
        timings = self.link.time(turns[:half])
        for side, reaction in self.link.change_values(self._shuffled(sides), self.number + 1).items():
            self._pass(side).checks.reactions[self.number] = reaction
        return timings + self.link.time(turns[half:])

    def _warm_up(self, side: int, alone: bool) -> bool:
        """Return true if the calibration has turned out to be this round's only slice."""
        record, cost, slices = self._pass(side), self._cost(side), self.plan.slices
        made: list[tuple[SliceOrder, Timing]] = []

        def time_us(calls: int) -> float:
            made.append((turn := SliceOrder(side, calls), self.link.time([turn])[0]))
            return made[-1][1].time_us

        if slices.warmup is not None and slices.warmup > 1:  # the first call counts as one
            cost.call_us = time_us(slices.warmup - 1) / (slices.warmup - 1)
        # A few calls after a sleep take several times as long as in a steady loop, and would misjudge a quick call.
        is_rough = not record.slices and (cost.call_us or record.first_us[self.number]) < _SLOW_FIRST_US
        is_unknown = cost.call_us is None and None in (slices.warmup, slices.runs)
        if (is_rough and cost.cost_us < slices.slow_us) or is_unknown:
            cost.call_us = sizing.calibrate(time_us, cost, slices)
            turn, timing = made[-1]
            is_slice = alone and slices.runs is None and timing.time_us >= slices.round_us
            if is_slice and timing.waiting < CONTENDED and not self._heap_grew([turn], [timing]):
                self._keep([turn], [timing])
                return True
        elif slices.warmup is None and cost.call_us is not None and cost.cost_us < slices.slow_us:
            time_us(sizing.calls_in(slices.slice_us, replace(cost, stretch=1)))
        return False

    def _untimed(self, side: int, sides: list[int]) -> int:
        """Return the calls that bring a side's code and data back into the caches after another side's turn."""
        cost, workers = self._cost(side), self.link.workers
        if len(sides) == 1 or self.records[side].side.settings.cache == "cold" or cost.untimed_us:
            return 0
        if any(workers[other] is not workers[side] for other in sides):
            return sizing.waking_calls(cost)
        is_alike = len({facts.resolved for other in sides if (facts := self.records[other].facts)}) == 1
        is_slow = all(self._cost(other).cost_us > self.slices.slice_us for other in sides)
        return 0 if is_alike and is_slow else cost.step

    def _least_untimed(self, side: int) -> int:
        cost, slices = self._cost(side), self.plan.slices
        least = min(slices.untimed_calls, int(slices.round_us / (cost.cost_us or 1)))
        return max(least, sizing.untimed_before_few(cost, slices))

    def _heap_grew(self, turns: Sequence[SliceOrder], timings: Sequence[Timing]) -> bool:
        """Return whether the heap was still growing. A program takes those page faults once, not in each call."""
        grew: dict[int, list[bool]] = {}
        for turn, timing in zip(turns, timings, strict=True):
            spent_us = timing.time_us + turn.calls * self._cost(turn.slot).untimed_us
            grew.setdefault(turn.slot, []).append(timing.growth_faults * _FAULT_US > spent_us / 20)
        return any(sum(slices) * 3 >= len(slices) for slices in grew.values())

    def _as_slice(self, turn: SliceOrder, timing: Timing) -> Slice:
        process = self.measurement.process_of(self.number, self.plan.rounds)
        return timing.as_slice(
            self.layout if self.measurement.job.has_two_interpreters else process, self.number, turn.calls
        )

    def _keep(self, turns: Sequence[SliceOrder], timings: Sequence[Timing]) -> None:
        self.link.watch_gpu(sorted({turn.slot for turn in turns}), self.number)
        for turn, timing in zip(turns, timings, strict=True):
            self._pass(turn.slot).slices.append(self._as_slice(turn, timing))
        for side in {turn.slot for turn in turns}:
            record = self._pass(side)
            waited = [one.waiting >= CONTENDED for turn, one in zip(turns, timings, strict=True) if turn.slot == side]
            if _SPOILING * sum(waited) > len(waited):
                record.disturbances.contended.add(self.number)
            record.cost.call_us = min(round_medians(record.slices))  # a disturbed round must not shrink the next

    def _sample_returning(self, sides: list[int]) -> None:
        """Time the sides in the second state of glibc's heap, where that could change an interval or a verdict."""
        if not (self.plan.conditions and self.plan.conditions.returned_memory):
            return
        widens_interval = self.plan.best_times is not None and self.number < _RETURNING_ROUNDS
        if widens_interval or not conditions.allocate_alike([*map(self._pass, sides)]):
            turns = conditions.returning_turns(self.link, self._shuffled(sides), self.slices)
            for turn, timing in zip(turns, self.link.time(turns), strict=True):
                self._pass(turn.slot).returned.append(self._as_slice(turn, timing))
