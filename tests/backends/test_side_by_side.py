"""`opperf run` on several backends."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
    pytest.mark.usefixtures("every_sample_kept"),
]


def run_to_file(opperf, *words):
    """Run on one thread, and return the exit status, the saved rows and the table."""
    status, table, errors = opperf("run", *words, "--ctx=cpu", "--threads=1", "-ppython", "-o", "rows.json", "--force")
    assert Path("rows.json").exists(), errors
    return status, json.loads(Path("rows.json").read_text())["rows"], table


@pytest.fixture
def run(opperf):
    return lambda *words: run_to_file(opperf, *words, "-w1", "-r1")


def test_stick_and_unstick_are_bit_identical_on_three_backends_fixed_and_rotating(run):
    stick, unstick = "stick(T([1, {0}, 70], f32))", "unstick(T([1, 2, 2, 32, 64], f16), {0}, 70)"
    calls = [call.format(rows) for call in (stick, unstick) for rows in (40, "n")]
    status, rows, _ = run(*calls, "--rotate=n=40,64", "--backend=eager,inductor,native", "--pass=forward")
    assert (status, [(row["status"], row["max_error"]) for row in rows]) == (0, [("ok", 0)] * 12)
    for row in rows[1::3]:
        assert row["backend_options"]["dynamic"] is False
        assert row["compile_us"] > row["forward"]["first_us"]
        assert {"recompile", "graph-break", "eager-fallback", "no-kernel"}.isdisjoint(row["flags"])


def test_each_backend_gets_its_own_outcome(run):
    Path("mine.py").write_text("def wrong(graph, examples):\n    return lambda x: [graph(x)[0] * 1.5]\n")
    status, rows, table = run("signed_log1p(T([64]))", "--load=mine.py", "--backend=eager,native,numpy,mine.wrong")
    eager, native, numpy, wrong = rows
    assert (status, [row["status"] for row in rows]) == (1, ["ok", "ok", "ok", "mismatch"])
    assert eager["compile_us"] is None
    assert all(native[name]["speedup"] > 0 and native[name]["max_error"] < 1e-6 for name in ("forward", "backward"))
    assert numpy["speedup"] > 0 and numpy["forward"]["peak_bytes"] is None
    assert numpy["backward"] is None and "no autograd" in numpy["reason"]
    assert wrong["speedup"] is None and wrong["max_error"] > 0.1
    assert "mismatch" in table and "max error" in table


def test_no_round_of_a_speedup_rests_on_one_pair(opperf):
    """One call fills a round's time, and a single stall would then be that round's ratio."""
    _, (eager, numpy), _ = run_to_file(opperf, "signed_log1p(T([1048576]))", "--backend=eager,numpy", "--pass=forward")
    pairs = Counter(piece["round"] for piece in eager["forward"]["slices"])
    assert numpy["speedup"] and len(pairs) == 5 and min(pairs.values()) > 1


def test_the_default_preset_sets_the_native_kernel_beside_eager(run):
    _, rows, _ = run("--op=signed_log1p", "--pass=forward")
    sizes = (16, 64, 512, 4096, 32768, 65536, 2**20)
    expected = [(f"signed_log1p(T([{size}]))", backend) for size in sizes for backend in ("eager", "native")]
    assert [(row["case"], row["backend"]) for row in rows] == expected


def test_inductor_without_a_compiler_is_skipped(run, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    _, (row,), _ = run("neg(T([4]))", "--backend=inductor")
    assert (row["status"], row["reason"]) == ("skipped", "Inductor needs a C++ compiler; install g++, or set CXX")
