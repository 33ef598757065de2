"""What page faults cost a call or a model, and the ways to start Python that avoid them.

glibc gives large blocks back to the system when they are freed, so each call that allocates one touches new pages, and
the kernel must map and zero them. An allocator that keeps its pages pays that only once.
"""

from __future__ import annotations

import ctypes.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from benchmark.analysis.limits import LARGE_FAULT_SHARE
from benchmark.base.errors import one_line
from benchmark.base.units import format_change, format_time
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.commands.advise.bench import ProposalBench
from benchmark.commands.advise.messages import Idea, Proposal
from benchmark.commands.shared.passes import pass_of
from benchmark.measure.jobs import Job, Side
from benchmark.measure.measuring import measure_all
from benchmark.measure.sampling import BestTimes, Conditions

_MUCH_FASTER = 0.5  # a rewrite below this ratio gets a note even if it holds in only one state of the heap
_KEEP_PAGES = (("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", str(2**40)))
_KEEPS_MEMORY = "the process keeps the most memory that it has ever needed"
# Each library's names, and the variables that make it keep its pages.
_ALLOCATORS = {
    ("jemalloc",): (("MALLOC_CONF", "dirty_decay_ms:-1,muzzy_decay_ms:-1"),),
    ("tcmalloc", "tcmalloc_minimal"): (),
}


class FaultCost(NamedTuple):
    """The time of a call, and how much of it is or can be page faults."""

    best_us: float = 0.0
    page_fault_us: float = 0.0  # the part of it that every program pays
    returned_us: float | None = None  # the time in a program whose heap returns the call's memory

    @property
    def is_always_large(self) -> bool:
        """Whether page faults take a large share in any program."""
        return self.page_fault_us > LARGE_FAULT_SHARE * self.best_us

    @property
    def can_be_large(self) -> bool:
        """Whether they take a large share in at least one state of the heap."""
        return self.is_always_large or (self.returned_us or 0) * (1 - LARGE_FAULT_SHARE) > self.best_us


def fault_cost(bench: ProposalBench, case: Case) -> FaultCost:
    """Time the forward pass briefly, and return what page faults take of it."""
    if bench.settings.device != "cpu" or bench.is_over:
        return FaultCost()
    plan = replace(
        bench.plan, passes=("forward",), best_times=BestTimes(visits=0), conditions=Conditions(scanning_seconds=0)
    )
    job = Job((Side(replace(case, step_weight_bytes=None), bench.settings, bench.launch),))
    (measurement,) = measure_all(
        bench.pool, [job], plan.with_rounds(count=2, extra=0).with_slices(least=2).until(float("inf"))
    )
    timed = pass_of(measurement.sides[0], "forward")
    if not (timed and timed.best_us):
        return FaultCost()
    return FaultCost(timed.best_us, timed.page_fault_us or 0, timed.returned_us)


def allocator_fixes(bench: ProposalBench, case: Case) -> Iterator[Proposal]:
    """Yield the settings and the installed allocators that could spare the case its page faults."""
    environment = bench.pool.environment(bench.launch, bench.settings)
    if "glibc" not in environment.get("system", ""):
        return
    yield _proposal(case, _KEEP_PAGES, None, _KEEPS_MEMORY)
    if environment.get("huge_pages") == "madvise":  # under `always` they are in use, and under `never` there are none
        yield _proposal(case, (("THP_MEM_ALLOC_ENABLE", "1"),), None, "tensors of 2 MB or more take whole huge pages")
    for names, variables in _ALLOCATORS.items():
        if library := next(filter(None, map(_installed, names)), None):
            yield _proposal(case, variables, library, _KEEPS_MEMORY)


def note_on_heap_states(python: str, cost: FaultCost) -> str:
    """Return the note for a call that has page faults in only one state of the heap."""
    return (
        f"{one_line(python, 80)} takes {format_time(cost.best_us)} in a program where glibc reuses its memory, and"
        f" {format_time(cost.returned_us)} in one where glibc returns that memory after each call. To be sure of the"
        f" first, start Python with: {_shell_line(_KEEP_PAGES)}"
    )


def hidden_gains(screened: Sequence[Proposal]) -> list[Proposal]:
    """Return the rewrites that are much faster only while glibc reuses their memory, the best first."""
    hidden = [proposal for proposal in screened if proposal.reused_ratio < min(_MUCH_FASTER, proposal.ratio)]
    return sorted(hidden, key=lambda proposal: proposal.reused_ratio)


def note_on_hidden_gain(python: str, proposal: Proposal) -> str:
    """Return the note that says how to confirm one of `hidden_gains`."""
    settings = " ".join(f"{name}={value}" for name, value in _KEEP_PAGES)
    return (
        f"{one_line(proposal.python, 120)} looked {format_change(proposal.reused_ratio)} than {one_line(python, 80)},"
        f" but only while glibc reuses its memory. If your program can start with {settings}, run advise with those"
        " variables too."
    )


@cache
def _installed(name: str) -> str | None:
    """Return the file name of a shared library, or None if it is not installed."""
    return ctypes.util.find_library(name)


def variables_of(idea: Idea) -> dict[str, str]:
    """Return the environment variables that an idea needs, with the one that preloads its library."""
    preload = {"LD_PRELOAD": idea.preload} if idea.preload else {}
    return preload | dict(idea.variables)


def _shell_line(variables: tuple[tuple[str, str], ...]) -> str:
    """Return the shell's line that starts a script with these variables."""
    return " ".join([*(f"{name}={value}" for name, value in variables), "python your_script.py"])


def _proposal(case: Case, variables: tuple[tuple[str, str], ...], preload: str | None, caveat: str) -> Proposal:
    """Return the proposal to run the unchanged case in an interpreter that starts this way."""
    idea = Idea((SuggestionKind.ALLOCATOR,), (caveat,), variables=variables, preload=preload)
    return Proposal(case, idea, _shell_line(tuple(variables_of(idea).items())))
