"""The candidate's side of a trial: it matches its weights with the reference's, runs, and packs its answer."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

import torch
from torch import Tensor

from benchmark.calls.worker import outputs
from benchmark.correctness.messages import Answer, ReferenceInfo, Scenario
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.sides.inspection import copy_outputs, restoring
from benchmark.correctness.worker.sides.runner import SideRunner, weight_sample
from benchmark.correctness.worker.triton import interpreting

_REPEATING_SECONDS = 1.5  # repeated calls stop after this
_LEAST_REPEATS = 12  # are made however long they take, except in Triton's interpreter

# By name, the shape of each weight of the reference, and a sample of its values or all of them.
ReferenceWeights = Mapping[str, tuple[list[int], Tensor]]


def run_candidate(side: SideRunner, scenario: Scenario, reference_info: ReferenceInfo) -> Answer:
    """Run a side as the candidate of a trial, and return its answer."""
    reference_weights = outputs.unpack(reference_info.weights) if reference_info.weights else {}
    if scenario.edit is None:
        side.weights = _match_weights(reference_weights, side.instance.weights, scenario.copies_weights)
        if scenario.copies_weights:
            with torch.no_grad():
                for name, weight in side.weights.items():
                    weight.copy_(reference_weights[name][1])
    side.expected_writes = reference_info.written
    side.sorts_eigenvalues = reference_info.sorts_eigenvalues
    side.prepare(scenario)
    if reference_info.has_state:  # otherwise, what a candidate carries over from call to call may be its fault
        side.find_state()
    run = side.run(scenario, reference_info.gradients)
    tensors = run.tensors
    if scenario.repeats:
        with side.restoring():
            tensors = tensors | _furthest_repeat(side, tensors, scenario.repeats)
    if side.device.wait:  # a kernel's fault shows only at the next wait, and belongs to this trial
        side.device.wait()
    return Answer(
        forms=run.forms,
        tensors=outputs.pack(tensors),
        written=run.written,
        aliases=run.aliases,
        unmatched=_held_otherwise(reference_weights, side, scenario.copies_weights),
        is_interpreted=interpreting.launches > 0,
        makes_pointers=interpreting.has_made_pointers,
    )


def _held_otherwise(reference: ReferenceWeights, side: SideRunner, are_copied: bool) -> tuple[str, ...]:
    """Return the reference's weights that the candidate lacks, and may hold in another form, such as folded.

    There are none if it lacks only fresh ones and zeros, and has no weight of its own that could hold them. It has then
    dropped them, as with a deleted BatchNorm, and is judged like a candidate that ignores them.
    """
    lacking = {name: sample for name, (_, sample) in reference.items() if name not in side.weights}
    has_no_other = 0 < len(side.weights) == len(side.instance.weights) and not are_copied  # a copy undoes a folding
    are_fresh = all((sample == 0).all() or (sample == 1).all() for sample in lacking.values())
    return () if has_no_other and are_fresh else tuple(lacking)


def _whole_name(name: str) -> str:
    return name


def _last_word(name: str) -> str:
    """Return "bias" for both `norm.bias` and `norm_bias`."""
    return name.rpartition(".")[2].rpartition("_")[2]


def _any_name(name: str) -> str:
    return ""


def _match_weights(reference: ReferenceWeights, weights: Mapping[str, Tensor], any_values: bool) -> dict[str, Tensor]:
    """Return the candidate's weights under the reference's names.

    Among those of one shape, they match by the whole name, else by its last word, else in order. Without `any_values`
    their samples must be equal too: a square weight that is stored transposed has to be left alone.
    """
    matched: dict[str, Tensor] = {}
    unused = dict(weights)
    for key in (_whole_name, _last_word, _any_name):
        for name, (shape, sample) in reference.items():
            if name in matched:
                continue
            for own_name, weight in unused.items():
                is_alike = key(own_name) == key(name) and list(weight.shape) == shape
                if is_alike and (any_values or torch.equal(weight_sample(weight), sample.to(weight.dtype))):
                    matched[name] = unused.pop(own_name)
                    break
    return matched


def _furthest_repeat(side: SideRunner, first: Mapping[str, Tensor], calls: int) -> dict[str, Tensor]:
    """Call a side many more times, and return the outputs that lie furthest from the first call's, if any differ."""
    furthest: dict[str, Tensor] = {}
    largest_distance = 0.0
    deadline = time.monotonic() + _REPEATING_SECONDS
    held = side.instance.inputs | side.weights
    overwritten = {name: tensor for name, tensor in held.items() if name in side.expected_writes}
    for number in range(calls):
        if (number >= _LEAST_REPEATS or interpreting.launches) and time.monotonic() > deadline:
            break
        with restoring(overwritten):
            repeat = copy_outputs(side.call())
        for name, tensor in repeat.items():
            if name in first and not is_equal(tensor, first[name]):
                has_same_shape = tensor.shape == first[name].shape
                repeat_distance = float(distance(tensor, first[name]).max()) if has_same_shape else math.inf
                if repeat_distance > largest_distance:
                    furthest, largest_distance = repeat, repeat_distance
    return furthest
