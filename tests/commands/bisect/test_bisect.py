import json
import os
import sys
from pathlib import Path

import pytest

import benchmark
from benchmark.commands.bisect import bench

OPS = "from package.size import SIZE\ndef f(x):\n    return x.repeat(SIZE).sum() / SIZE\n"
MEMORY = ("--metric", "memory", "--pass", "forward", "--threads", "1")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPPERF_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "bisect"


@pytest.fixture
def commits(opperf, repository, monkeypatch):
    """The fifth doubles the memory, and the fourth does not load."""
    monkeypatch.chdir(repository.folder)
    sizes = ["1"] * 3 + ["("] + ["2"] * 3
    files = [{"ops.py": OPS, "package/__init__.py": "", "package/size.py": f"SIZE = {size}"} for size in sizes]
    files[4]["package/size.py"], files[3]["package/size.py"], files[2]["package/size.py"] = "SIZE = 2", "SIZE = 1", "("
    return [repository.commit(one, f"Change {number}") for number, one in enumerate(files)]


def state_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_commit_is_named_and_the_checkout_is_not_touched(opperf, repository, commits, cache, tmp_path):
    Path("package/size.py").write_text("raise ValueError('uncommitted')")
    before, saved = state_of(repository.folder), tmp_path / "out.json"
    status, out, _ = opperf("bisect", "ops.f(T([256]))", "--load", "ops.py", "--good", commits[0], *MEMORY, "-o", saved)
    result = json.loads(saved.read_text())
    assert (status, result["commit"], result["parent"], result["subject"]) == (0, commits[4], commits[3], "Change 4")
    assert result["changed_files"] == ["package/size.py"] and result["confirmation"]["verdict"] == "slower"
    assert "peak memory" in out and opperf("report", saved)[1] == out
    assert state_of(repository.folder) == before and not any(cache.iterdir())


@pytest.mark.slow
def test_an_interrupted_search_goes_on_where_it_was(opperf, commits, monkeypatch, tmp_path):
    measure, trials = bench.RevisionBench._measure, []

    def interrupted_once(self, trial):
        trials.append(trial)
        if len(trials) == 3:
            raise KeyboardInterrupt
        return measure(self, trial)

    monkeypatch.setattr(bench.RevisionBench, "_measure", interrupted_once)
    words = [
        "bisect",
        "ops.f(T([256]))",
        "--load",
        "ops.py",
        "--good",
        commits[0],
        *MEMORY,
        "-o",
        tmp_path / "out.json",
    ]
    assert opperf(*words)[0] == 130 and json.loads((tmp_path / "out.json").read_text())["rows"]
    status, out, err = opperf(*words, "--resume")
    assert status == 0 and commits[4][:10] in out and "resuming after 2" in err
    assert len(set(trials)) == len(trials) - 1


@pytest.mark.slow
def test_a_build_makes_the_code_and_an_untracked_benchmark_finds_the_wrong_commit(repository, monkeypatch):
    monkeypatch.chdir(repository.folder)
    sources = [
        "def f(x): return x + 1",
        None,
        "def f(x): return 1 + x",
        "def f(x): return x + 2",
        "def f(x): return 2 + x",
    ]
    made = [
        repository.commit({"make.sh": f"echo '{one}' > built.py" if one else "echo error: no; exit 3"})
        for one in sources
    ]
    Path("bench.py").write_text("from built import f")
    result = benchmark.bisect("bench.f(T([4]))", load="bench.py", good=made[0], build="sh make.sh", metric="memory")
    assert (result.header["commit"], result.header["confirmation"]["verdict"]) == (made[3], "mismatch")
    result = benchmark.bisect(
        "bench.f(T([4]))", load="bench.py", good=made[0], bad=made[2], build="sh make.sh", metric="memory"
    )
    assert result.header["commit"] is None and "not slower" in result.header["reason"]
    with pytest.raises(ValueError, match="the bad end cannot be measured: the build exited with 3: error: no"):
        benchmark.bisect("bench.f(T([4]))", load="bench.py", good=made[0], bad=made[1], build="sh make.sh")


@pytest.mark.slow
def test_environments_are_searched_in_their_order(opperf):
    Path("ops.py").write_text("import os\ndef f(x):\n    assert os.environ['AGE'] < '2', 'too new'\n    return x + 1\n")
    for age in "012":
        Path(f"python{age}").write_text(f'#!/bin/sh\nAGE={age} exec {sys.executable} "$@"\n')
        os.chmod(f"python{age}", 0o755)
    pythons = [word for age in "012" for word in ("--python", f"./python{age}")]
    status, out, _ = opperf("bisect", "ops.f(T([4]))", "--load", "ops.py", *pythons, *MEMORY)
    assert status == 0 and "first bad revision is ./python2" in out and "too new" in out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--good", "nothing"], "no commit"),
        (["--good=--all"], "no commit"),
        (["--good", "HEAD"], "the same commit"),
        (["--good", "HEAD", "--bad", "HEAD~2"], "swap them"),
        (["--bad", "HEAD"], "need --good"),
        ([], "give --good"),
        (["--good", "HEAD~1", "--threads", "1,2"], "one value"),
    ],
)
def test_wrong_usage_gets_one_line(opperf, commits, words, said):
    status, _, err = opperf("bisect", "neg(T([4]))", *words)
    assert (status, err.count("\n")) == (2, 1) and said in err
