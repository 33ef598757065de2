"""What would make the ratio of two sides false, judged from what their rounds have shown.

A side may answer from memory, work on its input in place where the other may not, or leave its work undone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.base.units import format_bytes, format_time
from benchmark.base.vocabulary import Flag
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.measure.round_checks import LEAST_REACTIONS, bytes_to_move

# How much more than the other side a side must lose on new values, from LEAST_REACTIONS and from fewer. Caches and
# branch predictors that have learnt the old values explain less.
_SURPRISED, _SURPRISED_ONCE = 2.5, 10
_LEAST_SURPRISE_US = 20  # waking up after the change takes this long
_IMPOSSIBLE = 4  # times a peak, which may be from a slow spell and leaves out what working in place saves


class Doubt(NamedTuple):
    flag: Flag
    reason: str


def find_mismatch(first: SideRecord, other: SideRecord, direction: str, names: Sequence[str]) -> str | None:
    """Why two sides with equal inputs do not do the same, whatever their outputs were. `names` are theirs."""
    # A coarser dtype may round a small change away.
    a, b = first.side.settings, other.side.settings
    rounds_alike = (a.dtype, a.autocast) == (b.dtype, b.autocast)
    for (ours, theirs), (name, other_name) in (((other, first), names[::-1]), ((first, other), names)):
        shared = set(theirs.facts.inputs if theirs.facts else ()) - _overwritten(theirs)
        if direction == "forward" and (alone := sorted(_overwritten(ours) & shared)):
            return f"{name} overwrites {alone[0]}, and {other_name} does not"
        for number, one in ours.passes[direction].checks.reactions.items():
            two = theirs.passes[direction].checks.reactions.get(number)
            if rounds_alike and two and one.is_identical and two.is_different and one.changed == two.changed:
                return f"{name} keeps its answer when the values of its inputs change, and {other_name} does not"
    return None


def _overwritten(record: SideRecord) -> set[str]:
    facts, forward = record.facts, record.passes.get("forward")
    at_first = {facts.inputs[number] for number in facts.mutated or ()} if facts and facts.inputs else set()
    return at_first.union(*(one.overwritten for one in (forward.checks.reactions.values() if forward else ())))


def find_doubt(
    a: PassRecord, b: PassRecord, names: Sequence[str], may_keep: Sequence[bool] = (True, True)
) -> Doubt | None:
    """Return why the time of a side, though its answers are right, is not what its call costs.

    `may_keep` says for each side whether it runs code that could keep answers.
    """
    for ours, theirs, name, is_suspect in ((b, a, names[1], may_keep[1]), (a, b, names[0], may_keep[0])):
        if is_suspect and _is_surprised(ours, theirs):
            seen, new = map(format_time, _seen_and_new(ours))
            return Doubt(Flag.KEEPS_ANSWERS, f"{name} takes {new} on new values, and {seen} on those it has just seen")
        size, time_us = bytes_to_move(ours, [theirs]), ours.cost.call_us
        if ours.checks.peak_gb_per_s and time_us and size / 1000 / time_us > _IMPOSSIBLE * ours.checks.peak_gb_per_s:
            moved = f"{name} would have moved {format_bytes(size)} in {format_time(time_us)}"
            return Doubt(Flag.BEYOND_LIMIT, f"{moved}, and this machine moves {ours.checks.peak_gb_per_s:.0f} GB/s")
    return None


def may_keep_answers(side: SideRecord) -> bool:
    """Return whether the side runs anything but torch's own operators, eagerly. Those keep no answers."""
    return (
        side.side.settings.backend != "eager"
        or bool(side.side.launch.load)
        or bool(side.facts and side.facts.runs_users_code)
    )


def _seen_and_new(record: PassRecord) -> tuple[float, float]:
    reactions = record.checks.reactions.values()
    return max(min(one.seen_us for one in reactions), 1e-3), max(min(one.new_us for one in reactions), 1e-3)


def _is_surprised(ours: PassRecord, theirs: PassRecord) -> bool:
    if not (ours.checks.reactions and theirs.checks.reactions):
        return False
    (seen, new), (their_seen, their_new) = _seen_and_new(ours), _seen_and_new(theirs)
    factor = _SURPRISED if len(ours.checks.reactions) >= LEAST_REACTIONS else _SURPRISED_ONCE
    return new - seen > _LEAST_SURPRISE_US and new / seen > factor * max(their_new / their_seen, 1)
