"""The parts of a plan that say how calls are sampled: in which processes, in what slices, and within what time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from benchmark.measure.stretches import SCANNING_SECONDS


@dataclass(frozen=True)
class Rounds:
    """How samples spread over processes. Each round of a batch of jobs runs in fresh workers, on fresh tensors."""

    count: int = 5  # of rounds for each job
    slow_count: int | None = 3  # for a job with a slow call; None: as many as for any other
    extra: int = 4  # further rounds, at most, for a pass that met only a slow or throttled machine
    per_process: int = 1  # rounds, for sides that share a process, and with it their inputs' place in memory
    # On an accelerator each process takes seconds to start the device, so a job's rounds share about this many.
    device_processes: int = 3
    # Forks of one interpreter share its layout in memory, whatever is shuffled after the fork. One layout in four
    # slows a short call by some percent, and one in six a small convolution by half. Rounds alternate among this many.
    layouts: int = 1
    # For subjects that take far longer to make than to time. A worker holds them from round to round and from job to
    # job, for `per_process` rounds of each, and the time-out is for each request.
    keeps_subjects: bool = False
    batch_seconds: float = 1.5  # a batch takes jobs until its first round has lasted this long
    enough_seconds: float = math.inf  # for a quick answer: rounds end after this long, though `count` is not reached
    most_batch_seconds: float = math.inf  # even where workers are slow to load, which lengthens batches

    @property
    def count_if_slow(self) -> int:
        """The rounds of a job that has a slow call."""
        return self.slow_count or self.count


@dataclass(frozen=True)
class Slices:
    """How the calls of one round are cut into timed slices."""

    slice_us: float = 500  # the length to aim for
    round_us: float = 3000  # of timed calls, for each side and pass
    least: int = 1  # slices in a round, unless the calls are very slow
    slow_us: float = 2000  # a call that takes longer counts as slow
    # Sides that share a process can alternate this often. The machine's speed wanders within a millisecond, so
    # a round's ratio is about ten times as steady with these slices as with the longer ones.
    paired_slice_us: float = 100
    paired_round_us: float = 3000  # the least `round_us` of such sides
    untimed_calls: int = 0  # at least this many before each slice of a job with several sides, within a round's time
    warmup: int | None = None  # calls in each process; None: a slice's worth
    runs: int | None = None  # timed calls in all; None: as many as fit

    def paired(self) -> Slices:
        """Return the slices for sides that share a process."""
        slice_us, round_us = min(self.slice_us, self.paired_slice_us), max(self.round_us, self.paired_round_us)
        return replace(self, slice_us=slice_us, round_us=round_us)


@dataclass(frozen=True)
class BestTimes:
    """Asks for best times, which rest on short visits to a pass whenever the core runs at its full speed."""

    visits: int = 3  # in each round, unless the calls are slow
    least_round_seconds: float = 0.0  # of a batch; visits go on until then


@dataclass(frozen=True)
class Conditions:
    """Which of an ordinary program's conditions a pass is examined for, and then timed under."""

    fresh_values: bool = True  # a call that is faster on values that it has seen gets changing ones
    scanning_seconds: float = SCANNING_SECONDS  # for a cost that only some calls pay; 0: none is looked for
    returned_memory: bool = True  # a call is also timed while glibc returns its memory, if that may happen


@dataclass(frozen=True)
class TimeLimits:
    """How long measuring may take, in seconds."""

    timeout: float = 120  # for all rounds of one side together
    compile_timeout: float = 600  # for each compilation, which does not count against `timeout`
    deadline: float = math.inf  # by the pool's clock; jobs then end with the rounds that they have
