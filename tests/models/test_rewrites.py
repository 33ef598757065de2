"""Each pass changes what it should, leaves the rest, and keeps the model's answers."""

import pytest
import torch
from torch import nn

from benchmark import kernels
from benchmark.base.errors import Unsupported, UsageError
from benchmark.kernels.plain import stick, unstick
from benchmark.models.worker.rewrite.passes import capture, rewrite

pytestmark = pytest.mark.slow  # the native kernels are compiled


@pytest.fixture(autouse=True, scope="module")
def native():
    try:
        kernels.load("stick")
    except Unsupported as reason:
        pytest.skip(str(reason))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rewritten(function, name, dtype=torch.float32, shape=(2, 5, 70)):
    """The counts of a pass, once its answers have been checked: `layout` has to keep every bit."""
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    done = rewrite(capture(Calling(function), [x.clone()]), [name])[name]
    exact = {"rtol": 0, "atol": 0} if name == "layout" else {}
    torch.testing.assert_close(done.after(x.clone()), function(x.clone()), check_stride=True, **exact)
    if done.editor.touched:
        before, after, values = done.parts([x.clone()])
        torch.testing.assert_close(after.results(*values), before.results(*values), **exact)
    return dict(+done.editor.counts)


def reuses_the_magnitude(x):
    magnitude = x.abs()
    return x.sign() * magnitude.log1p() + magnitude


def writes_in_between(x):
    sign = x.sign()
    x.view(-1).neg_()
    return sign * x.abs().log1p()


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: torch.sign(x) * torch.log1p(torch.abs(x)), 1),
        (lambda x: (y := x.abs().log1p_().mul_(x.sign())).abs().log1p() * y.sign(), 2),
        (lambda x: ((y := x.mT).sign() * y.abs().log1p()).mT.view(-1), 1),
        (reuses_the_magnitude, 0),
        (lambda x: ((sign := x.sign()) * x.abs().log1p(), sign), 0),
        (lambda x: x.sign() * (x + 1).abs().log1p(), 0),
        (lambda x: (y := x.long()).sign() * y.abs().log1p(), 0),
        (writes_in_between, 0),
    ],
)
def test_fuse_takes_the_pattern_unless_an_intermediate_or_the_input_forbids(function, fused):
    assert rewritten(function, "fuse").get("patterns fused", 0) == fused


def staged(x):
    return unstick(stick(x), *x.shape[1:])


def writes_to_the_source(x):
    first = x.double()
    x[0].add_(1)
    return first + x.double()


def writes_to_a_result(x):
    first, second = x.double(), x.double()
    return first.add_(1) * second


def writes_to_the_padding(x):
    tiles = stick(x)
    tiles[0].add_(1)
    return stick(unstick(tiles, 5, 70)) + 1


REPEATS, TRIPS, NATIVE = "repeated conversions removed", "round trips removed", "conversions given the native kernel"


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (lambda x: staged(x) + 1, {NATIVE: 2}),
        (lambda x: staged(x) * staged(x) + staged(x), {REPEATS: 4, NATIVE: 2}),
        (lambda x: staged(staged(x)) + 1, {TRIPS: 1, NATIVE: 2}),
        (lambda x: stick(unstick(stick(x), 4, 70)) + 1, {NATIVE: 3}),  # the round trip clears a row
        (lambda x: x.half().float() + 1, {}),
        (lambda x: x.double().float() + 1, {TRIPS: 1}),
        (lambda x: x.double().half().float() + 1, {}),
        (lambda x: x.transpose(1, 2).contiguous().permute(0, 2, 1).contiguous() + 1, {TRIPS: 1}),
        (lambda x: x.transpose(1, 2).contiguous() + x.transpose(1, 2).contiguous(), {REPEATS: 1}),
        (lambda x: x.double().float(), {}),  # the output would become the input itself
        (writes_to_the_source, {}),
        (writes_to_a_result, {}),
        (writes_to_the_padding, {NATIVE: 3}),
    ],
)
def test_layout_removes_repeats_and_exact_round_trips_and_never_a_lossy_one(function, counts):
    assert rewritten(function, "layout") == counts


def test_tiles_from_elsewhere_survive_a_round_trip_only_without_padding():
    shape = (1, 1, 1, 32, 64)
    assert rewritten(lambda y: stick(unstick(y, 32, 64)) + 1, "layout", torch.float16, shape) == {TRIPS: 1}
    assert rewritten(lambda y: stick(unstick(y, 31, 64)) + 1, "layout", torch.float16, shape) == {NATIVE: 2}


def test_a_square_transpose_is_no_round_trip():
    assert rewritten(lambda x: x.t().contiguous().double().float() + 1, "layout", shape=(4, 4)) == {TRIPS: 1}
    assert rewritten(lambda x: x.t().contiguous() + 1, "layout", shape=(4, 4)) == {}


def test_a_model_that_does_not_export_gets_one_line_and_leaves_the_conversions_working():
    with pytest.raises(UsageError, match=r"needs torch\.export, which refuses this model"):
        capture(Calling(lambda x: x if x.sum() > 0 else -x), [torch.ones(2)])
    assert staged(torch.ones(1, 2, 3)).sum() == 6
