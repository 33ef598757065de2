"""How numbers, cells and legends read in text."""

import re
import sys

import pytest

from benchmark.base.units import format_change, format_ratio, format_time
from benchmark.results import text
from benchmark.results.document import Column, Document, table
from benchmark.results.public import Results

CALL = "scaled_dot_product_attention(T([30522, 384]), T([30522, 384]), T([30522, 384]), is_causal=True)"
TEST_ID = "tests/benchmarks/test_attention.py::test_forward[bfloat16-30522]"


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (format_change, 400, "400 times slower"),
        (format_change, 0.25, "4 times faster"),
        (format_change, 1.0004, "equally fast"),
        (format_ratio, 1456.7, "1,460"),
        (format_ratio, 0.0000251, "0.0000251"),
        (format_time, 0.000127, "0.127 ns"),
        (format_time, 0, "0 ns"),
        (format_time, 0.9996, "1.00 µs"),
    ],
)
def test_numbers_are_written_as_people_say_them(show, value, expected):
    assert show(value) == expected


def laid_out(cells, width):
    columns = [Column("case", lambda cell: cell, "code"), Column("time", lambda cell: "1.50 ms")]
    return text.as_text(Document("", [table(columns, cells)]), width).splitlines()[2:]


@pytest.mark.parametrize("width", [78, 90, 100])
def test_a_terminal_breaks_cells_only_between_words_and_shapes(width):
    lines = laid_out([CALL, TEST_ID], width)
    assert max(map(len, lines)) <= width and len(lines) > 2
    assert "\n".join(lines).count("T([30522, 384])") == 3 and TEST_ID in lines[-1]


def test_a_narrow_terminal_breaks_at_punctuation_and_never_inside_a_name_or_number():
    lines = laid_out([CALL, TEST_ID], 42)
    words = [word for line in lines for word in re.findall(r"[\w.]+", line.removesuffix("1.50 ms"))]
    assert max(map(len, lines)) <= 42 and words == re.findall(r"[\w.]+", f"{CALL} {TEST_ID}")


def test_only_a_terminal_is_wrapped(monkeypatch, tmp_path):
    row = {"case": CALL, "status": "error", "reason": "word " * 40 + "end", "forward": {"wall_us": 2, "op_us": 1}}
    result = Results("run", rows=[row])
    assert re.search(rf"^{re.escape(CALL)} .* 1.00 µs .* end$", repr(result), re.MULTILINE)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "72")
    assert max(map(len, repr(result).splitlines())) <= 72
    assert "see -f md for: fwd op" in " ".join(repr(result).split()) and "fwd op:" not in repr(result)
    result.save(tmp_path / "a.txt")
    assert CALL in (tmp_path / "a.txt").read_text()


@pytest.mark.parametrize(
    ("bound", "share", "expected"),
    [("overhead", 1.02, "all overhead"), ("overhead", 0.4, "40% overhead"), ("memory", 1.1, "memory at peak")],
)
def test_a_share_of_a_limit_never_reads_above_the_whole(bound, share, expected):
    row = {"case": "f()", "forward": {"wall_us": 1, "bound": bound, "limit_share": share}}
    assert re.search(rf"^f\(\) .* {expected}$", repr(Results("run", rows=[row])), re.MULTILINE)


def test_only_the_flags_of_printed_rows_are_explained():
    common = {"pass": "forward", "metric": "wall", "verdict": "same", "ratio": 1.0}
    rows = [common | {"case": f"f({number})"} for number in range(400)]
    rows[0]["flags"], rows[-1]["flags"] = ["busy"], ["scaled"]
    shown = repr(Results("compare", rows=rows))
    assert "\nbusy: other processes" in shown and "scaled" not in shown and "more rows" in shown


def test_verify_says_how_many_times_slower_a_candidate_is():
    speed = {"pass": "forward", "speed": "slower", "a_us": 1, "b_us": 400, "ratio": 400, "interval": [390, 1460]}
    rows = [{"check": "outputs"}, {"check": "speed", **speed}]
    shown = repr(Results("verify", rows=[{"case": "f()", "candidate": "g()", "verdict": "pass"} | row for row in rows]))
    assert "forward: 400 times slower, 400 µs against the reference's 1.00 µs (ratio 390 to 1,460)" in shown
