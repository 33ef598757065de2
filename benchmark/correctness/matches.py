"""A reference with one candidate, and how both are rewritten for the inputs of a trial.

Sizes cannot change one at a time: in `mm(T([8, 40]), T([40, 24]))` the two 40s must stay equal. So a match names each
size by a key, and gathers the keys into *groups* that change together. Here they are the 8, both 40s, and the 24.
Which sizes are tied is a guess, and a trial that the reference refuses is left out.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, one_line
from benchmark.base.settings import Launch
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, rebuild, tensors_of, with_tensors
from benchmark.correctness.messages import BuiltSide, Variation
from benchmark.process.pool import Pool
from benchmark.rules.domains import WHOLE

Sizes = Mapping[Any, int]  # by their keys
Group = list[Any]  # the keys of sizes that change together

_SMALL_ELEMENTS = 2**17  # of a call's inputs, in all trials but those of the given sizes
INTERPRETED_ELEMENTS = 2**12  # the same in Triton's interpreter, which takes milliseconds for each program
_INTERPRETED_ROWS = 4  # since a kernel mostly runs one program for each row

BEYOND_INT32 = 2**31 + 2**28  # elements: so many that an offset of 32 bits surely overflows
LEAST_LITERAL = 4  # a smaller number in a call is more often a dimension than a size


@dataclass(frozen=True)
class Trial:
    """One set of inputs for both sides, as its differences from the given ones."""

    label: str  # what messages call the values, such as "negative values"; empty for the given ones
    variation: Variation = field(default_factory=Variation)
    sizes: Sizes | None = None  # None: the given ones
    dtype: str | None = None

    @property
    def is_empty(self) -> bool:
        """True if one of its sizes is 0."""
        return 0 in (self.sizes or {}).values()


GIVEN = Trial("")  # the inputs as the user gave them


class Match(ABC):
    """A reference with one candidate, and the sizes that a trial may change."""

    sizes: Sizes  # the given ones
    small: Sizes  # those that most trials run on
    groups: list[Group]
    shrinkage = ""  # for the user: how the given sizes differ from those that were asked for
    remark = ""  # for the user: anything else that is unusual about the candidate
    is_varied = True  # otherwise it is tried only on the given inputs

    def __init__(self, reference: Case, candidate: Case, backend: str = "eager") -> None:
        self.reference = reference
        self.candidate = candidate
        self.backend = backend  # the candidate's
        self.is_one_call = reference is candidate  # it was given once, for two settings

    def start(self, pool: Pool, launch: Launch, device: str) -> None:  # noqa: B027
        """Work out the sizes before the first trial, if that needs a worker."""

    def learn(self, built: BuiltSide) -> None:  # noqa: B027
        """Note what building the reference on the given inputs has shown about them."""

    def shrink_for_interpreter(self) -> None:  # noqa: B027
        """Make the small sizes smaller still, for Triton's slow interpreter."""

    def at_full_size(self, may_grow: bool) -> dict[str, Sizes | None]:
        """Return, for each size that was shrunk to fit, sizes in which it is as it was.

        None stands for sizes that would not fit, and for all unless `may_grow`.
        """
        return {}

    def beyond_int32(self) -> Sizes | None:
        """Return sizes with so large a batch that an input has more than 2^31 elements."""
        return None

    def table_beyond_int32(self) -> tuple[Sizes, int] | None:
        """Return sizes at which a table that is read by index has more than 2^31 elements, and its last row."""
        return None

    def input_specs(self, trial: Trial) -> list[T]:
        """Return a call's inputs in a trial, without building the reference."""
        return []

    def distinct(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Yield the trials without those whose variation changes no input, or gives the inputs of an earlier one."""
        seen = []
        for trial in trials:
            if trial.variation != Variation() and not trial.dtype:
                cases = self.references(trial)
                if cases in seen or cases == self.references(replace(trial, variation=Variation())):
                    continue
                seen.append(cases)
            yield trial

    @abstractmethod
    def references(self, trial: Trial) -> list[Case]:
        """Return the reference's cases for a trial. They are alternatives, of which the first that runs is used."""

    @abstractmethod
    def candidates(
        self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False, reference: Case | None = None
    ) -> list[Case]:
        """Return the candidate's cases for a trial. They are alternatives, of which the best counts.

        `reference` is the one of `references` that has run, and `built` describes it.
        With `keeps_dtypes` the inputs do not take its dtypes.
        """

    @abstractmethod
    def command_words(self, reference: Case, candidate: Case) -> list[str]:
        """Return the words that name these cases on the command line."""

    @abstractmethod
    def describe(self, sizes: Sizes) -> str:
        """Return the sizes as messages show them."""

    def ungrouped(self, sizes: Sizes) -> list[Sizes]:
        """Return variants of the sizes in which one size leaves its group."""
        return []

    def may_square(self, group: Group) -> bool:
        """Return whether an input may grow with the square of this group's size."""
        return True

    @property
    def batch_group(self) -> Group:
        """The group that is most likely a batch's size. It is empty if there is none."""
        return []

    @property
    def row_group(self) -> Group:
        """The group that is most likely a row's length. It is empty if there is none."""
        return []


class CallMatch(Match):
    """Two calls on the same inputs. The key of a size is its tensor's number and its axis."""

    def __init__(self, reference: Case, candidate: Case, backend: str = "eager") -> None:
        super().__init__(reference, candidate, backend)
        specs = tensors_of(reference.calls[0])
        if [spec.shape for spec in specs] != [spec.shape for spec in tensors_of(candidate.calls[0])]:
            raise UsageError(
                f"{one_line(candidate.text, 80)} has other inputs than the reference; name them once for both, as in"
                " --let 'x=T([64, 256])'"
            )
        self._specs = specs  # as they are written
        self._resolved = specs  # with the dtypes and values that the reference has given them, after `learn`
        self._value_ranges: list[Values | None] = [None] * len(specs)  # of those that stand for real tensors
        self.sizes = {(number, axis): size for number, spec in enumerate(specs) for axis, size in enumerate(spec.shape)}
        # All equal sizes form a group. So do those among them that broadcasting would align.
        varied = {key: size for key, size in self.sizes.items() if size > 1}
        self._equal_groups = keys_by_value(varied)
        aligned = keys_by_value({key: (size, key[1] - len(specs[key[0]].shape)) for key, size in varied.items()})
        self.groups = self._equal_groups + [group for group in aligned if group not in self._equal_groups]
        self.small = self._shrunk(self.sizes, _SMALL_ELEMENTS)

    def learn(self, built: BuiltSide) -> None:
        self._value_ranges = built.value_ranges
        self._resolved = built.specs

    # Sizes

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """Return the shape of each input at these sizes."""
        return [
            tuple(sizes[number, axis] for axis in range(len(spec.shape))) for number, spec in enumerate(self._specs)
        ]

    def _shrunk(self, sizes: Sizes, elements: int) -> Sizes:
        """Return the sizes, with the largest halved again and again until the inputs have at most so many elements."""
        small = dict(sizes)
        while sum(map(math.prod, self._shapes(small))) > elements and self._equal_groups:
            largest = max(self._equal_groups, key=lambda group: small[group[0]])
            if small[largest[0]] < LEAST_LITERAL:
                break
            small |= dict.fromkeys(largest, small[largest[0]] // 2)
        return small

    def _grown(self, group: Group, elements: int) -> Sizes:
        """Return the given sizes, with one group grown until one of its inputs has so many elements."""
        sizes = self.sizes
        while 0 < max(math.prod(self._shapes(sizes)[number]) for number, _ in group) < elements:
            sizes = {**sizes, **dict.fromkeys(group, sizes[group[0]] + sizes[group[0]] // 4 + 1)}
        return sizes

    def shrink_for_interpreter(self) -> None:
        sizes = dict(self.sizes)
        if self.batch_group != self.row_group:
            sizes |= {key: min(sizes[key], _INTERPRETED_ROWS) for key in self.batch_group}
        self.small = self._shrunk(sizes, INTERPRETED_ELEMENTS)

    def beyond_int32(self) -> Sizes | None:
        """Return sizes with a huge batch. If there is no batch of several, the first axes of size 1 grow."""
        batch = self.batch_group or [key for key, size in self.sizes.items() if key[1] == 0 and size == 1]
        if not batch:
            return None
        elements = BEYOND_INT32
        # Where only indices have the batch, as in an embedding, it is the output that grows: by a row for each.
        if all(_is_integer(self._resolved[number]) for number, _ in batch):
            elements //= max([1, *(spec.shape[-1] for spec in self._specs if len(spec.shape) > 1)])
        return self._grown(batch, elements)

    def table_beyond_int32(self) -> tuple[Sizes, int] | None:
        """Return sizes with a huge table, and its last row.

        The table is the shortest floating matrix that has a row for every value of the integer inputs.
        """
        index_limits = []
        for spec, value_range in zip(self._resolved, self._value_ranges, strict=True):
            if _is_integer(spec):
                values = value_range or spec.values
                index_limits.append(values[1] if isinstance(values, tuple) else 0)
        if not index_limits:
            return None
        # The key of each floating input's first axis.
        first_axes = [key for key in self.sizes if key[1] == 0 and _dtype_kind(self._resolved[key[0]]) == "float"]
        matrices = [key for key in first_axes if len(self._specs[key[0]].shape) > 1]
        tables = [key for key in matrices if self.sizes[key] >= max(*index_limits, 2)]
        if not tables:
            return None
        table = min(tables, key=lambda key: self.sizes[key])
        sizes = self._grown([key for key in first_axes if self.sizes[key] == self.sizes[table]], BEYOND_INT32)
        return sizes, sizes[table] - 1

    def ungrouped(self, sizes: Sizes) -> list[Sizes]:
        """Return sizes in which a later input is broadcast, or one of several equal sizes is smaller.

        Queries, for example, may be fewer than keys.
        """
        outer_axes = [
            (number, axis) for number, axis in sizes if number > 0 and axis in (0, len(self._specs[number].shape) - 1)
        ]
        broadcast = [{**sizes, key: 1} for key in outer_axes[:4] if sizes[key] > 1]
        group_ends = dict.fromkeys(key for group in self.groups if len(group) > 2 for key in (group[0], group[-1]))
        halved = [{**sizes, key: sizes[key] // 2 + 1} for key in group_ends if sizes[key] > 2]
        return [*broadcast, *halved]

    def may_square(self, group: Group) -> bool:
        """Return whether the group holds two axes of one input."""
        return len({number for number, _ in group}) < len(group)

    @property
    def batch_group(self) -> Group:
        """The smallest group with the first axis of the first input that is no scalar."""
        return self._group_of_axis(0)

    @property
    def row_group(self) -> Group:
        """The smallest group with the last axis of the first input that is no scalar."""
        return self._group_of_axis(-1)

    def _group_of_axis(self, axis: int) -> Group:
        """Return the smallest group that holds an axis of the first input that is no scalar."""
        for number, spec in enumerate(self._specs):
            if spec.shape:
                key = (number, axis % len(spec.shape))
                return min((group for group in self.groups if key in group), key=len, default=[])
        return []

    def describe(self, sizes: Sizes) -> str:
        return " and ".join(str(list(shape)) for shape in self._shapes(sizes))

    # Cases

    def input_specs(self, trial: Trial) -> list[T]:
        """Return the inputs with the trial's shapes, values and layout. Only some are free to take other values."""
        variation = trial.variation
        shapes = self._shapes(trial.sizes or self.sizes)
        specs = []
        is_first_float = True
        for number, spec in enumerate(self._specs):
            if shapes[number] != spec.shape:
                spec = spec._with(shape=shapes[number], stride=None, values=self._value_ranges[number] or spec.values)
            if self._is_free_float(number, variation):
                spec = variation.apply_values(spec, is_first_float)
                is_first_float = False
            if variation.masks and _dtype_kind(self._resolved[number]) == "bool":
                spec = spec._with(values=variation.masks, density=None)
            if variation.integers and self._is_free_integer(number, variation):
                spec = spec._with(values=variation.integers)
            specs.append(variation.apply_layout(spec))
        return specs

    def _is_free_float(self, number: int, variation: Variation) -> bool:
        """Return whether an input is floating, and may take other values.

        Values that the user wrote out are the domain, and those of a generator have a structure. Both stay.
        """
        resolved = self._resolved[number]
        if not _is_inexact(resolved):
            return False
        if self._value_ranges[number] or (variation.ignores_ranges and isinstance(resolved.values, tuple)):
            return True
        return self._specs[number].values is None and not isinstance(resolved.values, str)

    def _is_free_integer(self, number: int, variation: Variation) -> bool:
        """Return whether an input holds integers that are plain data, and so may take any value."""
        resolved = self._resolved[number]
        if not _is_integer(resolved):
            return False
        if variation.ignores_ranges and isinstance(resolved.values, tuple):
            return True
        # A real tensor of integers beside floats more often holds lengths or offsets than data.
        if self._value_ranges[number] and not any(map(_is_inexact, self._resolved)):
            return True
        return self._specs[number].values is None and resolved.values == WHOLE

    def _with_literals_resized(self, call: Call, sizes: Sizes | None) -> Call:
        """Return the call with each number that equals a changed size changed too, as in `layer_norm(x, [768])`."""
        new_sizes = {}
        for key, size in (sizes or {}).items():
            if self.sizes[key] >= LEAST_LITERAL and self.sizes[key] != size:
                new_sizes[self.sizes[key]] = size
        return rebuild(call, lambda node: new_sizes.get(node, node) if type(node) is int else node)

    def references(self, trial: Trial) -> list[Case]:
        """Return the reference on the trial's inputs: with its numbers as they are, and then with those resized."""
        call = with_tensors(self.reference.calls[0], self.input_specs(trial))
        alternatives = dict.fromkeys([call, self._with_literals_resized(call, trial.sizes)])
        return [replace(self.reference, calls=(alternative,)) for alternative in alternatives]

    def candidates(
        self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False, reference: Case | None = None
    ) -> list[Case]:
        """Return the candidate on the reference's inputs, whatever domain its own operators have.

        An input that is written with another layout than the reference's keeps that, at its given shape. A call that
        is its own reference has no alternatives: it takes the very numbers that the reference took.
        """
        call = self.candidate.calls[0]
        specs = []
        for own, written, spec in zip(tensors_of(call), self._specs, built.specs, strict=True):
            if keeps_dtypes:
                spec = spec._with(dtype=own.dtype)
            if (own.layout, own.stride) != (written.layout, written.stride) and own.shape == spec.shape:
                spec = spec._with(layout=own.layout, stride=own.stride)
            specs.append(spec)
        if self.is_one_call and reference:
            return [replace(self.candidate, calls=(with_tensors(reference.calls[0], specs),))]
        call = with_tensors(call, specs)
        alternatives = dict.fromkeys([self._with_literals_resized(call, trial.sizes), call])
        return [replace(self.candidate, calls=(alternative,)) for alternative in alternatives]

    def command_words(self, reference: Case, candidate: Case) -> list[str]:
        """Return the calls as text. Values that are a domain's stay unsaid, so that the command varies them again."""
        written = tensors_of(reference.calls[0])
        texts = [str(with_tensors(case.calls[0], written)) for case in (reference, candidate)]
        return texts[:1] if self.is_one_call else texts


class ModelMatch(Match):
    """Two whole models. They run only on their own inputs, since no size of those is known to be free."""

    is_varied = False
    sizes: Sizes = {}
    small: Sizes = {}
    groups: list[Group] = []

    def references(self, trial: Trial) -> list[Case]:
        return [self.reference]

    def candidates(
        self, trial: Trial, built: BuiltSide, keeps_dtypes: bool = False, reference: Case | None = None
    ) -> list[Case]:
        return [self.candidate]

    def command_words(self, reference: Case, candidate: Case) -> list[str]:
        if self.is_one_call:
            return [reference.word, *reference.flags]
        return [reference.word, candidate.word, *reference.flags]

    def describe(self, sizes: Sizes) -> str:
        return ""


def _dtype_kind(spec: T) -> str:
    """Return the kind of an input's dtype, such as "float". One that names no dtype is floating."""
    return dtype_of(spec.dtype or "f32").kind


def _is_inexact(spec: T) -> bool:
    return _dtype_kind(spec) in ("float", "complex")


def _is_integer(spec: T) -> bool:
    return _dtype_kind(spec) in ("int", "uint")


def keys_by_value(mapping: Mapping[Any, Hashable]) -> list[Group]:
    """Return the keys, in groups that have equal values."""
    return [[key for key in mapping if mapping[key] == value] for value in dict.fromkeys(mapping.values())]
