"""Invariants over generated call trees, whose true totals are known from how they were built."""

import random
from collections import Counter

import pytest

from benchmark import parse
from benchmark.base.errors import UsageError

from .traces import ENGINE, cells, cells_of, event, launched, node, op, text_of

NAMES = ["mm", "add", "relu", "linear", "conv2d", "copy_"]
SEEDS = range(25)


def generate(seed):
    """Events on three threads, and {(operator, pass): [calls, CPU time, device time]}."""
    rng, events, truth, ids = random.Random(seed), [], {}, iter(range(1, 10**6))

    def fill(start, end, tid, depth):
        """Children and launches inside a span. Returns their device time."""
        device = 0
        while depth and end - start > 8 and rng.random() < 0.8:
            begin = rng.randint(start + 1, end - 6)
            start = rng.randint(begin + 2, end - 1)
            if rng.random() < 0.4:
                device += (length := rng.randint(0, 50))
                events.extend(launched(rng.choice("abc"), begin, begin + rng.randint(0, 999), length, next(ids), tid))
            else:
                events.append(op(rng.choice(NAMES), begin, start - begin, tid=tid))
                device += fill(begin, start, tid, depth - 1)
        return device

    def count(key, cpu, device):
        truth[key] = [a + b for a, b in zip(truth.get(key, [0, 0, 0]), [1, cpu, device], strict=True)]

    clock, calls = 0, []
    for _ in range(rng.randint(1, 20)):
        name, length, tid, number = rng.choice(NAMES), rng.randint(1, 200), rng.choice([1, 2]), next(ids)
        events.append(op(name, clock, length, number, tid=tid, **{"Input Dims": [[rng.randint(1, 3)]]}))
        count((name, "forward"), length, fill(clock, clock + length, tid, 3))
        calls.append((name, number))
        clock += length + rng.randint(0, 3)
    events.append(event("ProfilerStep#1", 0, clock, "user_annotation"))
    for name, number in reversed(calls[rng.randint(0, len(calls)) :]):
        length = rng.randint(1, 200)
        events.append(node(ENGINE + "SomeBackward0", clock, length + 2, number, tid=3))
        events.append(node("SomeBackward0", clock + 1, length, number, tid=3))
        count((name, "backward"), length, fill(clock + 1, clock + 1 + length, 3, 3))
        clock += length + 2
    return events, truth


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_are_the_true_totals_in_any_order_of_events(seed):
    events, truth = generate(seed)
    in_order = parse(text_of(events))
    random.Random(seed).shuffle(events)
    shuffled = parse(text_of(events, None))
    assert shuffled.rows == in_order.rows
    assert cells_of(shuffled) == {key: (calls, cpu) for key, (calls, cpu, _) in truth.items()}
    device = {key: time or 0 for key, (_, time) in cells_of(shuffled, "device_us").items()}
    assert device == {key: amounts[2] for key, amounts in truth.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_splitting_rows_conserves_the_totals(seed):
    events, _ = generate(seed)
    totals = parse(text_of(events)).header["totals"]
    assert parse(text_of(events), by="shape").header["totals"] == totals
    assert parse(text_of(events), by="kernel").header["totals"]["device_us"] == totals["device_us"]
    on_host = [item for item in events if item["cat"] != "kernel"]
    assert parse(text_of(on_host), by="kernel").header["totals"]["cpu_us"] == totals["cpu_us"]


@pytest.mark.parametrize("seed", SEEDS)
def test_begin_and_end_events_give_what_complete_ones_do(seed):
    events = [item for item in generate(seed)[0] if item["cat"] != "kernel"]
    halves = [item | {"ph": "B", "dur": None} for item in events]
    halves += [item | {"ph": "E", "ts": item["ts"] + item["dur"], "dur": None, "args": {}} for item in events]
    random.Random(seed).shuffle(halves)
    assert cells(halves) == cells(events)


@pytest.mark.parametrize("seed", SEEDS)
def test_arbitrary_overlaps_give_no_negative_time_and_lose_no_kernel(seed):
    rng = random.Random(seed)
    names = [f"aten::{name}" for name in NAMES] + ["MmBackward0", ENGINE + "MmBackward0", "label", "Fn"]
    events = [op("mm", 0, 1)] + [
        event(rng.choice(names), rng.randint(0, 60), rng.randint(0, 12), tid=rng.randint(1, 2), **numbers)
        for numbers in [{"Sequence number": rng.randint(-1, 4)} for _ in range(40)]
    ]
    on_host = parse(text_of(events), by="kernel")
    assert min(time for _, time in cells_of(on_host).values()) >= 0
    events += [item for number in range(1, 9) for item in launched("k", rng.randint(0, 70), 99, number, number)]
    result = parse(text_of(events))
    assert result.header["totals"] == {"cpu_us": on_host.header["totals"]["cpu_us"], "device_us": 36}
    assert sum(row["device_share"] for row in result.rows) == pytest.approx(1)
    rng.shuffle(events)
    assert parse(text_of(events)).rows == result.rows


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_anywhere_gives_rows_or_one_line(seed):
    rng = random.Random(seed)
    clean, outcomes = text_of(generate(seed)[0], rng.choice([None, 1])).encode(), Counter()
    for _ in range(8):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 9)] = rng.choice(
                [b"", b'"', b"\\", b"}", b"]", b"[", b"\xff", b"1e999", b"-"]
            )
        try:
            times = [time or 0 for _, time in cells(bytes(data), by=rng.choice([None, "shape"])).values()]
            outcomes["rows"] += min(times) >= 0
        except UsageError as error:
            outcomes["line"] += "\n" not in str(error)
    assert outcomes.total() == 8
