"""Best times, busy machines and budgets, on a made-up machine."""

import csv
import json
import math

import pytest

import benchmark
from benchmark.analysis import best
from benchmark.analysis.slices import Slice
from benchmark.measure import speed
from benchmark.process.cores import BusyMachineWarning
from benchmark.utils.benchmark_utils import run_performance_test
from benchmark.utils.common_utils import save_to_file


def run(*ops, passes="forward", **options):
    return benchmark.run([f"{op}()" for op in ops], passes=passes, profiler="python", **options)


def script(when=lambda visit: True, **changes):
    return lambda visit: vars(visit).update(changes if when(visit) else {})


def slow_spells(visit):
    """Quick for a tenth of a second in every half."""
    if visit.now % 0.5 < 0.4:
        visit.call_us, visit.reference_us = 18, 36


def test_the_best_time_is_of_the_quick_moments_where_the_typical_one_is_not(machine):
    machine.scripts |= dict.fromkeys("abc", slow_spells)
    for row in run(*"abc").rows:
        one = row["forward"]
        assert (one["best_us"], one["wall_us"], one["best_reference_us"], row["flags"]) == (10, 18, 20, [])
        assert one["best_interval_us"] == pytest.approx([10 / math.exp(0.072), 10 * math.exp(0.072)], rel=1e-3)


@pytest.mark.parametrize(("calm", "least", "most"), [(0.8, 0.65, 0.65), (0.3, 0.9, 1.4), (0.06, 1.4, 1.5)])
def test_intervals_widen_where_the_full_speed_is_rare_though_processes_agree(machine, calm, least, most):
    ops = [f"op{number}" for number in range(40)]
    spells = script(lambda visit: visit.now % 0.05 > 0.05 * calm, call_us=18, reference_us=36)
    machine.scripts |= dict.fromkeys(ops, spells)
    factors = [math.log(row["forward"]["best_interval_us"][1] / 10) / 0.072 for row in run(*ops).rows]
    assert least - 0.01 < min(factors) < most + 0.01


@pytest.mark.parametrize(("passes", "gap", "floor"), [(24, 0, 0.072 * 0.65), (24, 0.06, 0.072), (12, 0, 0.072)])
def test_intervals_narrow_only_where_many_passes_show_that_processes_agree(machine, passes, gap, floor):
    ops = [f"op{number}" for number in range(passes)]
    machine.scripts |= dict.fromkeys(ops[1:], script(lambda visit: visit.process, call_us=10 * math.exp(gap)))
    steady = run(*ops).rows[0]["forward"]
    assert steady["best_interval_us"][1] == pytest.approx(10 * math.exp(floor), rel=1e-3)


def at_clock(visit, clock):
    """For one that is bound by the clock."""
    visit.call_us, visit.reference_us, visit.cycles_us = 10 / clock, 20 / clock, 4 / clock


def wandering(visit):
    """The clock goes down and back, and touches its ceiling only now and then."""
    step = visit.request * 7 + visit.process
    at_clock(visit, 1 if step % 37 == 0 else 0.88 + 0.006 * (step % 10))


def test_a_best_time_was_observed_and_follows_from_the_saved_slices_whatever_the_clock_does(machine):
    machine.scripts["boosted"] = lambda visit: at_clock(visit, 1.1 if visit.process == 1 else 1)
    machine.scripts["wanders"], machine.scripts["low"] = wandering, lambda visit: at_clock(visit, 0.9)
    passes = [row["forward"] for row in run("boosted", "wanders", "low").rows]
    assert [one["best_us"] for one in passes] == pytest.approx([10 / 1.1, 10, 10 / 0.9], rel=1e-4)
    assert [one["best_cycles_us"] for one in passes] == pytest.approx([4 / 1.1, 4, 4 / 0.9], rel=1e-4)
    for one in passes:
        assert one["best_us"] == pytest.approx(
            min(s["time_us"] / s["calls"] for s in one["slices"] + one["visit_slices"]), rel=1e-5
        )


def test_a_passing_boost_of_the_clock_does_not_make_the_usual_one_a_slow_spell(machine):
    machine.scripts["a"] = lambda visit: at_clock(visit, 1.2 if visit.process == 1 else 1)
    assert run("a").rows[0]["flags"] == []
    assert len(machine.workers_of("a")) == 4


@pytest.mark.slow
def test_a_calm_machine_gets_fewer_visits(machine):
    ops, visits = [f"op{number}" for number in range(300)], []
    for spells in (script(), slow_spells):
        machine.scripts |= dict.fromkeys(ops, spells)
        machine.visited.clear()
        run(*ops)
        visits.append(sum(op == ops[-1] for _, op in machine.visited))
    assert visits[0] == 8 and visits[1] >= 12


def test_a_wait_keeps_its_length_at_any_clock(machine):
    def waits(visit):
        at_clock(visit, (0.9, 1, 1, 1.1)[visit.process % 4])
        visit.call_us = 100

    machine.scripts["a"] = waits
    assert run("a").rows[0]["forward"]["best_us"] == 100


def test_the_best_time_is_never_above_the_typical_one(machine):
    machine.scripts["boosted"] = lambda visit: at_clock(visit, 1.1)
    one = run("a", "b", "boosted").rows[2]["forward"]
    assert one["best_us"] == one["wall_us"] == pytest.approx(10 / 1.1, rel=1e-4)


@pytest.mark.parametrize(("clock", "times", "verdict"), [(0.97, 1, "same"), (0.87, 1, "unsure"), (1.1, 1.25, "slower")])
def test_compare_allows_for_another_clock(machine, clock, times, verdict):
    def changed(visit):
        at_clock(visit, clock)
        visit.call_us *= times

    base = run("a")
    machine.scripts["a"] = changed
    (row,) = benchmark.compare(base, run("a")).rows
    assert (row["ratio"], row["verdict"]) == (pytest.approx(times, rel=1e-4), verdict)
    assert row["interval"][0] < row["b_us"] / row["a_us"] < row["interval"][1]  # as a wait would have it


@pytest.mark.parametrize(("threads", "cycles_us", "share"), [(1, 4, 0.8), (2, 4, 1), (1, 0, 1)])
def test_compare_is_surer_at_equal_clocks_on_one_thread(machine, threads, cycles_us, share):
    machine.scripts["a"] = script(cycles_us=cycles_us)
    base = run("a", threads=threads)
    (row,) = benchmark.compare(base, run("a", threads=threads)).rows
    own = base.rows[0]["forward"]["best_interval_us"][1] / 10
    assert row["interval"] == pytest.approx([own**-share, own**share], rel=1e-3)


def test_a_call_that_streams_gets_a_wider_interval_for_the_same_spread():
    visits = [Slice(process, process, 1, 100 * 1.2**process, 20) for process in range(4)]
    (_, high), (_, streaming_high) = (best.best_time(visits, 20, streams=one).interval for one in (False, True))
    assert 130 < high < 140 < 170 < streaming_high


def test_a_pass_without_room_in_the_worker_is_visited_only_while_it_is_open(machine):
    machine.room = 2
    run(*"abc")
    assert "".join(op for _, op in machine.visited[:59]) == "aaabbbccc" + "ab" * 25


def test_a_lone_call_is_visited_over_seconds(machine):
    run("a")
    assert 2 < machine.visited[-1][0] - machine.visited[0][0] < 3


def test_a_pass_that_never_met_a_quick_core_may_be_far_quicker(machine):
    machine.scripts["unlucky"] = script(call_us=18, reference_us=36)
    one = run("lucky", "unlucky").rows[1]["forward"]
    assert one["best_interval_us"][0] < 10 < one["best_us"] < one["best_interval_us"][1] < 20


def in_a_slow_spell(until):
    return script(lambda visit: visit.now < until, call_us=17, reference_us=34)


def test_a_short_run_in_a_slow_spell_waits_for_the_speed_that_earlier_runs_saw(machine):
    run("a")
    machine.scripts["a"] = in_a_slow_spell(until=machine.now + 4)
    (row,) = run("a").rows
    assert (row["forward"]["best_us"], row["flags"]) == (10, [])


def test_if_that_speed_does_not_come_the_interval_reaches_down_to_it(machine):
    run("a")
    machine.scripts["a"], start = in_a_slow_spell(until=math.inf), machine.now
    (row,) = run("a").rows
    assert row["forward"]["best_interval_us"][0] < 10 < row["forward"]["best_us"] == 17
    assert "slow-spell" in row["flags"] and machine.now - start < 10


def test_a_machine_that_has_become_slower_for_good_is_believed_in_the_end(machine):
    run("a")
    machine.scripts["a"] = in_a_slow_spell(until=math.inf)
    flags = [run("a").rows[0]["flags"] for _ in range(6)]
    assert "slow-spell" in flags[0] and flags[-1] == []


def test_the_speed_of_another_machine_and_a_damaged_memory_count_for_nothing(machine):
    run("a")
    machine.scripts["a"], machine.environment = in_a_slow_spell(until=math.inf), {"cpu": "another"}
    assert run("a").rows[0]["flags"] == []
    machine.environment = {}
    for file in speed.speeds_folder().iterdir():
        file.write_text("[[1, ")
    assert run("a").rows[0]["flags"] == []


def test_a_crash_in_a_visit_is_its_own_cases_and_the_others_go_on(machine):
    machine.scripts["bad"] = script(lambda visit: visit.request == 30, trouble="crash")
    good, bad = run("good", "bad").rows
    assert (good["status"], good["forward"]["best_us"], bad["status"]) == ("ok", 10, "crashed")


@pytest.mark.parametrize(("warmup", "runs"), [(None, 3), (10, 25), (0, 1)])
def test_a_few_fixed_calls_are_not_the_slow_ones_after_a_sleep(machine, warmup, runs):
    machine.scripts["a"] = script(lambda visit: not visit.is_awake, call_us=60)
    one = run("a", warmup=warmup, runs=runs).rows[0]["forward"]
    assert (one["best_us"], one["wall_us"], one["p50_us"]) == (10, 10, 10)
    assert sum(piece["calls"] for piece in one["slices"]) == runs


def test_slow_calls_are_made_only_as_often_as_was_asked(machine):
    machine.scripts["a"] = script(call_us=1e5)
    run("a", warmup=0, runs=3)
    assert (sum(turn.calls + turn.untimed for _, _, turn in machine.timed), machine.visited) == (3, [])


# Other work


def test_threads_that_were_not_asked_for_are_the_free_cores(machine):
    machine.free_cores = 2
    with pytest.warns(BusyMachineWarning, match="on 2 threads and not on 4"):
        result = run("a")
    assert result.rows[0]["threads"] == 2 and "--threads 2" in result.rows[0]["command"]
    assert "on 2 threads" in repr(result)


def test_every_export_tells_of_fewer_threads(machine, opperf, tmp_path):
    machine.free_cores = 2
    assert opperf("a()", "-p", "python", "-o", "a.json")[0] == 0
    for name in ("text", "md", "csv", "json", "html", "gbench", "bencher", "pytorch", "opperf"):
        _, out, err = opperf("report", "a.json", "-f", name)
        assert "on 2 threads and not on 4" in out + err
        assert name in ("gbench", "bencher", "pytorch") or "fewer" in out


@pytest.mark.parametrize("kind", ["json", "md", "csv"])
def test_opperfs_functions_and_their_files_tell_of_fewer_threads(machine, tmp_path, kind):
    machine.free_cores = 2
    with pytest.warns(BusyMachineWarning) as caught:
        found = run_performance_test("relu", [{"input": (4,)}], profiler="python")
    assert caught[0].filename == __file__
    save_to_file(found, tmp_path / "saved", kind)
    assert "fewer threads than usual" in (tmp_path / "saved").read_text()


@pytest.mark.parametrize(("third_us", "status"), [(15, "ok"), (80, "skipped")])
def test_a_slow_round_beside_other_work_is_spoilt_though_no_thread_waited(machine, third_us, status):
    waits = script(call_us=9000, waiting=1)
    unseen = script(lambda visit: visit.process == 3, call_us=third_us)
    machine.scripts["a"] = lambda visit: waits(visit) if visit.process < 3 else unseen(visit)
    with pytest.warns(BusyMachineWarning):
        assert run("a").rows[0]["status"] == status


@pytest.mark.parametrize(("threads", "verdict"), [(1, "slower"), (2, "unsure")])
def test_compare_doubts_a_change_in_threads_that_had_to_wait(machine, threads, verdict):
    base = run("a", threads=threads)
    machine.scripts["a"] = script(call_us=15)
    new = run("a", threads=threads)
    assert benchmark.compare(base, new).rows[0]["verdict"] == "slower"
    new.rows[0]["flags"] = ["busy"]
    assert benchmark.compare(base, new).rows[0]["verdict"] == verdict


def test_samples_that_waited_for_a_core_are_left_out(machine):
    machine.scripts["a"] = script(lambda visit: visit.process < 3, call_us=9000, waiting=1)
    with pytest.warns(BusyMachineWarning, match="disturbed samples were dropped"):
        (row,) = run("a").rows
    one = row["forward"]
    assert (row["status"], row["flags"], one["best_us"], one["wall_us"], one["p90_us"]) == (
        "ok",
        ["busy"],
        10,
        10,
        None,
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_a_time_that_cannot_be_trusted_is_withheld_in_every_way_out(machine, opperf, tmp_path, threads):
    machine.scripts["a"], machine.free_cores = script(call_us=23_700, waiting=1), 0
    status, out, err = opperf("a()", "--threads", threads, "-p", "python", "-o", "a.json", "-o", "a.csv", "-o", "a.md")
    (record,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (status, record["status"], record["flags"], record["forward_best_us"]) == (1, "skipped", "busy", "")
    assert ("--threads" in err, "withheld" in err, "withheld" in out) == (threads > 1, True, True)
    for name in ("text", "md", "csv", "json", "html", "gbench", "opperf"):
        shown = opperf("report", "a.json", "-f", name)[1]
        assert "withheld" in shown and not any(time in shown for time in ("23.7", "23700", "2.37e"))

    del machine.scripts["a"]
    machine.free_cores = 4
    assert opperf("a()", "--threads", threads, "-p", "python", "-o", "b.json")[0] == 0
    status, out, _ = opperf("compare", "b.json", "a.json", "--fail-on-slower", "-f", "json")
    assert {row["verdict"] for row in json.loads(out)["rows"]} == {"unsure"}
    status, out, _ = opperf("a()", "--threads", threads, "-p", "python", "-o", "a.json", "--resume")
    assert (status, "10.0 µs" in out, "withheld" in out) == (0, True, False)


def test_opperfs_functions_warn_and_give_no_time(machine):
    machine.scripts["relu"] = script(call_us=11_700, waiting=1)
    with pytest.warns(BusyMachineWarning, match="withheld"):
        (found,) = run_performance_test("relu", [{"input": (4,)}], profiler="python", threads=2)
    assert found["relu"][0].keys() == {"inputs", "status", "reason", "warning"}


def test_more_threads_than_cores_wait_by_the_users_choice(machine):
    machine.scripts["a"] = script(call_us=500, waiting=1)
    with pytest.warns(BusyMachineWarning):
        (row,) = run("a", threads=8).rows
    assert (row["status"], row["forward"]["best_us"], row["flags"]) == ("ok", 500, ["busy"])


@pytest.mark.parametrize(("threads", "verdict", "ratio"), [(1, "slower", 2), (2, "unsure", None)])
def test_ab_withholds_what_waiting_has_spoilt(machine, threads, verdict, ratio):
    machine.scripts |= {"a": script(call_us=9000, waiting=1), "b": script(call_us=18_000, waiting=1)}
    with pytest.warns(BusyMachineWarning):
        (row,) = benchmark.ab("a()", "b()", passes="forward", threads=threads).rows
    assert (row["verdict"], row["ratio"], row["a_us"], row["b_us"], row["flags"]) == (
        verdict,
        ratio,
        None,
        None,
        ["busy"],
    )


# Budgets

MANY = [f"op{number}" for number in range(300)]


@pytest.mark.parametrize(("budget", "least", "most"), [(15, 2, 3), (120, 15, 20)])
@pytest.mark.slow
def test_a_budget_buys_processes_for_every_case(machine, budget, least, most):
    result = run(*MANY, budget=budget)
    processes = [len({piece["process"] for piece in row["forward"]["slices"]}) for row in result.rows]
    assert len(processes) == 300 and least <= min(processes) <= max(processes) <= most
    assert budget / 2 < machine.now < budget and result.header["complete"]
    assert f"The budget of {budget} s gave a typical pass" in result.header["notes"][0]


def test_a_budget_that_runs_out_leaves_a_run_to_resume(machine, tmp_path):
    machine.scripts["op100"] = script(trouble="hang")
    result = run(*MANY, budget=5, output=tmp_path / "a.json")
    assert (len(result.rows), result.header["complete"], machine.now < 5) == (100, False, True)
    assert "ran out with 200 rows to go; raise --budget" in result.header["notes"][0]
    machine.scripts.clear()
    result = run(*MANY, output=tmp_path / "a.json", resume=True)
    assert (len(result.rows), result.header["complete"], result.header.get("notes")) == (300, True, None)


# The screen


def test_a_long_run_ends_with_one_screen(machine, opperf, terminal):
    machine.scripts |= {"op7": script(call_us=900), "op8": script(trouble="raise")}
    status, out, err = opperf(*(f"{op}()" for op in MANY), "-p", "python", "-o", "a.json")
    lines = out.splitlines()
    assert status == 1 and len(lines) <= 40 and max(map(len, lines)) <= 120
    assert "300 rows: 299 ok, 1 error" in out and "full speed 100% of the time" in " ".join(out.split())
    assert lines[lines.index("Slowest") + 3].split()[:4] == ["op7()", "forward", "900", "µs"]
    assert "op8()" in out and "ValueError" in out and "opperf report a.json" in err
    assert "op299()" in opperf("report", "a.json")[1]


@pytest.mark.slow
def test_cases_that_began_the_run_in_a_slow_spell_are_measured_again(machine):
    ops = [f"op{number}" for number in range(900)]
    machine.scripts |= dict.fromkeys(ops, script(lambda visit: visit.now < 12, call_us=18, reference_us=36))
    rows = run(*ops, threads=1).rows
    assert [row["op"] for row in rows] == ops and {row["forward"]["best_us"] for row in rows} == {10}


@pytest.mark.slow
def test_with_a_count_of_calls_they_only_get_a_wider_interval(machine):
    ops = [f"op{number}" for number in range(900)]
    machine.scripts |= dict.fromkeys(ops, script(lambda visit: visit.now < 30, call_us=18, reference_us=36))
    first = run(*ops, threads=1, runs=4).rows[0]["forward"]
    assert first["best_interval_us"][0] < 10 < first["best_us"] == 18
