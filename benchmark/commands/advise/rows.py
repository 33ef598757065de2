"""Gains as the rows of an `advise` result."""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.analysis.stats import tidy
from benchmark.base.settings import Settings
from benchmark.base.units import plural
from benchmark.calls.cases import Case
from benchmark.commands.advise.bench import Gain
from benchmark.commands.advise.calls import CallAdvice
from benchmark.commands.advise.format import AdviceRow, Searched
from benchmark.commands.advise.page_faults import variables_of
from benchmark.commands.advise.steps import StepGain
from benchmark.commands.shared import comparison_rows
from benchmark.process.messages import Place
from benchmark.results.rows.comparison import ComparisonRow

_MOST_LINES = 2  # of source code are named in a row


def row_of(advice: CallAdvice, gain: Gain, settings: Settings, places: Sequence[Place]) -> AdviceRow:
    """Return the row of one gain. `settings` are the original's, and `places` those where the change applies."""
    case = advice.target.case
    idea = gain.proposal.idea
    forward = comparison_rows.row_of(gain.forward)
    backward = gain.backward and comparison_rows.row_of(gain.backward)
    a_bytes, b_bytes = (record.details.peak_bytes for record in gain.forward.passes)
    assert forward.ratio and forward.interval
    saved = forward.a_us and forward.a_us * (1 - forward.ratio) * (case.count or 1)
    return AdviceRow(
        **settings.as_dict(),
        case=case.text,
        kind=", ".join(idea.kinds),
        suggestion=gain.proposal.case.text,
        changes=dict(idea.changes),
        original=advice.python,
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
        both_ratio=_joint_ratio(forward, backward) if backward else None,
        a_bytes=a_bytes,
        b_bytes=b_bytes,
        max_error=forward.max_error if gain.proposal.max_error is None else gain.proposal.max_error,
        caveat="; ".join(idea.caveats) or None,
        lowers_precision=idea.lowers_precision,
        where=where(places),
    )


def row_of_step(case: Case, gain: StepGain, settings: Settings) -> AdviceRow:
    """Return the row of a change of a whole step."""
    proposal = gain.proposal
    idea = proposal.idea
    return AdviceRow(
        **settings.as_dict(),
        case=case.text,
        kind=", ".join(idea.kinds),
        suggestion=proposal.name,
        original=proposal.original,
        python=proposal.python,
        variables=variables_of(idea) or None,
        ratio=tidy(gain.ratio),
        interval=(tidy(gain.interval[0]), tidy(gain.interval[1])),
        a_us=tidy(gain.step_us),
        b_us=tidy(gain.step_us * gain.ratio),
        saved_us=tidy(gain.step_us * (1 - gain.ratio)),
        max_error=proposal.max_error,
        relative_error=proposal.relative_error and tidy(proposal.relative_error),
        caveat="; ".join(idea.caveats) or None,
        lowers_precision=idea.lowers_precision,
        where=", ".join(place.line for place in proposal.places if place.line) or None,
    )


def _joint_ratio(*passes: ComparisonRow) -> float | None:
    """Return the ratio of the passes' total times, or None if one of them has no time."""
    timed = [(row.a_us, row.ratio) for row in passes if row.a_us and row.ratio]
    if len(timed) < len(passes):
        return None
    return tidy(sum(time * ratio for time, ratio in timed) / sum(time for time, _ in timed))


def where(places: Sequence[Place]) -> str | None:
    """Name the first source lines among the places, each with its first module: "fc and 2 more (net.py:7)"."""
    modules_by_line: dict[str | None, dict[str | None, None]] = {}
    for place in places:
        modules_by_line.setdefault(place.line, {})[place.module] = None
    parts = []
    for line, modules in list(modules_by_line.items())[:_MOST_LINES]:
        module = next(iter(modules))
        if module and len(modules) > 1:
            module = f"{module} and {len(modules) - 1} more"
        parts.append(f"{module} ({line})" if module and line else module or line)
    if len(modules_by_line) > _MOST_LINES:
        parts.append(plural(len(modules_by_line) - _MOST_LINES, "more line"))
    return "; ".join(part for part in parts if part) or None


def searched(advice: CallAdvice) -> Searched:
    """Return the record of what was tried for one target."""
    tried = {kind.value: count for kind, count in advice.tried.items()}
    return Searched(case=advice.target.case.text, tried=tried, reason=advice.reason, is_measured=advice.is_measured)
