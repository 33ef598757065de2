"""The jobs of `ab`: each call against the first, or each case of a selection on both sides."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError
from benchmark.base.settings import Launch, Settings
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T, common_values
from benchmark.calls.tree import tensors_of, with_tensors
from benchmark.commands.shared.selecting import CaseOptions
from benchmark.commands.shared.sides import Variant
from benchmark.measure.jobs import Check, Job, Side
from benchmark.models.cases import ModelCase
from benchmark.process.pool import Pool
from benchmark.process.requests import FindDomains, FindUnknown, IdentifyCases


def jobs_of(
    pool: Pool, wanted: CaseOptions, settings: Sequence[tuple[Settings, Settings]], a: Variant, b: Variant, check: bool
) -> list[Job]:
    """Return a two-sided job for each pair of cases, under each pair of settings.

    With `check`, a job also compares the outputs, provided that both sides get the same input values.
    """
    jobs = []
    for settings_a, settings_b in settings:
        absent: list[set[str]] = [set(), set()]  # the cases that A's code lacks, and those that B's lacks
        if len(wanted.calls) > 1:
            pairs = _pairs_of_calls(pool, wanted, a.launch, b.launch)
        elif a.launch.load != b.launch.load or a.launch.tree or (a.launch.tests and a.launch != b.launch):
            cases = _cases_of_either(pool, wanted, a.launch, b.launch, settings_a)
            pairs, absent = [(case, case) for case in cases], [_unknown(pool, side.launch, cases) for side in (a, b)]
        else:
            pairs = [(case, case) for case in wanted.find(pool, a.launch, settings_a)]
        if (
            settings_a != settings_b == replace(settings_a, dtype=settings_b.dtype)
            and a.launch == b.launch
            and wanted.cases
        ):
            _require_converted([case for case, _ in pairs])
        is_comparable = len({dtype_of(side_settings.dtype).kind for side_settings in (settings_a, settings_b)}) == 1
        for first, second in pairs:
            is_checked = (
                check and is_comparable and _inputs(first, settings_a.dtype) == _inputs(second, settings_a.dtype)
            )
            sides = (
                Side(_repeated(first, a), settings_a, a.launch, is_absent=first.text in absent[0]),
                Side(_repeated(second, b), settings_b, b.launch, is_absent=second.text in absent[1]),
            )
            is_mixed = len({side.subject.repeat for side in sides}) > 1  # one would show the other its shapes
            jobs.append(Job(sides, Check.FIRST_SIDE if is_checked else None, apart=is_mixed or bool(a.launch.tests)))
    return jobs


def _cases_of_either(pool: Pool, wanted: CaseOptions, a: Launch, b: Launch, settings: Settings) -> list[Case]:
    """Return the cases of two versions of some code. Only one that neither has is wrong usage."""
    if given := wanted.given_cases(settings):
        is_unknown = pool.query(b, FindUnknown(given))
        of_b = wanted.identify(pool, b, [case for case, why in zip(given, is_unknown, strict=True) if not why])
        return of_b + wanted.identify(pool, a, [case for case, why in zip(given, is_unknown, strict=True) if why])
    of_a: list[Case] = []
    with contextlib.suppress(UsageError):  # the selection names an operator that is new
        of_a = wanted.find(pool, a, settings)
    try:
        of_b = wanted.find(pool, b, settings)
    except UsageError:
        if not of_a:
            raise
        of_b = []
    return list({case.text: case for case in [*of_b, *of_a]}.values())


def _unknown(pool: Pool, launch: Launch, cases: Sequence[Case]) -> set[str]:
    """Return the texts of the cases that the code of `launch` does not have."""
    return {case.text for case, why in zip(cases, pool.query(launch, FindUnknown(cases)), strict=True) if why}


def _require_converted(cases: Sequence[Case]) -> None:
    """Refuse to compare two dtypes on calls that name their own, as a model's saved cases do."""
    specs = [spec for case in cases for call in case.calls for spec in tensors_of(call)]
    if specs and all(spec.dtype for spec in specs):
        raise UsageError(
            "every tensor of these cases names its dtype, so dtype= would change none of them;"
            " compare the model itself, or save its cases once for each --dtype"
        )


def _repeated(case: Case, variant: Variant) -> Case:
    """Return the case with a side's choice of `no-repeat` applied."""
    if variant.repeat is False and len(case.turns if isinstance(case, ModelCase) else case.calls) < 2:
        raise UsageError("no-repeat needs a call and --rotate with at least two values")
    return case if variant.repeat is None else replace(case, repeat=variant.repeat)


def _inputs(case: Case, dtype: str) -> list[list[T]]:
    """Return each call's tensors, reduced to what decides their values. Where and how they are stored does not."""
    return [
        [
            spec._with(dtype=spec.dtype or dtype, stride=None, offset=None, device=None, layout=_kept_layout(spec))
            for spec in tensors_of(call)
        ]
        for call in case.calls
    ]


def _kept_layout(spec: T) -> str | None:
    """Return the tensor's layout if it affects the values, as an expanded or a sparse one does."""
    if spec.stride is not None and 0 in spec.stride:
        return "expanded"
    return spec.layout if spec.layout == "expanded" or str(spec.layout).startswith("sparse") else None


def _pairs_of_calls(pool: Pool, wanted: CaseOptions, a: Launch, b: Launch) -> list[tuple[Case, Case]]:
    """Pair each later call with the first, at every swept value."""
    cases = wanted.named_cases(together=True)
    cases_per_call = len(cases) // len(wanted.calls)
    own, others = (
        pool.query(a, IdentifyCases(cases[:cases_per_call])),
        pool.query(b, IdentifyCases(cases[cases_per_call:])),
    )
    first = [case for case in own for _ in wanted.calls[1:]]
    second = [case for place in range(cases_per_call) for case in others[place::cases_per_call]]
    return on_equal_values(pool, first, second, a, b)


def on_equal_values(pool: Pool, first: list[Case], second: list[Case], a: Launch, b: Launch) -> list[tuple[Case, Case]]:
    """Pair two lists of cases, and give the two cases of each pair input values that suit both."""
    domains = zip(pool.query(a, FindDomains(first)), pool.query(b, FindDomains(second)), strict=True)
    return [_aligned(x, y, *both) for x, y, both in zip(first, second, domains, strict=True)]


def _aligned(a: Case, b: Case, domains_a: list[Any], domains_b: list[Any]) -> tuple[Case, Case]:
    """Return both cases, with values that suit both operators for the inputs that are written alike.

    Two operators may have different domains, as log and abs do.
    """
    if _inputs(a, "float32") != _inputs(b, "float32"):
        return a, b

    def aligned(case: Case) -> Case:
        calls = []
        for call, call_domains_a, call_domains_b in zip(case.calls, domains_a, domains_b, strict=True):
            specs = [
                spec if spec.values or x == y else spec._with(values=common_values(x, y))
                for spec, x, y in zip(tensors_of(call), call_domains_a, call_domains_b, strict=True)
            ]
            calls.append(with_tensors(call, specs))
        return replace(case, calls=tuple(calls))

    return aligned(a), aligned(b)
