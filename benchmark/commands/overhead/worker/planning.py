"""Answers the requests of `overhead` in a worker: it finds tiny calls, makes them larger, and profiles rungs."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmark.analysis.stats import tidy
from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, describe
from benchmark.base.garbage import without_collection
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call, has_only_functions, tensors_of, walk, with_tensors
from benchmark.calls.worker import operators, selection
from benchmark.commands.overhead.rungs import PLAIN, RungCase
from benchmark.commands.overhead.worker.subject import RungSubject
from benchmark.measure.worker import profiling
from benchmark.measure.worker.timer import Workload
from benchmark.process.worker import process_state

_ONE = T([1, 1])
_FACTORS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)  # squared, of the elements
_MOST_ELEMENTS = {True: 2**20, False: 2**24}  # on the CPU, and elsewhere
_ENOUGH = 5  # sizes end once a call takes this many times as long as the smallest: far enough to see the slope
_TABLE_CALLS = 50  # in each of the profiler's sessions
_TABLE_SESSIONS = 5  # of which the median is taken


def _workload_of(case: Case, settings: Settings, rung: str = PLAIN) -> Workload:
    """Prepare a rung of a case and call it once, so that a bad call raises. Return its workload."""
    process_state.apply(settings, seed=0)
    subject = RungSubject(RungCase(case.calls, op=case.op, rung=rung), settings, seed=0)
    subject.open("forward")
    return subject.workload


def tiny_case(wanted: str | Case, settings: Settings) -> Case:
    """Return a user's call as it is, or for an operator's name the first likely call on 1x1 tensors that works."""
    if isinstance(wanted, Case):
        return _require_single_call(selection.identify(wanted))
    name, errors = operators.canonical(wanted), []
    for call in _likely_calls(name, settings):
        case = _require_single_call(selection.identify(Case((call,))))
        try:
            _workload_of(case, settings)
        except Exception as error:
            errors.append(error)
        else:
            return case
    cause = describe(next((error for error in errors if not isinstance(error, TypeError)), errors[0]))
    raise UsageError(f"found no call of {name} on 1x1 tensors; write one, as in '{name}(T([1, 1]), ...)' ({cause})")


def _require_single_call(case: Case) -> Case:
    """Return the case if it is one call of one plain function, and else raise UsageError."""
    if not has_only_functions(case.calls[0]):
        raise UsageError(
            "overhead tries methods and other forms itself; give the function, as in 'add(T([1]), T([1]))'"
        )
    if len(case.calls) > 1 or sum(isinstance(node, Call) for node in walk(case.calls[0])) > 1:
        raise UsageError(f"overhead takes one operator a call, not {case.text}; wrap several in a function to --load")
    rule = operators.rule_of(case.calls[0].op)
    if rule and rule.setup:
        raise UsageError(f"{case.op} is a composite with state of its own, not one call; time it with opperf run")
    return case


def _likely_calls(name: str, settings: Settings) -> Iterator[Call]:
    """Yield calls of an operator on tiny tensors, the likeliest to work first. Its catalogue entry gives hints."""
    rule = operators.rule_of(name)
    usual = next(iter(rule.calls("quick", dtype_of(settings.dtype).kind)), None) if rule else None
    specs = tensors_of(usual) if usual else []
    if usual and not specs:
        yield from (Call(name, (size,)) for size in ([1, 1], 1))
    elif usual and any(spec.dtype or len(spec.shape) > 2 for spec in specs):
        with contextlib.suppress(UsageError):
            yield with_tensors(usual, [_shrunk(spec) for spec in specs])
    elif usual and len(specs) == len(usual.args):
        yield Call(name, (_ONE,) * len(specs))
    for arguments in ([], [_ONE], [_ONE, _ONE], [[-1]], [0], [[1]], [0, 1], [[0, 1]], [1]):
        yield Call(name, (_ONE, *arguments))
    yield Call(name, ([_ONE, _ONE],))
    if usual and specs:
        with contextlib.suppress(UsageError):
            yield with_tensors(usual, [_shrunk(spec) for spec in specs])


def _shrunk(spec: T) -> T:
    """Return a tensor with the same number of dimensions, each of size 1. Indices become 0."""
    is_index = spec.dtype is not None and dtype_of(spec.dtype).kind == "int" and isinstance(spec.values, tuple)
    return T([1] * len(spec.shape), spec.dtype, values=(0, 1) if is_index else spec.values)


# Ways to make a call's tensors larger, from a shape, the tensor's number and a factor.
_GROWTHS: tuple[Callable[[list[int], int, int], list[int]], ...] = (
    lambda shape, number, n: [*shape[:-2], *(size * n for size in shape[-2:])],
    lambda shape, number, n: [size * n * n for size in shape[:1]] + shape[1:],
    lambda shape, number, n: [size * (1 if number else n * n) for size in shape[:1]] + shape[1:],
)


def elements(call: Call) -> int:
    """Return the number of elements of the call's largest input."""
    return max((math.prod(spec.shape) for spec in tensors_of(call)), default=0)


def sizes(case: Case, settings: Settings) -> list[tuple[int, Case]]:
    """Return the case and larger ones, each with the elements of its largest input, or nothing if it cannot grow."""
    for growth in _GROWTHS:
        cases: list[tuple[int, Case]] = []
        with contextlib.suppress(Exception):
            cases += _grown(case, settings, growth)
        if len({count for count, _ in cases}) >= 3:
            return cases
    return []


def _grown(case: Case, settings: Settings, growth: Callable[..., list[int]]) -> Iterator[tuple[int, Case]]:
    """Yield the case at growing sizes, with their elements, until the work clearly outweighs the overhead."""
    call, times = case.calls[0], []
    for factor in (1, *_FACTORS):
        specs = [spec._with(shape=growth(list(spec.shape), n, factor)) for n, spec in enumerate(tensors_of(call))]
        larger = replace(case, calls=(with_tensors(call, specs),))
        if elements(larger.calls[0]) > _MOST_ELEMENTS[settings.device == "cpu"]:
            return
        workload = _workload_of(larger, settings)
        times.append(min(workload.time(3) for _ in range(4)))
        yield elements(larger.calls[0]), larger
        if len(times) >= 4 and times[-2] > 2 * times[0] and times[-1] > _ENOUGH * times[0]:
            return


def table(case: RungCase, settings: Settings) -> list[dict[str, Any]]:
    """Return the profiler's events in one call of a rung, by self CPU time.

    Each figure is a median over sessions, so that a pause does not count.
    """
    workload = _workload_of(case, settings, PLAIN if case.rung == "profiler" else case.rung)  # sessions do not nest
    workload.time(_TABLE_CALLS)
    seen: defaultdict[str, list[list[float]]] = defaultdict(list)
    calls = len(workload.frames) if workload.restore else _TABLE_CALLS
    for _ in range(_TABLE_SESSIONS):
        workload.position = 0
        with without_collection(), workload.mode():
            burst = next(workload.bursts(calls))  # restores a mutated input, which must not be among the events
            with profiling.session() as session:
                workload.loop(burst, workload.clock, None)
        for event in session.key_averages():
            if event.device_type == torch.autograd.DeviceType.CPU:
                seen[event.key].append([event.count, event.self_cpu_time_total, event.cpu_time_total])
    events: list[dict[str, Any]] = []
    for name, sessions in seen.items():
        medians = [tidy(statistics.median(totals) / calls) for totals in zip(*sessions, strict=True)]
        events.append({"name": name, **dict(zip(("calls", "self_cpu_us", "cpu_us"), medians, strict=True))})
    return sorted(events, key=lambda event: -event["self_cpu_us"])
