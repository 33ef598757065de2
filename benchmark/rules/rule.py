"""A rule is what opperf knows about one operator. This module defines it, and how a category declares it:

unary = Category("unary", tensors())
unary.op("sqrt log", domain=POSITIVE)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmark.base.vocabulary import Agreement
from benchmark.calls.tensor_spec import T, Values
from benchmark.calls.tree import Call, Index, rebuild, symbol

# Where inputs without `values` lie: one answer for all tensors, or answers by argument position or keyword, or a
# function of the call that gives those (an index range depends on another argument's shape).
ByArgument = Mapping[Any, Values]
Domain = Values | ByArgument | Callable[[Call], ByArgument]


def args(*positional: Any, **keywords: Any) -> Call:
    """Return the arguments of one default case, written as in Python. Lists of tensors and torch's dtypes are fine."""
    return rebuild(Call("", positional, keywords), _as_node)


def _as_node(value: Any) -> Any:
    """Return one of torch's dtypes, layouts, devices or sizes as a node of a call, and any other value as it is."""
    if type(value).__module__ != "torch":
        return value
    if type(value).__name__ == "device":
        return str(value)
    return list(value) if isinstance(value, tuple) else symbol(value) or value


class _Indexer:
    """Turns a subscript into an `Index`."""

    def __getitem__(self, key: Any) -> Index:
        return Index(key)


s = _Indexer()  # s[:, ::2], as in the call language


@dataclass(frozen=True)
class Cases:
    """An operator's default arguments in each preset. A preset that is left out uses the next smaller one."""

    quick: Sequence[Call]
    default: Sequence[Call] = ()
    large: Sequence[Call] = ()
    int64: Sequence[Call] = ()  # each has a tensor of more than 2^31 elements; empty where that makes no sense

    def of(self, preset: str) -> Sequence[Call]:
        """Return the cases of a preset."""
        if preset == "int64":
            return self.int64
        if preset == "llm":  # its cases go by model and not by operator; see `llm_params`
            return ()
        if preset == "large" and self.large:
            return self.large
        if preset != "quick" and self.default:
            return self.default
        return self.quick

    def plus(self, *default: Call) -> Cases:
        """Return a copy with more cases in the default preset."""
        return Cases(self.quick, [*self.of("default"), *default], self.large, self.int64)


@dataclass(frozen=True)
class Rule:
    """One operator of the catalogue: its function, its default cases, and how to measure and check it."""

    name: str
    category: str
    cases: Cases = field(default_factory=lambda: Cases(()))
    # A callable, or the name of one of torch's ("torch.softmax"). Left out, it is found by the rule's name.
    function: Callable[..., Any] | str | None = None
    domain: Domain | None = None
    domain_from: int = 0  # a single range is for the arguments from this position on
    backward: bool = True
    # The operator takes only this kind of tensor: unless the run's dtype is one, its default cases name one.
    kind: Literal["integer", "integer or bool", "complex"] | None = None
    # Keywords that take the run's values, for an operator that makes a tensor from none.
    fills: tuple[Literal["dtype", "device"], ...] = ()
    # `function` is not timed: it builds state (a module, an optimizer) from the arguments and returns what to time,
    # a function of no arguments. A module's parameters get gradients if they require them.
    setup: bool = False
    dispatches: bool = True  # false: no operator reaches the dispatcher, so the profiler sees nothing
    can_be_watched: bool = True  # false: it refuses a dispatch mode, so its work is its tensors' size and its `flops`
    # How two right answers agree: in their values, up to sign and phase (singular vectors), or only in shape and
    # dtype (uninitialised memory). Random operators are recognised without being marked.
    agreement: Agreement = Agreement.VALUES
    exact: bool = False  # for conversions, where every backend must give eager's very bits
    # Given a type of device, why the operator cannot run there and what to do, or None if it can.
    # Its cases are then skipped.
    unavailable: Callable[[str], str | None] | None = None
    flops: Callable[[Call], float] | None = None  # of the forward pass, where torch's flop counter has no formula
    # The bytes that a call holds beside its inputs, where that is far more than its outputs: an optimizer's state, say.
    memory: Callable[[Call], int] | None = None
    backends: tuple[str, ...] = ()  # measured beside eager in the default preset, unless the run names a backend

    def calls(self, preset: str, dtype_kind: str = "float") -> list[Call]:
        """Return the operator's calls in a preset, for a run whose dtype is of `dtype_kind`."""
        calls = [Call(self.name, case.args, case.kwargs) for case in self.cases.of(preset)]
        if self.kind is None:
            return calls
        suitable_kinds, dtype = _KINDS[self.kind]
        if dtype_kind in suitable_kinds:
            return calls
        return [
            rebuild(call, lambda node: node._with(dtype=node.dtype or dtype) if isinstance(node, T) else node)
            for call in calls
        ]


# For each `Rule.kind`: the kinds of dtype that suit it, and the dtype to use in a run of any other kind.
_KINDS = {
    "integer": (("int", "uint"), "i32"),
    "integer or bool": (("int", "uint", "bool"), "i32"),
    "complex": (("complex",), "c64"),
}


RULES: dict[str, Rule] = {}  # each module of `benchmark.nd_operations` registers its operators here


class Category:
    """Declares the operators of one category. `cases` and `defaults` apply to each that does not give its own."""

    def __init__(self, name: str, cases: Cases | None = None, **defaults: Any) -> None:
        self.name = name
        self._defaults: dict[str, Any] = defaults
        if cases is not None:
            self._defaults["cases"] = cases

    def op(self, names: str, cases: Cases | Sequence[Call] | None = None, **fields: Any) -> None:
        """Register an operator, or several that differ only in their names, separated by spaces.

        A plain list of cases is the default preset, whose first case is the quick one. `fields` are those of `Rule`.
        """
        if cases is not None:
            fields["cases"] = cases if isinstance(cases, Cases) else Cases(cases[:1], cases)
        for name in names.split():
            if name in RULES and RULES[name].category != self.name:
                raise ValueError(f"{name} has a rule in both {RULES[name].category} and {self.name}")
            RULES[name] = Rule(name, self.name, **(self._defaults | fields))

    def composite(
        self, cases: Cases | Sequence[Call] | None = None, **fields: Any
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Return a decorator that registers a function of our own as an operator, under the function's name."""

        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            self.op(function.__name__, cases, function=function, **fields)
            return function

        return register
