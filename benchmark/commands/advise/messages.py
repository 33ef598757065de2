"""What `advise` and its workers tell each other."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.calls.tree import Call
from benchmark.models.cases import ModelCase
from benchmark.process.messages import Place
from benchmark.rules.rewrites import GRADIENT_AT_TIES, ORDER

Changes = tuple[tuple[str, Any], ...]  # the names of settings, each with its new value


@dataclass(frozen=True)
class Idea:
    """What a proposal changes and what that costs, apart from its code."""

    kinds: tuple[SuggestionKind, ...] = ()
    caveats: tuple[str, ...] = ()
    lowers_precision: bool = False
    changes: Changes = ()
    is_like_autocast: bool = False  # autocast does the same for all calls of a model, so it is not tried on each
    variables: tuple[tuple[str, str], ...] = ()  # of the environment that Python must start in
    preload: str | None = None  # a library that it must start with
    overwrites: bool = False  # it writes to an input or to a tensor of the caller's, as the original does not

    @property
    def gradient_caveats(self) -> list[str]:
        """The caveats that keep it out of a training step.

        A selection that picks another of several equal values sends the gradient to that one, which is as right.
        """
        excused = GRADIENT_AT_TIES if ORDER in self.caveats else None
        return [caveat for caveat in self.caveats if "gradient" in caveat and caveat != excused]

    def __add__(self, other: Idea) -> Idea:
        """Return the idea of making both changes."""
        return Idea(
            kinds=tuple(dict.fromkeys(self.kinds + other.kinds)),
            caveats=tuple(dict.fromkeys(self.caveats + other.caveats)),
            lowers_precision=self.lowers_precision or other.lowers_precision,
            changes=self.changes + other.changes,
            is_like_autocast=self.is_like_autocast or other.is_like_autocast,
            variables=self.variables + other.variables,
            preload=self.preload or other.preload,
            overwrites=self.overwrites or other.overwrites,
        )


@dataclass(frozen=True)
class Proposal:
    """A change that may be faster: the case that runs it, its idea and its code, with its figures so far."""

    case: Case
    idea: Idea
    python: str
    keeps_strides: bool = True  # its result has the strides of the original's
    rough_ratio: float = 0.0  # from a few calls, as it is proposed
    ratio: float = 0.0  # once it has been screened in pairs; the worse one, if the state of the heap matters
    reused_ratio: float = 0.0  # the same while glibc reuses the memory of each call
    max_error: float | None = None  # once it has been checked against float64
    setup: str | None = None  # Python that runs once, before all calls
    steps: tuple[Proposal, ...] = ()  # of a combination: each rewrites the one before it, and the first the original


@dataclass
class Proposed:
    """All that a worker proposes for one call."""

    python: str = ""  # the call itself, in the names that the proposals use
    names: tuple[str, ...] = ()  # of its inputs
    proposals: list[Proposal] = field(default_factory=list)
    settings: tuple[SuggestionKind, ...] = ()  # those that could matter to it, beyond the threads
    allocates_much: bool = False  # enough for page faults to matter
    reusing: list[Proposal] = field(default_factory=list)  # forms that allocate less
    obstacle: str | None = None  # why no other call can stand in for it


class CallSite(NamedTuple):
    """One occurrence of a call in a trace, as the numbers of its nodes and inputs."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    results: tuple[int, ...]  # those of its nodes that are used outside it, in the order in which the call gives them


@dataclass
class Target:
    """A call to give advice on."""

    case: Case
    cost_us: float = 0.0  # roughly, of all its occurrences
    places: list[Place] = field(default_factory=list)
    sites: list[CallSite] = field(default_factory=list)
    obstacles: dict[CallSite, str] = field(default_factory=dict)  # why `faster()` cannot replace a call site safely
    is_inner: bool = False  # it is a part of a model or of a function
    is_pattern: bool = False  # of several operators


@dataclass
class Survey:
    """What one traced step of a model or a function offers to change."""

    targets: list[Target]
    settings: tuple[SuggestionKind, ...]  # those that could matter to it, beyond the threads
    has_images: bool  # it has convolutions that channels_last could speed up
    foldable: list[Place]  # of each BatchNorm that can be folded into the convolution before it
    folded_nodes: frozenset[int]  # the numbers of the nodes that folding would replace
    loops: list[tuple[Place, int]]  # lines that call one operator again and again, with the number of calls


class Replacement(NamedTuple):
    """A call to make in the place of some call sites of a model."""

    sites: tuple[CallSite, ...]
    call: Call  # its lets stand for a call site's inputs
    is_native: bool = False  # it is one of opperf's kernels


class Edits(NamedTuple):
    """The changes to make to a copy of a model."""

    replacements: tuple[Replacement, ...] = ()
    folds: bool = False  # each BatchNorm goes into the convolution before it
    is_channels_last: bool = False
    folds_once: bool = False  # as the advice to paste does; `faster()` has to follow its weights
    weights: str | None = None  # the name of a recipe for the linear layers


@dataclass(frozen=True)
class EditedCase(ModelCase):
    """A model with some edits, as one side of a comparison."""

    edits: Edits = field(default_factory=Edits)


@dataclass(frozen=True)
class StepProposal:
    """A change of a whole step."""

    name: str  # the same in every process that runs the step
    group: str  # the changes of one group are alternatives
    idea: Idea
    original: str  # the code that it replaces, or what it applies to
    python: str
    places: tuple[Place, ...] = ()
    max_error: float | None = None
    relative_error: float | None = None  # as in `AdviceRow`

    @property
    def is_exact(self) -> bool:
        return not self.idea.lowers_precision


@dataclass
class StepSurvey:
    """What a running step offers to change."""

    trains: bool
    device: str
    threads: int
    proposals: list[StepProposal] = field(default_factory=list)  # those that have passed their checks
    refused: list[tuple[StepProposal, str]] = field(default_factory=list)  # the others, each with its problem
    targets: list[Target] = field(default_factory=list)  # the costly calls of a training step's forward pass
    notes: list[str] = field(default_factory=list)
    page_fault_share: float = 0.0  # of a step's time


Variant = tuple[str, ...]  # the names of changes that are made together; () is the unchanged step


@dataclass
class StepTimes:
    """The times of a step and its variants."""

    rounds: list[dict[Variant, float]] = field(default_factory=list)  # the microseconds of a step, in each round
    failures: dict[Variant, str] = field(default_factory=dict)

    @property
    def step_us(self) -> float:
        """The median time of the unchanged step."""
        return statistics.median(times[()] for times in self.rounds)

    def ratios(self, variant: Variant) -> list[float]:
        """Return a variant's time over the unchanged step's, in each round. One that has ever failed has none."""
        if variant in self.failures:
            return []
        return [times[variant] / times[()] for times in self.rounds if variant in times]
