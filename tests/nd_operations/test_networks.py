"""Optimizer steps, recurrent layers, and the inputs that a user's own call of a network operator gets."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmark import nd_operations
from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import T
from benchmark.calls.worker import inputs
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.rules.rule import RULES

nd_operations._load_all()
OPTIMIZERS = [rule for rule in RULES.values() if rule.category == "optimizer"]

pytestmark = pytest.mark.filterwarnings("ignore")


def opened(call, dtype="float32", **settings):
    call = parse_call(call) if isinstance(call, str) else call
    subject = CallSubject(Case((call,)), Settings("cpu", dtype, 1, allocator="warm", **settings), 0)
    subject.open("forward")
    return subject


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other optimizers")
def test_every_optimizer_of_torch_has_a_step():
    kinds = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
    assert {f"{kind.lower()}step" for kind in kinds} == {rule.name.replace("_", "") for rule in OPTIMIZERS}


@pytest.mark.parametrize("rule", OPTIMIZERS, ids=lambda rule: rule.name)
def test_a_timed_step_keeps_moving_the_parameters_and_its_state_stays_normal(rule):
    subject = opened(rule.calls("quick")[0])
    subject.workload.time(30 if rule.name in ("lbfgs_step", "muon_step") else 300)
    (parameters,) = subject.outputs()
    assert subject.facts.mutated == (0,)
    assert not torch.equal(parameters, subject.prepared.inputs[0][0])
    optimizer = getattr(subject.workload.frames[0][0], "__self__", None)
    states = [] if rule.name == "lbfgs_step" else [item for one in optimizer.state.values() for item in one.values()]
    for tensor in [parameters, *filter(torch.is_tensor, states)]:
        assert tensor.isfinite().all()
        assert ((tensor == 0) | (tensor.abs() >= torch.finfo(tensor.dtype).tiny)).all()


@pytest.mark.parametrize(
    ("form", "kernel"),
    [
        ("foreach=False", "aten::addcdiv_"),
        ("foreach=True", "aten::_foreach_addcdiv_"),
        ("fused=True", "aten::_fused_adam_"),
    ],
)
def test_each_form_of_a_step_uses_its_own_kernels_for_the_same_update(form, kernel):
    subject = opened(f"adam_step([T([4, 4]), T([3])], [T([4, 4]), T([3])], lr=0.25, {form})")
    with torch.autograd.profiler.profile() as profile:
        stepped = subject.outputs()
    assert kernel in {
        event.name for event in profile.function_events if event.cpu_parent and "::" not in event.cpu_parent.name
    }
    # Under a constant positive gradient Adam moves each parameter by its learning rate.
    torch.testing.assert_close(stepped, [tensor - 0.25 for tensor in subject.prepared.inputs[0][:2]])


@pytest.mark.parametrize("name", ["sgd_step", "adam_step", "adagrad_step"])
def test_a_fused_step_in_half_precision_moves_every_parameter_or_is_skipped(name):
    try:
        subject = opened(f"{name}(T([2, 70]), T([2, 70]), lr=0.5, fused=True)", "bfloat16")
    except Unsupported as error:
        assert name == "sgd_step"
        assert "leaves bfloat16 parameters unchanged" in str(error)
    else:
        assert (subject.outputs()[0] != subject.prepared.inputs[0][0]).all()


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
def test_a_recurrent_layer_has_the_same_weights_everywhere_and_gives_each_a_gradient(name):
    first, second = (opened(f"{name}(T([3, 2, 4]), 5, bidirectional=True)") for _ in range(2))
    torch.testing.assert_close(first.outputs(), second.outputs(), rtol=0, atol=0)
    first.open("backward")
    assert len(first.outputs()) == 1 + 2 * 4


@pytest.mark.parametrize(
    "text",
    [
        "gru(T([3, 2, 4]), 5, bidirectional=True, num_layers=2)",
        "lstm(T([3, 2, 4]), 5, num_layers=2, proj_size=3)",
        "scaled_dot_product_attention(T([3, 5, 8]), T([3, 7, 8]), T([3, 7, 4]))",
    ],
)
def test_flops_agree_with_a_count_of_the_matrix_products(text):
    subject = opened(text)
    with FlopCounterMode(display=False) as counter:
        subject.workload.call()
    assert subject.prepared.rule.flops(subject.prepared.calls[0]) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("text", "number", "least", "most"),
    [
        ("embedding(T([4096], i64), T([30, 8]))", 0, 0, 29),
        ("embedding(input=T([4096], i64), weight=T([3, 8]))", 0, 0, 2),
        ("embedding_bag(T([4096], i64), T([3, 8]), T([16], i64))", 0, 0, 2),
        ("cross_entropy(T([4096, 3]), T([4096], i64))", 1, 0, 2),
        ("cross_entropy(T([4, 3, 16, 16]), target=T([4, 16, 16], i64))", 1, 0, 2),
        ("nll_loss(T([4096, 20]), T([4096], i64))", 1, 0, 19),
        ("one_hot(T([4096], i64), num_classes=3)", 0, 0, 2),
        ("ctc_loss(T([8, 64, 4]), T([64, 6], i64), T([64], i64), T([64], i64))", 1, 1, 3),
        ("max_unpool2d(T([64, 4, 2, 2]), T([64, 4, 2, 2], i64), 2)", 1, 0, 3),
        ("soft_margin_loss(T([4096]), T([4096]))", 1, -1, 1),
    ],
)
def test_a_users_call_gets_indices_that_span_the_valid_range(text, number, least, most):
    subject = opened(text)
    tensor = subject.prepared.inputs[0][number]
    assert (tensor.min(), tensor.max()) == (least, most)
    assert not subject.facts.flags


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_window_indices_are_those_of_max_pooling(rank):
    shape = [2, 3, *[3, 4, 5][:rank]]
    indices = inputs.build(T(shape, "i64", values="window_indices"), "cpu", 0, 0)
    unpooled = getattr(functional, f"max_unpool{rank}d")(torch.ones(shape), indices, 2)
    assert torch.equal(getattr(functional, f"max_pool{rank}d")(unpooled, 2, return_indices=True)[1], indices)


def test_the_work_of_batch_norm_is_the_same_in_inference_mode():
    text = "batch_norm(T([2, 3, 4, 4]), T([3]), T([3]))"
    usual, inference = (opened(text, grad_mode=mode).work() for mode in ("off", "inference"))
    assert inference.bytes_moved == usual.bytes_moved >= 2 * 96 * 4
