"""Finds the operators of a call that a device lacks, and those that it hands to the CPU.

The call runs forward and backward. An operator without a kernel is noted and computed on the CPU, so that those after
it are reached too. A fallback shows in the profile, as a copy to the host inside an operator.
"""

from __future__ import annotations

import contextlib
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
    """Return the side's missing kernels and fallbacks. `gradients` are the names of those that backward is to give."""
    scenario = Scenario(backward=bool(gradients))
    stand_in = _CpuStandIn(side.device.name)
    with contextlib.suppress(Exception), stand_in:
        side.run(scenario, gradients)
    with profiling.session(record_shapes=True) as profile, contextlib.suppress(Exception):
        side.run(scenario, gradients)
    fallbacks = [event.name for event in profile.function_events if _is_fallback(event)]
    return KernelGaps(tuple(dict.fromkeys(stand_in.missing)), tuple(dict.fromkeys(fallbacks)))


class _CpuStandIn(torch_private.EagerDispatchMode):
    """Runs each operator that the device lacks on the CPU, and notes its name in `missing`."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self.missing: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            name = missing_kernel_in(str(error))
            if not name and isinstance(error, NotImplementedError):  # in the device's own words
                name = func.name()
            if not name:
                raise
            self.missing.append(name)
        return self._run_on_cpu(func, (args, kwargs))

    def _run_on_cpu(self, func: Any, arguments: Any) -> Any:
        """Run an operator on copies of its arguments, and move its results to the device.

        A result that is one of the arguments, as that of an in-place operator is, goes back into the original.
        """
        with_cpu_device = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        host_args, host_kwargs = pytree.tree_map_only(Tensor, Tensor.cpu, with_cpu_device)
        result = func(*host_args, **host_kwargs)
        pairs = zip(tree_tensors((host_args, host_kwargs)), tree_tensors(arguments), strict=True)
        originals = {id(copy): original for copy, original in pairs}

        def to_device(tensor: Tensor) -> Tensor:
            return originals[id(tensor)].copy_(tensor) if id(tensor) in originals else tensor.to(self._device)

        return pytree.tree_map_only(Tensor, to_device, result)


def _is_fallback(event: Any) -> bool:
    """Return whether a profiled operator begins torch's own fallback, or moves a tensor, computes, and copies again."""
    if not event.name.startswith("aten::") or event.name in _COPIES:
        return False
    children = event.cpu_children
    if any(child.name == _TORCHS_FALLBACK for child in children):
        return True
    for position, child in enumerate(children):
        if child.name == "aten::to" and _moves_tensor(child):
            return any(later.name in ("aten::to", event.name) for later in children[position + 1 :])
    return False


def _moves_tensor(event: Any) -> bool:
    """Return whether a profiled event copies more than a scalar, and keeps the dtype. A cast is no move to the host."""
    if event.name != "aten::copy_":
        return any(_moves_tensor(child) for child in event.cpu_children)
    dtypes = getattr(event, "input_dtypes", None) or ["", ""]  # older versions of torch do not keep them
    return bool(event.input_shapes and event.input_shapes[0]) and dtypes[0] == dtypes[1]
