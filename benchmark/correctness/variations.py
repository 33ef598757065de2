"""The trials of the checks that vary the inputs: other values, layouts and shapes, each aimed at a common fault.

Where a function takes `sizes`, None stands for the given ones. `base` are the sizes that most trials run on.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from benchmark.base.dtypes import dtype_of
from benchmark.correctness.matches import Match, Sizes, Trial
from benchmark.correctness.messages import Gradients, Variation

NORMAL = Variation("normal")
TIES = Variation("ties")
_NEGATIVE = Variation((-4, -0.01))
_POSITIVE = Variation((0.01, 4))
# A product or a difference of two such inputs has one sign throughout, which shows a zero that a maximum has let in.
_POSITIVE_FIRST = replace(_NEGATIVE, first_values=_POSITIVE.values)
_NEGATIVE_FIRST = replace(_POSITIVE, first_values=_NEGATIVE.values)
_LARGE = Variation("normal", 100)
_FAR_FROM_ZERO = Variation((100, 101))
# The given sizes get these values too, since a kernel may take another path there than on small inputs.
_HARD = (_NEGATIVE, _POSITIVE, TIES, _LARGE, Variation("normal", 1e-3), _FAR_FROM_ZERO)

# Epsilons show at the small scales, exponentials overflow from 100 on, and half precision inside does at the last.
_SCALES = (1e-3, 1e-8, 10, 100, 1e6)
_FLOAT16_SCALES = (1e-2, 1e-3, 10, 100)  # within its narrow range

_PRIMES = (7, 5, 3, 11, 13)  # sizes that no vector or block divides
_PAST_A_VECTOR = (17, 33, 9, 65)  # sizes that leave a tail of one element
_LONG_ROW = 4099  # just past a block of 4,096
_SQUARED_LONG_ROW = 1031  # just past 1,024, where a weight or an input may grow with the square of the row
_BESIDE_LONG_ROW = 5  # the other sizes shrink to this, to pay for the row
_MOST_GROUPS = 5  # of sizes are varied: the last ones
_MOST_AT_FULL_SIZE = 2  # trials of odd sizes start from the given sizes, and not from the small ones


def values(sizes: Sizes | None, dtype: str) -> Iterator[Trial]:
    """Yield trials with other signs, distributions and scales, and with integers from their whole range."""
    if dtype_of(dtype).kind in ("float", "complex"):
        yield Trial("normal values", NORMAL, sizes)
        yield Trial("negative values", _NEGATIVE, sizes)
        yield Trial("positive values", _POSITIVE, sizes)
        yield Trial("positive values and then negative ones", _POSITIVE_FIRST, sizes)
        yield Trial("negative values and then positive ones", _NEGATIVE_FIRST, sizes)
        yield Trial("zeros", Variation("zeros"), sizes)
        yield Trial("mostly zeros", Variation("normal", density=0.25), sizes)
        yield Trial("ties", TIES, sizes)
        yield Trial("ascending values", Variation("sorted", 8), sizes)
        yield Trial("values of mixed magnitudes", Variation("magnitudes"), sizes)
        yield Trial("values far from zero", _FAR_FROM_ZERO, sizes)
        yield Trial("very negative values", Variation((-300, -200)), sizes)
        for scale in _FLOAT16_SCALES if dtype == "float16" else _SCALES:
            yield Trial(f"values around {scale:g}", Variation("normal", scale), sizes)
    yield Trial("integers of any size", Variation(integers="any_bits"), sizes)
    yield Trial("the least and the largest integers", Variation(integers="edges"), sizes)


def hard_values(dtype: str) -> list[Trial]:
    """Return the trials of `values` that are worth repeating at the given sizes, after smaller ones."""
    return [trial for trial in values(None, dtype) if trial.variation in _HARD or trial.variation.integers]


def required_gradients(trial: Trial) -> Gradients:
    """Return what can be required of the gradients on a trial's inputs."""
    variation = trial.variation
    if variation.first_only:  # the trials with NaN or an infinity
        return Gradients.ANY
    has_kinks = variation.values in ("zeros", "ties") or variation.density or variation.layout == "expanded"
    return Gradients.FINITE if has_kinks else Gradients.RIGHT


def special(sizes: Sizes | None) -> Iterator[Trial]:
    """Yield trials whose first input holds NaN, infinity, or minus infinity as a mask does."""
    for label, generator in {"NaN": "with_nan", "infinity": "with_inf", "minus infinity": "masked"}.items():
        yield Trial(f"values with {label}", Variation(generator, first_only=True), sizes)


def layouts(sizes: Sizes | None) -> Iterator[Trial]:
    """Yield trials whose inputs are not contiguous, or do not start where their storage does."""
    for layout in ("transposed", "sliced", "expanded", "channels_last"):
        yield Trial(f"{layout} inputs", Variation(layout=layout), sizes)
    yield Trial("inputs at an offset of 1", Variation(offset=1), sizes)


def _resized(sizes: Sizes, group: Iterable[Hashable], size: int) -> Sizes:
    """Return the sizes, with all of one group set to `size`."""
    return {**sizes, **dict.fromkeys(group, size)}


def _all_replaced(match: Match, base: Sizes, choices: tuple[int, ...]) -> Sizes:
    """Return the sizes with each replaced by one of `choices`. Unequal sizes stay unequal, and none grows much."""
    keys = {key for group in match.groups for key in group}
    old = sorted({base[key] for key in keys}, reverse=True)
    new = {size: choices[rank % len(choices)] for rank, size in enumerate(old)}
    return {key: new[size] if key in keys and new[size] <= size + 1 else size for key, size in base.items()}


def _each_odd(match: Match, base: Sizes) -> list[Sizes]:
    """Return sizes in which one group has the next odd size. That is mostly one past a vector or a block."""
    return [_resized(base, group, base[group[0]] + 1 + base[group[0]] % 2) for group in match.groups[-_MOST_GROUPS:]]


def _with_long_row(match: Match, base: Sizes, has_weights: bool) -> Sizes:
    """Return sizes whose row is longer than one block of a kernel. The other sizes shrink to pay for it."""
    row = match.row_group
    length = _SQUARED_LONG_ROW if has_weights or match.may_square(row) else _LONG_ROW
    if not row or base[row[0]] >= length:
        return base
    others = {key: min(base[key], _BESIDE_LONG_ROW) for group in match.groups for key in group}
    return _resized({**base, **others}, row, length)


def _distinct(choices: Iterable[Sizes], base: Sizes) -> list[Sizes]:
    """Return each of the sizes once, leaving out `base`."""
    return list({tuple(sizes.items()): sizes for sizes in choices if sizes != base}.values())


def shapes(match: Match, base: Sizes, has_weights: bool) -> Iterator[Trial]:
    """Yield trials with odd, single, empty, larger and unequal sizes.

    Only batches and rows are emptied: what torch makes of no channels is no answer to hold a kernel to.
    """
    groups = match.groups[-_MOST_GROUPS:]
    choices = [
        *_each_odd(match, base),
        _all_replaced(match, base, _PRIMES),
        _all_replaced(match, base, _PAST_A_VECTOR),
        *(_resized(base, group, 1) for group in groups),
        _resized(base, match.batch_group, 0),
        _resized(base, match.row_group, 0),
        *(_resized(base, group, 2 * base[group[0]] + 6) for group in groups),
        *match.ungrouped(base),
        _with_long_row(match, base, has_weights),
        *_each_odd(match, match.sizes)[-_MOST_AT_FULL_SIZE:],
    ]
    for sizes in _distinct(choices, base):
        yield Trial("", sizes=sizes)


def shapes_with_values(match: Match, base: Sizes, has_weights: bool) -> Iterator[Trial]:
    """Yield trials that combine awkward sizes with hard values.

    What a kernel pads with shows only beside values of one sign, and a second pass only beside large ones.
    """
    choices = [
        _all_replaced(match, base, _PRIMES),
        *_each_odd(match, base)[-2:],
        _with_long_row(match, base, has_weights),
    ]
    for sizes in _distinct(choices, base):
        yield Trial("negative values", _NEGATIVE, sizes)
        yield Trial("positive values", _POSITIVE, sizes)
        yield Trial("positive values and then negative ones", _POSITIVE_FIRST, sizes)
        yield Trial("values around 100", _LARGE, sizes)


def smaller(sizes: Sizes, group: list[Hashable]) -> list[Sizes]:
    """Return sizes in which one group is smaller, smallest first, for shrinking a failure.

    There are none if the group's sizes are no longer equal.
    """
    size = sizes[group[0]]
    if any(sizes[key] != size for key in group):
        return []
    choices = sorted({1, 2, 3, 5, 9, 17, 33, size // 4 | 1, size // 2 | 1})
    return [_resized(sizes, group, choice) for choice in choices if choice < size]
