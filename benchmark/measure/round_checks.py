"""What a round asks about a pass beside its time: whether its outputs are right, and its speed possible."""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.analysis.limits import Limit, Peak, size_class
from benchmark.base.vocabulary import Agreement, Flag
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.jobs import PassRecord, SideRecord
from benchmark.process import requests
from benchmark.process.messages import CaseFacts, Difference

LEAST_REACTIONS = 3  # to new values; one call's time is noisy, so the least of several counts
_SURELY_POSSIBLE_GB_PER_S = 30  # no peak is measured for a call that is slower
_MUCH_QUICKER = 2  # than another side. If all seem too quick, the count of their bytes is at fault.


def note_flags(link: JobWorkers, side: int) -> None:
    link.records[side].note(*link.ask(side, requests.ListFlags(link.slot(side))))


def check_accuracy(link: JobWorkers, sides: Sequence[int]) -> None:
    """Once a side, in the first round that gets this far: another side's failure can cut a round short."""
    for side in sides:
        if link.pass_of(side).checks.difference is None:
            link.pass_of(side).checks.difference = link.ask(side, requests.CheckAccuracy(link.slot(side)))
            note_flags(link, side)


def bytes_to_move(record: PassRecord, others: Sequence[PassRecord]) -> int:
    """Return the bytes that a call must move. If torch cannot see its work, it has the most frugal side's."""
    works = [record.details.work] if record.details.work else [other.details.work for other in others]
    return min((work.bytes_moved for work in works if work), default=0)


def bytes_in_doubt(record: PassRecord, sides: Sequence[PassRecord]) -> int | None:
    """Return what a call has to move, if it is so quick that the machine's peak should be asked."""
    size, call_us = bytes_to_move(record, sides), record.cost.call_us
    if not call_us or call_us * _MUCH_QUICKER > max(side.cost.call_us or 0 for side in sides):
        return None
    return size if size / 1000 / call_us > _SURELY_POSSIBLE_GB_PER_S else None


def measure_peaks(link: JobWorkers, sides: Sequence[int]) -> None:
    for side in sides:
        record, settings = link.records[side], link.records[side].side.settings
        if size := bytes_in_doubt(link.pass_of(side), [*map(link.pass_of, sides)]):
            peak = Peak(Limit.MEMORY, size_class(size, settings.device, record.environment.get("cache_bytes")))
            request = requests.MeasurePeak(settings, peak, may_profile=False)  # this worker has more to time
            link.pass_of(side).checks.peak_gb_per_s = link.ask_if_able(side, request)


def compare_with_first(link: JobWorkers, sides: Sequence[int], after_change: bool = False) -> None:
    """The first problem stands, and else the first error."""
    for side in (side for side in sides[1:] if link.records[side].side.is_checked):
        known = link.pass_of(side).checks.difference
        if not (known and known.problem) and (found := _difference(link, side, link.records[0], link.records[side])):
            if found.problem and after_change:
                found = found._replace(problem=f"after timed calls and on new values, {found.problem}")
            link.pass_of(side).checks.difference = found if found.problem or not known else known


def _difference(link: JobWorkers, side: int, first: SideRecord, other: SideRecord) -> Difference | None:
    assert first.facts and other.facts
    if link.direction == "backward" and first.facts.made_grads != other.facts.made_grads:
        return None  # the gradients are of other tensors
    ours, theirs = first.side.settings, other.side.settings
    both = (first.facts.agreement, other.facts.agreement)
    agreement = Agreement.MAGNITUDES if Agreement.MAGNITUDES in both else Agreement.VALUES
    if first.facts.agreement == Agreement.SHAPE and not _lacks_randomness(link, side, first.facts, other.facts):
        agreement = Agreement.SHAPE
        other.note(Flag.SHAPES_ONLY)
    any_dtype = ours.mixes_dtypes_with(theirs) or Agreement.ROUNDED in both
    rounding = (*ours.rounding_beside(theirs), *theirs.rounding_beside(ours))
    rounding += tuple(facts.rounding for facts in (first.facts, other.facts) if facts.rounding)
    if link.workers[side] is link.workers[0]:
        found = link.ask(side, requests.CompareOutputs(link.slot(0), link.slot(side), agreement, any_dtype, rounding))
    else:
        actual = link.ask(side, requests.PackOutputs(link.slot(side)))
        found = link.ask(0, requests.CompareOutputs(link.slot(0), actual, agreement, any_dtype, rounding))
    if found.problem and agreement != Agreement.SHAPE and first.facts.is_random != other.facts.is_random:
        return found._replace(problem=f"only one side draws random numbers, and {found.problem}")
    return found


def _lacks_randomness(link: JobWorkers, side: int, first: CaseFacts, other: CaseFacts) -> bool:
    """Return whether a side always gives one answer where the first is random. It may have a generator of its own."""
    is_plain = other.agreement != Agreement.SHAPE
    return first.is_random and is_plain and link.ask(side, requests.IsRepeatable(link.slot(side)))
