"""The values of inputs: uniform ranges, and the generators that `T(..., values="name")` can name.

They come from Python's generator, not torch's, so that every torch release and every device gets the same ones. A seed
gives one pool of random numbers, and a *stream* is a place in it to start from; each input has its own. A generator
turns that uniform noise into its values.
"""

from __future__ import annotations

import math
import random
import sys
from functools import lru_cache, partial

import torch
from torch import Tensor

from benchmark.base.errors import UsageError, unknown
from benchmark.calls.tensor_spec import Values
from benchmark.process.worker.loading import TENSORS
from benchmark.rules.domains import GENERATORS, Generator, generator

# Larger tensors repeat after this many elements, because drawing 16 million numbers takes longer than timing an
# operator on them. It is a prime, so that no two rows are alike.
PERIOD = 1_200_007
_STREAM_STEP = 741_647  # about PERIOD over the golden ratio, which keeps streams far apart
_SHRINKING_STREAM = 401  # for `shrunk`, apart from the streams of the inputs
_BITS = 23  # a float32's fraction, so float32 and float64 inputs agree


@lru_cache(maxsize=1)
def random_floats(seed: int) -> bytearray:
    """Return the pool of a seed: the bytes of `PERIOD` float32 numbers in [1, 2).

    It is made without torch, so that a fork server can make it for all its workers.
    """
    data = bytearray(random.Random(seed).randbytes(4 * PERIOD))
    data[3::4] = b"\x3f" * PERIOD  # the sign and exponent of 1.0
    data[2::4] = data[2::4].translate(bytes(byte | 0x80 for byte in range(256)))
    if sys.byteorder == "big":
        data[0::4], data[1::4], data[2::4], data[3::4] = data[3::4], data[2::4], data[1::4], data[0::4]
    return data


def noise(count: int, seed: int, stream: int) -> Tensor:
    """Return `count` float32 numbers in [0, 1), from one stream of the seed's pool."""
    pool = torch.frombuffer(random_floats(seed), dtype=torch.float32)
    start = stream * _STREAM_STEP % PERIOD
    if start + count <= PERIOD:
        return pool[start : start + count] - 1
    periods, rest = divmod(start + count, PERIOD)
    return torch.cat([pool[start:], *[pool] * (periods - 1), pool[:rest]]).sub_(1)


def shrunk(tensor: Tensor, seed: int, variant: int) -> Tensor:
    """Return other values for a tensor whose domain is not known: each element loses up to half, and keeps its sign."""
    factors = 1 - noise(tensor.numel(), seed, _SHRINKING_STREAM + variant) / 2
    return tensor * factors.to(tensor).reshape(tensor.shape)


def check_generator(values: Values | None) -> None:
    """Raise `UsageError` if `values` is a name that stands for no generator and no tensor of the user's."""
    if isinstance(values, str) and values not in TENSORS:
        find_generator(values)


def find_generator(name: str) -> Generator:
    """Return the generator of this name, or raise `UsageError`. Those of offsets end in a total, as in `ends:512`."""
    if name in GENERATORS:
        return GENERATORS[name]
    kind, _, total = name.partition(":")
    if kind == "ones_at" and total.isdecimal():
        return partial(_ones_at, count=int(total))
    if kind not in _OFFSETS:
        raise unknown("generator of values", name, GENERATORS)
    if not total.isdecimal() or int(total) >= 2**31:
        raise UsageError(f"values={name!r} needs the number of rows to divide, below 2^31, as in '{kind}:512'")
    return lambda noise: _OFFSETS[kind](noise.numel(), int(total)).reshape(noise.shape)


def _ones_at(noise: Tensor, count: int) -> Tensor:
    """Return a mask with exactly so many ones, at random places."""
    places = noise.flatten().argsort(stable=True)[:count]
    return torch.zeros(noise.numel()).index_fill_(0, places, 1).reshape(noise.shape)


def _ends(count: int, total: int) -> Tensor:
    """Return where each of `count` equal groups of `total` rows ends: 2, 4, 6 for three groups of 6 rows."""
    return torch.arange(1, count + 1) * total // max(count, 1)


def _bounds(count: int, total: int) -> Tensor:
    """Return the `count` bounds of equal sequences that have `total` tokens together: 0, 3, 6."""
    return torch.arange(count) * total // max(count - 1, 1)


def _ragged_bounds(count: int, total: int) -> Tensor:
    """Return bounds as `_bounds` does, of sequences whose lengths are as 1 to 2 to 3 and so on: 0, 1, 3, 6."""
    return torch.arange(count).cumsum(0) * total // max(count * (count - 1) // 2, 1)


# Offsets use no noise, so that a case does the same work under every seed.
_OFFSETS = {"ends": _ends, "bounds": _bounds, "ragged_bounds": _ragged_bounds}


def in_range(count: int, low: float, high: float, dtype: torch.dtype, seed: int, stream: int) -> Tensor:
    """Return `count` values of `dtype` in [low, high), on the CPU. Both parts of a complex number lie in the range."""
    if dtype.is_complex:
        parts = [in_range(count, low, high, dtype.to_real(), seed, stream + 101 * part) for part in range(2)]
        return torch.view_as_complex(torch.stack(parts, dim=-1))
    uniform = noise(count, seed, stream)
    if not dtype.is_floating_point:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        last = max(min(math.ceil(high) - 1, most), least)
        first = min(max(math.ceil(low), least), last)
        return uniform.double().mul_(float(last - first + 1)).floor_().long().add_(first).to(dtype)
    ends = torch.tensor([low, high], dtype=torch.float64)
    if dtype == torch.float64 or not 1e-30 < high - low < 1e30:
        uniform = uniform.double()
    values = uniform.mul_(high - low).add_(low)
    if dtype.itemsize == 1:
        return _as_float8(values, low, high, dtype)
    values = values.to(dtype)
    # Rounding to the dtype must not carry a value out of the range.
    rounded = ends.to(dtype)
    inward = torch.nextafter(rounded, rounded.flip(0))
    first, last = torch.where(torch.stack([rounded[0].double() < low, rounded[1].double() >= high]), inward, rounded)
    return values.clamp_(first.item(), last.item())


def _as_float8(values: Tensor, low: float, high: float, dtype: torch.dtype) -> Tensor:
    """Round `values` to a float8 dtype without leaving [low, high), unless the dtype has no number in that range.

    float8 has no arithmetic, so they are clamped first, to the ends of the range among its 256 numbers.
    """
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    inside = numbers[(low <= numbers) & (numbers < high)]
    if len(inside):
        values = values.clamp_(inside.min().item(), inside.max().item())
    return values.to(dtype)


@generator
def normal(noise: Tensor) -> Tensor:
    """Return values from the standard normal distribution."""
    return torch.special.ndtri(noise + 2.0 ** -(_BITS + 1))


@generator
def zeros(noise: Tensor) -> Tensor:
    return torch.zeros_like(noise)


@generator
def ones(noise: Tensor) -> Tensor:
    return torch.ones_like(noise)


@generator
def signs(noise: Tensor) -> Tensor:
    """Return -1 or 1 for each element."""
    return torch.where(noise < 0.5, -1.0, 1.0)


@generator
def arange(noise: Tensor) -> Tensor:
    """Return 0, 1, 2... in the order of the elements."""
    return torch.arange(noise.numel()).reshape(noise.shape)


@generator
def permutation(noise: Tensor) -> Tensor:
    """Return rows that each hold every index of the last dimension once."""
    return noise.argsort(dim=-1, stable=True)


def _sorted(noise: Tensor) -> Tensor:
    """Return rows that each ascend from -1 to 1."""
    return noise.sort(dim=-1).values * 2 - 1


GENERATORS["sorted"] = _sorted


@generator
def ties(noise: Tensor) -> Tensor:
    """Return only five distinct values, from -1 to 1, so that many elements are equal."""
    return (noise * 5).floor() / 2 - 1


@generator
def magnitudes(noise: Tensor) -> Tensor:
    """Return values of either sign, with magnitudes from 0.001 to 1,000."""
    return signs(noise) * 10 ** (noise * 12 % 6 - 3)


def _normal_with(noise: Tensor, special: float) -> Tensor:
    """Return normal values, with `special` a third of the way along and in the element before the last."""
    flat = normal(noise).flatten()
    if len(flat):
        flat[[len(flat) // 3, max(len(flat) - 2, 0)]] = special
    return flat.reshape(noise.shape)


@generator
def with_nan(noise: Tensor) -> Tensor:
    """Return normal values with two NaNs among them."""
    return _normal_with(noise, math.nan)


@generator
def with_inf(noise: Tensor) -> Tensor:
    """Return normal values with two infinities among them."""
    return _normal_with(noise, math.inf)


@generator
def masked(noise: Tensor) -> Tensor:
    """Return normal values with minus infinity in two places and in the first half of the first row."""
    made = _normal_with(noise, -math.inf)
    if noise.dim():
        made.view(-1)[: noise.shape[-1] // 2] = -math.inf
    return made


@generator
def probabilities(noise: Tensor) -> Tensor:
    """Return rows that each sum to 1."""
    return noise.softmax(-1)


@generator
def log_probabilities(noise: Tensor) -> Tensor:
    """Return the logarithms of rows that each sum to 1."""
    return noise.log_softmax(-1)


@generator
def well_conditioned(noise: Tensor) -> Tensor:
    """Return matrices whose singular values lie between about 0.5 and 1.5."""
    rows, columns = noise.shape[-2:]
    return (noise - 0.5) * 0.8 / math.sqrt(max(rows, columns, 1)) + torch.eye(rows, columns)


@generator
def spd(noise: Tensor) -> Tensor:
    """Return symmetric positive definite matrices that are well conditioned."""
    matrices = well_conditioned(noise)
    return (matrices + matrices.mT) / 2


@generator
def lower(noise: Tensor) -> Tensor:
    """Return lower triangular matrices with a positive diagonal, which are also Cholesky factors."""
    return well_conditioned(noise).tril()


@generator
def upper(noise: Tensor) -> Tensor:
    """Return upper triangular matrices with a positive diagonal."""
    return well_conditioned(noise).triu()


@generator
def any_bits(noise: Tensor) -> Tensor:
    """Return integers from the whole range of whichever dtype they are cast to."""
    scrambled = ((noise * 2**_BITS).long() + 1) * 0x5851F42D4C957F2D
    return (scrambled ^ (scrambled >> 29)) * 0x2545F4914F6CDD1D


@generator
def edges(noise: Tensor) -> Tensor:
    """Return the integers -1, 0 and 1, and the least and the largest of each width."""
    ends = [end for bits in (7, 15, 31, 63) for end in (-(2**bits), 2**bits - 1)]
    return torch.tensor([-1, 0, 1, *ends])[(noise * (len(ends) + 3)).long()]
