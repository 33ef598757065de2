"""The search for the smallest ranges that B runs more slowly than A: an algorithm over a measuring function.

The graph is surveyed in blocks, whatever the whole shows, since gains and losses cancel. A slow range is halved for as
long as its halves explain it. What two halves cost beyond their parent is the cut's doing, and is not held against
them; what the parent costs beyond its halves comes from neighbours, and is sought around the cut.

For example, B loses 100 µs on nodes 0 to 7. If it loses 90 on 0 to 3 and 5 on 4 to 7, the search goes on in 0 to 3. If
it loses only 5 on each half, the other 90 need nodes on both sides of the cut, as when B fuses 3 and 4 badly.

A *gap* is B's time less A's. A *surplus* is the gaps of some parts less that of their whole. A *seam* is the few nodes
around the cut between two blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmark.models.graph_summary import GraphSummary, Span

_EXPLAINS = 2 / 3  # of a loss; smaller ranges that hold this much of it replace the larger one
_HEAVY = 0.2  # of the model's time; such a range is opened even without a loss, which a gain beside it could hide
_SEAM = 4  # nodes on each side of a cut between blocks


class Gap(NamedTuple):
    """One range's time on each backend, and what B loses on it."""

    a_us: float
    b_us: float
    us: float  # what B loses, less what a call costs it more than A
    margin: float  # half of its interval
    interval: tuple[float, float] | None = None  # of B over A


# Times ranges together, so that their gaps can be added up. None: it could not be run.
Measure = Callable[[Sequence[Span]], list[Gap | None]]


@dataclass
class Suspect:
    """A range that may be slow on B, with the ranges that are identical to it."""

    copies: list[Span]  # identical ranges, of which one is measured
    gap: Gap | None
    allowance: float = 0.0  # the part of the gap that is not its own

    @property
    def span(self) -> Span:
        """The copy that stands for all."""
        return self.copies[0]

    @property
    def loss(self) -> float:
        """The microseconds that one copy loses by its own fault."""
        return self.gap.us - self.allowance if self.gap else 0.0

    @property
    def weight(self) -> float:
        """The microseconds that all copies lose together."""
        return self.loss * len(self.copies)

    def part(self, span: Span, gap: Gap | None, allowance: float) -> Suspect:
        """Return the suspect for a range within this one, with a copy at the same place in each of its copies."""
        return Suspect([span.shifted(copy.first - self.span.first) for copy in self.copies], gap, allowance)


@dataclass
class SlowRangeSearch:
    """The search for the smallest ranges that B runs more slowly.

    `run` may be ended at any measurement by an exception; `findings` then gives the best answer so far.
    """

    graph: GraphSummary
    measure: Measure
    threshold: float  # the least loss that counts, as a share of the model's time on A
    survey: list[Suspect] = field(default_factory=list)
    floor: float = 0.0  # the threshold in microseconds
    _waiting: list[Suspect] = field(default_factory=list)
    _findings: list[Suspect] = field(default_factory=list)
    _measured: dict[Hashable, Span] = field(default_factory=dict)
    _heavy_us: float = 0.0

    def run(self) -> None:
        """Survey the blocks and narrow the slow ones, then look across their cuts for any loss that is left."""
        surplus = self._take_survey()
        self._narrow()
        explained = sum(suspect.weight for suspect in self._search_seams())
        self._narrow()
        if surplus and -surplus.us - explained >= max(self.floor, surplus.margin):
            self._search_far_apart(self.graph.pieces(), -surplus.us - explained)

    def findings(self) -> list[Suspect]:
        """Return the slow ranges, largest loss first. Identical ranges are one finding, named by the measured copy."""
        merged: dict[Hashable, Suspect] = {}
        for suspect in [*self._findings, *filter(self._is_slow, self._waiting)]:
            known = merged.setdefault(key := self.graph.key(suspect.span), Suspect([], suspect.gap, suspect.allowance))
            known.copies = sorted(
                {*known.copies, *suspect.copies}, key=lambda span: (span != self._measured[key], span)
            )
        return sorted(merged.values(), key=lambda suspect: -suspect.weight)

    def measured(self, span: Span) -> Span:
        """Return the range that is measured for all that are identical to this one: the first of them that was met."""
        return self._measured.setdefault(self.graph.key(span), span)

    def _gaps(self, *spans: Span) -> list[Gap | None]:
        """Time the ranges together, and return their gaps."""
        return self.measure([self.measured(span) for span in spans])

    def _grouped(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Return the ranges in groups of identical ones."""
        groups: dict[Hashable, list[Span]] = {}
        for span in spans:
            groups.setdefault(self.graph.key(span), []).append(span)
        return list(groups.values())

    def _is_slow(self, suspect: Suspect) -> bool:
        """Return whether a suspect's loss reaches the threshold and is more than noise."""
        return suspect.gap is not None and suspect.weight >= self.floor and suspect.loss > suspect.gap.margin

    # The survey

    def _take_survey(self) -> Gap | None:
        """Time one copy of each block. Return what the blocks lose beyond the whole, or None if one cannot be run."""
        pieces = self.graph.pieces()
        groups = self._grouped(pieces)
        self.survey = self._waiting = []
        for group in groups:  # one by one, so that a short budget has something to show
            self.survey.append(Suspect(group, self._gaps(group[0])[0]))
            self._update_limits()
        *gaps, whole = self._gaps(*(group[0] for group in groups), self.graph.whole)
        for suspect, gap in zip(self.survey, gaps, strict=True):
            suspect.gap = gap
        self._update_limits()
        self._waiting = [replace(suspect) for suspect in self.survey]
        surplus = _surplus([suspect.gap for suspect in self.survey for _ in suspect.copies], whole)
        for suspect in sorted(filter(self._is_slow, self._waiting), key=lambda suspect: -suspect.weight):
            if surplus is None or surplus.us > max(surplus.margin, suspect.weight * (1 - _EXPLAINS)):
                place = pieces.index(suspect.span)
                near = pieces[max(place - 1, 0) : place + 2]
                *parts, joined = self._gaps(*near, Span(near[0].first, near[-1].last))
                suspect.allowance = max(local.us, 0) if (local := _surplus(parts, joined)) else 0
        return surplus

    def _update_limits(self) -> None:
        """Estimate the model's time from the blocks measured so far, and set the limits that are shares of it."""
        known = [(block.gap, copy) for block in self.survey if block.gap for copy in block.copies]
        factor = len(self.graph.nodes) / max(sum(copy.size for _, copy in known), 1)
        self.floor = self.threshold * factor * sum(gap.a_us for gap, _ in known)
        self._heavy_us = _HEAVY * factor * sum(gap.b_us for gap, _ in known)

    # Halving

    def _narrow(self) -> None:
        """Halve each waiting suspect that is slow or heavy, worst first, until none is left."""
        while self._waiting:
            suspect = max(
                self._waiting, key=lambda waiting: (self._is_slow(waiting), waiting.gap is not None, waiting.weight)
            )
            is_heavy = suspect.gap is None or suspect.gap.b_us * len(suspect.copies) >= self._heavy_us
            if suspect.span.size > 1 and (is_heavy or self._is_slow(suspect)):
                self._halve(suspect)
            else:
                self._replace(suspect, [], keep=self._is_slow(suspect))

    def _replace(self, suspect: Suspect, parts: list[Suspect], keep: bool = False) -> None:
        """Put a suspect's parts in its place among the waiting. With `keep`, the suspect becomes a finding."""
        self._waiting = [other for other in self._waiting if other is not suspect] + parts
        if keep:
            self._findings.append(suspect)

    def _halve(self, suspect: Suspect) -> None:
        """Time a suspect's halves, and go on with them, look around the cut, or keep the suspect whole."""
        cut = self.graph.middle(suspect.span)
        halves = suspect.span.halves(cut)
        *gaps, suspect.gap = self._gaps(*halves, suspect.span)
        surplus = _surplus(gaps, suspect.gap)
        allowance = max(suspect.allowance, surplus.us if surplus else 0)
        parts = [suspect.part(half, gap, allowance) for half, gap in zip(halves, gaps, strict=True)]
        if failed := [block for block in self.survey if block.gap is None and block.copies == suspect.copies]:
            place = self.survey.index(failed[0])  # its halves stand in for a block that cannot be run
            self.survey = [*self.survey[:place], *map(replace, parts), *self.survey[place + 1 :]]
            self._update_limits()
        explained = sum(part.loss for part in parts if self._is_slow(part))
        joint = _joint(suspect, surplus)
        if self._is_slow(joint) and joint.loss >= (1 - _EXPLAINS) * suspect.loss:
            self._replace(suspect, parts)
            self._shrink_around(joint, cut)
        elif self._is_slow(suspect) and explained < _EXPLAINS * suspect.loss:
            self._replace(suspect, [], keep=True)
        else:
            self._replace(suspect, parts)

    # Neighbours

    def _loss_across(self, suspect: Suspect, span: Span, cut: int) -> Suspect:
        """Time a range and its halves, and return the suspect for the loss that neither half has."""
        *halves, gap = self._gaps(*span.halves(cut), span)
        return _joint(suspect.part(span, gap, 0), _surplus(halves, gap))

    def _shrink_around(self, joint: Suspect, cut: int) -> None:
        """Record a loss across a cut as a finding, and move both its ends towards the cut while the loss stays."""
        self._findings.append(joint)
        need = joint.loss / 2  # the machine's speed may change on the way

        def keeps(span: Span) -> bool:
            """Shrink the finding to this range if it still has the loss, and return whether it has."""
            if (smaller := self._loss_across(joint, span, cut)).loss < need:
                return False
            joint.copies, joint.gap, joint.allowance = smaller.copies, smaller.gap, smaller.allowance
            return True

        if joint.span.size > 2 and not keeps(Span(cut, cut + 1)):
            first, last = joint.span
            first = cut - _least_that_holds(cut - first, lambda reach: keeps(Span(cut - reach, last)))
            _least_that_holds(last - cut - 1, lambda reach: keeps(Span(first, cut + 1 + reach)))

    def _search_seams(self) -> list[Suspect]:
        """Find and return the losses of neighbouring nodes that the survey put into different blocks."""
        pieces, joints = self.graph.pieces(), []
        cuts = {
            Span(max(left.first, left.last - _SEAM + 1), min(right.last, left.last + _SEAM)): left.last
            for left, right in itertools.pairwise(pieces)
        }
        for copies in self._grouped(list(cuts)):
            seam = Suspect(copies, self._gaps(copies[0])[0])
            if self._is_slow(seam) and self._is_slow(joint := self._loss_across(seam, seam.span, cuts[seam.span])):
                self._shrink_around(joint, cuts[seam.span])
                joints.append(joint)
        return joints

    def _search_far_apart(self, pieces: list[Span], missing: float) -> None:
        """Follow a loss that neither blocks nor seams explain down to the cut that it crosses.

        `missing` is that loss, in microseconds.
        """
        while len(pieces) > 1:
            sides = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
            span, cut = Span(pieces[0].first, pieces[-1].last), sides[0][-1].last
            joint = self._loss_across(Suspect([span], None), span, cut)
            known = sum(
                finding.loss for finding in self._findings for copy in finding.copies if copy.first <= cut < copy.last
            )
            if self._is_slow(joint) and joint.loss - known >= _EXPLAINS * missing:
                self._shrink_around(joint, cut)
                if joint.span.size > len(self.graph.nodes) / 2:  # that would explain nothing
                    self._findings.pop()
                return
            rests = []
            for side in sides:
                *parts, joined = self._gaps(*side, Span(side[0].first, side[-1].last))
                rests.append(-surplus.us if (surplus := _surplus(parts, joined)) else 0)
            if max(rests) < _EXPLAINS * missing:
                return
            pieces = sides[rests.index(max(rests))]


def _surplus(parts: Sequence[Gap | None], whole: Gap | None) -> Gap | None:
    """Return what the parts lose beyond the whole, or None if any of them has no gap."""
    known = [part for part in parts if part]
    if whole is None or len(known) < len(parts):
        return None
    margins = [whole.margin, *(part.margin * known.count(part) for part in dict.fromkeys(known))]
    return whole._replace(us=sum(part.us for part in known) - whole.us, margin=sum(m * m for m in margins) ** 0.5)


def _joint(suspect: Suspect, surplus: Gap | None) -> Suspect:
    """Return the suspect with only the loss that its halves lack, given their surplus over it."""
    if suspect.gap is None or surplus is None:
        return Suspect(suspect.copies, None)
    return Suspect(suspect.copies, suspect.gap._replace(margin=surplus.margin), max(suspect.gap.us + surplus.us, 0))


def _least_that_holds(most: int, holds: Callable[[int], bool]) -> int:
    """Return the least number from 0 that holds, given that `most` does. Small ones are tried first: they are cheap."""
    failed, step = -1, 1
    while most - failed > 1:
        middle = min(failed + step, (failed + most) // 2)
        if holds(middle):
            most = middle
        else:
            failed = middle
            step *= 2
    return most


class MismatchSearch:
    """The search for the first smallest range whose outputs differ. `smallest` is the best answer so far."""

    def __init__(self, graph: GraphSummary, differs: Callable[[Span], bool | None]) -> None:
        """Search with `differs`, which says whether a range's outputs differ, or None if it cannot be run."""
        self.graph, self.differs = graph, differs
        self.smallest: Span | None = None

    def run(self) -> None:
        """Find the first block or seam that differs, and shrink it from both ends.

        Identical blocks are all tried: whether outputs differ depends on the values.
        """
        pieces = self.graph.pieces()
        seams = [Span(max(p.first - _SEAM, 0), min(p.first + _SEAM - 1, p.last)) for p in pieces[1:]]
        in_order = sorted({*pieces, *seams}, key=lambda span: (span.last, -span.first))
        if not any(map(self._look_in, in_order)) and not self._try_range(self.graph.whole):
            return
        assert self.smallest is not None
        first, last = self.smallest
        last = first + _least_that_holds(last - first, lambda reach: self._try_range(Span(first, first + reach)))
        _least_that_holds(last - first, lambda reach: self._try_range(Span(last - reach, last)))

    def _try_range(self, span: Span) -> bool:
        """Return whether a range's outputs differ, and if so keep it as the best answer."""
        if differs := bool(self.differs(span)):
            self.smallest = span
        return differs

    def _look_in(self, span: Span) -> bool:
        """Return whether a range's outputs differ. If it cannot be run, try its halves instead."""
        if self.differs(span) is None and span.size > 1:
            return any(map(self._look_in, span.halves(self.graph.middle(span))))
        return self._try_range(span)
