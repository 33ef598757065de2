"""The kernels of the study, with their references. Those at even places are for tuning, and the others held out."""

import ast
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

LOADER = """
import importlib

def reference(*args):
    return importlib.import_module("original").reference(*args)

def _lazy(name):
    return lambda *args: importlib.import_module(name).candidate(*args)

globals().update({{name: _lazy(name) for name in {names}}})
"""

# Liger's kernels overwrite saved tensors and given gradients by design, so they get copies, and second derivatives are
# refused. Otherwise `verify` would fail every mutant for that alone.
_GLUE = """

import torch.nn.functional as F

def reference({names}):
    return {reference}

def _copied(gradient):
    assert not torch.is_grad_enabled(), "no second derivative"
    return gradient.clone(memory_format=torch.contiguous_format)

def candidate({names}):
    {names}, = [one.clone(memory_format=torch.contiguous_format) for one in ({names},)]
    assert {requires}
    with torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach().clone(), lambda one: one.clone()):
        result = {candidate}
    if result.requires_grad:
        result.register_hook(_copied)
    return result
"""
_ROWS, _WEIGHT = "T([4, 64])", "T([64])"


@dataclass
class Kernel:
    name: str
    file: str  # in an installed package, or else among the tutorials
    mutated: tuple[str, ...]  # definitions at the file's top
    names: str
    reference: str
    candidate: str
    inputs: str
    draw: Callable[..., list]
    requires: str = "x.numel()"
    also: tuple[str, ...] | None = None  # further definitions that are kept; None keeps the whole file
    more: str = ""

    def source(self, tutorials: Path) -> str:
        package, _, rest = self.file.partition("/")
        path = Path(importlib.util.find_spec(package).origin).parent / rest if rest else tutorials / self.file
        tree = ast.parse(path.read_text())
        if self.also is None:
            return ast.unparse(tree)
        tree.body = [one for one in tree.body if getattr(one, "name", None) in (*self.mutated, *self.also)]
        start = "import torch, triton, triton.language as tl, torch.nn.functional as F\nDEVICE = torch.device('cpu')\n"
        return start + ast.unparse(tree)

    @property
    def has_backward(self) -> bool:
        return ".apply(" in self.candidate

    @property
    def glue(self) -> str:
        return "\n" + self.more + _GLUE.format(**vars(self))


def _one(new, rows, width):
    return [new(rows, width)]


def _two(new, rows, width):
    return [new(rows, width), new(rows, width)]


def _weighted(count):
    return lambda new, rows, width: [new(rows, width), *(new(width) for _ in range(count))]


def _liger(name, mutated, names, reference, candidate, inputs, draw, requires="x.numel()", more=""):
    file = f"liger_kernel/ops/{name}.py"
    return Kernel(
        f"liger_{name}", file, tuple(mutated.split()), names, reference, candidate, inputs, draw, requires, more=more
    )


def _timm(name, function, reference):
    mutated = f"{name}_fwd", f"{name}_bwd"
    file = "timm/layers/activations_me.py"
    return Kernel(f"timm_{name}", file, mutated, "x", reference, f"{function}.apply(x)", _ROWS, _one, also=(function,))


_SAME, _FITS = "x.numel() and x.shape == y.shape", "x.numel() and w.shape == x.shape[-1:]"
_ADD = """
def add(x, y):
    output = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, output, x.numel(), 1024)
    return output
"""
_SOFTMAX = """
def softmax(x):
    y, (rows, width) = torch.empty_like(x), x.shape
    softmax_kernel[(min(rows, 3),)](y, x, x.stride(0), y.stride(0), rows, width, triton.next_power_of_2(width), 2)
    return y
"""

KERNELS = [
    _liger(
        "rms_norm",
        "_rms_norm_forward_kernel _rms_norm_backward_kernel",
        "x, w",
        "F.rms_norm(x, w.shape, w, 1e-6)",
        "LigerRMSNormFunction.apply(x, w, 1e-6)",
        f"{_ROWS}, {_WEIGHT}",
        _weighted(1),
        _FITS,
    ),
    _liger(
        "layer_norm",
        "_layer_norm_forward_kernel _layer_norm_backward_kernel",
        "x, w, b",
        "F.layer_norm(x, w.shape, w, b, 1e-5)",
        "LigerLayerNormFunction.apply(x, w, b, 1e-5)",
        f"{_ROWS}, {_WEIGHT}, {_WEIGHT}",
        _weighted(2),
        _FITS,
    ),
    _liger(
        "swiglu",
        "silu _swiglu_forward_kernel _swiglu_backward_kernel",
        "x, y",
        "F.silu(x) * y",
        "LigerSiLUMulFunction.apply(x, y)",
        f"{_ROWS}, {_ROWS}",
        _two,
        _SAME,
    ),
    _liger(
        "geglu",
        "_geglu_tanh_forward_kernel _geglu_tanh_backward_kernel",
        "x, y",
        "F.gelu(x, approximate='tanh') * y",
        "LigerGELUMulFunction.apply(x, y)",
        f"{_ROWS}, {_ROWS}",
        _two,
        _SAME,
    ),
    _liger(
        "softmax",
        "_softmax_single_block_forward_kernel _softmax_single_block_backward_kernel",
        "x",
        "x.softmax(-1)",
        "LigerSoftmaxFunction.apply(x)",
        _ROWS,
        _one,
    ),
    _liger(
        "relu_squared",
        "_relu_squared_forward_kernel _relu_squared_backward_kernel",
        "x",
        "x.relu().square()",
        "LigerReLUSquaredFunction.apply(x)",
        _ROWS,
        _one,
    ),
    _liger(
        "cross_entropy",
        "liger_cross_entropy_kernel",
        "x, y",
        "F.cross_entropy(x, y)",
        "LigerCrossEntropyFunction.apply(x, y, None)[0]",
        f"{_ROWS}, T([4], i64, values=(0, 2))",
        lambda new, rows, width: [new(rows, width), (new(rows).abs() * 1e4).long() % width],
        "x.numel() and y.shape == x.shape[:1]",
    ),
    _liger(
        "dyt",
        "_dyt_fwd_kernel _dyt_bwd_kernel",
        "x, w, b, a",
        "w * (a * x).tanh() + b",
        "LigerDyTFunction.apply(x, a, w, b)",
        f"{_ROWS}, {_WEIGHT}, {_WEIGHT}, T([1])",
        lambda new, rows, width: [*_weighted(2)(new, rows, width), new(1)],
        f"{_FITS} == b.shape",
        "infer_device, get_npu_core_count = lambda: 'npu', lambda: 3  # it knows no count of cores for a CPU",
    ),
    Kernel(
        "tutorial_add",
        "01-vector-add.py",
        ("add_kernel",),
        "x, y",
        "x + y",
        "add(x, y)",
        f"{_ROWS}, {_ROWS}",
        _two,
        _SAME,
        (),
        _ADD,
    ),
    Kernel(
        "tutorial_softmax",
        "02-fused-softmax.py",
        ("softmax_kernel",),
        "x",
        "x.softmax(-1)",
        "softmax(x)",
        _ROWS,
        _one,
        also=(),
        more=_SOFTMAX,
    ),
    Kernel(
        "tutorial_dropout",
        "04-low-memory-dropout.py",
        ("_dropout", "dropout"),
        "x, y",
        "torch.where(y > 0, x / 0.75, 0)",
        "dropout(x, (y > 0).int(), 0.25)",
        f"{_ROWS}, {_ROWS}",
        _two,
        _SAME,
        (),
    ),
    Kernel(
        "tutorial_layer_norm",
        "05-layer-norm.py",
        ("_layer_norm_fwd_fused", "_layer_norm_bwd_dx_fused", "_layer_norm_bwd_dwdb"),
        "x, w, b",
        "F.layer_norm(x, w.shape, w, b, 1e-5)",
        "LayerNorm.apply(x, w.shape, w, b, 1e-5)",
        f"{_ROWS}, {_WEIGHT}, {_WEIGHT}",
        _weighted(2),
        _FITS,
        ("LayerNorm",),
    ),
    _timm("swish", "SwishAutoFn", "F.silu(x)"),
    _timm("mish", "MishAutoFn", "F.mish(x)"),
    _timm("hard_swish", "HardSwishAutoFn", "F.hardswish(x)"),
    Kernel(
        "bloom_gelu",
        "transformers/models/bloom/modeling_bloom.py",
        ("bloom_gelu_forward", "bloom_gelu_back"),
        "x",
        "F.gelu(x, approximate='tanh')",
        "GeLUFunction.apply(x)",
        _ROWS,
        _one,
        also=("GeLUFunction",),
    ),
]
