"""Reads a trace in Chrome's format, as Kineto, the older autograd profiler, Ascend, ONNX Runtime and MXNet write it."""

from __future__ import annotations

import array
import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import numpy as np

from benchmark.base.errors import one_line
from benchmark.base.units import format_time, plural
from benchmark.dumps.categories import KINETO_ARROW, LAUNCH_ARROWS, ONNX_NODE, UNKNOWN, Sources, UsefulFrames
from benchmark.dumps.events import DTYPES, Column, Events, Gpu, Inputs, Numbering, absent
from benchmark.dumps.json_list import ListReader
from benchmark.dumps.records import DROPPED, FRAME, KERNEL, OPERATOR, UNSORTED
from benchmark.dumps.trace_pairs import ARRIVAL, BEGIN, END, follow_arrows, keep_outermost_as_kernels, pair_up

# What stands in the `end` column of an event that is half of a pair. The start of an arrow is a launch of no length.
_HALVES = {"B": BEGIN, "E": END, "f": ARRIVAL, "s": 0}
# The processes whose events ran on a device, in traces that give them no category.
_LEGACY_DEVICE = "CUDA functions"
_ASCEND_DEVICE = "Ascend Hardware"

# From here on a double no longer holds a time in µs to the nanosecond.
_EXACT_BELOW = 2.0**43
_LONG_STAMP = re.compile(rb'"ts"\s*+:\s*+"?\d{13,}+\.')
# Times in ns, and their differences, must fit 64 bits. This is the year 2096.
_MAX_US = 4e15
# Events that we do not understand get a warning, in place of a note, from this share of the others' time on.
_WORTH_A_WARNING = 0.05
_MOST_CATEGORIES_NAMED = 3

_DEVICE_PROPERTIES = re.compile(rb'"deviceProperties"\s*+:\s*+(\[[^][]*+\])')

_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_NOTHING = msgspec.Raw(b"null")


class _Args(msgspec.Struct, gc=False, frozen=True):
    external: _Id | None = msgspec.field(default=None, name="External id")
    old_external: _Id | None = msgspec.field(default=None, name="external id")
    correlation: _Id | None = None
    sequence: _Id | None = msgspec.field(default=None, name="Sequence number")
    forward_thread: _Id | None = msgspec.field(default=None, name="Fwd thread id")
    name: Any = None  # of a process
    kernel: Any = None  # the one that a launch starts, on ROCm
    op_name: Any = None  # ONNX Runtime's operator
    dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    old_dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input type")
    strides: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Strides")
    values: msgspec.Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    args: _Args | None = None


class _Stamp(msgspec.Struct, gc=False):
    ts: Decimal | None = None


class _DeviceProperties(msgspec.Struct):
    id: int = 0
    name: str = ""
    multiprocessors: int | None = msgspec.field(default=None, name="numSms")


_NO_ARGS = _Args()
_DECODER = msgspec.json.Decoder(list[_Event], strict=False)


class _Threads(dict[tuple[Any, Any], int]):
    """Numbers threads by their process and id. Some writers quote an id on one kind of event and not on another."""

    def __init__(self) -> None:
        self.as_text: Numbering[tuple[str, str]] = Numbering()

    def __missing__(self, key: tuple[Any, Any]) -> int:
        number = self[key] = self.as_text[str(key[0]), str(key[1])]
        return number


class TraceCollector:
    """Collects batches of events into columns.

    `wants_inputs` says, by an operator's name, whether its arguments are kept. Each distinct list is kept once.
    """

    def __init__(self, wants_inputs: Callable[[str], bool]) -> None:
        self._wants_inputs = wants_inputs
        self._has_inputs_kept: list[bool] = []  # by the number of a name
        # These grow in place, where a list of arrays would need its size again to be joined.
        self._columns = {field: array.array(np.dtype(dtype).char) for field, dtype in DTYPES.items()}
        self._sources = Sources()
        self._useful_frames = UsefulFrames()
        self._threads = _Threads()
        self._names: Numbering[str] = Numbering()
        self._signatures: Numbering[bytes] = Numbering()
        self._process_names: dict[str, str] = {}
        self._arrows = set(LAUNCH_ARROWS)  # the categories of arrows that are followed
        self._timeless_count = 0
        self._unknown_counts = Counter[str]()  # by category
        self._unknown_us = 0.0

    def read(self, stream: Iterator[bytes], preamble: bytes) -> Events:
        """Return the events of a stream that starts just inside their list. `preamble` is what came before that."""
        reader = ListReader(stream, self._take)
        warnings = reader.read()
        if self._timeless_count:
            warnings.append(
                f"{plural(self._timeless_count, 'event')} had no valid start or duration and went uncounted"
            )
        processes: Numbering[str] = Numbering()
        signatures = list(self._signatures)
        columns: dict[str, Any] = {key: np.frombuffer(self._columns.pop(key), dtype) for key, dtype in DTYPES.items()}
        if not len(columns["launched_name"]):
            columns["launched_name"] = absent(len(columns["start"]))
        events = Events(
            **columns,
            names=list(self._names),
            processes=[processes[process] for process, _ in self._threads.as_text],
            process_ids=list(processes),
            describe=lambda number: _decode_inputs(signatures[number]),
            gpus=_gpus_in(preamble) or _gpus_in(reader.trailer),
            warnings=warnings,
        )
        pair_up(events)
        self._find_uncategorised_kernels(events)
        follow_arrows(events)
        self._report_unknown(events)
        return events

    @property
    def is_mxnet(self) -> bool:
        has_category = "operator" in self._sources or "Custom Operator" in self._sources
        return has_category and not any(name.startswith("aten::") for name in self._names)

    def threads_of(self, process_name: str) -> list[bool]:
        """Return, for each thread, whether the name of its process starts like this."""
        return [
            self._process_names.get(process, process).startswith(process_name) for process, _ in self._threads.as_text
        ]

    def _find_uncategorised_kernels(self, events: Events) -> None:
        """Mark as kernels the events that only the name of their process shows to have run on a device."""
        if any(on_ascend := self.threads_of(_ASCEND_DEVICE)):
            events.source[np.array(on_ascend)[events.thread] & (events.source == UNSORTED)] = KERNEL
        if any(on_legacy_device := self.threads_of(_LEGACY_DEVICE)):
            keep_outermost_as_kernels(events, on_legacy_device)

    def _report_unknown(self, events: Events) -> None:
        """Say which events were left out because we do not know what they are."""
        # Where torch's operators have a category, events without one were added by another tool.
        if "cpu_op" in self._sources:
            strangers = np.flatnonzero(events.source == UNSORTED)
            strangers = strangers[~np.isin(events.process_of(strangers), self._processes_with_operators(events))]
            for process, count in Counter(events.process_of(strangers).tolist()).items():
                process_id = events.process_ids[process]
                self._unknown_counts[f"the process {self._process_names.get(process_id, process_id)!r}"] += count
            self._unknown_us += events.length(strangers).sum() / 1000
            events.source[strangers] = DROPPED
        if not self._unknown_counts or self.is_mxnet:
            return
        kinds = [one_line(kind, 60) for kind, _ in self._unknown_counts.most_common(_MOST_CATEGORIES_NAMED)]
        more = ", and others" if len(self._unknown_counts) > _MOST_CATEGORIES_NAMED else ""
        remark = (
            f"{plural(self._unknown_counts.total(), 'event')} of {', '.join(kinds)}{more} "
            f"({format_time(self._unknown_us)} in all) went uncounted, since opperf does not know what they are"
        )
        understood_ns = events.length(np.flatnonzero(np.isin(events.source, (OPERATOR, UNSORTED, KERNEL)))).sum()
        if self._unknown_us * 1000 >= _WORTH_A_WARNING * understood_ns:
            events.warnings.append(remark)
        else:
            events.notes.append(f"{remark}.")

    @staticmethod
    def _processes_with_operators(events: Events) -> Column:
        threads = np.flatnonzero(np.bincount(events.thread[events.source == OPERATOR]))
        return np.array(events.processes, np.int32)[threads]

    def _take(self, batch: bytes) -> None:
        """Append a JSON list of events to the columns. Nothing is kept if it cannot be decoded."""
        decoded = _DECODER.decode(batch)
        complete = self._complete_events(decoded)
        kept = complete + self._halves(decoded)
        if not kept:
            return
        stamps = np.array([event.ts for event in kept], np.float64)
        lengths = np.array([event.dur for event in kept], np.float64)
        lengths[len(complete) :] = 0
        is_valid = (np.abs(stamps) < _MAX_US) & (lengths >= 0) & (lengths < _MAX_US / 4)
        if (np.abs(stamps) >= _EXACT_BELOW).any() and _LONG_STAMP.search(batch):
            exact = dict(zip(map(id, decoded), msgspec.json.decode(batch, type=list[_Stamp]), strict=True))
            decimals = (exact[id(event)].ts if valid else 0 for event, valid in zip(kept, is_valid, strict=True))
            starts = np.array([round((time or 0) * 1000) for time in decimals], np.int64)
        else:
            starts = _nanoseconds(np.where(is_valid, stamps, 0))
        columns = self._fields(kept) | {"start": starts, "end": starts + _nanoseconds(np.where(is_valid, lengths, 0))}
        for place in range(len(complete), len(kept)):
            _mark_half(kept[place], place, columns)
        self._timeless_count += len(kept) - int(is_valid.sum())
        for field, values in columns.items():
            self._columns[field].frombytes(np.asarray(values)[is_valid].astype(DTYPES[field], copy=False).tobytes())

    def _complete_events(self, decoded: list[_Event]) -> list[_Event]:
        """Return the events that have both a start and a duration, and that are of use."""
        sources, useful_frames = self._sources, self._useful_frames
        complete = [
            event
            for event in decoded
            if event.ph == "X"
            and (source := sources[event.cat]) != DROPPED
            and (source != FRAME or useful_frames[event.name])
        ]
        if UNKNOWN in sources.values():
            for event in complete:
                if sources[event.cat] == UNKNOWN:
                    self._unknown_counts[f"the category {event.cat!r}"] += 1
                    self._unknown_us += min(max(event.dur or 0, 0), _MAX_US)
            complete = [event for event in complete if sources[event.cat] != UNKNOWN]
        if ONNX_NODE in sources:
            complete = list(_with_onnx_names(complete))
        if any(event.cat == "kernel" and not _has_ids(event.args or _NO_ARGS) for event in complete):
            self._arrows.add(KINETO_ARROW)
        return complete

    def _halves(self, decoded: list[_Event]) -> list[_Event]:
        """Return the begins, the ends and the two ends of arrows, and note the names of processes on the way."""
        halves = []
        for event in [event for event in decoded if event.ph != "X"]:
            # An end need not repeat its begin's category, so begins of no use are kept until they are paired.
            if event.ph in ("B", "E") or (event.ph in ("s", "f") and event.cat in self._arrows):
                halves.append(event)
            elif event.ph == "M" and event.name == "process_name" and event.args:
                self._process_names[str(event.pid)] = str(event.args.name)
        return halves

    def _fields(self, kept: list[_Event]) -> dict[str, Any]:
        """Return every column of these events but their times."""
        sources, names, threads = self._sources, self._names, self._threads
        arguments = [event.args or _NO_ARGS for event in kept]
        numbers = [names[event.name or ""] for event in kept]
        fields = {
            "source": np.maximum([sources[event.cat] for event in kept], DROPPED),
            "name": numbers,
            "thread": [threads[event.pid, event.tid] for event in kept],
            "sequence": [-1 if args.sequence is None else args.sequence for args in arguments],
            "forward_thread": [args.forward_thread or 0 for args in arguments],
            "correlation": [args.correlation or 0 for args in arguments],
            "external": [args.external or args.old_external or 0 for args in arguments],
        }
        launched_names = self._columns["launched_name"]
        if launched_names or any(args.kernel for args in arguments):
            launched_names.extend([-1] * (len(self._columns["start"]) - len(launched_names)))
            fields["launched_name"] = [names[args.kernel] if type(args.kernel) is str else -1 for args in arguments]
        is_wanted = self._has_inputs_kept
        if len(is_wanted) < len(names):
            is_wanted += map(self._wants_inputs, list(names)[len(is_wanted) :])
        pairs = zip(numbers, arguments, strict=True)
        return fields | {"inputs": [self._signature(args) if is_wanted[number] else -1 for number, args in pairs]}

    def _signature(self, args: _Args) -> int:
        """Return the number of this list of arguments, or -1 if none were recorded."""
        dims = args.old_dims if args.dims is _NOTHING else args.dims
        if dims is _NOTHING:
            return -1
        return self._signatures[b",".join((dims, args.types, args.strides, args.values))]


def _has_ids(args: _Args) -> bool:
    return bool(args.correlation or args.external or args.old_external)


def _with_onnx_names(events: list[_Event]) -> Iterator[_Event]:
    """Name each node of ONNX Runtime after its operator, and leave out the fences around it."""
    for event in events:
        if event.cat != ONNX_NODE:
            yield event
        elif "_fence_" not in (event.name or ""):
            if event.args and event.args.op_name:
                event.name = str(event.args.op_name)
            yield event


def _mark_half(event: _Event, place: int, columns: dict[str, Any]) -> None:
    """Write which half of a pair the event is into its `end`, and an arrow's id into the column that it stands for."""
    if marker := _HALVES[event.ph]:
        columns["end"][place] = marker
    if event.ph not in ("s", "f") or not (isinstance(event.id, int) or str(event.id).isdecimal()):
        return
    number = int(str(event.id)[-18:])
    if event.cat == KINETO_ARROW:
        columns["external"][place] = number
    else:
        columns["correlation"][place] = number + 1  # 0 stands for none


def _nanoseconds(micros: Column) -> Column:
    whole = np.floor(micros)
    return whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)


def _decode_inputs(signature: bytes) -> Inputs:
    """Return the arguments that `_signature` has kept as JSON, or none if they cannot be decoded."""
    try:
        dims, types, *others = msgspec.json.decode(b"[%b]" % signature.decode(errors="replace").encode())
    except msgspec.MsgspecError:
        return Inputs([])
    if isinstance(dims, str):  # Ascend writes "8,16;\r\n16,4".
        dims = [[int(size) for size in re.findall(r"\d{1,18}", shape)] for shape in dims.split(";")]
        types = [name.strip() for name in types.split(";")] if isinstance(types, str) else None
    return Inputs.fitting(dims if isinstance(dims, list) else [], types, *others)


def _gpus_in(text: bytes) -> dict[str, Gpu]:
    """Return the devices that Kineto lists beside a trace's events, by their ids."""
    listed = _DEVICE_PROPERTIES.search(text)
    try:
        devices = msgspec.json.decode(listed[1], type=list[_DeviceProperties]) if listed else []
    except msgspec.MsgspecError:
        return {}
    return {str(device.id): Gpu(device.name, device.multiprocessors) for device in devices}
