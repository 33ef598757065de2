"""A feature whose extra is not installed says which one it needs, in one line. The rest works without any."""

import subprocess
import sys

import pytest

from benchmark.base.errors import UsageError
from benchmark.results.exports import records_as_csv
from benchmark.results.public import Results


def test_a_data_frame_needs_pandas_and_csv_does_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="opperf's pandas extra"):
        Results("run").to_frame()
    assert records_as_csv([{"a": 1, "b": None}, {"c": "x, y", "a": 0.5}]) == 'a,b,c\n1,,\n0.5,,"x, y"\n'


def test_the_operator_database_needs_expecttest(monkeypatch):
    from benchmark.calls.worker.coverage import installed_operators

    monkeypatch.setitem(sys.modules, "expecttest", None)
    with pytest.raises(UsageError, match="opperf's opinfo extra"):
        installed_operators()


def test_the_suite_needs_pytest_benchmark(monkeypatch):
    from benchmark import pytest_suite

    monkeypatch.setitem(sys.modules, "pytest_benchmark", None)
    with pytest.raises(pytest.fail.Exception, match="opperf's pytest extra"):
        pytest_suite.pytest_generate_tests(None)


def test_the_fixture_needs_pytest_benchmark(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    hidden = "import sys\nsys.modules['pytest_benchmark'] = None\n"
    (tmp_path / "test_mine.py").write_text(hidden + "def test_mine(benchmark_op): pass\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "opperf_pytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "opperf's pytest extra" in done.stdout
