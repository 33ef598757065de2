"""What passes between the harness and the workers of a reference and a candidate."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from benchmark.base import publishing
from benchmark.calls.tensor_spec import T, Values
from benchmark.models.cases import ModelCase

# The three ways in which torch says that a device, or a dtype on it, has no kernel for an operator.
_NO_KERNEL = re.compile(
    r"Could not run '([\w:.]+)' with arg|operator '([\w:.]+)' is not currently (?:implemented|supp)"
    r"|\"(\w+)\" not implemented for '"
)
# The start of a dispatch key, such as SparseCsrCUDA, whose kernels are separate from those for dense tensors.
_KIND_OF_TENSOR = re.compile(r"from the '(SparseCsr|Sparse|Quantized|Nested)\w*' backend")


@dataclass(frozen=True)
class Variation:
    """How a trial's inputs depart from the given ones, in their values and their layout."""

    values: Values | None = None  # of each floating input that is free to take any
    scale: float | None = None
    density: float | None = None
    integers: Values | None = None  # of each input of integers that is free to take any
    ignores_ranges: bool = False  # an input is free even if a range of values is written for it
    first_only: bool = False  # only the first input changes: a NaN in a weight would hide what becomes of one in data
    layout: str | None = None  # of each input that has enough dimensions for it
    offset: int | None = None
    first_values: Values | None = None  # of the first floating input, where they are not those of the others
    masks: Values | None = None  # of each input of booleans

    def apply_values(self, spec: T, is_first: bool) -> T:
        """Return a floating input with this variation's values, if it has any for it."""
        if not self.values or (self.first_only and not is_first):
            return spec
        values = self.first_values if is_first and self.first_values else self.values
        return spec._with(values=values, scale=self.scale or spec.scale, density=self.density or spec.density)

    def apply_layout(self, spec: T) -> T:
        """Return the input with this variation's layout and offset, if it is dense and has the dimensions for them."""
        is_dense = spec.layout is None or not spec.layout.startswith(("sparse", "mkldnn"))
        if (self.layout or self.offset) and is_dense and self._suits_rank(len(spec.shape)):
            return spec._with(layout=self.layout, offset=self.offset, stride=None)
        return spec

    def _suits_rank(self, rank: int) -> bool:
        """Return whether a tensor with so many dimensions can have the layout."""
        if self.layout == "channels_last":
            return rank in (4, 5)
        return rank >= (2 if self.layout == "transposed" else 1)


@dataclass(frozen=True)
class ProblemCase(ModelCase):
    """A problem in KernelBench's form, whose file is `name`, or a solution of it. `fixed` holds changed constants."""

    solution: str | None = None  # the solution's file; None for the problem's own `Model`
    variation: Variation = Variation()

    @property
    def short_name(self) -> str:
        """The file's path, as results show it."""
        return publishing.public_path(self.solution or self.name)

    @property
    def word(self) -> str:
        """The file's path, as a command gives it."""
        return publishing.runnable_path(self.solution or self.name)

    @property
    def flags(self) -> list[str]:
        """The words of a command that set the changed constants."""
        return [word for name, value in self.fixed for word in ("--set", f"{name}={value!r}")]


class Edit(Enum):
    """A change of values in place between two calls, which a candidate that keeps its answers would miss."""

    ALL = auto()
    ONE_INPUT = auto()
    ONE_ELEMENT = auto()
    SWAP = auto()  # of two elements, which keeps every sum and extreme
    WEIGHTS = auto()  # as an optimizer's step changes them


class Training(Enum):
    """How backward is run."""

    ONCE = auto()
    INTERLEAVED = auto()  # after a second forward call on other values, and before that one's backward
    TWICE = auto()  # on a graph that is retained
    SECOND_DERIVATIVE = auto()


class Gradients(Enum):
    """What is required of a candidate's gradients."""

    RIGHT = auto()  # they are the reference's, up to rounding
    FINITE = auto()  # at a kink, more than one is right
    ANY = auto()  # beside a NaN, anything goes


@dataclass(frozen=True)
class Scenario:
    """How both sides are called on a trial's inputs."""

    backward: bool = False  # gradients are on, and backward follows
    training: Training = Training.ONCE
    gradients: Gradients = Gradients.RIGHT
    only_gradient: int | None = None  # the index of the one input that requires a gradient
    gradient_layout: str | None = None  # of the gradients that backward is given
    shared: frozenset[str] | None = None  # inputs that mean the same to both sides, and so may change; None: all
    edit: tuple[Edit, int] | None = None  # of the last trial's inputs; the number picks the input and the element
    sentinel: tuple[int, int] | None = None  # the index of an input of integers, and a value for a third of it
    other_weights: bool = False  # both sides change their initial weights in the same way
    copies_weights: bool = False  # the candidate takes the reference's, since one seed does not give both the same
    is_eval: bool = False  # modules are in eval mode
    only_forms: bool = False  # values are not compared, since the sides draw different random numbers
    only_finiteness: bool = False  # any value will do, unless it is NaN or infinite where the reference's is not
    poisons: bool = False  # new memory is filled with NaN
    calls: int = 1  # in a row, each on the state that the one before has left; the last is judged
    repeats: int = 0  # further calls of the candidate, at most


class ProblemSizes(NamedTuple):
    """The integer constants of a problem's file, before and after it is shrunk to fit."""

    original: dict[str, int]
    fitted: dict[str, int]
    of_inputs: list[str]  # the names of those that an input's shape depends on
    cost: float  # in elements, once it is fitted; infinite if the sizes do not go together


class BuiltSide(NamedTuple):
    """What a worker reports of a side that it has built."""

    specs: list[T]  # of a call's `T`s, with their dtypes and values resolved
    value_ranges: list[Values | None]  # for each of them that stands for a real tensor, where its values lie
    inputs: list[str]  # the names of those that the call is given
    consumed: list[str]  # the names of those that something else was made from
    has_modules: bool
    has_weights: bool
    has_layers: bool  # a module holds others
    integer_inputs: int  # how many inputs hold signed integers
    has_structure: bool  # an input of a problem is computed from random numbers, as a triangular matrix is
    takes_lists: bool = False  # or dictionaries, of tensors, in which it may keep a cache


class ReferenceInfo(NamedTuple):
    """What a candidate is told of the reference. It holds no answer."""

    weights: bytes | None  # packed, by name: the shape and a sample of each, or all of it if it is to be copied
    written: tuple[str, ...]  # inputs and buffers that the reference writes to
    gradients: tuple[str, ...]  # the names of the gradients that it gives
    is_random: bool
    output_elements: int
    sorts_eigenvalues: bool = False  # so the candidate has to sort its own
    has_state: bool = False  # it is rewound before each call, and so the candidate's may be too


class OutputForm(NamedTuple):
    """All about an output but its values."""

    type: str
    dtype: str
    shape: list[int]
    device: str


class Answer(NamedTuple):
    """What a candidate has given and done in one trial."""

    forms: list[OutputForm]
    tensors: bytes  # packed, by name: its outputs, what it has written to, and its gradients
    written: tuple[str, ...]  # the names of all that it has written to
    aliases: tuple[str, ...]  # as "the output shares memory with input 0"
    unmatched: tuple[str, ...]  # weights of the reference for which it has no counterpart
    is_interpreted: bool  # it has run a kernel in Triton's interpreter
    makes_pointers: bool  # such a kernel has made pointers from integers, whose bounds are unknown


class Judgement(NamedTuple):
    """What the reference's worker finds in an answer. Each text says what is wrong, and is None if nothing is."""

    form: str | None = None  # the outputs' number, types, dtypes, shapes or devices
    values: str | None = None
    mutation: str | None = None
    aliasing: str | None = None
    max_error: float | None = None
    missing_part: str | None = None  # a gradient or a weight that the candidate lacks, and need not have
    has_float64: bool = True  # otherwise the reference has not run in float64, and its own answer stood in

    @property
    def wrong(self) -> str | None:
        """How the outputs are wrong, in form or in values."""
        return self.form or self.values


class KernelGaps(NamedTuple):
    """The operators of a call that a device has no kernels of its own for."""

    missing: tuple[str, ...] = ()  # they raise an error
    fallbacks: tuple[str, ...] = ()  # they run on the CPU


def missing_kernel_in(message: str) -> str | None:
    """Return the operator that an error says has no kernel on a device, with the kind of tensor unless it is dense."""
    match = _NO_KERNEL.search(message)
    if not match:
        return None
    operator = match[match.lastindex or 0]
    kind = _KIND_OF_TENSOR.search(message)
    return f"{operator} for {kind[1]} tensors" if kind else operator


class Strength(NamedTuple):
    """Records whether two deliberately wrong answers would have failed the last trial."""

    sees_error: bool  # the reference's own answer, 1% too large
    sees_inputs: bool  # the reference's answer for other inputs


class SideEffect(Enum):
    """Something that a side may do beside giving its answer."""

    REUSE = auto()  # a later call overwrites an output
    UNFINISHED = auto()  # an output still changes after the call has returned
    PATCHES = auto()  # it has replaced a clock or a function of torch
    SETTINGS = auto()  # a call has left a setting of the process changed


# Locating the wrong module. `worker/sides/taps.py` says what a tap is.


def call_name(module: str, number: int) -> str:
    """Return the name of one call of a module, counted from 0."""
    return f"{module}#{number}"


def module_of(call: str) -> str:
    """Return the module's name, given the name of one of its calls."""
    return call.rpartition("#")[0]


class LayerProbe(NamedTuple):
    """How a model is taken apart. Each module is called on the reference's own inputs."""

    backend: str = "eager"  # lowers each child of `scope` by itself
    scope: str = ""  # a module's name; the outermost has none
    with_weights: bool = False  # their gradients are compared too
    watched: str | None = None  # the call of a module whose operators are listed


class OperatorSite(NamedTuple):
    """An operator that a module has called, and the source line that called it."""

    name: str
    line: str | None
    is_custom: bool  # it runs inside an autograd Function


class ProbeAnswer(NamedTuple):
    """A candidate's answer to a `LayerProbe`."""

    tensors: bytes  # packed, by their taps
    owners: dict[str, str]  # for each tap, the call of the module whose own code has made it
    kinds: dict[str, str]  # for each call, the module's class
    accumulated: dict[str, float]  # each tap's relative error when the model runs by itself
    operators: list[OperatorSite]  # of the watched call


class LayerError(NamedTuple):
    """The relative errors of one call of a module: of its outputs, or in backward of its inputs' gradients."""

    module: str
    kind: str  # its class
    own_error: float | None  # on the reference's own inputs; None: it is NaN or infinite
    accumulated_error: float | None  # when the whole candidate runs
    is_wrong: bool


class ProbeJudgement(NamedTuple):
    """What the reference's worker finds in a `ProbeAnswer`."""

    call: str | None  # of the first module that is wrong by itself
    layers: list[LayerError]
    is_backward: bool = False  # it is a gradient that is wrong
    operator: OperatorSite | None = None  # the first in the watched call that departs from the reference's
