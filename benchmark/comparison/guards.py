"""Catches false speed-ups: a side that looks fast because it does not do the other side's work.

Halfway through a round, new values are written into the inputs' own memory, and each side's `Reaction` is recorded.
An honest side gives a new answer, in about its usual time. The others show themselves so:

    what is seen                                            conclusion
    only one side writes to an input that both have         mismatch
    one side's answer stays, while the other's changes      mismatch
    one side is far slower on new values than on old ones   it caches answers: no ratio
    one side beats the machine's memory bandwidth by far    it leaves work undone: no ratio
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.base.units import format_bytes, format_time
from benchmark.base.vocabulary import Flag
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.round_checks import LEAST_REACTIONS, bytes_to_move

# A side that caches answers slows down on new values by this many times the other side's factor. CPU caches and branch
# predictors that have learnt the old values explain less.
_CACHING_FACTOR = 2.5
# The same where there are fewer than LEAST_REACTIONS, so that a disturbed call could be all that was seen.
_CACHING_FACTOR_IF_FEW = 10
# A smaller slowdown does not count, since waking up after the change of values takes this long.
_LEAST_SLOWDOWN_US = 20
# No call moves its bytes at this many times the peak. That may be from a slow period, and leaves out what working in
# place saves.
_IMPOSSIBLE_FACTOR = 4


class Doubt(NamedTuple):
    """Why a side's time is not what its call costs, as a flag and in words."""

    flag: Flag
    reason: str


def find_mismatch(a: SideRecord, b: SideRecord, direction: str, names: Sequence[str]) -> str | None:
    """Return why two sides with equal inputs do not do the same thing, whatever their outputs were, or None.

    `names` are what to call the two sides in that reason.
    """
    # A coarser dtype may round a small change away.
    has_same_precision = not a.side.settings.mixes_dtypes_with(b.side.settings)
    name_a, name_b = names
    for suspect, other, name, other_name in ((b, a, name_b, name_a), (a, b, name_a, name_b)):
        left_intact = set(other.facts.inputs if other.facts else ()) - _overwritten_inputs(other)
        if direction == "forward" and (overwritten := sorted(_overwritten_inputs(suspect) & left_intact)):
            return f"{name} overwrites {overwritten[0]}, and {other_name} does not"
        if suspect.facts and suspect.facts.state_steers_results and other.facts and not other.facts.rewound:
            state = suspect.facts.rewound[0]
            return (
                f"{name} gives another answer when it is called again, as it changes {state}, and {other_name} does not"
            )
        if has_same_precision and _ignores_new_values(suspect.passes[direction], other.passes[direction]):
            return f"{name} keeps its answer when the values of its inputs change, and {other_name} does not"
    return None


def _overwritten_inputs(side: SideRecord) -> set[str]:
    """Return the names of the inputs that the side's forward pass wrote to, in its first call or a later one."""
    overwritten: set[str] = set()
    if side.facts and side.facts.inputs:
        overwritten.update(side.facts.inputs[number] for number in side.facts.mutated or ())
    if forward := side.passes.get("forward"):
        for reaction in forward.checks.reactions.values():
            overwritten.update(reaction.overwritten)
    return overwritten


def _ignores_new_values(suspect: PassRecord, other: PassRecord) -> bool:
    """Return whether, in some round, the same change of inputs moved the other side's answer and not the suspect's."""
    for round_number, reaction in suspect.checks.reactions.items():
        others = other.checks.reactions.get(round_number)
        if others and reaction.is_identical and others.is_different and reaction.changed == others.changed:
            return True
    return False


def find_doubt(
    a: PassRecord, b: PassRecord, names: Sequence[str], may_keep: Sequence[bool] = (True, True)
) -> Doubt | None:
    """Return why the time of a side, though its answers are right, is not what its call costs, or None.

    `may_keep` says for each side whether it runs code that could cache answers.
    """
    for suspect, other, name, could_cache in ((b, a, names[1], may_keep[1]), (a, b, names[0], may_keep[0])):
        if could_cache and _is_slow_on_new_values(suspect, other):
            seen, new = map(format_time, _times_on_seen_and_new_values(suspect))
            return Doubt(
                Flag.KEEPS_ANSWERS,
                f"{name} seems to cache its answers: it takes {new} on new values, and {seen} on repeated ones",
            )
        size = bytes_to_move(suspect, [other])
        call_us = suspect.cost.call_us
        peak = suspect.checks.peak_gb_per_s
        if peak and call_us and size / 1000 / call_us > _IMPOSSIBLE_FACTOR * peak:
            return Doubt(
                Flag.BEYOND_LIMIT,
                f"{name} seems to skip work: it would have moved {format_bytes(size)} in {format_time(call_us)},"
                f" and this machine moves only {peak:.0f} GB/s",
            )
    return None


def may_keep_answers(side: SideRecord) -> bool:
    """Return whether the side runs anything but torch's own operators, eagerly. Those cache no answers."""
    return (
        side.side.settings.backend != "eager"
        or bool(side.side.launch.load)
        or bool(side.facts and side.facts.runs_users_code)
    )


def _times_on_seen_and_new_values(record: PassRecord) -> tuple[float, float]:
    """Return the least time of a call on values that it has just seen, and of one on new values, in microseconds."""
    reactions = record.checks.reactions.values()
    seen_us = min(reaction.seen_us for reaction in reactions)
    new_us = min(reaction.new_us for reaction in reactions)
    return max(seen_us, 1e-3), max(new_us, 1e-3)


def _is_slow_on_new_values(suspect: PassRecord, other: PassRecord) -> bool:
    """Return whether new values slow the suspect down far more than they slow the other side."""
    if not (suspect.checks.reactions and other.checks.reactions):
        return False
    seen_us, new_us = _times_on_seen_and_new_values(suspect)
    other_seen_us, other_new_us = _times_on_seen_and_new_values(other)
    factor = _CACHING_FACTOR if len(suspect.checks.reactions) >= LEAST_REACTIONS else _CACHING_FACTOR_IF_FEW
    return new_us - seen_us > _LEAST_SLOWDOWN_US and new_us / seen_us > factor * max(other_new_us / other_seen_us, 1)
