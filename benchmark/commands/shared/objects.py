"""Turns a program's functions, modules and tensors into the text of calls.

The text refers to each object by a name, such as user.swish or given0. The objects travel to the workers beside it.
"""

from __future__ import annotations

import hashlib
import importlib
import inspect
import io
import keyword
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from benchmark.base.dtypes import find_dtype
from benchmark.base.errors import UsageError, describe, one_line
from benchmark.calls.cases import Case
from benchmark.calls.forms import CallForm
from benchmark.calls.tensor_spec import CACHE_LINE, T
from benchmark.calls.tree import Call, Index, Let, Named, rebuild, symbol, tensors_of, value_text, walk
from benchmark.models.cases import GivenModel
from benchmark.process.module_state import shared_weight
from benchmark.rules.rule import Rule

AnyCase = TypeVar("AnyCase", bound=Case)

_PLACES = ("torch", "torch.nn.functional", "torch.Tensor", "torch.linalg", "torch.fft", "torch.special", "torch.sparse")


def name_in_torch(function: Any) -> str | None:
    """Return the name by which a call refers to one of torch's own operators, or None for any other function."""
    if not str(getattr(function, "__module__", None) or getattr(function, "__objclass__", "")).count("torch"):
        return None
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        return str(function)
    own, torch = getattr(function, "__name__", ""), sys.modules.get("torch")
    for place in _PLACES if torch else ():
        members = operator.attrgetter(place.removeprefix("torch."))(torch) if "." in place else torch
        for name in (own, own.partition("_")[2], own.replace("_", "")):  # linalg_svd is linalg.svd
            if name and getattr(members, name, None) is function:
                return f"{place}.{name}"
    return None


def is_of_torch(value: Any, kind: str) -> bool:
    """Return whether a value is an instance of a class of torch, such as "nn.Module", without importing torch.

    A program that holds such an object has imported it already.
    """
    return "torch" in sys.modules and isinstance(value, operator.attrgetter(kind)(sys.modules["torch"]))


def is_name(text: str) -> bool:
    """Return whether the text is a dotted name, and not a whole call."""
    return all(part.isidentifier() for part in text.split("."))


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Return a user's `args` as a tuple. A single tensor may stand for a tuple of one."""
    if args is None:
        return ()
    return tuple(args) if isinstance(args, list | tuple) else (args,)


class Label(NamedTuple):
    """What a result calls a line of the user's own Python: the line, and a description of its inputs."""

    line: str
    inputs: str

    def __str__(self) -> str:
        return f"{self.line} with {self.inputs}" if self.inputs else self.line


@dataclass
class Objects:
    """The objects that a program has handed to one command, each under the name that calls use for it."""

    # As OpPerf's functions have it, a tensor keeps its dtype in any run, gets a gradient if it can, and is named by
    # its contents.
    as_opperf: bool = False
    reduce: Callable[[Any], Any] = lambda value: None  # as `__reduce__`, for what cloudpickle cannot take
    stay_in_process: bool = False  # they stay in this process, and nothing is pickled
    rules: dict[str, Rule] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)  # pickled, unless they stay in this process
    in_process: list[Any] = field(default_factory=list)  # the functions, modules and others that stay here
    pickled_code: list[Any] = field(default_factory=list)  # the functions and classes in all that was pickled
    labels: dict[str, Label] = field(default_factory=dict)  # by the name of the function that stands for it
    devices: list[str] = field(default_factory=list)  # of the tensors
    _seen: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by id, which holding the object keeps its own

    def call(self, subject: Any, args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Call:
        """Return the call of a function, a module or an operator's name on these arguments."""
        args, kwargs = tuple(args), kwargs or {}
        if callable(subject) and any(is_of_torch(value, "optim.Optimizer") for value in (*args, *kwargs.values())):
            tensors = [value for value in (*args, *kwargs.values()) if _is_input(value)]
            return self.call(_with_all_but_tensors(subject, args, kwargs), tensors)
        positional = [*map(self._node, args)]
        keywords = {key: self._node(value) for key, value in kwargs.items()}
        if is_of_torch(subject, "nn.Module"):
            call = Call("call", (self._opaque(subject).value, *positional), keywords, CallForm.APPLICATION)
        else:
            call = Call(subject if isinstance(subject, str) else self.function(subject), tuple(positional), keywords)
        return _tidied(call)

    def function(self, function: Any) -> str:
        """Return the name by which a worker finds a function, registering it unless it is torch's own."""
        _require_callable(function)
        return name_in_torch(function) or self._register(function, partial(Rule, function=function))

    def model(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Register a model with its inputs, and return the name of the function that gives both."""
        _require_callable(module)
        weights = list(module.parameters()) if is_of_torch(module, "nn.Module") else []
        self.devices += [
            str(value.device) for value in (*weights, *args, *kwargs.values()) if is_of_torch(value, "Tensor")
        ]
        loader = partial(pickle.loads, self.pickled(GivenModel(module, tuple(args), dict(kwargs)), "the model"))
        return self._register(module, partial(Rule, function=loader))

    def on_their_device(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings with the device of the program's tensors, unless they name a device already."""
        if not self.devices or settings.get("ctx") or settings.get("device"):
            return settings
        return {**settings, "ctx": next((device for device in self.devices if device != "cpu"), "cpu")}

    def let_text(self, value: Any) -> str:
        """Return a value of `let=` as text of the call language."""
        return value if isinstance(value, str) else value_text(rebuild(self._node(value), _unnamed))

    def marked(self, case: AnyCase, registered: Iterable[str]) -> AnyCase:
        """Return the case with its label, and marked as `is_from_python` if it uses one of the program's objects.

        `registered` are the names of the program's other functions.
        """
        names = {*self.rules, *self.tensors, *registered}
        nodes = [node for call in case.calls for node in walk(call) if isinstance(node, Call | T)]
        uses_objects = any((node.op if isinstance(node, Call) else node.values) in names for node in nodes)
        label = self.labels.get(case.calls[0].op) if case.calls else None
        return replace(case, label=label and str(label), is_from_python=uses_objects or case.word in names)

    def pickled(self, value: Any, name: str, shares_weights: bool = False) -> bytes:
        """Pickle a value for the workers, with the code of any module that they could not import.

        `name` is what to call the value if that fails. With `shares_weights`, a weight that several such values hold
        stays one tensor in a worker.
        """
        import cloudpickle

        reduce, code, file, unreachable = self.reduce, self.pickled_code, io.BytesIO(), set()

        pickle_alone = partial(self.pickled, name=name)

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                if shares_weights and is_of_torch(part, "Tensor") and part.requires_grad and part.is_leaf:
                    return shared_weight, (id(part), pickle_alone(part))
                is_code = isinstance(part, type | types.FunctionType)
                if is_code:
                    code.append(part)
                home = sys.modules.get(part.__module__) if is_code else None
                if home and home not in unreachable and _is_off_the_path(home):
                    unreachable.add(home)
                    cloudpickle.register_pickle_by_value(home)
                return reduce(part) or _kernel_as_function(part) or super().reducer_override(part)

        try:
            Pickler(file).dump(value)
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to a worker ({describe(error)}); put it in a file to load"
            ) from None
        finally:
            for module in unreachable:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()

    def short_name(self, text: str) -> str:
        """Return a short name for a call, to tell it from others that have the same inputs."""
        name = text.partition("(")[0]
        if name in self.labels:
            return self.labels[name].line
        return name if name in self.rules else one_line(text)

    def _register(self, value: Any, rule: Callable[[str, str], Rule]) -> str:
        """Give an object a name and a rule, unless it has them, and return the name."""
        if id(value) not in self._seen:
            if self.stay_in_process:
                self.in_process.append(value)
            name = self._unused_name(value)
            self.rules[name] = rule(name, "custom")
            self._seen[id(value)] = value, name
        return self._seen[id(value)][1]

    def _unused_name(self, value: Any) -> str:
        """Return user.NAME for an object, or user.NAME2 and so on if that is taken."""
        own = getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
        if keyword.iskeyword(own):
            own = f"{own}_"
        elif not own.isidentifier():
            own = "function"
        name, number = f"user.{own}", 1
        while name in self.rules:
            number += 1
            name = f"user.{own}{number}"
        return name

    def _opaque(self, value: Any) -> Let:
        """Return a named set-up that gives an object which the call language cannot describe, such as a module.

        Unless it stays in this process, each use gets a copy of its own, made outside the timing.
        """
        if is_of_torch(value, "nn.Module"):
            self.devices += [str(weight.device) for weight in value.parameters()][:1]
        loader = (
            (lambda: value)
            if self.stay_in_process
            else partial(pickle.loads, self.pickled(value, type(value).__name__))
        )
        name = self._register(value, partial(Rule, function=loader, backward=False))
        return Let(f"the_{name.removeprefix('user.')}", Call(name))

    def _node(self, value: Any) -> Any:
        """Return an argument as a node of a call's tree."""
        if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str, T, Index):
            return value
        if type(value) in (list, tuple) or is_of_torch(value, "Size"):
            return (tuple if type(value) is tuple else list)(map(self._node, value))
        if is_of_torch(value, "device"):
            return str(value)
        if type(value).__module__ == "torch" and not is_of_torch(value, "Tensor") and (known := symbol(value)):
            return known
        if self.as_opperf and hasattr(value, "__dlpack__") and not is_of_torch(value, "Tensor"):
            value = importlib.import_module("torch").as_tensor(value)
        return self._tensor(value) if self._is_plain(value) else self._opaque(value)

    def _is_plain(self, value: Any) -> bool:
        """Return whether a value is a tensor that `T(...)` can describe."""
        if not is_of_torch(value, "Tensor") or self.as_opperf:
            return is_of_torch(value, "Tensor")
        is_dense = str(value.layout) == "torch.strided" and not (value.is_nested or value.is_conj() or value.is_neg())
        return type(value).__name__ in ("Tensor", "Parameter") and is_dense and find_dtype(value.dtype) is not None

    def _tensor(self, tensor: Any) -> Named | T:
        """Register a tensor's values, and return a `T(...)` that keeps them, its strides and its alignment."""
        if id(tensor) not in self._seen or self.as_opperf:
            if tensor.is_meta:
                raise UsageError(f"a meta tensor has no values; write T({list(tensor.shape)})")
            data = tensor if self.stay_in_process else pickle.dumps(tensor.detach().cpu().clone())
            name = f"given_{hashlib.sha256(data).hexdigest()[:8]}" if self.as_opperf else f"given{len(self.tensors)}"
            is_plain = str(tensor.layout) != "torch.strided" or tensor.is_contiguous()
            spec = T(list(tensor.shape), tensor.dtype, None if is_plain else tensor.stride(), values=name)
            self.tensors[name] = data
            if self.as_opperf:
                return spec
            self.devices.append(str(tensor.device))
            is_floating = tensor.is_floating_point() or tensor.is_complex()
            spec = spec._with(
                dtype=None if spec.dtype == "f32" else spec.dtype,
                offset=tensor.storage_offset() % max(CACHE_LINE // tensor.itemsize, 1),
                grad=tensor.requires_grad if is_floating else None,
                device="cpu" if tensor.is_cpu and set(self.devices) != {"cpu"} else None,
            )
            self._seen[id(tensor)] = tensor, Named(f"x{len(self.tensors) - 1}", spec)
        return self._seen[id(tensor)][1]


def _is_input(value: Any) -> bool:
    """Return whether an argument of a training step is a tensor that it does not train."""
    return isinstance(value, T) or (is_of_torch(value, "Tensor") and not value.requires_grad)


def _with_all_but_tensors(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a function that takes only the input tensors among these arguments, and holds the others itself.

    They are then pickled together. One by one, an optimizer would get other weights than its model.
    """
    held = [None if _is_input(value) else value for value in (*args, *kwargs.values())]
    places = [place for place, value in enumerate((*args, *kwargs.values())) if _is_input(value)]
    count, names = len(args), list(kwargs)

    def bound(*tensors: Any) -> Any:
        values = list(held)
        for place, tensor in zip(places, tensors, strict=True):
            values[place] = tensor
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    bound.__name__ = getattr(function, "__name__", type(function).__name__)
    return bound


def _kernel_as_function(value: Any) -> Any:
    """Reduce a Triton kernel to its function, which each worker decorates in its own way."""
    is_kernel = type(value).__module__.startswith("triton.") and type(value).__name__.endswith("Function")
    return (sys.modules["triton"].jit, (value.fn,)) if is_kernel else None


def _require_callable(subject: Any) -> None:
    if inspect.isclass(subject):
        raise UsageError(
            f"{subject.__name__} is a class; give an instance, as in {subject.__name__}(...), with args=(x,)"
        )
    if not callable(subject):
        raise UsageError(f"{type(subject).__name__} is not callable; give a function or module, with args=(x,)")


def _unnamed(node: Any) -> Any:
    """Return the node without its `x := ...` name, if it has one."""
    return node.value if isinstance(node, Named) else node


def _tidied(call: Call) -> Call:
    """Return the call with its set-ups collected, and with a name only for a tensor that is passed twice."""
    specs: Sequence[T] = tensors_of(rebuild(call, _unnamed))
    call = rebuild(call, lambda node: node.value if type(node) is Named and specs.count(node.value) == 1 else node)
    return replace(call, lets=tuple(node for node in walk(call) if isinstance(node, Let)))


def _is_off_the_path(module: types.ModuleType) -> bool:
    """Return whether a module was loaded from a file by hand, so that a worker could not import it by name."""
    package = module.__name__.partition(".")[0]
    is_own_file = package != "__main__" and hasattr(module, "__file__") and sys.modules.get(module.__name__) is module
    return is_own_file and not any(finder.find_spec(package, None) for finder in sys.meta_path)
