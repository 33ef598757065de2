"""A reference and a candidate, and their cases in each trial."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, one_line
from benchmark.base.publishing import public_path, runnable_path
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, rebuild, tensors_of, with_tensors
from benchmark.correctness.messages import BuiltSide, ProblemCase, Variation
from benchmark.correctness.messages import ProblemSizes as FittedSizes
from benchmark.correctness.requests import FitProblem
from benchmark.process.pool import Pool
from benchmark.rules.domains import WHOLE

Sizes = Mapping[Any, int]

_SMALL_ELEMENTS = 2**17  # of a call's inputs, in all trials but those of the given sizes
# Of all that a problem's call holds and makes: on a CPU, on an accelerator, and in those other trials.
_FITTING, _FITTING_DEVICE, _FITTING_SMALL = 2**23, 2**26, 2**18
_INTERPRETED_ELEMENTS, _INTERPRETED_ROWS = 2**12, 4  # Triton's interpreter takes milliseconds for each program
_FITTING_EXTENT, _MOST_FOR_AN_EXTENT = 2**20, 2**26  # where one of a problem's sizes is as its file has it
_BEYOND_INT32 = 2**31 + 2**28
_LEAST_LITERAL = 4  # a smaller number in a call is more often a dimension than a size


@dataclass(frozen=True)
class Trial:
    label: str
    variation: Variation = field(default_factory=Variation)
    sizes: Sizes | None = None  # None: the given ones
    dtype: str | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in (self.sizes or {}).values()


GIVEN = Trial("")


class Match(ABC):
    """Cases come as alternatives: a reference takes the first that it runs on, and a candidate its best."""

    sizes: Sizes
    small: Sizes
    groups: list[list[Hashable]]  # sizes that may have to change together
    shrunk = ""  # how the given sizes differ from those that were asked for
    remark = ""
    is_varied = True  # otherwise it is tried only on the given inputs

    def __init__(self, reference: Case, candidate: Case, backend: str = "eager") -> None:
        self.reference, self.candidate, self.backend = reference, candidate, backend
        self.is_one_call = reference is candidate  # it was given once, for two settings

    def start(self, pool: Pool, launch: Launch, device: str) -> None:  # noqa: B027
        """Before the first trial."""

    def learn(self, built: BuiltSide) -> None:  # noqa: B027
        """From the reference on the given inputs."""

    def shrink_for_interpreter(self) -> None:  # noqa: B027
        """Make `small` smaller still."""

    def real_extents(self, may_grow: bool) -> dict[str, Sizes | None]:
        """For each size that was shrunk to fit, sizes in which it is as it was; None if those would not fit."""
        return {}

    def beyond_int32(self) -> Sizes | None:
        """Return sizes with so large a batch that an input has more than 2^31 elements."""
        return None

    def table_beyond_int32(self) -> tuple[Sizes, int] | None:
        """Return sizes at which a table that is read by index has more than 2^31 elements, and its last row."""
        return None

    def specs_of(self, trial: Trial) -> list[T]:
        """Return the inputs of a call, without asking the reference."""
        return []

    @abstractmethod
    def references(self, trial: Trial) -> list[Case]: ...

    @abstractmethod
    def candidates(self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False) -> list[Case]: ...

    @abstractmethod
    def words(self, reference: Case, candidate: Case) -> list[str]:
        """What names these cases on the command line."""

    @abstractmethod
    def describe(self, sizes: Sizes) -> str: ...

    def apart(self, sizes: Sizes) -> list[Sizes]:
        """In which one size leaves its group."""
        return []

    def may_square(self, keys: list[Hashable]) -> bool:
        """Whether an input may grow with the square of these sizes."""
        return True

    @property
    @abstractmethod
    def ends(self) -> tuple[list[Hashable], list[Hashable]]:
        """The groups that are most likely a batch's size and a row's length."""


class CallMatch(Match):
    """A size is known by its tensor's number and its axis."""

    def __init__(self, reference: Case, candidate: Case, backend: str = "eager") -> None:
        super().__init__(reference, candidate, backend)
        self._specs = specs = tensors_of(reference.calls[0])
        if [spec.shape for spec in specs] != [spec.shape for spec in tensors_of(candidate.calls[0])]:
            raise UsageError(
                f"{one_line(candidate.text, 80)} has other inputs than the reference; name them once, with --let"
            )
        self._spans: list[Values | None] = [None] * len(specs)
        self._resolved = specs
        self.sizes = {(number, axis): size for number, spec in enumerate(specs) for axis, size in enumerate(spec.shape)}
        by_value = _grouped({key: size for key, size in self.sizes.items() if size > 1})
        ends = {key: (size, key[1] - len(specs[key[0]].shape)) for key, size in self.sizes.items() if size > 1}
        self.groups = by_value + [group for group in _grouped(ends) if group not in by_value]
        self._by_value = by_value
        self.small = self._shrunk(self.sizes, _SMALL_ELEMENTS)

    def _shrunk(self, sizes: Sizes, elements: int) -> Sizes:
        small = dict(sizes)
        while self._elements(small) > elements and self._by_value:
            group = max(self._by_value, key=lambda keys: small[keys[0]])
            if small[group[0]] < _LEAST_LITERAL:
                break
            small |= dict.fromkeys(group, small[group[0]] // 2)
        return small

    def shrink_for_interpreter(self) -> None:
        batch, row = self.ends
        fewer = {key: min(self.sizes[key], _INTERPRETED_ROWS) for key in batch if batch != row}
        self.small = self._shrunk({**self.sizes, **fewer}, _INTERPRETED_ELEMENTS)

    def beyond_int32(self) -> Sizes | None:
        """Without a batch of several, the first input's first axis grows."""
        batch: list[Any] = self.ends[0] or [key for key, size in self.sizes.items() if key[1] == 0 and size == 1]
        if not batch:
            return None
        # Where only indices have the batch, as in an embedding, it is the output that grows: by a row for each.
        is_of_indices = all(dtype_of(self._resolved[key[0]].dtype or "f32").kind in ("int", "uint") for key in batch)
        rows = [spec.shape[-1] for spec in self._specs if len(spec.shape) > 1 and is_of_indices]
        return self._grown(batch, _BEYOND_INT32 // max([1, *rows]))

    def table_beyond_int32(self) -> tuple[Sizes, int] | None:
        """The table is the shortest floating matrix that has a row for every value of the integer inputs."""
        kinds = [dtype_of(spec.dtype or "f32").kind for spec in self._resolved]
        ranges = [
            span or spec.values
            for spec, span, kind in zip(self._resolved, self._spans, kinds, strict=True)
            if kind in ("int", "uint")
        ]
        limits = [values[1] if isinstance(values, tuple) else 0 for values in ranges]
        tables = [
            (number, 0)
            for number, spec in enumerate(self._specs)
            if limits and kinds[number] == "float" and len(spec.shape) > 1 and spec.shape[0] >= max(*limits, 2)
        ]
        if not tables:
            return None
        table = min(tables, key=lambda key: self.sizes[key])
        first_axes = [key for key, size in self.sizes.items() if key[1] == 0 and size == self.sizes[table]]
        sizes = self._grown([key for key in first_axes if kinds[key[0]] == "float"], _BEYOND_INT32)
        return sizes, sizes[table] - 1

    def _grown(self, keys: Sequence[Any], elements: int) -> Sizes:
        """Return the sizes, with those of `keys` grown until one of their inputs has so many elements."""
        sizes = self.sizes
        while 0 < max(math.prod(self._shapes(sizes)[number]) for number, _ in keys) < elements:
            sizes = {**sizes, **dict.fromkeys(keys, sizes[keys[0]] + sizes[keys[0]] // 4 + 1)}
        return sizes

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(sizes[n, axis] for axis in range(len(spec.shape))) for n, spec in enumerate(self._specs)]

    def _elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self._shapes(sizes)))

    def learn(self, built: BuiltSide) -> None:
        self._spans, self._resolved = built.spans, built.specs

    def _varied(self, trial: Trial) -> list[T]:
        """Values that the user wrote out are the domain, and those of a generator have a structure. Both stay."""
        found, is_first = [], True
        has_floats = any(dtype_of(one.dtype or "f32").kind in ("float", "complex") for one in self._resolved)
        for spec, known, span, shape in zip(
            self._specs, self._resolved, self._spans, self._shapes(trial.sizes or self.sizes), strict=True
        ):
            if shape != spec.shape:
                spec = spec._with(shape=shape, stride=None, values=span or spec.values)
            is_floating = dtype_of(known.dtype or "f32").kind in ("float", "complex")
            is_freed = trial.variation.ignores_ranges and isinstance(known.values, tuple)
            is_free = span or is_freed or (spec.values is None and not isinstance(known.values, str))
            if is_floating and is_free and (is_first or not trial.variation.first_only):
                spec, is_first = trial.variation.drawn(spec), False
            # Real integers beside floats are more often lengths or offsets than data.
            is_data = is_freed or (span and not has_floats) or (spec.values is None and known.values == WHOLE)
            if trial.variation.integers and is_data and dtype_of(known.dtype or "f32").kind in ("int", "uint"):
                spec = spec._with(values=trial.variation.integers)
            found.append(trial.variation.stored(spec))
        return found

    def specs_of(self, trial: Trial) -> list[T]:
        return self._varied(trial)

    def _with_literals(self, call: Call, sizes: Sizes | None) -> Call:
        """As in `layer_norm(x, [768])` and `nn.Linear(768, 64)`."""
        new = {
            self.sizes[key]: size for key, size in (sizes or {}).items() if _LEAST_LITERAL <= self.sizes[key] != size
        }
        return rebuild(call, lambda node: new.get(node, node) if type(node) is int else node)

    def references(self, trial: Trial) -> list[Case]:
        call = with_tensors(self.reference.calls[0], self._varied(trial))
        calls = dict.fromkeys([call, self._with_literals(call, trial.sizes)])
        return [replace(self.reference, calls=(one,)) for one in calls]

    def candidates(self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False) -> list[Case]:
        """Its inputs get the values of the reference's, whatever domain its own operators have."""
        call = self.candidate.calls[0]
        specs = []
        for own, given, wanted in zip(tensors_of(call), self._specs, built.specs, strict=True):
            wanted = wanted._with(dtype=own.dtype) if keeps_dtypes else wanted
            keeps = (own.layout, own.stride) != (given.layout, given.stride) and own.shape == wanted.shape
            specs.append(wanted._with(layout=own.layout, stride=own.stride) if keeps else wanted)
        call = with_tensors(call, specs)
        calls = dict.fromkeys([self._with_literals(call, trial.sizes), call])
        return [replace(self.candidate, calls=(one,)) for one in calls]

    def words(self, reference: Case, candidate: Case) -> list[str]:
        """Values that are a domain's stay unsaid, so that the command varies them again."""
        written = tensors_of(reference.calls[0])
        texts = [str(with_tensors(case.calls[0], written)) for case in (reference, candidate)]
        return texts[:1] if self.is_one_call else texts

    def describe(self, sizes: Sizes) -> str:
        return " and ".join(str(list(shape)) for shape in self._shapes(sizes))

    def apart(self, sizes: Sizes) -> list[Sizes]:
        """An input is broadcast, or one of several equal sizes is smaller, as queries may be fewer than keys."""
        last = [(number, axis) for number, axis in sizes if number and axis in (0, len(self._specs[number].shape) - 1)]
        equal = dict.fromkeys(key for keys in self.groups if len(keys) > 2 for key in (keys[0], keys[-1]))
        found = [{**sizes, key: 1} for key in last[:4] if sizes[key] > 1]
        return found + [{**sizes, key: sizes[key] // 2 + 1} for key in equal if sizes[key] > 2]

    def may_square(self, keys: list[Any]) -> bool:
        return len({number for number, _ in keys}) < len(keys)

    @property
    def ends(self) -> tuple[list[Hashable], list[Hashable]]:
        first = next((number for number, _ in self.sizes), 0)
        keys = (first, 0), (first, len(self._specs[first].shape) - 1 if self._specs else 0)
        batch, row = (min((one for one in self.groups if key in one), key=len, default=[]) for key in keys)
        return batch, row


class ProblemMatch(Match):
    """A size is a constant of the problem's file."""

    reference: ProblemCase
    candidate: ProblemCase

    def __init__(self, problem: str, solution: str, constants: Mapping[str, Any], backend: str = "eager") -> None:
        reference = ProblemCase(name=problem, op=public_path(problem), fixed=tuple(constants.items()))
        super().__init__(reference, replace(reference, solution=solution), backend)
        self._set = dict(constants)
        if not Path(problem).samefile(solution) and b"ModelNew" not in Path(solution).read_bytes():
            self.remark = "the file has no ModelNew, so its Model is the candidate"

    def start(self, pool: Pool, launch: Launch, device: str) -> None:
        most = _FITTING if device == "cpu" else _FITTING_DEVICE
        self._plan = partial(pool.query, launch)
        self._own, self.sizes, self._of_inputs, _ = self._plan(FitProblem(self.reference, most, [*self._set]))
        self.small = self._fitted(self.sizes, _FITTING_SMALL).fitted
        singles: list[list[Hashable]] = [[name] for name in self._of_inputs if self.sizes[name] > 1]
        equals = _grouped({name: size for name, size in self.sizes.items() if size >= _LEAST_LITERAL})
        self.groups = singles + [group for group in equals if len(group) > 1 and any([one] in singles for one in group)]
        changed = [name for name, size in self._own.items() if size != self.sizes[name]]
        self.shrunk = ", ".join(f"{name} from {self._own[name]} to {self.sizes[name]}" for name in changed)

    def _fitted(self, sizes: Sizes, elements: int, pinned: Sequence[str] = ()) -> FittedSizes:
        return self._plan(FitProblem(self._case(self.reference, Trial("", sizes=sizes)), elements, pinned))

    def shrink_for_interpreter(self) -> None:
        self.small = self._fitted(self.small, _INTERPRETED_ELEMENTS).fitted

    def real_extents(self, may_grow: bool) -> dict[str, Sizes | None]:
        """A size goes back by itself or, where it is tied to others, with its equals."""
        found: dict[str, Sizes | None] = {name: None for name, size in self._own.items() if size != self.sizes[name]}
        if not may_grow:
            return found
        for name in found:
            for names in dict.fromkeys([(name,), tuple(one for one in self._own if self._own[one] == self._own[name])]):
                fit = self._fitted({**self.small, **{one: self._own[one] for one in names}}, _FITTING_EXTENT, names)
                if fit.cost <= _MOST_FOR_AN_EXTENT:
                    found[name] = fit.fitted
                    break
        return found

    def beyond_int32(self) -> Sizes | None:
        """The factor comes from the cost, which counts a few tensors like the input."""
        batch, cost = self.ends[0], self._fitted(self.small, _FITTING_SMALL).cost
        factor = math.ceil(16 * _BEYOND_INT32 / max(cost, 1))
        return {**self.small, **{name: self.small[name] * factor for name in batch}} if batch else None

    def _case(self, case: ProblemCase, trial: Trial) -> ProblemCase:
        changed = {name: size for name, size in (trial.sizes or self.sizes).items() if size != self._own[name]}
        return replace(case, fixed=tuple((self._set | changed).items()), variation=trial.variation)

    def references(self, trial: Trial) -> list[Case]:
        return [self._case(self.reference, trial)]

    def candidates(self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False) -> list[Case]:
        return [self._case(self.candidate, trial)]

    def words(self, reference: Case, candidate: Case) -> list[str]:
        return [*map(runnable_path, (self.reference.name, str(self.candidate.solution))), *reference.flags]

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(f"{name}={sizes[name]}" for name in self._of_inputs)

    @property
    def ends(self) -> tuple[list[Hashable], list[Hashable]]:
        singles = [keys for keys in self.groups if len(keys) == 1] or [[]]
        return singles[0], singles[-1]


class ModelMatch(Match):
    """A model has no size that is known to be free."""

    is_varied = False
    sizes = small = dict[Any, int]()
    groups: list[list[Hashable]] = []
    ends: tuple[list[Hashable], list[Hashable]] = ([], [])

    def references(self, trial: Trial) -> list[Case]:
        return [self.reference]

    def candidates(self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False) -> list[Case]:
        return [self.candidate]

    def words(self, reference: Case, candidate: Case) -> list[str]:
        return [reference.word, *([] if self.is_one_call else [candidate.word]), *reference.flags]

    def describe(self, sizes: Sizes) -> str:
        return ""


def _grouped(values: Mapping[Any, Any]) -> list[list[Any]]:
    """The keys that have equal values."""
    return [[key for key in values if values[key] == value] for value in dict.fromkeys(values.values())]
