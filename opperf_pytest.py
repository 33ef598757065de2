"""opperf's plugin for pytest: the `benchmark_op` fixture, and the options of `benchmark.pytest_suite`.

pytest loads it in every project. It lies outside the package and imports that only when the fixture is used, so it
costs other test runs nothing, and cannot clash with a project's own folder named `benchmark`.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the --opperf-* options to pytest's command line."""
    group = parser.getgroup("opperf", "operator benchmarks (opperf)")
    group.addoption(
        "--opperf-preset",
        metavar="NAME",
        help="Run this preset's cases in benchmark.pytest_suite: quick, default, large or llm (default: default).",
    )
    group.addoption(
        "--opperf-ctx",
        metavar="DEVICE",
        help="Run on this device, such as cpu, gpu or cuda:1 (default: the GPU if there is one).",
    )
    group.addoption(
        "--opperf-dtype", metavar="DTYPE", help="Give this dtype to tensors that name none (default: float32)."
    )
    group.addoption(
        "--opperf-threads",
        metavar="N",
        help="Run operators on this many threads (default: torch's own number, or fewer if cores are busy).",
    )


@pytest.fixture
def _opperf_extra() -> None:
    """Name the extra to install. Without this, pytest would only say that it finds no fixture `benchmark`."""
    if importlib.util.find_spec("pytest_benchmark") is None:
        message = "benchmark_op needs pytest-benchmark; install opperf's pytest extra, or: pip install pytest-benchmark"
        pytest.fail(message, pytrace=False)


@pytest.fixture
def benchmark_op(_opperf_extra: None, benchmark: Any, pytestconfig: pytest.Config) -> Callable[..., Any]:
    """Time one pass of an operator: `benchmark_op("relu(T([1024, 1024]))", backward=True)`.

    Or give a function and its arguments: `benchmark_op(torch.mm, a, b, dtype="bf16")`. Returns the pass's result.
    """
    from benchmark.worker.pytest_timing import time_call

    return partial(time_call, benchmark, pytestconfig)
