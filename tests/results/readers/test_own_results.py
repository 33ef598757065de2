import csv
import io
import re

import pytest

from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.results import exports
from benchmark.results.public import Results


def result():
    made = Results("run")
    shared = Settings("cpu", threads=2, allocator="warm").as_dict()
    shared["environment"] = made.add_environment({"torch": "2.13.0", "cpu": "Some CPU"})
    forward = {"wall_us": 1234.56, "wall_interval_us": [1200.5, 1300.0], "op_us": 1.234, "peak_bytes": 4194304}
    made.rows = [
        {"case": "add(T([4, 4]), T([4]), alpha=2)", "op": "add", "status": "ok", "forward": forward, **shared},
        {"case": "mm(T([2]), T([3]))", "op": "mm", "status": "error", "reason": '=bad; "sizes"\nhere', **shared},
    ]
    return made


def resaved(delimiter, number=lambda text: text):
    out = io.StringIO()
    for cells in csv.reader(io.StringIO(exports.render(result()._to_result(), "csv"))):
        cells = [number(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else cell for cell in cells]
        csv.writer(out, delimiter=delimiter).writerow(["FALSCH" if cell == "False" else cell for cell in cells])
    return out.getvalue()


def german(text):
    return f"{float(text):,}".translate(str.maketrans(",.", ".,"))


def test_our_json_is_unchanged(read):
    assert read(exports.render(result()._to_result(), "json")) == result()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (exports.render(result()._to_result(), "csv"), "utf-8"),
        (resaved(";", lambda text: text.replace(".", ",")), "utf-8-sig"),
        (resaved(";", german), "cp1252"),
        (resaved(",", lambda text: f"{float(text):,}"), "utf-8"),
        (resaved(",", lambda text: text.replace(".", ",")), "utf-8"),
        (resaved("\t"), "utf-16"),
        ("sep=;\r\nNightly run;;\r\n;;\r\n" + resaved(";") + ";;;\r\n", "utf-8"),
        (resaved(",").replace(", T", ",\xa0T").replace(",cpu,float32", ",CPU,Float32"), "utf-8"),
    ],
)
def test_a_csv_gives_its_rows_back_however_it_was_saved(read, text, encoding):
    found, original = read(text, encoding), result()
    assert [row.key for row in found._to_result().rows] == [row.key for row in original._to_result().rows]
    assert found.rows[0]["forward"] == original.rows[0]["forward"]
    assert found.rows[0]["backward"] is None
    assert (found.rows[1]["status"], found.rows[1]["reason"]) == ("error", original.rows[1]["reason"])
    assert found.environments == original.environments
    assert found.header["timer"] == "opperf"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case;forward_wall_us\nf();1.234\n", "line 2, forward_wall_us: 1.234 may have decimals or thousands"),
        ('case,forward_wall_us\nf(),"1,234"\n', "may have decimals or thousands"),
        ("case;forward_wall_us\nf();1.5\ng();1,5\n", "mixed"),
        ("case;forward_wall_us\nf();#DIV/0!\n", "line 2.*not a number"),
        ("case,forward_wall_us\nf(),-1\n", "not a number"),
        ("case,forward_wall_us\nf(),1,5\n", "line 2 has 3 cells"),
        ("case,op,forward_wall_us\nf(),f\n", "line 2 is cut short"),
        ("case,forward_wall_us,forward_wall_low_us,forward_wall_high_us\nf(),12345,12.3,12.4\n", "outside"),
        ("op,forward_wall_us\nf,1\n", "no column named case"),
        ("case,forward_wall_us\n", "without any results"),
    ],
)
def test_a_doubtful_csv_is_refused_with_the_cause(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_a_line_of_totals_is_left_out_and_named(read):
    found = read("case,forward_wall_us\nf(),1.234\nTotal,1.234\n")
    assert [row["forward"]["wall_us"] for row in found.rows] == [1.234]
    assert "left out: 3" in found.header["notes"][0]


def test_our_opperf_format_keeps_times_and_failures(read):
    found = read(exports.render(result()._to_result(), "opperf"))
    assert found.header["timer"] == "opperf"
    assert found.rows[0]["forward"] == {"wall_us": None, "op_us": 1.234, "peak_bytes": 4194300}
    assert [(row["status"], row["device"]) for row in found.rows] == [("ok", "cpu"), ("error", "cpu")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("some words\n", "not a benchmark result"),
        ([1, 2], "not a benchmark result"),
        ({"traceEvents": []}, "opperf parse"),
        ('{"benchmarks": [{"name": ', "not valid JSON"),
        ('{"context": {}}\n{"context": {}}\n', "several JSON documents"),
        ({"context": {}, "benchmarks": [3]}, "damaged"),
    ],
)
def test_other_files_get_one_line(read, content, message):
    with pytest.raises(UsageError, match=message) as caught:
        read(content)
    assert "\n" not in str(caught.value)
