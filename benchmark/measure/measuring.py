"""Measuring jobs, on this machine or on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from benchmark.base.progress import progress
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.measure import schedule
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.cluster.pool import Cluster
from benchmark.measure.jobs import Job, Measurement
from benchmark.measure.plan import Plan
from benchmark.process.messages import UserObjects
from benchmark.process.pool import Pool


def open_pool(
    scheduler: Any, objects: UserObjects, launches: Sequence[Launch], cases: Sequence[Case], warn: Callable[[str], None]
) -> Pool:
    """Return a pool of workers on this machine, or on the Dask cluster of `scheduler`.

    The files that `launches` and `cases` name travel to the cluster.
    """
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
    """Measure the jobs, and yield their measurements as they finish. With a `label`, show progress under it."""
    with progress(label, len(jobs)) as advance:
        if isinstance(pool, Cluster):
            for finished in pool.measure(jobs, plan, after_round):
                advance(len(finished))
                yield finished
        else:
            yield from schedule.measure(pool, jobs, plan, advance, after_round)


def measure_all(pool: Pool, jobs: Sequence[Job], plan: Plan, label: str | None = None) -> list[Measurement]:
    """Measure the jobs, and return the final measurement of each, in the order of the jobs."""
    latest = {
        measurement.number: measurement for finished in measure(pool, jobs, plan, label) for measurement in finished
    }
    return [latest[number] for number in sorted(latest)]
