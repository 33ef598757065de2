"""One round of one job: its sides take turns, in random order, in short slices."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Sequence

from benchmark.core import requests
from benchmark.core.messages import CONTENDED, Timing, Turn
from benchmark.core.pairs import round_medians
from benchmark.execute import guards, profiles, round_checks, sizing
from benchmark.execute.job_workers import JobWorkers, SideFailed
from benchmark.execute.jobs import Check, Measurement, OutOfTime, PassRecord, Plan, Slice
from benchmark.execute.pool import Pool
from benchmark.execute.visits import Visits

FAULT_US = 1.0  # roughly what a page fault costs
_ATTEMPTS = 2  # at a disturbed round, beyond the first. Sides in pairs suffer alike, so only a lone one tries again.
# glibc cannot reuse an aligned block until the slivers around it are free, so a heap can grow for a dozen calls.
_SETTLING_ATTEMPTS, _SETTLING_SECONDS = 16, 2
_SINGLES_A_ROUND = 25
_WAKING_US = 300  # of untimed calls after a process has slept, while its threads find their cores and caches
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
        self.link = JobWorkers(pool, measurement, plan, self._shuffled(self.sides))
        self._pass = self.link.pass_of
        is_on_cpu = all(record.side.settings.device == "cpu" for record in self.records)
        measurement.shares_process = is_on_cpu and len(set(self.link.workers.values())) == 1 < len(self.sides)
        self.turn_plan = plan.paired() if measurement.shares_process else plan  # sizes the slices

    def run(self, visits: Visits) -> None:
        try:
            for side in self._shuffled(self.sides):
                self.link.prepare(side)
            for direction in self.records[0].passes:
                self.link.direction = direction
                for side in self._run_pass([side for side in self.sides if self._is_due(self._pass(side))]):
                    if self.records[side].side.subject.repeat:
                        visits.add(self.link, side, self.records[side])
            for side in self.sides:
                round_checks.note_flags(self.link, side)
        except (SideFailed, OutOfTime):
            self.link.release()
            raise
        self.link.release()

    def _is_due(self, record: PassRecord) -> bool:
        return record.is_open and not (record.slices and record.slices[-1].round == self.number)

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
            self._sample(sides, is_guarded)
            for side in sides:
                self._look_closer(side)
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

    def _one_lap(self, side: int) -> Turn:
        """A side that repeats makes the same calls, once it has seen them all."""
        step = self._pass(side).step
        return Turn(side, max(step - 1, 1), _LAPS * step if self.records[side].side.subject.repeat else 0)

    def _open(self, side: int) -> bool:
        opened, record = self.link.open(side), self._pass(side)
        if opened is None:
            record.closed = True
            return False
        self.records[side].facts = opened.facts
        record.first_us.setdefault(self.number, opened.first_us)
        record.compiled = record.compiled or opened.compiled
        record.step, record.most_calls, record.untimed_us = opened.step, opened.most_calls, opened.untimed_us
        return True

    # Slices

    def _sample(self, sides: list[int], is_guarded: bool) -> None:
        for side in self._shuffled(sides):
            if self._warm_up(side, alone=len(sides) == 1):
                return
        sizes = sizing.slice_sizes([self._pass(side) for side in sides], self.turn_plan, self.number)
        untimed = [max(self._untimed(side, sides), self._least_untimed(side)) for side in sides]
        turns = [
            Turn(sides[index], calls[index], untimed[index])
            for calls in zip(*sizes, strict=False)
            for index in self._shuffled(range(len(sides)))
        ]
        timings = self._time_across_change(turns, sides) if is_guarded else self.link.time(turns)
        deadline = self.clock() + _SETTLING_SECONDS
        may_repeat = self.plan.runs is None or all(0 < self._pass(side).cost_us < self.plan.slow_us for side in sides)
        for attempt in range(_SETTLING_ATTEMPTS if may_repeat else 0):
            is_early = attempt < _ATTEMPTS
            is_growing = self._heap_grew(turns, timings) and (is_early or self.clock() < deadline)
            if not is_growing and not (is_early and len(sides) == 1 and timings[0].waiting >= CONTENDED):
                break
            timings = self.link.time(turns)
        self._keep(turns, timings)

    def _changes_values(self, sides: list[int]) -> bool:
        """That takes two more calls of each side, and sides apart send their outputs through a pipe."""
        is_cheap = self.measurement.shares_process and all(self._pass(n).cost_us < self.plan.slow_us for n in sides)
        return is_cheap or self.number < guards.LEAST_REACTIONS

    def _time_across_change(self, turns: list[Turn], sides: list[int]) -> list[Timing]:
        if not self._changes_values(sides):
            return self.link.time(turns)
        half = len(turns) // len(sides) // 2 * len(sides)
        timings = self.link.time(turns[:half])
        for side, reaction in self.link.change_values(self._shuffled(sides), self.number + 1).items():
            self._pass(side).reactions[self.number] = reaction
        return timings + self.link.time(turns[half:])

    def _warm_up(self, side: int, alone: bool) -> bool:
        """Returns true if the calibration has turned out to be this round's only slice."""
        record, plan = self._pass(side), self.plan
        made: list[tuple[Turn, Timing]] = []

        def time_us(calls: int) -> float:
            made.append((turn := Turn(side, calls), self.link.time([turn])[0]))
            return made[-1][1].time_us

        if plan.warmup is not None and plan.warmup > 1:  # the first call counts as one
            record.call_us = time_us(plan.warmup - 1) / (plan.warmup - 1)
        # A few calls after a sleep take several times as long as in a steady loop, and would misjudge a quick call.
        is_rough = not record.slices and (record.call_us or record.first_us[self.number]) < _SLOW_FIRST_US
        if (is_rough and record.cost_us < plan.slow_us) or (
            record.call_us is None and None in (plan.warmup, plan.runs)
        ):
            record.call_us = sizing.calibrate(time_us, record, plan)
            turn, timing = made[-1]
            is_slice = alone and plan.runs is None and timing.time_us >= plan.round_us and timing.waiting < CONTENDED
            if is_slice and not self._heap_grew([turn], [timing]):
                self._keep([turn], [timing])
                return True
        elif plan.warmup is None and record.call_us is not None and record.cost_us < plan.slow_us:
            time_us(sizing.calls_in(plan.slice_us, record))
        return False

    def _untimed(self, side: int, sides: list[int]) -> int:
        """Calls that bring a side's code and data back into the caches after another side's turn."""
        record, workers = self._pass(side), self.link.workers
        if len(sides) == 1 or self.records[side].side.settings.cache == "cold" or record.untimed_us:
            return 0
        if any(workers[other] is not workers[side] for other in sides):
            return sizing.calls_in(_WAKING_US, record)
        is_alike = len({facts.resolved for other in sides if (facts := self.records[other].facts)}) == 1
        is_slow = all(self._pass(other).cost_us > self.turn_plan.slice_us for other in sides)
        return 0 if is_alike and is_slow else record.step

    def _least_untimed(self, side: int) -> int:
        record = self._pass(side)
        least = min(self.plan.untimed_calls, int(self.plan.round_us / (record.cost_us or 1)))
        return max(least, self._waking(record))

    def _waking(self, record: PassRecord) -> int:
        """With `runs`, there may be too few timed calls to outweigh the first slow ones."""
        is_needed = self.plan.runs is not None and record.most_calls != 1 and 0 < record.cost_us < self.plan.slow_us
        return sizing.calls_in(_WAKING_US, record) if is_needed else 0

    def _heap_grew(self, turns: Sequence[Turn], timings: Sequence[Timing]) -> bool:
        """A warm allocator takes page faults until its heap is large enough, and those are not the call's."""
        grew: dict[int, list[bool]] = {}
        for turn, timing in zip(turns, timings, strict=True):
            if self.records[turn.slot].side.settings.allocator == "warm":
                spent_us = timing.time_us + turn.calls * self._pass(turn.slot).untimed_us
                grew.setdefault(turn.slot, []).append(timing.page_faults * FAULT_US > spent_us / 20)
        return any(sum(slices) * 3 >= len(slices) for slices in grew.values())

    def _keep(self, turns: Sequence[Turn], timings: Sequence[Timing]) -> None:
        self.link.watch_gpu(sorted({turn.slot for turn in turns}), self.number)
        process = self.number // self.measurement.rounds_per_process(self.plan)
        process = self.layout if self.measurement.job.has_two_interpreters else process
        for turn, timing in zip(turns, timings, strict=True):
            record = self._pass(turn.slot)
            piece = Slice(process, self.number, turn.calls, timing.time_us, timing.reference_us, timing.cycles_us)
            record.slices.append(piece)
            record.faults.append(timing.page_faults / turn.calls)
        for side in {turn.slot for turn in turns}:
            record = self._pass(side)
            waited = [one.waiting >= CONTENDED for turn, one in zip(turns, timings, strict=True) if turn.slot == side]
            if _SPOILING * sum(waited) > len(waited):
                record.contended.add(self.number)
            record.call_us = min(round_medians(record.slices))  # a disturbed round must not shrink the next

    # Single calls, the profiler, and details

    def _look_closer(self, side: int) -> None:
        record, plan, slot = self._pass(side), self.plan, self.link.slot(side)
        call_us = max(record.call_us or 0, 1e-3)
        mine = [piece for piece in record.slices if piece.round == self.number]
        if plan.percentiles and all(piece.calls == 1 for piece in mine):
            record.singles_us += [piece.time_us for piece in mine]
        elif plan.percentiles and self.link.can_afford(side, record.step):
            calls = min(_SINGLES_A_ROUND, plan.round_us // call_us) if plan.runs is None else sum(s.calls for s in mine)
            request = requests.TimeSingly(slot, sizing.whole_turns(calls, record), self._waking(record))
            record.singles_us += self.link.ask(side, request)
        if plan.cpu in ("all", "first" if self.number == 0 else "all") and self.link.can_afford(side, 2 * record.step):
            calls = sizing.whole_turns(min(plan.round_us // call_us, record.most_calls or sizing.MOST_CALLS), record)
            cpu_us, wall_us = self.link.ask(side, requests.TimeCpu(slot, calls))
            record.cpu_us[self.number] = cpu_us / calls
            record.cores += [cpu_us / wall_us] if wall_us else []
        if self.records[side].side.settings.device == "cpu":
            profiles.profile(self.link, side, plan, self.number)
        if plan.details and self.number == 0 and self.link.can_afford(side, 2 * record.step):
            record.details = self.link.ask_profiler(side, requests.CountDetails(slot))
