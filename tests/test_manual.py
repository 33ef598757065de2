"""The manual's examples. Those that need a download, a compiler or minutes are only parsed."""

import re
import shlex
from pathlib import Path

import pytest

from benchmark.calls.parser import parse_call
from benchmark.cli.parser import Parser
from benchmark.rules.user_rules import USER_RULES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_WHOLE = ["README.md", "docs/run.md", "docs/operators.md", "docs/calls.md", "docs/compare.md", "docs/mxnet.md"]
RUN_WHOLE += ["docs/python.md", "docs/verify.md", "docs/tutorial.md"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    lines = [line.removeprefix("$ ") for line in text.replace("\\\n", " ").splitlines()]
    lines = [line for line in lines if line.startswith("opperf ")]
    return [shlex.split(re.split(r" [>|] (?![\w.]+\()| >> ", line)[0], comments=True)[1:] for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_real_flags_and_links_lead_somewhere(page):
    for language, text in blocks(page):
        if language == "python":
            compile(text, page.name, "exec")
        for name, *words in commands(text):
            Parser(name).read(words)
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", RUN_WHOLE)
@pytest.mark.slow
def test_examples_run(opperf, name):
    statuses = []
    try:
        for language, text in blocks(ROOT / name):
            if language == "python" and (file := re.match(r"# (\w+\.py)", text)):
                Path(file[1]).write_text(text)
            elif language == "python":
                exec(text, {})
                statuses.append(0)
            elif language == "sh":
                statuses += [opperf(*words)[0] for words in commands(text)]
    finally:
        USER_RULES.clear()
    assert set(statuses) == {0}


def test_the_call_languages_examples_are_canonical():
    calls = blocks(ROOT / "docs/calls.md")[0][1].splitlines()
    assert [str(parse_call(call)) for call in calls] == calls
