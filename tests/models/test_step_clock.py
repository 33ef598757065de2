"""The clock of a training loop, on made-up time."""

import time

import pytest
import torch

from benchmark.models.worker.scripts import Training


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_the_work_between_two_steps_is_no_part_of_either(monkeypatch, has_optimizer):
    now_ns = [10**9]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now_ns[0])
    times = []

    class Slow(Training):
        def end_step(self, _):
            now_ns[0] += 70_000
            try:
                next(steps)
            except StopIteration as finished:
                times.extend(finished.value)
            now_ns[0] += 30_000

    training = Slow()
    setattr(training, "after_optimizer" if has_optimizer else "after_backward", training.end_step)
    steps = training.time_steps(2)
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with training.watching():
        for _ in range(3):
            now_ns[0] += 300_000
            weight.sum().backward()
            if has_optimizer:
                optimizer.step()
    assert [step.wall_us for step in times] == [300, 300]
