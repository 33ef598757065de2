"""Triton kernels in the interpreter."""

import importlib.util
import json
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is built only for Linux"),
]
FILE = Path(__file__).with_name("triton_kernels.py")


def verify(opperf, fault, *words):
    calls = "(x * w * 0.5).tanh()", f"triton_kernels.scale(x, w, {fault!r})"
    inputs = "--let", "x=T([4, 16])", "--let", "w=T([16])"
    status, out, err = opperf(
        "verify", *calls, *inputs, "--load", FILE, "--ctx", "cpu", "--pass", "forward", "-f", "json", *words
    )
    assert out, err
    return status, {row["check"]: row for row in json.loads(out)["rows"]}


def line_with(text):
    return f"{FILE.name}:{next(n for n, line in enumerate(FILE.read_text().splitlines(), 1) if text in line)})"


def test_a_right_kernel_passes_in_each_dtype_and_is_not_timed(opperf):
    status, rows = verify(opperf, "", "--dtype", "float32,bfloat16,float16", "--skip", "repeats")
    assert status == 0 and rows["offsets"]["verdict"] == rows["dtypes"]["verdict"] == "pass"
    assert not rows["dtypes"]["refused"] and rows["speed"]["verdict"] == "skipped"
    assert "races" in rows["coverage"]["reason"]


@pytest.mark.parametrize(
    ("fault", "check", "line", "words"),
    [
        ("read", "shapes", "w = tl.load", "past the end of W"),
        ("write", "shapes", "tl.store", "past the end of Y"),
        ("overflow", "offsets", "start = row", "an int32 overflows"),
    ],
)
def test_a_wrong_address_names_its_line(opperf, fault, check, line, words):
    status, rows = verify(opperf, fault, "--only", check)
    assert status == 1 and line_with(line) in rows[check]["reason"] and words in rows[check]["reason"]


@pytest.mark.parametrize("is_wide", [True, False])
def test_a_loop_counts_in_the_type_of_its_limits(opperf, is_wide):
    calls = "-T([4, 16])", f"triton_kernels.negate_rows(T([4, 16]), {is_wide})"
    out = opperf("verify", "--load", FILE, "--ctx", "cpu", "--only", "offsets", "-f", "json", "--", *calls)[1]
    verdicts = {row["check"]: row["verdict"] for row in json.loads(out)["rows"]}
    assert verdicts["offsets"] == ("pass" if is_wide else "fail")


@pytest.mark.parametrize("is_wide", [True, False])
def test_an_offset_from_a_loaded_index_is_tried_in_a_large_table(opperf, is_wide):
    calls = "F.embedding(i, w)", f"triton_kernels.look_up(i, w, {is_wide})"
    inputs = "--let", "i=T([4], i64, values=(0, 10))", "--let", "w=T([10, 16])"
    words = "--load", FILE, "--ctx", "cpu", "--pass", "forward", "--only", "offsets", "-f", "json"
    rows = {row["check"]: row for row in json.loads(opperf("verify", *calls, *inputs, *words)[1])["rows"]}
    assert rows["offsets"]["verdict"] == ("pass" if is_wide else "fail")
    assert is_wide or line_with("first = index") in rows["offsets"]["reason"]
