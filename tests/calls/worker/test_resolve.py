import pytest

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.parser import parse_call
from benchmark.calls.worker.resolve import domains, resolve

nd_operations._load_all()


def test_a_named_tensor_bounds_an_index_as_a_plain_one_does():
    plain, named = (domains(parse_call(f"gather({x}T([4, 4]), 1, T([4, 4], i64))")) for x in ("", "x := "))
    assert named == plain == [None, (0, 4)]


@pytest.mark.parametrize(
    "text", ["x / y", "x[:2] /= y", "x.div_(y)", "div(x, other=y)", "true_divide_(x, y)", "aten.div.Tensor(x, y)"]
)
def test_only_the_divisor_is_kept_positive(text):
    assert domains(parse_call(f"{text} with x=T([4]), y=T([4])")) == [None, (0.5, 4)]


@pytest.mark.parametrize("divisor", ["x.size(0)", "x.shape[0]", "len(x)", "math.sqrt(x.numel())"])
def test_a_tensor_whose_size_alone_is_a_divisor_keeps_its_negative_values(divisor):
    assert domains(parse_call(f"x / {divisor} with x=T([4])")) == [None]
    assert domains(parse_call(f"{divisor} / x with x=T([4])")) == [(0.5, 4)]


@pytest.mark.parametrize(
    ("text", "resolved"),
    [
        ("arange(8)", "arange(8, device='cpu')"),
        ("neg(full([4], 1))", "neg(full([4], 1, device='cpu'))"),
        ("randint(0, 9, [4]).neg()", "randint(0, 9, [4], device='cpu').neg()"),
        ("arange(8.0)", "arange(8.0, device='cpu', dtype=bf16)"),
        ("zeros([4])", "zeros([4], device='cpu', dtype=bf16)"),
        ("arange(8, dtype=i32)", "arange(8, device='cpu', dtype=i32)"),
        ("arange(8, dtype=torch.get_default_dtype())", "arange(8, device='cpu', dtype=bf16)"),
    ],
)
def test_a_factory_takes_the_runs_dtype_where_python_takes_the_default(text, resolved):
    assert str(resolve(parse_call(text), Settings(device="cpu", dtype="bfloat16"))) == resolved
