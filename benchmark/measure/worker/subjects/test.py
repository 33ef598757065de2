"""A test of pytest-benchmark's in a worker: the function that it hands to its fixture, as a workload."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from benchmark.base.garbage import without_collection
from benchmark.base.settings import Settings
from benchmark.base.vocabulary import Flag
from benchmark.calls.cases import TestCase
from benchmark.calls.worker.program import define
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.timer import Workload
from benchmark.process.messages import CaseFacts, Opened


class Benchmarked(NamedTuple):
    """What a test has passed to `benchmark(...)` or `benchmark.pedantic(...)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    setup: Callable[[], Any] | None = None
    teardown: Callable[..., Any] | None = None
    disables_gc: bool = False


class TestSubject(Subject[TestCase]):
    """A test that uses pytest-benchmark's fixture, or `benchmark_op`.

    `pytest_session` runs the test up to its benchmark, and holds it there while the subject is timed.
    """

    def __init__(self, case: TestCase, settings: Settings, seed: int, facts: CaseFacts | None = None) -> None:
        super().__init__(case, settings, seed, facts)
        self.facts.runs_users_code = True
        self.benchmarked: Benchmarked | None = None
        self.operator: Subject[Any] | None = None  # the open pass of a test that uses `benchmark_op`
        self.late_failure: Exception | None = None  # of the test's part after its benchmark
        self._needs_teardown = False
        self._setup_us = 0.0

    def open(self, direction: str) -> Opened | None:
        if self.operator and self.operator.direction == direction:
            self.workload, self.rotation_calls = self.operator.workload, self.operator.rotation_calls
        elif self.benchmarked and direction == "forward":
            self.workload = self._workload_for(self.benchmarked)
        else:
            return None
        opened = self._describe_opened(self.workload.time(1))
        return opened._replace(untimed_us=self._setup_us if self._setup_us > opened.first_us else 0)

    def _workload_for(self, benchmarked: Benchmarked) -> Workload:
        """Return the test's function as a workload, with its set-up and teardown outside the timing."""
        function, loop = define("f(*args, **kwargs)", ["args", "kwargs"], {"f": benchmarked.function})
        restore = self._set_up if benchmarked.setup or benchmarked.teardown else None
        mode = without_collection if benchmarked.disables_gc else contextlib.nullcontext
        return self._make_workload(function, loop, [(benchmarked.args, benchmarked.kwargs)], mode=mode, restore=restore)

    def _set_up(self) -> None:
        """Tear the last call down and set the next one up, outside the timing."""
        assert self.benchmarked is not None
        start = time.perf_counter_ns()
        self.tear_down()
        if self.benchmarked.setup and (arguments := self.benchmarked.setup()):
            self.workload.frames[0] = tuple(arguments)
        self._needs_teardown = True
        self._setup_us = (time.perf_counter_ns() - start) / 1000

    def tear_down(self) -> None:
        """Run the test's teardown for the last call, if it has one and that has not run yet."""
        if self._needs_teardown and self.benchmarked and self.benchmarked.teardown:
            args, kwargs = self.workload.frames[0]
            self.benchmarked.teardown(*args, **kwargs)
        self._needs_teardown = False

    def adapt(self, maps_blocks: bool, value_sets: int, weight_sets: int) -> None:
        if self.operator:
            self.operator.adapt(maps_blocks, value_sets, weight_sets)
            self.workload = self.operator.workload
        super().adapt(maps_blocks, value_sets, weight_sets)

    def on_copies_then_new_values(self, variant: int) -> Workload | None:
        return self.operator.on_copies_then_new_values(variant) if self.operator else None

    def outputs(self) -> list[Tensor]:
        """Return nothing to compare, since a test checks its own results."""
        return []

    def flags(self) -> list[Flag]:
        """Raise the failure of the test's part after its benchmark, if there is one. A test has no flags.

        Flags are requested once the test has ended, so this is the first place where that failure can show.
        """
        if self.late_failure:
            raise self.late_failure
        return []
