"""`ab` with several candidates, sweeps and the newer keys, on a made-up machine."""

import shlex

import pytest

import benchmark
from benchmark.base.settings import expand_settings


def costing(machine, **costs):
    for op, cost in costs.items():
        machine.scripts[op] = lambda visit, cost=cost: setattr(visit, "call_us", cost(int(visit.text[-2])))


def test_a_sweep_names_the_winner_at_each_size_and_where_it_changes(machine):
    costing(machine, a=lambda n: 10 * n, b=lambda n: 40, c=lambda n: 100)
    result = benchmark.ab("a(n)", "b(n)", "c(n)", sweep={"n": [1, 2, 4, 8]}, passes="forward")
    assert [(row["sweep"]["n"], row["names"][1], row["ratio"]) for row in result.rows[:3]] == [
        (1, "b(n)", 4),
        (1, "c(n)", 10),
        (2, "b(n)", 2),
    ]
    assert [one["winners"] for one in result.header["winners"]] == [["a(n)"], ["a(n)"], ["a(n)", "b(n)"], ["b(n)"]]
    assert "the winner changes from a(n) to b(n) between n=2 and n=8." in repr(result)
    assert result.header["geometric_mean"] is None


def test_intervals_are_corrected_for_the_number_of_candidates(machine):
    rows = benchmark.ab(*(f"{op}()" for op in "abcdef"), passes="forward").rows
    assert [(row["verdict"], row["confidence"]) for row in rows] == [("same", pytest.approx(0.99))] * 5


def test_sides_with_other_inputs_say_that_they_were_not_checked(machine):
    rows = benchmark.ab("a(x)", "b(x)", "c(x, y)", let={"x": "T([4])", "y": "T([4])"}, passes="forward").rows
    assert [row["flags"] for row in rows] == [[], ["other-inputs"]]


def test_a_side_without_repeats_has_a_process_to_itself_and_no_call_before_its_timing(machine):
    (row,) = benchmark.ab("a(n)", rotate={"n": [1, 2]}, b="no-repeat", passes="forward").rows
    untimed = {}
    for worker, _, turn in machine.timed:
        untimed.setdefault(worker, []).append(turn.untimed)
    assert {tuple(turns) for turns in untimed.values()} == {(0,), (2,)}
    assert ("no_repeat" in row["a"], row["b"]["no_repeat"]) == (False, True)


@pytest.mark.parametrize("key", ["torch=mkldnn=off", "mkldnn=0", "torch.mkldnn.enabled=False"])
def test_a_sides_switch_joins_the_common_ones_and_its_command_gives_the_same_row(machine, opperf, key):
    (row,) = benchmark.ab("a()", b=key, torch={"tf32": True}, autocast="bf16", passes="forward").rows
    assert [row[side]["switches"] for side in "ab"] == ["tf32=on", "mkldnn=off+tf32=on"]
    assert opperf(*shlex.split(row["command"])[1:], "-o", "again.json")[0] == 0
    assert [benchmark.load("again.json").rows[0][side] for side in "ab"] == [row[side] for side in "ab"]


def test_switches_hold_together_and_their_values_multiply():
    found = expand_settings({"torch": ["mkldnn=on,off", "Attention=MATH"]})
    assert [one.switches for one in found] == ["attention=math+mkldnn=on", "attention=math+mkldnn=off"]
    for wrong, message in (
        ("mkldn=on", "did you mean mkldnn"),
        ("mkldnn", "write mkldnn=off"),
        ("attention=on", "math"),
    ):
        with pytest.raises(ValueError, match=message):
            expand_settings({"torch": wrong})


def test_cpu_time_stands_beside_the_best_time_where_it_differs(machine):
    result = benchmark.run("a()", passes="forward", profiler="python")
    assert (result.rows[0]["forward"]["best_us"], result.rows[0]["forward"]["cpu_us"]) == (10, 20)
    assert "fwd CPU" in repr(result)
