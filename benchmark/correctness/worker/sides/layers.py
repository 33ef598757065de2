"""Finds the first module of a candidate that is wrong by itself, from the taps of both sides.

The reference records its taps, which `taps.py` explains. The candidate then runs twice. With its taps forced to the
recorded tensors, it shows each module's *own* error. Running freely, it shows the *accumulated* error. The reference
judges the first as it would any answer, and uses the second to pass over a difference that is undone again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmark import backends
from benchmark.analysis.stats import tidy
from benchmark.base.worker.torch_private import pytree, tree_tensors
from benchmark.calls.worker import outputs
from benchmark.correctness.messages import (
    LayerError,
    LayerProbe,
    OperatorSite,
    ProbeAnswer,
    ProbeJudgement,
    call_name,
    module_of,
)
from benchmark.correctness.requests import ProbeLayers
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.judge import Judge
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.correctness.worker.sides.reference import ReferenceRun
from benchmark.correctness.worker.sides.runner import SideRunner, gradient_name
from benchmark.correctness.worker.sides.taps import GRADIENT, OPERATOR, Taps
from benchmark.measure.worker.subjects.base import Lowering
from benchmark.models.worker.models import module_names

# If less than this share of a module's own error is left at the end of one that holds it, the two sides only share out
# their work differently, as when a BatchNorm is folded into the layer before it.
_UNDONE_SHARE = 1e-3


def _named_modules(side: SideRunner) -> dict[str, nn.Module]:
    """Return the side's modules that can take hooks. The outermost has no name; if there are several, its number."""
    modules = {}
    roots = side.instance.modules
    for number, root in enumerate(roots):
        names = module_names(root)
        for position, module in enumerate(module for module in root.modules() if id(module) in names):
            parts = [str(number)] if len(roots) > 1 else []
            if position > 0:
                parts.append(names[id(module)])
            if not isinstance(module, torch.jit.ScriptModule):
                modules[".".join(parts)] = module
    return modules


def _contains(outer: str, inner: str) -> bool:
    """Return whether one module lies inside another, given their names."""
    return outer != inner and (not outer or inner.startswith(f"{outer}."))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, over the norm of the expected tensor's finite values."""
    if is_equal(actual, expected):
        return 0.0
    if actual.dtype == expected.dtype == torch.float32:  # the usual case needs no copy in float64
        error = float((actual - expected).norm() / expected.norm())
        if math.isfinite(error):
            return error
    size = distance(expected, torch.zeros_like(expected)).nan_to_num(0, 0).norm()
    return float(distance(actual, expected).norm() / size.clamp(min=torch.finfo(size.dtype).tiny))


# The candidate


def answer_probe(side: SideRunner, request: ProbeLayers, recorded: Mapping[str, Tensor]) -> ProbeAnswer:
    """Run the candidate freely and with its taps forced. Only the tensors that are not as recorded are sent back."""
    probe = request.probe
    modules = _named_modules(side)
    lowered = {}
    if probe.backend != "eager":
        lowered = _children(modules, probe.scope)
        modules = {probe.scope: modules[probe.scope], **lowered}
    free = Taps(modules, recorded, only_records=True)
    forced = Taps(modules, recorded, watched=probe.watched)
    with _each_on_backend(lowered, probe.backend, str(side.settings.device)):
        if not probe.watched:
            with free.attached():
                side.run(request.scenario, request.reference_info.gradients)
        with forced.attached():
            run = side.run(request.scenario, request.reference_info.gradients)
    if probe.with_weights:
        for name, weight in side.weights.items():
            if (tap := gradient_name(name)) in run.tensors:
                forced.tensors[tap] = run.tensors[tap]
                forced.owners[tap] = call_name(_innermost_holder(modules, weight), 0)
    accumulated = {tap: _relative_error(tensor, recorded[tap]) for tap, tensor in free.tensors.items()}
    wanted = _operator_results(forced) if probe.watched else forced.tensors
    sent = {tap: tensor for tap, tensor in wanted.items() if tap not in recorded or not is_equal(tensor, recorded[tap])}
    return ProbeAnswer(outputs.pack(sent), forced.owners, forced.kinds, accumulated, forced.operators)


def _operator_results(taps: Taps) -> dict[str, Tensor]:
    """Return the results of the watched call's operators."""
    return {tap: tensor for tap, tensor in taps.tensors.items() if tap.startswith(OPERATOR)}


def _innermost_holder(modules: Mapping[str, nn.Module], weight: Tensor) -> str:
    """Return the name of the innermost module that has a weight among its parameters."""
    for name, module in reversed(list(modules.items())):
        if any(weight is parameter for parameter in module.parameters()):
            return name
    return ""


def _children(modules: Mapping[str, nn.Module], scope: str) -> dict[str, nn.Module]:
    """Return the outermost modules inside `scope` that can be called, which a list of modules cannot."""
    inside = [name for name in modules if _contains(scope, name)]
    inside = [name for name in inside if type(modules[name]).forward is not nn.Module.forward]
    return {name: modules[name] for name in inside if not any(_contains(other, name) for other in inside)}


@contextlib.contextmanager
def _each_on_backend(modules: Mapping[str, nn.Module], backend: str, device: str) -> Iterator[None]:
    """Have each of the modules run on the backend by itself, for as long as the context lasts."""
    overrides = {name: vars(module).get("forward") for name, module in modules.items()}  # set on the instance
    for module in modules.values():
        module.forward = partial(_forward_on_backend, module.forward, backend, device)
    try:
        yield
    finally:
        for name, module in modules.items():
            del module.forward
            if overrides[name]:
                vars(module)["forward"] = overrides[name]


def _forward_on_backend(forward: Callable[..., Any], backend: str, device: str, /, *args: Any, **kwargs: Any) -> Any:
    """Lower a module's `forward` for these arguments, and run it. If the backend cannot, return eager's result.

    A backend takes and gives flat tensors. So eager runs first, to show the structure in which to return them.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = tuple(tree_tensors(leaves))

    def flat_forward(*given: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(given)
        new_leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        new_args, new_kwargs = pytree.tree_unflatten(new_leaves, structure)
        return tuple(tree_tensors(forward(*new_args, **new_kwargs)))

    eager_result = forward(*pytree.tree_map_only(Tensor, Tensor.clone, args), **kwargs)
    results = []
    with contextlib.suppress(Exception):
        backends.forget()
        example = tuple(tensor.clone() for tensor in tensors)
        request = backends.LoweringRequest(flat_forward, [example], device, torch.is_grad_enabled())
        lowered = Lowering(backend, request).lowered
        results = [torch.as_tensor(leaf) for leaf in outputs.leaves(lowered.function(*lowered.prepare(tensors)))]
    if len(results) != len(tree_tensors(eager_result)):
        return eager_result
    remaining = iter(results)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), eager_result)


# The reference


class Recording:
    """The reference's taps in one trial, against which a candidate's modules are judged."""

    def __init__(self, reference: ReferenceRun) -> None:
        self._reference = reference
        self._modules = _named_modules(reference.side)
        self.tensors = self._run(Taps(self._modules)).tensors

    def _run(self, taps: Taps, alter: Alteration | None = None, with_weights: bool = False) -> Taps:
        """Run the reference through these taps, and return them. `with_weights` adds its gradients to their tensors."""
        reference = self._reference
        with taps.attached():
            run = reference.side.run(reference.scenario, reference.gradient_names, alter)
        if with_weights:
            taps.tensors |= {name: run.tensors[name] for name in reference.gradient_names}
        return taps

    def judge(self, probe: LayerProbe, answer: ProbeAnswer) -> ProbeJudgement:
        """Return the first module that is wrong by itself or, for a watched call, the first operator that is."""
        sent = outputs.unpack(answer.tensors)
        shared = {tap: tensor for tap, tensor in self.tensors.items() if tap in answer.owners}  # both sides have these
        if probe.watched:
            taps = self._run(Taps(self._modules, shared, watched=probe.watched))
            return ProbeJudgement(probe.watched, [], operator=self._departing_operator(taps, answer.operators, sent))

        def run_forced(alter: Alteration | None = None) -> dict[str, Tensor]:
            return self._run(Taps(self._modules, shared, alter=alter), alter, probe.with_weights).tensors

        actual = shared | sent
        expected = {tap: tensor for tap, tensor in run_forced().items() if tap in actual}
        options = replace(self._reference.judge_options, gradients=[tap for tap in expected if GRADIENT in tap])
        wrong = [*Judge(expected, options, run_forced).compare(actual).problems]
        if probe.backend != "eager":  # all else has run eagerly
            wrong = [tap for tap in wrong if _contains(probe.scope, module_of(answer.owners[tap]))]
        errors = {tap: _relative_error(actual[tap], tensor) for tap, tensor in expected.items()}
        lasting = [tap for tap in wrong if not _is_undone(tap, errors[tap], answer)] or wrong
        is_backward = GRADIENT in lasting[0] if lasting else self._reference.scenario.backward
        wrong_calls = [answer.owners[tap] for tap in lasting]
        layers = _layer_errors(answer, errors, set(wrong_calls), is_backward)
        return ProbeJudgement(wrong_calls[0] if wrong_calls else None, layers, is_backward)

    def _departing_operator(
        self, reference: Taps, operators: list[OperatorSite], results: Mapping[str, Tensor]
    ) -> OperatorSite | None:
        """Return the candidate's first operator that is another than the reference's, or gives another result.

        If none does, as when only backward is wrong, it is the first in an autograd Function, or else the only one.
        """
        wrong = Judge(_operator_results(reference), self._reference.judge_options).compare_cheaply(results).problems
        for number, operator in enumerate(operators):
            is_same = number < len(reference.operators) and reference.operators[number].name == operator.name
            if not is_same or f"{OPERATOR}{number}" in wrong:
                return operator
        if len(operators) == 1:
            return operators[0]
        return next((operator for operator in operators if operator.is_custom), None)


def _accumulated_errors(call: str, answer: ProbeAnswer, is_backward: bool) -> list[float]:
    """Return the accumulated errors of what a call gives: its outputs, or in backward its inputs' gradients."""
    prefix = f"{GRADIENT}{call} input" if is_backward else f"{call} output"
    return [error for tap, error in answer.accumulated.items() if tap.startswith(prefix)]


def _is_undone(tap: str, error: float, answer: ProbeAnswer) -> bool:
    """Return whether a tap's own error is gone again at the end of its owner, or of a module that holds that."""
    if tap not in answer.accumulated:
        return False
    owner = answer.owners[tap]
    for call in answer.kinds:
        if call == owner or _contains(module_of(call), module_of(owner)):
            remaining = _accumulated_errors(call, answer, is_backward=GRADIENT in tap)
            if remaining and max(remaining) < _UNDONE_SHARE * error:
                return True
    return False


def _layer_errors(
    answer: ProbeAnswer, errors: Mapping[str, float], wrong_calls: set[str], is_backward: bool
) -> list[LayerError]:
    """Return the errors of each call of a module in one pass, in the order in which the calls end."""
    own_errors: dict[str, list[float]] = {}
    for tap, error in errors.items():
        if (GRADIENT in tap) == is_backward:
            call = answer.owners[tap]
            own_errors[call] = [*own_errors.pop(call, []), error]  # which moves the call to the end
    layers = []
    for call, call_errors in own_errors.items():
        kind = answer.kinds.get(call, "")
        accumulated = max(_accumulated_errors(call, answer, is_backward), default=math.nan)
        layers.append(
            LayerError(
                module=module_of(call) or kind,
                kind=kind,
                own_error=_tidy_if_finite(max(call_errors)),
                accumulated_error=_tidy_if_finite(accumulated),
                is_wrong=call in wrong_calls,
            )
        )
    return layers


def _tidy_if_finite(error: float) -> float | None:
    return tidy(error) if math.isfinite(error) else None
