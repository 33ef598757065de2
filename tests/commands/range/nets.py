"""Models and backends for `range` and `minimize`."""

import os
import time

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.first(x).relu()
        y += x
        return self.second(y.sin()).tanh().cos()


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x.cos()


def net(batch=2):
    return Net(), (torch.randn(batch, 8),)


def branching():
    return Branching(), (torch.randn(4),)


def _has(graph, name):
    return any(str(node.target).startswith(f"aten.{name}.") for node in graph.graph.nodes)


def slow_sin(graph, examples):
    def run(*arguments):
        time.sleep(0.004)
        return graph.forward(*arguments)

    return run if _has(graph, "sin") else graph.forward


def slow_sin_crashing_cos(graph, examples):
    if _has(graph, "cos"):
        os.abort()
    return slow_sin(graph, examples)


def wrong_tanh(graph, examples):
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.tanh.default, torch.tanh):
            node.target = torch.ops.aten.sigmoid.default
    graph.recompile()
    return graph.forward


def layered():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), (torch.randn(2, 8),)
