"""Finds which gradients a trace's backward pass computed for each forward call.

A first layer needs no gradient for its input, and a frozen one none for its weight. That can make backward several
times cheaper, so a saved case has to say the same.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict

import numpy as np

from benchmark.dumps import roles
from benchmark.dumps.attribution import Attribution
from benchmark.dumps.events import Column, Events
from benchmark.dumps.recorded_work import named_arguments

# Each of these has an `output_mask` for the gradients of its input, weight and bias.
_MASKED = frozenset(
    f"aten::{name}_backward" for name in ("convolution", "native_layer_norm", "native_batch_norm", "native_group_norm")
)
_PRODUCTS = frozenset({"aten::mm", "aten::bmm"})


class Gradients(enum.IntFlag):
    """The parameters of a call that get a gradient."""

    INPUT = enum.auto()  # and any other that is neither `weight` nor `bias`
    WEIGHT = enum.auto()
    BIAS = enum.auto()

    def includes(self, parameter: str) -> bool:
        return {"weight": Gradients.WEIGHT, "bias": Gradients.BIAS}.get(parameter, Gradients.INPUT) in self


_ALL = ~Gradients(0)


def wanted_gradients(events: Events, attribution: Attribution, calls: Column) -> Column:
    """Return the `Gradients` of each forward call: none if it has no backward, and all unless the trace shows fewer."""
    wanted = np.where(np.isin(calls, attribution.forward[attribution.backward]), int(_ALL), 0)
    evidence = np.flatnonzero((attribution.role == roles.OPERATOR) & (attribution.outermost >= 0))
    evidence = events.having_name(lambda name: name in _MASKED | _PRODUCTS or name == "aten::sum", evidence)
    span = np.searchsorted(attribution.spans, attribution.outermost[evidence])
    ran_for: dict[int, list[tuple[str, int]]] = defaultdict(list)
    is_backward = attribution.backward[span]
    for event, call in zip(
        evidence[is_backward].tolist(), attribution.forward[span[is_backward]].tolist(), strict=True
    ):
        ran_for[call].append((events.name_of(event), int(events.inputs[event])))

    known: dict[tuple[object, ...], Gradients] = {}
    for place in np.flatnonzero(np.isin(calls, list(ran_for))).tolist():
        call = calls[place]
        key = events.name[call], events.inputs[call], *ran_for[call]
        if key not in known:
            known[key] = _shown_by(events, call, ran_for[call])
        wanted[place] = known[key]
    return wanted


def _shown_by(events: Events, call: int, ran: list[tuple[str, int]]) -> Gradients:
    """Return the gradients of a call, from the names and the inputs of the operators that its backward ran."""
    if events.inputs[call] < 0 or any(inputs < 0 for _, inputs in ran):
        return _ALL
    arguments = [(name, named_arguments(name, events.describe(inputs)) or {}) for name, inputs in ran]
    masks = [given.get("output_mask") for name, given in arguments if name in _MASKED]
    if len(masks) == 1 and isinstance(masks[0], list):
        return Gradients(sum(flag for flag, is_wanted in zip(Gradients, masks[0], strict=False) if is_wanted))
    products = [given.get("self") for name, given in arguments if name in _PRODUCTS]
    weight = (named_arguments(events.name_of(call), events.describe(events.inputs[call])) or {}).get("weight")
    if events.name_of(call) != "aten::linear" or len(products) != 1 or not (products[0] and weight):
        return _ALL
    # Of a linear layer's two products, the input's runs over the output features, and the weight's over the rows. If
    # those are equally many, only the weight's starts from a transposed matrix.
    left, features = products[0], weight.shape[0]
    rows = math.prod(events.describe(events.inputs[call]).dims[0][:-1])
    is_transposed = bool(left.strides) and left.strides[-1] != 1
    is_for_weight = is_transposed if rows == features else left.shape[-1] != features
    bias = Gradients.BIAS if any(name == "aten::sum" for name, _ in ran) else Gradients(0)
    return bias | (Gradients.WEIGHT if is_for_weight else Gradients.INPUT)
