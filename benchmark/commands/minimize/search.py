"""The search for the smallest ranges that B runs more slowly than A: an algorithm over a measuring function.

The graph is surveyed in blocks, whatever the whole shows, since gains and losses cancel. A slow range is halved for as
long as its halves explain it. What two halves cost beyond their parent is the cut's doing, and is not held against
them; what the parent costs beyond its halves comes from neighbours, and is sought around the cut.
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
    a_us: float
    b_us: float
    us: float  # what B loses, less what a call costs it more than A
    margin: float  # half of its interval
    interval: tuple[float, float] | None = None  # of B over A


# Times ranges together, so that their gaps can be added up. None: it could not be run.
Measure = Callable[[Sequence[Span]], list[Gap | None]]


@dataclass
class Suspect:
    copies: list[Span]  # identical ranges, of which one is measured
    gap: Gap | None
    allowance: float = 0.0  # the part of the gap that is not its own

    @property
    def span(self) -> Span:
        return self.copies[0]

    @property
    def loss(self) -> float:
        return self.gap.us - self.allowance if self.gap else 0.0

    @property
    def weight(self) -> float:
        return self.loss * len(self.copies)

    def part(self, span: Span, gap: Gap | None, allowance: float) -> Suspect:
        return Suspect([span.shifted(copy.first - self.span.first) for copy in self.copies], gap, allowance)


@dataclass
class SlowRangeSearch:
    """`run` may be ended at any measurement by an exception; `findings` then gives the best answer so far."""

    graph: GraphSummary
    measure: Measure
    threshold: float  # the least loss that counts, as a share of the model's time on A
    survey: list[Suspect] = field(default_factory=list)
    floor: float = 0.0
    _waiting: list[Suspect] = field(default_factory=list)
    _found: list[Suspect] = field(default_factory=list)
    _measured: dict[Hashable, Span] = field(default_factory=dict)
    _heavy_us: float = 0.0

    def run(self) -> None:
        surplus = self._take_survey()
        self._narrow()
        explained = sum(suspect.weight for suspect in self._seams())
        self._narrow()
        if surplus and -surplus.us - explained >= max(self.floor, surplus.margin):
            self._far_apart(self.graph.pieces(), -surplus.us - explained)

    def findings(self) -> list[Suspect]:
        """Largest first. Identical ranges are one finding, which is named by the copy that was measured."""
        merged: dict[Hashable, Suspect] = {}
        for suspect in [*self._found, *filter(self._is_slow, self._waiting)]:
            known = merged.setdefault(key := self.graph.key(suspect.span), Suspect([], suspect.gap, suspect.allowance))
            known.copies = sorted({*known.copies, *suspect.copies}, key=lambda s: (s != self._measured[key], s))
        return sorted(merged.values(), key=lambda suspect: -suspect.weight)

    def measured(self, span: Span) -> Span:
        """The one that stands for all ranges identical to this."""
        return self._measured.setdefault(self.graph.key(span), span)

    def _gaps(self, *spans: Span) -> list[Gap | None]:
        return self.measure([self.measured(span) for span in spans])

    def _grouped(self, spans: Sequence[Span]) -> list[list[Span]]:
        groups: dict[Hashable, list[Span]] = {}
        for span in spans:
            groups.setdefault(self.graph.key(span), []).append(span)
        return list(groups.values())

    def _is_slow(self, suspect: Suspect) -> bool:
        return suspect.gap is not None and suspect.weight >= self.floor and suspect.loss > suspect.gap.margin

    # The survey

    def _take_survey(self) -> Gap | None:
        """Returns what the blocks lose beyond the whole, if all could be measured."""
        pieces = self.graph.pieces()
        groups = self._grouped(pieces)
        self.survey = self._waiting = []
        for group in groups:  # one by one, so that a short budget has something to show
            self.survey.append(Suspect(group, self._gaps(group[0])[0]))
            self._scale()
        *gaps, whole = self._gaps(*(group[0] for group in groups), self.graph.whole)
        for suspect, gap in zip(self.survey, gaps, strict=True):
            suspect.gap = gap
        self._scale()
        self._waiting = [replace(suspect) for suspect in self.survey]
        surplus = _surplus([suspect.gap for suspect in self.survey for _ in suspect.copies], whole)
        for suspect in sorted(filter(self._is_slow, self._waiting), key=lambda suspect: -suspect.weight):
            if surplus is None or surplus.us > max(surplus.margin, suspect.weight * (1 - _EXPLAINS)):
                place = pieces.index(suspect.span)
                near = pieces[max(place - 1, 0) : place + 2]
                *parts, joined = self._gaps(*near, Span(near[0].first, near[-1].last))
                suspect.allowance = max(local.us, 0) if (local := _surplus(parts, joined)) else 0
        return surplus

    def _scale(self) -> None:
        """Takes the model's time from the blocks that have been measured."""
        known = [(one.gap, copy) for one in self.survey if one.gap for copy in one.copies]
        factor = len(self.graph.nodes) / max(sum(copy.size for _, copy in known), 1)
        self.floor = self.threshold * factor * sum(gap.a_us for gap, _ in known)
        self._heavy_us = _HEAVY * factor * sum(gap.b_us for gap, _ in known)

    # Halving

    def _narrow(self) -> None:
        while self._waiting:
            suspect = max(self._waiting, key=lambda one: (self._is_slow(one), one.gap is not None, one.weight))
            is_heavy = suspect.gap is None or suspect.gap.b_us * len(suspect.copies) >= self._heavy_us
            if suspect.span.size > 1 and (is_heavy or self._is_slow(suspect)):
                self._halve(suspect)
            else:
                self._replace(suspect, [], keep=self._is_slow(suspect))

    def _replace(self, suspect: Suspect, parts: list[Suspect], keep: bool = False) -> None:
        self._waiting = [other for other in self._waiting if other is not suspect] + parts
        if keep:
            self._found.append(suspect)

    def _halve(self, suspect: Suspect) -> None:
        cut = self.graph.middle(suspect.span)
        halves = suspect.span.halves(cut)
        *gaps, suspect.gap = self._gaps(*halves, suspect.span)
        surplus = _surplus(gaps, suspect.gap)
        allowance = max(suspect.allowance, surplus.us if surplus else 0)
        parts = [suspect.part(half, gap, allowance) for half, gap in zip(halves, gaps, strict=True)]
        if failed := [one for one in self.survey if one.gap is None and one.copies == suspect.copies]:
            place = self.survey.index(failed[0])  # its halves stand in for a block that cannot be run
            self.survey = [*self.survey[:place], *map(replace, parts), *self.survey[place + 1 :]]
            self._scale()
        explained = sum(part.loss for part in parts if self._is_slow(part))
        joint = _joint(suspect, surplus)
        if self._is_slow(joint) and joint.loss >= (1 - _EXPLAINS) * suspect.loss:
            self._replace(suspect, parts)
            self._around(joint, cut)
        elif self._is_slow(suspect) and explained < _EXPLAINS * suspect.loss:
            self._replace(suspect, [], keep=True)
        else:
            self._replace(suspect, parts)

    # Neighbours

    def _across(self, suspect: Suspect, span: Span, cut: int) -> Suspect:
        """The loss of a range that neither of its halves has."""
        *halves, gap = self._gaps(*span.halves(cut), span)
        return _joint(suspect.part(span, gap, 0), _surplus(halves, gap))

    def _around(self, joint: Suspect, cut: int) -> None:
        """Moves both ends towards the cut, for as long as the loss stays."""
        self._found.append(joint)
        need = joint.loss / 2  # the machine's speed may change on the way

        def keeps(span: Span) -> bool:
            if (smaller := self._across(joint, span, cut)).loss < need:
                return False
            joint.copies, joint.gap, joint.allowance = smaller.copies, smaller.gap, smaller.allowance
            return True

        if joint.span.size > 2 and not keeps(Span(cut, cut + 1)):
            first, last = joint.span
            first = cut - _least(cut - first, lambda reach: keeps(Span(cut - reach, last)))
            _least(last - cut - 1, lambda reach: keeps(Span(first, cut + 1 + reach)))

    def _seams(self) -> list[Suspect]:
        """Neighbours that the survey has parted."""
        pieces, found = self.graph.pieces(), []
        cuts = {
            Span(max(left.first, left.last - _SEAM + 1), min(right.last, left.last + _SEAM)): left.last
            for left, right in itertools.pairwise(pieces)
        }
        for copies in self._grouped(list(cuts)):
            seam = Suspect(copies, self._gaps(copies[0])[0])
            if self._is_slow(seam) and self._is_slow(joint := self._across(seam, seam.span, cuts[seam.span])):
                self._around(joint, cuts[seam.span])
                found.append(joint)
        return found

    def _far_apart(self, pieces: list[Span], missing: float) -> None:
        """The whole loses more than its blocks and their seams. Follows that down to the cut that it crosses."""
        while len(pieces) > 1:
            sides = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
            span, cut = Span(pieces[0].first, pieces[-1].last), sides[0][-1].last
            joint = self._across(Suspect([span], None), span, cut)
            known = sum(one.loss for one in self._found for s in one.copies if s.first <= cut < s.last)
            if self._is_slow(joint) and joint.loss - known >= _EXPLAINS * missing:
                self._around(joint, cut)
                if joint.span.size > len(self.graph.nodes) / 2:  # that would explain nothing
                    self._found.pop()
                return
            rests = []
            for side in sides:
                *parts, joined = self._gaps(*side, Span(side[0].first, side[-1].last))
                rests.append(-surplus.us if (surplus := _surplus(parts, joined)) else 0)
            if max(rests) < _EXPLAINS * missing:
                return
            pieces = sides[rests.index(max(rests))]


def _surplus(parts: Sequence[Gap | None], whole: Gap | None) -> Gap | None:
    """What the parts lose beyond the whole."""
    known = [part for part in parts if part]
    if whole is None or len(known) < len(parts):
        return None
    margins = [whole.margin, *(part.margin * known.count(part) for part in dict.fromkeys(known))]
    return whole._replace(us=sum(part.us for part in known) - whole.us, margin=sum(m * m for m in margins) ** 0.5)


def _joint(suspect: Suspect, surplus: Gap | None) -> Suspect:
    if suspect.gap is None or surplus is None:
        return Suspect(suspect.copies, None)
    return Suspect(suspect.copies, suspect.gap._replace(margin=surplus.margin), max(suspect.gap.us + surplus.us, 0))


def _least(most: int, holds: Callable[[int], bool]) -> int:
    """The least number from 0 that holds, given that `most` does. Small ones are tried first: they are cheap."""
    failed, step = -1, 1
    while most - failed > 1:
        middle = min(failed + step, (failed + most) // 2)
        failed, most, step = (failed, middle, step) if holds(middle) else (middle, most, step * 2)
    return most


class MismatchSearch:
    """The first range whose outputs differ. `found` is the best answer so far."""

    def __init__(self, graph: GraphSummary, differs: Callable[[Span], bool | None]) -> None:
        """`differs` gives None for a range that could not be run."""
        self.graph, self.differs = graph, differs
        self.found: Span | None = None

    def run(self) -> None:
        """Identical blocks are all tried: whether outputs differ depends on the values."""
        pieces = self.graph.pieces()
        seams = [Span(max(p.first - _SEAM, 0), min(p.first + _SEAM - 1, p.last)) for p in pieces[1:]]
        in_order = sorted({*pieces, *seams}, key=lambda span: (span.last, -span.first))
        if not any(map(self._look_in, in_order)) and not self._holds(self.graph.whole):
            return
        assert self.found is not None
        first, last = self.found
        last = first + _least(last - first, lambda reach: self._holds(Span(first, first + reach)))
        _least(last - first, lambda reach: self._holds(Span(last - reach, last)))

    def _holds(self, span: Span) -> bool:
        if differs := bool(self.differs(span)):
            self.found = span
        return differs

    def _look_in(self, span: Span) -> bool:
        if self.differs(span) is None and span.size > 1:
            return any(map(self._look_in, span.halves(self.graph.middle(span))))
        return self._holds(span)
