"""Loads files in KernelBench's form: `Model`, `get_inputs` and `get_init_inputs`, and a solution's `ModelNew`.

A problem's sizes are constants at the top level of its file. To change one, the file is run a statement at a time, and
the constant is replaced right after it is assigned. With `features = 16` and `bias_shape = (features,)`, a change of
`features` thus changes `bias_shape` too.
"""

from __future__ import annotations

import ast
import re
import sys
import tokenize
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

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

_RANDOM_FACTORIES = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_ITEM = re.compile(r"(\w+)\[(\d+)\]")  # of a constant that is a tuple or a list, as `input_shape[0]`


class _Statement(NamedTuple):
    """A statement at the top level of a problem's file."""

    code: CodeType
    assigned: set[str]  # the names that it assigns
    is_literal: bool  # it computes them from numbers alone, and not from other constants


@cache
def _statements(path: str) -> list[_Statement]:
    """Read a problem's file, and compile each of its statements by itself."""
    try:
        with tokenize.open(path) as file:
            body = ast.parse(file.read(), path).body
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot load {path}: {describe(error)}") from None
    statements = []
    for statement in body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
        assigned = {name.id for name in names if is_assignment and isinstance(name.ctx, ast.Store)}
        is_literal = all(name.id in assigned or name.id == "int" for name in names)
        statements.append(_Statement(compile(ast.Module([statement], []), path, "exec"), assigned, is_literal))
    return statements


def run_file(path: str, changed: Mapping[str, Any]) -> dict[str, Any]:
    """Run a problem's file with some of its constants changed, and return its global names."""
    module = sys.modules["_problem"] = ModuleType("_problem")
    names = vars(module)
    names["__file__"] = path
    try:
        for statement in _statements(path):
            exec(statement.code, names)
            _replace_constants(names, statement.assigned, changed)
    except UsageError as error:
        raise UsageError(describe(error)) from None
    except Exception as error:
        raise UsageError(f"cannot load {path}: {describe(error)}") from None
    if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if name not in names]:
        if "ModelNew" in names:
            fix = "it looks like a solution, and the problem goes first"
        else:
            fix = f"to verify a function in it, write a call such as 'mine.f(T([8]))' and add --load {path}"
        raise UsageError(f"{path} has no {' or '.join(missing)}; {fix}")
    return names


def _replace_constants(names: dict[str, Any], assigned: set[str], changed: Mapping[str, Any]) -> None:
    """Give the changed values to those constants, or items of them, that a statement has just assigned."""
    for key, value in changed.items():
        if key in assigned:
            names[key] = value
        elif (item := _ITEM.fullmatch(key)) and item[1] in assigned:
            name, index = item[1], int(item[2])
            old = names[name]
            names[name] = type(old)(value if position == index else kept for position, kept in enumerate(old))


def integer_constants(path: str, changed: Mapping[str, Any]) -> dict[str, int]:
    """Return the integers that a problem's file states, also inside tuples, as `input_shape[0]`.

    Those that it derives from others are left out. Raises UsageError if `changed` names no constant of the file.
    """
    names = run_file(path, changed)
    is_literal = {name: statement.is_literal for statement in _statements(path) for name in sorted(statement.assigned)}
    constants = {}
    for name in is_literal:
        if not is_literal[name]:
            continue
        value = names[name]
        if type(value) is int:
            constants[name] = value
        elif type(value) in (tuple, list):
            constants |= {f"{name}[{index}]": item for index, item in enumerate(value) if type(item) is int}
    for key in changed:
        if key not in constants and key not in is_literal:
            raise unknown(f"constant of {Path(path).name}", key, [*constants, *is_literal])
    return constants


@cache
def _import_solution(path: str, problem: str) -> ModuleType:
    """Import a solution once, since it may build an extension. It may use the problem's names, as in KernelBench."""
    extensions.build_apart(path)
    tampering.remember_originals()
    problems_names = {name: value for name, value in run_file(problem, {}).items() if not name.startswith("__")}
    module = loading.import_file(Path(path), problems_names)
    problems_model = problems_names["Model"]
    if not hasattr(module, "ModelNew") and getattr(module, "Model", problems_model) is problems_model:
        raise UsageError(f"{Path(path).name} has no class ModelNew")
    return module


def _solution_class(solution: str, problem: str, changed_names: Mapping[str, Any]) -> Any:
    """Return a solution's class, with its file's constants set as the problem's are in `changed_names`.

    A solution often repeats the problem's constants, which then have to change with them. One that it has given
    another value than the problem's is its own, and stays.
    """
    solution_names = vars(_import_solution(solution, problem))
    as_imported = solution_names.setdefault("__constants__", dict(solution_names))
    unchanged_names = run_file(problem, {})
    for name in {name for statement in _statements(problem) for name in statement.assigned}:
        value = unchanged_names[name]
        if type(value) in (int, float, tuple, list) and name in as_imported and repr(as_imported[name]) == repr(value):
            solution_names[name] = changed_names[name]
    return solution_names.get("ModelNew") or solution_names["Model"]


class _VariedDraws(TorchFunctionMode):
    """Puts a variation's values in the place of those that `get_inputs` draws.

    What the function then computes from them still holds, so a triangle stays one and probabilities sum to 1.
    """

    def __init__(self, variation: Variation, seed: int) -> None:
        super().__init__()
        self._variation = variation
        self._seed = seed
        self.drawn: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _RANDOM_FACTORIES and result.dim():
            if self._variation.values and not (self._variation.first_only and self.drawn):
                spec = self._variation.apply_values(T(list(result.shape), result.dtype), is_first=not self.drawn)
                result = inputs.build(spec, str(result.device), self._seed, len(self.drawn))
            self.drawn.append(result)
        return result


def build_module(case: ProblemCase, settings: Settings, seed: int) -> nn.Module:
    """Return the problem's or the solution's module. It is in training mode, as KernelBench leaves it."""
    names = run_file(case.name, dict(case.fixed))
    module_class = names["Model"] if case.solution is None else _solution_class(case.solution, case.name, names)
    torch.manual_seed(seed)
    arguments = names["get_init_inputs"]()
    torch.manual_seed(seed)
    module = module_class(*arguments)
    inputs.place(module, settings.device, settings.dtype)
    return module


def build_arguments(
    case: ProblemCase, settings: Settings, seed: int, draw: int = 0
) -> tuple[tuple[Any, ...], set[int]]:
    """Return the problem's arguments in the case's variation, and the ids of the free tensors among them.

    A tensor is free if it is just as it was drawn. Each `draw` takes another seed.
    """
    names = run_file(case.name, dict(case.fixed))
    torch.manual_seed(seed + 1 + draw)
    with _VariedDraws(case.variation, seed) as draws:
        arguments = tuple(names["get_inputs"]())
    free_ids = set()

    def place(tensor: Tensor) -> Tensor:
        placed = inputs.placed(tensor.detach(), settings.device, settings.dtype)
        plain_spec = T(list(placed.shape), placed.dtype)
        is_free = any(tensor is drawn for drawn in draws.drawn)
        would_lose_structure = case.variation.layout == "expanded" and not is_free
        if placed.layout == torch.strided and not would_lose_structure:
            spec = case.variation.apply_layout(plain_spec)
            if spec != plain_spec:
                placed = inputs.strided(spec, str(placed.device), placed)
        if is_free:
            free_ids.add(id(placed))
        return placed

    return pytree.tree_map_only(Tensor, place, arguments), free_ids


def meta_arguments(names: Mapping[str, Any]) -> Any:
    """Return a problem's arguments without data, given the names from `run_file`."""
    with torch.device("meta"):
        return names["get_inputs"]()


def meta_module(names: Mapping[str, Any]) -> nn.Module:
    """Return a problem's module without data, given the names from `run_file`."""
    with torch.device("meta"):
        return names["Model"](*names["get_init_inputs"]())
