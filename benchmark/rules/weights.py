"""Tells which inputs of a model's call are its weights.

A model has weights of its own for each call, and reads each once in a step. They therefore come from further down the
memory hierarchy than the one weight that a timed loop would reuse.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T, storage_bytes
from benchmark.calls.tree import Call, tensors_of

# The places of the weights among an operator's tensors. The first pattern that matches its name decides.
_WEIGHTS = {
    r"embedding|_?embedding_bag": slice(0, 1),
    r"addmm": slice(0, None, 2),
    r"convolution_backward": slice(2, 3),
    r"lstm|gru|rnn_(tanh|relu)": slice(1, None),
    r"linear|_?(mkldnn_|cudnn_)?conv(olution|(_transpose)?\dd)": slice(1, None),
    r"\w*(batch|layer|group|instance|rms)_norm|prelu": slice(1, None),
    r"mm|matmul|_int_mm|_?scaled_mm(_v2)?|_weight_int[48]pack_mm\w*": slice(1, 2),
}


def weights_of(call: Call) -> list[int]:
    """Return the numbers of the call's tensors that are weights."""
    name = call.op.removeprefix("aten.").partition(".")[0]
    specs = tensors_of(call)
    if name == "matmul" and len(specs) == 2 and len(specs[1].shape) > 2:  # a product of two activations
        return []
    for pattern, places in _WEIGHTS.items():
        if re.fullmatch(pattern, name):
            return list(range(len(specs)))[places]
    return []


def bytes_of(specs: Iterable[T]) -> int:
    """Return the size of these tensors. One that names no dtype counts as float32."""
    return sum(storage_bytes(spec._with(dtype=spec.dtype or "float32")) for spec in specs)


def weight_bytes(case: Case) -> int:
    """Return the size of the weights that one call of the case reads."""
    specs = tensors_of(case.calls[0])
    return bytes_of(specs[number] for number in case.weights)


def as_one_step(cases: list[Case], order: Sequence[Call] = ()) -> list[Case]:
    """Mark cases with counts as the calls that one model makes in a step, in this `order` if it is known."""
    places = defaultdict(list)
    for place, call in enumerate(order):
        places[call].append(place)
    cases = [
        replace(case, weights=tuple(weights_of(case.calls[0])), places=tuple(places[case.calls[0]])) for case in cases
    ]
    total = sum(weight_bytes(case) * (case.count or 1) for case in cases)
    return [replace(case, step_weight_bytes=total) for case in cases]
