"""Turns Python's syntax tree into a `Call`.

Whatever needs no tensor is worked out here: names of sweeps become their values, arithmetic on numbers is done, and
comprehensions are written out. So `cat([x[i] for i in range(2)])` becomes `cat([x[0], x[1]])`. Whether the functions
and members exist is for a worker to say, since that needs torch.
"""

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
    PYTHON_PREFIX,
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

MAX_LENGTH = 1_000_000  # characters of a call, also once its lists are written out
MAX_DEPTH = 60  # levels of nesting, which keeps every walk over a call within Python's recursion limit
_MAX_ITEMS = 10_000  # of a range
_MAX_NESTED_ITEMS = 100_000  # of a named list; lists of named lists grow exponentially
_MAX_INLINED_LENGTH = 200  # characters of a literal that is written in the place of its name
_T_KEYWORDS = [field.name for field in fields(T)]
# An unknown name like these is more likely a size than a tensor, which changes the advice.
_SIZE_NAME = re.compile(r"[b-df-pA-Z]\d?|.*(size|dim|len|batch|heads|channels|rows|cols).*")
_MODULE_CLASS = re.compile(r"(?:torch\.)?(nn\.[A-Z]\w*)")
# The prefixes of functions that come from a library, and not from a file of --load.
_LIBRARIES = "aten torch Tensor nn F linalg fft special sparse masked signal nested distributions np numpy math".split()  # noqa: SIM905
_PARAMETER = ("nn.Parameter", "torch.nn.Parameter", "Parameter")


def _dotted_name(node: ast.expr) -> str | None:
    """Return `a.b.c` as text, or None if the expression is more than names and dots."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


def _split_unpacking(node: ast.stmt) -> list[ast.stmt]:
    """Rewrite `a, b = f(x)` as `a_b_all = f(x); a = a_b_all[0]; b = a_b_all[1]`, and keep any other statement."""
    match node:
        case ast.Assign([ast.Tuple(elts=targets)], value) if all(isinstance(target, ast.Name) for target in targets):
            whole = ast.Name("_".join([*map(ast.unparse, targets), "all"]))
            statements: list[ast.stmt] = [ast.Assign([whole], value)]
            for position, target in enumerate(targets):
                statements.append(ast.Assign([target], ast.Subscript(whole, ast.Constant(position))))
            return statements
    return [node]


def _is_short_literal(value: Any) -> bool:
    """Return whether the value is a literal that is short enough to be written in the place of its name."""
    return is_literal(value) and len(value_text(value)) <= _MAX_INLINED_LENGTH


class Reader:
    """Reads one call: first its lets, then its statements. `variables` gives values to the names of a sweep."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._names = dict(variables)  # what each name stands for at this point of the text
        self._depths: dict[str, int] = {}  # of what lets and statements have named, by the name in the canonical text
        self._item_counts: dict[str, int] = {}  # of the same, with all lists in them written out
        self._lets: list[Let] = []
        self._depth = 0  # of the expression that is being read
        self._deepest = 0  # since the latest assignment began
        self._size = 0  # of all that has been read, with names and lists written out
        self._in_let = False
        self._called_files: set[str] = set()  # the prefixes of the user's functions that have been called so far

    # Lets and statements

    def let(self, name: str, node: ast.expr) -> None:
        """Read a let, so that what is read later can use its name."""
        self._in_let = True
        if isinstance(let := self._assign(name, node, Let), Let):
            self._lets.append(let)
        self._in_let = False

    def lets_of(self, call: Call) -> tuple[Let, ...]:
        """Return the lets that the call uses, in the order in which they were read."""
        used = {node.name for node in walk(call) if isinstance(node, Let)}
        return tuple(let for let in self._lets if let.name in used)

    def statements(self, nodes: Sequence[ast.stmt]) -> Any:
        """Read the timed statements as one `Call`. Return None if the last of them calls nothing."""
        match nodes:
            case [ast.With(items=[ast.withitem(ast.Call(func=mode))], body=body)] if (
                _dotted_name(mode) == "torch.no_grad"
            ):
                return self.statements(body)  # as forward runs anyway
        nodes = [*(part for node in nodes[:-1] for part in _split_unpacking(node)), *nodes[-1:]]
        values = [self._read_statement(node, is_last=node is nodes[-1]) for node in nodes]
        last = values.pop() if values else None
        if not isinstance(last, Call | Named | list | tuple) or not holds(last, Call):
            return None
        earlier = [value for value in values if value is not None]
        if isinstance(last, Named):
            # Only the statement just before may have named it: any after that one could not be told from lets.
            if not earlier or earlier[-1] is not last:
                raise UsageError(f"{last.name} alone times nothing; end with a call, such as {last.name}.sum()")
            last = earlier.pop().value
        if isinstance(last, Call) and not earlier:
            return last
        return Call("statements", (*earlier, last), form=CallForm.STATEMENTS)

    def _read_statement(self, node: ast.stmt, is_last: bool) -> Any:
        """Read one statement. Return None if it leaves nothing to do."""
        match node:
            case ast.Expr(ast.Call(func=ast.Attribute(value=value, attr="backward"))) if is_last:
                if isinstance(forward := self.read(value), Let | T):
                    raise UsageError("backward is timed for you; write the forward call, such as (x * y).sum()")
                return forward
            case ast.Expr(value):
                expression = self.read(value)
                if is_last or isinstance(expression, Call):
                    return expression
                return self._unless_idle(expression)
            case ast.Assign([ast.Subscript(value=target, slice=key)], value):
                arguments = self._read_object(target), Index(self.read(key)), self.read(value)
                return Call("setitem", arguments, form=CallForm.ASSIGNMENT)
            case ast.Assign([ast.Name() | ast.Tuple()], value) if is_last:
                return self.read(value)
            case ast.Assign([ast.Name(id=name)], value):
                return self._assign(name, value, Named)
            case ast.AugAssign(ast.Subscript(value=target, slice=key), sign, value):
                arguments = self._read_object(target), Index(self.read(key)), self.read(value)
                return Call(f"{OPERATOR_NAMES[type(sign)]}_", arguments, form=CallForm.UPDATE)
            case ast.AugAssign(ast.Name() as target, sign, value):
                return Call(
                    f"{OPERATOR_NAMES[type(sign)]}_",
                    (self._read_object(target), self.read(value)),
                    form=CallForm.UPDATE,
                )
        raise UsageError(fix_for(node))

    def _unless_idle(self, value: Any) -> Any:
        """Return the value of an expression that stands as a statement, or None if it calls nothing."""
        if isinstance(value, Named):
            raise UsageError(f"write {value.name} = ... as a statement")
        return value if holds(value, Call) else None

    def _assign(self, name: str, node: ast.expr, kind: type[Named]) -> Named | None:
        """Read `name = node`, and return it as a `kind`.

        Return None if there is nothing to make: the value is a short literal, or already has a name.
        """
        if name in self._variables or name in (*NUMBERS, "T", "torch") or symbol(name):
            raise UsageError(f"the name {name!r} is taken; choose another, such as {name}_")
        self._deepest = 0
        value = self.read(node)
        if isinstance(value, Named) and value.name not in self._depths:
            raise UsageError(f"write {name} = ... without :=")
        if isinstance(value, Named) or _is_short_literal(value):
            self._names[name] = value
            return None
        unique = name
        while unique in self._depths or getattr(self._names.get(unique), "name", None) == unique:
            unique += "_"  # in `x = x.t()`, the second x becomes x_
        self._names[name] = kind(unique, value)
        self._depths[unique] = self._deepest
        self._item_counts[unique] = self._count_items(value)
        if self._item_counts[unique] > _MAX_NESTED_ITEMS:
            raise UsageError(f"{name} holds over {_MAX_NESTED_ITEMS:,} items, counting those of the lists in it")
        return self._names[name]

    def _count_items(self, value: Any) -> int:
        """Return how many items a value has once the lists in it, named or not, are written out."""
        if isinstance(value, Named):
            return self._item_counts.get(value.name, 1)
        if isinstance(value, list | tuple):
            return max(sum(map(self._count_items, value)), 1)
        return 1

    # Expressions

    def read(self, node: ast.expr) -> Any:
        """Return an expression as a node of a call."""
        self._depth += 1
        self._check_limits(levels=0, size=1)
        value = self._read_expression(node)
        self._depth -= 1
        return value

    def _check_limits(self, levels: int = 0, size: int = 0) -> None:
        """Count `levels` of nesting below the current one and `size` more characters, and refuse too many."""
        self._deepest = max(self._deepest, self._depth + levels)
        self._size += size
        if self._deepest > MAX_DEPTH:
            raise UsageError(f"a call may nest at most {MAX_DEPTH} levels deep")
        if self._size > MAX_LENGTH:
            raise UsageError(f"written out, a call may have at most {MAX_LENGTH:,} characters")

    def _read_expression(self, node: ast.expr) -> Any:
        """Read an expression by its kind of syntax. Only `read` calls this, to keep count of the depth."""
        match node:
            case ast.Constant(value=value) if not isinstance(value, bytes):
                return value
            case ast.List(elts=items):
                return self._read_items(items)
            case ast.Tuple(elts=items):
                return tuple(self._read_items(items))
            case ast.Set(elts=items):
                return Call("set", (self._read_items(items),))
            case ast.Name() | ast.Attribute() if name := self._free_name(node):
                return self._look_up(name)
            case ast.Attribute(value=value, attr=name):
                return Call(_checked_member(name), (self._read_object(value),), form=CallForm.ATTRIBUTE)
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATOR_NAMES:
                return self._read_operation(sign, operand)
            case ast.BinOp(left, sign, right):
                return self._read_operation(sign, left, right)
            case ast.Compare(left, [test], [right]) if type(test) in OPERATOR_NAMES:
                return self._read_operation(test, left, right)
            case ast.NamedExpr(target=ast.Name(id=name), value=value):
                return self._bind(name, self.read(value))
            case ast.Subscript(ast.Name(id="s"), key) if not self._is_assigned("s"):
                return Index(self.read(key))
            case ast.Subscript(value, key):
                return self._subscript(self.read(value), self.read(key))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and self.read(end) for end in (lower, upper, step)))
            case ast.ListComp() | ast.GeneratorExp():
                return list(self._unroll(node))
            case ast.Call():
                return self._read_call(node)
        raise UsageError(fix_for(node))

    def _is_assigned(self, name: str) -> bool:
        """Return whether a let or a statement has defined the name."""
        return getattr(self._names.get(name), "name", None) in self._depths

    def _free_name(self, node: ast.expr) -> str | None:
        """Return a name with or without dots, or None if it is a member of something that the call has named."""
        name = _dotted_name(node)
        first, dot, _ = (name or "").partition(".")
        return None if dot and isinstance(self._names.get(first), Named | Call) else name

    def _look_up(self, name: str) -> Any:
        """Return what a name stands for: a variable, a named value, a number or a constant of torch."""
        if name in self._names:
            value = self._names[name]
            if isinstance(value, Named):
                self._check_limits(levels=self._depths.get(value.name, 0))
            else:
                self._check_limits(size=len(value_text(value)))
            return value
        if (value := NUMBERS.get(name, symbol(name))) is not None:
            return value
        if match := _MODULE_CLASS.fullmatch(name):
            return Symbol(match[1])
        if name.startswith(("np.", "numpy.")) and (dtype := find_dtype(name.partition(".")[2].removesuffix("_"))):
            return dtype.name
        prefix, _, variable = name.rpartition(".")
        if prefix in self._called_files and not variable.startswith("_"):  # as in train.step(train.x)
            return Symbol(name)
        raise self._unknown_name(name)

    def _unknown_name(self, name: str) -> UsageError:
        """Return the error for a name that stands for nothing, with the likeliest fix."""
        if _SIZE_NAME.fullmatch(name):
            fix = f"give a size with --sweep {name}=64,1024, or a tensor with --let '{name}=T([1024, 1024])'"
        elif "." in name:
            fix = f"write {name}(...) to call it"
        else:
            fix = f"give it with --let '{name}=T([1024, 1024])'"
        hint = hint_for(name, [*self._names, *(dtype.short for dtype in DTYPES), *TORCH_CONSTANTS, *NUMBERS])
        if hint and len(name) > 2:  # a shorter name resembles too many others
            fix += f", or{hint.removeprefix(';')}"
        return UsageError(f"unknown name {name!r}; {fix}")

    def _read_object(self, node: ast.expr) -> Any:
        """Read an expression whose member or item is used, and refuse a literal."""
        if not isinstance(value := self.read(node), T | Call | Named):
            raise UsageError(f"only tensors and modules have members; write tensor({value_text(value)[:40]})")
        return value

    def _read_items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        """Read the items of a list or the positional arguments of a call, and unpack those with a `*`."""
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self._read_iterable(node)
            else:
                items.append(self.read(node))
        return items

    def _read_iterable(self, owner: ast.Starred | ast.ListComp | ast.GeneratorExp) -> Sequence[Any]:
        """Return the items that a `*` unpacks or a comprehension goes through."""
        node = owner.value if isinstance(owner, ast.Starred) else owner.generators[0].iter
        value = self._read_range(node) if self._is_range(node) else self.read(node)
        if isinstance(value, Let) and isinstance(value.value, list | tuple):
            self._check_limits(size=len(value.value))
            return [Call("getitem", (value, Index(n)), form=CallForm.SUBSCRIPT) for n in range(len(value.value))]
        if not isinstance(value, list | tuple):
            raise UsageError(fix_for(owner))
        return value

    def _is_range(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and _dotted_name(node.func) == "range"

    def _read_range(self, node: Any) -> list[int]:
        """Return the numbers of `range(...)`."""
        numbers = constants.apply(range, self._read_items(node.args))[: _MAX_ITEMS + 1]
        if len(numbers) > _MAX_ITEMS:
            raise UsageError(f"a range may have at most {_MAX_ITEMS:,} items; for a tensor, write arange(...)")
        self._check_limits(size=len(numbers))
        return list(numbers)

    def _unroll(self, node: ast.ListComp | ast.GeneratorExp) -> Iterator[Any]:
        """Yield each element of a comprehension, which must have one plain variable and no `if`."""
        match node.generators:
            case [ast.comprehension(ast.Name(id=name), ifs=[])]:
                was_defined = name in self._names
                shadowed = self._names.get(name)
                for item in self._read_iterable(node):
                    is_item_of_let = (
                        isinstance(item, Call) and item.form is CallForm.SUBSCRIPT and isinstance(item.args[0], Let)
                    )
                    if not (isinstance(item, Named) or is_item_of_let or _is_short_literal(item)):
                        raise UsageError("name the list with --let, as in --let 'xs=[T([64]), T([128])]'")
                    self._names[name] = item
                    element = self.read(node.elt)
                    yield element
                    self._check_limits(size=1 if holds(element, Named) else len(value_text(element)))
                self._names.pop(name, None)
                if was_defined:
                    self._names[name] = shadowed
                return
        raise UsageError(fix_for(node))

    def _read_operation(self, sign: ast.AST, *nodes: ast.expr) -> Any:
        """Read `-a`, `a + b` or `a < b`. On literals it is worked out at once."""
        name = OPERATOR_NAMES[type(sign)]
        operands = tuple(map(self.read, nodes))
        if not all(map(is_literal, operands)):
            return Call(name, operands, form=CallForm.OPERATOR)
        value = constants.operate(name, operands)
        if isinstance(value, list | tuple):
            self._check_limits(size=len(value_text(value)))
        return value

    def _subscript(self, value: Any, key: Any) -> Any:
        """Return `value[key]`, which on literals is worked out at once."""
        if is_literal(value) and is_literal(key):
            return constants.apply(operator.getitem, (value, key))
        if not isinstance(value, T | Call | Named | list | tuple):
            raise UsageError("only tensors and lists take a subscript, as in T([8, 8])[:, 0]")
        return Call("getitem", (value, Index(key)), form=CallForm.SUBSCRIPT)

    def _bind(self, name: str, value: Any) -> Named:
        """Define a name by `name := value`."""
        if name in self._names or name in self._depths or name in NUMBERS or symbol(name):
            raise UsageError(f"the name {name!r} is taken; choose another, such as {name}_")
        if self._in_let:
            raise UsageError(f"give {name} a --let of its own, in the place of :=")
        if not isinstance(value, T | Call):
            raise UsageError(f"{name} := must be followed by T(...) or a call")
        self._names[name] = named = Named(name, value)
        return named

    def _read_call(self, node: ast.Call) -> Any:
        """Read a call of a function, of a method or of a module."""
        name = self._free_name(node.func)
        if name in ("list", "tuple") and len(node.args) == 1 and self._is_range(node.args[0]):
            return constants.FUNCTIONS[name](self._read_range(node.args[0]))
        if name is not None and not self._is_assigned(name):
            if "." in name and name.partition(".")[0] not in _LIBRARIES:
                self._called_files.add(name.rpartition(".")[0])
            return _function_call(name, self._read_items(node.args), self._read_keywords(node, name))
        method = node.func if name is None and isinstance(node.func, ast.Attribute) else None
        target = self._read_object(method.value if method else node.func)
        args = self._read_items(node.args)
        kwargs = self._read_keywords(node, name or "a call")
        if method is None:
            return Call("call", (target, *args), kwargs, CallForm.APPLICATION)
        if method.attr == "requires_grad_" and isinstance(target, T):
            return _with_grad(target, args, kwargs)
        return Call(_checked_member(method.attr), (target, *args), kwargs, CallForm.METHOD)

    def _read_keywords(self, node: ast.Call, callee: str) -> dict[str, Any]:
        """Read the keyword arguments of a call. `callee` names it in an error."""
        if not all(item.arg for item in node.keywords):  # it has a `**`
            raise UsageError(fix_for(ast.Dict([], [])))
        kwargs = {str(item.arg): self.read(item.value) for item in node.keywords}
        if len(kwargs) < len(node.keywords):
            raise UsageError(f"{callee} has a keyword argument twice")
        return kwargs


def _with_grad(spec: T, args: Sequence[Any], kwargs: Mapping[str, Any]) -> T:
    """Apply `.requires_grad_(...)` or `Parameter(spec, ...)`, whose one optional argument defaults to true."""
    given = [*args, *kwargs.values()]
    return spec._with(grad=given[0] if given else True)


def _checked_member(name: str) -> str:
    """Return the name of a method or attribute, unless it is one that no call may use."""
    if name.startswith("__"):
        raise UsageError(f"{name} is one of Python's internals; write its operator, such as x[i] or x + y")
    if name == "backward":
        raise UsageError(f"backward is timed for you: end with the forward call, or {IN_A_FILE}")
    return name


def _function_call(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return `name(*args, **kwargs)` as a `Call`, or as its value if that is known without running torch."""
    if name.startswith("__"):
        _checked_member(name)
    if name in ("device", "torch.device") and is_literal([*args, *kwargs.values()]):
        return ":".join(str(part) for part in (*args, *kwargs.values()))
    if name in ("get_default_dtype", "torch.get_default_dtype") and not args and not kwargs:
        return RUN_DTYPE
    if name in constants.FUNCTIONS and args and is_literal(args) and not kwargs:
        return constants.apply(constants.FUNCTIONS[name], args)
    if name in constants.FUNCTIONS and args and constants.are_numbers(args) and not kwargs:
        return Call(PYTHON_PREFIX + name, tuple(args))
    if name in _PARAMETER and args and isinstance(args[0], T):
        return _with_grad(args[0], args[1:], kwargs)
    if name == "T":
        return _tensor_spec(args, kwargs)
    return Call(name, tuple(args), kwargs)


def _tensor_spec(args: list[Any], kwargs: dict[str, Any]) -> T:
    """Return the `T` that has these arguments."""
    kwargs = {"grad" if key == "requires_grad" else key: value for key, value in kwargs.items()}
    for key in kwargs:
        if key not in _T_KEYWORDS:
            raise unknown("keyword of T", key, _T_KEYWORDS)
    try:
        if not is_literal([*args, *kwargs.values()]):
            raise UsageError(
                "T takes numbers; for a shape that follows another tensor's, write rand_like(x) in a --let"
            )
        return T(*args, **kwargs)
    except TypeError:
        raise UsageError("write a tensor as T(shape, dtype, keyword=...), such as T([1024, 1024], f32)") from None
