"""Where a suggestion differs from its original, by `verify`'s trials."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmark.base.dtypes import dtype_of
from benchmark.commands.advise.messages import Idea
from benchmark.correctness import variations
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.matches import Trial
from benchmark.correctness.messages import Variation
from benchmark.process.processes import RequestFailed

# Near the ends of a dtype's range, and where a square or a cube is well beyond them. Right at an end, the order
# of a sum would decide whether it overflows.
_FAR_SCALES = {
    "float16": (1e-4, 100, 1000, 1e4),
    "float64": (1e-300, 1e-160, 1e100, 1e160, 1e300),
    "float32": (1e-30, 1e-20, 1e-13, 1e10, 1e14, 1e20, 1e30),
}


class Vetted(NamedTuple):
    max_error: float | None = None
    caveats: tuple[str, ...] = ()  # about training, beyond the idea's own
    differs_on: str | None = None  # values for which it is no equivalent, though it is one for those that were given


def vet(harness: Harness, idea: Idea) -> Vetted | None:
    """Return None if it is no equivalent on the given inputs."""
    try:
        given = harness.begin()
        if given.failure or given.judgement.form or given.judgement.mutation or given.judgement.aliasing:
            return None
        if given.wrong and not idea.lowers_precision:
            return None
        trials = _trials(harness, given)
        # To lower precision is no licence to wrap.
        trials = [one for one in trials if one.variation.integers or not idea.lowers_precision]
        if labels := [one.trial.label for one in itertools.islice(_differing(harness, trials), 3)]:
            return Vetted(differs_on=_listed(labels))
        return Vetted(given.judgement.max_error, () if idea.lowers_precision else _in_training(harness))
    except (ReferenceFailed, RequestFailed):
        return None
    finally:
        harness.close()


def _trials(harness: Harness, given: TrialResult) -> list[Trial]:
    """Return those over each dtype's whole range, whichever values the call was given with."""
    small, dtypes = harness.small_sizes, [dtype_of(spec.dtype or "f32") for spec in given.built.specs]
    floating = next((one.name for one in dtypes if one.kind == "float"), "float32")
    scales = _FAR_SCALES.get(floating, _FAR_SCALES["float32"])
    trials = [*variations.values(small, floating), *variations.special(small)]
    trials += [Trial(f"values around {scale:g}", Variation("normal", scale), small) for scale in scales]
    trials += [Trial("small negative integers", Variation(integers=(-2, 2)), small)]
    trials += [Trial("large integers", Variation(integers="any_bits"))] if small else []  # a longer sum wraps sooner
    trials = [replace(one, variation=replace(one.variation, ignores_ranges=True)) for one in trials]
    match = harness.match
    return [one for one in trials if match.references(one) != match.references(replace(one, variation=Variation()))]


def _differing(harness: Harness, trials: Iterable[Trial], **changes: Any) -> Iterator[TrialResult]:
    for trial in trials:
        with contextlib.suppress(ReferenceFailed):
            tried = harness.run_trial(trial, **changes)
            if not tried.is_right or (changes and tried.judgement.missing_part):
                yield tried


def _in_training(harness: Harness) -> tuple[str, ...]:
    for variation, caveat in (
        (variations.NORMAL, "its gradient differs"),
        (variations.TIES, "its gradient differs at ties or zeros"),
    ):
        if any(_differing(harness, [Trial("", variation, harness.small_sizes)], backward=True)):
            return (caveat,)
    return ()


def _listed(labels: list[str]) -> str:
    """`values with NaN` and `values with infinity` as `values with NaN or infinity`."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        start = next((one for one in ("values with ", "values around ") if label.startswith(one)), "")
        groups.setdefault(start, []).append(label.removeprefix(start))
    return ", ".join(start + (" or " if start else ", ").join(ends) for start, ends in groups.items())
