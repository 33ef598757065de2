"""`--verbose` on the made-up machine: each cause for repeating, dropping, adding or withholding samples is shown."""

import contextlib
import logging
import re

import pytest

import benchmark
from benchmark.cli.parser import Parser

pytestmark = pytest.mark.filterwarnings("ignore::benchmark.process.cores.BusyMachineWarning")
CASE = "opperf: a() [cpu, float32]"
PAIR = "opperf: a() [cpu, float32] vs b() [cpu, float32]"


def script(when=lambda visit: True, **changes):
    return lambda visit: vars(visit).update(changes if when(visit) else {})


@pytest.fixture
def log_of_run(machine, capsys):
    """Runs these operators with `verbose=True`, and returns what has reached standard error."""

    def run(*ops, **options):
        benchmark.run([f"{op}()" for op in ops], passes="forward", profiler="python", verbose=True, **options)
        return capsys.readouterr().err

    return run


@pytest.fixture
def log_of_ab(machine, capsys):
    """The same for a comparison of a() and b()."""

    def ab(**options):
        benchmark.ab("a()", "b()", passes="forward", verbose=True, **options)
        return capsys.readouterr().err

    return ab


def test_an_undisturbed_run_has_nothing_to_explain(log_of_run):
    assert log_of_run("a") == ""


def test_a_round_that_is_repeated_for_other_work(machine, log_of_run):
    machine.scripts["a"] = script(lambda visit: visit.process == 1 and visit.request < 3, waiting=0.5)
    cause = "Other processes were using the CPU, so it waited for 50% of the time."
    assert log_of_run("a") == f"{CASE}, forward: {cause} Repeating round 2.\n"


def test_a_round_that_is_repeated_for_a_growing_heap(machine, log_of_run):
    machine.scripts["a"] = script(
        lambda visit: visit.process == 1 and visit.request < 4, page_faults=9, is_growing=True
    )
    cause = "The heap was still growing, which took 1,350 page faults."
    assert log_of_run("a") == f"{CASE}, forward: {cause} Repeating round 2.\n"


def test_a_round_that_stays_disturbed_is_dropped(machine, log_of_run):
    machine.scripts["a"] = script(lambda visit: visit.process == 1, waiting=0.5)
    log = log_of_run("a")
    assert f"{CASE}, forward: In round 2, it waited for a core in 3 of 3 slices." in log
    assert re.search(r"using the CPU in 1 of 4 rounds and [\d,]+ of [\d,]+ visits. Those are dropped.", log)


def test_a_time_that_is_withheld(machine, log_of_run):
    machine.scripts["a"] = script(waiting=0.5)
    assert re.search(r"CPU in (\d) of \1 rounds .* Too few rounds are left, so its time is withheld.", log_of_run("a"))


@pytest.mark.parametrize(
    ("runs", "disturbed", "added", "has_time"),
    [
        (1, [], [], True),
        (1, [0], [2, 3], True),
        (1, [0, 2], [2, 3, 4], True),
        (2, [1], [3], True),
        (3, [1], [], True),
        (3, [0, 1], [4], True),
        (3, [0, 1, 2], [], False),  # a fourth round could not save it
        (1, range(99), [2, 3], False),
    ],
)
def test_rounds_that_are_added_for_a_few_calls_that_were_interrupted(
    machine, log_of_run, runs, disturbed, added, has_time
):
    machine.scripts["a"] = script(lambda visit: visit.process in disturbed, waiting=0.5)
    log = log_of_run("a", runs=runs)
    assert re.findall(r"too few undisturbed rounds are left for a time. Adding round (\d)", log) == [*map(str, added)]
    assert ("its time is withheld" not in log) == has_time


def test_rounds_that_are_added_for_a_slow_core(machine, log_of_run):
    machine.scripts["a"] = script(lambda visit: 1 <= visit.process <= 3, call_us=16, reference_us=32)
    cause = "The core was slow or busy: it ran at full speed in 1 of 4 rounds, and a best time needs 2."
    assert log_of_run("lucky", "a") == f"{CASE}: {cause} Adding round 5.\n"


def test_a_run_that_waits_for_the_speed_of_earlier_ones(machine, log_of_run):
    log_of_run("a")
    machine.scripts["a"] = script(call_us=16, reference_us=32)
    assert "slow period, 1.6 times slower than in earlier runs. Waiting up to 1.2 s" in log_of_run("a")


def test_a_case_that_stops_short_of_its_time_out(machine, log_of_run):
    machine.scripts["a"] = script(call_us=1e6)
    assert re.search(r"It stops after 1 of 3 rounds. They took .* --timeout of 5 s.", log_of_run("a", timeout=5))


def test_rounds_that_a_budget_adds_and_ends(log_of_run):
    log = log_of_run("a", budget=5)
    assert re.search(r"Its batch has [\d.]+ s of the budget left. Adding round 5.", log)
    assert re.search(r"Its share of the budget is spent after \d+ rounds.\n$", log)


def test_a_budget_that_runs_out(machine, log_of_run):
    machine.scripts["a"] = script(trouble="hang")
    assert log_of_run("a", "b", "c", budget=5).splitlines() == [
        f"{CASE}: The budget ran out after 0 rounds.",
        "opperf: The budget ran out before 2 more cases could be started.",
    ]


def test_a_side_that_fails_is_first_told_from_the_other(machine, log_of_ab):
    machine.scripts["b"] = script(lambda visit: visit.request > 5, trouble="raise")
    assert log_of_ab().splitlines() == [
        f"{PAIR}, forward: A side failed. Trying again with a process for each, to see which: ValueError: no",
        "opperf: b() [cpu, float32], forward: It failed in round 1, and gets no more samples: ValueError: no",
    ]


def test_a_suspect_being_confirmed(machine, log_of_ab):
    machine.scripts["b"] = script(call_us=11)
    assert log_of_ab().splitlines() == [
        f"{PAIR}, forward: Screening gave a ratio of 1.100 (1.100 to 1.100). Checking that in 8 fresh rounds.",
        f"{PAIR}, forward: The fresh rounds gave a ratio of 1.100 (1.100 to 1.100), so the verdict is slower.",
    ]


def test_a_ratio_that_is_withheld(machine, log_of_ab):
    machine.scripts["a"] = script(waiting=0.5)
    cause = "Other processes were using the CPU in 5 of 5 rounds."
    assert f"{PAIR}, forward: {cause} The times and their ratio are withheld." in log_of_ab(threads=2)


def test_the_flag_writes_only_to_standard_error_and_changes_no_result(machine, opperf):
    machine.scripts["a"] = script(lambda visit: visit.request < 3, waiting=0.5)
    words = "run", "a()", "--pass", "forward", "--profiler", "python"
    status, output, errors = opperf(*words, "--verbose")
    quiet_status, quiet_output, quiet_errors = opperf(*words)
    assert (status, output) == (quiet_status, quiet_output)
    assert "Repeating round 2." in errors and "Repeating" not in quiet_errors


def test_a_program_gets_the_records_through_its_own_logging(machine, caplog, capsys):
    machine.scripts["a"] = script(lambda visit: visit.request < 3, waiting=0.5)
    with caplog.at_level(logging.INFO, "opperf"):
        benchmark.run("a()", passes="forward", profiler="python")
    assert {(record.name, record.levelname) for record in caplog.records} == {("opperf", "INFO")}
    assert capsys.readouterr().err == ""


def test_the_logger_is_left_as_it_was_even_after_an_interrupt(machine):
    def interrupt(visit):
        raise KeyboardInterrupt

    machine.scripts["a"] = interrupt
    with contextlib.suppress(KeyboardInterrupt):
        benchmark.run("a()", verbose=True)
    assert (logging.getLogger("opperf").level, logging.getLogger("opperf").handlers) == (logging.NOTSET, [])


@pytest.mark.parametrize(
    "command", ["run", "ab", "verify", "advise", "model", "range", "minimize", "overhead", "bisect", "doctor"]
)
def test_every_command_that_measures_has_the_flag(command):
    assert "--verbose" in Parser(command).format_help()
