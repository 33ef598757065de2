"""`model`, and models in `run` and `ab`, with real workers."""

import json
import shlex
from pathlib import Path

import pytest

from benchmark import kernels
from benchmark.base.errors import Unsupported

NETS = ["--load", Path(__file__).parents[2] / "fixtures" / "nets.py", "--ctx", "cpu"]


def test_a_profile_is_saved_merged_and_compared_and_its_cases_run(opperf):
    words = "--sweep", "batch=2,3", "-r", 2, "--save-cases", "cases.txt", "-o", "a.json", "-o", "a.csv"
    status, out, err = opperf("model", "nets.text", *NETS, *words)
    assert status == 0 and "saved 16 cases, for 16 calls" in err
    assert "Copies and layout changes take" in out and "[3, 6, 8], [16, 8], [16]" in out
    result = json.loads(Path("a.json").read_text())
    linear = [
        (row["model"], row["forward"]["calls"], row["backward"]) for row in result["rows"] if row["op"] == "linear"
    ]
    assert (result["kind"], linear) == ("model", [(f"nets.text [batch={n}]", 2, None) for n in (2, 3)])
    assert opperf("report", "a.json", "a.json")[1].split() == out.split()

    compared = json.loads(opperf("compare", "a.json", "a.json", "-f", "json")[1])["rows"]
    assert [row["ratio"] for row in compared] == [1] * len(result["rows"])

    status, out, _ = opperf("run", "--cases", "cases.txt", "--op", "embedding", "--ctx", "cpu", "-f", "json")
    assert (status, [(row["status"], row["count"]) for row in json.loads(out)["rows"]]) == (0, [("ok", 1)] * 2)


def test_run_times_a_model_whose_shapes_rotate(opperf):
    status, out, err = opperf("run", "nets.text", *NETS, "--batch", 2, "--rotate", "length=3,5", "-r", 2, "-f", "json")
    assert status == 0, err
    (row,) = json.loads(out)["rows"]
    assert row["case"] == "nets.text [batch=2, length=3|5]"
    assert row["forward"]["wall_us"] > 0 and row["backward"]["wall_us"] > 0
    assert shlex.split(row["command"])[2:7] == ["nets.text", "--sweep", "batch=2", "--rotate", "length=3,5"]


def test_ab_checks_a_model_under_two_settings(opperf):
    status, out, err = opperf("ab", "nets.text", *NETS, "--b", "dtype=float64", "--metric", "memory", "-f", "json")
    assert status == 0, err
    rows = json.loads(out)["rows"]
    assert [(row["pass"], row["verdict"]) for row in rows] == [("forward", "slower"), ("backward", "slower")]
    assert all(0 < row["max_error"] < 1e-3 for row in rows)


@pytest.mark.slow
def test_a_rewrite_is_measured_for_its_operators_and_for_the_model(opperf):
    try:
        kernels.load("stick")
    except Unsupported as reason:
        pytest.skip(str(reason))
    status, out, err = opperf(
        "model", "nets.staged", *NETS, "--rewrite", "fuse,layout", "--rounds", 2, "-r", 2, "-f", "json"
    )
    assert status == 0, err
    result = json.loads(out)
    assert [row["rewrite"] for row in result["rows"]] == ["fuse", "layout", None]
    assert all(row["ratio"] > 0 and row["max_error"] < 1e-2 for row in result["rows"])
    assert result["rows"][0]["max_error"] > 0 == result["rows"][1]["max_error"]
    assert result["rewrites"][0]["layout"]["repeated conversions removed"] == 2


def test_a_rewrite_that_finds_nothing_still_names_its_machine(opperf):
    status, out, _ = opperf("model", "nets.text", *NETS, "--rewrite", "layout", "-f", "json")
    result = json.loads(out)
    assert (status, result["rows"], len(result["environments"])) == (1, [], 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nets.dying"], "nets.dying crashed"),
        (["nets.text", "--rewrite", "fuze"], "did you mean fuse"),
        (["nets.text", "--rewrite", "fuse", "--train"], "does not go with --train"),
        (["nets.text", "--batch", "0"], "--batch must be a whole number"),
        (["nets.text", "--by", "kernel"], "choose from op, shape"),
        (["nets.text", "--save-cases", "a.md", "-o", "a.md"], "need different files"),
    ],
)
def test_a_mistake_gets_one_line(opperf, words, message):
    status, out, err = opperf("model", *words, *NETS)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_cache_that_is_put_back_is_named_and_so_are_unaligned_weights(opperf):
    Path("cached.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        self.keys = torch.cat([self.keys, super().forward(x)])\n"
        "        return self.keys.sum(0)\n"
        "def model():\n"
        "    net = Net(8, 8)\n"
        "    net.keys = torch.ones(4, 8)\n"
        "    net.weight.data = torch.frombuffer(bytearray(260), dtype=torch.float32, offset=4).view(8, 8)\n"
        "    return net, torch.ones(1, 8)\n"
    )
    status, out, err = opperf("model", "cached.model", "--load", "cached.py", "-r", 2, "-f", "json")
    assert status == 0, err
    rewound, unaligned = json.loads(out)["notes"]
    assert "keys. That was put back" in rewound and "unaligned" in unaligned


def test_a_call_of_a_decode_function_sees_the_same_cache_each_time(opperf):
    Path("decoding.py").write_text(
        "import torch\n"
        "cache = {'keys': torch.ones(4, 8)}\n"
        "def decode(x):\n"
        "    cache['keys'] = torch.cat([cache['keys'], x])\n"
        "    return cache['keys'].sum(0)\n"
    )
    words = ["decoding.decode(T([1, 8]))", "--load", "decoding.py", "-r", 3, "--by", "shape", "-f", "json"]
    status, out, err = opperf("model", *words)
    assert status == 0, err
    assert [row["shape"] for row in json.loads(out)["rows"] if row["op"] == "sum"] == ["[5, 8]"]
