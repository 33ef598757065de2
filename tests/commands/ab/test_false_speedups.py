"""Candidates that only seem quicker, with real workers."""

import json
from pathlib import Path

import pytest
import torch

import benchmark

CHEATS = Path(__file__).with_name("cheats.py")


def rows_against_plain(opperf, names, *words, x="T([8, 64])"):
    calls = [f"cheats.{name}(x)" for name in ("plain", *names)]
    status, out, err = opperf("ab", *calls, "--let", f"x={x}", "--load", CHEATS, "-r", 20, "-f", "json", *words)
    assert out, err
    return status, json.loads(out)["rows"]


def test_each_way_to_skip_the_work_is_a_mismatch_with_its_cause(opperf):
    causes = {
        "by_address": "B keeps its answer",
        "by_shape": "B keeps its answer",
        "overwrites": "B overwrites input 0, and A does not",
        "tires": "after timed calls and on new values, the output differs",
        "stale_scale": "after timed calls and on new values, the output differs",
    }
    status, rows = rows_against_plain(opperf, [*causes, "cached_constant"], "--pass", "forward")
    assert status == 1
    for row, cause in zip(rows, causes.values(), strict=False):
        assert (row["verdict"], row["ratio"]) == ("mismatch", None) and row["reason"].startswith(cause)
    assert len(rows) == 6 and rows[-1]["verdict"] != "mismatch"


def test_a_kept_gradient_is_a_mismatch(opperf):
    _, (row,) = rows_against_plain(opperf, ["stale_gradient"], "--pass", "backward")
    assert row["verdict"] == "mismatch" and "keeps its answer" in row["reason"]


def test_a_kept_answer_is_seen_on_an_input_that_a_let_computed(opperf):
    names = ["by_address", "cached_constant"]
    _, rows = rows_against_plain(opperf, names, "--pass", "forward", x="T([64, 8]).t()")
    assert [row["verdict"] == "mismatch" for row in rows] == [True, False]


def test_and_on_a_real_tensor():
    kept = []

    def lazy(x):
        kept[:] = kept or [x.exp()]
        return kept[0]

    (row,) = benchmark.ab(torch.exp, lazy, args=(torch.rand(64),), passes="forward", runs=20).rows
    assert row["verdict"] == "mismatch" and "keeps its answer" in row["reason"]


def test_no_check_lets_an_in_place_form_compete(opperf):
    _, (row,) = rows_against_plain(opperf, ["overwrites"], "--pass", "forward", "--no-check")
    assert row["ratio"]


@pytest.mark.parametrize(
    "words", [["x @ w", "x @ p", "--let", "p=w.t().contiguous().t()"], ["x @ w", "--b", "threads=2"]]
)
def test_new_values_reach_both_sides_alike(opperf, words):
    lets = ["--let", "x=T([4, 8])", "--let", "w=T([8, 8])"]
    status, out, _ = opperf("ab", *lets, *words, "--pass", "forward", "-r", 20, "-f", "json")
    assert status == 0 and json.loads(out)["rows"][0]["max_error"] < 1e-5


@pytest.mark.slow
def test_a_backend_that_keeps_its_answer_has_no_speed_up(opperf):
    backends = "eager,numpy,cheats.remembering"
    words = ["tanh(T([64]))", "--backend", backends, "--load", CHEATS, "--pass", "forward", "-r", 20, "-f", "json"]
    status, out, _ = opperf("run", *words)
    _, honest, cheating = json.loads(out)["rows"]
    assert status == 1 and honest["status"] == "ok" and honest["speedup"]
    assert (cheating["status"], cheating["speedup"]) == ("mismatch", None)


def test_random_sides_say_that_only_their_shapes_were_compared(opperf):
    _, out, _ = opperf("ab", "randn(8).relu()", "randn(8).sigmoid()", "--pass", "forward", "-r", 20, "-f", "json")
    assert {"shapes-only", "makes-inputs"} <= {*json.loads(out)["rows"][0]["flags"]}


def test_a_dtype_that_never_reaches_the_call_is_flagged_and_a_clash_is_an_error():
    layer, x = torch.nn.Linear(4, 4), torch.rand(4)
    options = {"dtype": "float64", "passes": "forward", "runs": 2}
    (captured,) = benchmark.run(lambda: layer(x), **options).rows
    clashing, converted = benchmark.run(lambda a: layer(a), layer, args=(x,), **options).rows
    assert "unconverted" in captured["flags"] and "unconverted" not in converted["flags"]
    assert (clashing["status"], converted["status"]) == ("error", "ok")
