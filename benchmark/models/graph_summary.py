"""A captured graph without its tensors: the nodes, where it is best cut, and which ranges are identical."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from benchmark.base.errors import UsageError

_PIECES = 8  # a survey has at least this many, if there are as many nodes


class Span(NamedTuple):
    """A range of nodes. Both ends belong to it."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first},{self.last}"

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def halves(self, cut: int) -> tuple[Span, Span]:
        """A cut is named by the node before it."""
        return Span(self.first, cut), Span(cut + 1, self.last)

    def shifted(self, by: int) -> Span:
        return Span(self.first + by, self.last + by)

    def holds(self, other: Span) -> bool:
        return self.first <= other.first and other.last <= self.last


class NodeSummary(NamedTuple):
    """One operator, with the unpacking of its results if there are several."""

    op: str
    module: str
    inputs: str  # for people
    outputs: str
    form: str  # the call with each tensor's dtype, shape and strides in its place
    reads: tuple[tuple[int, int], ...]  # the node that made each tensor (-1: none did), and which of its results it is
    last_uses: tuple[int, ...]  # of each result; for an output of the model, the number of nodes


def read_span(text: str) -> Span:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:,\s*(\d{1,9})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise UsageError(f"cannot read the range {text!r}; write FIRST,LAST with FIRST no greater, such as 10,25")
    return Span(int(match[1]), int(match[2] or match[1]))


class GraphSummary:
    def __init__(self, nodes: Sequence[NodeSummary]) -> None:
        self.nodes = list(nodes)
        self.whole = Span(0, len(nodes) - 1)
        changes = [0] * (len(nodes) + 1)
        for number, node in enumerate(nodes):
            for use in node.last_uses:
                changes[number] += 1
                changes[use] -= 1
        self._crossing = list(itertools.accumulate(changes))  # the tensors that each cut has to pass on
        self._depth = [len(_shared_path([a.module, b.module])) for a, b in itertools.pairwise(nodes)]

    def require(self, span: Span) -> None:
        if not self.whole.holds(span):
            raise UsageError(f"the range {span} is out of bounds: the nodes are numbered 0 to {self.whole.last}")

    def within(self, span: Span) -> list[NodeSummary]:
        return self.nodes[span.first : span.last + 1]

    def module(self, span: Span) -> str:
        """The innermost module that holds all of the range."""
        return ".".join(_shared_path([node.module for node in self.within(span)]))

    def key(self, span: Span) -> Hashable:
        """Equal for ranges that differ only in the values of their inputs and weights."""
        outside: dict[tuple[int, int], int] = {}
        return tuple(
            (
                node.form,
                tuple(
                    (maker - span.first, result)
                    if maker >= span.first
                    else outside.setdefault((maker, result), len(outside))
                    for maker, result in node.reads
                ),
                tuple(use > span.last for use in node.last_uses),
            )
            for node in self.within(span)
        )

    def middle(self, span: Span) -> int:
        """A cut in the middle third: between modules if possible, and through as few tensors as possible."""
        margin = max(span.size // 3 - 1, 0) + (span.size > 3)
        cuts = range(span.first + margin, span.last - margin)
        centre = (span.first + span.last - 1) / 2
        return min(cuts, key=lambda cut: (self._depth[cut], self._crossing[cut], abs(cut - centre)))

    def pieces(self) -> list[Span]:
        """The whole graph in order, cut at its blocks."""
        return self._divide(self.whole, math.ceil(len(self.nodes) / _PIECES))

    def _divide(self, span: Span, most: int) -> list[Span]:
        if span.size <= most:
            return [span]
        outermost = min(self._depth[span.first : span.last])
        ends = [cut for cut in range(span.first, span.last) if self._depth[cut] == outermost] + [span.last]
        # Small blocks are joined, but not those that repeat, which one lowering will serve.
        blocks = [Span(before + 1, end) for before, end in itertools.pairwise([span.first - 1, *ends])]
        keys = {block: self.key(block) for block in blocks if block.size * 3 >= most}
        counts = Counter(keys.values())
        stops = [cut for block, key in keys.items() if counts[key] > 1 for cut in (block.first - 1, block.last)]
        pieces, first = [], span.first
        while first <= span.last:
            stop = min([span.last, *(cut for cut in stops if cut >= first)])
            fitting = [end for end in ends if first <= end <= min(first + most - 1, stop)]
            if not fitting:
                pieces += self._divide(Span(first, next(end for end in ends if end >= first)), most)
            elif fitting[-1] == stop:
                pieces.append(Span(first, stop))
            else:
                long = [end for end in fitting if end >= fitting[-1] - most // 4]
                pieces.append(Span(first, min(long, key=lambda end: (self._crossing[end], -end))))
            first = pieces[-1].last + 1
        return pieces


def _shared_path(paths: Sequence[str]) -> list[str]:
    levels = zip(*(path.split(".") if path else [] for path in paths), strict=False)
    return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
