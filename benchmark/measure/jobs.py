"""What is to be measured, and what came of it.

A `Job` has one or more `Side`s. Its result mirrors that, and is filled in round by round:

    Measurement           one job
      SideRecord          one side: its flags, environment and what its first call showed
        PassRecord        forward or backward: its slices and visits, or its failure, and the results of probes
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from benchmark.analysis.best import BestTime
from benchmark.analysis.limits import Peaks
from benchmark.analysis.slices import Slice
from benchmark.base.settings import Launch, Settings
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import Case
from benchmark.measure.sampling import Rounds
from benchmark.process.messages import (
    Behaviour,
    CaseFacts,
    Compiled,
    Difference,
    Failure,
    HeapUse,
    MemoryAndWorkCounts,
    Reaction,
)
from benchmark.process.nvml import GpuState


class OutOfTime(Exception):
    """The plan's deadline has come."""


class Check(Enum):
    """What outputs are compared with."""

    FIRST_SIDE = auto()
    FLOAT64 = auto()


@dataclass(frozen=True)
class Side:
    """One thing to time: a case, the settings that it runs under, and how its worker is started."""

    subject: Case
    settings: Settings  # with the machine's defaults filled in
    launch: Launch = field(default_factory=Launch)
    is_checked: bool = True  # false: its outputs are not meant to be the first side's
    is_absent: bool = False  # its version of the code has no such case

    @property
    def is_light(self) -> bool:
        """True if it can stay in a worker beside others: it has neither compiled code nor a model's weights."""
        return type(self.subject) is Case and self.settings.backend == "eager"


@dataclass(frozen=True)
class Job:
    """Sides that are measured together, in alternating slices. They share a process if their settings allow."""

    sides: tuple[Side, ...]
    check: Check | None = None  # None: outputs are not checked
    passes: tuple[str, ...] | None = None  # to measure, if fewer than the plan's
    excuses_rounding: bool = False  # any finite error in the outputs is for the user to judge
    apart: bool = False  # each side gets its own process in any case
    machine: str | None = None  # on a cluster, where it was measured; measuring it again takes a like machine
    # By side and pass, what an earlier measurement has found, so that this one need not examine it again.
    behaviours: Mapping[tuple[int, str], Behaviour] = field(default_factory=dict, compare=False)

    @property
    def is_on_accelerator(self) -> bool:
        """True if any side runs on a device other than the CPU."""
        return any(side.settings.device != "cpu" for side in self.sides)

    @property
    def has_two_interpreters(self) -> bool:
        """True if the sides start differently, as with two Pythons, and so cannot be forks of one process."""
        return len({side.launch.interpreter for side in self.sides}) > 1


class Counted(NamedTuple):
    """The instructions of one call."""

    instructions: int
    counter: str  # callgrind or hardware
    functions: dict[str, int]  # the instructions of each of the costliest functions, by name


@dataclass
class CallCost:
    """What is known of a pass's calls, which sizes its slices."""

    call_us: float | None = None  # a rough time of one call; None before any is timed
    untimed_us: float = 0.0  # of the untimed work that each call brings with it, such as a test's set-up
    wait_us: float = 0.0  # of waiting for an accelerator, at the end of each slice
    rotation_calls: int = 1  # the calls of one rotation
    most_calls: int | None = None  # in a slice, where calls bring untimed work with them
    stretch: int = 1  # the rotations that a slice needs, to hold a cost that only some calls pay

    @property
    def cost_us(self) -> float:
        """A rough time of a call, with its untimed work."""
        return (self.call_us or 0) + self.untimed_us

    @property
    def least_calls(self) -> int:
        """The fewest calls that a slice can have. Each slice is a multiple of them."""
        return self.rotation_calls * self.stretch


@dataclass
class Disturbances:
    """Which samples of a pass the machine has disturbed."""

    contended: set[int] = field(default_factory=set)  # rounds in which threads had to wait for a core
    throttled: set[int] = field(default_factory=set)  # rounds in which a GPU had lowered its clock
    dropped_visits: int = 0  # in which threads had to wait for a core
    is_withheld: bool = False  # too few samples are left for a time


@dataclass
class OperatorProfile:
    """What the profiler has shown of a pass."""

    op_us: dict[int, float] = field(default_factory=dict)  # the operators' time in one call, by round
    rounds: set[int] = field(default_factory=set)  # that have been profiled, with or without a time
    has_device_time: bool = False  # `op_us` is an accelerator's
    shares: list[float] = field(default_factory=list)  # on a CPU, the operators' share of the profiled calls' time
    ops: dict[str, float] = field(default_factory=dict)  # the last profile's time by operator
    least_by_op: dict[str, float] = field(default_factory=dict)  # the least time of each operator, or GPU kernel
    dispatched: dict[str, int] = field(default_factory=dict)  # the last profile's number of calls by operator
    kernels: dict[str, float] = field(default_factory=dict)  # the last profile's time by kernel
    has_failed: bool = False  # the profiler has failed or taken too long


@dataclass
class CpuUse:
    """The time that a pass's threads spend on cores."""

    cpu_us: dict[int, float] = field(default_factory=dict)  # of one call, by round
    cores: list[float] = field(default_factory=list)  # kept busy: the CPU time over the wall time


@dataclass
class PassChecks:
    """What shows whether a pass's answers are right, and its speed honest."""

    difference: Difference | None = None  # of its outputs, from the first side's or from float64
    reactions: dict[int, Reaction] = field(default_factory=dict)  # to new values, by round
    peak_gb_per_s: float | None = None  # of the machine on as many bytes, where the call seems too fast


@dataclass
class PassRecord:
    """All that has been measured of one pass of one side.

    In a job with several sides, slices of the same round and place form a pair.
    """

    failure: Failure | None = None
    closed: bool = False  # nothing more is to be measured, as when the subject has no such pass
    first_us: dict[int, float] = field(default_factory=dict)  # of the first call in each round
    at_least_us: float | None = None  # how long the first call had run, if it timed out
    compiled: Compiled | None = None  # in the first round; later ones find the compiler's cache warm
    behaviour: Behaviour | None = None  # once it has been examined
    cost: CallCost = field(default_factory=CallCost)
    slices: list[Slice] = field(default_factory=list)
    visits: list[Slice] = field(default_factory=list)
    returned: list[Slice] = field(default_factory=list)  # timed while glibc returns the memory of each call
    disturbances: Disturbances = field(default_factory=Disturbances)
    best: BestTime | None = None
    checks: PassChecks = field(default_factory=PassChecks)
    # The results of probes
    singles_us: list[float] = field(default_factory=list)  # of calls that were timed one by one
    cpu: CpuUse = field(default_factory=CpuUse)
    profile: OperatorProfile = field(default_factory=OperatorProfile)
    details: MemoryAndWorkCounts = field(default_factory=MemoryAndWorkCounts)
    counted: Counted | str | None = None  # its instructions, or why they could not be counted
    peaks: Peaks | None = None  # those of the machine's peaks that concern it

    @property
    def is_open(self) -> bool:
        """True if it is still to get samples."""
        return self.failure is None and not self.closed

    @property
    def heap(self) -> HeapUse:
        """How its calls use the heap. Until it has been examined, they are taken not to."""
        return self.behaviour.heap if self.behaviour else HeapUse()


@dataclass
class SideRecord:
    """All that has been measured of one side: its passes, and what they have in common."""

    side: Side
    passes: dict[str, PassRecord]
    facts: CaseFacts | None = None  # what its first worker has found out, so that later ones need not
    flags: list[Flag] = field(default_factory=list)
    seconds: float = 0.0  # counted against the time-out
    preparations: int = 0  # how often a worker has made its subject
    gpu_states: list[GpuState] = field(default_factory=list)  # after each of its samples
    environment: dict[str, Any] = field(default_factory=dict)
    page_fault_us: float | None = None  # the cost of one page fault on its machine, if it has taken any

    @property
    def is_oversubscribed(self) -> bool:
        """True if it was given more threads than its machine has cores, so that they must wait for each other."""
        return (self.side.settings.threads or 1) > (self.environment.get("cores") or math.inf)

    @property
    def is_in_step(self) -> bool:
        """True if it is a call of a model's step, and is to be timed as the model meets it."""
        return self.side.subject.step_weight_bytes is not None and self.side.settings.inputs == "fresh"

    def note(self, *flags: Flag) -> None:
        """Add those of these flags that the side does not have yet."""
        self.flags += [flag for flag in dict.fromkeys(flags) if flag not in self.flags]

    def fail(self, failure: Failure, direction: str | None = None) -> None:
        """End the side's open passes with this failure. Only a failure in backward leaves the other pass going."""
        for name, record in self.passes.items():
            if record.is_open and (direction != "backward" or name == direction):
                record.failure = failure


@dataclass
class Measurement:
    """A job with all that has been measured of it so far."""

    job: Job
    number: int  # the job's place among those measured
    sides: list[SideRecord]
    rounds: int = 0  # that are complete
    least_rounds: int = 0  # more than the plan's, once it has turned out to have met only a slow core
    shares_process: bool = False  # its sides run in one process, on a CPU
    is_finished: bool = False
    progress: float = 0.0  # as far as it has been shown
    peaks: list[dict[str, Any]] = field(default_factory=list)  # those that its passes are set against, for the header

    @classmethod
    def of(cls, job: Job, passes: tuple[str, ...], number: int = 0) -> Measurement:
        """Return the empty measurement of a job, for these passes unless the job names its own."""
        sides = []
        for place, side in enumerate(job.sides):
            records = {
                direction: PassRecord(closed=side.is_absent, behaviour=job.behaviours.get((place, direction)))
                for direction in job.passes or passes
            }
            sides.append(SideRecord(side, records))
        return cls(job, number, sides)

    def job_again(self) -> Job:
        """Return the job with what examining its passes has shown, for measuring it once more."""
        known = {
            (place, name): record.behaviour
            for place, side in enumerate(self.sides)
            for name, record in side.passes.items()
            if record.behaviour
        }
        return replace(self.job, behaviours=known)

    def separate(self) -> None:
        """Give each side a process of its own from now on."""
        self.job = replace(self.job, apart=True)

    def process_of(self, round_number: int, rounds: Rounds) -> int:
        """Return the number of the process, or set of processes, that takes a round."""
        if rounds.keeps_subjects or self.shares_process:
            return round_number // rounds.per_process
        if not self.job.is_on_accelerator:
            return round_number
        # Starting a device takes seconds, so the rounds are spread evenly over a few processes.
        at_once = len(self.job.sides) if self.job.apart else 1
        processes = rounds.layouts if self.job.has_two_interpreters else max(rounds.device_processes // at_once, 1)
        return round_number * min(processes, rounds.count) // rounds.count
