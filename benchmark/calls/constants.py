"""Constant folding: arithmetic on numbers and lists is done while a call is read, so it is never timed.

`T([2 * 64] * 2)` becomes `T([128, 128])`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.calls.forms import OPERATORS, CallForm
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import PYTHON_PREFIX, Call, Named, Symbol, children, holds, value_text

# These keep a short text such as `9 ** 9 ** 9` from taking minutes or all memory.
_MAX_EXPONENT = 64  # of `**`, and of the shift in `<<`
_MAX_BITS = 128  # of an integer
_MAX_LIST_TEXT = 100_000  # characters of a list that `*` or `+` makes

_NOT_FINITE = {"inf": math.inf, "nan": math.nan, "math.inf": math.inf, "math.nan": math.nan}
# The names that stand for numbers.
NUMBERS = _NOT_FINITE | {f"{home}.{name}": getattr(math, name) for home in ("math", "torch") for name in ("pi", "e")}
NUMBERS |= {f"torch.{name}": value for name, value in _NOT_FINITE.items()}
# Python's functions of numbers. On literals they are evaluated while reading, and on a tensor's sizes as the call runs.
# With a tensor itself, `float`, `int`, `min` and `max` are torch's.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("sqrt", "log", "log2", "log10", "exp", "ceil", "floor")},
    **{function.__name__: function for function in (float, int, min, max, len, list, tuple)},
    "torch.Size": list,
}
# The members and functions that tell of a tensor's size, whatever its values are.
SIZE_QUERIES = {"shape", "size", "numel", "nelement", "dim", "ndim", "stride", "element_size", "len"}


def is_literal(value: Any) -> bool:
    """Return whether the value is known without running anything: it holds no tensor, call or named value."""
    return not holds(value, T | Call | Named)


def are_numbers(values: Sequence[Any]) -> bool:
    """Return whether the values are sure to be Python's numbers or lists of them, as `0.1 * x.numel()` is."""
    unchecked, seen = list(values), set()
    while unchecked:
        match node := unchecked.pop():
            case Named(name=name) if name in seen:
                continue
            case Named(name=name):
                seen.add(name)
            case Call(op=name) if name in SIZE_QUERIES or name == "item" or name.startswith(PYTHON_PREFIX):
                continue
            case Call(form=CallForm.OPERATOR | CallForm.SUBSCRIPT):
                pass
            case Call() | T() | Symbol():
                return False
        unchecked += children(node)
    return True


def operate(name: str, operands: Sequence[Any]) -> Any:
    """Return the result of the operator `OPERATORS[name]` on literal operands."""
    lists = [operand for operand in operands if isinstance(operand, list | tuple)]
    numbers = [operand for operand in operands if isinstance(operand, int | float | complex)]
    if len(lists) + len(numbers) < len(operands) or (lists and name not in ("add", "mul")):
        raise UsageError(f"{OPERATORS[name].sign} takes tensors and numbers, as in T([4]) + 1")
    if name in ("pow", "bitwise_left_shift") and abs(operands[1]) > _MAX_EXPONENT:
        raise UsageError(f"an exponent may be at most {_MAX_EXPONENT}")
    if lists and len(value_text(lists)) * abs(math.prod(numbers)) > _MAX_LIST_TEXT:
        raise UsageError("a list is too long; make a tensor with T(...) or arange(...)")
    return apply(OPERATORS[name].function, operands)


def apply(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Return `function(*arguments)`. An error in it, or a huge integer from it, becomes a `UsageError`."""
    try:
        value = function(*arguments)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise UsageError(f"a number is too large: an integer may have at most {_MAX_BITS} bits")
    return value
