"""The workers of one job in one round: where each side runs, how long it may take, and whose fault a failure is."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from benchmark.base.backend_names import has_own_runtime
from benchmark.base.vocabulary import Flag, Status
from benchmark.measure.jobs import Measurement, OutOfTime, PassRecord, SideRecord
from benchmark.measure.sampling import TimeLimits
from benchmark.process.messages import Behaviour, Failure, Opened, Reaction, SliceOrder, Timing
from benchmark.process.nvml import IDLE
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed, Slot, Worker
from benchmark.process.requests import ChangeValues, ExaminePass, OpenPass, Prepare, Release, Reply, Request, TimeSlices

_PROFILER_SECONDS, _DEVICE_PROFILER_SECONDS, _PROFILER_CALLS = 8, 60, 40
_RESTS = (0.05, 0.1, 0.2)  # seconds


class SideFailed(Exception):
    """The failure has been recorded. The round has to start again with what is left of the job."""


class JobWorkers:
    """Sides are known by their place in the job."""

    def __init__(
        self,
        pool: Pool,
        measurement: Measurement,
        sides: Sequence[int],
        limits: TimeLimits,
        seed: int,
        keeps_subjects: bool,
        guards: bool,
    ) -> None:
        self._pool, self._measurement, self.records = pool, measurement, measurement.sides
        self._limits, self._seed, self._keeps_subjects = limits, seed, keeps_subjects
        self.direction: str | None = None  # of the pass under way
        self.is_guarded = guards and len(self.records) > 1
        self.workers: dict[int, Worker] = {}
        self._slots: dict[int, Slot] = {}
        pool.start(self.records[side].side.launch for side in sides)
        for side in sides:
            launch, settings = self.records[side].side.launch, self.records[side].side.settings
            # Two pools of threads in one process would each spin through the other's turn.
            has_own_pool = settings.threads != 1 and has_own_runtime(settings.backend)
            is_apart = has_own_pool or (measurement.job.apart and side > 0)
            self.workers[side] = pool.worker(launch, settings, side + 1 if is_apart else 0)
            self.workers[side].jobs.add(measurement.number)

    def slot(self, side: int) -> int:
        return self._slots[side].number

    def pass_of(self, side: int) -> PassRecord:
        assert self.direction is not None
        return self.records[side].passes[self.direction]

    def prepare(self, side: int) -> None:
        record, held = self.records[side], self.workers[side].slots
        key = side, record.side.subject.text, record.side.settings
        if key not in held:
            case, settings, is_private = record.side.subject, record.side.settings, self.is_guarded
            self.ask(side, Prepare(len(held), case, settings, self._seed, record.facts, is_private))
            held[key] = Slot(len(held))
            record.preparations += 1
        self._slots[side] = held[key]

    def open(self, side: int) -> Opened | None:
        slot = self._slots[side]
        assert self.direction is not None
        if slot.direction != self.direction:
            slot.direction = slot.behaviour = None
            slot.opened, slot.direction = self.ask(side, OpenPass(slot.number, self.direction)), self.direction
        return slot.opened

    def examine(self, side: int, tries_values: bool) -> Behaviour:
        """A subject that a worker keeps from job to job is examined once."""
        slot = self._slots[side]
        slot.behaviour = slot.behaviour or self.ask(side, ExaminePass(slot.number, tries_values))
        return slot.behaviour

    def time(self, turns: Sequence[SliceOrder]) -> list[Timing]:
        """Here a turn's `slot` is its side."""
        timings = []
        for _, group in itertools.groupby(turns, key=lambda turn: self.workers[turn.slot]):
            together = list(group)
            request = TimeSlices([turn._replace(slot=self.slot(turn.slot)) for turn in together])
            timings += self._ask(list({turn.slot for turn in together}), request)
        return timings

    def warm_up_gpu(self, sides: Sequence[int]) -> None:
        """Bring an idle GPU's clock up, right before a sample."""
        for side in sides:
            launch, settings = self.records[side].side.launch, self.records[side].side.settings
            try:
                self._pool.warm_up_gpu(self.workers[side], launch, settings)
            except RequestFailed as refusal:
                if refusal.failure.fatal:
                    self.records[side].fail(refusal.failure, self.direction)
                    raise SideFailed from None

    def watch_gpu(self, sides: Sequence[int], round_number: int) -> None:
        """Right after a sample. A throttled GPU is given a while to recover."""
        for record in (self.records[side] for side in sides):
            if (state := self._pool.gpu_state(record.side.launch, record.side.settings)) is None:
                continue
            record.gpu_states.append(state)
            if state.other_processes:
                record.note(Flag.SHARED_GPU)
            if state.is_throttled:
                record.passes[str(self.direction)].disturbances.throttled.add(round_number)
        for record in (self.records[side] for side in sides):
            for seconds in _RESTS if round_number in record.passes[str(self.direction)].disturbances.throttled else ():
                state = self._pool.gpu_state(record.side.launch, record.side.settings)
                if state and state.is_throttled and state.reasons != (IDLE,):
                    self._pool.sleep(seconds)

    def can_afford(self, side: int, calls: int) -> bool:
        """What is optional is left out, rather than have it cost a slow case its row."""
        return self.pass_of(side).cost.cost_us * calls / 1e6 < self.seconds_left(side) / 8

    def change_values(self, sides: Sequence[int], variant: int) -> dict[int, Reaction]:
        fixed = tuple({n for side in sides if (facts := self.records[side].facts) for n in facts.fixed})
        found: dict[int, Reaction] = {}
        for worker in dict.fromkeys(self.workers[side] for side in sides):
            together = [side for side in sides if self.workers[side] is worker]
            reactions = self._ask(together, ChangeValues([*map(self.slot, together)], variant, fixed))
            found |= {side: one for side, one in zip(together, reactions, strict=True) if one}
        return found

    def release(self) -> None:
        # A worker whose request Ctrl-C has cut short would answer that one.
        ready = {worker: side for side, worker in self.workers.items() if worker.alive and not worker.is_answering}
        for worker, side in ready.items():
            with contextlib.suppress(RequestFailed):
                modules = self._pool.request(worker, Release(self._keeps_subjects), self._limits.timeout)
                self._pool.note_imports(self.records[side].side.launch, modules)
            self._pool.note_sources(self.records[side].side.launch, worker)
            if not self._keeps_subjects:
                worker.slots.clear()

    def spare_seconds(self, side: int) -> float:
        """Return the time that an optional measurement may take, within the time-out and the budget."""
        return min(self.seconds_left(side), self._limits.deadline - self._pool.clock()) / 8

    def seconds_left(self, side: int) -> float:
        return self._limits.timeout - self.records[side].seconds

    def ask(self, side: int, request: Request[Reply]) -> Reply:
        return self._ask([side], request)

    def ask_if_able(self, side: int, request: Request[Reply]) -> Reply | None:
        """For what is no fault of the side's if it fails."""
        try:
            return self._pool.request(self.workers[side], request, self._limits.timeout)
        except RequestFailed:
            if not self.workers[side].alive:
                raise SideFailed from None
            return None

    def ask_profiler(self, side: int, request: Request[Reply]) -> Reply:
        """A call of some 100,000 operators keeps the profiler for minutes. Then the pass goes without it."""
        record = self.pass_of(side)
        start_up = _PROFILER_SECONDS if self.records[side].side.settings.device == "cpu" else _DEVICE_PROFILER_SECONDS
        try:
            return self._ask([side], request, start_up + _PROFILER_CALLS * record.cost.cost_us * record.cost.step / 1e6)
        except RequestFailed:
            record.profile.has_failed = True
            self.records[side].note(Flag.UNPROFILED)
            raise SideFailed from None

    def _ask(self, sides: Sequence[int], request: Request[Reply], patience: float | None = None) -> Reply:
        """Charges the request's time, or its failure, to these sides of one worker.

        With `patience`, the pass can do without the reply. The request gets no more seconds, and raises Refused.
        """
        limits, records, start = self._limits, [self.records[side] for side in sides], self._pool.clock()
        if start >= limits.deadline:
            raise OutOfTime
        compiles = isinstance(request, OpenPass) and records[0].side.settings.backend != "eager"
        # At most two shares, or one hung side of twenty would hold the run for twenty time-outs.
        limit = limits.compile_timeout if compiles else min(map(self.seconds_left, sides)) * min(len(sides), 2)
        limit = limit if patience is None else min(limit, patience)
        # Ending a request ends its worker. With subjects that it keeps, only a compilation is worth that.
        seconds = min(limit, limits.deadline - start) if compiles or not self._keeps_subjects else limit
        worker = self.workers[sides[0]]
        try:
            reply = self._pool.request(worker, request, seconds)
        except RequestFailed as refusal:
            if refusal.failure.status == Status.TIMEOUT and seconds < limit:
                raise OutOfTime from None
            if patience is not None:
                raise
            if refusal.failure.lacks_memory and len(worker.jobs) > 1:  # another case may have kept it
                worker.close()
            elif len(records) > 1:  # there is no telling whose fault it was, until each has a process to itself
                self._measurement.separate()
            else:
                self._blame(records[0], refusal.failure, request, compiles, self._pool.clock() - start)
            raise SideFailed from None
        if not (compiles or self._keeps_subjects):
            for record in records:
                record.seconds += (self._pool.clock() - start) / len(records)
        return reply

    def _blame(self, record: SideRecord, failure: Failure, request: object, compiles: bool, seconds: float) -> None:
        is_spent = failure.status == Status.TIMEOUT and not compiles
        if is_spent:
            reason = f"not done within {self._limits.timeout:g} s; raise --timeout"
            if isinstance(request, OpenPass) and not record.passes[request.direction].first_us:
                record.passes[request.direction].at_least_us = seconds * 1e6
                reason = f"the first call had not returned after {seconds:.3g} s; raise --timeout"
            failure, record.seconds = failure._replace(reason=reason), self._limits.timeout
        elif failure.status == Status.TIMEOUT:
            reason = f"not compiled within {self._limits.compile_timeout:g} s; raise --compile-timeout"
            failure = failure._replace(reason=reason)
        if is_spent and self.direction == "backward" and (forward := record.passes.get("forward")) and forward.slices:
            record.fail(failure, "backward")
            forward.closed = True  # it keeps what it has
        record.fail(failure, None if is_spent else self.direction)
