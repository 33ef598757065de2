"""A range of a model's graph as a case, for `opperf range` and `opperf minimize`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmark.calls.cases import Case
from benchmark.models.graph_summary import Span

# Stands for a graph that does next to nothing, whose time is what a call costs.
EMPTY = Span(0, -1)
# A range is opened with one of these, where a call is opened as "forward" or "backward".
ALONE = "alone"  # it is timed by itself
INSIDE = "inside"  # it is timed in its place in the running model


@dataclass(frozen=True)
class Origin:
    """The model and settings that a graph is captured from.

    The first worker saves the graph in `file`, if that is given, so that the others need not export the model again.
    """

    model: str
    variables: tuple[tuple[str, Any], ...]
    device: str
    dtype: str
    seed: int
    file: str | None = None


@dataclass(frozen=True, kw_only=True)
class RangeCase(Case):
    """Some consecutive nodes of a model's graph, which are measured as a module of their own."""

    origin: Origin
    span: Span

    @property
    def text(self) -> str:
        return f"{self.origin.model}[{self.span}]"
