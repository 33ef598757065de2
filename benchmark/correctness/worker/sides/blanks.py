"""A candidate's step on *blanks*: inputs that have a shape and no values, for sizes that no memory could hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmark.base.settings import Settings
from benchmark.base.worker.torch_private import pytree
from benchmark.calls.cases import Case
from benchmark.calls.tree import tensors_of, with_tensors
from benchmark.calls.worker import outputs
from benchmark.calls.worker.inputs import torch_dtype
from benchmark.calls.worker.program import Program
from benchmark.calls.worker.resolve import resolve
from benchmark.calls.worker.set_up import SetUp
from benchmark.correctness.messages import ProblemCase
from benchmark.correctness.worker.sides import problems


def step_on_blanks(case: Case, settings: Settings, backward: bool) -> Callable[[], None]:
    """Return a function that makes the inputs and runs the case. It must be called in a mode of fake tensors.

    The case's modules are built now, and are real.
    """
    function: Callable[..., Any]
    if isinstance(case, ProblemCase):
        function = problems.build_module(case, settings, 0)
        templates = problems.meta_arguments(problems.run_file(case.name, dict(case.fixed)))
    else:
        function, templates = _function_and_templates(case, settings)

    def blank_like(template: Tensor) -> Tensor:
        requires_grad = backward and template.is_floating_point()
        return torch.empty(template.shape, dtype=template.dtype, requires_grad=requires_grad)

    def step() -> None:
        arguments = pytree.tree_map_only(Tensor, blank_like, templates)
        with torch.set_grad_enabled(backward):
            roots = [output for output in outputs.tensors_in(function(*arguments)) if output.requires_grad]
        leaves = [tensor for tensor in outputs.tensors_in(arguments) if tensor.requires_grad]
        if roots and leaves:
            torch.autograd.grad(roots, leaves, [torch.empty_like(root) for root in roots], allow_unused=True)

    return step


def _function_and_templates(case: Case, settings: Settings) -> tuple[Callable[..., Any], list[Tensor]]:
    """Return a call as a function of its tensors, and those tensors on the meta device."""
    call = resolve(case.calls[0], settings)
    set_up = SetUp(with_tensors(call, [spec._with(values=(0, 1)) for spec in tensors_of(call)]), settings, 0)
    program = Program([set_up.timed])

    def function(*tensors: Tensor) -> Any:
        return program.function(*program.frame(0, tensors))

    return function, [torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="meta") for spec in set_up.specs]
