"""The direction of imports, and where torch's private names may stand. It reads the source and imports nothing."""

import ast
import graphlib
import re
import sys
from functools import cache
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "benchmark"

# From the top. A part imports from itself and from lower floors; the ways in may also import each other.
FLOORS = [
    {"__init__", "opperf", "api", "cli", "utils", "pytest_suite", "notebook", "worker"},
    {"commands"},
    {"results"},
    {"comparison"},
    {"correctness"},
    {"measure"},
    {"process"},
    {"models"},
    {"dumps"},
    {"rules"},
    {"calls"},
    {"analysis"},
    {"base"},
]
FLOOR_OF = {part: number for number, parts in enumerate(FLOORS) for part in parts}
# These run in a worker, as the `worker/` folders do. Such code builds on devices, calls and timers in another order
# than the parent's, so it only has to stay below the commands, and free of circles.
WORKERS_PARTS = {"backends", "nd_operations", "kernels"}
TORCH_PRIVATE = "base.worker.torch_private"
# They run in the user's own process, and may need what the parent does.
IN_THE_CALLER = {"worker.do_bench", "worker.pytest_timing", "worker.signatures"}

# When a category's `run_*` function is called.
UPWARD = {("nd_operations._runner", "utils"), ("nd_operations._runner", "utils._running")}
# Loaded only once their packages are needed.
OWN_PACKAGES = {"kernels._triton": ["triton"], "measure.worker.pytest_session": ["pytest", "pytest_benchmark"]}
OWN_PACKAGES |= {
    f"correctness.worker.triton.{name}": ["triton", "numpy"] for name in ("addresses", "offsets", "stand_ins")
}

# With a leading underscore, but no secret of torch's.
ATEN_OPERATORS = {"_foreach_norm", "_foreach_zero_", "_indices", "_int_mm", "_nnz", "_to_copy", "_values"}
ATEN_OPERATORS |= {"_grouped_mm", "_make_per_tensor_quantized_tensor"}
ATEN_OPERATORS |= {"_linear_pointwise", "_reorder_linear_weight", "_weight_int8pack_mm"}  # in advice to paste
OF_PYTHON = {"_asdict", "_exit", "_fields", "_option_string_actions", "_replace", "_value_"}
OF_PYTEST_BENCHMARK = {"_disable_gc", "_max_time", "_min_rounds", "_setupstate", "_timer"}  # and of pytest
OF_TRITON = {"_bench", "_get_np_dtype", "_implicit_cvt", "_init_args_hst"}


@cache
def sources():
    """By the module's name below the package."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        found[name] = ast.parse(path.read_text(encoding="utf-8"))
    return found


def part_of(module):
    return module.partition(".")[0]


def at_import(node):
    yield node
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not is_for_types and not isinstance(child, ast.FunctionDef):
            yield from at_import(child)


@cache
def imported(tree, walk=ast.walk):
    """Dotted names: `from a import b` gives `a.b`."""
    names = []
    for node in walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def own_imports(modules, module, walk=ast.walk):
    """The modules that it names, and the packages around them that it does not itself lie in."""
    found = set()
    for name in imported(modules[module], walk):
        if part_of(name) == "benchmark":
            words = name.split(".")[1:]
            chain = [one for end in range(len(words)) if (one := ".".join(words[: end + 1])) in modules]
            found |= {one for one in chain if not f"{module}.".startswith(f"{one}.")} | set(chain[-1:] or ["__init__"])
    return {other for other in found - {module} if (module, other) not in UPWARD}


def is_of_a_worker(module):
    return "worker" in module.split(".") or part_of(module) in WORKERS_PARTS


def upward(modules):
    for module in modules:
        ours = FLOOR_OF.get(part_of(module), FLOOR_OF["results"])
        ours = min(ours, FLOOR_OF["results"]) if is_of_a_worker(module) else ours
        for other in own_imports(modules, module):
            if FLOOR_OF.get(part_of(other), ours) < ours:
                yield f"{module} imports {other}"


def across_commands(modules):
    for module in modules:
        for other in own_imports(modules, module):
            ours, theirs = module.split(".")[:2], other.split(".")[:2]
            if ours[0] == theirs[0] == "commands" and theirs[1:] not in (ours[1:], ["shared"], []):
                yield f"{module} imports {other}"


def circles(modules):
    # The package's own names are imported on first use, so it starts no circle.
    graph = {module: own_imports(modules, module) for module in modules if module != "__init__"}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield " imports ".join(reversed(error.args[1]))


def torch_in_the_parent(modules):
    """The ways in may import a worker's code, for what runs in the caller's process."""
    for module in modules:
        if not is_of_a_worker(module):
            yield from (f"{module} imports {name}" for name in imported(modules[module]) if part_of(name) == "torch")
        if not is_of_a_worker(module) and FLOOR_OF[part_of(module)]:
            yield from (f"{module} imports {one}" for one in own_imports(modules, module) if is_of_a_worker(one))


def packages_in_a_worker(modules):
    pending = ["__init__", *(module for module in modules if is_of_a_worker(module) and module not in IN_THE_CALLER)]
    seen = set()
    while pending:
        if (module := pending.pop()) in seen:
            continue
        seen.add(module)
        pending += own_imports(modules, module, at_import)
        allowed = {"torch", "benchmark", *OWN_PACKAGES.get(module, ()), *sys.stdlib_module_names}
        names = imported(modules[module], at_import)
        yield from (f"{module} imports {name}" for name in names if part_of(name) not in allowed)


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


@cache
def defined(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


@cache
def reached(tree):
    """Dotted paths in code, dotted paths in strings, and the names of attributes."""
    paths, texts, attributes = list(imported(tree)), [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            paths.append(ast.unparse(node))
            attributes.add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            attributes |= {node.args[1].value} if isinstance(node.args[1], ast.Constant) else set()
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append(node.value)
    return paths, texts, attributes


def private_names(modules):
    """Types are not known here, so any private attribute counts as torch's unless the package itself defines it."""
    others = {module: tree for module, tree in modules.items() if module != TORCH_PRIVATE}
    known = OF_PYTHON.union(OF_PYTEST_BENCHMARK, OF_TRITON, *map(defined, others.values()))
    for module, tree in others.items():
        paths, texts, attributes = reached(tree)
        words = {word for path in paths + texts if re.fullmatch(r"torch(\.\w+)+", path) for word in path.split(".")}
        words |= attributes - known
        yield from (f"{module} uses {word}" for word in words - ATEN_OPERATORS if is_private(word))


@pytest.mark.parametrize(
    "check", [upward, across_commands, circles, torch_in_the_parent, packages_in_a_worker, private_names]
)
def test_the_source_keeps_the_rule(check):
    assert sorted(check(sources())) == []


@pytest.mark.parametrize(
    ("check", "module", "line", "named"),
    [
        (upward, "base.units", "def f(): from benchmark.results import text", "results.text"),
        (upward, "rules.rule", "import benchmark.dumps.records", "dumps.records"),
        (upward, "measure.worker.timer", "from benchmark import run", "__init__"),
        (upward, "measure.worker.timer", "from benchmark.commands.advise import messages", "commands.advise"),
        (across_commands, "commands.ab.command", "from benchmark.commands.run.command import Run", "commands.run"),
        (across_commands, "commands.shared.gate", "from benchmark.commands.ab import command", "commands.ab"),
        (circles, "process.worker.host", "if TYPE_CHECKING: import benchmark.process.worker.devices", "devices"),
        (torch_in_the_parent, "dumps.live", "def f(): import torch.profiler", "torch.profiler"),
        (torch_in_the_parent, "process.pool", "from benchmark.process.worker import host", "worker.host"),
        (torch_in_the_parent, "rules.rule", "from benchmark.base.worker import torch_private", "torch_private"),
        (packages_in_a_worker, "dumps.records", "import numpy", "numpy"),
        (private_names, "measure.worker.timer", "from torch.utils import _pytree", "_pytree"),
        (private_names, "measure.worker.timer", "torch._C.DispatchKey", "_C"),
        (private_names, "measure.worker.timer", "tensor._version", "_version"),
        (private_names, "measure.worker.timer", "getattr(target, '_schema', None)", "_schema"),
        (private_names, "measure.worker.timer", "importlib.import_module('torch._dynamo')", "_dynamo"),
    ],
)
def test_a_planted_violation_is_found(check, module, line, named):
    planted = sources() | {module: ast.parse(f"{ast.unparse(sources()[module])}\n{line}")}
    assert [found for found in check(planted) if module in found and named in found]
