import json
import shutil
from pathlib import Path

import pytest

import benchmark
from benchmark.calls.worker.program import calling
from benchmark.measure import counting, perf_events
from benchmark.measure.worker import instructions
from benchmark.measure.worker.timer import Workload
from benchmark.process import callgrind
from benchmark.process.messages import InstructionCounts
from benchmark.process.worker.devices import Device
from benchmark.results.public import Results

DUMP = b"""events: Ir
ob=/lib/libtorch_cpu.so
fl=???
fn=void at::native::(anonymous namespace)::sinh_kernel(at::TensorIteratorBase&)::{lambda()#1}::operator()() const
0 700
cob=/lib/libc.so.6
cfn=malloc
calls=2 12
0 9000
+1 100

fn=0x0000000001234
* 40

ob=/lib/libc.so.6
fn=_int_malloc
3 9000

totals: 9840
"""
MINE = """
import os
def times(x, count):
    for _ in range(count - 1):
        x.neg()
    return x.neg()
def not_under_valgrind(x):
    assert "OPPERF_CALLGRIND" not in os.environ, "not here"
    return x.neg()
"""


def test_a_dump_gives_each_functions_own_count_without_the_allocators():
    assert callgrind.own_counts(DUMP) == {"sinh_kernel": 800, "unnamed code in libtorch_cpu": 40}
    assert callgrind.total_instructions(DUMP) == 9840


def test_a_count_is_of_one_call_in_the_least_sample_without_the_loop():
    empty = b"fn=sinh_kernel\n0 400\n"
    counted = counting.per_call(InstructionCounts(4, [DUMP.replace(b"700", b"900"), DUMP], empty))
    assert counted == (110, "callgrind", {"sinh_kernel": 100, "unnamed code in libtorch_cpu": 10})


def test_the_hardwares_counter_leaves_out_what_is_done_between_calls(monkeypatch):
    executed = [0]

    def execute(count):
        executed[0] += count
        return executed[0]

    monkeypatch.setattr(perf_events, "open_counter", lambda: 3)
    monkeypatch.setattr(perf_events, "read", lambda descriptor: execute(70))
    monkeypatch.setattr(instructions, "_counter", instructions._Hardware)
    workload = Workload(execute, calling(execute, 1), [(5000,)] * 3, Device("cpu"), restore=lambda: execute(10**6))
    assert counting.per_call(instructions.count(workload)) == (5000, "hardware", {})


def test_the_kernel_takes_our_request_for_a_counter(monkeypatch):
    monkeypatch.setattr(perf_events, "INSTRUCTIONS", (1, 2))  # page faults, which every machine counts
    if (descriptor := perf_events.open_counter()) is None:
        pytest.skip("perf events are not allowed here")
    before = perf_events.read(descriptor)
    block = b"x" * 2**26
    assert 30 <= perf_events.read(descriptor) - before <= len(block) // 2000


def counted(count, counter="callgrind"):
    one = {
        "best_us": 5,
        "instructions": count,
        "counter": counter,
        "instructions_by_function": {"f": count - 100, "g": 100},
    }
    return Results("run", rows=[{"case": "a()", "forward": one}])


def test_compare_finds_one_percent_names_the_function_and_never_mixes_counters():
    (more,), (same,), (mixed,) = (
        benchmark.compare(counted(10_000), other, metric="instructions").rows
        for other in (counted(10_100), counted(10_030), counted(20_000, "hardware"))
    )
    assert (more["verdict"], more["b_instructions"], more["explanation"]) == (
        "slower",
        10_100,
        ["+100 instructions in f"],
    )
    assert (same["verdict"], mixed["verdict"], mixed["ratio"]) == ("same", "unsure", None)


def test_without_a_counter_or_on_threads_it_is_refused_at_once(opperf, monkeypatch):
    monkeypatch.setattr(perf_events, "is_available", lambda: True)
    assert "one thread" in opperf("ab", "neg(T([4]))", "--b", "threads=2", "--metric", "instructions")[2]
    monkeypatch.setattr(perf_events, "is_available", lambda: False)
    monkeypatch.setenv("PATH", "")
    status, _, err = opperf("run", "neg(T([4]))", "--metric", "instructions")
    assert status == 2 and "apt install valgrind" in err


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
@pytest.mark.slow
def test_callgrind_counts_calls_and_a_case_that_it_cannot_count_keeps_its_time(opperf):
    Path("mine.py").write_text(MINE)
    calls = ["mine.not_under_valgrind(T([4]))", *(f"mine.times(T([4]), {count})" for count in (20, 40, 60))]
    words = ["--load", "mine.py", "--metric", "instructions", "-r", 2, "--pass", "forward", "-o", "out.json"]
    status, out, _ = opperf("run", *calls, *words)
    failed, *rows = json.loads(Path("out.json").read_text())["rows"]
    few, more, most = (row["forward"]["instructions"] for row in rows)
    assert status == 0 and f"{more:,}" in out and "does not see caches" in out
    assert most == pytest.approx(2 * more - few, rel=0.005) and 1.9 < more / few < 2
    assert "uncounted" in failed["flags"] and "not here" in failed["forward"]["why_uncounted"]
    assert failed["forward"]["best_us"]
