"""A program written against a release keeps working in every later one: the public surface may only grow."""

import csv
import inspect
import json
import pkgutil
import re
import tomllib
from inspect import Parameter
from pathlib import Path

import pytest

import benchmark
import opperf_pytest

FIXTURES = Path(__file__).parent / "fixtures"
SAVED_RUN = FIXTURES / "format1" / "run.json"
RELEASED = tomllib.loads((FIXTURES / "surface-0.1.0.toml").read_text())
FUNCTIONS = RELEASED["functions"] | {
    f"benchmark.nd_operations.{name}_operators:run_{name}_operators_benchmarks": RELEASED["categories"]["parameters"]
    for name in RELEASED["categories"]["names"].split()
}


def names(function, *kinds):
    return [name for name, one in inspect.signature(function).parameters.items() if one.kind in kinds]


def required(function):
    parameters = inspect.signature(function).parameters
    starred = names(function, Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return {name for name, one in parameters.items() if one.default is one.empty and name not in starred}


def flags_in(help_text):
    """Spelled as in the fixture. argparse lists `-o FILE, --output FILE`, or since Python 3.13 `-o, --output FILE`."""
    found = set()
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE):
        spellings = [spelling.partition(" ") for spelling in entry.split(", ")]
        ending = {"": "", "[": "[=]"}.get(spellings[-1][2][:1], "=")
        found |= {flag + ending for flag, _, _ in spellings}
    return found


def help_of(opperf, capsys, *command):
    with pytest.raises(SystemExit) as stopped:
        opperf(*command, "--help")
    assert stopped.value.code == 0
    return capsys.readouterr().out


def test_the_package_exports_its_released_names():
    released = {name.removeprefix("benchmark:") for name in FUNCTIONS if re.fullmatch(r"benchmark:\w+", name)}
    assert released | {"__version__"} <= set(benchmark.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_every_call_that_it_took(name):
    then, now = eval(f"lambda {' '.join(FUNCTIONS[name].split())}: None"), pkgutil.resolve_name(name)
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    assert names(now, *by_position)[: len(names(then, *by_position))] == names(then, *by_position)
    assert set(names(then, *by_keyword)) <= set(names(now, *by_keyword))
    assert required(now) <= required(then)
    for starred in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        assert len(names(now, starred)) >= len(names(then, starred))


def test_results_keep_their_attributes():
    results = benchmark.load(SAVED_RUN)
    assert isinstance(results, benchmark.Results)
    assert set(RELEASED["results_attributes"].split()) <= set(dir(results))
    saved = json.loads(SAVED_RUN.read_text())
    assert (results.kind, results.environments, results.rows) == ("run", saved["environments"], saved["rows"])


def test_a_run_takes_the_settings_that_its_signature_does_not_name():
    settings = {"dtype": "float64", "threads": 1, "backend": "eager", "cache": "warm", "allocator": "warm"}
    settings |= {"grad_mode": "inference", "flush_denormal": True}
    (row,) = benchmark.run("relu(T([4]))", ctx="cpu", passes="forward", warmup=1, runs=2, **settings).rows
    assert row.items() >= (settings | {"device": "cpu", "status": "ok"}).items()


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_commands_help_names_its_released_flags(opperf, capsys, command):
    assert set(RELEASED["flags"][command].split()) <= flags_in(help_of(opperf, capsys, command))


def test_the_first_help_names_every_command_and_leaves_their_flags_to_them(opperf, capsys):
    text = help_of(opperf, capsys)
    assert set(RELEASED["flags"]) <= set(re.findall(r"^ +(\w+)  ", text, re.MULTILINE))
    assert not flags_in(text)


@pytest.mark.filterwarnings("ignore:A private pytest class")
def test_the_pytest_plugin_keeps_its_options_and_its_fixture():
    parser = pytest.Parser()
    opperf_pytest.pytest_addoption(parser)
    words = [f"{option}x" for option in RELEASED["pytest_options"].split()]
    assert parser.parse_known_and_unknown_args(words)[1] == []
    assert hasattr(opperf_pytest, "benchmark_op")


@pytest.mark.parametrize("name", RELEASED["formats"].split())
def test_an_output_format_is_still_written(opperf, name):
    status, out, _ = opperf("report", SAVED_RUN, "-f", name)
    assert status == 0
    assert json.loads(SAVED_RUN.read_text())["rows"][0]["op"] in out


@pytest.mark.parametrize("kind", RELEASED["columns"])
def test_csv_keeps_its_columns_in_their_order(opperf, kind):
    released = RELEASED["columns"][kind].split()
    _, out, _ = opperf("report", FIXTURES / "format1" / f"{kind}.json", "-f", "csv")
    assert [column for column in next(csv.reader(out.splitlines())) if column in released] == released
