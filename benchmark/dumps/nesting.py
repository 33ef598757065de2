"""Finds the outermost operator around every event of a thread.

`linear` holds `addmm`, which holds a kernel's launch, so all three belong to `linear`. Sorted by start, an event is
outermost if it reaches beyond all earlier ones, which NumPy finds for a whole thread at once. Those events are the
*tops*. In a backward pass, each top is also joined to the autograd node that it ran for.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from benchmark.dumps.events import Column, Events
from benchmark.dumps.roles import ENGINE, LAUNCH, NODE, OPERATOR, UNCLEAR, is_communication, is_region
from benchmark.rules import aliases

_NEVER = np.iinfo(np.int64).min // 2


@dataclass
class Nesting:
    """Where each event lies: the columns have an event's index for each event, and -1 where there is none.

    An event that is lifted out of another counts as outermost, and the other loses its time.
    """

    outermost: Column  # the outermost operator or node around the event, which may be the event itself
    node: Column  # for an outermost event in a backward pass: the node that it is, or that it ran for
    lifted: list[tuple[Column, Column]] = field(default_factory=list)  # events, and what each was lifted out of
    recomputed: list[Column] = field(default_factory=list)  # the lifted events that checkpointing ran again


@dataclass
class _Rules:
    """What is the same for every thread of a trace that is being nested."""

    wrapped: bool  # whether the engine's spans wrap the nodes
    open_regions: bool
    is_region: Column  # these two by the number of a name
    is_communication: Column


def nest(events: Events, role: Column, open_regions: bool = False) -> Nesting:
    """Nest every thread, and resolve the UNCLEAR roles in place: such an event is an operator if it holds none.

    Communication is lifted out of whatever holds it, recomputed operators out of a node, and a backward pass out of a
    compiled region. With `open_regions`, so is every operator in such a region.
    """
    nesting = Nesting(np.full(len(events), -1, np.int32), np.full(len(events), -1, np.int32))
    host = np.flatnonzero((role >= ENGINE) & (role <= LAUNCH)).astype(np.int32)
    by_name = (np.array([test(name) for name in events.names], bool) for test in (is_region, is_communication))
    rules = _Rules(bool((role == ENGINE).any()), open_regions, *by_name)
    rank = _ranks(events.names)
    for members in events.by_thread(host):
        _nest_thread(events, role, _in_order(events, members, rank), nesting, rules)
    return nesting


def outermost_of(events: Events, spans: Column) -> Column:
    """Return those of the given events that lie in no other of them on their thread."""
    rank = _ranks(events.names)
    threads = (_in_order(events, some, rank) for some in events.by_thread(spans))
    return np.concatenate([some[outer_spans(events.start[some], events.end[some])] for some in threads])


def _ranks(names: list[str]) -> Column:
    """Return a rank for each name, lower for the one that is more likely outer: public names come first.

    It decides between events with equal intervals and no ids.
    """

    def depth(name: str) -> tuple[bool, bool, bool, bool, str]:
        bare = name.removeprefix("aten::")
        inner = bare in aliases.entries("parts") or bare in ("as_strided", "empty", "empty_strided", "view")
        return bare != name, bare not in aliases.public_names(), inner, bare not in aliases.entries("parts"), name

    rank = np.empty(len(names), np.int32)
    rank[sorted(range(len(names)), key=lambda index: depth(names[index]))] = np.arange(len(names))
    return rank


def _in_order(events: Events, members: Column, rank: Column) -> Column:
    """Return the events by their start, outer ones before inner ones, whatever their order in the dump."""
    members = members[np.argsort(events.start[members], kind="stable")]
    start = events.start[members]
    same = start[1:] == start[:-1]
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        some = members[tied]
        keys = (events.sequence[some], rank[events.name[some]], events.external[some], -events.end[some], start[tied])
        members[tied] = some[np.lexsort(keys)]
    return members


def outer_spans(start: Column, end: Column) -> Column:
    """Return a mask of the spans, given in order, that lie in no earlier one.

    Rounded timestamps let a child end after its parent, and a sibling start before the last one ends. So a span is
    inside if more than half of it is.
    """
    reach = np.append(_NEVER, np.maximum.accumulate(end)[:-1])[: len(end)]
    return (end > reach) & (end - reach >= reach - start)


def _span_around(events: Events, spans: Column, inner: Column) -> Column:
    """Return the position in `spans` (disjoint and in order) of the one that holds each inner event's middle, or -1."""
    return _span_at_times(events, spans, events.start[inner] + events.length(inner) // 2)


def _span_at_times(events: Events, spans: Column, times: Column) -> Column:
    """Return the position in `spans` (disjoint and in order) of the one that holds each time, or -1."""
    if not len(spans):
        return np.full(len(times), -1)
    place = np.searchsorted(events.start[spans], times, side="right") - 1
    return np.where((place >= 0) & (times <= events.end[spans[place]]), place, -1)


def _nest_thread(events: Events, role: Column, members: Column, nesting: Nesting, rules: _Rules) -> None:
    """Fill in `nesting` for the events of one thread, which `members` gives in order."""
    kind = role[members]
    work = members[(kind >= NODE) & (kind <= UNCLEAR)]
    unclear = role[work] == UNCLEAR
    if unclear.any():
        holds = np.append(events.start[work[1:]] < events.end[work[:-1]], False)
        role[work[unclear & ~holds]] = OPERATOR
        work = work[~(unclear & holds)]
    if not len(work):
        return
    outer = outer_spans(events.start[work], events.end[work])
    tops = work[outer]
    nesting.outermost[work] = tops[np.cumsum(outer) - 1]

    launches = members[kind == LAUNCH]
    if len(launches):
        place = _span_around(events, tops, launches)
        nesting.outermost[launches] = np.where(place >= 0, tops[place], -1)

    engines = members[kind == ENGINE]
    engines = engines[outer_spans(events.start[engines], events.end[engines])]
    regions = tops[rules.is_region[events.name[tops]]]
    if len(regions):
        # One that starts inside the engine's span ran for a node, and stays whole.
        regions = regions[_span_at_times(events, engines, events.start[regions]) < 0]
        inner = work[np.isin(nesting.outermost[work], regions) & ~rules.is_region[events.name[work]]]
        if not rules.open_regions:
            inner = inner[(role[inner] == NODE) | (_span_around(events, engines, inner) >= 0)]
        _lift(events, inner, work, launches, nesting)
        tops = work[(nesting.outermost[work] == work) & ~np.isin(work, regions)]

    is_node = role[tops] == NODE
    nesting.node[tops[is_node]] = tops[is_node]
    if rules.wrapped:
        _join_by_wrapper(events, engines, tops, is_node, nesting)
    elif is_node.any():
        _join_by_position(events, tops, is_node, nesting)

    recomputed = _recomputed(events, work, tops[is_node], nesting)
    if len(recomputed):
        _lift(events, recomputed, work, launches, nesting)
        nesting.recomputed.append(nesting.lifted[-1][0])

    if rules.is_communication.any():
        inner = work[rules.is_communication[events.name[work]]]
        _lift(events, inner[~rules.is_communication[events.name[nesting.outermost[inner]]]], work, launches, nesting)


def _recomputed(events: Events, work: Column, nodes: Column, nesting: Nesting) -> Column:
    """Return the operators that activation checkpointing ran again, inside the first node that needed their results.

    Only they run with gradients on during backward, so only they have sequence numbers. With `create_graph=True` a
    node's own operators have them too; but then most nodes hold some, or the nodes that they made run later.
    """
    numbered = work[(events.sequence[work] >= 0) & (nesting.outermost[work] != work)]
    numbered = numbered[nesting.node[nesting.outermost[numbered]] == nesting.outermost[numbered]]
    holders = np.unique(nesting.outermost[numbered])
    if not len(holders) or 2 * len(holders) > len(nodes):
        return holders[:0]
    made_nodes_that_ran = np.isin(events.sequence[numbered], events.sequence[nodes])
    # A call carries the number of the next node, which the last ones may leave to the next forward pass.
    own_holder = np.searchsorted(holders, nesting.outermost[numbered])
    is_recomputing = 2 * np.bincount(own_holder, made_nodes_that_ran) < np.bincount(own_holder)
    last_end = np.zeros(len(holders), np.int64)
    np.maximum.at(last_end, own_holder, events.end[numbered])
    inner = work[np.isin(nesting.outermost[work], holders[is_recomputing]) & (nesting.outermost[work] != work)]
    return inner[events.start[inner] < last_end[np.searchsorted(holders, nesting.outermost[inner])]]


def _lift(events: Events, inner: Column, work: Column, launches: Column, nesting: Nesting) -> None:
    """Make the outer ones of `inner` outermost, with what they hold. They stay in the pass that they ran in."""
    if not len(inner):
        return
    tops = inner[outer_spans(events.start[inner], events.end[inner])]
    holders = nesting.outermost[tops]
    nesting.lifted.append((tops, holders))
    nesting.node[tops] = nesting.node[holders]

    is_top = np.isin(work, tops)
    latest = np.cumsum(is_top) - 1
    inside = (latest >= 0) & (nesting.outermost[work] == holders[latest])
    inside &= is_top | (events.start[work] + events.end[work] < 2 * events.end[tops[latest]])
    nesting.outermost[work[inside]] = tops[latest[inside]]
    place = _span_around(events, tops, launches)
    nesting.outermost[launches[place >= 0]] = tops[place[place >= 0]]


def _join_by_wrapper(events: Events, engines: Column, tops: Column, is_node: Column, nesting: Nesting) -> None:
    """Give the operators inside each `evaluate_function` span to its node, or to the span if that is missing."""
    if not len(engines):
        return
    place = _span_around(events, engines, tops)
    node_of_span = engines.copy()
    is_wrapped_node = is_node & (place >= 0)
    node_of_span[place[is_wrapped_node]] = tops[is_wrapped_node]
    beside = ~is_node & (place >= 0)
    nesting.node[tops[beside]] = node_of_span[place[beside]]


def _join_by_position(events: Events, tops: Column, is_node: Column, nesting: Nesting) -> None:
    """Give the engine's reductions and sums between two nodes to the earlier one.

    This is for traces from before torch 1.10, where nothing wraps a node.
    """
    listed = aliases.entries("events")["engine"]
    by_engine = np.array([name in listed for name in events.names])[events.name[tops]]
    others = np.flatnonzero(~by_engine)
    candidates = np.flatnonzero(by_engine)
    following = np.searchsorted(others, candidates)
    between = (following > 0) & (following < len(others))
    candidates, following = candidates[between], following[between]
    before, after = others[following - 1], others[following]
    joined = is_node[before] & is_node[after]
    nesting.node[tops[candidates[joined]]] = tops[before[joined]]
