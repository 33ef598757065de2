"""What `advise` and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.calls.tree import Call
from benchmark.models.cases import ModelCase
from benchmark.process.messages import Place

Changes = tuple[tuple[str, Any], ...]  # of settings


@dataclass(frozen=True)
class Idea:
    """What a suggestion is, apart from its call."""

    kinds: tuple[SuggestionKind, ...] = ()
    caveats: tuple[str, ...] = ()
    lowers_precision: bool = False
    changes: Changes = ()
    is_like_autocast: bool = False  # which does it for all calls of a model
    variables: tuple[tuple[str, str], ...] = ()  # of the environment that Python must start in
    preload: str | None = None  # a library that it must start with
    overwrites: bool = False  # it writes to an input or to a tensor of the caller's, as the original does not

    def __add__(self, other: Idea) -> Idea:
        kinds, caveats = dict.fromkeys(self.kinds + other.kinds), dict.fromkeys(self.caveats + other.caveats)
        lowers = self.lowers_precision or other.lowers_precision
        is_like_autocast = self.is_like_autocast or other.is_like_autocast
        start = self.variables + other.variables, self.preload or other.preload
        overwrites = self.overwrites or other.overwrites
        return Idea((*kinds,), (*caveats,), lowers, self.changes + other.changes, is_like_autocast, *start, overwrites)


@dataclass(frozen=True)
class Proposal:
    case: Case
    idea: Idea
    python: str
    keeps_strides: bool = True
    rough_ratio: float = 0.0  # from a few calls, as it is proposed
    ratio: float = 0.0  # once it has been screened in pairs; the worse one, if the state of the heap matters
    reused_ratio: float = 0.0  # the same while glibc reuses the memory of each call
    max_error: float | None = None  # once it has been checked against float64
    setup: str | None = None  # Python that runs once, before all calls


@dataclass
class Proposed:
    """For one call."""

    python: str = ""  # the call itself, in the names that the proposals use
    names: tuple[str, ...] = ()  # of its inputs
    proposals: list[Proposal] = field(default_factory=list)
    settings: tuple[SuggestionKind, ...] = ()  # those that could matter to it, beyond the threads
    allocates_much: bool = False  # enough for page faults to matter
    reusing: list[Proposal] = field(default_factory=list)  # forms that allocate less
    obstacle: str | None = None  # why no other call can stand in for it


class CallSite(NamedTuple):
    """Some nodes of a trace, by their places in it. The last gives the result."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]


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
    """Of one traced step."""

    targets: list[Target]
    settings: tuple[SuggestionKind, ...]
    has_images: bool
    foldable: list[Place]
    folded_nodes: frozenset[int]
    loops: list[tuple[Place, int]]  # lines that call one operator again and again, with the number of calls


class Replacement(NamedTuple):
    sites: tuple[CallSite, ...]
    call: Call  # its lets stand for a call site's inputs
    is_native: bool = False


class Edits(NamedTuple):
    """What makes a model faster."""

    replacements: tuple[Replacement, ...] = ()
    folds: bool = False
    is_channels_last: bool = False
    folds_once: bool = False  # as the advice to paste does; `faster()` has to follow its weights


@dataclass(frozen=True)
class EditedCase(ModelCase):
    edits: Edits = field(default_factory=Edits)
