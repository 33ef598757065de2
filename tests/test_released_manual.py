"""The examples in the manual of release 0.1 keep working. The quick ones are run, and the others are parsed.

The fixture is never regenerated. An example leaves it only when an upgrade step in CHANGELOG.md names the change.
"""

import ast
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import benchmark
import opperf_pytest
from benchmark.base.settings import SETTING_KEYS
from benchmark.calls.case_files import read_cases
from benchmark.calls.parser import parse_call
from benchmark.cli.parser import Parser
from benchmark.rules.user_rules import USER_RULES

EXAMPLES = tomllib.loads((Path(__file__).parent / "fixtures" / "manual-0.1.0.toml").read_text())["example"]
FEW_CALLS = ["--warmup", "1", "--runs", "2"]  # no test looks at the times


def texts_of(kind):
    return [pytest.param(example["text"], id=example["page"]) for example in EXAMPLES if example["kind"] == kind]


def commands(text, program="opperf"):
    """Return the arguments of each line that starts the program, itself or at the end of a pipe."""
    lines = re.findall(rf"(?:^|^exec |\| ){program} (.*)", text, re.MULTILINE)
    return [shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "1"), comments=True) for line in lines]


@pytest.mark.filterwarnings("ignore:A private pytest class")
@pytest.mark.parametrize("text", texts_of("shell"))
def test_a_commands_flags_are_still_read(text):
    assert commands(text) or commands(text, "pytest")
    for name, *words in commands(text):
        Parser(name).read(words)
    for words in commands(text, "pytest"):
        parser = pytest.Parser()
        opperf_pytest.pytest_addoption(parser)
        assert not [word for word in parser.parse_known_and_unknown_args(words)[1] if word.startswith("--opperf")]


@pytest.mark.parametrize("text", texts_of("python"))
def test_a_programs_names_and_keywords_still_exist(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("benchmark"):
                exec(ast.unparse(node), {})
            case ast.Call(func=ast.Attribute(value=ast.Name(id="benchmark"), attr=name), keywords=keywords):
                parameters = inspect.signature(getattr(benchmark, name)).parameters
                assert {keyword.arg for keyword in keywords} <= {*parameters, *SETTING_KEYS}
            case ast.arg(arg="benchmark_op"):
                assert hasattr(opperf_pytest, "benchmark_op")


@pytest.mark.parametrize("text", texts_of("calls"))
def test_a_call_keeps_its_label(text):
    assert [str(parse_call(line)) for line in text.splitlines()] == text.splitlines()


@pytest.mark.parametrize("text", texts_of("cases"))
def test_a_file_of_cases_keeps_its_counts(text, tmp_path):
    (tmp_path / "cases.txt").write_text(text)
    written = [line.partition("  #")[0] for line in text.splitlines()]
    assert [f"{count} {call}" for call, count in read_cases(tmp_path / "cases.txt")] == written


@pytest.mark.parametrize("page", dict.fromkeys(example["page"] for example in EXAMPLES if example.get("quick")))
@pytest.mark.slow
def test_a_pages_quick_examples_run(opperf, page):
    try:
        for text, kind in [(e["text"], e["kind"]) for e in EXAMPLES if e["page"] == page and e.get("quick")]:
            if kind == "shell":
                for name, *words in commands(text):
                    if name in ("run", "ab"):
                        words += FEW_CALLS
                    status, _, errors = opperf(name, *words)
                    assert status == 0, errors
            elif file := re.match(r"# (\w+\.py)", text):
                Path(file[1]).write_text(text)
            else:
                exec(text, {})
    finally:
        USER_RULES.clear()


def test_settings_are_keywords_of_run():
    settings = {"dtype": "float64", "threads": 1, "backend": "eager", "cache": "warm", "allocator": "warm"}
    settings |= {"grad_mode": "inference", "flush_denormal": True}
    (row,) = benchmark.run("relu(T([4]))", ctx="cpu", passes="forward", warmup=1, runs=2, **settings).rows
    assert row.items() >= (settings | {"device": "cpu", "status": "ok"}).items()
