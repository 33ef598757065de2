import csv
import io
import json
import re

import pytest

import benchmark
from benchmark.cli import main
from benchmark.commands.parse import command

from .traces import event, launched, node, op, text_of

SHAPES = {"Input Dims": [[4, 4]], "Input type": ["float"]}
EVENTS = [op("relu", 0, 1500, 1, **SHAPES), node("ReluBackward0", 2000, 500, 1), *launched("k", 5, 9, 4, 1)]


@pytest.fixture(autouse=True)
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.json").write_text(text_of(EVENTS))
    return tmp_path / "trace.json"


def test_the_table_has_calls_times_means_and_shares(capsys, terminal):
    assert main(["parse", "trace.json"]) == 0
    out, err = capsys.readouterr()
    assert "relu 1 1.50 ms 4.00 µs 1 500 µs 0 100.0 100.0" in " ".join(out.split())
    assert re.search("see -f md for: .*fwd CPU mean, fwd device mean", " ".join(out.split()))
    assert main(["parse", "trace.json", "-f", "md"]) == 0
    cells = " ".join(capsys.readouterr().out.replace("|", " ").replace("`", "").split())
    assert re.search(r"relu 1 1.50 ms 1.50 ms 4.00 µs 4.00 µs [\d.]+ 1 500 µs 500 µs 0 0 100.0 100.0", cells)
    assert err == ""


def test_saved_json_names_no_folder_and_report_shows_it_again(trace, capsys):
    assert main(["parse", str(trace), "-o", "out.json"]) == 0
    shown = capsys.readouterr().out
    text = trace.with_name("out.json").read_text()
    saved = json.loads(text)
    assert (saved["kind"], saved["rows"][0]["backward"]["cpu_us"]) == ("parse", 500)
    assert trace.parent.name not in text
    assert main(["report", "out.json"]) == 0
    assert capsys.readouterr().out == shown


def test_a_warning_goes_to_standard_error_and_into_files(trace, capsys):
    trace.write_text(text_of(EVENTS)[:-60])
    assert main(["parse", "trace.json", "-o", "out.md"]) == 0
    out, err = capsys.readouterr()
    assert ("cut short" in out, "cut short" in err) == (False, True)
    assert "cut short" in trace.with_name("out.md").read_text()
    with pytest.warns(UserWarning, match="cut short"):
        assert benchmark.parse(trace).to_frame()["forward_cpu_us"][0] == 1500


def test_names_stay_text_in_exports(trace, capsys):
    name = '=cmd|"a",<b>'
    trace.write_text(text_of([op("mm", 0, 9), *launched(name, 1, 20, 3, 1), event("x", 0, 1, "Trace")]))
    main(["parse", "trace.json", "--by", "kernel", "-f", "csv"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["kernel"], row["forward_device_us"]) == (f"'{name}", "3.0")
    main(["parse", "trace.json", "--by", "kernel", "-f", "md"])
    assert '=cmd\\|"a",&lt;b&gt;' in capsys.readouterr().out


def test_a_large_file_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(command, "_PROGRESS_FROM", 1)
    main(["parse", "trace.json"])
    assert "reading MB 1/1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.json"], "absent.json: No such file"),
        (["trace.json", "--by", "shapes"], "did you mean shape?"),
        (["trace.json", "--op", "gelu"], "no outermost operator matches 'gelu'"),
        (["trace.json", "--table", "x"], "table must be a whole number"),
        (["trace.json", "-o", "trace.json", "--force"], "need different files"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(words, message, capsys):
    assert main(["parse", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_saved_cases_run(trace):
    indices = {"Input Dims": [[3, 8], [64]], "Input type": ["float", "long int"]}
    trace.write_text(text_of([*EVENTS, op("embedding", 3000, 5, **indices), op("embedding", 4000, 5, **indices)]))
    assert main(["parse", "trace.json", "--save-cases", "cases.txt"]) == 0
    assert main(["run", "--cases", "cases.txt", "-r", "1", "-w", "0", "-p", "python", "-o", "out.json"]) == 0
    rows = json.loads(trace.with_name("out.json").read_text())["rows"]
    assert {(row["op"], row["count"], row["backward"] is None) for row in rows} == {
        ("relu", 1, False),
        ("embedding", 2, True),
    }
