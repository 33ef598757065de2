"""Completes the names that a text table cut short, where only one row and pass can be meant.

For example, `ConvolutionBackw...` can only be a node of convolution. An operator is completed from the installed
torch's names, without those that other lines of the table have.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from dataclasses import replace

from benchmark.dumps.roles import ACCUMULATE_GRAD
from benchmark.dumps.signatures import declarations
from benchmark.dumps.text_table import Line
from benchmark.rules import aliases

CUT = "..."

_BEGUN_BACKWARD = re.compile(r"(\w+?)Bac(?:k|kw|kwa|kwar|kward\d*)?")
_BEGUN_GRADIENT = re.compile(r"(aten::\w+?)_bac(?:k|kw|kwa|kwar|kward)?")
# A node's time outside itself is this close to that of the one operator that it calls.
_SAME_TIME = 0.01


def completed(lines: list[Line]) -> list[Line]:
    """Return the lines with their cut names completed. The names that stay in doubt keep their dots."""
    lines = [replace(line, name=_complete_node(line.name)) for line in lines]
    whole = {line.name for line in lines if not line.name.endswith(CUT)}
    nodes = [line for line in lines if aliases.is_node(line.name) and not line.name.startswith(aliases.ENGINE_PREFIX)]
    names = [line.name for line in lines]
    cut = [place for place, name in enumerate(names) if name.endswith(CUT)]
    # Unless names repeat, as they do by shape or stack, a line is not what another has turned out to be.
    is_plain = len(whole) + len(cut) == len(lines) and not any(line.shapes for line in lines)
    for _ in range(2):  # what one line turns out to be may leave another no choice
        taken = {name for name in names if not name.endswith(CUT)} if is_plain else whole
        for place in cut:
            if names[place].endswith(CUT) and names[place].startswith("aten::"):
                names[place] = _complete_operator(lines[place], taken, nodes)
    for place in cut:
        if names[place].startswith(aliases.ENGINE_PREFIX):
            names[place] = _complete_engine_span(lines[place], nodes)
    return [replace(line, name=name) for line, name in zip(lines, names, strict=True)]


def _complete_node(name: str) -> str:
    """Return the whole name of a backward node that is cut short, and any other name as it is."""
    if name.startswith("torch::autograd::A") and ACCUMULATE_GRAD.startswith(name.removesuffix(CUT)):
        return ACCUMULATE_GRAD
    begun = name.endswith(CUT) and _BEGUN_BACKWARD.fullmatch(name.removesuffix(CUT))
    if not begun:
        return name
    return begun[0] if begun[0][-1].isdigit() else f"{begun[1]}Backward0"


def _complete_engine_span(line: Line, nodes: list[Line]) -> str:
    """Return the whole name of the engine's span around a node. It ran as often as that node did."""
    begun = line.name.removeprefix(aliases.ENGINE_PREFIX).removesuffix(CUT)
    calls = Counter[str]()
    for node in nodes:
        if node.name.startswith(begun):
            calls[node.name] += node.calls or 0
    if not calls:
        return aliases.ENGINE_PREFIX + _complete_node(begun + CUT)
    fits = [name for name, count in calls.items() if count == (line.calls or 0)]
    return aliases.ENGINE_PREFIX + fits[0] if len(fits) == 1 else line.name


def _complete_operator(line: Line, taken: set[str], nodes: list[Line]) -> str:
    """Return the whole name of an aten operator, or its cut name if it could mean several.

    `taken` are the names of other lines. Among gradients, one whose time fits a node of `nodes` is preferred.
    """
    begun = line.name.removesuffix(CUT)
    if gradient := _BEGUN_GRADIENT.fullmatch(begun):
        return f"{gradient[1]}_backward"
    fits = [name for name in _aten_names() if name.startswith(begun) and name not in taken]
    gradients = [name for name in fits if aliases.backward_of(name)]
    called = [name for name in gradients if any(_fills_node(node, line, name) for node in nodes)]
    known_gradients = {_meaning(name) for name in taken if name.startswith(begun) and aliases.backward_of(name)}
    fits = [name for name in fits if _meaning(name) not in known_gradients]
    for names in (fits, called):
        if len({*map(_meaning, names)}) == 1:
            return names[0]
    return line.name


def _meaning(name: str) -> tuple[str, bool]:
    """Return the row that an aten name belongs to: its operator, and whether it is the backward pass."""
    op = aliases.backward_of(name)
    return op or aliases.operator_of(name), op is not None


def _fills_node(node: Line, line: Line, name: str) -> bool:
    """Return whether the line, if it is the gradient `name`, is just what ran inside the node."""
    if node.cpu is None or node.self_cpu is None or not line.cpu or node.calls != line.calls:
        return False
    is_its_node = aliases.forward_of(node.name) == aliases.backward_of(name)
    return is_its_node and math.isclose(node.cpu - node.self_cpu, line.cpu, rel_tol=_SAME_TIME)


@functools.cache
def _aten_names() -> list[str]:
    """Return the installed torch's aten names, and the gradients that libraries' operators had in older versions."""
    inner = [name for names in aliases.entries("aten").values() for name in names]
    names = {*inner, *(f"{name.removesuffix('_forward')}_backward" for name in inner)}
    names.update(declarations())
    return [f"aten::{name}" for name in sorted(names)]
