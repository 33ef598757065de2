"""Other ways to store the weights of a model's linear layers.

The source of these functions is shown as the code to paste, so what is measured is what the user gets. They may
therefore use nothing but `torch` and each other. `Conv1D` is GPT-2's linear layer, whose weight is [in, out]. A layer
that is replaced gets a weight of its own, so an embedding that was tied to it keeps its values.
"""

from collections.abc import Callable

import torch


def align_weights(model: torch.nn.Module) -> None:
    for weight in model.parameters():
        if weight.data_ptr() % 64:  # as in a mapped safetensors file
            weight.data = weight.data.clone()


def transpose_weights(model: torch.nn.Module, class_name: str) -> None:
    for layer in model.modules():
        if type(layer).__name__ == class_name:
            weight = layer.get_parameter("weight")
            weight.data = weight.data.t().contiguous().t()


def replace_linears(model: torch.nn.Module, convert: "Callable[..., torch.nn.Module]") -> None:
    for parent in list(model.modules()):
        if isinstance(parent, torch.nn.TransformerEncoderLayer):
            continue  # it reads its layers' weights itself
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, convert(layer.weight.detach(), layer.bias))
            elif type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):
                setattr(parent, name, convert(layer.get_parameter("weight").detach().t().contiguous(), layer.bias))


class PackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight)
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class Bfloat16Linear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(weight.bfloat16())
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.nn.functional.linear(x.bfloat16(), self.weight).to(x.dtype)
        return y if self.bias is None else y + self.bias


class Int8WeightLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.padding = -weight.shape[1] % 32  # the kernel reads whole vectors
        weight = torch.nn.functional.pad(weight.float(), (0, self.padding))
        self.scale = torch.nn.Buffer((weight.abs().amax(1).clamp_min(1e-12) / 127).bfloat16())
        self.weight = torch.nn.Buffer((weight / self.scale[:, None]).round().clamp(-127, 127).char().contiguous())
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = torch.nn.functional.pad(x.reshape(-1, x.shape[-1]).bfloat16(), (0, self.padding)).contiguous()
        y = torch._weight_int8pack_mm(rows, self.weight, self.scale).to(x.dtype).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def int8_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
    scale = weight.abs().amax(1).clamp_min(1e-12).double() / 127
    quantized = torch.quantize_per_channel(weight, scale, torch.zeros(len(scale), dtype=torch.long), 0, torch.qint8)
    layer = torch.ao.nn.quantized.dynamic.Linear(1, 1)  # of the real size, it would pack a weight only to drop it
    layer.out_features, layer.in_features = weight.shape
    layer.set_weight_bias(quantized, None if bias is None else bias.detach())
    return layer


class SplitInt8Linear(torch.nn.Module):
    """Each input row goes in as two rows of 7 bits, the second for the first's rounding error."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        scale = weight.abs().amax(1).clamp_min(1e-12).double() / 127
        quantized = torch.quantize_per_channel(weight, scale, torch.zeros_like(scale).long(), 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(quantized, None)
        self.weight = None  # some models look at it, for the dtype to compute in
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scale = x.abs().amax(-1, keepdim=True).clamp_min_(1e-30).div_(63)
        scaled = x / scale
        coarse = scaled.round()
        both = torch.stack([coarse, scaled.sub_(coarse).mul_(126)])
        y = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(both, 1.0, 64, self.packed)
        y = y[0].add(y[1], alpha=1 / 126).mul_(scale)
        return y if self.bias is None else y + self.bias
