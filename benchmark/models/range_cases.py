"""A range of a model's graph as the subject of a measurement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmark.calls.cases import Case
from benchmark.models.graph_summary import Span

# Stands for a graph that does next to nothing, whose time is what a call costs.
EMPTY = Span(0, -1)
# A range's passes: by itself, and in its place in the running model.
ALONE, INSIDE = "alone", "inside"


@dataclass(frozen=True)
class Origin:
    """What a graph is captured from. The first worker leaves it in `file`, if there is one, for the others."""

    model: str
    variables: tuple[tuple[str, Any], ...]
    device: str
    dtype: str
    seed: int
    file: str | None = None


@dataclass(frozen=True, kw_only=True)
class RangeCase(Case):
    origin: Origin
    span: Span

    @property
    def text(self) -> str:
        return f"{self.origin.model}[{self.span}]"
