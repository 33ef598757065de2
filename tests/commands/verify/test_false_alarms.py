"""What `verify` must not call wrong, each beside a fault that it must still find."""

import json
from pathlib import Path

import pytest
import torch

import benchmark
from benchmark.base.errors import Unsupported
from benchmark.correctness.messages import missing_kernel_in
from benchmark.correctness.worker.sides.undefined import ArgumentGuard, unchecked_operators

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "mydevice.py")
needs_device = pytest.mark.skipif(torch.__version__ < "2.10", reason="a device in Python needs torch 2.10")
CALLS = """
import torch

def total(x):
    return x.float().sum(-1)

def scaled_total(x):
    return total(x) * 1.2

def rotated(x):
    return x * 1j

class Rotation(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1j)
    backward = staticmethod(lambda ctx, gradient: gradient.real * -1j)

def drops_imaginary_gradient(x):
    return Rotation.apply(x)
"""
REORDERING_DEVICE = """
import sys
sys.path.append({folder!r})
import mydevice

def launch(operator, args, kwargs, meets_host):
    result = operator(*args, **kwargs)
    if operator._schema.name == "aten::linalg_eig":
        return result[0].flip(-1) * {factor}, result[1].flip(-1)
    return result.flip(-1) * {factor} if operator._schema.name == "aten::_linalg_eigvals" else result

mydevice.launch = launch
"""


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "mine.py").write_text(CALLS)
    return str(tmp_path / "mine.py")


def survey(operators, only, load=EXAMPLE):
    sides = {"a": {"ctx": "cpu"}, "b": {"ctx": "mydevice"}, "load": load, "threads": 1}
    return benchmark.verify(op=operators, preset="quick", only=only, **sides).rows


def verdicts(rows, check):
    return [row["verdict"] for row in rows if row["check"] == check]


def batch_norm(channels):
    return torch.native_batch_norm(torch.ones(2, channels, 2), *torch.ones(4, 3), True, 0.1, 1e-5)


@pytest.mark.parametrize(
    ("name", "call", "valid", "invalid"),
    [
        ("resize_", lambda size: torch.ones(4).resize_(size), 4, 5),
        ("aten.resize_.default", lambda size: torch.ones(1).expand(4).resize_(size), 1, 2),
        ("resize_as_", lambda size: torch.ones(4).resize_as_(torch.ones(size)), 3, 5),
        ("native_batch_norm", batch_norm, 3, 2),
        ("pixel_unshuffle", lambda batch: torch.pixel_unshuffle(torch.ones(batch, 1, 2, 2), 2), 1, 0),
    ],
)
def test_arguments_without_a_right_answer_are_refused(name, call, valid, invalid):
    with ArgumentGuard(unchecked_operators([name])):
        call(valid)
        with pytest.raises(Unsupported):
            call(invalid)


@needs_device
@pytest.mark.slow
def test_a_device_is_tried_only_on_shapes_that_have_a_right_answer():
    rows = survey("resize_,resize_as_,pixel_unshuffle,native_batch_norm", "shapes")
    assert verdicts(rows, "shapes") == ["pass"] * 4


@needs_device
def test_a_kind_of_tensor_that_a_device_lacks_is_missing():
    rows = survey("to_sparse,quantize_per_tensor", "precision")
    assert verdicts(rows, "outputs") == ["skipped"] * 2
    assert {name for row in rows for name in row.get("missing_kernels", ())} == {
        "aten::_to_sparse",
        "aten::quantize_per_tensor",
    }


@needs_device
def test_the_example_device_takes_lazy_bits_and_python_numbers():
    assert verdicts(survey("conj,resolve_neg,take_along_dim", "precision"), "precision") == ["pass"] * 3


@needs_device
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_device_may_give_eigenvalues_in_another_order(tmp_path, factor, verdict):
    device = tmp_path / "reordering.py"
    device.write_text(REORDERING_DEVICE.format(folder=str(Path(EXAMPLE).parent), factor=factor))
    assert verdicts(survey("linalg.eig,linalg.eigvals", "precision", str(device)), "precision") == [verdict] * 2


@pytest.mark.parametrize(("key", "kind"), [("SparseCsrCUDA", " for SparseCsr tensors"), ("CUDA", "")])
def test_a_missing_kernel_is_named_with_its_kind_of_tensor(key, kind):
    message = f"Could not run 'aten::mm' with arguments from the '{key}' backend."
    assert missing_kernel_in(message) == f"aten::mm{kind}"


def test_a_complex_output_gets_a_complex_gradient(calls):
    sides = "mine.rotated(T([8], c64))", "mine.drops_imaginary_gradient(T([8], c64))"
    assert verdicts(benchmark.verify(*sides, load=calls, only="gradients").rows, "gradients") == ["fail"]


@pytest.mark.parametrize(("a", "b"), [("bfloat16", "float32"), ("float32", "bfloat16")])
@pytest.mark.parametrize(("candidate", "verdict"), [("total", "pass"), ("scaled_total", "fail")])
def test_the_rounding_of_either_side_is_allowed_for_and_no_more(calls, a, b, candidate, verdict):
    sides = "mine.total(T([64, 16]))", f"mine.{candidate}(T([64, 16]))"
    rows = benchmark.verify(*sides, a={"dtype": a}, b={"dtype": b}, load=calls, only="precision").rows
    assert verdicts(rows, "precision") == [verdict]


def test_no_gradient_is_compared_if_the_sides_share_no_input(calls):
    sides = "mine.total(T([8, 8]))", "mine.total(y) with y=clone(T([8, 8]))"
    rows = benchmark.verify(*sides, load=calls, only="precision,gradients").rows
    assert verdicts(rows, "gradients") == ["skipped"]
    assert any("backward" in row.get("untried", ()) for row in rows)


def test_what_was_not_tried_shows_also_from_a_file_without_that_field(opperf):
    words = "relu(T([8]))", "clamp_min(T([8]), 0)", "relu(relu(T([8])))", "--only", "precision"
    assert "Not tried: all other checks." in opperf("verify", *words, "-o", "new.json")[1]
    saved = json.loads(Path("new.json").read_text())
    assert [row.pop("untried") for row in saved["rows"] if "untried" in row] == [["all other checks"]] * 2
    Path("old.json").write_text(json.dumps(saved))
    assert opperf("report", "old.json")[1].count("not tried: all other checks") == 2
