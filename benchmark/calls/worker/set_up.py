"""Makes what a call names in its lets, and its modules, outside the timing. The tensors among them become inputs."""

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
from benchmark.calls.tree import Call, Let, Named, children, holds, tensors_of, value_text, walk, with_children
from benchmark.calls.worker import constructors, inputs, members, operators
from benchmark.calls.worker.mutation import MutationWatch
from benchmark.calls.worker.program import Input, Program, Ready

# Sides in one process, and the calls of a rotation, share equal modules.
_modules: weakref.WeakValueDictionary[tuple[Any, ...], nn.Module] = weakref.WeakValueDictionary()


def forget_modules() -> None:
    _modules.clear()


def builds_module(node: Any) -> bool:
    if not (isinstance(node, Call) and node.form is CallForm.FUNCTION):
        return False
    is_quantizing = constructors.canonical(node.op) == constructors.QUANTIZE_DYNAMIC
    return is_quantizing or constructors.is_module_class(operators.find(node.op))


def only_set_up(what: str) -> UsageError:
    return UsageError(
        f"{what} is made outside the timing; call it on an input, as in nn.Linear(8, 8).eval()(T([4, 8]))"
    )


class SetUp:
    """`timed` is the rest of the call. Its inputs are the call's `T`s, and after them the tensors that were made."""

    def __init__(self, call: Call, settings: Settings, seed: int, variant: int = 0) -> None:
        """Another `variant` draws other inputs, and the same weights."""
        self._settings, self._seed, self._variant = settings, seed, variant
        self.specs = tensors_of(call)
        self.tensors: dict[int, Tensor] = {}  # the inputs that are other than their `T` would make them
        self.origins: dict[int, str] = {}  # of each of those, as text
        self._built = _Built(self.specs, str(settings.device), seed, variant)
        self._named: dict[str, Any] = {}
        self._numbers = iter(range(len(self.specs)))
        self._exposed: dict[int, tuple[Input, Tensor]] = {}  # by id, which holding the tensor keeps its own
        self._made: list[str] = []  # modules
        self._random: dict[bool, Tensor] = {}  # the generator's state, for weights and for the rest
        if any(isinstance(node, Call) and node.op.startswith("np.random.") for node in walk(call)):
            importlib.import_module("numpy.random").seed((seed + variant) % 2**32)
        for let in call.lets:
            self._visit(let, untimed=True)
        self.timed = self._visit(replace(call, lets=()), untimed=False)
        if not isinstance(self.timed, Call):
            raise only_set_up(one_line(call, 80))
        for number in self._built.changed():
            self.tensors[number], self.origins[number] = self._built[number], value_text(list(call.lets))
        self.consumed = self._built.numbers()  # the `T`s that something was made from
        self.modules = [one for one in dict.fromkeys(map(_module_of, walk(self.timed))) if one is not None]
        del self._built, self._named, self._exposed

    def _visit(self, node: Any, untimed: bool) -> Any:
        if isinstance(node, T):
            return Input(next(self._numbers))
        if isinstance(node, Named):
            if node.name not in self._named:
                value = self._visit(node.value, untimed or isinstance(node, Let))
                self._named[node.name] = Named(node.name, value) if holds(value, Call) else value
            found = self._named[node.name]
        elif isinstance(node, Call):
            found = self._call(node, untimed or builds_module(node))
        else:
            return with_children(node, [self._visit(child, untimed) for child in children(node)])
        return found if untimed or isinstance(found, Call | Named) else self._expose(found, node)

    def _call(self, node: Call, untimed: bool) -> Any:
        is_applied = node.form is CallForm.APPLICATION
        parts = [self._visit(child, untimed or (is_applied and not n)) for n, child in enumerate(children(node))]
        call, first = with_children(node, parts), parts[0].value if parts and isinstance(parts[0], Ready) else None
        if node.form is CallForm.STATEMENTS:
            for written, part in zip(node.args, parts, strict=True):
                if isinstance(written, Call) and not isinstance(part, Call):
                    raise only_set_up(f".{written.op}()" if written.form is CallForm.METHOD else written.op)
        if isinstance(first, nn.Module) and node.form in (CallForm.METHOD, CallForm.ATTRIBUTE, CallForm.SUBSCRIPT):
            if isinstance(call := self._on_module(first, call, node), Ready):
                return call
        elif is_applied and not (isinstance(first, nn.Module) or (callable(first) and _is_users(node.args[0]))):
            raise UsageError("only a module can be called; write nn.Linear(8, 8)(x), or a function by its name")
        if not untimed:
            return call
        made = self._evaluate(call, has_weights=builds_module(node) or _is_users(node))
        if isinstance(made, nn.Module) and node.form is CallForm.FUNCTION:
            device, dtype = self._settings.device, "float32" if "dtype" in node.kwargs else self._settings.dtype
            if not inputs.is_in_place(made, device, dtype):
                made = made if builds_module(node) else copy.deepcopy(made)  # a function may return one that it keeps
                inputs.place(made, device, dtype)
            made = self._shared(made, node)
        return Ready(made)

    def _on_module(self, module: Any, call: Call, written: Call) -> Ready | Call:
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
        return Ready(self._shared(changed, written))

    def _shared(self, module: nn.Module, written: Call) -> nn.Module:
        self._made.append(value_text([written]))  # its weights depend on those before it
        key = *self._made, self._settings.device, self._settings.dtype, self._seed
        return module if holds(written, T) else _modules.setdefault(key, module)

    def _evaluate(self, call: Call, has_weights: bool = False) -> Any:
        """Weights are drawn apart from other random values, so that like modules get like weights in any case."""
        program = Program([call])
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            if has_weights in self._random:
                torch.set_rng_state(self._random[has_weights])
            else:
                seed_all = torch.default_generator.manual_seed if self._settings.device == "cpu" else torch.manual_seed
                seed_all(self._seed + (1 if has_weights else 2 * self._variant))
            made = program.function(*program.frame(0, self._built))
            self._random[has_weights] = torch.get_rng_state()
        return made

    def _expose(self, node: Any, written: Any) -> Any:
        """The tensors in what was made become inputs, so that they are restored and get gradients like any other."""
        if not isinstance(node, Ready):
            return with_children(node, [self._expose(child, written) for child in children(node)])
        value = node.value
        if type(value) in (list, tuple) and any(map(_is_plain, value)):
            return type(value)(self._expose(Ready(item), written) for item in value)
        if not _is_plain(value):
            return node
        if id(value) not in self._exposed:
            self._exposed[id(value)] = Input(number := len(self.specs)), value
            shape = list(value.shape) if value.layout == torch.strided else []
            self.specs.append(T(shape, value.dtype, grad=_wants_gradient(value, written)))
            self.tensors[number] = value.detach()
            self.origins[number] = f"{value_text([written])} {number}"
        return self._exposed[id(value)][0]


class _Built(Sequence[Tensor]):
    """The call's `T`s, made as the set-up asks for them. They are its own, so it may write to them."""

    def __init__(self, specs: Sequence[T], device: str, seed: int, variant: int) -> None:
        self._make: Callable[[int], Tensor] = lambda number: inputs.build(
            specs[number], device, seed, inputs.stream_of(number, variant)
        )
        self._count, self._made = len(specs), dict[int, tuple[Tensor, MutationWatch]]()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        if number not in self._made:
            self._made[number] = (tensor := self._make(number)), MutationWatch([tensor])
        return self._made[number][0]

    def numbers(self) -> set[int]:
        return set(self._made)

    def changed(self) -> list[int]:
        return [number for number, (_, watch) in self._made.items() if watch.mutated()]


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and not (value.is_quantized or value.is_nested) and find_dtype(value.dtype) is not None


def _module_of(node: Any) -> nn.Module | None:
    value = getattr(node.value, "__self__", node.value) if isinstance(node, Ready) else None
    return value if isinstance(value, nn.Module) else None


def _is_users(node: Any) -> bool:
    """What a function of the user's returns is the user's to call."""
    node = node.value if isinstance(node, Named) else node
    return isinstance(node, Call) and node.form is CallForm.FUNCTION and operators.is_users(node.op)


def _wants_gradient(made: Tensor, written: Any) -> bool | None:
    """As the tensors that it was made from do."""
    asked = {spec.grad for spec in tensors_of(written)}
    if made.requires_grad or (True in asked and made.is_floating_point()):
        return True
    rules = (operators.rule_of(node.op) for node in walk(written) if _is_users(node) and isinstance(node, Call))
    return False if asked == {False} or any(rule and not rule.backward for rule in rules) else None
