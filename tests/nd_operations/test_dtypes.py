"""In another dtype a quick case runs or is skipped, and is never an error.

The suite tries one dtype of each kind. OPPERF_TEST_DTYPES=all tries every one.
"""

import os

import pytest
import torch

from benchmark import nd_operations
from benchmark.base.dtypes import dtype_of
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.worker.failures import classify
from benchmark.rules.rule import RULES, Cases, Rule, args

nd_operations._load_all()
DTYPES = ["bfloat16", "int32", "bool", "complex64"]
if os.environ.get("OPPERF_TEST_DTYPES") == "all":
    DTYPES += ["float64", "float16", "int8", "int16", "int64", "uint8", "complex128", "float8_e4m3fn"]

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def outcome(rule, dtype):
    torch.manual_seed(0)
    subject = None
    try:
        call = rule.calls("quick", dtype_of(dtype).kind)[0]
        subject = CallSubject(Case((call,)), Settings("cpu", dtype, 1, allocator="warm"), 0)
        for direction in ("forward", "backward"):
            if subject.open(direction):
                subject.workload.time(1)
    except Exception as error:
        return classify(error, subject and subject.fails_only_by_dtype)[:2]
    return "ok", None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("category", sorted({rule.category for rule in RULES.values()}))
def test_quick_cases_run_or_are_skipped(category, dtype):
    outcomes = {rule.name: outcome(rule, dtype) for rule in RULES.values() if rule.category == category}
    assert {name: reason for name, (status, reason) in outcomes.items() if status not in ("ok", "skipped")} == {}


def test_a_missing_kernel_is_skipped_and_a_broken_rule_is_not(monkeypatch):
    assert outcome(RULES["gelu"], "bfloat16") == ("ok", None)
    assert outcome(RULES["gelu"], "int32")[0] == "skipped"
    monkeypatch.setitem(RULES, "linear", Rule("linear", "basic_layers", Cases([args(T([4, 3]), T([4, 5]))])))
    assert outcome(RULES["linear"], "bfloat16")[0] == "error"
