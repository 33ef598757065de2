"""A wrong answer is a mismatch; rounding is not."""

import numpy as np
import pytest
import torch

from benchmark import backends


@pytest.fixture
def judged(opened, monkeypatch):
    """The verdict on a backend that computes `function` in place of the call."""

    def judge(function, *calls, **settings):
        monkeypatch.setattr(backends, "find", lambda *_: lambda request: backends.Lowered(function))
        subject = opened("native", *calls, **settings)
        return subject.error(), subject

    return judge


def test_the_error_is_the_largest_distance_from_float64(opened):
    subject = opened("eager", "exp(T([512]))", dtype="bfloat16")
    x = subject.prepared.inputs[0][0]
    expected = np.abs(x.exp().double().numpy() - np.exp(x.double().numpy())).max()
    assert expected > 0.01
    assert subject.error() == (pytest.approx(expected), None)


def spoilt(value):
    def function(x):
        result = x.tanh()
        result[7] += value
        return result

    return function


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.tanh() * 1.002, "differs by up to"),
        (spoilt(0.01), "in 1 of 512 elements"),
        (spoilt(torch.nan), "NaN or infinite"),
        (lambda x: x.half().tanh().float(), "differs by up to"),
        (lambda x: x.tanh()[1:], "shape [511]"),
        (lambda x: x.double().tanh(), "dtype float64"),
    ],
)
def test_a_wrong_answer_is_a_mismatch(judged, function, words):
    assert words in judged(function, "tanh(T([512]))")[0].problem


@pytest.mark.parametrize(
    ("function", "call", "dtype"),
    [
        (lambda x: x.tanh() * 1.3, "tanh(T([512]))", "bfloat16"),
        (lambda x: x.ceil(), "floor(T([512], values=(-4, 4)))", "float16"),
        (lambda x: x.argmin(1), "argmax(T([64, 64]), 1)", "bfloat16"),
        (lambda x: x.argsort(descending=True), "argsort(T([64]))", "int32"),
        (lambda x: x.argsort().roll(200), "argsort(T([4096]))", "bfloat16"),
        (lambda x: x * 3 + (x == 2), "mul(T([64]), 3)", "int64"),
    ],
)
def test_the_allowance_for_steps_and_ties_hides_no_wrong_answer(judged, function, call, dtype):
    assert judged(function, call, dtype=dtype)[0].problem


def last_largest(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


@pytest.mark.parametrize(
    ("function", "call", "dtype"),
    [
        (lambda x: (x.float() * 37.3).floor().bfloat16(), "floor(mul(T([4096]), 37.3))", "bfloat16"),
        (lambda x: (x * 37.3).floor(), "floor(mul(T([4096]), 37.3))", "bfloat16"),
        (lambda x: (x * (1 / 0.1) * 3).floor(), "floor(mul(T([4096]), 30))", "float16"),
        (last_largest, "argmax(T([256, 512]), 1)", "bfloat16"),
        (last_largest, "argmax(T([64, 64]), 1)", "int32"),
        (lambda x: 511 - x.flip(0).argsort(stable=True), "argsort(T([512]))", "bfloat16"),
        (lambda x: last_largest(x.tanh()), "argmax(tanh(T([256, 512])), 1)", "bfloat16"),
        (lambda x: last_largest(-x), "argmax(neg(T([64, 64])), 1)", "int32"),
        (lambda x: (x + 100) - 100, "sub(add(T([512]), 100), 100)", "bfloat16"),
        (lambda x: (x * 100).exp(), "exp(mul(T([512]), 100))", "float16"),
    ],
)
def test_rounding_steps_ties_and_overflow_are_no_mismatch(judged, function, call, dtype):
    assert judged(function, call, dtype=dtype)[0].problem is None


def test_a_wrong_gradient_is_a_mismatch(judged):
    def function(x):
        return x.tanh() + (x - x.detach()) * 0.01

    assert judged(function, "tanh(T([64]))")[0].problem is None
    assert judged(function, "tanh(T([64]))", direction="backward")[0].problem
    right, _ = judged(torch.tanh, "tanh(T([64]))", direction="backward")
    assert right.problem is None and 0 < right.max_error < 1e-6


def test_an_in_place_call_must_write_to_its_input(judged):
    assert judged(lambda x: x.exp_(), "exp_(T([64]))")[0].problem is None
    assert "output 1" in judged(lambda x: x.exp(), "exp_(T([64]))")[0].problem


def test_later_shapes_of_a_rotation_are_checked(judged):
    assert judged(lambda x: x.abs() + (len(x) == 9), "abs(T([8]))", "abs(T([9]))")[0].problem


def test_a_random_operator_is_checked_by_shape(judged):
    assert judged(torch.zeros_like, "dropout(T([64]), 0.5)")[0] == (None, None)
    assert "shape" in judged(lambda x: x[1:], "dropout(T([64]), 0.5)")[0].problem


def test_a_conversion_must_be_bit_identical(judged):
    call = "cast(T([64], f32), f16)"
    assert judged(lambda x: x.half(), call)[0] == (0, None)
    assert "bit-identical" in judged(lambda x: (x.half().view(torch.int16) | 1).view(torch.half), call)[0].problem


def test_a_call_that_refuses_float64_is_checked_against_eager_and_says_so(judged):
    found, subject = judged(lambda x: x.to_dense() + 1, "to_dense(T([64], layout='mkldnn'))")
    assert "differs by up to" in found.problem
    assert subject.flags() == ["no-float64"]
