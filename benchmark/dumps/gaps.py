"""Says what a trace's rows leave out, or cannot give to an operator."""

from __future__ import annotations

import numpy as np

from benchmark.base.errors import one_line
from benchmark.base.units import plural
from benchmark.dumps import records, roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Events
from benchmark.dumps.summary import UNATTRIBUTED, no_kernels_note, waiting_note


def notes_on(events: Events, found: Attribution) -> list[str]:
    notes = [_stray_kernels(events, found), _lost_kernels(events, found)]
    if waited := int(events.length(np.flatnonzero(found.role == roles.WAIT)).sum()):
        notes.append(waiting_note(waited / 1000))
    if len(found.orphans):
        notes.append(
            f"The trace does not show which call made {plural(len(found.orphans), 'backward node')} of C++ code; such "
            "a node has a row under its own name."
        )
    return [note for note in notes if note]


def _stray_kernels(events: Events, found: Attribution) -> str | None:
    stray = np.flatnonzero((found.kernel_span < 0) & ~found.collective)
    if not len(stray) or not len(found.spans):
        return None
    note = (
        f"{UNATTRIBUTED} is {plural(len(stray), 'kernel')} that no recorded operator launched, as under a CUDA graph."
    )
    launched = stray[found.launcher[stray] >= 0]
    if len(launched):
        longest = launched[events.length(found.kernels[launched]).argmax()]
        if label := _label_around(events, found.launcher[longest]):
            note += f" Some ran under the label {one_line(label)}, which --alias can give a row."
    return note


def _label_around(events: Events, launch: int) -> str | None:
    start = events.start[launch]
    around = np.flatnonzero((events.thread == events.thread[launch]) & (events.start <= start) & (events.end > start))
    around = around[~np.isin(events.source[around], (records.LAUNCH, records.DROPPED))]
    around = around[~events.named(lambda name: name.startswith("ProfilerStep#"), around)]
    return events.names[events.name[around[events.length(around).argmin()]]] if len(around) else None


def _lost_kernels(events: Events, found: Attribution) -> str | None:
    launches = np.flatnonzero(found.role == roles.LAUNCH)
    launches = launches[events.named(records.launches_kernel, launches)]
    if not len(launches):
        return None
    if not len(found.kernels):
        return no_kernels_note(len(launches))
    ids = events.correlation[launches]
    if lost := int((~np.isin(ids[ids != 0], events.correlation[found.kernels])).sum()):
        return (
            f"Device time is missing for {lost:,} of {len(launches):,} launches, whose kernels the trace lacks; the "
            "other kernels are counted."
        )
    return None
