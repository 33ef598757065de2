"""Finds out by experiment what a pass's time depends on: the state of the heap, and having seen its values before.

For the heap, one call is made after glibc has given all free pages back, and its page faults are counted. They show how
much of the heap it touches. A call that holds several large blocks at once may or may not take those faults in a
program, depending on what was allocated before.

For the values, a call on copies of its usual inputs is timed against a call on new ones, in several trials. A branch
predictor learns one small input, and then sorts it in a quarter of the time. Copies leave the caches as cold as new
values do, so only the values differ.
"""

from __future__ import annotations

import mmap

from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import Behaviour, HeapUse
from benchmark.process.worker import host
from benchmark.process.worker.heap import HEAP, MAPPED_BYTES

_LEAST_HEAP_BYTES = 2**18  # two blocks of 128 kB; glibc keeps that much at the top of its heap in any case
_LEAST_HEAP_US = 5  # no faster call can write to so much
_LEAST_MAPPING_US = 300  # no faster call can write to a block of 32 MB
_LEAST_MAPPING_FAULTS = 16  # those of such a block in huge pages
_DOMINANT_SHARE = 0.75  # a call whose largest block is this much of its memory stays clear of glibc's trimming

_LONGEST_LEARNT_US = 2000  # a longer call takes more branches than a predictor can learn
_LEARNING_ROTATIONS = 3  # on the known values before each trial, so that the predictor has them
_SLOWER_ON_NEW = 1.12  # new values win a trial if they take this many times as long
_LEAST_LOSS_US = 0.5  # and this much longer, since single calls vary by so much
_WINNING_LEAD = 6  # trials end once new values have won this many more than they have lost
_LOSING_LEAD = 2  # or have lost this many more, so that the usual call is done soon
_MOST_TRIALS = 16  # after these, half the winning lead is enough
_LEAST_VALUE_SETS = 8  # that a call which learns its values rotates through
_MOST_VALUE_SETS = 64  # since each has to be drawn and kept
_FORGETTING_US = 20_000  # calls that last this long have pushed the first set out of any predictor


def examine(subject: Subject, tries_values: bool) -> Behaviour:
    """Return how the subject's open pass uses the heap and, if it `tries_values`, how many sets of values it needs."""
    workload = subject.workload
    workload.maps_blocks = False
    call_us = workload.time(workload.rotation_calls) / workload.rotation_calls
    if subject.device.type != "cpu":
        return Behaviour(call_us=call_us)
    if call_us < _LONGEST_LEARNT_US:
        call_us = min(call_us, workload.time(workload.rotation_calls) / workload.rotation_calls)
    heap_use = _heap_use(workload, call_us) if HEAP.is_steered and call_us >= _LEAST_HEAP_US else HeapUse()
    value_sets = 1
    if tries_values and call_us < _LONGEST_LEARNT_US and _is_slower_on_new_values(subject):
        needed = _FORGETTING_US / max(call_us * workload.rotation_calls, 1)
        value_sets = round(min(max(needed, _LEAST_VALUE_SETS), _MOST_VALUE_SETS))
    return Behaviour(heap_use, value_sets, call_us)


def _heap_use(workload: Workload, call_us: float) -> HeapUse:
    """Return how a call uses the heap, by counting the pages that it touches in a heap that has none.

    Pages that it touches and does not keep were in blocks that glibc mapped for it.
    """
    with HEAP.mapping_from(MAPPED_BYTES):
        pages, faults = host.resident_pages(), host.page_faults()
        workload.time(workload.rotation_calls)
        faults = host.page_faults() - faults
        kept = host.resident_pages() - pages
    maps_blocks = call_us >= _LEAST_MAPPING_US and faults - kept >= _LEAST_MAPPING_FAULTS
    heap_bytes = max(kept, 0 if maps_blocks else faults) * mmap.PAGESIZE
    has_two_states = heap_bytes >= _LEAST_HEAP_BYTES and not _has_dominant_block(workload, heap_bytes)
    return HeapUse(heap_bytes, has_two_states, maps_blocks)


def _has_dominant_block(workload: Workload, heap_bytes: int) -> bool:
    """Return whether a single block makes up most of the `heap_bytes` that a call touches.

    glibc is told to map any block so large. If there is one, the call then leaves little in the heap.
    """
    if (size := int(_DOMINANT_SHARE * heap_bytes)) >= MAPPED_BYTES:
        return False
    with HEAP.mapping_from(size):
        before = host.anonymous_bytes() or 0
        workload.time(workload.rotation_calls)
        return (host.anonymous_bytes() or 0) - before < heap_bytes / 2


def _is_slower_on_new_values(subject: Subject) -> bool:
    """Return whether the call is clearly slower on new values than on copies of those that it has seen."""
    known = subject.workload
    calls = known.rotation_calls
    lead = 0
    try:
        for number in range(_MOST_TRIALS):
            if (trial := subject.on_copies_then_new_values(number + 1)) is None:
                return False
            known.time(_LEARNING_ROTATIONS * calls)
            trial.time(calls)  # this only warms what the two workloads do not share
            on_copies = trial.time(calls)
            on_new = trial.time(calls)
            lead += 1 if on_new > max(_SLOWER_ON_NEW * on_copies, on_copies + _LEAST_LOSS_US) else -1
            if lead in (_WINNING_LEAD, -_LOSING_LEAD):
                break
    except Exception:  # the call takes only the values that it was given
        return False
    return lead >= _WINNING_LEAD / 2
