"""A small model to try an upgrade on.

opperf ab small_cnn.model --load examples/small_cnn.py --b python=/other/venv --budget 60
"""

import torch
from torch import nn


def model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    features = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.GELU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(*features, *head), (torch.randn(4, 3, 32, 32),)
