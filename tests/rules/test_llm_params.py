"""The preset `llm`: its sizes, its selection, and the cases that a machine cannot hold or finish."""

import json
import math
from dataclasses import replace

import pytest

from benchmark import nd_operations
from benchmark.base.errors import TooLarge, Unsupported, UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.tree import tensors_of
from benchmark.calls.worker import inputs, operators
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.worker.devices import Device
from benchmark.rules.llm_models import MODELS
from benchmark.rules.llm_params import TOKENS, calls_of, llm_cases
from benchmark.rules.rule import RULES

nd_operations._load_all()
SETTINGS = Settings("cpu", "float32", 1, allocator="warm")
# Layers, tables of the vocabulary, and the published number of parameters in billions.
PUBLISHED = {
    "qwen3-0.6b": (28, 1, 0.6),
    "llama-3.1-8b": (32, 2, 8.03),
    "llama-3.1-70b": (80, 2, 70.56),
    "qwen3-30b-a3b": (48, 2, 30.5),
    "mixtral-8x7b": (32, 2, 46.7),
}

pytestmark = pytest.mark.filterwarnings("ignore")


def case_of(category, op):
    return next(case for case in llm_cases([category]) if case.op == op)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_the_weights_of_the_cases_add_up_to_the_published_size(model):
    calls = calls_of(model, "decode")
    *layer, head = (math.prod(call.args[1].shape) for call in calls if call.op == "linear")
    if model.experts:
        layer += [math.prod(spec.shape) for call in calls if call.op == "moe_layer" for spec in tensors_of(call)[1:]]
    else:
        layer.append(layer[2])  # the up projection is the gate's case again
    layers, tables, billions = PUBLISHED[model.name]
    assert (layers * sum(layer) + tables * head) / 1e9 == pytest.approx(billions, rel=0.007)


def test_each_case_is_listed_once_and_parses_back():
    cases = llm_cases()
    assert len({case.text for case in cases}) == len(cases)
    assert [parse_call(case.text) for case in cases] == [case.calls[0] for case in cases]


def test_a_model_or_a_phase_selects_its_cases_also_those_that_it_shares():
    mixtral = MODELS[-1]
    assert {case.calls[0] for case in llm_cases(["mixtral-8x7b/decode"])} == set(calls_of(mixtral, "decode"))
    assert len(llm_cases(["mixtral-8x7b"])) == sum(len(set(calls_of(mixtral, phase))) for phase in TOKENS)
    assert {case.category.partition("/")[2] for case in llm_cases(["prefill"])} == {"prefill"}
    assert case_of("mixtral-8x7b/decode", "rms_norm").category == "llama-3.1-8b+mixtral-8x7b/decode"
    with pytest.raises(UsageError, match="did you mean decode"):
        llm_cases(["decod"])


@pytest.mark.parametrize("phase", TOKENS)
def test_the_miniatures_run_and_only_training_has_a_backward(phase):
    for call in dict.fromkeys(case.miniature for case in llm_cases([phase])):
        rule = RULES[call.op]
        if operators.find(call.op) and not (rule.unavailable and rule.unavailable("cpu")):
            subject = CallSubject(Case((call,)), SETTINGS, 0)
            subject.open("forward")
            assert not subject.facts.flags, call
            assert (subject.open("backward") is not None) == (phase == "training" and rule.backward), call


@pytest.mark.parametrize(
    ("category", "op", "size"),
    [("mixtral-8x7b/decode", "moe_layer", "5.64 GB"), ("llama-3.1-70b/training", "adamw_step", "4.7")],
)
def test_a_case_that_does_not_fit_is_skipped_with_its_size_before_any_input_is_built(monkeypatch, category, op, size):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 5 * 10**9)
    monkeypatch.delattr(inputs, "build")
    with pytest.raises(TooLarge, match=f"needs {size}"):
        CallSubject(case_of(category, op), SETTINGS, 0)


def test_a_case_that_would_take_too_long_is_skipped():
    case = case_of("qwen3-0.6b/training", "linear")
    with pytest.raises(Unsupported, match=r"FLOPs would take about .* raise --timeout"):
        CallSubject(replace(case, most_call_seconds=1e-9), SETTINGS, 0)
    assert CallSubject(replace(case, most_call_seconds=1e9), SETTINGS, 0).facts.resolved


def test_a_row_names_its_model_and_phase(opperf, tmp_path):
    words = ["--preset", "llm", "--category", "qwen3-0.6b/decode", "--op", "rms_norm"]
    assert opperf("run", *words, "--runs", "3", "-o", "llm.json")[0] == 0
    (row,) = json.loads((tmp_path / "llm.json").read_text())["rows"]
    assert (row["category"], row["status"], row["no_gradient"]) == ("qwen3-0.6b/decode", "ok", True)
    assert row["case"] in opperf("list", *words)[1]
