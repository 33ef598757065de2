import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil
import pytest

import benchmark

MINE = Path(__file__).parents[2] / "fixtures" / "mine.py"
BRIEF = ("-r", 3, "-w", 0, "--ctx", "cpu")


def rows(path="out.json"):
    return json.loads(Path(path).read_text())["rows"]


@pytest.mark.usefixtures("every_sample_kept")
def test_a_run_gives_a_table_and_files_and_a_command_that_reproduces_it(opperf):
    status, out, err = opperf(
        "torch.add( T([64,64]), T([64]) )", "--ctx", "cpu", "-o", "out.json", "-o", "a.md", "-o", "a.csv"
    )
    (row,) = rows()
    assert status == 0
    assert row["case"] == "add(T([64, 64]), T([64]))"
    assert row["case"] in out
    assert row["case"] in Path("a.md").read_text()
    assert row["resolved"].count("f32, values=(-1, 1), grad=True") == 2
    for one in (row["forward"], row["backward"]):
        times = {}
        for piece in one["slices"]:
            times.setdefault(piece["round"], []).append(piece["time_us"] / piece["calls"])
        assert one["wall_us"] == pytest.approx(median(map(median, times.values())), rel=1e-4)
        assert min(one["op_us"], one["first_us"], one["p50_us"]) > 0
        assert len({piece["process"] for piece in one["slices"]}) >= 3
        assert all(piece["reference_us"] > 0 for piece in one["slices"])
    assert row["forward"]["peak_bytes"] == 64 * 64 * 4
    (record,) = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert float(record["backward_wall_us"]) == row["backward"]["wall_us"]
    for private in (os.uname().nodename, f"{Path.home()}/"):
        assert private not in Path("out.json").read_text()

    status, out, err = opperf(*shlex.split(row["command"])[1:], "-f", "json", "-p", "python", "-r", 7, "-w", 2)
    (again,) = json.loads(out)["rows"]
    assert (again["case"], again["resolved"]) == (row["case"], row["resolved"])
    assert again["forward"]["op_us"] is None
    assert sum(piece["calls"] for piece in again["forward"]["slices"]) == 7
    assert "measuring" in err


def test_a_failing_case_costs_only_its_own_row(opperf):
    names = ["swish", "raises", "hangs", "segfaults", "exits", "chatty"]
    calls = [*(f"mine.{name}(T([4]))" for name in names), "mine.threads(T([4]), 1)", "ones([1000000, 1000000])"]
    status, out, _ = opperf(*calls, "--load", MINE, "--timeout", 3, "--threads", 1, *BRIEF, "-o", "out.json")
    found = rows()
    assert status == 1
    assert [row["status"] for row in found] == ["ok", "error", "timeout", "crashed", "crashed", "ok", "ok", "skipped"]
    assert found[2]["forward"]["at_least_us"] > 2e6
    assert "SIGSEGV" in found[3]["reason"]
    assert "threads-changed" in found[5]["flags"]
    assert "4.00 TB" in found[7]["reason"]
    assert "noise" not in out


def test_a_catalogue_run_saves_itself_and_includes_loaded_rules(opperf):
    status, _, err = opperf(
        "--op", "doubled,squeeze", "--preset", "quick", "--load", MINE, "--dtype", "f32,f64", *BRIEF
    )
    (saved,) = Path("results").iterdir()
    assert status == 0
    assert str(saved) in err
    assert [(row["op"], row["dtype"]) for row in rows(saved)] == [
        (op, dtype) for op in ("squeeze", "doubled") for dtype in ("float32", "float64")
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
@pytest.mark.slow
def test_the_system_allocator_pays_page_faults_and_the_warm_one_does_not(opperf):
    opperf("neg(T([9000000]))", "--allocator", "warm,system", "--pass", "forward", "--ctx", "cpu", "-o", "out.json")
    warm, system = rows()
    assert warm["forward"]["page_faults"] < 8 < system["forward"]["page_faults"]  # 36 MB are at least 17 huge pages
    assert "allocator" in warm["flags"]


@pytest.mark.slow
def test_rotations_cold_caches_and_shards(opperf):
    opperf("relu(T([n]))", "--rotate", "n=4,8,16", "--no-repeat", "--ctx", "cpu", "-o", "out.json")
    assert {piece["calls"] for piece in rows()[0]["forward"]["slices"]} == {2}  # the first is reported apart
    opperf("relu(T([n]))", "--sweep", "n=1:6", "--shard", "2/3", "--cache", "cold", *BRIEF, "-o", "part.json")
    assert [row["case"] for row in rows("part.json")] == ["relu(T([2]))", "relu(T([5]))"]
    assert "Shards missing: 1/3, 3/3. " in opperf("report", "part.json", "part.json")[1].replace("\n", " ")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_after_an_interruption_no_worker_lingers_and_resume_completes(opperf, tmp_path, how):
    # The first case outlasts a batch, so that it is finished before the second hangs.
    words = ["mine.sleeps(T([1]), 2.1)", "mine.waits_for(T([1]), 'go')", "--load", str(MINE), "-o", "out.json"]
    words += ["-r", "1", "-w", "0", "--pass", "forward", "--ctx", "cpu"]
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmark.opperf", *words],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    deadline = time.monotonic() + 120
    while not (tmp_path / "go.pid").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    process.wait(30)
    while workers and time.monotonic() < deadline:
        workers = [worker for worker in workers if _is_alive(worker)]
    (first,) = rows()
    assert workers == []

    assert "--resume" in opperf(*words)[2]
    (tmp_path / "go").touch()
    assert opperf(*words, "--resume")[0] == 0
    assert rows()[0] == first
    assert [row["status"] for row in rows()] == ["ok", "ok"]


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["rellu(T([4]))"], "did you mean relu"),
        (["mine.system('true')", "--load", MINE], "unknown operator"),
        (["--category", "unery"], "did you mean unary"),
        (["--dtype", "flaot32"], "did you mean float32"),
        (["--cache", "hot"], "warm, cold"),
        (["--thread", "2"], "did you mean --threads"),
        (["--threads", "0"], "at least 1"),
        (["--timeout", "soon"], "a number of seconds"),
        (["--shard", "3/2"], "I/N"),
        (["--resume"], "needs -o"),
        (["-o", "out.xlsx"], "cannot tell the format"),
        (["relu(T([4])"], "never closed"),
        (["reprot"], "did you mean report"),
        (["report", "absent.json"], "No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(opperf, words, hint):
    status, out, err = opperf(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert hint in err


def test_an_existing_file_is_kept_and_that_is_checked_first(opperf):
    Path("out.md").write_text("mine")
    status, _, err = opperf("unknown_operator(T([4]))", "-o", "out.md")
    assert (status, Path("out.md").read_text()) == (2, "mine")
    assert "--force" in err


def test_only_workers_import_torch_and_a_users_benchmark_py_does_not_get_in_the_way(tmp_path):
    (tmp_path / "benchmark.py").write_text("raise SystemExit('not this one')")
    program = (
        "import sys; from benchmark.cli import main;"
        "assert not main(['neg(T([2]))', '-r', '1', '-o', 'a.json']) + main(['report', 'a.json', '-f', 'csv']);"
        "assert not main(['compare', 'a.json', 'a.json']); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program], cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_expressions_over_named_inputs_give_rows_whose_commands_stand_alone(opperf):
    words = ["-x", "F.conv2d(x, w)", "--let", "x=T([2, 4, 8, 8])", "--let", "w=T([4, 4, 3, 3])", "--pass", "forward"]
    assert opperf("run", *words, "-r", "1", "--torch", "mkldnn=on,off", "-o", "first.json")[0] == 0
    rows = benchmark.load("first.json").rows
    assert [("aten::mkldnn_convolution" in row["forward"]["dispatched"], row["op"]) for row in rows] == [
        *[(False, "neg")] * 2,
        *[(True, "conv2d"), (False, "conv2d")],
    ]
    assert opperf(*shlex.split(rows[1]["command"])[1:], "-o", "again.json")[0] == 0
    assert [row[key] for row in benchmark.load("again.json").rows for key in ("case", "switches")] == [
        "-x with x=T([2, 4, 8, 8])",
        "mkldnn=off",
    ]
