import csv
import io
import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import benchmark

LABELS = ["a|b", 'x, "y"', "<b>z</b>", "=1+1", "`q` *r* _s_", "back\\|slash", "two\nlines\x1b[31m", "f()"]


def document(**more):
    rows = [
        {"case": label, "op": label, "status": "error", "reason": label, "forward": {"wall_us": 1.5}, "backward": None}
        for label in LABELS
    ]
    return {"format": 1, "kind": "run", "environments": {}, "rows": rows, **more}


@pytest.fixture
def saved(opperf):
    Path("in.json").write_text(json.dumps(document()))
    return "in.json"


def test_markdown_keeps_its_columns_and_text_stays_text(opperf, saved):
    tokens = MarkdownIt("commonmark").enable("table").parse(opperf("report", saved, "-f", "md")[1])
    cells = [tokens[n + 1] for n, token in enumerate(tokens) if token.type == "td_open"]
    assert {child.type for cell in cells for child in cell.children} == {"text", "code_inline"}
    texts = ["".join(child.content for child in cell.children) for cell in cells]
    shown = [label.replace("\n", "\\n").replace("\x1b", "\\x1b") for label in LABELS]
    assert texts == [cell for label in shown for cell in (label, "1.50 µs   ±?", f"error: {label}")]


def test_csv_has_units_and_no_formula(opperf, saved):
    records = list(csv.DictReader(io.StringIO(opperf("report", saved, "-f", "csv")[1])))
    assert [record["case"] for record in records] == [f"'{label}" if label == "=1+1" else label for label in LABELS]
    assert (records[0]["forward_wall_us"], records[0]["backward_wall_us"]) == ("1.5", "")


def test_neither_a_terminal_nor_a_notebook_runs_a_label(opperf, saved):
    assert "\x1b" not in opperf("report", saved)[1]
    assert not re.search("<b>", benchmark.load(saved)._repr_html_())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unknown_keys_survive_loading_and_saving(opperf, encoding):
    original = document(mine={"a": 1})
    original["rows"][0]["forward"]["extra"] = [1]
    Path("in.json").write_text(json.dumps(original), encoding)
    again = json.loads(opperf("report", "in.json", "-f", "json")[1])
    assert {key: again[key] for key in original} == original


def test_rows_of_unlike_machines_are_never_pooled(opperf):
    for name in "ab":
        row = {"case": "f()", "environment": name, "status": "ok", "forward": {"wall_us": 1}}
        Path(name).write_text(json.dumps(document(rows=[row], environments={name: {"cpu": f"cpu {name}"}})))
    assert len(benchmark.load("a", "b", "a").rows) == 2
    assert "[2] cpu b" in opperf("report", "a", "b")[1]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "empty"),
        ("case,time", "not a benchmark result"),
        ('{"format": 1, "kind": "ru', "not valid JSON"),
        ('{"a": 1}', "not a benchmark result"),
        (json.dumps(document(format=2)), "upgrade opperf"),
        (json.dumps(document(kind="other")), "unknown kind"),
        (json.dumps(document(rows=[{"forward": {"wall_us": "fast"}}])), "damaged"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(opperf, text, hint):
    Path("bad.json").write_text(text)
    status, _, err = opperf("report", "bad.json")
    assert (status, err.count("\n")) == (2, 1)
    assert "bad.json" in err
    assert hint in err


def test_saving_keeps_an_existing_file_unless_forced(saved):
    result = benchmark.load(saved)
    result.save("out.csv")
    with pytest.raises(ValueError, match="exists"):
        result.save("out.csv")
    result.save("out.csv", "json", force=True)
    assert len(benchmark.load("out.csv").to_frame()) == len(LABELS)
