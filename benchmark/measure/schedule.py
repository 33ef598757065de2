"""The sampling schedule: jobs in batches, and each round of a batch in fresh workers.

So a case's samples come from several processes and moments, and rows still finish as the run goes.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from benchmark.analysis.best import full_speed_limit_us
from benchmark.base.vocabulary import Flag
from benchmark.measure import sizing, steps, trust
from benchmark.measure.counting import count_all
from benchmark.measure.jobs import Job, Measurement, OutOfTime, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.probes import Instructions
from benchmark.measure.profiles import profile_accelerators
from benchmark.measure.rounds import run_round
from benchmark.measure.speed import CoreSpeed, SavedSpeeds
from benchmark.measure.visits import Visits
from benchmark.process import processes
from benchmark.process.pool import Pool

_MOST_JOBS = 400
_NEW_INTERPRETER_FACTOR = 20  # starting one takes that much longer than a fork, so batches are that much longer
_LOADS_IN_A_BATCH = 20  # a round lasts this many times as long as a worker takes to load the user's code
_LEAST_BRIEF_ROUNDS = 6  # however soon a plan has had enough
_QUIET_PROCESSES = 2  # in which a pass should meet an undisturbed core
_WAITING = 0.8  # for quick moments at the end of a round, at most, as a share of the round so far
_WAITING_FOR_MACHINE = 2  # times the least length of a round, while the run is far below the speed of earlier ones
_SECOND_CHANCE = 0.2  # of the run's time, at most, for jobs that fell in a slow spell
_MOST_BOUGHT = 4  # times the usual rounds, however large a budget is
_BUDGET_USED = 0.93  # the rest is for rounds that take longer than foreseen
_NEARLY_DONE = 0.95
_COUNTING = 0.85  # of the progress and of a budget, where instructions are counted
_REPLAYING = 0.4  # of a budget, where a model's cases are replayed together
_SAFETY = 2  # another round starts only if one this much longer than the last would end before the time-out

Advance = Callable[[float], None]  # is told of progress, in fractions of a job
# Adds to a batch's measurements after each round, on the machine that makes them. On a cluster each machine keeps a
# copy of its own.
AfterRound = Callable[[Pool, list[Measurement]], None]


def measure(
    pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound | None = None
) -> Iterator[list[Measurement]]:
    """Yields finished measurements as they come. One comes again with its counts, and at the end of a long run."""
    counts = plan.probe(Instructions) is not None
    share, timed = 1 - _COUNTING if counts else 1, dict[int, Measurement]()
    timing = plan.for_share_of_time(share, pool.clock())
    for finished in _time(pool, jobs, timing, lambda done: advance(done * share), after_round):
        timed |= {one.number: one for one in finished if counts}
        yield finished
    if counts:
        ordered = [timed[number] for number in sorted(timed)]
        yield from count_all(pool, ordered, plan, lambda done: advance(done * _COUNTING))


def _time(
    pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound | None
) -> Iterator[list[Measurement]]:
    replays = plan.best_times is not None and any(map(steps.is_replayed, jobs))
    alone = plan.for_share_of_time(1 - _REPLAYING, pool.clock()) if replays else plan
    scheduler = _Scheduler(pool, jobs, alone, advance, after_round or (lambda pool, batch: None))
    timed = dict[int, Measurement]()
    for finished in scheduler.run():
        sides = [record for measurement in finished for record in measurement.sides]
        trust.drop_throttled(sides)
        if plan.best_times:
            trust.conclude(sides, scheduler.speed)
            _price_page_faults(pool, sides, scheduler.speed)
            timed |= {measurement.number: measurement for measurement in finished}
        yield finished
    scheduler.speed.remember(is_brief=pool.is_in_callers_process)
    if replays:
        steps.replay_steps(pool, [*timed.values()], plan, full_speed_limit_us(scheduler.speed.quick_us))
    if timed and (replays or scheduler.batches > 1):  # early rows learn of the full speed that came later
        sides = [record for measurement in timed.values() for record in measurement.sides]
        trust.find_best_times(sides, scheduler.speed)
        _price_page_faults(pool, sides, scheduler.speed)
        yield [*timed.values()]


def _price_page_faults(pool: Pool, sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    for record in sides:
        if any(one.best and one.best.page_faults for one in record.passes.values()):
            record.page_fault_us = pool.page_fault_us(
                record.side.launch, record.side.settings, full_speed_limit_us(speed.quick_us)
            )


class _Scheduler:
    def __init__(self, pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound) -> None:
        self.pool, self.plan, self.advance, self.after_round = pool, plan, advance, after_round
        self.order = random.Random(plan.seed + plan.stage)
        self.batch_seconds = batch_seconds_for(jobs, plan)
        self.waiting = deque(Measurement.of(job, plan.passes, number) for number, job in enumerate(jobs))
        for record in (record for measurement in self.waiting for record in measurement.sides):
            record.environment = pool.environment(record.side.launch, record.side.settings)
            if pool.is_in_callers_process:
                record.note(Flag.IN_PROCESS)
            if pool.has_fewer_threads(record.side.settings):
                record.note(Flag.FEWER_THREADS)
        self.speed = CoreSpeed(SavedSpeeds(self.waiting[0].sides[0].environment) if plan.best_times and jobs else None)
        self.visits = Visits(pool, plan, self.speed)
        self.least_round_seconds = plan.best_times.least_round_seconds if plan.best_times else 0
        self.batch: list[Measurement] = []
        self.batches, self.done = 0, list[Measurement]()  # done: those that have best times
        self.has_budget = plan.best_times is not None and plan.has_deadline
        self.batch_end = math.inf  # of its share of a budget

    def run(self) -> Iterator[list[Measurement]]:
        if not self.plan.rounds.keeps_subjects:
            self.pool.retire_workers()
        self.pool.layout = 0
        self.pool.on_one_core = self.plan.best_times is not None  # sides in pairs suffer alike
        self.pool.start((side.launch for one in self.waiting for side in one.job.sides), self.plan.rounds.layouts)
        start = self.start = self.pool.clock()
        try:
            while self.waiting:
                self._start_batch()
                self.batches += 1
                for finished in self._finish_batch():
                    self.done += finished if self.plan.best_times else []
                    yield finished
            if self.batches > 1:
                yield from self._second_chance((self.pool.clock() - start) * _SECOND_CHANCE)
        except OutOfTime:
            yield [*self.batch, *self.waiting]

    def _second_chance(self, seconds: float) -> Iterator[list[Measurement]]:
        """A slow spell can outlast a batch, and at the start of a run it passes for the machine's full speed."""
        end = self.pool.clock() + seconds
        unlucky = [one for one in self.done if any(trust.was_unlucky(side, self.speed) for side in one.sides)]
        for measurement in unlucky if self.plan.slices.runs is None and not self.has_budget else ():
            records = [record for side in measurement.sides for record in side.passes.values() if record.is_open]
            if records and all(
                record.cost.cost_us * record.cost.least_calls < sizing.LONGEST_VISITED_US for record in records
            ):
                measurement.least_rounds = measurement.rounds + _QUIET_PROCESSES
                self.waiting.append(measurement)
        self.waiting = deque(filter(self._wants_round, self.waiting))
        while self.batch or self.waiting:
            self._start_batch()
            if self.pool.clock() > end:
                self.waiting.clear()
            yield from self._finish_batch()

    def _start_batch(self) -> None:
        start, carried = self.pool.clock(), len(self.batch)
        while self.waiting and len(self.batch) < carried + _MOST_JOBS:
            self.batch.append(self.waiting.popleft())
            self._round(self.batch[-1])
            is_last = len(self.waiting) < len(self.batch) / 3  # so few would be over too soon, as a batch of their own
            seconds = max(self.batch_seconds, _LOADS_IN_A_BATCH * self.pool.loading_seconds) * (2 if is_last else 1)
            if self.pool.clock() - start >= min(seconds, self.plan.rounds.most_batch_seconds):
                break
        if self.has_budget:
            share = len(self.batch) / (len(self.batch) + len(self.waiting))
            self.batch_end = start + (self.plan.limits.deadline - start) * share * _BUDGET_USED
        self._end_round(self.batch[carried:], start)

    def _finish_batch(self) -> Iterator[list[Measurement]]:
        while self.batch:
            finished = [measurement for measurement in self.batch if measurement.is_finished]
            self.batch = [measurement for measurement in self.batch if not measurement.is_finished]
            if finished:
                yield finished
            is_extra = all(measurement.rounds >= self.plan.rounds.count for measurement in self.batch)
            if not self.batch or (self.waiting and is_extra and not self.has_budget):
                return  # extra rounds go with the next batch, by when a slow spell may have passed
            start = self.pool.clock()
            for measurement in self.order.sample(self.batch, len(self.batch)):
                self._round(measurement)
            self._end_round(self.batch, start)

    def _round(self, measurement: Measurement) -> None:
        is_alone = _needs_own_process(self.pool, measurement.job) and not self.plan.rounds.keeps_subjects
        if is_alone:
            self._retire_after_visits()
        run_round(self.pool, measurement, self.plan, self.order, self.visits)
        if is_alone:
            self._retire_after_visits()
        self.visits.while_quick()
        self._show(measurement, min(measurement.rounds / self.plan.rounds.count, _NEARLY_DONE))

    def _retire_after_visits(self) -> None:
        self.visits.finish(0, min(self.pool.clock() + self.least_round_seconds / 4, self.batch_end))
        self.pool.retire_workers()

    def _show(self, measurement: Measurement, progress: float) -> None:
        if progress > measurement.progress:
            self.advance(progress - measurement.progress)
            measurement.progress = progress

    def _end_round(self, measured: list[Measurement], start: float) -> None:
        least, now = start + self.least_round_seconds, self.pool.clock()
        most = max(least, now + (now - start) * _WAITING)
        if self.speed.is_in_slow_spell:
            most = max(most, now + self.least_round_seconds * _WAITING_FOR_MACHINE)
        self.visits.finish(min(least, self.batch_end), min(most, self.batch_end))
        has_time = 2 * self.pool.clock() - start < self.batch_end  # for another round like this one
        for measurement in measured:
            measurement.is_finished = not (has_time and self._wants_round(measurement))
        ends_workers = any(map(self._needs_new_worker, self.batch))
        if not any(measurement.job.is_on_accelerator for measurement in self.batch):
            self._end_workers(ends_workers)
            self.after_round(self.pool, measured)
        elif ends_workers or any(measurement.is_finished for measurement in measured):
            # The profiler stays attached to a GPU, so whatever uses it comes last in a worker's life.
            self.after_round(self.pool, measured)
            has_profiled = profile_accelerators(self.pool, self.batch, self.plan)
            self._end_workers(ends_workers or has_profiled)
        for measurement in measured:
            if measurement.is_finished:
                self._show(measurement, 1)

    def _end_workers(self, is_due: bool) -> None:
        if is_due:
            self.pool.retire_workers()
            self.pool.layout = (self.pool.layout + 1) % self.plan.rounds.layouts

    def _needs_new_worker(self, measurement: Measurement) -> bool:
        if measurement.is_finished:
            return not self.plan.rounds.keeps_subjects
        last, following = (measurement.process_of(measurement.rounds + step, self.plan.rounds) for step in (-1, 0))
        return last != following

    def _wants_round(self, measurement: Measurement) -> bool:
        plan = self.plan
        going = [side for side in measurement.sides if any(record.is_open for record in side.passes.values())]
        records = [record for side in going for record in side.passes.values() if record.is_open]
        wanted = sizing.rounds_for([record.cost for record in records], plan.slices, plan.rounds)
        wanted += min(max((len(record.disturbances.throttled) for record in records), default=0), plan.rounds.extra)
        if plan.best_times and plan.slices.runs is None and self.has_budget:
            wanted = plan.rounds.count * _MOST_BOUGHT
        elif plan.best_times and plan.slices.runs is None and len(measurement.sides) == 1:
            is_cheap = all(
                record.cost.cost_us * record.cost.least_calls < sizing.LONGEST_VISITED_US for record in records
            )
            if (
                is_cheap
                and not measurement.job.is_on_accelerator
                and any(trust.quiet_processes(record, self.speed) < _QUIET_PROCESSES for record in records)
            ):
                wanted += plan.rounds.extra
        if not going or measurement.rounds >= max(wanted, measurement.least_rounds):
            return False
        if measurement.rounds >= _LEAST_BRIEF_ROUNDS and self.pool.clock() - self.start > plan.rounds.enough_seconds:
            return False
        return all(side.seconds * (1 + _SAFETY / measurement.rounds) < plan.limits.timeout for side in going)


def batch_seconds_for(jobs: Sequence[Job], plan: Plan) -> float:
    has_gpu = any(job.is_on_accelerator for job in jobs)  # its context starts as slowly
    return plan.rounds.batch_seconds * (_NEW_INTERPRETER_FACTOR if has_gpu or not processes.CAN_FORK else 1)


def _needs_own_process(pool: Pool, job: Job) -> bool:
    """Kernels remember the shapes that they have seen, and an allocator that we cannot steer what was freed before.

    The second is not worth an import of torch, which is what a process costs where there is no fork.
    """
    drifts = any(
        side.settings.device == "cpu" and not pool.controls_heap(side.launch, side.settings) for side in job.sides
    )
    return (drifts and processes.CAN_FORK) or not all(side.subject.repeat for side in job.sides)
