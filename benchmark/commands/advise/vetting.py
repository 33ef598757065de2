"""Checks that a proposal equals its original for every value of their dtype, by `verify`'s trials.

`relu(x)` equals `where(x > 0, x, 0)` on random inputs, but not on NaN. So a proposal is also run on ties, zeros, tiny
and huge values, NaN, infinities and integers of any size. It has to be right on all of them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmark.base.dtypes import dtype_of
from benchmark.commands.advise.messages import Idea
from benchmark.correctness import variations
from benchmark.correctness.harness import Harness, ReferenceFailed, TrialResult
from benchmark.correctness.matches import Trial
from benchmark.correctness.messages import Variation
from benchmark.process.processes import RequestFailed
from benchmark.rules.domains import IGNORED_LABEL
from benchmark.rules.rewrites import GRADIENT_AT_TIES

# Near the ends of a dtype's range, and where a square or a cube is well beyond them. Right at an end, the order
# of a sum would decide whether it overflows.
_FAR_SCALES = {
    "float16": (1e-4, 100, 1000, 1e4),
    "float64": (1e-300, 1e-160, 1e100, 1e160, 1e300),
    "float32": (1e-30, 1e-20, 1e-13, 1e10, 1e14, 1e20, 1e30),
}
_MOST_ORDINARY_SCALE = 100  # logits reach it
_MOST_NAMED = 3  # failed trials that a note names; the vetting stops there
_SHARED_STARTS = ("values with ", "values around ", "masks that are ")  # of the labels of trials


class Vetted(NamedTuple):
    """What the trials have shown of a proposal that is right on the given inputs."""

    max_error: float | None = None  # on the given inputs
    caveats: tuple[str, ...] = ()  # about training, beyond the idea's own
    differs_on: str | None = None  # the values for which it is no equivalent, in words


def vet(harness: Harness, idea: Idea) -> Vetted | None:
    """Run the trials on the harness's candidate. Return None if it is no equivalent even on the given inputs."""
    try:
        given = harness.begin()
        if given.failure or given.judgement.form or given.judgement.mutation or given.judgement.aliasing:
            return None
        if given.wrong and not idea.lowers_precision:
            return None
        trials = _whole_range_trials(harness, given)
        failures = _failed_in_lower_precision if idea.lowers_precision else _failed_trials
        if failed := [*itertools.islice(failures(harness, trials), _MOST_NAMED)]:
            return Vetted(differs_on=_join_labels(trial.label for trial in failed))
        if not idea.lowers_precision and _differs_on_ignored_labels(harness, given):
            return Vetted(differs_on=f"labels of {IGNORED_LABEL}")
        caveats = () if idea.lowers_precision else _training_caveats(harness)
        return Vetted(given.judgement.max_error, caveats)
    except (ReferenceFailed, RequestFailed):
        return None
    finally:
        harness.close()


def _whole_range_trials(harness: Harness, given: TrialResult) -> list[Trial]:
    """Return trials over each dtype's whole range, whichever values the call was given with."""
    small = harness.small_sizes
    dtypes = [dtype_of(spec.dtype or "f32") for spec in given.built.specs]
    floating = [dtype.name for dtype in dtypes if dtype.kind == "float"]
    first_floating = floating[0] if floating else "float32"
    scales = _FAR_SCALES.get(first_floating, _FAR_SCALES["float32"])

    trials = [*variations.values(small, first_floating), *variations.special(small)]
    if len(floating) > 1:  # those put NaN and infinities only into the first input
        trials += [_varied(trial, first_only=False) for trial in variations.special(small)]
    trials += [Trial(f"values around {scale:g}", Variation("normal", scale), small) for scale in scales]
    trials.append(Trial("small negative integers", Variation(integers=(-2, 2)), small))
    trials.append(Trial("masks that are all true", Variation(masks="ones"), small))
    trials.append(Trial("masks that are all false", Variation(masks="zeros"), small))
    if small:  # at the given sizes too, since a longer sum wraps sooner
        trials.append(Trial("large integers", Variation(integers="any_bits")))
    return [*harness.match.distinct(_varied(trial, ignores_ranges=True) for trial in trials)]


def _varied(trial: Trial, **changes: bool) -> Trial:
    """Return the trial with some fields of its variation changed."""
    return replace(trial, variation=replace(trial.variation, **changes))  # type: ignore[arg-type]


def _failed_trials(harness: Harness, trials: Iterable[Trial], only_finiteness: bool = False) -> Iterator[Trial]:
    """Yield the trials on which the candidate is wrong or raises. One that the original refuses is left out."""
    for trial in trials:
        with contextlib.suppress(ReferenceFailed):
            if not harness.run_trial(trial, only_finiteness=only_finiteness).is_right:
                yield trial


def _failed_in_lower_precision(harness: Harness, trials: Sequence[Trial]) -> Iterator[Trial]:
    """Yield the trials that a candidate in lower precision fails.

    Its floats may differ. But its integers must not wrap, and on ordinary values it must stay finite where the original
    does: float64 is often there to keep an exponential or a tiny epsilon in range.
    """
    yield from _failed_trials(harness, (trial for trial in trials if trial.variation.integers))
    yield from _failed_trials(harness, filter(_is_ordinary, trials), only_finiteness=True)


def _is_ordinary(trial: Trial) -> bool:
    """Return whether a trial has only values that any model may meet: moderate ones, zeros, and masks."""
    variation = trial.variation
    if variation.values == "normal":
        return 1 <= (variation.scale or 1) <= _MOST_ORDINARY_SCALE
    return variation.values in ("zeros", "masked") or bool(variation.masks)


def _differs_on_ignored_labels(harness: Harness, given: TrialResult) -> bool:
    """Return whether the candidate is wrong or raises where some integers are the label that losses ignore."""
    if harness.settings.device != "cpu":  # an index out of range would end a GPU's process
        return False
    for number in range(given.built.integer_inputs):
        with contextlib.suppress(ReferenceFailed):
            trial = Trial("", sizes=harness.small_sizes)
            if not harness.run_trial(trial, sentinel=(number, IGNORED_LABEL)).is_right:
                return True
    return False


def _training_caveats(harness: Harness) -> tuple[str, ...]:
    """Return a caveat if the candidate's gradients differ from the original's or are missing, and else none."""
    for variation, caveat in (
        (variations.NORMAL, "its gradient differs"),
        (variations.TIES, GRADIENT_AT_TIES),
        (Variation("zeros"), "its gradient differs where all values are zero, as in padding"),
    ):
        with contextlib.suppress(ReferenceFailed):
            result = harness.run_trial(Trial("", variation, harness.small_sizes), backward=True)
            if not result.is_right or result.judgement.missing_part:
                return (caveat,)
    return ()


def _join_labels(labels: Iterable[str]) -> str:
    """Join labels of trials: `values with NaN` and `values with infinity` become `values with NaN or infinity`."""
    ends_by_start: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        start = next((start for start in _SHARED_STARTS if label.startswith(start)), "")
        ends_by_start.setdefault(start, []).append(label.removeprefix(start))
    return ", ".join(start + (" or " if start else ", ").join(ends) for start, ends in ends_by_start.items())
