"""A captured graph without its tensors: the nodes, where it is best cut, and which ranges are identical.

Nodes are numbered in the order in which they run. A *cut* lies between two neighbours, and has the number of the first.
A good cut lies between outer modules, and few tensors cross it:

    node   0 embed | 1 layers.0.linear   2 layers.0.relu | 3 layers.1.linear   4 layers.1.relu
    cut            0                   1                 2                   3
    depth          0                   2                 1                   2

A cut's *depth* is how many levels of their modules' paths the two neighbours share.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from benchmark.base.errors import UsageError

_PIECES = 8  # `pieces` aims for at least this many, by limiting each to this fraction of the nodes


class Span(NamedTuple):
    """A range of nodes, by their numbers. Both ends belong to it."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first},{self.last}"

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def halves(self, cut: int) -> tuple[Span, Span]:
        """Return the two ranges on either side of the cut after node `cut`."""
        return Span(self.first, cut), Span(cut + 1, self.last)

    def shifted(self, by: int) -> Span:
        """Return the range of the same size that starts `by` nodes later."""
        return Span(self.first + by, self.last + by)

    def holds(self, other: Span) -> bool:
        """Return whether `other` lies wholly within this range."""
        return self.first <= other.first and other.last <= self.last


class NodeSummary(NamedTuple):
    """One node of a graph: an operator, with the unpacking of its results if there are several."""

    op: str
    module: str  # the path of the submodule that calls it
    inputs: str  # as they are shown: where each comes from, and its dtype and shape
    outputs: str  # as they are shown
    form: str  # the call with each tensor's dtype, shape and strides in its place
    reads: tuple[tuple[int, int], ...]  # the node that made each tensor (-1: none did), and which of its results it is
    last_uses: tuple[int, ...]  # the last node that reads each result; for an output of the model, the number of nodes


def read_span(text: str) -> Span:
    """Parse "10,25" or "10" as a range."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:,\s*(\d{1,9})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise UsageError(f"cannot read the range {text!r}; write FIRST,LAST with FIRST no greater, such as 10,25")
    return Span(int(match[1]), int(match[2] or match[1]))


class GraphSummary:
    """The nodes of a graph, with the means to divide it into ranges."""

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
        """Raise a `UsageError` unless the range lies within the graph."""
        if not self.whole.holds(span):
            raise UsageError(f"the range {span} is out of bounds: the nodes are numbered 0 to {self.whole.last}")

    def within(self, span: Span) -> list[NodeSummary]:
        """Return the nodes of a range."""
        return self.nodes[span.first : span.last + 1]

    def module(self, span: Span) -> str:
        """Return the path of the innermost module that holds all of the range."""
        return ".".join(_shared_path([node.module for node in self.within(span)]))

    def key(self, span: Span) -> Hashable:
        """Return a key that is equal for ranges that differ only in the values of their inputs and weights.

        For each node it has the call, where each of its inputs comes from, and which of its results leave the range.
        """
        outside: dict[tuple[int, int], int] = {}  # numbers the range's inputs in the order of their first use
        key = []
        for node in self.within(span):
            sources: list[Hashable] = []
            for maker, result in node.reads:
                if maker >= span.first:
                    sources.append((maker - span.first, result))
                else:
                    sources.append(outside.setdefault((maker, result), len(outside)))
            leaves_range = tuple(use > span.last for use in node.last_uses)
            key.append((node.form, tuple(sources), leaves_range))
        return tuple(key)

    def middle(self, span: Span) -> int:
        """Return the best cut in a range's middle third: the shallowest, then the one that fewest tensors cross."""
        margin = max(span.size // 3 - 1, 0) + (span.size > 3)
        cuts = range(span.first + margin, span.last - margin)
        centre = (span.first + span.last - 1) / 2
        return min(cuts, key=lambda cut: (self._depth[cut], self._crossing[cut], abs(cut - centre)))

    def pieces(self) -> list[Span]:
        """Divide the whole graph into consecutive ranges, along the boundaries of its modules."""
        return self._divide(self.whole, math.ceil(len(self.nodes) / _PIECES))

    def _divide(self, span: Span, most: int) -> list[Span]:
        """Divide a range into pieces of at most `most` nodes.

        The range's shallowest cuts split it into blocks. Small blocks are joined into one piece, and a block that is
        too large is divided further.
        """
        if span.size <= most:
            return [span]
        outermost = min(self._depth[span.first : span.last])
        ends = [cut for cut in range(span.first, span.last) if self._depth[cut] == outermost] + [span.last]
        blocks = [Span(before + 1, end) for before, end in itertools.pairwise([span.first - 1, *ends])]
        stops = self._cuts_around_repeats([block for block in blocks if block.size * 3 >= most])
        pieces: list[Span] = []
        first = span.first
        while first <= span.last:
            stop = min([span.last, *(cut for cut in stops if cut >= first)])
            fitting = [end for end in ends if first <= end <= min(first + most - 1, stop)]
            if not fitting:
                pieces += self._divide(Span(first, next(end for end in ends if end >= first)), most)
            elif fitting[-1] == stop:
                pieces.append(Span(first, stop))
            else:
                # Among the longest pieces that fit, take the one whose end fewest tensors cross.
                long = [end for end in fitting if end >= fitting[-1] - most // 4]
                pieces.append(Span(first, min(long, key=lambda end: (self._crossing[end], -end))))
            first = pieces[-1].last + 1
        return pieces

    def _cuts_around_repeats(self, blocks: Sequence[Span]) -> list[int]:
        """Return the cuts on both sides of each block that occurs more than once.

        Such a block is not joined with its neighbours, so that one compilation serves all of its copies.
        """
        keys = {block: self.key(block) for block in blocks}
        counts = Counter(keys.values())
        return [cut for block, key in keys.items() if counts[key] > 1 for cut in (block.first - 1, block.last)]


def _shared_path(paths: Sequence[str]) -> list[str]:
    """Return the leading parts that all these dotted paths have in common."""
    levels = zip(*(path.split(".") if path else [] for path in paths), strict=False)
    return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
