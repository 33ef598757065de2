"""Screening and confirming, on seeded samples in place of workers."""

import random
from collections import Counter
from types import SimpleNamespace

from benchmark.analysis.slices import Slice
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.comparison import stages as ab
from benchmark.measure.jobs import Job, Measurement, Side


def judged(monkeypatch, truths, noise):
    """B takes `truths[n]` times as long as A in case n, and each pair of processes is off by about `noise`."""
    draw, stages = random.Random(0), []

    def measure(pool, jobs, plan, label):
        stages.append(len(jobs))
        for number, job in enumerate(jobs):
            measurement, truth = Measurement.of(job, plan.passes, number), truths[job.sides[0].subject.calls[0].args[0]]
            for turn in range(plan.rounds.count):
                for side, time in zip(measurement.sides, (1, truth * draw.lognormvariate(0, noise)), strict=True):
                    side.passes["forward"].slices.append(Slice(turn, turn, 1, time, 20))
            measurement.rounds, measurement.is_finished = plan.rounds.count, True
            yield [measurement]

    monkeypatch.setattr(ab, "measure", measure)
    sides = [Side(Case((parse_call(f"f({n})"),)), Settings("cpu")) for n in range(len(truths))]
    judging = ab.Stages(SimpleNamespace(clock=lambda: 0))
    judging.run([Job((side, side), passes=("forward",)) for side in sides])
    return [judging.comparisons[number][0].verdict for number in range(len(truths))], stages


def test_a_thousand_noisy_cases_raise_no_alarm_and_hide_no_change(monkeypatch):
    verdicts, stages = judged(monkeypatch, [1.10] * 20 + [1] * 980, noise=0.03)
    assert verdicts[:20] == ["slower"] * 20
    assert set(verdicts[20:]) == {"same", "unsure"}
    assert 20 < stages[1] < 200


def test_clear_cases_need_no_second_stage(monkeypatch):
    verdicts, stages = judged(monkeypatch, [1] * 50, noise=0.002)
    assert (Counter(verdicts), stages) == ({"same": 50}, [50])
