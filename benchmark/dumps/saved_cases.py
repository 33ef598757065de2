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
from benchmark.dumps.attribution import Attribution, attribute, name_of
from benchmark.dumps.events import Column, Events
from benchmark.dumps.gradients import Gradients, wanted_gradients
from benchmark.dumps.nesting import outermost_of
from benchmark.dumps.roles import OPERATOR, is_region
from benchmark.dumps.summary import shape_label
from benchmark.dumps.totals import NO_SHAPES


@dataclass
class SavedCases:
    """The calls that can be saved and those that cannot, each with its count."""

    cases: Counter[tuple[str, str]] = field(default_factory=Counter)  # by text, and what was assumed
    left_out: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by operator, shapes and reason
    order: list[tuple[str, str]] = field(default_factory=list)  # of the calls, if it is known
    page_faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # of all calls of each case in a step

    def text(self) -> str:
        """Return the contents of the file."""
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
    """Return the calls in the rows that `ops` names, with those that compiled code makes in either pass."""
    opened = attribute(events, alias, open_regions=True) if any(map(is_region, events.names)) else shown
    if not (events.inputs[opened.spans] >= 0).any():
        raise UsageError(NO_SHAPES)
    calls = np.concatenate((opened.spans[~opened.backward], _calls_in_compiled_backward(events, opened)))
    calls = calls[np.array([op in ops for op in shown.ops], bool)[shown.op_of(calls)]]
    gradients = wanted_gradients(events, opened, calls)
    columns = events.name[calls], events.inputs[calls], _recast(events, opened, calls), gradients
    distinct, group = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    counts = np.bincount(group.ravel(), events.repeats(calls)).astype(int)

    saved = SavedCases()
    for (name, outer, inner, wanted), count in zip(distinct.tolist(), counts.tolist(), strict=True):
        op = name_of(events.names[name], alias)
        if outer < 0:
            saved.left_out[op, "unknown shapes", "no arguments are recorded"] += count
            continue
        inputs = events.describe(outer)
        if inner >= 0 and (again := events.describe(inner)).dims == inputs.dims:
            inputs = again
        try:
            call, assumed = call_of(events.names[name], inputs, Gradients(wanted).includes)
            saved.cases[str(call), ", ".join(assumed)] += count
        except Undescribed as reason:
            saved.left_out[op, shape_label(inputs.dims), str(reason)] += count
    return saved


def _calls_in_compiled_backward(events: Events, attribution: Attribution) -> Column:
    """Return the operators that compiled code calls in its backward pass. No saved forward call would run them."""
    inner = np.flatnonzero((attribution.role == OPERATOR) & (attribution.outermost >= 0))
    inner = inner[events.named(lambda name: name == "CompiledFunctionBackward", attribution.outermost[inner])]
    return outermost_of(events, inner[~events.named(is_region, inner)])


def _recast(events: Events, attribution: Attribution, calls: Column) -> Column:
    """Return the inputs of the last call of the same name inside each, or -1. Autocast's dtypes are there."""
    inner = np.flatnonzero(attribution.outermost >= 0)
    outer = attribution.outermost[inner]
    inner = inner[(inner != outer) & (events.name[inner] == events.name[outer])]
    inner = inner[np.argsort(events.start[inner], kind="stable")]
    inputs = np.full(len(events), -1, np.int32)
    inputs[attribution.outermost[inner]] = events.inputs[inner]
    return inputs[calls]
