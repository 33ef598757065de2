"""Records with named fields, and the way from JSON to them and back."""

import math
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from msgspec import UNSET, Meta, UnsetType

T = TypeVar("T")

# The bounds lie beyond any measurement. They keep a view's arithmetic finite, whatever a file holds.
MOST = 10**18
Count = Annotated[int, Meta(ge=0, le=MOST)]
Positive = Annotated[int, Meta(ge=1, le=MOST)]
Amount = Count | Annotated[float, Meta(ge=0, le=MOST)]
Signed = Annotated[float, Meta(ge=-1e200, le=1e200)]
Ratio = Annotated[float, Meta(ge=0, le=1e200)]
Interval = tuple[Ratio, Ratio]

_SCALARS = frozenset((str, float, int, bool, type(None)))
SPARSE = "left out of the JSON while it has its default"
Sparse = Annotated[T | None, SPARSE]


class Record(msgspec.Struct, kw_only=True):
    """Reading one from JSON checks every field, and passes over unknown keys."""

    def value(self, name: str) -> Any:
        """Of a field whose name comes from a declaration, such as a setting's or a metric's."""
        value = getattr(self, name)
        return None if value is UNSET else value

    def values(self, *names: str) -> dict[str, Any]:
        return {name: self.value(name) for name in names}


def with_fields(types: Mapping[str, Any]) -> Callable[[T], T]:
    """Gives a record further fields, which its JSON holds only where they are set, be it to None."""

    def extended(base: Any) -> Any:
        fields = [(name, kind | None | UnsetType, UNSET) for name, kind in types.items()]
        return msgspec.defstruct(base.__name__, fields, bases=(base,), module=base.__module__, kw_only=True)

    return extended


def from_json(value: Any, kind: type[T]) -> T:
    """Raises msgspec's ValidationError, which names the place."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return msgspec.convert(_without_nulls(value), kind)


def _without_nulls(value: Any) -> Any:
    """A key that holds null, NaN or infinity says as much as one that is missing."""
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _without_nulls(item)) is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def as_json(value: Any, nulls: Collection[str] = ()) -> Any:
    """Plain dictionaries, lists and scalars. The sparse fields among `nulls` are written in any case."""
    if isinstance(value, Record):
        return {
            key: item if type(item) in _SCALARS else as_json(item, nulls)
            for name, key, left_out in _layout(value.__class__)
            if (item := getattr(value, name)) is not UNSET and (item != left_out or key in nulls)
        }
    if isinstance(value, list | tuple):
        return [as_json(item, nulls) for item in value]
    return value.value if isinstance(value, Enum) else value


@cache
def _layout(kind: Any) -> list[tuple[str, str, Any]]:
    """Each field's name, its key, and the value with which it is left out."""
    hints = get_type_hints(kind, include_extras=True)
    sparse = {name for name, hint in hints.items() if SPARSE in getattr(hint, "__metadata__", ())}
    return [
        (field.name, field.encode_name, field.default if field.name in sparse else UNSET)
        for field in msgspec.structs.fields(kind)
    ]
