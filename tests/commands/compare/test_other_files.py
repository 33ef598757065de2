"""`compare` and `report` on what opperf did not save as JSON."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import benchmark

FIXTURES = Path(__file__).parents[2] / "fixtures"
OTHERS = FIXTURES / "other_tools"
TIMES = {
    "operator_benchmark.csv": [("forward", 2.5), ("backward", 40)],
    "operator_benchmark.txt": [("forward", 2.5)],
    "timer_compare.txt": [("forward", time) for time in (2.5, 2, 9, 6)],
    "tritonbench.csv": [("forward", 20), ("forward", 5)],
    "gbench.csv": [("forward", 2.5)],
}
TABLE = """\
--------  ----------  --------  -----------  ---------  ------------  ----------
    Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  # of Calls
--------  ----------  --------  -----------  ---------  ------------  ----------
aten::mm     100.00%  60.000us      100.00%   60.000us      30.000us           2
--------  ----------  --------  -----------  ---------  ------------  ----------
Self CPU time total: 60.000us
"""


def trace(duration):
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "dur": duration}
    return json.dumps({"traceEvents": [event | {"ts": start} for start in (0, 1000)]})


@pytest.mark.parametrize("name", TIMES)
def test_both_commands_read_it(opperf, name):
    rows = benchmark.compare(OTHERS / name, OTHERS / name).rows
    assert [(row["pass"], row["b_us"]) for row in rows] == TIMES[name]
    for output in ("text", "md", "csv", "html", "gbench", "bencher", "pytorch"):
        assert opperf("report", OTHERS / name, "-f", output)[0] == 0
    assert "not of opperf's timer" in opperf("report", OTHERS / name, "-o", "saved.json")[1]
    assert {row["ratio"] for row in benchmark.compare(OTHERS / name, "saved.json").rows} == {1}


def test_a_format_with_no_place_for_its_times_is_refused(opperf):
    status, _, told = opperf("report", OTHERS / "gbench.csv", "-f", "opperf")
    assert status == 2 and "op_us" in told


def test_report_reads_its_own_csv(opperf):
    written = opperf("report", FIXTURES / "format1" / "run.json", "-f", "csv")[1]
    Path("run.csv").write_text(written)
    frames = [benchmark.load(path).to_frame() for path in ("run.csv", FIXTURES / "format1" / "run.json")]
    columns = ["case", "dtype", "status", "forward_wall_us", "backward_wall_us", "forward_wall_low_us"]
    assert frames[0][columns].equals(frames[1][columns])


def test_a_history_in_a_csv_is_compared_by_its_latest(opperf):
    Path("a.csv").write_text("case,created,forward_wall_us\nf(),2025-02-01T00:00:00,2\nf(),2025-01-01T00:00:00,1\n")
    assert [row["a_us"] for row in benchmark.compare("a.csv", "a.csv").rows] == [2]


def test_times_of_unlike_timers_are_not_merged(opperf):
    status, _, told = opperf("report", OTHERS / "gbench.csv", FIXTURES / "format1" / "run.json")
    assert status == 2 and "timers differ" in told


def test_backward_is_compared_where_one_side_lacks_forward(opperf):
    lines = (OTHERS / "operator_benchmark.csv").read_text().splitlines(keepends=True)
    Path("new.csv").write_text(lines[0] + lines[2])
    rows = benchmark.compare(OTHERS / "operator_benchmark.csv", "new.csv").rows
    assert [(row["verdict"], row["ratio"]) for row in rows] == [("missing", None), ("unsure", 1)]


@pytest.mark.parametrize("dump", [trace(30).encode(), gzip.compress(trace(30).encode()), TABLE.encode()])
def test_dumps_are_parsed_and_compared(opperf, dump):
    Path("base").write_text(trace(10))
    Path("new").write_bytes(dump)
    (row,) = [row for row in benchmark.compare("base", "new").rows if row["case"] != "(step)"]
    assert (row["case"], row["a_us"], row["b_us"]) == ("mm", 10, 30)


def test_a_dump_may_be_piped_and_what_it_has_lost_is_said(opperf, monkeypatch):
    Path("base").write_text(trace(10))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(trace(30)[:-20].encode())))
    result = benchmark.compare("base", "-")
    assert result.rows[0]["b_us"] == 30
    assert any(note.startswith("Warning: -: ") for note in result.header["notes"])


def test_torch_is_never_imported(tmp_path):
    (tmp_path / "trace").write_text(trace(10))
    commands = [["compare", str(path), str(path)] for path in (*OTHERS.iterdir(), tmp_path / "trace")]
    commands += [["report", str(OTHERS / "gbench.csv"), "-f", name] for name in ("bencher", "pytorch")]
    code = f"import sys; from benchmark.cli import main; sys.exit(any(map(main, {commands})) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
