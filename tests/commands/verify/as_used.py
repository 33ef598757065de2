"""Candidates that are wrong only as training, a deployment or another size uses them."""

import torch
from torch import nn

IS_BROKEN = False


def cube(x):
    return x**3


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, fault):
        context.fault, context.slope = fault, 3 * x * x
        context.save_for_backward(x)
        _Cube.workspace = context.slope
        return x**3 + (fault == "output" and x.requires_grad)

    @staticmethod
    def backward(context, above):
        (x,), fault = context.saved_tensors, context.fault
        below = above * {"workspace": _Cube.workspace, "second": 3 * x * x.detach()}.get(fault, 3 * x * x)
        if fault == "twice":
            below = above * context.slope
            context.slope.data.zero_()
        if fault in ("input", "gradient") and (written := x if fault == "input" else above).is_contiguous():
            written.data.zero_()
        return below.detach() if fault == "kernel" else below, None


def cube_with(x, fault):
    return _Cube.apply(x, fault)


def switched(x):
    return x**3 + IS_BROKEN


def halves_away(x):
    return x.sign() * (x.double().abs() + 0.5).floor().to(x.dtype)


def pads_with_zeros(x):
    return nn.functional.pad(x, (0, -x.shape[1] % 16)).amin(1)


def long_rows(x):
    return x.softmax(-1) if x.shape[-1] < 20_000 else x.exp() / x.exp().sum(-1, True)


def counts_ignored(x, target):
    return nn.functional.cross_entropy(x, target, reduction="sum") / len(target)


def flushes(x):
    torch.set_flush_denormal(True)
    return x**3


def refuses(x):
    assert x.shape == (8, 16) and x.is_contiguous() and x.abs().max() <= 1
    return x**3


class Layer(nn.Linear):
    def __init__(self, fault=None):
        super().__init__(16, 16)
        self.fault, self.packed = fault, None

    def forward(self, x):
        if self.fault == "stale" and not torch.is_grad_enabled():
            self.packed = self.weight.clone() if self.packed is None else self.packed
            return x @ self.packed.T + self.bias
        return super().forward(x) + (self.fault == "eval" and not self.training)


def normalised(norm="kept"):
    """A linear layer and a fresh BatchNorm, which may be "deleted" or "folded"."""
    layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).eval()
    if norm == "folded":
        return nn.utils.fuse_linear_bn_eval(*layers)
    return layers[:1] if norm == "deleted" else layers


# Models


class _Negated(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, above):
        return -above


class Odd(nn.Tanh):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return _Negated.apply(x.tanh()) if self.fault == "backward" else x.tanh() * 1.001


def model():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*blocks), (torch.randn(4, 16),)


def _with(fault):
    module, args = model()
    module[1][2] = Odd(fault)
    return module, args


def wrong_forward():
    return _with("forward")


def wrong_backward():
    return _with("backward")


def rescaled_and_wrong():
    """Its first block shares out the same work differently."""
    module, args = _with("forward")
    module[0][0].register_forward_hook(lambda _, args, result: result + 1)
    return module, args


def spoils_layer_norm(graph, examples):
    for node in [node for node in graph.graph.nodes if "layer_norm" in str(node.target)]:
        node.args = (*node.args[:4], 0.1)
    graph.recompile()
    return graph.forward


class WithoutEpsilon(nn.BatchNorm1d):
    def forward(self, x):
        self.eps = 1e-5 if self.training else 1e-12
        return super().forward(x)
