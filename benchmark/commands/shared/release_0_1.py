"""Results of release 0.1, whose times hold for other conditions than today's.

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
    return result.kind == "run" and any(map(is_its_row, result.rows))


def lies_between(a: RunResult, b: RunResult) -> bool:
    """Return whether one result is of that release, and the other of a later one."""
    return a.timer == b.timer and a.kind == b.kind and has_measured(a) != has_measured(b)


def with_its_bias(estimate: LogRatio, is_base: bool) -> LogRatio:
    """Widen the interval by what the quickest slice lies below the lowest mean."""
    down, up = estimate.bias_bound
    return estimate._replace(
        bias_bound=(down + QUICKEST_SLICE_BIAS, up) if is_base else (down, up + QUICKEST_SLICE_BIAS)
    )


def excuse(row: ComparisonRow, earlier: RunRow, later: RunRow) -> None:
    """Take the verdict from a pass that only the later release has timed under some condition, and name that."""
    later_pass = later.of(row.direction)
    has_condition = {
        Flag.PAGE_FAULTS: Flag.PAGE_FAULTS in later.flags and bool(later_pass.page_faults),
        Flag.FRESH_VALUES: Flag.FRESH_VALUES in later.flags,
        Flag.UNEVEN: Flag.UNEVEN in later.flags,
        Flag.IN_STEP: Flag.IN_STEP in later.flags,
    }
    if Flag.PAGE_FAULTS in earlier.flags:  # both had the system's allocator
        has_condition[Flag.PAGE_FAULTS] = False
    if row.verdict != Verdict.SAME and (named := [name for flag, name in _CONDITIONS.items() if has_condition[flag]]):
        row.verdict = Verdict.UNSURE
        row.flags.append(Flag.OTHER_CONDITIONS)
        row.reason = f"the conditions differ: opperf 0.1 timed it without {' or '.join(named)}"
