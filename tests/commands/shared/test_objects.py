"""Functions, modules and real tensors, from a program and from a notebook."""

import importlib.util
import json
import sys
import threading

import pytest
import torch
from torch import nn

import benchmark
from benchmark import T

QUICK = {"runs": 1, "warmup": 1, "threads": 1, "profiler": "python"}


def test_a_function_gets_the_very_tensors_and_whatever_else_it_was_given():
    x = torch.arange(40.0).view(5, 8)[1:, 1::2].requires_grad_()
    index, sparse = torch.tensor([3, 0]), torch.eye(3).to_sparse()

    def check(a, again, rest, *, options):
        assert a is again and a.tolist() == x.tolist() and (a.stride(), a.storage_offset()) == ((8, 2), 9)
        assert rest[0].tolist() == [3, 0] and rest[1].is_sparse and rest[2].shape == (2,) and rest[3] is torch.half
        assert options == {"scale": 2}
        return a[rest[0]] * options["scale"]

    rest = [index, sparse, T([2]), torch.half]
    (row,) = benchmark.run(check, args=(x, x, rest), kwargs={"options": {"scale": 2}}, **QUICK).rows
    assert (row["status"], row["reason"], row["command"]) == ("ok", None, None)
    assert "from-python" in row["flags"] and row["backward"]["best_us"]


def test_only_what_requires_a_gradient_gets_one_and_the_callers_objects_stay_as_they_are():
    x, module = torch.ones(2, 4), nn.BatchNorm1d(4)
    rows = benchmark.run(lambda a: a.mul_(2), torch.relu, module, args=x, dtype="float64", **QUICK).rows
    assert [(row["status"], row["backward"] is not None) for row in rows] == [
        ("ok", False),
        ("ok", False),
        ("ok", True),
    ]
    assert "f64" in rows[2]["resolved"]
    assert (x.sum(), module.weight.dtype, module.num_batches_tracked) == (8, torch.float32, 0)


def test_torchs_own_function_on_described_tensors_has_a_command():
    (row,) = benchmark.run(torch.add, args=(T([4]), 1), passes="forward", **QUICK).rows
    assert row["command"].startswith("opperf run 'add(T([4]), 1)'") and "from-python" not in row["flags"]


@pytest.mark.slow
def test_each_candidate_is_checked_against_the_first():
    x = torch.randn(8, 8)
    compiled = torch.compile(lambda a: a + a, backend="eager")
    result = benchmark.ab(lambda a: a * 2, compiled, lambda a: a * 3, args=(x,), runs=2, threads=1, passes="forward")
    assert [(row["verdict"] == "mismatch", row["command"]) for row in result.rows] == [(False, None), (True, None)]
    assert set(result.header["winners"][0]["winners"]) <= {"user.lambda_", "user.lambda_2"}


def test_a_let_takes_real_tensors():
    lets = {"x": torch.eye(2), "i": torch.tensor([5]), "m": nn.Linear(2, 2)}
    rows = benchmark.run("m(x)", "x[i]", let=lets, passes="forward", **QUICK).rows
    assert rows[0]["status"] == "ok" and "index 5 is out of bounds" in rows[1]["reason"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x, scale):
        hidden = self.layers(x)
        return hidden.double().tanh() * scale


def test_a_model_shows_each_operators_dtype_module_and_line():
    result = benchmark.model(Net(), args=torch.ones(2, 4), kwargs={"scale": 2}, train=True, runs=1, by="place")
    found = {row["op"]: (row["input_dtype"], row["module"], row["line"]) for row in result.rows if row["forward"]}
    first = Net.forward.__code__.co_firstlineno
    assert {
        op: (dtype, module, int(line.rpartition(":")[2]) - first) for op, (dtype, module, line) in found.items()
    } == {
        "linear": ("float32", "layers.0", 1),
        "relu": ("float32", "layers.1", 1),
        "to": ("float32", "Net", 2),
        "tanh": ("float64", "Net", 2),
        "mul": ("float64", "Net", 2),
    }
    assert all(row["backward"] for row in result.rows if row["forward"])
    assert "no command reproduces it" in repr(result)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (nn.Linear, (), "give an instance"),
        (torch.ones(1), (), "not callable"),
        ("x + 1", (1,), "let="),
        (print, (threading.Lock(),), "cannot be sent"),
    ],
)
def test_wrong_objects_get_one_line(call, arguments, message):
    with pytest.raises(ValueError, match=message):
        benchmark.run(call, args=arguments)


@pytest.mark.slow
def test_the_magics_in_a_real_kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=tmp_path)

    def shown(code):
        contents = []
        client.execute_interactive(code, output_hook=lambda message: contents.append(message["content"]), timeout=300)
        return "".join(
            one.get("text") or one.get("evalue") or one.get("data", {}).get("text/plain", "") for one in contents
        )

    def row(line):
        shown(f"r = None\nr = %opperf -r 1 --threads 1 -- {line}")
        return json.loads(shown("print(json.dumps(r.rows[0]))"))

    children = "print(sorted(child.pid for child in psutil.Process().children(recursive=True)))"
    try:
        shown("%load_ext benchmark\nimport json, psutil, torch\nx = torch.ones(3, requires_grad=True)")
        shown("def f(a): return a.exp()")
        first, servers = row("f(x) * {'k': 2}['k']"), shown(children)
        assert first["case"] == "f(x) * {'k': 2}['k'] with x=T([3])" and first["backward"]["best_us"]
        shown("def f(a): return a.sin()")
        assert ("aten::exp" in first["forward"]["dispatched"], [*row("f(x)")["forward"]["dispatched"]]) == (
            True,
            ["aten::sin"],
        )
        assert shown(children) == servers != "[]\n"
        table = shown("%%opperf -r 2 --threads 1 --pass forward\nx + x\n# a comment\nx * 2\nx * 3")
        assert "Call A is x + x." in table and "1 mismatch" in table
        assert shown("%opperf z.sum()").startswith("UsageError: the notebook has no 'z';")
    finally:
        manager.shutdown_kernel(now=True)


def test_a_function_from_a_file_that_was_loaded_by_hand_reaches_the_worker(tmp_path, monkeypatch):
    (tmp_path / "solution.py").write_text("def helper(x): return x.exp()\ndef f(x): return helper(x)\n")
    spec = importlib.util.spec_from_file_location("some_solution", tmp_path / "solution.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    (row,) = benchmark.run(module.f, args=(torch.ones(2),), runs=1, passes="forward").rows
    assert "aten::exp" in row["forward"]["dispatched"]
