"""The measurements that a plan can ask for beside a pass's time. Each keeps its result in the pass's record.

A probe makes calls of its own, after the round's slices, so it never slows a timed call.
"""

from __future__ import annotations

from dataclasses import dataclass

from benchmark.measure import sizing
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.sampling import Slices
from benchmark.process import requests

_SINGLES_PER_ROUND = 25  # four rounds then give the hundred calls that a 99th percentile needs


@dataclass(frozen=True)
class Probe:
    """One further measurement of a pass."""

    def take(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Measure the open pass of one side, right after its slices of this round."""


@dataclass(frozen=True)
class SingleCalls(Probe):
    """Times calls one by one, for percentiles. The result is `singles_us`."""

    def take(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Time some single calls, unless this round's slices are single calls already."""
        record = workers.pass_of(side)
        cost = record.cost
        of_this_round = [piece for piece in record.slices if piece.round == round_number]
        if all(piece.calls == 1 for piece in of_this_round):
            record.singles_us += [piece.time_us for piece in of_this_round]
        elif workers.can_afford(side, cost.rotation_calls):
            if slices.runs is None:
                wanted = min(_SINGLES_PER_ROUND, slices.round_us // max(cost.call_us or 0, 1e-3))
            else:
                wanted = sum(piece.calls for piece in of_this_round)
            calls = sizing.in_whole_rotations(wanted, cost)
            request = requests.TimeSingly(workers.slot(side), calls, sizing.waking_calls_for_runs(cost, slices))
            record.singles_us += workers.request(side, request).times_us


@dataclass(frozen=True)
class CpuTime(Probe):
    """Takes the time that the process's threads spend on cores. The result is `cpu`."""

    in_every_round: bool = False  # and else only in the first

    def take(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Take the CPU time of a round's worth of calls, and the number of cores that they keep busy."""
        record = workers.pass_of(side)
        if (self.in_every_round or round_number == 0) and workers.can_afford(side, 2 * record.cost.least_calls):
            calls = sizing.calls_in(slices.round_us, record.cost)
            cpu_us, wall_us = workers.request(side, requests.TimeCpu(workers.slot(side), calls))
            record.cpu.cpu_us[round_number] = cpu_us / calls
            if wall_us:
                record.cpu.cores.append(cpu_us / wall_us)


@dataclass(frozen=True)
class MemoryAndWork(Probe):
    """Counts what one call allocates, moves and computes. The result is `details`."""

    def take(self, workers: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Take the counts, in the first round only, since they do not vary."""
        record = workers.pass_of(side)
        if round_number == 0 and workers.can_afford(side, 2 * record.cost.rotation_calls):
            record.details = workers.request_profiled(side, requests.CountDetails(workers.slot(side)))


@dataclass(frozen=True)
class Instructions(Probe):
    """Counts instructions. That disturbs timing, so `counting` does it after all rounds. The result is `counted`."""
