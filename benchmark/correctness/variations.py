"""The trials of the checks that vary the inputs."""

from __future__ import annotations

from collections.abc import Iterator

from benchmark.base.dtypes import dtype_of
from benchmark.correctness.matches import Match, Sizes, Trial
from benchmark.correctness.messages import Gradients, Variation

NORMAL, TIES = Variation("normal"), Variation("ties")
_NEGATIVE, _POSITIVE, _ASCENDING = Variation((-4, -0.01)), Variation((0.01, 4)), Variation("sorted", 8)
_LARGE = Variation("normal", 100)
# Epsilons show at the small scales, exponentials overflow from 100 on, and half precision inside does at the last.
_SCALES, _HALF_SCALES = (1e-3, 1e-8, 10, 100, 1e6), (1e-2, 1e-3, 10, 100)
_PRIMES = (7, 5, 3, 11, 13)
_PAST_A_VECTOR = (17, 33, 9, 65)
_LONG, _LONG_WITH_WEIGHTS, _BESIDE_LONG = 4099, 1031, 5
_MOST_GROUPS, _MOST_AT_FULL_SIZE = 5, 2


def values(sizes: Sizes | None, dtype: str) -> Iterator[Trial]:
    named = {
        "normal values": NORMAL,
        "negative values": _NEGATIVE,
        "positive values": _POSITIVE,
        "zeros": Variation("zeros"),
        "mostly zeros": Variation("normal", density=0.25),
        "ties": TIES,
        "ascending values": _ASCENDING,
        "values of mixed magnitudes": Variation("magnitudes"),
        "values far from zero": Variation((100, 101)),
        "very negative values": Variation((-300, -200)),
    }
    scales = _HALF_SCALES if dtype == "float16" else _SCALES
    named |= {f"values around {scale:g}": Variation("normal", scale) for scale in scales}
    for label, variation in named.items() if dtype_of(dtype).kind in ("float", "complex") else ():
        yield Trial(label, variation, sizes)
    for label, name in {"integers of any size": "any_bits", "the least and the largest integers": "edges"}.items():
        yield Trial(label, Variation(integers=name), sizes)


def hard_values(small: Sizes | None, dtype: str) -> Iterator[Trial]:
    """Yield those that the given sizes get too, where a kernel may take another path."""
    hard = (_NEGATIVE, _POSITIVE, TIES, _LARGE, Variation("normal", 1e-3), Variation((100, 101)))
    yield from (one for one in values(None, dtype) if small and (one.variation in hard or one.variation.integers))


def gradients_on(trial: Trial) -> Gradients:
    variation = trial.variation
    if variation.first_only:
        return Gradients.ANY
    has_kinks = variation.values in ("zeros", "ties") or variation.density or variation.layout == "expanded"
    return Gradients.FINITE if has_kinks else Gradients.RIGHT


def special(sizes: Sizes | None) -> Iterator[Trial]:
    for label, name in {"NaN": "with_nan", "infinity": "with_inf", "minus infinity": "masked"}.items():
        yield Trial(f"values with {label}", Variation(name, first_only=True), sizes)


def layouts(sizes: Sizes | None) -> Iterator[Trial]:
    for layout in ("transposed", "sliced", "expanded", "channels_last"):
        yield Trial(f"{layout} inputs", Variation(layout=layout), sizes)
    yield Trial("inputs at an offset of 1", Variation(offset=1), sizes)


def all_of(match: Match, base: Sizes, choices: tuple[int, ...]) -> Sizes:
    """Unlike sizes stay unlike, and none grows much."""
    keys = {key for group in match.groups for key in group}
    old = sorted({base[key] for key in keys}, reverse=True)
    new = {size: choices[place % len(choices)] for place, size in enumerate(old)}
    return {key: new[size] if key in keys and new[size] <= size + 1 else size for key, size in base.items()}


def odd(match: Match, base: Sizes) -> list[Sizes]:
    """Each group one past its size, which is mostly a vector's or a block's."""
    return [
        {**base, **dict.fromkeys(keys, base[keys[0]] + 1 + base[keys[0]] % 2)} for keys in match.groups[-_MOST_GROUPS:]
    ]


def _with_long_row(match: Match, base: Sizes, has_weights: bool) -> Sizes:
    """Past a kernel's one block. The other sizes shrink to pay for it."""
    row = match.ends[1]
    length = _LONG_WITH_WEIGHTS if has_weights or match.may_square(row) else _LONG
    if not row or base[row[0]] >= length:
        return base
    others = {key: min(base[key], _BESIDE_LONG) for keys in match.groups for key in keys}
    return {**base, **others, **dict.fromkeys(row, length)}


def shapes(match: Match, base: Sizes, has_weights: bool) -> Iterator[Trial]:
    """Only batches and rows are emptied: what torch makes of no channels is no answer to hold a kernel to."""
    groups = match.groups[-_MOST_GROUPS:]
    found = [*odd(match, base), all_of(match, base, _PRIMES), all_of(match, base, _PAST_A_VECTOR)]
    found += [{**base, **dict.fromkeys(keys, 1)} for keys in groups]
    found += [{**base, **dict.fromkeys(keys, 0)} for keys in match.ends]
    found += [{**base, **dict.fromkeys(keys, 2 * base[keys[0]] + 6)} for keys in groups]
    found += [*match.apart(base), _with_long_row(match, base, has_weights)]
    found += odd(match, match.sizes)[-_MOST_AT_FULL_SIZE:]
    for sizes in {tuple(one.items()): one for one in found if one != base}.values():
        yield Trial("", sizes=sizes)


def shapes_with_values(match: Match, base: Sizes, has_weights: bool) -> Iterator[Trial]:
    """What a kernel pads with shows only beside values of one sign, and a second pass only beside large ones."""
    found = [all_of(match, base, _PRIMES), *odd(match, base)[-2:], _with_long_row(match, base, has_weights)]
    named = {"negative values": _NEGATIVE, "positive values": _POSITIVE, "values around 100": _LARGE}
    for sizes in {tuple(one.items()): one for one in found if one != base}.values():
        yield from (Trial(label, variation, sizes) for label, variation in named.items())


def smaller(match: Match, sizes: Sizes) -> Iterator[list[Sizes]]:
    """For each group, the sizes to try in its place, smallest first. `sizes` may change between the groups."""
    for keys in match.groups:
        size = sizes[keys[0]]
        if all(sizes[key] == size for key in keys):
            steps = sorted({1, 2, 3, 5, 9, 17, 33, size // 4 | 1, size // 2 | 1})
            yield [{**sizes, **dict.fromkeys(keys, less)} for less in steps if less < size]
