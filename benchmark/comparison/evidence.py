"""The ratios of B over A that paired rounds give, and which of them count as independent.

The two sides' slices alternate, so each slice of A has a slice of B that met the same machine. A round gives one ratio,
the median over those pairs. An interval needs independent ratios, so rounds that share a bias are first reduced to
their median:

    the sides                                        one independent ratio for each
    are made afresh for each round                   round
    are kept in a worker, or run on an accelerator   process, if there are enough of those
    run in two interpreters                          pair of interpreters, whose layout in memory all forks share
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from benchmark.analysis.metrics import CPU, OP, WALL, Metric
from benchmark.analysis.slices import by_round, round_ratios
from benchmark.analysis.stats import LogRatio, paired_ratio, ratio_across_layouts
from benchmark.measure.conditions import allocate_alike
from benchmark.measure.jobs import Job, PassRecord
from benchmark.measure.plan import Plan

_LEAST_PROCESSES = 3  # that an interval can rest on


@dataclass(frozen=True)
class Evidence:
    """The measured ratios of B over A for one pass, in one state of the heap."""

    round_ratios: tuple[float, ...]
    # One ratio for each independent process or pair of interpreters, where the rounds within one are not independent.
    group_ratios: tuple[float, ...] = ()
    is_by_layout: bool = False  # the groups are pairs of interpreters
    processes: int = 0
    is_on_accelerator: bool = False  # the groups are processes, and few

    @property
    def estimate(self) -> LogRatio:
        """The ratio that the independent ratios give together, with its standard error."""
        if self.is_by_layout or (self.is_on_accelerator and self.group_ratios):
            return ratio_across_layouts(self.group_ratios)
        return paired_ratio(self.group_ratios or self.round_ratios)

    @property
    def covers(self) -> str:
        """What the interval rests on, in words, such as "8 rounds in 3 processes"."""
        if self.is_by_layout:
            where = f"{len(self.group_ratios)} pairs of interpreters"
        elif self.processes > 1:
            where = f"{self.processes} processes"
        else:
            where = "one process"
        return f"{len(self.round_ratios)} rounds in {where}"

    def joined(self, earlier: Evidence | None) -> Evidence:
        """Return this evidence together with that of earlier pairs of interpreters. No other kind is added up."""
        if earlier is None or not self.is_by_layout:
            return self
        return replace(
            self,
            round_ratios=earlier.round_ratios + self.round_ratios,
            group_ratios=earlier.group_ratios + self.group_ratios,
        )


def amounts_by_round(record: PassRecord, metric: Metric) -> Mapping[int, float]:
    """Return a pass's time per call in each round, for a metric that is sampled and not counted."""
    if metric is WALL:
        return {number: statistics.median(times) for number, times in by_round(record.slices).items()}
    if metric is OP:
        return record.profile.op_us
    if metric is CPU:
        return record.cpu.cpu_us
    return record.first_us


def ratios_by_round(a: PassRecord, b: PassRecord, metric: Metric) -> dict[int, float]:
    """Return B over A for each round that both sides have, and that has not been dropped."""
    if metric is WALL:
        return round_ratios(a.slices, b.slices)
    amounts_a, amounts_b = amounts_by_round(a, metric), amounts_by_round(b, metric)
    usable = amounts_b.keys() & {piece.round for piece in a.slices}
    return {number: amounts_b[number] / amount for number, amount in amounts_a.items() if number in usable and amount}


def ratios_when_returned(a: PassRecord, b: PassRecord) -> dict[int, float]:
    """Return B over A for each round while glibc returns each call's memory, or nothing if that slows both alike.

    A side whose time does not depend on the heap keeps its usual time.
    """
    if allocate_alike([a, b]):
        return {}
    rounds_a, rounds_b = (
        by_round(record.returned if record.heap.has_two_states else record.slices) for record in (a, b)
    )
    return {
        number: statistics.median(rounds_b[number]) / max(statistics.median(times_a), 1e-9)
        for number, times_a in rounds_a.items()
        if number in rounds_b
    }


def evidence_from(ratios: Mapping[int, float], a: PassRecord, job: Job, plan: Plan) -> Evidence:
    """Return the rounds' ratios as evidence, grouped by process where the rounds in one are not independent."""
    process_by_round = {piece.round: piece.process for piece in a.slices}
    by_process = defaultdict(list)
    for number, ratio in ratios.items():
        by_process[process_by_round.get(number)].append(ratio)
    is_grouped = (
        job.has_two_interpreters
        # Kept subjects share their code and tensors within a process, so its rounds count once.
        or (plan.rounds.keeps_subjects and len(by_process) >= _LEAST_PROCESSES)
        or (job.is_on_accelerator and len(by_process) > 1)
    )
    groups = tuple(map(statistics.median, by_process.values())) if is_grouped else ()
    return Evidence(tuple(ratios.values()), groups, job.has_two_interpreters, len(by_process), job.is_on_accelerator)
