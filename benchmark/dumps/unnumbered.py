"""Finds the forward call of a node that C++ made by hand: an extension's autograd Function, or TorchScript's.

No call has to carry such a node's sequence number, and the last one that does may only have seen it waiting. The node
was made after that call began and before the first call with a higher number, so its owner is sought in that gap.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict

import numpy as np

from benchmark.dumps import roles
from benchmark.dumps.events import Column, Events
from benchmark.rules import aliases

# A gap is searched for this many calls from its start.
_LONGEST_GAP = 256
# Words that say nothing of what a Function computes.
_FILLER = frozenset({"function", "fn", "func", "op", "autograd", "auto", "grad", "forward", "impl", "cpu", "cuda"})


def makers(events: Events, role: Column, outermost: Column, nodes: Column, seen_by: Column) -> Column:
    """Return the call that made each node, or -1. `seen_by` is the last call with its number, else with a lower one."""
    made_by = np.full(len(nodes), -1)
    is_aten = events.named(lambda name: name.startswith("aten::"))
    for thread in np.unique(events.thread[seen_by[seen_by >= 0]]):
        calls = np.flatnonzero((events.thread == thread) & (role == roles.OPERATOR) & (outermost >= 0))
        calls = calls[np.argsort(events.start[calls], kind="stable")]
        custom = calls[(outermost[calls] == calls) & ~is_aten[calls] & (events.sequence[calls] < 0)]
        highest, starts = np.maximum.accumulate(events.sequence[calls]), events.start[custom]

        gaps: dict[tuple[int, int], list[int]] = defaultdict(list)
        for place in np.flatnonzero((seen_by >= 0) & (events.thread[seen_by] == thread)).tolist():
            gaps[int(seen_by[place]), int(events.name[nodes[place]])].append(place)
        for (last, name), places in gaps.items():
            if aliases.CPP_NODE not in events.names[name]:  # no operator stands for a graph of TorchScript's
                continue
            numbers, number_of_node = np.unique(events.sequence[nodes[places]], return_inverse=True)
            end = events.start[nodes[places]].min()
            if (following := np.searchsorted(highest, numbers[0], side="right")) < len(calls):
                end = min(end, events.start[calls[following]])
            after = custom[np.searchsorted(starts, events.start[last], side="right") : np.searchsorted(starts, end)]
            holder = int(outermost[last])
            is_rival = bool(events.sequence[holder] == numbers[0] or end < events.end[holder])
            likely = _likeliest(events, events.names[name], holder, is_rival, after[:_LONGEST_GAP].tolist())
            if len(likely) == len(numbers):  # calls of one operator make their nodes in turn
                made_by[places] = np.array(likely)[number_of_node]
            elif likely:
                made_by[places] = likely[-1]
    return made_by


def _likeliest(events: Events, node: str, holder: int, is_rival: bool, after: list[int]) -> list[int]:
    """Return the calls in a gap whose name is most like the node's, else its only custom operator; none in doubt.

    `holder` is the outermost call at the gap's start. It is a rival if it has the number, or the gap ends inside it.
    """
    names = {call: events.names[events.name[call]] for call in (holder, *after)}
    is_custom = not names[holder].startswith("aten::")
    rivals = [holder, *after] if is_rival else after
    likeness = {call: _likeness(node, names[call]) for call in rivals}
    if best := max(likeness.values(), default=0):
        likely = [call for call in rivals if likeness[call] == best]
    elif is_custom and _likeness(node, names[holder]):
        likely = [holder]
    else:
        likely = rivals if is_custom else after
    return likely if len({names[call] for call in likely}) == 1 else []


@functools.lru_cache(maxsize=8192)
def _likeness(node: str, call: str) -> int:
    """Return how many words the names of a node and a call share.

    An aten operator's name must match whole, as where a backend gives it a Function.
    """
    node_words, call_words = aliases.words_of(aliases.forward_of(node)), aliases.words_of(call.rpartition("::")[2])
    if call.startswith("aten::"):
        stems = ("".join(word for word in words if word not in _FILLER) for words in (node_words, call_words))
        return len(call_words) if len(set(stems)) == 1 else 0
    joined = map("".join, itertools.pairwise(node_words))
    return len({*node_words, *joined}.intersection(call_words) - _FILLER)
