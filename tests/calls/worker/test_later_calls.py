"""A step with state is judged by its later calls too, since only those show what it has stored."""

from pathlib import Path

import pytest

import benchmark

pytestmark = pytest.mark.slow

OPTIONS = {"load": str(Path(__file__).parents[2] / "fixtures" / "decoding.py"), "threads": 1, "passes": "forward"}
X = "T([1, 8])"
PAIRS = [
    (f"decoding.Static()({X})", f"decoding.Static('none')({X})", False),
    (f"decoding.Static()({X})", f"decoding.Static('slot')({X})", True),
    (f"decoding.Static()({X})", f"decoding.Static('position')({X})", True),
    (f"decoding.listed({X}, [T([4, 8])])", f"decoding.listed({X}, [T([4, 8])], False)", False),
    (f"decoding.listed({X}, [T([4, 8])])", f"decoding.listed({X}, [T([4, 8])], True)", True),
]


@pytest.mark.parametrize(("first", "second", "is_wrong"), [*PAIRS, (PAIRS[2][1], PAIRS[2][0], True)])
def test_ab_sees_what_a_step_has_stored(first, second, is_wrong):
    (row,) = benchmark.ab(first, second, runs=2, **OPTIONS).rows
    assert (row["verdict"] == "mismatch") == ("third call" in (row.get("reason") or "")) == is_wrong


def test_ab_sees_it_in_another_process():
    (row,) = benchmark.ab(*PAIRS[1][:2], b={"env": {"SIDE": "b"}}, runs=2, **OPTIONS).rows
    assert row["verdict"] == "mismatch" and "third call" in row["reason"]


@pytest.mark.parametrize(("first", "second", "is_wrong"), PAIRS)
def test_verify_sees_what_a_step_has_stored(first, second, is_wrong):
    rows = benchmark.verify(first, second, only="precision,mutation", **OPTIONS).rows
    failed = [row["check"] for row in rows if row["verdict"] == "fail"]
    assert failed == ["mutation"] * is_wrong


@pytest.mark.parametrize("step", ["decoding.recurrent", "decoding.Recurrent()"])
def test_verify_passes_a_recurrent_state_that_is_updated_in_place(step):
    assert benchmark.verify(f"{step}({X})", f"{step}({X}) + 0", time=False, **OPTIONS).passed
