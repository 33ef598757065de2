import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmark import load
from benchmark.measure import stretches
from benchmark.measure.worker.timer import Workload
from benchmark.worker import pytest_timing


def run_pytest(folder, *words):
    # pytest-benchmark turns itself off where it sees xdist's variables.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_suite_runs_from_any_folder_and_its_json_reads_back_as_our_cases(tmp_path):
    options = ["--opperf-preset=quick", "--opperf-dtype=f64", "--opperf-ctx=cpu", "--benchmark-max-time=0.002"]
    done = run_pytest(tmp_path, "--pyargs", "benchmark.pytest_suite", "-k", "relu6", "--benchmark-json=a", *options)
    assert done.returncode == 0, done.stdout
    entries = json.loads((tmp_path / "a").read_text())["benchmarks"]
    assert [(entry["group"], entry["extra_info"]["pass"]) for entry in entries] == [
        ("relu6", "forward"),
        ("relu6", "backward"),
    ]
    (row,) = load(tmp_path / "a").rows
    assert row["case"] == f"relu6(T({entries[0]['extra_info']['shapes'][0]}))"
    assert row["dtype"] == "float64"
    assert row["backward"]["wall_us"] == pytest.approx(entries[1]["stats"]["median"] * 1e6)


def test_the_plugin_imports_neither_torch_nor_our_package(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert {'opperf_pytest', 'torch', 'benchmark'} & set(sys.modules) == {'opperf_pytest'}\n"
    )
    done = run_pytest(tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.fixture(params=[1, 4], ids=["even", "uneven"])
def timing(request, pytestconfig, monkeypatch):
    """`benchmark_op` on a stand-in for pytest-benchmark, which times three rounds.

    The machine's own pauses can make any call look uneven, so both outcomes of the scan for a rare cost are given.
    """

    class Fixture(SimpleNamespace):
        def __call__(self, target, *frame):
            return self.pedantic(target, frame)

        def pedantic(self, target, args=(), setup=None, iterations=1, **_):
            self.iterations = iterations
            return [target(*(setup()[0] if setup else args)) for _ in range(3 * iterations)][-1]

    def time(*arguments, **keywords):
        return pytest_timing.time_call(time.fixture, pytestconfig, *arguments, ctx="cpu", **keywords)

    time.fixture, time.stretch = Fixture(group=None, extra_info={}), request.param
    monkeypatch.setattr(stretches, "scan", lambda *_: SimpleNamespace(stretch=time.stretch))
    return time


@pytest.mark.parametrize("function", [lambda x: x * 0.5, lambda x: x.mul_(0.5)], ids=["new", "in place"])
def test_a_round_has_as_many_calls_as_a_rare_cost_needs(timing, function):
    assert timing(function, torch.full((4,), 8.0)).tolist() == [4.0] * 4
    assert timing.fixture.iterations == timing.stretch
    assert ("uneven" in timing.fixture.extra_info.get("flags", [])) == (timing.stretch > 1)


def test_every_in_place_call_gets_the_original_input(timing):
    given = torch.full((4,), 8.0)
    assert timing(torch.Tensor.mul_, given, 0.5).tolist() == [4.0] * 4
    assert given.tolist() == [8.0] * 4


def test_backward_returns_the_gradients_of_a_function(timing):
    (gradient,) = timing(lambda x, by: x * by, torch.ones(3, 2), kwargs={"by": 0.0}, backward=True)
    assert gradient.tolist() == [[0.0, 0.0]] * 3
    assert (timing.fixture.extra_info["shapes"], timing.fixture.extra_info["pass"]) == ([[3, 2]], "backward")


def test_the_callers_threads_are_restored(timing):
    before = torch.get_num_threads()
    assert timing(lambda x: torch.tensor(torch.get_num_threads()), torch.ones(1), threads=before + 1) == before + 1
    assert torch.get_num_threads() == before


def test_an_accelerator_is_waited_for_inside_each_call(timing):
    events = []
    device = SimpleNamespace(wait=lambda: events.append("wait"))
    pytest_timing._time(timing.fixture, Workload(lambda: events.append("call"), None, [()], device))
    assert events == ["wait"] + ["call", "wait"] * 3


def test_what_cannot_run_is_skipped_and_what_is_wrong_fails(timing):
    with pytest.raises(pytest.skip.Exception, match="no backward"):
        timing("argmax(T([4]))", backward=True)
    with pytest.raises(pytest.skip.Exception, match="no kernel"):
        timing("softmax(T([4]), 0)", dtype="int32")
    with pytest.raises(pytest.fail.Exception, match="did you mean relu"):
        timing("relux(T([4]))")
    with pytest.raises(pytest.fail.Exception, match="kwargs="):
        timing(torch.sum, torch.ones(4), dim=0)
    with pytest.raises(RuntimeError, match="shapes"):
        timing("mm(T([2, 3]), T([2, 3]))")


@pytest.mark.parametrize("call", ["neg(T([4], values='ones'))", "neg_(T([4], values='ones'))"])
def test_the_fixture_works_with_pytest_benchmark_itself(benchmark_op, benchmark, call):
    benchmark.disabled = True  # keeps a table of times out of the project's own test report
    assert benchmark_op(call, ctx="cpu").tolist() == [-1.0] * 4
    assert benchmark.extra_info["case"] == call


@pytest.mark.slow
def test_every_round_holds_a_rare_cost_and_a_call_that_learns_its_values_gets_new_ones(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import itertools, time, pytest, torch\n"
        "calls, last = itertools.count(1), []\n"
        "def pauses(x):\n"
        "    if next(calls) % 100 == 0: time.sleep(0.01)\n"
        "    return x + 1\n"
        "def pauses_in_place(x): return x.copy_(pauses(x))\n"
        "def learns(x):\n"
        "    if last != [x[0].item()]: time.sleep(0.0001)\n"
        "    last[:] = [x[0].item()]\n"
        "@pytest.mark.parametrize('function', [pauses, pauses_in_place, learns])\n"
        "def test_it(benchmark_op, function):\n"
        "    benchmark_op(function, torch.randn(4096), ctx='cpu')\n"
    )
    done = run_pytest(tmp_path, "--benchmark-json=a", "--benchmark-max-time=0.02")
    assert done.returncode == 0, done.stdout
    entries = json.loads((tmp_path / "a").read_text())["benchmarks"]
    assert [entry["stats"]["min"] >= 1e-4 for entry in entries] == [True] * 3  # no sleep is shorter than it was asked
