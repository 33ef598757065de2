"""Times and verdicts under an ordinary program's conditions, on a made-up machine."""

import copy
import json

import pytest

import benchmark
from benchmark.process.messages import Behaviour, HeapUse, MemoryAndWorkCounts
from benchmark.results.exports.opperf import opperf_row
from benchmark.results.rows.run import Pass, RunRow
from benchmark.utils.benchmark_utils import run_performance_test


def run(*ops, **options):
    return benchmark.run([f"{op}()" for op in ops], passes="forward", profiler="python", **options)


def ab(a, b, **options):
    (row,) = benchmark.ab(f"{a}()", f"{b}()", passes="forward", **options).rows
    return row


def with_heap_states(machine, op, reused_us, returned_us, heap_bytes=2**22):
    machine.behaviours[op] = Behaviour(HeapUse(heap_bytes, has_two_states=True), call_us=reused_us)
    machine.scripts[op] = lambda visit: setattr(visit, "call_us", returned_us if visit.returns_memory else reused_us)


def learnt(machine, op):
    """It takes 30 µs on the values that it has just seen, and 130 on others."""
    machine.behaviours[op] = Behaviour(value_sets=64, call_us=30)
    machine.scripts[op] = lambda visit: setattr(visit, "call_us", 130 if visit.value_sets > 1 else 30)


def takes(machine, op, call_us, **more):
    machine.scripts[op] = lambda visit: vars(visit).update(call_us=call_us, **more)


# The heap


def test_the_interval_spans_both_states_of_the_heap_and_the_table_shows_both(machine):
    with_heap_states(machine, "a", 300, 1500)
    result = run("a", "plain")
    one, plain = (row["forward"] for row in result.rows)
    assert one["best_interval_us"][0] < one["best_us"] == 300 < one["returned_us"] == 1500 < one["best_interval_us"][1]
    assert result.rows[0]["flags"] == ["heap-states"] and "300 µs to 1.50 ms" in repr(result)
    assert "returned_us" not in plain and plain["best_interval_us"][1] < 11


def test_the_table_says_how_much_of_a_time_is_page_faults(machine):
    takes(machine, "a", 1000, page_faults=400)
    result = run("a")
    assert result.rows[0]["forward"]["page_fault_us"] == 800
    assert "fwd page faults" in repr(result) and "80%" in repr(result)


@pytest.mark.parametrize(
    ("reused_us", "returned_us", "verdict", "status"),
    [(250, 1400, "unsure", 1), (250, 700, "faster", 0), (1300, 7700, "slower", 1), (250, 1000, "unsure", 0)],
)
def test_a_verdict_must_hold_in_both_states_and_a_slowdown_in_one_trips_the_gate(
    machine, opperf, reused_us, returned_us, verdict, status
):
    takes(machine, "a", 1000)
    with_heap_states(machine, "b", reused_us, returned_us)
    exit_status, out, _ = opperf("ab", "a()", "b()", "--pass", "forward", "--fail-on-slower", "-f", "json")
    (row,) = json.loads(out)["rows"]
    assert (row["verdict"], row["ratio"], row["returned_ratio"]) == (verdict, reused_us / 1000, returned_us / 1000)
    assert exit_status == status
    assert (
        verdict != "unsure"
        or f"0.25 if glibc reuses the memory of each call, and {returned_us / 1000:g}" in row["reason"]
    )


def test_sides_that_allocate_alike_are_judged_without_the_second_state(machine):
    with_heap_states(machine, "a", 300, 1500)
    with_heap_states(machine, "b", 315, 1515)
    assert (ab("a", "b")["verdict"], any(turn.returns_memory for _, _, turn in machine.timed)) == ("slower", False)


def test_a_backends_speed_up_is_given_for_both_states(machine):
    with_heap_states(machine, "a", 300, 1500)
    eager = machine.scripts["a"]
    machine.behaviours["a", "inductor"] = Behaviour(call_us=600)
    machine.scripts["a"] = lambda visit: eager(visit) if visit.backend == "eager" else setattr(visit, "call_us", 600)
    one = run("a", backend="eager,inductor").rows[1]["forward"]
    assert (one["speedup"], one["returned_speedup"], one["speedup_interval"]) == (0.5, 2.5, [0.5, 2.5])


def test_compare_judges_each_state_by_its_own_interval(machine):
    with_heap_states(machine, "a", 300, 1500)
    machine.details = MemoryAndWorkCounts(peak_bytes=2**22)
    base = run("a", threads=1)
    with_heap_states(machine, "a", 450, 1650)
    assert benchmark.compare(base, run("a", threads=1)).rows[0]["verdict"] == "slower"
    with_heap_states(machine, "a", 150, 4000)
    machine.details = MemoryAndWorkCounts(peak_bytes=2**24)
    (row,) = benchmark.compare(base, run("a", threads=1)).rows
    assert (row["verdict"], row["heap_verdicts"]) == ("unsure", ["faster", "slower"])


# Values


@pytest.mark.parametrize(("inputs", "best_us", "flags"), [("fresh", 130, ["fresh-values"]), ("same", 30, [])])
def test_a_call_that_learns_its_values_gets_changing_ones(machine, inputs, best_us, flags):
    learnt(machine, "sort")
    (row,) = run("sort", inputs=inputs).rows
    assert (row["forward"]["best_us"], row["flags"]) == (best_us, flags)


def test_then_the_other_side_gets_them_too(machine):
    learnt(machine, "sort")
    machine.scripts["branchless"] = lambda visit: setattr(visit, "call_us", 65 if visit.value_sets == 64 else 60)
    row = ab("sort", "branchless")
    assert (row["verdict"], row["ratio"]) == ("faster", 0.5)


# Rare costs


@pytest.mark.parametrize("period", [2, 100, 500, 997])
def test_a_cost_that_recurs_is_averaged_in(machine, period):
    machine.pauses["a"] = period, 40 * period
    (row,) = run("a").rows
    assert (row["forward"]["best_us"], row["forward"]["stretch_calls"], row["flags"]) == (50, period, ["uneven"])


def test_and_so_it_is_in_a_verdict(machine):
    machine.pauses["b"] = 500, 20_000
    takes(machine, "a", 20)
    row = ab("a", "b")
    assert (row["verdict"], row["ratio"]) == ("slower", 2.5)


def test_opperfs_average_is_the_mean_of_its_timed_calls(machine):
    machine.scripts["relu"] = lambda visit: setattr(visit, "call_us", (10, 20, 30)[visit.process % 3])
    (found,) = run_performance_test("relu", [{"input": (4,)}], run_backward=False, profiler="python", runs=30)
    assert found["relu"][0]["avg_time_relu"] == found["relu"][0]["p50_time_relu"] == 0.02


def test_opperfs_average_by_the_profiler_holds_a_cost_outside_the_operators():
    row = RunRow(case="f()", device="cpu", forward=Pass(wall_us=50, best_us=48, mean_us=50, op_us=4, stretch_calls=500))
    assert opperf_row(row, "f", {})["avg_time_forward_f"] == 0.05


def test_opperfs_average_holds_a_cost_that_its_few_runs_would_miss(machine):
    machine.pauses["relu"] = 500, 20_000
    (found,) = run_performance_test("relu", [{"input": (4,)}], run_backward=False, profiler="python", runs=25)
    assert found["relu"][0]["avg_time_relu"] == 0.05


# A model's cases

LINEAR = "linear(T([1, 512]), T([512, 512]))"


def in_step(machine, tmp_path, text):
    machine.scripts["linear"] = lambda visit: setattr(visit, "call_us", 40 if visit.is_in_step else 10)
    (tmp_path / "cases.txt").write_text(text)
    return {"cases": tmp_path / "cases.txt", "passes": "forward", "profiler": "python"}


def test_a_models_cases_are_replayed_together_each_call_with_its_own_weights(machine, tmp_path):
    result = benchmark.run(**in_step(machine, tmp_path, f"12 {LINEAR}\n3 relu(T([512]))"))
    linear, relu = result.rows
    assert (linear["forward"]["best_us"], linear["flags"], relu["flags"]) == (40, ["in-step"], ["in-step"])
    assert "add up to 510 µs forward" in " ".join(repr(result).split())
    assert machine.replays == [{"linear": (12, 12), "relu": (3, 1)}] * 4


@pytest.mark.parametrize(
    ("order", "expected"), [("2 1 1 2", "relu linear linear relu"), ("2 2 2 1", "linear relu linear relu")]
)
def test_the_replay_keeps_the_models_order_unless_the_file_has_been_edited(machine, tmp_path, order, expected):
    benchmark.run(**in_step(machine, tmp_path, f"2 {LINEAR}\n2 relu(T([512]))\n# order: {order}\n"))
    assert machine.order == expected.split()


@pytest.mark.parametrize(("text", "inputs"), [(LINEAR, "fresh"), (f"12 {LINEAR}", "same")])
def test_a_mere_list_of_calls_is_not_and_neither_are_the_same_inputs(machine, tmp_path, text, inputs):
    (row,) = benchmark.run(**in_step(machine, tmp_path, text), inputs=inputs).rows
    assert (row["forward"]["best_us"], machine.replays) == (10, [])


def test_a_replay_that_fails_leaves_the_times_of_the_calls_alone_and_resuming_tries_it_again(machine, tmp_path):
    options = in_step(machine, tmp_path, f"12 {LINEAR}\n3 relu(T([512]))") | {"output": tmp_path / "a.json"}
    machine.scripts["relu"] = lambda visit: setattr(visit, "trouble", "crash" if visit.is_in_step else None)
    result = benchmark.run(**options)
    assert [(row["status"], row["flags"]) for row in result.rows] == [("ok", [])] * 2
    assert "2 cases could not be replayed" in result.header["notes"][0]
    del machine.scripts["relu"]
    assert [row["flags"] for row in benchmark.run(**options, resume=True).rows] == [["in-step"]] * 2


def test_two_dtypes_are_not_compared_on_cases_that_name_their_own(machine, opperf, tmp_path):
    (tmp_path / "cases.txt").write_text("2 relu(T([4], f32))")
    status, _, err = opperf("ab", "--cases", "cases.txt", "--b", "dtype=bfloat16")
    assert status == 2 and "would change none of them" in err


# Results of release 0.1


def as_released(result):
    earlier = copy.deepcopy(result)
    for row in earlier.rows:
        del row["inputs"]
    return earlier


def test_compare_names_the_new_conditions_and_still_finds_a_real_regression(machine):
    learnt(machine, "sort")
    base = as_released(run("faults", "sort", "regressed", allocator="warm", inputs="same"))
    takes(machine, "faults", 70, page_faults=30)
    takes(machine, "regressed", 20)
    result = benchmark.compare(base, run("faults", "sort", "regressed"))
    faults, sort, regressed = result.rows
    assert [row["verdict"] for row in (faults, sort, regressed)] == ["unsure", "unsure", "slower"]
    assert faults["reason"].endswith("without page faults") and sort["reason"].endswith("without new values")
    assert result.header["geometric_mean"] == 2 and "new over base: 2.000" in repr(result)
    assert "allocator warm → system" in result.header["differences"] and "opperf 0.1" in result.header["notes"][0]


def test_history_starts_new_series_at_the_upgrade(machine):
    learnt(machine, "sort")
    runs = [as_released(run("sort", allocator="warm", inputs="same")) for _ in range(6)] + [
        run("sort") for _ in range(6)
    ]
    for night, result in enumerate(runs, 1):  # or equal runs of one second would count as copies
        result.header["created"] = f"2026-01-{night:02}T03:00:00+00:00"
    (row,) = benchmark.history(runs).rows
    assert row["verdict"] == "machine" and "timer opperf 0.1 → opperf" in row["reason"]


def test_history_goes_on_with_its_counts_across_the_upgrade(machine):
    runs = [as_released(run("a", allocator="warm")) for _ in range(4)] + [run("a")]
    for result, count in zip(runs, [700] * 4 + [770], strict=True):
        result.rows[0]["forward"] |= {"instructions": count, "counter": "callgrind"}
    steps = [row for row in benchmark.history(runs, metric="instructions").rows if row["verdict"] == "slower"]
    assert [row["ratio"] for row in steps] == [1.1]
