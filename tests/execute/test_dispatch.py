"""Who gets which job, on a cluster of stand-ins."""

from types import SimpleNamespace

import pytest

from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.base.version import VERSION
from benchmark.calls.cases import cases_of
from benchmark.measure.cluster import dask_workers
from benchmark.measure.cluster.dask_link import Lost
from benchmark.measure.cluster.remote_pool import Hardware, ResolvedSettings
from benchmark.measure.jobs import Job, Side
from benchmark.measure.measuring import measure_all, open_pool
from benchmark.measure.plan import Plan
from benchmark.process.messages import UserObjects


class FakeLink:
    """Each worker is (machine, GPU). Requests end one at a time, the oldest first."""

    def __init__(self, workers, deadly=None):
        self.units, self.deadly, self.running, self.together = workers, deadly, [], set()

    def workers(self):
        return list(self.units)

    def other_pythons(self):
        return {}

    def call(self, workers, function, *arguments):
        return {name: Hardware(self.units[name][0], (self.units[name][1],), VERSION) for name in workers}

    def send(self, worker, visit, name, payload, method, *arguments):
        request = method.__name__
        future = SimpleNamespace(worker=worker, request=request, first=arguments[0], release=lambda: None)
        future.done = lambda: all(future is not other for other in self.running)
        self.running.append(future)
        self.together.add(tuple(sorted(one.worker for one in self.running if one.request == "measure")))
        return future

    def wait(self, futures):
        self.running.pop(0)

    def answer(self, future):
        gpu = self.units[future.worker][1]
        if future.request == "measure":
            if any(blank.number == self.deadly for blank in future.first):
                raise Lost
            return future.first
        device = future.first[0][1].device or ("cuda" if gpu else "cpu")
        if device == "cuda" and not gpu:
            raise UsageError("there is no cuda device")
        return [ResolvedSettings(Settings(device, threads=4), {}, gpu if device == "cuda" else None)]

    def close(self):
        pass


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(dask_workers, "Link", lambda link: link)

    def measure(link, device=None):
        with open_pool(link, UserObjects(), [], [], print) as pool:
            settings = pool.resolve_settings(Launch(), Settings(device)).settings
            jobs = [Job((Side(case, settings),)) for case in cases_of(["relu(T([n]))"], {"n": range(40)}, {})]
            done = measure_all(pool, jobs, Plan())
        assert sorted(one.number for one in done) == list(range(40))
        return done

    return measure


WORKERS = {"plain": ("x", None), "gpu0": ("y", "0"), "gpu0 again": ("y", "0"), "gpu1": ("y", "1")}


def test_each_gpu_measures_by_itself_and_a_machine_without_one_is_left_out(measure, capsys):
    done = measure(link := FakeLink(WORKERS))
    assert {one.sides[0].side.settings for one in done} == {Settings("cuda", threads=4)}
    assert max(link.together, key=len) == ("gpu0", "gpu1")
    assert capsys.readouterr().err == "opperf: a Dask worker is left out: there is no cuda device\n"


def test_on_the_cpu_a_machine_measures_one_job_at_a_time(measure):
    measure(link := FakeLink(WORKERS), "cpu")
    assert {len(names) for names in link.together if "plain" not in names} <= {0, 1}
    assert max(map(len, link.together)) == 2


def test_a_case_that_kills_every_worker_costs_only_its_own_row(measure):
    done = measure(FakeLink({"one": ("x", None)}, deadly=11))
    assert [one.number for one in done if one.sides[0].passes["forward"].failure] == [11]


def test_a_device_that_no_machine_has_is_wrong_usage(measure):
    with pytest.raises(UsageError, match="no Dask worker can do this: there is no cuda device"):
        measure(FakeLink({"one": ("x", None)}), "cuda")
