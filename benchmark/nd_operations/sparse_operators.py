"""Sparse matrices: products, reductions and conversions."""

from __future__ import annotations

from benchmark.calls.tensor_spec import T
from benchmark.nd_operations._declaring import by_size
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
_sparse.op("sparse.sum sparse.softmax", by_size(lambda n, k, _: args(_adjacency(n, k), dim=1), _GRAPHS))
_sparse.op("sparse_mask", by_size(lambda n, k, _: args(T([n, n]), _adjacency(n, k, grad=False)), _GRAPHS))
_sparse.op("to_sparse to_sparse_csr", by_size(lambda n, k, _: args(_adjacency(n, k, None)), _GRAPHS))
_sparse.op(
    "to_dense", by_size(lambda n, k, _: args(_adjacency(n, k)), _GRAPHS).plus(args(_adjacency(512, 8, "sparse_csr")))
)

run_sparse_operators_benchmarks = category_runner("sparse")
