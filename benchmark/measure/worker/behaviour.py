"""Finds out by experiment what a pass's time depends on: the state of the heap, and having seen its values before."""

from __future__ import annotations

import mmap

from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import Behaviour, HeapUse
from benchmark.process.worker import host
from benchmark.process.worker.heap import HEAP, MAPPED_BYTES

_LEAST_HEAP_BYTES = 2**18  # two blocks of 128 kB; glibc keeps that much at the top of its heap in any case
_LEAST_HEAP_US = 5  # no quicker call can write to so much
_LEAST_MAPPING_US = 300  # nor to a block of 32 MB
_LEAST_MAPPING_FAULTS = 16  # those of such a block in huge pages
_DOMINANT_SHARE = 0.75  # a call whose largest block is this much of its memory stays clear of glibc's trimming

_LONGEST_LEARNT_US = 2000  # a longer call takes more branches than a predictor can learn
_LEARNING_CALLS = 3
_SLOWER_ON_NEW = 1.12
_LEAST_LOSS_US = 0.5  # single calls vary by this much
# Pairs of a call on known values and one on new ones are timed until new values have won or lost by this many.
_WINNING_LEAD = 6
_LOSING_LEAD = 2
_MOST_PAIRS = 16
_MOST_SETS, _LEAST_SETS = 64, 8
_LAP_US = 20_000  # calls that last this long have pushed the first set out of any predictor


def examine(subject: Subject, tries_values: bool) -> Behaviour:
    workload = subject.workload
    workload.maps_blocks = False
    call_us = workload.time(workload.turns) / workload.turns
    if subject.device.type != "cpu":
        return Behaviour(call_us=call_us)
    if call_us < _LONGEST_LEARNT_US:
        call_us = min(call_us, workload.time(workload.turns) / workload.turns)
    heap_use = _heap_use(workload, call_us) if HEAP.is_steered and call_us >= _LEAST_HEAP_US else HeapUse()
    value_sets = 1
    if tries_values and call_us < _LONGEST_LEARNT_US and _is_slower_on_new_values(subject):
        value_sets = round(min(max(_LAP_US / max(call_us * workload.turns, 1), _LEAST_SETS), _MOST_SETS))
    return Behaviour(heap_use, value_sets, call_us)


def _heap_use(workload: Workload, call_us: float) -> HeapUse:
    """Count the pages that a call touches in a heap that has none. Those that it does not keep were mapped."""
    with HEAP.mapping_from(MAPPED_BYTES):
        pages, faults = host.resident_pages(), host.page_faults()
        workload.time(workload.turns)
        faults, kept = host.page_faults() - faults, host.resident_pages() - pages
    maps_blocks = call_us >= _LEAST_MAPPING_US and faults - kept >= _LEAST_MAPPING_FAULTS
    heap_bytes = max(kept, 0 if maps_blocks else faults) * mmap.PAGESIZE
    has_two_states = heap_bytes >= _LEAST_HEAP_BYTES and not _has_dominant_block(workload, heap_bytes)
    return HeapUse(heap_bytes, has_two_states, maps_blocks)


def _has_dominant_block(workload: Workload, heap_bytes: int) -> bool:
    """Have glibc map any block that is most of `heap_bytes`. If there is one, the call leaves little in the heap."""
    if (size := int(_DOMINANT_SHARE * heap_bytes)) >= MAPPED_BYTES:
        return False
    with HEAP.mapping_from(size):
        before = host.anonymous_bytes() or 0
        workload.time(workload.turns)
        return (host.anonymous_bytes() or 0) - before < heap_bytes / 2


def _is_slower_on_new_values(subject: Subject) -> bool:
    """Time calls on new values against calls on copies of the known ones, which the caches know no better."""
    known, lead = subject.workload, 0
    try:
        for pair in range(_MOST_PAIRS):
            if (trial := subject.on_copies_then_new_values(pair + 1)) is None:
                return False
            known.time(_LEARNING_CALLS * known.turns)
            trial.time(known.turns)  # this only warms what the two workloads do not share
            on_copies, on_new = trial.time(known.turns), trial.time(known.turns)
            lead += 1 if on_new > max(_SLOWER_ON_NEW * on_copies, on_copies + _LEAST_LOSS_US) else -1
            if lead in (_WINNING_LEAD, -_LOSING_LEAD):
                break
    except Exception:  # the call takes only the values that it was given
        return False
    return lead >= _WINNING_LEAD / 2
