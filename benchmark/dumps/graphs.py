"""Gives the kernels of a replayed CUDA or HIP graph to the operators that were captured into it.

A replay is one launch and many kernels, with no operators on the host. The capture is the opposite: between
`cudaStreamBeginCapture` and `cudaStreamEndCapture` the operators run and launch as usual, but no kernel starts. So the
two are joined launch by launch:

    capture   linear > cudaLaunchKernel    relu > cudaLaunchKernel
    replay    cudaGraphLaunch > gemm, elementwise_kernel

ROCm writes the kernel's name on each launch, and we match by name. CUDA does not, so there we match by order, and only
if the counts are equal and no kernel is of a kind that its operator could not have launched.

The operators of each matched capture are then copied to the end of the trace's events, on threads of their own. From
there on they are attributed like any others, but count once for each replay, and take no time on the CPU.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmark.base.units import plural
from benchmark.dumps import kernel_kinds, records, roles
from benchmark.dumps.attribution import match_ids
from benchmark.dumps.events import DTYPES, Column, Events, Inputs, Numbering, Replays
from benchmark.dumps.intervals import Intervals, surrounding

# A capture fits a replay by name if this share of the launches of each has a partner in the other.
_LEAST_MATCHED = 0.9

_BEGINS_CAPTURE = re.compile(r"\w+StreamBeginCapture\w*")
_ENDS_CAPTURE = re.compile(r"\w+StreamEndCapture\w*")
_COPIES_OR_FILLS = re.compile(r"(?:cuda|cu|hip)Mem(?:cpy|set)\w*")
_MATRIX_PRODUCT = re.compile(r"aten::(?:(?:add|b|badd|_scaled_|_int_)?mm|(?:add)?mv)")
_NEVER_A_PRODUCT = re.compile(
    r"aten::(?:add|sub|mul|div|neg|copy|fill|cat|sum|mean|pow|rsqrt|[gr]elu|silu|clamp_min)_?"
)


@dataclass(eq=False)
class Capture:
    """The events of one trace that were recorded while one graph was captured."""

    events: Events
    members: Column  # its operators and its nodes
    nodes: Column  # the launches, copies and fills that became nodes of the graph, in order
    callers: Column  # the innermost operator around each node, or -1

    def operator_name(self, node: int) -> str:
        return self.events.name_of(self.callers[node]) if self.callers[node] >= 0 else ""

    def kernel_names(self) -> list[str | None]:
        """Return the name of each node's kernel, where the launch has it."""
        numbers = self.events.launched_name[self.nodes].tolist()
        return [self.events.names[number] if number >= 0 else None for number in numbers]

    def arguments(self) -> list[Inputs | None]:
        """Return what the operator around each node was called with."""
        numbers = np.where(self.callers >= 0, self.events.inputs[self.callers], -1).tolist()
        return [self.events.describe(number) if number >= 0 else None for number in numbers]


@dataclass
class _Match:
    """A capture, and the replays that were joined to it."""

    capture: Capture
    node_of_kernel: Column  # for each kernel of one replay, its position in `capture.nodes`, or -1
    has_sure_shapes: bool = True
    replays: list[Column] = field(default_factory=list)  # the kernels of each


def capture_windows(events: Events) -> Intervals:
    """Return the times during which a graph was being captured."""
    calls = np.flatnonzero(events.source == records.LAUNCH)
    begins = np.sort(events.start[events.having_name(_BEGINS_CAPTURE.fullmatch, calls)])
    ends = np.sort(events.start[events.having_name(_ENDS_CAPTURE.fullmatch, calls)])
    following = np.searchsorted(ends, begins)
    is_finished = following < len(ends)
    return Intervals.covering(begins[is_finished], ends[following[is_finished]])


def captures_in(events: Events) -> list[Capture]:
    """Return every capture that a trace holds."""
    windows = capture_windows(events)
    if not len(windows.start):
        return []
    role = roles.roles_of(events, {})
    # A compiled region would hide the operators in it, and they are what a replay's kernels should be named after.
    is_operator = (role >= roles.ENGINE) & (role <= roles.UNCLEAR) & ~events.named(roles.is_region)
    is_node = (role == roles.LAUNCH) & events.named(_becomes_a_node)
    # A launch whose kernel did run went to a stream that was not being captured.
    is_node &= ~np.isin(events.correlation, events.correlation[(role == roles.KERNEL) & (events.correlation != 0)])
    candidates = events.in_time_order(np.flatnonzero(is_operator | is_node))
    starts = events.start[candidates]
    captures = []
    for begin, end in zip(*windows, strict=True):
        members = candidates[np.searchsorted(starts, begin) : np.searchsorted(starts, end)]
        members = members[events.end[members] <= end]
        if len(nodes := members[is_node[members]]):
            captures.append(Capture(events, members, nodes, surrounding(events, members[is_operator[members]], nodes)))
    return captures


def _becomes_a_node(runtime_call: str) -> bool:
    return records.launches_kernel(runtime_call) or _COPIES_OR_FILLS.fullmatch(runtime_call) is not None


def replays_graphs(events: Events) -> bool:
    return any(map(records.launches_graph, events.names))


def add_captured_operators(events: Events, captures: Sequence[Capture]) -> None:
    """Join the trace's replays to the captures, and copy the operators of those that fit to the end of its events."""
    by_kernels: dict[bytes, _Match | None] = {}
    for kernels in _replays_in(events):
        numbers = events.name[kernels]
        if (key := numbers.tobytes()) not in by_kernels:
            by_kernels[key] = _best_match([events.names[number] for number in numbers.tolist()], captures)
        if match := by_kernels[key]:
            match.replays.append(kernels)
    matches = [match for match in by_kernels.values() if match]
    if unsure := sum(len(match.replays) for match in matches if not match.has_sure_shapes):
        events.notes.append(
            f"Several captures with different shapes fit {plural(unsure, 'replay')} of a graph, so its operators have "
            "no shapes or rates. Give --capture only the trace of the batch size that was replayed."
        )
    if matches:
        _copy_captures(events, matches)


def _replays_in(events: Events) -> Iterator[Column]:
    """Yield the kernels of each replay, in the order in which they started."""
    launches = events.having_name(records.launches_graph, np.flatnonzero(events.source == records.LAUNCH))
    kernels = np.flatnonzero(events.source == records.KERNEL)
    kernels = kernels[~events.named(roles.is_wait, kernels)]
    launcher = match_ids(events, events.correlation, launches, kernels)
    kernels, launcher = kernels[launcher >= 0], launcher[launcher >= 0]
    order = np.lexsort((events.start[kernels], launcher))
    if len(order):
        yield from np.split(kernels[order], np.flatnonzero(np.diff(launcher[order])) + 1)


def _best_match(kernels: list[str], captures: Iterable[Capture]) -> _Match | None:
    """Return the capture that fits a replay of these kernels best, unless equally good ones name other operators."""
    fits: list[tuple[float, _Match]] = []
    for capture in captures:
        larger = max(len(kernels), len(capture.nodes))
        if min(len(kernels), len(capture.nodes)) < _LEAST_MATCHED * larger:
            continue
        launched = capture.kernel_names()
        node_of_kernel = _match_by_name(kernels, launched) if any(launched) else _match_by_order(kernels, capture)
        if (share := (node_of_kernel >= 0).sum() / larger) >= _LEAST_MATCHED:
            fits.append((share, _Match(capture, node_of_kernel)))
    if not fits:
        return None
    best_share = max(share for share, _ in fits)
    best, *rivals = [match for share, match in fits if share == best_share]

    def operators(match: _Match) -> list[str]:
        return [match.capture.operator_name(node) for node in match.node_of_kernel.tolist() if node >= 0]

    if any(operators(rival) != operators(best) for rival in rivals):
        return None
    arguments = best.capture.arguments() if rivals else None
    best.has_sure_shapes = all(rival.capture.arguments() == arguments for rival in rivals)
    return best


def _match_by_name(kernels: list[str], launched: list[str | None]) -> Column:
    """Pair the n-th kernel of each name with the n-th launch of that name.

    Copies and fills have no name on their launch, and are paired in the same way. Where the two counts of a name
    differ, nothing says which launch has no kernel, so that name stays unmatched.
    """
    nodes_by_name: dict[str | None, list[int]] = defaultdict(list)
    for node, name in enumerate(launched):
        nodes_by_name[name].append(node)
    keys = [name if name in nodes_by_name else None for name in kernels]
    counts = Counter(keys)
    unpaired = {key: iter(nodes) for key, nodes in nodes_by_name.items() if counts[key] == len(nodes)}
    return np.array([next(unpaired[key]) if key in unpaired else -1 for key in keys])


def _match_by_order(kernels: list[str], capture: Capture) -> Column:
    """Pair kernels and launches in their order. None is paired if any pair cannot be right."""
    unmatched = np.full(len(kernels), -1)
    if len(kernels) != len(capture.nodes):
        return unmatched
    kinds_by_product: dict[int, set[str]] = defaultdict(set)
    for node, kernel in enumerate(kernels):
        operator, kind = capture.operator_name(node), kernel_kinds.kind_of(kernel)
        is_copy_or_fill = _COPIES_OR_FILLS.fullmatch(capture.events.name_of(capture.nodes[node])) is not None
        if is_copy_or_fill != kernel_kinds.is_memory_operation(kernel):
            return unmatched
        if operator.startswith("triton_") and not kernel.startswith(operator):
            return unmatched
        if _NEVER_A_PRODUCT.fullmatch(operator) and kind in (kernel_kinds.MATMUL, kernel_kinds.ATTENTION):
            return unmatched
        if _MATRIX_PRODUCT.fullmatch(operator):
            kinds_by_product[capture.callers[node]].add(kind)
    if any(kinds.isdisjoint((kernel_kinds.MATMUL, kernel_kinds.OTHER)) for kinds in kinds_by_product.values()):
        return unmatched
    return np.arange(len(kernels))


def _copy_captures(events: Events, matches: list[_Match]) -> None:
    """Append each matched capture's events to the trace's once, and say in `events.replays` what they stand for."""
    by_capture: dict[Capture, list[_Match]] = defaultdict(list)
    for match in matches:  # the kernels of one graph can start in several orders
        by_capture[match.capture].append(match)
    copier = _Copier(events)
    first_copied = offset = len(events)
    counts, kernels, launches = [], [], []
    for capture, same_graph in by_capture.items():
        copier.add(capture, with_inputs=all(match.has_sure_shapes for match in same_graph))
        counts.append(np.full(len(capture.members), sum(len(match.replays) for match in same_graph)))
        copied_nodes = offset + np.flatnonzero(np.isin(capture.members, capture.nodes))
        for match in same_graph:
            is_paired = match.node_of_kernel >= 0
            kernels += [replay[is_paired] for replay in match.replays]
            launches += [copied_nodes[match.node_of_kernel[is_paired]]] * len(match.replays)
        offset += len(capture.members)
    copier.finish()
    events.replays = Replays(first_copied, *map(np.concatenate, (counts, kernels, launches)))


class _Copier:
    """Appends captured events to a trace's, and renumbers their names, threads and arguments on the way."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._columns: dict[str, list[Column]] = {name: [getattr(events, name)] for name in DTYPES}
        self._names = Numbering[str]((name, number) for number, name in enumerate(events.names))
        self._first_new_inputs = int(events.inputs.max(initial=-1)) + 1
        self._new_inputs: list[Inputs] = []
        # A graph's forward and backward are captured apart, so those of one trace share a process to be joined in.
        self._processes: Numbering[int] = Numbering()

    def add(self, capture: Capture, with_inputs: bool) -> None:
        """Queue a capture's events. Without `with_inputs`, their arguments become unknown."""
        source, events = capture.events, self._events
        columns = {name: getattr(source, name)[capture.members] for name in DTYPES}
        columns["name"] = np.array([self._names[source.names[number]] for number in columns["name"].tolist()])
        threads, own_threads = np.unique(columns["thread"], return_inverse=True)
        columns["thread"] = len(events.processes) + own_threads
        events.processes += [len(events.process_ids) + self._processes[id(source)]] * len(threads)
        numbers, own_numbers = np.unique(columns["inputs"], return_inverse=True)
        is_known = (columns["inputs"] >= 0) & with_inputs
        columns["inputs"] = np.where(is_known, self._first_new_inputs + len(self._new_inputs) + own_numbers, -1)
        self._new_inputs += [source.describe(number) if number >= 0 else Inputs([]) for number in numbers.tolist()]
        columns["launched_name"] = np.full(len(capture.members), -1)
        for name, column in columns.items():
            self._columns[name].append(column.astype(self._columns[name][0].dtype))

    def finish(self) -> None:
        """Append all that was queued to the trace's columns."""
        events, first_new, new_inputs = self._events, self._first_new_inputs, self._new_inputs
        describe_own = events.describe
        events.describe = lambda number: describe_own(number) if number < first_new else new_inputs[number - first_new]
        events.names = list(self._names)
        events.process_ids += ["capture"] * len(self._processes)
        for name in DTYPES:
            setattr(events, name, np.concatenate(self._columns.pop(name)))
