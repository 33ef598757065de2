"""What the call language works out as it reads: arithmetic on numbers and on lists of them, within limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.calls.forms import OPERATORS
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, Named, holds, value_text

_MAX_EXPONENT = 64
_MAX_BITS = 128
_MAX_LIST_TEXT = 100_000

_NUMBERS = {"inf": math.inf, "nan": math.nan, "math.inf": math.inf, "math.nan": math.nan}
NUMBERS = _NUMBERS | {f"{home}.{name}": getattr(math, name) for home in ("math", "torch") for name in ("pi", "e")}
NUMBERS |= {f"torch.{name}": value for name, value in _NUMBERS.items()}
# Only on literals: with a tensor, `float`, `int`, `min` and `max` are torch's.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("sqrt", "log", "log2", "log10", "exp", "ceil", "floor")},
    **{function.__name__: function for function in (float, int, min, max, len, list, tuple)},
    "torch.Size": list,
}


def is_literal(value: Any) -> bool:
    return not holds(value, T | Call | Named)


def operate(name: str, operands: Sequence[Any]) -> Any:
    """One of `OPERATORS`, on literals."""
    lists = [one for one in operands if isinstance(one, list | tuple)]
    numbers = [one for one in operands if isinstance(one, int | float | complex)]
    if len(lists) + len(numbers) < len(operands) or (lists and name not in ("add", "mul")):
        raise UsageError(f"{OPERATORS[name].sign} takes tensors and numbers, as in T([4]) + 1")
    if name in ("pow", "bitwise_left_shift") and abs(operands[1]) > _MAX_EXPONENT:
        raise UsageError(f"an exponent may be at most {_MAX_EXPONENT}")
    if lists and len(value_text(lists)) * abs(math.prod(numbers)) > _MAX_LIST_TEXT:
        raise UsageError("a list is too long; make a tensor with T(...) or arange(...)")
    return apply(OPERATORS[name].function, operands)


def apply(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        value = function(*arguments)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise UsageError("a number is too large")
    return value
