"""Reads a trace in Chrome's format, as Kineto, the older autograd profiler and MXNet write it."""

from __future__ import annotations

import array
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from benchmark.base.units import plural
from benchmark.dumps.events import DTYPES, Column, Events, Inputs, Numbering
from benchmark.dumps.json_list import ListReader
from benchmark.dumps.records import ANNOTATION, DROPPED, KERNEL, LAUNCH, OPERATOR, UNSORTED
from benchmark.dumps.trace_pairs import ARRIVAL, BEGIN, END, link_legacy_kernels, pair_up

_SOURCES = {
    "cpu_op": OPERATOR,
    "custom operator": UNSORTED,
    "operator": UNSORTED,
    "": UNSORTED,
    "user_annotation": ANNOTATION,
    "cpu_to_cuda": LAUNCH,
}
_KERNELS = re.compile(r"kernel|(gpu_)?mem(cpy|set)|(concurrent|mtia_ccp|xpu|hpu)_(kernel|events)|xpu_op")
_LAUNCHES = re.compile(r"(\w+_)?runtime|\w+_driver|hpu_op")
_PHASES = {"B": BEGIN, "E": END, "f": ARRIVAL, "s": 0}
_LEGACY_DEVICE = "CUDA functions"

# From here on a double no longer holds a time in µs to the nanosecond.
_EXACT_BELOW = 2.0**43
_LONG_STAMP = re.compile(rb'"ts"\s*+:\s*+"?\d{13,}+\.')
# Times in ns, and their differences, must fit 64 bits. This is the year 2096.
_MAX_US = 4e15

_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_NOTHING = msgspec.Raw(b"null")


class _Args(msgspec.Struct, gc=False, frozen=True):
    external: _Id | None = msgspec.field(default=None, name="External id")
    old_external: _Id | None = msgspec.field(default=None, name="external id")
    correlation: _Id | None = None
    sequence: _Id | None = msgspec.field(default=None, name="Sequence number")
    forward_thread: _Id | None = msgspec.field(default=None, name="Fwd thread id")
    name: Any = None


class _ArgsWithInputs(_Args, gc=False, frozen=True):
    dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    old_dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input type")
    strides: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Strides")
    values: msgspec.Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")


_ArgsType = TypeVar("_ArgsType")


class _Event(msgspec.Struct, Generic[_ArgsType], gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    args: _ArgsType | None = None


class _Stamp(msgspec.Struct, gc=False):
    ts: Decimal | None = None


class _Sources(dict[str | None, int]):
    def __missing__(self, category: str | None) -> int:
        text = (category or "").lower()
        other = KERNEL if _KERNELS.fullmatch(text) else LAUNCH if _LAUNCHES.fullmatch(text) else DROPPED
        source = self[category] = _SOURCES.get(text, other)
        return source


class _Threads(dict[tuple[Any, Any], int]):
    """Numbers threads. Some writers quote a thread's id on one kind of event and not on another."""

    def __init__(self) -> None:
        self.spelled: Numbering[tuple[str, str]] = Numbering()

    def __missing__(self, key: tuple[Any, Any]) -> int:
        number = self[key] = self.spelled[str(key[0]), str(key[1])]
        return number


class TraceCollector:
    """Collects batches of events into columns. With `inputs`, keeps each distinct list of arguments too."""

    def __init__(self, inputs: bool) -> None:
        self.inputs = inputs
        self.no_args = _ArgsWithInputs() if inputs else _Args()
        batch: Any = list[_Event[_ArgsWithInputs]] if inputs else list[_Event[_Args]]
        self.decoder = msgspec.json.Decoder(batch, strict=False)
        # These grow in place, where a list of arrays would need its size again to be joined.
        self.columns = {field: array.array(np.dtype(dtype).char) for field, dtype in DTYPES.items()}
        self.sources, self.threads = _Sources(), _Threads()
        self.names: Numbering[str] = Numbering()
        self.signatures: Numbering[bytes] = Numbering()
        self.process_names: dict[str, str] = {}
        self.timeless = 0

    def read(self, stream: Iterator[bytes]) -> Events:
        """`stream` starts just inside the list of events."""
        warnings = ListReader(stream, self._take).read()
        if self.timeless:
            warnings.append(f"{plural(self.timeless, 'event')} had no valid start or duration and went uncounted")
        processes: Numbering[str] = Numbering()
        signatures = list(self.signatures)
        columns: dict[str, Any] = {key: np.frombuffer(self.columns.pop(key), dtype) for key, dtype in DTYPES.items()}
        if not self.inputs:
            columns["inputs"] = np.broadcast_to(np.int32(-1), len(columns["start"]))
        events = Events(
            **columns,
            names=list(self.names),
            processes=[processes[process] for process, _ in self.threads.spelled],
            describe=lambda number: _inputs(signatures[number]),
            warnings=warnings,
        )
        pair_up(events)
        link_legacy_kernels(events, [process == _LEGACY_DEVICE for process, _ in self.threads.spelled])
        return events

    @property
    def is_mxnet(self) -> bool:
        has_category = "operator" in self.sources or "Custom Operator" in self.sources
        return has_category and not any(name.startswith("aten::") for name in self.names)

    def device_threads(self) -> list[bool]:
        """Which threads belong to a process that MXNet names after a GPU."""
        return [self.process_names.get(process, "").startswith("gpu/") for process, _ in self.threads.spelled]

    def _take(self, batch: bytes) -> None:
        decoded = self.decoder.decode(batch)
        sources = self.sources
        kept = [event for event in decoded if event.ph == "X" and sources[event.cat] != DROPPED]
        complete = len(kept)
        for event in decoded:
            if event.ph in ("B", "E") or event.cat == "cpu_to_cuda":
                # An end need not repeat its begin's category, so skipped begins are kept until they are paired.
                kept += [event] * (event.ph in _PHASES)
            elif event.ph == "M" and event.name == "process_name" and event.args:
                self.process_names[str(event.pid)] = str(event.args.name)
        if not kept:
            return
        stamp = np.array([event.ts for event in kept], np.float64)
        length = np.array([event.dur for event in kept], np.float64)
        length[complete:] = 0
        valid = (np.abs(stamp) < _MAX_US) & (length >= 0) & (length < _MAX_US / 4)
        start = _nanoseconds(np.where(valid, stamp, 0))
        if (np.abs(stamp) >= _EXACT_BELOW).any() and _LONG_STAMP.search(batch):
            exact = dict(zip(map(id, decoded), msgspec.json.decode(batch, type=list[_Stamp]), strict=True))
            stamps = (exact[id(event)].ts if good else 0 for event, good in zip(kept, valid, strict=True))
            start = np.array([round((time or 0) * 1000) for time in stamps], np.int64)
        columns = self._links(kept) | {"start": start, "end": start + _nanoseconds(np.where(valid, length, 0))}
        for place in range(complete, len(kept)):
            if phase := _PHASES[kept[place].ph]:
                columns["end"][place] = phase
            if kept[place].cat == "cpu_to_cuda" and isinstance(number := kept[place].id, int):
                columns["correlation"][place] = number % 2**62 + 1
        self.timeless += len(kept) - int(valid.sum())
        for field, values in columns.items():
            self.columns[field].frombytes(np.asarray(values)[valid].astype(DTYPES[field], copy=False).tobytes())

    def _links(self, kept: list[Any]) -> dict[str, Any]:
        sources, names, threads, nothing = self.sources, self.names, self.threads, self.no_args
        args: list[Any] = [event.args or nothing for event in kept]
        return {
            "source": [sources[event.cat] for event in kept],
            "name": [names[event.name or ""] for event in kept],
            "thread": [threads[event.pid, event.tid] for event in kept],
            "sequence": [-1 if item.sequence is None else item.sequence for item in args],
            "forward_thread": [item.forward_thread or 0 for item in args],
            "correlation": [item.correlation or 0 for item in args],
            "external": [item.external or item.old_external or 0 for item in args],
        } | ({"inputs": [self._signature(item) for item in args]} if self.inputs else {})

    def _signature(self, args: _ArgsWithInputs) -> int:
        dims = args.old_dims if args.dims is _NOTHING else args.dims
        if dims is _NOTHING:
            return -1
        return self.signatures[b",".join((dims, args.types, args.strides, args.values))]


def _nanoseconds(micros: Column) -> Column:
    whole = np.floor(micros)
    return whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)


def _inputs(signature: bytes) -> Inputs:
    try:
        dims, *others = msgspec.json.decode(b"[%b]" % signature.decode(errors="replace").encode())
    except msgspec.MsgspecError:
        return Inputs([])
    return Inputs.fitting(dims if isinstance(dims, list) else [], *others)
