"""TritonBench and nvbench."""

import pytest

from benchmark.base.errors import UsageError

TRITON = """(M, N) | Mask;hw_roofline;aten-tflops;aten-latency;my-kernel-speedup;my-kernel-latency;my-kernel-best_config
(8, 8);989.0;400.5;0.02;4.0;0.005;{'BLOCK': 8, 'warps': 4}
(9, 9);989.0;410.5;1.234;CUDA OOM;;
(7, 7);989.0;"no;
good";;;5e-05;
average;989.0;405.5;0.627;4.0;0.005;
"""


@pytest.mark.parametrize("text", [TRITON, "100%|###| 3/3 [00:01<00:00]\n" * 90 + TRITON + "[tritonbench] done\n"])
def test_tritonbench_gives_only_its_times(times, text):
    assert times(text) == {
        "aten (8, 8)": 20,
        "my-kernel (8, 8)": 5,
        "aten (9, 9)": 1234,
        "my-kernel (9, 9)": ("skipped", "CUDA OOM"),
        "aten (7, 7)": ("error", "no; good"),
        "my-kernel (7, 7)": 0.05,
    }


@pytest.mark.parametrize(
    "text",
    [
        'x_val,a-latency,a-walltime\n"[1, 2]",0.5,2\n',
        "(M, N)\ta-latency\ta-walltime\n[1, 2]\t0.5\t2\n",
        "X_VAL;A-Latency;A-Walltime\n\n[1, 2];0,5;2\n",
        "a-latency (us)\tx_val\ta-walltime\n500 (±3.10%)\t[1, 2]\t2\n",
    ],
)
def test_tritonbench_as_people_save_it(times, text):
    assert times(text) == {"a [1, 2]": 500, "a [1, 2] [walltime]": 2000}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x_val;a-tflops;b-speedup\n1;2.0;3.0\n", "no times, only tflops, speedup"),
        ("host;p99-latency\na;2.0\n", "not a benchmark result"),
        ("x_val;a-latency\n1;1,234\n", "decimals or thousands"),
        ("x_val;a-latency\n1;2.0\nx_val;b-latency\n1;3.0\n", "line 3 starts another table"),
    ],
)
def test_tritonbench_in_doubt_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def state(name, device=0, **seconds):
    summaries = [
        {"tag": f"nv/{tag.replace('__', '/')}", "data": [{"name": "value", "type": "float64", "value": str(value)}]}
        for tag, value in seconds.items()
    ]
    return {"name": f"Device={device} {name}", "device": device, "summaries": summaries or None, "is_skipped": False}


def nvbench(states, major=1):
    return {
        "meta": {"version": {"json": {"major": major}}},
        "devices": [{"id": 0, "name": "one GPU"}, {"id": 1, "name": "another"}],
        "benchmarks": [{"name": "copy", "states": states}],
    }


def test_nvbench_gives_the_cold_time_on_the_gpu(times):
    states = [
        state("N=2^4", cold__walltime=0.5, cold__time__cpu__mean=9e-6, cold__time__gpu__mean=4e-6),
        state("N=2^5", batch__time__gpu__mean=3e-6, batch__walltime=0.5),
        state("N=2^6", cpu_only__time__cpu__mean=2e-6),
        state("N=2^7") | {"is_skipped": True, "skip_reason": "too large"},
        state("N=2^8") | {"is_skipped": True, "skip_reason": "Unexpected error: it threw"},
    ]
    assert times(nvbench(states)) == {
        "copy N=2^4": 4,
        "copy N=2^5 [batch]": 3,
        "copy N=2^6 [CPU only]": 2,
        "copy N=2^7": ("skipped", "too large"),
        "copy N=2^8": ("error", "Unexpected error: it threw"),
    }


def test_nvbench_keeps_devices_apart(read):
    result = read(nvbench([state("T=I8", device, cold__time__gpu__mean=1) for device in (0, 1)]))
    found = [(row["case"], row["device"], result.environments[row["environment"]]["gpu"]) for row in result.rows]
    assert found == [("copy T=I8", "cuda", {"name": "one GPU"}), ("copy T=I8", "cuda:1", {"name": "another"})]


@pytest.mark.parametrize("document", [nvbench([], major=2), nvbench({"Device=0": {}})])
def test_another_version_of_nvbenchs_file_is_refused(read, document):
    with pytest.raises(UsageError, match="version 1"):
        read(document)
