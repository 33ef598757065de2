"""`isolate=False` and `do_bench`."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import benchmark
from benchmark.process.worker import heap, switches
from benchmark.rules.user_rules import USER_RULES


def state():
    generator = torch.get_rng_state().tolist()
    threads, frozen = torch.get_num_threads(), gc.get_freeze_count()
    return threads, frozen, generator, switches.snapshot(), torch.is_grad_enabled(), heap.HEAP.is_steered, {*USER_RULES}


@pytest.mark.parametrize("function", [benchmark.run, benchmark.ab])
def test_it_runs_here_on_the_callers_own_objects(function, monkeypatch):
    monkeypatch.setattr(pickle, "dumps", None)
    x, lock, seen = torch.rand(64), threading.Lock(), set()

    def first(tensor, given):
        seen.add((os.getpid(), tensor is x, given is lock))
        return tensor + 1

    result = function(first, lambda tensor, given: tensor + 1, args=(x, lock), isolate=False, inputs="same")
    assert seen == {(os.getpid(), True, True)}
    assert all("in-process" in row["flags"] and not row.get("reason") for row in result.rows)


def test_it_leaves_torch_as_it_found_it():
    x, seen = torch.rand(8, 8, dtype=torch.float64), set()

    def noisy(tensor):
        seen.add((torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.get_default_dtype()))
        return tensor + torch.rand(8)

    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = state()
            sides = {"a": {"threads": 1}, "b": {"threads": 2, "mkldnn": "off", "tf32": "on"}}
            benchmark.ab(noisy, args=(x,), isolate=False, **sides)
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen == {(1, True, torch.float64), (2, False, torch.float64)}


def test_the_callers_tensors_modules_and_pending_graph_survive():
    x, norm = torch.rand(16, 8, requires_grad=True), torch.nn.BatchNorm1d(8)
    y, values, loss = torch.rand(16), x.detach().clone(), (x * x).sum()
    kept = y.clone()
    rows = benchmark.ab(norm, norm, args=(x,), isolate=False).rows
    assert [(row["pass"], row["max_error"]) for row in rows] == [("forward", 0), ("backward", 0)]
    assert benchmark.run(torch.Tensor.exp_, args=(y,), isolate=False).rows[0]["status"] == "ok"
    benchmark.run(norm, args=(x,), dtype="float64", isolate=False)
    assert torch.equal(x, values) and torch.equal(y, kept) and x.grad is None and norm.weight.grad is None
    assert (norm.weight.dtype, norm.num_batches_tracked, norm.running_mean.any()) == (torch.float32, 0, False)
    loss.backward()
    assert torch.equal(x.grad, 2 * values)


def test_a_second_call_does_not_meet_the_first_ones_objects():
    inputs, layers = [torch.zeros(4), torch.ones(4)], [torch.nn.Linear(4, 4) for _ in range(2)]
    for x, layer in zip(inputs, layers, strict=True):
        expected = layer(x).detach()
        result = benchmark.ab(
            layer, lambda tensor, layer=layer: layer(tensor), args=(x,), isolate=False, passes="forward"
        )
        assert result.rows[0]["max_error"] == 0 and torch.equal(layer(x), expected)


def test_verdicts_mismatches_and_failures_are_those_of_workers():
    x, answers = torch.rand(64), []

    def remembers(tensor):
        answers.extend([] if answers else [tensor * 2])
        return answers[0]

    candidates = [
        lambda t: [t * 2 for _ in range(30)].pop(),
        lambda t: t * 3,
        remembers,
        lambda t: 1 / 0,
        lambda t: t.mul_(2),
    ]
    rows = benchmark.ab(lambda t: t * 2, *candidates, args=(x,), isolate=False).rows
    assert [row["verdict"] for row in rows] == ["slower", "mismatch", "mismatch", "failed", "mismatch"]


def test_a_cost_that_only_some_calls_pay_is_in_the_ratio():
    count = [0]

    def pauses(tensor):
        count[0] += 1
        time.sleep(0.02) if count[0] % 300 == 0 else None
        return tensor + 1

    (row,) = benchmark.ab(lambda tensor: tensor + 1, pauses, args=(torch.rand(4),), isolate=False).rows
    assert row["verdict"] == "slower" and "uneven" in row["flags"]


def test_ctrl_c_reaches_the_caller():
    def interrupted(tensor):
        raise KeyboardInterrupt

    before = state()
    with pytest.raises(KeyboardInterrupt):
        benchmark.run(interrupted, args=(torch.zeros(4),), threads=2, isolate=False)
    assert state() == before


@pytest.mark.parametrize(
    "options", [{"b": {"env.A": "1"}}, {"b": {"allocator": "warm"}}, {"b": {"flush_denormal": True}}, {"base": "main"}]
)
def test_what_needs_a_process_of_its_own_is_refused(options):
    with pytest.raises(ValueError, match="isolate=False"):
        benchmark.ab("neg(T([4]))", isolate=False, **options)


def test_do_bench_takes_tritons_arguments_and_gives_its_results():
    x, gradients = torch.ones(4, requires_grad=True), []

    def step():
        gradients.append(x.grad)
        x.sum().backward()
        time.sleep(0.001)

    times = benchmark.do_bench(step, 1, 10, [x], return_mode="all")
    assert min(times) > 1 and 1 <= len(times) <= 11 and not any(gradient is not None for gradient in gradients)
    middle, low, high = benchmark.do_bench(step, warmup=0, rep=5, quantiles=[0.5, 0.2, 0.8])
    assert 1 < low <= middle <= high
    for options in ({}, {"quantiles": [0.5]}, *({"return_mode": mode} for mode in ("min", "max", "median"))):
        assert isinstance(benchmark.do_bench(step, warmup=0, rep=0, **options), float)
    for options in ({"return_mode": "best"}, {"quantiles": [50]}):
        with pytest.raises(ValueError):
            benchmark.do_bench(step, **options)


def test_do_bench_times_an_accelerator_by_its_events_and_work_on_the_host_by_the_clock():
    script = (
        "import time, torch, benchmark, queued_device\n"
        "x = torch.ones(64).to('mydevice')\n"
        "print(benchmark.do_bench(lambda: x.neg(), 0, 1, return_mode='min'))\n"
        "print(benchmark.do_bench(lambda: time.sleep(0.002), 0, 1, return_mode='min'))"
    )
    fixtures = Path(__file__).parents[1] / "fixtures"
    kernel_ms, sleep_ms = map(float, subprocess.check_output([sys.executable, "-c", script], cwd=fixtures).split())
    assert kernel_ms >= 0.199 and sleep_ms >= 2  # a kernel takes 200 µs by the device's clock


def test_sides_that_share_an_output_buffer_are_still_compared():
    x, out = torch.randn(32), torch.empty(32)
    sides = (lambda a: torch.sin(a, out=out)), (lambda a: torch.cos(a, out=out))
    assert benchmark.ab(*sides, args=(x,), isolate=False, passes="forward").rows[0]["verdict"] == "mismatch"


@pytest.mark.parametrize("order", [1, -1])
def test_a_random_side_mismatches_one_that_is_not(order):
    sides = [lambda a: a * 1, lambda a: torch.nn.functional.dropout(a)][::order]
    row = benchmark.ab(*sides, args=(torch.randn(64),), isolate=False, passes="forward").rows[0]
    assert row["verdict"] == "mismatch" and "only one side draws random numbers" in row["reason"]


def test_state_that_a_function_reaches_is_given_back():
    norm, x, held = torch.nn.BatchNorm1d(4), torch.randn(8, 4), {"count": torch.zeros(1)}
    benchmark.run(norm.forward, lambda a: norm(a), args=(x,), isolate=False, passes="forward")
    benchmark.run(lambda a: a["count"].add_(1), args=(held,), isolate=False, passes="forward")
    assert norm.num_batches_tracked == 0 and held["count"] == 0
