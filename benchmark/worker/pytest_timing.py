"""Times a case with pytest-benchmark's fixture, in pytest's own process."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import pytest
import torch

from benchmark import nd_operations
from benchmark.analysis.noise import CONTENDED
from benchmark.base.errors import UsageError
from benchmark.base.settings import SETTINGS, Settings, expand_settings
from benchmark.base.version import VERSION
from benchmark.base.vocabulary import Flag, Status
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import selection
from benchmark.commands.shared.objects import Objects
from benchmark.measure import stretches
from benchmark.measure.worker import behaviour, pytest_session
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.measure.worker.timer import Workload, waiting_from_now
from benchmark.process.cores import BusyMachineWarning, fewer_threads, free_cores
from benchmark.process.worker import loading
from benchmark.process.worker.devices import choose_device
from benchmark.process.worker.failures import classify
from benchmark.rules.user_rules import USER_RULES

_OPTIONS = ("ctx", "dtype", "threads")
_KEYWORDS = dict.fromkeys([*_OPTIONS, "device", *(name for name, one in SETTINGS.items() if not one.of_process)])


def settings_of(config: pytest.Config, given: Mapping[str, Any]) -> list[Settings]:
    """Every combination of the command line's settings, over which `given` takes precedence."""
    if wrong := [key for key in given if key not in _KEYWORDS]:
        raise UsageError(
            f"{wrong[0]} is not one of {', '.join(_KEYWORDS)}; an operator's keywords go in kwargs={{...}}"
        )
    options = {name: config.getoption(f"opperf_{name}", None) for name in _OPTIONS}
    return [
        replace(one, device=choose_device(one.device), threads=one.threads or _free_threads())
        for one in expand_settings({**options, **given})
    ]


def _free_threads() -> int:
    usual = torch.get_num_threads()
    threads = usual if usual == 1 or pytest_session.is_running() else max(free_cores(usual), 1)
    if threads < usual:
        warnings.warn(fewer_threads(threads, usual), BusyMachineWarning, stacklevel=1)
    return threads


def time_call(
    fixture: Any,
    config: pytest.Config,
    call: str | Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **given: Any,
) -> Any:
    """What the `benchmark_op` fixture does."""
    try:
        settings, *others = settings_of(config, given)
        if others:
            raise UsageError("benchmark_op takes one value for each setting; parametrize the test for several")
        with _case_of(call, args, kwargs or {}) as case:
            return time_case(fixture, case, settings, "backward" if backward else "forward")
    except UsageError as error:
        raise pytest.fail.Exception(f"opperf: {error}", pytrace=False) from None


@contextlib.contextmanager
def _case_of(call: str | Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Case]:
    nd_operations._load_all()
    if isinstance(call, str) and not args and not kwargs:
        yield selection.identify(Case((parse_call(call),)))
        return
    objects = Objects(as_opperf=True)
    described = objects.call(call if isinstance(call, str) else objects.function(call), args, kwargs)
    with patch.dict(loading.TENSORS, objects.tensors), patch.dict(USER_RULES, objects.rules):
        yield selection.identify(Case((described,)))


def time_case(fixture: Any, case: Case, settings: Settings, direction: str) -> Any:
    """Skips the test where `opperf run` would skip the row. Returns what the pass returns."""
    assert settings.threads is not None
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        subject = _opened(case, settings, direction)
        if pytest_session.is_running():
            pytest_session.time_operator(subject)
            return fixture(subject.workload.call)
        stretch = 1 if getattr(fixture, "disabled", False) else _suit_conditions(subject)
        fixture.group = fixture.group or case.op
        fixture.extra_info.update(
            {"opperf": VERSION, "case": case.text, "op": case.op, "category": case.category, "pass": direction},
            shapes=[list(spec.shape) for spec in subject.prepared.specs[0]],
            resolved=subject.facts.resolved,
            torch=str(torch.__version__),
            **settings.as_dict(),
        )
        flags = {Flag.FRESH_VALUES: subject.workload.rotates_inputs, Flag.UNEVEN: stretch > 1}
        waiting = waiting_from_now()
        with subject.workload.mode():
            returned = _time(fixture, subject.workload, stretch)
        if waiting() >= CONTENDED:  # the times are pytest-benchmark's by now, and cannot be withheld
            flags[Flag.BUSY] = True
            message = f"Other work kept the threads of {case.text} waiting for a core, so its time may be far too long."
            warnings.warn(message, BusyMachineWarning, stacklevel=1)
        if any(flags.values()):
            fixture.extra_info["flags"] = [flag.value for flag, applies in flags.items() if applies]
        return returned
    finally:
        torch.set_num_threads(threads)


def _opened(case: Case, settings: Settings, direction: str) -> CallSubject:
    subject = None
    try:
        subject = CallSubject(case, settings, seed=0)
        subject.device.make_current()
        opened = subject.open(direction)
    except Exception as error:
        failure = classify(error, subject.fails_only_by_dtype if subject else None)
        if failure.status != Status.SKIPPED:
            raise
        pytest.skip(failure.reason)
    if opened is None:
        pytest.skip("it has no backward")
    return subject


def _suit_conditions(subject: CallSubject) -> int:
    """Give the pass changing values if it needs them, and return the calls that hold its rare costs."""
    found = behaviour.examine(subject, tries_values=subject.settings.inputs == "fresh")
    subject.adapt(maps_blocks=False, value_sets=found.value_sets, weight_sets=1)
    if not subject.facts.runs_users_code or subject.workload.cold:
        return 1
    return stretches.scan(subject.workload.time_singly, found.call_us).stretch


def _time(fixture: Any, workload: Workload, stretch: int = 1) -> Any:
    wait, function = workload.device.wait, workload.function

    def synchronised(*frame: Any) -> Any:
        result = function(*frame)
        assert wait is not None
        wait()
        return result

    def prepare() -> tuple[tuple[Any, ...], dict[str, Any]]:
        (frame,) = next(workload.bursts(1, singly=True))
        if wait is not None:
            wait()
        return frame, {}

    target = function if wait is None else synchronised
    if workload.restore is None and not workload.cold:
        frames = itertools.cycle(workload.frames)
        timed, arguments = (lambda: target(*next(frames)), ()) if workload.rotates_inputs else (target, prepare()[0])
        if stretch == 1:
            return fixture(timed, *arguments)
        rounds = _rounds_for(fixture, lambda: [timed(*arguments) is None for _ in range(stretch)])
        return fixture.pedantic(timed, arguments, rounds=rounds, iterations=stretch)
    if stretch == 1:  # each call needs untimed work before it, so a round is one call
        rounds = _rounds_for(fixture, lambda: target(*prepare()[0]))
        return fixture.pedantic(target, setup=prepare, rounds=rounds, warmup_rounds=1)
    # pytest-benchmark has no set-up between the calls of a round, so its clock is stopped for that.
    clock, stopped_seconds = getattr(fixture, "_timer", time.perf_counter), [0.0]

    def prepared_call() -> Any:
        start = clock()
        frame = prepare()[0]
        stopped_seconds[0] += clock() - start
        return target(*frame)

    rounds = _rounds_for(fixture, lambda: [prepared_call() is None for _ in range(stretch)])
    with patch.object(fixture, "_timer", lambda: clock() - stopped_seconds[0], create=True):
        return fixture.pedantic(prepared_call, rounds=rounds, iterations=stretch)


def _rounds_for(fixture: Any, one_round: Callable[[], Any]) -> int:
    """Return as many rounds as fit the fixture's time. pytest-benchmark does not choose that in its pedantic mode."""
    start = time.perf_counter()
    one_round()
    affordable = getattr(fixture, "_max_time", 1.0) / max(time.perf_counter() - start, 1e-5)
    return max(int(affordable), getattr(fixture, "_min_rounds", 5))
