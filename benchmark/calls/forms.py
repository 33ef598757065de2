"""The ways in which Python spells a call of torch's."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class CallForm(Enum):
    """With what a `Call` of that form holds as its `args`."""

    FUNCTION = auto()  # op(a, b)
    METHOD = auto()  # a.op(b)
    ATTRIBUTE = auto()  # a.op
    OPERATOR = auto()  # a + b, or -a
    SUBSCRIPT = auto()  # a[b]
    ASSIGNMENT = auto()  # a[b] = c
    UPDATE = auto()  # a += b, or a[b] += c
    APPLICATION = auto()  # a(b), where a is a module
    STATEMENTS = auto()  # a; b, or a list or tuple of calls alone


class PythonOperator(NamedTuple):
    sign: str
    binding: int  # a higher one binds more tightly
    syntax: type[ast.AST]
    function: Callable[..., Any]
    in_place: Callable[..., Any] | None = None


COMPARING, SIGNING, RAISING, ATOM = 1, 8, 9, 10

# By the name of torch's operator that does the work.
OPERATORS = {
    "eq": PythonOperator("==", COMPARING, ast.Eq, operator.eq),
    "ne": PythonOperator("!=", COMPARING, ast.NotEq, operator.ne),
    "lt": PythonOperator("<", COMPARING, ast.Lt, operator.lt),
    "le": PythonOperator("<=", COMPARING, ast.LtE, operator.le),
    "gt": PythonOperator(">", COMPARING, ast.Gt, operator.gt),
    "ge": PythonOperator(">=", COMPARING, ast.GtE, operator.ge),
    "bitwise_or": PythonOperator("|", 2, ast.BitOr, operator.or_, operator.ior),
    "bitwise_xor": PythonOperator("^", 3, ast.BitXor, operator.xor, operator.ixor),
    "bitwise_and": PythonOperator("&", 4, ast.BitAnd, operator.and_, operator.iand),
    "bitwise_left_shift": PythonOperator("<<", 5, ast.LShift, operator.lshift, operator.ilshift),
    "bitwise_right_shift": PythonOperator(">>", 5, ast.RShift, operator.rshift, operator.irshift),
    "add": PythonOperator("+", 6, ast.Add, operator.add, operator.iadd),
    "sub": PythonOperator("-", 6, ast.Sub, operator.sub, operator.isub),
    "mul": PythonOperator("*", 7, ast.Mult, operator.mul, operator.imul),
    "div": PythonOperator("/", 7, ast.Div, operator.truediv, operator.itruediv),
    "floor_divide": PythonOperator("//", 7, ast.FloorDiv, operator.floordiv, operator.ifloordiv),
    "remainder": PythonOperator("%", 7, ast.Mod, operator.mod, operator.imod),
    "matmul": PythonOperator("@", 7, ast.MatMult, operator.matmul, operator.imatmul),
    "neg": PythonOperator("-", SIGNING, ast.USub, operator.neg),
    "positive": PythonOperator("+", SIGNING, ast.UAdd, operator.pos),
    "bitwise_not": PythonOperator("~", SIGNING, ast.Invert, operator.invert),
    "pow": PythonOperator("**", RAISING, ast.Pow, operator.pow, operator.ipow),
}
OPERATOR_NAMES = {one.syntax: name for name, one in OPERATORS.items()}
