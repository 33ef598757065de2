"""Removes waits for an accelerator whose values are only collected for later.

    total += loss.item() * n       becomes    total += loss.detach().double() * n
    losses.append(loss.item())     becomes    losses.append(loss.detach())
    scores.append(score.cpu())     becomes    scores.append(score)

To time that, `item` and `cpu` return the tensor when those lines call them. So the rest of the script really gets
tensors, and if it reads them in each step anyway, or cannot use them, that shows.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.base.vocabulary import SuggestionKind
from benchmark.commands.advise.messages import Idea, StepProposal
from benchmark.commands.advise.worker.steps import source
from benchmark.commands.advise.worker.steps.change import Change
from benchmark.commands.advise.worker.steps.observing import Observation, Read
from benchmark.commands.advise.worker.steps.source import Line, LineEdit
from benchmark.correctness.worker.expected import Expected
from benchmark.models.worker.training import wrapped
from benchmark.process.messages import Difference
from benchmark.process.worker.devices import device_for

_DEFERRED_METHODS = ("item", "cpu")
_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div


class _Deferral(NamedTuple):
    """One statement that can do without its wait."""

    edit: LineEdit
    collection: str  # the variable that then holds tensors
    widens: bool  # it computes with the value, which Python did in double precision
    reads: list[Read]


def changes(seen: Observation) -> Iterator[Change]:
    """Yield the change that defers all reads that can be. One wait that is left would undo most of the gain."""
    deferrals = {line: deferral for line, reads in seen.reads.items() if (deferral := _deferral(line, reads))}
    if deferrals:
        yield _DeferredReads(deferrals)


def notes(seen: Observation) -> Iterator[str]:
    """Yield a note on the waits for which no change is known."""
    lines = [f"{line.file}:{line.number}" for line, reads in seen.reads.items() if not _deferral(line, reads)]
    if lines:
        yield (
            f"The step waits for the device to read a tensor at {', '.join(lines)}. The value is used at once, so no"
            " change was tried there. If it is only logged, do that less often."
        )


def _deferral(line: Line, reads: list[Read]) -> _Deferral | None:
    """Return how to defer a line's reads, or None unless all of them are only added up or appended to a list."""
    if any(read.method not in _DEFERRED_METHODS or (read.method == "item" and read.tensor.dim()) for read in reads):
        return None
    statements = [node for node in source.statements_at(line) if _reads_in(node)]
    if len(statements) != 1:
        return None
    edited = copy.deepcopy(statements[0])
    match edited:
        case ast.AugAssign(collection, ast.Add() | ast.Sub(), value):
            computes = True
        case ast.Expr(ast.Call(ast.Attribute(collection, "append"), [value], [])):
            computes = isinstance(value, ast.BinOp)
        case _:
            return None
    calls = _reads_in(edited)
    if not set(calls) <= set(_terms(value)) or (computes and any(read.method != "item" for read in reads)):
        return None
    is_fractional = any(read.tensor.is_floating_point() for read in reads) or any(
        isinstance(node, ast.Div) for node in ast.walk(value)
    )
    widens = computes and is_fractional and device_for(str(reads[0].tensor.device)).has_float64
    edit = source.edit_of(line, statements[0], _WithoutReads(calls, widens).visit(edited))
    return _Deferral(edit, ast.unparse(collection), widens, reads)


def _reads_in(tree: ast.AST) -> list[ast.Call]:
    """Return the calls of `item` and `cpu`."""
    return [call for call in source.calls_in(tree, *_DEFERRED_METHODS) if isinstance(call.func, ast.Attribute)]


def _terms(expression: ast.expr) -> Iterator[ast.expr]:
    """Yield the operands of plain arithmetic, which works alike on numbers and on tensors."""
    if isinstance(expression, ast.BinOp) and isinstance(expression.op, _ARITHMETIC):
        yield from _terms(expression.left)
        yield from _terms(expression.right)
    else:
        yield expression


class _WithoutReads(ast.NodeTransformer):
    """Rewrites calls of `item` and `cpu` into the code for what `_deferred` does."""

    def __init__(self, calls: list[ast.Call], widens: bool) -> None:
        self._calls = calls
        self._widens = widens

    def visit_Call(self, node: Any) -> Any:
        if node not in self._calls:
            return self.generic_visit(node)
        if node.func.attr == "cpu":
            return node.func.value
        node.func.attr = "detach"
        return ast.Call(ast.Attribute(node, "double"), [], []) if self._widens else node


def _deferred(tensor: Tensor, method: str, widens: bool) -> Tensor:
    """Return what the edited line has in the place of a read."""
    if method == "cpu":
        return tensor
    return tensor.detach().double() if widens else tensor.detach()


class _DeferredReads(Change):
    """Keeps on the device the values that some lines only collect."""

    def __init__(self, deferrals: dict[Line, _Deferral]) -> None:
        self._deferrals = {(line.path, line.number): deferral for line, deferral in deferrals.items()}
        edits = list(dict.fromkeys(deferral.edit for deferral in deferrals.values()))
        names = " and ".join(dict.fromkeys(deferral.collection for deferral in deferrals.values()))
        caveat = f"the values in {names} stay on the device as tensors, so call .item() or .cpu() where they are used"
        self.proposal = StepProposal(
            "deferred reads",
            "reads",
            Idea((SuggestionKind.SYNCHRONISATION,), (caveat,)),
            "\n".join(edit.original for edit in edits),
            "\n".join(edit.python for edit in edits),
            tuple(edit.place for edit in edits),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for method in _DEFERRED_METHODS:
                stack.enter_context(wrapped(Tensor, method, partial(self._read, method)))
            yield

    def _read(self, method: str, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `item` or `cpu`, and return a tensor if one of the edited lines is the caller."""
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_back  # the one between is the wrapper's
        if deferral := self._deferrals.get((caller.f_code.co_filename, caller.f_lineno)):
            return _deferred(tensor, method, deferral.widens)
        return original(tensor, *args, **kwargs)

    def check(self) -> Difference:
        """Compare what was read during the step with its tensor now, which a later step may have overwritten."""
        reads = [read for deferral in self._deferrals.values() for read in deferral.reads]
        at_once = [torch.as_tensor(read.value, dtype=read.tensor.dtype).detach() for read in reads]
        return Expected(at_once).difference([read.tensor.cpu() for read in reads])
