"""Cases from a project's pytest-benchmark tests, for `ab` and `bisect`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from benchmark.analysis.metrics import WALL
from benchmark.base.errors import UsageError
from benchmark.base.options import option, texts
from benchmark.base.settings import SETTINGS, Launch, Settings, setting_name
from benchmark.calls.cases import Case
from benchmark.commands.shared.options import MetricOptions
from benchmark.commands.shared.selecting import CaseOptions
from benchmark.measure.plan import Plan
from benchmark.measure.sampling import Conditions
from benchmark.process.pool import Pool
from benchmark.process.requests import ListTests

_SCANNING_SECONDS = 0.25  # for each test and side; pytest-benchmark itself takes a second


class TestOptions(MetricOptions, CaseOptions):
    """The option --pytest, which makes a project's benchmark tests the cases."""

    heading = "what to measure"

    pytest: tuple[str, ...] = option(
        (),
        "Take the cases from the pytest-benchmark tests in this folder or file, or from the test with this id.",
        "PATH",
        texts,
        repeatable=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pytest:
            return
        if self.calls or self.cases or self.op or self.category or self.sweep or self.rotate:
            raise UsageError("with --pytest the tests are the cases; to narrow them, name a file or a test's id")
        if self.scheduler is not None:
            raise UsageError("--pytest runs on this machine; to spread the tests, use --shard")
        for path in (tests.partition("::")[0] for tests in self.pytest):
            if not os.path.exists(path):
                raise UsageError(f"--pytest {path}: no such file or folder")
        self.require_settings_for_tests(key for key, value in self.settings.items() if value is not None)

    def require_settings_for_tests(self, keys: Iterable[str]) -> None:
        """Refuse a setting that could not reach a test, and would only be a false label."""
        for setting in (SETTINGS[setting_name(key)] for key in keys):
            if self.pytest and not setting.of_process:
                raise UsageError(f"a test makes its own inputs and calls, so {setting.word} would change nothing")

    @property
    def is_catalogue(self) -> bool:
        return super().is_catalogue and not self.pytest

    @property
    def judged_metric(self) -> str | None:
        """The metric to judge by. For tests it is the wall time, as in pytest-benchmark, even where there is a GPU."""
        return self.metric or (WALL.name if self.pytest else None)

    @property
    def launch(self) -> Launch:
        return replace(super().launch, tests=self.pytest)

    def plan_for_cases(self, plan: Plan) -> Plan:
        """Return the plan, adapted if the cases are tests: these check their own results and make their own inputs."""
        if not self.pytest:
            return plan
        return replace(plan, guards=False, conditions=Conditions(scanning_seconds=_SCANNING_SECONDS))

    def find(self, pool: Pool, launch: Launch, settings: Settings) -> list[Case]:
        if not self.pytest:
            return super().find(pool, launch, settings)
        if not (tests := pool.query(launch, ListTests())):
            raise UsageError(f"no test in {', '.join(self.pytest)} uses the fixture benchmark or benchmark_op")
        return tests
