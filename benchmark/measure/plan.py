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
    """How to measure: which passes, in how many rounds and slices, with which probes, and within what time.

    Each command has a plan of its own, and derives others from it with the `with_` methods.
    """

    passes: tuple[str, ...] = PASSES
    rounds: Rounds = field(default_factory=Rounds)
    slices: Slices = field(default_factory=Slices)
    best_times: BestTimes | None = None  # None: no visits and no best times, as where only ratios matter
    conditions: Conditions | None = field(default_factory=Conditions)  # None: the calls' times do not matter
    probes: tuple[Probe, ...] = ()  # what is measured beside the time
    guards: bool = False  # the sides of a job are watched for what would make their ratio false
    limits: TimeLimits = field(default_factory=TimeLimits)
    seed: int = 0
    stage: int = 0  # a later stage orders its slices differently, on the same values

    @property
    def has_deadline(self) -> bool:
        return self.limits.deadline < math.inf

    def until(self, deadline: float) -> Plan:
        """Return the plan with this deadline, by the pool's clock."""
        return replace(self, limits=replace(self.limits, deadline=deadline))

    def for_share_of_time(self, share: float, now: float) -> Plan:
        """Return the plan with a share of the time that is left until its deadline."""
        return self.until(now + (self.limits.deadline - now) * share)

    def with_rounds(self, **changes: Any) -> Plan:
        """Return the plan with these fields of its `rounds` changed."""
        return replace(self, rounds=replace(self.rounds, **changes))

    def with_slices(self, **changes: Any) -> Plan:
        """Return the plan with these fields of its `slices` changed."""
        return replace(self, slices=replace(self.slices, **changes))

    def with_probes(self, *probes: Probe) -> Plan:
        """Return the plan with these probes, each in the place of any other of its kind."""
        return replace(self, probes=tuple({type(probe): probe for probe in (*self.probes, *probes)}.values()))

    def without_probe(self, kind: type[Probe]) -> Plan:
        """Return the plan without its probe of this kind."""
        return replace(self, probes=tuple(probe for probe in self.probes if not isinstance(probe, kind)))

    def probe(self, kind: type[SomeProbe]) -> SomeProbe | None:
        """Return the plan's probe of this kind, or None if it has none."""
        return next((probe for probe in self.probes if isinstance(probe, kind)), None)

    def workers_for(self, pool: Pool, measurement: Measurement, sides: Sequence[int]) -> JobWorkers:
        """Get workers from the pool for these sides of a job, under this plan's limits and seed."""
        return JobWorkers(pool, measurement, sides, self.limits, self.seed, self.rounds.keeps_subjects, self.guards)
