import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark import T
from benchmark.base.errors import UsageError
from benchmark.base.settings import device_name, expand_settings
from benchmark.calls.cases import cases_of, read_variables
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import strides_of
from benchmark.calls.tree import Call, tensors_of


@pytest.mark.parametrize(
    "text",
    [
        "add(T([1024, 1024]), T([1024, 1]), alpha=2)",
        "conv2d(T([8, 16, 112, 112], bf16, layout='channels_last'), T([32, 16, 7, 7], bf16), dilation=2)",
        "embedding(T([4096], i64, values=(0, 30000)), T([30000, 768]))",
        "cat([T([128, 1024]), T([128, 1024])], dim=1)",
        "mul(sign(x := T([4096])), log1p(abs(x)))",
        "getitem(T([1000, 64]), s[:, ::2])",
        "getitem(T([4, 4]), s[1:, None, ..., T([2], i64)])",
        "aten.bmm.default(T([8, 1, 64], f16, stride=(64, 0, 1)), T([8, 64, 512], f16))",
        "to(T([]), bf16, memory_format=channels_last)",
        "clamp(T([4], scale=1e-38, grad=False), max=inf, min=-inf)",
    ],
)
def test_canonical_text_reads_back_as_itself(text):
    assert str(parse_call(text)) == text


def test_spaces_keyword_order_and_dtype_aliases_do_not_change_the_text():
    assert parse_call("f( T((2,3),torch.float32,values=(0.0,1.0)), b=torch.half,a=1 )") == parse_call(
        "f(T([2, 3], f32, values=(0, 1)), a=1, b=f16)"
    )


def test_a_name_is_bound_where_it_first_stands_after_keywords_are_sorted():
    call = parse_call("f(b=(x := T([2])), a=x)")
    assert str(call) == "f(a=(x := T([2])), b=x)"
    assert len(tensors_of(call)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "f(lambda: 1)",
        "f([x for x in (1,) if x])",
        "f(T([2]).__class__)",
        "f(*T([1]))",
        "f(**{})",
        "f(9 ** 9 ** 9)",
        "f('a' * 3)",
        "f(1 // 0)",
        "f(" * 100 + ")" * 100,
        "f(T([[1024, 1024], [10000, 10]]))",
        "f(T([-1]))",
        "f(T([2.5]))",
        "f(T([2], stride=(1, 1)))",
        "f(T([2], values=(1, 1)))",
        "f(T([2], layout='transposed'))",
        "f(T())",
        "T([2])",
        "f(\0)",
        "",
    ],
)
def test_what_is_not_a_call_gets_one_line(text):
    with pytest.raises(UsageError) as error:
        parse_call(text)
    assert "\n" not in str(error.value)


_leaves = st.one_of(
    st.none(), st.booleans(), st.integers(-99, 99), st.floats(allow_nan=False), st.text(max_size=5),
    st.builds(T, st.lists(st.integers(0, 9), max_size=3), st.sampled_from([None, "f16", "int64"])),
)  # fmt: skip
_arguments = st.recursive(_leaves, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner), max_leaves=6)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(_arguments, max_size=3), st.dictionaries(st.sampled_from(["dim", "alpha"]), _arguments))
def test_any_call_survives_its_text(positional, keywords):
    call = Call("op", positional, keywords)
    assert parse_call(str(call)) == call


@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("transposed", (60, 20, 1, 4)),
        ("sliced", (120, 40, 10, 2)),
        ("expanded", (0, 20, 5, 1)),
        ("channels_last", (60, 1, 15, 3)),
    ],
)
def test_layouts_have_their_strides(layout, strides):
    assert strides_of(T([2, 3, 4, 5], layout=layout)) == strides


def test_a_sweep_makes_a_case_a_value_and_a_rotation_one_case():
    swept = cases_of(["mm(T([n, n]), T([n, 2 * n]))"], read_variables(["n=2:6:2"]), {})
    assert [case.text for case in swept] == ["mm(T([2, 2]), T([2, 4]))", "mm(T([4, 4]), T([4, 8]))"]
    (rotated,) = cases_of(["relu(T([n]))"], {}, read_variables(["n=2,3"]))
    assert rotated.text == "relu(T([2])) || relu(T([3]))"
    assert cases_of([rotated.text], {}, {}) == [rotated]


def test_a_variable_that_no_call_uses_is_a_mistake():
    with pytest.raises(UsageError, match="no call uses"):
        cases_of(["relu(T([4]))"], {"n": [1]}, {})


def test_comma_lists_multiply():
    found = expand_settings({"dtype": "f32,bf16,float32", "threads": "1,2"})
    assert [(one.dtype, one.threads) for one in found] == [
        ("float32", 1),
        ("float32", 2),
        ("bfloat16", 1),
        ("bfloat16", 2),
    ]


def test_devices_have_opperfs_names_and_torchs():
    assert [device_name(name) for name in ("gpu", "gpu(1)", "cuda:1", "cpu(0)")] == ["cuda", "cuda:1", "cuda:1", "cpu"]
