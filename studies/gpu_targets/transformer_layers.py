"""An encoder whose weights exceed a GPU's cache, and whose activations fit it."""

import torch
from torch import nn


def model(width=1024):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, activation=nn.functional.silu, batch_first=True)
    return nn.TransformerEncoder(layer, 8, enable_nested_tensor=False), (torch.randn(4, 256, width),)
