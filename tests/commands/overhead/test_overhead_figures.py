"""The ladder's arithmetic, on made-up slices."""

import pytest

from benchmark.analysis.slices import Slice
from benchmark.base.errors import UsageError
from benchmark.base.settings import Settings
from benchmark.calls.parser import parse_call
from benchmark.commands.overhead.command import PLAN, Overhead
from benchmark.commands.overhead.fit import fit
from benchmark.commands.overhead.rows import rows_of
from benchmark.commands.overhead.rungs import RungCase
from benchmark.measure.jobs import Job, Measurement, Side

ELEMENTS = [1, 64, 1024, 4096, 16384, 65536]


def test_50_ns_survive_a_machine_that_changes_speed():
    sides = [Side(RungCase((parse_call("relu(T([1]))"),), rung=name), Settings("cpu")) for name in ("plain", "module")]
    measurement = Measurement.of(Job(tuple(sides)), PLAN.passes)
    for number, speed in enumerate([1, 1.8, 1, 1, 1.8]):
        for record, call_us in zip(measurement.sides, (1, 1.05 + (number - 2) / 1000), strict=True):
            record.passes["forward"].slices += [Slice(number, number, 500, 500 * call_us * speed, 66 * speed)] * 3
    plain, rung = rows_of(measurement, PLAN)
    assert (plain.wall_us, rung.added_us) == pytest.approx((1, 0.05), rel=1e-3)
    assert 0.047 < rung.added_interval_us[0] < 0.05 < rung.added_interval_us[1] < 0.053


def test_a_line_is_recovered_and_sizes_beyond_the_cache_do_not_bend_it():
    times = [2 + n / 4000 for n in ELEMENTS]
    found = fit(ELEMENTS, [[*times[:-1], 1000]] * 3)
    assert (found.fixed_us, found.element_us, found.crossover_elements) == pytest.approx((2, 1 / 4000, 8000))
    assert found.worst_error < 1e-9


def test_a_flat_time_has_no_cost_an_element_and_no_crossover():
    found = fit(ELEMENTS, [[2, 2.01, 1.99, 2, 2.01, 2.02]] * 3)
    assert found.fixed_us == pytest.approx(2, rel=0.01)
    assert found.element_us is found.crossover_elements is None


def test_a_step_is_a_poor_fit():
    assert fit(ELEMENTS, [[1, 2.5, 2.5, 2.5, 2.6, 3]] * 3).worst_error > 0.25


def test_rungs_keep_the_ladders_order_after_the_plain_call():
    command = Overhead(rung=["mine", "module"], table=["out"])
    assert command.chosen(["mine"], has_device=False) == ["plain", "out", "module", "mine"]
    assert not {"compile", "device"} & set(Overhead(skip=["compile"]).chosen([], has_device=False))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Overhead(rung=["modul"]), "did you mean module"),
        (Overhead(skip=["plain"]), "cannot be skipped"),
        (Overhead(rung=["device"]), "needs a GPU"),
    ],
)
def test_a_wrong_choice_of_rungs_is_refused(command, message):
    with pytest.raises(UsageError, match=message):
        command.chosen([], has_device=False)
