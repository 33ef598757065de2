"""One step of each of torch's optimizers.

Parameters and gradients are lists of tensors, or one tensor each whose first dimension counts them. Keywords go to the
optimizer, so `foreach` and `fused` choose its form. Parameters are restored between calls and the optimizer's state is
not: under a constant gradient it settles, and neither vanishes nor overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.base.vocabulary import Agreement
from benchmark.calls.tensor_spec import T, storage_bytes
from benchmark.calls.tree import Call, tensors_of
from benchmark.nd_operations._declaring import argument, domain_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Shape, Sizes, sized
from benchmark.rules.rule import Cases, Category, args

Tensors = Tensor | Sequence[Tensor]
Step = Callable[[], Any]

# The second moment of a smaller gradient would start as a denormal in float16.
_GRADIENTS = (0.5, 1)
_QUICK = (2, 16, 16)
_MANY = (32, 32, 32)  # bound by the overhead of each tensor
_FEW = (2, 384, 384)  # bound by arithmetic
_LARGE = (128, 1024, 1024)  # as many parameters as a small language model
_PROBE_ELEMENTS = 256  # several vector registers

_LOOP = {"foreach": False}
_UNFUSED = (_LOOP, {"foreach": True})
_FUSED = (*_UNFUSED, {"fused": True})

# A step's result depends on how many came before it, so two sides can agree only in shape.
_optimizer = Category(
    "optimizer", setup=True, backward=False, agreement=Agreement.SHAPE, domain=domain_of(1, "gradients", _GRADIENTS)
)


def _separate(tensors: Tensors) -> list[Tensor]:
    """Return the tensors of a list, or the slices of one tensor along its first dimension, as leaves."""
    return [tensor.detach() for tensor in tensors]


def _after_first_step(optimizer: torch.optim.Optimizer) -> Step:
    """Take the first step, which allocates the optimizer's state, and return the function for the next."""
    optimizer.step()  # the first allocates the state
    return optimizer.step


def _require_working_fused(kind: str, like: Tensor) -> None:
    """Raise `Unsupported` if the fused optimizer does not update parameters of the dtype of `like`.

    On a CPU, torch 2.13's fused SGD updates only the last few elements of a 16-bit parameter.
    """
    probe = like.new_zeros(_PROBE_ELEMENTS)
    probe.grad = torch.ones_like(probe)
    getattr(torch.optim, kind)([probe], fused=True).step()
    if not probe.all():
        dtype = str(like.dtype).removeprefix("torch.")
        raise Unsupported(f"the fused {kind} of torch {torch.__version__} leaves {dtype} parameters unchanged here")


def _stepper(kind: str) -> Callable[..., Step]:
    """Return the set-up function for the class of `torch.optim` that `kind` names."""

    def setup(parameters: Tensors, gradients: Tensors, **options: Any) -> Step:
        weights = _separate(parameters)
        for weight, gradient in zip(weights, _separate(gradients), strict=True):
            weight.grad = gradient
        if options.get("fused"):
            _require_working_fused(kind, weights[0])
            torch.autograd.graph.increment_version(weights)  # fused kernels do not, and their writes must be noticed
        return _after_first_step(getattr(torch.optim, kind)(weights, **options))

    return setup


def _adam_bytes(call: Call) -> int:
    """Return the size of Adam's two moments, and of the copy from which the parameters are restored."""
    return 3 * sum(map(storage_bytes, tensors_of(call))) // 2  # half of the inputs are gradients


def _steps(forms: Sequence[dict[str, bool]], default: Sequence[Shape], **options: Any) -> Cases:
    """Return cases for each shape and each of `forms`, the keywords that choose an optimizer's implementation."""

    def calls(*shapes: Shape) -> list[Call]:
        return [args(T(shape), T(shape), **form, **options) for shape in shapes for form in forms]

    return Cases(calls(_QUICK)[:1], calls(*default), calls(_LARGE))


_optimizer.op(
    "sgd_step",
    _steps(_FUSED, [_MANY, _FEW], momentum=0.9).plus(args(T(_FEW), T(_FEW), foreach=False)),
    function=_stepper("SGD"),
)
for _kind in ("Adam", "AdamW"):
    _optimizer.op(f"{_kind.lower()}_step", _steps(_FUSED, [_MANY, _FEW]), function=_stepper(_kind), memory=_adam_bytes)
_optimizer.op("adagrad_step", _steps(_FUSED, [_FEW]), function=_stepper("Adagrad"))
for _kind in ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"):
    _optimizer.op(f"{_kind.lower()}_step", _steps(_UNFUSED, [(8, 128, 128)]), function=_stepper(_kind))
# It multiplies matrices in bfloat16, which most CPUs do slowly.
_optimizer.op("muon_step", _steps([{}], [_QUICK, (1, 64, 64)]), function=_stepper("Muon"))


def _sparse_update(shape: Shape) -> Call:
    """Return a case of `sparse_adam_step`, from (rows of the table, width, rows that have a gradient)."""
    rows, width, touched = shape
    return args(T([rows, width]), T([touched, width]), T([touched], "i64"))


@_optimizer.composite(
    sized(_sparse_update, Sizes((64, 16, 8), ((64, 16, 8), (8192, 64, 512)), ((2**20, 128, 65536),))),
    domain=lambda call: (
        domain_of(1, "gradients", _GRADIENTS) | domain_of(2, "rows", (0, argument(call, 0, "table").shape[0]))
    ),
)
def sparse_adam_step(table: Tensor, gradients: Tensor, rows: Tensor, **options: Any) -> Step:
    """Set up a step of SparseAdam. `gradients` are those of the table's `rows`, as a sparse embedding gives them."""
    weight = table.detach()
    weight.grad = torch.sparse_coo_tensor(rows.unsqueeze(0), gradients, table.shape, check_invariants=True)
    return _after_first_step(torch.optim.SparseAdam([weight], **options))


@_optimizer.composite(
    sized(lambda shape: args(T(shape), T(shape), max_iter=4), Sizes(_QUICK, (_QUICK, (8, 128, 128)), (_LARGE,))),
    domain=domain_of(1, "curvatures", _GRADIENTS),
)
def lbfgs_step(parameters: Tensors, curvatures: Tensors, **options: Any) -> Step:
    """Set up a step of L-BFGS on a quadratic, whose evaluation is timed too.

    Each step starts without history, as the first does.
    """
    weights, scales = _separate(parameters), _separate(curvatures)
    optimizer = torch.optim.LBFGS(weights, **{"tolerance_grad": 0, "tolerance_change": 0, **options})

    def loss() -> Any:
        terms = []
        for weight, scale in zip(weights, scales, strict=True):
            weight.grad = gradient = weight * scale
            terms.append((weight * gradient).sum().real)
        return sum(terms) / 2

    def step() -> None:
        optimizer.state.clear()
        optimizer.step(loss)

    return step


run_optimizer_operators_benchmarks = category_runner("optimizer")
