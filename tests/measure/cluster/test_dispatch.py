"""Who gets which job. Dask is real and runs in this process; the machines and their measuring are stand-ins."""

import asyncio
import contextlib
import threading
import time
from dataclasses import replace

import pytest

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.calls.cases import cases_of
from benchmark.measure import schedule
from benchmark.measure.cluster import connection, remote_pool
from benchmark.measure.cluster.remote_pool import Hardware
from benchmark.measure.jobs import Job, Measurement, Side
from benchmark.measure.measuring import measure_all, open_pool
from benchmark.measure.plan import Plan
from benchmark.process.messages import ResolvedSettings, UserObjects
from benchmark.process.pool import Pool

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
CASES = cases_of(["relu(T([n]))"], {"n": range(40)}, {})
latest = threading.local()


def identify(dask_worker):
    """A worker is named MACHINE/GPU/ANYTHING. Machines whose names begin with the same letter are alike."""
    latest.worker = dask_worker
    machine, gpu, _ = dask_worker.name.split("/")
    return Hardware(machine, (gpu,), VERSION)


class FakePool(Pool):
    def __init__(self, objects):
        super().__init__(objects)
        self.dask_worker = latest.worker

    def start(self, launches, layouts=1):
        pass

    def resolve_settings(self, launch, settings):
        machine, gpu, _ = self.dask_worker.name.split("/")
        device = settings.device or ("cuda" if gpu else "cpu")
        if device == "cuda" and not gpu:
            raise UsageError("there is no cuda device")
        return ResolvedSettings(Settings(device, threads=4), {"cpu": machine[0]}, gpu if device == "cuda" else None)


class FakeCluster:
    """It notes which workers have measured at the same time."""

    def __init__(self, local):
        self.local, self.workers, self.running, self.together = local, [], [], set()
        self.while_measuring = lambda worker, cases: None

    def add(self, *names):
        async def start(name):
            address = self.local.scheduler_address
            self.workers.append(await distributed.Worker(address, name=name, host="127.0.0.1", **NO_DASHBOARD))

        for name in names:
            self.local.sync(start, name)

    def lose(self, worker):
        self.local.sync(self.local.scheduler.remove_worker, worker.address, stimulus_id="test", close=False)

    def close(self):
        async def close():
            await asyncio.gather(*(worker.close() for worker in self.workers))

        self.local.sync(close)

    def measure_batch(self, pool, jobs, plan, advance, after_round):
        self.running.append(pool.dask_worker.name)
        self.together.add(tuple(sorted(self.running)))
        try:
            self.while_measuring(pool.dask_worker, [job.sides[0].subject for job in jobs])
        finally:
            self.running.remove(pool.dask_worker.name)
        yield [Measurement.of(job, plan.passes, number) for number, job in enumerate(jobs)]

    def wait_for_company(self, worker, cases):
        """Keep the first batch going until a second has begun, as it must where two can run at once."""
        deadline = time.monotonic() + 30
        while max(map(len, self.together)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)

    @contextlib.contextmanager
    def pool_and_jobs(self, device=None):
        with open_pool(self.local.scheduler_address, UserObjects(), [], [], print) as pool:
            settings = pool.resolve_settings(Launch(), Settings(device)).settings
            yield pool, [Job((Side(case, settings),)) for case in CASES]

    def measure(self, device=None):
        with self.pool_and_jobs(device) as (pool, jobs):
            done = measure_all(pool, jobs, Plan())
        assert [measurement.number for measurement in done] == list(range(40))
        assert [measurement.job.sides[0].subject for measurement in done] == list(CASES)
        return done


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(remote_pool, "identify", identify)
    monkeypatch.setattr(remote_pool, "Pool", FakePool)
    monkeypatch.setattr(connection, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # for the machines' locks
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=NO_DASHBOARD) as local,
        contextlib.closing(FakeCluster(local)) as fake,
    ):
        monkeypatch.setattr(schedule, "measure", fake.measure_batch)
        yield fake


def failed(measurements):
    return [measurement.number for measurement in measurements if measurement.sides[0].passes["forward"].failure]


WORKERS = ("x//plain", "y/0/first", "y/0/second", "y/1/first")


def test_each_gpu_measures_by_itself_and_a_machine_without_one_is_left_out(cluster, capsys):
    cluster.add(*WORKERS)
    cluster.while_measuring = cluster.wait_for_company
    done = cluster.measure()
    assert {measurement.sides[0].side.settings for measurement in done} == {Settings("cuda", threads=4)}
    assert [name[:3] for name in max(cluster.together, key=len)] == ["y/0", "y/1"]
    assert capsys.readouterr().err == "opperf: a Dask worker is left out: there is no cuda device\n"


def test_on_the_cpu_a_machine_measures_one_job_at_a_time(cluster):
    cluster.add(*WORKERS)
    cluster.while_measuring = cluster.wait_for_company
    cluster.measure("cpu")
    assert {len(names) for names in cluster.together if "x//plain" not in names} <= {0, 1}
    assert max(map(len, cluster.together)) == 2


@pytest.mark.parametrize("machines", [1, 5])  # with five, Dask itself runs the task again until it gives up
def test_a_case_that_kills_every_worker_costs_only_its_own_row(cluster, machines):
    def kill_and_restart(worker, cases):
        if CASES[11] in cases:
            cluster.lose(worker)
            cluster.add(f"{worker.name}+")

    cluster.add(*(f"x{number}//" for number in range(machines)))
    cluster.while_measuring = kill_and_restart
    assert failed(cluster.measure()) == [11]


def test_a_worker_that_joins_in_the_middle_gets_work(cluster):
    def join(worker, cases):
        if len(cluster.workers) == 1:
            cluster.add("y//")
            cluster.wait_for_company(worker, cases)

    cluster.add("x//")
    cluster.while_measuring = join
    assert {measurement.job.machine for measurement in cluster.measure()} == {"x", "y"}


def test_a_machine_that_breaks_is_left_out_and_costs_no_rows(cluster, capsys):
    def fail_on_x(worker, cases):
        if worker.name == "x//":
            raise OSError("the disk is full")

    cluster.add("x//", "y//")
    cluster.while_measuring = fail_on_x
    assert not failed(cluster.measure())
    assert "left out: OSError: the disk is full" in capsys.readouterr().err


def test_a_job_is_measured_again_on_a_like_machine_while_there_is_one(cluster):
    cluster.add("x1//", "x2//", "y//")
    with cluster.pool_and_jobs() as (pool, jobs):

        def machines():
            done = measure_all(pool, [replace(job, machine="x1") for job in jobs], Plan())
            return {measurement.job.machine for measurement in done}

        assert machines() <= {"x1", "x2"}
        cluster.lose(cluster.workers[0])
        assert machines() == {"x2"}
        cluster.lose(cluster.workers[1])
        assert machines() == {"y"}


def test_a_pool_that_was_closed_as_idle_is_opened_again(cluster):
    cluster.add("x//")
    with cluster.pool_and_jobs() as (pool, jobs):
        assert not failed(measure_all(pool, jobs, Plan()))
        remote_pool.close_pool(cluster.workers[0], pool.admission.run)
        assert not failed(measure_all(pool, jobs, Plan()))


def test_a_device_that_no_machine_has_is_wrong_usage(cluster):
    cluster.add("x//")
    with pytest.raises(UsageError, match="no Dask worker can do this: there is no cuda device"):
        cluster.measure("cuda")
