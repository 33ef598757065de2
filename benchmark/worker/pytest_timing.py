"""Times a case with pytest-benchmark's fixture, in pytest's own process.

opperf builds the inputs and the call, and pytest-benchmark does the timing. A *round* here is pytest-benchmark's: one
or more calls that it times as a whole.
"""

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
from benchmark.process.cores import BusyMachineWarning, fewer_threads_warning, free_cores
from benchmark.process.worker import loading
from benchmark.process.worker.devices import choose_device
from benchmark.process.worker.failures import classify
from benchmark.rules.user_rules import USER_RULES

_OPTIONS = ("ctx", "dtype", "threads")  # pytest's command line has each as --opperf-NAME
# The settings that `benchmark_op` takes. The others need a process of their own.
_KEYWORDS = dict.fromkeys(
    [*_OPTIONS, "device", *(name for name, setting in SETTINGS.items() if not setting.of_process)]
)


def settings_combinations(config: pytest.Config, given: Mapping[str, Any]) -> list[Settings]:
    """Return every combination of the settings on pytest's command line, over which `given` takes precedence."""
    if wrong := [key for key in given if key not in _KEYWORDS]:
        raise UsageError(
            f"{wrong[0]} is not one of {', '.join(_KEYWORDS)}; an operator's keywords go in kwargs={{...}}"
        )
    options = {name: config.getoption(f"opperf_{name}", None) for name in _OPTIONS}
    return [
        replace(settings, device=choose_device(settings.device), threads=settings.threads or _free_threads())
        for settings in expand_settings({**options, **given})
    ]


def _free_threads() -> int:
    """Return torch's number of threads, lowered with a warning if other work is using the cores."""
    usual = torch.get_num_threads()
    threads = usual if usual == 1 or pytest_session.is_running() else max(free_cores(usual), 1)
    if threads < usual:
        warnings.warn(fewer_threads_warning(threads, usual), BusyMachineWarning, stacklevel=1)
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
    """Time one pass of a call, and return its result. This is the `benchmark_op` fixture."""
    try:
        settings, *others = settings_combinations(config, given)
        if others:
            raise UsageError("benchmark_op takes one value for each setting; parametrize the test for several")
        with _as_case(call, args, kwargs or {}) as case:
            return time_case(fixture, case, settings, "backward" if backward else "forward")
    except UsageError as error:
        raise pytest.fail.Exception(f"opperf: {error}", pytrace=False) from None


@contextlib.contextmanager
def _as_case(call: str | Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Case]:
    """Yield the case for a call's text, or for a function and its arguments, which are registered within the block."""
    nd_operations._load_all()
    if isinstance(call, str) and not args and not kwargs:
        yield selection.identify(Case((parse_call(call),)))
        return
    objects = Objects(as_opperf=True)
    described = objects.call(call if isinstance(call, str) else objects.function(call), args, kwargs)
    with patch.dict(loading.TENSORS, objects.tensors), patch.dict(USER_RULES, objects.rules):
        yield selection.identify(Case((described,)))


def time_case(fixture: Any, case: Case, settings: Settings, direction: str) -> Any:
    """Time one pass of a case, note its details in the fixture's `extra_info`, and return the pass's result.

    The test is skipped where `opperf run` would skip the row.
    """
    assert settings.threads is not None
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        subject = _open_or_skip(case, settings, direction)
        if pytest_session.is_running():
            pytest_session.time_operator(subject)
            return fixture(subject.workload.call)
        stretch = 1 if getattr(fixture, "disabled", False) else _adapt_pass(subject)
        _describe_case(fixture, subject, case, direction)
        flags = {Flag.FRESH_VALUES: subject.workload.rotates_inputs, Flag.UNEVEN: stretch > 1}
        waiting = waiting_from_now()
        with subject.workload.mode():
            returned = _time(fixture, subject.workload, stretch)
        if waiting() >= CONTENDED:  # the times are pytest-benchmark's by now, and cannot be withheld
            flags[Flag.BUSY] = True
            message = f"Other processes were using the CPU during {case.text}, so its time may be far too long."
            warnings.warn(message, BusyMachineWarning, stacklevel=1)
        if any(flags.values()):
            fixture.extra_info["flags"] = [flag.value for flag, applies in flags.items() if applies]
        return returned
    finally:
        torch.set_num_threads(threads)


def _describe_case(fixture: Any, subject: CallSubject, case: Case, direction: str) -> None:
    """Put the case and its settings into what pytest-benchmark saves."""
    fixture.group = fixture.group or case.op
    fixture.extra_info.update(
        {"opperf": VERSION, "case": case.text, "op": case.op, "category": case.category, "pass": direction},
        shapes=[list(spec.shape) for spec in subject.prepared.specs[0]],
        resolved=subject.facts.resolved,
        torch=str(torch.__version__),
        **subject.settings.as_dict(),
    )


def _open_or_skip(case: Case, settings: Settings, direction: str) -> CallSubject:
    """Build the case's subject and open its pass, or skip the test if that cannot run here."""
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


def _adapt_pass(subject: CallSubject) -> int:
    """Give the pass changing values if it needs them, and return how many calls a round should have.

    That is more than one if only some calls pay a cost, such as a periodic flush, so that each round includes it.
    """
    examined = behaviour.examine(subject, tries_values=subject.settings.inputs == "fresh")
    subject.adapt(maps_blocks=False, value_sets=examined.value_sets, weight_sets=1)
    if not subject.facts.runs_users_code or subject.workload.cold:
        return 1
    return stretches.scan(subject.workload.time_singly, examined.call_us).stretch


def _time(fixture: Any, workload: Workload, stretch: int = 1) -> Any:
    """Have the fixture time the workload, in rounds of `stretch` calls, and return a call's result."""
    wait = workload.device.wait
    function = workload.function

    def synchronised(*frame: Any) -> Any:
        result = function(*frame)
        assert wait is not None
        wait()
        return result

    def prepare() -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Do the untimed work before a call, and return its arguments as pytest-benchmark's `setup` does."""
        (frame,) = next(workload.bursts(1, singly=True))
        if wait is not None:
            wait()
        return frame, {}

    target = function if wait is None else synchronised
    if workload.restore or workload.rewind or workload.cold:
        return _time_with_setup(fixture, target, prepare, stretch)
    if workload.rotates_inputs:
        frames = itertools.cycle(workload.frames)
        return _time_back_to_back(fixture, lambda: target(*next(frames)), (), stretch)
    return _time_back_to_back(fixture, target, prepare()[0], stretch)


def _time_back_to_back(fixture: Any, target: Callable[..., Any], arguments: tuple[Any, ...], stretch: int) -> Any:
    """Time calls that need no work between them."""
    if stretch == 1:
        return fixture(target, *arguments)
    rounds = _rounds_for(fixture, lambda: [target(*arguments) is None for _ in range(stretch)])
    return fixture.pedantic(target, arguments, rounds=rounds, iterations=stretch)


def _time_with_setup(fixture: Any, target: Callable[..., Any], prepare: Callable[[], Any], stretch: int) -> Any:
    """Time calls that each need untimed work first, such as restoring their inputs or flushing the caches."""
    if stretch == 1:  # a round is one call
        rounds = _rounds_for(fixture, lambda: target(*prepare()[0]))
        return fixture.pedantic(target, setup=prepare, rounds=rounds, warmup_rounds=1)
    # pytest-benchmark has no set-up between the calls of a round, so its clock is stopped for that.
    clock = getattr(fixture, "_timer", time.perf_counter)
    stopped_seconds = 0.0

    def prepared_call() -> Any:
        nonlocal stopped_seconds
        start = clock()
        frame = prepare()[0]
        stopped_seconds += clock() - start
        return target(*frame)

    rounds = _rounds_for(fixture, lambda: [prepared_call() is None for _ in range(stretch)])
    with patch.object(fixture, "_timer", lambda: clock() - stopped_seconds, create=True):
        return fixture.pedantic(prepared_call, rounds=rounds, iterations=stretch)


def _rounds_for(fixture: Any, one_round: Callable[[], Any]) -> int:
    """Return as many rounds as fit the fixture's time. pytest-benchmark does not choose that in its pedantic mode."""
    start = time.perf_counter()
    one_round()
    affordable = getattr(fixture, "_max_time", 1.0) / max(time.perf_counter() - start, 1e-5)
    return max(int(affordable), getattr(fixture, "_min_rounds", 5))
