"""How a set of jobs is measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from benchmark.base.settings import PASSES
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.jobs import Measurement
from benchmark.measure.probes import Probe
from benchmark.measure.sampling import BestTimes, Conditions, Rounds, Slices, TimeLimits
from benchmark.process.pool import Pool

SomeProbe = TypeVar("SomeProbe", bound=Probe)


@dataclass(frozen=True)
class Plan:
    passes: tuple[str, ...] = PASSES
    rounds: Rounds = field(default_factory=Rounds)
    slices: Slices = field(default_factory=Slices)
    best_times: BestTimes | None = None
    conditions: Conditions | None = field(default_factory=Conditions)  # None: the calls' times do not matter
    probes: tuple[Probe, ...] = ()  # what is measured beside the time
    guards: bool = False  # the sides of a job are watched for what would make their ratio false
    limits: TimeLimits = field(default_factory=TimeLimits)
    seed: int = 0
    stage: int = 0  # a later one takes other turns on the same values

    @property
    def has_deadline(self) -> bool:
        return self.limits.deadline < math.inf

    def until(self, deadline: float) -> Plan:
        return replace(self, limits=replace(self.limits, deadline=deadline))

    def for_share_of_time(self, share: float, now: float) -> Plan:
        """Return the plan with a share of the time that is left until its deadline."""
        return self.until(now + (self.limits.deadline - now) * share)

    def with_rounds(self, **changes: Any) -> Plan:
        return replace(self, rounds=replace(self.rounds, **changes))

    def with_slices(self, **changes: Any) -> Plan:
        return replace(self, slices=replace(self.slices, **changes))

    def with_probes(self, *probes: Probe) -> Plan:
        """Return the plan with these probes, each in the place of any other of its kind."""
        return replace(self, probes=tuple({type(probe): probe for probe in (*self.probes, *probes)}.values()))

    def without_probe(self, kind: type[Probe]) -> Plan:
        return replace(self, probes=tuple(probe for probe in self.probes if not isinstance(probe, kind)))

    def probe(self, kind: type[SomeProbe]) -> SomeProbe | None:
        return next((probe for probe in self.probes if isinstance(probe, kind)), None)

    def workers_for(self, pool: Pool, measurement: Measurement, sides: Sequence[int]) -> JobWorkers:
        return JobWorkers(pool, measurement, sides, self.limits, self.seed, self.rounds.keeps_subjects, self.guards)
