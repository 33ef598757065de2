"""signed_log1p against the unfused form: in C++, on a GPU, and in Triton's interpreter under TRITON_INTERPRET=1."""

import math
import os
from types import SimpleNamespace

import pytest
import torch

from benchmark import kernels
from benchmark.kernels import plain

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "offset": lambda x: x.flatten()[3:],
    "stepped": lambda x: x.flatten()[::2],
    "gaps between rows": lambda x: x[..., 2:-2],
    "stepped and transposed": lambda x: x[:, ::2].transpose(0, 3),
    "expanded": lambda x: x[:, :1, :, :1].expand(x.shape),
    "overlapping": lambda x: x.as_strided((9, 20), (1, 1)),
    "one column": lambda x: x[:, :, :, 4:5],
    "scalar": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:, :0],
}


def gradient(function, grad, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, grad)[0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "interpreter"])
def kernel(request):
    torch.manual_seed(0)
    if request.param == "interpreter":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs Triton and TRITON_INTERPRET=1")
        if request.node.callspec.params.get("dtype") == torch.bfloat16:
            pytest.skip("the interpreter truncates to bfloat16 and loses its denormals")
        from benchmark.kernels import _triton

        return SimpleNamespace(forward=_triton.forward, backward=_triton.backward, device="cpu")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    native = kernels.load("signed_log1p", request.param)
    return SimpleNamespace(forward=native, backward=lambda g, x: gradient(native, g, x), device=request.param)


def assert_within(ulp, actual, exact):
    """Zeros with their signs, infinities and NaN must be exact; the rest within `ulp` of the float64 `exact`."""
    assert actual.shape == exact.shape
    info, actual, exact = torch.finfo(actual.dtype), actual.double().cpu(), exact.cpu()
    assert torch.equal(actual.isnan(), exact.isnan())
    special = (exact == 0) | exact.isinf()
    assert torch.equal(actual[special].view(torch.int64), exact[special].view(torch.int64))
    ordinary = exact.isfinite()
    spacing = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    assert ((actual - exact).abs() <= ulp * spacing)[ordinary].all()


def reference(x):
    """The unfused form in float64, except that torch's log1p loses the last bit of a denormal."""
    x = x.double()
    return torch.where(x.abs() < 1e-300, x + 0, plain.signed_log1p(x))


def special_values(dtype, device):
    info = torch.finfo(dtype)
    values = [0, info.tiny * info.eps, info.tiny / 4, info.tiny, info.eps / 2, 1, info.max / 2, info.max, math.inf]
    values = torch.tensor([*values, math.nan], dtype=dtype, device=device)
    return torch.cat([values, -values])


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_of_every_magnitude_are_accurate(kernel, dtype):
    if dtype.itemsize == 2:
        x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    else:
        any_bits = torch.randint(256, (2**15 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
        x = torch.cat([any_bits, torch.randn(2**15, dtype=dtype), special_values(dtype, "cpu")])
    y = kernel.forward(x.to(kernel.device))
    assert y.dtype == dtype
    assert_within(0.501 if dtype.itemsize == 2 else 3, y, reference(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_denormals_infinities_and_nan_are_as_unfused(kernel, dtype):
    x = special_values(dtype, kernel.device)
    x = x[~(x.abs() >= torch.finfo(dtype).eps / 2) | x.isinf()]
    y, odd = kernel.forward(x), x.abs() == torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    assert_within(0, y[~odd], plain.signed_log1p(x[~odd]).double())
    assert y[odd].tolist() == x[odd].tolist() != []  # where torch loses the last bit, the kernel is exact


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_of_special_values_is_as_unfused(kernel, dtype):
    grads = torch.tensor([1, -1, 0, -0.0, math.inf, -math.inf, math.nan], dtype=dtype, device=kernel.device)
    grad, x = torch.meshgrid(grads, special_values(dtype, kernel.device), indexing="ij")
    assert_within(int(dtype.itemsize == 2), kernel.backward(grad, x), gradient(plain.signed_log1p, grad, x).double())


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_has_the_bits_of_the_unfused_one_in_float32_or_wider(kernel, dtype):
    grad, x = torch.randn(2, 1001, dtype=dtype, device=kernel.device)
    wide = torch.promote_types(dtype, torch.float32)
    assert torch.equal(kernel.backward(grad, x), gradient(plain.signed_log1p, grad.to(wide), x.to(wide)).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_change_the_values(kernel, layout, dtype):
    x = LAYOUTS[layout](torch.randn(2, 5, 7, 19, dtype=dtype, device=kernel.device))
    y = kernel.forward(x)
    assert torch.equal(y, kernel.forward(x.contiguous()))
    assert y.stride() == torch.empty_like(x).stride()
    for grad in (torch.randn(x.shape).to(x), x.new_full((), 2).expand(x.shape), x):
        assert torch.equal(kernel.backward(grad, x), kernel.backward(grad.contiguous(), x.contiguous()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_length_and_threads_do_not_change_the_values(dtype):
    native, before = kernels.load("signed_log1p"), torch.get_num_threads()
    x = torch.randn(140_001, dtype=dtype, generator=torch.Generator().manual_seed(0))
    try:
        torch.set_num_threads(1)
        whole = native(x)
        torch.set_num_threads(3)
        assert torch.equal(native(x), whole)
        assert torch.equal(native(x[::2]), whole[::2])
    finally:
        torch.set_num_threads(before)
    for count in range(70):
        assert torch.equal(native(x[1 : 1 + count]), whole[1 : 1 + count])


def test_other_dtypes_are_refused(kernel):
    with pytest.raises(NotImplementedError, match="takes float32, float64, float16 or bfloat16"):
        kernel.forward(torch.ones(3, dtype=torch.int64, device=kernel.device))


@pytest.mark.parametrize("grad", [torch.ones(2), torch.ones(3).double()])
def test_a_gradient_unlike_the_input_is_refused(grad):
    kernels.load("signed_log1p")
    with pytest.raises(ValueError, match="dtype, device and shape"):
        torch.ops.opperf.signed_log1p_backward(grad, torch.ones(3))


def test_second_derivatives_and_forward_mode_are_right():
    native = kernels.load("signed_log1p")
    x = torch.tensor([-30, -0.5, 0.01, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(native, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(native, x, check_fwd_over_rev=True)
    torch.testing.assert_close(torch.func.grad(lambda x: native(x).sum())(x), 1 / (1 + x.abs()))


def test_backward_notices_a_changed_or_freed_input():
    native, x = kernels.load("signed_log1p"), torch.ones(3, requires_grad=True)
    once, late = native(x), native(x)
    torch.autograd.grad(once, x, x)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(once, x, x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(late, x, x)


@pytest.mark.parametrize("dtype", ["fp32", "fp64", "fp16", "bf16"])
def test_the_triton_kernels_compile_to_16_byte_accesses(dtype):
    triton = pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("the interpreter compiles nothing")
    from triton.backends.compiler import GPUTarget

    from benchmark.kernels import _triton

    for function in (_triton._forward_kernel, _triton._backward_kernel):
        signature = dict.fromkeys(function.arg_names, f"*{dtype}") | {"count": "i32", "block": "constexpr"}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature) - 1)}
        source = triton.compiler.ASTSource(function, signature, {"block": _triton._BLOCK}, aligned)
        ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
        width = "v2.b64" if dtype == "fp64" else "v4.b32"
        assert f"ld.global.{width}" in ptx and f"st.global.{width}" in ptx
