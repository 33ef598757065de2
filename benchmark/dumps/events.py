"""The events of a dump that has a timeline, as one NumPy column for each field."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmark.dumps.records import Record

Column = NDArray[Any]
Key = TypeVar("Key", bound=Hashable)

# The dtype of each column. Memory grows with these. Ids are only compared with their neighbours in time, so they may
# wrap around.
DTYPES = {
    "source": np.int8,
    "name": np.int32,
    "thread": np.int32,
    "start": np.int64,
    "end": np.int64,
    "sequence": np.int32,
    "forward_thread": np.uint16,
    "correlation": np.int32,
    "external": np.int32,
    "inputs": np.int32,
    "launched_name": np.int32,
}


class Numbering(dict[Key, int]):
    """A dictionary that gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number


@dataclass(frozen=True)
class Inputs:
    """What a profiler recorded of a call's arguments, one item an argument, in the terms of a Kineto trace."""

    dims: list[Any]
    types: list[Any] | None = None
    strides: list[Any] | None = None
    values: list[Any] | None = None

    @classmethod
    def fitting(cls, dims: list[Any], *others: Any) -> Inputs:
        """Return the inputs, without those of `others` that do not have one item for each of `dims`."""
        return cls(dims, *(part if isinstance(part, list) and len(part) == len(dims) else None for part in others))


class Gpu(NamedTuple):
    """What a trace says about one of its devices."""

    name: str
    multiprocessors: int | None = None


class Replays(NamedTuple):
    """The operators behind the kernels of CUDA graphs. They are copied from the captures to the end of the events."""

    first_copied: int  # the index of the first such event
    counts: Column  # for each copied event, how often its graph was replayed
    kernels: Column  # the replayed kernels whose captured launch is known
    launches: Column  # that launch, for each of them


@dataclass
class Events:
    """All the events of a trace. Elsewhere, an event is an index into these columns, and -1 stands for none."""

    source: Column  # OPERATOR, KERNEL... of records.py
    name: Column  # index into `names`
    thread: Column  # index into `processes`; a kernel's thread is its stream
    start: Column  # ns
    end: Column
    sequence: Column  # autograd's number, or -1
    forward_thread: Column  # above 0 on backward nodes
    correlation: Column  # joins a kernel to its launch; 0 for none
    external: Column  # joins a kernel to an operator, and grows in the order of the calls; 0 for none
    inputs: Column  # what to pass to `describe`, or -1
    launched_name: Column  # on ROCm's launches, their kernel's index into `names`; otherwise -1
    names: list[str]
    processes: list[int]  # the process of each thread, as an index into `process_ids`
    process_ids: list[str] = field(default_factory=lambda: ["0"])  # a kernel's process is its device
    describe: Callable[[int], Inputs] = lambda _: Inputs([])
    gpus: dict[str, Gpu] = field(default_factory=dict)  # by the ids of their processes
    replays: Replays | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.start)

    def name_of(self, event: int) -> str:
        return self.names[self.name[event]]

    def named(self, test: Callable[[str], Any], which: Column | None = None) -> Column:
        """Return a mask of the events, all or those in `which`, whose names pass the test. Each name is tested once."""
        if which is None:
            return np.array([bool(test(name)) for name in self.names], bool)[self.name]
        numbers = self.name[which]
        passed = np.zeros(len(self.names), bool)
        used = np.flatnonzero(np.bincount(numbers)).tolist()
        passed[used] = [bool(test(self.names[number])) for number in used]
        return passed[numbers]

    def having_name(self, test: Callable[[str], Any], which: Column) -> Column:
        """Return those of the events whose names pass the test."""
        return which[self.named(test, which)]

    def length(self, which: Column) -> Column:
        """Return the events' durations in ns."""
        return self.end[which] - self.start[which]

    def in_time_order(self, which: Column) -> Column:
        """Return the events sorted by their starts. Of two that start together, the longer comes first."""
        return which[np.lexsort((-self.end[which], self.start[which]))]

    def by_thread(self, which: Column) -> list[Column]:
        """Return the events in one group for each thread, each in the given order."""
        which = which[np.argsort(self.thread[which], kind="stable")]
        return np.split(which, np.flatnonzero(np.diff(self.thread[which])) + 1)

    def process_of(self, which: Column) -> Column:
        return np.array(self.processes, np.int32)[self.thread[which]]

    def gpu_of(self, process: int) -> Gpu | None:
        """Return the GPU that a process of kernels stands for, if the trace says.

        ROCm numbers its kernels' devices in another way than those that it lists, so equal GPUs need no number.
        """
        kinds = set(self.gpus.values())
        return kinds.pop() if len(kinds) == 1 else self.gpus.get(self.process_ids[process])

    def is_copied(self, which: Column) -> Column:
        """Return a mask of the events that come from the capture of a graph, and did not run during this trace."""
        return which >= (self.replays.first_copied if self.replays else len(self))

    def repeats(self, which: Column) -> Column:
        """Return how many calls each event stands for: one, or for a captured event the replays of its graph."""
        repeats = np.ones(len(which), np.int32)
        if self.replays:
            is_copied = self.is_copied(which)
            repeats[is_copied] = self.replays.counts[which[is_copied] - self.replays.first_copied]
        return repeats


def absent(length: int) -> Column:
    """Return a read-only column of -1 that takes no memory."""
    return np.broadcast_to(np.int32(-1), length)


def from_records(records: Sequence[Record]) -> Events:
    """Return the events of a live profiler, from the records of `raw_events`."""
    names: Numbering[str] = Numbering()
    threads: Numbering[int] = Numbering()
    source, name, thread, start, duration, *links = zip(*records, strict=True) if records else [()] * 9
    begin = np.array(start, np.int64)
    sequence, forward_thread, correlation, external = (np.array(column, np.int64) for column in links)
    return Events(
        source=np.array(source, np.int8),
        name=np.array([names[text] for text in name], np.int32),
        thread=np.array([threads[number] for number in thread], np.int32),
        start=begin,
        end=begin + np.maximum(np.array(duration, np.int64), 0),
        sequence=sequence,
        forward_thread=forward_thread,
        correlation=correlation,
        external=external,
        inputs=np.full(len(records), -1, np.int32),
        launched_name=absent(len(records)),
        names=list(names),
        processes=[0] * len(threads),
    )
