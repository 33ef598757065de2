"""The pool that stands for a Dask cluster: it submits batches of jobs as tasks, and collects their measurements."""

from __future__ import annotations

import math
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any, NamedTuple

from benchmark.base.errors import UsageError, describe
from benchmark.base.progress import tell
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import Status
from benchmark.measure import schedule
from benchmark.measure.cluster.admission import Admission
from benchmark.measure.cluster.connection import REPLY_SECONDS, Connection
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.cluster.remote_pool import Machine, PoolClosed, RemotePool, call_pool
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.plan import Plan
from benchmark.process.messages import Failure, ResolvedSettings, UserObjects
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply, Request

_FIRST_TASK_JOBS = 8  # before it is known how long a job takes
_MOST_GROWTH = 4  # of the number of jobs, from one task to the next
_BATCHES_A_TASK = 10  # a task is to last this many of a machine's own batches; a lost worker costs no more
_LOSSES_TOGETHER = 2  # after these, a job may be what kills its workers, and gets a task to itself
_MOST_LOSSES = 4  # after these, a job that was lost by itself is given up


class Cluster(Pool):
    """A pool whose workers are on other machines. This machine needs neither their hardware nor torch."""

    def __init__(self, scheduler: Any, objects: UserObjects, files: PackedFiles) -> None:
        super().__init__(objects)
        self.dask = Connection(scheduler)
        self.admission = Admission(self.dask, objects, files)
        self._kinds: dict[str | None, set[tuple[str, ...]]] = defaultdict(set)  # by machine, lost ones too
        self._told: set[str] = set()

    def __exit__(self, kind: object = None, *exception: object) -> None:
        self.admission.close()
        self.dask.close()
        super().__exit__(kind, *exception)

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        """Do nothing: each machine starts its interpreters when it first needs them."""

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        """Have any one machine answer a request that involves no timing."""
        for _ in range(_MOST_LOSSES):
            address = next(iter(self.admission.workers()))
            replies = self.dask.call([address], call_pool, self.admission.run, RemotePool.query, launch, request)
            for reply in replies.values():
                if not isinstance(reply, Exception):
                    return reply
                if not isinstance(reply, PoolClosed):
                    raise UsageError(describe(reply))
                self.admission.reject(address, reply)
        raise UsageError(f"{_MOST_LOSSES} Dask workers in a row were lost while the cases were listed")

    def resolve_settings(self, launch: Launch, settings: Settings) -> ResolvedSettings:
        """Fix the device for all machines: by default a GPU, if any has one. Each keeps its own default threads."""
        earlier = self.admission.required
        self.admission.require([*earlier, (launch, settings)])
        offers = [machine.settings[launch, settings] for machine in self.admission.workers().values()]
        best = max(offers, key=lambda offer: offer.settings.device != "cpu")
        common = replace(best.settings, threads=settings.threads)
        self.admission.require([*earlier, (launch, common)])
        return best._replace(settings=common)

    def measure(
        self, jobs: Sequence[Job], plan: Plan, after_round: schedule.AfterRound | None
    ) -> Iterator[list[Measurement]]:
        """Yield the measurements of each task as it ends. Every job gets exactly one."""
        return _Tasks(self, jobs, plan, after_round).run()

    def independent_workers(self) -> dict[str, Machine]:
        """Return workers that can all measure at once: one for each machine, or for each of its GPUs."""
        chosen: dict[str, Machine] = {}
        for address, machine in self.admission.workers().items():
            self._kinds[machine.name].add(machine.kind)
            if not any(map(machine.disturbs, chosen.values())):
                chosen[address] = machine
        for refusal in self.admission.refusals:
            if refusal not in self._told:
                self._told.add(refusal)
                tell(f"a Dask worker is left out: {refusal}")
        return chosen

    def workers_like(self, name: str | None, workers: dict[str, Machine]) -> tuple[str, ...]:
        """Return the workers whose machines are like the named one, or all of them if none is."""
        alike = tuple(address for address, machine in workers.items() if machine.kind in self._kinds[name])
        return alike or tuple(workers)


class _Task(NamedTuple):
    """A batch of jobs that Dask has been given."""

    numbers: list[int]  # of its jobs
    workers: dict[str, Machine]  # that may run it
    submitted: float


class _Tasks:
    """The Dask tasks that measure one set of jobs.

    There are only as many at a time as there are workers, because a task cannot go to a worker that joined after it
    was submitted, and because Dask blames a worker's death on every task that was queued there.
    """

    def __init__(
        self, cluster: Cluster, jobs: Sequence[Job], plan: Plan, after_round: schedule.AfterRound | None
    ) -> None:
        self._cluster, self._jobs, self._plan, self._after_round = cluster, jobs, plan, after_round
        self._waiting = set(range(len(jobs)))
        self._running: dict[Any, _Task] = {}  # by future
        self._losses: Counter[int] = Counter()
        self._task_jobs = _FIRST_TASK_JOBS
        self._task_seconds = _BATCHES_A_TASK * schedule.batch_seconds_for(jobs, plan)

    def run(self) -> Iterator[list[Measurement]]:
        try:
            while self._waiting or self._running:
                workers = self._cluster.independent_workers()
                self._submit(workers)
                self._cluster.dask.wait(self._running)
                for future, task in list(self._running.items()):
                    if future.done() or task.workers.keys().isdisjoint(workers):  # then it would wait for ever
                        finished = self._collect(future, task)
                        del self._running[future]
                        future.release()
                        if finished:
                            yield finished
        finally:
            for future in self._running:
                future.release()

    def _submit(self, workers: dict[str, Machine]) -> None:
        """Submit waiting jobs until each worker has a task. A job that was measured before goes to a like machine."""
        queues: dict[tuple[str, ...], list[int]] = defaultdict(list)
        alike = {name: self._cluster.workers_like(name, workers) for name in {job.machine for job in self._jobs}}
        for number in sorted(self._waiting):
            queues[alike[self._jobs[number].machine]].append(number)
        for addresses, queue in queues.items():
            busy = sum(not task.workers.keys().isdisjoint(addresses) for task in self._running.values())
            while queue and busy < len(addresses):
                numbers = queue[: min(self._task_jobs, math.ceil(len(queue) / len(addresses)))]
                if any(self._losses[number] >= _LOSSES_TOGETHER for number in numbers):
                    numbers = numbers[:1]
                batch = {number: self._jobs[number] for number in numbers}
                call = (self._cluster.admission.run, RemotePool.measure, batch, self._plan, self._after_round)
                future = self._cluster.dask.submit(addresses, call_pool, *call)
                allowed = {address: workers[address] for address in addresses}
                self._running[future] = _Task(numbers, allowed, time.monotonic())
                self._waiting.difference_update(numbers)
                del queue[: len(numbers)]
                busy += 1

    def _collect(self, future: Any, task: _Task) -> list[Measurement]:
        """Return a task's measurements. If it has none, its jobs wait for another task or are given up."""
        from distributed import KilledWorker

        if not future.done():
            return self._retry(task)
        try:
            address, pickled = future.result(timeout=REPLY_SECONDS)
        except KilledWorker as error:  # Dask has run it again as often as it is set to
            return self._retry(task, losses=error.allowed_failures + 1)
        except (Exception, CancelledError):  # the result went with its worker, or the scheduler's connection broke
            return self._retry(task)
        reply = pickle.loads(pickled)
        if isinstance(reply, Exception):
            self._cluster.admission.reject(address, reply)
            return self._retry(task, describe(reply), losses=0 if isinstance(reply, PoolClosed) else 1)
        growth = min(self._task_seconds / (time.monotonic() - task.submitted), _MOST_GROWTH)
        self._task_jobs = math.ceil(len(task.numbers) * growth)
        return reply

    def _retry(self, task: _Task, cause: str = "its Dask worker was lost", losses: int = 1) -> list[Measurement]:
        """Put a failed task's jobs back, or return the `crashed` measurement of a job that has failed too often."""
        self._losses.update(dict.fromkeys(task.numbers, losses))
        number, *others = task.numbers
        if others or self._losses[number] < _MOST_LOSSES:
            self._waiting.update(task.numbers)
            return []
        crashed = next(iter(task.workers.values())).blank_measurement(self._jobs[number], self._plan, number)
        for record in crashed.sides:
            record.fail(Failure(Status.CRASHED, f"it was tried {self._losses[number]} times; the last time, {cause}"))
        return [crashed]
