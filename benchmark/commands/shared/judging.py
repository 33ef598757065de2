"""Sums up the rows of a comparison: what `ab`, `compare` and `model --rewrite` have in common."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from benchmark.analysis.metrics import Metric
from benchmark.analysis.stats import CONFIDENCE, LogRatio, tidy, tidy_interval
from benchmark.analysis.verdicts import NO_INTERVAL, verdict
from benchmark.base.vocabulary import Verdict
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow, Winners
from benchmark.results.winners import rankings

_LEAST_FOR_SHIFT = 3  # fewer ratios may move together by chance
_SHIFTED_SHARE = 0.85  # of the ratios must lie on one side of 1


def amounts(metric: Metric, a: float | None, b: float | None) -> dict[str, Any]:
    """Return both sides' amounts as fields of a comparison's row, such as `a_us` and `b_us`. Times are rounded."""
    sides = {f"a_{metric.unit}": a, f"b_{metric.unit}": b}
    return {key: tidy(value) if value and not metric.is_counted else value for key, value in sides.items()}


def set_ratio(row: ComparisonRow, estimate: LogRatio, threshold: float) -> None:
    """Give a row the ratio and verdict of an estimate that was made from saved figures."""
    interval = estimate.interval()
    row.ratio = tidy(estimate.ratio)
    row.interval = tidy_interval(interval)
    row.verdict = verdict(estimate.ratio, interval, threshold)
    row.confidence = CONFIDENCE if interval else None
    row.reason = None if interval else NO_INTERVAL


def leave_unconfirmed(row: ComparisonRow, reason: str) -> None:
    """Make a row's change `unsure`, for a cause that the data cannot rule out. A slowdown still fails a gate."""
    if row.verdict == Verdict.SLOWER:
        row.confirmed = False
    row.verdict, row.reason = Verdict.UNSURE, reason


def summarise(result: ComparisonResult, threshold: float, differences: list[str]) -> None:
    """Fill in the header of a comparison from its rows: the mean ratio, a shift of all cases, and the winners."""
    ratios = _ratios_to_average(result)
    result.threshold = threshold
    result.geometric_mean = tidy(statistics.geometric_mean(ratios)) if ratios else None
    result.common_shift = _common_shift(ratios, threshold)
    result.differences = differences
    result.always_write("threshold", "geometric_mean", "common_shift", "differences")
    result.winners = [
        Winners(
            direction=ranking.row.direction,
            sweep=ranking.sweep,
            case=ranking.row.case,
            winners=list(ranking.winners),
            ratio=ranking.ratio,
        )
        for ranking in rankings(result.rows, threshold)
    ]


def _ratios_to_average(result: ComparisonResult) -> list[float]:
    """Return the ratios that one figure can stand for. None can for unlike machines, or for several candidates."""
    rows = [row for row in result.rows if row.ratio and row.verdict != Verdict.MISMATCH and row.counts_in_means]
    machines = {result.environment_of(row).hardware for row in rows}
    candidates = {row.names for row in rows}
    if len(machines) > 1 or len(candidates) > 1:
        return []
    return [row.ratio for row in rows if row.ratio]


def _common_shift(ratios: Sequence[float], threshold: float) -> float | None:
    """Return the median ratio if it exceeds half the threshold and nearly all cases have moved its way."""
    if len(ratios) < _LEAST_FOR_SHIFT:
        return None
    median = statistics.median(ratios)
    is_large = max(median, 1 / median) > 1 + threshold / 2
    moved_alike = sum((ratio > 1) == (median > 1) for ratio in ratios)
    return median if is_large and moved_alike >= _SHIFTED_SHARE * len(ratios) else None
