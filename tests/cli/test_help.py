import re
import shlex

import pytest

from benchmark.base.errors import UsageError
from benchmark.base.settings import SETTINGS
from benchmark.cli.parser import DefaultParser, Parser
from benchmark.commands import COMMANDS


def test_the_first_help_has_the_commands_and_examples_that_parse():
    text = DefaultParser().format_help()
    assert re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE) == list(COMMANDS)
    assert "--threads" not in text
    examples = [shlex.split(line) for line in re.findall(r"^    opperf (.*)", text, re.MULTILINE)]
    assert len(examples) >= 3
    for name, *words in examples:
        assert any(Parser(name).read(words).values())


def test_the_flags_of_run_need_no_command():
    words = ["--op", "relu", "--threads", "2"]
    assert DefaultParser().read(words) == Parser("run").read(words)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_settings_help_is_a_sentence_with_its_default(name):
    (text,) = [action.help for action in Parser("run")._actions if action.dest == name]
    assert re.fullmatch(r"[A-Z].* \(default: [^)]+\)\.( May be repeated\.)?", text)
    assert text.count("default:") == 1


def test_a_flag_without_its_value_gets_its_help():
    with pytest.raises(UsageError, match=r"--threads needs a value\. Let each operator"):
        Parser("run").read(["--threads"])
