"""Factorisations, solvers, matrix functions and norms.

Operation counts are the leading terms of LAPACK's. Iterative methods (eigenvalues, singular values) have none.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from benchmark.base.vocabulary import Agreement
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, tensors_of
from benchmark.nd_operations._declaring import VIEW, argument, by_size
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import COSTLY, MEDIUM, OPPERF, VERY_COSTLY, Shape, Sizes, sized, tensors
from benchmark.rules.domains import GENERATORS, generator
from benchmark.rules.rule import Cases, Category, args

# One small matrix, a batch of small ones, and one that is large enough for blocked algorithms.
_DIRECT = Sizes((16, 16), ((4, 4), (64, 8, 8), (192, 192)), ((4096, 64, 64), (8192, 8192)))
_ITERATIVE = Sizes((16, 16), ((4, 4), (32, 8, 8), (64, 64)), ((1024, 32, 32), (2048, 2048)))
_TALL = Sizes((32, 16), ((8, 4), (32, 16, 8), (256, 64)), ((1024, 64, 32), (16384, 2048)))
# Backward applies one reflector at a time.
_REFLECTORS = Sizes((16, 8), ((8, 4), (32, 16, 8), (64, 16)), ((1024, 64, 32), (2048, 256)))
_TAU = (1.5, 1.9)  # near 2 / |v|^2, as in a true reflector
_RIGHT_SIDES = 16  # the most columns that a system is solved for

_GENERAL = "well_conditioned"  # the generator for a matrix of no special kind
_linalg = Category("linalg", tensors(sizes=_DIRECT), domain=_GENERAL)
_any_values = Category("linalg")
_iterative = tensors(sizes=_ITERATIVE)


@generator
def pivots(noise: Tensor) -> Tensor:
    """Return LAPACK's row swaps: counting from 1, row i changes places with itself or a later row."""
    rows = torch.arange(noise.shape[-1])
    return (noise * (len(rows) - rows)).floor() + rows + 1


@generator
def invertible(noise: Tensor) -> Tensor:
    """Return a tensor of any rank that is well conditioned when reshaped to a square matrix."""
    side = math.isqrt(noise.numel())
    return GENERATORS[_GENERAL](noise.reshape(side, side)).reshape(noise.shape)


def _right_sides(shape: Shape) -> T:
    """Return the right-hand sides for a matrix of this shape."""
    return T([*shape[:-1], min(shape[-1], _RIGHT_SIDES)])


def _systems(case: Callable[[T, T, T], Call], sizes: Sizes = _DIRECT) -> Cases:
    """Return the cases `case(matrix, right-hand sides, pivots)` for each shape of matrix."""
    return sized(lambda shape: case(T(shape), _right_sides(shape), T(shape[:-1], "i32")), sizes)


def _factoring_flops(weight: float) -> Callable[[Call], float]:
    """Return the operation count of a factorisation that takes `weight` times as many as LU.

    LU of an m by n matrix takes m n^2 - n^3 / 3, with n the shorter side.
    """

    def flops(call: Call) -> float:
        *batch, rows, columns = tensors_of(call)[0].shape
        short, long = sorted((rows, columns))
        return weight * math.prod(batch) * short**2 * (long - short / 3)

    return flops


def _solving_flops(triangles: int, matrix: tuple[int, str], sides: tuple[int, str]) -> Callable[[Call], float]:
    """Return the operation count of a solver that substitutes through this many triangular matrices.

    Each takes n operations for each element of the solution. `matrix` and `sides` are the position and the keyword of
    those arguments.
    """

    def flops(call: Call) -> float:
        a, b = argument(call, *matrix).shape, argument(call, *sides).shape
        if len(b) == 1 or b == a[:-1]:  # vectors
            return triangles * math.prod(a)
        return triangles * a[-1] * math.prod(b[-2:]) * math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))

    return flops


_CHOLESKY_FLOPS = _factoring_flops(0.5)
_LU_FLOPS = _factoring_flops(1)
_QR_FLOPS = _factoring_flops(2)
_INVERSE_FLOPS = _factoring_flops(3)

# Factorisations
_linalg.op("linalg.cholesky linalg.cholesky_ex cholesky", domain="spd", flops=_CHOLESKY_FLOPS)
_linalg.op("linalg.ldl_factor linalg.ldl_factor_ex", domain="spd", backward=False, flops=_CHOLESKY_FLOPS)
_linalg.op("linalg.lu linalg.lu_factor linalg.lu_factor_ex lu", flops=_LU_FLOPS)
_linalg.op("lu_unpack", _systems(lambda a, _, p: args(a, p)), domain={0: _GENERAL, 1: "pivots"})
_linalg.op("linalg.qr qr", tensors(sizes=_TALL), agreement=Agreement.MAGNITUDES)
_linalg.op("geqrf", tensors(sizes=_TALL), backward=False, flops=_QR_FLOPS)
_linalg.op(
    "linalg.householder_product",
    sized(lambda shape: args(T(shape), T([*shape[:-2], shape[-1]])), _REFLECTORS),
    domain={0: _GENERAL, 1: _TAU},
    flops=_QR_FLOPS,
)
_linalg.op(
    "ormqr",
    sized(lambda shape: args(T(shape), T([*shape[:-2], shape[-1]]), _right_sides(shape)), _REFLECTORS),
    domain={0: _GENERAL, 1: _TAU},
)

# Eigenvalues and singular values
_linalg.op("linalg.eigh", _iterative, domain="spd", agreement=Agreement.MAGNITUDES)
_linalg.op("linalg.eigvalsh", _iterative, domain="spd")
_linalg.op("linalg.eigvals", _iterative, agreement=Agreement.MAGNITUDES)
# torch refuses a gradient that depends on the phase of the complex eigenvectors, as an arbitrary one does.
_linalg.op("linalg.eig", _iterative, agreement=Agreement.MAGNITUDES, backward=False)
_linalg.op("linalg.svd", _iterative.plus(args(T([256, 32]), full_matrices=False)), agreement=Agreement.MAGNITUDES)
_linalg.op("svd", _iterative, agreement=Agreement.MAGNITUDES)
_linalg.op("linalg.svdvals linalg.cond linalg.pinv pinverse", _iterative)
_linalg.op("linalg.matrix_rank", _iterative, backward=False)
_any_values.op("svd_lowrank pca_lowrank", tensors(1, sizes=_TALL, q=4), agreement=Agreement.MAGNITUDES)
_linalg.op(
    "lobpcg",
    by_size(lambda n: args(T([n, n], grad=False), k=2, niter=4), Sizes((32,), ((32,), (256,)), ((8192,),))),
    domain="spd",
    agreement=Agreement.SHAPE,  # it starts from random vectors
    backward=False,  # its backward needs converged eigenvectors, and fails after a fixed number of iterations
)

# Solvers and inverses
_linalg.op("linalg.inv linalg.inv_ex", flops=_INVERSE_FLOPS)
_linalg.op("cholesky_inverse", domain="lower", flops=_LU_FLOPS)
_linalg.op(
    "linalg.solve linalg.solve_ex",
    _systems(lambda a, b, _: args(a, b)),
    domain={0: _GENERAL, "A": _GENERAL},
    flops=lambda call: _LU_FLOPS(call) + _solving_flops(2, (0, "A"), (1, "B"))(call),
)
_linalg.op(
    "linalg.solve_triangular",
    _systems(lambda a, b, _: args(a, b, upper=False)),
    domain={0: _GENERAL},  # either triangle of it is well conditioned
    flops=_solving_flops(1, (0, "input"), (1, "B")),
)
_linalg.op(
    "triangular_solve",
    _systems(lambda a, b, _: args(b, a)),
    domain={1: _GENERAL, "A": _GENERAL},
    flops=_solving_flops(1, (1, "A"), (0, "input")),
)
_linalg.op(
    "cholesky_solve",
    _systems(lambda a, b, _: args(b, a)),
    domain={1: "lower"},
    flops=_solving_flops(2, (1, "input2"), (0, "input")),
)
_linalg.op(
    "linalg.lu_solve",
    _systems(lambda a, b, p: args(a, p, b)),
    domain={0: _GENERAL, 1: "pivots"},
    flops=_solving_flops(2, (0, "LU"), (2, "B")),
)
_linalg.op(
    "lu_solve",
    _systems(lambda a, b, p: args(b, a, p)),
    domain={1: _GENERAL, 2: "pivots"},
    flops=_solving_flops(2, (1, "LU_data"), (0, "input")),
)
_linalg.op(
    "linalg.ldl_solve",
    _systems(lambda a, b, p: args(a, p, b)),
    domain={0: "lower", 1: "pivots"},
    backward=False,
    flops=_solving_flops(2, (0, "LD"), (2, "B")),
)
_linalg.op("linalg.lstsq", _systems(lambda a, b, _: args(a, b, driver="gels"), _TALL), domain={0: _GENERAL})
_FOLDED = Sizes((4, 4), ((2, 2), (8, 8), (12, 16)), ((64, 64),))
_linalg.op("linalg.tensorinv", by_size(lambda m, n: args(T([m, n, m * n])), _FOLDED), domain="invertible")
_linalg.op(
    "linalg.tensorsolve", by_size(lambda m, n: args(T([m, n, m * n]), T([m, n])), _FOLDED), domain={0: "invertible"}
)

# Functions of a matrix
_linalg.op("linalg.det linalg.slogdet logdet", flops=_LU_FLOPS)
_linalg.op("linalg.matrix_power", tensors(1, 5, sizes=_DIRECT))
_linalg.op("matrix_exp", _iterative)

# Norms and products
_any_values.op("linalg.norm", tensors(sizes=COSTLY))
_any_values.op(
    "linalg.vector_norm", tensors(1, sizes=COSTLY, dim=1).plus(args(T(MEDIUM), ord=1, dim=0), args(T(OPPERF)))
)
_any_values.op("linalg.matrix_norm", tensors(sizes=COSTLY).plus(args(T([64, 64]), ord=2)))
_any_values.op("linalg.vecdot", tensors(2, sizes=COSTLY), flops=lambda call: 2 * math.prod(tensors_of(call)[0].shape))
_any_values.op("linalg.cross cross", by_size(lambda m, n: args(*[T([m * n, 3])] * 2, dim=1), VERY_COSTLY))
_any_values.op("linalg.diagonal", tensors(sizes=VIEW))
_any_values.op("linalg.vander", by_size(lambda m, n: args(T([m * n]), N=4), VERY_COSTLY), domain=(0.5, 1.5))
_any_values.op(
    "linalg.multi_dot",  # a low-rank adapter, where the order of the products matters
    by_size(
        lambda tokens, width, rank: args([T([tokens, width]), T([width, rank]), T([rank, width])]),
        Sizes((16, 32, 4), ((4, 4, 2), (128, 768, 8), (256, 768, 64)), ((16384, 4096, 64),)),
    ),
)
_any_values.op(
    "cdist",  # beyond 25 points, Euclidean distances come from a matrix product
    by_size(
        lambda points, width: args(*[T([points, width])] * 2),
        Sizes((32, 16), ((4, 4), (256, 128)), ((16384, 512),)),
    ).plus(args(T([128, 32]), T([128, 32]), p=1)),
)

run_linalg_operators_benchmarks = category_runner("linalg")
