"""The audit: every rule of the catalogue, on its quick case. `-k unary-` checks one category."""

from dataclasses import replace

import pytest
import torch

from benchmark import nd_operations
from benchmark.base.dtypes import dtype_of
from benchmark.base.settings import PRESETS, Settings
from benchmark.base.vocabulary import Status
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import SPARSE_LAYOUTS, strides_of
from benchmark.calls.tree import tensors_of
from benchmark.calls.worker import inputs, operators, outputs
from benchmark.correctness.worker.expected import Expected
from benchmark.dumps.windows import split_windows
from benchmark.measure.worker import profiling
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.messages import MARKER
from benchmark.process.worker.failures import classify, lacks_derivative
from benchmark.rules.rule import RULES

nd_operations._load_all()
SETTINGS = Settings("cpu", "float32", 1, allocator="warm")
SEED = 0

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("rule", RULES.values(), ids=lambda rule: f"{rule.category}-{rule.name}")
@pytest.mark.slow
def test_rule(rule):
    if operators.find(rule.name) is None and not torch.__version__.startswith("2.13."):
        pytest.skip(f"torch {torch.__version__} has no {rule.name}")
    try:
        audit(rule)
    except RuntimeError as error:
        if torch.__version__.startswith("2.13.") or (failure := classify(error)).status != Status.SKIPPED:
            raise
        pytest.skip(f"torch {torch.__version__}: {failure.reason}")  # as a run skips it


def audit(rule):
    check_labels(rule)
    if reason := rule.unavailable and rule.unavailable("cpu"):
        pytest.skip(reason)
    torch.manual_seed(SEED)
    (call,) = rule.calls("quick")
    subject = CallSubject(Case((call,)), SETTINGS, SEED)
    subject.open("forward")
    check_inputs(subject, call)
    check_pass(subject, rule)
    try:
        has_backward = subject.open("backward") is not None
    except NotImplementedError as error:  # torch 2.13 has this one backward only on accelerators
        assert (rule.name, classify(error).status) == ("flex_attention", Status.SKIPPED)
        return
    assert has_backward == rule.backward, "the rule's `backward` is wrong"
    if has_backward:
        check_pass(subject, rule)
    elif not callable(rule.function):
        assert not hides_backward(rule, call), "the rule declares no backward, and torch has one"


def check_labels(rule):
    assert len(rule.calls("quick")) == 1, "the quick preset is one case"
    for preset in (*PRESETS, "int64"):
        for call in rule.calls(preset):
            parsed = parse_call(str(call))
            assert str(parsed) == str(call), "the label does not parse back"
            assert parsed == call or "nan" in str(call), "the label does not parse back"
    assert operators.canonical(rule.name) == rule.name


def check_inputs(subject, call):
    resolved = tensors_of(parse_call(subject.facts.resolved))
    for label, spec, tensor in zip(tensors_of(call), resolved, subject.prepared.inputs[0], strict=True):
        assert tensor.shape == label.shape == spec.shape
        assert tensor.dtype == getattr(torch, dtype_of(label.dtype or SETTINGS.dtype).name)
        assert spec.values == (label.values or spec.values)
        if label.layout in SPARSE_LAYOUTS:
            assert tensor.layout == getattr(torch, label.layout)
        elif label.layout != "mkldnn":
            assert (tensor.stride(), tensor.storage_offset()) == (strides_of(label), label.offset or 0)
        if isinstance(spec.values, tuple) and tensor.layout == torch.strided and not (spec.scale or spec.density):
            low, high = spec.values
            numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
            assert ((low <= numbers) & (numbers < high)).all(), f"an input leaves {spec.values}"


def check_pass(subject, rule):
    is_forward = subject.direction == "forward"
    before = [tensor.clone() for tensor in subject.outputs()]
    subject.workload.time(3)
    windows = split_windows(profiling.trace(subject.workload, 1).records, MARKER)
    after = subject.outputs()

    if rule.agreement != "shape":
        assert all(map(is_finite, before + after)), f"{subject.direction} is not finite"
    assert is_forward or after, "backward gives no gradient"
    is_profiled = windows[0].cpu_us is not None
    assert is_profiled == (rule.dispatches or not is_forward), "the rule's `dispatches` is wrong"

    for number, (spec, tensor) in enumerate(zip(subject.prepared.specs[0], subject.prepared.inputs[0], strict=True)):
        fresh = inputs.build(spec, "cpu", SEED, number)
        assert Expected(outputs.plain(fresh)).difference(outputs.plain(tensor)) in ((0, None), (None, None)), (
            f"a timing changed input {number}"
        )
    # A mutated input is a copy, so it shows in the result. Only state built by `setup` may move on.
    if not (rule.setup and subject.facts.mutated):
        problem = Expected(before, agreement=subject.facts.agreement).difference(after).problem
        assert problem is None, f"{subject.direction} changes from call to call"


def is_finite(tensor):
    return bool(tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).isfinite().all())


def hides_backward(rule, call):
    subject = CallSubject(Case((call,)), SETTINGS, SEED)
    subject.prepared.rule = replace(rule, backward=True)
    try:
        return subject.open("backward") is not None
    except Exception as error:
        if lacks_derivative(error):
            return False
        raise


def _drifting(x, calls=[]):  # noqa: B006
    calls.append(None)
    return x * len(calls)


def _late_mutation(x, calls=[]):  # noqa: B006
    calls.append(None)
    if len(calls) > 1:
        x.data.add_(1)
    return torch.ones_like(x)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("log", {"domain": (-1, 1)}, "forward is not finite"),
        ("sqrt", {"domain": "zeros"}, "backward is not finite"),
        ("exp", {"backward": False}, "torch has one"),
        ("isnan", {"backward": True}, "`backward` is wrong"),
        ("exp", {"dispatches": False}, "`dispatches` is wrong"),
        ("exp", {"function": lambda x: x.shape}, "`dispatches` is wrong"),
        ("exp", {"function": _drifting}, "changes from call to call"),
        ("exp", {"function": _late_mutation}, "a timing changed input 0"),
    ],
)
def test_the_audit_catches_a_broken_rule(monkeypatch, name, changes, complaint):
    monkeypatch.setitem(RULES, name, replace(RULES[name], **changes))
    with pytest.raises(AssertionError, match=complaint):
        audit(RULES[name])
