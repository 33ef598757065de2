"""The sampling schedule: jobs in batches, and each round of a batch in fresh workers.

A machine can be slow for seconds, and a process can be slow for its whole life. So a case's rounds are not run one
after another. A *batch* of jobs gets its first round, then new workers give it its second, and so on:

    batch 1   [a b c]  [c a b]  [b c a]  [a c b]      each bracket is one set of workers
    batch 2   [d e f]  [f e d]  ...

So a case's samples come from several processes and moments, and rows still finish as the run goes.

The number of rounds follows from how long a job's calls take. It grows if the machine was slow, busy or throttled,
or if there is a budget to spend. It never depends on the spread of the job's own times, which would flatter its
interval.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from benchmark.analysis.best import full_speed_limit_us
from benchmark.base.units import plural
from benchmark.base.vocabulary import Flag
from benchmark.measure import sizing, steps, trust
from benchmark.measure.counting import count_all
from benchmark.measure.jobs import Job, Measurement, OutOfTime, PassRecord, SideRecord
from benchmark.measure.plan import Plan
from benchmark.measure.probes import Instructions
from benchmark.measure.profiles import profile_accelerators
from benchmark.measure.rounds import run_round
from benchmark.measure.speed import CoreSpeed, SavedSpeeds
from benchmark.measure.verbose import LOGGER, explain
from benchmark.measure.visits import Visits
from benchmark.process import processes
from benchmark.process.pool import Pool

# Batches
_MOST_JOBS = 400  # that one batch takes on
_NEW_INTERPRETER_FACTOR = 20  # starting one takes that much longer than a fork, so batches are that much longer
_LOADS_PER_ROUND = 20  # a round lasts this many times as long as a worker takes to load the user's code

# The number of rounds
_LEAST_QUICK_ROUNDS = 6  # however soon a plan's `enough_seconds` are over
_FULL_SPEED_PROCESSES = 2  # in which a pass should meet a core at full speed
_MOST_ROUNDS_FOR_A_TIME = 4  # a job with fewer may get this many, where an interruption would cost it its time
_MOST_BUDGET_FACTOR = 4  # times the usual rounds, however large a budget is
_TIMEOUT_MARGIN = 2  # another round starts only if one this many times as long as usual would end before the time-out

# Slow periods
_WAITING_SHARE = 0.8  # of a round so far, at most, for waiting at its end until the core is at full speed
_SLOW_PERIOD_WAITING = 2  # the same in least lengths of a round, while the run is far below the speed of earlier ones
_SECOND_CHANCE_SHARE = 0.2  # of the run's time, at most, for jobs that fell in a slow period

# Budgets and progress
_USED_BUDGET_SHARE = 0.93  # the rest is for rounds that take longer than foreseen
_COUNTING_SHARE = 0.85  # of the progress and of a budget, where instructions are counted
_REPLAYING_SHARE = 0.4  # of a budget, where a model's cases are replayed together
_NEARLY_DONE = 0.95  # the most progress that is shown for a job which may still get extra rounds

Advance = Callable[[float], None]  # is told of progress, in fractions of a job
# Adds to a batch's measurements after each round, on the machine that makes them. On a cluster each machine keeps a
# copy of its own.
AfterRound = Callable[[Pool, list[Measurement]], None]


def measure(
    pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound | None = None
) -> Iterator[list[Measurement]]:
    """Measure the jobs on this machine, and yield their measurements as they finish.

    A measurement is yielded again when more is known: with its instruction counts, and at the end of a long run.
    """
    if plan.probe(Instructions) is None:
        yield from _time_jobs(pool, jobs, plan, advance, after_round)
        return
    timing_share = 1 - _COUNTING_SHARE
    timing_plan = plan.for_share_of_time(timing_share, pool.clock())
    timed: dict[int, Measurement] = {}
    for finished in _time_jobs(pool, jobs, timing_plan, lambda done: advance(done * timing_share), after_round):
        timed |= {measurement.number: measurement for measurement in finished}
        yield finished
    ordered = [timed[number] for number in sorted(timed)]
    yield from count_all(pool, ordered, plan, lambda done: advance(done * _COUNTING_SHARE))


def _time_jobs(
    pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound | None
) -> Iterator[list[Measurement]]:
    """Run the jobs' rounds, drop the samples that cannot be trusted, and yield the measurements as they finish."""
    replays = plan.best_times is not None and any(map(steps.is_replayed, jobs))
    rounds_plan = plan.for_share_of_time(1 - _REPLAYING_SHARE, pool.clock()) if replays else plan
    scheduler = _Scheduler(pool, jobs, rounds_plan, advance, after_round or (lambda pool, batch: None))
    speed = scheduler.speed
    with_best_times: dict[int, Measurement] = {}
    for finished in scheduler.run():
        sides = [side for measurement in finished for side in measurement.sides]
        trust.drop_throttled(sides)
        if plan.best_times:
            trust.drop_disturbed(sides, speed)
            _find_best_times(pool, sides, speed)
            with_best_times |= {measurement.number: measurement for measurement in finished}
        yield finished
    speed.remember(only_if_best=pool.is_in_callers_process)
    measurements = list(with_best_times.values())
    if replays:
        steps.replay_steps(pool, measurements, plan, full_speed_limit_us(speed.undisturbed_us))
    if measurements and (replays or scheduler.batches > 1):  # early rows learn of the full speed that came later
        _find_best_times(pool, [side for measurement in measurements for side in measurement.sides], speed)
        yield measurements


def _find_best_times(pool: Pool, sides: Sequence[SideRecord], speed: CoreSpeed) -> None:
    """Give each pass its best time, and each side that took page faults the cost of one on its machine."""
    trust.find_best_times(sides, speed)
    for side in sides:
        if any(record.best and record.best.page_faults for record in side.passes.values()):
            limit_us = full_speed_limit_us(speed.undisturbed_us)
            side.page_fault_us = pool.page_fault_us(side.side.launch, side.side.settings, limit_us)


class _Scheduler:
    """Decides which job gets a round next, when workers are replaced, and when a job has had enough."""

    def __init__(self, pool: Pool, jobs: Sequence[Job], plan: Plan, advance: Advance, after_round: AfterRound) -> None:
        self.pool = pool
        self.plan = plan
        self.advance = advance
        self.after_round = after_round
        self.rng = random.Random(plan.seed + plan.stage)
        self.batch_seconds = batch_seconds_for(jobs, plan)
        self.waiting = deque(Measurement.of(job, plan.passes, number) for number, job in enumerate(jobs))
        for measurement in self.waiting:
            for side in measurement.sides:
                _describe_machine(pool, side)
        saved_speeds = SavedSpeeds(self.waiting[0].sides[0].environment) if plan.best_times and jobs else None
        self.speed = CoreSpeed(saved_speeds)
        self.visits = Visits(pool, plan, self.speed)
        self.least_round_seconds = plan.best_times.least_round_seconds if plan.best_times else 0
        self.has_budget = plan.best_times is not None and plan.has_deadline  # which is to be spent on further rounds
        self.batch: list[Measurement] = []
        self.batch_end = math.inf  # of the batch's share of a budget
        self.batches = 0  # that have been started
        self.done: list[Measurement] = []  # finished, and with best times

    def run(self) -> Iterator[list[Measurement]]:
        """Run all batches, and yield measurements as they finish. At the deadline, the rest are yielded as they are."""
        if not self.plan.rounds.keeps_subjects:
            self.pool.retire_workers()
        self.pool.layout = 0
        self.pool.on_one_core = self.plan.best_times is not None  # sides in pairs are slowed alike, and need no pinning
        launches = (side.launch for measurement in self.waiting for side in measurement.job.sides)
        self.pool.start(launches, self.plan.rounds.layouts)
        self.start = self.pool.clock()
        try:
            while self.waiting:
                self._start_batch()
                self.batches += 1
                for finished in self._finish_batch():
                    if self.plan.best_times:
                        self.done += finished
                    yield finished
            if self.batches > 1:
                yield from self._second_chance((self.pool.clock() - self.start) * _SECOND_CHANCE_SHARE)
        except OutOfTime:
            for measurement in self.batch:
                explain(measurement.job, None, f"The budget ran out after {plural(measurement.rounds, 'round')}.")
            if unreached := sum(not measurement.rounds for measurement in self.waiting):
                LOGGER.info(f"The budget ran out before {plural(unreached, 'more case')} could be started.")
            yield [*self.batch, *self.waiting]

    def _second_chance(self, seconds: float) -> Iterator[list[Measurement]]:
        """Give further rounds to finished jobs that never met a core at full speed, for about so many seconds.

        A slow period can outlast a batch, and at the start of a run it passes for the machine's full speed.
        """
        end = self.pool.clock() + seconds
        if self.plan.slices.runs is not None or self.has_budget:
            return
        for measurement in self.done:
            records = _open_passes(measurement)
            was_slowed = any(trust.missed_full_speed(side, self.speed) for side in measurement.sides)
            if was_slowed and records and _are_short_enough_to_visit(records):
                measurement.least_rounds = measurement.rounds + _FULL_SPEED_PROCESSES
                if self._wants_round(measurement):
                    self.waiting.append(measurement)
        while self.batch or self.waiting:
            self._start_batch()
            if self.pool.clock() > end and self.waiting:
                left = plural(len(self.waiting), "case")
                LOGGER.info(f"The {seconds:.1f} s for making up for slow periods are over, with {left} left out.")
                self.waiting.clear()
            yield from self._finish_batch()

    # Batches

    def _start_batch(self) -> None:
        """Take on waiting jobs, and run a first round of each, until that has lasted a batch's time."""
        start = self.pool.clock()
        carried = len(self.batch)  # jobs of the last batch that want extra rounds
        while self.waiting and len(self.batch) < carried + _MOST_JOBS:
            self.batch.append(self.waiting.popleft())
            self._run_round(self.batch[-1])
            seconds = max(self.batch_seconds, _LOADS_PER_ROUND * self.pool.loading_seconds)
            if len(self.waiting) < len(self.batch) / 3:  # so few would be over too soon, as a batch of their own
                seconds *= 2
            if self.pool.clock() - start >= min(seconds, self.plan.rounds.most_batch_seconds):
                break
        if self.has_budget:
            share = len(self.batch) / (len(self.batch) + len(self.waiting))
            self.batch_end = start + (self.plan.limits.deadline - start) * share * _USED_BUDGET_SHARE
        self._end_round(self.batch[carried:], start)

    def _finish_batch(self) -> Iterator[list[Measurement]]:
        """Run the batch's further rounds, each in a new random order, and yield its jobs as they finish."""
        while self.batch:
            finished = [measurement for measurement in self.batch if measurement.is_finished]
            self.batch = [measurement for measurement in self.batch if not measurement.is_finished]
            if finished:
                yield finished
            only_extras_left = all(measurement.rounds >= self.plan.rounds.count for measurement in self.batch)
            if not self.batch or (self.waiting and only_extras_left and not self.has_budget):
                return  # extra rounds go with the next batch, by when a slow period may have passed
            start = self.pool.clock()
            for measurement in self.rng.sample(self.batch, len(self.batch)):
                self._run_round(measurement)
            self._end_round(self.batch, start)

    def _run_round(self, measurement: Measurement) -> None:
        """Run one round of a job, and then visit the batch's passes if the core happens to be at full speed."""
        is_alone = _needs_own_process(self.pool, measurement.job) and not self.plan.rounds.keeps_subjects
        if is_alone:
            self._retire_after_visits()
        run_round(self.pool, measurement, self.plan, self.rng, self.visits)
        if is_alone:
            self._retire_after_visits()
        self.visits.while_at_full_speed()
        self._show_progress(measurement, min(measurement.rounds / self.plan.rounds.count, _NEARLY_DONE))

    def _retire_after_visits(self) -> None:
        """End the workers in the middle of a batch, after a short chance to visit the passes that they hold."""
        self.visits.finish(0, min(self.pool.clock() + self.least_round_seconds / 4, self.batch_end))
        self.pool.retire_workers()

    def _show_progress(self, measurement: Measurement, progress: float) -> None:
        """Move the progress display on, to show this share of the job as done."""
        if progress > measurement.progress:
            self.advance(progress - measurement.progress)
            measurement.progress = progress

    def _end_round(self, measured: list[Measurement], start: float) -> None:
        """End the round that began at `start`: finish its visits, mark finished jobs, and renew the workers."""
        self._finish_visits(start)
        has_time = 2 * self.pool.clock() - start < self.batch_end  # for another round like this one
        for measurement in measured:
            if not has_time and _open_passes(measurement):
                rounds = plural(measurement.rounds, "round")
                explain(measurement.job, None, f"Its share of the budget is spent after {rounds}.")
            measurement.is_finished = not (has_time and self._wants_round(measurement))
        ends_workers = any(map(self._needs_new_worker, self.batch))
        if not any(measurement.job.is_on_accelerator for measurement in self.batch):
            if ends_workers:
                self._end_workers()
            self.after_round(self.pool, measured)
        elif ends_workers or any(measurement.is_finished for measurement in measured):
            # The profiler stays attached to a GPU, so whatever uses it comes last in a worker's life.
            self.after_round(self.pool, measured)
            has_profiled = profile_accelerators(self.pool, self.batch, self.plan)
            if ends_workers or has_profiled:
                self._end_workers()
        for measurement in measured:
            if measurement.is_finished:
                self._show_progress(measurement, 1)

    def _finish_visits(self, start: float) -> None:
        """Wait a while for the visits that the round since `start` still lacks, and longer in a slow period."""
        now = self.pool.clock()
        earliest_end = start + self.least_round_seconds
        latest_end = max(earliest_end, now + (now - start) * _WAITING_SHARE)
        if self.speed.is_in_slow_period:
            latest_end = max(latest_end, now + self.least_round_seconds * _SLOW_PERIOD_WAITING)
            LOGGER.info(
                f"The machine is in a slow period, {self.speed.slowdown:.1f} times slower than in earlier runs."
                f" Waiting up to {max(min(latest_end, self.batch_end) - now, 0):.1f} s for its full speed."
            )
        self.visits.finish(min(earliest_end, self.batch_end), min(latest_end, self.batch_end))

    def _end_workers(self) -> None:
        """End the workers. The next ones are forked from the next of the plan's interpreters."""
        self.pool.retire_workers()
        self.pool.layout = (self.pool.layout + 1) % self.plan.rounds.layouts

    def _needs_new_worker(self, measurement: Measurement) -> bool:
        """Return whether this job is a reason to replace the workers: it is finished, or is due for a new process."""
        if measurement.is_finished:
            return not self.plan.rounds.keeps_subjects
        last_process = measurement.process_of(measurement.rounds - 1, self.plan.rounds)
        return measurement.process_of(measurement.rounds, self.plan.rounds) != last_process

    # The number of rounds

    def _wants_round(self, measurement: Measurement) -> bool:
        """Return whether a job is to get another round. One beyond the usual number is logged with its reason."""
        records = _open_passes(measurement)
        if not records:
            return False
        usual = sizing.rounds_for([record.cost for record in records], self.plan.slices, self.plan.rounds)
        wanted, reason = self._rounds_with_extras(measurement, records, usual)
        if measurement.rounds >= wanted:
            return False
        has_had_enough = self.pool.clock() - self.start > self.plan.rounds.enough_seconds
        if measurement.rounds >= _LEAST_QUICK_ROUNDS and has_had_enough:
            return False
        seconds = max(side.seconds for side in measurement.sides if _has_open_pass(side))
        if seconds * (1 + _TIMEOUT_MARGIN / measurement.rounds) >= self.plan.limits.timeout:
            explain(
                measurement.job,
                None,
                f"It stops after {measurement.rounds} of {wanted} rounds. They took {seconds:.3g} s, and another could"
                f" exceed the --timeout of {self.plan.limits.timeout:g} s.",
            )
            return False
        if measurement.rounds >= usual:
            explain(measurement.job, None, f"{reason} Adding round {measurement.rounds + 1}.")
        return True

    def _rounds_with_extras(self, measurement: Measurement, records: list[PassRecord], usual: int) -> tuple[int, str]:
        """Return how many rounds a job should have in all, and the reason for any beyond the `usual` ones.

        `records` are its open passes.
        """
        plan = self.plan
        throttled = max(len(record.disturbances.throttled) for record in records)
        wanted = usual + min(throttled, plan.rounds.extra)
        reason = f"The GPU was throttled in {plural(throttled, 'round')}."
        if plan.best_times and plan.slices.runs is None:
            if self.has_budget:
                wanted = plan.rounds.count * _MOST_BUDGET_FACTOR
                reason = f"Its batch has {self.batch_end - self.pool.clock():.1f} s of the budget left."
            elif self._can_make_up_for_slow_core(measurement, records):
                processes_met = min(trust.processes_at_full_speed(record, self.speed) for record in records)
                if processes_met < _FULL_SPEED_PROCESSES:
                    wanted += plan.rounds.extra
                    reason = (
                        f"The core was slow or busy: it ran at full speed in {processes_met} of"
                        f" {plural(measurement.rounds, 'round')}, and a best time needs {_FULL_SPEED_PROCESSES}."
                    )
        missing = _rounds_missing(measurement) if plan.best_times else 0
        if missing and wanted < measurement.rounds + missing <= _MOST_ROUNDS_FOR_A_TIME:
            wanted = measurement.rounds + missing
            reason = "Other processes were using the CPU, and too few undisturbed rounds are left for a time."
        if measurement.least_rounds > measurement.rounds:
            wanted = max(wanted, measurement.least_rounds)
            reason = "Its first rounds fell in a slow period, as the speed of later cases has shown."
        return wanted, reason

    @staticmethod
    def _can_make_up_for_slow_core(measurement: Measurement, records: list[PassRecord]) -> bool:
        """Return whether further rounds could improve the job's best times: it is a lone, short call on a CPU."""
        is_lone_on_cpu = len(measurement.sides) == 1 and not measurement.job.is_on_accelerator
        return is_lone_on_cpu and _are_short_enough_to_visit(records)


def batch_seconds_for(jobs: Sequence[Job], plan: Plan) -> float:
    """Return how long a batch's first round should last, which is longer where workers are slow to start."""
    has_gpu = any(job.is_on_accelerator for job in jobs)  # its context starts as slowly as a new interpreter
    return plan.rounds.batch_seconds * (_NEW_INTERPRETER_FACTOR if has_gpu or not processes.CAN_FORK else 1)


def _describe_machine(pool: Pool, side: SideRecord) -> None:
    """Record the environment that a side will run in, and the flags that follow from it."""
    side.environment = pool.environment(side.side.launch, side.side.settings)
    if pool.is_in_callers_process:
        side.note(Flag.IN_PROCESS)
    if pool.has_fewer_threads(side.side.settings):
        side.note(Flag.FEWER_THREADS)


def _open_passes(measurement: Measurement) -> list[PassRecord]:
    """Return the passes of all of a job's sides that are still being measured."""
    return [record for side in measurement.sides for record in side.passes.values() if record.is_open]


def _rounds_missing(measurement: Measurement) -> int:
    """Return how many more undisturbed rounds a job needs for each of its open passes to keep its time."""
    passes = [(side, record) for side in measurement.sides for record in side.passes.values() if record.is_open]
    return max(trust.rounds_missing(side, record) for side, record in passes)


def _has_open_pass(side: SideRecord) -> bool:
    return any(record.is_open for record in side.passes.values())


def _are_short_enough_to_visit(records: Sequence[PassRecord]) -> bool:
    """Return whether the shortest slice of each of these passes can fit within a moment of full speed."""
    return all(record.cost.cost_us * record.cost.least_calls < sizing.LONGEST_VISITED_US for record in records)


def _needs_own_process(pool: Pool, job: Job) -> bool:
    """Return whether a job's time would depend on what its worker has run before.

    Kernels remember the shapes that they have seen, which matters if each call is to be new. An allocator that opperf
    cannot steer remembers what was freed. That is not worth an import of torch, which is what a process costs where
    there is no fork.
    """
    has_unsteered_heap = any(
        side.settings.device == "cpu" and not pool.controls_heap(side.launch, side.settings) for side in job.sides
    )
    return (has_unsteered_heap and processes.CAN_FORK) or not all(side.subject.repeat for side in job.sides)
