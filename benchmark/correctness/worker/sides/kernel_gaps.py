"""Finds the operators of a call that a device lacks, and those that it hands to the CPU.

The call runs forward and backward. An operator without a kernel is noted and computed on the CPU, so that those after
it are reached too. A fallback shows in the profile, as a copy to the host inside an operator.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmark.base.worker import torch_private
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.correctness.messages import KernelGaps, Scenario, missing_kernel_in
from benchmark.correctness.worker.sides.runner import SideRunner
from benchmark.measure.worker import profiling

_TORCHS_FALLBACK = "aten::_to_cpu"  # with which `at::native::cpu_fallback` begins
_COPIES = ("aten::to", "aten::_to_copy", "aten::copy_", _TORCHS_FALLBACK)


def find(side: SideRunner, gradients: tuple[str, ...]) -> KernelGaps:
    """`gradients` are the names of those that backward is to give."""
    scenario = Scenario(backward=bool(gradients))
    standing_in = _StandingIn(side.device.name)
    with contextlib.suppress(Exception), standing_in:
        side.run(scenario, gradients)
    with profiling.session(record_shapes=True) as profile, contextlib.suppress(Exception):
        side.run(scenario, gradients)
    return KernelGaps(tuple(standing_in.missing), tuple(dict.fromkeys(_fallbacks(profile.function_events))))


class _StandingIn(torch_private.EagerDispatchMode):
    """Runs each operator that the device lacks on the CPU."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self.missing: dict[str, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not (name := missing_kernel_in(str(error))):
                raise
            self.missing[name] = None
        given = (args, kwargs or {})
        on_cpu = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), given)
        host_args, host_kwargs = pytree.tree_map_only(Tensor, Tensor.cpu, on_cpu)
        result = func(*host_args, **host_kwargs)
        pairs = zip(tree_tensors((host_args, host_kwargs)), tree_tensors(given), strict=True)
        originals = {id(copy): original for copy, original in pairs}

        def on_device(tensor: Tensor) -> Tensor:
            return originals[id(tensor)].copy_(tensor) if id(tensor) in originals else tensor.to(self._device)

        return pytree.tree_map_only(Tensor, on_device, result)


def _fallbacks(events: Any) -> Iterator[str]:
    """Yield each operator that begins torch's own fallback, or that moves a tensor, computes, and copies again."""
    for event in events:
        if not event.name.startswith("aten::") or event.name in _COPIES:
            continue
        children = event.cpu_children
        moves = [place for place, child in enumerate(children) if child.name == "aten::to" and _moves_tensor(child)]
        later = [child.name for child in children[moves[0] + 1 :]] if moves else []
        is_round_trip = "aten::to" in later or event.name in later
        if is_round_trip or any(child.name == _TORCHS_FALLBACK for child in children):
            yield event.name


def _moves_tensor(copy: Any) -> bool:
    """Return whether it copies more than a scalar, and keeps the dtype. A cast is no move to the host."""
    if copy.name != "aten::copy_":
        return any(_moves_tensor(child) for child in copy.cpu_children)
    dtypes = getattr(copy, "input_dtypes", None) or ["", ""]  # older versions of torch do not keep them
    return bool(copy.input_shapes and copy.input_shapes[0]) and dtypes[0] == dtypes[1]
