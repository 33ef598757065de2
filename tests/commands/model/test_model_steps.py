"""Profiles, saved cases and subjects of whole models, in this process."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.model.rows import tabulate
from benchmark.commands.model.worker.steps import profile_model
from benchmark.dumps.records import KERNEL, LAUNCH, OPERATOR
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.measure.worker.subjects.model import ModelSubject
from benchmark.models.cases import ModelCase
from benchmark.models.worker.recording import record_calls
from benchmark.process.messages import ModelProfile, OperatorCall, Place, ProfileOptions, StepTrace
from benchmark.process.worker import loading


def settings(backend="eager"):
    return Settings("cpu", "float32", torch.get_num_threads(), backend, allocator="system")


@pytest.fixture(autouse=True, scope="module")
def nets():
    loading.load(str(Path(__file__).parents[2] / "fixtures" / "nets.py"))
    return loading.MODULES["nets"]


def profile(name, **options):
    return profile_model(ModelCase(name=name), settings(), ProfileOptions(runs=2, **options))


def calls(rows, direction):
    return {row.shape or row.op: row.in_pass(direction).calls for row in rows if row.value(direction)}


def test_a_training_step_is_counted_by_operator_and_by_shape():
    rows, shapes, _ = tabulate(profile("nets.text", train=True), on_device=False)
    forward = {"embedding": 1, "linear": 2, "transpose": 2, "contiguous": 1, "relu": 1, "sum": 1}
    assert calls(rows, "forward") == forward
    assert calls(rows, "backward") == forward | {"(gradient accumulation)": 5}
    linear = [row for row in shapes if row.op == "linear"]
    assert calls(linear, "backward") == {"[4, 6, 8], [16, 8], [16]": 1, "[4, 6, 16], [2, 16], [2]": 1}
    assert sum(row.cpu_share for row in rows) == pytest.approx(1, abs=1e-3)


def test_a_model_that_does_not_export_is_profiled():
    assert calls(tabulate(profile("nets.branching"), on_device=False)[0], "forward")["linear"] == 1


def test_a_model_that_cannot_run_or_train_gets_one_line():
    with pytest.raises(UsageError, match=r"nets\.misfit fails: RuntimeError: mat1 and mat2"):
        profile("nets.misfit")
    with pytest.raises(UsageError, match="none of its outputs depends on a weight"):
        profile("nets.weightless", train=True)


def trace(scale, on_device=False):
    spans = [("aten::linear", 0, 60), ("aten::copy_", 10, 15), ("aten::contiguous", 70, 40), ("aten::copy_", 75, 30)]
    records = [
        (OPERATOR, name, 1, start * scale, length * scale, -1, 0, 0, number)
        for number, (name, start, length) in enumerate(spans, 1)
    ]
    for number, (start, owner, length) in enumerate([(12, 2, 1), (40, 1, 7), (80, 4, 2)] * on_device, 11):
        records.append((LAUNCH, "cudaLaunchKernel", 1, start * scale, scale, -1, 0, number, owner))
        records.append((KERNEL, "kernel", 7, (start + 200) * scale, length * scale, -1, 0, number, owner))
    return StepTrace(records, [OperatorCall([[2, 2]], "float32", Place())] * len(spans))


def test_the_totals_leave_out_a_disturbed_step_and_count_each_copy_once():
    found = ModelProfile(1, [trace(1000), trace(9000), trace(1000), trace(1000)], [125, 125, 900, 125])
    totals = tabulate(found, on_device=False)[2]
    assert [totals[key] for key in ("sum_us", "wall_us", "sum_over_wall")] == [100, 125, 0.8]
    assert (totals["copy_share"], totals["inner_copy_share"]) == (0.4, 0.15)


def test_on_an_accelerator_the_totals_are_of_kernels():
    totals = tabulate(ModelProfile(1, [trace(1000, on_device=True)], [20]), on_device=True)[2]
    assert [totals[key] for key in ("sum_us", "sum_over_wall", "copy_share", "inner_copy_share")] == [10, 0.5, 0.2, 0.1]


def test_saved_cases_have_real_strides_and_index_ranges_and_all_run():
    cases = {
        text: count for (text, _), count in Counter(profile("nets.text", train=True, save_cases=True).calls).items()
    }
    assert "aten.embedding.default(T([50, 8], f32), T([4, 6], i64, values=(7, 27)))" in cases
    assert "aten.contiguous.default(T([4, 16, 6], f32, stride=(96, 1, 16)))" in cases
    assert sum(cases.values()) == 8
    for text in cases:
        subject = CallSubject(Case((parse_call(text),)), settings(), 0)
        assert subject.open("forward") and subject.open("backward")


def test_an_in_place_call_of_a_training_step_keeps_its_backward():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(inplace=True))
    calls = record_calls(module, [torch.ones(2, 4)], train=True).calls
    assert calls[-1][0] == "aten.relu_.default(T([2, 4], f32, grad=True))"


def test_saved_cases_keep_aliases_masks_offsets_and_what_needs_no_gradient(nets):
    def forward(x, mask, ids, offsets, bags):
        return (x * x).masked_fill(mask, 0), bags(ids, offsets), x.to_sparse().abs()

    module = nets.Net(forward, bags=nn.EmbeddingBag(9, 2))
    inputs = torch.ones(4), torch.tensor([True, False, False, False]), torch.full([7], 3), torch.tensor([0, 1, 5])
    cases, left_out, _ = record_calls(module, inputs, train=True)
    texts = {text.partition("(")[0]: (text, assumed) for text, assumed in cases}
    assert texts["aten.mul.Tensor"][0] == "aten.mul.Tensor(x := T([4], f32, grad=False), x)"
    assert "T([4], b8, density=0.25)" in texts["aten.masked_fill.Scalar"][0]
    bag, assumed = texts["aten.embedding_bag.padding_idx"]
    assert "T([9, 2], f32), T([7], i64, values=(3, 4))" in bag and assumed == "bags of equal size"
    subject = CallSubject(Case((parse_call(bag),)), settings(), 0)
    assert subject.open("forward") and subject.prepared.inputs[0][2].tolist() == [0, 2, 5]
    assert list(left_out) == [("aten.abs.default", "[4]", "self is not a plain dense tensor")]


@pytest.mark.parametrize("ignored", [-100, 255])
def test_a_saved_loss_has_only_legal_labels(nets, ignored):
    module = nets.Net(lambda x, labels: nn.functional.cross_entropy(x, labels, ignore_index=ignored))
    labels = torch.tensor([2, ignored, 4, 1] * 16)
    ((text, assumed),) = record_calls(module, (torch.ones(64, 5), labels), train=False).calls
    assert "values=(1, 5)" in text and assumed == "no label is ignored"
    assert CallSubject(Case((parse_call(text),)), settings(), 0).open("forward")


def test_saved_cases_of_padded_sequences_run(nets):
    def forward(x, keep, lengths):
        x[keep] = x[keep] * 2
        return nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))

    lengths = torch.tensor([61, 41, 30, 17])
    inputs = torch.ones(4, 64, 2), torch.arange(64) < lengths[:, None], lengths
    texts = [text for text, _ in record_calls(nets.Net(forward), inputs, train=False).calls]
    assert "values='ones_at:149'" in "".join(texts) and "tensor([61, 41, 30, 17])" in "".join(texts)
    assert all(CallSubject(Case((parse_call(text),)), settings(), 0).open("forward") for text in texts)


def test_a_model_that_overwrites_its_input_gets_it_back_for_each_call():
    subject = ModelSubject(ModelCase(name="nets.overwriting"), settings(), 0)
    assert subject.open("forward").facts.mutated == (0,)
    first = subject.workload.call()
    subject.workload.time(200)
    assert torch.equal(subject.workload.call(), first) and first.isfinite().all()


def test_a_model_without_weights_has_no_backward():
    assert ModelSubject(ModelCase(name="nets.weightless"), settings(), 0).open("backward") is None


@pytest.mark.parametrize(("backend", "is_wrong"), [("nets.faithful", False), ("nets.skewed", True)])
def test_a_backend_is_checked_against_float64(backend, is_wrong):
    subject = ModelSubject(ModelCase(name="nets.text"), settings(backend), 0)
    subject.open("forward")
    assert (subject.error().problem is not None) == is_wrong
    subject.open("backward")
    assert (subject.error().max_error > 1e-3) == is_wrong
