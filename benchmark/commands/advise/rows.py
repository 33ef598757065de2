"""Gains as the rows of an `advise` result."""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.analysis.stats import tidy
from benchmark.base.settings import Settings
from benchmark.base.units import plural
from benchmark.commands.advise.bench import Gain
from benchmark.commands.advise.calls import CallAdvice
from benchmark.commands.advise.format import AdviceRow, Searched
from benchmark.commands.advise.page_faults import variables_of
from benchmark.commands.shared import comparison_rows
from benchmark.process.messages import Place
from benchmark.results.rows.comparison import ComparisonRow

_MOST_PLACES = 2


def row_of(found: CallAdvice, gain: Gain, settings: Settings, places: Sequence[Place]) -> AdviceRow:
    case, idea = found.target.case, gain.proposal.idea
    forward, backward = comparison_rows.row_of(gain.forward), gain.backward and comparison_rows.row_of(gain.backward)
    a_bytes, b_bytes = (record.details.peak_bytes for record in gain.forward.passes)
    assert forward.ratio and forward.interval
    saved = forward.a_us and forward.a_us * (1 - forward.ratio) * (case.count or 1)
    return AdviceRow(
        **settings.as_dict(),
        case=case.text,
        kind=", ".join(idea.kinds),
        suggestion=gain.proposal.case.text,
        changes=dict(idea.changes),
        original=found.python,
        python=gain.proposal.python,
        setup=gain.proposal.setup,
        variables=variables_of(idea) or None,
        ratio=forward.ratio,
        interval=forward.interval,
        a_us=forward.a_us,
        b_us=forward.b_us,
        count=case.count,
        saved_us=saved and tidy(saved),
        backward_ratio=backward.ratio if backward else None,
        backward_interval=backward.interval if backward else None,
        both_ratio=_of_both(forward, backward) if backward else None,
        a_bytes=a_bytes,
        b_bytes=b_bytes,
        max_error=forward.max_error if gain.proposal.max_error is None else gain.proposal.max_error,
        caveat="; ".join(idea.caveats) or None,
        lowers_precision=idea.lowers_precision,
        where=where(places),
    )


def _of_both(*passes: ComparisonRow) -> float | None:
    timed = [(one.a_us, one.ratio) for one in passes if one.a_us and one.ratio]
    if len(timed) < len(passes):
        return None
    return tidy(sum(time * ratio for time, ratio in timed) / sum(time for time, _ in timed))


def where(places: Sequence[Place]) -> str | None:
    """By line, each with its first module."""
    lines: dict[str | None, dict[str | None, None]] = {}
    for place in places:
        lines.setdefault(place.line, {})[place.module] = None
    parts = []
    for line, modules in list(lines.items())[:_MOST_PLACES]:
        module = next(iter(modules))
        module = f"{module} and {len(modules) - 1} more" if module and len(modules) > 1 else module
        parts += [f"{module} ({line})" if module and line else module or line]
    more = [plural(len(lines) - _MOST_PLACES, "more line")] if len(lines) > _MOST_PLACES else []
    return "; ".join(filter(None, [*parts, *more])) or None


def searched(found: CallAdvice) -> Searched:
    tried = {kind.value: count for kind, count in found.tried.items()}
    return Searched(case=found.target.case.text, tried=tried, reason=found.reason, is_measured=found.is_measured)
