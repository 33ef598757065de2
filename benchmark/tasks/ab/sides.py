"""What `ab` compares: calls with the first of them, or a selection under two settings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from benchmark.core.calls import tensors_of, with_tensors
from benchmark.core.cases import Case
from benchmark.core.commands import public_path, public_program
from benchmark.core.dtypes import dtype_of
from benchmark.core.errors import UsageError, unknown
from benchmark.core.model_cases import ModelCase
from benchmark.core.options import listed, switch
from benchmark.core.requests import FindDomains, IdentifyCases
from benchmark.core.settings import SETTING_KEYS, Launch, Settings, expand_settings, setting_name
from benchmark.core.switches import SWITCHES, joined, switch_name
from benchmark.core.tensor_spec import T, common_values
from benchmark.execute.jobs import Check, Job, Side
from benchmark.execute.pool import Pool
from benchmark.execute.processes import interpreter
from benchmark.tasks.common.selecting import CaseOptions

Changes = Mapping[str, Any] | Iterable[str] | None
_KEYS = (*SETTING_KEYS, *SWITCHES, "no_repeat", "python", "load", "preload", "env.NAME")


@dataclass
class Variant:
    """How one side departs from what both have in common."""

    settings: dict[str, Any] = field(default_factory=dict)
    launch: Launch = field(default_factory=Launch)
    words: list[str] = field(default_factory=list)  # as KEY=VALUE, fit to publish
    repeat: bool | None = None
    is_remote: bool = False  # its Python is on a cluster's machines, and need not be here

    @classmethod
    def read(cls, changes: Changes, common: Launch, is_remote: bool = False) -> Self:
        variant = cls(launch=common, is_remote=is_remote)
        for key, value in _items(changes):
            variant._change(key, value)
        return variant

    def applied_to(self, common: Settings) -> Settings:
        own = replace(common, **self.settings)
        return replace(own, switches=joined(common.switches, own.switches))

    def _change(self, key: str, value: Any) -> None:
        if switch_name(key.removeprefix("torch.")) in SWITCHES:
            key, value = "torch", f"{key.removeprefix('torch.')}={value}"
        shown = str(value)
        if key == "python":
            self.launch = replace(self.launch, python=shown if self.is_remote else interpreter(shown))
            shown = public_program(shown)
        elif key == "load":
            self.launch, shown = replace(self.launch, load=(*self.launch.load, shown)), public_path(shown)
        elif key == "preload":
            self.launch, shown = replace(self.launch, preload=shown), public_path(shown)
        elif key.startswith("env.") and key[4:] and "\0" not in key + shown:
            self.launch = replace(self.launch, env=(*self.launch.env, (key[4:], shown)))
            shown = os.pathsep.join(map(public_path, shown.split(os.pathsep)))
        elif key.replace("-", "_") in ("no_repeat", "repeat"):
            self.repeat = switch(key, value) == (key == "repeat")
        elif key.replace("-", "_") not in _KEYS:
            raise unknown("key", key, _KEYS)
        elif len(found := expand_settings({key: value})) != 1:
            raise UsageError(f"a side takes one value for {key}, not {value!r}")
        elif setting_name(key) == "switches":
            shown = str(found[0].switches)
            self.settings["switches"] = joined(self.settings.get("switches"), found[0].switches)
        else:
            self.settings[setting_name(key)] = getattr(found[0], setting_name(key))
        self.words.append(f"{key}={shown}")


def _items(changes: Changes) -> list[tuple[str, Any]]:
    if isinstance(changes, Mapping):
        items = [(f"env.{name}", value) for name, value in changes.get("env", {}).items()]
        items += [("load", source) for source in listed(changes.get("load"))]
        return items + [(key, value) for key, value in changes.items() if key not in ("env", "load")]
    items = []
    for text in listed(changes):
        key, has_value, value = (f"{text}=on" if text in ("no-repeat", "no_repeat") else text).partition("=")
        if not has_value:
            raise UsageError(f"cannot read {text!r}; write KEY=VALUE, such as dtype=bfloat16")
        items.append((key.strip(), value))
    return items


def jobs_of(
    pool: Pool, wanted: CaseOptions, settings: Sequence[tuple[Settings, Settings]], a: Variant, b: Variant, check: bool
) -> list[Job]:
    jobs = []
    for ours, theirs in settings:
        if len(wanted.calls) > 1:
            pairs = _pairs_of_calls(pool, wanted, a.launch, b.launch)
        else:
            pairs = [(case, case) for case in wanted.find(pool, a.launch, ours)]
        if ours != theirs == replace(ours, dtype=theirs.dtype) and a.launch == b.launch and wanted.cases:
            _require_converted([case for case, _ in pairs])
        is_comparable = len({dtype_of(one.dtype).kind for one in (ours, theirs)}) == 1
        for first, second in pairs:
            is_checked = check and is_comparable and _inputs(first, ours.dtype) == _inputs(second, ours.dtype)
            sides = Side(_repeated(first, a), ours, a.launch), Side(_repeated(second, b), theirs, b.launch)
            is_mixed = len({side.subject.repeat for side in sides}) > 1  # one would show the other its shapes
            jobs.append(Job(sides, Check.FIRST_SIDE if is_checked else None, apart=is_mixed))
    return jobs


def _require_converted(cases: Sequence[Case]) -> None:
    """Refuse to compare two dtypes on calls that name their own, as a model's saved cases do."""
    specs = [spec for case in cases for call in case.calls for spec in tensors_of(call)]
    if specs and all(spec.dtype for spec in specs):
        raise UsageError(
            "every tensor of these cases names its dtype, so dtype= would change none of them;"
            " compare the model itself, or save its cases once for each --dtype"
        )


def _repeated(case: Case, variant: Variant) -> Case:
    if variant.repeat is False and len(case.turns if isinstance(case, ModelCase) else case.calls) < 2:
        raise UsageError("no-repeat needs a call and --rotate with at least two values")
    return case if variant.repeat is None else replace(case, repeat=variant.repeat)


def _inputs(case: Case, dtype: str) -> list[list[T]]:
    """As far as their values go: where and how they are stored makes no difference."""
    return [
        [
            spec._with(dtype=spec.dtype or dtype, stride=None, offset=None, device=None, layout=_kept_layout(spec))
            for spec in tensors_of(call)
        ]
        for call in case.calls
    ]


def _kept_layout(spec: T) -> str | None:
    if spec.stride is not None and 0 in spec.stride:
        return "expanded"
    return spec.layout if spec.layout == "expanded" or str(spec.layout).startswith("sparse") else None


def _pairs_of_calls(pool: Pool, wanted: CaseOptions, a: Launch, b: Launch) -> list[tuple[Case, Case]]:
    """Each call with the first, at every swept value."""
    cases = wanted.named_cases(together=True)
    each = len(cases) // len(wanted.calls)
    own, others = pool.plan(a, IdentifyCases(cases[:each])), pool.plan(b, IdentifyCases(cases[each:]))
    first = [case for case in own for _ in wanted.calls[1:]]
    second = [case for place in range(each) for case in others[place::each]]
    return on_equal_values(pool, first, second, a, b)


def on_equal_values(pool: Pool, first: list[Case], second: list[Case], a: Launch, b: Launch) -> list[tuple[Case, Case]]:
    domains = zip(pool.plan(a, FindDomains(first)), pool.plan(b, FindDomains(second)), strict=True)
    return [_aligned(x, y, *both) for x, y, both in zip(first, second, domains, strict=True)]


def _aligned(a: Case, b: Case, domains_a: list[Any], domains_b: list[Any]) -> tuple[Case, Case]:
    """Two operators may have different domains. Inputs that are written alike get the values that suit both."""
    if _inputs(a, "float32") != _inputs(b, "float32"):
        return a, b

    def aligned(case: Case) -> Case:
        calls = []
        for call, ours, theirs in zip(case.calls, domains_a, domains_b, strict=True):
            specs = [
                spec if spec.values or x == y else spec._with(values=common_values(x, y))
                for spec, x, y in zip(tensors_of(call), ours, theirs, strict=True)
            ]
            calls.append(with_tensors(call, specs))
        return replace(case, calls=tuple(calls))

    return aligned(a), aligned(b)
