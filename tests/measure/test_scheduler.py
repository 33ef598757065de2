"""The scheduler, driven through the public functions on a made-up machine."""

import json
from collections import Counter

import pytest

import benchmark
from benchmark.measure import counting
from benchmark.process import processes


def run(*ops, passes="forward", **options):
    return benchmark.run([f"{op}()" for op in ops], passes=passes, profiler="python", **options).rows


def ab(a, b, /, **options):
    (row,) = benchmark.ab(f"{a}()", f"{b}()", passes="forward", **options).rows
    return row


def script(when=lambda visit: True, **changes):
    return lambda visit: vars(visit).update(changes if when(visit) else {})


def rounds_of(row, direction="forward"):
    return len({piece["round"] for piece in row[direction]["slices"]})


# Rounds and batches


def test_a_quick_case_gets_four_rounds_in_four_fresh_workers(machine):
    (row,) = run("quick")
    assert (row["status"], row["flags"], row["forward"]["wall_us"]) == ("ok", [], 10)
    assert rounds_of(row) == len(machine.workers_of("quick")) == 4
    assert {piece["calls"] for piece in row["forward"]["slices"]} == {50}
    assert not any(worker.alive for worker in machine.workers)


def test_a_slow_case_gets_three_rounds(machine):
    machine.scripts["slow"] = script(call_us=5000)
    (row,) = run("slow")
    assert (rounds_of(row), row["forward"]["wall_us"]) == (3, 5000)


def test_the_first_call_is_reported_apart_and_does_not_size_the_slices(machine):
    machine.scripts["lazy"] = script(lambda visit: visit.request == -1, call_us=200_000)
    (row,) = run("lazy")
    assert (row["forward"]["first_us"], row["forward"]["wall_us"], rounds_of(row)) == (200_000, 10, 4)


def test_the_cases_of_a_batch_share_workers_and_take_turns(machine):
    run("one", "two", "three")
    assert machine.workers_of("one") == machine.workers_of("two") == machine.workers_of("three")


def test_a_batch_ends_once_its_first_round_has_lasted_long_enough(machine):
    machine.scripts["long"] = script(call_us=3e6)
    run("one", "long", "two")
    assert machine.workers_of("long")[0] is machine.workers_of("one")[0]
    assert set(machine.workers_of("two")).isdisjoint(machine.workers_of("long"))


def test_an_allocator_that_cannot_be_steered_gives_each_case_workers_of_its_own(machine):
    machine.controls_heap = False
    run("one", "two")
    assert set(machine.workers_of("one")).isdisjoint(machine.workers_of("two"))


def test_rounds_that_fell_in_a_slow_spell_are_made_up_for(machine):
    machine.scripts["unlucky"] = script(lambda visit: 1 <= visit.process <= 3, call_us=16, reference_us=32)
    lucky, unlucky = run("lucky", "unlucky")
    assert rounds_of(lucky) == 4 < rounds_of(unlucky)
    assert unlucky["forward"]["best_us"] == 10


@pytest.mark.parametrize("runs", [1, 3, 7, 1000])
def test_runs_is_the_number_of_timed_calls(machine, runs):
    (row,) = run("quick", runs=runs, warmup=4)
    assert sum(piece["calls"] for piece in row["forward"]["slices"]) == runs


# Disturbances


def test_a_growing_heap_is_waited_out(machine):
    machine.scripts["grows"] = script(lambda visit: visit.request < 24, call_us=30, page_faults=9, is_growing=True)
    (row,) = run("grows")
    assert (row["forward"]["wall_us"], row["forward"]["page_faults"], row["flags"]) == (10, 0, [])


def test_page_faults_that_never_end_are_the_calls_own(machine):
    machine.scripts["faults"] = script(page_faults=3)
    (row,) = run("faults")
    assert (row["status"], row["flags"], row["forward"]["page_fault_us"]) == ("ok", ["page-faults"], 6)


def test_a_round_that_waited_for_a_core_is_taken_again(machine):
    machine.scripts["jostled"] = script(lambda visit: visit.request < 5, call_us=20, waiting=0.5)
    (row,) = run("jostled")
    assert (row["forward"]["wall_us"], row["flags"]) == (10, [])


def test_a_case_whose_processes_disagree_is_noisy(machine):
    machine.scripts["moody"] = script(lambda visit: visit.process > 0, call_us=40)
    assert "noisy" in run("moody")[0]["flags"]


# Failures


def test_a_crash_in_a_late_visit_costs_only_its_own_row(machine):
    machine.scripts["bad"] = script(lambda visit: visit.request > 50, trouble="crash")
    assert [row["status"] for row in run("bad", "after")] == ["crashed", "ok"]


@pytest.mark.parametrize(("trouble", "status"), [("raise", "error"), ("hang", "timeout"), ("crash", "crashed")])
def test_a_failure_in_a_later_round_costs_only_its_own_row(machine, trouble, status):
    machine.scripts["bad"] = script(lambda visit: visit.process == 2 and visit.request >= 0, trouble=trouble)
    before, bad, after = run("before", "bad", "after", timeout=7)
    assert [row["status"] for row in (before, bad, after)] == ["ok", status, "ok"]
    assert rounds_of(before) == rounds_of(after) == 4
    assert machine.now < 7 + 4 * 0.6 + 0.6


def test_a_first_call_that_hangs_leaves_a_lower_bound(machine):
    machine.scripts["hangs"] = script(trouble="hang")
    (row,) = run("hangs", timeout=7)
    assert row["forward"]["at_least_us"] == pytest.approx(7e6, rel=0.01)
    assert "first call had not returned" in row["reason"]


def test_a_failure_in_backward_leaves_forward_whole(machine):
    machine.scripts["half"] = script(lambda visit: visit.direction == "backward", trouble="crash")
    (row,) = run("half", passes="both")
    assert (row["status"], row["reason"], row["backward"], rounds_of(row)) == ("crashed", "backward: crash", None, 4)


def test_a_slow_case_stops_in_time_to_keep_its_row(machine):
    machine.scripts["slow"] = script(call_us=2e6)
    (row,) = run("slow", timeout=10)
    assert (row["status"], rounds_of(row), row["forward"]["wall_interval_us"]) == ("ok", 1, None)


def test_compiling_has_a_time_limit_of_its_own(machine):
    machine.scripts["long"] = script(lambda visit: visit.request == -1, call_us=50e6)
    machine.scripts["endless"] = script(trouble="hang")
    long, endless = run("long", "endless", backend="inductor", timeout=7, compile_timeout=90)
    assert (long["status"], endless["status"]) == ("ok", "timeout")
    assert endless["reason"] == "it was not compiled within 90 s; raise --compile-timeout"


def test_what_was_finished_is_on_disk_while_a_case_hangs_and_an_interruption_ends_the_workers(machine, tmp_path):
    on_disk = []

    def kill():
        on_disk.append(json.loads((tmp_path / "out.json").read_text()))
        raise KeyboardInterrupt

    machine.scripts |= {"long": script(call_us=3e6), "hangs": script(trouble="hang")}
    machine.during_hang = kill
    with pytest.raises(KeyboardInterrupt):
        run("long", "hangs", output=tmp_path / "out.json")
    assert ([row["case"] for row in on_disk[0]["rows"]], on_disk[0]["complete"]) == (["long()"], False)
    assert not any(worker.alive for worker in machine.workers)

    del machine.scripts["hangs"]
    visits = machine.prepared["long()", "eager"]
    assert [row["status"] for row in run("long", "hangs", output=tmp_path / "out.json", resume=True)] == ["ok", "ok"]
    assert machine.prepared["long()", "eager"] == visits


# Pairs


def test_sides_share_a_worker_and_take_turns_in_either_order(machine):
    machine.scripts["b"] = script(call_us=12)
    row = ab("a", "b")
    assert (row["verdict"], row["ratio"], row["confirmed"]) == ("slower", 1.2, True)
    assert row["interval_covers"] == "8 rounds in 3 processes"
    assert machine.workers_of("a") == machine.workers_of("b")
    last = [op for _, op, _ in machine.timed[-100:]]
    assert Counter(zip(last[::2], last[1::2], strict=True)).keys() == {("a", "b"), ("b", "a")}


def test_sides_that_start_differently_take_turns_among_a_few_interpreters(machine):
    row = ab("a", "b", b={"env.X": "1"})
    assert (row["verdict"], row["interval_covers"]) == ("same", "4 rounds in 2 pairs of interpreters")
    assert set(machine.workers_of("a")).isdisjoint(machine.workers_of("b"))
    assert machine.servers == 4


def test_a_change_that_every_interpreter_shows_takes_one_more_pair(machine):
    machine.scripts["b"] = script(call_us=11)
    row = ab("a", "b", b={"env.X": "1"})
    assert (row["verdict"], row["ratio"], machine.servers) == ("slower", 1.1, 6)


def test_an_interpreter_with_an_unlucky_layout_is_no_change(machine):
    unlucky = []

    def slow_in_the_first(visit):
        unlucky.extend([] if unlucky else [visit.interpreter])
        visit.call_us = 15 if visit.interpreter in unlucky else 10

    machine.scripts["b"] = slow_in_the_first
    row = ab("a", "b", b={"env.X": "1"})
    assert (row["verdict"], row["ratio"], row["interval_covers"]) == ("same", 1, "12 rounds in 6 pairs of interpreters")


def test_a_budget_ends_a_comparison_with_what_it_has_bought(machine):
    machine.scripts["a"], machine.scripts["b"] = script(call_us=50_000), script(call_us=60_000)
    result = benchmark.ab("a()", "b()", passes="forward", budget=8)
    (row,) = result.rows
    assert machine.now < 8.5  # a made-up worker ends the request that it has begun
    assert (row["verdict"], row["ratio"]) == ("slower", 1.2)
    assert f"gave a typical row {len(row['round_ratios'])} rounds" in result.header["notes"][0]


def test_without_fork_such_an_allocator_does_not_cost_each_case_an_interpreter(machine, monkeypatch):
    names = [f"op{number}" for number in range(60)]
    machine.controls_heap = False
    run(*names)
    with_fork, machine.workers = len(machine.workers), []
    monkeypatch.setattr(processes, "CAN_FORK", False)
    assert {row["status"] for row in run(*names)} == {"ok"}
    assert len(machine.workers) <= 8 and with_fork > 200


def test_more_threads_than_a_quota_allows_get_a_warning(machine):
    machine.environment = {"cpu_quota": 1.5}
    with pytest.warns(UserWarning, match="quota of 1.5 cores will pause 4 threads"):
        run("a", threads=4)


def test_a_crash_in_a_shared_worker_is_traced_to_its_side(machine):
    machine.scripts["b"] = script(lambda visit: visit.request == 5, trouble="crash")
    row = ab("a", "b")
    assert (row["verdict"], row["statuses"]) == ("failed", ["ok", "crashed"])


# Ranges, whose subjects are kept


def test_a_range_is_lowered_once_in_each_process_and_its_interval_covers_the_processes(machine, opperf):
    def lucky_or_not(visit):
        visit.call_us = 100 if visit.backend == "eager" else (80, 125)[visit.process % 2]

    machine.scripts["m.net[0,15]"] = lucky_or_not
    (row,) = json.loads(opperf("range", "m.net", "--backend", "inductor", "-f", "json")[1])["rows"]
    assert (row["interval_covers"], machine.prepared["m.net[0,15]", "inductor"]) == ("15 rounds in 5 processes", 5)
    # Student's, on the five processes' ratios. Fifteen rounds taken as independent would give 0.84 to 1.09.
    assert (row["verdict"], row["interval"]) == ("unsure", pytest.approx([0.7060, 1.2954], abs=1e-4))


def test_a_search_lowers_each_range_once_and_a_deadline_cuts_a_lowering_short(machine, opperf):
    machine.scripts["m.net[6,7]"] = script(lambda visit: visit.backend != "eager", trouble="hang")
    result = json.loads(opperf("minimize", "m.net", "--backend", "inductor", "--budget", 50, "-f", "json")[1])
    assert (result["stopped"], result["failed"], result["measured"]) == ("budget", [], 3)
    assert set(machine.prepared.values()) == {1}
    assert machine.now == pytest.approx(50)


def test_a_wait_in_a_few_of_a_rounds_slices_does_not_spoil_it(machine):
    machine.scripts["a"] = lambda visit: setattr(visit, "waiting", 0.9 * (visit.request % 5 == 0))
    (row,) = benchmark.ab("a()", b={"flush_denormal": True}, threads=2, passes="forward").rows
    assert (row["verdict"], row["flags"]) == ("same", [])


def test_a_pass_whose_time_other_work_has_spoilt_is_still_counted(machine, monkeypatch):
    monkeypatch.setattr(counting, "available_counter", lambda: "hardware")
    machine.scripts["a"] = script(waiting=0.9)
    with pytest.warns(UserWarning, match="withheld"):
        result = benchmark.run("a()", passes="forward", metric="instructions")
    assert result.rows[0]["forward"]["instructions"] == 700
    assert benchmark.compare(result, result, metric="instructions").rows[0]["verdict"] == "same"
