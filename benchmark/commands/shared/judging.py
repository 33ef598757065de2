"""Sums up the rows of a comparison: what `ab`, `compare` and `model --rewrite` have in common."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from benchmark.analysis.metrics import Metric
from benchmark.analysis.stats import CONFIDENCE, LogRatio, tidy, tidy_interval
from benchmark.analysis.verdicts import NO_INTERVAL, verdict
from benchmark.base.vocabulary import Verdict
from benchmark.results import views
from benchmark.results.result import Result
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow
from benchmark.results.winners import rankings

_LEAST_FOR_SHIFT = 3
_SHIFTED_SHARE = 0.85


def amounts(metric: Metric, a: float | None, b: float | None) -> dict[str, Any]:
    """As fields of a comparison's row."""
    sides = {f"a_{metric.unit}": a, f"b_{metric.unit}": b}
    return {key: tidy(value) if value and not metric.is_counted else value for key, value in sides.items()}


def set_ratio(row: ComparisonRow, estimate: LogRatio, threshold: float) -> None:
    """Give a row the ratio and verdict of an estimate that was made from saved figures."""
    interval = estimate.interval()
    row.ratio, row.interval = tidy(estimate.ratio), tidy_interval(interval)
    row.verdict = verdict(estimate.ratio, interval, threshold)
    row.confidence, row.reason = (CONFIDENCE, None) if interval else (None, NO_INTERVAL)


def summarise(result: Result, threshold: float, differences: list[str]) -> None:
    typed: ComparisonResult = views.typed(result)
    timed = [(row, row.ratio) for row in typed.rows if row.ratio and row.verdict != Verdict.MISMATCH]
    timed = [(row, ratio) for row, ratio in timed if row.counts_in_means]
    is_mixed = len({typed.environment_of(row).hardware for row, _ in timed}) > 1
    # No one figure stands for unlike machines, or for several candidates.
    ratios = [] if is_mixed or len({row.names for row, _ in timed}) > 1 else [ratio for _, ratio in timed]
    result.header |= {
        "threshold": threshold,
        "geometric_mean": tidy(statistics.geometric_mean(ratios)) if ratios else None,
        "common_shift": _common_shift(ratios, threshold),
        "differences": differences,
    }
    if found := rankings(typed.rows, threshold):
        result.header["winners"] = [
            {
                "pass": one.row.direction,
                "sweep": one.sweep,
                "case": one.row.case,
                "winners": list(one.winners),
                "ratio": one.ratio,
            }
            for one in found
        ]


def _common_shift(ratios: Sequence[float], threshold: float) -> float | None:
    """The median ratio, if nearly all cases have moved its way."""
    if len(ratios) < _LEAST_FOR_SHIFT:
        return None
    middle = statistics.median(ratios)
    moved = sum((ratio > 1) == (middle > 1) for ratio in ratios)
    return middle if max(middle, 1 / middle) > 1 + threshold / 2 and moved >= _SHIFTED_SHARE * len(ratios) else None
