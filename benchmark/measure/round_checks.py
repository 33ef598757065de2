"""What a round checks about a pass beside its time: whether its outputs are right, and its speed possible.

The results are only recorded here, in each pass's `checks`. `comparison.guards` and `comparison.judging` draw the
conclusions.
"""

from __future__ import annotations

from collections.abc import Sequence

from benchmark.analysis.limits import Limit, Peak, size_class
from benchmark.base.vocabulary import Agreement, Flag
from benchmark.measure.job_workers import JobWorkers
from benchmark.measure.jobs import PassRecord
from benchmark.process import requests
from benchmark.process.messages import AFTER_EARLIER_CALLS, CaseFacts, Difference

# Rounds in which the sides get new values. One call's time is noisy, so the least of several counts.
LEAST_REACTIONS = 3
# No peak is measured for a call that moves its bytes more slowly than this.
_SURELY_POSSIBLE_GB_PER_S = 30
# Only a side that is this much faster than another is doubted. If all seem too fast, their bytes were miscounted.
_MUCH_FASTER = 2


def note_flags(workers: JobWorkers, side: int) -> None:
    """Add the flags that the side's worker has collected to the side's record."""
    workers.records[side].note(*workers.request(side, requests.ListFlags(workers.slot(side))))


# Outputs


def check_accuracy(workers: JobWorkers, sides: Sequence[int]) -> None:
    """Check each side's open pass against float64, unless that has been done.

    It happens in the first round that gets this far: another side's failure can cut a round short.
    """
    for side in sides:
        checks = workers.pass_of(side).checks
        if checks.difference is None:
            checks.difference = workers.request(side, requests.CheckAccuracy(workers.slot(side)))
            note_flags(workers, side)


def compare_with_first(workers: JobWorkers, sides: Sequence[int], after_change: bool = False) -> None:
    """Compare the outputs of each other side's open pass with the first side's.

    Over the rounds, a pass keeps the first comparison that shows a problem, and else the first of all.
    `after_change` says that the inputs have been given new values since the round began.
    """
    for side in sides[1:]:
        checks = workers.pass_of(side).checks
        earlier = checks.difference
        if not workers.records[side].side.is_checked or (earlier and earlier.problem):
            continue
        difference = _difference_from_first(workers, side)
        if difference is None:
            continue
        if difference.problem and after_change:
            difference = difference._replace(problem=f"after timed calls and on new values, {difference.problem}")
        if difference.problem or not earlier:
            checks.difference = difference


def _difference_from_first(workers: JobWorkers, side: int) -> Difference | None:
    """Return how a side's outputs differ from the first side's, or None if they cannot be compared."""
    reference, candidate = workers.records[0], workers.records[side]
    assert reference.facts and candidate.facts
    if workers.direction == "backward" and reference.facts.made_grads != candidate.facts.made_grads:
        return None  # the gradients are of other tensors
    if reference.facts.is_step != candidate.facts.is_step:
        return Difference(None, "only one side does a training step")
    agreements = reference.facts.agreement, candidate.facts.agreement
    agreement = Agreement.MAGNITUDES if Agreement.MAGNITUDES in agreements else Agreement.VALUES
    if agreements[0] == Agreement.SHAPE and not _lacks_randomness(workers, side, reference.facts, candidate.facts):
        agreement = Agreement.SHAPE
        candidate.note(Flag.SHAPES_ONLY)
    settings, other_settings = reference.side.settings, candidate.side.settings
    any_dtype = settings.mixes_dtypes_with(other_settings) or Agreement.ROUNDED in agreements
    # The dtypes that either side computes in, whichever its results have. The tolerance allows for them.
    rounding = (*settings.rounding_beside(other_settings), *other_settings.rounding_beside(settings))
    rounding += tuple(facts.rounding for facts in (reference.facts, candidate.facts) if facts.rounding)

    def compare(is_later: bool) -> Difference:
        """Have the first side's worker compare. A side in another process sends it its outputs."""
        actual: int | bytes = workers.slot(side)
        receiver = side
        if workers.by_side[side] is not workers.by_side[0]:
            actual = workers.request(side, requests.PackOutputs(workers.slot(side), is_later))
            receiver = 0
        request = requests.CompareOutputs(workers.slot(0), actual, agreement, any_dtype, rounding, is_later)
        return workers.request(receiver, request)

    difference = compare(is_later=False)
    is_comparable = workers.direction == "forward" and agreement != Agreement.SHAPE and not difference.problem
    if is_comparable and _carries_state(reference.facts, candidate.facts) and (later := compare(is_later=True)).problem:
        return later._replace(problem=f"{AFTER_EARLIER_CALLS}, {later.problem}")
    if difference.problem and agreement != Agreement.SHAPE and reference.facts.is_random != candidate.facts.is_random:
        return difference._replace(problem=f"only one side draws random numbers, and {difference.problem}")
    return difference


def _carries_state(first: CaseFacts, second: CaseFacts) -> bool:
    """Return whether either side leaves something for its next call: in its objects, or in its lists or inputs.

    An input that only one side overwrites is left to the guard for that.
    """
    writes_to_arguments = first.reshaped or second.reshaped or bool(first.mutated and second.mutated)
    has_state = bool(first.rewound or second.rewound) or (writes_to_arguments and second.runs_users_code)
    return has_state and not first.is_step


def _lacks_randomness(workers: JobWorkers, side: int, reference: CaseFacts, candidate: CaseFacts) -> bool:
    """Return whether a side always gives one answer where the first is random. It may have a generator of its own."""
    seems_fixed = candidate.agreement != Agreement.SHAPE
    return reference.is_random and seems_fixed and workers.request(side, requests.IsRepeatable(workers.slot(side)))


# Speed


def bytes_to_move(record: PassRecord, others: Sequence[PassRecord]) -> int:
    """Return the bytes that a call must move. If torch cannot see its work, that is the least of the other sides'."""
    if record.details.work:
        return record.details.work.bytes_moved
    return min((other.details.work.bytes_moved for other in others if other.details.work), default=0)


def bytes_in_doubt(record: PassRecord, sides: Sequence[PassRecord]) -> int | None:
    """Return the bytes that a call must move, if it is so fast that it should be set against the peak bandwidth."""
    call_us = record.cost.call_us
    if not call_us or call_us * _MUCH_FASTER > max(side.cost.call_us or 0 for side in sides):
        return None
    size = bytes_to_move(record, sides)
    return size if size / 1000 / call_us > _SURELY_POSSIBLE_GB_PER_S else None


def measure_peaks(workers: JobWorkers, sides: Sequence[int]) -> None:
    """Measure the machine's peak bandwidth for each side that seems too fast for the bytes that it must move."""
    passes = [workers.pass_of(side) for side in sides]
    for side, record in zip(sides, passes, strict=True):
        if size := bytes_in_doubt(record, passes):
            settings, environment = workers.records[side].side.settings, workers.records[side].environment
            peak = Peak(Limit.MEMORY, size_class(size, settings.device, environment.get("cache_bytes")))
            request = requests.MeasurePeak(settings, peak, may_profile=False)  # this worker has more to time
            record.checks.peak_gb_per_s = workers.request_optional(side, request)
