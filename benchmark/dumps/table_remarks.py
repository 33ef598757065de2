"""The notes and warnings that say what a text table cannot tell, unlike a trace."""

from __future__ import annotations

from benchmark.base.errors import one_line
from benchmark.base.units import format_time
from benchmark.dumps.cut_names import CUT
from benchmark.dumps.summary import UNATTRIBUTED, Summary
from benchmark.dumps.text_table import Line
from benchmark.rules import aliases

_NAMED = 3  # the most names that one remark lists
# A bare name is mentioned from this share of the CPU's time on.
_WORTH_NAMING = 0.01

_NO_NESTING = (
    "A text table has no nesting. Times are self times, gathered by name so that each is counted once: an "
    "operator that others call (copy_, mm) keeps that time in a forward row of its own, even when it ran in "
    "backward. Inclusive times hold what ran inside, as a trace's rows do, but they overlap."
)
_REST = f"{UNATTRIBUTED} is annotations, runtime calls, the autograd engine and the rows that the table left out."


def add(summary: Summary, unclear: list[Line]) -> None:
    """Add the remarks on a text table to its summary.

    `unclear` are the lines that may be labels or a user's operators.
    """
    if "cpu" not in summary.overlapping:
        remarks = [_NO_NESTING]
        if any(op == UNATTRIBUTED for op, *_ in summary.cells):
            remarks.append(_REST)
        summary.notes[:0] = remarks
        least = _WORTH_NAMING * (summary.total("cpu") or 0)
        costly = [line for line in unclear if (line.self_cpu or 0) > least]
        costly.sort(key=lambda line: -(line.self_cpu or 0))
        if costly:
            names = _listed([line.name for line in costly])
            summary.notes.append(
                f"Some lines may be labels or operators ({names}), and have no row. --alias NAME=OP gives one a row."
            )
    for clock, total in summary.overlapping.items():
        summary.notes.append(
            f"The table has no self {clock} times, so its {clock} times are inclusive ones, which overlap and have no "
            "shares. What only ever runs inside another operator here is counted in that."
            + ("" if total is None else f" Its footer gives a total of {format_time(total)}.")
        )

    ops = list(dict.fromkeys(key.op for key in summary.cells))
    if cut := [op for op in ops if op.endswith(CUT)]:
        summary.warnings.append(
            f"a name that is cut short is ambiguous, so its row may hold several operators or a backward pass "
            f"({_listed(cut)}); print the table with max_name_column_width=200"
        )
    for part in aliases.entries("events")["inner_parts"]:
        if part in ops and (owners := aliases.owners_of(part, ops)):
            summary.warnings.append(
                f"the row {part} holds time of {' or '.join(owners)} that the table cannot divide; the trace can"
            )


def _listed(names: list[str]) -> str:
    """Return the first few distinct names, joined by commas."""
    names = list(dict.fromkeys(names))
    return ", ".join(map(one_line, names[:_NAMED])) + (", and more" if len(names) > _NAMED else "")
