"""Measuring jobs, on this machine or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from benchmark.base.progress import progress
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.measure import schedule
from benchmark.measure.cluster.dispatch import Cluster
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.plan import Plan
from benchmark.process.messages import UserObjects
from benchmark.process.pool import Pool


def open_pool(
    scheduler: Any, objects: UserObjects, launches: Sequence[Launch], cases: Sequence[Case], warn: Callable[[str], None]
) -> Pool:
    """The files that `launches` and `cases` name travel to a cluster."""
    pool = Pool(objects, warn) if scheduler is None else Cluster(scheduler, objects, PackedFiles.of(launches, cases))
    pool.start(launches)
    return pool


def measure(
    pool: Pool,
    jobs: Sequence[Job],
    plan: Plan,
    label: str | None = None,
    after_round: schedule.AfterRound | None = None,
) -> Generator[list[Measurement], None, None]:
    """Yields finished measurements as they come. With a `label`, progress is shown under it."""
    with progress(label, len(jobs)) as advance:
        if isinstance(pool, Cluster):
            yield from pool.measure(jobs, plan, advance, after_round)
        else:
            yield from schedule.measure(pool, jobs, plan, advance, after_round)


def measure_all(pool: Pool, jobs: Sequence[Job], plan: Plan, label: str | None = None) -> list[Measurement]:
    """In the order of the jobs."""
    return [
        one for _, one in sorted({one.number: one for part in measure(pool, jobs, plan, label) for one in part}.items())
    ]
