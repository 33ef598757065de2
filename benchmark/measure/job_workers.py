"""The workers of one job in one round: where each side runs, how long it may take, and whose fault a failure is.

Every request of a round goes through `JobWorkers`, which charges its time to the sides that it was for. If a request
fails, the failure is recorded on its side, and `SideFailed` makes the round start again with the other sides. If it
was for several sides at once, nothing tells which of them failed, so the round starts again with a process for each.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from benchmark.base.backend_names import has_own_runtime
from benchmark.base.vocabulary import Flag, Status
from benchmark.measure.jobs import Measurement, OutOfTime, PassRecord, SideRecord
from benchmark.measure.sampling import TimeLimits
from benchmark.measure.verbose import explain
from benchmark.process.messages import Behaviour, Failure, Opened, Reaction, SliceOrder, Timing
from benchmark.process.nvml import IDLE
from benchmark.process.pool import Pool
from benchmark.process.processes import RequestFailed, Slot, Worker
from benchmark.process.requests import ChangeValues, ExaminePass, OpenPass, Prepare, Release, Reply, Request, TimeSlices

_PROFILER_SECONDS = 8  # that the profiler may take to start on a CPU
_DEVICE_PROFILER_SECONDS = 60  # the same on an accelerator, where it first attaches to the driver
_PROFILER_ROTATIONS = 40  # beyond that, a profile may take as long as this many unprofiled rotations
_REST_SECONDS = (0.05, 0.1, 0.2)  # that a throttled GPU rests, one after another, until it has recovered
_OPTIONAL_PARTS = 8  # an optional measurement may take one part in this many of the time that is left


class SideFailed(Exception):
    """A request has failed, and the failure has been recorded. The round starts again with what is left of the job."""


class JobWorkers:
    """Sends a job's requests to the workers that hold its sides. A side is known by its place in the job.

    A worker holds each side's subject in a numbered *slot*. The pass that `direction` names is the *open* one.
    """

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
        self._pool = pool
        self._measurement = measurement
        self._limits = limits
        self._seed = seed
        self._keeps_subjects = keeps_subjects
        self._slots: dict[int, Slot] = {}
        self.records = measurement.sides
        self.direction: str | None = None  # of the pass under way
        self.is_guarded = guards and len(self.records) > 1  # the sides are watched for false speed-ups
        self.by_side: dict[int, Worker] = {}
        pool.start(self.records[side].side.launch for side in sides)
        for side in sides:
            launch, settings = self.records[side].side.launch, self.records[side].side.settings
            # Two pools of threads in one process would each spin through the other's slices.
            has_own_threads = settings.threads != 1 and has_own_runtime(settings.backend)
            is_apart = has_own_threads or (measurement.job.apart and side > 0)
            self.by_side[side] = pool.worker(launch, settings, side + 1 if is_apart else 0)
            self.by_side[side].jobs.add(measurement.number)

    def slot(self, side: int) -> int:
        """Return the number under which the side's worker holds its subject."""
        return self._slots[side].number

    def pass_of(self, side: int) -> PassRecord:
        """Return the record of the side's open pass."""
        assert self.direction is not None
        return self.records[side].passes[self.direction]

    # The steps of a round

    def prepare(self, side: int) -> None:
        """Have the side's worker make its subject and inputs, unless it holds them already."""
        record = self.records[side]
        case, settings = record.side.subject, record.side.settings
        held = self.by_side[side].slots
        key = side, case.text, settings
        if key not in held:
            self.request(side, Prepare(len(held), case, settings, self._seed, record.facts, self.is_guarded))
            held[key] = Slot(len(held))
            record.preparations += 1
        self._slots[side] = held[key]

    def open(self, side: int) -> Opened | None:
        """Make the side ready to time the pass that `direction` names. Return None if it has no such pass."""
        slot = self._slots[side]
        assert self.direction is not None
        if slot.direction != self.direction:
            slot.direction = slot.behaviour = None
            slot.opened = self.request(side, OpenPass(slot.number, self.direction))
            slot.direction = self.direction
        return slot.opened

    def examine(self, side: int, tries_values: bool) -> Behaviour:
        """Return what the open pass's time depends on. A subject that is kept from job to job is examined once."""
        slot = self._slots[side]
        slot.behaviour = slot.behaviour or self.request(side, ExaminePass(slot.number, tries_values))
        return slot.behaviour

    def time(self, orders: Sequence[SliceOrder]) -> list[Timing]:
        """Time these slices in their order, and return a timing for each. Here an order's `slot` is its side."""
        timings = []
        for _, group in itertools.groupby(orders, key=lambda order: self.by_side[order.slot]):
            in_one_worker = list(group)
            request = TimeSlices([order._replace(slot=self.slot(order.slot)) for order in in_one_worker])
            timings += self._send(list({order.slot for order in in_one_worker}), request)
        return timings

    def change_values(self, sides: Sequence[int], variant: int) -> dict[int, Reaction]:
        """Write the same new values into the sides' inputs, and return how each side's next call has reacted."""
        fixed: set[int] = set()
        for side in sides:
            if facts := self.records[side].facts:
                fixed.update(facts.fixed)
        reactions: dict[int, Reaction] = {}
        for worker in dict.fromkeys(self.by_side[side] for side in sides):
            in_this_worker = [side for side in sides if self.by_side[side] is worker]
            slots = [self.slot(side) for side in in_this_worker]
            replies = self._send(in_this_worker, ChangeValues(slots, variant, tuple(fixed)))
            reactions |= {side: reaction for side, reaction in zip(in_this_worker, replies, strict=True) if reaction}
        return reactions

    def release(self) -> None:
        """End the round: the workers drop its subjects, unless the plan keeps them, and report what they imported."""
        # A worker whose request Ctrl-C has cut short would answer that one.
        ready = {worker: side for side, worker in self.by_side.items() if worker.alive and not worker.is_answering}
        for worker, side in ready.items():
            with contextlib.suppress(RequestFailed):
                modules = self._pool.request(worker, Release(self._keeps_subjects), self._limits.timeout)
                self._pool.note_imports(self.records[side].side.launch, modules)
            self._pool.note_sources(self.records[side].side.launch, worker)
            if not self._keeps_subjects:
                worker.slots.clear()

    # GPUs

    def warm_up_gpu(self, sides: Sequence[int]) -> None:
        """Bring an idle GPU's clock up, right before a sample."""
        for side in sides:
            record = self.records[side]
            try:
                self._pool.warm_up_gpu(self.by_side[side], record.side.launch, record.side.settings)
            except RequestFailed as error:
                if error.failure.fatal:
                    record.fail(error.failure, self.direction)
                    self._explain_failure(record, error.failure)
                    raise SideFailed from None

    def watch_gpu(self, sides: Sequence[int], round_number: int) -> None:
        """Record the state of each side's GPU, right after a sample. A throttled GPU is given a while to recover."""
        for side in sides:
            self._record_gpu_state(side, round_number)
        for side in sides:
            if round_number in self.pass_of(side).disturbances.throttled:
                self._let_gpu_recover(self.records[side])

    def _record_gpu_state(self, side: int, round_number: int) -> None:
        """Keep the GPU's state, and note if others use the GPU or it has lowered its clock in this round."""
        record = self.records[side]
        state = self._pool.gpu_state(record.side.launch, record.side.settings)
        if state is None:
            return
        record.gpu_states.append(state)
        if state.other_processes:
            record.note(Flag.SHARED_GPU)
        throttled = self.pass_of(side).disturbances.throttled
        if state.is_throttled and round_number not in throttled:
            throttled.add(round_number)
            clock = f"{state.sm_mhz} of {state.most_sm_mhz} MHz ({', '.join(state.reasons)})"
            explain(record.side, self.direction, f"In round {round_number + 1}, the GPU was throttled to {clock}.")

    def _let_gpu_recover(self, record: SideRecord) -> None:
        """Rest while the side's GPU is throttled. One whose clock is low from idleness would only get slower."""
        for seconds in _REST_SECONDS:
            state = self._pool.gpu_state(record.side.launch, record.side.settings)
            if state and state.is_throttled and state.reasons != (IDLE,):
                self._pool.sleep(seconds)

    # Time limits

    def seconds_left(self, side: int) -> float:
        """Return the time that the side has left before its time-out."""
        return self._limits.timeout - self.records[side].seconds

    def spare_seconds(self, side: int) -> float:
        """Return the time that an optional measurement may take, within the time-out and the budget."""
        return min(self.seconds_left(side), self._limits.deadline - self._pool.clock()) / _OPTIONAL_PARTS

    def can_afford(self, side: int, calls: int) -> bool:
        """Return whether so many optional calls fit well within the time-out, which must not cost a case its row."""
        return self.pass_of(side).cost.cost_us * calls / 1e6 < self.seconds_left(side) / _OPTIONAL_PARTS

    # Requests and their failures

    def request(self, side: int, request: Request[Reply]) -> Reply:
        """Send a request to the side's worker, and return the reply. Raise SideFailed or OutOfTime if none comes."""
        return self._send([side], request)

    def request_optional(self, side: int, request: Request[Reply]) -> Reply | None:
        """Send a request whose failure would be no fault of the side's. Return None if it fails."""
        try:
            return self._pool.request(self.by_side[side], request, self._limits.timeout)
        except RequestFailed as error:
            if not self.by_side[side].alive:
                message = (
                    f"Its worker ended in an optional measurement, so the round is repeated: {error.failure.reason}"
                )
                explain(self.records[side].side, self.direction, message)
                raise SideFailed from None
            return None

    def request_profiled(self, side: int, request: Request[Reply]) -> Reply:
        """Send a request that uses the profiler. If it fails or takes too long, the pass goes without a profile.

        A call of some 100,000 operators keeps the profiler busy for minutes.
        """
        side_record, record = self.records[side], self.pass_of(side)
        start_up = _PROFILER_SECONDS if side_record.side.settings.device == "cpu" else _DEVICE_PROFILER_SECONDS
        patience = start_up + _PROFILER_ROTATIONS * record.cost.cost_us * record.cost.rotation_calls / 1e6
        try:
            return self._send([side], request, patience)
        except RequestFailed as error:
            record.profile.has_failed = True
            side_record.note(Flag.UNPROFILED)
            message = f"The profiler failed or took over {patience:.0f} s, so it is left out: {error.failure.reason}"
            explain(side_record.side, self.direction, message)
            raise SideFailed from None

    def _send(self, sides: Sequence[int], request: Request[Reply], patience: float | None = None) -> Reply:
        """Send a request for these sides of one worker, and charge its time, or its failure, to them.

        With `patience`, the pass can do without the reply. The request then gets at most so many seconds, and its
        failure is raised as RequestFailed without being recorded.
        """
        limits = self._limits
        records = [self.records[side] for side in sides]
        start = self._pool.clock()
        if start >= limits.deadline:
            raise OutOfTime
        compiles = isinstance(request, OpenPass) and records[0].side.settings.backend != "eager"
        # At most two sides' shares, or one hung side of twenty would hold the run for twenty time-outs.
        limit = limits.compile_timeout if compiles else min(map(self.seconds_left, sides)) * min(len(sides), 2)
        if patience is not None:
            limit = min(limit, patience)
        # Ending a request ends its worker. With subjects that it keeps, only a compilation is worth that.
        seconds = min(limit, limits.deadline - start) if compiles or not self._keeps_subjects else limit
        worker = self.by_side[sides[0]]
        try:
            reply = self._pool.request(worker, request, seconds)
        except RequestFailed as error:
            failure = error.failure
            if failure.status == Status.TIMEOUT and seconds < limit:
                raise OutOfTime from None
            if patience is not None:
                raise
            if failure.lacks_memory and len(worker.jobs) > 1:
                worker.close()
                message = "It ran out of memory, which another case may have held. Trying again in a fresh worker."
                explain(self._measurement.job, self.direction, message)
            elif len(records) > 1:
                self._measurement.separate()
                message = f"A side failed. Trying again with a process for each, to see which: {failure.reason}"
                explain(self._measurement.job, self.direction, message)
            else:
                self._record_failure(records[0], failure, request, compiles, self._pool.clock() - start)
            raise SideFailed from None
        if not (compiles or self._keeps_subjects):
            for record in records:
                record.seconds += (self._pool.clock() - start) / len(records)
        return reply

    def _record_failure(
        self, record: SideRecord, failure: Failure, request: object, compiles: bool, seconds: float
    ) -> None:
        """Record a side's failure on the passes that it ends. `seconds` is how long the failed request has run."""
        if failure.status != Status.TIMEOUT:
            record.fail(failure, self.direction)
        elif compiles:
            reason = f"it was not compiled within {self._limits.compile_timeout:g} s; raise --compile-timeout"
            failure = failure._replace(reason=reason)
            record.fail(failure, self.direction)
        else:
            reason = f"it was not done within {self._limits.timeout:g} s; raise --timeout"
            if isinstance(request, OpenPass) and not record.passes[request.direction].first_us:
                record.passes[request.direction].at_least_us = seconds * 1e6
                reason = f"the first call had not returned after {seconds:.3g} s; raise --timeout"
            failure = failure._replace(reason=reason)
            record.seconds = self._limits.timeout
            if self.direction == "backward" and (forward := record.passes.get("forward")) and forward.slices:
                record.fail(failure, "backward")
                forward.closed = True  # it keeps what it has
            record.fail(failure)  # the side has no time left for any pass
        self._explain_failure(record, failure)

    def _explain_failure(self, record: SideRecord, failure: Failure) -> None:
        message = f"It failed in round {self._measurement.rounds + 1}, and gets no more samples: {failure.reason}"
        explain(record.side, self.direction, message)
