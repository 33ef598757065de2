"""Cases that could spoil another's row, and outputs that cannot be written."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import benchmark
from benchmark.commands.shared.destination import Destination
from benchmark.measure import job_workers
from benchmark.process.worker.failures import classify
from benchmark.results.text import _escaped

FIXTURES = Path(__file__).parents[2] / "fixtures"
BRIEFLY = ["--load", FIXTURES / "unruly.py", "--pass", "forward", "-r", 3]


def rows_of(opperf, *names, command="run"):
    _, out, err = opperf(command, *(f"unruly.{name}(T([4]))" for name in names), *BRIEFLY, "-f", "json")
    assert out, err
    return json.loads(out)["rows"]


@pytest.mark.parametrize("names", [("switching", "undisturbed"), ("hoarding", "needy")])
@pytest.mark.slow
def test_what_one_case_leaves_behind_does_not_reach_the_next(opperf, names):
    assert [(row["status"], row["reason"]) for row in rows_of(opperf, *names)] == [("ok", None)] * 2


@pytest.mark.slow
def test_switches_do_not_reach_the_other_side_of_a_pair(opperf):
    assert rows_of(opperf, "switching", "undisturbed", command="ab")[0]["statuses"] == ["ok", "ok"]


def test_a_crash_is_seen_past_a_child_and_quotes_no_other_case(opperf):
    _, quitting, forking = rows_of(opperf, "chatty", "hardquit", "forkcrash")
    assert quitting["reason"] == "the worker exited with status 0" and forking["status"] == "crashed"


@pytest.mark.slow
def test_the_profiler_never_costs_the_row(opperf, monkeypatch):
    monkeypatch.setattr(job_workers, "_PROFILER_SECONDS", 1)
    (row,) = rows_of(opperf, "unprofilable")
    assert row["forward"]["wall_us"] and row["forward"]["op_us"] is None and "unprofiled" in row["flags"]


def test_rows_that_cannot_be_saved_are_printed(opperf):
    status, out, err = opperf("run", "unruly.blocking(T([4]), 'a.md')", *BRIEFLY, "-o", "a.md", "-o", "b.csv")
    assert status == 2 and "unruly.blocking" in out and "cannot write a.md" in err and Path("b.csv").exists()


def test_a_second_run_on_one_file_is_refused(opperf):
    words = "report", FIXTURES / "other_tools/gbench.csv", "-o", "a.md"
    with Destination("run", ["a.md"]).claimed():
        assert opperf(*words) == (2, "", "opperf: another run is writing a.md; wait for it, or name another file\n")
    assert opperf(*words)[0] == 0


def in_shell(line, folder):
    line = line.replace("opperf", f"{sys.executable} -m benchmark.opperf")
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def saved(tmp_path):
    for name, time in (("a", 1), ("b", 9)):
        lines = [f"BM_{n}_{'x' * 60},100,{time},{time},us" for n in range(2000)] * 5
        (tmp_path / f"{name}.csv").write_text("\n".join(["name,iterations,real_time,cpu_time,time_unit", *lines]))
    return tmp_path


def test_a_reader_who_leaves_changes_neither_the_status_nor_the_files(saved):
    done = in_shell("opperf compare a.csv b.csv --fail-on slower,unsure -o c.md -f md 2>&1 | true", saved)
    assert done.returncode == 1 and (saved / "c.md").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "line", ["opperf report a.csv > /dev/full", "ulimit -f 1; PYTHONUNBUFFERED=1 opperf report a.csv > c"]
)
def test_output_that_does_not_fit_gets_one_line(saved, line):
    done = in_shell(line, saved)
    assert done.returncode == 2 and done.stderr.startswith("opperf: cannot write") and done.stderr.count("\n") == 1


@pytest.mark.slow
def test_resume_measures_what_the_rows_lack(opperf):
    def resumed(*words):
        opperf("run", "neg(T([4]))", "mm(T([4]), T([4]))", "-r", 3, "-o", "a.json", "--resume", *words)
        return benchmark.load("a.json").rows

    first = resumed("--pass", "forward", "-p", "python")
    assert not first[0]["backward"] and first[0]["forward"]["op_us"] is None
    second = resumed("--pass", "backward")
    assert len(second) == 2 and second[0]["backward"]["op_us"] and second[0]["forward"]["op_us"]
    assert resumed("--seed", 1) == second
    assert [row["seed"] for row in resumed("--seed", 1, "--retry")] == [0, 1]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["relu(T([10,000]))"], "write 10000 without commas"),
        (["relu(T([a, b, c]))", *(f"--sweep={name}=1:1000" for name in "abc")], "997,002,999 cases, and the limit"),
        (["cases.txt"], "--cases cases.txt"),
        (["LSTM(T([4, 4]))"], "nn.LSTM, or the function lstm"),
    ],
)
def test_a_slip_gets_its_cure(opperf, words, said):
    Path("cases.txt").write_text("relu(T([4]))")
    status, _, err = opperf("run", *words)
    assert status == 2 and said in err and err.count("\n") == 1


def test_markdown_mentions_nobody_and_links_nothing():
    text = "ask @name of a/b#12 at https://x.org/a_b, for x @ y"
    assert _escaped(text) == "ask `@name` of `a/b#12` at `https://x.org/a_b,` for x @ y"


def test_a_cuda_error_is_no_missing_kernel():
    error = RuntimeError("CUDA error: an illegal memory access\nSearch in group__CUDART__TYPES.html")
    assert classify(error, lambda error: True).status == "error"
