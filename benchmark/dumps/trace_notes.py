"""Says what a trace's rows leave out, or cannot give to an operator."""

from __future__ import annotations

import numpy as np

from benchmark.base.errors import one_line
from benchmark.base.units import format_time, plural
from benchmark.dumps import graphs, records, roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Events
from benchmark.dumps.intervals import surrounding
from benchmark.dumps.nesting import outermost_of
from benchmark.dumps.steps import is_step_label, labels_in
from benchmark.dumps.summary import UNATTRIBUTED, no_kernels_note, waiting_note

# The autograd engine's own time is mentioned from this share of the operators' time on.
_ENGINE_WORTH_NAMING = 0.1


def notes_on(events: Events, attribution: Attribution) -> list[str]:
    """Return the notes that go with a trace's rows."""
    writers = (
        _earlier_kernels,
        _uncaptured_kernels,
        _stray_kernels,
        _lost_kernels,
        _waits,
        _profiler_overhead,
        _engine_time,
        _orphans,
    )
    return [note for write in writers if (note := write(events, attribution))]


def _earlier_kernels(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the kernels that were launched before the profile began, if there are any."""
    earlier = np.flatnonzero(attribution.role == roles.EARLIER)
    if not len(earlier):
        return None
    time = format_time(events.length(earlier).sum() / 1000)
    return f"Not counted: {plural(len(earlier), 'kernel')} ({time}) launched earlier, before the profile began."


def _uncaptured_kernels(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the kernels of graphs whose operators are unknown, if there are any."""
    count = int(attribution.uncaptured.sum())
    if not count:
        return None
    rows = f"The rows (graph: ...) group {plural(count, 'kernel')} of CUDA graphs by kind, and count each as a call"
    if events.replays:
        return f"{rows}. No operator in a capture is known to have launched them."
    return (
        f"{rows}. To see their operators, run torch.profiler.profile(record_shapes=True) around the code that captures "
        "the graph, export its trace, and give that to --capture."
    )


def _stray_kernels(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the kernels that no operator launched, with a label that could own them."""
    stray = np.flatnonzero((attribution.kernel_span < 0) & ~attribution.collective & ~attribution.uncaptured)
    if not len(stray) or not len(attribution.spans):
        return None
    note = f"{UNATTRIBUTED} is {plural(len(stray), 'kernel')} that no recorded operator launched."
    launched = stray[attribution.launcher[stray] >= 0]
    if len(launched):
        longest = launched[[events.length(attribution.kernels[launched]).argmax()]]
        labels = events.having_name(lambda name: not is_step_label(name), labels_in(events))
        if (label := surrounding(events, labels, attribution.launcher[longest])[0]) >= 0:
            note += f" Some ran under the label {one_line(events.name_of(label))}, which --alias can give a row."
    return note


def _lost_kernels(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the launches whose kernels the trace lacks, if there are any."""
    launches = events.having_name(records.launches_kernel, np.flatnonzero(attribution.role == roles.LAUNCH))
    launches = launches[~events.is_copied(launches)]
    # While a graph is captured, launches start no kernels.
    starts = events.start[launches]
    launches = launches[graphs.capture_windows(events).total_within(starts, starts + 1) == 0]
    if not len(launches):
        return None
    if not len(attribution.kernels):
        return no_kernels_note(len(launches))
    ids = events.correlation[launches]
    if lost := int((~np.isin(ids[ids != 0], events.correlation[attribution.kernels])).sum()):
        return (
            f"Device time is missing for {lost:,} of {len(launches):,} launches, whose kernels the trace lacks; the "
            "other kernels are counted."
        )
    return None


def _waits(events: Events, attribution: Attribution) -> str | None:
    waited = int(events.length(np.flatnonzero(attribution.role == roles.WAIT)).sum())
    return waiting_note(waited / 1000) if waited else None


def _profiler_overhead(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the profiler's own work inside operators, if there was any."""
    if not attribution.overhead_ns:
        return None
    time = format_time(attribution.overhead_ns / 1000)
    return f"The profiler itself worked for {time} inside operators, which has been taken off their CPU times."


def _engine_time(events: Events, attribution: Attribution) -> str | None:
    """Name the time that the engine spent around the backward nodes, and the runtime's call that took most of it."""
    engines = np.flatnonzero(attribution.role == roles.ENGINE)
    engines = engines[~events.is_copied(engines)]
    if not len(engines):
        return None
    engines = outermost_of(events, engines)
    own_ns = events.length(engines).sum() - attribution.time[surrounding(events, engines, attribution.spans) >= 0].sum()
    if own_ns <= 0 or own_ns < _ENGINE_WORTH_NAMING * attribution.time.sum():
        return None
    note = f"The autograd engine spent another {format_time(own_ns / 1000)} between the backward nodes"
    calls = np.flatnonzero((attribution.role == roles.LAUNCH) & (attribution.outermost < 0))
    calls = calls[surrounding(events, engines, calls) >= 0]
    by_name = np.bincount(events.name[calls], events.length(calls), 1)
    if by_name.max() >= own_ns / 2:
        note += f", {format_time(by_name.max() / 1000)} of it in {one_line(events.names[by_name.argmax()])}"
    return f"{note}."


def _orphans(events: Events, attribution: Attribution) -> str | None:
    """Return a note on the C++ backward nodes whose forward call is unknown, if there are any."""
    if not len(attribution.orphans):
        return None
    return (
        f"The trace does not show which call made {plural(len(attribution.orphans), 'backward node')} of C++ code; "
        "such a node has a row under its own name."
    )
