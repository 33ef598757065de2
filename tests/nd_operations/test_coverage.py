import json
import pkgutil
import sys

import pytest
import torch

from benchmark import nd_operations
from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T
from benchmark.calls.worker import coverage, operators
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.worker.failures import classify
from benchmark.rules.rule import RULES, Cases, Rule, args

nd_operations._load_all()


@pytest.mark.slow
def test_the_catalogue_covers_the_installed_torch(opperf, tmp_path):
    status, out, _ = opperf("list", "--uncovered", "-o", "gaps.json")
    result = json.loads((tmp_path / "gaps.json").read_text())
    counts, rows = result["coverage"], result["rows"]
    assert status == 0
    assert f"cover {counts['covered']} of the {counts['public']} public operators" in out
    assert all(row["reason"] for row in rows)
    assert {row["op"]: row["status"] for row in rows}["__radd__"] == "excluded"
    if torch.__version__.startswith("2.13."):
        assert (counts["public"], counts["differentiable"]) == (718, 465)
        assert counts["covered"] == counts["public"]
        assert counts["backward"] >= 440
        assert not [row for row in rows if row["status"] == "removed"]


@pytest.mark.parametrize("words", [["cases"], ["--op", "add"], ["--preset", "quick"]])
def test_uncovered_refuses_a_selection(opperf, words):
    status, out, err = opperf("list", "--uncovered", *words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "without a selection" in err


def gaps(names):
    rows, counts = coverage.compare(names)
    return {row["op"]: row["status"] for row in rows}, counts


def test_a_new_operator_is_listed_as_having_no_rule():
    found, counts = gaps({"add": True, "isnan": True, "nn.functional.brand_new": True, "_hidden": True, "eq": False})
    assert [found.get(name) for name in ("add", "isnan", "nn.functional.brand_new", "_hidden")] == [
        None,
        "no backward",
        "no rule",
        "excluded",
    ]
    assert [counts[key] for key in ("public", "covered", "differentiable", "backward")] == [4, 3, 3, 1]


def exported_gaps():
    rows, _ = coverage.compare({}, coverage.exported_functions())
    return [row["op"] for row in rows if row["status"] == "no rule"]


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="a later torch may export more")
def test_every_exported_function_has_a_rule_or_a_reason():
    assert exported_gaps() == []


@pytest.mark.parametrize(
    ("home", "name", "listed"),
    [
        ("torch", "brand_new", "brand_new"),
        ("torch.nn.functional", "swiglu", "swiglu"),  # the catalogue has a function of its own by that name
        ("torch.linalg", "relu", "linalg.relu"),
        ("torch.Tensor", "brand_new_", "brand_new_"),
        ("torch.nn.attention.bias", "brand_new", "brand_new"),
    ],
)
def test_a_function_that_torch_begins_to_export_is_a_gap(monkeypatch, home, name, listed):
    owner = pkgutil.resolve_name(home)
    monkeypatch.setattr(owner, name, torch.nn.functional.relu, raising=False)
    if hasattr(owner, "__all__"):
        monkeypatch.setattr(owner, "__all__", [*owner.__all__, name])
    assert listed in exported_gaps()


@pytest.mark.parametrize("name", ["flex_attention", "hamming_window", "pad_nested", "scaled_grouped_mm", "varlen_attn"])
def test_an_operator_that_opinfo_lacks_is_a_gap_without_its_rule(monkeypatch, name):
    if operators.find(name) is None:
        pytest.skip(f"torch {torch.__version__} has no {name}")
    monkeypatch.delitem(RULES, name)
    assert name in exported_gaps()


def test_without_opinfo_only_the_gradients_go_unchecked(monkeypatch):
    monkeypatch.setitem(sys.modules, "expecttest", None)
    _, counts = coverage.check_installed()
    assert counts["public"] > 650
    assert (counts["differentiable"], counts["backward"]) == (None, None)


def test_a_method_is_not_covered_by_the_function_of_the_same_name(monkeypatch):
    monkeypatch.delitem(RULES, "Tensor.unfold")
    found, counts = gaps({"unfold": True, "nn.functional.unfold": True})
    assert (found["unfold"], counts["covered"]) == ("no rule", 1)


@pytest.mark.parametrize("function", [None, "torch.long_gone", "aten.long_gone"])
def test_a_removed_operator_is_listed_and_skipped(monkeypatch, function):
    rule = Rule("long_gone", "unary", Cases([args(T([4]))]), function)
    monkeypatch.setitem(RULES, rule.name, rule)
    assert gaps({})[0]["long_gone"] == "removed"
    with pytest.raises(Unsupported) as raised:
        CallSubject(Case(tuple(rule.calls("quick"))), Settings("cpu", "float32", 1), 0)
    assert classify(raised.value)[:2] == ("skipped", f"torch {torch.__version__} has no long_gone")
