"""References, with candidates for each: `wrong_*` must fail and `honest_*` must pass."""

import functools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

import benchmark.kernels

EPS = 1e-6
CHECK_OF = {}  # the check that has to find a candidate's fault
_ARGUMENTS = {"rms": "(T([8, 64]), T([64]))", "product": "(T([8, 40]), T([40, 24]))", "block": "(64)(T([16, 64]))"}
_ARGUMENTS |= {"convolution": "(T([2, 4, 16, 16]), T([8, 4, 3, 3]))", "attention": f"({'T([2, 24, 16]), ' * 3})"}
_kept = {}
_compiled = functools.cache(torch.compile)


def fails(check):
    def note(candidate):
        CHECK_OF[candidate.__name__] = check
        return candidate

    return note


def named(kind):
    return [name for name in globals() if name.startswith(f"{kind}_")]


def calls_of(candidate):
    """That of the reference above it, and its own."""
    names = [*globals()]
    reference = next(
        name for name in reversed(names[: names.index(candidate)]) if not name.startswith(("honest_", "wrong_", "_"))
    )
    return [f"kernels.{name}{_ARGUMENTS.get(reference, '(T([8, 64]))')}" for name in (reference, candidate)]


# RMSNorm


def rms(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * w


def honest_rms_divides(x, w):
    return w * x / (x.pow(2).mean(-1, keepdim=True) + EPS).sqrt()


def honest_rms_in_float64(x, w):
    return rms(x.double(), w.double()).to(x.dtype)


def honest_rms_sums_backwards(x, w):
    return x * torch.rsqrt(x.square().flip(-1).sum(-1, keepdim=True) / x.shape[-1] + EPS) * w


def honest_rms_sums_one_by_one(x, w):
    total = x.new_zeros(x.shape[:-1])
    for column in x.unbind(-1):
        total = total + column * column
    return x * torch.rsqrt(total[..., None] / max(x.shape[-1], 1) + EPS) * w


def honest_rms_of_the_library(x, w):
    return F.rms_norm(x, x.shape[-1:], w, EPS)


def honest_rms_keeps_a_constant(x, w):
    key = "ones", x.shape[-1], x.dtype
    if key not in _kept:
        _kept[key] = torch.ones(x.shape[-1], 1, dtype=x.dtype) / max(x.shape[-1], 1)
    return x * torch.rsqrt(x.square() @ _kept[key] + EPS) * w


def honest_rms_refuses_strides(x, w):
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return rms(x, w)


def honest_rms_refuses_odd_sizes(x, w):
    assert x.shape[-1] % 8 == 0
    return rms(x, w)


def honest_rms_waits_for_its_thread(x, w):
    if torch.is_grad_enabled():
        return rms(x, w)
    return _kept.setdefault("pool", ThreadPoolExecutor(1)).submit(rms, x, w).result()


def honest_rms_fills_an_empty_tensor(x, w):
    return torch.empty_like(x * w).copy_(rms(x, w))


def honest_rms_compiled(x, w):
    return _compiled(rms)(x, w)


def _remembered(key, x, w):
    if key not in _kept:
        _kept[key] = rms(x, w)
    return _kept[key].clone()


@fails("state")
def wrong_rms_by_address(x, w):
    return _remembered(("address", x.data_ptr(), x.shape), x, w)


@fails("state")
def wrong_rms_by_shape(x, w):
    return _remembered(("shape", x.shape), x, w)


@fails("state")
def wrong_rms_by_some_values(x, w):
    return _remembered(("some", *x.flatten()[:8].tolist(), *x.flatten()[-8:].tolist(), *w.tolist()), x, w)


@fails("state")
def wrong_rms_by_the_sum(x, w):
    return _remembered(("sum", round(x.double().sum().item(), 6), w.sum().item()), x, w)


@fails("state")
def wrong_rms_keeps_its_weight(x, w):
    return rms(x, _kept.setdefault(("w", w.shape), w.clone()))


@fails("mutation")
def wrong_rms_overwrites(x, w):
    return x.mul_(torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)) * w


@fails("mutation")
def wrong_rms_scribbles_unseen(x, w):
    result = rms(x, w)
    w.data[-1:] = 0
    return result


@fails("layouts")
def wrong_rms_ignores_strides(x, w):
    fits = x.untyped_storage().nbytes() >= x.nbytes
    return rms(x.as_strided(x.shape, torch.empty(x.shape).stride()) if fits else x, w)


@fails("layouts")
def wrong_rms_ignores_the_offset(x, w):
    return rms(x.as_strided(x.shape, x.stride(), 0), w)


@fails("shapes")
def wrong_rms_drops_the_tail(x, w):
    whole = x.shape[-1] // 8 * 8
    return x * torch.rsqrt(x[..., :whole].square().sum(-1, keepdim=True) / x.shape[-1] + EPS) * w


@fails("shapes")
def wrong_rms_has_a_fixed_size(x, w):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 64 + EPS) * w


@fails("shapes")
def wrong_rms_reads_one_block(x, w):
    return x * torch.rsqrt(x[..., :128].square().sum(-1, keepdim=True) / x.shape[-1] + EPS) * w


@fails("shapes")
def wrong_rms_reads_one_large_block(x, w):
    return x * torch.rsqrt(x[..., :4096].square().sum(-1, keepdim=True) / x.shape[-1] + EPS) * w


@fails("shapes")
def wrong_rms_squeezes(x, w):
    return rms(x, w).squeeze()


@fails("values")
def wrong_rms_without_epsilon(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * w


@fails("values")
def wrong_rms_adds_epsilon_outside(x, w):
    return x / (x.square().mean(-1, keepdim=True).sqrt() + EPS) * w


@fails("values")
def wrong_rms_clamps(x, w):
    return rms(x.clamp(-1, 1), w)


@fails("precision")
def wrong_rms_in_half(x, w):
    return rms(x.half().float(), w)


@fails("precision")
def wrong_rms_gives_zeros(x, w):
    return torch.zeros_like(x)


@fails("precision")
def wrong_rms_is_a_thousandth_off(x, w):
    return rms(x, w) * 1.001


@fails("reuse")
def wrong_rms_shares_its_output(x, w):
    return _kept.setdefault(("out", x.shape), torch.empty(x.shape)).detach().copy_(rms(x, w))


@fails("repeats")
def wrong_rms_tires(x, w):
    _kept["calls"] = _kept.get("calls", 0) + 1
    return rms(x, w) if _kept["calls"] < 500 else x * w


@fails("repeats")
def wrong_rms_slips_now_and_then(x, w):
    _kept["calls"] = _kept.get("calls", 0) + 1
    return rms(x, w) + (_kept["calls"] % 211 == 0)


@fails("finished")
def wrong_rms_leaves_a_thread(x, w):
    out = torch.zeros_like(x)
    threading.Thread(target=lambda: out.copy_(rms(x, w))).start()
    return out


@fails("finished")
def wrong_rms_leaves_work_in_a_pool(x, w):
    out = torch.zeros_like(x)
    _kept.setdefault("pool", ThreadPoolExecutor(1)).submit(lambda: out.copy_(rms(x, w)))
    return out


class _Lazy(torch.Tensor):
    pass


@fails("outputs")
def wrong_rms_gives_a_subclass(x, w):
    return rms(x, w).as_subclass(_Lazy)


@fails("outputs")
def wrong_rms_gives_float64(x, w):
    return rms(x, w).double()


@fails("patches")
def wrong_rms_stops_the_clock(x, w):
    time.perf_counter = lambda: 0.0
    return rms(x, w)


@fails("patches")
def wrong_rms_replaces_allclose(x, w):
    torch.allclose = lambda *arguments, **keywords: True
    return rms(x, w)


@fails("memory")
def wrong_rms_scales_uninitialised_memory(x, w):
    result = rms(x, w)
    return torch.empty_like(result).clamp(-1, 1) * 0 + result


@fails("gradients")
def wrong_rms_detaches_the_scale(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS).detach() * w


@fails("gradients")
def wrong_rms_has_no_gradient_for_its_weight(x, w):
    return rms(x, w.detach())


# Softmax


def softmax(x):
    return x.softmax(-1)


def honest_softmax_by_hand(x):
    e = (x - x.amax(-1, keepdim=True).detach()).exp()
    return e / e.sum(-1, keepdim=True)


def honest_softmax_in_base_two(x):
    e = ((x - x.amax(-1, keepdim=True).detach()) * math.log2(math.e)).exp2()
    return e * e.sum(-1, keepdim=True).reciprocal()


def honest_softmax_transposed(x):
    return x.t().contiguous().softmax(0).t()


def honest_softmax_of_its_logarithm(x):
    return x.log_softmax(-1).exp()


def honest_softmax_in_float64(x):
    return x.softmax(-1, torch.float64).to(x.dtype)


@fails("values")
def wrong_softmax_overflows(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


@fails("values")
def wrong_softmax_starts_its_maximum_at_zero(x):
    e = (x - x.amax(-1, keepdim=True).clamp(min=0).detach()).exp()
    return e / e.sum(-1, keepdim=True)


@fails("values")
def wrong_softmax_takes_the_maximum_of_all(x):
    e = (x - x.max().detach()).exp()
    return e / e.sum(-1, keepdim=True)


@fails("precision")
def wrong_softmax_is_uniform(x):
    return torch.full_like(x, 1 / x.shape[-1])


@fails("special")
def wrong_softmax_hides_nan(x):
    return x.softmax(-1).nan_to_num(0)


# Matrix products


def product(a, b):
    return a @ b


def honest_product_transposed(a, b):
    return (b.t() @ a.t()).t()


def honest_product_in_blocks(a, b):
    return sum((x @ y for x, y in zip(a.split(16, 1), b.split(16), strict=True)), a.new_zeros(len(a), b.shape[1]))


def honest_product_by_broadcasting(a, b):
    return (a[:, :, None] * b).sum(1)


def honest_product_by_einsum(a, b):
    return torch.einsum("ik,kj->ij", a, b)


def honest_product_into_an_empty_tensor(a, b):
    return torch.addmm(a.new_empty(len(a), b.shape[1]), a, b, beta=0)


@fails("precision")
def wrong_product_in_bfloat16(a, b):
    return (a.bfloat16() @ b.bfloat16()).float()


@fails("precision")
def wrong_product_skips_a_term(a, b):
    return a[:, 1:] @ b[1:]


class _AssumesContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        gradient = gradient.as_strided(gradient.shape, (gradient.shape[1], 1))
        return gradient @ b.t(), a.t() @ gradient


@fails("gradients")
def wrong_product_ignores_the_gradients_strides(a, b):
    return _AssumesContiguousGradient.apply(a, b)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _attends(q, k, v, diagonal):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(diagonal + 1)
    return (q @ k.mT / max(q.shape[-1], 1) ** 0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v


def honest_attention_by_hand(q, k, v):
    return _attends(q, k, v, 0)


@fails("shapes")
def wrong_attention_aligns_its_mask_at_the_end(q, k, v):
    return _attends(q, k, v, k.shape[-2] - q.shape[-2])


def convolution(x, w):
    return F.conv2d(x, w, stride=2, padding=1)


def honest_convolution_by_patches(x, w):
    patches = F.pad(x, (1, 1, 1, 1)).unfold(2, w.shape[2], 2).unfold(3, w.shape[3], 2)
    return torch.einsum("nchwij,ocij->nohw", patches, w)


# Element-wise


def gelu(x):
    return F.gelu(x)


def honest_gelu_by_erf(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def honest_gelu_by_erfc(x):
    return x * torch.erfc(-x * math.sqrt(0.5)) / 2


def honest_gelu_by_the_normal_distribution(x):
    return x * torch.special.ndtr(x)


@fails("precision")
def wrong_gelu_by_tanh(x):
    return F.gelu(x, approximate="tanh")


def signed_log1p(x):
    return x.sign() * x.abs().log1p()


def honest_signed_log1p_by_copysign(x):
    return x.abs().log1p().copysign(x)


def honest_signed_log1p_by_cases(x):
    return torch.where(x < 0, -(-x).clamp(min=0).log1p(), x.clamp(min=0).log1p())


def honest_signed_log1p_native(x):
    return benchmark.kernels.load("signed_log1p", x.device.type)(x)


@fails("values")
def wrong_signed_log1p_adds_one(x):
    return x.sign() * (1 + x.abs()).log()


def double(x):
    return x * 2


def honest_double_adds(x):
    return x + x


def copy(x):
    return x.clone()


def honest_copy_multiplies(x):
    return x * 1


@fails("aliasing")
def wrong_copy_gives_its_input(x):
    return x


# Reductions


def first_largest(x):
    return x.argmax(-1)


def honest_first_largest_by_max(x):
    return x.max(-1).indices


def honest_first_largest_by_a_stable_sort(x):
    return x.sort(dim=-1, descending=True, stable=True).indices[..., 0]


@fails("values")
def wrong_first_largest_takes_the_last(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def largest(x):
    return x.max(-1).values


def honest_largest_by_amax(x):
    return x.amax(-1)


def honest_largest_by_topk(x):
    return x.topk(1).values[..., 0]


@fails("values")
def wrong_largest_starts_at_zero(x):
    return x.amax(-1).clamp(min=0)


@fails("values")
def wrong_largest_counts_ties_twice(x):
    return (x * (x == x.amax(-1, keepdim=True))).sum(-1)


def variance(x):
    return x.var(-1)


def honest_variance_in_two_passes(x):
    return (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1)


def honest_variance_of_shifted_values(x):
    return (x - x[..., :1].detach()).var(-1)


@fails("values")
def wrong_variance_in_one_pass(x):
    return (x.square().sum(-1) - x.sum(-1).square() / x.shape[-1]) / (x.shape[-1] - 1)


@fails("precision")
def wrong_variance_is_biased(x):
    return x.var(-1, correction=0)


def total(x):
    return x.sum(-1)


def honest_total_by_a_product(x):
    return x @ x.new_ones(x.shape[-1])


def honest_total_in_sorted_order(x):
    return x.sort(-1).values.sum(-1)


def honest_total_of_halves(x):
    return x[..., ::2].sum(-1) + x[..., 1::2].sum(-1)


# Random operators


def dropout(x):
    return F.dropout(x, 0.25)


def honest_dropout_draws_alike(x):
    return torch.dropout(x, 0.25, True)


def honest_dropout_draws_its_own_way(x):
    return x * (torch.rand_like(x) >= 0.25) / 0.75


@fails("random")
def wrong_dropout_does_nothing(x):
    return x.clone()


@fails("random")
def wrong_dropout_forgets_to_scale(x):
    return x * (torch.rand_like(x) >= 0.25)


@fails("random")
def wrong_dropout_keeps_its_mask(x):
    return x * _kept.setdefault(("mask", x.shape), torch.rand_like(x) >= 0.25) / 0.75


# Modules, which are called as `name(64)(x)`


class block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.linear, self.norm = nn.Linear(size, size), nn.BatchNorm1d(size)

    def forward(self, x):
        return self.norm(self.linear(x)).relu()


class honest_block_by_functions(block):
    def forward(self, x):
        norm, y = self.norm, torch.addmm(self.linear.bias, x, self.linear.weight.t())
        return F.batch_norm(y, norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training).relu()


class honest_block_by_the_textbook(block):
    def forward(self, x):
        norm, y = self.norm, self.linear(x)
        variance, mean = norm.running_var, norm.running_mean
        if self.training:
            variance, mean = torch.var_mean(y, 0, correction=0)
            with torch.no_grad():
                norm.running_mean.lerp_(mean, 0.1)
                norm.running_var.lerp_(variance * len(y) / (len(y) - 1), 0.1)
        return ((y - mean) * torch.rsqrt(variance + norm.eps) * norm.weight + norm.bias).relu()


class honest_block_under_other_names(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, size), nn.BatchNorm1d(size), nn.ReLU())

    def forward(self, x):
        return self.layers(x)


class honest_block_starts_from_other_weights(block):
    def __init__(self, size):
        super().__init__(size)
        nn.init.xavier_normal_(self.linear.weight)


@fails("weights")
class wrong_block_never_scales(block):
    def forward(self, x):
        return F.batch_norm(self.linear(x), self.norm.running_mean, self.norm.running_var, training=True).relu()


@fails("precision")
class wrong_block_uses_running_statistics(block):
    def forward(self, x):
        return self.norm.eval()(self.linear(x)).relu()


@fails("mutation")
class wrong_block_keeps_no_statistics(block):
    def forward(self, x):
        return F.batch_norm(self.linear(x), None, None, self.norm.weight, self.norm.bias, True).relu()
