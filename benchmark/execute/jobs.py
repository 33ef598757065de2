"""What is to be measured, how, and what came of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from benchmark.core.best import Best, Visit
from benchmark.core.cases import Case
from benchmark.core.limits import Peaks
from benchmark.core.messages import Compiled, Details, Difference, Facts, Failure, Reaction
from benchmark.core.settings import PASSES, Launch, Settings
from benchmark.core.vocabulary import Flag
from benchmark.execute.nvml import GpuState


class OutOfTime(Exception):
    """The plan's deadline has come."""


class Check(Enum):
    """What outputs are compared with."""

    FIRST_SIDE = auto()
    FLOAT64 = auto()


@dataclass(frozen=True)
class Side:
    subject: Case
    settings: Settings  # as a worker has settled them
    launch: Launch = field(default_factory=Launch)

    @property
    def is_light(self) -> bool:
        """It can stay in a worker beside others: it has neither compiled code nor a model's weights."""
        return type(self.subject) is Case and self.settings.backend == "eager"


@dataclass(frozen=True)
class Job:
    """Sides that are measured together, in turns. They share a process if their launch and settings allow."""

    sides: tuple[Side, ...]
    check: Check | None = None
    passes: tuple[str, ...] | None = None  # fewer than the plan's
    apart: bool = False  # each side gets its own process in any case
    machine: str | None = None  # on a cluster, where it was measured; measuring it again takes a like machine

    @property
    def has_two_interpreters(self) -> bool:
        """Sides that start differently cannot come from one fork server."""
        return len({side.launch.interpreter for side in self.sides}) > 1


@dataclass(frozen=True)
class Plan:
    """How to sample. Each round of a batch of jobs runs in fresh workers, on fresh tensors."""

    passes: tuple[str, ...] = PASSES
    rounds: int = 5
    visits: int = 0  # on a quick core, for a pass's best time, in each round, unless its calls are slow
    # Forks of one interpreter share its layout in memory, whatever is shuffled after the fork. One layout in four
    # slows a short call by some percent, and one in six a small convolution by half. Rounds take turns among this many.
    layouts: int = 1
    least_round_seconds: float = 0.0  # of a batch; visits go on until then
    slow_rounds: int = 3  # for a job with a call of more than `slow_us`
    extra_rounds: int = 4  # at most, for a pass whose visits fell in the machine's slow spells
    slow_us: float = 2000
    slice_us: float = 500
    # Sides that share a process can change turns this often. The machine's speed wanders within a millisecond, so
    # a round's ratio is about ten times as steady with these slices as with the longer ones.
    paired_slice_us: float = 100
    paired_round_us: float = 3000
    rounds_per_process: int = 1  # for sides that share a process, and with it their inputs' place in memory
    # For subjects that take far longer to make than to time. A worker holds them from round to round and from job to
    # job, for `rounds_per_process` rounds of each, and `timeout` is for each request.
    keeps_subjects: bool = False
    untimed_calls: int = 0  # at least this many before each slice of a job with several sides, within a round's time
    round_us: float = 3000  # of timed calls, for each side and pass
    least_slices: int = 1  # in a round, unless the calls are very slow
    warmup: int | None = None  # calls in each process; None: a slice's worth
    runs: int | None = None  # timed calls in all; None: as many as fit
    # The rounds in which the profiler gives operator times. "some" are the first on a CPU, and all on an accelerator.
    profile: Literal["none", "first", "some", "several", "all"] = "some"
    cpu: Literal["none", "first", "all"] = "none"  # the rounds in which the process's CPU time is taken
    percentiles: bool = True
    details: bool = True  # memory, and the work that a call does
    counts: bool = False  # instructions, once all jobs have been timed
    guards: bool = False  # the sides of a job are watched for what would make their ratio false: see guards.py
    timeout: float = 120
    compile_timeout: float = 600
    deadline: float = math.inf  # by the pool's clock; jobs then end with the rounds that they have
    seed: int = 0
    stage: int = 0  # a later one takes other turns on the same values
    batch_seconds: float = 1.5  # a batch takes jobs until its first round has lasted this long

    def paired(self) -> Plan:
        """For sides that share a process."""
        slice_us, round_us = min(self.slice_us, self.paired_slice_us), max(self.round_us, self.paired_round_us)
        return replace(self, slice_us=slice_us, round_us=round_us)


class Counted(NamedTuple):
    """Of one call."""

    instructions: int
    counter: str  # callgrind or hardware
    functions: dict[str, int]  # the instructions of those that execute most


class Slice(NamedTuple):
    process: int
    round: int
    calls: int
    time_us: float
    reference_us: float
    cycles_us: float = 0.0

    @property
    def call_us(self) -> float:
        return self.time_us / self.calls


@dataclass
class PassRecord:
    """One pass of one side. In a job with several sides, slices of the same round and place form a pair."""

    failure: Failure | None = None
    closed: bool = False  # nothing more is to be measured, as when the subject has no such pass
    at_least_us: float | None = None  # after a time-out in the first call
    call_us: float | None = None  # a rough figure, which sizes the slices
    step: int = 1
    most_calls: int | None = None
    untimed_us: float = 0.0
    slices: list[Slice] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)  # for one call, in each slice
    contended: set[int] = field(default_factory=set)  # rounds in which threads had to wait for a core
    throttled: set[int] = field(default_factory=set)  # rounds in which a GPU had lowered its clock
    visits: list[Visit] = field(default_factory=list)
    spoilt_visits: int = 0
    best: Best | None = None
    is_withheld: bool = False  # other work spoilt its samples
    is_unprofiled: bool = False  # the profiler failed on it, or took too long
    singles_us: list[float] = field(default_factory=list)
    first_us: dict[int, float] = field(default_factory=dict)  # by round
    op_us: dict[int, float] = field(default_factory=dict)
    cpu_us: dict[int, float] = field(default_factory=dict)
    cores: list[float] = field(default_factory=list)  # kept busy: the CPU time over the wall time
    op_shares: list[float] = field(default_factory=list)  # on a CPU, of the profiled calls' own time
    ops: dict[str, float] = field(default_factory=dict)  # the last profile's time by operator
    least_by_op: dict[str, float] = field(default_factory=dict)  # in any profiled call; on an accelerator by kernel
    dispatched: dict[str, int] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)
    has_device_time: bool = False  # `op_us` is an accelerator's
    details: Details = field(default_factory=Details)
    counted: Counted | None = None
    why_uncounted: str | None = None
    peaks: Peaks | None = None  # of the machine, those that concern it
    compiled: Compiled | None = None  # in the first round; later ones find the compiler's cache warm
    difference: Difference | None = None
    reactions: dict[int, Reaction] = field(default_factory=dict)  # to new values, by round
    peak_gb_per_s: float | None = None  # of the machine on as many bytes, where the call seems too quick

    @property
    def is_open(self) -> bool:
        return self.failure is None and not self.closed

    @property
    def cost_us(self) -> float:
        """Roughly, of a call with the untimed work that it brings."""
        return (self.call_us or 0) + self.untimed_us


@dataclass
class SideRecord:
    side: Side
    passes: dict[str, PassRecord]
    facts: Facts | None = None
    flags: list[Flag] = field(default_factory=list)
    seconds: float = 0.0  # counted against the time-out
    preparations: int = 0
    gpu_states: list[GpuState] = field(default_factory=list)  # after each of its samples
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def is_oversubscribed(self) -> bool:
        return (self.side.settings.threads or 1) > (self.environment.get("cores") or math.inf)

    def note(self, *flags: Flag) -> None:
        self.flags += [flag for flag in dict.fromkeys(flags) if flag not in self.flags]

    def fail(self, failure: Failure, direction: str | None = None) -> None:
        """Only a failure in backward leaves the other pass going."""
        for name, record in self.passes.items():
            if record.is_open and (direction != "backward" or name == direction):
                record.failure = failure


@dataclass
class Measurement:
    job: Job
    number: int  # the job's place among those measured
    sides: list[SideRecord]
    rounds: int = 0
    least_rounds: int = 0  # beyond the plan's, once it has turned out to have met only a slow core
    shares_process: bool = False  # its sides do
    is_finished: bool = False
    progress: float = 0.0  # as far as it has been shown
    peaks: list[dict[str, Any]] = field(default_factory=list)  # those that its passes are set against, for the header

    @classmethod
    def of(cls, job: Job, plan: Plan, number: int = 0) -> Measurement:
        passes = job.passes or plan.passes
        return cls(job, number, [SideRecord(side, {name: PassRecord() for name in passes}) for side in job.sides])

    def separate(self) -> None:
        self.job = replace(self.job, apart=True)

    def rounds_per_process(self, plan: Plan) -> int:
        return plan.rounds_per_process if self.shares_process or plan.keeps_subjects else 1
