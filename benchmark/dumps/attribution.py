"""Gives every outermost operator, backward node and kernel to one operator and pass.

A *span* is an outermost operator or backward node on the host, such as `linear` with the `addmm` inside it. Spans never
overlap, so their times add up. Three kinds of id join the rest to them:

- a kernel has the *correlation* id of the runtime call that launched it, and that call lies inside a span;
- a backward node has the *sequence number* of the forward call that made it;
- where a launch is missing, a kernel's *external* id names the operator.

`parse`, `model` and the profile of `run` all use this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from benchmark.dumps import records, roles, unnumbered
from benchmark.dumps.events import Column, Events, Numbering
from benchmark.dumps.nesting import Nesting, nest
from benchmark.dumps.summary import ACCUMULATION, RECOMPUTATION
from benchmark.rules import aliases

# Backward passes through backward passes are followed this far to their forward call.
_HIGHEST_DERIVATIVE = 8

# A node is compared with this many of the latest calls that carry its number, when several threads have used it.
_MOST_RIVALS = 64


@dataclass
class Attribution:
    """The operator and pass of every span and kernel of a trace."""

    role: Column  # of every event
    outermost: Column  # of every event: the event that is its span, or -1
    ops: list[str]
    lifted: list[tuple[Column, Column]]  # as in `Nesting`
    orphans: Column  # the nodes of C++ Functions whose forward call is unknown
    overhead_ns: int  # the profiler's own work, which has been taken off the spans' times

    spans: Column  # events, in ascending order; the next five have one item a span
    time: Column  # ns
    op: Column  # index into `ops`
    backward: Column
    calls: Column  # how many calls it stands for; 0 on the further nodes and operators of a backward call
    forward: Column  # the event of the forward call, or -1

    kernels: Column  # events; the next five have one item a kernel
    launcher: Column  # the host event that started it, or -1; for a graph's kernel, the launch of the graph
    issuer: Column  # the same, but for a graph's kernel its launch during the capture, if that is known
    kernel_span: Column  # index into `spans`, or -1
    collective: Column  # marks communication that no operator of its own launched
    uncaptured: Column  # marks a graph's kernel whose launch during the capture is unknown

    def op_of(self, which: Column) -> Column:
        """Return the index into `ops` of the span around each host event, or -1."""
        spans = np.where(which >= 0, self.outermost[which], -1)
        return np.append(self.op, -1)[np.where(spans >= 0, np.searchsorted(self.spans, spans), -1)]


def name_of(name: str, alias: Mapping[str, str]) -> str:
    """Return the row of a forward event. The user's aliases apply to the event's name or to the catalogue's."""
    op = aliases.operator_of(name)
    return alias.get(name) or alias.get(op) or op


def name_of_node(name: str, present: set[str], alias: Mapping[str, str]) -> str:
    """Return the row of a backward node with no known forward call. `present` is the forward operators, not aliased."""
    name = name.removeprefix(aliases.ENGINE_PREFIX)
    op = ACCUMULATION if name == roles.ACCUMULATE_GRAD else aliases.forward_of(name, present)
    return alias.get(name) or alias.get(op) or alias.get(f"aten::{op}") or op


def attribute(events: Events, alias: Mapping[str, str] | None = None, open_regions: bool = False) -> Attribution:
    """Return the operator and pass of every span and kernel.

    With `open_regions`, the operators that a compiled region calls forward are spans beside it.
    """
    alias = alias or {}
    role = roles.roles_of(events, alias)
    nesting = nest(events, role, open_regions)
    spans = np.flatnonzero(nesting.outermost == np.arange(len(events), dtype=np.int32)).astype(np.int32)
    named = _NamedSpans(events, role, nesting, spans, alias)
    time, overhead_ns = _own_times(events, role, nesting, spans)

    kernels = np.flatnonzero(role == roles.KERNEL)
    launcher = find_launchers(events, role, nesting.outermost, kernels)
    issuer = launcher.copy()
    if events.replays:
        is_counted = role[events.replays.kernels] == roles.KERNEL
        issuer[np.searchsorted(kernels, events.replays.kernels[is_counted])] = events.replays.launches[is_counted]
    owner = np.where(issuer >= 0, nesting.outermost[issuer], -1)
    is_replayed = (launcher >= 0) & events.named(records.launches_graph, launcher)
    return Attribution(
        role=role,
        outermost=nesting.outermost,
        ops=list(named.ops),
        lifted=nesting.lifted,
        orphans=named.orphans,
        overhead_ns=overhead_ns,
        spans=spans,
        time=time,
        op=named.op,
        backward=named.backward,
        calls=named.calls * events.repeats(spans) if events.replays else named.calls,
        forward=named.forward,
        kernels=kernels,
        launcher=launcher,
        issuer=issuer,
        kernel_span=np.where(owner >= 0, np.searchsorted(spans, owner), -1),
        collective=_bare_collectives(events, nesting, kernels, owner) & (len(spans) > 0),
        uncaptured=is_replayed & ((issuer == launcher) | (owner < 0)),
    )


class _NamedSpans:
    """Finds each span's operator, its forward call, and whether it counts as a call. The fields are `Attribution`'s."""

    def __init__(self, events: Events, role: Column, nesting: Nesting, spans: Column, alias: Mapping[str, str]) -> None:
        self._events, self._spans, self._alias = events, spans, alias
        self._recomputed = np.concatenate([spans[:0], *nesting.recomputed])
        self.ops: Numbering[str] = Numbering()
        self.backward = nesting.node[spans] >= 0
        self.op = np.zeros(len(spans), np.int32)
        self.op[~self.backward] = self._ops_named(spans[~self.backward])
        self.forward = spans.copy()
        self.calls = (~self.backward).astype(np.int8)

        nodes, node_of_span = np.unique(nesting.node[spans[self.backward]], return_inverse=True)
        made_by = _creators(events, role, nesting, nodes)
        self.orphans = nodes[(made_by < 0) & events.named(_is_handmade, nodes)]
        made_by[events.named(alias.__contains__, nodes)] = -1
        origin = _origins(nodes, np.where(made_by >= 0, nesting.outermost[made_by], nodes), nesting.node)
        is_linked = (nesting.node[origin] < 0) & (role[origin] != roles.ENGINE)
        node_op, is_lesser = self._ops_of_nodes(origin, is_linked)
        self.op[self.backward] = node_op[node_of_span]
        self.forward[self.backward] = np.where(is_linked, origin, -1)[node_of_span]
        self._count_calls(
            node_of_span, _backward_calls(origin, events.sequence[nodes], events.start[nodes]) & ~is_lesser
        )

    def _ops_named(self, calls: Column) -> Column:
        """Return the index into `ops` for each of these forward calls."""
        events = self._events
        by_name = np.zeros(len(events.names), np.int32)
        used = np.flatnonzero(np.bincount(events.name[calls])).tolist()
        by_name[used] = [self.ops[name_of(events.names[name], self._alias)] for name in used]
        return by_name[events.name[calls]]

    def _ops_of_nodes(self, origin: Column, is_linked: Column) -> tuple[Column, Column]:
        """Return each node's operator, and a mask of the nodes that run beside another one of the same call.

        A node that is linked to a forward call has that call's operator. The others go by their own names.
        """
        events = self._events
        ran_forward = np.flatnonzero(np.bincount(events.name[self._spans[~self.backward]])).tolist()
        present = {aliases.operator_of(events.names[name]) for name in ran_forward}
        by_name = np.zeros(len(events.names), np.int32)
        unlinked = np.unique(events.name[origin[~is_linked]]).tolist()
        by_name[unlinked] = [self.ops[name_of_node(events.names[name], present, self._alias)] for name in unlinked]
        node_op = by_name[events.name[origin]]
        node_op[is_linked] = self._ops_named(origin[is_linked])
        lesser = [name for name in unlinked if aliases.is_lesser_part(events.names[name], present)]
        return node_op, ~is_linked & np.isin(events.name[origin], lesser)

    def _count_calls(self, node_of_span: Column, is_call: Column) -> None:
        """Count one backward call on the first span of each node that `is_call` marks.

        Communication that a node or its hooks start is a backward call of its own, and so is a recomputed operator.
        """
        in_backward = np.flatnonzero(self.backward)
        is_recomputed = np.isin(self._spans[in_backward], self._recomputed)
        is_sent = self._events.named(roles.is_communication, self._spans[in_backward])
        others = in_backward[is_sent | is_recomputed]
        own_op = np.zeros(len(others), np.int32)
        if is_recomputed.any():
            own_op[:] = self.ops[RECOMPUTATION]
        own_op[is_sent[is_sent | is_recomputed]] = self._ops_named(self._spans[in_backward[is_sent]])
        is_separate = own_op != self.op[others]
        others, own_op = others[is_separate], own_op[is_separate]
        others_last = np.argsort(np.isin(in_backward, others), kind="stable")
        first_span = in_backward[others_last[np.unique(node_of_span[others_last], return_index=True)[1]]]
        self.calls[first_span] = is_call
        self.op[others] = own_op
        self.forward[others] = self._spans[others]
        self.calls[others] = 1


def _own_times(events: Events, role: Column, nesting: Nesting, spans: Column) -> tuple[Column, int]:
    """Return each span's time without what was lifted out of it and without the profiler's work, and that work."""
    time = events.length(spans)
    for lifted, holders in nesting.lifted:
        np.subtract.at(time, np.searchsorted(spans, holders), events.length(lifted))
    work = profiler_work(events)
    holders = _spans_interrupted(events, role, nesting.outermost, spans, work)
    lost = events.length(work[holders >= 0])
    np.subtract.at(time, np.searchsorted(spans, holders[holders >= 0]), lost)
    time[events.is_copied(spans)] = 0
    return np.maximum(time, 0, out=time), int(lost.sum())


def profiler_work(events: Events) -> Column:
    """Return the events in which the profiler itself held up the program."""
    return events.having_name(records.PROFILER_WORK.__contains__, np.flatnonzero(events.source == records.OVERHEAD))


def _spans_interrupted(events: Events, role: Column, outermost: Column, spans: Column, work: Column) -> Column:
    """Return the span that each piece of the profiler's work interrupted, or -1.

    Such events name no thread. They run inside a call of the runtime, which does; failing that, inside a span.
    """
    holders = np.full(len(work), -1)
    if not len(work):
        return holders
    for candidates in (spans, np.flatnonzero(role == roles.LAUNCH)):
        for on_thread in events.by_thread(candidates) if len(candidates) else []:
            ordered = events.in_time_order(on_thread)
            place = np.searchsorted(events.start[ordered], events.start[work], side="right") - 1
            holds = (place >= 0) & (events.end[ordered[place]] >= events.end[work])
            holders[holds] = outermost[ordered[place[holds]]]
    return holders


def _bare_collectives(events: Events, nesting: Nesting, kernels: Column, owner: Column) -> Column:
    """Return a mask of the collectives' kernels that a compiled region, a backward pass or nothing launched."""
    bare = events.named(roles.is_collective_kernel, kernels)
    owned = bare & (owner >= 0)
    hides = (nesting.node[owner[owned]] >= 0) | events.named(roles.is_region, owner[owned])
    bare[owned] = hides & ~events.named(roles.is_communication, owner[owned])
    return bare


def _is_handmade(node: str) -> bool:
    """Return whether C++ made a node by hand, for an extension's Function or for TorchScript."""
    return node.removeprefix(aliases.ENGINE_PREFIX).startswith((aliases.CPP_NODE, "torch::jit::"))


def _origins(nodes: Column, origin: Column, node_of: Column) -> Column:
    """Follow nodes that a backward pass made (`create_graph=True`) on to the forward call of that pass."""
    for _ in range(_HIGHEST_DERIVATIVE):
        through = node_of[origin]
        onward = (through >= 0) & (origin != nodes)
        if not onward.any():
            break
        origin[onward] = origin[np.searchsorted(nodes, through[onward])]
    return origin


def _backward_calls(origin: Column, sequence: Column, start: Column) -> Column:
    """Return a mask of the nodes that count as a backward call.

    One call of `linear` has several nodes. The one that ran first stands for the call, each time that it runs.
    """
    order = np.lexsort((sequence, start, origin))
    first = np.empty(len(order), np.int64)
    first[order] = order[np.searchsorted(origin[order], origin[order])]
    return sequence == sequence[first]


# The numbers that join a kernel to its launch, and a backward node to its forward call


def _latest(keys: Column, times: Column, wanted: Column, at: Column) -> tuple[Column, Column, Column]:
    """Return the order by key and time, and in it each wanted key's first place and its last place up to `at`.

    The last place is below the first if no such key is that early.
    """
    both = np.lexsort((np.concatenate((times, at)), np.concatenate((keys, wanted))))
    is_key = both < len(keys)
    order = both[is_key]
    last = np.empty(len(wanted), np.int64)
    last[both[~is_key] - len(keys)] = np.cumsum(is_key)[~is_key] - 1
    return order, np.searchsorted(keys[order], wanted), last


def match_ids(events: Events, ids: Column, candidates: Column, kernels: Column) -> Column:
    """Return the candidate that has each kernel's id, or -1.

    It is the latest one before the kernel, or else the first, since the device's clock may lag.
    """
    candidates = candidates[(ids[candidates] != 0) & ~events.is_copied(candidates)]
    if not len(candidates) or not len(kernels):
        return np.full(len(kernels), -1)
    order, first, last = _latest(ids[candidates], events.start[candidates], ids[kernels], events.start[kernels])
    nearest = candidates[order[np.minimum(np.maximum(first, last), len(order) - 1)]]
    return np.where(ids[nearest] == ids[kernels], nearest, -1)


def find_launchers(events: Events, role: Column, outermost: Column, kernels: Column) -> Column:
    """Return the host event that started each kernel, or -1: its runtime call, or else its id's operator."""
    if not len(kernels):
        return kernels
    launchers = match_ids(events, events.correlation, np.flatnonzero(role == roles.LAUNCH), kernels)
    operators = np.flatnonzero((outermost >= 0) & (role != roles.LAUNCH))
    # Some versions number a thread differently on its runtime calls, which leaves them with no operator around.
    has_operators = np.bincount(events.thread[operators], minlength=len(events.processes)) > 0
    is_lost = (launchers < 0) | ~has_operators[events.thread[launchers]]
    # Others repeat the correlation as the external id, where it would name an unrelated operator.
    is_lost &= (events.external[kernels] != events.correlation[kernels]) | (launchers < 0)
    named = match_ids(events, events.external, operators, kernels[is_lost])
    launchers[is_lost] = np.where(named >= 0, named, launchers[is_lost])
    return launchers


def _creators(events: Events, role: Column, nesting: Nesting, nodes: Column) -> Column:
    """Return the operator event that made each backward node, or -1.

    Every call records the number that the next node will get, so the last call with a node's number made it, unless
    C++ made the node by hand.
    """
    calls = np.flatnonzero((role == roles.OPERATOR) & (events.sequence >= 0) & (nesting.outermost >= 0))
    if not len(calls) or not len(nodes):
        return np.full(len(nodes), -1)
    process = np.array(events.processes, np.int64)[events.thread[np.concatenate((calls, nodes))]] << 40
    # An in-place operator on a view makes its own node, and then the CopySlices that runs in its place.
    second = np.array([name.endswith("::CopySlices") for name in events.names])[events.name[nodes]]
    keys = process[: len(calls)] + events.sequence[calls]
    wanted = process[len(calls) :] + events.sequence[nodes] - second
    by_end = np.lexsort((-events.end[calls], events.start[nesting.outermost[calls]]))
    calls, keys = calls[by_end], keys[by_end]
    order, first, last = _latest(keys, events.start[calls], wanted, events.start[nodes])
    calls = calls[order]
    made_by = np.where(last >= first, calls[last], -1)

    changes = np.append(0, np.cumsum(np.diff(events.thread[calls]) != 0))
    is_ambiguous = (made_by >= 0) & (changes[last] != changes[np.minimum(first, len(calls) - 1)])
    if is_ambiguous.any():
        sure = (made_by >= 0) & ~is_ambiguous
        pairs = zip(events.forward_thread[nodes[sure]].tolist(), events.thread[made_by[sure]].tolist(), strict=True)
        votes = Counter(pairs)
        ops = [aliases.operator_of(name).removesuffix("_") for name in events.names]
        expected = {name: aliases.forward_of(events.names[name]) for name in set(events.name[nodes].tolist())}
        for place in np.flatnonzero(is_ambiguous):
            rivals = calls[max(first[place], last[place] - _MOST_RIVALS) : last[place] + 1]
            node = nodes[place]
            made_by[place] = _likeliest(events, rivals, node, votes, ops, expected[events.name[node]])

    if len(handmade := np.flatnonzero(events.named(_is_handmade, nodes))):
        nearest = last[handmade]
        has_lower = (nearest >= 0) & (keys[order[nearest]] >> 40 == wanted[handmade] >> 40)
        seen_by = np.where(made_by[handmade] >= 0, made_by[handmade], np.where(has_lower, calls[nearest], -1))
        made_by[handmade] = unnumbered.makers(events, role, nesting.outermost, nodes[handmade], seen_by)
    return made_by


def _likeliest(
    events: Events, rivals: Column, node: int, votes: Counter[tuple[int, int]], ops: list[str], expected: str
) -> int:
    """Return the call that most likely made a node, among `rivals` of several threads that have its number.

    Each thread counts for itself, and traces do not say which thread a node's `Fwd thread id` means. So it prefers the
    thread that ran the operator which the node is named after, then the one that made this node's neighbours, then the
    latest.
    """
    threads = events.thread[rivals].tolist()
    latest = dict(zip(threads, rivals.tolist(), strict=True))
    names = events.name[rivals].tolist()
    agree = {thread for thread, name in zip(threads, names, strict=True) if ops[name] == expected}
    origin = int(events.forward_thread[node])
    return latest[max(latest, key=lambda t: (t in agree, votes[origin, t], events.start[latest[t]]))]
