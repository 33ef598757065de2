import csv
import json

import pytest

from benchmark.analysis.limits import size_class


def test_a_run_has_rates_and_measures_only_the_peaks_that_it_needs(opperf, tmp_path):
    calls = ["t(T([256, 256]))", "add(T([256, 256]), T([256, 256]))", "mm(T([64, 64]), T([64, 64]))"]
    options = ["--ctx", "cpu", "--threads", 1, "--pass", "forward", "-o", "a.json", "-o", "a.csv"]
    status, out, _ = opperf("run", *calls, *options)
    assert status == 0 and "overhead" in out
    saved = json.loads((tmp_path / "a.json").read_text())
    view, add, mm = (row["forward"] for row in saved["rows"])
    assert (view["bytes_moved"], view["flops"], view["gb_per_s"], view["bound"]) == (0, None, None, "overhead")
    assert add["gb_per_s"] == pytest.approx(3 * 4 * 256**2 / add["best_us"] / 1000, rel=1e-3)
    assert mm["gflop_per_s"] == pytest.approx(2 * 64**3 / mm["best_us"] / 1000, rel=1e-3)
    assert "work" not in mm
    assert sorted((peak["limit"], peak.get("working_set_bytes")) for peak in saved["peaks"]) == [
        ("matmul", None),
        ("memory", 2**16),
        ("memory", 2**19),
        ("overhead", None),
    ]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["forward_bytes_moved"] for row in rows] == ["0", "786432", "49152"]


def test_working_sets_are_rounded_down_between_a_floor_and_well_beyond_the_cache():
    assert [size_class(size, "cpu", 2**25) for size in (0, 3 * 2**20, 2**40)] == [2**16, 2**21, 2**27]
    assert size_class(4096, "cuda", 2**25) == 2**25
