"""Files in KernelBench's form, folders of them, Python's objects, and timing."""

import csv
import io
import json
import shlex

import pytest
import torch

import benchmark

PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, features, bias_shape):
        super().__init__()
        self.linear, self.bias = nn.Linear(features, features), nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        return {result}

batch_size = {batch}
features = 16 * {factor}
bias_shape = (features,)

def get_inputs():
    return [torch.rand(batch_size, features)]

def get_init_inputs():
    return [features, bias_shape]
"""
RIGHT = "self.linear(x.relu()) + self.bias"


def write(path, result=RIGHT, batch=8, factor=2, is_solution=False):
    path.parent.mkdir(exist_ok=True)
    text = PROBLEM.format(result=result, batch=batch, factor=factor)
    path.write_text(text.replace("class Model(", "class ModelNew(") if is_solution else text)


def verify(opperf, *words):
    status, out, err = opperf("verify", *words, "-f", "json")
    assert out, err
    return status, {row["check"]: row for row in json.loads(out)["rows"]}


@pytest.mark.slow
def test_a_problem_for_a_gpu_is_shrunk_and_its_solution_checked_and_timed(opperf, tmp_path):
    write(tmp_path / "problem.py", batch=2**20, factor=4096)
    write(tmp_path / "mine.py", "self.bias + self.linear(x.relu()).view(-1, features)", 2**20, 4096, is_solution=True)
    status, rows = verify(opperf, "problem.py", "mine.py", "--set", "batch_size=4", "--skip", "repeats,values")
    assert [row["reason"] for row in rows.values() if row["verdict"] == "fail"] == []
    assert status == 0 and rows["outputs"]["reason"].startswith("shrunk to fit: features from 65536 to ")
    assert {rows[name]["verdict"] for name in ("shapes", "weights", "gradients", "strength", "speed")} == {"pass"}
    assert rows["shapes"]["trials"] > 8 and rows["speed"]["ratio"]


def test_inputs_that_are_never_negative_hide_nothing(opperf, tmp_path):
    write(tmp_path / "problem.py")
    write(tmp_path / "mine.py", "self.linear(x) + self.bias", is_solution=True)
    status, rows = verify(opperf, "problem.py", "mine.py", "--only", "precision,values,speed")
    assert [status, *(rows[name]["verdict"] for name in ("precision", "values", "speed"))] == [
        1,
        "pass",
        "fail",
        "skipped",
    ]
    assert (
        "--set features=" in rows["values"]["command"] and opperf(*shlex.split(rows["values"]["command"])[1:])[0] == 1
    )


def test_what_a_pass_leaves_open_is_said(opperf, tmp_path):
    write(tmp_path / "problem.py")
    write(tmp_path / "mine.py", f"({RIGHT}).detach()")
    status, rows = verify(opperf, "problem.py", "mine.py", "--only", "precision,gradients")
    assert "backward" in rows["coverage"]["reason"]
    assert status == 0 and rows["gradients"]["flags"] == ["no-backward"] and "no ModelNew" in rows["outputs"]["reason"]


@pytest.mark.parametrize(("result", "why"), [("x - x", "1%"), ("self.bias + 0 * x", "a constant")])
@pytest.mark.slow
def test_a_weak_problem_is_named(opperf, tmp_path, result, why):
    write(tmp_path / "problem.py", result)
    _, rows = verify(opperf, "problem.py", "problem.py", "--only", "values,strength")
    assert rows["strength"]["flags"] == ["too-weak"] and why in rows["strength"]["reason"]


@pytest.mark.slow
def test_folders_give_one_table_and_one_bad_file_costs_only_its_line(opperf, tmp_path):
    for number in (1, 2, 3):
        write(tmp_path / "level1" / f"{number}_Linear.py")
    write(tmp_path / "run" / "1_Linear.py", is_solution=True)
    write(tmp_path / "run" / "level_1_problem_2_sample_0_kernel.py", "__import__('os').abort()", is_solution=True)
    (tmp_path / "run" / "3_broken.py").write_text("class ModelNew(")
    outputs = ["-o", "all.json", "-o", "all.html"]
    status, out, _ = opperf("verify", "level1", "run", "--only", "precision", *outputs)
    assert status == 1 and "1 of 3 candidates passes" in out and "SIGABRT" in out and "SyntaxError" in out
    records = list(csv.DictReader(io.StringIO(opperf("report", "all.json", "-f", "csv")[1])))
    assert [row["verdict"] for row in records if row["check"] == "outputs"] == ["pass", "fail", "fail"]


@pytest.mark.slow
def test_a_hang_fails_and_ends_the_checks(opperf, tmp_path):
    (tmp_path / "mine.py").write_text("import time\ndef f(x):\n    time.sleep(99 * (x.numel() % 2))\n    return -x\n")
    words = ["neg(T([4]))", "mine.f(T([4]))", "--load", "mine.py", "--timeout", 2, "--only", "shapes,layouts"]
    status, rows = verify(opperf, *words)
    assert (
        status == 1 and "no answer within 2 s" in rows["shapes"]["reason"] and rows["layouts"]["verdict"] == "skipped"
    )


@pytest.mark.slow
def test_further_dtypes_are_tried_on_request(opperf):
    calls = "T([64]).tanh()", "T([64]).float().tanh()"
    status, rows = verify(opperf, *calls, "--dtype", "f32,bf16", "--only", "dtypes")
    assert status == 1 and "has the dtype float32, and the reference's bfloat16" in rows["dtypes"]["reason"]
    assert opperf(*shlex.split(rows["dtypes"]["command"])[1:])[0] == 1


@pytest.mark.slow
def test_an_operators_domain_and_its_sizes_follow_the_shapes(opperf):
    calls = "layer_norm(x, [32])", "(x - x.mean(-1, keepdim=True)) * (x.var(-1, False, True) + 1e-5).rsqrt()"
    status, rows = verify(
        opperf, *calls, "--let", "x=T([4, 32])", "--no-time", "--dtype", "f32,bf16", "--skip", "repeats"
    )
    assert status == 0 and rows["shapes"]["trials"] > 6 and rows["dtypes"]["verdict"] == "pass"


@pytest.mark.parametrize("call", ["T([8, 8]).chalf()", "T([8, 8]).resize_([4, 8])"])
def test_what_a_check_cannot_do_is_not_the_candidates_fault(opperf, call):
    assert verify(opperf, call, call, "--only", "reuse,finished")[0] == 0


@pytest.mark.slow
def test_a_backend_is_a_candidate(opperf):
    status, rows = verify(opperf, "tanh(T([4, 8]))", "--backend", "numpy", "--no-time", "--skip", "repeats")
    assert status == 0 and (rows["values"]["verdict"], rows["gradients"]["verdict"]) == ("pass", "skipped")


def test_functions_and_real_tensors():
    x, checks = torch.rand(4, 8).t(), "precision,values,shapes"
    result = benchmark.verify(torch.abs, lambda a: a * a.sign(), lambda a: a + 0, args=(x,), only=checks)
    rows = result.rows
    assert not result.passed and benchmark.verify(torch.abs, torch.absolute, args=(x,), only="precision").passed
    assert [(row["candidate"][:13], row["check"]) for row in rows if row["verdict"] == "fail"] == [
        ("user.lambda_2", "values")
    ]
    assert {row["command"] for row in rows} == {None}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["relu(T([4]))"], "give a reference and a candidate"),
        (["problem.py", "relu(T([4]))"], "calls or files"),
        (["mine.py", "problem.py"], "the problem goes first"),
        (["problem.py", "gone.py"], "gone.py: no such file"),
        (["problem.py", "problem.py", "--set", "batch=4"], "did you mean batch_size"),
        (["relu(T([4]))", "relu(T([5]))"], "other inputs"),
        (["mm(T([4]), T([4]))", "add(T([4]), T([4]))"], "the reference fails"),
        (["relu(T([4]))", "relu(T([4]))", "--skip", "shape"], "did you mean shapes"),
    ],
)
def test_wrong_usage_gets_one_line(opperf, tmp_path, words, said):
    write(tmp_path / "problem.py")
    write(tmp_path / "mine.py", is_solution=True)
    status, out, err = opperf("verify", *words)
    assert (status, out) == (2, "") and said in err and len(err.splitlines()) == 1
