"""The one judge of whether an answer is right: for `verify`, `ab`, backends, models and advice.

Its cheap level knows only the reference's answer, and allows for rounding at that size. What fails there is judged
again by the thorough level, which runs the reference in float64 and on nudged inputs. That can only allow more.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.correctness.worker.distance import is_equal, is_inexact
from benchmark.correctness.worker.perturbations import (
    Alteration,
    Perturbation,
    coarsest,
    parting_ties,
    rounded_to,
    widened,
)
from benchmark.correctness.worker.tolerance import ExactMatch, Measured, Tolerance, usual_size
from benchmark.process.messages import Difference

Named = Mapping[str, Tensor]
Rerun = Callable[[Alteration], Named]  # the reference on altered inputs and weights; it may raise
_Piece = tuple[str, int]  # a tensor's name, and its first element

_PIECE = 2**18  # elements that are widened at once
_PIECES_AT_ONCE = 2**8  # whose yardsticks are held together, in 1 GB
_MOST_PERTURBATIONS = 6  # pairs, each one way and back
_FEW = 16  # elements, which may stay in doubt by chance; more will not
_MOST_FRUITLESS, _MANY = 2, 1000  # one fruitless nudge is enough for so many elements
_OF_OTHERS = 1 / 16  # a gradient that cancels to nothing keeps the noise of its terms, which the others show
# A gradient that is zero in theory, as a bias's before a norm, is all rounding, of terms that may dwarf the others.
_VANISHED, _OF_TERMS = 1e-9, 64
_OTHER_DRAWS = 0.01  # of an output's size: float64 is further off than that if it draws other random numbers


@dataclass(frozen=True)
class JudgeOptions:
    """What a judge is told of the call."""

    rounding: torch.dtype | None = None  # a dtype that a side computes in, whichever its results have
    mixes_dtypes: bool = False  # then indices are not compared
    step_share: float = 0.0  # of the elements, which another dtype may put on the other side of a step
    by_magnitudes: bool = False  # signs are arbitrary
    gradients: Collection[str] = ()  # the names of those
    is_random: bool = False
    orders_ties: bool = False  # an index must be the reference's, even among equal values
    parts_ties: bool = False  # any index among equal values will do, also among integers
    nan_counts: bool = True  # otherwise the reference has made it out of nothing, and any answer will do
    may_overflow: bool = False  # the inputs are so large that NaN will do for an infinity
    input_size: float = 0.0  # by which an answer of zeros is measured


class Errors(NamedTuple):
    largest: float | None
    problems: dict[str, str]  # by the name of each wrong tensor

    @property
    def difference(self) -> Difference:
        is_finite = self.largest is not None and math.isfinite(self.largest)
        return Difference(self.largest if is_finite else None, next(iter(self.problems.values()), None))


class Judge:
    """Holds a reference's answer, `own`. Answers are judged where they have its names and shapes."""

    def __init__(self, own: Named, terms: JudgeOptions, rerun: Rerun | None = None) -> None:
        self.own, self._terms, self._rerun = {name: one.contiguous() for name, one in own.items()}, terms, rerun
        self._tolerances: dict[_Piece, Tolerance | ExactMatch] = {}
        self._perturbations = 0
        self._sizes: dict[tuple[str, bool], float] = {}

    def cheaply(self, answers: Named) -> Errors:
        return self._summed(self._cheap_measures(self._flat(answers)))

    def errors(self, answers: Named) -> Errors:
        """Judge thoroughly only what fails the cheap level. The largest error is against the reference's own answer."""
        flat = self._flat(answers)
        found = self._cheap_measures(flat)
        largest = self._summed(found).largest
        if self._rerun and (doubts := [piece for piece, one in found.items() if one.wrong]):
            found |= self._thorough_measures(flat, doubts)
        return Errors(largest, self._summed(found).problems)

    def thoroughly(self, answers: Named) -> Errors:
        """The largest error is against float64."""
        flat = self._flat(answers)
        return self._summed(self._thorough_measures(flat, [*self._pieces(flat)]))

    @cached_property
    def exact(self) -> Named | None:
        """The reference's answer in float64, if it runs in that."""
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            found = self._rerun_with(widened)
        finally:
            torch.set_default_dtype(usual)
        if found and self._terms.is_random:
            pairs = [(one.double(), found[name]) for name, one in self.own.items() if not one.is_complex()]
            if any(usual_size(ours - theirs) > _OTHER_DRAWS * usual_size(theirs) for ours, theirs in pairs):
                return None
        return found

    # Pieces

    def _flat(self, answers: Named) -> dict[str, Tensor]:
        return {
            name: answers[name].reshape(-1)
            for name, own in self.own.items()
            if name in answers and answers[name].shape == own.shape
            if not self._terms.mixes_dtypes or (is_inexact(own) and is_inexact(answers[name]))
        }

    def _pieces(self, flat: Named) -> Iterator[_Piece]:
        return ((name, start) for name, one in flat.items() for start in range(0, max(len(one), 1), _PIECE))

    def _part(self, tensors: Named, piece: _Piece) -> Tensor:
        part = tensors[piece[0]].reshape(-1)[piece[1] : piece[1] + _PIECE]
        return part.abs() if self._terms.by_magnitudes and is_inexact(part) else part

    def _summed(self, found: Mapping[_Piece, Measured]) -> Errors:
        by_name: dict[str, list[Measured]] = {}
        for (name, _), measured in found.items():
            by_name.setdefault(name, []).extend([measured] if measured.wrong else [])
        problems = {}
        for name, measures in by_name.items():
            wrong, count = sum(one.wrong for one in measures), self.own[name].numel()
            if wrong > self._terms.step_share * count:
                problems[name] = f"{name} {max(measures).words}, in {min(wrong, count):,} of {count:,} elements"
        return Errors(max((one.largest for one in found.values()), default=None), problems)

    # Yardsticks

    def _usual_size(self, name: str, tensors: Named) -> float:
        if (key := (name, tensors is self.own)) not in self._sizes:
            self._sizes[key] = usual_size(tensors[name]) if is_inexact(tensors[name]) else 0.0
        return self._sizes[key]

    def _size(self, name: str, exact: Named) -> float:
        size, related = self._usual_size(name, exact), self._terms.gradients if name in self._terms.gradients else ()
        others = max((self._usual_size(one, exact) for one in related if one in exact), default=0)
        if not size:  # zeros have no size of their own for a candidate's rounding to be measured by
            return max(others * _OF_OTHERS, self._terms.input_size)
        return max(size, others * (_OF_TERMS if size < _VANISHED * others else _OF_OTHERS))

    def _tolerance(self, piece: _Piece, exact: Named) -> Tolerance | ExactMatch:
        own, terms = self._part(self.own, piece), self._terms
        precise = own if exact is self.own else self._part(exact, piece)
        if not is_inexact(own):
            return ExactMatch(own, precise, terms.orders_ties)
        dtype, size = coarsest([own.dtype, terms.rounding]), self._size(piece[0], exact)
        if piece[0] in terms.gradients:  # backward starts from about 1, and float64 itself rounds at that size
            size = max(size, torch.finfo(torch.float64).eps / torch.finfo(dtype).eps)
        return Tolerance(own, precise, dtype, size, terms.nan_counts, terms.may_overflow)

    def _cheap_measures(self, flat: Named) -> dict[_Piece, Measured]:
        return {
            piece: Measured(0.0, 0)
            if is_equal(part := self._part(flat, piece), self._part(self.own, piece))
            else self._tolerance(piece, self.own).measure(part)
            for piece in self._pieces(flat)
        }

    def _thorough_measures(self, flat: Named, pieces: Sequence[_Piece]) -> dict[_Piece, Measured]:
        """Once a batch of pieces is wrong, the rest is not looked at."""
        found: dict[_Piece, Measured] = {}
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            found |= self._measure_batch(flat, pieces[start : start + _PIECES_AT_ONCE])
            if self._summed(found).problems:
                break
        return found

    def _measure_batch(self, flat: Named, pieces: Sequence[_Piece]) -> dict[_Piece, Measured]:
        """Nudges go on for as long as they explain anything."""
        if not self._tolerances.keys() >= set(pieces):
            self._tolerances = {piece: self._tolerance(piece, self.exact or self.own) for piece in pieces}
            self._perturbations = 0
        found: dict[_Piece, Measured] = {}
        before, fruitless = math.inf, 0
        while True:
            found |= {piece: self._tolerances[piece].measure(self._part(flat, piece)) for piece in pieces}
            pieces = [piece for piece in pieces if found[piece].wrong]
            wrong = sum(found[piece].wrong for piece in pieces)
            fruitless += (wrong > max(_FEW, 0.9 * before)) + (wrong > max(_MANY, 0.9 * before))
            if (
                not (wrong and self._rerun)
                or self._perturbations >= _MOST_PERTURBATIONS
                or fruitless >= _MOST_FRUITLESS
            ):
                return found
            before = wrong
            self._perturb()

    # Other runs of the reference

    def _perturb(self) -> None:
        self._perturbations += 1
        coarse, moves_integers = self._terms.rounding, all(map(is_inexact, self.own.values()))
        alterations: list[Alteration] = [
            Perturbation(self._perturbations, sign, coarse, moves_integers) for sign in (1, -1)
        ]
        alterations += [rounded_to(coarse)] if coarse and self._perturbations == 1 else []
        for rerun_result in filter(None, map(self._rerun_with, alterations)):
            for piece, tolerance in self._tolerances.items():
                tolerance.allow_for(self._part(rerun_result, piece))
        indices = [piece for piece in self._tolerances if self.own[piece[0]].dtype == torch.int64]
        trials = (2 * self._perturbations, 2 * self._perturbations + 1) if indices and self._terms.parts_ties else ()
        for rerun_result in filter(None, (self._rerun_with(parting_ties(trial, coarse)) for trial in trials)):
            for piece in (piece for piece in indices if rerun_result[piece[0]].dtype == torch.int64):
                self._tolerances[piece].allow_for(self._part(rerun_result, piece))

    def _rerun_with(self, alter: Alteration) -> Named | None:
        """Return None if the reference does not run on the altered inputs, or is then another call."""
        if self._rerun is None:
            return None
        try:
            with alter if isinstance(alter, Perturbation) else contextlib.nullcontext():
                found = self._rerun(alter)
        except Exception:
            return None
        is_alike = all(name in found and found[name].shape == one.shape for name, one in self.own.items())
        return {name: found[name].contiguous() for name in self.own} if is_alike else None
