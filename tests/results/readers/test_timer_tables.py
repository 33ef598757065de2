"""torch itself prints the tables, from made-up times."""

import pytest
from torch.utils.benchmark import Compare, Measurement, TaskSpec

from benchmark.base.errors import UsageError

TABLE = """[------------ relu ------------]
             |  old   |  new
1 threads: --------------------
      8x8    |   2.5  |  2.0
      64x64  |  19.0  |  6.0

Times are in microseconds (us).
"""


def measured(*seconds, stmt="f()", label="op", description="a", **spec):
    return Measurement(1, list(seconds) * 5, TaskSpec(stmt, "", label=label, description=description, **spec))


@pytest.mark.parametrize("options", [(), ("colorize",), ("trim_significant_figures", "highlight_warnings", "colorize")])
def test_tables_keep_their_units_threads_and_blanks(read, options):
    tables = Compare(
        [
            measured(200e-9, sub_label="(8, 8)  float32"),
            measured(3e-3, sub_label="large", description="b"),
            measured(500e-9, sub_label="large", num_threads=16),
            measured(4e-6, label=None, stmt="x | y", description=""),
            measured(7e-3, label="a label that is much longer than its table", stmt="y = x\nf(y)"),
            measured(12.0, label="slow [1]"),
        ]
    )
    for option in options:
        getattr(tables, option)()
    rows = read(f"warming up | 3\n{tables}\ndone").rows
    assert [(row["case"], row["threads"], row["forward"]["wall_us"]) for row in rows] == [
        ("op: (8, 8) float32 [a]", 1, 0.2),
        ("op: large [b]", 1, 3000),
        ("op: large [a]", 16, 0.5),
        ("x | y", 1, 4),
        ("a label that is much longer than its table: y = x f(y) [a]", 1, 7000),
        ("slow [1]: f() [a]", 1, 12e6),
    ]


def test_an_environment_holds_until_the_next(times):
    both = [("main", "s", 1e-6), ("main", "(2, 2)", 2e-6), ("my branch", "s", 3e-6), ("my branch", "(2, 2)", 4e-6)]
    assert times(str(Compare([measured(time, env=env, sub_label=name) for env, name, time in both]))) == {
        "op: (main) s [a]": 1,
        "op: (main) (2, 2) [a]": 2,
        "op: (my branch) s [a]": 3,
        "op: (my branch) (2, 2) [a]": 4,
    }


def test_a_warning_is_kept_and_is_no_time(read):
    table = Compare([measured(1e-6, 2e-6, 3e-6)])
    table.highlight_warnings()
    (row,) = read(str(table)).rows
    assert row["forward"]["wall_us"] == 2 and "100%" in row["reason"]


@pytest.mark.parametrize("prefix", ["    ", "> ", "[rank0]: ", "2025-01-02T03:04:05.678Z "])
def test_what_stands_before_each_line_makes_no_difference(times, prefix):
    assert times("".join(prefix + line for line in TABLE.splitlines(keepends=True))) == times(TABLE)


@pytest.mark.parametrize("heading", ["speed-up PR vs nightly", "Speedup", "TFLOPS", "GB/s", "ratio", "memory (MB)"])
def test_a_column_of_something_else_is_left_out_aloud(read, heading):
    result = read(TABLE.replace("new", heading).replace("2.5", "2.5 (+-0.1)"))
    assert [row["forward"]["wall_us"] for row in result.rows] == [2.5, 19]
    assert heading in result.header["notes"][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.partition("Times")[0], "unit is unknown"),
        (TABLE.partition("Times")[0] + TABLE, "line 3.*unit is unknown"),
        (TABLE.partition("---\n")[2], "lacks its heading"),
        (TABLE.replace("|  2.0", "\n|  2.0"), "line 4.*wrapped"),
        (TABLE.replace("2.5", "2,500"), "line 4.*not a time"),
    ],
)
def test_what_is_in_doubt_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
