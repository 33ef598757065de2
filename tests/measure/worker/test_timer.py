"""Timer arithmetic, exact on a fake clock."""

import pytest
import torch

from benchmark.calls.worker.program import calling
from benchmark.measure import sizing
from benchmark.measure.jobs import CallCost
from benchmark.measure.sampling import Rounds, Slices
from benchmark.measure.worker.timer import Workload, time_slices, visit
from benchmark.process.messages import SliceOrder
from benchmark.process.worker.devices import Accelerator


class Machine:
    """A clock that takes 40 ns to read, and a device whose work is paid for when it is waited for."""

    def __init__(self, call_ns=10_000, queued_ns=0):
        self.now = self.queue = 0
        self.call_ns, self.queued_ns = call_ns, queued_ns
        self.log = []

    def clock(self):
        self.now += 40
        return self.now

    def operator(self, name):
        self.log.append(name)
        self.now += self.call_ns
        self.queue += self.queued_ns

    def wait(self):
        self.now, self.queue = self.now + self.queue + 3000, 0

    def chore(self):
        self.log.append("chore")
        self.now += 100_000
        self.queue += 100_000

    flush_cache, timed_wait, type = chore, wait, "cpu"

    def workload(self, frames=(("a",),), **fields):
        return Workload(self.operator, calling(self.operator, 1), list(frames), self, clock=self.clock, **fields)


@pytest.mark.parametrize("calls", [1, 10, 100])
@pytest.mark.parametrize("kind", ["plain", "cold", "restored"])
def test_a_call_of_10_us_takes_10_us(calls, kind):
    machine = Machine()
    workload = machine.workload(cold=kind == "cold", restore=machine.chore if kind == "restored" else None)
    assert workload.time(calls) == pytest.approx(10 * calls)
    assert workload.time_singly(calls).times_us == pytest.approx([10] * calls)
    assert machine.log.count("chore") == (0 if kind == "plain" else 2 * calls)


def test_a_device_that_returns_at_once_is_waited_for():
    assert Machine(call_ns=0, queued_ns=5_000_000).workload().time(4) == pytest.approx(4 * 5000)


def test_each_copy_of_a_mutated_input_is_used_once_between_restores():
    machine = Machine()
    workload = machine.workload([("a",), ("b",)], restore=machine.chore)
    workload.time(3)
    workload.time(2)
    assert machine.log == ["chore", "a", "b", "chore", "a", "b", "chore", "a"]


def test_a_rotation_goes_on_where_it_stopped():
    machine = Machine()
    workload = machine.workload([("a",), ("b",), ("c",)])
    workload.time(2)
    workload.time(2)
    assert machine.log == ["a", "b", "c", "a"]


def test_each_slice_has_the_reference_time_around_it_and_not_its_untimed_calls():
    workload, references = Machine().workload(), iter([20, 30, 50])
    timings = time_slices(
        [(workload, SliceOrder(0, 2, untimed=5)), (workload, SliceOrder(0, 3))], lambda: next(references)
    )
    assert [(timing.time_us, timing.reference_us) for timing in timings] == [(20, 25), (30, 40)]


def test_calibration_ends_on_a_clock_that_never_moves():
    cost = CallCost(sizing.calibrate(lambda calls: 0.0, CallCost(), Slices()))
    assert sizing.slice_sizes([cost], Slices(), Rounds(), 0)[0][0] == sizing.MOST_CALLS


def test_calibration_sizes_the_loop():
    cost = CallCost(sizing.calibrate(lambda calls: 10.0 * calls, CallCost(), Slices()))
    assert sizing.slice_sizes([cost], Slices(), Rounds(), 0) == [[50] * 6]


@pytest.mark.parametrize("runs", [1, 2, 7, 100, 10_001])
@pytest.mark.parametrize("call_us", [1, 200, 50_000])
def test_fixed_runs_are_made_exactly(runs, call_us):
    slices, costs = Slices(runs=runs), [CallCost(call_us)]
    rounds = range(sizing.rounds_for(costs, slices, Rounds()))
    assert sum(sum(sizing.slice_sizes(costs, slices, Rounds(), number)[0]) for number in rounds) == runs


def test_a_visit_outlasts_the_level_stretches_of_a_cache_that_is_warming():
    machine, times_us = Machine(), iter([600, 410, 430, 420, 260, 261, 260, 200] + [204] * 9)

    def operator(name):
        machine.now += next(times_us) * 1000

    workload = Workload(operator, calling(operator, 1), [("a",)], machine, clock=machine.clock)
    assert visit(workload, 1, before_us=20, reference=lambda: 20).time_us == pytest.approx(200)


def test_a_wait_that_costs_more_with_queued_work_is_taken_off(monkeypatch):
    now, queued = [0], []

    def call():
        now[0] += 10_000
        queued.append(True)

    def synchronize():
        now[0] += 220_000 * bool(queued)
        queued.clear()

    monkeypatch.setattr(torch.mps, "synchronize", synchronize)
    device = Accelerator("mps")
    device._launch_tiny_kernel = call
    workload = Workload(call, calling(call, 0), [()], device, clock=lambda: now[0])
    assert [workload.time(calls) / calls for calls in (1, 10, 100)] == [10, 10, 10]
