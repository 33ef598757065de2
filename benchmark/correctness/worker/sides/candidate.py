"""The candidate's side: it takes the reference's weights, and answers."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from benchmark.calls.worker import outputs
from benchmark.correctness.messages import Answer, ReferenceInfo, Scenario
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.sides.runner import SideRunner, copies_of, told_of
from benchmark.correctness.worker.triton import interpreting

_REPEATING_SECONDS = 1.5
_LEAST_REPEATS = 12


def attempt(side: SideRunner, scenario: Scenario, reference_info: ReferenceInfo) -> Answer:
    theirs = outputs.unpack(reference_info.weights) if reference_info.weights else {}
    if scenario.edit is None:
        side.weights = _matched(theirs, side.instance.weights, scenario.copies_weights)
    side.writes = reference_info.written
    side.ready(scenario)
    ran = side.run(scenario, reference_info.gradients)
    tensors = ran.tensors
    if scenario.repeats:
        with side.restoring():
            tensors = tensors | _oddest(side, tensors, scenario.repeats)
    if side.device.wait:  # a kernel's fault shows only at the next wait, and belongs to this trial
        side.device.wait()
    unmatched = tuple(name for name in theirs if name not in side.weights)
    triton = interpreting.launches > 0, interpreting.has_made_pointers
    return Answer(ran.forms, outputs.pack(tensors), ran.written, ran.aliases, unmatched, *triton)


def _matched(theirs: Mapping[str, Any], ours: Mapping[str, Tensor], copies: bool) -> dict[str, Tensor]:
    """Our weights under their names: by the name, else by its last part, else in order, among those of one shape.

    Unless they are copied, only equal samples match. A square weight that is stored transposed must be left alone.
    """
    found: dict[str, Tensor] = {}
    left = dict(ours)
    for part in (lambda name: name, lambda name: name.rpartition(".")[2].rpartition("_")[2], lambda name: ""):
        for name, (shape, wanted) in theirs.items():
            for own, tensor in left.items() if name not in found else ():
                is_like = part(own) == part(name) and list(tensor.shape) == shape
                if is_like and (copies or torch.equal(told_of(tensor, False)[1], wanted.to(tensor.dtype))):
                    found[name] = left.pop(own)
                    break
    with torch.no_grad():
        for name, tensor in found.items() if copies else ():
            tensor.copy_(theirs[name][1])
    return found


def _oddest(side: SideRunner, first: Mapping[str, Tensor], calls: int) -> dict[str, Tensor]:
    """Of many further calls, the outputs that lie furthest from the first's."""
    oddest, furthest, end = dict[str, Tensor](), 0.0, time.monotonic() + _REPEATING_SECONDS
    for number in range(calls):
        if (number >= _LEAST_REPEATS or interpreting.launches) and time.monotonic() > end:
            break
        with side.restoring({name: one for name, one in side.instance.inputs.items() if name in side.writes}):
            found = copies_of(side.call())
        for name, tensor in found.items():
            if name in first and not is_equal(tensor, first[name]):
                is_alike = tensor.shape == first[name].shape
                far = float(distance(tensor, first[name]).max()) if is_alike else math.inf
                oddest, furthest = (found, far) if far > furthest else (oddest, furthest)
    return oddest
