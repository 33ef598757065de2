"""The catalogue under pytest-benchmark: `pytest --pyargs benchmark.pytest_suite -k relu`."""

from __future__ import annotations

import importlib.util
from typing import Any

import pytest

from benchmark import nd_operations
from benchmark.base.errors import UsageError, needs_extra
from benchmark.base.options import choice
from benchmark.base.settings import PASSES, PRESETS, SETTING_NAMES, Settings
from benchmark.calls.cases import Case
from benchmark.calls.worker import operators, selection
from benchmark.process.messages import Selection
from benchmark.worker.pytest_timing import settings_combinations, time_case


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize `test_op` with every case of the preset, in each of its passes and each combination of settings."""
    try:
        if importlib.util.find_spec("pytest_benchmark") is None:
            raise needs_extra("benchmark.pytest_suite", "pytest-benchmark", "pytest")
        preset = choice("preset", metafunc.config.getoption("opperf_preset", None) or "default", PRESETS)
        combinations = settings_combinations(metafunc.config, {})
    except UsageError as error:
        raise pytest.fail.Exception(f"opperf: {error}", pytrace=False) from None
    nd_operations._load_all()
    rules = operators.all_rules()
    varying = [name for name in SETTING_NAMES if len({getattr(settings, name) for settings in combinations}) > 1]
    tests = []
    for settings in combinations:
        labels = [str(getattr(settings, name)) for name in varying]
        for case in selection.select(Selection(preset=preset), settings.dtype):
            directions = PASSES if rules[case.op].backward else ("forward",)
            for direction in directions:
                tests.append(pytest.param(case, settings, direction, id="-".join([case.text, *labels, direction])))
    metafunc.parametrize(("case", "settings", "direction"), tests)


def test_op(benchmark: Any, case: Case, settings: Settings, direction: str) -> None:
    """Time one pass of one case with pytest-benchmark."""
    time_case(benchmark, case, settings, direction)
