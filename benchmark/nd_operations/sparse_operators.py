"""Sparse matrices: products, reductions and conversions. Also nested tensors, whose rows differ in length."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import argument, by_size
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import Sizes
from benchmark.rules.rule import Category, args

_sparse = Category("sparse")

# A graph's (nodes, neighbours of a node, features).
_GRAPHS = Sizes((64, 4, 16), ((8, 4, 4), (512, 8, 64)), ((16384, 128, 256),))


def _adjacency(nodes: int, neighbours: int, layout: str | None = "sparse_coo", grad: bool | None = None) -> T:
    """Return the adjacency matrix of a graph whose nodes have `neighbours` edges each, on average."""
    return T([nodes, nodes], layout=layout, density=neighbours / nodes, grad=grad)


# A graph network learns the features and not the edges, whose gradient would be a dense product.
_sparse.op(
    "sparse.mm",
    by_size(lambda n, k, width: args(_adjacency(n, k, grad=False), T([n, width])), _GRAPHS).plus(
        args(_adjacency(1024, 8, "sparse_csr", grad=False), T([1024, 64])),
        args(_adjacency(256, 4), _adjacency(256, 4)),
    ),
)
_sparse.op(
    "sparse.addmm",
    by_size(lambda n, k, width: args(T([n, width]), _adjacency(n, k, grad=False), T([n, width])), _GRAPHS),
)
_sparse.op(
    "sparse.sampled_addmm",
    by_size(
        lambda n, k, width: args(_adjacency(n, k, "sparse_csr", grad=False), T([n, width]), T([width, n])), _GRAPHS
    ),
)
_sparse.op(
    "sparse.sum sparse.softmax sparse.log_softmax", by_size(lambda n, k, _: args(_adjacency(n, k), dim=1), _GRAPHS)
)
_sparse.op("sparse_mask", by_size(lambda n, k, _: args(T([n, n]), _adjacency(n, k, grad=False)), _GRAPHS))
_sparse.op("to_sparse to_sparse_csr to_sparse_csc", by_size(lambda n, k, _: args(_adjacency(n, k, None)), _GRAPHS))
_sparse.op(
    "to_dense", by_size(lambda n, k, _: args(_adjacency(n, k)), _GRAPHS).plus(args(_adjacency(512, 8, "sparse_csr")))
)

_sparse.op("to_sparse_bsr to_sparse_bsc", by_size(lambda n, k, _: args(_adjacency(n, k, None), (4, 4)), _GRAPHS))

# Products whose result is sparse too
_sparse.op("smm hspmm", by_size(lambda n, k, width: args(_adjacency(n, k), T([n, width])), _GRAPHS), backward=False)
_sparse.op(
    "sspaddmm",
    by_size(
        lambda n, k, width: args(T([n, width], layout="sparse_coo", density=0.25), _adjacency(n, k), T([n, width])),
        _GRAPHS,
    ),
    backward=False,
)
_sparse.op(
    "sparse.spdiags",
    by_size(lambda n, k, _: args(T([k, n]), T([k], "i64"), (n, n)), _GRAPHS),
    domain={1: "arange"},
    backward=False,
)


@_sparse.composite(
    by_size(lambda n, k, _: args(T([2, n * k], "i64"), T([n * k]), n), _GRAPHS),
    domain=lambda call: {0: (0, argument(call, 2, "size"))},
    setup=True,
    backward=False,
)
def coalesce_entries(indices: Tensor, values: Tensor, size: int) -> Callable[[], Tensor]:
    """Set up `coalesce` of a square matrix with these unordered entries, which `T` cannot describe."""
    matrix = torch.sparse_coo_tensor(indices, values, (size, size), check_invariants=True)
    return lambda: matrix.coalesce()


# Nested tensors: (sequences, the step by which their lengths grow, features).
_SEQUENCES = Sizes((4, 4, 16), ((4, 4, 16), (8, 32, 256)), ((32, 128, 4096),))


def _sequences(count: int, step: int, width: int) -> Call:
    """Return a case whose argument is a list of sequences of different lengths."""
    return args([T([step * (number + 1), width]) for number in range(count)])


_sparse.op("nested.nested_tensor", by_size(_sequences, _SEQUENCES), backward=False)
_sparse.op("nested.as_nested_tensor", by_size(_sequences, _SEQUENCES))


@_sparse.composite(by_size(_sequences, _SEQUENCES), setup=True)
def pad_nested(sequences: list[Tensor]) -> Callable[[], Tensor]:
    """Set up `to_padded_tensor` of the nested tensor that holds these sequences."""
    nested = torch.nested.as_nested_tensor(sequences)
    return lambda: nested.to_padded_tensor(0)


run_sparse_operators_benchmarks = category_runner("sparse")
