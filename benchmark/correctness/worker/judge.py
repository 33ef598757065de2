"""The one judge of whether an answer is right: for `verify`, `ab`, backends, models and advice.

An answer is right if rounding can explain how it differs from the reference's. In each element,

    |candidate - exact| <= margin * noise

where `tolerance.py` defines the noise and the margins. Finding the noise takes further runs of the reference, so the
judge gathers its evidence in three steps, and stops as soon as the answer passes:

1. The *cheap* level runs nothing. It takes the reference's own answer as exact, and one rounding step as the noise.
2. The *thorough* level runs the reference in float64. That becomes the exact answer, and the reference's own error
   against it joins the noise.
3. It then runs the reference on inputs that are moved by a few rounding steps, and how far the answer moves joins the
   noise too. This is repeated, up to six times, for as long as it excuses more elements.

Example: the reference adds 1000, 0.001 and -1000 in float32, in that order, and gets 0.000977. A candidate that adds
the large terms first gets 0.001. At step 1 the noise is 2.3e-10 and the candidate is 100,000 times that far off, so it
is in doubt. Step 2 shows that the exact sum is 0.001 and that the reference itself errs by 2.3e-5, so the candidate
passes. One that gets 0.1 is still 4,000 times the noise off. Step 3 raises the noise to 2.3e-4, the rounding of the
large terms. That leaves 430 times the noise, where float32 allows 128, so it fails.

Tensors are judged in chunks, so that their copies in float64 stay small.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.correctness.worker.distance import is_equal, is_inexact
from benchmark.correctness.worker.perturbations import (
    Alteration,
    Perturbation,
    breaking_ties,
    coarsest,
    rounded_to,
    widened,
)
from benchmark.correctness.worker.tolerance import Deviation, IntegerTolerance, Tolerance, typical_size
from benchmark.process.messages import Difference

NamedTensors = Mapping[str, Tensor]
Rerun = Callable[[Alteration], NamedTensors]  # runs the reference on altered inputs and weights; it may raise

_CHUNK_ELEMENTS = 2**18  # are widened to float64 at once
_CHUNKS_AT_ONCE = 2**8  # their tolerances are held together, in 1 GB

_MOST_PERTURBATIONS = 6  # each is a pair of runs, with the inputs moved in opposite directions
# A perturbation is fruitless if it leaves more than this share of the wrong elements wrong.
_FRUITLESS_SHARE = 0.9
_FEW_ELEMENTS = 16  # may stay wrong by chance, so no perturbation counts as fruitless for them
_MANY_ELEMENTS = 1000  # for more than these, a fruitless perturbation counts twice
_MOST_FRUITLESS = 2

# A gradient that cancels to nothing keeps the noise of its terms, whose size the other gradients show. So its size is
# taken to be at least this share of the largest one's.
_LEAST_GRADIENT_SHARE = 1 / 16
# Below this share a gradient is zero in theory, as a bias's is before a norm, and all that it holds is rounding.
_VANISHED_SHARE = 1e-9
_VANISHED_TERMS_FACTOR = 64  # the terms of such a gradient may dwarf the other gradients by so much

_OTHER_DRAWS_SHARE = 0.01  # of an output's size: float64 is further off than that if it draws other random numbers


@dataclass(frozen=True)
class JudgeOptions:
    """What a judge is told about the call whose answers it compares."""

    rounding: torch.dtype | None = None  # a dtype that a side computes in, whichever its results have
    mixes_dtypes: bool = False  # the sides compute in different dtypes, so integer outputs are not compared
    excused_share: float = 0.0  # of the elements may be wrong, since another dtype can put them across a discontinuity
    by_magnitudes: bool = False  # signs are arbitrary, as those of singular vectors are
    gradients: Collection[str] = ()  # the names of the tensors that are gradients
    is_random: bool = False  # the reference draws random numbers
    orders_ties: bool = False  # an index must be the reference's, even among equal values
    breaks_ties: bool = False  # any index among equal values will do, also among integers
    is_unordered: bool = False  # the reference sorts or selects, so that holds among zeros, infinities and NaNs too
    nan_counts: bool = True  # a NaN must stay one; otherwise the reference has made it, and any answer will do
    may_overflow: bool = False  # the inputs are so large that NaN will do for an infinity
    input_size: float = 0.0  # the inputs' typical size, by which an answer of zeros is measured


class Errors(NamedTuple):
    """What a judge has found in an answer."""

    max_error: float | None  # None: no tensor could be compared
    problems: dict[str, str]  # for the name of each wrong tensor, a sentence on how it is wrong

    @property
    def difference(self) -> Difference:
        """The largest error, unless it is infinite, and the first problem."""
        is_finite = self.max_error is not None and math.isfinite(self.max_error)
        return Difference(self.max_error if is_finite else None, next(iter(self.problems.values()), None))


class _Chunk(NamedTuple):
    """Consecutive elements of a flattened tensor."""

    name: str
    start: int


class Judge:
    """Compares answers with a reference's. Only tensors that have the reference's names and shapes are looked at.

    `native` is the reference's answer in its own dtype. Without `rerun`, nothing but a rounding step is allowed for.
    """

    def __init__(self, native: NamedTensors, options: JudgeOptions, rerun: Rerun | None = None) -> None:
        self._native = {name: tensor.contiguous() for name, tensor in native.items()}
        self._options = options
        self._rerun = rerun
        self._tolerances: dict[_Chunk, Tolerance | IntegerTolerance] = {}  # of the last batch, kept for the next answer
        self._perturbations = 0  # that those tolerances allow for
        self._typical_sizes: dict[tuple[str, bool], float] = {}

    def compare_cheaply(self, answers: NamedTensors) -> Errors:
        """Judge at the cheap level alone. The largest error is against the reference's own answer."""
        return self._summarise(self._measure_cheaply(self._comparable(answers)))

    def compare(self, answers: NamedTensors) -> Errors:
        """Judge cheaply, and then thoroughly what has failed. The largest error is against the reference's answer."""
        flat = self._comparable(answers)
        deviations = self._measure_cheaply(flat)
        max_error = self._summarise(deviations).max_error
        doubtful = [chunk for chunk, deviation in deviations.items() if deviation.wrong_elements]
        if self._rerun and doubtful:
            deviations |= self._measure_thoroughly(flat, doubtful)
        return Errors(max_error, self._summarise(deviations).problems)

    def compare_thoroughly(self, answers: NamedTensors) -> Errors:
        """Judge everything at the thorough level. The largest error is against float64."""
        flat = self._comparable(answers)
        return self._summarise(self._measure_thoroughly(flat, _chunks(flat)))

    @cached_property
    def exact(self) -> NamedTensors | None:
        """The reference's answer in float64. None if it does not run in that, or draws other random numbers there."""
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            exact = self._rerun_with(widened)
        finally:
            torch.set_default_dtype(default_dtype)
        if exact and self._options.is_random and self._has_drawn_otherwise(exact):
            return None
        return exact

    def _has_drawn_otherwise(self, exact: NamedTensors) -> bool:
        """Return whether the answer in float64 is too far off to come from the same random numbers."""
        return any(
            typical_size(native.double() - exact[name]) > _OTHER_DRAWS_SHARE * typical_size(exact[name])
            for name, native in self._native.items()
            if not native.is_complex()
        )

    # Chunks

    def _comparable(self, answers: NamedTensors) -> dict[str, Tensor]:
        """Return the answer's tensors that can be compared with the reference's, flattened."""
        flat = {}
        for name, native in self._native.items():
            if name not in answers or answers[name].shape != native.shape:
                continue
            if not self._options.mixes_dtypes or (is_inexact(native) and is_inexact(answers[name])):
                flat[name] = answers[name].reshape(-1)
        return flat

    def _values(self, tensors: NamedTensors, chunk: _Chunk) -> Tensor:
        """Return a chunk's values, or their magnitudes if signs are arbitrary."""
        values = tensors[chunk.name].reshape(-1)[chunk.start : chunk.start + _CHUNK_ELEMENTS]
        return values.abs() if self._options.by_magnitudes and is_inexact(values) else values

    def _summarise(self, deviations: Mapping[_Chunk, Deviation]) -> Errors:
        """Merge the chunks' deviations into the largest error and a sentence for each wrong tensor."""
        by_name: dict[str, list[Deviation]] = {}
        for chunk, deviation in deviations.items():
            by_name.setdefault(chunk.name, []).append(deviation)
        problems = {}
        for name, tensor_deviations in by_name.items():
            failing = [deviation for deviation in tensor_deviations if deviation.wrong_elements]
            wrong = sum(deviation.wrong_elements for deviation in failing)
            count = self._native[name].numel()
            if wrong > self._options.excused_share * count:
                wrong = min(wrong, count)  # the two parts of a complex number have counted separately
                problems[name] = f"{name} {max(failing).description}, in {wrong:,} of {count:,} elements"
        return Errors(max((deviation.max_error for deviation in deviations.values()), default=None), problems)

    # Tolerances

    def _typical_size(self, name: str, tensors: NamedTensors) -> float:
        """Return the typical size of a tensor in the native or the exact answer. It is worked out once."""
        key = (name, tensors is self._native)
        if key not in self._typical_sizes:
            self._typical_sizes[key] = typical_size(tensors[name]) if is_inexact(tensors[name]) else 0.0
        return self._typical_sizes[key]

    def _rounding_size(self, name: str, exact: NamedTensors) -> float:
        """Return the size at which a tensor is taken to round: its typical one, or more if it may have cancelled."""
        size = self._typical_size(name, exact)
        gradients = self._options.gradients
        largest_gradient = 0.0
        if name in gradients:
            sizes = [self._typical_size(gradient, exact) for gradient in gradients if gradient in exact]
            largest_gradient = max(sizes, default=0.0)
        if not size:  # zeros have no size of their own for a candidate's rounding to be measured by
            return max(largest_gradient * _LEAST_GRADIENT_SHARE, self._options.input_size)
        if size < _VANISHED_SHARE * largest_gradient:
            return largest_gradient * _VANISHED_TERMS_FACTOR
        return max(size, largest_gradient * _LEAST_GRADIENT_SHARE)

    def _new_tolerance(self, chunk: _Chunk, exact: NamedTensors) -> Tolerance | IntegerTolerance:
        """Return a chunk's tolerance before any perturbation. At the cheap level, `exact` is the native answer."""
        options = self._options
        native_values = self._values(self._native, chunk)
        exact_values = native_values if exact is self._native else self._values(exact, chunk)
        if not is_inexact(native_values):
            return IntegerTolerance(native_values, exact_values, options.orders_ties)
        dtype = coarsest([native_values.dtype, options.rounding])
        size = self._rounding_size(chunk.name, exact)
        if chunk.name in options.gradients:  # backward starts from about 1, and float64 itself rounds at that size
            size = max(size, torch.finfo(torch.float64).eps / torch.finfo(dtype).eps)
        return Tolerance(native_values, exact_values, dtype, size, options.nan_counts, options.may_overflow)

    # The two levels

    def _measure_cheaply(self, flat: NamedTensors) -> dict[_Chunk, Deviation]:
        """Measure every chunk against the reference's own answer, allowing for one rounding step."""
        deviations = {}
        for chunk in _chunks(flat):
            values = self._values(flat, chunk)
            if is_equal(values, self._values(self._native, chunk)):
                deviations[chunk] = Deviation(0.0, 0)
            else:
                deviations[chunk] = self._new_tolerance(chunk, self._native).measure(values)
        return deviations

    def _measure_thoroughly(self, flat: NamedTensors, chunks: Sequence[_Chunk]) -> dict[_Chunk, Deviation]:
        """Measure the chunks against float64, in batches. Once a batch is wrong, the rest is not looked at."""
        deviations: dict[_Chunk, Deviation] = {}
        for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
            deviations |= self._measure_batch(flat, chunks[start : start + _CHUNKS_AT_ONCE])
            if self._summarise(deviations).problems:
                break
        return deviations

    def _measure_batch(self, flat: NamedTensors, chunks: Sequence[_Chunk]) -> dict[_Chunk, Deviation]:
        """Measure the chunks, and perturb the reference for as long as that excuses more of their elements."""
        if not self._tolerances.keys() >= set(chunks):
            self._tolerances = {chunk: self._new_tolerance(chunk, self.exact or self._native) for chunk in chunks}
            self._perturbations = 0
        deviations: dict[_Chunk, Deviation] = {}
        wrong_before = math.inf
        fruitless = 0
        while True:
            for chunk in chunks:
                deviations[chunk] = self._tolerances[chunk].measure(self._values(flat, chunk))
            chunks = [chunk for chunk in chunks if deviations[chunk].wrong_elements]
            wrong = sum(deviations[chunk].wrong_elements for chunk in chunks)
            if wrong > _FEW_ELEMENTS and wrong > _FRUITLESS_SHARE * wrong_before:
                fruitless += 2 if wrong > _MANY_ELEMENTS else 1
            gives_up = self._perturbations >= _MOST_PERTURBATIONS or fruitless >= _MOST_FRUITLESS
            if not wrong or not self._rerun or gives_up:
                return deviations
            wrong_before = wrong
            self._perturbations += 1
            self._allow_for_perturbation()
            if self._options.breaks_ties or self._options.is_unordered:
                self._allow_for_broken_ties()

    # Other runs of the reference

    def _allow_for_perturbation(self) -> None:
        """Run the reference on inputs that are moved one way and then the other, and widen all tolerances by that."""
        rounding = self._options.rounding
        moves_integers = all(map(is_inexact, self._native.values()))
        alterations: list[Alteration] = [
            Perturbation(self._perturbations, sign, rounding, moves_integers) for sign in (1, -1)
        ]
        if rounding and self._perturbations == 1:
            alterations.append(rounded_to(rounding))
        for alteration in alterations:
            if perturbed := self._rerun_with(alteration):
                for chunk, tolerance in self._tolerances.items():
                    tolerance.allow_for(self._values(perturbed, chunk))

    def _allow_for_broken_ties(self) -> None:
        """Run the reference twice on inputs without ties, and excuse the indices that then change."""
        indices = [chunk for chunk in self._tolerances if self._native[chunk.name].dtype == torch.int64]
        if not indices:
            return
        for draw in (2 * self._perturbations, 2 * self._perturbations + 1):
            if perturbed := self._rerun_with(breaking_ties(draw, self._options.rounding, self._options.is_unordered)):
                for chunk in indices:
                    if perturbed[chunk.name].dtype == torch.int64:
                        self._tolerances[chunk].allow_for(self._values(perturbed, chunk))

    def _rerun_with(self, alter: Alteration) -> NamedTensors | None:
        """Return the reference's answer on altered inputs. None if it raises, or if its outputs get other shapes."""
        if self._rerun is None:
            return None
        try:
            with alter if isinstance(alter, Perturbation) else contextlib.nullcontext():
                answer = self._rerun(alter)
        except Exception:
            return None
        if not all(name in answer and answer[name].shape == native.shape for name, native in self._native.items()):
            return None
        return {name: answer[name].contiguous() for name in self._native}


def _chunks(flat: NamedTensors) -> list[_Chunk]:
    """Return the chunks that cover flat tensors. An empty tensor has one."""
    return [
        _Chunk(name, start) for name, tensor in flat.items() for start in range(0, max(len(tensor), 1), _CHUNK_ELEMENTS)
    ]
