"""Whatever is wrong with a file, it opens or gets one line. A fault of ours is never blamed on it."""

import contextlib
import json
import random
from pathlib import Path

import pytest

import benchmark
from benchmark.base.errors import UsageError
from benchmark.results import exports
from benchmark.results.loading import load_result
from benchmark.results.views import run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
TRIALS = 80
ODD = [None, True, 0, -1, 5e-324, 1e18, 1e308, 10**400, float("nan"), "", "it's", "\ud800", [], [0, 0], [[]], {}]
OTHER_TOOLS = {
    "gbench": {
        "context": {"num_cpus": 2, "caches": [{"size": 1}]},
        "benchmarks": [{"name": "a", "run_type": "iteration", "real_time": time, "time_unit": "s"} for time in (1, 2)],
    },
    "pytest": {
        "machine_info": {"cpu": {"brand_raw": "a CPU", "count": 2}},
        "benchmarks": [
            {"name": "a", "stats": {"median": 1}},
            {
                "name": "b",
                "stats": {"mean": 1},
                "extra_info": {"opperf": 1, "pass": "forward", "case": "", "threads": 1},
            },
        ],
    },
    "own_gbench": {
        "context": {"opperf_version": "1", "opperf_timer": "a timer", "num_cpus": 2},
        "benchmarks": [{"name": "f()/threads:2/backward", "real_time": 1, "wall_us": 2, "label": "noisy"}],
    },
    "nvbench": {
        "meta": {"version": {"json": {"major": 1}}},
        "devices": [{"id": 0, "name": "a GPU"}],
        "benchmarks": [
            {
                "name": "a",
                "states": [
                    {
                        "device": 0,
                        "summaries": [{"tag": "nv/cold/time/gpu/mean", "data": [{"name": "value", "value": 1}]}],
                    }
                ],
            }
        ],
    },
    "operator_benchmark": [
        {"test_name": "a", "run": "Forward", "latency": 1, "latency unit": "us", "peak memory": 1, "memory unit": "KB"}
    ],
    "dashboard": [
        {
            "benchmark": {"mode": "training", "extra_info": {"input_config": "M: 1"}},
            "model": {"name": "a"},
            "metric": {"name": name, "unit": unit, "benchmark_values": [1]},
        }
        for name, unit in (("latency", "us"), ("peak memory", "KB"))
    ],
    "opperf": {"f": [{"inputs": {"x": [1]}, "avg_time_f": 1, "max_storage_mem_alloc_gpu/0": 1, "reason": "why"}]},
}


def places(value):
    """Of a long list, only the start."""
    keys = list(value) if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(text, draw):
    document = json.loads(text)
    holder, key = draw.choice(list(places(document)))
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(ODD)
    return json.dumps(document)


@pytest.mark.parametrize("name", [*sorted(path.stem for path in FIXTURES.glob("*.json")), *OTHER_TOOLS])
def test_damage_never_gives_a_traceback(tmp_path, name):
    text = json.dumps(OTHER_TOOLS[name]) if name in OTHER_TOOLS else (FIXTURES / f"{name}.json").read_text()
    good, bad, draw, opened = tmp_path / "good", tmp_path / "bad", random.Random(name), 0
    good.write_text(text)
    for _ in range(TRIALS):
        bad.write_text(damaged(text, draw))
        for make in (
            lambda: benchmark.load(bad),
            lambda: benchmark.load(good, bad),
            lambda: benchmark.compare(good, bad),
        ):
            try:
                result = make()
            except UsageError as error:
                assert "\n" not in str(error)
                continue
            opened += 1
            for output in ("json", "html", *(exports.ONLY_OF_RUNS if result.kind == "run" else ())):
                with contextlib.suppress(UsageError) if name in OTHER_TOOLS else contextlib.nullcontext():
                    exports.render(result._to_result(), output)
    assert 0 < opened < 3 * TRIALS


def test_the_line_names_the_place(opperf):
    document = json.loads((FIXTURES / "run.json").read_text())
    document["rows"][0]["backward"]["slices"][1]["calls"] = 0
    Path("bad.json").write_text(json.dumps(document))
    status, _, told = opperf("compare", "bad.json", FIXTURES / "run.json")
    assert status == 2 and "bad.json" in told and "rows[0].backward.slices[1].calls" in told


def test_null_rows_are_not_taken_for_an_empty_result(opperf):
    Path("bad.json").write_text(json.dumps(json.loads((FIXTURES / "run.json").read_text()) | {"rows": None}))
    status, _, told = opperf("report", "bad.json")
    assert status == 2 and "bad.json" in told and "rows" in told


def test_a_fault_in_a_view_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(run, "document", lambda result: {}["ours"])
    result = load_result(FIXTURES / "run.json")
    with pytest.raises(KeyError, match="ours"):
        exports.render(result, "html")
