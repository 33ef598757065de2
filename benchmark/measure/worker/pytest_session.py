"""Runs a project's pytest-benchmark tests in a worker, one at a time and as the parent asks.

pytest collects them with the project's own configuration, fixtures and parameters. When a test calls its `benchmark`
fixture, the worker times the function from inside that call. The test then gets the function's result, and goes on.
"""

from __future__ import annotations

import contextlib
import io
import os
import random
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmark.base.errors import Unsupported, UsageError, one_line
from benchmark.calls.cases import Case, TestCase
from benchmark.measure.worker.subjects.base import Subject
from benchmark.measure.worker.subjects.test import Benchmarked, TestSubject
from benchmark.process import requests
from benchmark.process.worker import process_state
from benchmark.process.worker.conversation import Conversation

# Options of pytest and its plugins that a project's configuration may set, and that would disturb the timing or write
# to the project.
_OVERRIDDEN: dict[str, Any] = {
    **dict.fromkeys(("benchmark_autosave", "benchmark_save", "benchmark_json", "benchmark_compare_fail"), None),
    **dict.fromkeys(("benchmark_cprofile", "benchmark_histogram", "xmlpath", "numprocesses"), None),
    **dict.fromkeys(("benchmark_skip", "benchmark_disable", "benchmark_only", "usepdb", "lf", "stepwise"), False),
    **dict.fromkeys(("timeout", "reruns", "maxfail"), 0),
    "benchmark_compare": [],
    "dist": "no",
    "no_cov": True,
}
# Any of these requests lets a test go on from its benchmark.
_END_OF_TIMING = (requests.ListFlags, requests.Release, requests.EndTests)
_pedantic = BenchmarkFixture.pedantic  # pytest-benchmark's own, before `start` replaces it


class _Session:
    """A plugin of pytest's that collects the tests, and then runs each only when the parent asks for it."""

    def __init__(self, conversation: Conversation, wanted: Sequence[str], checkout: str | None) -> None:
        self._conversation = conversation
        self._wanted = wanted  # paths, or ids of tests
        self._checkout = checkout
        self.items: dict[str, pytest.Item] = {}
        self.uncollected: dict[str, str] = {}  # why, by file
        self.has_served = False
        self.early_errors = io.StringIO()  # what pytest prints if it cannot start
        self._reports: list[pytest.TestReport] = []
        self._subject: TestSubject | None = None  # whose test has yet to reach its benchmark

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Iterator[None]:
        """Switch coverage off before it can start."""
        vars(early_config.known_args_namespace)["no_cov"] = True  # pytest-cov starts to trace this early
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        """Override the project's options that do not go with timing."""
        vars(config.option).update({name: value for name, value in _OVERRIDDEN.items() if name in config.option})
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """Keep the reason for each file that cannot be collected."""
        if (report := (yield).get_result()).failed:
            self.uncollected[self._id_of(collector)] = _cause(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Keep the wanted benchmarks, and serve the parent's requests in place of running them all."""
        for item in session.items:
            if "benchmark" in getattr(item, "fixturenames", ()) and self._is_wanted(item):
                self.items[self._id_of(item)] = item
        self.serve()
        return True

    def serve(self) -> None:
        """Tell the parent that the tests are collected, and answer its requests until it ends the session."""
        self.has_served = True
        sys.stderr = sys.__stderr__
        self._conversation.reply_and_serve(until=(requests.EndTests,))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Keep the outcome of each phase of the test that is running."""
        self._reports.append(report)

    def _id_of(self, node: pytest.Collector | pytest.Item) -> str:
        """Return the id that leads to a file or test from the working folder, and that is the same in any checkout."""
        is_outside = self._checkout is not None and not node.path.is_relative_to(self._checkout)
        path = str(node.path) if is_outside else os.path.relpath(node.path)
        _, separator, name = node.nodeid.partition("::")
        return path + separator + name

    def _is_wanted(self, item: pytest.Item) -> bool:
        """Return whether a test lies under one of the wanted paths, or has one of the wanted ids.

        pytest refuses the id of a test that this side lacks, so it is given only files, and the ids count here.
        """
        own = item.nodeid.partition("::")[2]
        for path, _, name in (wanted.partition("::") for wanted in self._wanted):
            is_named = not name or own == name or own.startswith((f"{name}[", f"{name}::"))
            if is_named and item.path.resolve().is_relative_to(Path(path).resolve()):
                return True
        return False

    def run(self, subject: TestSubject) -> None:
        """Run the subject's test, which is timed when it reaches its benchmark. Raise whatever keeps it from that.

        A test that this side lacks is no error: the subject then has no pass.
        """
        test_id = subject.case.test_id
        if test_id in self.uncollected:
            raise UsageError(f"pytest cannot collect it: {self.uncollected[test_id]}")
        if test_id not in self.items:
            for path, cause in self.uncollected.items():
                if test_id.startswith((f"{path}::", f"{path}/")):
                    raise UsageError(f"pytest cannot collect {path}: {cause}")
            return
        self._subject = subject
        problem = self._run_item(self.items[test_id], subject.seed)
        if self._subject:
            self._subject = None
            raise problem or Unsupported("the test does not call its benchmark fixture")
        if isinstance(problem, UsageError):  # it may only have counted the calls, of which timing makes many more
            subject.late_failure = self._run_item(self.items[test_id], subject.seed)

    def _run_item(self, item: pytest.Item, seed: int) -> Exception | None:
        """Run one test with its fixtures, and return its failure or skip as an exception, or None if it passed."""
        _seed_generators(seed)
        self._reports.clear()
        # The next test is not known yet. So fixtures of wider scopes stay until it comes, and end then if they must.
        item.session._setupstate.teardown_exact(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        if failed := [report for report in self._reports if report.failed]:
            return UsageError(_cause(failed[0]))
        skipped = [report for report in self._reports if report.skipped]
        return Unsupported(_cause(skipped[0])) if skipped else None

    @property
    def awaits_benchmark(self) -> bool:
        """True if a test is being run in order to be timed, and has yet to call its fixture."""
        return self._subject is not None

    def hold(self, benchmarked: Benchmarked | None = None, operator: Subject[Any] | None = None) -> None:
        """Serve the requests that time this function or operator, if its test is being run for that."""
        if (subject := self._subject) is None:
            return
        self._subject = None
        subject.benchmarked = benchmarked
        subject.operator = operator
        self._conversation.reply_and_serve(until=_END_OF_TIMING)
        subject.tear_down()


def _cause(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Return why a test or a file failed or was skipped, in one line."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return one_line(crash.message)
    errors = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return one_line(errors[-1] if errors else report.longreprtext)


def _seed_generators(seed: int) -> None:
    """Seed Python's, torch's and NumPy's generators, so that both sides get equal inputs.

    That does not reach a generator which a test makes itself.
    """
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _call_fixture(fixture: Any, /, function_to_benchmark: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for `benchmark(function, *args, **kwargs)`."""
    return _call_pedantic(fixture, function_to_benchmark, args, kwargs)


def _call_pedantic(
    fixture: Any,
    target: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    *positional: Any,
    **options: Any,
) -> Any:
    """Stand in for `benchmark.pedantic`: have the target timed, and then let pytest-benchmark call it.

    So the test gets the function's result and the statistics that it expects.
    """
    teardown = options.get("teardown", next(filter(callable, positional), None))
    if _session and _session.awaits_benchmark:
        _session.hold(Benchmarked(target, tuple(args), kwargs or {}, setup, teardown, fixture._disable_gc))
        # Without the test's own numbers of rounds, pytest-benchmark makes a single call.
        positional = ()
        options = {"teardown": teardown} if teardown else {}
    return _pedantic(fixture, target, args, kwargs, setup, *positional, **options)


_session: _Session | None = None


def start(wanted: Sequence[str], checkout: str | None, conversation: Conversation) -> None:
    """Collect the tests, and serve requests until they are no longer needed."""
    global _session
    _session = _Session(conversation, wanted, checkout)
    patch.multiple(BenchmarkFixture, __call__=_call_fixture, pedantic=_call_pedantic).start()
    named_paths = dict.fromkeys(test_id.partition("::")[0] for test_id in wanted)
    paths = [path for path in named_paths if os.path.exists(path)]
    _admit_folders_named_benchmark(paths)
    _seed_generators(0)
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # of a test run that has started opperf; it disables pytest-benchmark
    with tempfile.TemporaryDirectory(prefix="opperf-") as scratch, process_state.left_to_users_code():
        options = ["-q", "--capture=no", "-o", f"cache_dir={scratch}", f"--benchmark-storage={scratch}"]
        if paths:
            with contextlib.redirect_stderr(_session.early_errors):
                pytest.main([*options, *paths], plugins=[_session])
        else:
            _session.serve()
    if not _session.has_served:
        raise UsageError(f"pytest cannot start: {_startup_error(_session.early_errors.getvalue())}")


def _startup_error(errors: str) -> str:
    """Return the line of pytest's output that says why it could not start."""
    lines = [line for line in errors.splitlines() if line.startswith("E ") or "error:" in line.lower()]
    return one_line(lines[-1].removeprefix("E ") if lines else errors) or "it did not say why"


def _admit_folders_named_benchmark(paths: Sequence[str]) -> None:
    """Let pytest import the tests of a project's own package `benchmark`, though that name is taken here."""
    folders = {folder for path in paths for folder in Path(path, "x").resolve().parents if folder.name == "benchmark"}
    sys.modules["benchmark"].__path__ += map(str, folders)


def list_tests() -> list[Case]:
    """Return a case for each collected benchmark, and for each file that could not be collected."""
    assert _session is not None
    names = [*_session.uncollected, *_session.items]
    return [TestCase(test_id=name, op=name.partition("[")[0].rpartition("::")[2]) for name in names]


def run_test(subject: TestSubject) -> None:
    """Run the subject's test, and serve the requests that time it from inside its benchmark."""
    assert _session is not None
    _session.run(subject)


def time_operator(operator: Subject[Any]) -> None:
    """Time the open pass of a test that uses `benchmark_op`."""
    assert _session is not None
    _session.hold(operator=operator)


def is_running() -> bool:
    """Return whether this process is a worker that runs tests for `ab` or `bisect`."""
    return _session is not None
