"""The gate and the budget of `ab`, on the made-up machine."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import benchmark

HARMLESS = ("same", "noise", "faster")
HARMFUL = ("slower", "slower and wild", "raise", "crash", "hang", "raise on both")


def give_fates(machine, fates):
    """Case n meets `fates[n]` on side B, which has the backend `b`."""
    draw = random.Random(0)

    def script_of(fate):
        def script(visit):
            visit.call_us = 100
            if fate == "raise on both":
                visit.trouble = "raise"
            elif visit.backend == "b" and fate in ("raise", "crash", "hang"):
                visit.trouble = fate
            elif visit.backend == "b":
                wild = 8 ** random.Random(visit.process).uniform(-0.5, 1.5)
                factors = {
                    "noise": draw.lognormvariate(0.01, 0.05),
                    "faster": 0.5,
                    "slower": 5,
                    "slower and wild": 2 * wild,
                }
                visit.call_us *= factors.get(fate, 1)

        return script

    machine.scripts = {f"op{number}": script_of(fate) for number, fate in enumerate(fates)}
    Path("cases.txt").write_text("".join(f"op{number}(T([4]))\n" for number in range(len(fates))))
    return "ab", "--cases", "cases.txt", "--b", "backend=b", "--pass", "forward", "-f", "json"


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    fates=st.lists(st.sampled_from(HARMLESS * 6 + HARMFUL), min_size=1, max_size=14),
    budget=st.sampled_from([None, None, 0.4, 1, 3, 20]),
    gate=st.sampled_from([["--fail-on-slower"], ["--fail-on", "slower"]]),
)
@pytest.mark.slow
def test_status_0_means_that_every_case_was_compared_and_none_regressed(opperf, machine, fates, budget, gate):
    machine.workers.clear()
    status, out, err = opperf(*give_fates(machine, fates), *gate, *(["--budget", budget] if budget else []))
    result = json.loads(out)
    assert [row["case"] for row in result["rows"]] == [f"op{number}(T([4]))" for number in range(len(fates))]
    assert ("The gate passes" in err.splitlines()[-1]) == (status == 0) and status in (0, 1)
    if status == 0:
        assert set(fates) <= set(HARMLESS) and result["complete"] and all(row["interval"] for row in result["rows"])
    elif budget in (None, 20):
        assert not set(fates) <= set(HARMLESS)


def test_a_budget_confirms_its_suspects_before_it_screens_the_rest(opperf, machine):
    status, out, err = opperf(
        *give_fates(machine, ["same"] * 3 + ["slower"] + ["same"] * 200), "--budget", 10, "--fail-on-slower"
    )
    result = json.loads(out)
    assert (status, result["complete"], len(result["rows"])) == (1, False, 204)
    assert (result["rows"][3]["verdict"], result["rows"][3]["confirmed"]) == ("slower", True)
    assert result["rows"][-1]["statuses"] == ["unreached", "unreached"]
    assert "1 row slower" in err.splitlines()[-1] and "rows not reached" in err.splitlines()[-1]


def interrupt_the_second_stage(machine):
    def script(visit):
        if visit.process > 8:
            raise KeyboardInterrupt

    words = give_fates(machine, ["slower", "same"])
    machine.scripts["op0"] = lambda visit, usual=machine.scripts["op0"]: (usual(visit), script(visit))
    return words[:-2]


def test_after_ctrl_c_the_advice_for_the_saved_file_works(opperf, machine):
    words = *interrupt_the_second_stage(machine), "-o", "x.json"
    assert opperf(*words)[0] == 130 and not json.loads(Path("x.json").read_text())["complete"]
    status, _, err = opperf(*words)
    assert status == 2 and "--force" in err and "--resume" not in err


def test_in_python_ctrl_c_reaches_the_caller_with_what_was_found(opperf, machine):
    interrupt_the_second_stage(machine)
    with pytest.raises(KeyboardInterrupt) as interrupted:
        benchmark.ab(cases="cases.txt", b={"backend": "b"}, passes="forward")
    assert [row["verdict"] for row in interrupted.value.result.rows] == ["unsure", "same"]
