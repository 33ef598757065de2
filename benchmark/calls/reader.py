"""A syntax tree as a `Call`. Whether its functions and members exist is for a worker to say."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from benchmark.base.dtypes import DTYPES, find_dtype
from benchmark.base.errors import UsageError, hint_for, unknown
from benchmark.calls import constants
from benchmark.calls.constants import NUMBERS, is_literal
from benchmark.calls.forms import OPERATOR_NAMES, CallForm
from benchmark.calls.refusals import IN_A_FILE, fix_for
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import (
    RUN_DTYPE,
    TORCH_CONSTANTS,
    Call,
    Index,
    Let,
    Named,
    Symbol,
    holds,
    symbol,
    value_text,
    walk,
)

MAX_LENGTH = 1_000_000
MAX_DEPTH = 60
_MAX_ITEMS = 10_000  # of a range
_MAX_NESTED_ITEMS = 100_000  # of a named list; lists of named lists grow exponentially
_SHORT = 200  # characters of a literal that is written in the place of its name
_T_KEYWORDS = [field.name for field in fields(T)]
_SIZE_NAME = re.compile(r"[b-df-pA-Z]\d?|.*(size|dim|len|batch|heads|channels|rows|cols).*")
_MODULE_CLASS = re.compile(r"(?:torch\.)?(nn\.[A-Z]\w*)")
_PARAMETER = ("nn.Parameter", "torch.nn.Parameter", "Parameter")


def _dotted(node: ast.expr) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


def _unpacked(node: ast.stmt) -> list[ast.stmt]:
    """`a, b = f(x)` as `a_b_all = f(x); a = a_b_all[0]; b = a_b_all[1]`."""
    match node:
        case ast.Assign([ast.Tuple(elts=targets)], value) if all(isinstance(one, ast.Name) for one in targets):
            whole = ast.Name("_".join([*map(ast.unparse, targets), "all"]))
            parts = (ast.Assign([one], ast.Subscript(whole, ast.Constant(n))) for n, one in enumerate(targets))
            return [ast.Assign([whole], value), *parts]
    return [node]


def _is_short(value: Any) -> bool:
    return is_literal(value) and len(value_text(value)) <= _SHORT


class Reader:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables, self._names = variables, dict(variables)
        self._depths: dict[str, int] = {}  # of what lets and statements have named, by the name in the canonical text
        self._item_counts: dict[str, int] = {}  # of the same, with all lists in them written out
        self._lets: list[Let] = []
        self._depth = self._deepest = self._size = 0
        self._in_let = False

    # Lets and statements

    def let(self, name: str, node: ast.expr) -> None:
        self._in_let = True
        if isinstance(let := self._assign(name, node, Let), Let):
            self._lets.append(let)
        self._in_let = False

    def lets_of(self, call: Call) -> tuple[Let, ...]:
        used = {node.name for node in walk(call) if isinstance(node, Let)}
        return tuple(let for let in self._lets if let.name in used)

    def statements(self, nodes: Sequence[ast.stmt]) -> Any:
        match nodes:
            case [ast.With(items=[ast.withitem(ast.Call(func=mode))], body=body)] if _dotted(mode) == "torch.no_grad":
                return self.statements(body)  # as forward runs anyway
        nodes = [*(part for node in nodes[:-1] for part in _unpacked(node)), *nodes[-1:]]
        found = [self._statement(node, is_last=node is nodes[-1]) for node in nodes]
        if not found or not isinstance(found[-1], Call | Named | list | tuple) or not holds(found[-1], Call):
            return None
        found, last = [one for one in found[:-1] if one is not None], found[-1]
        if isinstance(last, Named):  # an earlier statement's, after which the others could not be told from lets
            if not found or found[-1] is not last:
                raise UsageError(f"{last.name} alone times nothing; end with a call, such as {last.name}.sum()")
            last = found.pop().value
        if isinstance(last, Call) and not found:
            return last
        return Call("statements", (*found, last), form=CallForm.STATEMENTS)

    def _statement(self, node: ast.stmt, is_last: bool) -> Any:
        """None for one that leaves nothing to do."""
        match node:
            case ast.Expr(ast.Call(func=ast.Attribute(value=value, attr="backward"))) if is_last:
                if isinstance(forward := self.read(value), Let | T):
                    raise UsageError("backward is timed for you; write the forward call, such as (x * y).sum()")
                return forward
            case ast.Expr(value):
                return found if isinstance(found := self.read(value), Call) or is_last else self._bare(found)
            case ast.Assign([ast.Subscript(value=target, slice=key)], value):
                arguments = self._object(target), Index(self.read(key)), self.read(value)
                return Call("setitem", arguments, form=CallForm.ASSIGNMENT)
            case ast.Assign([ast.Name() | ast.Tuple()], value) if is_last:
                return self.read(value)
            case ast.Assign([ast.Name(id=name)], value):
                return self._assign(name, value, Named)
            case ast.AugAssign(ast.Subscript(value=target, slice=key), sign, value):
                arguments = self._object(target), Index(self.read(key)), self.read(value)
                return Call(f"{OPERATOR_NAMES[type(sign)]}_", arguments, form=CallForm.UPDATE)
            case ast.AugAssign(ast.Name() as target, sign, value):
                return Call(
                    f"{OPERATOR_NAMES[type(sign)]}_", (self._object(target), self.read(value)), form=CallForm.UPDATE
                )
        raise UsageError(fix_for(node))

    def _bare(self, value: Any) -> Any:
        if isinstance(value, Named):
            raise UsageError(f"write {value.name} = ... as a statement")
        return value if holds(value, Call) else None

    def _assign(self, name: str, node: ast.expr, kind: type[Named]) -> Named | None:
        """None for another name of what has one, and for a short literal."""
        if name in self._variables or name in (*NUMBERS, "T", "torch") or symbol(name):
            raise UsageError(f"the name {name!r} is taken; choose another, such as {name}_")
        self._deepest = 0
        value = self.read(node)
        if isinstance(value, Named) and value.name not in self._depths:
            raise UsageError(f"write {name} = ... without :=")
        if isinstance(value, Named) or _is_short(value):
            self._names[name] = value
            return None
        own = name
        while own in self._depths or getattr(self._names.get(own), "name", None) == own:  # x = x.t()
            own += "_"
        self._names[name], self._depths[own] = kind(own, value), self._deepest
        self._item_counts[own] = self._items_in(value)
        if self._item_counts[own] > _MAX_NESTED_ITEMS:
            raise UsageError(f"{name} holds over {_MAX_NESTED_ITEMS:,} items, counting those of the lists in it")
        return self._names[name]

    def _items_in(self, value: Any) -> int:
        if isinstance(value, Named):
            return self._item_counts.get(value.name, 1)
        return sum(map(self._items_in, value)) or 1 if isinstance(value, list | tuple) else 1

    # Expressions

    def read(self, node: ast.expr) -> Any:
        self._depth += 1
        self._count(levels=0, size=1)
        value = self._read(node)
        self._depth -= 1
        return value

    def _count(self, levels: int = 0, size: int = 0) -> None:
        self._deepest, self._size = max(self._deepest, self._depth + levels), self._size + size
        if self._deepest > MAX_DEPTH:
            raise UsageError(f"a call may nest at most {MAX_DEPTH} levels deep")
        if self._size > MAX_LENGTH:
            raise UsageError(f"written out, a call may have at most {MAX_LENGTH:,} characters")

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value) if not isinstance(value, bytes):
                return value
            case ast.List(elts=items):
                return self._items(items)
            case ast.Tuple(elts=items):
                return tuple(self._items(items))
            case ast.Set(elts=items):
                return Call("set", (self._items(items),))
            case ast.Name() | ast.Attribute() if name := self._free_name(node):
                return self._name(name)
            case ast.Attribute(value=value, attr=name):
                return Call(_member(name), (self._object(value),), form=CallForm.ATTRIBUTE)
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATOR_NAMES:
                return self._operation(sign, operand)
            case ast.BinOp(left, sign, right):
                return self._operation(sign, left, right)
            case ast.Compare(left, [test], [right]) if type(test) in OPERATOR_NAMES:
                return self._operation(test, left, right)
            case ast.NamedExpr(target=ast.Name(id=name), value=value):
                return self._bind(name, self.read(value))
            case ast.Subscript(ast.Name(id="s"), key) if not self._is_assigned("s"):
                return Index(self.read(key))
            case ast.Subscript(value, key):
                return self._subscript(self.read(value), self.read(key))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and self.read(end) for end in (lower, upper, step)))
            case ast.ListComp() | ast.GeneratorExp():
                return list(self._unrolled(node))
            case ast.Call():
                return self._call(node)
        raise UsageError(fix_for(node))

    def _is_assigned(self, name: str) -> bool:
        return getattr(self._names.get(name), "name", None) in self._depths

    def _free_name(self, node: ast.expr) -> str | None:
        """A name with or without dots, unless it is a member of something that the call has named."""
        name = _dotted(node)
        first, dot, _ = (name or "").partition(".")
        return None if dot and isinstance(self._names.get(first), Named | Call) else name

    def _name(self, name: str) -> Any:
        if name in self._names:
            value = self._names[name]
            if isinstance(value, Named):
                self._count(levels=self._depths.get(value.name, 0))
            else:
                self._count(size=len(value_text(value)))
            return value
        if (value := NUMBERS.get(name, symbol(name))) is not None:
            return value
        if match := _MODULE_CLASS.fullmatch(name):
            return Symbol(match[1])
        if name.startswith(("np.", "numpy.")) and (dtype := find_dtype(name.partition(".")[2].removesuffix("_"))):
            return dtype.name
        if near := hint_for(name, [*self._names, *(dtype.short for dtype in DTYPES), *TORCH_CONSTANTS, *NUMBERS]):
            near = f", or{near[1:]}" if len(name) > 2 else ""
        fix = f"write {name}(...) to call it" if "." in name else f"give it with --let '{name}=T([1024, 1024])'"
        if _SIZE_NAME.fullmatch(name):
            fix = f"give a size with --sweep {name}=64,1024, or a tensor with --let '{name}=T([1024, 1024])'"
        raise UsageError(f"unknown name {name!r}; {fix}{near}")

    def _object(self, node: ast.expr) -> Any:
        if not isinstance(value := self.read(node), T | Call | Named):
            raise UsageError(f"only tensors and modules have members; write tensor({value_text(value)[:40]})")
        return value

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return [
            item
            for node in nodes
            for item in (self._list(node) if isinstance(node, ast.Starred) else [self.read(node)])
        ]

    def _list(self, owner: ast.Starred | ast.ListComp | ast.GeneratorExp) -> Sequence[Any]:
        """The items that `owner` goes through."""
        node = owner.value if isinstance(owner, ast.Starred) else owner.generators[0].iter
        value = self._range(node) if self._is_range(node) else self.read(node)
        if isinstance(value, Let) and isinstance(value.value, list | tuple):
            self._count(size=len(value.value))
            return [Call("getitem", (value, Index(n)), form=CallForm.SUBSCRIPT) for n in range(len(value.value))]
        if not isinstance(value, list | tuple):
            raise UsageError(fix_for(owner))
        return value

    def _is_range(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and _dotted(node.func) == "range"

    def _range(self, node: Any) -> list[int]:
        numbers = constants.apply(range, self._items(node.args))[: _MAX_ITEMS + 1]
        if len(numbers) > _MAX_ITEMS:
            raise UsageError(f"a range may have at most {_MAX_ITEMS:,} items; for a tensor, write arange(...)")
        self._count(size=len(numbers))
        return list(numbers)

    def _unrolled(self, node: ast.ListComp | ast.GeneratorExp) -> Iterator[Any]:
        match node.generators:
            case [ast.comprehension(ast.Name(id=name), ifs=[])]:
                outer = {name: self._names[name]} if name in self._names else {}
                for item in self._list(node):
                    is_part = (
                        isinstance(item, Call) and item.form is CallForm.SUBSCRIPT and isinstance(item.args[0], Let)
                    )
                    if not (isinstance(item, Named) or is_part or _is_short(item)):
                        raise UsageError("name the list with --let, as in --let 'xs=[T([64]), T([128])]'")
                    self._names[name] = item
                    yield (found := self.read(node.elt))
                    self._count(size=len(value_text(found)) if not holds(found, Named) else 1)
                self._names.pop(name, None)
                self._names |= outer
                return
        raise UsageError(fix_for(node))

    def _operation(self, sign: ast.AST, *nodes: ast.expr) -> Any:
        name, operands = OPERATOR_NAMES[type(sign)], tuple(map(self.read, nodes))
        if not all(map(is_literal, operands)):
            return Call(name, operands, form=CallForm.OPERATOR)
        value = constants.operate(name, operands)
        self._count(size=len(value_text(value)) if isinstance(value, list | tuple) else 0)
        return value

    def _subscript(self, value: Any, key: Any) -> Any:
        if is_literal(value) and is_literal(key):
            return constants.apply(operator.getitem, (value, key))
        if not isinstance(value, T | Call | Named | list | tuple):
            raise UsageError("only tensors and lists take a subscript, as in T([8, 8])[:, 0]")
        return Call("getitem", (value, Index(key)), form=CallForm.SUBSCRIPT)

    def _bind(self, name: str, value: Any) -> Named:
        if name in self._names or name in self._depths or name in NUMBERS or symbol(name):
            raise UsageError(f"the name {name!r} is taken")
        if self._in_let:
            raise UsageError(f"give {name} a --let of its own, in the place of :=")
        if not isinstance(value, T | Call):
            raise UsageError(f"{name} := must be followed by T(...) or a call")
        self._names[name] = named = Named(name, value)
        return named

    def _call(self, node: ast.Call) -> Any:
        name = self._free_name(node.func)
        if name in ("list", "tuple") and len(node.args) == 1 and self._is_range(node.args[0]):
            return constants.FUNCTIONS[name](self._range(node.args[0]))
        method = node.func if name is None and isinstance(node.func, ast.Attribute) else None
        is_function = name is not None and not self._is_assigned(name)
        args = [] if is_function else [self._object(method.value if method else node.func)]
        args += self._items(node.args)
        if not all(item.arg for item in node.keywords):
            raise UsageError(fix_for(ast.Dict([], [])))
        kwargs = {str(item.arg): self.read(item.value) for item in node.keywords}
        if len(kwargs) < len(node.keywords):
            raise UsageError(f"{name or 'a call'} has a keyword argument twice")
        if name is not None and is_function:
            return _function(name, args, kwargs)
        if method is None:
            return Call("call", tuple(args), kwargs, CallForm.APPLICATION)
        if method.attr == "requires_grad_" and isinstance(args[0], T):
            return args[0]._with(grad=[*args[1:], *kwargs.values(), True][0])
        return Call(_member(method.attr), tuple(args), kwargs, CallForm.METHOD)


def _member(name: str) -> str:
    if name.startswith("__"):
        raise UsageError(f"{name} is one of Python's internals; write its operator, such as x[i] or x + y")
    if name == "backward":
        raise UsageError(f"backward is timed for you: end with the forward call, or {IN_A_FILE}")
    return name


def _function(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name.startswith("__"):
        _member(name)
    if name in ("device", "torch.device") and is_literal([*args, *kwargs.values()]):
        return ":".join(str(part) for part in (*args, *kwargs.values()))
    if name in ("get_default_dtype", "torch.get_default_dtype") and not args and not kwargs:
        return RUN_DTYPE
    if name in constants.FUNCTIONS and args and is_literal(args) and not kwargs:
        return constants.apply(constants.FUNCTIONS[name], args)
    if name in _PARAMETER and args and isinstance(args[0], T):
        return args[0]._with(grad=[*args[1:], *kwargs.values(), True][0])
    if name != "T":
        return Call(name, tuple(args), kwargs)
    kwargs = {"grad" if key == "requires_grad" else key: value for key, value in kwargs.items()}
    for key in kwargs.keys() - _T_KEYWORDS:
        raise unknown("keyword of T", key, _T_KEYWORDS)
    try:
        if not is_literal([*args, *kwargs.values()]):
            raise UsageError(
                "T takes numbers; for a shape that follows another tensor's, write rand_like(x) in a --let"
            )
        return T(*args, **kwargs)
    except TypeError:
        raise UsageError("write a tensor as T(shape, dtype, keyword=...), such as T([1024, 1024], f32)") from None
