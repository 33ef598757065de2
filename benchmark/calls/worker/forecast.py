"""Foresees that a case would take too long on a CPU, before its inputs are built.

It times the case's *miniature*, the same call on small tensors, and scales that time by their FLOPs. The miniature
runs the same kernel in the same dtypes, which matters: a CPU may emulate float8 at a fortieth of float32's speed.
"""

from __future__ import annotations

import time

import torch

from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.base.units import format_count, format_time
from benchmark.calls.cases import Case
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.process.messages import CaseFacts

_NOTABLE_FLOPS = 1e9  # a smaller case is quick on any CPU
_TRIALS = 3  # calls of the miniature, of which the quickest counts
_WITH_BACKWARD = 3  # backward has two products for each of forward's


def require_time(case: Case, prepared: PreparedCall, settings: Settings) -> None:
    """Raise `Unsupported` if a call, with its backward, is expected to take longer than the case allows."""
    rule = prepared.rule
    if not (case.miniature and case.most_call_seconds and rule and rule.flops) or settings.device != "cpu":
        return
    flops = rule.flops(prepared.calls[0])
    if flops < _NOTABLE_FLOPS:
        return
    if rule.backward and not prepared.refuses_gradients:
        flops *= _WITH_BACKWARD
    miniature = PreparedCall([case.miniature], settings, prepared.seed, CaseFacts())
    seconds = _quickest_seconds(miniature) * flops / rule.flops(miniature.calls[0])
    if seconds > case.most_call_seconds:
        raise Unsupported(
            f"its {format_count(flops)} FLOPs would take about {format_time(seconds * 1e6)} a call on this CPU;"
            " raise --timeout to measure it"
        )


def _quickest_seconds(prepared: PreparedCall) -> float:
    """Return the least time of a few eager forward calls."""
    frame = prepared.bind(0, prepared.inputs[0])
    times = []
    with torch.no_grad():
        for _ in range(_TRIALS):
            start = time.perf_counter()
            prepared.function(*frame)
            times.append(time.perf_counter() - start)
    return min(times)
