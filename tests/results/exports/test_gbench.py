import json
from pathlib import Path

from benchmark import load
from benchmark.results.public import Results


def test_our_reader_reads_back_times_and_failures(opperf):
    slices = [{"process": 0, "round": 0, "calls": calls, "time_us": 5, "reference_us": 20} for calls in (3, 4)]
    forward = {"wall_us": 1.25, "gb_per_s": 2.5, "op_us": None, "slices": slices}
    both = {"status": "ok", "device": "cpu", "threads": 2, "forward": forward, "backward": {"wall_us": 4000.0}}
    rows = [
        both | {"case": "add(T([4]))", "dtype": "float32"},
        both | {"case": "add(T([4]))", "dtype": "bfloat16", "backward": None},
        both | {"case": "wrong()", "status": "mismatch", "reason": "differs"},
        both | {"case": "half()", "status": "crashed", "reason": "backward: SIGSEGV"},
        both | {"case": "never()", "status": "skipped", "reason": "no kernel", "forward": None, "backward": None},
    ]
    Results("run", {"e": {"cores": 2, "cpu": "a CPU"}}, rows).save("run.json", force=True)
    assert opperf("report", "run.json", "-f", "gbench", "-o", "out.json")[0] == 0
    first = json.loads(Path("out.json").read_text())["benchmarks"][0]
    assert (first["real_time"], first["time_unit"], first["iterations"]) == (1250, "ns", 7)
    assert first["bytes_per_second"] == 2.5e9 and "op_us" not in first
    back = load("out.json").rows
    times = [[row[name] and row[name]["wall_us"] for name in ("forward", "backward")] for row in back]
    assert times == [[1.25, 4000], [1.25, None], [None, None], [1.25, None], [None, None]]
    assert [(row["case"], row["dtype"], row["status"], row.get("failed_pass")) for row in back] == [
        ("add(T([4]))", "float32", "ok", None),
        ("add(T([4]))", "bfloat16", "ok", None),
        ("wrong()", "float32", "error", None),
        ("half()", "float32", "error", "backward"),
        ("never()", "float32", "skipped", None),
    ]


def test_an_export_equals_the_result_that_it_came_from(opperf):
    passes = {"forward": {"wall_us": 3, "best_us": 2}, "backward": {"wall_us": 9, "best_us": 5}}
    rows = [{"case": "x / 2", "threads": count, "flush_denormal": True, **passes} for count in (1, 4)]
    Results("run", {}, rows).save("run.json", force=True)
    opperf("report", "run.json", "-f", "gbench", "-o", "out.json")
    compared = json.loads(opperf("compare", "run.json", "out.json", "-f", "json")[1])
    found = [(row["pass"], row["a_us"], row["b_us"]) for row in compared["rows"]]
    assert found == [("forward", 2, 2), ("backward", 5, 5)] * 2
    assert not any("timers" in note for note in compared["notes"])


def test_other_kinds_are_refused_before_any_work(opperf):
    status, _, told = opperf("ab", "relu(T([4]))", "abs(T([4]))", "-f", "gbench")
    assert (status, told) == (2, "opperf: -f gbench is for results of run, not of ab\n")
