"""Allows for results of release 0.1, whose times hold for other conditions than today's.

It timed one set of inputs on a warm allocator, took the quickest 40 µs, and timed a model's calls one by one. A call
that today pays for page faults, new values, rare costs or cold weights has not become slower for that.
"""

from __future__ import annotations

from benchmark.analysis.noise import QUICKEST_SLICE_BIAS
from benchmark.analysis.stats import LogRatio
from benchmark.base.vocabulary import Flag, Verdict
from benchmark.results.rows.comparison import ComparisonRow
from benchmark.results.rows.run import RunResult, RunRow

NOTE = (
    "One result is from opperf 0.1, which left page faults, new values and rare costs out of its times."
    " Calls that have those cannot be judged against it; measure the base again."
)
# What that release left out of its times, by the flag that a later row gets for it.
_CONDITIONS = {
    Flag.PAGE_FAULTS: "page faults",
    Flag.FRESH_VALUES: "new values",
    Flag.UNEVEN: "rare costs",
    Flag.IN_STEP: "the model's other calls",
}


def is_its_row(row: RunRow) -> bool:
    """Return whether the row was measured by that release, which did not yet have the setting `inputs`."""
    return bool(row.value("allocator")) and not row.value("inputs")


def has_measured(result: RunResult) -> bool:
    """Return whether that release measured any row of the run."""
    return result.kind == "run" and any(map(is_its_row, result.rows))


def lies_between(a: RunResult, b: RunResult) -> bool:
    """Return whether one result is of that release, and the other of a later one."""
    return a.timer == b.timer and a.kind == b.kind and has_measured(a) != has_measured(b)


def with_its_bias(estimate: LogRatio, is_base: bool) -> LogRatio:
    """Return the estimate with its interval widened by how far the quickest slice may lie below the lowest mean.

    `is_base` says which side of the ratio that release has measured.
    """
    down, up = estimate.bias_bound
    if is_base:
        down += QUICKEST_SLICE_BIAS
    else:
        up += QUICKEST_SLICE_BIAS
    return estimate._replace(bias_bound=(down, up))


def excuse(row: ComparisonRow, earlier: RunRow, later: RunRow) -> None:
    """Make the verdict `unsure` if only the later release timed the pass under some condition, and name that."""
    conditions = {flag for flag in _CONDITIONS if flag in later.flags}
    # The flag is the whole row's, so this pass may have no faults. If the earlier row has it, both paid for them.
    if not later.in_pass(row.direction).page_faults or Flag.PAGE_FAULTS in earlier.flags:
        conditions.discard(Flag.PAGE_FAULTS)
    named = [name for flag, name in _CONDITIONS.items() if flag in conditions]
    if row.verdict != Verdict.SAME and named:
        row.verdict = Verdict.UNSURE
        row.flags.append(Flag.OTHER_CONDITIONS)
        row.reason = f"the conditions differ: opperf 0.1 timed it without {' or '.join(named)}"
