"""Estimates how much a total would differ in another trace, from the repeated calls in this one.

The calls of one operator differ by their shapes, which is no noise. So they are divided into *strata* of calls that
should take equally long, and only the spread inside each counts:

    variance of the total = sum over the strata of (calls x variance of one call)

A stratum with few calls borrows the typical relative spread of the others, as if from one more call.
"""

from __future__ import annotations

import numpy as np

from benchmark.dumps.events import Column

# No stratum is taken to be steadier than this, as a standard deviation over its mean.
_LEAST_SPREAD = 0.02


def numbered(*keys: Column) -> tuple[Column, list[Column]]:
    """Return a number for each item, equal where all its keys are, and the keys of each number. No key is below -1."""
    sizes = [int(key.max(initial=0)) + 2 for key in keys]
    combined = np.zeros(len(keys[0]), np.int64)
    for key, size in zip(keys, sizes, strict=True):
        combined *= size
        combined += key
        combined += 1
    distinct = np.unique(combined)
    return np.searchsorted(distinct, combined).astype(np.int32), [key - 1 for key in np.unravel_index(distinct, sizes)]


def relative_errors(times: Column, group: Column, count: int, *likeness: Column) -> Column:
    """Return the standard error of each group's total time, over that total. It is NaN if no call was repeated.

    Calls of one group are in the same stratum if all their `likeness` keys are equal.
    """
    stratum, (group_of_stratum, _) = numbered(group, numbered(*likeness)[0])
    calls = np.bincount(stratum)
    means = np.bincount(stratum, times) / calls
    squares = np.bincount(stratum, (times - means[stratum]) ** 2)
    is_repeated = (calls > 1) & (means > 0)
    if not is_repeated.any():
        return np.full(count, np.nan)
    spreads = squares[is_repeated] / (calls[is_repeated] - 1) / means[is_repeated] ** 2
    typical = max(float(np.median(spreads)), _LEAST_SPREAD**2)
    variances = np.bincount(group_of_stratum, squares + typical * means**2, count)
    return np.sqrt(variances) / np.maximum(np.bincount(group, times, count), 1)
