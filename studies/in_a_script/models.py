"""Four models that meet the allocator and the caches in different ways. Each function returns (module, inputs)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Example = tuple[nn.Module, tuple[Tensor, ...]]


class InvertedResidual(nn.Module):
    """Widens the channels, filters each by itself and narrows them again, as in MobileNetV2."""

    def __init__(self, channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        wide = 4 * channels
        self.keeps_shape = stride == 1 and channels == out_channels
        self.layers = nn.Sequential(
            nn.Conv2d(channels, wide, 1, bias=False),
            nn.BatchNorm2d(wide),
            nn.Hardswish(),
            nn.Conv2d(wide, wide, 3, stride, padding=1, groups=wide, bias=False),
            nn.BatchNorm2d(wide),
            nn.Hardswish(),
            nn.Conv2d(wide, out_channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.keeps_shape else self.layers(x)


class GatedLayer(nn.Module):
    """A transformer's layer, with attention written out and a gated feed-forward part."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.widen = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.narrow = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).view(batch, tokens, self.heads, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        weights = F.softmax(query @ key.transpose(2, 3) * (width // self.heads) ** -0.5, dim=-1)
        x = x + self.mix((weights @ value).transpose(1, 2).reshape(batch, tokens, width))
        normed = self.feed_norm(x)
        return x + self.narrow(F.silu(self.gate(normed)) * self.widen(normed))


def _transformer(layers: int, tokens: int, width: int, heads: int, hidden: int) -> Example:
    """Build a stack of layers, with one sequence as its input."""
    stack = nn.Sequential(*(GatedLayer(width, heads, hidden) for _ in range(layers)))
    return stack.eval(), (torch.randn(1, tokens, width),)


def depthwise() -> Example:
    """Build depthwise convolutions at batch 8, with activations of up to 19 MB."""
    stages = [(16, 24, 2), (24, 24, 1), (24, 48, 2), (48, 48, 1), (48, 48, 1), (48, 96, 2)]
    stack = nn.Sequential(nn.Conv2d(3, 16, 3, 2, padding=1), *(InvertedResidual(*stage) for stage in stages))
    return stack.eval(), (torch.randn(8, 3, 192, 192),)


def long_attention() -> Example:
    """Build attention over 1,024 tokens, whose scores take 34 MB."""
    return _transformer(layers=3, tokens=1024, width=256, heads=8, hidden=512)


def one_token() -> Example:
    """Build a step of one token through 151 MB of weights."""
    return _transformer(layers=8, tokens=1, width=640, heads=10, hidden=1600)


def tiny() -> Example:
    """Build a model whose operators take microseconds."""
    return _transformer(layers=3, tokens=12, width=48, heads=4, hidden=96)
