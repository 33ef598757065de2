"""Runs the parts of a call that are not timed: its lets, and the making of its modules.

In `nn.Linear(4, 4)(y) with x=T([4, 4]), y=x.t()`, the module is built and `x.t()` is run here. What is left to time is
the `Ready` module applied to an `Input`, since a tensor that a let makes becomes an input like any other.
"""

from __future__ import annotations

import copy
import importlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmark.base.dtypes import find_dtype
from benchmark.base.errors import UsageError, one_line
from benchmark.base.settings import Settings
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import (
    SCALING_CONSTANTS,
    Call,
    Let,
    Named,
    Symbol,
    children,
    holds,
    tensors_of,
    value_text,
    walk,
    with_children,
)
from benchmark.calls.worker import constructors, inputs, members, operators
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.calls.worker.program import Input, Program, Ready

# Sides in one process, and the calls of a rotation, share equal modules.
_modules: weakref.WeakValueDictionary[tuple[Any, ...], nn.Module] = weakref.WeakValueDictionary()


def forget_modules() -> None:
    """Give the calls that are set up from now on modules of their own."""
    _modules.clear()


def builds_module(node: Any) -> bool:
    """Return whether the node is a call that makes a module, such as `nn.Linear(4, 4)`."""
    if not (isinstance(node, Call) and node.form is CallForm.FUNCTION):
        return False
    is_quantizing = constructors.canonical(node.op) == constructors.QUANTIZE_DYNAMIC
    return is_quantizing or constructors.is_module_class(operators.find(node.op))


def names_variable(node: Any) -> bool:
    """Return whether the node is a variable of a loaded file, such as `train.x`."""
    if not isinstance(node, Symbol) or node.name in SCALING_CONSTANTS:
        return False
    return "." in node.name and not node.name.startswith("nn.") and not _is_code(node.name)


def _is_code(name: str) -> bool:
    function = operators.find(name)
    return function is not None and not isinstance(function, nn.Module)


def only_set_up(what: str) -> UsageError:
    """Return the error for a call or statement that only makes something, and so leaves nothing to time."""
    return UsageError(
        f"{what} is made outside the timing; call it on an input, as in nn.Linear(8, 8).eval()(T([4, 8]))"
    )


class SetUp:
    """A call whose untimed parts have been run.

    `timed` is the rest of the call. `specs` describes its inputs: the call's `T`s, and after them the tensors that were
    made.
    """

    def __init__(self, call: Call, settings: Settings, seed: int, variant: int = 0) -> None:
        """Run the untimed parts. Another `variant` draws other inputs, and the same weights."""
        self._settings = settings
        self._seed = seed
        self._variant = variant
        self.specs = tensors_of(call)
        self.tensors: dict[int, Tensor] = {}  # the inputs that are other than their `T` would make them
        self.origins: dict[int, str] = {}  # of each of those, as text
        self._built = _LazyInputs(self.specs, str(settings.device), seed, variant)
        self._named: dict[str, Any] = {}  # what each name has become
        self._numbers = iter(range(len(self.specs)))
        self._exposed: dict[int, tuple[Input, Tensor]] = {}  # by id; holding the tensor keeps its id unique
        self._module_texts: list[str] = []  # of the modules made so far
        self._generator_states: dict[bool, Tensor] = {}  # True: for weights; False: for the rest
        if any(isinstance(node, Call) and node.op.startswith("np.random.") for node in walk(call)):
            importlib.import_module("numpy.random").seed((seed + variant) % 2**32)
        for let in call.lets:
            self._visit(let, untimed=True)
        self.timed = self._visit(replace(call, lets=()), untimed=False)
        if not isinstance(self.timed, Call):
            raise only_set_up(one_line(call, 80))
        for number in self._built.changed():
            self.tensors[number] = self._built[number]
            self.origins[number] = value_text(list(call.lets))
        self.consumed = self._built.numbers()  # the `T`s that something was made from
        self.modules = [module for module in dict.fromkeys(map(_module_of, walk(self.timed))) if module is not None]
        del self._built, self._named, self._exposed

    def _visit(self, node: Any, untimed: bool) -> Any:
        """Return the node with an `Input` for each tensor and a `Ready` for all that is made outside the timing.

        `untimed` says that the node itself lies outside the timing, so that its calls are run now.
        """
        if isinstance(node, T):
            return Input(next(self._numbers))
        if isinstance(node, Named):
            if node.name not in self._named:
                value = self._visit(node.value, untimed or isinstance(node, Let))
                self._named[node.name] = Named(node.name, value) if holds(value, Call) else value
            visited = self._named[node.name]
        elif isinstance(node, Call):
            visited = self._visit_call(node, untimed or builds_module(node))
        elif names_variable(node):
            value = operators.loaded_variable(node.name)
            if not _can_be_input(value) or value.requires_grad:  # the call must get the very weight that it trains
                return Ready(value)
            visited = Ready(inputs.placed(inputs.duplicate(value), self._settings.device, self._settings.dtype))
        else:
            return with_children(node, [self._visit(child, untimed) for child in children(node)])
        return visited if untimed or isinstance(visited, Call | Named) else self._expose(visited, node)

    def _visit_call(self, node: Call, untimed: bool) -> Any:
        """Visit a call's arguments, and return the call if it is timed, or else its result."""
        is_applied = node.form is CallForm.APPLICATION
        parts = []
        for position, child in enumerate(children(node)):
            is_callee = is_applied and position == 0  # the module of `module(x)` is never made inside the timing
            parts.append(self._visit(child, untimed or is_callee))
        call = with_children(node, parts)
        first = parts[0].value if parts and isinstance(parts[0], Ready) else None
        if node.form is CallForm.STATEMENTS:
            for written, part in zip(node.args, parts, strict=True):
                if isinstance(written, Call) and not isinstance(part, Call):
                    raise only_set_up(f".{written.op}()" if written.form is CallForm.METHOD else written.op)
        if isinstance(first, nn.Module) and node.form in (CallForm.METHOD, CallForm.ATTRIBUTE, CallForm.SUBSCRIPT):
            if isinstance(call := self._use_member(first, call, node), Ready):
                return call
        elif is_applied and not (
            isinstance(first, nn.Module) or (callable(first) and _calls_users_function(node.args[0]))
        ):
            raise UsageError("only a module can be called; write nn.Linear(8, 8)(x), or a function by its name")
        if not untimed:
            return call
        made = self._evaluate(call, has_weights=builds_module(node) or _calls_users_function(node))
        if isinstance(made, nn.Module) and node.form is CallForm.FUNCTION:
            made = self._share(self._place(made, node), node)
        return Ready(made)

    def _place(self, module: nn.Module, written: Call) -> nn.Module:
        """Return the module on the run's device, and in the run's dtype unless its call names one.

        One that a function returned is copied before it is changed.
        """
        dtype = "float32" if "dtype" in written.kwargs else self._settings.dtype  # float32 converts nothing
        if inputs.is_in_place(module, self._settings.device, dtype):
            return module
        if not builds_module(written):  # a function may return a module that it keeps
            module = copy.deepcopy(module)
        inputs.place(module, self._settings.device, dtype)
        return module

    def _use_member(self, module: Any, call: Call, written: Call) -> Ready | Call:
        """Return what an attribute, method or subscript of a module gives.

        A method that computes, such as `forward`, stays a call. One that changes the module, such as `eval`, is applied
        to a copy. `call` has its arguments visited, and `written` is the same call as the user wrote it.
        """
        if call.form is CallForm.ATTRIBUTE:
            return Ready(members.of_module(module, call.op))
        if call.form is CallForm.METHOD and call.op == "parameters":
            return Ready(list(module.parameters()))
        if call.form is CallForm.METHOD and call.op not in members.MODULE_CHANGES:
            return Call(
                "call", (Ready(members.of_module(module, call.op)), *call.args[1:]), call.kwargs, CallForm.APPLICATION
            )
        if call.form is CallForm.SUBSCRIPT:
            return Ready(self._evaluate(call))
        change = Ready(getattr(copy.deepcopy(module), call.op))
        changed = self._evaluate(Call("call", (change, *call.args[1:]), call.kwargs, CallForm.APPLICATION))
        return Ready(self._share(changed, written))

    def _share(self, module: nn.Module, written: Call) -> nn.Module:
        """Return the equal module that another side or another call of the rotation has made, or else `module`."""
        self._module_texts.append(value_text([written]))  # its weights depend on those before it
        key = *self._module_texts, self._settings.device, self._settings.dtype, self._seed
        return module if holds(written, T) else _modules.setdefault(key, module)

    def _evaluate(self, call: Call, has_weights: bool = False) -> Any:
        """Run a call now, and return its result.

        Weights are drawn apart from other random values, so that like modules get like weights in any case.
        """
        program = Program([call])
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            if has_weights in self._generator_states:
                torch.set_rng_state(self._generator_states[has_weights])
            else:
                seed_all = torch.default_generator.manual_seed if self._settings.device == "cpu" else torch.manual_seed
                seed_all(self._seed + (1 if has_weights else 2 * self._variant))
            made = program.function(*program.frame(0, self._built))
            self._generator_states[has_weights] = torch.get_rng_state()
        return made

    def _expose(self, node: Any, written: Any) -> Any:
        """Turn the tensors in what was made into inputs, so that they are restored and get gradients like any other."""
        if not isinstance(node, Ready):
            return with_children(node, [self._expose(child, written) for child in children(node)])
        value = node.value
        if type(value) in (list, tuple) and any(map(_can_be_input, value)):
            return type(value)(self._expose(Ready(item), written) for item in value)
        if not _can_be_input(value):
            return node
        if id(value) not in self._exposed:
            number = len(self.specs)
            self._exposed[id(value)] = Input(number), value
            shape = list(value.shape) if value.layout == torch.strided else []
            self.specs.append(T(shape, value.dtype, grad=_wants_gradient(value, written)))
            self.tensors[number] = value.detach()
            self.origins[number] = f"{value_text([written])} {number}"
        return self._exposed[id(value)][0]


class _LazyInputs(Sequence[Tensor]):
    """The call's `T`s, each built when the set-up first asks for it. They are its own, so it may write to them."""

    def __init__(self, specs: Sequence[T], device: str, seed: int, variant: int) -> None:
        self._make: Callable[[int], Tensor] = lambda number: inputs.build(
            specs[number], device, seed, inputs.stream_of(number, variant)
        )
        self._count = len(specs)
        self._made: dict[int, tuple[Tensor, MutationWatch]] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        if number not in self._made:
            tensor = self._make(number)
            self._made[number] = tensor, MutationWatch([tensor])
        return self._made[number][0]

    def numbers(self) -> set[int]:
        """Return the numbers of the inputs that have been built."""
        return set(self._made)

    def changed(self) -> list[int]:
        """Return the numbers of the inputs that the set-up has written to."""
        return [number for number, (_, watch) in self._made.items() if watch.mutated()]


def _can_be_input(value: Any) -> bool:
    """Return whether the value is a tensor that a `T` can describe."""
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and not (value.is_quantized or value.is_nested) and find_dtype(value.dtype) is not None


def _module_of(node: Any) -> nn.Module | None:
    """Return the module that a `Ready` node holds, itself or as a bound method, or else None."""
    value = getattr(node.value, "__self__", node.value) if isinstance(node, Ready) else None
    return value if isinstance(value, nn.Module) else None


def _calls_users_function(node: Any) -> bool:
    """Return whether the node calls a function of the user's, whose result may then be called too."""
    node = node.value if isinstance(node, Named) else node
    return isinstance(node, Call) and node.form is CallForm.FUNCTION and operators.is_users(node.op)


def _wants_gradient(made: Tensor, written: Any) -> bool | None:
    """Return the `grad` of a tensor that the set-up made, which follows the tensors that it was made from.

    None leaves it to the usual default.
    """
    asked = {spec.grad for spec in tensors_of(written)}
    if made.requires_grad or (True in asked and made.is_floating_point()):
        return True
    rules = (
        operators.rule_of(node.op) for node in walk(written) if _calls_users_function(node) and isinstance(node, Call)
    )
    if asked == {False} or any(rule and not rule.backward for rule in rules):
        return False
    return None
