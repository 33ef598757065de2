"""Measuring on a Dask cluster. A job stays on one machine, which measures one job at a time, or one for each GPU."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmark.base.errors import UsageError, describe
from benchmark.base.progress import tell
from benchmark.base.publishing import environment_id
from benchmark.base.settings import Launch, Settings
from benchmark.base.units import plural
from benchmark.base.vocabulary import Status
from benchmark.measure import schedule
from benchmark.measure.cluster.dask_link import Lost
from benchmark.measure.cluster.dask_workers import DaskWorker, DaskWorkers
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.cluster.remote_pool import Payload, RemotePool
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.plan import Plan
from benchmark.process.messages import Failure, ResolvedSettings, UserObjects
from benchmark.process.pool import Pool
from benchmark.process.requests import Reply, Request

_FIRST_JOBS = 8
_GROWTH = 4
_BATCHES = 10  # of the local schedule in one request: what a lost worker costs at most
_LOSSES_TOGETHER, _MOST_LOSSES = 2, 4  # a job that may be what kills its workers runs alone, and then not at all


class Cluster(Pool):
    """A pool whose workers are on other machines. This one needs neither their hardware nor torch."""

    def __init__(self, scheduler: Any, objects: UserObjects, files: PackedFiles) -> None:
        super().__init__(objects)
        self.remotes = DaskWorkers(scheduler, Payload(objects, files))
        self.asked: list[tuple[Launch, Settings]] = []
        self.kinds: dict[str, set[tuple[str, ...]]] = {}  # the environments of each machine's Dask workers

    def __exit__(self, kind: object = None, *exception: object) -> None:
        self.remotes.close()
        super().__exit__(kind, *exception)

    def start(self, launches: Iterable[Launch], layouts: int = 1) -> None:
        """Each machine starts its interpreters when it is first asked."""

    def query(self, launch: Launch, request: Request[Reply]) -> Reply:
        for _ in range(_MOST_LOSSES):
            for answer in self.remotes.ask(self.remotes.present()[:1], RemotePool.query, launch, request).values():
                if isinstance(answer, Exception):
                    raise UsageError(describe(answer))
                return answer
        raise UsageError(f"{_MOST_LOSSES} Dask workers in a row were lost while the cases were listed")

    def resolve_settings(self, launch: Launch, settings: Settings) -> ResolvedSettings:
        """Fixes the device: by default a GPU, if any machine has one. Each machine keeps its own other defaults."""
        found: dict[DaskWorker, Any] = {}
        while not found:
            for remote, answer in self.remotes.ask(
                self.remotes.present(), RemotePool.resolve_settings, [(launch, settings)]
            ).items():
                if isinstance(answer, Exception):
                    self.remotes.leave_out(remote, answer)
                else:
                    found[remote] = answer[0]
        best = max(found.values(), key=lambda one: one.settings.device != "cpu")
        fixed = replace(best.settings, threads=settings.threads)
        self.asked.append((launch, fixed))
        return best._replace(settings=fixed)

    def measure(
        self, jobs: Sequence[Job], plan: Plan, advance: schedule.Advance, after_round: schedule.AfterRound | None
    ) -> Iterator[list[Measurement]]:
        for finished in _Dispatch(self, jobs, plan, after_round).run():
            advance(len(finished))
            yield finished


def _kind(remote: DaskWorker) -> tuple[str, ...]:
    return tuple(environment_id(one.environment) for one in remote.settled.values())


class _Dispatch:
    """Hands each free machine a share of the waiting jobs, until every job has exactly one measurement."""

    def __init__(
        self, cluster: Cluster, jobs: Sequence[Job], plan: Plan, after_round: schedule.AfterRound | None
    ) -> None:
        self.cluster, self.remotes, self.jobs, self.plan = cluster, cluster.remotes, jobs, plan
        self.after_round = after_round
        self.waiting = list(range(len(jobs)))
        self.away: dict[DaskWorker, tuple[list[Measurement], float]] = {}
        self.sizes: dict[DaskWorker, int] = {}
        self.losses: Counter[int] = Counter()
        self.seconds = _BATCHES * schedule.batch_seconds_for(jobs, plan)

    def run(self) -> Iterator[list[Measurement]]:
        while self.waiting or self.away:
            present = self.remotes.present()
            self.remotes.tell_complaints()
            for remote in present:
                if self.waiting and remote.future is None:
                    self._employ(remote, present)
            for remote, answer in self.remotes.answers():
                if finished := self._receive(remote, answer):
                    yield finished

    def _employ(self, remote: DaskWorker, present: list[DaskWorker]) -> None:
        if not remote.settled:  # for which it imports torch, and that would show in a neighbour's times on a CPU
            if not any(remote.disturbs(other) and not other.gpus for other in self.away):
                self.remotes.send(remote, RemotePool.resolve_settings, self.cluster.asked)
            return
        busy = [other for other in present if other.future is not None and (other.settled or not remote.gpus)]
        if any(map(remote.disturbs, busy)):
            return
        kinds = {_kind(other) for other in present if other.settled}
        mine = [number for number in self.waiting if self._suits(self.jobs[number], _kind(remote), kinds)]
        rivals = len(present) if remote.gpus else len({other.hardware.machine for other in present})
        numbers = mine[: min(self.sizes.get(remote, _FIRST_JOBS), math.ceil(len(mine) / rivals))]
        if any(self.losses[number] >= _LOSSES_TOGETHER for number in numbers):
            numbers = numbers[:1]
        if numbers:
            taken = set(numbers)
            self.waiting = [number for number in self.waiting if number not in taken]
            blanks = [self._blank(number, remote) for number in numbers]
            self.away[remote] = blanks, time.monotonic()
            self.remotes.send(remote, RemotePool.measure, blanks, sorted(remote.gpus), self.plan, self.after_round)

    def _suits(self, job: Job, kind: tuple[str, ...], present: set[tuple[str, ...]]) -> bool:
        """A job that has been measured before goes to a like machine, as long as there is one."""
        like = self.cluster.kinds.get(job.machine or "", set()) & present
        return not like or kind in like

    def _blank(self, number: int, remote: DaskWorker) -> Measurement:
        blank = Measurement.of(replace(self.jobs[number], machine=remote.hardware.machine), self.plan.passes, number)
        for record in blank.sides:
            side = record.side
            settled = remote.settled[side.launch, replace(side.settings, backend="eager")]
            record.side = replace(side, settings=replace(settled.settings, backend=side.settings.backend))
            record.environment = settled.environment
        return blank

    def _receive(self, remote: DaskWorker, answer: Any) -> list[Measurement]:
        blanks, start = self.away.pop(remote, ([], 0.0))
        if isinstance(answer, Lost):
            return self._lose(blanks)
        if isinstance(answer, Exception):
            self.remotes.leave_out(remote, answer)
            return self._lose(blanks, describe(answer))
        if not blanks:
            keys = [(launch, replace(settings, backend="eager")) for launch, settings in self.cluster.asked]
            remote.settled = dict(zip(keys, answer, strict=True))
            self.cluster.kinds.setdefault(remote.hardware.machine, set()).add(_kind(remote))
            return []
        self.sizes[remote] = math.ceil(len(blanks) * min(self.seconds / (time.monotonic() - start), _GROWTH))
        return answer

    def _lose(self, blanks: list[Measurement], cause: str = "a Dask worker was lost") -> list[Measurement]:
        """Returns those that are given up."""
        self.losses.update(blank.number for blank in blanks)
        again = [blank.number for blank in blanks if self.losses[blank.number] < _MOST_LOSSES]
        self.waiting[:0] = again
        if again:
            tell(f"{cause}; {plural(len(again), 'case')} will run again")
        given_up = [blank for blank in blanks if blank.number not in again]
        for record in (record for blank in given_up for record in blank.sides):
            record.fail(Failure(Status.CRASHED, f"tried {_MOST_LOSSES} times, and each time {cause}"))
        return given_up
