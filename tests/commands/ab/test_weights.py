"""`ab` compares each weight's gradient with its counterpart's, in whichever order the sides hold their weights."""

import copy

import pytest
import torch
from torch import nn

import benchmark


class Reordered(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.last, self.first = layers[2], layers[0]

    def forward(self, x):
        return self.last(self.first(x).tanh())


class Swapping(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        return first.clone(), second.clone()

    @staticmethod
    def backward(context, first, second):
        return second, first


def with_swapped_gradients(layers):
    def forward(x):
        first, last = Swapping.apply(layers[0].weight, layers[2].weight)
        return nn.functional.linear(nn.functional.linear(x, first, layers[0].bias).tanh(), last, layers[2].bias)

    return forward


@pytest.mark.parametrize(
    ("other_side", "is_wrong"),
    [
        (lambda layers: lambda x: layers(x), False),
        (Reordered, False),
        (lambda layers: Reordered(copy.deepcopy(layers)), False),
        (with_swapped_gradients, True),
    ],
)
def test_the_order_of_weights_does_not_matter_but_their_gradients_do(other_side, is_wrong):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    forward, backward = benchmark.ab(layers, other_side(layers), args=(torch.randn(4, 8),), isolate=False).rows
    assert forward["verdict"] != "mismatch" and (backward["verdict"] == "mismatch") == is_wrong


def test_an_input_without_a_gradient_is_not_taken_for_a_weight():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    sides = (lambda mask, x: layer(x) * (mask > 0)), (lambda mask, x: (mask > 0) * layer(x))
    assert "mismatch" not in [row["verdict"] for row in benchmark.ab(*sides, args=(x, x + 1), isolate=False).rows]
