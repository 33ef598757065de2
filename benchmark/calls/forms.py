"""The forms that a call can take in Python (function, method, operator...), and Python's operators."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class CallForm(Enum):
    """How a `Call` is written. Each comment shows the order of its `args`: a, b, c."""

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
    """One of Python's operators: how it is written, how it is parsed and what it does."""

    sign: str
    precedence: int  # a higher one binds more tightly
    syntax: type[ast.AST]
    function: Callable[..., Any]
    in_place: Callable[..., Any] | None = None  # the function of `a += b` and its like


# The precedences that need care when a call is written as text.
COMPARING = 1  # `a < b < c` is a chain, so a comparison inside another always needs parentheses
SIGNING = 8  # of -a, +a and ~a, and so of a negative number
RAISING = 9  # `**` groups from the right
ATOM = 10  # of a name, a literal or a call, which never needs parentheses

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
OPERATOR_NAMES = {python_operator.syntax: name for name, python_operator in OPERATORS.items()}
