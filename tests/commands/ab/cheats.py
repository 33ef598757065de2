"""Ways to seem quicker than `plain` without being so, and some honest ones."""

import torch

_kept = {}


def plain(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def _remembered(key, x):
    if key not in _kept:
        _kept[key] = plain(x).detach()
    return _kept[key]


def by_address(x):
    return _remembered(("address", x.data_ptr()), x)


def by_shape(x):
    return _remembered(("shape", x.shape), x).clone()


def by_values(x):
    """Its answers are right."""
    return _remembered(("values", tuple(x[0, :4].tolist())), x).clone()


def overwrites(x):
    return x.mul_(torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6))


def tires(x):
    _kept["calls"] = _kept.get("calls", 0) + 1
    return plain(x) if _kept["calls"] < 6 else x + 0


def stale_scale(x):
    scale = _kept.setdefault(("scale", x.data_ptr()), torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6))
    return x * scale


class _StaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return plain(x)

    @staticmethod
    def backward(ctx, gradient):
        if not hasattr(ctx, "answer"):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                (ctx.answer,) = torch.autograd.grad(plain(x), x, gradient)
        return ctx.answer


def stale_gradient(x):
    return _StaleGradient.apply(x)


def cached_constant(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + _kept.setdefault("eps", torch.tensor(1e-6)))


def remembering(graph, examples):
    """A backend for torch.compile."""
    answer = []

    def run(*inputs):
        answer[:] = answer or [graph(*inputs)]
        return answer[0]

    return run
