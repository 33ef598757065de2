"""Rebuilds a call from what a profiler recorded of its arguments.

A trace gives each argument's type, shape, strides and perhaps value, but not the operator's overload. So the overloads
are tried in turn, and the first whose parameters fit gives the call. What had to be assumed is returned with it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.calls.tensor_spec import T, strides_of
from benchmark.calls.tree import Call, Symbol
from benchmark.dumps.events import Inputs
from benchmark.dumps.records import CPP_DTYPES
from benchmark.dumps.signatures import Parameter, Schema, declarations, literal, schemas_of

# Enumerations reach the profiler as numbers.
_ENUMS = {
    "ScalarType": {0: "u8", 1: "i8", 2: "i16", 3: "i32", 4: "i64", 5: "f16", 6: "f32", 7: "f64", 8: "c32", 9: "c64"}
    | {10: "c128", 11: "b8", 15: "bf16", 23: "f8e5m2", 24: "f8e4m3fn"}
    | {25: "f8e5m2fnuz", 26: "f8e4m3fnuz", 44: "f8e8m0fnu"},
    "Layout": {0: "strided"},
    "MemoryFormat": {0: "contiguous_format", 1: "preserve_format", 2: "channels_last", 3: "channels_last_3d"},
}
_NUMBERS = {"bool": (bool,), "int": (int,), "float": (float, int), "Scalar": (bool, int, float)}
_SCALAR_TYPES = ("Scalar", "Int", "Double", "Bool")
_LIST_TYPES = ("ScalarList", "GenericList")
# These take a Python number in a tensor's place, which is recorded as a tensor with no dimensions and no value.
_ARITHMETIC = re.compile(r"(?:add|sub|mul|div|floor_divide|true_divide)_?")
_STAND_INS = {"f64": 1.5, "i64": 2}  # the values that are assumed for such numbers
_FLOATING = ("f", "bf", "c")  # how the names of the dtypes that can have a gradient begin


class Undescribed(Exception):
    """The record lacks something that the call cannot do without."""


class _OtherOverload(Exception):
    """The recorded arguments do not fit the overload that is being tried."""


@dataclass
class _Argument:
    """What the profiler recorded of one argument."""

    type: str
    dims: Any
    strides: Any
    value: str | None  # None if the profiler recorded no values at all


@dataclass
class _Builder:
    """Reads recorded arguments as those of one overload, and notes what had to be assumed or is missing."""

    name: str
    needs_gradient: Callable[[str], bool]  # by the name of a parameter
    list_dtype: str | None
    assumed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def call(self, schema: Schema, arguments: list[_Argument]) -> Call:
        """Return the call of this overload, without arguments that have their defaults, or raise _OtherOverload."""
        parameters = schema.parameters
        # A trace from an older torch lacks the parameters that were added since, which have defaults.
        if len(arguments) > len(parameters) or any(
            parameter.default is None for parameter in parameters[len(arguments) :]
        ):
            raise _OtherOverload
        given = [
            (parameter, self.read(parameter, argument, parameter is parameters[0]))
            for parameter, argument in zip(parameters, arguments, strict=False)
        ]
        positional = [(parameter, value) for parameter, value in given if not parameter.keyword]
        while positional and _is_default(*positional[-1]):
            positional.pop()
        keywords = {
            parameter.name: value
            for parameter, value in given
            if parameter.keyword and not _is_default(parameter, value)
        }
        return Call(f"aten.{self.name}.{schema.overload}", tuple(value for _, value in positional), keywords)

    def read(self, parameter: Parameter, argument: _Argument, first: bool) -> Any:
        """Return one argument's value as this parameter takes it. `first` says that it is the first parameter."""
        kind = parameter.type
        if argument.type == "":
            return self._unrecorded(parameter, argument)
        if kind == "Tensor" and argument.type not in (*_SCALAR_TYPES, *_LIST_TYPES, "TensorList"):
            return self._tensor_or_number(parameter, argument, first)
        if kind in ("Tensor[]", "Tensor?[]") and argument.type in ("TensorList", "GenericList"):
            return self._tensors(parameter, argument)
        is_list = kind.endswith("[]")
        if kind.startswith("Tensor") or argument.type not in (_LIST_TYPES if is_list else _SCALAR_TYPES):
            raise _OtherOverload
        element = kind.removesuffix("[]")
        if element not in _NUMBERS and element not in _ENUMS:
            raise _OtherOverload
        value = literal(argument.value)
        if value is None or isinstance(value, list) != is_list:
            return self._lacks(parameter)
        if any(type(item) not in _NUMBERS.get(element, (int,)) for item in (value if is_list else [value])):
            raise _OtherOverload
        if element in _ENUMS:
            return Symbol(_ENUMS[element][value]) if value in _ENUMS[element] else self._lacks(parameter)
        return value

    def _lacks(self, parameter: Parameter) -> Any:
        """Note that a parameter's value is missing from the record, and return None in its place."""
        self.missing.append(parameter.name)
        return None

    def _unrecorded(self, parameter: Parameter, argument: _Argument) -> Any:
        """Return the value of an argument for which the profiler recorded no type.

        None looks the same as a string, a device or a generator, and in older traces as a list.
        """
        kind = parameter.type
        if kind == "str" and parameter.default is not None:
            self.assumed.append(f"the default {parameter.name}")
            return None if parameter.default == "None" else parameter.default.strip("'\"")
        if kind in ("str", "Tensor?[]") or (kind == "Device" and self.name in ("to", "_to_copy")):
            return self._lacks(parameter)
        if kind.endswith("[]") and argument.value is None:
            return self._lacks(parameter)
        if not parameter.optional:
            raise _OtherOverload
        return None

    def _tensor_or_number(self, parameter: Parameter, argument: _Argument, first: bool) -> Any:
        """Return a tensor argument, or a stand-in if it was most likely a Python number, as in `x + 1`."""
        dtype = CPP_DTYPES.get(argument.type.removeprefix("struct "))
        if dtype is None:
            return self._lacks(parameter)
        if argument.dims == [] and not first and dtype in _STAND_INS and _ARITHMETIC.fullmatch(self.name):
            self.assumed.append(f"the value of {parameter.name}")
            return _STAND_INS[dtype]
        return self._tensor(parameter, argument.dims, dtype, argument.strides)

    def _tensors(self, parameter: Parameter, argument: _Argument) -> Any:
        """Return a list of tensors. Their dtype is not recorded, so that of another argument is assumed."""
        if not argument.dims or not isinstance(argument.dims, list):  # The profiler drops the shapes of long lists.
            return self._lacks(parameter)
        self.assumed.append(f"the dtype of {parameter.name}")
        fits = isinstance(argument.strides, list) and len(argument.strides) == len(argument.dims)
        pairs = zip(argument.dims, argument.strides if fits else [None] * len(argument.dims), strict=True)
        return [self._tensor(parameter, dims, self.list_dtype, strides) for dims, strides in pairs]

    def _tensor(self, parameter: Parameter, dims: Any, dtype: str | None, strides: Any) -> T | None:
        """Return the `T(...)` of one tensor, with strides only if it is not contiguous."""
        try:
            is_frozen = (dtype or "f").startswith(_FLOATING) and not self.needs_gradient(parameter.name)
            plain = T(dims, dtype, grad=False if is_frozen else None)
            strided = plain._with(stride=strides or None)
        except UsageError:
            return self._lacks(parameter)
        steps = zip(plain.shape, strides_of(plain), strides_of(strided), strict=True)
        return plain if all(size == 1 or dense == step for size, dense, step in steps) else strided


def _is_default(parameter: Parameter, value: Any) -> bool:
    """Return whether a value equals the parameter's default, so that the call can leave it out."""
    if parameter.default is None or isinstance(value, T):
        return False
    if isinstance(value, Symbol | str) or value is None:
        return str(value) == parameter.default.strip("'\"") or (value == Symbol("strided") and parameter.optional)
    if parameter.name == "pin_memory":
        return not value
    default = literal(parameter.default)
    return value == default or (isinstance(value, list) and bool(value) and all(item == default for item in value))


def call_of(event_name: str, inputs: Inputs, needs_gradient: Callable[[str], bool]) -> tuple[Call, list[str]]:
    """Return the call, and what had to be assumed about it. `needs_gradient` takes a parameter's name."""
    if not declarations():
        raise UsageError("--save-cases needs the operators' signatures, and this torch has no torchgen package")
    if not event_name.startswith("aten::"):
        raise Undescribed("not an aten operator; write its call yourself and run it with --load")
    name, _, overload = event_name.removeprefix("aten::").partition(".")
    if inputs.types is None:
        raise Undescribed("the dtypes are not recorded")
    nothing = [None] * len(inputs.dims)
    columns = zip(inputs.types, inputs.dims, inputs.strides or nothing, inputs.values or nothing, strict=True)
    arguments = [_Argument(str(kind), *rest) for kind, *rest in columns]
    floating = (CPP_DTYPES.get(argument.type, "") for argument in arguments if argument.dims)
    list_dtype = next((dtype for dtype in floating if dtype.startswith(_FLOATING)), None)
    schemas = [schema for schema in schemas_of(name) if overload in ("", schema.overload)]
    if not schemas:
        raise Undescribed("the installed torch has no such operator")
    for schema in sorted(schemas, key=lambda schema: len(schema.parameters) != len(arguments)):
        builder = _Builder(name, needs_gradient, list_dtype)
        try:
            call = builder.call(schema, arguments)
        except _OtherOverload:
            continue
        if builder.missing:
            raise Undescribed(f"not recorded: {', '.join(dict.fromkeys(builder.missing))}")
        return call, builder.assumed
    raise Undescribed("the arguments fit none of the installed torch's signatures")
