"""A made-up machine: workers that run nothing, and a clock that moves by what their calls would have taken."""

import copy
import signal
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest

from benchmark.base.vocabulary import Status
from benchmark.calls.tree import tensors_of
from benchmark.commands.run import command as run_command
from benchmark.models.graph_summary import NodeSummary
from benchmark.process import pool
from benchmark.process.messages import (
    Behaviour,
    CaseFacts,
    Difference,
    Failure,
    InstructionCounts,
    MemoryAndWorkCounts,
    Opened,
    Profiled,
    Replayed,
    ResolvedSettings,
    SingleTimes,
    Sources,
    Timing,
)
from benchmark.process.processes import RequestFailed

PLAN = run_command.PLAN


@dataclass
class Visit:
    """What an operator's script is told before each of its calls is timed, and may change."""

    process: int  # how many workers had the case before this one
    request: int  # how many times this worker has timed it; the first call is -1
    direction: str
    backend: str
    now: float
    is_awake: bool  # other calls came just before
    text: str  # of the case
    interpreter: int  # the fork server's number
    returns_memory: bool  # glibc returns the memory of each call
    value_sets: int  # that it rotates through
    call_us: float = 10
    is_in_step: bool = False
    reference_us: float = 20
    cycles_us: float = 4
    page_faults: int = 0  # of a call
    is_growing: bool = False  # those are of a heap that grows
    waiting: float = 0
    trouble: str | None = None  # hang, crash or raise


class Machine:
    def __init__(self):
        self.now, self.scripts, self.workers, self.servers = 0.0, {}, [], 0
        self.prepared = Counter()  # by case and backend
        self.timed = []  # the worker, operator and turn of each slice
        self.visited = []  # the time and operator of each visit
        self.free_cores, self.room = 4, 1000
        self.environment, self.accelerators, self.imports, self.profiled = {}, (), [], Profiled([], [], True)
        self.cores, self.details = 2, MemoryAndWorkCounts()  # that a call keeps busy, and its memory and work
        self.behaviours, self.controls_heap = {}, True  # by operator, what examining it shows
        self.pauses = {}  # by operator: every so many calls, one takes this much longer
        self.replays = []  # the counts of each
        self.during_hang = self.while_warming = lambda: None

    def server(self, launch):
        self.servers += 1
        return SimpleNamespace(worker=partial(FakeWorker, self, self.servers), close=lambda: None, wait=lambda: None)

    def workers_of(self, op):
        return list(dict.fromkeys(worker for worker, name, _ in self.timed if name == op))


class FakeWorker:
    def __init__(self, machine, server, modules):
        self.machine, self.alive, self.paused = machine, True, False
        self.server, self.modules, self.pid, self.requests = server, modules, 1000 + len(machine.workers), []
        self.slots, self.held = {}, {}  # what the parent knows it to hold, and what it holds
        self.kept, self.jobs = [], set()
        machine.workers.append(self)

    def signal(self, number):
        self.paused = number == signal.SIGSTOP

    def close(self):
        self.alive = False

    def request(self, request, seconds, on_one_core):
        assert self.alive and not self.paused
        assert all(other.paused for other in self.machine.workers if other.alive and other is not self)
        self.seconds, self.is_awake = seconds, False
        self.requests.append(type(request).__name__)
        return getattr(self, type(request).__name__)(**vars(request))

    def _visit(self, held, **known):
        visit = Visit(
            held.process,
            held.requests,
            held.direction,
            held.backend,
            self.machine.now,
            self.is_awake,
            held.text,
            self.server,
            known.pop("returns_memory", False),
            held.value_sets,
            **known,
        )
        held.requests += 1
        self.machine.scripts.get(held.op, lambda visit: None)(visit)
        if visit.trouble == "raise":
            raise RequestFailed(Failure(Status.ERROR, "ValueError: no"))
        if visit.trouble == "hang":
            self.machine.during_hang()
            self.machine.now += self.seconds
        if visit.trouble:
            self.close()
            raise RequestFailed(
                Failure(Status.TIMEOUT if visit.trouble == "hang" else Status.CRASHED, visit.trouble, fatal=True)
            )
        return visit

    def ResolveSettings(self, settings):
        settled = replace(settings, device=settings.device or "cpu", threads=settings.threads or 4)
        uuid = None if settled.device == "cpu" else "0123-abcd"
        return ResolvedSettings(
            settled,
            {"cores": 4, **self.machine.environment},
            uuid,
            self.machine.accelerators,
            self.machine.controls_heap,
        )

    def IdentifyCases(self, cases, selection=None):
        return [replace(case, op=case.calls[0].op) for case in cases]

    def FindDomains(self, cases):
        return [[[None] * len(tensors_of(call)) for call in case.calls] for case in cases]

    def Prepare(self, slot, case, settings, seed, facts, is_private):
        key = case.text, settings.backend
        process = self.machine.prepared[key]
        self.held[slot] = SimpleNamespace(
            op=case.op or case.text, text=case.text, backend=settings.backend, process=process, value_sets=1, calls=0
        )
        self.machine.prepared[key] += 1
        self.machine.now += 0.01

    def OpenPass(self, slot, direction):
        self.held[slot].direction, self.held[slot].requests = direction, -1
        first_us = self._visit(self.held[slot]).call_us
        self.machine.now += first_us / 1e6
        return Opened(
            first_us,
            CaseFacts(self.held[slot].text, runs_users_code=self.held[slot].op in self.machine.pauses),
            None,
            1,
        )

    def _timing(self, held, visit, calls):
        period, pause_us = self.machine.pauses.get(held.op, (1, 0))
        pauses, held.calls = (held.calls + calls) // period - held.calls // period, held.calls + calls
        time_us, faults = calls * visit.call_us + pauses * pause_us, calls * visit.page_faults
        return Timing(time_us, visit.reference_us, faults, visit.waiting, visit.cycles_us, faults * visit.is_growing)

    def ExaminePass(self, slot, tries_values):
        held, known = self.held[slot], self.machine.behaviours
        found = known.get((held.op, held.backend)) or known.get(held.op, Behaviour(call_us=10))
        return found if tries_values else found._replace(value_sets=1)

    def AdaptPass(self, slot, maps_blocks, value_sets, weight_sets):
        self.held[slot].value_sets, self.held[slot].weight_sets = value_sets, weight_sets

    def TimeSlices(self, slices):
        timings = []
        for turn in slices:
            self.is_awake |= turn.untimed > 0 or turn.calls > 10
            visit = self._visit(held := self.held[turn.slot], returns_memory=turn.returns_memory)
            self.machine.timed.append((self, held.op, turn))
            held.calls += turn.untimed
            timings.append(self._timing(held, visit, turn.calls))
            self.machine.now += (timings[-1].time_us + turn.untimed * visit.call_us) / 1e6
        return timings

    def ReplayStep(self, slots, order, seconds, limit_us, patience):
        counts = [(slot, order.count(number)) for number, slot in enumerate(slots)]
        self.machine.order = [self.held[slots[number]].op for number in order]
        self.machine.replays.append(
            {self.held[slot].op: (n, getattr(self.held[slot], "weight_sets", 1)) for slot, n in counts}
        )
        self.machine.now += seconds
        visits = [(self.held[slot], self._visit(self.held[slot], is_in_step=True), count) for slot, count in counts]
        return [Replayed([visit.call_us] * count, self._timing(held, visit, count)) for held, visit, count in visits]

    def HoldPass(self, slot, made_bytes):
        if len(self.kept) >= self.machine.room:
            return None
        self.kept.append(copy.copy(self.held[slot]))
        return len(self.kept) - 1

    def Visit(self, number, is_held, calls, limit_us, patience, insist):
        held, self.is_awake, end = (self.kept if is_held else self.held)[number], True, self.machine.now + patience
        while (visit := self._visit(held)).reference_us > limit_us and self.machine.now < end:
            self.machine.now += 0.005
        if visit.reference_us > limit_us and not insist:
            return None
        self.machine.visited.append((self.machine.now, held.op))
        self.machine.now += max(2 * calls * visit.call_us / 1e6, 0.001)
        return self._timing(held, visit, calls)

    def TimeSingly(self, slot, calls, untimed):
        self.is_awake = untimed > 0
        visit = self._visit(held := self.held[slot])
        return SingleTimes([self._timing(held, visit, 1).time_us for _ in range(calls)], visit.waiting)

    def TimeCpu(self, slot, calls):
        return calls * 10.0 * self.machine.cores, calls * 10.0

    def Release(self, keep_slots):
        self.held = self.held if keep_slots else {}
        return self.machine.imports

    def ListNodes(self, origin):
        return [NodeSummary("op", "", "", "", str(n), ((n - 1, 0),), (n + 1,)) for n in range(16)]

    def FindUnknown(self, cases):
        return [None] * len(cases)

    def ListSources(self):
        return Sources()

    is_answering, device = False, None
    WarmUpDevice = lambda self, device, seconds: self.machine.while_warming()  # noqa: E731
    Load = ApplySettings = PackOutputs = lambda self, **request: None
    CompareOutputs = CheckAccuracy = lambda self, **request: Difference(0.0, None)
    ChangeValues = lambda self, slots, **request: [None] * len(slots)  # noqa: E731
    TimePageFault = lambda self, limit_us: 2.0  # noqa: E731
    ListFlags = lambda self, slot: []  # noqa: E731
    CountInstructions = lambda self, slot: InstructionCounts(1, [700], 0)  # noqa: E731
    CountDetails = lambda self, slot: self.machine.details  # noqa: E731
    Profile = lambda self, slot, calls: self.machine.profiled  # noqa: E731


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    monkeypatch.setattr(pool, "ForkServer", made.server)
    monkeypatch.setattr(pool, "free_cores", lambda wanted: min(wanted, made.free_cores))
    monkeypatch.setattr(run_command, "PLAN", PLAN)
    monkeypatch.setattr(pool.Pool, "clock", staticmethod(lambda: made.now))
    monkeypatch.setattr(pool.Pool, "sleep", staticmethod(lambda seconds: setattr(made, "now", made.now + seconds)))
    return made
