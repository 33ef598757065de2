"""stick and unstick, in every form, against the layout's definition."""

import math
from types import SimpleNamespace

import pytest
import torch

from benchmark import kernels
from benchmark.kernels import plain

pytestmark = pytest.mark.slow

SHAPES = [
    (2, 64, 128),
    (1, 1, 1),
    (2, 33, 65),
    (3, 31, 128),
    (2, 32, 127),
    (1, 70, 200),
    (2, 70, 64),
    (2, 39, 1100),
    (0, 5, 5),
    (2, 0, 64),
    (2, 3, 0),
]


@pytest.fixture(params=["plain", "native"])
def form(request):
    torch.manual_seed(0)
    if request.param == "plain":
        return plain
    return SimpleNamespace(stick=kernels.load("stick"), unstick=kernels.load("unstick"))


def places(shape):
    b, r, c = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return b, c // 64, r // 32, r % 32, c % 64


def by_definition(x):
    batch, rows, cols = x.shape
    y = torch.zeros(batch, math.ceil(cols / 64), math.ceil(rows / 32), 32, 64, dtype=torch.float16)
    y[places(x.shape)] = x.half()
    return y


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.is_contiguous()
    bits = torch.int16 if actual.dtype == torch.float16 else torch.int32
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual.view(bits)[~actual.isnan()], expected.view(bits)[~expected.isnan()])


def check_both_ways(form, x):
    expected = by_definition(x)
    torch.full_like(expected, 7)  # freed at once, so that the result is unlikely to get memory that is already zero
    assert_same_bits(form.stick(x), expected)
    y = torch.randn_like(expected)  # padding that is not zero must be ignored
    assert_same_bits(form.unstick(y, *x.shape[1:]), y[places(x.shape)].float())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_elements_go_to_their_tiles_and_padding_is_zero(form, shape):
    check_both_ways(form, torch.randn(shape))


def test_every_width_of_the_last_strip(form):
    for cols in range(64, 129):
        check_both_ways(form, torch.randn(1, 3, cols))


def test_threads_share_the_work_without_gaps(form):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_both_ways(form, torch.randn(5, 130, 300))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shape", SHAPES[:8], ids=str)
def test_the_spelling_for_compilers_gives_the_same_bits(shape):
    torch.compiler.reset()
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert_same_bits(torch.compile(plain.stick, backend="eager", fullgraph=True)(x), by_definition(x))


def test_rounding_is_that_of_a_cast(form):
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    y = every_half.view(1, 1, 32, 32, 64)
    assert_same_bits(form.unstick(y, 1024, 64), every_half.float().view(1, 1024, 64))
    ties = (every_half[:-1].float() + every_half[1:].float()) / 2
    x = torch.cat([every_half.float(), ties, torch.tensor([65519.9, 65520, -1e30, 1e-40, -1e-10])]).view(1, -1, 2)
    assert_same_bits(form.stick(x), by_definition(x))


def test_strided_inputs(form):
    x = torch.randn(4, 70, 140)
    for view in (x.transpose(1, 2), x.transpose(0, 1), x[::2, 3::2, 5:], x[:, :, ::2], x[:1, :1].expand(3, 40, 140)):
        assert_same_bits(form.stick(view), by_definition(view))
    y = by_definition(x).transpose(1, 2)
    assert_same_bits(form.unstick(y, 70, 140), y[places(x.shape)].float())


def test_each_is_the_gradient_of_the_other(form):
    x = torch.randn(2, 33, 65, requires_grad=True)
    y = torch.randn(2, 2, 2, 32, 64).half().requires_grad_()
    assert torch.equal(torch.autograd.grad(form.stick(x), x, y)[0], y[places(x.shape)].float())
    assert torch.equal(torch.autograd.grad(form.unstick(y, 33, 65), y, x)[0], by_definition(x))


def test_forward_mode_converts_the_tangent():
    x, tangent = torch.randn(2, 1, 33, 65, generator=torch.Generator().manual_seed(0))
    stick, unstick = kernels.load("stick"), kernels.load("unstick")
    assert torch.equal(torch.func.jvp(lambda x: unstick(stick(x), 33, 65), (x,), (tangent,))[1], tangent.half().float())


@pytest.mark.parametrize("x", [torch.ones(3, 3), torch.ones(1, 3, 3).double()])
def test_stick_refuses_other_ranks_and_dtypes(form, x):
    with pytest.raises((ValueError, NotImplementedError), match="stick takes"):
        form.stick(x)


@pytest.mark.parametrize(
    ("shape", "rows", "cols"),
    [
        ((1, 1, 1, 32, 64), 33, 64),
        ((1, 1, 1, 32, 64), 32, 65),
        ((1, 2, 1, 32, 64), 32, 64),
        ((1, 1, 1, 16, 64), 16, 64),
        ((1, 1, 1, 32, 32), 32, 32),
        ((1, 0, 0, 32, 64), -1, -1),
        ((1, 1, 1, 32, 64), 2**63 - 1, 64),
        ((32, 64), 32, 64),
    ],
)
def test_unstick_refuses_sizes_that_do_not_match_the_tiles(form, shape, rows, cols):
    with pytest.raises(ValueError, match=f"unstick to {rows} rows and {cols} columns takes"):
        form.unstick(torch.ones(shape).half(), rows, cols)


def test_unstick_refuses_other_dtypes(form):
    with pytest.raises((ValueError, NotImplementedError), match="takes float16"):
        form.unstick(torch.ones(1, 1, 1, 32, 64), 32, 64)
