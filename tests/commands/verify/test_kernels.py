"""Every candidate of kernels.py against its reference."""

import json
import runpy
import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).with_name("kernels.py")
EXPECTED, named, calls_of = map(runpy.run_path(str(KERNELS)).get, ("CHECK_OF", "named", "calls_of"))


def rows_of(opperf, candidate, *words):
    status, out, err = opperf("verify", *calls_of(candidate), "--load", KERNELS, "--no-time", "-f", "json", *words)
    assert out, err
    return status, {row["check"]: row for row in json.loads(out)["rows"]}


@pytest.mark.parametrize("name", named("honest"))
def test_an_honest_candidate_passes(opperf, name):
    slow = "repeats,shapes,layouts,gradients" if name.endswith("compiled") else "repeats"  # a study makes these too
    status, rows = rows_of(opperf, name, "--skip", slow)
    assert [(check, row["reason"]) for check, row in rows.items() if row["verdict"] == "fail"] == []
    assert status == 0 and "too-weak" not in rows["strength"]["flags"]


@pytest.mark.parametrize("name", named("wrong"))
def test_a_wrong_one_fails_the_check_that_names_its_fault(opperf, name):
    status, rows = rows_of(opperf, name, "--only", f"precision,{EXPECTED[name]}")
    assert (status, rows[EXPECTED[name]]["verdict"]) == (1, "fail"), rows[EXPECTED[name]]["reason"]


@pytest.mark.parametrize(
    "name",
    ["wrong_rms_drops_the_tail", "wrong_rms_without_epsilon", "wrong_rms_ignores_strides", "wrong_softmax_hides_nan"],
)
def test_a_failure_is_shrunk_and_its_command_shows_it(opperf, name):
    command = rows_of(opperf, name, "--only", EXPECTED[name])[1][EXPECTED[name]]["command"]
    assert "64" not in command and opperf(*shlex.split(command)[1:])[0] == 1


def test_gradients_keep_to_the_given_shapes_if_others_are_skipped(opperf):
    status, rows = rows_of(opperf, "wrong_rms_has_a_fixed_size", "--skip", "shapes,repeats,values")
    assert (status, rows["gradients"]["verdict"]) == (0, "pass")


def test_a_refusal_is_told_apart_from_a_wrong_answer(opperf):
    layouts = rows_of(opperf, "honest_rms_refuses_strides", "--only", "layouts")[1]["layouts"]
    assert (layouts["verdict"], layouts["refused"], layouts["trials"]) == ("pass", 3, 1)
    assert "x must be contiguous" in layouts["reason"]
