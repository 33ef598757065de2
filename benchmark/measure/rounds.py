"""One round of one job: its sides alternate in short slices, in random order.

The machine's speed wanders, so two sides can be compared only if they are timed at nearly the same moments. For each
pass, a round goes:

    open and examine   warm up   A B  B A  A B | A B  B A  B A   probes   check the outputs

The order within each pair is random, so that neither side always follows the other. At the bar, a guarded job's inputs
get new values (see `comparison.guards`). The slices are timed again if the heap was still growing, or if a lone side
had to wait for a core.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from benchmark.analysis.noise import CONTENDED
from benchmark.analysis.slices import Slice, round_medians
from benchmark.base.units import plural
from benchmark.measure import conditions, round_checks, sizing
from benchmark.measure.job_workers import SideFailed
from benchmark.measure.jobs import CallCost, Check, Measurement, OutOfTime, PassRecord
from benchmark.measure.plan import Plan
from benchmark.measure.verbose import explain
from benchmark.measure.visits import Visits
from benchmark.process.messages import SliceOrder, Timing
from benchmark.process.pool import Pool

# Repeats of a round's slices after waiting for a core. Sides in pairs are slowed alike, so only a lone one repeats.
_MOST_REPEATS = 2
# The same while the heap grows. glibc cannot reuse an aligned block until the slivers around it are free, so a heap can
# grow for a dozen calls.
_MOST_HEAP_REPEATS = 16
# Beyond _MOST_REPEATS, those end after this long.
_HEAP_REPEAT_SECONDS = 2
# About the least that a page fault costs.
_FAULT_US = 1.0
# A growing heap has disturbed a slice if its page faults took one part in this many of the slice's time.
_FAULT_TIME_PARTS = 20
# A round's median is disturbed once one slice in this many is.
_DISTURBED_SLICE_PARTS = 3
# The rounds in which a lone side is also timed while glibc returns its memory.
_RETURNING_ROUNDS = 2
# Untimed rotations of a side that repeats its calls, where it is set against one that does not.
_WARMING_ROTATIONS = 2
# A call that has taken this long once is surely slow, and needs no calibration to show it.
_SURELY_SLOW_US = 50_000


def run_round(pool: Pool, measurement: Measurement, plan: Plan, rng: random.Random, visits: Visits) -> None:
    """Add one round to a measurement. If a side fails, the round starts again for the passes that still lack it."""
    while True:
        with contextlib.suppress(SideFailed):
            _Round(pool, measurement, plan, rng).run(visits)
            measurement.rounds += 1
            return


class _Round:
    """One attempt at a measurement's next round. A side is known by its place in the job."""

    def __init__(self, pool: Pool, measurement: Measurement, plan: Plan, rng: random.Random) -> None:
        self.clock = pool.clock
        self.layout = pool.layout
        self.measurement = measurement
        self.plan = plan
        self.rng = rng
        self.number = measurement.rounds
        self.records = measurement.sides
        self.sides = [
            side for side, record in enumerate(self.records) if any(map(self._is_due, record.passes.values()))
        ]
        self.workers = plan.workers_for(pool, measurement, self._shuffled(self.sides))
        is_on_cpu = all(record.side.settings.device == "cpu" for record in self.records)
        has_one_worker = len(set(self.workers.by_side.values())) == 1
        measurement.shares_process = is_on_cpu and has_one_worker and len(self.sides) > 1
        self.slices = plan.slices.paired() if measurement.shares_process else plan.slices

    def run(self, visits: Visits) -> None:
        """Prepare the sides, measure each pass, and hand the passes over to `visits`."""
        try:
            for side in self._shuffled(self.sides):
                self.workers.prepare(side)
            for direction in self.records[0].passes:
                self.workers.direction = direction
                due = [side for side in self.sides if self._is_due(self.workers.pass_of(side))]
                for side in self._run_pass(due):
                    if self.records[side].side.subject.repeat:
                        visits.add(self.workers, side)
            self.workers.direction = None  # a failure from here on is one of every pass
            for side in self.sides:
                round_checks.note_flags(self.workers, side)
        except (SideFailed, OutOfTime):
            self.workers.release()
            raise
        self.workers.release()

    def _is_due(self, record: PassRecord) -> bool:
        """Return whether a pass is still being measured, and has no slices from an earlier attempt at this round."""
        return record.is_open and not (record.slices and record.slices[-1].round == self.number)

    def _cost(self, side: int) -> CallCost:
        """Return what is known of the cost of the side's open pass."""
        return self.workers.pass_of(side).cost

    def _shuffled(self, sides: Sequence[int]) -> list[int]:
        return self.rng.sample(sides, len(sides))

    def _run_pass(self, sides: list[int]) -> list[int]:
        """Open, time and check the current pass of these sides. Return those of them that have such a pass."""
        sides = sorted(side for side in self._shuffled(sides) if self._open(side))
        if not sides:
            return []
        compares_outputs = self.measurement.job.check == Check.FIRST_SIDE and sides[0] == 0
        repeats_calls = all(record.side.subject.repeat for record in self.records)
        is_guarded = repeats_calls and self.workers.is_guarded and len(sides) > 1
        if compares_outputs and is_guarded and self.number == self.plan.stage == 0:
            round_checks.compare_with_first(self.workers, sides)  # before the guard changes the values
        if repeats_calls:
            self._measure_repeated_calls(sides, is_guarded)
        else:
            orders = [self._rest_of_rotation(side) for side in self._shuffled(sides)]
            self._keep(orders, self.workers.time(orders))
        if self.measurement.job.check == Check.FLOAT64:
            round_checks.check_accuracy(self.workers, sides)
        elif compares_outputs and (self.number == 0 or (is_guarded and self._changes_values(sides))):
            round_checks.compare_with_first(self.workers, sides, after_change=is_guarded)
        return sides

    def _open(self, side: int) -> bool:
        """Open the side's pass, and record what its first call has shown. Return whether it has such a pass."""
        opened = self.workers.open(side)
        record = self.workers.pass_of(side)
        if opened is None:
            record.closed = True
            return False
        self.records[side].facts = opened.facts
        record.first_us.setdefault(self.number, opened.first_us)
        record.compiled = record.compiled or opened.compiled
        record.cost.rotation_calls = opened.step
        record.cost.most_calls = opened.most_calls
        record.cost.untimed_us = opened.untimed_us
        record.cost.wait_us = opened.wait_us
        return True

    def _rest_of_rotation(self, side: int) -> SliceOrder:
        """Return the only slice of a job in which each call is to be new to its process. Opening has made the first.

        A side that does repeat makes the same calls, once it has seen them all.
        """
        calls = self._cost(side).rotation_calls
        untimed = _WARMING_ROTATIONS * calls if self.records[side].side.subject.repeat else 0
        return SliceOrder(side, max(calls - 1, 1), untimed)

    def _measure_repeated_calls(self, sides: list[int], is_guarded: bool) -> None:
        """Set the open passes up as a program has them, time their slices, and take the plan's other measurements."""
        if self.plan.conditions:
            conditions.examine(self.workers, sides, self.plan.conditions, self.plan.slices)
        self._sample(sides, is_guarded)
        for side, probe in itertools.product(sides, self.plan.probes):
            probe.take(self.workers, side, self.plan.slices, self.number)
        self._sample_returning_memory(sides)
        if is_guarded and self.number == 0:
            round_checks.measure_peaks(self.workers, sides)

    # Slices

    def _sample(self, sides: list[int], is_guarded: bool) -> None:
        """Warm the open passes up, and time and keep this round's slices."""
        self.workers.warm_up_gpu(sides)
        for side in self._shuffled(sides):
            calibration = self._warm_up(side)
            if calibration and len(sides) == 1 and self._can_stand_for_round(*calibration):
                order, timing = calibration
                self._keep([order], [timing])
                return
        orders = self._alternating_slices(sides)
        if is_guarded and self._changes_values(sides):
            timings = self._time_across_change(orders, sides)
        else:
            timings = self.workers.time(orders)
        self._keep(orders, self._repeat_while_disturbed(orders, timings, sides))

    def _warm_up(self, side: int) -> tuple[SliceOrder, Timing] | None:
        """Make a side's warm-up calls, and calibrate its rough time if that is needed.

        Return the last slice of the calibration, if there was one.
        """
        record = self.workers.pass_of(side)
        cost, slices = record.cost, self.plan.slices
        timed: list[tuple[SliceOrder, Timing]] = []

        def time_us(calls: int) -> float:
            order = SliceOrder(side, calls)
            (timing,) = self.workers.time([order])
            timed.append((order, timing))
            return timing.time_us

        if slices.warmup is not None and slices.warmup > 1:  # the first call counts as one
            cost.call_us = time_us(slices.warmup - 1) / (slices.warmup - 1)
        # A few calls after a sleep take several times as long as in a steady loop, and would misjudge a fast call.
        is_rough = not record.slices and (cost.call_us or record.first_us[self.number]) < _SURELY_SLOW_US
        is_unknown = cost.call_us is None and (slices.warmup is None or slices.runs is None)
        if (is_rough and cost.cost_us < slices.slow_us) or is_unknown:
            cost.call_us = sizing.calibrate(time_us, cost, slices)
            return timed[-1]
        if slices.warmup is None and cost.call_us is not None and cost.cost_us < slices.slow_us:
            time_us(sizing.calls_in(slices.slice_us, replace(cost, stretch=1)))
        return None

    def _can_stand_for_round(self, order: SliceOrder, timing: Timing) -> bool:
        """Return whether a lone side's calibration was long and undisturbed enough to be the round's only slice."""
        is_long = self.plan.slices.runs is None and timing.time_us >= self.plan.slices.round_us
        return is_long and timing.waiting < CONTENDED and not self._heap_grew([order], [timing])

    def _alternating_slices(self, sides: list[int]) -> list[SliceOrder]:
        """Return the round's slices: one of each side in random order, again and again."""
        sizes = sizing.slice_sizes([self._cost(side) for side in sides], self.slices, self.plan.rounds, self.number)
        untimed = [max(self._calls_to_refill_caches(side, sides), self._least_untimed_calls(side)) for side in sides]
        return [
            SliceOrder(sides[index], calls[index], untimed[index])
            for calls in zip(*sizes, strict=False)
            for index in self._shuffled(range(len(sides)))
        ]

    def _calls_to_refill_caches(self, side: int, sides: list[int]) -> int:
        """Return the untimed calls that bring a side's code and data back into the caches after another's slice."""
        cost = self._cost(side)
        if len(sides) == 1 or self.records[side].side.settings.cache == "cold" or cost.untimed_us:
            return 0
        if any(self.workers.by_side[other] is not self.workers.by_side[side] for other in sides):
            return sizing.waking_calls(cost)
        is_same_call = len({facts.resolved for other in sides if (facts := self.records[other].facts)}) == 1
        is_slow = all(self._cost(other).cost_us > self.slices.slice_us for other in sides)
        return 0 if is_same_call and is_slow else cost.rotation_calls

    def _least_untimed_calls(self, side: int) -> int:
        """Return the untimed calls that the plan asks for before each slice, as far as they fit a round's time."""
        cost, slices = self._cost(side), self.plan.slices
        least = min(slices.untimed_calls, int(slices.round_us / (cost.cost_us or 1)))
        return max(least, sizing.waking_calls_for_runs(cost, slices))

    def _changes_values(self, sides: list[int]) -> bool:
        """Return whether a guarded job's inputs get new values in this round: always if that is cheap, else at first.

        It takes two more calls of each side, and sides in two processes send their outputs through a pipe.
        """
        is_fast = all(self._cost(side).cost_us < self.slices.slow_us for side in sides)
        is_cheap = self.measurement.shares_process and is_fast and self.plan.rounds.enough_seconds == math.inf
        return is_cheap or self.number < round_checks.LEAST_REACTIONS

    def _time_across_change(self, orders: list[SliceOrder], sides: list[int]) -> list[Timing]:
        """Time the slices, giving the inputs new values halfway, and record how each side reacts to those."""
        half = len(orders) // len(sides) // 2 * len(sides)
        timings = self.workers.time(orders[:half])
        for side, reaction in self.workers.change_values(self._shuffled(sides), self.number + 1).items():
            self.workers.pass_of(side).checks.reactions[self.number] = reaction
        return timings + self.workers.time(orders[half:])

    def _repeat_while_disturbed(
        self, orders: list[SliceOrder], timings: list[Timing], sides: list[int]
    ) -> list[Timing]:
        """Time the slices again while the heap grows or a lone side waits for a core. Return the last timings."""
        deadline = self.clock() + _HEAP_REPEAT_SECONDS
        is_fast = all(0 < self._cost(side).cost_us < self.slices.slow_us for side in sides)
        if self.slices.runs is not None and not is_fast:  # whoever fixes the number of slow calls wants no more
            return timings
        for repeats in range(_MOST_HEAP_REPEATS):
            is_early = repeats < _MOST_REPEATS
            if self._heap_grew(orders, timings) and (is_early or self.clock() < deadline):
                faults = plural(sum(timing.growth_faults for timing in timings), "page fault")
                cause = f"The heap was still growing, which took {faults}."
            elif is_early and len(sides) == 1 and timings[0].waiting >= CONTENDED:
                cause = f"Other processes were using the CPU, so it waited for {timings[0].waiting:.0%} of the time."
            else:
                break
            explain(self.measurement.job, self.workers.direction, f"{cause} Repeating round {self.number + 1}.")
            timings = self.workers.time(orders)
        return timings

    def _heap_grew(self, orders: Sequence[SliceOrder], timings: Sequence[Timing]) -> bool:
        """Return whether the heap was still growing. A program takes those page faults once, not in each call."""
        grew_by_side = defaultdict(list)
        for order, timing in zip(orders, timings, strict=True):
            spent_us = timing.time_us + order.calls * self._cost(order.slot).untimed_us
            grew_by_side[order.slot].append(timing.growth_faults * _FAULT_US > spent_us / _FAULT_TIME_PARTS)
        return any(sum(grew) * _DISTURBED_SLICE_PARTS >= len(grew) for grew in grew_by_side.values())

    def _as_slice(self, order: SliceOrder, timing: Timing) -> Slice:
        """Return a timing with its round and process. With two interpreters, their pair counts as the process."""
        if self.measurement.job.has_two_interpreters:
            process = self.layout
        else:
            process = self.measurement.process_of(self.number, self.plan.rounds)
        return timing.as_slice(process, self.number, order.calls)

    def _keep(self, orders: Sequence[SliceOrder], timings: Sequence[Timing]) -> None:
        """Add the timings to their passes as slices, and note the sides for which this round was disturbed."""
        sides = sorted({order.slot for order in orders})
        self.workers.watch_gpu(sides, self.number)
        for side in sides:
            record = self.workers.pass_of(side)
            own = [(order, timing) for order, timing in zip(orders, timings, strict=True) if order.slot == side]
            record.slices += [self._as_slice(order, timing) for order, timing in own]
            waited = sum(timing.waiting >= CONTENDED for _, timing in own)
            if _DISTURBED_SLICE_PARTS * waited > len(own):
                record.disturbances.contended.add(self.number)
                message = (
                    f"In round {self.number + 1}, it waited for a core in {waited} of {plural(len(own), 'slice')}."
                )
                explain(self.records[side].side, self.workers.direction, message)
            record.cost.call_us = min(round_medians(record.slices))  # a disturbed round must not shrink the next

    def _sample_returning_memory(self, sides: list[int]) -> None:
        """Time the sides while glibc returns each call's memory, where that could change an interval or a verdict."""
        if not (self.plan.conditions and self.plan.conditions.returned_memory):
            return
        widens_interval = self.plan.best_times is not None and self.number < _RETURNING_ROUNDS
        if widens_interval or not conditions.allocate_alike([self.workers.pass_of(side) for side in sides]):
            orders = conditions.slices_returning_memory(self.workers, self._shuffled(sides), self.slices)
            for order, timing in zip(orders, self.workers.time(orders), strict=True):
                self.workers.pass_of(order.slot).returned.append(self._as_slice(order, timing))
