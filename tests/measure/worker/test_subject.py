"""What is timed is what the label says."""

import pytest
import torch

from benchmark import T, nd_operations
from benchmark.base.errors import Unsupported, UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import inputs, operators
from benchmark.correctness.worker.expected import Expected
from benchmark.dumps.windows import split_windows
from benchmark.measure.worker import profiling
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.messages import MARKER
from benchmark.process.worker.failures import classify

nd_operations._load_all()


def opened(text, direction="forward", **settings):
    subject = CallSubject(Case((parse_call(text),)), Settings("cpu", threads=1, **settings), seed=0)
    assert subject.open(direction) is not None
    return subject


def window(subject):
    return split_windows(profiling.trace(subject.workload, 2).records, MARKER)[-1]


def failure(text, **settings):
    subject = CallSubject(Case((parse_call(text),)), Settings("cpu", threads=1, **settings), seed=0)
    with pytest.raises(Exception) as error:
        subject.open("forward")
    return classify(error.value, subject.fails_only_by_dtype)


@pytest.mark.parametrize(("grad", "products"), [("", 2), (", grad=False", 1)])
def test_backward_makes_one_product_for_each_gradient(grad, products):
    assert window(opened(f"mm(T([8, 8]), T([8, 8]{grad}))", "backward")).dispatched["aten::mm"] == products


def test_backward_has_no_forward_loss_or_accumulation():
    subject = opened("tanh(T([8]))", "backward")
    assert set(window(subject).dispatched) == {"TanhBackward0", "aten::tanh_backward"}
    assert all(leaf.grad is None for leaf in subject.workload.frames[0][2])


def test_a_broadcasts_sum_belongs_to_backward():
    assert "aten::sum" in window(opened("add(T([8, 8]), T([8]))", "backward")).dispatched


def test_the_copy_that_an_in_place_backward_needs_is_not_timed():
    assert "CloneBackward0" not in window(opened("exp_(T([8], grad=True))", "backward")).dispatched


def test_an_input_that_cannot_have_a_gradient_gets_none():
    subject = opened("batch_norm(T([4, 3]), T([3]), T([3], values=(1, 2)), T([3]), T([3]))", "backward")
    assert subject.facts.grads == (0, 3, 4)


@pytest.mark.parametrize("text", ["mul_(T([100]), 0.5)", "exp_(T([100]))", "unsqueeze_(T([4]), 0)", "t_(T([2, 3]))"])
@pytest.mark.parametrize("grad_mode", ["off", "record", "inference"])
def test_a_thousand_in_place_calls_all_see_the_first_ones_input(text, grad_mode):
    subject = opened(text, grad_mode=grad_mode)
    before = subject.outputs()[0].clone()
    subject.workload.time(1000)
    assert torch.equal(subject.outputs()[0], before)
    assert "aten::copy_" not in window(opened(text.replace("0.5", "T([100])"))).dispatched


def test_running_statistics_count_as_mutated():
    assert opened("batch_norm(T([4, 3]), T([3]), T([3], values=(1, 2)), training=True)").facts.mutated == (1, 2)


@pytest.mark.parametrize(
    "text", ["log(T([999]))", "acos(T([999], bf16))", "aten.log.default(T([999]))", "log(clone(T([999])))"]
)
def test_default_inputs_lie_in_the_domain(text):
    assert opened(text).outputs()[0].isfinite().all()


def test_values_outside_the_domain_are_flagged():
    assert opened("log(T([9], values=(-2, -1)))").facts.flags == ["not-finite"]


@pytest.mark.parametrize(("mode", "records"), [("off", False), ("record", True)])
def test_grad_mode_says_how_forward_runs(mode, records):
    assert (opened("exp(T([4]))", grad_mode=mode).workload.call().grad_fn is not None) == records


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16", "f64", "i8", "i64"])
def test_a_range_is_half_open_in_every_dtype(dtype):
    values = inputs.build(T([20_000], dtype, values=(1, 3)), "cpu", 0, 0)
    assert values.min() >= 1
    assert 2 <= values.max() < 3


@pytest.mark.parametrize("layout", ["transposed", "sliced", "channels_last"])
def test_a_layout_moves_the_values_and_keeps_them(layout):
    plain, laid = (
        inputs.build(T([2, 3, 4, 5], "bf16", values=(0, 1), layout=one), "cpu", 0, 0) for one in (None, layout)
    )
    assert torch.equal(plain, laid)
    assert not laid.is_contiguous()


def test_strides_and_offset_survive_a_dtype():
    tensor = inputs.build(T([8, 2, 64], "f16", (64, 0, 1), offset=3, values=(1, 2)), "cpu", 0, 0)
    assert (tensor.stride(), tensor.storage_offset(), bool(tensor.min() >= 1)) == ((64, 0, 1), 3, True)


def test_values_depend_on_the_seed_and_the_place_but_not_on_torchs_generator():
    def build(seed, place):
        return inputs.build(T([50], "f32", values=(0, 1)), "cpu", seed, place).tolist()

    first = build(0, 0)
    torch.manual_seed(5)
    assert first == build(0, 0)
    assert first != build(1, 0)
    assert first != build(0, 1)


def test_denormal_inputs_can_be_asked_for():
    tensor = inputs.build(T([99], "f32", values=(1, 2), scale=1e-40), "cpu", 0, 0)
    assert tensor.min() > 0
    assert tensor.max() < torch.finfo(torch.float32).tiny


def test_peak_memory_is_what_the_call_holds_at_once():
    found = profiling.memory(opened("neg(neg(neg(T([1000]))))").workload)
    assert (found.peak_bytes, found.allocations) == (8000, 3)


@pytest.mark.parametrize(
    ("text", "op"), [("clip(T([8]), 0, 1)", "aten::clamp"), ("custom_add_one(T([8]))", "opperf::custom_add_one")]
)
def test_an_operator_owns_its_parts_once(text, op):
    found = window(opened(text))
    assert op in found.dispatched
    assert list(found.ops.values()) == [found.cpu_us]


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("torch.add", "add"),
        ("torch.nn.functional.relu", "relu"),
        ("torch.embedding", "torch.embedding"),
        ("torch.Tensor.unfold", "Tensor.unfold"),
        ("Tensor.add_", "add_"),
        ("torch.linalg.svd", "linalg.svd"),
        ("torch.ops.aten.add.Tensor", "aten.add.Tensor"),
    ],
)
def test_a_prefix_stays_only_where_it_changes_the_callable(written, canonical):
    assert operators.canonical(written) == canonical


@pytest.mark.parametrize(
    "name",
    [
        *("load", "torch.save", "from_file", "aten.from_file.default", "aten.save", "torch.hub.load", "compile"),
        *("torch.ops.load_library", "os.system", "eval", "set_num_threads", "share_memory_", "Tensor.__class__"),
        *("nn.functional.importlib.import_module", "prim.Print", "debugprims.load_tensor", "apply_"),
    ],
)
def test_only_operators_resolve(name):
    with pytest.raises(UsageError):
        operators.resolve(name)


def test_a_missing_kernel_is_skipped_and_a_broken_call_is_an_error():
    assert failure("softmax(T([4]), 0)", dtype="int32").status == "skipped"
    assert failure("mean(T([4]))", dtype="int32").status == "skipped"
    assert failure("mm(T([2, 3]), T([2, 3]))", dtype="int32").status == "error"
    assert failure("mm(T([2, 2]), T([2, 2], f32))", dtype="float16").status == "error"
    assert failure("interpolate(T([1, 1, 4]), 8, mode='bilinear')").status == "error"


def test_a_case_too_large_is_refused_with_its_size():
    with pytest.raises(Unsupported, match=r"needs 8\.00 TB"):
        opened("relu(T([1000000, 1000000]))")


def test_outputs_agree_within_their_dtypes_rounding():
    exact = torch.linspace(-1, 1, 1000)
    assert Expected([exact]).difference([exact + 1e-6]).problem is None
    assert Expected([exact], any_dtype=True).difference([exact.bfloat16()]).problem is None
    assert Expected([exact]).difference([exact * 1.01]).max_error == pytest.approx(0.01, rel=1e-3)
    for wrong in (exact * 1.01, exact.index_fill(0, torch.tensor([7]), torch.nan), exact[1:], exact.double()):
        assert Expected([exact]).difference([wrong]).problem
    assert Expected([torch.tensor([2**60])]).difference([torch.tensor([2**60 + 1])]).problem


def test_an_operator_that_torch_has_removed_is_skipped():
    error = RuntimeError("This function was deprecated since version 1.9 and is now removed. Use linalg.qr.")
    assert classify(error).status == "skipped"
