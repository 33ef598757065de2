"""The measurements that a plan can ask for beside a pass's time. Each keeps its result in the pass's record."""

from __future__ import annotations

from dataclasses import dataclass

from benchmark.measure import sizing
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.sampling import Slices
from benchmark.process import requests

_SINGLES_A_ROUND = 25


@dataclass(frozen=True)
class Probe:
    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        """Measure the open pass of one side, right after its slices of this round."""


@dataclass(frozen=True)
class SingleCalls(Probe):
    """Times calls one by one, for percentiles. The result is `singles_us`."""

    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        record = link.pass_of(side)
        cost, mine = record.cost, [piece for piece in record.slices if piece.round == round_number]
        if all(piece.calls == 1 for piece in mine):
            record.singles_us += [piece.time_us for piece in mine]
        elif link.can_afford(side, cost.step):
            fitting = min(_SINGLES_A_ROUND, slices.round_us // max(cost.call_us or 0, 1e-3))
            calls = sizing.whole_turns(fitting if slices.runs is None else sum(piece.calls for piece in mine), cost)
            request = requests.TimeSingly(link.slot(side), calls, sizing.untimed_before_few(cost, slices))
            record.singles_us += link.ask(side, request).times_us


@dataclass(frozen=True)
class CpuTime(Probe):
    """Takes the time that the process's threads spend on cores. The result is `cpu`."""

    in_every_round: bool = False

    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        record = link.pass_of(side)
        cost = record.cost
        if (self.in_every_round or round_number == 0) and link.can_afford(side, 2 * cost.least_calls):
            calls = sizing.calls_in(slices.round_us, cost)
            cpu_us, wall_us = link.ask(side, requests.TimeCpu(link.slot(side), calls))
            record.cpu.cpu_us[round_number] = cpu_us / calls
            if wall_us:
                record.cpu.cores.append(cpu_us / wall_us)


@dataclass(frozen=True)
class MemoryAndWork(Probe):
    """Counts what one call allocates, moves and computes. The result is `details`."""

    def take(self, link: JobWorkers, side: int, slices: Slices, round_number: int) -> None:
        record = link.pass_of(side)
        if round_number == 0 and link.can_afford(side, 2 * record.cost.step):
            record.details = link.ask_profiler(side, requests.CountDetails(link.slot(side)))


@dataclass(frozen=True)
class Instructions(Probe):
    """Counts instructions. That disturbs timing, so `counting` does it after all rounds. The result is `counted`."""
