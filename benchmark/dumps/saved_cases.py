"""The outermost forward calls of a profile, as a file for `run --cases`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from benchmark.base.errors import UsageError, one_line
from benchmark.calls.case_files import ORDER
from benchmark.dumps.arguments import Undescribed, call_of
from benchmark.dumps.attribution import Attribution, attribute
from benchmark.dumps.events import Column, Events
from benchmark.dumps.roles import is_region
from benchmark.dumps.summary import shape_label
from benchmark.dumps.timeline import NO_SHAPES


@dataclass
class SavedCases:
    """Counts of calls."""

    cases: Counter[tuple[str, str]] = field(default_factory=Counter)  # by text, and what was assumed
    left_out: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by operator, shapes and reason
    order: list[tuple[str, str]] = field(default_factory=list)  # of the calls, if it is known
    page_faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # of all calls of each case in a step

    def text(self) -> str:
        lines = ["# The calls of a profile, each after its count. Time them with: opperf run --cases FILE"]
        for (call, assumed), count in _most_first(self.cases):
            faults = round(self.page_faults.get((call, assumed), 0) / count)
            remarks = filter(
                None, [f"assumed: {assumed}" if assumed else "", f"page faults: {faults}" if faults else ""]
            )
            lines.append("  # ".join(filter(None, [f"{count} {call}", "; ".join(remarks)])))
        if self.left_out:
            lines += ["", "# Calls that the profile does not describe fully:"]
        for (op, shapes, reason), count in _most_first(self.left_out):
            lines.append(f"# {count} {one_line(op)} on {one_line(shapes)}: {reason}")
        if self.order:
            numbers = {case: str(number) for number, (case, _) in enumerate(_most_first(self.cases), 1)}
            lines += ["", "# The order in which the step makes these calls, by their numbers from 1:"]
            lines += textwrap.wrap(
                " ".join(map(numbers.__getitem__, self.order)), 120, initial_indent=ORDER, subsequent_indent=ORDER
            )
        return "\n".join(lines) + "\n"


def _most_first(counts: Counter) -> list:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def cases_of(events: Events, shown: Attribution, ops: Collection[str], alias: Mapping[str, str]) -> SavedCases:
    """The calls in the rows that `ops` names, with those that a compiled region makes."""
    found = attribute(events, alias, open_regions=True) if any(map(is_region, events.names)) else shown
    row = shown.op[np.searchsorted(shown.spans, shown.outermost[found.spans])]
    chosen = ~found.backward & np.array([op in ops for op in shown.ops], bool)[row]
    calls = found.spans[chosen]
    if not (events.inputs[found.spans] >= 0).any():
        raise UsageError(NO_SHAPES)
    has_backward = np.isin(calls, found.forward[found.backward])
    columns = found.op[chosen], events.name[calls], events.inputs[calls], _recast(events, found, calls), has_backward
    distinct, counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)

    saved = SavedCases()
    for (op, name, outer, inner, grad), count in zip(distinct.tolist(), counts.tolist(), strict=True):
        if outer < 0:
            saved.left_out[found.ops[op], "unknown shapes", "no arguments are recorded"] += count
            continue
        inputs = events.describe(outer)
        if inner >= 0 and (again := events.describe(inner)).dims == inputs.dims:
            inputs = again
        try:
            call, assumed = call_of(events.names[name], inputs, bool(grad))
            saved.cases[str(call), ", ".join(assumed)] += count
        except Undescribed as reason:
            saved.left_out[found.ops[op], shape_label(inputs.dims), str(reason)] += count
    return saved


def _recast(events: Events, found: Attribution, calls: Column) -> Column:
    """The inputs of the last call of the same name inside each, or -1. Under autocast they have the real dtypes."""
    inner = np.flatnonzero(found.outermost >= 0)
    outer = found.outermost[inner]
    inner = inner[(inner != outer) & (events.name[inner] == events.name[outer])]
    inner = inner[np.argsort(events.start[inner], kind="stable")]
    inputs = np.full(len(events), -1, np.int32)
    inputs[found.outermost[inner]] = events.inputs[inner]
    return inputs[calls]
