"""A candidate's step on inputs that are made without values, for sizes that no memory could hold."""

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
    """Return what runs it, which is for a mode of fake tensors. Its modules are built now, and are real."""
    if isinstance(case, ProblemCase):
        function: Callable[..., Any] = problems.module_of(case, settings, 0)
        templates = next(problems.blank(case.name, dict(case.fixed)))
    else:
        call = resolve(case.calls[0], settings)
        made = SetUp(with_tensors(call, [spec._with(values=(0, 1)) for spec in tensors_of(call)]), settings, 0)
        program = Program([made.timed])
        templates = [torch.empty(one.shape, dtype=torch_dtype(one.dtype), device="meta") for one in made.specs]

        def function(*tensors: Tensor) -> Any:
            return program.function(*program.frame(0, tensors))

    def blank(template: Tensor) -> Tensor:
        return torch.empty(
            template.shape, dtype=template.dtype, requires_grad=backward and template.is_floating_point()
        )

    def step() -> None:
        arguments = pytree.tree_map_only(Tensor, blank, templates)
        with torch.set_grad_enabled(backward):
            roots = [one for one in outputs.tensors_in(function(*arguments)) if one.requires_grad]
        leaves = [one for one in outputs.tensors_in(arguments) if one.requires_grad]
        if roots and leaves:
            torch.autograd.grad(roots, leaves, [torch.empty_like(one) for one in roots], allow_unused=True)

    return step
