"""Kernels as training uses them, and models module by module."""

import json
import sys
from pathlib import Path

import pytest
import torch

import benchmark

pytestmark = pytest.mark.slow

FILE = Path(__file__).with_name("as_used.py")
X = "x=T([8, 16])"


def verify(opperf, *words):
    status, out, err = opperf("verify", *words, "--load", FILE, "--no-time", "--threads", 1, "-f", "json")
    assert out, err
    return status, {row["check"]: row for row in json.loads(out)["rows"]}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("output", "with gradients on, the output differs"),
        ("input", "it writes to input 0"),
        ("gradient", "it writes to the gradient that it is given"),
        ("workspace", "with another forward call before backward"),
        ("twice", "in a second backward"),
        ("second", "in the second derivative"),
    ],
)
def test_a_fault_on_the_training_path_fails(opperf, fault, words):
    status, rows = verify(opperf, "x ** 3", f"as_used.cube_with(x, {fault!r})", "--let", X, "--only", "gradients")
    assert status == 1 and words in rows["gradients"]["reason"]


@pytest.mark.parametrize("fault", [None, "kernel"])
def test_a_pass_says_if_it_offers_no_second_derivative(opperf, fault):
    status, rows = verify(opperf, "x ** 3", f"as_used.cube_with(x, {fault!r})", "--let", X, "--skip", "repeats")
    assert status == 0 and ("second derivatives" in rows["coverage"]["reason"]) == bool(fault)


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs", "check"),
    [
        ("x.round()", "as_used.halves_away(x)", "x=tensor([0.5, 2.5, -0.5])", "precision"),
        ("x.amin(1)", "as_used.pads_with_zeros(x)", "x=T([8, 64])", "shapes"),
        ("x.softmax(-1)", "as_used.long_rows(x)", "x=T([8, 30000])", "values"),
        ("x.sum(1)", "x.sum(1, dtype=i32).long()", "x=T([8, 16], i32)", "values"),
        ("F.cross_entropy(x, T([8], i64, values=(0, 16)))", "as_used.counts_ignored(x, T([8], i64))", X, "special"),
        ("as_used.Layer()(x)", "as_used.Layer('stale')(x)", X, "weights"),
        ("as_used.Layer()(x)", "as_used.Layer('eval')(x)", X, "eval"),
        ("nn.BatchNorm1d(16)(x)", "as_used.WithoutEpsilon(16)(x)", X, "eval"),
        ("x ** 3", "as_used.flushes(x)", X, "patches"),
    ],
)
def test_a_fault_fails_the_check_that_names_it(opperf, reference, candidate, inputs, check):
    status, rows = verify(opperf, reference, candidate, "--let", inputs, "--only", check)
    assert (status, rows[check]["verdict"]) == (1, "fail")


@pytest.mark.parametrize(("norm", "outcome"), [("deleted", (1, "fail")), ("folded", (0, "skipped"))])
def test_a_fresh_batch_norm_may_be_folded_but_not_deleted(opperf, norm, outcome):
    sides = "as_used.normalised()(x)", f"as_used.normalised({norm!r})(x)"
    status, rows = verify(opperf, *sides, "--let", X, "--only", "precision,weights")
    assert (status, rows["weights"]["verdict"]) == outcome


@pytest.mark.parametrize("words", [("as_used.refuses(x)",), ("x * x * x", "--only", "dtypes")])
def test_a_candidate_for_which_little_has_run_has_not_passed(opperf, words):
    status, rows = verify(opperf, "as_used.cube(x)", *words, "--let", X)
    assert (status, rows["coverage"]["verdict"]) == (1, "fail")


def test_workers_take_over_the_state_of_the_callers_modules(monkeypatch):
    monkeypatch.syspath_prepend(FILE.parent)
    import as_used

    monkeypatch.setitem(sys.modules, "as_used", sys.modules.pop("as_used"))
    sides, options = (as_used.cube, as_used.switched), {"args": torch.randn(4), "only": "precision", "threads": 1}
    assert benchmark.verify(*sides, **options).passed
    monkeypatch.setattr(as_used, "IS_BROKEN", True)
    assert not benchmark.verify(*sides, **options).passed


@pytest.mark.parametrize(
    ("candidate", "check", "place"),
    [
        ("wrong_forward", "precision", "1.2 (Odd), at mul in "),
        ("wrong_backward", "gradients", "1.2 (Odd), in backward"),
        ("rescaled_and_wrong", "precision", "1.2 (Odd)"),
    ],
)
def test_the_first_module_that_is_wrong_by_itself_is_named(opperf, candidate, check, place):
    status, rows = verify(opperf, "as_used.model", f"as_used.{candidate}")
    assert status == 1 and rows[check]["where"].startswith(place) and "as_used.py:" in rows[check]["where"]
    layers = {layer["module"]: layer for layer in rows[check]["layers"]}
    passing_on = layers["2.2" if check == "precision" else "0.2"]
    assert [name for name, layer in layers.items() if layer["is_wrong"]] == ["1.2"]
    assert passing_on["own_error"] == 0 < passing_on["accumulated_error"]


@pytest.mark.parametrize("setting", ["autocast=bf16", "dtype=bfloat16", "dtype=float64", "mkldnn=off"])
def test_a_model_passes_under_another_setting(opperf, setting):
    status, rows = verify(opperf, "as_used.model", "--b", setting)
    assert (status, rows["gradients"]["verdict"]) == (0, "pass") and "--b" in rows["precision"]["command"]


def test_a_backend_is_followed_down_to_the_module_that_it_gets_wrong(opperf):
    status, rows = verify(opperf, "as_used.model", "--b", "backend=as_used.spoils_layer_norm")
    assert status == 1 and rows["precision"]["where"].startswith("0.1 (LayerNorm), at layer_norm")


def test_ab_compares_a_models_gradients_by_element_and_names_the_place(opperf):
    status, out, _ = opperf(
        "ab", "as_used.model", "as_used.wrong_backward", "--load", FILE, "--threads", 1, "-f", "json"
    )
    forward, backward = sorted(json.loads(out)["rows"], key=lambda row: row["pass"], reverse=True)
    assert status == 1 and forward["verdict"] != "mismatch" and backward["where"].startswith("1.2 (Odd), in backward")
