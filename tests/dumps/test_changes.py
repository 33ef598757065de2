"""`compare` of two traces."""

import random

import pytest

from benchmark import compare, parse
from tests.dumps.gpu import Program, shapes
from tests.dumps.traces import event


def trace(
    steps=3, product_us=1000, stall_us=0, seed=0, marked=True, gemm="sm90_gemm", relu="elementwise_kernel", op=None
):
    noise, program = random.Random(seed), Program()
    for number in range(steps):
        with program.label(f"ProfilerStep#{number}" if marked else "anything"):
            program.pause(stall_us)
            for size in (1, 8) * 3:  # calls of other shapes are no noise
                length = product_us * size * noise.uniform(0.98, 1.02)
                program.call("mm", length, kernel=gemm, **shapes([512 * size, 512], [512, 512]))
                program.call("relu", 100 * noise.uniform(0.98, 1.02), kernel=relu)
            program.item()
    return parse(program.text, op=op)


def verdicts(result):
    return {row["case"]: row["verdict"] for row in result.rows}


def changes(parts):
    return {part["name"]: part["b_us"] - part["a_us"] for part in parts}


def test_like_traces_are_the_same_whatever_their_numbers_of_steps():
    result = compare(trace(), trace(steps=5, seed=1))
    assert verdicts(result) == {"(step)": "same", "mm": "same", "relu": "same"}


@pytest.mark.parametrize("steps", [1, 3])
def test_tripled_kernels_are_slower_and_account_for_the_step(steps):
    result = compare(trace(steps), trace(steps, product_us=3000, seed=1))
    assert verdicts(result) == {"(step)": "slower", "mm": "slower", "relu": "same"}
    account = result.header["account"]
    step = changes([account["step"]])["(step)"]
    assert changes(account["operators"])["mm"] == pytest.approx(step, rel=0.001)
    assert account["kernels"][0]["name"] == "sm90_gemm"
    for key in ("operators", "kernels"):
        assert sum(changes(account[key] + account["idle"]).values()) == pytest.approx(step, abs=0.01)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_stall_makes_the_step_slower_and_fails_the_gate(steps):
    result = compare(trace(steps), trace(steps, stall_us=50_000, seed=1), fail_on_slower=True)
    assert (verdicts(result)["(step)"], result.header["gate"]["passed"]) == ("slower", False)
    assert changes(result.header["account"]["idle"])["python"] == pytest.approx(50_000, rel=0.001)
    assert "The largest changes are in idle: python (+50.0 ms)" in " ".join(str(result).split())


def test_the_kernels_of_two_vendors_are_compared_by_kind():
    other = trace(product_us=2000, gemm="Cijk_Alik_Bljk_BBS", relu="elementwise_kernel_manual_unroll")
    account = compare(trace(), other).header["account"]
    assert account["kernels_by_kind"]
    assert changes(account["kernels"])["matrix products"] == pytest.approx(27_000, rel=0.02)


def test_unmarked_traces_of_different_lengths_get_no_verdict_on_their_step():
    result = compare(trace(marked=False), trace(steps=6, marked=False))
    step = next(row for row in result.rows if row["case"] == "(step)")
    assert (step["verdict"], step["ratio"]) == ("unsure", None)
    assert "account" not in result.header
    assert verdicts(compare(trace(marked=False), trace(stall_us=50_000, marked=False)))["(step)"] == "slower"


def test_the_operators_that_a_saved_result_omits_are_a_part_of_their_own():
    parts = changes(compare(trace(op="relu"), trace(op="relu", product_us=2000)).header["account"]["operators"])
    assert parts["(operators that --op left out)"] == pytest.approx(27_000, rel=0.02)
    assert parts.get("(overlapping, or outside the steps)", 0) == pytest.approx(0, abs=1)


def cpu_trace(op, length_us, arguments):
    program = Program()
    for number in range(5):
        with program.label(f"ProfilerStep#{number}"):
            program.events.append(event(f"aten::{op}", program.now, length_us + number, **arguments))
            program.pause(length_us + 10)
    return parse(program.text)


SQUARE = [1024, 1024]


@pytest.mark.parametrize(
    ("op", "arguments", "base_us", "new_us", "verdict"),
    [
        ("relu", shapes(SQUARE, dtype="float"), 500, 2000, "unsure"),
        ("relu", shapes(SQUARE, dtype="float"), 2000, 500, "unsure"),
        ("relu", shapes(SQUARE, dtype="float"), 500, 6000, "slower"),
        ("mm", shapes(SQUARE, SQUARE, dtype="float"), 20_000, 40_000, "slower"),
        ("relu", {}, 500, 2000, "unsure"),
        ("relu", {}, 500, 6000, "slower"),
    ],
)
def test_a_change_on_a_cpu_must_be_more_than_page_faults_can_make(op, arguments, base_us, new_us, verdict):
    result = compare(cpu_trace(op, base_us, arguments), cpu_trace(op, new_us, arguments), fail_on_slower=True)
    assert verdicts(result)[op] == verdict and verdicts(result)["(step)"] != "same"
    assert new_us < base_us or not result.header["gate"]["passed"]


@pytest.mark.parametrize(
    ("of_small", "of_large", "verdict"), [(1.55, 1.55, "unsure"), (1, 1.6, "slower"), (3, 3, "slower")]
)
def test_a_step_on_a_cpu_must_change_by_more_than_a_shared_core_explains(of_small, of_large, verdict):
    def traced(small_us, large_us):
        program = Program()
        lengths = {"mm": large_us} | dict.fromkeys(["relu", "add", "mul", "sum", "exp"], small_us)
        for number in range(5):
            with program.label(f"ProfilerStep#{number}"):
                for op, length in lengths.items():
                    program.events.append(event(f"aten::{op}", program.now, length))
                    program.pause(length + 1)
        return parse(program.text)

    base, new = traced(10, 10_000), traced(10 * of_small, 10_000 * of_large)
    assert verdicts(compare(base, new))["(step)"] == verdict
    assert not compare(base, new, threshold="40%", fail_on_slower=True).header["gate"]["passed"]
