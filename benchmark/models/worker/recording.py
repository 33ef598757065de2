"""Records the outermost operators that a model calls, as cases with the strides and index ranges of real inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from benchmark.base.errors import UsageError
from benchmark.base.worker import torch_private
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import CACHE_LINE, T, strides_of
from benchmark.calls.tree import Call, Named, symbol, tensors_of, with_tensors
from benchmark.calls.worker import operators, outputs
from benchmark.models.worker.hub import HubModel
from benchmark.models.worker.language_tasks import Generate, LanguageTask
from benchmark.process.worker import host
from benchmark.rules.domains import IGNORED_LABEL

Cases = list[tuple[str, str]]  # each call's text, and what had to be assumed to write it
LeftOut = Counter[tuple[str, str, str]]  # the calls that make no case, by operator, shapes and reason

# Operators whose results need no gradient, even if an input does.
_UNTRACKED = ("detach", "detach_", "lift_fresh", "new_empty", "new_zeros", "new_ones", "new_full")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty")
_LENGTHS = ("lengths", "batch_sizes")  # of packed sequences: only their own values fit the other arguments
_FILLING = ("index_put", "index_put_", "_index_put_impl_", "masked_scatter", "masked_scatter_")  # a mask's places
IGNORED_NAMESPACES = ("profiler", "prim")


class Recorded(NamedTuple):
    """The calls of one forward pass of a model."""

    calls: Cases  # in their order
    left_out: LeftOut
    page_faults: Counter[tuple[str, str]]  # that the calls of each case took


def record_calls(module: nn.Module, arguments: Sequence[Any], train: bool) -> Recorded:
    """Run the model once, and record its calls. With `train`, cases ask for the gradients that training would.

    An hf: model gives the same cases with and without its weights. For that, `generate` gets token 0 at each step, and
    a dimension of size 1 gets its usual stride, which torch's real and fake operators choose differently.
    """
    vocabulary_size = module.vocabulary_size if isinstance(module, Generate) else None
    is_of_hub = isinstance(module, HubModel | LanguageTask)
    # Autograd's dispatch keys are where composites fall apart; without them `linear` arrives as itself.
    with (
        torch.set_grad_enabled(train),
        torch_private.below_autograd(),
        _Recorder(train, vocabulary_size, is_of_hub) as recorder,
    ):
        module(*arguments)
    return Recorded(recorder.cases, recorder.left_out, recorder.page_faults)


class _Recorder(torch_private.TorchDispatchMode):
    """A dispatch mode that writes down each operator as it is called.

    It runs below autograd, so it has to work out for itself which tensors would need a gradient.
    """

    def __init__(self, train: bool, vocabulary_size: int | None, tidies_strides: bool) -> None:
        super().__init__()
        self._vocabulary_size = vocabulary_size
        self._tidies_strides = tidies_strides
        self._known: dict[Hashable, tuple[str, str]] = {}  # the cases so far, since a model repeats its layers
        self.cases: Cases = []
        self.left_out: LeftOut = Counter()
        self.page_faults: Counter[tuple[str, str]] = Counter()
        self._train = train
        self._tracked = WeakIdKeyDictionary()  # the tensors that would require a gradient under autograd

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = outputs.tensors_in((args, kwargs))
        recorded = len(self.cases)
        if func.namespace not in IGNORED_NAMESPACES:
            self._record(func, args, kwargs, tensors)
        faults = host.page_faults()
        result = func(*args, **kwargs)
        if len(self.cases) > recorded:
            self.page_faults[self.cases[-1]] += host.page_faults() - faults
        name = func.overloadpacket.__name__
        if name == "argmax" and args[0].shape[-1:] == (self._vocabulary_size,):
            result.zero_()
        if name in _UNINITIALISED and not result.is_floating_point():  # or its garbage would be a range of values
            result.zero_()
        if name not in _UNTRACKED and not name.endswith("_like") and any(map(self._needs_grad, tensors)):
            for output in torch_private.tree_tensors(result):
                if output.is_floating_point() or output.is_complex():
                    self._tracked[output] = True
        return result

    def _needs_grad(self, tensor: Tensor) -> bool:
        """Return whether this tensor would require a gradient at this point of a training step."""
        return self._train and torch.is_grad_enabled() and (tensor.requires_grad or tensor in self._tracked)

    def _key(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Hashable:
        """Return all that decides a call's case, or None if the values of its tensors do too."""
        if not all(t.is_floating_point() and t.layout == torch.strided and not t.is_nested for t in tensors):
            return None
        identities = [*map(id, tensors)]
        forms = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, self._needs_grad(t)) for t in tensors]
        numbered = outputs.mapped((args, [*kwargs.items()]), Tensor, lambda tensor: {identities.index(id(tensor))})
        return func, repr(numbered), *forms

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        """Add a call to `cases`, or to `left_out` if the call language cannot express it."""
        key = self._key(func, args, kwargs, tensors)
        if key in self._known:
            self.cases.append(self._known[key])
            return
        try:
            if func.namespace == "opperf" or operators.find(str(func)) is None:
                raise UsageError("a file of cases cannot name this operator")
            grads = [self._needs_grad(tensor) for tensor in tensors]
            ignored_label = torch_private.named_arguments(func, args, kwargs).get("ignore_index")
            counts_masks = func.overloadpacket.__name__ in _FILLING
            writer = ArgumentWriter(tensors, grads, self._tidies_strides, ignored_label, counts_masks)
            names = [parameter.name for parameter in torch_private.schema_of(func).arguments]
            call = Call(
                str(func),
                tuple(writer.value(*pair) for pair in zip(args, names, strict=False)),
                {name: writer.value(value, name) for name, value in kwargs.items()},
            )
            if tensors and func.overloadpacket.__name__.endswith("_") and self._needs_grad(tensors[0]):
                call = _with_first_gradient(call)
            self.cases.append((str(parse_call(str(call))), ", ".join(writer.assumed)))
            if key is not None:
                self._known[key] = self.cases[-1]
        except UsageError as reason:
            shapes = ", ".join("nested" if tensor.is_nested else str(list(tensor.shape)) for tensor in tensors)
            self.left_out[str(func), shapes or "[]", str(reason)] += 1


def _with_first_gradient(call: Call) -> Call:
    """Return the call with `grad=True` on its first tensor, as an overwritten input gets no gradient by default."""
    first, *others = tensors_of(call)
    return with_tensors(call, [first._with(grad=True), *others])


def _tidy_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return a tensor's strides, where a dimension of size 1 steps over all the dimensions after it."""
    strides: list[int] = []
    extent = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        strides.insert(0, extent if size == 1 else stride)
        extent = max(extent, size * strides[0])
    return tuple(strides)


class ArgumentWriter:
    """Turns the real arguments of one call into values of the call language.

    `grads` says for each of `tensors` whether it needs a gradient. `assumed` collects what could not be written
    exactly. `ignored_label` is the call's `ignore_index`. With `counts_masks`, a mask keeps its exact number of true
    elements, for which another argument holds the values.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        grads: Sequence[bool],
        tidies_strides: bool = False,
        ignored_label: int | None = None,
        counts_masks: bool = False,
    ) -> None:
        self._ignored_label = IGNORED_LABEL if ignored_label is None else ignored_label
        self._counts_masks = counts_masks
        self._tidies_strides = tidies_strides
        self.assumed: list[str] = []
        self._grads = {id(tensor): grad for tensor, grad in zip(tensors, grads, strict=True)}
        repeated = [key for key, count in Counter(map(id, tensors)).items() if count > 1]
        self._names = {key: f"x{number or ''}" for number, key in enumerate(repeated)}
        self._on_accelerator = any(tensor.device.type != "cpu" for tensor in tensors)

    def value(self, value: Any, parameter: str) -> Any:
        """Return one argument in the call language. A tensor that is passed twice gets a name."""
        if isinstance(value, Tensor):
            is_literal = parameter in _LENGTHS and value.dim() == 1 and not value.is_floating_point()
            spec = Call("tensor", (value.tolist(),)) if is_literal else self._tensor_spec(value, parameter)
            return Named(self._names[id(value)], spec) if id(value) in self._names else spec
        if isinstance(value, list | tuple):
            return [self.value(item, parameter) for item in value]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return symbol(value) or value
        return str(value) if isinstance(value, torch.device) else value

    def _tensor_spec(self, tensor: Tensor, parameter: str) -> T:
        """Return the `T` that builds a tensor like this one, with its strides and its alignment."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UsageError(f"{parameter} is not a plain dense tensor")
        spec = T(
            list(tensor.shape),
            tensor.dtype,
            offset=int(tensor.storage_offset()) % (CACHE_LINE // tensor.itemsize),
            device="cpu" if self._on_accelerator and tensor.device.type == "cpu" else None,
        )
        stride = tensor.stride()
        if self._tidies_strides:
            stride = strides_of(spec) if tensor.is_contiguous() else _tidy_strides(tensor)
        if stride != strides_of(spec):
            spec = spec._with(stride=stride)
        if tensor.is_floating_point() or tensor.is_complex():
            return spec if self._grads[id(tensor)] else spec._with(grad=False)
        return spec._with(**self._value_keywords(tensor, parameter)) if tensor.numel() else spec

    def _value_keywords(self, tensor: Tensor, parameter: str) -> dict[str, Any]:
        """Return the keywords of `T` that give an integer or boolean tensor values like these.

        That is the density of a mask, the step of an even sequence, or else the range of the values.
        """
        if parameter == "offs":  # of a grouped product, whose domain has them in order
            self.assumed.append("groups of equal size")
            return {}
        if tensor.dtype == torch.bool and self._counts_masks:
            return {"values": f"ones_at:{int(tensor.count_nonzero())}"}
        if tensor.dtype == torch.bool:
            return {"density": float(f"{int(tensor.count_nonzero()) / tensor.numel():.2g}")}
        flat = tensor.reshape(-1).long()
        if parameter == "target" and 0 < len(labels := flat[flat != self._ignored_label]) < len(flat):
            self.assumed.append("no label is ignored")  # a range that reached the ignored one would hold illegal labels
            flat = labels
        low, high = int(flat.min()), int(flat.max())
        if tensor.dim() == 1 and len(flat) > 1 and low == 0 < high:
            step = high / (len(flat) - 1)
            is_even = bool((flat.diff() == int(step)).all()) and int(flat[0]) == 0
            if is_even:
                return {"values": "arange", "scale": None if step == 1 else int(step)}
            if parameter == "offsets":  # random offsets would not be in order
                self.assumed.append("bags of equal size")
                return {"values": "arange", "scale": None if step == 1 else step}
        return {"values": (low, high + 1)}
