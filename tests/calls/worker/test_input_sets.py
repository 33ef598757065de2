"""Further sets of inputs, which a call rotates through if it is quicker on values that it has seen."""

import pytest
import torch

from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import input_sets, selection
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.rules.weights import as_one_step, weights_of


def opened(text, direction="forward", is_in_step=False):
    case = selection.identify(Case((parse_call(text),), count=3))
    subject = CallSubject(as_one_step([case])[0] if is_in_step else case, Settings("cpu", threads=1), 0)
    subject.open(direction)
    return subject


def results(subject, calls):
    with subject.workload.mode():
        return [torch.as_tensor(subject.workload.next_call()[0]).clone() for _ in range(calls)]


@pytest.mark.parametrize(
    "text", ["log(T([64]))", "log_(T([64]))", "y.log() with x=T([64]), y=x.abs() + 1", "x.exp() with x=randn(64)"]
)
def test_each_set_has_other_values_from_the_inputs_domain_and_the_first_is_the_usual_one(text):
    subject = opened(text)
    usual = subject.workload.call().clone()
    subject.adapt(maps_blocks=False, value_sets=8, weight_sets=1)
    found = results(subject, 9)
    assert len({tuple(result.tolist()) for result in found}) == 8 and all(result.isfinite().all() for result in found)
    assert torch.equal(found[0], usual) and torch.equal(found[8], usual)


def test_backward_gets_a_graph_for_each_set():
    subject = opened("relu(T([64]))", "backward")
    subject.adapt(maps_blocks=False, value_sets=4, weight_sets=1)
    assert len({tuple(subject.workload.next_call()[0][0].tolist()) for _ in range(8)}) == 4


def test_sides_share_the_sets_and_a_large_input_stays():
    sides = [opened(f"{op}(T([64]), T([{2**17}, 1]))") for op in ("add", "sub")]
    for side in sides:
        side.adapt(maps_blocks=False, value_sets=2, weight_sets=1)
    (first, large), (second, large_again) = sides[0].workload.frames
    assert second is sides[1].workload.frames[1][0] and second is not first and large is large_again


def test_a_models_call_gets_its_own_weights_and_keeps_its_activation():
    subject = opened("linear(T([1, 8]), T([8, 8]), T([8]))", is_in_step=True)
    subject.adapt(maps_blocks=False, value_sets=1, weight_sets=3)
    assert [len({tensor.data_ptr() for tensor in place}) for place in zip(*subject.workload.frames, strict=True)] == [
        1,
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("aten.conv2d.default(T([1, 2, 4, 4]), T([2, 2, 1, 1]))", [1]),
        ("aten.addmm.default(T([4]), T([1, 4]), T([4, 4]))", [0, 2]),
        ("aten.embedding.default(T([9, 4]), T([2], i64))", [0]),
        ("aten.matmul.default(T([2, 4, 4]), T([2, 4, 4]))", []),
        ("aten.add.Tensor(T([4]), T([4]))", []),
    ],
)
def test_which_inputs_are_weights(text, weights):
    assert weights_of(parse_call(text)) == weights


def test_a_users_own_values_are_shuffled_only_if_their_order_means_nothing():
    noise = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    for tensor in (noise, noise > 0, noise.flatten(), (noise * 9).long()):
        shuffled = input_sets._shuffled(tensor, 1)
        assert not torch.equal(shuffled, tensor) and torch.equal(
            shuffled.flatten().sort()[0], tensor.flatten().sort()[0]
        )
    for tensor in (
        noise.sort().values,
        noise @ noise.T,
        noise.tril(),
        torch.arange(5),
        noise.cumsum(0).abs().cumsum(0),
    ):
        assert input_sets._shuffled(tensor, 1) is tensor
