"""Finding the costs that only some calls pay, in seeded series with a shared machine's noise."""

import random

import pytest

from benchmark.measure import stretches
from benchmark.process.messages import SingleTimes


def machine(seed, extra_us=lambda call, draw: 0, call_us=5.0, waiting=0.0):
    """Times calls on a core that flips between two speeds, and is interrupted now and then."""
    draw, state = random.Random(seed), {"call": 0, "slowness": 1}

    def one():
        if draw.random() < min(call_us / 3000, 0.3):
            state["slowness"] = 2.7 - state["slowness"]
        state["call"] += 1
        interrupt_us = draw.expovariate(1 / 15) if draw.random() < call_us / 1000 else 0
        return call_us * state["slowness"] * draw.lognormvariate(0, 0.03) + interrupt_us + extra_us(state["call"], draw)

    return lambda calls: SingleTimes([one() for _ in range(calls)], waiting)


@pytest.mark.parametrize("call_us", [1, 30, 1000, 20_000])
def test_noise_alone_is_seldom_taken_for_a_cost(call_us):
    assert sum(stretches.scan(machine(seed, call_us=call_us), call_us).stretch > 1 for seed in range(40)) <= 1


@pytest.mark.parametrize(
    ("period", "call_us"), [(2, 5), (7, 5), (100, 5), (500, 5), (1000, 5), (300, 1000), (500, 2000)]
)
def test_a_regular_cost_gives_its_period(period, call_us):
    for seed in range(5):
        timer = machine(seed, lambda call, draw: (call % period == 0) * period * call_us / 2, call_us)
        assert stretches.scan(timer, call_us).stretch == period


def test_a_cost_at_random_gets_a_stretch_that_holds_many():
    for seed in range(10):
        timer = machine(seed, lambda call, draw: (draw.random() < 1 / 400) * 2000)
        assert stretches.scan(timer, 5).stretch > 20 * 400


def test_waiting_for_a_core_is_no_such_cost():
    assert stretches.scan(machine(0, lambda call, draw: (draw.random() < 1 / 400) * 2000, waiting=0.5), 5).stretch == 1


def test_one_slow_call_is_no_such_cost():
    assert stretches.scan(machine(0, lambda call, draw: (call == 700) * 1e5), 5).stretch == 1
