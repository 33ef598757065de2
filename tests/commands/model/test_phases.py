"""The totals of a step's parts, and which steps count."""

from collections import Counter

import pytest
import torch

from benchmark.analysis.limits import Peaks, Work
from benchmark.base.errors import UsageError
from benchmark.commands.model.bounds import rates
from benchmark.commands.model.phases import LOADING, OUTSIDE, OptimizerSteps, phase_totals
from benchmark.commands.model.worker.training_steps import profile_function
from benchmark.models.step_times import StepTime, typical_us
from benchmark.process.messages import ProfileOptions
from benchmark.process.worker import host


def times(*arguments):
    return {part.name: part.wall_us for part in phase_totals(*arguments)}


def test_the_profilers_overhead_is_taken_off_by_the_number_of_events():
    parts = times(
        {"forward": 6000, "optimizer": 4000}, {"forward": 100, "optimizer": 900, OUTSIDE: 0}, StepTime(11e3, 1e3), 12e3
    )
    assert parts == pytest.approx({"forward": 5800, "optimizer": 2200, OUTSIDE: 2000, LOADING: 1000})


def test_a_difference_that_few_events_cannot_explain_is_shared_in_proportion():
    parts = times({"forward": 9e5, "optimizer": 3e5}, {"forward": 1, "optimizer": 9}, StepTime(1e6), 12e5)
    assert parts == pytest.approx({"forward": 75e4, "optimizer": 25e4, OUTSIDE: 0}, rel=1e-3)


def test_the_optimizer_gets_its_clock_and_the_clipping_before_it():
    step, profiled = StepTime(1000, optimizer_us=500), OptimizerSteps(length_us=900, operators_us=300)
    parts = times({"forward": 400, "optimizer": 350}, {"forward": 100}, step, 1500, profiled)
    assert parts == pytest.approx({"forward": 300, "optimizer": 550, OUTSIDE: 150})


def test_an_accelerator_waits_for_data_only_while_it_is_idle():
    assert times({"forward": 900}, {}, StepTime(1000, 400, optimizer_us=300), None) == pytest.approx(
        {"forward": 900, OUTSIDE: 0, LOADING: 100}
    )


def test_an_evaluation_is_left_out_and_a_burst_of_waiting_for_data_is_not():
    steps = [StepTime(10), StepTime(10), StepTime(40, 30), StepTime(500), StepTime(90, 80, starts_loader=True)]
    assert typical_us(steps) == 20


def test_a_wait_for_data_counts_even_if_the_work_after_it_is_slow():
    assert typical_us([StepTime(2)] * 9 + [StepTime(206, 200)]) == pytest.approx(22.4)
    assert typical_us([StepTime(2)] * 9 + [StepTime(5000, 200)]) == pytest.approx(22)


@pytest.mark.parametrize("lengths", [[10, 10, 10, 30, 30] * 4, [4, 6, 7, 9, 10, 12, 14, 17, 22, 35]])
def test_batches_of_varying_length_all_count_and_an_evaluation_among_them_does_not(lengths):
    assert typical_us([*map(StepTime, lengths), StepTime(2000)]) == pytest.approx(sum(lengths) / len(lengths))


def test_a_step_whose_profile_would_not_fit_is_refused(monkeypatch):
    weight = torch.ones(2, requires_grad=True)
    monkeypatch.setattr(host, "available_bytes", lambda: 10**6)
    with pytest.raises(UsageError, match="differentiates 101 calls"):
        profile_function(lambda: sum([weight] * 100).sum().backward(), ProfileOptions(False, 1, 2, 0))


@pytest.mark.parametrize(
    ("rows", "time_us", "bound"), [(1, 300, "memory"), (1, 3000, "compute"), (256, 9000, "compute")]
)
def test_a_product_that_streams_its_weights_is_bound_by_memory(rows, time_us, bound):
    flops, moved = 2 * rows * 10**6, 4 * 10**6
    work = Work(moved, flops, flops, "matmul", "float32", moved, 1, ("algorithm",))
    peaks = Peaks(1, 1, gb_per_s=50, gflop_per_s=100)
    assert rates(Counter([work]), 1, time_us, None, lambda _: peaks)["bound"] == bound
