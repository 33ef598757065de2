"""A problem in KernelBench's form with one solution, and how their files' constants change for a trial."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.base.publishing import public_path, runnable_path
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.correctness.matches import (
    BEYOND_INT32,
    INTERPRETED_ELEMENTS,
    LEAST_LITERAL,
    Group,
    Match,
    Sizes,
    Trial,
    keys_by_value,
)
from benchmark.correctness.messages import BuiltSide, ProblemCase, ProblemSizes
from benchmark.correctness.requests import FitProblem
from benchmark.process.pool import Pool

# These count the elements of all that one call of a problem holds and makes.
_PROBLEM_ELEMENTS_ON_CPU = 2**23
_PROBLEM_ELEMENTS_ON_DEVICE = 2**26
_SMALL_PROBLEM_ELEMENTS = 2**18  # in all trials but those of the given sizes
_FULL_SIZE_AIM = 2**20  # where one size is as the file has it, the others shrink towards this
_FULL_SIZE_LIMIT = 2**26  # and if that still leaves more than this, the size is not tried


class ProblemMatch(Match):
    """A problem in KernelBench's form, and a solution. The key of a size is the name of a constant in its file."""

    reference: ProblemCase
    candidate: ProblemCase

    def __init__(self, problem: str, solution: str, constants: Mapping[str, Any], backend: str = "eager") -> None:
        reference = ProblemCase(name=problem, op=public_path(problem), fixed=tuple(constants.items()))
        super().__init__(reference, replace(reference, solution=solution), backend)
        self._users_constants = dict(constants)
        if not Path(problem).samefile(solution) and b"ModelNew" not in Path(solution).read_bytes():
            self.remark = "the file has no ModelNew, so its Model is the candidate"

    def start(self, pool: Pool, launch: Launch, device: str) -> None:
        """Shrink the problem until it fits the device. Its sizes then count as the given ones."""
        elements = _PROBLEM_ELEMENTS_ON_CPU if device == "cpu" else _PROBLEM_ELEMENTS_ON_DEVICE
        self._query = partial(pool.query, launch)
        fit = self._query(FitProblem(self.reference, elements, [*self._users_constants]))
        self._original = fit.original
        self._of_inputs = fit.of_inputs
        self.sizes = fit.fitted
        self.small = self._fit(self.sizes, _SMALL_PROBLEM_ELEMENTS).fitted
        # Each size of an input is a group by itself, and another with the constants that equal it.
        singles = [[name] for name in self._of_inputs if self.sizes[name] > 1]
        equals = keys_by_value({name: size for name, size in self.sizes.items() if size >= LEAST_LITERAL})
        tied = [group for group in equals if len(group) > 1 and any([name] in singles for name in group)]
        self.groups = singles + tied
        self.shrinkage = ", ".join(
            f"{name} from {self._original[name]} to {self.sizes[name]}" for name in self._shrunk_constants()
        )

    def _shrunk_constants(self) -> list[str]:
        """Return the names of the constants that had to change for the problem to fit."""
        return [name for name, size in self._original.items() if size != self.sizes[name]]

    def _fit(self, sizes: Sizes, elements: int, pinned: Sequence[str] = ()) -> ProblemSizes:
        """Shrink these sizes, except the pinned ones, until a call takes about so many elements."""
        return self._query(FitProblem(self._in_trial(self.reference, Trial("", sizes=sizes)), elements, pinned))

    def shrink_for_interpreter(self) -> None:
        self.small = self._fit(self.small, INTERPRETED_ELEMENTS).fitted

    def at_full_size(self, may_grow: bool) -> dict[str, Sizes | None]:
        return {name: self._with_full_size(name) if may_grow else None for name in self._shrunk_constants()}

    def _with_full_size(self, name: str) -> Sizes | None:
        """Return small sizes in which one constant is as the file has it, or None if that does not fit.

        The constant goes back by itself or, where it is tied to others, with its equals.
        """
        equals = tuple(other for other, size in self._original.items() if size == self._original[name])
        for restored in dict.fromkeys([(name,), equals]):
            sizes = {**self.small, **{other: self._original[other] for other in restored}}
            fit = self._fit(sizes, _FULL_SIZE_AIM, restored)
            if fit.cost <= _FULL_SIZE_LIMIT:
                return fit.fitted
        return None

    def beyond_int32(self) -> Sizes | None:
        """Return sizes with a huge batch. Its factor comes from the cost, which counts a few tensors like the input."""
        cost = self._fit(self.small, _SMALL_PROBLEM_ELEMENTS).cost
        factor = math.ceil(16 * BEYOND_INT32 / max(cost, 1))
        if not self.batch_group:
            return None
        return {**self.small, **{name: self.small[name] * factor for name in self.batch_group}}

    def _in_trial(self, case: ProblemCase, trial: Trial) -> ProblemCase:
        """Return the problem or the solution with a trial's constants and variation."""
        changed = {name: size for name, size in (trial.sizes or self.sizes).items() if size != self._original[name]}
        return replace(case, fixed=tuple((self._users_constants | changed).items()), variation=trial.variation)

    def references(self, trial: Trial) -> list[Case]:
        return [self._in_trial(self.reference, trial)]

    def candidates(
        self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False, reference: Case | None = None
    ) -> list[Case]:
        return [self._in_trial(self.candidate, trial)]

    def command_words(self, reference: Case, candidate: Case) -> list[str]:
        return [runnable_path(self.reference.name), runnable_path(str(self.candidate.solution)), *reference.flags]

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(f"{name}={sizes[name]}" for name in self._of_inputs)

    @property
    def batch_group(self) -> Group:
        """The first constant of the file that sets an input's size."""
        return next((group for group in self.groups if len(group) == 1), [])

    @property
    def row_group(self) -> Group:
        """The last constant of the file that sets an input's size."""
        return next((group for group in reversed(self.groups) if len(group) == 1), [])
