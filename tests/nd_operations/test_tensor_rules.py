"""What the rules of the tensor operators promise for a user's own call: valid inputs, and operation counts."""

import pytest
import torch

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.rules.rule import RULES

nd_operations._load_all()


def opened(text):
    subject = CallSubject(Case((parse_call(text),)), Settings("cpu", "float32", 1, allocator="warm"), 0)
    subject.open("forward")
    return subject


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("index_select(T([3, 20]), 1, T([500], i64))", 20),
        ("index_select(input=T([3, 20]), dim=-2, index=T([500], i64))", 3),
        ("gather(T([20, 3]), 1, T([20, 50], i64))", 3),
        ("scatter_add(T([3, 20]), 0, T([50, 20], i64), T([50, 20]))", 3),
        ("take(T([3, 5]), T([500], i64))", 15),
        ("take_along_dim(T([3, 5]), T([500], i64))", 15),
        ("take_along_dim(T([3, 5]), T([3, 500], i64), dim=1)", 5),
        ("unravel_index(T([500], i64), (3, 4))", 12),
        ("index_put(T([9, 3]), [T([500], i64), T([500], i64)], T([500]))", 3),
        ("getitem(T([3, 20]), T([500], i64))", 3),
        ("getitem(T([2, 3, 20]), s[None, :, T([500], i64)])", 3),
        ("getitem(T([2, 3, 20, 4]), s[..., T([500], i64), 0])", 20),
        ("getitem(T([2, 3, 20]), s[T([2, 3], b8), T([500, 1], i64)])", 20),
        ("setitem(T([3, 20]), s[:, T([500], i64)], 1)", 20),
    ],
)
def test_indices_span_the_dimension_that_they_index(text, size):
    index = next(tensor for tensor in opened(text).prepared.inputs[0] if tensor.dtype == torch.int64)
    assert index.unique().tolist() == list(range(size))


@pytest.mark.parametrize("name", ["scatter", "index_copy", "index_put", "put", "setitem"])
def test_no_default_case_overwrites_one_place_twice(name):
    checked = 0
    for call in RULES[name].calls("default"):
        if "i64" in str(call) and not call.kwargs.get("accumulate"):
            index = next(tensor for tensor in opened(str(call)).prepared.inputs[0] if tensor.dtype == torch.int64)
            assert (index.sort().values.diff() > 0).all()
            checked += 1
    assert checked


def test_pivots_swap_each_row_with_itself_or_a_later_one():
    pivots = opened("linalg.lu_solve(T([200, 6, 6]), T([200, 6], i32), T([200, 6, 2]))").prepared.inputs[0][1]
    assert pivots.amin(0).tolist() == [1, 2, 3, 4, 5, 6]
    assert pivots.amax(0).tolist() == [6] * 6


def test_a_tensor_to_invert_is_well_conditioned():
    (tensor,) = opened("linalg.tensorinv(T([4, 6, 3, 8]))").prepared.inputs[0]
    assert torch.linalg.cond(tensor.reshape(24, 24)) < 3


@pytest.mark.parametrize(
    ("text", "flops"),
    [
        ("dot(T([100]), T([100]))", 200),
        ("mv(T([3, 5]), T([5]))", 30),
        ("inner(T([3, 5]), T([7, 5]))", 210),
        ("_int_mm(T([3, 5], i8), T([5, 7], i8))", 210),
        ("_weight_int8pack_mm(T([3, 5]), T([7, 5], i8), T([7]))", 210),
        ("linalg.cholesky(T([2, 6, 6]))", 2 * 6**3 / 3),
        ("linalg.lu(T([6, 6]))", 2 * 6**3 / 3),
        ("linalg.inv(T([6, 6]))", 2 * 6**3),
        ("geqrf(T([9, 3]))", 2 * 9 * 3**2 - 2 * 3**3 / 3),
        ("linalg.solve(T([6, 6]), T([6]))", 2 * 6**3 / 3 + 2 * 6**2),
        ("cholesky_solve(T([4, 6, 5]), T([6, 6]))", 4 * 5 * 2 * 6**2),
        ("fft.fft(T([3, 8], c64))", 3 * 5 * 8 * 3),
        ("fft.fft(T([4, 3], c64), n=16, dim=0)", 3 * 5 * 16 * 4),
        ("fft.rfft2(T([3, 4, 8]))", 3 * 2.5 * 32 * 5),
        ("fft.irfft(T([3, 5], c64))", 3 * 2.5 * 8 * 3),
        ("fft.fftn(T([3, 5, 5], c64), s=[4, 8])", 3 * 5 * 32 * 5),
    ],
)
def test_operation_counts_are_the_textbook_ones(text, flops):
    call = parse_call(text)
    assert RULES[call.op].flops(call) == pytest.approx(flops)
