"""Finds the first module of a candidate that is wrong by itself, from the taps of both sides."""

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
from benchmark.correctness.messages import LayerError, LayerProbe, Located, OperatorSite, Probed, call_name, module_of
from benchmark.correctness.requests import ProbeLayers
from benchmark.correctness.worker.distance import distance, is_equal
from benchmark.correctness.worker.judge import Judge
from benchmark.correctness.worker.perturbations import Alteration
from benchmark.correctness.worker.sides.reference import ReferenceRun
from benchmark.correctness.worker.sides.runner import SideRunner, gradient_name
from benchmark.correctness.worker.sides.taps import GRADIENT, OPERATOR, Taps
from benchmark.measure.worker.subjects.base import Lowering
from benchmark.models.worker.models import module_names

_HEALED = 1e-3  # of a module's own error. If no more is left at the end of one that holds it, the two only share out
# their work differently, as when a BatchNorm is folded into the layer before it.


def _modules_of(side: SideRunner) -> dict[str, nn.Module]:
    """The outermost has no name, unless there are several."""
    found = {}
    for number, root in enumerate(side.instance.modules):
        names, prefix = module_names(root), [str(number)] if len(side.instance.modules) > 1 else []
        for place, module in enumerate(one for one in root.modules() if id(one) in names):
            if not isinstance(module, torch.jit.ScriptModule):
                found[".".join([*prefix, *([names[id(module)]] if place else [])])] = module
    return found


def _holds(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    if is_equal(got, wanted):
        return 0.0
    if got.dtype == wanted.dtype == torch.float32 and math.isfinite(
        error := float((got - wanted).norm() / wanted.norm())
    ):
        return error
    size = distance(wanted, torch.zeros_like(wanted)).nan_to_num(0, 0).norm()
    return float(distance(got, wanted).norm() / size.clamp(min=torch.finfo(size.dtype).tiny))


# The candidate


def answer(side: SideRunner, ask: ProbeLayers, recorded: Mapping[str, Tensor]) -> Probed:
    """Of the forced taps, only those are sent that are not as recorded."""
    probe, modules = ask.probe, _modules_of(side)
    if probe.backend != "eager":
        modules = {probe.scope: modules[probe.scope], **_children(modules, probe.scope)}
    free, forced = Taps(modules, recorded, only_looks=True), Taps(modules, recorded, watched=probe.watched)
    with _lowering(_children(modules, probe.scope), probe.backend, str(side.settings.device)):
        for taps in [forced] if probe.watched else [free, forced]:
            with taps.attached():
                ran = side.run(ask.scenario, ask.reference_info.gradients)
    for name, weight in side.weights.items() if probe.with_weights else ():
        holders = (one for one, module in reversed(modules.items()) if any(weight is w for w in module.parameters()))
        if (tap := gradient_name(name)) in ran.tensors:
            forced.tensors[tap], forced.owners[tap] = ran.tensors[tap], call_name(next(holders, ""), 0)
    accumulated = {tap: _relative_error(tensor, recorded[tap]) for tap, tensor in free.tensors.items()}
    sent = {tap: one for tap, one in forced.tensors.items() if tap.startswith(OPERATOR) or not probe.watched}
    sent = {tap: one for tap, one in sent.items() if tap not in recorded or not is_equal(one, recorded[tap])}
    return Probed(outputs.pack(sent), forced.owners, forced.kinds, accumulated, forced.operators)


def _children(modules: Mapping[str, nn.Module], scope: str) -> dict[str, nn.Module]:
    """Return the outermost modules inside `scope` that can be called, which a list of modules cannot."""
    inside = [
        name for name, one in modules.items() if _holds(scope, name) and type(one).forward is not nn.Module.forward
    ]
    return {name: modules[name] for name in inside if not any(_holds(other, name) for other in inside)}


@contextlib.contextmanager
def _lowering(modules: Mapping[str, nn.Module], backend: str, device: str) -> Iterator[None]:
    """Run each of the modules on the backend by itself."""
    lowered = [*modules.values()] if backend != "eager" else []
    own = [vars(module).get("forward") for module in lowered]
    for module in lowered:
        module.forward = partial(_on_backend, module.forward, backend, device)
    try:
        yield
    finally:
        for module, forward in zip(lowered, own, strict=True):
            del module.forward
            vars(module).update({"forward": forward} if forward else {})


def _on_backend(forward: Callable[..., Any], backend: str, device: str, /, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors, made = tuple(tree_tensors(leaves)), []

    def flat(*given: Tensor) -> tuple[Tensor, ...]:
        rest = iter(given)
        args, kwargs = pytree.tree_unflatten([next(rest) if isinstance(x, Tensor) else x for x in leaves], structure)
        return tuple(tree_tensors(forward(*args, **kwargs)))

    result = forward(*pytree.tree_map_only(Tensor, Tensor.clone, args), **kwargs)
    with contextlib.suppress(Exception):  # then it stays eager
        backends.forget()
        request = backends.LoweringRequest(
            flat, [tuple(one.clone() for one in tensors)], device, torch.is_grad_enabled()
        )
        lowered = Lowering(backend, request).lowered
        made = [*map(torch.as_tensor, outputs.leaves(lowered.function(*lowered.prepare(tensors))))]
    if len(made) != len(tree_tensors(result)):
        return result
    rest = iter(made)
    return pytree.tree_map_only(Tensor, lambda _: next(rest), result)


# The reference


class Recording:
    def __init__(self, expected: ReferenceRun) -> None:
        self._expected, self._modules = expected, _modules_of(expected.side)
        self.tensors = self._run(Taps(self._modules)).tensors

    def _run(self, taps: Taps, alter: Alteration | None = None, with_weights: bool = False) -> Taps:
        expected = self._expected
        with taps.attached():
            ran = expected.side.run(expected.scenario, expected.wanted, alter)
        taps.tensors |= {name: ran.tensors[name] for name in expected.wanted if with_weights}
        return taps

    def judge(self, probe: LayerProbe, probed: Probed) -> Located:
        answers = outputs.unpack(probed.tensors)
        shared = {tap: tensor for tap, tensor in self.tensors.items() if tap in probed.owners}
        if probe.watched:
            ours = self._run(Taps(self._modules, shared, watched=probe.watched))
            return Located(probe.watched, [], operator=self._departure(ours, probed.operators, answers))

        answers = shared | answers

        def forced(alter: Alteration | None = None) -> dict[str, Tensor]:
            return self._run(Taps(self._modules, shared, alter=alter), alter, probe.with_weights).tensors

        own = {tap: tensor for tap, tensor in forced().items() if tap in answers}
        terms = replace(self._expected.terms, gradients=[tap for tap in own if GRADIENT in tap])
        wrong = [*Judge(own, terms, forced).errors(answers).problems]
        if probe.backend != "eager":  # all else has run eagerly
            wrong = [tap for tap in wrong if _holds(probe.scope, module_of(probed.owners[tap]))]
        errors = {tap: _relative_error(answers[tap], tensor) for tap, tensor in own.items()}
        lasting = [tap for tap in wrong if not _is_healed(tap, errors[tap], probed)] or wrong
        is_backward = GRADIENT in lasting[0] if lasting else self._expected.scenario.backward
        layers = [*_layers(probed, errors, {probed.owners[tap] for tap in lasting}, is_backward)]
        return Located(probed.owners[lasting[0]] if lasting else None, layers, is_backward)

    def _departure(self, ours: Taps, theirs: list[OperatorSite], answers: Mapping[str, Tensor]) -> OperatorSite | None:
        """Return the first operator that is another than the reference's, or gives another result."""
        own = {tap: tensor for tap, tensor in ours.tensors.items() if tap.startswith(OPERATOR)}
        wrong = Judge(own, self._expected.terms).cheaply(answers).problems
        for number, operator in enumerate(theirs):
            is_alike = number < len(ours.operators) and ours.operators[number].name == operator.name
            if not is_alike or f"{OPERATOR}{number}" in wrong:
                return operator
        return next((one for one in theirs if one.is_custom), theirs[-1] if len(theirs) == 1 else None)


def _results_of(call: str, taps: Mapping[str, float], is_backward: bool) -> list[float]:
    start = f"{GRADIENT}{call} input" if is_backward else f"{call} output"
    return [error for tap, error in taps.items() if tap.startswith(start)]


def _is_healed(tap: str, error: float, probed: Probed) -> bool:
    module = module_of(probed.owners[tap])
    outer = [call for call in probed.kinds if _holds(module_of(call), module) or call == probed.owners[tap]]
    left = [_results_of(call, probed.accumulated, GRADIENT in tap) for call in outer]
    return tap in probed.accumulated and any(errors and max(errors) < _HEALED * error for errors in left)


def _layers(probed: Probed, errors: Mapping[str, float], wrong: set[str], is_backward: bool) -> Iterator[LayerError]:
    """In the order in which the calls end."""
    owned: dict[str, list[float]] = {}
    for tap, error in errors.items():
        if (GRADIENT in tap) == is_backward:
            owned[probed.owners[tap]] = [*owned.pop(probed.owners[tap], []), error]
    for call, own in owned.items():
        both = max(own), max(_results_of(call, probed.accumulated, is_backward), default=math.nan)
        own_error, accumulated = (tidy(error) if math.isfinite(error) else None for error in both)
        kind = probed.kinds.get(call, "")
        yield LayerError(
            module=module_of(call) or kind,
            kind=kind,
            own_error=own_error,
            accumulated_error=accumulated,
            is_wrong=call in wrong,
        )
