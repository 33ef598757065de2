"""The call language: operators, methods, statements and lets."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmark.base.errors import UsageError
from benchmark.calls.case_files import read_cases
from benchmark.calls.cases import cases_of, read_lets, read_variables
from benchmark.calls.forms import OPERATORS
from benchmark.calls.parser import parse_call

LETS = [("x", "T([4, 4])"), ("y", "T([4])")]
X, XY = " with x=T([4, 4])", " with x=T([4, 4]), y=T([4])"


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("( x*y ).sum( -1 )", "(x * y).sum(-1)" + XY),
        ("y@x", "y @ x" + XY),
        ("x - (y - 1) - (x * 2)", "x - (y - 1) - x * 2" + XY),
        ("(-2) ** x ** -1", "(-2) ** x ** -1" + X),
        ("(x > 0) & ~(y == 1)", "(x > 0) & ~(y == 1)" + XY),
        ("x[:, :x.shape[1] // 2, None]", "x[:, :x.shape[1] // 2, None]" + X),
        ("x[x > 0] += 1", "x[x > 0] += 1" + X),
        ("out = x.max(0).values", "x.max(0).values" + X),
        ("h = x * 2\nh = h + 1\nh.sum().backward()", "h = x * 2; h_ = h + 1; h_.sum()" + X),
        ("a, b = x.chunk(2); a + b", "a_b_all = x.chunk(2); a = a_b_all[0]; b = a_b_all[1]; a + b" + X),
        ("with torch.no_grad():\n  x.relu()", "x.relu()" + X),
        ("x.min(), x.max()", "(x.min(), x.max())" + X),
        ("cat([x[i] for i in range(2)])", "cat([x[0], x[1]])" + X),
        ("x.view(*[2] * 4) / math.sqrt(4)", "x.view(2, 2, 2, 2) / 2.0" + X),
        ("x / math.sqrt( x.size(-1) )", "x / math.sqrt(x.size(-1))" + X),
        ("x.topk(max(1,int(.5*len(x))))", "x.topk(max(1, int(0.5 * len(x))))" + X),
        ("x.clamp(max=float('inf'))", "x.clamp(max=inf)" + X),
        ("T([4]).requires_grad_().exp()", "T([4], grad=True).exp()"),
        ("(z := T([4])) * z", "(z := T([4])) * z"),
        ("isnan(T([4])) | isinf(T([4]))", "(isnan(T([4])) | isinf(T([4])))"),
        ("z.sum(n) with n=1, z=T([2, 3]), z=z.t()", "z_.sum(1) with z=T([2, 3]), z_=z.t()"),
        (
            "loss.backward() with m=nn.Linear(4, 4), loss=m(x).sum()",
            "m(x).sum() with x=T([4, 4]), m=nn.Linear(4, 4)",
        ),
    ],
)
def test_a_typed_call_has_one_text_that_reads_back(typed, canonical):
    (case,) = cases_of([typed], {}, {}, lets=LETS)
    assert case.text == canonical
    assert cases_of([canonical], {}, {}) == [case]


_SIGNS = [one.sign for one in OPERATORS.values() if one.sign != "~"]
_expressions = st.recursive(
    st.sampled_from(["x", "y", "T([2])", "2", "-3", "0.5", "-1e-9", "True", "(v := T([3]))", "v", "1j"]),
    lambda inner: st.one_of(
        st.builds("({}) {} ({})".format, inner, st.sampled_from(_SIGNS), inner),
        st.builds("{} {} {}".format, inner, st.sampled_from(_SIGNS), inner),
        st.builds(str.format, st.sampled_from(["-({})", "~({})", "+{}", "({}).T", "[{}]", "({},)", "f({})"]), inner),
        st.builds(
            str.format,
            st.sampled_from(["({}).sum({})", "({})[{}]", "({})[{}:, ...]", "g({}, dim={})", "nn.M({})({})"]),
            inner,
            inner,
        ),
    ),
    max_leaves=8,
)
_statements = st.builds(
    str.format,
    st.sampled_from(["{}", "x += {}", "x[{}] = {}", "h = {}; h * ({})", "{}; {}"]),
    _expressions,
    _expressions,
)


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(_statements)
def test_whatever_is_read_has_a_text_that_reads_back_as_itself(text):
    try:
        canonical = str(parse_call(text, lets=LETS))
    except UsageError as error:
        assert "\n" not in str(error)
        assume(False)
    assert [case.text for case in cases_of([canonical], {}, {})] == [canonical]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("z.sum() + z", "--let 'z=T("),
        ("0 < x < 1", "(0 < x) & (x < 1)"),
        ("x and y", "write & and |"),
        ("x if y else y", "where("),
        ("for i in range(3): x.sum()", "write the body alone"),
        ("with torch.autocast('cpu'): x @ x", "--autocast"),
        ("f(lambda: x)", "--load mine.py"),
        ("x.__add__(y)", "x + y"),
        ("x.backward()", "write the forward call"),
        ("x.sum().backward(); x.sum()", "timed for you"),
        ("T(x.shape).relu()", "rand_like(x)"),
        ("half.sum() with half=T([2])", "half_"),
    ],
)
def test_what_is_refused_gets_the_spelling_that_works(text, fix):
    with pytest.raises(UsageError) as error:
        parse_call(text, lets=LETS)
    assert fix in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "x" + ".t()" * 100,
        "f([0] * 10 ** 9)",
        "f([[0] * 9999 for i in range(9999)])",
        "f([[[x for k in range(999)] for j in range(999)] for i in range(999)])",
        "f(list(range(10 ** 18)))",
        "f(1 << 10 ** 9)",
        "a0.t() with a0=x, " + ", ".join(["a0=a0 + a0"] * 100),
    ],
    ids=range(7),
)
def test_a_short_text_cannot_stand_for_a_huge_call(text):
    with pytest.raises(UsageError, match=r"at most|too long"):
        parse_call(text, lets=LETS)


def test_a_sweep_reaches_into_the_lets_that_a_call_uses():
    lets = read_lets(["x=T([n])", "y = T([8])"])
    cases = cases_of(["x.sum()", "y.sum()"], read_variables(["n=2,3"]), {}, lets=lets)
    assert [case.text for case in cases] == [f"x.sum() with x=T([{n}])" for n in (2, 3)] + ["y.sum() with y=T([8])"]


def test_a_rotation_of_typed_calls_reads_back_and_a_bar_between_them_is_an_operator():
    (rotated,) = cases_of(["x.isnan() | x.isinf()"], {}, {"n": [2, 3]}, lets=[("x", "T([n])")])
    assert rotated.text == " || ".join(f"x.isnan() | x.isinf() with x=T([{n}])" for n in (2, 3))
    assert cases_of([rotated.text], {}, {}) == [rotated]


def test_in_a_file_a_star_multiplies(tmp_path):
    lines = ["2 relu(T([4]))", "(2 * relu(T([4])))", "2 * x.relu()", "T([4]) * 3", "4 x @ y", "5 + x", "x.t() x6"]
    (tmp_path / "cases").write_text("\n".join(lines))
    found = [(str(call).partition(" with")[0], count) for call, count in read_cases(tmp_path / "cases", lets=LETS)]
    assert found == [
        ("relu(T([4]))", 2),
        ("2 * relu(T([4]))", 1),
        ("2 * x.relu()", 1),
        ("T([4]) * 3", 1),
        ("x @ y", 4),
        ("5 + x", 1),
        ("x.t()", 6),
    ]


@pytest.mark.parametrize("line", ["2 * relu(T([4]))", "relu(T([4])) * 2", "relu(T([4]))*2"])
def test_a_star_that_was_a_count_is_refused_with_both_spellings(tmp_path, line):
    (tmp_path / "cases").write_text(line)
    with pytest.raises(UsageError) as error:
        read_cases(tmp_path / "cases")
    assert f"write 2 relu(T([4])) for a count, or ({line}) to multiply" in str(error.value)


def test_a_bar_that_was_a_rotation_is_refused_with_both_spellings():
    with pytest.raises(UsageError) as error:
        cases_of(["isnan(T([1])) | isnan(T([4]))"], {}, {})
    assert "isnan(...) || isnan(...)" in str(error.value) and "(isnan(...) | isnan(...))" in str(error.value)
    rotation, operation = cases_of(["isnan(T([1])) || isnan(T([4]))", "(isnan(T([1])) | isnan(T([4])))"], {}, {})
    assert [call.op for call in rotation.calls] == ["isnan", "isnan"]
    assert [call.op for call in operation.calls] == ["bitwise_or"]


def test_a_let_that_the_call_does_not_need_is_left_out():
    assert str(parse_call("x.sum() with x=T([4]), z=T([2])")) == "x.sum() with x=T([4])"


def test_lists_of_named_lists_are_refused_before_they_explode():
    lets = [("x0", "T([4])"), *((f"x{n + 1}", f"[x{n}, x{n}, x{n}, x{n}]") for n in range(15))]
    assert parse_call("cat(x1)", lets=lets).op == "cat"
    with pytest.raises(UsageError, match="x9 holds over 100,000 items"):
        parse_call("cat(x15)", lets=lets)
