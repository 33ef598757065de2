"""What must not leave the machine: secrets and the user's home."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.base.publishing import public_text, public_word, shell_line
from benchmark.base.secrets import command_without_secrets, may_be_secret


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "homes" / "someone").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [
        ("HF_TOKEN", "abc", True),
        ("db_password", "letmein", True),
        ("GITHUB_PAT", "abc", True),
        ("WANDB", "0f3a9c41d2b87e65", True),
        ("STORE", "s3://user:word@bucket", True),
        ("ARGS", "--api-key=abc", True),
        ("X", "aGVsbG8gd29ybGQ", True),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("MODE", "fast", False),
        ("PYTHONPATH", "base/src:lib", False),
        ("CFLAGS", "-O3 -march=znver3", False),
        ("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16", False),
        ("MALLOC_TRIM_THRESHOLD_", "1099511627776", False),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", False),
    ],
)
def test_a_value_is_hidden_for_its_name_or_its_looks(name, value, is_hidden):
    assert may_be_secret(name, value) == is_hidden


def test_a_build_command_keeps_its_secrets(monkeypatch):
    monkeypatch.setenv("INDEX_TOKEN", "0f3a9c41")
    command = "API_KEY=abc CC=gcc make T=0f3a9c41 && pip download -i https://me:word@example.com/x"
    hidden = "API_KEY=$API_KEY CC=gcc make T=$INDEX_TOKEN && pip download -i https://example.com/x"
    assert command_without_secrets(command) == hidden


@pytest.mark.parametrize("word", ["-I{0}/inc", "{0}/a,{0}/b", "{0}", "$(id) `id` \"$HOME\" '!' \\ {0}/x", "{0}2/x"])
def test_the_shell_makes_a_published_word_what_it_was(home, word):
    line = shell_line(["printf", "%s", public_word(word := word.format(home))])
    assert subprocess.check_output(["sh", "-c", line], text=True) == word
    assert f"{home}/" not in line


def test_a_short_home_is_not_found_inside_other_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/users")
    assert public_text("/data/users/x, -I/users/y and /users") == "/data/users/x, -I~/y and ~"


def test_no_export_holds_a_secret_or_the_home_and_the_command_runs(opperf, home, tmp_path, monkeypatch):
    (home / "mine.py").write_text(
        "import os\n"
        "def same(x, note): return x + 1\n"
        "def tells(x): raise ValueError(f\"bad {os.environ['HF_TOKEN']} in {os.environ.get('LIST')}\")\n"
    )
    Path("cases.txt").write_text(f"mine.same(T([4]), '{home}/data')\nmine.tells(T([4]))\n")
    sides = ["--a", "env.HF_TOKEN=first", "--b", "env.HF_TOKEN=second", "--b", f"env.LIST={home}/a,{home}/b"]
    files = [f"out.{ending}" for ending in ("json", "html", "md", "csv")]
    words = "--cases", "cases.txt", "--load", home / "mine.py", "--pass", "forward", "--metric", "memory"
    _, out, _ = opperf("ab", *words, *sides, *(word for name in files for word in ("-o", name)))
    for text in (out, *(Path(name).read_text() for name in files)):
        assert "$HF_TOKEN" in text and not any(leak in text for leak in ("=first", "=second", "bad second", "someone"))
    result = json.loads(Path("out.json").read_text())
    assert result["b"] == ["env.HF_TOKEN=$HF_TOKEN_B", "env.LIST=$HOME/a,$HOME/b"]
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    again = subprocess.run(["sh", "-c", result["rows"][1]["command"]], capture_output=True, text=True)
    assert "ValueError" in again.stdout


def test_the_command_of_a_file_outside_the_working_folder_leads_to_it(opperf, tmp_path, monkeypatch):
    for name in ("lib", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "lib/mine.py").write_text("def f(x): return x + 1\n")
    monkeypatch.chdir(tmp_path / "work")
    _, out, _ = opperf("run", "mine.f(T([4]))", "--load", "../lib/mine.py", "-r", 1, "-f", "json")
    assert "--load ../lib/mine.py" in json.loads(out)["rows"][0]["command"]
