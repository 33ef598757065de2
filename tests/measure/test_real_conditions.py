"""An ordinary program's conditions, with real workers. Page faults and calls are counted, and nothing is timed."""

import json
import sys

import pytest

import benchmark
from benchmark.process.worker import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
in_small_pages = pytest.mark.skipif(host.huge_pages() == "always", reason="counts page faults of 4 kB")

MINE = """
import time
import torch
from torch import nn

calls, seen = 0, set()

def pauses(x):
    global calls
    calls += 1
    if calls % 200 == 0:
        time.sleep(0.02)
    return x

def learns(x):
    if (key := x[0].item()) not in seen:
        seen.clear()
        seen.add(key)
        time.sleep(0.0005)
    return x

def wide():
    return nn.Sequential(nn.Linear(8, 9000), nn.ReLU(), nn.Linear(9000, 8)), (torch.randn(1000, 8),)
"""


def forward_passes(*calls, **options):
    return [row["forward"] for row in benchmark.run(*calls, ctx="cpu", passes="forward", **options).rows]


@in_small_pages
def test_a_call_with_two_large_blocks_is_timed_in_both_states_of_the_heap_and_one_with_one_is_not():
    two, one = forward_passes("x.neg().neg() with x=T([1024, 1024])", "neg(T([1024, 1024]))")
    assert min(piece["page_faults"] / piece["calls"] for piece in two["returned_slices"]) > 2000
    assert two["page_faults"] < 10 and one["page_faults"] < 10 and "returned_us" not in one


@in_small_pages
def test_a_block_of_32_mb_takes_its_page_faults_though_an_earlier_case_left_room_for_it():
    leaves_room = "(x.neg(), x.neg(), x.neg(), x.neg()) with x=T([4000000])"
    _, large = forward_passes(leaves_room, "neg(T([9000000]))")
    assert large["page_faults"] > 8700 and 0 < large["page_fault_us"] <= large["best_us"]


@pytest.mark.slow
def test_an_allocator_that_the_user_has_tuned_stays_so(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "0")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**40))
    (large,) = forward_passes("neg(T([9000000]))")
    assert large["page_faults"] < 8


@pytest.mark.slow
def test_a_rare_pause_and_the_cost_of_new_values_are_in_the_time(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    pauses, learns = forward_passes("mine.pauses(T([4]))", "mine.learns(T([4]))", load=tmp_path / "mine.py")
    assert pauses["stretch_calls"] == 200 and pauses["best_us"] >= 100  # a sleep is never shorter than it was asked
    assert learns["value_sets"] > 1 and learns["best_us"] >= 500
    (same,) = forward_passes("mine.learns(T([4]))", load=tmp_path / "mine.py", inputs="same")
    assert "value_sets" not in same


@in_small_pages
@pytest.mark.slow
def test_a_models_saved_cases_carry_its_order_and_page_faults_into_their_replay(opperf, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    assert (
        opperf("model", "mine.wide", "--load", "mine.py", "--ctx", "cpu", "-r", 2, "--save-cases", "cases.txt")[0] == 0
    )
    text = (tmp_path / "cases.txt").read_text()
    assert text.count("# page faults: 8") == 2 and "# order: 1 3 2" in text
    (tmp_path / "cases.txt").write_text("2 neg(T([64]))  # page faults: 300\n")
    (row,) = json.loads(opperf("run", "--cases", "cases.txt", "--ctx", "cpu", "-f", "json")[1])["rows"]
    assert "in-step" in row["flags"] and row["forward"]["page_faults"] == 300 > row["backward"]["page_faults"]
