"""Valid values for the arguments of aten operators that need them: indices, targets and statistics.

A log or a trace records an input's shape and not its values. Random ones would be out of range for, say, the index of
`aten.gather`, so the table here derives a range from the call's other arguments.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, Named
from benchmark.rules.domains import PROBABILITY, SCALES, group_ends

Domains = dict[int | str, Values]

_POSITIVE = (0.5, 1.5)  # for variances, divisors and the arguments of roots and logarithms
_POOL_BACKWARD = "grad_output self kernel_size stride padding dilation ceil_mode indices"


class _Arguments:
    """A call's arguments by the names of the operator's parameters."""

    def __init__(self, call: Call, names: list[str]) -> None:
        self.keys: dict[str, int | str] = {name: name for name in call.kwargs}
        self.keys |= {name: place for place, name in enumerate(names[: len(call.args)])}
        self.values = dict(call.arguments())

    def __getitem__(self, name: str) -> Any:
        return _without_name(self.values[self.keys[name]])

    def size(self, tensor: str, dim: int) -> int:
        """Return the size of one dimension of the argument named `tensor`. A scalar counts as having one element."""
        shape = self[tensor].shape
        return shape[dim] if shape else 1


def _without_name(value: Any) -> Any:
    return value.value if isinstance(value, Named) else value


def _below(bound: int) -> Values:
    """Return the range of the indices below `bound`, which is never empty."""
    return 0, max(int(bound), 1)


def _class_targets(args: _Arguments) -> Values:
    """Return the range of a loss's target: probabilities if it is floating, else the numbers of the classes."""
    if dtype_of(args["target"].dtype or "f32").kind == "float":
        return 0, 1
    return _below(args.size("self", min(1, len(args["self"].shape) - 1)))


def _pooling_indices(rank: int) -> Callable[[_Arguments], Values]:
    """Return the domain of pooling's indices, which count through the last `rank` dimensions of its input."""
    return lambda args: _below(math.prod(args["self"].shape[-rank:]))


def _advanced_indices(args: _Arguments) -> Values:
    """Return the range for the list of indices of `aten.index` and its like.

    One range serves all the tensors of the list, so it is the smallest dimension's. A mask spans several dimensions.
    """
    dim = 0
    sizes = []
    for index in map(_without_name, args["indices"]):
        is_mask = isinstance(index, T) and index.dtype in ("b8", "u8")
        if isinstance(index, T) and not is_mask:
            sizes.append(args.size("self", dim))
        dim += len(index.shape) if is_mask else 1
    return _below(min(sizes))


def _indices_along_dim(args: _Arguments) -> Values:
    return _below(args.size("self", args["dim"]))


def _rows_of_weight(args: _Arguments) -> Values:
    return _below(args.size("weight", 0))


def _below_num_weights(args: _Arguments) -> Values:
    return _below(args["num_weights"])


def _group_ends(args: _Arguments) -> Values:
    return group_ends(args["self"].shape, args["mat2"].shape)


_Domain = Values | Callable[[_Arguments], Values]

# Operators, their leading parameters, and the domains of those that need one.
_TABLE: list[tuple[str, str, dict[str, _Domain]]] = [
    ("embedding", "weight indices", {"indices": _rows_of_weight}),
    (
        "embedding_backward embedding_dense_backward embedding_sparse_backward",
        "grad indices num_weights",
        {"indices": _below_num_weights},
    ),
    (
        "embedding_bag _embedding_bag _embedding_bag_forward_only",
        "weight indices offsets",
        {"indices": _rows_of_weight, "offsets": "arange"},
    ),
    (
        "nll_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward cross_entropy_loss multi_margin_loss",
        "self target",
        {"target": _class_targets},
    ),
    (
        "nll_loss_backward nll_loss2d_backward",
        "grad_output self target weight reduction ignore_index total_weight",
        {"target": _class_targets, "total_weight": _POSITIVE},
    ),
    ("binary_cross_entropy", "self target", {"self": PROBABILITY, "target": PROBABILITY}),
    ("binary_cross_entropy_backward", "grad_output self target", {"self": PROBABILITY, "target": PROBABILITY}),
    (
        "gather index_select index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce",
        "self dim index",
        {"index": _indices_along_dim},
    ),
    ("gather_backward", "grad self dim index", {"index": _indices_along_dim}),
    ("take_along_dim", "self indices dim", {"indices": _indices_along_dim}),
    (
        "index_select_backward",
        "grad self_sizes dim index",
        {"index": lambda args: _below(args["self_sizes"][args["dim"]])},
    ),
    ("index _unsafe_index index_put _unsafe_index_put _index_put_impl", "self indices", {"indices": _advanced_indices}),
    ("take put", "self index", {"index": lambda args: _below(math.prod(args["self"].shape))}),
    (
        "one_hot",
        "self num_classes",
        {"self": lambda args: _below(args["num_classes"] if args["num_classes"] > 0 else 10)},
    ),
    ("max_pool2d_with_indices_backward", _POOL_BACKWARD, {"indices": _pooling_indices(2)}),
    ("max_pool3d_with_indices_backward", _POOL_BACKWARD, {"indices": _pooling_indices(3)}),
    ("adaptive_max_pool2d_backward", "grad_output self indices", {"indices": _pooling_indices(2)}),
    ("adaptive_max_pool3d_backward", "grad_output self indices", {"indices": _pooling_indices(3)}),
    (
        "max_unpool2d max_unpool3d",
        "self indices output_size",
        {"indices": lambda args: _below(math.prod(args["output_size"]))},
    ),
    (
        "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm instance_norm _batch_norm_impl_index "
        "_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
        "input weight bias running_mean running_var",
        {"running_var": _POSITIVE},
    ),
    (
        "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
        "grad_out input weight running_mean running_var save_mean save_invstd",
        {"running_var": _POSITIVE, "save_invstd": _POSITIVE},
    ),
    ("_grouped_mm", "self mat2 offs", {"offs": _group_ends}),
    ("_scaled_mm", "self mat2 scale_a scale_b", {"scale_a": SCALES, "scale_b": SCALES}),
    (
        "_scaled_grouped_mm",
        "self mat2 scale_a scale_b offs",
        {"scale_a": SCALES, "scale_b": SCALES, "offs": _group_ends},
    ),
    ("_foreach_sqrt _foreach_rsqrt _foreach_log _foreach_reciprocal", "self", {"self": _POSITIVE}),
    ("_foreach_div", "self other", {"other": _POSITIVE}),
    ("_foreach_addcdiv", "self tensor1 tensor2", {"tensor2": _POSITIVE}),
    ("native_layer_norm_backward", "grad_out input normalized_shape mean rstd", {"rstd": _POSITIVE}),
    ("native_group_norm_backward", "grad_out input mean rstd", {"rstd": _POSITIVE}),
]
_BY_NAME = {op: (parameters.split(), domains) for ops, parameters, domains in _TABLE for op in ops.split()}


def aten_domains(call: Call) -> Domains:
    """Return the values for those arguments of an `aten.*` call that need particular ones, by position or keyword."""
    namespace, _, rest = call.op.removeprefix("torch.ops.").partition(".")
    name = rest.partition(".")[0].removesuffix("_")
    if namespace != "aten" or name not in _BY_NAME:
        return {}
    parameters, domains = _BY_NAME[name]
    arguments = _Arguments(call, parameters)
    by_argument: Domains = {}
    for parameter, domain in domains.items():
        # An argument that is missing or of the wrong kind is for torch to report, when the call runs.
        with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
            by_argument[arguments.keys[parameter]] = domain(arguments) if callable(domain) else domain
    return by_argument
