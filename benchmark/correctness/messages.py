"""What `verify` sets a reference and a candidate, and what their workers tell of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from benchmark.base import publishing
from benchmark.calls.tensor_spec import T, Values
from benchmark.models.cases import ModelCase

_NO_KERNEL = re.compile(
    r"Could not run '([\w:.]+)' with arg|operator '([\w:.]+)' is not currently (?:implemented|supp)"
    r"|\"(\w+)\" not implemented for '"
)


@dataclass(frozen=True)
class Variation:
    """How inputs depart from the given ones."""

    values: Values | None = None  # of each floating input that is free to take any
    scale: float | None = None
    density: float | None = None
    integers: Values | None = None  # of each input of integers that is free to take any
    ignores_ranges: bool = False  # an input is free even if a range of values is written for it
    first_only: bool = False  # a NaN in a weight would hide what becomes of one in the data
    layout: str | None = None  # of each input that has enough dimensions for it
    offset: int | None = None

    def drawn(self, spec: T) -> T:
        if not self.values:
            return spec
        return spec._with(values=self.values, scale=self.scale or spec.scale, density=self.density or spec.density)

    def stored(self, spec: T) -> T:
        rank = len(spec.shape)
        fits = rank in (4, 5) if self.layout == "channels_last" else rank >= 1 + (self.layout == "transposed")
        is_dense = spec.layout is None or not spec.layout.startswith(("sparse", "mkldnn"))
        if not (fits and is_dense and (self.layout or self.offset)):
            return spec
        return spec._with(layout=self.layout, offset=self.offset, stride=None)


@dataclass(frozen=True)
class ProblemCase(ModelCase):
    """A problem in KernelBench's form, whose file is `name`, or a solution of it. `fixed` holds changed constants."""

    solution: str | None = None
    variation: Variation = Variation()

    @property
    def short_name(self) -> str:
        return publishing.public_path(self.solution or self.name)

    @property
    def word(self) -> str:
        return publishing.runnable_path(self.solution or self.name)

    @property
    def flags(self) -> list[str]:
        return [word for name, value in self.fixed for word in ("--set", f"{name}={value!r}")]


class Edit(Enum):
    """Of the values in the inputs' memory, between two calls."""

    ALL = auto()
    ONE_INPUT = auto()
    ONE_ELEMENT = auto()
    SWAP = auto()  # of two elements, which keeps every sum and extreme
    WEIGHTS = auto()  # in place, as an optimizer's step


class Training(Enum):
    """How backward is run."""

    ONCE = auto()
    INTERLEAVED = auto()  # after a second forward call on other values, and before that one's backward
    TWICE = auto()  # on a graph that is retained
    SECOND_DERIVATIVE = auto()


class Gradients(Enum):
    """What is asked of them. At a kink more than one is right, and beside a NaN anything goes."""

    RIGHT = auto()
    FINITE = auto()
    ANY = auto()


@dataclass(frozen=True)
class Scenario:
    """How both sides are called."""

    backward: bool = False  # gradients are on, and backward follows
    training: Training = Training.ONCE
    gradients: Gradients = Gradients.RIGHT
    only_gradient: int | None = None  # the place of the one input that requires a gradient
    gradient_layout: str | None = None  # of the gradients that backward is given
    shared: frozenset[str] | None = None  # inputs that mean the same to both sides; None: all
    edit: tuple[Edit, int] | None = None  # with a place; the inputs are those of the last trial
    sentinel: tuple[int, int] | None = None  # the place of an input of integers, and a value for a third of it
    other_weights: bool = False
    copies_weights: bool = False  # the candidate takes the reference's, since one seed does not give both the same
    is_eval: bool = False
    only_forms: bool = False  # the sides draw unlike random numbers
    poisons: bool = False  # new memory is filled with NaN
    repeats: int = 0  # further calls of the candidate, at most


class ProblemSizes(NamedTuple):
    """Of a problem's file."""

    own: dict[str, int]  # its constants
    fitted: dict[str, int]
    of_inputs: list[str]  # those that an input's shape depends on
    cost: float  # in elements, once it is fitted; infinite if the sizes do not go together


class BuiltSide(NamedTuple):
    """A side that has been built."""

    specs: list[T]  # of a call's `T`s, with dtypes and values
    spans: list[Values | None]  # for each of them that stands for a real tensor, where its values lie
    inputs: list[str]  # that the call is given
    consumed: list[str]  # that something else was made from
    has_modules: bool
    has_weights: bool
    has_layers: bool  # a module holds others
    integers: int  # how many inputs hold signed ones
    has_structure: bool  # an input of a problem is more than drawn: a triangle, say


class ReferenceInfo(NamedTuple):
    """What a candidate is told of the reference. It holds no answer."""

    weights: bytes | None  # packed, by name: the shape and a sample of each, or all of it if it is to be copied
    written: tuple[str, ...]  # inputs and buffers that the reference writes to
    gradients: tuple[str, ...]  # inputs and weights that it gives one for
    is_random: bool
    output_elements: int


class OutputForm(NamedTuple):
    type: str
    dtype: str
    shape: list[int]
    device: str


class Answer(NamedTuple):
    forms: list[OutputForm]
    tensors: bytes  # packed, by name: outputs and what was written to, or gradients
    written: tuple[str, ...]
    aliases: tuple[str, ...]  # as "the output shares memory with input 0"
    unmatched: tuple[str, ...]  # weights of the reference that it has no like of
    is_interpreted: bool  # it has run a kernel in Triton's interpreter
    makes_pointers: bool  # such a kernel has made pointers from integers, whose bounds are unknown


class Judgement(NamedTuple):
    """Each text says what is wrong."""

    form: str | None = None
    values: str | None = None
    mutation: str | None = None
    aliasing: str | None = None
    max_error: float | None = None
    missing_part: str | None = None  # a gradient that nobody asked for, or a weight
    has_float64: bool = True

    @property
    def wrong(self) -> str | None:
        return self.form or self.values


class KernelGaps(NamedTuple):
    """The operators of a call that a device has no kernels of its own for."""

    missing: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()  # they run on the CPU


def missing_kernel_in(message: str) -> str | None:
    """Return the operator that an error says has no kernel on a device."""
    match = _NO_KERNEL.search(message)
    return match[match.lastindex or 0] if match else None


class Strength(NamedTuple):
    """Whether wrong answers would have failed the last trial."""

    sees_error: bool  # the reference's own, 1% too large
    sees_inputs: bool  # that of other inputs


class SideEffect(Enum):
    """What a side is watched for."""

    REUSE = auto()
    UNFINISHED = auto()
    PATCHES = auto()
    SETTINGS = auto()  # of the process, which a call has left changed


def call_name(module: str, number: int) -> str:
    """Return the name of one call of a module, counted from 0."""
    return f"{module}#{number}"


def module_of(call: str) -> str:
    return call.rpartition("#")[0]


class LayerProbe(NamedTuple):
    """How a model is taken apart. Each module is called on the reference's own inputs."""

    backend: str = "eager"  # lowers each child of `scope` by itself
    scope: str = ""
    with_weights: bool = False  # their gradients are compared too
    watched: str | None = None  # the call of a module whose operators are listed


class OperatorSite(NamedTuple):
    name: str
    line: str | None
    is_custom: bool  # it runs inside an autograd Function


class Probed(NamedTuple):
    """A candidate's answer to a probe."""

    tensors: bytes  # packed, by their taps
    owners: dict[str, str]  # for each tap, the call of the module whose own code has made it
    kinds: dict[str, str]  # of each call, the module's class
    accumulated: dict[str, float]  # each tap's relative error when the model runs by itself
    operators: list[OperatorSite]


class LayerError(NamedTuple):
    """One call of a module. Errors are relative norms: of its outputs, or in backward of its inputs' gradients."""

    module: str
    kind: str  # its class
    own_error: float | None  # on the reference's own inputs; None: it is NaN or infinite
    accumulated_error: float | None  # when the whole candidate runs
    is_wrong: bool


class Located(NamedTuple):
    call: str | None  # of the first module that is wrong by itself
    layers: list[LayerError]
    is_backward: bool = False
    operator: OperatorSite | None = None
