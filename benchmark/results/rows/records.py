"""Records, the typed parts of a result, and their conversion from and to JSON.

A file may come from an older release, which lacks some keys, or from a newer one, which has keys that no field takes.
Saving it again must change neither. So a record that is read from JSON remembers which keys it had, and the values that
it has no field for:

    row = from_json({"case": "f()", "energy_j": 3}, RunRow)
    row.seed = 1
    as_json(row)  # {"case": "f()", "energy_j": 3, "seed": 1}

A record that is made in code writes every field, apart from those marked `Sparse` or `IfSet` that have their default.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, Self, TypeVar, get_args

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

_OMITTED_AT_DEFAULT = "left out of the JSON while it has its default"
IfSet = Annotated[T, _OMITTED_AT_DEFAULT]
Sparse = Annotated[T | None, _OMITTED_AT_DEFAULT]  # an `IfSet` field that may be None

_SCALARS = frozenset((str, float, int, bool, type(None)))


class JsonKeys:
    """The keys of one record's JSON, where they are not simply those that its class declares."""

    __slots__ = ("unread", "written")

    def __init__(self, written: tuple[str, ...], unread: Mapping[str, Any]) -> None:
        self.written = written  # in this order, whatever their values; any other field only if it is not at its default
        self.unread = unread  # the values that no field took: of unknown keys, and nulls in the place of a default

    def __eq__(self, other: object) -> bool:
        """Take no part in comparing records, which are equal if their fields are."""
        return other is UNSET or isinstance(other, JsonKeys)


class Record(msgspec.Struct, kw_only=True):
    """A JSON object as a class with typed fields. `from_json` checks each of them."""

    json_keys: JsonKeys | UnsetType = msgspec.field(default=UNSET, name="(not a key of any file)")

    @classmethod
    def field_names(cls) -> list[str]:
        """Return the names of the fields that hold data, in the order of their declaration."""
        return [field.name for field in _layout(cls).fields.values()]

    def value(self, name: str) -> Any:
        """Return a field, or None if it is unset. It is for names that come from a table, such as a metric's."""
        value = getattr(self, name)
        return None if value is UNSET else value

    def values(self, *names: str) -> dict[str, Any]:
        """Return these fields by their names."""
        return {name: self.value(name) for name in names}

    def saved_keys(self) -> list[str]:
        """Return the keys that the record's JSON has, also those that hold null."""
        return list(_saved_items(self))

    def always_write(self, *keys: str) -> Self:
        """Put these keys into the record's JSON even while their fields have the default. Return the record."""
        written = dict.fromkeys([*self.saved_keys(), *keys])
        if self.json_keys is UNSET:
            return self.write_only(*(key for key in _layout(type(self)).fields if key in written))
        return self.write_only(*written)

    def write_only(self, *keys: str) -> Self:
        """Leave all other fields out of the record's JSON while they have the default. Return the record."""
        self.json_keys = JsonKeys(keys, self._unread)
        return self

    def remove(self, key: str) -> None:
        """Take a key out of the record's JSON, and reset its field to the default."""
        field = _layout(type(self)).fields[key]
        setattr(self, field.name, copy.copy(field.default))
        kept = tuple(other for other in self.saved_keys() if other != key)
        self.json_keys = JsonKeys(kept, {other: value for other, value in self._unread.items() if other != key})

    def update(self, other: Self) -> None:
        """Take over every key that another record's JSON has, known or not, as `dict.update` would."""
        keys = other.saved_keys()
        for key, field in _layout(type(self)).fields.items():
            if key in keys:
                setattr(self, field.name, getattr(other, field.name))
        written = dict.fromkeys([*self.saved_keys(), *keys])
        self.json_keys = JsonKeys(tuple(written), {**self._unread, **other._unread})

    @property
    def _unread(self) -> Mapping[str, Any]:
        return {} if self.json_keys is UNSET else self.json_keys.unread


def with_fields(types: Mapping[str, Any]) -> Callable[[T], T]:
    """Return a decorator that gives a record class more fields. Each is written only once it is set, be it to None."""

    def extended(base: Any) -> Any:
        fields = [(name, kind | None | UnsetType, UNSET) for name, kind in types.items()]
        namespace = {"__doc__": base.__doc__}
        return msgspec.defstruct(
            base.__name__, fields, bases=(base,), module=base.__module__, namespace=namespace, kw_only=True
        )

    return extended


class _Field(NamedTuple):
    name: str
    default: Any
    is_omitted_at_default: bool


class _Layout(NamedTuple):
    """What the conversions need to know of a record class. Fields are listed by their keys in the JSON."""

    fields: dict[str, _Field]
    nested: list[str]  # the fields that hold other records
    free_form: list[str]  # the fields that hold any JSON
    required_count: int


@cache
def _layout(kind: type[Record]) -> _Layout:
    fields, nested, free_form, required_count = {}, [], [], 0
    for info in msgspec.structs.fields(kind):
        if info.name == "json_keys":
            continue
        default = info.default if info.default_factory is msgspec.NODEFAULT else info.default_factory()
        is_omitted = _OMITTED_AT_DEFAULT in getattr(info.type, "__metadata__", ())
        fields[info.encode_name] = _Field(info.name, default, is_omitted)
        required_count += info.required
        parts = list(_parts_of_type(info.type))
        if any(isinstance(part, type(Record)) for part in parts):
            nested.append(info.encode_name)
        elif Any in parts:
            free_form.append(info.encode_name)
    return _Layout(fields, nested, free_form, required_count)


def _parts_of_type(annotation: Any) -> Iterator[Any]:
    """Yield a type and every type inside it, such as `int` for `list[int] | None`."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts_of_type(argument)


def from_json(value: Any, kind: type[T]) -> T:
    """Convert decoded JSON to `kind`, a record class or a container of them.

    A key that holds null, NaN or infinity where its field allows none says as much as one that is missing. Any other
    misfit raises msgspec's ValidationError, which names the place.
    """
    try:
        converted, has_lost_nulls = msgspec.convert(value, kind), False
    except msgspec.ValidationError:
        converted, has_lost_nulls = msgspec.convert(_without_nulls(value), kind), True
    _remember_keys(converted, value, has_lost_nulls)
    return converted


def _without_nulls(value: Any) -> Any:
    """Return a copy of decoded JSON without the keys that hold null, NaN or infinity."""
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _without_nulls(item)) is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def _remember_keys(converted: Any, source: Any, has_lost_nulls: bool) -> None:
    """Give every record within `converted` the `json_keys` of the JSON object that it was converted from."""
    if isinstance(converted, Record):
        _remember_keys_of_record(converted, source, has_lost_nulls)
    elif isinstance(converted, dict):
        for key, item in converted.items():
            _remember_keys(item, source[key], has_lost_nulls)
    elif _are_compact(converted):
        first: Record = converted[0]
        required_count = _layout(type(first)).required_count
        if sum(map(len, source)) == required_count * len(source):  # none has any other key
            return
        for record, item in zip(converted, source, strict=True):
            if len(item) > required_count and msgspec.to_builtins(record) != item:
                _remember_keys_of_record(record, item, has_lost_nulls)
    elif isinstance(converted, list):
        for record, item in zip(converted, source, strict=True):
            _remember_keys(record, item, has_lost_nulls)


def _remember_keys_of_record(record: Record, source: Mapping[str, Any], has_lost_nulls: bool) -> None:
    schema = _layout(type(record))
    unread = {key: source[key] for key in source.keys() - schema.fields.keys()}
    if has_lost_nulls:
        unread |= {key: item for key, item in source.items() if _is_null(item)}
        for key in schema.free_form:
            if not _is_null(source.get(key)):
                setattr(record, schema.fields[key].name, source[key])
    record.json_keys = JsonKeys(tuple(source), unread)
    for key in schema.nested:
        if key in source and key not in unread:
            _remember_keys(getattr(record, schema.fields[key].name), source[key], has_lost_nulls)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _are_compact(value: Any) -> bool:
    """Return whether this is a list of records that msgspec can write by itself, many times faster than we can.

    A class opts in with `omit_defaults=True`. Its fields must be scalars, and those with a default must be sparse.
    """
    if not (isinstance(value, list) and value and isinstance(value[0], Record)):
        return False
    return value[0].__struct_config__.omit_defaults


def as_json(value: Any) -> Any:
    """Convert a record, or a container of records, to plain dictionaries, lists and scalars."""
    if isinstance(value, Record):
        value = _saved_items(value)
    if isinstance(value, dict):
        return {key: item if type(item) in _SCALARS else as_json(item) for key, item in value.items()}
    if _are_compact(value) and not any(map(attrgetter("json_keys"), value)):
        return msgspec.to_builtins(value)
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def _saved_items(record: Record) -> dict[str, Any]:
    """Return the keys of a record's JSON in their order, each with its value, which is not converted yet."""
    fields = _layout(type(record)).fields.items()
    if record.json_keys is UNSET:
        return {
            key: value
            for key, (name, default, is_omitted_at_default) in fields
            if (value := getattr(record, name)) is not UNSET and not (is_omitted_at_default and value == default)
        }
    unread = record.json_keys.unread
    items = {**dict.fromkeys(record.json_keys.written), **unread}
    for key, (name, default, _) in fields:
        value = getattr(record, name)
        if value is not UNSET and (value != default or (key in items and key not in unread)):
            items[key] = value
    return items
