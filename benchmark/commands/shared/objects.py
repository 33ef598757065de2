"""A program's functions, modules and tensors as the text of calls. They travel beside it, under names."""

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
from benchmark.rules.rule import Rule

AnyCase = TypeVar("AnyCase", bound=Case)

_PLACES = ("torch", "torch.nn.functional", "torch.Tensor", "torch.linalg", "torch.fft", "torch.special", "torch.sparse")


def name_in_torch(function: Any) -> str | None:
    """The name that a call gives to one of torch's own operators."""
    if not str(getattr(function, "__module__", None) or getattr(function, "__objclass__", "")).count("torch"):
        return None
    if type(function).__name__ in ("OpOverload", "OpOverloadPacket"):
        return str(function)
    own, torch = getattr(function, "__name__", ""), sys.modules.get("torch")
    for place in _PLACES if torch else ():
        members = operator.attrgetter(place[6:])(torch) if "." in place else torch
        for name in (own, own.partition("_")[2], own.replace("_", "")):  # linalg_svd is linalg.svd
            if name and getattr(members, name, None) is function:
                return f"{place}.{name}"
    return None


def is_of_torch(value: Any, kind: str) -> bool:
    """A program that holds one of its objects has imported torch; this one need not."""
    return "torch" in sys.modules and isinstance(value, operator.attrgetter(kind)(sys.modules["torch"]))


def is_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def as_arguments(args: Any) -> tuple[Any, ...]:
    """One tensor may stand for the tuple of it."""
    return () if args is None else tuple(args) if isinstance(args, list | tuple) else (args,)


class Label(NamedTuple):
    """Of a line of the user's own Python."""

    line: str
    inputs: str

    def __str__(self) -> str:
        return f"{self.line} with {self.inputs}" if self.inputs else self.line


@dataclass
class Objects:
    # As OpPerf's functions have it, a tensor keeps its dtype in any run, gets a gradient if it can, and is named by
    # its contents.
    as_opperf: bool = False
    reduce: Callable[[Any], Any] = lambda value: None  # as `__reduce__`, for what cloudpickle cannot take
    are_lent: bool = False  # they stay in this process, and nothing is pickled
    rules: dict[str, Rule] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)  # pickled, unless they are lent
    lent: list[Any] = field(default_factory=list)  # functions, modules and other objects
    pickled_code: list[Any] = field(default_factory=list)  # the functions and classes in all that was pickled
    labels: dict[str, Label] = field(default_factory=dict)  # by the name of the function that stands for it
    devices: list[str] = field(default_factory=list)  # of the tensors
    _seen: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by id, which holding the object keeps its own

    def call(self, subject: Any, args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Call:
        positional = [*map(self._node, args)]
        keywords = {key: self._node(value) for key, value in (kwargs or {}).items()}
        if is_of_torch(subject, "nn.Module"):
            call = Call("call", (self._opaque(subject).value, *positional), keywords, CallForm.APPLICATION)
        else:
            call = Call(subject if isinstance(subject, str) else self.function(subject), tuple(positional), keywords)
        return _tidied(call)

    def function(self, function: Any) -> str:
        """The name by which a worker finds it."""
        _require_callable(function)
        return name_in_torch(function) or self._register(function, partial(Rule, function=function))

    def model(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The name of a function that gives it with its inputs."""
        _require_callable(module)
        weights = list(module.parameters()) if is_of_torch(module, "nn.Module") else []
        self.devices += [str(one.device) for one in (*weights, *args, *kwargs.values()) if is_of_torch(one, "Tensor")]
        loader = partial(pickle.loads, self.pickled(GivenModel(module, tuple(args), dict(kwargs)), "the model"))
        return self._register(module, partial(Rule, function=loader))

    def on_their_device(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unless a device is named, real tensors stay where they are."""
        if not self.devices or settings.get("ctx") or settings.get("device"):
            return settings
        return {**settings, "ctx": next((one for one in self.devices if one != "cpu"), "cpu")}

    def let_text(self, value: Any) -> str:
        return value if isinstance(value, str) else value_text(rebuild(self._node(value), _unnamed))

    def marked(self, case: AnyCase, registered: Iterable[str]) -> AnyCase:
        """`registered` are the names of the program's other functions."""
        names = {*self.rules, *self.tensors, *registered}
        nodes = [node for call in case.calls for node in walk(call) if isinstance(node, Call | T)]
        is_ours = any((node.op if isinstance(node, Call) else node.values) in names for node in nodes)
        label = self.labels.get(case.calls[0].op) if case.calls else None
        return replace(case, label=label and str(label), is_from_python=is_ours or case.word in names)

    def pickled(self, value: Any, name: str) -> bytes:
        import cloudpickle

        reduce, code, file, unreachable = self.reduce, self.pickled_code, io.BytesIO(), set()

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, one: Any) -> Any:
                is_code = isinstance(one, type | types.FunctionType)
                code.extend([one] if is_code else [])
                home = sys.modules.get(one.__module__) if is_code else None
                if home and home not in unreachable and _is_off_the_path(home):
                    unreachable.add(home)
                    cloudpickle.register_pickle_by_value(home)
                return reduce(one) or _kernel_as_function(one) or super().reducer_override(one)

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
        """For a call among others that have the same inputs."""
        name = text.partition("(")[0]
        return self.labels[name].line if name in self.labels else name if name in self.rules else one_line(text)

    def _register(self, value: Any, rule: Callable[[str, str], Rule]) -> str:
        if id(value) not in self._seen:
            self.lent += [value] if self.are_lent else []
            own = getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
            own = f"{own}_" if keyword.iskeyword(own) else own if own.isidentifier() else "function"
            name = next(
                one for n in range(len(self.rules) + 1) if (one := f"user.{own}{n + 1 if n else ''}") not in self.rules
            )
            self.rules[name], self._seen[id(value)] = rule(name, "custom"), (value, name)
        return self._seen[id(value)][1]

    def _opaque(self, value: Any) -> Let:
        """Unless it is lent, each use gets a copy of its own, made outside the timing."""
        if is_of_torch(value, "nn.Module"):
            self.devices += [str(weight.device) for weight in value.parameters()][:1]
        loader = (lambda: value) if self.are_lent else partial(pickle.loads, self.pickled(value, type(value).__name__))
        name = self._register(value, partial(Rule, function=loader, backward=False))
        return Let(f"the_{name.removeprefix('user.')}", Call(name))

    def _node(self, value: Any) -> Any:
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
        if not is_of_torch(value, "Tensor") or self.as_opperf:
            return is_of_torch(value, "Tensor")
        is_dense = str(value.layout) == "torch.strided" and not (value.is_nested or value.is_conj() or value.is_neg())
        return type(value).__name__ in ("Tensor", "Parameter") and is_dense and find_dtype(value.dtype) is not None

    def _tensor(self, tensor: Any) -> Named | T:
        """It keeps its values, strides and alignment."""
        if id(tensor) not in self._seen or self.as_opperf:
            if tensor.is_meta:
                raise UsageError(f"a meta tensor has no values; write T({list(tensor.shape)})")
            data = tensor if self.are_lent else pickle.dumps(tensor.detach().cpu().clone())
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
    return node.value if isinstance(node, Named) else node


def _tidied(call: Call) -> Call:
    """Only a tensor that is passed twice keeps its name."""
    specs: Sequence[T] = tensors_of(rebuild(call, _unnamed))
    call = rebuild(call, lambda node: node.value if type(node) is Named and specs.count(node.value) == 1 else node)
    return replace(call, lets=tuple(node for node in walk(call) if isinstance(node, Let)))


def _is_off_the_path(module: types.ModuleType) -> bool:
    """It was loaded from a file by hand, so a worker could not import it by its name."""
    package = module.__name__.partition(".")[0]
    is_own_file = package != "__main__" and hasattr(module, "__file__") and sys.modules.get(module.__name__) is module
    return is_own_file and not any(finder.find_spec(package, None) for finder in sys.meta_path)
