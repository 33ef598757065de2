"""Finds the state that a user's function or module carries from call to call, and rewinds it between calls.

A snapshot around the first call shows what it changes. Most calls change nothing, and then nothing more is done. For
the others, a few untimed calls tell these apart:

    what changes                                             example                        it is
    a tensor that is read, and replaced by a larger one      a dynamic key-value cache      rewound
    a tensor that is written to, along with a position       a static cache                 rewound
    a container or a tensor that changes in each call        a list that grows              rewound
    a number on which shapes or indices depend               a position                     rewound
    something that only the first call changes               a table that is filled once    left: it is warm-up
    a number, log or result that leaves the operators alone  a count of calls               left running

The first two are recognised without ever calling on the changed state. A count is left running because it may stand for
a cost that every hundredth call pays, which belongs in the time. What training changes is left too; see `Snapshot`.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.base.errors import Unsupported
from benchmark.base.worker import torch_private
from benchmark.calls.worker import outputs
from benchmark.calls.worker.snapshot import ABSENT, SCALARS, Change, Snapshot

_LEAST_PROBES = 3  # calls in a row whose operators are compared
_MOST_PROBES = 32  # enough to see a length that grows by a block every few calls
_PROBING_SECONDS = 0.1  # after which no more than the least are made
_MOST_POSITIONS = 256  # a larger tensor of integers is data, and not a position for each sequence of a batch

_rewinding: weakref.WeakSet[CallState] = weakref.WeakSet()


def rewind_all() -> None:
    """Rewind the state of every call in this process. Two sides of a comparison may share theirs."""
    for state in _rewinding:
        state.rewind()


def forget_all() -> None:
    """Have `rewind_all` leave alone the state that is known so far, whose objects go back to their owner."""
    _rewinding.clear()


class _Probe(NamedTuple):
    """What one untimed call has done."""

    shapes: int  # a hash of its operators, with the shapes of their tensors
    integers: int  # a hash of their integer arguments, such as indices
    storages: set[int]  # the addresses of all that it has given to an operator
    results: list[Tensor]


class CallState:
    """The state that a call changes in `roots` and all that they lead to. It is empty until a call has been watched."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._changes: dict[Hashable, Change] = {}
        self._earlier: dict[Hashable, Change] = {}  # of another call of the same code; see `follow`
        self.is_known = not roots
        self.was_changed = False  # by the first call, if only in ways that need no rewinding
        self.steers_results = False  # left running, it gives other results, and it is no cache that is known to do so

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the variables that are rewound."""
        return tuple(dict.fromkeys(change.name for change in self._changes.values()))

    @property
    def rewinder(self) -> Callable[[], None] | None:
        """`rewind`, or None if there is nothing to rewind."""
        return self.rewind if self._changes else None

    def rewind(self) -> None:
        """Put the state back to where it was before the first call."""
        for change in self._changes.values():
            change.undo()

    def follow(self, earlier: CallState) -> None:
        """Rewind whatever an earlier call of the same code has shown to be state.

        On some inputs that cannot be seen: a recurrent state that saturates changes only once, as warm-up does.
        """
        self._earlier = earlier._earlier or earlier._changes

    @contextlib.contextmanager
    def running_on(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """Let the block make several calls in a row from the first state, and then undo all that they have changed."""
        rewind_all()
        start = Snapshot(self._roots, inputs)
        try:
            yield
        finally:
            start.restore()

    def learn(self, call: Callable[[], Any], inputs: Iterable[Tensor]) -> None:
        """Make a first call and watch it, unless one has been watched."""
        if not self.is_known:
            with self.watching(call, inputs):
                call()

    @contextlib.contextmanager
    def watching(self, call: Callable[[], Any], inputs: Iterable[Tensor]) -> Iterator[None]:
        """Watch the first call, which the block makes, and then find out what has to be rewound.

        `call` makes another such call. `inputs` are restored by other means. Raises `Unsupported` if state that cannot
        be restored changes the work.
        """
        if self.is_known:
            self.rewind()
            yield
            return
        rewind_all()
        inputs = list(inputs)
        start = Snapshot(self._roots, inputs)
        try:
            yield
        except BaseException:  # another side may share what the unfinished call has changed
            start.restore()
            start.restore_statistics()
            raise
        if changes := start.changes():
            self.was_changed = True
            known = _by_key(change for change in changes if change.key in self._earlier)
            self._changes = self._choose(start, changes, call, inputs) | known
            _rewinding.add(self)
            self.rewind()
        if start.opaque:
            self._require_steady_work(call, start.opaque)
        self.is_known = True

    def _choose(
        self, start: Snapshot, changes: list[Change], call: Callable[[], Any], inputs: list[Tensor]
    ) -> dict[Hashable, Change]:
        """Return those of the first call's changes that have to be undone after each call."""
        start.restore()
        try:
            first = _probe(call)
        except Exception:  # it cannot be watched, or it works only once, which the next call will report
            return _by_key(start.changes() + changes)
        changes = start.changes()
        known = _of_a_cache(changes, first)
        if len(known) == len(changes):
            return known
        self._changes = known
        self.rewind()
        warm = Snapshot(self._roots, inputs)
        try:
            latest = _probe(call)
            again = warm.changes()
            logs = {change.owner for change in changes if change.is_log}
            unknown = [change for change in again if change.key not in known]
            carried = [change for change in unknown if change.owner not in logs and _is_carried(change, latest)]
            if not carried:
                later = _probes(self._rewound(call)) if unknown else []
                if not later or not _keeps_changing([(probe.shapes, probe.integers) for probe in later]):
                    warm.restore()  # a count goes on as if only the first call had been made
                    return known
                latest = later[-1]
        except Exception:  # the call cannot go on from where it has left its state
            warm.restore()
            return _by_key(changes)
        self.steers_results = not known and not _are_equal(first.results, latest.results)
        warm.restore()
        return _without_warm_up(_by_key(changes), {*known, *_by_key(again)}, carried)

    def _rewound(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that rewinds the state, and then makes the call."""

        def rewound() -> Any:
            self.rewind()
            return call()

        return rewound

    def _require_steady_work(self, call: Callable[[], Any], opaque: Sequence[str]) -> None:
        """Raise `Unsupported` if the operators or their shapes differ from call to call, though all else is rewound."""
        shapes = [probe.shapes for probe in _probes(self._rewound(call))]
        self.rewind()
        differing = sum(earlier != later for earlier, later in itertools.pairwise(shapes))
        if 2 * differing >= len(shapes) or _keeps_changing(shapes):
            raise Unsupported(
                f"its work changes from call to call, and {' or '.join(opaque[:3])} cannot be put back between calls;"
                " pass what it gives as an argument, or make it anew in each call"
            )


def _by_key(changes: Iterable[Change]) -> dict[Hashable, Change]:
    return {change.key: change for change in changes}


def _without_warm_up(
    first: dict[Hashable, Change], recurring: set[Hashable], carried: Sequence[Change]
) -> dict[Hashable, Change]:
    """Return the first call's changes without those that only fill something once.

    `recurring` are the keys of those that later calls make too, and `carried` are the second call's that matter. A
    cache that starts empty is set up by the first call and grows in the second, so that is undone as well.
    """
    if any(change.key not in first and change.old is not ABSENT for change in carried):
        return first
    started_empty = [first[c.key] for c in carried if c.key in first and _is_empty(first[c.key].old)]
    owners = {change.owner for change in started_empty}
    return {
        key: change
        for key, change in first.items()
        if key in recurring or (change.owner in owners and type(change.new) in SCALARS)
    }


def _is_empty(value: Any) -> bool:
    return value is None or value is ABSENT or (isinstance(value, Tensor) and not value.numel())


def _of_a_cache(changes: Sequence[Change], probe: _Probe) -> dict[Hashable, Change]:
    """Return the changes that show a cache moving on, with the numbers and the writes that go with them, or none."""
    written = [change for change in changes if change.old is change.new]
    numbers = [change for change in changes if type(change.old) is type(change.new) is int]
    positions = [c for c in written if not c.old.is_floating_point() and c.old.numel() <= _MOST_POSITIONS]
    grown = [c for c in changes if _was_read(c, probe) and _form(c.old) != _form(c.new) and type(c.old) is not dict]
    if grown or (written and numbers) or 0 < len(positions) < len(written):
        replaced = [change for change in changes if _was_read(change, probe) and type(change.old) is not dict]
        return _by_key(written + numbers + replaced)
    return {}


def _is_carried(change: Change, probe: _Probe) -> bool:
    """Return whether a change is more than a count or a kept result: it grows, or the next call builds on it."""
    return _form(change.old) != _form(change.new) or _was_read(change, probe) or change.old is change.new


def _was_read(change: Change, probe: _Probe) -> bool:
    """Return whether the call has given a tensor of the variable's old value to an operator."""
    return not probe.storages.isdisjoint(map(_address, outputs.tensors_in(change.old)))


def _form(value: Any) -> Any:
    """Return what is left of a value without its numbers: shapes, lengths and types."""
    if isinstance(value, Tensor):
        return None if value.is_nested else value.shape
    if isinstance(value, dict | list | tuple):
        return [_form(item) for item in (value.values() if isinstance(value, dict) else value)]
    return len(value) if isinstance(value, str | bytes) else type(value)


def _address(tensor: Tensor) -> int | None:
    """Return the address of a plain tensor's storage, or None if it has none."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_plain else None


def _keeps_changing(works: Sequence[Hashable]) -> bool:
    """Return whether the work of successive calls moves on. It does not if it recurs, or changes only once."""
    kinds = len(set(works))
    quarter = max(len(works) // 4, 1)
    return kinds > 2 and (2 * kinds > len(works) or set(works[:quarter]).isdisjoint(works[-quarter:]))


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Return whether two calls' results agree, but for the rounding by which a device's runs may differ."""
    return _form(first) == _form(second) and all(
        torch.allclose(a.to(torch.complex128), b.to(torch.complex128), rtol=1e-2, atol=1e-4, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _probes(call: Callable[[], Any]) -> list[_Probe]:
    """Watch several calls in a row. Only the last keeps its results."""
    end = time.monotonic() + _PROBING_SECONDS
    probes = [_probe(call)]
    while len(probes) < _LEAST_PROBES or (len(probes) < _MOST_PROBES and time.monotonic() < end):
        probes[-1].results.clear()
        probes.append(_probe(call))
    return probes


def _probe(call: Callable[[], Any]) -> _Probe:
    """Make one call and watch its operators. Each draws the same random numbers, so only state can tell them apart."""
    python_state = random.getstate()
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, python_state)
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []))
        if torch_private.has_loaded_compiler():  # compiled code would be compiled again for the watching mode
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with _OperatorLog() as log:
            result = call()
    results = [tensor.clone() for tensor in outputs.plain(result)]
    return _Probe(hash(tuple(log.shapes)), hash(tuple(log.integers)), log.storages, results)


class _OperatorLog(torch_private.TorchDispatchMode):
    """A dispatch mode that notes each operator with its arguments, and the shapes of its results."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Any] = []
        self.integers: list[Any] = []
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.shapes.append(func)
        for leaf in outputs.leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self.shapes.append(_form(leaf))
                if address := _address(leaf):
                    self.storages.add(address)
            elif type(leaf) is int:
                self.integers.append(leaf)
        result = func(*args, **(kwargs or {}))
        self.shapes += map(_form, outputs.tensors_in(result))
        return result
