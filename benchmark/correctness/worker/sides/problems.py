"""Files in KernelBench's form: `Model`, `get_inputs` and `get_init_inputs`, and a solution's `ModelNew`."""

from __future__ import annotations

import ast
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmark.base.errors import UsageError, describe, unknown
from benchmark.base.settings import Settings
from benchmark.base.worker.torch_private import pytree
from benchmark.calls.tensor_spec import T
from benchmark.calls.worker import inputs
from benchmark.correctness.messages import ProblemCase, Variation
from benchmark.process.worker import extensions, loading, tampering

_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_ITEM = re.compile(r"(\w+)\[(\d+)\]")


@cache
def _statements(path: str) -> list[tuple[CodeType, set[str], bool]]:
    """Each with the names that it assigns, and whether it computes them from numbers alone."""
    try:
        with tokenize.open(path) as file:
            body = ast.parse(file.read(), path).body
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot load {path}: {describe(error)}") from None
    found = []
    for statement in body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        assigns = isinstance(statement, ast.Assign | ast.AnnAssign)
        stored = {one.id for one in names if assigns and isinstance(one.ctx, ast.Store)}
        is_literal = all(one.id in stored or one.id == "int" for one in names)
        found.append((compile(ast.Module([statement], []), path, "exec"), stored, is_literal))
    return found


def namespace(path: str, changed: Mapping[str, Any]) -> dict[str, Any]:
    """The file is run with each changed constant set where it is assigned, so that what is derived from it follows."""
    module = sys.modules["_problem"] = ModuleType("_problem")
    names = vars(module)
    names["__file__"] = path
    try:
        for code, stored, _ in _statements(path):
            exec(code, names)
            for key, value in changed.items():
                if key in stored:
                    names[key] = value
                elif (item := _ITEM.fullmatch(key)) and item[1] in stored:
                    old = names[item[1]]
                    names[item[1]] = type(old)(value if n == int(item[2]) else one for n, one in enumerate(old))
    except Exception as error:
        raise UsageError(
            describe(error) if isinstance(error, UsageError) else f"cannot load {path}: {describe(error)}"
        ) from None
    if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if name not in names]:
        fix = "the problem goes first" if "ModelNew" in names else "to verify calls, write mine.f(T([8])) with --load"
        raise UsageError(f"{path} has no {' or '.join(missing)}; {fix}")
    return names


def constants(path: str, changed: Mapping[str, Any]) -> dict[str, int]:
    """The whole numbers that it states, also inside tuples, as `input_shape[0]`."""
    names, found = namespace(path, changed), dict[str, int]()
    is_literal = {name: literal for _, stored, literal in _statements(path) for name in sorted(stored)}
    for name in filter(is_literal.get, is_literal):
        value = names[name]
        items = [(f"{name}[{n}]", one) for n, one in enumerate(value)] if type(value) in (tuple, list) else []
        found |= {key: one for key, one in [(name, value), *items] if type(one) is int}
    for key in changed.keys() - found.keys() - is_literal.keys():
        raise unknown(f"constant of {Path(path).name}", key, [*found, *is_literal])
    return found


@cache
def _solution(path: str, problem: str) -> ModuleType:
    """Once, since it may build an extension. It may use the problem's names, as in KernelBench."""
    extensions.build_apart(path)
    tampering.remember_originals()
    given = {name: value for name, value in namespace(problem, {}).items() if not name.startswith("__")}
    module = loading.import_file(Path(path), given)
    if not hasattr(module, "ModelNew") and getattr(module, "Model", given["Model"]) is given["Model"]:
        raise UsageError(f"{Path(path).name} has no class ModelNew")
    return module


def _class_of(case: ProblemCase, names: dict[str, Any]) -> Any:
    """A solution often repeats the problem's constants, which then have to change with them."""
    if case.solution is None:
        return names["Model"]
    theirs, usual = vars(_solution(case.solution, case.name)), namespace(case.name, {})
    first = theirs.setdefault("__constants__", dict(theirs))
    for name in {name for _, stored, _ in _statements(case.name) for name in stored}:
        if type(usual[name]) in (int, float, tuple, list) and name in first and repr(first[name]) == repr(usual[name]):
            theirs[name] = names[name]
    return theirs.get("ModelNew") or theirs["Model"]


class _Drawing(TorchFunctionMode):
    """Other values come from where `get_inputs` draws its own, so a triangle stays one and probabilities sum to 1."""

    def __init__(self, variation: Variation, seed: int) -> None:
        super().__init__()
        self._variation, self._seed = variation, seed
        self.drawn: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if func in _DRAWS and made.dim():
            if self._variation.values and not (self._variation.first_only and self.drawn):
                spec = self._variation.drawn(T(list(made.shape), made.dtype))
                made = inputs.build(spec, str(made.device), self._seed, len(self.drawn))
            self.drawn.append(made)
        return made


def module_of(case: ProblemCase, settings: Settings, seed: int) -> nn.Module:
    """In training mode, as KernelBench leaves it."""
    names = namespace(case.name, dict(case.fixed))
    kind = _class_of(case, names)
    torch.manual_seed(seed)
    arguments = names["get_init_inputs"]()
    torch.manual_seed(seed)
    module = kind(*arguments)
    inputs.place(module, settings.device, settings.dtype)
    return module


def arguments_of(case: ProblemCase, settings: Settings, seed: int, draw: int = 0) -> tuple[tuple[Any, ...], set[int]]:
    """With the ids of the tensors among them that are just as they were drawn."""
    names, free = namespace(case.name, dict(case.fixed)), set()
    torch.manual_seed(seed + 1 + draw)
    with _Drawing(case.variation, seed) as drawing:
        arguments = tuple(names["get_inputs"]())

    def placed(tensor: Tensor) -> Tensor:
        made = inputs.placed(tensor.detach(), settings.device, settings.dtype)
        plain = T(list(made.shape), made.dtype)
        is_free = any(tensor is one for one in drawing.drawn)
        keeps_values = case.variation.layout != "expanded" or is_free
        if made.layout == torch.strided and keeps_values and (spec := case.variation.stored(plain)) != plain:
            made = inputs.strided(spec, str(made.device), made)
        free.update([id(made)] if is_free else [])
        return made

    return pytree.tree_map_only(Tensor, placed, arguments), free


def blank(path: str, changed: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments and then the module, without data. Each is made when it is asked for."""
    names = namespace(path, changed)
    for make in (names["get_inputs"], lambda: names["Model"](*names["get_init_inputs"]())):
        with torch.device("meta"):
            made = make()
        yield made
